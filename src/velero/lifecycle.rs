//! Making a stored Backup known to Velero, and having Velero delete one.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use kube::api::{DynamicObject, ObjectMeta};
use serde_json::json;

use super::api::{BACKUP, server_arguments};
use super::location::Location;
use super::{Velero, stored};
use crate::engine::Request;
use crate::failure::{Reason, Result, some_of};
use crate::k8s::{self, Kind, Seen};

const DELETION: Kind = Kind::new("velero.io", "v1", "DeleteBackupRequest", "deletebackuprequests");
/// How often a deletion that has not ended is looked at, to see whether Velero has been restarted under it.
const BETWEEN_LOOKS: Duration = Duration::from_secs(5);
/// Where Velero's pods cannot be seen, a deletion that has been in progress for this long counts as cut short.
const LONGEST_DELETION: SignedDuration = SignedDuration::from_mins(5);
const POD_VOLUME: Kind = Kind::new("velero.io", "v1", "PodVolumeBackup", "podvolumebackups");

/// What creates a stored object anew, with its status: Velero's types have no subresource for that.
fn anew(kind: &Kind, stored: DynamicObject) -> DynamicObject {
    let ObjectMeta { name, labels, annotations, .. } = stored.metadata;
    kind.object(ObjectMeta { name, labels, annotations, ..ObjectMeta::default() }, stored.data)
}

/// When Velero took the request up, which is its last write to it before the end.
fn in_progress_since(deletion: &DynamicObject) -> Option<Timestamp> {
    let writes = deletion.managed_fields().iter().filter_map(|manager| manager.time.clone());
    let last = writes.chain(deletion.creation_timestamp()).map(|time| time.0).max();
    last.filter(|_| deletion.data["status"]["phase"] == "InProgress")
}

/// When the process of Velero's server was last started, if this pod runs it.
fn server_start(pod: &Pod) -> Option<Timestamp> {
    server_arguments(pod)?;
    let containers = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
    containers.filter_map(|it| Some(it.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0)).max()
}

/// Times are in whole seconds. A tie counts as a restart, since asking once too often costs less than waiting for ever.
fn is_cut_short(begun: Timestamp, server_starts: &[Timestamp], now: Timestamp) -> bool {
    match server_starts.iter().min() {
        Some(oldest) => *oldest >= begun,
        None => now.duration_since(begun) > LONGEST_DELETION,
    }
}

impl Velero {
    /// Does what Velero's sync would do within a minute or two. `None` if the Backup is not in the bucket.
    pub(super) async fn import(&self, location: &Location, name: &str) -> Result<Option<DynamicObject>> {
        let Some(stored) = stored::metadata(&location.bucket, name).await? else { return Ok(None) };
        if !stored.data["spec"].is_object() {
            return Err(Reason::SetDamaged.failed(format!("the stored metadata of the Backup {name} has no spec")));
        }
        let mut backup = anew(&BACKUP, stored);
        backup.metadata.name = Some(name.to_owned());
        backup.labels_mut().insert("velero.io/storage-location".into(), location.name.clone());
        backup.data["spec"]["storageLocation"] = json!(location.name);
        // Velero would carry out one that has not ended, with whatever hooks and namespaces it names.
        if !matches!(backup.data["status"]["phase"].as_str(), Some("Completed" | "PartiallyFailed")) {
            backup.data["status"] = json!({"phase": "Failed"});
        }
        // Velero deletes an expired Backup from the bucket the moment that it sees one.
        backup.data["status"]["expiration"].take();
        k8s::create_own(&self.api(&BACKUP), &backup).await.map(Some)
    }

    /// Without these, a Restore brings pods back with empty volumes.
    pub(super) async fn import_pod_volumes(&self, backup: &DynamicObject, stored: &[DynamicObject]) -> Result<()> {
        for stored in
            stored.iter().filter(|it| it.data["status"]["phase"] == "Completed" && it.data["spec"].is_object())
        {
            let mut volume = anew(&POD_VOLUME, stored.clone());
            volume.labels_mut().insert("velero.io/backup-uid".into(), k8s::uid_of(backup));
            volume.owner_references_mut().extend(kube::Resource::controller_owner_ref(backup, &BACKUP.resource()));
            volume.data["spec"]["backupStorageLocation"] = backup.data["spec"]["storageLocation"].clone();
            k8s::create_or_get(&self.api(&POD_VOLUME), &volume).await?;
        }
        Ok(())
    }

    /// Deletes a Backup with its files. Velero goes by name, so it is asked only if both are `owner`'s.
    ///
    /// One that cannot be deleted is left with a note: that is no reason to fail a capture.
    pub(super) async fn delete_backup(&self, location: &Location, name: &str, owner: &Request) -> Result<()> {
        let mark = k8s::request_mark(owner);
        let is_owners = |backup: &DynamicObject| k8s::mark_on(backup) == Some(&mark);
        let (stored, live) = (stored::metadata(&location.bucket, name).await, self.api(&BACKUP).get_opt(name).await?);
        let refusal = match (stored, live) {
            (Ok(None), None) => None,
            (Ok(stored), live) if stored.iter().chain(&live).all(is_owners) => {
                let backup = if live.is_some() { live } else { self.import(location, name).await? };
                self.await_end(&BACKUP, name).await?;
                let uid = backup.as_ref().map(k8s::uid_of).unwrap_or_default();
                if backup.is_some_and(|backup| backup.data["spec"]["resourcePolicy"]["name"] == name) {
                    k8s::delete_own(&self.cluster.api::<ConfigMap>(&self.namespace), name, owner).await?;
                }
                loop {
                    tokio::select! {
                        refusal = self.ask_to_delete(name, &uid, owner) => break refusal?,
                        cut_short = self.until_cut_short(name) => cut_short?,
                    }
                    k8s::delete_own(&self.api(&DELETION), name, owner).await?;
                }
            }
            _ => Some("its files cannot be shown to be ours".into()),
        };
        if let Some(why) = refusal {
            self.cluster.progress.note(format_args!("the Backup {name} is not deleted: {why}"));
        }
        Ok(())
    }

    /// Velero never takes up a deletion again that its restart has interrupted. This ends only for such a one.
    async fn until_cut_short(&self, name: &str) -> Result<()> {
        loop {
            tokio::time::sleep(BETWEEN_LOOKS).await;
            let Some(begun) = self.api(&DELETION).get_opt(name).await?.as_ref().and_then(in_progress_since) else {
                continue;
            };
            let pods = self.running_pods().await?.unwrap_or_default();
            let starts: Vec<Timestamp> = pods.iter().filter_map(server_start).collect();
            if is_cut_short(begun, &starts, self.cluster.now().await?) {
                return Ok(());
            }
        }
    }

    /// Gives Velero's reasons if it will not.
    async fn ask_to_delete(&self, name: &str, uid: &str, owner: &Request) -> Result<Option<String>> {
        let (progress, deletions, backups) = (&self.cluster.progress, self.api(&DELETION), self.api(&BACKUP));
        k8s::create_own(
            &deletions,
            &DELETION.object(k8s::own_metadata(name, owner), json!({"spec": {"backupName": name}})),
        )
        .await?;
        let refused = k8s::until(progress, &deletions, name, |deletion| {
            let errors = deletion.and_then(|deletion| deletion.data["status"]["errors"].as_array());
            Ok(match errors.filter(|errors| !errors.is_empty()) {
                Some(errors) => Seen::Ready(k8s::redact_blindly(&some_of(errors))),
                None => Seen::Waiting(format!("Velero to delete the Backup {name}")),
            })
        });
        tokio::select! {
            gone = k8s::gone(progress, &backups, "the Backup", name, uid) => gone.map(|()| None),
            errors = refused => {
                k8s::delete_own(&deletions, name, owner).await?;
                errors.map(Some)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn only_a_deletion_that_an_earlier_velero_began_is_cut_short() {
        let deletion = |phase: &str| {
            let managers =
                [json!({"manager": "stepback", "time": at(10)}), json!({"manager": "velero", "time": at(100)})];
            let metadata = json!({"creationTimestamp": at(10), "managedFields": managers});
            serde_json::from_value(json!({"metadata": metadata, "status": {"phase": phase}})).unwrap()
        };
        assert_eq!(in_progress_since(&deletion("New")), None, "it is queued");
        let begun = in_progress_since(&deletion("InProgress")).unwrap();

        assert!(!is_cut_short(begun, &[at(0)], at(9000)), "it is slow");
        assert!(!is_cut_short(begun, &[at(50)], at(9000)), "it was still queued at the restart");
        assert!(!is_cut_short(begun, &[at(0), at(200)], at(210)), "the old server is still at work");
        assert!(is_cut_short(begun, &[at(200)], at(210)));
        assert!(!is_cut_short(begun, &[], at(210)));
        assert!(is_cut_short(begun, &[], at(9000)));
    }
}
