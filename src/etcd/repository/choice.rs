//! Which snapshot a restore takes, and which ones unfinished restores have taken.

use std::collections::BTreeMap;

use super::{Published, Snapshots};
use crate::engine::{Phase, Record};
use crate::etcd::swap::{Choices, Source};
use crate::etcd::{Database, restore};
use crate::failure::{Reason, Result, some_of};
use crate::history::History;
use crate::k8s;
use crate::s3::Object;
use crate::spec;

impl Snapshots {
    /// A snapshot's path, from its URL, its path, or the bare file name of one of ours.
    pub fn path_of(&self, history: &History<Published>, named: &str) -> String {
        let path = named.strip_prefix(&self.bucket.url("")).unwrap_or(named).trim_start_matches('/');
        let in_folder = format!("{}{path}", self.folder);
        if history.has_metadata_of(&in_folder) { in_folder } else { path.to_owned() }
    }
}

impl Database {
    /// The file to restore, and its metadata if it is one of ours.
    pub(in crate::etcd) async fn choose_snapshot<'a>(
        &self,
        snapshots: &Snapshots,
        history: &'a History<Published>,
        asked: &spec::Restore,
    ) -> Result<(Object, Option<&'a Published>)> {
        let known = match some_of(history.points()) {
            known if known.is_empty() => {
                "Another tool's snapshot is restored once spec.restore.snapshot names it.".into()
            }
            known => format!("There are {known}. `stepback list` says which are whole."),
        };
        let missing = |what: String| Reason::SnapshotNotFound.refused(what).hint(&known);
        let path = match &asked.snapshot {
            Some(named) => snapshots.path_of(history, named),
            None => {
                let time = asked.recovery_timestamp;
                let newest = history
                    .newest(time)
                    .map_err(|several| several.hint("Name one with --snapshot, or in spec.restore.snapshot."))?;
                let newest = newest.ok_or_else(|| {
                    let limit = time.map(|limit| format!(" at or before {limit}")).unwrap_or_default();
                    missing(format!("{} has no snapshot{limit} to choose", snapshots.bucket.url(&snapshots.folder)))
                })?;
                history.cautions(newest, time).for_each(|caution| self.progress().note(caution));
                newest.id.clone()
            }
        };
        let object = snapshots.bucket.head(&path).await?;
        let object = object.ok_or_else(|| missing(format!("{} does not exist", snapshots.bucket.url(&path))))?;
        let own = history.get(&path).map(|(_, snapshot)| snapshot);
        if let Some(suspicion) = own.and_then(|snapshot| snapshot.suspicion.as_ref()) {
            self.progress().note(format_args!("{path} is suspect: {suspicion}"));
        }
        Ok((object, own))
    }

    /// From the path of each snapshot that an unfinished restore has chosen, to that restore's record.
    pub(in crate::etcd) async fn chosen_snapshots(&self) -> Result<BTreeMap<String, Record>> {
        let mut chosen = BTreeMap::new();
        // Another database's restore may name one of these snapshots too.
        let is_unfinished = |_: &str, phase| !matches!(phase, Phase::Succeeded | Phase::RolledBack);
        let records = k8s::records_where(&self.cluster, &self.namespace, restore::OPERATION, is_unfinished).await?;
        for (record, Choices { source, .. }) in records {
            if let Source::S3 { object, .. } = source {
                chosen.insert(object.path, record);
            }
        }
        Ok(chosen)
    }
}
