//! The Kubernetes API: the client, waits, careful writes, and where the engine keeps its lock and records.

mod client;
mod clock;
mod discovery;
mod lease;
mod neighbours;
mod objects;
mod own_pod;
mod pages;
mod records;
mod redact;
mod rejections;
mod rights;
mod status;
mod wait;

pub use self::client::{connect, is_status};
pub use self::discovery::{ResourceType, discover};
pub use self::lease::LeaseLock;
pub use self::neighbours::{begun_before, forget_finished, in_use_by, records_where};
pub use self::objects::*;
pub use self::own_pod::OwnPod;
pub use self::pages::list_pages;
pub use self::records::{RecordStore, prune_records, records_by, records_of};
pub use self::redact::{Values, redact_blindly};
pub use self::rights::{Right, rights_of};
pub use self::status::*;
pub use self::wait::{Seen, gone, until, until_all};
use crate::engine::Progress;

/// What every operation is given to work with.
#[derive(Clone)]
pub struct Cluster {
    pub client: kube::Client,
    /// Absent outside a pod.
    pub own_pod: Option<OwnPod>,
    pub progress: Progress,
}

impl Cluster {
    pub fn api<K>(&self, namespace: &str) -> kube::Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        kube::Api::namespaced(self.client.clone(), namespace)
    }

    pub fn global_api<K: kube::Resource<DynamicType = ()>>(&self) -> kube::Api<K> {
        kube::Api::all(self.client.clone())
    }

    /// In `namespace`, unless the type is cluster-scoped.
    pub fn api_of(&self, of: &ResourceType, namespace: &str) -> kube::Api<kube::api::DynamicObject> {
        match of.namespaced {
            true => kube::Api::namespaced_with(self.client.clone(), namespace, &of.resource()),
            false => kube::Api::all_with(self.client.clone(), &of.resource()),
        }
    }

    /// For a kind that has no type here, or whose every field must survive a round trip.
    pub fn dynamic_api(&self, kind: &Kind, namespace: &str) -> kube::Api<kube::api::DynamicObject> {
        kube::Api::namespaced_with(self.client.clone(), namespace, &kind.resource())
    }
}
