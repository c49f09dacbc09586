//! For each operation, target and source: a namespace in which one request is about to run.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::kubedb::{from_kubestash, stash};
use crate::lab::etcd::{Etcd, Keys, ops};
use crate::lab::kills::stop_in;
use crate::lab::proxy::Proxy;
use crate::lab::run::{Report, Run};
use crate::lab::shop::vrg;
use crate::lab::standins::KubeDb;
use crate::lab::{Lab, name, text};

const GROUPS: &str = "
allowEmptyVolumes: true
keepSets: 1
captureOrder:
  - {name: stop, scale: {resource: deployments, name: web}}
  - {name: config, includedResources: [cm, secrets]}
  - {name: rest, includedResources: [services, pvc, deployments]}
recoverOrder:
  - {backupName: config, existingResourcePolicy: update}
  - {backupName: rest, waitFor: {resource: deployments}}
";

const MORE_OF_THE_SHOP: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 1
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {terminationGracePeriodSeconds: 0, containers: [{name: web, image: 'lab.local/pause:1'}]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: unused}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
";

/// It has no source, so it applies nothing. It is there to be paused.
const KUSTOMIZATION: &str = "{apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization, metadata: {name: etcd},
    spec: {interval: 1h, prune: false, sourceRef: {kind: GitRepository, name: none}}}";

#[derive(Clone)]
pub struct Scene {
    pub lab: Lab,
    pub run: Run,
    pub api: Proxy,
    pub s3: Proxy,
    pub database: Option<Database>,
    /// With the data that a restore replaces.
    pub old_volumes: Vec<String>,
}

#[derive(Clone)]
pub struct Database {
    pub etcd: Etcd,
    /// The snapshot's keys, and those that it replaces.
    pub good: Keys,
    pub damaged: Keys,
    is_stashed: bool,
    _stand_ins: Option<Arc<KubeDb>>,
}

/// A scene whose request has run with no mishap.
pub struct Reference {
    pub scene: Scene,
    pub report: Report,
}

impl Scene {
    pub async fn undisturbed(name: &str) -> Reference {
        let scene = Self::set(name).await;
        Reference { report: scene.run.clone().through(&scene.api).cli().await.succeeded(), scene }
    }

    pub async fn set(name: &str) -> Self {
        let (api, s3) = (Proxy::to_api().await, Proxy::to_s3().await);
        if name.starts_with("recover") || ["capture", "release_hold", "delete_set"].contains(&name) {
            let (lab, run) = of_sets(name, &s3).await;
            return Self { lab, run, api, s3, database: None, old_volumes: Vec::new() };
        }
        let (operation, target) = name.split_once('_').unwrap_or((name, ""));
        let database = Database::start(target, &s3).await;
        let (lab, run) = (database.etcd.lab.clone(), database.restore("back", operation != "restore"));
        let mut scene = Self { lab, run, api, s3, database: Some(database), old_volumes: Vec::new() };
        scene.note_old_volumes().await;
        let restore = scene.run.clone();
        match (operation, target) {
            ("restore", _) => {}
            ("snapshot", _) => {
                let document = ops("nightly", "type: Snapshot, snapshot: {repository: {name: backups}, keep: 1}");
                scene.run = scene.lab.run("etcd-snapshot", &document).id("tick");
            }
            ("delete", _) => {
                let snapshot = scene.database.as_ref().unwrap().etcd.snapshot();
                let second = snapshot.cli().await.succeeded();
                scene.run = snapshot.to("delete").id("gone").option("snapshot", text(&second.json["snapshot"]));
            }
            // Between them, the rollbacks go each of their ways: undo, bind again, and copy.
            ("rollback", "kubedb") => drop(stop_in(&restore, "EtcdRestorePetSetDeleted").await),
            ("rollback", "seeded") => drop(stop_in(&restore, "EtcdRestoreClusterStateSeeded").await),
            _ => drop(restore.cli().await.succeeded()),
        }
        match operation {
            "rollback" => scene.run = restore.to("etcd-rollback"),
            "release" => scene.run = restore.to("release"),
            _ => {}
        }
        scene
    }

    /// One that keeps the old volumes, of the cluster as it is now.
    pub async fn another_restore(&mut self, name: &str) -> Run {
        self.note_old_volumes().await;
        self.database.as_ref().unwrap().restore(name, true)
    }

    async fn note_old_volumes(&mut self) {
        let claims = self.database.as_ref().unwrap().etcd.setup().await.claims;
        self.old_volumes = claims.into_values().map(|(volume, _)| volume).collect();
    }

    pub async fn finish(self) {
        // Their rules hold the scene, and with it its stand-ins.
        self.api.heal();
        self.s3.heal();
        drop(self.database);
        self.lab.finish().await;
    }

    /// Where its record and its Lease are.
    pub fn home(&self) -> Lab {
        if self.database.is_some() { self.lab.clone() } else { self.lab.at(&self.lab.velero) }
    }

    pub async fn leases(&self) -> Vec<String> {
        let all = self.home().select("leases", "stepback.dev/request").await;
        all.iter().map(name).filter(|name| name.contains(&self.lab.namespace)).map(str::to_owned).collect()
    }
}

async fn of_sets(scene: &str, s3: &Proxy) -> (Lab, Run) {
    let mut lab = Lab::with_shop("sweep").await;
    lab.own_location(json!({"config": {"s3Url": s3.url}})).await;
    lab.apply(MORE_OF_THE_SHOP).await;
    let owner = lab.get("services", "web").await["metadata"]["uid"].clone();
    let owners = json!([{"apiVersion": "v1", "kind": "Service", "name": "web", "uid": owner}]);
    lab.apply_json(
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "owned", "ownerReferences": owners}}),
    )
    .await;
    let by = if scene == "recover_by_velero" { "Velero" } else { "Auto" };
    let capture = lab.run("capture", &vrg(&format!("{GROUPS}restoreWith: {by}")));
    capture.clone().id("first").cli().await.succeeded();

    let recover = capture.to("recover").id("back");
    let run = match scene {
        "capture" => capture.id("second"),
        "delete_set" => {
            lab.run("capture", &vrg(&GROUPS.replace("keepSets: 1", ""))).id("second").cli().await.succeeded();
            capture.to("delete").id("gone").option("set", "first")
        }
        "release_hold" => {
            stop_in(&recover, "Import").await;
            recover.to("release")
        }
        "recover_by_velero" => {
            lab.remove("namespaces", &lab.namespace).await;
            recover
        }
        _ => {
            lab.patch("secrets", "password", json!({"stringData": {"password": "changed"}})).await;
            let lost = [
                "configmaps owned",
                "configmaps settings",
                "services web",
                "deployments web",
                "persistentvolumeclaims unused",
            ];
            for (resource, name) in lost.map(|object| object.split_once(' ').unwrap()) {
                lab.remove(resource, name).await;
            }
            recover
        }
    };
    (lab, run)
}

impl Database {
    async fn start(target: &str, s3: &Proxy) -> Self {
        let managed = |workload: &mut Value| {
            let labels = json!({"kustomize.toolkit.fluxcd.io/name": "etcd", "kustomize.toolkit.fluxcd.io/namespace": workload["metadata"]["namespace"]});
            workload["metadata"]["labels"] = labels;
            workload["spec"]["podManagementPolicy"] = "OrderedReady".into();
            crate::lab::etcd::container(workload)["readinessProbe"].take();
        };
        let stand_ins = match target {
            "kubedb" | "kubestash" => Some(Arc::new(KubeDb::start("sweep", 1).await)),
            _ => None,
        };
        let etcd = match (&stand_ins, target) {
            (Some(kubedb), _) => kubedb.etcd.clone(),
            (_, "seeded") => Etcd::start("sweep", "config-map", 2).await,
            (_, "fixed") => Etcd::start_with("sweep", "guide", 2, "3.6", managed).await,
            _ => Etcd::start("sweep", "guide", 1).await,
        };
        if target == "fixed" {
            etcd.lab.apply(KUSTOMIZATION).await;
        }
        etcd.lab.patch("secrets", "backups", json!({"stringData": {"AWS_ENDPOINT_URL": s3.url}})).await;
        let is_stashed = target == "kubestash";
        let (good, damaged) = match is_stashed {
            true => {
                etcd.put("changed", "good").await;
                stash(&etcd, "good", 1, |_| {}).await;
                (etcd.keys_of(0).await, etcd.damage().await)
            }
            false => etcd.snapshot_and_damage().await,
        };
        Self { etcd, good, damaged, is_stashed, _stand_ins: stand_ins }
    }

    fn restore(&self, name: &str, keeps: bool) -> Run {
        let more = format!("keepOldVolumes: {keeps}");
        if self.is_stashed { from_kubestash(&self.etcd, name, &more) } else { self.etcd.restore(name, &more) }
    }
}
