//! Velero's objects, and what their status means.

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DynamicObject, ListParams};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Velero;
use crate::failure::{Failure, Reason, Result, some_of};
use crate::k8s::{self, Kind, Seen};
use crate::spec::Filter;

pub const BACKUP: Kind = Kind::new("velero.io", "v1", "Backup", "backups");
pub const RESTORE: Kind = Kind::new("velero.io", "v1", "Restore", "restores");
pub const LOCATION: Kind = Kind::new("velero.io", "v1", "BackupStorageLocation", "backupstoragelocations");

/// Velero's record of a snapshot that it has moved into the bucket.
pub const DATA_UPLOADS: &str = "datauploads.velero.io";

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
        let said = format!("{}: {}", self.phase, k8s::redact_blindly(&why));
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

    /// How a Restore has fared with its objects, while volume data is still on its way.
    fn end_but_for_data(&self) -> Option<End> {
        match self.phase.as_str() {
            "WaitingForPluginOperations" => Some(End::Completed),
            "WaitingForPluginOperationsPartiallyFailed" => Some(End::PartiallyFailed),
            _ => self.end(),
        }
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

pub fn restores_moved_data(restore: &DynamicObject) -> bool {
    restore.data["spec"]["includedResources"].as_array().is_some_and(|types| types.iter().any(|of| of == DATA_UPLOADS))
}

/// The command line of Velero's server, if this pod runs it.
pub fn server_arguments(pod: &Pod) -> Option<Vec<&str>> {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let mut lines =
        containers.map(|it| it.command.iter().chain(&it.args).flatten().map(String::as_str).collect::<Vec<_>>());
    lines.find(|line| line.contains(&"server") && !line.contains(&"node-agent") && line[0].contains("velero"))
}

impl Velero {
    /// The running pods in Velero's namespace. `None` without the permission to list them, which is optional.
    pub(super) async fn running_pods(&self) -> Result<Option<Vec<Pod>>> {
        let running = ListParams::default().fields("status.phase=Running");
        match self.cluster.api::<Pod>(&self.namespace).list(&running).await.map_err(Failure::from) {
            Err(failure) if failure.reason == Reason::Forbidden => Ok(None),
            listed => Ok(Some(listed?.items)),
        }
    }

    pub(super) fn api(&self, kind: &Kind) -> Api<DynamicObject> {
        self.cluster.dynamic_api(kind, &self.namespace)
    }

    /// For a Restore of moved snapshots, that is when its objects are written: Velero may fill a volume only once a
    /// pod of a later Restore asks for it. [`Self::await_moved_data`] sees such a Restore out.
    pub(super) async fn await_end(&self, kind: &Kind, name: &str) -> Result<End> {
        self.await_status(kind, name, |object, status| match *kind == RESTORE && restores_moved_data(object) {
            true => status.end_but_for_data(),
            false => status.end(),
        })
        .await
    }

    pub(super) async fn await_moved_data(&self, restore: &str) -> Result<End> {
        self.await_status(&RESTORE, restore, |_, status| status.end()).await
    }

    async fn await_status(
        &self,
        kind: &Kind,
        name: &str,
        end_of: impl Fn(&DynamicObject, &Status) -> Option<End>,
    ) -> Result<End> {
        let what = format!("{} {}/{name}", kind.name, self.namespace);
        k8s::until(&self.cluster.progress, &self.api(kind), name, |object| {
            let Some(object) = object else { return Ok(Seen::Ready(End::Lost("deleted".into()))) };
            let status: Option<Status> = k8s::from_json(&what, &object.data["status"])?;
            let status = status.unwrap_or_default();
            let Items { done, total_items } = status.progress;
            Ok(match (end_of(object, &status), status.phase.as_str()) {
                (Some(end), _) => Seen::Ready(end),
                (None, "" | "New") => Seen::Waiting(format!("{what} (New: Velero is busy, or not running)")),
                (None, "Queued") => Seen::Waiting(format!(
                    "{what} (Queued: if no other Backup is at work, Velero's queue is stuck, and a restart frees it)"
                )),
                (None, "WaitingForPluginOperations") if restores_moved_data(object) && *kind == RESTORE => {
                    Seen::Waiting(format!(
                        "{what} to download volume data (under WaitForFirstConsumer, a PVC needs a pod)"
                    ))
                }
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
