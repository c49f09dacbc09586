//! Lets the replaced volumes go, and leaves the target as its owners expect it.

use futures::future::try_join_all;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::{Source, Swap};
use crate::etcd::notes::{self, Note};
use crate::etcd::repository::Repository;
use crate::etcd::workload::OWNER_STOPPED;
use crate::failure::{Class, Result};
use crate::k8s;

impl Swap<'_> {
    /// Destroys the old data, unless it is to be kept or there is a reason to keep it.
    pub async fn reclaim_volumes(self, keep: bool) -> Result<()> {
        let choices = self.choices();
        try_join_all(choices.done.incoming.iter().map(|volume| self.database.unpark(volume))).await?;
        if let Some(why) = choices.reason_to_keep().filter(|_| choices.kept().next().is_some()) {
            self.database.progress().note(format_args!("the old volumes are kept until `stepback release`: {why}"));
        } else if !keep {
            try_join_all(choices.done.outgoing.iter().map(|volume| self.database.let_go(volume))).await?;
            self.record(|done| done.released = true).await?;
        }
        Ok(())
    }

    /// A rollback destroys only what no member has ever run on.
    pub async fn settle_volumes(self) -> Result<()> {
        let choices = self.choices();
        let Source::OldVolumes { volumes, .. } = &choices.source else { return Ok(()) };
        try_join_all(choices.starting_on().map(|volume| self.database.unpark(volume))).await?;
        try_join_all(
            choices.done.outgoing.iter().filter(|volume| volume.is_spare).map(|volume| self.database.let_go(volume)),
        )
        .await?;
        let is_unlisted =
            |uid: &String| !choices.starting_on().chain(&choices.done.outgoing).any(|listed| listed.uid == *uid);
        self.record(|done| done.outgoing.extend(volumes.iter().filter(|volume| is_unlisted(&volume.uid)).cloned()))
            .await
    }

    pub async fn settle_workload(self) -> Result<()> {
        self.reinstate_workload().await?;
        self.disown_cluster_state().await?;
        self.note_on_target().await
    }

    pub async fn note_on_target(self) -> Result<()> {
        let database = self.database;
        let targets = if self.choices().is_kubedb { database.etcds() } else { database.workloads(false) };
        let notes = notes::added_to(&targets.get(database.name()).await?, &self.note())?;
        // The user's word that its owner is stopped was for this request only.
        let annotations = json!({notes::ANNOTATION: notes, OWNER_STOPPED: null});
        k8s::merge(&targets, database.name(), json!({"metadata": {"annotations": annotations}})).await.map(drop)
    }

    pub(super) async fn note_in_repository(self) -> Result<()> {
        let noted = async {
            match self.database.repository().await? {
                Repository::S3(snapshots) => {
                    self.database.refuse_velero_prefix(&snapshots).await?;
                    snapshots.add_note(&self.note()).await
                }
                Repository::KubeStash(_) => Ok(()),
            }
        };
        match noted.await {
            // The repository may be read-only or in Velero's location, and a rollback must not depend on the store at all.
            Err(failure) if failure.class != Class::Temporary || self.note().rolled_back => {
                let risk = "on a rebuilt cluster this request would run again, so take it out of Git";
                self.database.progress().note(format_args!("not noted in the repository; {risk}: {failure}"));
                Ok(())
            }
            noted => noted,
        }
    }

    fn note(&self) -> Note {
        let choices = self.choices();
        let (restore, origin, rolled_back) = match &choices.source {
            Source::S3 { origin, .. } => (&choices.owner, origin.clone(), false),
            Source::KubeStash(_) => (&choices.owner, None, false),
            Source::OldVolumes { restore, .. } => (restore, None, true),
        };
        let revision = choices.done.findings.as_ref().map_or(choices.seen_revision, |findings| findings.proof.revision);
        Note {
            request_id: restore.id.clone(),
            meaning: restore.meaning.clone(),
            time: Timestamp::now(),
            revision,
            cluster_id: choices.done.findings.as_ref().map(|findings| findings.proof.cluster_id),
            origin,
            rolled_back,
        }
    }
}
