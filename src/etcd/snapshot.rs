//! `etcd-snapshot`: takes a snapshot from a member that agrees with the others, publishes it, and prunes.

mod agreement;
mod descent;
mod prune;
mod sample;
mod take;

use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::Database;
use super::repository::{Published, Snapshots};
use crate::engine::{Journal, Operation, Plan, Request, Step, Summary};
use crate::failure::{Reason, Result};
use crate::history::retention::Keep;

const OPERATION: &str = "etcd-snapshot";

pub struct Snapshot {
    database: Database,
    document: String,
    keep: Keep,
    request: Request,
    snapshots: OnceCell<Snapshots>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choices {
    name: String,
    uploaded: Option<Published>,
    /// Recorded first, because a snapshot that has been withdrawn is no longer found.
    expired: Option<Vec<String>>,
}

impl Snapshot {
    pub fn new(database: Database, document: String, keep: Keep, id: String) -> Self {
        let request = database.request(OPERATION, id, &database.settings.repository.name);
        Self { request, database, document, keep, snapshots: OnceCell::new() }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    async fn snapshots(&self) -> Result<&Snapshots> {
        self.snapshots.get_or_try_init(|| self.database.s3_repository()).await
    }

    async fn upload(&self, journal: &Journal<Choices>) -> Result<()> {
        let choices = journal.choices();
        if choices.uploaded.is_some() {
            return Ok(());
        }
        let (snapshots, target) = tokio::try_join!(self.snapshots(), self.database.find_target())?;
        let taken = self.database.take_snapshot(snapshots, &target, &choices.name, &self.request.id).await?;
        let uploaded = Published { document: Some(self.document.clone()), ..taken };
        journal.choose(|choices| choices.uploaded = Some(uploaded)).await
    }

    async fn publish(&self, choices: &Choices) -> Result<()> {
        let snapshots = self.snapshots().await?;
        let stored_size = snapshots.bucket.head(&choices.name).await?.map(|stored| stored.size);
        let Some(uploaded) = choices.uploaded.as_ref().filter(|uploaded| stored_size == Some(uploaded.size)) else {
            return Err(Reason::SnapshotDamaged
                .failed(format!("{} is no longer as it was uploaded", snapshots.bucket.url(&choices.name)))
                .hint("Take another, with a new request id.")
                .for_good());
        };
        snapshots.publish(uploaded).await?;
        match &uploaded.suspicion {
            Some(why) => {
                Err(Reason::SnapshotSuspect.failed(format!("{} is kept as suspect: {why}", uploaded.name)).for_good())
            }
            None => Ok(()),
        }
    }
}

impl Operation for Snapshot {
    type Choices = Choices;

    async fn check_rights(&self) -> Result<()> {
        self.database.require_snapshot_rights().await
    }

    async fn plan(&self) -> Result<Plan<Choices>> {
        let snapshots = self.snapshots().await?;
        let history = snapshots.history().await?;
        let is_own = |it: &&Published| it.request_id == self.request.id && !it.is_before_restore;
        let uploaded = history.metadata().iter().find(is_own).cloned();
        match &uploaded {
            Some(done) if done.suspicion.is_none() => return Ok(Plan::DoneBefore(summary(done))),
            // It ends as it did the first time.
            Some(_) => {}
            None => {
                let is_healthy = async { self.database.healthy_members(&self.database.find_target().await?).await };
                tokio::try_join!(self.database.refuse_velero_prefix(snapshots), is_healthy)?;
            }
        }
        let name = uploaded.as_ref().map_or_else(|| snapshots.new_name(), |done| done.name.clone());
        Ok(Plan::Run(Choices { name, uploaded, expired: None }))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Choices>) -> Vec<Step<'a>> {
        vec![
            Step::new("SnapshotUploaded", "compare the members, and stream a snapshot to S3", async || {
                self.upload(journal).await
            }),
            Step::new("SnapshotPublished", "publish it", async || self.publish(&journal.choices()).await),
            Step::new("SnapshotsPruned", format!("delete what is no longer to be kept ({})", self.keep), async || {
                self.prune(journal).await
            }),
        ]
    }

    fn summary(&self, choices: &Choices) -> Summary {
        choices.uploaded.as_ref().map_or_else(|| Summary::new(format!("snapshot {}", choices.name)), summary)
    }
}

fn summary(Published { name, revision, keys, size, .. }: &Published) -> Summary {
    let message = format!("snapshot {name}: revision {revision}, {}", bytesize::ByteSize(*size));
    Summary::new(message).fact("snapshot", name).fact("revision", revision).fact("keys", keys).fact("bytes", size)
}
