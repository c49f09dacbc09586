//! After a new snapshot is published: deletes those that have expired, and what failed requests have left.

use futures::future::try_join_all;

use super::{Choices, OPERATION, Snapshot};
use crate::engine::{Journal, Phase};
use crate::etcd::Database;
use crate::etcd::repository::Published;
use crate::failure::Result;
use crate::history::{History, retention};
use crate::k8s::{self, RecordStore};

impl Database {
    /// So that the id of a snapshot which is about to be deleted takes a new one.
    pub(in crate::etcd) async fn forget_request_of(&self, history: &History<Published>, name: &str) -> Result<()> {
        let Some((_, snapshot)) = history.get(name).filter(|(_, it)| !it.is_before_restore) else { return Ok(()) };
        let request = self.request(OPERATION, snapshot.request_id.clone(), &());
        k8s::forget_finished(&self.cluster, &self.namespace, &request).await
    }
}

impl Snapshot {
    pub(super) async fn prune(&self, journal: &Journal<Choices>) -> Result<()> {
        let database = &self.database;
        let (cluster, namespace) = (&database.cluster, &database.namespace);
        let choices = journal.choices();
        let snapshots = self.snapshots().await?;
        let (history, chosen) = tokio::try_join!(snapshots.history(), database.chosen_snapshots())?;
        history.unreadable.iter().for_each(|file| database.progress().note(file));

        // It is decided anew on each run, because a restore may have chosen a snapshot since the last.
        let decision = retention::decide(history.points(), &choices.name, &self.keep, |id| chosen.contains_key(id));
        decision.notes().for_each(|note| database.progress().note(note));
        try_join_all(decision.to_pin.iter().map(|name| snapshots.pin(name))).await?;
        let is_withdrawn = |name: &&String| !history.has_metadata_of(name) && !chosen.contains_key(*name);
        let half_deleted = choices.expired.iter().flatten().filter(is_withdrawn);
        let expired: Vec<String> = half_deleted.cloned().chain(decision.expired).collect();
        if expired != choices.expired.clone().unwrap_or_default() {
            journal.choose(|choices| choices.expired = Some(expired.clone())).await?;
        }
        try_join_all(expired.iter().map(|name| database.forget_request_of(&history, name))).await?;
        snapshots.delete_all(expired.iter()).await?;

        // We have the Lease, so these are not running, and the next tick of a CronJob does not resume them.
        let records = k8s::records_of(cluster, namespace, &self.request.target, Some(OPERATION)).await?;
        for record in k8s::begun_before(&records, &self.request) {
            if record.phase != Phase::Succeeded && record.request.meaning == self.request.meaning {
                let theirs: Choices = k8s::from_json("a snapshot's record", &record.choices)?;
                snapshots.bucket.abort_uploads(&theirs.name).await;
                snapshots
                    .delete_all(theirs.expired.iter().flatten().chain([&theirs.name]).filter(is_withdrawn))
                    .await?;
                RecordStore::of_other(cluster, namespace, &record.request).remove().await?;
            }
        }
        // Older records add nothing: the repository shows that their requests are done.
        k8s::prune_records(cluster, namespace, &self.request).await
    }
}
