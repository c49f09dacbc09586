//! Refuses to restore the etcd behind the API server that we talk to: nothing would be left to start it again with.
//!
//! That etcd holds the workload itself, under a key that ends in its namespace and name, whatever the prefix and kind.

use std::ops::RangeInclusive;
use std::time::Duration;

use etcd_client::{Client, GetOptions};
use kube::ResourceExt;
use kube::api::ListParams;
use tokio::time::timeout;

use super::Database;
use super::member::{Answer, CALL_TIMEOUT, within};
use super::survey::Survey;
use super::workload::Workload;
use crate::failure::{Reason, Result};
use crate::k8s;

const PAGE: i64 = 2000;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);

impl Database {
    pub(super) async fn refuse_own_store(&self, survey: &Survey, workload: &Workload) -> Result<()> {
        let Some(mut client) = survey.client() else { return Ok(()) };
        let ending = format!("/{}/{}", self.namespace, self.name());
        let is_own = match timeout(SEARCH_TIMEOUT, keys_ending_in(&mut client, &ending)).await {
            Ok(Ok(keys)) => self.is_among(&mut client, keys, workload).await?,
            _ => self.shares_revision(&mut client, workload).await?,
        };
        if is_own {
            let own = Reason::UnsupportedLayout.refused("this etcd is the store of the API server that we talk to");
            return Err(own.hint("Restore it from outside this cluster, by your distribution's procedure."));
        }
        Ok(())
    }

    async fn is_among(&self, client: &mut Client, keys: Vec<Vec<u8>>, workload: &Workload) -> Result<bool> {
        let uid = k8s::uid_of(&workload.object);
        for key in keys {
            let found = within(CALL_TIMEOUT, client.get(key, Some(GetOptions::new().with_serializable()))).await;
            let Some(row) = found.as_ref().ok().and_then(|found| found.kvs().first()) else { continue };
            // An encrypted value hides the UID, but its revision is the object's resourceVersion.
            if row.value().windows(uid.len().max(1)).any(|bytes| bytes == uid.as_bytes())
                || self.versions_since(workload).await?.contains(&row.mod_revision())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Its status may have been written since it was read.
    async fn versions_since(&self, workload: &Workload) -> Result<RangeInclusive<i64>> {
        let now = self.workloads(workload.kubedb.is_some()).get_metadata(self.name()).await?;
        Ok(number(workload.object.resource_version())..=number(now.resource_version()))
    }

    /// For an etcd whose keys are too many to search, or closed to us. A list's resourceVersion is its store's revision.
    async fn shares_revision(&self, client: &mut Client, workload: &Workload) -> Result<bool> {
        let mut revision = async || Some(within(CALL_TIMEOUT, client.status()).await.ok()?.header()?.revision());
        let Some(before) = revision().await else { return Ok(false) };
        let list = self.workloads(workload.kubedb.is_some()).list_metadata(&ListParams::default().limit(1)).await?;
        let version = number(list.metadata.resource_version);
        // The member may be a follower that has yet to apply the last writes.
        tokio::time::sleep(Duration::from_millis(500)).await;
        Ok(revision().await.is_some_and(|after| (before..=after).contains(&version)))
    }
}

fn number(resource_version: Option<String>) -> i64 {
    resource_version.and_then(|version| version.parse().ok()).unwrap_or(0)
}

async fn keys_ending_in(client: &mut Client, ending: &str) -> Answer<Vec<Vec<u8>>> {
    let options = GetOptions::new().with_from_key().with_keys_only().with_serializable().with_limit(PAGE);
    let mut found = Vec::new();
    let mut from = vec![0];
    loop {
        let page = within(CALL_TIMEOUT, client.get(from, Some(options.clone()))).await?;
        let keys = page.kvs().iter().map(|row| row.key());
        found.extend(keys.filter(|key| key.ends_with(ending.as_bytes())).map(<[u8]>::to_vec));
        match page.kvs().last().filter(|_| page.more()) {
            Some(last) => from = [last.key(), &[0]].concat(),
            None => return Ok(found),
        }
    }
}
