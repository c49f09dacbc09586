//! The rights that the operations on a database need, which depend on what kind of database it is.

use super::Database;
use crate::failure::Result;
use crate::k8s::rights_of;

impl Database {
    pub(super) async fn require_snapshot_rights(&self) -> Result<()> {
        let here = Some(self.namespace.as_str());
        self.cluster.require_rights([rights_of("records", here), rights_of("etcd", here)].concat()).await
    }

    pub(super) async fn require_release_rights(&self) -> Result<()> {
        let rights = [rights_of("records", Some(&self.namespace)), rights_of("etcd-restore-cluster", None)];
        self.cluster.require_rights(rights.concat()).await
    }

    pub(super) async fn require_restore_rights(&self) -> Result<()> {
        let here = Some(self.namespace.as_str());
        let roles = [("records", here), ("etcd", here), ("etcd-restore", here), ("etcd-restore-cluster", None)];
        let mut rights: Vec<_> = roles.into_iter().flat_map(|(role, namespace)| rights_of(role, namespace)).collect();
        // Whatever keeps us from seeing the target is reported later, unless it is one of the rights above.
        if let Ok(target) = self.find_target().await {
            rights.extend(target.workload.kubedb.iter().flat_map(|_| rights_of("etcd-restore-kubedb", here)));
            rights.extend(
                self.find_reconcilers(&target).await.iter().flatten().flat_map(|reconciler| reconciler.rights()),
            );
        }
        self.cluster.require_rights(rights).await
    }
}
