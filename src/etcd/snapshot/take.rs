//! Streams a snapshot from a member into S3. The object appears only if its SHA-256 is right.

use std::cell::RefCell;

use bytes::Bytes;
use futures::stream;
use k8s_openapi::jiff::Timestamp;

use super::agreement::Member;
use super::descent;
use super::sample::LiveKeys;
use crate::etcd::access::Target;
use crate::etcd::datadir::Trailer;
use crate::etcd::member::{CALL_TIMEOUT, within};
use crate::etcd::repository::{Published, Snapshots};
use crate::etcd::{Database, notes};
use crate::failure::{Class, Result};
use crate::s3;

struct Uploaded {
    time: Timestamp,
    size: u64,
    sha256: String,
}

impl Database {
    /// Saves the data that the restore `request_id` is about to replace, unless a snapshot of this name has it already.
    pub(in crate::etcd) async fn save_live_data(
        &self,
        snapshots: &Snapshots,
        target: &Target,
        name: &str,
        request_id: &str,
    ) -> Result<Published> {
        if let Some(saved) = snapshots.get(name).await? {
            return Ok(saved);
        }
        let taken = self.take_snapshot(snapshots, target, name, request_id).await?;
        let saved = Published { is_before_restore: true, ..taken };
        snapshots.publish(&saved).await?;
        Ok(saved)
    }

    /// Uploads a snapshot, and gives the metadata that will publish it.
    pub(super) async fn take_snapshot(
        &self,
        snapshots: &Snapshots,
        target: &Target,
        name: &str,
        request_id: &str,
    ) -> Result<Published> {
        let (source, history, mut restores) =
            tokio::try_join!(self.find_source(target), snapshots.history(), snapshots.notes())?;
        restores.extend(notes::on_target(&target.workload)?);
        let member = &source.member;
        let describe = async {
            let keys = LiveKeys::of(member).await?;
            descent::lineage_of(&source, &keys, &history, &restores).await.map(|lineage| (keys, lineage))
        };
        let (uploaded, (keys, lineage)) = tokio::try_join!(self.stream(member, snapshots, name), describe)?;
        Ok(Published {
            format: s3::Format,
            name: name.to_owned(),
            request_id: request_id.to_owned(),
            document: None,
            time: uploaded.time,
            revision: source.hash.revision,
            keys: Some(keys.count),
            key_sample: Some(keys.sample()),
            key_hash: Some(source.hash),
            agreeing_pods: source.agreeing.clone(),
            raft_term: member.status.raft_term(),
            etcd_version: member.status.version().to_owned(),
            size: uploaded.size,
            sha256: uploaded.sha256,
            lineage,
            suspicion: source.suspicion.clone(),
            is_before_restore: false,
        })
    }

    async fn stream(&self, member: &Member, snapshots: &Snapshots, name: &str) -> Result<Uploaded> {
        let pod = &member.pod;
        let size = member.status.db_size() as u64;
        let meter = self.progress().transfer(format_args!("streaming from {pod}"), size);
        let messages = within(CALL_TIMEOUT, member.client.clone().snapshot()).await.map_err(|it| it.failure(pod))?;

        let time = RefCell::new(Timestamp::default());
        let sha256 = RefCell::new(String::new());
        let chunks = stream::try_unfold((messages, Trailer::default()), async |(mut messages, mut trailer)| {
            let message = within(6 * CALL_TIMEOUT, messages.message()).await.map_err(|trouble| trouble.failure(pod))?;
            let Some(message) = message else {
                // Failing here, before the stream's end, keeps the object from ever appearing.
                let checked = trailer.finish(false).map_err(|failure| failure.class(Class::Temporary).context(pod))?;
                sha256.replace(checked.unwrap_or_default());
                return Ok(None);
            };
            if trailer.size() == 0 {
                time.replace(self.cluster.now().await?);
            }
            trailer.update(message.blob());
            meter.add(message.blob().len());
            Ok(Some((Bytes::copy_from_slice(message.blob()), (messages, trailer))))
        });
        let stored = snapshots.bucket.upload(name, size, chunks).await?;
        Ok(Uploaded { time: time.take(), size: stored.size, sha256: sha256.take() })
    }
}
