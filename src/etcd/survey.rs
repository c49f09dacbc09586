//! How the old cluster is doing. A restore must not depend on it: it may well be dead.

use std::time::Duration;

use etcd_client::{Client, StatusResponse};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;

use super::Database;
use super::access::Access;
use super::datadir::Peer;
use super::layout::Contact;
use super::member::{self, Answer, Trouble, within};
use super::version::Version;
use crate::failure::{Reason, Result};
use crate::k8s;

/// A member that serves answers far sooner, and a dead cluster should not be kept waiting.
pub const PATIENCE: Duration = Duration::from_secs(3);

pub struct Survey(pub Vec<Visit>);

pub struct Visit {
    pub pod: String,
    pub is_ready: bool,
    pub answer: Answer<(Client, StatusResponse)>,
}

impl Database {
    pub(super) async fn survey(&self, contacts: &[Contact], access: &Access) -> Result<Survey> {
        let visit = async |contact: &Contact| {
            let pod = self.api::<Pod>().get_opt(&contact.pod).await?;
            let answer = async {
                let mut client = member::connect(pod.as_ref(), contact, access, PATIENCE).await?;
                let status = within(PATIENCE, client.status()).await?;
                Ok((client, status))
            };
            let is_ready = pod.as_ref().is_some_and(k8s::is_ready);
            Ok::<_, crate::failure::Failure>(Visit { pod: contact.pod.clone(), is_ready, answer: answer.await })
        };
        Ok(Survey(try_join_all(contacts.iter().map(visit)).await?))
    }
}

impl Survey {
    pub fn answers(&self) -> impl Iterator<Item = &(Client, StatusResponse)> {
        self.0.iter().filter_map(|visit| visit.answer.as_ref().ok())
    }

    /// The voters that have ever started, as a member lists them even without quorum. Empty if no member tells.
    pub async fn voters(&self) -> Vec<Peer> {
        let Some((client, _)) = self.answers().next() else { return Vec::new() };
        let list = within(PATIENCE, client.clone().member_list()).await;
        let members = list.iter().flat_map(|list| list.members());
        let voters = members.filter(|member| !member.is_learner() && !member.name().is_empty());
        voters.map(|member| Peer { name: member.name().into(), urls: member.peer_urls().into() }).collect()
    }

    /// 0 if no member tells.
    pub fn revision(&self) -> i64 {
        self.answers().filter_map(|(_, status)| Some(status.header()?.revision())).max().unwrap_or(0)
    }

    pub fn version(&self) -> Option<Version> {
        self.answers().filter_map(|(_, status)| Version::parse(status.version())).min()
    }

    /// What keeps us from the old members would keep us from proving the new ones.
    pub fn require_a_way_in(&self) -> Result<()> {
        let mut troubles = self.0.iter().map(|visit| (visit, visit.answer.as_ref().err()));
        if troubles.clone().any(|(_, trouble)| !matches!(trouble, Some(Trouble::Blocked(_) | Trouble::Down(_)))) {
            return Ok(());
        }
        match troubles.find(|(visit, trouble)| visit.is_ready && matches!(trouble, Some(Trouble::Blocked(_)))) {
            Some((visit, Some(trouble))) => Err(Reason::EtcdRejected
                .refused(format!("{} is ready, but we cannot talk to it: {trouble}", visit.pod))
                .hint("Run in the cluster, where NetworkPolicies must admit us. For TLS, set spec.credentialsSecret.")),
            _ => Ok(()),
        }
    }
}
