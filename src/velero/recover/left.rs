//! Which selected objects are not restored, so that nothing runs twice and nothing that has ended runs again.

use std::collections::HashSet;

use super::Recover;
use super::plan::CheckedSet;
use super::volumes::VolumePlan;
use crate::velero::archive::ObjectId;
use crate::velero::catalog::{JOBS, PODS};
use crate::velero::item::{Item, Nature};

pub const REPLICA_SETS: &str = "replicasets.apps";

/// The object of Kubernetes' own controller that makes this one again. An operator may not, so it does not count.
pub fn maker(item: &Item) -> Option<ObjectId> {
    let is_made = [PODS, JOBS, REPLICA_SETS, "controllerrevisions.apps"].contains(&item.id.type_name.as_str());
    let owner = item.controller().filter(|_| is_made)?;
    let type_name = match (owner.api_version.as_str(), owner.kind.as_str()) {
        ("apps/v1", kind) => format!("{}s.apps", kind.to_lowercase()),
        ("batch/v1", kind) => format!("{}s.batch", kind.to_lowercase()),
        ("v1", "ReplicationController") => "replicationcontrollers".into(),
        _ => return None,
    };
    Some(ObjectId::new(type_name, item.id.namespace(), &owner.name))
}

/// Its maker and, since a set may hold pods and Deployments without the ReplicaSets between them, that one's.
pub fn makers(item: &Item) -> impl Iterator<Item = ObjectId> + use<> {
    let maker = maker(item);
    let replica_set = maker.as_ref().filter(|maker| maker.type_name == REPLICA_SETS);
    let deployment =
        replica_set.and_then(|it| Some(ObjectId::new("deployments.apps", None, it.name.rsplit_once('-')?.0)));
    maker.into_iter().chain(deployment)
}

impl Recover {
    /// Whether the PVC is not ours to restore: its pod makes an ephemeral one, and Ramen brings back its own.
    pub(super) fn leaves_pvc(&self, pvc: &Item, volumes: &VolumePlan) -> bool {
        let is_ramens = match &volumes.ramens {
            Some(ramens) => ramens.contains(pvc.id.own_name()),
            None => self.protection.ramens_claims.iter().any(|selector| pvc.labels.matches(selector)),
        };
        is_ramens || pvc.controller().is_some_and(|owner| owner.kind == "Pod")
    }

    /// Moves them from each step's `objects` to its `left`. It starts afresh if it has been done before.
    pub(super) fn set_aside(&self, set: &mut CheckedSet, volumes: &VolumePlan) {
        for step in set.steps.iter_mut().filter(|step| !step.left.is_empty()) {
            step.objects.append(&mut step.left);
            step.objects.sort_by(|one, other| one.id.cmp(&other.id));
        }
        let is_spared = |item: &Item| item.id.type_name == PODS && volumes.spared.contains(item.id.own_name());
        let (mut makers_restored, mut needed_for_data) = (HashSet::new(), HashSet::new());
        for step in &set.steps {
            let can_make = |id: &&ObjectId| {
                id.type_name.ends_with(".apps")
                    || id.type_name.ends_with(".batch")
                    || id.type_name == "replicationcontrollers"
            };
            makers_restored.extend(step.objects.iter().map(|item| &item.id).filter(can_make).cloned());
            // Velero fills a volume only through the very pod that it was copied from.
            for pod in step.objects.iter().filter(|item| step.group.carries_data(item) && !is_spared(item)) {
                needed_for_data.extend(
                    [pod.id.clone()].into_iter().chain(maker(pod).filter(|maker| maker.type_name == REPLICA_SETS)),
                );
            }
        }
        let is_left = |item: &Item| match item.nature {
            Nature::Generated | Nature::Spent => true,
            Nature::Claim(_) => self.leaves_pvc(item, volumes),
            _ => {
                is_spared(item)
                    || (makers(item).any(|maker| makers_restored.contains(&maker))
                        && !needed_for_data.contains(&item.id))
            }
        };
        for step in &mut set.steps {
            step.left = step.objects.extract_if(.., |item| is_left(item)).collect();
        }
    }
}
