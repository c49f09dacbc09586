//! Sees to it that no claim comes back stuck, or empty without the document's consent, and that none is overwritten.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::watcher;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::compare::State;
use super::modifiers::Modifier;
use super::plan::{CheckedSet, Group, PlannedStep};
use super::{Recover, history, left};
use crate::failure::{Reason, Result, some_of};
use crate::k8s::{self, Seen};
use crate::velero::catalog::{CLAIMS, PODS};
use crate::velero::item::{Claim, Item, Nature};

/// Decided before the first write, because afterwards a restored claim looks like one that was always there.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VolumePlan {
    /// Pods that are not restored, because Velero would write their files over a claim that exists.
    pub spared: BTreeSet<String>,
    /// The claims that are to be created.
    missing: BTreeSet<String>,
    /// Those of them that get a new volume.
    afresh: BTreeSet<String>,
    /// From claims to their volumes, which still exist.
    rebound: BTreeMap<String, String>,
    /// Those that are to get the set's files or snapshot, until Velero has been seen to fill them.
    pub unfilled: BTreeSet<String>,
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

impl CheckedSet {
    /// Whether a step restores the pod that fills this claim: not before the claim, and before any rival for it.
    fn fills(&self, claim: &Item, claim_step: usize) -> bool {
        self.steps.iter().enumerate().skip(claim_step).any(|(index, step)| {
            let pods = step
                .group
                .data
                .copies()
                .filter(|(_, of)| *of == Some(claim.id.own_name()))
                .map(|(pod, _)| pod)
                .collect_vec();
            let is_filler = |item: &&Rc<Item>| item.id.type_name == PODS && pods.contains(&item.id.own_name());
            let has_rival = |pod: &Item| {
                left::makers(pod)
                    .any(|maker| self.steps[..index].iter().flat_map(|step| &step.objects).any(|item| item.id == maker))
            };
            step.objects.iter().filter(is_filler).any(|pod| !has_rival(pod))
        })
    }
}

impl Recover {
    /// It also sets aside what is not to be restored, since that depends on which claims exist.
    pub(super) async fn plan_volumes(&self, set: &mut CheckedSet, has_namespace: bool) -> Result<VolumePlan> {
        let (cluster, mut plan) = (&self.velero.cluster, VolumePlan::default());
        let has_claims = set.groups.iter().any(|group| {
            !group.data.pod_volumes.is_empty() || group.items.iter().any(|item| item.id.type_name == CLAIMS)
        });
        let mut live = BTreeSet::new();
        if has_claims && has_namespace {
            let claims = cluster
                .api::<PersistentVolumeClaim>(&self.destination.namespace)
                .list_metadata(&ListParams::default())
                .await?;
            live.extend(
                claims.iter().filter(|claim| claim.metadata.deletion_timestamp.is_none()).map(ResourceExt::name_any),
            );
            // What an unfinished recovery has created and not filled is no data to be spared.
            live = &live - &history::unfilled(&self.velero, &self.request.target, self.namespace_uid().await?).await?;
        }
        let over_live = set
            .groups
            .iter()
            .flat_map(|group| group.data.copies())
            .filter(|(_, claim)| claim.is_some_and(|claim| live.contains(claim)));
        plan.spared = over_live.map(|(pod, _)| pod.to_owned()).collect();
        if !plan.spared.is_empty() {
            cluster.progress.note(format_args!(
                "the claims of the pods {} exist, so neither those pods nor their files are restored",
                some_of(&plan.spared)
            ));
        }
        self.set_aside(set, &plan.spared);

        let mut empty = Vec::new();
        for (index, step) in set.steps.iter().enumerate() {
            for item in &step.objects {
                let (Nature::Claim(claim), name) = (&item.nature, item.id.own_name()) else { continue };
                if live.contains(name) || !plan.missing.insert(name.to_owned()) {
                    continue;
                }
                if step.group.has_snapshot_of(item) {
                    self.require_class(set, name, claim).await?;
                    plan.unfilled.insert(name.to_owned());
                    continue;
                }
                let is_filled = set.fills(item, index);
                plan.unfilled.extend(is_filled.then(|| name.to_owned()));
                // With its pod, Velero would write the set's files over the newer ones on the volume.
                if let Some(volume) = self.surviving_volume(name, claim).await?.filter(|_| !is_filled) {
                    plan.rebound.insert(name.to_owned(), volume);
                    continue;
                }
                empty.extend((claim.volume.is_some() && !is_filled).then_some(name));
                let is_its_volume = |other: &Rc<Item>| {
                    other.id.type_name == "persistentvolumes" && Some(&other.id.name) == claim.volume.as_ref()
                };
                if is_filled || !step.objects.iter().any(is_its_volume) {
                    self.require_class(set, name, claim).await?;
                    plan.afresh.insert(name.to_owned());
                }
            }
        }
        let empty = (!empty.is_empty()).then(|| {
            format!("no step restores the data of the claims {}, and no volume here holds it", some_of(empty))
        });
        match empty {
            Some(empty) if !self.protection.allow_empty_volumes => return Err(Reason::VolumeDataMissing.refused(empty)),
            empty => empty.into_iter().for_each(|empty| cluster.progress.note(empty)),
        }
        Ok(plan)
    }

    async fn surviving_volume(&self, name: &str, claim: &Claim) -> Result<Option<String>> {
        let Some(volume) = claim.volume.as_ref().filter(|_| !self.is_drill()) else { return Ok(None) };
        let found = self.velero.cluster.global_api::<PersistentVolume>().get_opt(volume).await?;
        let spec = found
            .filter(|found| found.metadata.deletion_timestamp.is_none())
            .and_then(|found| found.spec)
            .unwrap_or_default();
        let is_its = spec
            .claim_ref
            .is_none_or(|to| (to.namespace.as_ref(), to.name.as_deref()) == (Some(&self.source.namespace), Some(name)));
        Ok((is_its && spec.persistent_volume_reclaim_policy.as_deref() == Some("Retain")).then(|| volume.clone()))
    }

    async fn require_class(&self, set: &CheckedSet, name: &str, claim: &Claim) -> Result<()> {
        let (cluster, Some(class)) = (&self.velero.cluster, &claim.class) else { return Ok(()) };
        let is_it = |item: &Rc<Item>| item.id.type_name == "storageclasses.storage.k8s.io" && item.id.name == *class;
        if set.steps.iter().flat_map(|step| &step.objects).any(is_it)
            || cluster.global_api::<StorageClass>().get_metadata_opt(class).await?.is_some()
        {
            return Ok(());
        }
        let mappings = ListParams::default().labels("velero.io/change-storage-class");
        let mappings = cluster.api::<ConfigMap>(&self.velero.namespace).list(&mappings).await?;
        if mappings.iter().flat_map(|mapping| &mapping.data).any(|mapping| mapping.contains_key(class)) {
            return Ok(());
        }
        let stuck = Reason::NotFound
            .refused(format!("the claim {name} needs the storage class {class}, which this cluster does not have"));
        Err(stuck.hint("Create it, or map it to another with Velero's change-storage-class ConfigMap."))
    }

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
        let (cluster, namespace, all) = (&self.velero.cluster, &self.destination.namespace, ListParams::default());
        let (classes, pods) =
            (cluster.global_api::<StorageClass>().list(&all).await?, cluster.api::<Pod>(namespace).list(&all).await?);
        let consumed: BTreeSet<&String> = pods.iter().flat_map(k8s::claims_of).collect();
        let is_settled = |claim: PersistentVolumeClaim| {
            let spec = claim.spec.clone().unwrap_or_default();
            let class = classes.iter().find(|class| class.metadata.name == spec.storage_class_name);
            let waits = class.is_some_and(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"))
                && spec.volume_name.is_none();
            k8s::is_bound(&claim) || (waits && !consumed.contains(&claim.name_any()))
        };
        let settled = |claim| is_settled(claim).then_some(());
        k8s::until_all(&cluster.progress, &cluster.api(namespace), watcher::Config::default(), settled, |settled| {
            Ok(match some_of(plan.missing.iter().filter(|name| !settled.contains_key(*name))) {
                stuck if stuck.is_empty() => Seen::Ready(()),
                stuck => Seen::Waiting(format!("the claims {stuck} to be bound")),
            })
        })
        .await
    }
}
