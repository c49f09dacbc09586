//! The file that makes a set exist. It is a stored format: `docs/formats.md` describes it.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::engine::Summary;
use crate::k8s::ResourceType;
use crate::lineage::Descendant;
use crate::s3::Format;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub format: Format<1>,
    pub request_id: String,
    pub meaning: String,
    pub namespace: String,
    pub name: String,
    pub namespace_uid: String,
    /// The UIDs of the Namespaces whose sets had been recovered into this one.
    pub recovered_from: Vec<String>,
    /// When the last Backup had ended: nothing in the set is newer.
    pub time: Timestamp,
    /// Holds the Namespace and the definitions of the custom types in the groups.
    pub foundation: StoredBackup,
    pub groups: Vec<StoredBackup>,
    /// What the source cluster served, so that type names resolve on a cluster that serves none of them yet.
    pub types: Vec<ResourceType>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredBackup {
    pub group: String,
    pub name: String,
    /// How many of each `plural.group`.
    pub objects: BTreeMap<String, usize>,
    pub files: Vec<StoredFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredFile {
    pub name: String,
    pub size: u64,
    pub sha256: String,
}

impl StoredBackup {
    pub fn object_count(&self) -> usize {
        self.objects.values().sum()
    }

    pub fn size(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum()
    }
}

impl Manifest {
    pub fn backups(&self) -> impl Iterator<Item = &StoredBackup> {
        std::iter::once(&self.foundation).chain(&self.groups)
    }

    pub fn size(&self) -> u64 {
        self.backups().map(StoredBackup::size).sum()
    }

    pub fn object_count(&self) -> usize {
        self.groups.iter().map(StoredBackup::object_count).sum()
    }

    pub fn summary(&self) -> Summary {
        let (id, objects) = (&self.request_id, self.object_count());
        let message = format!("set '{id}' of {}: {objects} objects in {} groups", self.time, self.groups.len());
        Summary::new(message).fact("set", id).fact("objects", objects).fact("bytes", self.size())
    }
}

impl Descendant for Manifest {
    fn id(&self) -> &str {
        &self.request_id
    }

    fn time(&self) -> Timestamp {
        self.time
    }

    fn origin(&self) -> &str {
        &self.namespace_uid
    }

    fn restored_from(&self) -> &[String] {
        &self.recovered_from
    }
}
