//! Refuses to restore the etcd behind the API server that we talk to: nothing would be left to start it again with.
//!
//! Such an etcd is at the API server's revision, and holds the workload itself. Either sign is enough, and neither
//! depends on the API server's prefix or on the workload's kind.

use std::ops::RangeInclusive;

use etcd_client::{Client, GetOptions, ResponseHeader};
use kube::ResourceExt;
use kube::api::ListParams;

use super::Database;
use super::member::within;
use super::survey::{PATIENCE, Survey};
use super::workload::Workload;
use crate::failure::{Reason, Result};
use crate::k8s;

/// As many as one cheap call gives. The revision needs no search, and so covers a store of any size.
const SEARCHED_KEYS: i64 = 5000;

impl Database {
    pub(super) async fn refuse_own_store(&self, survey: &Survey, workload: &Workload) -> Result<()> {
        let Some((client, status)) = survey.answers().next() else { return Ok(()) };
        let before = status.header().map_or(0, ResponseHeader::revision);
        let mut client = client.clone();
        if self.shares_revision(&mut client, before, workload).await? || self.holds(&mut client, workload).await? {
            let own = Reason::UnsupportedLayout.refused("this etcd is the store of the API server that we talk to");
            return Err(own.hint("Restore it from outside this cluster, by your distribution's procedure."));
        }
        Ok(())
    }

    /// A list's resourceVersion is its store's revision at that moment.
    async fn shares_revision(&self, client: &mut Client, before: i64, workload: &Workload) -> Result<bool> {
        let list = self.workloads(workload.kubedb.is_some()).list_metadata(&ListParams::default().limit(1)).await?;
        let version = number(list.metadata.resource_version);
        if version < before {
            return Ok(false);
        }
        // A read with quorum, because a follower may be behind. Without quorum, the API server would not have answered.
        let after = within(PATIENCE, client.get("health", Some(GetOptions::new().with_count_only()))).await;
        Ok(after.is_ok_and(|after| after.header().is_some_and(|header| header.revision() >= version)))
    }

    async fn holds(&self, client: &mut Client, workload: &Workload) -> Result<bool> {
        let ending = format!("/{}/{}", self.namespace, self.name());
        let options = GetOptions::new().with_prefix().with_keys_only().with_serializable().with_limit(SEARCHED_KEYS);
        let Ok(page) = within(PATIENCE, client.get("/", Some(options))).await else { return Ok(false) };
        let uid = k8s::uid_of(&workload.object);
        for key in page.kvs().iter().map(|row| row.key()).filter(|key| key.ends_with(ending.as_bytes())) {
            let found = within(PATIENCE, client.get(key, Some(GetOptions::new().with_serializable()))).await;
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
}

fn number(resource_version: Option<String>) -> i64 {
    resource_version.and_then(|version| version.parse().ok()).unwrap_or(0)
}
