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
    /// Of the cluster that it started, which tells that cluster from a later replacement.
    pub cluster_id: Option<u64>,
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
    /// Those that can be read.
    pub async fn notes(&self) -> Result<Vec<Note>> {
        let index = self.bucket.index(&format!("{}restores/", self.folder), ENDING).await?;
        Ok(index.entries.into_iter().map(|(_, note)| note).collect())
    }

    /// The same, but it fails if this request's own note is damaged: passed over, the restore would run twice.
    pub async fn notes_for(&self, request_id: &str) -> Result<Vec<Note>> {
        let own = self.note_path(request_id);
        Ok(tokio::try_join!(self.notes(), self.bucket.get_json::<Note>(&own))?.0)
    }

    pub async fn add_note(&self, note: &Note) -> Result<()> {
        self.bucket.put_json(&self.note_path(&note.request_id), note).await
    }

    fn note_path(&self, request_id: &str) -> String {
        format!("{}restores/{}{ENDING}", self.folder, names::unique_label(&[request_id]))
    }
}
