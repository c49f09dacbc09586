//! The file that makes a set exist. It is a stored format: `docs/formats.md` describes it.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::engine::Summary;
use crate::history::{Contents, Lineage, RestorePoint, State, VolumeContents};
use crate::k8s::ResourceType;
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
    /// In the first release, the UIDs of the Namespaces whose sets had been recovered into this one.
    pub recovered_from: Vec<String>,
    /// Absent in the first release; [`Self::lineage`] gives it for all.
    pub lineage: Option<Lineage>,
    /// The PVCs whose data the set should hold, and does not.
    #[serde(default)]
    pub incomplete: Vec<String>,
    /// The bound PVCs whose data it was to hold.
    #[serde(default)]
    pub pvcs: BTreeMap<String, VolumeContents>,
    /// Whether much of the document's last set of an earlier Namespace had not been recovered into this one.
    #[serde(default)]
    pub is_partly_recovered: bool,
    /// When the last Backup had ended: nothing in the set is newer.
    pub time: Timestamp,
    /// Holds the Namespace and the definitions of the custom types in the groups.
    pub foundation: StoredBackup,
    pub groups: Vec<StoredBackup>,
    /// Hold the data of the PVCs that no group copies itself. Each has the name of the group that it was taken for.
    #[serde(default)]
    pub volumes: Vec<StoredBackup>,
    /// What the source cluster served, so that type names resolve on a cluster that serves none of them yet.
    pub types: Vec<ResourceType>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredBackup {
    pub group: String,
    pub name: String,
    /// How many of each `plural.group`.
    pub objects: BTreeMap<String, usize>,
    /// How many of those every namespace has, so that they do not show it to hold anything.
    #[serde(default)]
    pub standard_objects: usize,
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
        std::iter::once(&self.foundation).chain(&self.groups).chain(&self.volumes)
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

    pub fn has_volume_files(&self) -> bool {
        self.pvcs.values().any(|pvc| pvc.bytes.is_some())
    }

    pub fn lineage(&self) -> Lineage {
        self.lineage.clone().unwrap_or_else(|| Lineage {
            restored_from: self.recovered_from.clone(),
            ..Lineage::new(self.namespace_uid.clone())
        })
    }

    pub fn point(&self, has_its_files: bool, is_pinned: bool) -> RestorePoint {
        let state = if self.incomplete.is_empty() { State::Whole } else { State::Incomplete };
        let own_objects = |group: &StoredBackup| group.object_count().saturating_sub(group.standard_objects) as u64;
        let groups = self.groups.iter().map(|group| (group.group.to_lowercase(), own_objects(group))).collect();
        RestorePoint {
            id: self.request_id.clone(),
            time: self.time,
            document: Some(format!("{}/{}", self.namespace, self.name)),
            lineage: self.lineage(),
            state,
            is_damaged: !has_its_files,
            contents: Contents {
                count: Some(self.groups.iter().map(own_objects).sum()),
                bytes: self.size(),
                groups,
                pvcs: self.pvcs.clone(),
                partly_recovered_into: self.is_partly_recovered.then(|| self.namespace_uid.clone()),
            },
            is_pinned,
        }
    }
}
