//! PodVolumeRestores whose pod is gone. Velero waits hours for one, and runs no other Restore in the meantime.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::{Value, json};

use super::Recover;
use crate::failure::{Class, Failure, Reason, Result};
use crate::k8s::{self, Kind};
use crate::velero::api::{End, RESTORE};

pub const POD_VOLUME_RESTORE: Kind = Kind::new("velero.io", "v1", "PodVolumeRestore", "podvolumerestores");
/// The message of one that we have ended, which Velero repeats among the Restore's errors.
pub const POD_IS_GONE: &str = "its pod was deleted or evicted before the files were restored";

const FIRST_LOOK: Duration = Duration::from_secs(3);
const LONGEST_BETWEEN_LOOKS: Duration = Duration::from_secs(20);

/// The patch that ends it, unless it has ended or is about to.
fn ending(volume: &DynamicObject) -> Option<Value> {
    match volume.data["status"]["phase"].as_str().unwrap_or_default() {
        "" | "New" => Some(json!({"status": {"phase": "Failed", "message": POD_IS_GONE}})),
        // A node agent has it and may be writing, so it is for the agent to say when that has stopped.
        "Accepted" | "Prepared" | "InProgress" if volume.data["spec"]["cancel"] != true => {
            Some(json!({"spec": {"cancel": true}, "status": {"message": POD_IS_GONE}}))
        }
        _ => None,
    }
}

/// `live` is the pod of its name, which a StatefulSet may have made anew.
fn is_orphan(volume: &DynamicObject, live: Option<&Pod>) -> bool {
    live.is_none_or(|pod| {
        volume.data["spec"]["pod"]["uid"] != k8s::uid_of(pod)
            || pod.metadata.deletion_timestamp.is_some()
            || pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Failed"))
    })
}

impl Recover {
    /// Meanwhile it ends the orphans of every recovery, since this Restore may be queued behind one that was given up.
    pub(super) async fn await_restore(&self, name: &str) -> Result<End> {
        tokio::select! {
            end = self.velero.await_end(&RESTORE, name) => end,
            failure = self.keep_ending_orphans() => Err(failure),
        }
    }

    async fn keep_ending_orphans(&self) -> Failure {
        let mut pause = FIRST_LOOK;
        loop {
            tokio::time::sleep(pause).await;
            pause = (pause + Duration::from_secs(1)).min(LONGEST_BETWEEN_LOOKS);
            match self.end_orphans().await {
                Err(failure) if failure.class != Class::Temporary => return failure,
                _ => {}
            }
        }
    }

    async fn end_orphans(&self) -> Result<()> {
        let volumes = match self.velero.api(&POD_VOLUME_RESTORE).list(&ListParams::default()).await {
            Ok(volumes) => volumes,
            Err(error) => {
                self.velero.cluster.progress.note(format_args!(
                    "if a pod is deleted while it gets its files, Velero will wait hours for it, \
                    because PodVolumeRestores cannot be listed: {}",
                    Failure::from(error)
                ));
                return Ok(());
            }
        };
        for volume in &volumes {
            if let Some(patch) = ending(volume)
                && self.has_lost_its_pod(volume).await?
                && self.is_of_a_recovery(volume).await?
            {
                self.end_orphan(volume, patch).await?;
            }
        }
        Ok(())
    }

    async fn has_lost_its_pod(&self, volume: &DynamicObject) -> Result<bool> {
        let cluster = &self.velero.cluster;
        let pod = &volume.data["spec"]["pod"];
        let Some((namespace, name)) = pod["namespace"].as_str().zip(pod["name"].as_str()) else { return Ok(false) };
        match cluster.api::<Pod>(namespace).get_opt(name).await.map_err(Failure::from) {
            // Of another application's namespace, we may only be able to see that it has gone.
            Err(failure) if failure.reason == Reason::Forbidden => {
                Ok(cluster.global_api::<Namespace>().get_metadata_opt(namespace).await?.is_none())
            }
            live => Ok(is_orphan(volume, live?.as_ref())),
        }
    }

    /// Other people's Restores are not ours to end.
    async fn is_of_a_recovery(&self, volume: &DynamicObject) -> Result<bool> {
        let Some(owner) = volume.owner_references().first() else { return Ok(false) };
        let restore = self.velero.api(&RESTORE).get_opt(&owner.name).await?;
        Ok(restore.is_some_and(|it| k8s::mark_on(&it).is_some() && it.data["status"]["phase"] == "InProgress"))
    }

    async fn end_orphan(&self, volume: &DynamicObject, patch: Value) -> Result<()> {
        let name = volume.name_any();
        let pod = volume.data["spec"]["pod"]["name"].as_str().unwrap_or_default();
        let orphan = format!("the PodVolumeRestore {name}, whose pod {pod} is gone");
        let mut if_unchanged = patch.clone();
        if_unchanged["metadata"] = json!({"resourceVersion": volume.resource_version()});
        match k8s::merge_if_there(&self.velero.api(&POD_VOLUME_RESTORE), &name, if_unchanged).await {
            Ok(()) => self.velero.cluster.progress.note(format_args!("ended {orphan}")),
            Err(failure) if failure.class == Class::Temporary => return Err(failure),
            Err(failure) => {
                let command = format!("kubectl -n {} patch podvolumerestore {name}", self.velero.namespace);
                let failure = failure.context(format!("all Restores are held up by {orphan}"));
                return Err(failure.hint(format!("End it with `{command} --type merge -p '{patch}'`.")));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn volume(phase: Option<&str>, cancel: bool) -> DynamicObject {
        let spec = json!({"pod": {"uid": "ours"}, "cancel": cancel});
        serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": {"phase": phase}})).unwrap()
    }

    #[test]
    fn a_pod_is_gone_if_it_is_missing_replaced_terminating_or_evicted() {
        let rows = [
            (json!(null), true),
            (json!({"metadata": {"uid": "namesake"}}), true),
            (json!({"metadata": {"uid": "ours", "deletionTimestamp": "2025-01-01T00:00:00Z"}}), true),
            (json!({"metadata": {"uid": "ours"}, "status": {"phase": "Failed"}}), true),
            (json!({"metadata": {"uid": "ours"}, "status": {"phase": "Pending"}}), false),
        ];
        for (live, expected) in rows {
            let pod: Option<Pod> = serde_json::from_value(live.clone()).unwrap();
            assert_eq!(is_orphan(&volume(None, false), pod.as_ref()), expected, "{live}");
        }
    }

    #[test]
    fn one_that_a_node_agent_has_taken_up_is_cancelled_and_never_declared_over() {
        assert_eq!(ending(&volume(None, false)).unwrap()["status"]["phase"], "Failed");
        let begun = ending(&volume(Some("InProgress"), false)).unwrap();
        assert_eq!((&begun["spec"]["cancel"], &begun["status"]["phase"]), (&json!(true), &Value::Null));
        assert_eq!(ending(&volume(Some("InProgress"), true)), None);
        for phase in ["Completed", "Failed", "Canceling", "Canceled"] {
            assert_eq!(ending(&volume(Some(phase), false)), None, "{phase}");
        }
    }
}
