//! Saves the live data to the repository before the members stop.
//!
//! The cluster may be dead and the store read-only, so a save that fails does not fail the restore. It makes the restore
//! keep the old volumes.

use std::time::Duration;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Swap;
use crate::etcd::repository::Published;
use crate::failure::{Class, Failure, Reason, Result};
use crate::retry::Pauses;

/// For a store that fails for a moment. They take about five seconds, and the restore waits no longer.
const ATTEMPTS: usize = 6;
/// For work in the store that a rollback or an undo can do without.
pub const STORE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Save {
    pub name: String,
    /// Set once the snapshot is published.
    pub revision: Option<i64>,
    /// The members that were shown to have the data that it holds.
    #[serde(default)]
    pub agreeing_pods: Vec<String>,
}

impl Swap<'_> {
    /// Called again as the members are stopped, because a request that is resumed may have saved them long ago.
    pub async fn save_live_data(self) -> Result<()> {
        let choices = self.choices();
        if !choices.saves_live_data || choices.done.unsaved.is_some() || self.context.has_saved.get() {
            return Ok(());
        }
        // A step that ran out of time would undo the whole restore.
        let limit = self.database.settings.timeout.mul_f32(0.8);
        let too_slow = |_| Err(Reason::StepTimedOut.failed(format!("it took more than {limit:.0?}")));
        match timeout(limit, self.save_patiently()).await.unwrap_or_else(too_slow) {
            Ok(()) => {}
            Err(failure) if matches!(failure.reason, Reason::ApiUnavailable | Reason::LeaseLost) => {
                return Err(failure);
            }
            Err(failure) => {
                let why = format!("the live data could not be saved: {}", failure.message);
                self.discard_unfinished_save().await;
                self.record(|done| done.unsaved = Some(why)).await?;
            }
        }
        self.context.has_saved.set(true);
        Ok(())
    }

    async fn save_patiently(&self) -> Result<()> {
        let mut pauses = Pauses::between(Duration::from_millis(400), Duration::from_secs(2));
        for _ in 1..ATTEMPTS {
            match self.save().await {
                Err(failure) if failure.class == Class::Temporary && failure.reason != Reason::EtcdUnavailable => {
                    self.database.progress().retrying(&failure.message);
                    pauses.pause().await;
                }
                result => return result,
            }
        }
        self.save().await
    }

    async fn save(&self) -> Result<()> {
        let database = self.database;
        let mut save = self.choices().done.save.clone();
        if let Some(Save { name, revision: revision @ None, .. }) = &mut save {
            // An earlier attempt may have got as far as publishing it.
            if let Some(published) = database.s3_repository().await?.get(name).await? {
                *revision = Some(published.revision);
                self.record_saved(published).await?;
            }
        }
        let unfinished = match save {
            Some(Save { revision: Some(revision), .. }) if self.has_stayed_at(revision).await? => return Ok(()),
            Some(Save { name, revision: None, .. }) => Some(name),
            _ => None,
        };

        let (target, snapshots) = tokio::try_join!(self.target(), database.s3_repository())?;
        database.refuse_velero_prefix(&snapshots).await?;
        let name = unfinished.unwrap_or_else(|| snapshots.new_name());
        self.record(|done| done.save = Some(Save { name: name.clone(), ..Save::default() })).await?;
        let saved = database.save_live_data(&snapshots, &target, &name, &self.choices().owner.id).await?;
        self.record_saved(saved).await
    }

    async fn record_saved(&self, Published { name, revision, agreeing_pods, suspicion, .. }: Published) -> Result<()> {
        self.record(|done| {
            done.save = Some(Save { name, revision: Some(revision), agreeing_pods });
            done.unsaved = suspicion.map(|why| format!("the saved snapshot is suspect: {why}"));
        })
        .await
    }

    /// Whether the old members have taken no write since an earlier run saved them.
    async fn has_stayed_at(&self, saved: i64) -> Result<bool> {
        let choices = self.choices();
        let target = self.target().await?;
        let revision = self.database.survey(&choices.layout.contacts(), &target.access).await?.revision();
        if revision > 0 {
            return Ok(revision == saved);
        }
        // If an earlier run has stopped them, it has asked just before. If they stopped by themselves, nobody knows.
        for member in &choices.layout.members {
            let pvc = self.database.api::<PersistentVolumeClaim>().get_metadata_opt(&member.claim).await?;
            if pvc.is_some_and(|pvc| pvc.metadata.deletion_timestamp.is_none()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Removes what a save that was cut short has uploaded. A published snapshot stays.
    pub(super) async fn discard_unfinished_save(&self) {
        let Some(Save { name, revision: None, .. }) = &self.choices().done.save else { return };
        let discard = async {
            let snapshots = self.database.s3_repository().await?;
            snapshots.bucket.abort_uploads(name).await;
            if snapshots.get(name).await?.is_none() {
                snapshots.bucket.delete(name).await?;
            }
            Ok::<_, Failure>(())
        };
        if !matches!(timeout(STORE_PATIENCE, discard).await, Ok(Ok(()))) {
            tracing::warn!("part of the snapshot {name} may be left in the repository");
        }
    }
}
