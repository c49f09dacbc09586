//! A pod that starts on a PVC before its files are in, as after a GitOps sync, mixes its own files with the set's.
//!
//! That is noted on the PVC, since it stays true when the pod has gone, and for whichever request comes next.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::pin::pin;

use futures::StreamExt;
use itertools::Itertools;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::json;

use super::filler::HELPER;
use crate::failure::{Failure, Reason, Result};
use crate::k8s;
use crate::velero::api::{End, RESTORE};
use crate::velero::item::USED_TOO_EARLY;
use crate::velero::recover::Recover;

pub fn is_spoiled(pvc: &PersistentVolumeClaim) -> bool {
    pvc.annotations().get(USED_TOO_EARLY) == Some(&k8s::uid_of(pvc))
}

/// When a kubelet took the pod up, unless Velero's helper holds it back until its files are in.
fn unguarded_start(pod: &Pod) -> Option<Timestamp> {
    let is_guarded = pod.spec.iter().flat_map(|spec| &spec.init_containers).flatten().any(|it| it.name == HELPER);
    Some(pod.status.as_ref()?.start_time.as_ref()?.0).filter(|_| !is_guarded)
}

/// Of a pod that refers to the PVC. One that has ended may have used an earlier PVC of that name.
fn is_intruder(pod: &Pod, pvc_created: Option<Timestamp>, filled: Option<Timestamp>) -> bool {
    unguarded_start(pod).is_some_and(|start| {
        let is_of_the_past = k8s::has_ended(pod) && Some(start) < pvc_created;
        !is_of_the_past && filled.is_none_or(|filled| start <= filled)
    })
}

impl Recover {
    /// Sees out a Restore that puts files into these PVCs. [`Self::spoiled`] then has the last word on them.
    pub(in crate::velero::recover) async fn await_filling(
        &self,
        restore: &str,
        pvcs: &BTreeSet<String>,
    ) -> Result<End> {
        tokio::select! {
            end = self.await_restore(restore) => end,
            never = self.watch_for_intruders(restore, pvcs), if !pvcs.is_empty() => match never {},
        }
    }

    /// For those that come and go. An error is passed over, since all pods are looked at again in the end.
    async fn watch_for_intruders(&self, restore: &str, pvcs: &BTreeSet<String>) -> Infallible {
        let mut pods = pin!(watcher(self.pods(), watcher::Config::default()).default_backoff().touched_objects());
        while let Some(pod) = pods.next().await {
            if let Ok(pod) = pod {
                self.mark_if_intruded(&pod, restore, pvcs).await.ok();
            }
        }
        std::future::pending().await
    }

    async fn mark_if_intruded(&self, pod: &Pod, restore: &str, pvcs: &BTreeSet<String>) -> Result<()> {
        for name in k8s::claims_of(pod).filter(|name| pvcs.contains(*name) && unguarded_start(pod).is_some()) {
            let Some(pvc) = self.pvcs().get_opt(name).await?.filter(|pvc| !is_spoiled(pvc)) else { continue };
            let restore = self.velero.api(&RESTORE).get_opt(restore).await?;
            let completed = restore.filter(|it| it.data["status"]["phase"] == "Completed");
            let filled = completed.and_then(|it| it.data["status"]["completionTimestamp"].as_str()?.parse().ok());
            if is_intruder(pod, pvc.creation_timestamp().map(|time| time.0), filled) {
                let uid = k8s::uid_of(&pvc);
                let mark = json!({"metadata": {"uid": uid, "annotations": {USED_TOO_EARLY: uid}}});
                k8s::merge(&self.pvcs(), name, mark).await?;
                self.velero.cluster.progress.note(format_args!(
                    "the pod {} has started on the PVC {name} before its files were restored",
                    pod.name_any()
                ));
            }
        }
        Ok(())
    }

    /// The failure, if a pod has used one of these before `restore`, which need not exist yet, had filled it.
    pub(in crate::velero::recover) async fn spoiled(
        &self,
        restore: &str,
        pvcs: &BTreeSet<String>,
    ) -> Result<Option<Failure>> {
        if pvcs.is_empty() {
            return Ok(None);
        }
        for pod in self.pods().list(&ListParams::default()).await? {
            self.mark_if_intruded(&pod, restore, pvcs).await?;
        }
        let live = self.pvcs().list(&ListParams::default()).await?;
        let spoiled = live.iter().filter(|pvc| is_spoiled(pvc)).map(ResourceExt::name_any);
        let names = spoiled.filter(|name| pvcs.contains(name)).join(" ");
        let mixed = format!("the PVCs {names} were in use before they had the set's files, and may hold others too");
        let hint = format!(
            "Suspend whatever creates their pods, such as Argo CD or Flux, delete the workloads that use them, run \
             `kubectl -n {} delete pvc {names}`, and recover under a new request id.",
            self.destination.namespace
        );
        Ok((!names.is_empty()).then(|| Reason::VolumeDataMissing.failed(mixed).hint(hint).for_good()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_intrudes_if_nothing_kept_it_from_starting_before_the_files_were_in() {
        let at = |second: i64| Timestamp::from_second(second).unwrap();
        let pod = |phase: &str, start: Option<i64>, first: &str| {
            let spec = json!({"containers": [], "initContainers": [{"name": first}]});
            json!({"spec": spec, "status": {"phase": phase, "startTime": start.map(at)}})
        };
        let rows = [
            (pod("Running", Some(150), "own"), None, true),
            (pod("Running", Some(150), "own"), Some(200), true),
            (pod("Succeeded", Some(150), "own"), Some(200), true),
            (pod("Running", Some(250), "own"), Some(200), false),
            (pod("Succeeded", Some(50), "own"), None, false),
            (pod("Pending", None, "own"), None, false),
            (pod("Running", Some(150), HELPER), None, false),
        ];
        for (pod, filled, expected) in rows {
            let found = is_intruder(&serde_json::from_value(pod.clone()).unwrap(), Some(at(100)), filled.map(at));
            assert_eq!(found, expected, "{pod}, filled at {filled:?}");
        }
    }
}
