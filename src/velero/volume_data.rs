//! Which claims' data a Backup holds, by Velero's own files.

pub mod ramen;

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;

use super::labels::Labels;

const PVC_NAME: &str = "velero.io/pvc-name";
const CSI: &str = "CSISnapshot";

#[derive(Default)]
pub struct VolumeData {
    /// Of file-system backups, as Velero's objects.
    pub pod_volumes: Vec<DynamicObject>,
    /// Velero's word on how each volume was backed up, or why it was not.
    pub volumes: Vec<Value>,
}

impl VolumeData {
    /// The pod and the claim of each volume whose files have been copied. An `emptyDir` has no claim.
    pub fn copies(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.pod_volumes.iter().filter(|copy| copy.data["status"]["phase"] == "Completed").map(|copy| {
            let pod = copy.data["spec"]["pod"]["name"].as_str().unwrap_or_default();
            (pod, copy.annotations().get(PVC_NAME).map(String::as_str))
        })
    }

    /// The size of the files that have been copied, by PVC.
    pub fn file_bytes(&self) -> BTreeMap<String, u64> {
        let copies = self.pod_volumes.iter().filter(|copy| copy.data["status"]["phase"] == "Completed");
        let bytes = |copy: &DynamicObject| copy.data["status"]["progress"]["totalBytes"].as_u64().unwrap_or(0);
        copies.filter_map(|copy| Some((copy.annotations().get(PVC_NAME)?.clone(), bytes(copy)))).collect()
    }

    pub fn has_snapshot_of(&self, claim: &str) -> bool {
        let is_snapshot = |volume: &Value| volume["backupMethod"].as_str().is_some_and(|how| how.ends_with("Snapshot"));
        self.words_on(claim).any(|volume| is_snapshot(volume) && volume["result"] == "succeeded")
    }

    pub fn has_moved_snapshot_of(&self, pvc: &str) -> bool {
        self.has_snapshot_of(pvc) && self.words_on(pvc).any(|volume| volume["snapshotDataMoved"] == true)
    }

    /// The pods through which the PVC's files have been copied.
    pub fn pods_with_files_of(&self, pvc: &str) -> impl Iterator<Item = &str> {
        self.copies().filter(move |(_, of)| *of == Some(pvc)).map(|(pod, _)| pod)
    }

    /// The name that the pod has for the PVC whose files have been copied through it.
    pub fn volume_with_files_of(&self, pod: &str, pvc: &str) -> Option<&str> {
        let is_it = |copy: &&DynamicObject| {
            copy.data["spec"]["pod"]["name"] == pod && copy.annotations().get(PVC_NAME).is_some_and(|name| name == pvc)
        };
        self.pod_volumes.iter().find(is_it)?.data["spec"]["volume"].as_str()
    }

    /// Why Velero has passed the PVC over, if it says.
    pub fn reason_to_skip(&self, pvc: &str) -> Option<&str> {
        self.words_on(pvc).find_map(|volume| volume["skippedReason"].as_str()).map(|why| why.trim_end_matches(';'))
    }

    /// Whether a Restore, by what it says of its `restored` volumes, has left the claim's CSI snapshot unused.
    ///
    /// A Velero that has not been told of CSI makes the claim with nothing in it, and completes.
    pub fn is_passed_over(&self, claim: &str, restored: &[Value]) -> bool {
        self.words_on(claim).any(|volume| volume["backupMethod"] == CSI && volume["result"] == "succeeded")
            && !restored.iter().any(|volume| volume["pvcName"] == claim && volume["restoreMethod"] == CSI)
    }

    /// `None` if it holds the claim's data. Otherwise the claim, with Velero's reason if it gives one.
    pub fn lack_of(&self, claim: &str) -> Option<String> {
        let is_held = self.has_snapshot_of(claim) || self.pods_with_files_of(claim).next().is_some();
        (!is_held).then(|| self.reason_to_skip(claim).map_or(claim.to_owned(), |why| format!("{claim} ({why})")))
    }

    fn words_on(&self, claim: &str) -> impl Iterator<Item = &Value> {
        self.volumes.iter().filter(move |volume| volume["pvcName"] == claim)
    }
}

/// Selectors that take the pods or PVCs with the `wanted` labels, and no others but their very twins. None takes all.
pub fn selectors_for<'a>(wanted: &[&Labels], others: impl Iterator<Item = &'a Labels>) -> Vec<LabelSelector> {
    let unwanted = others.filter(|labels| !wanted.contains(labels)).unique().collect_vec();
    let mut selectors = Vec::new();
    for labels in wanted.iter().filter(|_| !unwanted.is_empty()) {
        if !selectors.iter().any(|selector| labels.matches(selector)) {
            selectors.extend(labels.narrowed(&[], &unwanted));
        }
    }
    selectors
}
