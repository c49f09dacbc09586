//! Choosing a snapshot from a KubeStash Repository.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Database;
use crate::failure::{Reason, Result, some_of};
use crate::k8s::{self, Kind};
use crate::spec::Restore;

pub const REPOSITORY: Kind = Kind::new("storage.kubestash.com", "v1alpha1", "Repository", "repositories");
pub const SESSION: Kind = Kind::new("core.kubestash.com", "v1alpha1", "RestoreSession", "restoresessions");
const SNAPSHOT: Kind = Kind::new("storage.kubestash.com", "v1alpha1", "Snapshot", "snapshots");
const ADDON: Kind = Kind::new("addons.kubestash.com", "v1alpha1", "Addon", "addons");
pub const ETCD_ADDON: &str = "etcd-addon";
/// The task has had both names.
const TASKS: [&str; 2] = ["etcd-restore", "etcd-backup-restore"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stashed {
    pub snapshot: String,
    pub task: String,
    /// The RestoreSession's `dataSource`.
    pub data_source: Value,
}

impl Database {
    /// This database's full and successful snapshots with their times, newest first.
    pub(super) async fn kubestash_snapshots(&self, repository: &DynamicObject) -> Result<Vec<(String, Timestamp)>> {
        let all = k8s::list_if_served(&self.cluster.dynamic_api(&SNAPSHOT, &self.namespace)).await?;
        let is_usable = |snapshot: &&DynamicObject| {
            let (spec, status) = (&snapshot.data["spec"], &snapshot.data["status"]);
            let is_ours = spec["repository"] == repository.name_any() && self.is_named_by(&spec["appRef"]);
            let is_whole =
                spec["type"] == "FullBackup" && status["phase"] == "Succeeded" && status["integrity"] != false;
            is_ours && is_whole && snapshot.metadata.deletion_timestamp.is_none()
        };
        let timed = all
            .iter()
            .filter(is_usable)
            .filter_map(|snapshot| Some((snapshot.name_any(), time_of(&snapshot.data["status"])?)));
        Ok(timed.sorted_by_key(|(_, time)| *time).rev().collect())
    }

    pub(super) async fn choose_stashed(&self, repository: &DynamicObject, restore: &Restore) -> Result<Stashed> {
        let (name, usable) = (repository.name_any(), self.kubestash_snapshots(repository).await?);
        let is_wanted = |(snapshot, time): &&(String, Timestamp)| {
            restore.snapshot.as_ref().is_none_or(|named| named == snapshot)
                && restore.recovery_timestamp.is_none_or(|limit| *time <= limit)
        };
        let Some((snapshot, _)) = usable.iter().find(is_wanted) else {
            let wanted = restore.snapshot.as_ref().map(|named| format!(" named {named}"));
            let wanted =
                wanted.or(restore.recovery_timestamp.map(|limit| format!(" at or before {limit}"))).unwrap_or_default();
            let missing = format!("the Repository {name} has no successful full Snapshot of this database{wanted}");
            let known = some_of(usable.iter().map(|(snapshot, time)| format!("{snapshot} of {time}")));
            let hint =
                if known.is_empty() { "Check the repository's name.".into() } else { format!("There are {known}.") };
            return Err(Reason::SnapshotNotFound.refused(missing).hint(hint));
        };

        let mut data_source =
            json!({"namespace": self.namespace, "repository": name, "snapshot": snapshot, "components": ["dump"]});
        if let Some(key) = &restore.encryption_secret {
            if self.secret(key).await?.text("RESTIC_PASSWORD").is_none() {
                let keyless =
                    Reason::RepositoryUnusable.refused(format!("the Secret {} has no RESTIC_PASSWORD", key.name));
                return Err(keyless.hint("Name the Secret that the backups were encrypted with."));
            }
            data_source["encryptionSecret"] = json!({"name": key.name, "namespace": self.namespace_of(key)});
        } else if let Some(key) = repository.data["spec"]["encryptionSecret"]["name"].as_str() {
            let encrypted = Reason::RepositoryUnusable.refused(format!("the Repository {name} is encrypted"));
            return Err(encrypted.hint(format!("Set spec.restore.encryptionSecret. The Repository names {key}.")));
        }
        Ok(Stashed { snapshot: snapshot.clone(), task: self.restore_task().await?, data_source })
    }

    /// KubeStash would find a wrong name only after the old cluster has gone.
    async fn restore_task(&self) -> Result<String> {
        let addon =
            k8s::get_if_served(&Api::all_with(self.cluster.client.clone(), &ADDON.resource()), ETCD_ADDON).await?;
        let tasks =
            addon.iter().filter_map(|addon| addon.data["spec"]["restoreTasks"].as_array()).flatten().collect_vec();
        let task = TASKS.into_iter().find(|wanted| tasks.iter().any(|task| task["name"] == *wanted));
        task.map(str::to_owned).ok_or_else(|| {
            let missing =
                format!("there is no KubeStash Addon {ETCD_ADDON} with a restore task {}", TASKS.join(" or "));
            Reason::RepositoryUnusable.refused(missing).hint("Install KubeDB's catalog for KubeStash.")
        })
    }
}

/// When the dump ended, in either of the places where KubeStash has kept that, or else when its session began.
fn time_of(status: &Value) -> Option<Timestamp> {
    let stats = &status["components"]["dump"]["resticStats"][0];
    [&stats["summary"]["endTime"], &stats["endTime"], &status["snapshotTime"]]
        .iter()
        .find_map(|time| time.as_str()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dumps_end_is_found_in_both_schemas() {
        let (start, end) = ("2027-01-01T00:00:00Z", "2027-01-01T00:05:00Z");
        let time = |stats| {
            time_of(&json!({"snapshotTime": start, "components": {"dump": {"resticStats": [stats]}}}))
                .unwrap()
                .to_string()
        };
        assert_eq!(
            [time(json!({"summary": {"endTime": end}})), time(json!({"endTime": end})), time(json!({}))],
            [end, end, start]
        );
    }
}
