//! Which claims' data a Backup holds, by Velero's own files.

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;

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
            (pod, copy.annotations().get("velero.io/pvc-name").map(String::as_str))
        })
    }

    pub fn has_snapshot_of(&self, claim: &str) -> bool {
        let is_snapshot = |volume: &Value| volume["backupMethod"].as_str().is_some_and(|how| how.ends_with("Snapshot"));
        self.words_on(claim).any(|volume| is_snapshot(volume) && volume["result"] == "succeeded")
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
        let is_held = self.has_snapshot_of(claim) || self.copies().any(|(_, of)| of == Some(claim));
        let reason = self.words_on(claim).find_map(|volume| volume["skippedReason"].as_str());
        (!is_held).then(|| reason.map_or(claim.to_owned(), |why| format!("{claim} ({})", why.trim_end_matches(';'))))
    }

    fn words_on(&self, claim: &str) -> impl Iterator<Item = &Value> {
        self.volumes.iter().filter(move |volume| volume["pvcName"] == claim)
    }
}
