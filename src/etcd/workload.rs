//! The StatefulSet or PetSet that runs the members.

use k8s_openapi::api::apps::v1::StatefulSetSpec;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use kube::api::{DynamicObject, ObjectMeta};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::{Database, kubedb};
use crate::failure::{Reason, Result};
use crate::k8s::{self, Kind};
use crate::spec::parse_flag;

const STATEFUL_SET: Kind = Kind::new("apps", "v1", "StatefulSet", "statefulsets");
const PET_SET: Kind = Kind::new("apps.k8s.appscode.com", "v1", "PetSet", "petsets");
/// By this the user says that they have stopped what manages the database, where we cannot.
pub const OWNER_STOPPED: &str = "stepback.dev/owner-stopped";

#[derive(Clone)]
pub struct Workload {
    /// Whole, so that it can be made again with every field that we do not know.
    pub object: DynamicObject,
    /// A PetSet's has the same shape.
    pub spec: StatefulSetSpec,
    pub pod: PodSpec,
    pub container: Container,
    /// KubeDB's `Etcd`, if it is one's PetSet.
    pub kubedb: Option<DynamicObject>,
}

pub fn kind(is_kubedb: bool) -> &'static Kind {
    if is_kubedb { &PET_SET } else { &STATEFUL_SET }
}

impl Database {
    pub(super) fn workloads(&self, is_kubedb: bool) -> Api<DynamicObject> {
        self.cluster.dynamic_api(kind(is_kubedb), &self.namespace)
    }

    pub(super) async fn find_workload(&self) -> Result<Workload> {
        let (namespace, name) = (&self.namespace, self.name());
        let etcd = k8s::get_if_served(&self.cluster.dynamic_api(&kubedb::ETCD, namespace), name).await?;
        match (k8s::get_if_served(&self.workloads(etcd.is_some()), name).await?, etcd) {
            (Some(object), etcd) => Workload::new(object, etcd),
            (None, None) => Err(Reason::NotFound
                .failed(format!("there is no KubeDB Etcd and no StatefulSet {namespace}/{name}"))
                .hint("Correct spec.databaseRef.name, or the namespace.")),
            (None, Some(_)) => Err(Reason::NotFound
                .failed(format!("the Etcd {namespace}/{name} has no PetSet"))
                .hint("Let KubeDB provision it first: it must not be halted or paused.")),
        }
    }
}

impl Workload {
    pub fn new(object: DynamicObject, kubedb: Option<DynamicObject>) -> Result<Self> {
        let spec: StatefulSetSpec =
            k8s::from_json(&format!("the spec of {}", object.name_any()), &object.data["spec"])?;
        let pod = spec.template.spec.clone().unwrap_or_default();
        let container = etcd_container(&pod.containers).cloned().ok_or_else(|| {
            let unclear = format!("it is not clear which container of {} runs etcd", object.name_any());
            Reason::UnsupportedLayout.refused(unclear).hint("Name that container etcd.")
        })?;
        Ok(Self { object, spec, pod, container, kubedb })
    }

    /// The object that users write, and that reconcilers manage.
    pub fn top(&self) -> &DynamicObject {
        self.kubedb.as_ref().unwrap_or(&self.object)
    }

    pub fn is_owner_stopped(&self) -> bool {
        self.top().annotations().get(OWNER_STOPPED).is_some_and(|value| parse_flag(value) == Ok(true))
    }

    pub fn replicas(&self) -> usize {
        self.spec.replicas.unwrap_or(1).max(0) as usize
    }

    /// What creates the workload as it was.
    pub fn manifest(&self) -> DynamicObject {
        let ObjectMeta { name, labels, annotations, owner_references, .. } = self.object.metadata.clone();
        let metadata = ObjectMeta { name, labels, annotations, owner_references, ..ObjectMeta::default() };
        kind(self.kubedb.is_some()).object(metadata, json!({"spec": self.object.data["spec"]}))
    }
}

fn etcd_container(containers: &[Container]) -> Option<&Container> {
    let runs_etcd = |container: &&Container| {
        let program = container.command.iter().flatten().next().and_then(|program| program.rsplit('/').next());
        program == Some("etcd") || container.env.iter().flatten().any(|variable| variable.name == "ETCD_DATA_DIR")
    };
    let only = containers.first().filter(|_| containers.len() == 1);
    only.or_else(|| containers.iter().find(|container| container.name == "etcd"))
        .or_else(|| containers.iter().find(runs_etcd))
}
