//! KubeDB's EtcdOpsRequest: a snapshot to take, or one to restore.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::fields::{Field, Fields};
use super::{keep, parse_duration, parse_time};
use crate::history::retention::Keep;

#[derive(Clone, Debug, PartialEq)]
pub struct EtcdRequest {
    pub settings: EtcdSettings,
    pub action: EtcdAction,
}

/// What both types of request have. A restore records it, so that its rollback needs no document.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EtcdSettings {
    pub database: String,
    /// Bounds each step.
    pub timeout: Duration,
    pub credentials_secret: Option<Reference>,
    pub repository: Reference,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EtcdAction {
    Snapshot(Snapshot),
    Restore(Restore),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub keep: Keep,
}

/// What is serialised here is part of a request's meaning.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Restore {
    pub recovery_timestamp: Option<Timestamp>,
    pub snapshot: Option<String>,
    #[serde(skip)]
    pub encryption_secret: Option<Reference>,
    #[serde(skip)]
    pub keep_old_volumes: bool,
    #[serde(skip)]
    pub allow_missing_checksum: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reference {
    pub name: String,
    pub namespace: Option<String>,
}

pub fn read(mut spec: Fields) -> Option<EtcdRequest> {
    spec.accept(&["apply", "maxRetries"]);
    let is_restore = spec.required("type").choice(&[("Restore", true), ("Snapshot", false)]);
    let mut database = spec.required("databaseRef").fields();
    let name = database.required("name").name();
    database.finish();
    let timeout = spec.required("timeout").parsed(parse_duration);
    let credentials_secret = reference(spec.get("credentialsSecret"));

    let (repository, action) = if is_restore? {
        spec.refuse("snapshot", "belongs to type Snapshot; restore.snapshot names the one to restore");
        restore(spec.required("restore").fields())
    } else {
        spec.refuse("restore", "belongs to type Restore");
        snapshot(spec.required("snapshot").fields())
    };
    spec.finish();
    let settings = EtcdSettings { database: name?, timeout: timeout?, credentials_secret, repository: repository? };
    Some(EtcdRequest { settings, action })
}

fn restore(mut fields: Fields) -> (Option<Reference>, EtcdAction) {
    let repository = reference(fields.required("fullDBRepository"));
    // Go prints an unset time as the year 1.
    let is_real = |time: &Timestamp| *time > Timestamp::UNIX_EPOCH;
    let restore = Restore {
        recovery_timestamp: fields.get("recoveryTimestamp").parsed(parse_time).filter(is_real),
        snapshot: fields.get("snapshot").text(),
        encryption_secret: reference(fields.get("encryptionSecret")),
        keep_old_volumes: fields.get("keepOldVolumes").flag(),
        allow_missing_checksum: fields.get("allowMissingChecksum").flag(),
    };
    if restore.recovery_timestamp.is_some() && restore.snapshot.is_some() {
        fields.at.problem("has both recoveryTimestamp and snapshot; keep one");
    }
    fields.finish();
    (repository, EtcdAction::Restore(restore))
}

fn snapshot(mut fields: Fields) -> (Option<Reference>, EtcdAction) {
    let repository = reference(fields.required("repository"));
    let snapshot = Snapshot { keep: keep::read(fields.get("keep")).unwrap_or(Keep::ALL) };
    fields.finish();
    (repository, EtcdAction::Snapshot(snapshot))
}

fn reference(field: Field) -> Option<Reference> {
    let mut fields = field.fields();
    let (name, namespace) = (fields.required("name").name(), fields.get("namespace").namespace());
    fields.finish();
    Some(Reference { name: name?, namespace })
}
