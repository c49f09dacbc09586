//! The committed sets of one application in a bucket.

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::{Application, Manifest};
use crate::failure::{Reason, Result, some_of};
use crate::s3::Bucket;
use crate::{lineage, names, spec};

/// Any folder but Velero's own six would make the storage location unavailable.
const ROOT: &str = "metadata/stepback/";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum SetChoice {
    #[default]
    Latest,
    AtOrBefore(Timestamp),
    Id(String),
}

impl From<&str> for SetChoice {
    fn from(text: &str) -> Self {
        match spec::parse_time(text) {
            _ if text.eq_ignore_ascii_case("latest") => Self::Latest,
            Ok(time) => Self::AtOrBefore(time),
            Err(_) => Self::Id(text.to_owned()),
        }
    }
}

#[derive(Clone)]
pub struct Sets {
    pub bucket: Bucket,
    folder: String,
}

impl Sets {
    pub fn new(bucket: Bucket, application: &Application) -> Self {
        Self { bucket, folder: format!("{ROOT}{}/{}/", application.namespace, application.name) }
    }

    /// The sets of every application, or of those in one namespace.
    pub fn of_all(bucket: Bucket, namespace: Option<&str>) -> Self {
        Self { bucket, folder: namespace.map_or(ROOT.into(), |namespace| format!("{ROOT}{namespace}/")) }
    }

    /// Newest first.
    pub async fn list(&self) -> Result<Vec<Manifest>> {
        let mut sets: Vec<Manifest> = self.bucket.get_all_json(&self.folder, ".json").await?;
        sets.sort_by_key(|set| std::cmp::Reverse(set.time));
        Ok(sets)
    }

    pub(super) async fn get(&self, id: &str) -> Result<Option<Manifest>> {
        self.bucket.get_json(&self.path(id)).await
    }

    pub(super) async fn commit(&self, manifest: &Manifest) -> Result<()> {
        self.bucket.put_json(&self.path(&manifest.request_id), manifest).await
    }

    /// From here on the set does not exist, whatever is left of its Backups.
    pub(super) async fn withdraw(&self, id: &str) -> Result<()> {
        self.bucket.delete(&self.path(id)).await
    }

    pub(super) async fn choose(&self, choice: &SetChoice) -> Result<Manifest> {
        if let SetChoice::Id(id) = choice
            && let Some(set) = self.get(id).await?
        {
            return Ok(set);
        }
        let all = self.list().await?;
        let by_id = |id: &str| all.iter().find(|set| set.request_id == id);
        let (found, wanted) = match choice {
            SetChoice::Latest => {
                let latest = lineage::newest(&all, None).map_err(|several| several.hint("Name one with --set."))?;
                (latest, String::new())
            }
            SetChoice::AtOrBefore(time) => (lineage::newest(&all, Some(*time))?, format!(" at or before {time}")),
            SetChoice::Id(id) => (by_id(id), format!(" '{id}'")),
        };
        found.cloned().ok_or_else(|| {
            let missing =
                Reason::SetNotFound.refused(format!("there is no set{wanted} in {}", self.bucket.url(&self.folder)));
            match some_of(all.iter().map(|set| format!("'{}' of {}", set.request_id, set.time))) {
                known if known.is_empty() => {
                    missing.hint("Check the document's name and namespace, and the storage location.")
                }
                known => missing.hint(format!("--set takes an id, a time with a zone, or latest. There are {known}.")),
            }
        })
    }

    fn path(&self, id: &str) -> String {
        format!("{}{}.json", self.folder, names::unique_label(&[id]))
    }
}
