//! Snapshots of an etcd cluster, and restoring one in place.
//!
//! A restore writes the snapshot to new volumes while the old cluster still serves, swaps them in, proves that the
//! members hold the snapshot's keys, and only then lets the old volumes go. A rollback is the same swap from the old
//! volumes. [`swap`] has the steps of both.

mod access;
pub mod datadir;
mod delete;
pub mod helper;
mod history;
mod kubedb;
mod kubestash;
mod layout;
mod member;
mod notes;
mod own_store;
mod preview;
mod reconcilers;
mod release;
mod repository;
mod restore;
mod rights;
mod rollback;
mod snapshot;
mod survey;
mod swap;
mod version;
mod volume;
mod workload;

use k8s_openapi::api::core::v1::Secret;
use kube::Api;

pub use self::delete::Delete;
pub use self::release::Release;
pub use self::repository::{Listed, Published, Snapshots};
pub use self::restore::Restore;
pub use self::rollback::Rollback;
pub use self::snapshot::Snapshot;
use crate::engine::{Progress, Request};
use crate::failure::Result;
use crate::k8s::{Cluster, SecretData};
use crate::spec::{EtcdSettings, Reference};

/// The etcd cluster that a request is about.
#[derive(Clone)]
pub struct Database {
    pub cluster: Cluster,
    pub namespace: String,
    pub settings: EtcdSettings,
}

impl Database {
    pub fn target(&self) -> String {
        format!("etcd {}/{}", self.namespace, self.name())
    }

    fn name(&self) -> &str {
        &self.settings.database
    }

    fn progress(&self) -> &Progress {
        &self.cluster.progress
    }

    fn api<K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        self.cluster.api(&self.namespace)
    }

    fn namespace_of<'a>(&'a self, reference: &'a Reference) -> &'a str {
        reference.namespace.as_deref().unwrap_or(&self.namespace)
    }

    async fn secret(&self, reference: &Reference) -> Result<SecretData> {
        SecretData::require(&self.cluster.api::<Secret>(self.namespace_of(reference)), &reference.name).await
    }

    fn request(&self, operation: &str, id: String, asked: &impl serde::Serialize) -> Request {
        Request { operation: operation.into(), id, target: self.target(), meaning: Request::meaning_of(asked) }
    }
}
