//! One database's snapshots in S3, each published by a small file beside it. `docs/formats.md` has the layout.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::civil::DateTime;
use k8s_openapi::jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::etcd::datadir::REVISION_MARGIN;
use crate::failure::Result;
use crate::history::{Contents, History, Lineage, RestorePoint, State};
use crate::names;
use crate::s3::{self, Bucket, Format};

/// Other tools' files may lie in the same folder, and none of theirs ends like this.
const PUBLISHED: &str = ".stepback.json";
const TIME_IN_NAME: &str = "%Y%m%dT%H%M%SZ";

#[derive(Clone)]
pub struct Snapshots {
    pub bucket: Bucket,
    pub folder: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Published {
    pub format: Format<1>,
    /// The snapshot's path below the repository's prefix.
    pub name: String,
    pub request_id: String,
    /// The name of the document whose `keep` it falls under.
    pub document: Option<String>,
    /// Nothing in the snapshot is newer.
    pub time: Timestamp,
    /// The snapshot has this revision at least.
    pub revision: i64,
    pub keys: Option<u64>,
    /// What the members gave just before it was taken.
    pub key_hash: Option<KeyHash>,
    /// The members that gave this hash. Nothing is known of the others' data.
    #[serde(default)]
    pub agreeing_pods: Vec<String>,
    pub key_sample: Option<KeySample>,
    #[serde(default)]
    pub raft_term: u64,
    pub etcd_version: String,
    pub size: u64,
    /// Of the database, as in the snapshot's last 32 bytes.
    pub sha256: String,
    #[serde(flatten)]
    pub lineage: Lineage,
    /// Why it may not be the cluster's data.
    pub suspicion: Option<String>,
    #[serde(default)]
    pub is_before_restore: bool,
}

/// A member's answer to `HashKV`. Members with the same data give the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeyHash {
    pub cluster_id: u64,
    pub revision: i64,
    pub compact_revision: i64,
    pub hash: u32,
}

/// Digests of the first keys that a database had at one revision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeySample {
    pub revision: i64,
    /// Whether it had no other keys.
    pub is_all: bool,
    pub digests: Vec<String>,
}

impl std::fmt::Display for KeyHash {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "hash {} at revision {} in cluster {:x}", self.hash, self.revision, self.cluster_id)
    }
}

impl Published {
    /// `stored_size` is that of its file, if the bucket has it.
    pub fn point(&self, stored_size: Option<u64>, is_pinned: bool) -> RestorePoint {
        let state = match self {
            Self { is_before_restore: true, .. } => State::BeforeRestore,
            Self { suspicion: Some(_), .. } => State::Suspect,
            _ => State::Whole,
        };
        let mut lineage = self.lineage.clone();
        // The first release linked a database to its restore even after it had been emptied, which this shows.
        if self.revision < REVISION_MARGIN {
            lineage.restored_from.clear();
        }
        RestorePoint {
            id: self.name.clone(),
            time: self.time,
            document: self.document.clone(),
            lineage,
            state,
            is_damaged: stored_size != Some(self.size),
            contents: Contents { count: self.keys, bytes: self.size, ..Contents::default() },
            is_pinned,
        }
    }
}

impl History<Published> {
    /// Whether the snapshot is published, even if by a file that cannot be read.
    pub fn has_metadata_of(&self, name: &str) -> bool {
        self.get(name).is_some() || self.unreadable.iter().any(|file| file.path == metadata_path(name))
    }
}

fn metadata_path(name: &str) -> String {
    format!("{name}{PUBLISHED}")
}

fn time_in(path: &str) -> Option<Timestamp> {
    let (time, _) = path.rsplit('/').next()?.split_once('-')?;
    TimeZone::UTC.to_timestamp(DateTime::strptime(TIME_IN_NAME, time).ok()?).ok()
}

fn pin_path(name: &str) -> String {
    format!("{name}.stepback.pinned")
}

impl Snapshots {
    pub fn new_name(&self) -> String {
        format!("{}{}-{}.db", self.folder, Timestamp::now().strftime(TIME_IN_NAME), &names::random()[..8])
    }

    pub async fn history(&self) -> Result<History<Published>> {
        let s3::Index { sizes, entries, mut unreadable } =
            self.bucket.index::<Published>(&self.folder, PUBLISHED).await?;
        unreadable.iter_mut().for_each(|file| file.time = time_in(&file.path));
        let located = |(path, snapshot): (String, Published)| {
            // Where it lies counts, not what it says, so that no file can have another one deleted.
            let name = path.strip_suffix(PUBLISHED).unwrap_or(&path).to_owned();
            let snapshot = Published { name, ..snapshot };
            (
                snapshot.point(sizes.get(&snapshot.name).copied(), sizes.contains_key(&pin_path(&snapshot.name))),
                snapshot,
            )
        };
        Ok(History::new(entries.into_iter().map(located).collect(), unreadable))
    }

    pub async fn get(&self, name: &str) -> Result<Option<Published>> {
        self.bucket.get_json(&metadata_path(name)).await
    }

    pub async fn publish(&self, snapshot: &Published) -> Result<()> {
        self.bucket.put_json(&metadata_path(&snapshot.name), snapshot).await
    }

    pub async fn pin(&self, name: &str) -> Result<()> {
        self.bucket.put_json(&pin_path(name), &"the last snapshot before a drop").await
    }

    pub async fn unpin(&self, name: &str) -> Result<()> {
        self.bucket.delete(&pin_path(name)).await
    }

    /// Withdraws each snapshot before its bytes go, so that none is ever listed but missing.
    pub async fn delete_all(&self, names: impl Iterator<Item = &String>) -> Result<()> {
        let delete = async |name: &String| {
            self.bucket.delete(&metadata_path(name)).await?;
            self.bucket.delete(name).await
        };
        stream::iter(names).map(Ok).try_for_each_concurrent(s3::CONCURRENCY, delete).await
    }
}
