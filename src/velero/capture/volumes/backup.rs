//! One Backup of volumes: some PVCs, the pods that mount them, and a policy that keeps Velero to their data.
//!
//! Velero can be told no names. It selects objects by labels, and volumes by class, size and labels. Where those do not
//! tell two PVCs apart, it copies both.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::{Value, json};

use super::abilities::class_of;
use super::{Lack, Method, VolumeBackup};
use crate::engine::Journal;
use crate::failure::Result;
use crate::k8s;
use crate::spec::{CaptureGroup, Filter, Volumes};
use crate::velero::archive::ObjectId;
use crate::velero::capture::take::Subject;
use crate::velero::capture::{Capture, Choices};
use crate::velero::catalog::{CLAIMS, PODS};
use crate::velero::labels::Labels;
use crate::velero::volume_data::{VolumeData, selectors_for};

impl VolumeBackup {
    fn uses(&self, method: Method) -> bool {
        self.pvcs.values().any(|it| *it == Some(method))
    }

    fn method_of(&self, pvc: &str) -> Option<Method> {
        self.pvcs.get(pvc).copied().flatten()
    }

    fn is_for(&self, pod: &Pod) -> bool {
        !k8s::has_ended(pod) && k8s::claims_of(pod).any(|pvc| self.method_of(pvc).is_some())
    }

    /// The pods come along with snapshots too, because Velero runs the backup hooks in their annotations around those.
    pub(super) fn selectors(&self, pvcs: &[PersistentVolumeClaim], pods: &[Pod]) -> Vec<LabelSelector> {
        let pvcs = pvcs.iter().map(|pvc| (self.pvcs.contains_key(&pvc.name_any()), &pvc.metadata));
        let objects = pvcs.chain(pods.iter().map(|pod| (self.is_for(pod), &pod.metadata)));
        let (wanted, others): (Vec<_>, Vec<_>) = objects.partition(|(is_wanted, _)| *is_wanted);
        let [wanted, others] =
            [wanted, others].map(|it| it.iter().map(|(_, it)| Labels::from(it.labels.clone())).collect_vec());
        selectors_for(&wanted.iter().collect_vec(), others.iter())
    }

    /// Velero follows the first rule that fits a volume. Where none does, it copies files unless the pod has opted out.
    pub(super) fn policy(&self, pvcs: &[PersistentVolumeClaim], pods: &[Pod], selectors: &[LabelSelector]) -> Value {
        let rule = |conditions: Value, action: &str| json!({"conditions": conditions, "action": {"type": action}});
        let is_selected = |labels: &Option<_>| Labels::from(labels.clone()).matches_any(selectors);
        let taken_pods = pods.iter().filter(|pod| is_selected(&pod.metadata.labels));
        let mounted: BTreeSet<&String> = taken_pods.flat_map(k8s::claims_of).collect();
        let (wanted, others): (Vec<_>, Vec<_>) =
            pvcs.iter().filter(|pvc| k8s::is_bound(pvc)).partition(|pvc| self.method_of(&pvc.name_any()).is_some());

        // Only a PersistentVolume has a capacity, so this skips emptyDirs and all else that is not a bound PVC.
        let mut rules = vec![rule(json!({"capacity": "0,1"}), "skip")];
        let in_reach =
            others.iter().filter(|pvc| mounted.contains(&pvc.name_any()) || is_selected(&pvc.metadata.labels));
        rules.extend(in_reach.filter_map(|pvc| tell_apart(pvc, &wanted)).map(|conditions| rule(conditions, "skip")));
        let by_snapshot = wanted.iter().filter(|pvc| self.method_of(&pvc.name_any()) != Some(Method::Files));
        let classes: BTreeSet<&str> = by_snapshot.filter_map(|pvc| class_of(pvc)).collect();
        rules.extend((!classes.is_empty()).then(|| rule(json!({"storageClass": classes}), "snapshot")));
        json!(rules)
    }

    /// The PVCs that it was to copy and has not. Files are of no use without the pod that they were read through.
    pub fn lacks(&self, namespace: &str, data: &VolumeData, held: &BTreeSet<ObjectId>) -> BTreeMap<String, Lack> {
        let has = |type_name, name: &str| held.contains(&ObjectId::new(type_name, Some(namespace), name));
        let is_copied = |pvc: &str| {
            has(CLAIMS, pvc) && (data.has_snapshot_of(pvc) || data.pods_with_files_of(pvc).any(|pod| has(PODS, pod)))
        };
        let lack = |pvc: &String| {
            let why = match data.reason_to_skip(pvc) {
                Some(reason) => format!("Velero has passed it over: {reason}"),
                None => "Velero has not copied it; files need a running pod and the node agent".to_owned(),
            };
            (pvc.clone(), Lack { group: self.group.clone(), why })
        };
        self.pvcs.keys().filter(|pvc| self.method_of(pvc).is_some() && !is_copied(pvc)).map(lack).collect()
    }
}

/// The conditions of a volume policy that `pvc` meets and none of `wanted` does. Older Veleros do not know `pvcLabels`.
fn tell_apart(pvc: &PersistentVolumeClaim, wanted: &[&PersistentVolumeClaim]) -> Option<Value> {
    fn size_of(pvc: &PersistentVolumeClaim) -> Option<&str> {
        Some(&pvc.status.as_ref()?.capacity.as_ref()?.get("storage")?.0)
    }
    let size = size_of(pvc)?;
    let mut conditions = json!({"capacity": format!("{size},{size}"), "storageClass": Vec::from_iter(class_of(pvc))});
    let is_of_its_class = |other| class_of(pvc).is_none_or(|class| class_of(other) == Some(class));
    let alike = wanted.iter().filter(|other| size_of(other) == Some(size) && is_of_its_class(other)).collect_vec();
    if !alike.is_empty() {
        conditions["pvcLabels"] = json!(pvc.labels());
    }
    let has_its_labels =
        |other: &PersistentVolumeClaim| pvc.labels().iter().all(|(key, it)| other.labels().get(key) == Some(it));
    (!alike.iter().any(|other| has_its_labels(other))).then_some(conditions)
}

impl Capture {
    pub(in crate::velero::capture) async fn take_volumes(
        &self,
        journal: &Journal<Choices>,
        index: usize,
        planned: &VolumeBackup,
    ) -> Result<()> {
        let cluster = &self.velero.cluster;
        let namespace = &self.application.namespace;
        // Pods come and go, so they are looked up now and not by the plan.
        let pvcs = cluster.api::<PersistentVolumeClaim>(namespace).list(&ListParams::default()).await?.items;
        let pods = cluster.api::<Pod>(namespace).list(&ListParams::default()).await?.items;
        let selectors = planned.selectors(&pvcs, &pods);
        let policy = planned.policy(&pvcs, &pods, &selectors);
        let group = CaptureGroup {
            name: planned.group.clone(),
            filter: Filter { included: vec![CLAIMS.into(), PODS.into()], selectors, ..Filter::default() },
            volumes: Volumes {
                // The policy asks for the snapshots, since this setting would ask for one of every volume.
                snapshot_volumes: Some(false),
                snapshot_move_data: Some(planned.uses(Method::MovedSnapshot)),
                default_volumes_to_fs_backup: Some(planned.uses(Method::Files)),
                volume_snapshot_locations: Vec::new(),
            },
            // What it has failed to copy makes the set incomplete, and the rest is still worth having.
            allow_partial: true,
            ..CaptureGroup::default()
        };
        let choices = journal.choices();
        let subject = Subject::Volumes {
            selection: self.selection(&group, &choices.types)?,
            planned,
            settings: &group.volumes,
            has_snapshots: planned.uses(Method::Snapshot) || planned.uses(Method::MovedSnapshot),
            policy,
        };
        self.take(journal, index, &group, &subject).await
    }
}
