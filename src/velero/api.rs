//! Velero's objects, and what their status means.

use kube::Api;
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Velero;
use crate::failure::{Result, some_of};
use crate::k8s::{self, Kind, Seen};
use crate::spec::Filter;

pub const BACKUP: Kind = Kind::new("velero.io", "v1", "Backup", "backups");
pub const RESTORE: Kind = Kind::new("velero.io", "v1", "Restore", "restores");
pub const LOCATION: Kind = Kind::new("velero.io", "v1", "BackupStorageLocation", "backupstoragelocations");

/// How often one run tries again after an attempt was spoiled through no fault of its own.
pub const MAX_SETBACKS: u32 = 3;

/// What the API server says of a type that it does not serve.
pub const NOT_SERVED: &str = "could not find the requested resource";

/// How a Backup or Restore has ended.
#[derive(Debug, PartialEq, Eq)]
pub enum End {
    Completed,
    /// Its errors are in its results file.
    PartiallyFailed,
    /// Through no fault of its own, so that another attempt may well succeed.
    Lost(String),
    Failed(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    failure_reason: String,
    validation_errors: Vec<String>,
    progress: Items,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Items {
    total_items: u64,
    #[serde(alias = "itemsBackedUp", alias = "itemsRestored")]
    done: u64,
}

impl Status {
    /// Any phase that is not known to be final means waiting: Velero keeps adding them.
    fn end(&self) -> Option<End> {
        let why = some_of(self.validation_errors.iter().chain([&self.failure_reason]).filter(|why| !why.is_empty()));
        let said = format!("{}: {why}", self.phase);
        Some(match self.phase.as_str() {
            "Completed" => End::Completed,
            "PartiallyFailed" => End::PartiallyFailed,
            "Failed" if why.contains("server starting") => End::Lost(said),
            // A busy Velero that takes Backups side by side may start one again, and then meets its own files.
            "Failed" if why.contains("already exists in object storage") => End::Lost(said),
            // A Restore can reach Velero before the Backup that we have just imported does.
            "FailedValidation" if why.to_lowercase().contains("error retrieving backup") => End::Lost(said),
            "Failed" | "FailedValidation" => End::Failed(said),
            "Deleting" => End::Lost("being deleted".into()),
            _ => return None,
        })
    }
}

/// Sets the scope and the selectors, which Backups and Restores spell alike.
pub fn apply_filter(spec: &mut Value, filter: &Filter) {
    spec["includeClusterResources"] = filter.cluster_scoped.into();
    match filter.selectors.as_slice() {
        [] => {}
        [only] => spec["labelSelector"] = json!(only),
        several => spec["orLabelSelectors"] = json!(several),
    }
}

/// A claim's snapshot hangs on cluster-scoped objects. With no word on those, Velero takes only the related ones.
pub fn admit_snapshots(spec: &mut Value) {
    if spec["includeClusterResources"] == false {
        spec["includeClusterResources"].take();
    }
    spec["includedResources"].as_array_mut().into_iter().for_each(|types| types.push("persistentvolumes".into()));
}

impl Velero {
    pub(super) fn api(&self, kind: &Kind) -> Api<DynamicObject> {
        self.cluster.dynamic_api(kind, &self.namespace)
    }

    pub(super) async fn await_end(&self, kind: &Kind, name: &str) -> Result<End> {
        let what = format!("{} {}/{name}", kind.name, self.namespace);
        k8s::until(&self.cluster.progress, &self.api(kind), name, |object| {
            let Some(object) = object else { return Ok(Seen::Ready(End::Lost("deleted".into()))) };
            let status: Option<Status> = k8s::from_json(&what, &object.data["status"])?;
            let status = status.unwrap_or_default();
            let Items { done, total_items } = status.progress;
            Ok(match (status.end(), status.phase.as_str()) {
                (Some(end), _) => Seen::Ready(end),
                (None, "" | "New") => Seen::Waiting(format!("{what} (New: Velero is busy, or not running)")),
                (None, "Queued") => Seen::Waiting(format!(
                    "{what} (Queued: if no other Backup is at work, Velero's queue is stuck, and a restart frees it)"
                )),
                (None, phase) => Seen::Waiting(format!("{what} ({phase}, {done} of {total_items} items)")),
            })
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(status: Value) -> Option<End> {
        Status::deserialize(status).unwrap().end()
    }

    #[test]
    fn r10_only_final_phases_end_the_wait() {
        let waiting = "New Queued ReadyToStart InProgress WaitingForPluginOperations \
            WaitingForPluginOperationsPartiallyFailed Finalizing FinalizingPartiallyFailed InventedTomorrow";
        for phase in waiting.split(' ').chain([""]) {
            assert_eq!(end(json!({"phase": phase})), None, "{phase}");
        }
        assert_eq!(end(json!({"phase": "Completed"})), Some(End::Completed));
        assert_eq!(end(json!({"phase": "PartiallyFailed"})), Some(End::PartiallyFailed));
        let twice = "backup execution failed: backup already exists in object storage";
        assert!(matches!(end(json!({"phase": "Failed", "failureReason": twice})), Some(End::Lost(_))));
        let invalid = end(json!({"phase": "FailedValidation", "validationErrors": ["a", "b"]}));
        assert_eq!(invalid, Some(End::Failed("FailedValidation: a, b".into())));
    }
}
