//! What is known of the backups in a repository, in one form for sets and snapshots. Nothing here does I/O.
//!
//! [`lineage`] decides which backup a restore means, and [`retention`] which may be deleted.

pub mod lineage;
pub mod retention;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::failure::{Reason, Result};

/// A set or a snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RestorePoint {
    /// What users call it.
    pub id: String,
    pub time: Timestamp,
    /// The document that took it. Snapshots of the first release do not say.
    pub document: Option<String>,
    pub lineage: Lineage,
    /// What it was when it was taken.
    pub state: State,
    /// Whether one of its files has gone since, or has another size.
    pub is_damaged: bool,
    pub contents: Contents,
    /// Whether an earlier run has found it to be the last before a drop.
    pub is_pinned: bool,
}

/// Which data a backup is of. A restore hands it on from the backup to the target, and so to the target's backups.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lineage {
    pub origin: String,
    /// Other origins of the same data. The first release recorded a restore this way, and later backups carry it on.
    pub restored_from: Vec<String>,
    /// Whether someone has chosen this data, by restoring it into the target.
    #[serde(default)]
    pub is_restored: bool,
    /// Whether there were backups of other data when it began.
    #[serde(default)]
    pub is_replacement: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Whole,
    /// A set that lacks the data of a PVC.
    Incomplete,
    /// A snapshot of members that did not agree.
    Suspect,
    /// A snapshot of the data that a restore was about to replace.
    BeforeRestore,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    /// Of objects or keys. Snapshots of the first release do not say.
    pub count: Option<u64>,
    pub bytes: u64,
    /// How many objects each of a set's groups holds.
    pub groups: BTreeMap<String, u64>,
    /// The PVCs whose data a set is to hold.
    pub pvcs: BTreeMap<String, VolumeContents>,
    /// The UID of a set's Namespace, if only a part of the lineage has been recovered into it.
    pub partly_recovered_into: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeContents {
    /// The name of the PersistentVolume.
    pub volume: String,
    /// Whether a recovery has filled it, or someone has vouched for its data.
    pub is_recovered: bool,
    /// Whether the set holds its data.
    pub has_data: bool,
    /// Known where its files have been copied.
    pub bytes: Option<u64>,
}

/// A metadata file that is damaged. Its backup is neither chosen nor pruned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Unreadable {
    pub path: String,
    pub problem: String,
    /// Of its backup, where the file's name tells.
    #[serde(skip)]
    pub time: Option<Timestamp>,
}

/// The backups in one folder, newest first. `T` is their stored metadata.
pub struct History<T> {
    points: Vec<RestorePoint>,
    metadata: Vec<T>,
    pub unreadable: Vec<Unreadable>,
}

impl RestorePoint {
    fn is_whole(&self) -> bool {
        self.state == State::Whole && !self.is_damaged
    }

    /// Whether what it holds is there, and is its target's data.
    fn is_trusted(&self) -> bool {
        matches!(self.state, State::Whole | State::Incomplete) && !self.is_damaged
    }
}

impl VolumeContents {
    /// Whether the PVC has been made anew since, with nothing to show that it has the `earlier` data.
    pub fn has_replaced(&self, earlier: &Self) -> bool {
        self.volume != earlier.volume && !self.is_recovered
    }
}

impl Lineage {
    pub fn new(origin: String) -> Self {
        Self { origin, ..Self::default() }
    }

    /// For data that no earlier backup is of.
    pub fn begun(origin: String, has_earlier_backups: bool) -> Self {
        Self { is_replacement: has_earlier_backups, ..Self::new(origin) }
    }

    /// The lineage of a target into which a backup of this one has been restored.
    pub fn restored(&self) -> Self {
        Self { is_restored: true, ..self.clone() }
    }
}

impl<T> History<T> {
    pub fn new(mut backups: Vec<(RestorePoint, T)>, unreadable: Vec<Unreadable>) -> Self {
        backups.sort_by_key(|(point, _)| Reverse((point.time, point.id.clone())));
        let (points, metadata) = backups.into_iter().unzip();
        Self { points, metadata, unreadable }
    }

    pub fn points(&self) -> &[RestorePoint] {
        &self.points
    }

    pub fn metadata(&self) -> &[T] {
        &self.metadata
    }

    pub fn iter(&self) -> impl Iterator<Item = (&RestorePoint, &T)> {
        self.points.iter().zip(&self.metadata)
    }

    /// As [`lineage::newest`], but refused where a file that cannot be read may well change the answer.
    pub fn newest(&self, time: Option<Timestamp>) -> Result<Option<&RestorePoint>> {
        let Some(newest) = lineage::newest(&self.points, time)? else { return Ok(None) };
        let has_hidden_rival = newest.lineage.is_replacement && !newest.lineage.is_restored;
        let is_newer = |its: Timestamp| its > newest.time && time.is_none_or(|time| its <= time);
        match self.unreadable.iter().find(|file| has_hidden_rival || file.time.is_some_and(is_newer)) {
            Some(file) => Err(Reason::UnreadableData.refused(format!(
                "{} cannot be read, and may be the backup that is meant; the newest of the others is {newest}",
                file.path
            ))),
            None => Ok(Some(newest)),
        }
    }

    /// What someone should know who has not named `chosen`, but asked for the newest at or before `time`.
    pub fn cautions(&self, chosen: &RestorePoint, time: Option<Timestamp>) -> impl Iterator<Item = String> {
        let is_passed_over = |it: &&RestorePoint| {
            it.state == State::Suspect && it.time > chosen.time && time.is_none_or(|time| it.time <= time)
        };
        let suspect = self.points.iter().find(is_passed_over);
        let suspect = suspect.map(|newer| format!("{newer} is newer, but it is suspect, and is taken only by name"));
        let is_fuller =
            |it: &&RestorePoint| it.time < chosen.time && retention::is_drop(&it.contents, &chosen.contents);
        let fuller = retention::last_before_drops(&self.points).into_iter().filter(is_fuller).max_by_key(|it| it.time);
        let fuller =
            fuller.map(|earlier| format!("{chosen} lacks much of what is in {earlier}, the last before a drop"));
        self.unreadable.iter().map(ToString::to_string).chain(suspect).chain(fuller)
    }

    pub fn get(&self, id: &str) -> Option<(&RestorePoint, &T)> {
        self.iter().find(|(point, _)| point.id == id)
    }
}

impl<T> Default for History<T> {
    fn default() -> Self {
        Self::new(Vec::new(), Vec::new())
    }
}

impl std::fmt::Display for RestorePoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "'{}' of {}", self.id, self.time)
    }
}

impl std::fmt::Display for Unreadable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} is passed over, because it cannot be read: {}", self.path, self.problem)
    }
}

#[cfg(test)]
impl RestorePoint {
    /// A whole backup of 100 objects by the document `nightly`, named after its time.
    fn example(time: &str, origin: &str) -> Self {
        Self {
            id: time.into(),
            time: format!("{time}Z").parse().unwrap(),
            document: Some("nightly".into()),
            lineage: Lineage::new(origin.into()),
            state: State::Whole,
            is_damaged: false,
            contents: Contents { count: Some(100), ..Contents::default() },
            is_pinned: false,
        }
    }
}
