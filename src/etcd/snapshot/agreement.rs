//! Finds a member whose data is the cluster's, by comparing all members at one revision.

use std::time::Duration;

use etcd_client::{Client, GetOptions, ResponseHeader, StatusResponse};
use futures::future::join_all;
use itertools::Itertools;

use crate::etcd::Database;
use crate::etcd::access::Target;
use crate::etcd::member::{Answer, CALL_TIMEOUT, Trouble, within};
use crate::etcd::repository::KeyHash;
use crate::failure::{Reason, Result, some_of};

/// For a call that has a member go through its whole database.
pub const SCAN_TIMEOUT: Duration = Duration::from_secs(300);
/// Members also differ for a moment while a compaction reaches them, so only a lasting difference counts.
const ATTEMPTS: usize = 3;
/// For as long as compactions keep the hashes from being compared at all.
const ATTEMPTS_AMID_COMPACTIONS: usize = 20;
const PAUSE: Duration = Duration::from_millis(500);

/// A member that has answered a read with quorum, and so has every write that was acknowledged before it.
pub struct Member {
    pub pod: String,
    pub client: Client,
    pub status: StatusResponse,
    revision: i64,
}

/// The member to take a snapshot from.
pub struct Source {
    pub member: Member,
    pub hash: KeyHash,
    /// The pods that gave this hash, its own among them.
    pub agreeing: Vec<String>,
    /// Why its data may not be the cluster's.
    pub suspicion: Option<String>,
}

/// How the members' hashes stand to each other.
#[derive(Debug, PartialEq, Eq)]
struct Verdict {
    /// The first of the largest group that agrees.
    source: usize,
    /// The pods that differ from it.
    odd: Vec<String>,
    has_majority: bool,
}

impl Database {
    /// Followers come first, to spare the leader. Fails if there is none.
    pub(super) async fn healthy_members(&self, target: &Target) -> Result<Vec<Member>> {
        let survey = self.survey(&target.contacts()?, &target.access).await?;
        survey.require_a_way_in()?;
        let pods = survey.0.iter().map(|visit| visit.pod.clone()).collect_vec();
        let check = async |pod: String, answer: Answer<(Client, StatusResponse)>| {
            let (mut client, status) = answer?;
            if status.leader() == 0 {
                return Err(Trouble::Silent);
            }
            let revision = revision_with_quorum(&mut client).await?;
            Ok(Member { pod, client, status, revision })
        };
        let answers = join_all(survey.0.into_iter().map(|visit| check(visit.pod, visit.answer))).await;
        let mut members = answered(pods.iter().zip(answers))?;
        members.sort_by_key(|it| it.status.header().map(ResponseHeader::member_id) == Some(it.status.leader()));
        Ok(members)
    }

    pub(super) async fn find_source(&self, target: &Target) -> Result<Source> {
        let mut attempt = 1;
        loop {
            let members = self.healthy_members(target).await?;
            self.progress().doing("comparing the members' key hashes");
            let voters = voters(&members[0]).await?.min(target.configs.len());
            let alarm = members.iter().flat_map(|it| it.status.errors()).find(|error| error.contains("CORRUPT"));
            let alarm = alarm.map(|alarm| format!("etcd has raised an alarm ({})", alarm.trim()));
            let asked = members.iter().map(|member| member.pod.clone()).collect_vec();
            let mut hashed = hash_all(members).await?;
            let votes = hashed.iter().map(|(member, hash)| (member.pod.as_str(), *hash)).collect_vec();
            let verdict = judge(&votes, voters);
            let silent = asked.iter().filter(|pod| votes.iter().all(|(voter, _)| voter != pod)).collect_vec();
            let is_comparable = silent.is_empty() && votes.iter().map(|(_, hash)| hash.compact_revision).all_equal();
            let attempts = if is_comparable || verdict.has_majority { ATTEMPTS } else { ATTEMPTS_AMID_COMPACTIONS };
            if attempt < attempts && alarm.is_none() && !(verdict.has_majority && verdict.odd.is_empty()) {
                attempt += 1;
                tokio::time::sleep(PAUSE).await;
                continue;
            }
            let hashes = votes.iter().map(|(pod, hash)| format!("{pod} has {hash}"));
            let hashes = some_of(hashes.chain(silent.iter().map(|pod| format!("{pod} gave no hash"))));
            let discord = (!verdict.has_majority).then(|| format!("no majority of {voters} members agrees: {hashes}"));
            if verdict.has_majority && !verdict.odd.is_empty() {
                let odd = some_of(&verdict.odd);
                self.progress().note(format_args!(
                    "the data of {odd} differs from the majority's, and is not in the snapshot: {hashes}"
                ));
            }
            let agreeing = votes.iter().map(|(pod, _)| pod.to_string()).filter(|pod| !verdict.odd.contains(pod));
            let agreeing = agreeing.sorted().collect();
            let (member, hash) = hashed.swap_remove(verdict.source);
            return Ok(Source { member, hash, agreeing, suspicion: alarm.or(discord) });
        }
    }
}

impl Member {
    /// Its hash of all history up to `revision`, or up to its own revision if that is lower.
    pub async fn hash_at(&self, revision: i64) -> Answer<KeyHash> {
        let mut client = self.client.clone();
        // At the revision of a compaction etcd answers from a cache, if at all. "The latest" is always computed.
        let is_latest = revision_with_quorum(&mut client).await? <= revision;
        let mut answer = within(SCAN_TIMEOUT, client.hash_kv(if is_latest { 0 } else { revision })).await?;
        if is_latest && answer.header().is_some_and(|header| header.revision() > revision) {
            answer = within(SCAN_TIMEOUT, client.hash_kv(revision)).await?;
        }
        let header = answer.header().ok_or(Trouble::Silent)?;
        Ok(KeyHash {
            cluster_id: header.cluster_id(),
            revision: header.revision().min(revision),
            compact_revision: answer.compact_version(),
            hash: answer.hash(),
        })
    }
}

async fn revision_with_quorum(client: &mut Client) -> Answer<i64> {
    let answer = within(CALL_TIMEOUT, client.get("health", Some(GetOptions::new().with_count_only()))).await?;
    Ok(answer.header().map_or(0, ResponseHeader::revision))
}

async fn voters(member: &Member) -> Result<usize> {
    let listed = within(CALL_TIMEOUT, member.client.clone().member_list()).await;
    let listed = listed.map_err(|trouble| trouble.failure(&member.pod))?;
    Ok(listed.members().iter().filter(|member| !member.is_learner()).count())
}

/// At the highest revision that any has told. A member that has not reached it by now has lost a write.
async fn hash_all(members: Vec<Member>) -> Result<Vec<(Member, KeyHash)>> {
    let revision = members.iter().map(|member| member.revision).max().unwrap_or(0);
    let pods = members.iter().map(|member| member.pod.clone()).collect_vec();
    let hash = async |member: Member| member.hash_at(revision).await.map(|hash| (member, hash));
    answered(pods.iter().zip(join_all(members.into_iter().map(hash)).await))
}

/// The answers that came. Fails if there is none.
fn answered<'a, T>(answers: impl Iterator<Item = (&'a String, Answer<T>)>) -> Result<Vec<T>> {
    let (found, troubles): (Vec<T>, Vec<_>) = answers.map(|(pod, it)| it.map_err(|why| (pod, why))).partition_result();
    if !found.is_empty() {
        return Ok(found);
    }
    if let Some((pod, denied)) = troubles.iter().find(|(_, trouble)| matches!(trouble, Trouble::Denied(_))) {
        return Err(denied.clone().failure(pod));
    }
    let troubles = some_of(troubles.iter().map(|(pod, trouble)| format!("{pod} ({trouble})")));
    Err(Reason::EtcdUnavailable.temporary(format!("no member is healthy: {troubles}")))
}

/// `votes` are not empty.
fn judge(votes: &[(&str, KeyHash)], voters: usize) -> Verdict {
    let agreeing = |index: usize| votes.iter().filter(|(_, hash)| *hash == votes[index].1).count();
    // Among groups of one size, the most advanced has lost the least.
    let source = (0..votes.len()).rev().max_by_key(|&index| (agreeing(index), votes[index].1.revision)).unwrap_or(0);
    let odd = votes.iter().filter(|(_, hash)| *hash != votes[source].1).map(|(pod, _)| pod.to_string()).collect();
    Verdict { source, odd, has_majority: 2 * agreeing(source) > voters }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_is_the_first_member_of_a_majority() {
        let good = KeyHash { cluster_id: 1, revision: 9, compact_revision: -1, hash: 7 };
        let corrupt = KeyHash { hash: 8, ..good };
        let behind = KeyHash { revision: 8, ..good };
        let split = KeyHash { cluster_id: 2, ..good };
        let cases: [(&[KeyHash], usize, usize, &str, bool); 9] = [
            (&[good], 1, 0, "", true),
            (&[good, good, good], 3, 0, "", true),
            (&[good, good], 3, 0, "", true),
            (&[corrupt, good, good], 3, 1, "a", true),
            (&[good, behind, good], 3, 0, "b", true),
            (&[split, good, good], 3, 1, "a", true),
            (&[behind, good], 3, 1, "a", false),
            (&[good, corrupt, split], 3, 0, "bc", false),
            (&[good, good], 5, 0, "", false),
        ];
        for (hashes, voters, source, odd, has_majority) in cases {
            let votes = ["a", "b", "c"].into_iter().zip(hashes.iter().copied()).collect_vec();
            let odd = odd.chars().map(String::from).collect();
            assert_eq!(judge(&votes, voters), Verdict { source, odd, has_majority }, "{hashes:?}");
        }
    }
}
