//! Sees to it that no claim comes back stuck, or empty without the document's consent, and that none is overwritten.

mod ahead;
mod filler;
mod intruders;
mod planning;
mod standing;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::watcher;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::compare::State;
use super::modifiers::Modifier;
use super::plan::{Group, PlannedStep};
use super::{Recover, left};
use crate::failure::{Reason, Result, some_of};
use crate::k8s::{self, Seen};
use crate::velero::api::{End, RESTORE, restores_moved_data};
use crate::velero::catalog::{CLAIMS, PODS};
use crate::velero::item::{HOLDS_DATA, Item};

/// Decided before the first write, because afterwards a restored claim looks like one that was always there.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VolumePlan {
    /// Pods that are not restored, because Velero would write their files over a claim that exists by then.
    pub spared: BTreeSet<String>,
    /// The claims that are to be created.
    missing: BTreeSet<String>,
    /// Those of them that get a new volume.
    afresh: BTreeSet<String>,
    /// From claims to their volumes, which still exist.
    rebound: BTreeMap<String, String>,
    /// Those that are to get the set's files or snapshot, until Velero has been seen to fill them.
    pub unfilled: BTreeSet<String>,
    /// The PVCs that are left to a live Ramen. The first release left it all that the document's selectors matched.
    #[serde(default)]
    pub ramens: Option<BTreeSet<String>>,
    /// The PVCs that get their data from the set.
    #[serde(default)]
    with_data: BTreeSet<String>,
    /// Those of them whose snapshot has to be downloaded.
    #[serde(default)]
    moved: BTreeSet<String>,
    /// Whether an earlier recovery has left filler pods behind.
    #[serde(default)]
    has_old_fillers: bool,
    /// What is restored ahead of the document's steps.
    #[serde(default)]
    ahead: Vec<ahead::Round>,
    /// From each object that those rounds create to the step that counts it.
    #[serde(default)]
    counted_in: BTreeMap<String, usize>,
}

impl VolumePlan {
    /// After a Restore of these types has completed, and has said this of its volumes.
    pub fn count_as_filled(&mut self, step: &PlannedStep, types: &[Value], volumes: &[Value]) {
        let restored = step.objects.iter().filter(|item| types.iter().any(|of| *of == item.id.type_name));
        let claims = restored.flat_map(|item| step.group.claims_filled_by(item));
        for claim in claims.filter(|claim| !step.group.data.is_passed_over(claim, volumes)) {
            self.unfilled.remove(claim);
        }
    }

    /// The PVCs that a Restore of these types is to put files into.
    pub fn to_get_files(&self, step: &PlannedStep, types: &Value) -> BTreeSet<String> {
        let has_pods = types.as_array().is_some_and(|types| types.iter().any(|of| of == PODS));
        let pods = step.objects.iter().filter(|item| has_pods && item.id.type_name == PODS);
        let pvcs = pods.flat_map(|pod| step.group.claims_filled_by(pod));
        pvcs.filter(|pvc| self.unfilled.contains(*pvc)).map(str::to_owned).collect()
    }

    /// The states of a step's objects, with those as missing that have been created ahead of it.
    pub fn as_found(&self, index: usize, step: &PlannedStep, states: &[State]) -> Vec<State> {
        let is_ahead =
            |item: &Item| !self.counted_in.is_empty() && self.counted_in.get(&item.id.to_string()) == Some(&index);
        step.objects
            .iter()
            .zip(states)
            .map(|(item, state)| if is_ahead(item) { State::Missing } else { *state })
            .collect()
    }
}

impl Group {
    /// Those that get their data when Velero creates this pod, or this claim.
    fn claims_filled_by<'a>(&'a self, item: &'a Item) -> Vec<&'a str> {
        let name = item.id.own_name();
        match item.id.type_name.as_str() {
            PODS => self.data.copies().filter(|(pod, _)| *pod == name).filter_map(|(_, claim)| claim).collect(),
            _ => Vec::from_iter(self.has_snapshot_of(item).then_some(name)),
        }
    }

    pub fn carries_data(&self, item: &Item) -> bool {
        let is_its = |(pod, claim): (&str, Option<&str>)| {
            pod == item.id.own_name() && (claim.is_some() || left::maker(item).is_none())
        };
        item.id.type_name == PODS && self.data.copies().any(is_its)
    }

    pub fn has_snapshot_of(&self, item: &Item) -> bool {
        item.id.type_name == CLAIMS && self.data.has_snapshot_of(item.id.own_name())
    }
}

impl Recover {
    /// Frees the volumes that survive. Has the other claims forget theirs, for which they would wait for ever.
    pub(super) async fn prepare_claims(&self, plan: &VolumePlan) -> Result<Option<Modifier>> {
        let volumes = self.velero.cluster.global_api::<PersistentVolume>();
        for name in plan.rebound.values() {
            let volume = volumes.get(name).await?;
            if volume.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Released") {
                let freed = json!({"claimRef": {"uid": null, "resourceVersion": null}});
                k8s::merge(
                    &volumes,
                    name,
                    json!({"metadata": {"resourceVersion": volume.resource_version()}, "spec": freed}),
                )
                .await?;
            }
        }
        let patch = json!({"spec": {"volumeName": null, "dataSource": null, "dataSourceRef": null}});
        let names = plan.afresh.iter().map(String::as_str);
        Ok((!plan.afresh.is_empty()).then(|| Modifier::merge(CLAIMS, names, &patch.to_string())))
    }

    /// Velero fills a volume only as it creates its pod or its claim, so another try would leave it as it is.
    pub(super) fn check_unfilled<'a>(
        &self,
        plan: &VolumePlan,
        step: &PlannedStep,
        mut objects: impl Iterator<Item = (&'a Rc<Item>, &'a State)>,
    ) -> Result<()> {
        let is_to_fill =
            |item: &Item| step.group.claims_filled_by(item).iter().any(|claim| plan.unfilled.contains(*claim));
        match objects.find(|(item, state)| **state != State::Missing && is_to_fill(item)) {
            None => Ok(()),
            Some((item, State::Unknown)) => Err(Reason::Forbidden
                .failed(format!("we may not look at {}, whose volumes are to be filled", item.id))
                .hint(format!("Bind the role stepback-recover-target in {}.", self.destination.namespace))),
            Some((item, _)) => Err(Reason::VolumeDataMissing
                .failed(format!("{} exists, and Velero has not been seen to fill its volumes", item.id))
                .hint(match item.id.type_name.as_str() {
                    PODS => "See to Velero's node agent. Then delete that pod, and first whatever would make it again.",
                    _ => {
                        "See that Velero has --features=EnableCSI, and can use the snapshot. Then delete that claim, and first whatever uses it."
                    }
                })),
        }
    }

    /// A claim that waits for its first consumer, and has none, is as it should be.
    pub(super) async fn await_claims(&self, plan: &VolumePlan) -> Result<()> {
        if plan.missing.is_empty() {
            return Ok(());
        }
        self.await_downloads(plan).await?;
        let (cluster, namespace, all) = (&self.velero.cluster, &self.destination.namespace, ListParams::default());
        let (classes, pods) =
            (cluster.global_api::<StorageClass>().list(&all).await?, cluster.api::<Pod>(namespace).list(&all).await?);
        let consumed: BTreeSet<&String> = pods.iter().flat_map(k8s::claims_of).collect();
        let is_settled = |claim: PersistentVolumeClaim| {
            let spec = claim.spec.clone().unwrap_or_default();
            let class = classes.iter().find(|class| class.metadata.name == spec.storage_class_name);
            let waits = class.is_some_and(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"))
                && spec.volume_name.is_none()
                && !plan.moved.contains(&claim.name_any());
            k8s::is_bound(&claim) || (waits && !consumed.contains(&claim.name_any()))
        };
        let settled = |claim| is_settled(claim).then_some(());
        k8s::until_all(&cluster.progress, &cluster.api(namespace), watcher::Config::default(), settled, |settled| {
            Ok(match some_of(plan.missing.iter().filter(|name| !settled.contains_key(*name))) {
                stuck if stuck.is_empty() => Seen::Ready(()),
                stuck => Seen::Waiting(format!("the claims {stuck} to be bound")),
            })
        })
        .await?;
        self.mark_filled(plan.with_data.difference(&plan.unfilled)).await
    }

    /// Such a PVC is bound only to the volume that Velero has filled, so one that is still unbound has not been filled.
    async fn await_downloads(&self, plan: &VolumePlan) -> Result<()> {
        if plan.moved.is_empty() {
            return Ok(());
        }
        let ours = ListParams::default().labels(&format!("{}={}", k8s::MARK, k8s::request_mark(&self.request)));
        let mut failed = Vec::new();
        for restore in self.velero.api(&RESTORE).list(&ours).await?.iter().filter(|it| restores_moved_data(it)) {
            if self.velero.await_moved_data(&restore.name_any()).await? != End::Completed {
                failed.push(restore.name_any());
            }
        }
        let pvcs = self.pvcs().list(&ListParams::default()).await?;
        let is_bound = |name: &&String| pvcs.iter().any(|pvc| pvc.name_any() == **name && k8s::is_bound(pvc));
        let unfilled = some_of(plan.moved.iter().filter(|name| !is_bound(name)));
        if failed.is_empty() || unfilled.is_empty() {
            return Ok(());
        }
        let lost =
            Reason::VolumeDataMissing.failed(format!("Velero has failed to download the data of the PVCs {unfilled}"));
        Err(lost.hint(format!(
            "See `velero -n {} restore describe --details {}`. Then delete those PVCs, and first whatever uses them, \
             and recover under a new request id.",
            self.velero.namespace,
            failed.join(" ")
        )))
    }

    fn pvcs(&self) -> kube::Api<PersistentVolumeClaim> {
        self.velero.cluster.api(&self.destination.namespace)
    }

    /// So that a later recovery can tell them from PVCs that someone has made anew.
    async fn mark_filled(&self, names: impl Iterator<Item = &String>) -> Result<()> {
        for name in names {
            let uid = k8s::uid_of(&self.pvcs().get_metadata(name).await?);
            k8s::merge(&self.pvcs(), name, json!({"metadata": {"uid": uid, "annotations": {HOLDS_DATA: uid}}})).await?;
        }
        Ok(())
    }
}
