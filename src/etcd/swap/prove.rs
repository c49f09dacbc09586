//! Healthy is not restored: each member is asked, directly, for the hash of its keys.
//!
//! The snapshot's hash can be had only until the next compaction, so each proof is recorded at once. After one, a
//! member can still be compared with another that has been proven.

use std::time::Duration;

use etcd_client::{Client, ResponseHeader};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;

use super::{Source, Swap, Way};
use crate::etcd::access::Access;
use crate::etcd::datadir::Proof;
use crate::etcd::member::{self, Answer, CALL_TIMEOUT, Trouble, within};
use crate::failure::{Failure, Reason, Result};
use crate::k8s::is_ready;

/// A member reads its whole database for the hash.
const HASH_TIMEOUT: Duration = Duration::from_secs(600);

enum Evidence {
    /// What it has, and what it should.
    Hashes(Proof, Proof),
    /// Why there is none to be had.
    None(String),
}

impl Swap<'_> {
    pub async fn prove_restored(self) -> Result<()> {
        let choices = self.choices();
        if choices.done.findings.is_none() {
            // Old volumes that were not fit to be copied are not expected to boot either.
            let is_rebound = matches!(choices.source, Source::OldVolumes { way: Way::Rebind, .. });
            let running = choices.restored().iter().take(choices.replicas.unwrap_or(usize::MAX));
            let expected = running.filter(|_| choices.was_ready && is_rebound);
            return try_join_all(expected.map(|it| self.await_pod(&it.contact.pod, "be ready", is_ready)))
                .await
                .map(drop);
        }
        try_join_all((0..choices.restored().len()).map(|member| self.prove(member))).await.map(drop)
    }

    pub(super) async fn prove(&self, index: usize) -> Result<()> {
        let (choices, target) = (self.choices(), self.target().await?);
        let contact = &choices.layout.members[index].contact;
        if !choices.done.proven.contains(&index) {
            // A rollback keeps every volume, so it may end unproven: run from a laptop, or locked out by the old data.
            let may_go_without = matches!(choices.source, Source::OldVolumes { .. });
            let (expected, what) = (self.findings()?.proof, format!("{} to give its key hash", contact.pod));
            let evidence = async |client: Answer<Client>| self.evidence(&mut client?, expected, &target.access).await;
            let ask = async |client, pod: Option<&Pod>| match evidence(client).await {
                Err(trouble @ (Trouble::Denied(_) | Trouble::Blocked(_)))
                    if may_go_without && pod.is_some_and(is_ready) =>
                {
                    Ok(Evidence::None(trouble.to_string()))
                }
                Err(Trouble::Denied(why)) if may_go_without => Err(Trouble::Busy(why)),
                evidence => evidence,
            };
            match self.database.eventually(contact, &target.access, &what, ask).await? {
                Evidence::Hashes(found, expected) if found == expected => {
                    self.record(|done| done.proven.extend([index])).await?
                }
                Evidence::Hashes(found, expected) => return Err(mismatch(&contact.pod, found, expected)),
                Evidence::None(why) => {
                    self.database.progress().note(format_args!("{} is not proven: {why}", contact.pod))
                }
            }
        }
        self.await_pod(&contact.pod, "be ready", is_ready).await
    }

    async fn evidence(&self, client: &mut Client, expected: Proof, access: &Access) -> Answer<Evidence> {
        // First, because a member of another cluster may not have the revision at all.
        let header = within(CALL_TIMEOUT, client.status()).await?.take_header();
        let (cluster_id, revision) = header.map_or((0, 0), |header| (header.cluster_id(), header.revision()));
        if cluster_id != expected.cluster_id {
            return Ok(Evidence::Hashes(Proof { cluster_id, ..expected }, expected));
        }
        match hash_at(client, expected.revision).await {
            Ok(found) if found.compacted == expected.compacted => return Ok(Evidence::Hashes(found, expected)),
            Ok(_) | Err(Trouble::Compacted) => {}
            Err(trouble) => return Err(trouble),
        }

        let choices = self.choices();
        let Some(witness) = choices.done.proven.first().map(|proven| &choices.layout.members[*proven].contact) else {
            return Ok(Evidence::None("it was compacted before it could be asked".into()));
        };
        let pod =
            self.database.api::<Pod>().get_opt(&witness.pod).await.map_err(|error| Trouble::Busy(error.to_string()))?;
        let mut witness = member::connect(pod.as_ref(), witness, access, CALL_TIMEOUT).await?;
        let (its, theirs) = tokio::try_join!(hash_at(client, revision), hash_at(&mut witness, revision))?;
        if its.compacted != theirs.compacted {
            return Err(Trouble::Busy("a compaction is under way".into()));
        }
        Ok(Evidence::Hashes(its, theirs))
    }
}

/// For a revision that it has compacted to, etcd answers with a hash that it kept from before that compaction. So a
/// member that is still at `revision` is asked for its current hash instead.
async fn hash_at(client: &mut Client, revision: i64) -> Answer<Proof> {
    let is_at = |header: Option<&ResponseHeader>| header.is_some_and(|header| header.revision() == revision);
    let mut answer = None;
    if is_at(within(CALL_TIMEOUT, client.status()).await?.header()) {
        answer = Some(within(HASH_TIMEOUT, client.hash_kv(0)).await?).filter(|answer| is_at(answer.header()));
    }
    let answer = match answer {
        Some(answer) => answer,
        None => within(HASH_TIMEOUT, client.hash_kv(revision)).await?,
    };
    let cluster_id = answer.header().map_or(0, ResponseHeader::cluster_id);
    Ok(Proof { cluster_id, revision, compacted: answer.compact_version().max(0), hash: answer.hash() })
}

fn mismatch(pod: &str, found: Proof, expected: Proof) -> Failure {
    let how = if found.cluster_id == expected.cluster_id {
        format!("its key hash at revision {} is {}, not {}", expected.revision, found.hash, expected.hash)
    } else {
        format!("it belongs to the cluster {:x}, not to {:x}", found.cluster_id, expected.cluster_id)
    };
    Reason::ProofFailed.failed(format!("{pod} does not hold the restored keys: {how}"))
}
