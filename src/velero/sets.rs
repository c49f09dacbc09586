//! The committed sets of one application in a bucket.

use std::collections::HashMap;

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::{Application, Manifest, stored};
use crate::engine::Progress;
use crate::failure::{Failure, Reason, Result, some_of};
use crate::history::History;
use crate::s3::{self, Bucket, Index};
use crate::{names, spec};

/// Any folder but Velero's own six would make the storage location unavailable.
const ROOT: &str = "metadata/stepback/";
const MANIFEST: &str = ".json";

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

    /// The sets as their manifests describe them, which is enough to choose one: its files are read next.
    pub(super) async fn manifests(&self) -> Result<History<Manifest>> {
        Ok(history_of(self.bucket.index(&self.folder, MANIFEST).await?, |_| true))
    }

    /// The sets, with those marked as damaged whose files are not all there.
    pub async fn history(&self) -> Result<History<Manifest>> {
        let index: Index<Manifest> = self.bucket.index(&self.folder, MANIFEST).await?;
        // A Backup's name ends in a suffix after a dash, so one listing covers a group in all of its sets.
        let backups = index.entries.iter().flat_map(|(_, set)| set.backups());
        let stems = backups.map(|backup| backup.name.rsplit_once('-').map_or(&*backup.name, |(stem, _)| stem)).unique();
        let list = async |stem| self.bucket.sizes(&format!("backups/{stem}")).await;
        let listed: Vec<_> = stream::iter(stems).map(list).buffer_unordered(s3::CONCURRENCY).try_collect().await?;
        let sizes: HashMap<String, u64> = listed.into_iter().flatten().collect();
        let mut with_repository = Vec::new();
        let with_files = index.entries.iter().map(|(_, set)| set).filter(|set| set.has_volume_files());
        for namespace in with_files.map(|set| set.namespace.clone()).unique() {
            with_repository.extend(stored::has_file_repository(&self.bucket, &namespace).await?.then_some(namespace));
        }
        let has_its_files = |set: &Manifest| {
            (!set.has_volume_files() || with_repository.contains(&set.namespace))
                && set.backups().all(|backup| {
                    let stored = |name| sizes.get(&format!("backups/{}/{name}", backup.name));
                    backup.files.iter().all(|file| stored(&file.name) == Some(&file.size))
                })
        };
        Ok(history_of(index, has_its_files))
    }

    /// Whether the set has a manifest, even if one that cannot be read.
    pub(super) fn is_committed(&self, history: &History<Manifest>, id: &str) -> bool {
        history.get(id).is_some() || history.unreadable.iter().any(|file| file.path == self.path(id))
    }

    pub(super) async fn get(&self, id: &str) -> Result<Option<Manifest>> {
        self.bucket.get_json(&self.path(id)).await
    }

    pub(super) async fn commit(&self, manifest: &Manifest) -> Result<()> {
        self.bucket.put_json(&self.path(&manifest.request_id), manifest).await
    }

    pub(super) async fn pin(&self, id: &str) -> Result<()> {
        self.bucket.put_json(&pin_path(&self.path(id)), &"the last set before a drop").await
    }

    pub(super) async fn unpin(&self, id: &str) -> Result<()> {
        self.bucket.delete(&pin_path(&self.path(id))).await
    }

    /// From here on the set does not exist, whatever is left of its Backups.
    pub(super) async fn withdraw(&self, id: &str) -> Result<()> {
        self.bucket.delete(&self.path(id)).await
    }

    pub(super) async fn choose(&self, choice: &SetChoice, progress: &Progress) -> Result<Manifest> {
        if let SetChoice::Id(id) = choice
            && let Some(set) = self.get(id).await?
        {
            return Ok(set);
        }
        let history = self.manifests().await?;
        let newest = |time| {
            let newest = history.newest(time).map_err(|it| it.hint("Name one with --set."))?;
            newest.iter().flat_map(|it| history.cautions(it, time)).for_each(|caution| progress.note(caution));
            Ok::<_, Failure>(newest.and_then(|newest| history.iter().find(|(point, _)| *point == newest)))
        };
        let (found, wanted) = match choice {
            SetChoice::Latest => (newest(None)?, String::new()),
            SetChoice::AtOrBefore(time) => (newest(Some(*time))?, format!(" at or before {time}")),
            SetChoice::Id(id) => (history.get(id), format!(" '{id}'")),
        };
        found.map(|(_, set)| set.clone()).ok_or_else(|| self.not_found(&history, &wanted))
    }

    /// `wanted` follows the word "set".
    pub(super) fn not_found(&self, history: &History<Manifest>, wanted: &str) -> Failure {
        let place = self.bucket.url(&self.folder);
        let missing = Reason::SetNotFound.refused(format!("there is no set{wanted} in {place}"));
        missing.hint(match (history.points(), &history.unreadable[..]) {
            ([], []) => "Check the document's name and namespace, and the storage location.".into(),
            ([], unreadable) => format!("{}.", some_of(unreadable)),
            (known, _) => format!("--set takes an id, a time with a zone, or latest. There are {}.", some_of(known)),
        })
    }

    fn path(&self, id: &str) -> String {
        format!("{}{}{MANIFEST}", self.folder, names::unique_label(&[id]))
    }
}

fn pin_path(manifest: &str) -> String {
    format!("{manifest}.pinned")
}

fn history_of(index: Index<Manifest>, has_its_files: impl Fn(&Manifest) -> bool) -> History<Manifest> {
    let Index { sizes, entries, unreadable } = index;
    let described =
        |(path, set): (String, Manifest)| (set.point(has_its_files(&set), sizes.contains_key(&pin_path(&path))), set);
    History::new(entries.into_iter().map(described).collect(), unreadable)
}
