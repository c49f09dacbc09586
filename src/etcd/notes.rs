//! Notes of finished restores, on the target and in the repository. They outlive the record, and the cluster.

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::{Deserialize, Serialize};

use super::repository::Snapshots;
use super::workload::Workload;
use crate::failure::{Reason, Result};
use crate::names;

pub const ANNOTATION: &str = "stepback.dev/restores";
/// The annotation keeps the latest. The repository and the records keep all.
const MAX_ON_TARGET: usize = 50;
const ENDING: &str = ".restore.json";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Note {
    pub request_id: String,
    pub meaning: String,
    pub time: Timestamp,
    /// At which the cluster started. A later restore of a dead cluster learns from this how high to start.
    pub revision: i64,
    /// The origin of the snapshot, which the database's later snapshots are linked to.
    pub origin: Option<String>,
    pub rolled_back: bool,
}

pub fn on_target(workload: &Workload) -> Result<Vec<Note>> {
    on_object(workload.top())
}

fn on_object(object: &DynamicObject) -> Result<Vec<Note>> {
    serde_json::from_str(object.annotations().get(ANNOTATION).map_or("[]", String::as_str)).map_err(|error| {
        let damaged = format!("the annotation {ANNOTATION} of {} cannot be read: {error}", object.name_any());
        Reason::UnreadableData.failed(damaged).hint("Remove it.")
    })
}

/// The annotation's value with `note` added.
pub fn added_to(object: &DynamicObject, note: &Note) -> Result<String> {
    let mut notes = on_object(object)?;
    notes.retain(|earlier| earlier.request_id != note.request_id);
    notes.push(note.clone());
    Ok(serde_json::json!(notes[notes.len().saturating_sub(MAX_ON_TARGET)..]).to_string())
}

impl Snapshots {
    pub async fn notes(&self) -> Result<Vec<Note>> {
        self.bucket.get_all_json(&format!("{}restores/", self.folder), ENDING).await
    }

    pub async fn add_note(&self, note: &Note) -> Result<()> {
        self.bucket
            .put_json(&format!("{}restores/{}{ENDING}", self.folder, names::unique_label(&[&note.request_id])), note)
            .await
    }
}
