//! What this Velero can do with a volume, as far as the cluster shows it.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, Pod};
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};

use crate::failure::{Failure, Reason, Result};
use crate::k8s::{self, Kind};
use crate::velero::Velero;
use crate::velero::api::server_arguments;

const SNAPSHOT_CLASS: Kind = Kind::new("snapshot.storage.k8s.io", "v1", "VolumeSnapshotClass", "volumesnapshotclasses");
/// As a label it marks the class that Velero is to use, and as a PVC's annotation it names one.
const VELEROS_CLASS: &str = "velero.io/csi-volumesnapshot-class";
const DEFAULT_CLASS: &str = "snapshot.storage.kubernetes.io/is-default-class";

/// The permissions for these are optional, so each may be unknown.
#[derive(Default)]
pub struct Abilities {
    pub velero_pods: Option<Vec<Pod>>,
    pub snapshot_classes: Option<Vec<DynamicObject>>,
    /// By PVC.
    pub volumes: BTreeMap<String, PersistentVolumeSpec>,
}

fn if_permitted<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(failure) if failure.reason == Reason::Forbidden => Ok(None),
        answer => answer.map(Some),
    }
}

impl Abilities {
    pub async fn of(velero: &Velero, pvcs: &[&PersistentVolumeClaim]) -> Result<Self> {
        let volumes = velero.cluster.global_api::<PersistentVolume>();
        let classes = Api::all_with(velero.cluster.client.clone(), &SNAPSHOT_CLASS.resource());
        let volume_of = async |pvc: &&PersistentVolumeClaim| {
            let Some(name) = pvc.spec.as_ref().and_then(|spec| spec.volume_name.as_ref()) else { return Ok(None) };
            let volume = if_permitted(volumes.get_opt(name).await.map_err(Failure::from))?.flatten();
            Ok::<_, Failure>(volume.and_then(|volume| Some((pvc.name_any(), volume.spec?))))
        };
        let (velero_pods, snapshot_classes, volumes) = tokio::try_join!(
            velero.running_pods(),
            async { if_permitted(k8s::list_if_served(&classes).await) },
            try_join_all(pvcs.iter().map(volume_of)),
        )?;
        Ok(Self { velero_pods, snapshot_classes, volumes: volumes.into_iter().flatten().collect() })
    }

    fn agent_nodes(&self) -> Option<BTreeSet<&str>> {
        let is_agent =
            |pod: &&Pod| ["role", "name"].iter().any(|key| pod.labels().get(*key).is_some_and(|it| it == "node-agent"));
        Some(self.velero_pods.as_ref()?.iter().filter(is_agent).filter_map(node_of).collect())
    }

    pub fn has_node_agent(&self) -> bool {
        self.agent_nodes().is_some_and(|nodes| !nodes.is_empty())
    }

    pub fn obstacle_to_snapshot(&self, pvc: &PersistentVolumeClaim) -> Option<String> {
        let (Some(pods), Some(classes), Some(volume)) =
            (&self.velero_pods, &self.snapshot_classes, self.volumes.get(&pvc.name_any()))
        else {
            return Some("we may not see whether one can be taken (apply the roles in job-templates/setup)".into());
        };
        let Some(csi) = &volume.csi else { return Some("its volume has no CSI driver".into()) };
        if class_of(pvc).is_none() {
            return Some("it has no storage class".into());
        }
        if !pods.iter().filter_map(server_arguments).flatten().any(|argument| argument.contains("EnableCSI")) {
            return Some("Velero does not run with --features=EnableCSI".into());
        }
        let is_chosen = |class: &&DynamicObject| {
            class.labels().contains_key(VELEROS_CLASS)
                || class.annotations().contains_key(DEFAULT_CLASS)
                || pvc.annotations().get(VELEROS_CLASS) == class.metadata.name.as_ref()
        };
        let classes: Vec<_> = classes.iter().filter(|class| class.data["driver"] == csi.driver).collect();
        match classes.len() {
            0 => Some(format!("the driver {} has no VolumeSnapshotClass", csi.driver)),
            1 => None,
            _ if classes.iter().any(is_chosen) => None,
            _ => Some(format!("no VolumeSnapshotClass of {} has the label {VELEROS_CLASS}", csi.driver)),
        }
    }

    /// `pods` are running, and mount it. Where we cannot see the node agents, they are given a try.
    pub fn obstacle_to_files(&self, pvc: &PersistentVolumeClaim, pods: &[&Pod]) -> Option<String> {
        let agents = self.agent_nodes();
        let has_agent =
            |pod: &&Pod| agents.as_ref().is_none_or(|nodes| node_of(pod).is_some_and(|node| nodes.contains(node)));
        let obstacle = if pvc.spec.as_ref().and_then(|spec| spec.volume_mode.as_deref()) == Some("Block") {
            "it is a block device"
        } else if self.volumes.get(&pvc.name_any()).is_some_and(|volume| volume.host_path.is_some()) {
            "Velero does not read hostPath volumes (it does read local ones)"
        } else if agents.as_ref().is_some_and(BTreeSet::is_empty) {
            "Velero has no node agent (install it with --use-node-agent)"
        } else if pods.is_empty() {
            "no running pod mounts it (an init container does not count)"
        } else if !pods.iter().any(has_agent) {
            "Velero's node agent does not run on its pod's node"
        } else {
            return None;
        };
        Some(obstacle.into())
    }
}

pub fn class_of(pvc: &PersistentVolumeClaim) -> Option<&str> {
    pvc.spec.as_ref()?.storage_class_name.as_deref().filter(|class| !class.is_empty())
}

fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}
