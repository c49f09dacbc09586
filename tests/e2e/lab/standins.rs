//! Stand-ins for the three controllers that cannot be had: the PetSet's, KubeDB's provisioner and KubeStash's.
//!
//! They do what their makers' documentation says, known faults included, and share no code with stepback.

use std::time::Duration;

use etcd_client::MemberAddOptions;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};

use super::etcd::{Etcd, is_ready};
use super::{Lab, controller, name, read, text};

/// On a KubeStash Snapshot: how its restore goes wrong. `empty`, `misplaced` or `failed`.
pub const FAULT: &str = "stand-in/fault";

pub struct KubeDb {
    pub etcd: Etcd,
    _controllers: [tokio::sync::oneshot::Sender<()>; 3],
}

impl KubeDb {
    pub async fn start(name: &str, size: usize) -> Self {
        let lab = Lab::new(name).await;
        install_definitions(&lab).await;
        lab.apply(&read("tests/fixtures/etcd/common.yaml")).await;
        lab.apply(&read("tests/fixtures/kubedb/database.yaml").replace("REPLICAS", &size.to_string())).await;
        let controllers = [controller(&lab, pet_set), controller(&lab, provisioner), controller(&lab, kubestash)];
        let etcd = members(&lab, size);
        etcd.await_ready().await;
        Self { etcd, _controllers: controllers }
    }
}

fn members(lab: &Lab, size: usize) -> Etcd {
    Etcd { service: "etcd-pods", ..Etcd::planned(lab, size) }
}

async fn install_definitions(lab: &Lab) {
    lab.apply(&read("tests/fixtures/kubedb/kubedb-crds.yaml")).await;
    for line in read("tests/fixtures/kubedb/published-crds.txt").lines().filter(|line| !line.starts_with('#')) {
        let [group, version, kind, plural, scope] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let definition = match std::env::var("LAB_CRDS") {
            Ok(folder) => {
                stepback::yaml::documents(&std::fs::read_to_string(format!("{folder}/{group}_{plural}.yaml")).unwrap())
                    .unwrap()
                    .remove(0)
            }
            Err(_) => schemaless(group, version, kind, scope),
        };
        lab.apply_json(definition).await;
    }
}

pub fn schemaless(group: &str, version: &str, kind: &str, scope: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase()).replace("ys", "ies");
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        json!({"name": version, "served": true, "storage": true, "subresources": {"status": {}}, "schema": schema});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]},
    })
}

impl Lab {
    /// As a controller does: losing a race is nothing, since it looks again.
    pub async fn try_create(&self, resource: &str, object: Value) {
        self.api(resource).await.create(&PostParams::default(), &serde_json::from_value(object).unwrap()).await.ok();
    }

    pub async fn try_patch(&self, resource: &str, name: &str, patch: Value) {
        self.api(resource).await.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.ok();
    }

    pub async fn set_status(&self, resource: &str, name: &str, patch: Value) {
        self.api(resource).await.patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await.ok();
    }
}

fn owner(object: &Value) -> Value {
    json!([{"apiVersion": object["apiVersion"], "kind": object["kind"], "name": name(object), "uid": object["metadata"]["uid"], "controller": true}])
}

async fn pet_set(lab: &Lab) {
    // Pods first: one that is seen orphaned is then never adopted by a set that is on its way out.
    let pods = lab.select("pods", "app=etcd").await;
    let set = lab.get("petsets", "etcd").await;
    let replicas = set["spec"]["replicas"].as_u64().filter(|_| set["metadata"]["deletionTimestamp"].is_null());
    for pod_name in (0..replicas.unwrap_or(0)).map(|index| format!("etcd-{index}")) {
        let pod = pods.iter().find(|pod| name(pod) == pod_name);
        match pod {
            Some(pod) if pod["metadata"]["ownerReferences"].is_null() => {
                lab.try_patch("pods", &pod_name, json!({"metadata": {"ownerReferences": owner(&set)}})).await;
            }
            Some(_) => {}
            None => {
                let (mut claim, mut pod) =
                    (set["spec"]["volumeClaimTemplates"][0].clone(), set["spec"]["template"].clone());
                claim["metadata"]["name"] = format!("data-{pod_name}").into();
                claim["metadata"]["labels"]
                    .as_object_mut()
                    .unwrap()
                    .extend(set["spec"]["selector"]["matchLabels"].as_object().unwrap().clone());
                (pod["metadata"]["name"], pod["metadata"]["ownerReferences"]) = (json!(pod_name), owner(&set));
                (pod["spec"]["hostname"], pod["spec"]["subdomain"]) =
                    (json!(pod_name), set["spec"]["serviceName"].clone());
                pod["spec"]["volumes"] =
                    json!([{"name": "data", "persistentVolumeClaim": {"claimName": name(&claim)}}]);
                lab.try_create("persistentvolumeclaims", claim).await;
                lab.try_create("pods", pod).await;
            }
        }
        if set["spec"]["podManagementPolicy"] != "Parallel" && !pod.is_some_and(is_ready) {
            break;
        }
    }
}

pub fn pause_of(etcd: &Value) -> Option<&str> {
    etcd["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == "Paused")?["status"].as_str()
}

async fn provisioner(lab: &Lab) {
    let mut etcd = lab.get("etcds", "etcd").await;
    match pause_of(&etcd) {
        _ if etcd.is_null() => {}
        Some("Unknown") => {
            let mut conditions = etcd["status"]["conditions"].as_array_mut().unwrap().iter_mut();
            conditions.find(|it| it["type"] == "Paused").unwrap()["status"] = "True".into();
            lab.set_status(
                "etcds",
                "etcd",
                json!({"metadata": {"resourceVersion": etcd["metadata"]["resourceVersion"]}, "status": etcd["status"]}),
            )
            .await;
        }
        Some(_) => {}
        None => drop(tokio::time::timeout(Duration::from_secs(5), provision(lab, &etcd)).await),
    }
}

/// One change in each pass. A missing PetSet comes back with one member, and etcd's own list says what is missing.
async fn provision(lab: &Lab, etcd: &Value) -> Option<()> {
    let (size, set) = (etcd["spec"]["replicas"].as_u64()? as usize, lab.get("petsets", "etcd").await);
    let cluster = members(lab, size);
    let state = |count, state| json!({"metadata": {"name": "etcd-cluster-state"}, "data": {"ETCD_INITIAL_CLUSTER": cluster.peers("http", count), "ETCD_INITIAL_CLUSTER_STATE": state}});
    if set.is_null() {
        lab.try_create("configmaps", state(1, "new")).await;
        let mut set =
            stepback::yaml::documents(&read("tests/fixtures/kubedb/petset.yaml").replace("NAMESPACE", &lab.namespace))
                .ok()?
                .remove(0);
        set["metadata"]["ownerReferences"] = owner(etcd);
        lab.try_create("petsets", set).await;
        return None;
    }
    let mut seed = cluster.client(0).await?;
    let listed = seed.member_list().await.ok()?.members().to_vec();
    match listed.iter().find(|member| member.is_learner()) {
        Some(_) if set["spec"]["replicas"] != listed.len() => {
            lab.try_patch("configmaps", "etcd-cluster-state", state(listed.len(), "existing")).await;
            lab.try_patch("petsets", "etcd", json!({"spec": {"replicas": listed.len()}})).await;
        }
        Some(learner) => drop(seed.member_promote(learner.id()).await),
        None if listed.len() < size => {
            lab.remove("persistentvolumeclaims", &format!("data-etcd-{}", listed.len())).await;
            let url = format!("http://etcd-{}.{}:2380", listed.len(), cluster.domain());
            seed.member_add([url], Some(MemberAddOptions::new().with_is_learner())).await.ok()?;
        }
        None => {}
    }
    None
}

/// A Snapshot's bytes are in the ConfigMap of the same name, in place of a restic repository.
async fn kubestash(lab: &Lab) {
    for session in lab.list("restoresessions").await {
        let (spec, pod_name) = (&session["spec"], format!("restore-{}", text(&session["metadata"]["uid"])));
        let task = &spec["addon"]["tasks"][0];
        let snapshot = lab.get("snapshots.storage.kubestash.com", text(&spec["dataSource"]["snapshot"])).await;
        let fault = snapshot["metadata"]["annotations"][FAULT].as_str();
        let failed =
            |error: &str| json!({"phase": "Failed", "components": {"dump": {"phase": "Failed", "error": error}}});
        let status = match lab.get("pods", &pod_name).await["status"]["phase"].as_str() {
            _ if matches!(session["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) => continue,
            _ if task["name"] != "etcd-backup-restore" => failed("the addon has no such task"),
            _ if spec["dataSource"]["encryptionSecret"]["name"] != "backup-key" || fault == Some("failed") => {
                failed("wrong password")
            }
            // The plugin exits with 0 on an error, too.
            Some("Succeeded" | "Failed") => json!({"phase": "Succeeded"}),
            Some(_) => json!({"phase": "Running"}),
            None => {
                let param = |name: &str, default: &str| task["params"][name].as_str().unwrap_or(default).to_owned();
                let folder =
                    if fault == Some("misplaced") { "/var/lib/etcd".into() } else { param("dataDir", "/var/lib/etcd") };
                let arguments = [
                    format!("/snapshot/{}", if fault == Some("empty") { "nothing" } else { "db" }),
                    format!("--data-dir={folder}"),
                    format!("--name={}", param("memberName", "default")),
                    format!("--initial-cluster={}", param("initialCluster", "")),
                    format!("--initial-cluster-token={}", param("initialClusterToken", "etcd")),
                    format!("--initial-advertise-peer-urls={}", param("peerURLs", "")),
                    format!("--skip-hash-check={}", param("skipHashCheck", "true")),
                ];
                let container = json!({
                    "name": "restore", "image": "lab.local/etcd:3.6", "command": ["etcdutl", "snapshot", "restore"], "args": arguments,
                    "volumeMounts": [{"name": "data", "mountPath": "/var/lib/etcd"}, {"name": "snapshot", "mountPath": "/snapshot"}],
                });
                let volumes = json!([
                    {"name": "data", "persistentVolumeClaim": {"claimName": spec["target"]["name"]}},
                    {"name": "snapshot", "configMap": {"name": name(&snapshot)}},
                ]);
                let user = &spec["addon"]["jobTemplate"]["spec"]["securityContext"];
                let pod = json!({"restartPolicy": "Never", "securityContext": user, "containers": [container], "volumes": volumes});
                lab.try_create(
                    "pods",
                    json!({"metadata": {"name": pod_name, "ownerReferences": owner(&session)}, "spec": pod}),
                )
                .await;
                continue;
            }
        };
        lab.set_status("restoresessions", name(&session), json!({"status": status})).await;
    }
}
