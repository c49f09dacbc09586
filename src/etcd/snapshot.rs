//! `etcd-snapshot`: streams from a healthy member into S3, and publishes only a whole snapshot.

use std::cell::RefCell;

use bytes::Bytes;
use etcd_client::{Client, GetOptions, StatusResponse};
use futures::stream;
use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::datadir::Trailer;
use super::member::{CALL_TIMEOUT, Trouble, within};
use super::repository::{Published, Snapshots};
use super::{Database, notes};
use crate::engine::{Journal, Operation, Phase, Plan, Request, Step, Summary};
use crate::failure::{Class, Reason, Result, some_of};
use crate::k8s::{self, RecordStore};
use crate::{lineage, names, s3};

const OPERATION: &str = "etcd-snapshot";

pub struct Snapshot {
    database: Database,
    keep: Option<usize>,
    request: Request,
    snapshots: OnceCell<Snapshots>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choices {
    name: String,
    restored_from: Vec<String>,
    uploaded: Option<Published>,
    /// Recorded first, because a snapshot that has been withdrawn is no longer found.
    expired: Option<Vec<String>>,
}

struct Source {
    pod: String,
    client: Client,
    status: StatusResponse,
}

impl Snapshot {
    pub fn new(database: Database, keep: Option<usize>, id: String) -> Self {
        let request = database.request(OPERATION, id, &database.settings.repository.name);
        Self { request, database, keep, snapshots: OnceCell::new() }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    async fn snapshots(&self) -> Result<&Snapshots> {
        self.snapshots.get_or_try_init(|| self.database.s3_repository()).await
    }

    /// A follower if there is one, to spare the leader.
    async fn healthy_member(&self) -> Result<Source> {
        let target = self.database.find_target().await?;
        let survey = self.database.survey(&target.contacts()?, &target.access).await?;
        survey.require_a_way_in()?;
        let leads =
            |status: &StatusResponse| status.header().is_some_and(|header| header.member_id() == status.leader());
        let mut troubles = Vec::new();
        for visit in
            survey.0.into_iter().sorted_by_key(|visit| visit.answer.as_ref().is_ok_and(|(_, status)| leads(status)))
        {
            // A read with quorum shows that the member has every write that was acknowledged before it.
            let checked = async {
                let (mut client, _) = visit.answer?;
                within(CALL_TIMEOUT, client.get("health", Some(GetOptions::new().with_count_only()))).await?;
                let status = within(CALL_TIMEOUT, client.status()).await?;
                Ok(Source { pod: visit.pod.clone(), client, status })
            };
            match checked.await {
                Ok(source) => return Ok(source),
                Err(denied @ Trouble::Denied(_)) => return Err(denied.failure(&visit.pod)),
                Err(trouble) => troubles.push(format!("{} ({trouble})", visit.pod)),
            }
        }
        Err(Reason::EtcdUnavailable.temporary(format!("no member is healthy: {}", some_of(troubles))))
    }

    async fn upload(&self, journal: &Journal<Choices>) -> Result<()> {
        let (choices, snapshots) = (journal.choices(), self.snapshots().await?);
        if choices.uploaded.is_some() {
            return Ok(());
        }
        let (Source { pod, mut client, status }, earlier) = tokio::try_join!(self.healthy_member(), snapshots.list())?;
        let (size, revision) = (status.db_size() as u64, status.header().map_or(0, |header| header.revision()));
        let meter = self.database.progress().transfer(format_args!("streaming from {pod}"), size);
        let messages = within(CALL_TIMEOUT, client.snapshot()).await.map_err(|trouble| trouble.failure(&pod))?;

        let (time, sha256) = (RefCell::new(None), RefCell::new(String::new()));
        let chunks = stream::try_unfold((messages, Trailer::default()), async |(mut messages, mut trailer)| {
            let message =
                within(6 * CALL_TIMEOUT, messages.message()).await.map_err(|trouble| trouble.failure(&pod))?;
            let Some(message) = message else {
                // Failing here, before the stream's end, keeps the object from ever appearing.
                let checked = trailer.finish(false).map_err(|failure| failure.class(Class::Temporary).context(&pod))?;
                sha256.replace(checked.unwrap_or_default());
                return Ok(None);
            };
            if trailer.size() == 0 {
                time.replace(Some(self.database.cluster.now().await?));
            }
            trailer.update(message.blob());
            meter.add(message.blob().len());
            Ok(Some((Bytes::copy_from_slice(message.blob()), (messages, trailer))))
        });
        let stored = snapshots.bucket.upload(&choices.name, size, chunks).await?;

        // A revision below the last snapshot's means that the database has been replaced since.
        let continued = earlier.into_iter().next().filter(|last| last.revision <= revision);
        let published = Published {
            format: s3::Format,
            name: stored.path,
            request_id: self.request.id.clone(),
            time: time.take().unwrap_or_default(),
            revision,
            etcd_version: status.version().to_owned(),
            size: stored.size,
            sha256: sha256.take(),
            origin: continued.map_or_else(names::random, |last| last.origin),
            restored_from: choices.restored_from.clone(),
        };
        journal.choose(|choices| choices.uploaded = Some(published)).await
    }

    async fn publish(&self, choices: &Choices) -> Result<()> {
        let snapshots = self.snapshots().await?;
        let stored = snapshots.bucket.head(&choices.name).await?;
        match choices.uploaded.as_ref().filter(|uploaded| stored.is_some_and(|stored| stored.size == uploaded.size)) {
            Some(uploaded) => snapshots.publish(uploaded).await,
            None => Err(Reason::SnapshotDamaged
                .failed(format!("{} is no longer as it was uploaded", snapshots.bucket.url(&choices.name)))
                .hint("Take another, with a new request id.")),
        }
    }

    async fn prune(&self, journal: &Journal<Choices>) -> Result<()> {
        let Database { cluster, namespace, .. } = &self.database;
        let snapshots = self.snapshots().await?;
        let all = snapshots.list().await?;
        if let (Some(keep), None) = (self.keep, &journal.choices().expired) {
            let beyond = lineage::kin(&all, &journal.choices().name).into_iter().skip(keep - 1);
            let expired = beyond.map(|it| it.name.clone()).filter(|name| name.starts_with(&snapshots.folder)).collect();
            journal.choose(|choices| choices.expired = Some(expired)).await?;
        }
        snapshots.delete_all(journal.choices().expired.iter().flatten()).await?;

        // We have the Lease, so these are not running, and the next tick of a CronJob does not resume them.
        for record in k8s::records_of(cluster, namespace, &self.request.target, Some(OPERATION)).await? {
            let is_left = record.phase != Phase::Succeeded && record.request.id != self.request.id;
            if is_left && record.request.meaning == self.request.meaning {
                let theirs: Choices = k8s::from_json("a snapshot's record", &record.choices)?;
                let unpublished = Some(&theirs.name).filter(|name| all.iter().all(|it| it.name != **name));
                snapshots.bucket.abort_uploads(&theirs.name).await;
                snapshots.delete_all(theirs.expired.iter().flatten().chain(unpublished)).await?;
                RecordStore::of_other(cluster, namespace, &record.request).remove().await?;
            }
        }
        // Older records add nothing: the repository shows that their requests are done.
        k8s::prune_records(cluster, namespace, &self.request).await
    }
}

impl Operation for Snapshot {
    type Choices = Choices;

    async fn check_rights(&self) -> Result<()> {
        self.database.require_snapshot_rights().await
    }

    async fn plan(&self) -> Result<Plan<Choices>> {
        let snapshots = self.snapshots().await?;
        if let Some(done) = snapshots.list().await?.iter().find(|snapshot| snapshot.request_id == self.request.id) {
            return Ok(Plan::DoneBefore(summary(done)));
        }
        let (workload, ..) = tokio::try_join!(
            self.database.find_workload(),
            self.database.refuse_velero_prefix(snapshots),
            self.healthy_member()
        )?;
        let restores = notes::on_target(&workload)?.into_iter().filter(|note| !note.rolled_back);
        Ok(Plan::Run(Choices {
            name: format!(
                "{}{}-{}.db",
                snapshots.folder,
                Timestamp::now().strftime("%Y%m%dT%H%M%SZ"),
                &names::random()[..8]
            ),
            restored_from: restores.filter_map(|note| note.origin).unique().collect(),
            uploaded: None,
            expired: None,
        }))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Choices>) -> Vec<Step<'a>> {
        vec![
            Step::new("SnapshotUploaded", "stream a snapshot to S3, checking its SHA-256", async || {
                self.upload(journal).await
            }),
            Step::new("SnapshotPublished", "publish it", async || self.publish(&journal.choices()).await),
            Step::new("SnapshotsPruned", "delete what is no longer to be kept", async || self.prune(journal).await),
        ]
    }

    fn summary(&self, choices: &Choices) -> Summary {
        choices.uploaded.as_ref().map_or_else(|| Summary::new(format!("snapshot {}", choices.name)), summary)
    }
}

fn summary(Published { name, revision, size, .. }: &Published) -> Summary {
    let message = format!("snapshot {name}: revision {revision}, {}", bytesize::ByteSize(*size));
    Summary::new(message).fact("snapshot", name).fact("revision", revision).fact("bytes", size)
}
