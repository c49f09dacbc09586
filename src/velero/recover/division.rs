//! Who writes an object: we do where Velero would do nothing special to it, and Velero does otherwise.

use std::rc::Rc;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::ListParams;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Recover;
use super::compare::{State, Work};
use super::plan::PlannedStep;
use crate::failure::{Result, some_of};
use crate::k8s::{self, Kind, Seen};
use crate::names;
use crate::velero::catalog::{JOBS, PODS};
use crate::velero::item::{Item, Nature};

const STATUS_REQUEST: Kind = Kind::new("velero.io", "v1", "ServerStatusRequest", "serverstatusrequests");
const TO_ANSWER: Duration = Duration::from_secs(20);

/// Velero restores these first, then the rest by name, then [`LAST`].
const FIRST: &str = "customresourcedefinitions.apiextensions.k8s.io namespaces storageclasses.storage.k8s.io \
    volumesnapshotclasses.snapshot.storage.k8s.io datauploads.velero.io persistentvolumes persistentvolumeclaims \
    clusterroles.rbac.authorization.k8s.io roles.rbac.authorization.k8s.io serviceaccounts \
    clusterrolebindings.rbac.authorization.k8s.io rolebindings.rbac.authorization.k8s.io secrets configmaps \
    limitranges priorityclasses.scheduling.k8s.io pods replicasets.apps clusterclasses.cluster.x-k8s.io endpoints \
    services";
const LAST: &str = "clusterbootstraps.run.tanzu.vmware.com clusters.cluster.x-k8s.io \
    clusterresourcesets.addons.cluster.x-k8s.io apps.kappctrl.k14s.io packageinstalls.packaging.carvel.dev";

/// Its own restore actions, each after `velero.io/`. Other vendors use that prefix too.
const BUILT_IN_ACTIONS: &str = "add-pv-from-pvc add-pvc-from-pod admission-webhook-configuration apiservice \
    change-image-name change-pvc-node-selector change-storage-class cluster-role-bindings crd-preserve-fields \
    csi-pvc-restorer csi-volumesnapshot-restorer csi-volumesnapshotclass-restorer csi-volumesnapshotcontent-restorer \
    dataupload init-restore-hook job pod pod-volume-restore pvc role-bindings secret service service-account";
/// Those actions change these. Roles also need the right to grant whatever they hold.
const VELEROS: [&str; 6] = [
    PODS,
    "services",
    "serviceaccounts",
    "roles.rbac.authorization.k8s.io",
    "rolebindings.rbac.authorization.k8s.io",
    "datauploads.velero.io",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Division {
    #[default]
    AllToVelero,
    /// It has been told to change images or storage classes.
    WorkloadsToVelero,
    Usual,
}

/// Objects that one writer restores before the next one begins.
pub struct Turn {
    pub is_direct: bool,
    pub work: Vec<Work>,
}

fn rank(type_name: &str) -> (usize, &str) {
    const MIDDLE: usize = 100;
    let place = |list: &str| list.split(' ').position(|listed| listed == type_name);
    (place(FIRST).or(place(LAST).map(|place| MIDDLE + 1 + place)).unwrap_or(MIDDLE), type_name)
}

impl Division {
    fn is_direct(self, step: &PlannedStep, item: &Item, state: State) -> bool {
        let type_name = &item.id.type_name;
        let is_workload =
            type_name.ends_with(".apps") || type_name.ends_with(".batch") || type_name == "replicationcontrollers";
        let is_ours = self == Self::Usual || (self == Self::WorkloadsToVelero && !is_workload);
        let is_plain =
            matches!(item.nature, Nature::Plain | Nature::ScaledDown) && !VELEROS.contains(&type_name.as_str());
        let is_writable = item.id.namespace().is_some() && state != State::Unknown;
        item.is_kept_from_velero() || (is_ours && is_plain && is_writable && !step.status_of.contains(type_name))
    }

    /// What a step has to write, in Velero's order of types.
    pub fn turns(self, step: &PlannedStep, states: &[State]) -> Vec<Turn> {
        let work = step.objects.iter().zip(states.iter().copied()).filter(|(_, state)| step.has_to_write(*state));
        let parts =
            work.into_group_map_by(|(item, state)| (item.id.type_name.as_str(), !self.is_direct(step, item, *state)));
        let mut turns: Vec<Turn> = Vec::new();
        let mut was_alone = false;
        for ((type_name, is_veleros), work) in
            parts.into_iter().sorted_by_key(|((type_name, is_veleros), _)| (rank(type_name), *is_veleros))
        {
            // A Restore's selectors hold for all its types, so one that needs its own has its own Restore.
            let is_alone = is_veleros && step.off_limits(type_name).next().is_some();
            let work = work.into_iter().map(|(item, state)| (item.clone(), state));
            match turns.last_mut().filter(|last| last.is_direct != is_veleros && !is_alone && !was_alone) {
                Some(last) => last.work.extend(work),
                None => turns.push(Turn { is_direct: !is_veleros, work: work.collect() }),
            }
            was_alone = is_alone;
        }
        turns
    }
}

impl PlannedStep {
    /// What Velero would restore of this type if it were let, and must not.
    pub fn off_limits(&self, type_name: &str) -> impl Iterator<Item = &Rc<Item>> {
        let is_harmless =
            move |item: &Item| item.nature == Nature::Generated && ["configmaps", PODS, JOBS].contains(&type_name);
        let only_ours = self.objects.iter().filter(|item| item.is_kept_from_velero());
        self.left.iter().chain(only_ours).filter(move |item| item.id.type_name == type_name && !is_harmless(item))
    }
}

impl Recover {
    /// Asks how this Velero is set up.
    pub(super) async fn divide(&self) -> Result<Division> {
        if self.protection.only_velero_restores {
            return Ok(Division::AllToVelero);
        }
        let (cluster, settings) = (&self.velero.cluster, ListParams::default().labels("velero.io/plugin-config"));
        let config_maps = cluster.api::<ConfigMap>(&self.velero.namespace);
        let (doubt, settings) =
            tokio::try_join!(self.doubt_about_plugins(), async { Ok(config_maps.list_metadata(&settings).await?) })?;
        let changes_workloads =
            settings.iter().flat_map(|it| it.labels().keys()).any(|key| key.starts_with("velero.io/change-"));
        Ok(match doubt {
            Some(doubt) => {
                cluster.progress.note(format_args!("Velero restores every object itself, because {doubt}"));
                Division::AllToVelero
            }
            None if changes_workloads => Division::WorkloadsToVelero,
            None => Division::Usual,
        })
    }

    /// Velero deletes the request after a few minutes.
    async fn doubt_about_plugins(&self) -> Result<Option<String>> {
        let (api, name) = (self.velero.api(&STATUS_REQUEST), format!("stepback-{}", names::random()));
        k8s::create_own(&api, &STATUS_REQUEST.object(k8s::own_metadata(&name, &self.request), json!({"spec": {}})))
            .await?;
        let answer = k8s::until(&self.velero.cluster.progress, &api, &name, |request| {
            let plugins = request.and_then(|request| request.data["status"]["plugins"].as_array().cloned());
            Ok(plugins.map_or(Seen::Waiting("Velero to name its plugins".into()), Seen::Ready))
        });
        let Ok(plugins) = tokio::time::timeout(TO_ANSWER, answer).await else {
            return Ok(Some("it did not name its plugins in time".into()));
        };
        Ok(foreign_actions(&plugins?).map(|names| format!("it has the restore plugins {names}")))
    }
}

fn foreign_actions(plugins: &[serde_json::Value]) -> Option<String> {
    let actions = plugins
        .iter()
        .filter(|plugin| plugin["kind"].as_str().is_some_and(|kind| kind.starts_with("RestoreItemAction")));
    let is_built_in =
        |name: &str| BUILT_IN_ACTIONS.split(' ').any(|action| name.strip_prefix("velero.io/") == Some(action));
    Some(some_of(actions.filter_map(|plugin| plugin["name"].as_str()).filter(|name| !is_built_in(name)).unique()))
        .filter(|names| !names.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::velero::archive::ObjectId;

    #[test]
    fn writers_take_turns_in_veleros_order_of_types() {
        let item = |type_name: &str| {
            let object = serde_json::from_value(json!({"metadata": {}})).unwrap();
            Rc::new(Item::new(ObjectId::new(type_name, Some("shop"), "a"), object, 0))
        };
        let types = [
            "clusters.cluster.x-k8s.io",
            "configmaps",
            "deployments.apps",
            "secrets",
            "serviceaccounts",
            "services",
            "widgets.example.com",
        ];
        let step = PlannedStep { objects: types.map(item).into(), ..PlannedStep::default() };
        let turns = |division: Division| {
            let shown = |turn: Turn| {
                format!(
                    "{}: {}",
                    turn.is_direct,
                    turn.work.iter().map(|(item, _)| &item.id.type_name[..9.min(item.id.type_name.len())]).join(" ")
                )
            };
            division.turns(&step, &[State::Missing; 7]).into_iter().map(shown).collect_vec()
        };
        assert_eq!(
            turns(Division::Usual),
            ["false: serviceac", "true: secrets configmap", "false: services", "true: deploymen widgets.e clusters."]
        );
        assert_eq!(turns(Division::WorkloadsToVelero)[2], "false: services deploymen");
        assert_eq!(turns(Division::AllToVelero).len(), 1);
        assert!(Division::Usual.turns(&step, &[State::Different; 7]).is_empty());
    }

    #[test]
    fn another_vendors_restore_plugin_is_noticed_even_under_veleros_prefix() {
        let plugin = |kind, name| json!({"kind": kind, "name": name});
        let mut plugins = vec![plugin("RestoreItemAction", "velero.io/job"), plugin("ObjectStore", "velero.io/aws")];
        assert_eq!(foreign_actions(&plugins), None);
        plugins.push(plugin("RestoreItemActionV2", "velero.io/vsphere-pvc-restorer"));
        assert_eq!(foreign_actions(&plugins).unwrap(), "velero.io/vsphere-pvc-restorer");
    }
}
