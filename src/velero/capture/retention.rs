//! After a new set is committed: deletes the sets that have expired, and what failed captures have left.
//!
//! A set's manifest goes before its Backups, so none is ever half there.

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{Capture, Choices, OPERATION};
use crate::engine::{Journal, Phase, Request};
use crate::failure::Result;
use crate::history::retention;
use crate::k8s::{self, RecordStore};
use crate::velero::hooks;
use crate::velero::{Manifest, Sets, recover};

/// Recorded first, because without its manifest nothing leads to a set's Backups.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Expired {
    id: String,
    backups: Vec<String>,
}

impl Expired {
    fn of(set: &Manifest) -> Self {
        Self { id: set.request_id.clone(), backups: set.backups().map(|backup| backup.name.clone()).collect() }
    }
}

impl Choices {
    fn origin(&self) -> &str {
        self.lineage.as_ref().map_or(&self.namespace_uid, |lineage| &lineage.origin)
    }
}

impl Capture {
    pub(super) async fn prune(&self, journal: &Journal<Choices>) -> Result<()> {
        let cluster = &self.velero.cluster;
        let choices = journal.choices();
        let sets = Sets::new(self.location(&choices).await?.bucket.clone(), &self.application);
        let history = sets.history().await?;
        history.unreadable.iter().for_each(|file| cluster.progress.note(file));
        let chosen = recover::chosen_sets(&self.velero, history.metadata()).await?;

        // It is decided anew on each run, because a recovery may have chosen a set since the last.
        let decision =
            retention::decide(history.points(), &self.request.id, &self.protection.keep, |id| chosen.contains_key(id));
        decision.notes().for_each(|note| cluster.progress.note(note));
        try_join_all(decision.to_pin.iter().map(|id| sets.pin(id))).await?;
        let half_deleted = |choices: &Choices| -> Vec<Expired> {
            choices.expired.iter().flatten().filter(|set| !sets.is_committed(&history, &set.id)).cloned().collect()
        };
        let mut expired = half_deleted(&choices);
        let decided = history.metadata().iter().filter(|set| decision.expired.contains(&set.request_id));
        expired.extend(decided.map(Expired::of));
        if expired != choices.expired.clone().unwrap_or_default() {
            journal.choose(|choices| choices.expired = Some(expired.clone())).await?;
        }
        self.expire(&sets, &expired, &choices).await?;

        let records = k8s::records_of(cluster, &self.velero.namespace, &self.request.target, Some(OPERATION)).await?;
        for record in k8s::begun_before(&records, &self.request).filter(|record| record.phase != Phase::Succeeded) {
            let theirs: Choices = k8s::from_json("a capture's record", &record.choices)?;
            if theirs.origin() == choices.origin() && theirs.location == choices.location {
                // One that was killed after its commit has a set, and may have been in the middle of this step.
                if !sets.is_committed(&history, &record.request.id) {
                    self.delete_backups_of(&record.request, &choices).await?;
                }
                self.expire(&sets, &half_deleted(&theirs), &choices).await?;
                if !hooks::has_active_hooks(record) {
                    RecordStore::of_other(cluster, &self.velero.namespace, &record.request).remove().await?;
                }
            }
        }
        // Older records add nothing: the manifests show that their requests are done.
        k8s::prune_records(cluster, &self.velero.namespace, &self.request).await
    }

    async fn expire(&self, sets: &Sets, expired: &[Expired], choices: &Choices) -> Result<()> {
        let location = self.location(choices).await?;
        for Expired { id, backups } in expired {
            let owner = Request { id: id.clone(), ..self.request.clone() };
            k8s::forget_finished(&self.velero.cluster, &self.velero.namespace, &owner).await?;
            sets.withdraw(id).await?;
            try_join_all(backups.iter().map(|name| self.velero.delete_backup(location, name, &owner))).await?;
        }
        Ok(())
    }

    async fn delete_backups_of(&self, owner: &Request, choices: &Choices) -> Result<()> {
        let location = self.location(choices).await?;
        let names = self.velero.backups_of(owner).await?;
        try_join_all(names.iter().map(|name| self.velero.delete_backup(location, name, owner))).await.map(drop)
    }
}
