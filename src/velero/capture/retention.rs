//! After a new set is committed: deletes the sets beyond `keepSets`, and what failed captures have left.
//!
//! Only this Namespace's own line is touched. A set's manifest goes before its Backups, so none is ever half there.

use futures::future::try_join_all;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::{Capture, Choices, OPERATION};
use crate::engine::{Journal, Phase, Request};
use crate::failure::Result;
use crate::k8s::{self, RecordStore};
use crate::lineage;
use crate::velero::api::BACKUP;
use crate::velero::{Manifest, Sets};

/// Recorded first, because without its manifest nothing leads to a set's Backups.
#[derive(Clone, Serialize, Deserialize)]
pub struct Expired {
    id: String,
    backups: Vec<String>,
}

impl Capture {
    pub(super) async fn prune(&self, journal: &Journal<Choices>) -> Result<()> {
        let (cluster, choices) = (&self.velero.cluster, journal.choices());
        let sets = Sets::new(self.location(&choices).await?.bucket.clone(), &self.application);
        let all = sets.list().await?;
        let line = lineage::kin(&all, &self.request.id);
        if choices.expired.is_none() && line.len() >= self.protection.keep_sets {
            let expired = |set: &&Manifest| Expired {
                id: set.request_id.clone(),
                backups: set.backups().map(|it| it.name.clone()).collect(),
            };
            let expired = line.iter().skip(self.protection.keep_sets - 1).map(expired).collect();
            journal.choose(|choices| choices.expired = Some(expired)).await?;
        }
        self.expire(&sets, &journal.choices()).await?;

        for record in k8s::records_of(cluster, &self.velero.namespace, &self.request.target, Some(OPERATION)).await? {
            if record.phase == Phase::Succeeded || record.request.id == self.request.id {
                continue;
            }
            let theirs: Choices = k8s::from_json("a capture's record", &record.choices)?;
            let is_of_line = theirs.namespace_uid == choices.namespace_uid
                || line.iter().any(|set| set.namespace_uid == theirs.namespace_uid);
            if is_of_line && theirs.location == choices.location {
                // One that was killed after its commit has a set, and may have been in the middle of this step.
                if !all.iter().any(|set| set.request_id == record.request.id) {
                    self.delete_backups_of(&record.request, &choices).await?;
                }
                self.expire(&sets, &theirs).await?;
                RecordStore::of_other(cluster, &self.velero.namespace, &record.request).remove().await?;
            }
        }
        // Older records add nothing: the manifests show that their requests are done.
        k8s::prune_records(cluster, &self.velero.namespace, &self.request).await
    }

    async fn expire(&self, sets: &Sets, choices: &Choices) -> Result<()> {
        let location = self.location(choices).await?;
        for Expired { id, backups } in choices.expired.iter().flatten() {
            sets.withdraw(id).await?;
            let owner = Request { id: id.clone(), ..self.request.clone() };
            try_join_all(backups.iter().map(|name| self.velero.delete_backup(location, name, &owner))).await?;
        }
        Ok(())
    }

    async fn delete_backups_of(&self, owner: &Request, choices: &Choices) -> Result<()> {
        let (location, mut names) = (self.location(choices).await?, Vec::new());
        let marked = format!("{}={}", k8s::MARK, k8s::request_mark(owner));
        k8s::list_pages(&self.velero.api(&BACKUP), &marked, false, |backup| names.push(backup.name_any())).await?;
        try_join_all(names.iter().map(|name| self.velero.delete_backup(location, name, owner))).await.map(drop)
    }
}
