//! Asks the cluster for all that the plan of the volumes depends on.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::api::ListParams;

use super::abilities::Abilities;
use super::{Place, VolumePlan, plan};
use crate::failure::{Result, some_of};
use crate::k8s::{self, ResourceType};
use crate::spec::{CaptureGroup, Entry, HookAction, hooks_in};
use crate::velero::capture::Capture;
use crate::velero::gates::Finder;
use crate::velero::labels::Labels;
use crate::velero::volume_data::ramen;

/// Stands for a group where only `pvcSelector`, or a volume group outside the workflow, selects a PVC.
const SELECTED: &str = "pvcSelector";

impl Capture {
    /// `held` has the PVCs of each group, and `copied` those that a group's own settings see to.
    pub(in crate::velero::capture) async fn plan_volumes(
        &self,
        types: &[ResourceType],
        held: Vec<BTreeSet<String>>,
        copied: &BTreeMap<String, String>,
        pods: &[Pod],
    ) -> Result<VolumePlan> {
        let cluster = &self.velero.cluster;
        let namespace = &self.application.namespace;
        let backed_up = ListParams::default().labels(&format!("{}!=true", k8s::EXCLUDE_FROM_BACKUP));
        let mut pvcs = cluster.api::<PersistentVolumeClaim>(namespace).list(&backed_up).await?.items;
        // An ephemeral one goes with its pod, and is never restored.
        let is_ephemeral = |pvc: &PersistentVolumeClaim| {
            pvc.owner_references().iter().any(|owner| owner.kind == "Pod" && owner.controller == Some(true))
        };
        pvcs.retain(|pvc| pvc.metadata.deletion_timestamp.is_none() && !is_ephemeral(pvc));

        let mut places = self.places(held, &pvcs);
        for place in places.iter_mut().filter(|place| !place.pvcs.is_empty()) {
            place.stopped = self.stopped_at(place.at, types, pods).await?;
        }
        let ramens = ramen::protected_pvcs(cluster, namespace).await?;
        let (ramens, pvcs): (Vec<_>, Vec<_>) = pvcs
            .iter()
            .filter(|pvc| places.iter().any(|place| place.pvcs.contains(&pvc.name_any())))
            .partition(|pvc| ramens.contains(&pvc.name_any()));
        if !ramens.is_empty() {
            let names = some_of(ramens.into_iter().map(ResourceExt::name_any));
            cluster.progress.note(format_args!("Ramen protects the PVCs {names}, so their data is left to it"));
        }
        let (plan, declined) = plan(&places, &pvcs, pods, copied, &Abilities::of(&self.velero, &pvcs).await?);
        if !declined.is_empty() {
            cluster.progress.note(format_args!(
                "a group's settings or a pod's annotation keep the data of the PVCs {} out of the set, \
                 so they can only be recovered with allowEmptyVolumes: true",
                some_of(declined)
            ));
        }
        Ok(plan)
    }

    /// The preferred ones first. A Recipe puts its volume groups between the hooks that make their data consistent.
    fn places(&self, held: Vec<BTreeSet<String>>, pvcs: &[PersistentVolumeClaim]) -> Vec<Place> {
        let matching = |selectors: &[LabelSelector]| {
            let pvcs = pvcs.iter().filter(|pvc| Labels::from(pvc.metadata.labels.clone()).matches_any(selectors));
            pvcs.map(ResourceExt::name_any).collect::<BTreeSet<_>>()
        };
        let place = |at, group: &CaptureGroup, pvcs, holds_objects| Place {
            group: group.name.clone(),
            at,
            settings: group.volumes.clone(),
            pvcs,
            holds_objects,
            stopped: BTreeSet::new(),
        };
        let recipes = self.protection.placed_volume_groups();
        let mut places =
            recipes.map(|(at, group)| place(at, group, matching(&group.filter.selectors), false)).collect_vec();
        let after_groups = self.order.iter().positions(|entry| matches!(entry, Entry::Work(_))).map(|index| index + 1);
        places.extend(after_groups.zip(&self.groups).zip(held).map(|((at, group), pvcs)| place(at, group, pvcs, true)));

        if let (Some(last), selectors @ [_, ..]) = (places.last(), self.protection.ramens_claims.as_slice()) {
            let mut pvcs = matching(selectors);
            pvcs.retain(|pvc| places.iter().all(|place| !place.pvcs.contains(pvc)));
            places.push(Place { group: SELECTED.into(), at: last.at, pvcs, ..Place::default() });
        }
        places
    }

    /// The pods of the workloads that hooks hold scaled down after this many entries of the order.
    async fn stopped_at(&self, at: usize, types: &[ResourceType], pods: &[Pod]) -> Result<BTreeSet<String>> {
        let before = &self.order[..at];
        let is_undone = |name: &str| before.iter().any(|entry| matches!(entry, Entry::Undo(undone) if undone == name));
        let mut stopped = BTreeSet::new();
        for hook in hooks_in(before).filter(|hook| hook.action == HookAction::ScaleDown && !is_undone(&hook.name)) {
            let finder = Finder::new(&self.velero.cluster, &self.application.namespace, types, &hook.targets)?;
            for workload in finder.list().await? {
                let Ok(selector) = serde_json::from_value(workload.data["spec"]["selector"].clone()) else { continue };
                let its = pods.iter().filter(|pod| Labels::from(pod.metadata.labels.clone()).matches(&selector));
                stopped.extend(its.map(ResourceExt::name_any));
            }
        }
        Ok(stopped)
    }
}
