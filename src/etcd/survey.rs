//! How the old cluster is doing. A restore must not depend on it: it may well be dead.

use std::time::Duration;

use etcd_client::{Client, StatusResponse};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;

use super::Database;
use super::access::Access;
use super::layout::Contact;
use super::member::{self, Answer, Trouble, within};
use super::version::Version;
use super::workload::Workload;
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
    fn answers(&self) -> impl Iterator<Item = &(Client, StatusResponse)> {
        self.0.iter().filter_map(|visit| visit.answer.as_ref().ok())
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

    /// Stopping the etcd behind the API server would leave nothing with which to start it again.
    pub async fn refuse_own_api_server(&self, workload: &Workload) -> Result<()> {
        let Some((client, _)) = self.answers().next() else { return Ok(()) };
        let (metadata, uid) = (&workload.object.metadata, k8s::uid_of(&workload.object));
        let name = format!(
            "{}/{}",
            metadata.namespace.as_deref().unwrap_or_default(),
            metadata.name.as_deref().unwrap_or_default()
        );
        let version = metadata.resource_version.as_ref().and_then(|version| version.parse::<i64>().ok());
        for key in ["/registry", "/kubernetes.io"].map(|prefix| format!("{prefix}/statefulsets/{name}")) {
            let options = etcd_client::GetOptions::new().with_serializable();
            let found = within(PATIENCE, client.clone().get(key, Some(options))).await;
            // An encrypted value hides the UID, but its revision is the object's version.
            let is_ours = |row: &etcd_client::KeyValue| {
                Some(row.mod_revision()) == version
                    || row.value().windows(uid.len().max(1)).any(|it| it == uid.as_bytes())
            };
            if found.is_ok_and(|found| found.kvs().iter().any(is_ours)) {
                let own = Reason::UnsupportedLayout.refused("this etcd is the store of the API server that we talk to");
                return Err(own.hint("Restore it from outside this cluster, by your distribution's procedure."));
            }
        }
        Ok(())
    }
}
