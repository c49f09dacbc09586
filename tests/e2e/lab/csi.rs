//! A stand-in for a CSI driver and its sidecars, under the real snapshot-controller. No pod can mount its volumes.
//!
//! A volume holds no data. It says instead which snapshot it was made from, and a snapshot which volume it is of.

use serde_json::{Value, json};

use super::{Lab, controller, eventually, name, text};

/// The driver and both classes have the name of the test's namespace.
const CLASSES: &str = "
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: NAMESPACE}, provisioner: NAMESPACE}
---
{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, metadata: {name: NAMESPACE}, driver: NAMESPACE, deletionPolicy: Delete}
";
/// Velero only looks whether it runs.
const NODE_AGENT: &str = "
{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: node-agent}, spec: {selector: {matchLabels: {role: node-agent}},
 template: {metadata: {labels: {role: node-agent}},
            spec: {terminationGracePeriodSeconds: 0, containers: [{name: agent, image: 'lab.local/pause:1'}]}}}}
";
const FEATURE: &str = "--features=EnableCSI";

impl Lab {
    /// It runs until the result is dropped.
    pub async fn start_csi_driver(&self) -> tokio::sync::oneshot::Sender<()> {
        self.apply(CLASSES).await;
        controller(self, async |lab| {
            provision(lab).await;
            snapshot(lab).await;
        })
    }

    /// A stand-in for the node agent of the test's own Velero, which moves a snapshot's handle in the place of its data.
    pub async fn start_data_mover(&self) -> tokio::sync::oneshot::Sender<()> {
        let velero = self.at(&self.velero);
        velero.apply(NODE_AGENT).await;
        velero.until("daemonsets", "node-agent", |it| it["status"]["numberReady"] == 1).await;
        controller(self, async |lab| {
            upload(lab).await;
            download(lab).await;
        })
    }

    /// Restarts the test's own Velero, with or without its support for CSI.
    pub async fn set_velero_csi(&self, is_on: bool) {
        let velero = self.at(&self.velero);
        let mut pod = velero.get("deployments", "velero").await["spec"]["template"]["spec"].take();
        let args = pod["containers"][0]["args"].as_array_mut().unwrap();
        args.retain(|arg| !text(arg).starts_with("--features"));
        args.extend(is_on.then(|| FEATURE.into()));
        velero.patch("deployments", "velero", json!({"spec": {"template": {"spec": pod}}})).await;
        let is_new = |pod: &Value| pod["spec"].to_string().contains(FEATURE) == is_on;
        eventually("the old Velero to stop", async || velero.list("pods").await.iter().all(is_new).then_some(())).await;
    }

    /// The snapshot that the claim's volume was made from, or `nothing`.
    pub async fn origin_of(&self, claim: &str) -> String {
        let claim = self.until("persistentvolumeclaims", claim, |it| it["status"]["phase"] == "Bound").await;
        let volume = self.get("persistentvolumes", text(&claim["spec"]["volumeName"])).await;
        text(&volume["spec"]["csi"]["volumeAttributes"]["from"]).to_owned()
    }
}

async fn provision(lab: &Lab) {
    for namespace in lab.names("namespaces").await.iter().filter(|it| it.starts_with(&lab.namespace)) {
        let home = lab.at(namespace);
        for claim in home.list("persistentvolumeclaims").await {
            let spec = &claim["spec"];
            if spec["storageClassName"] != lab.namespace || !spec["volumeName"].is_null() || !spec["selector"].is_null()
            {
                continue;
            }
            let from = match spec["dataSource"]["name"].as_str() {
                Some(snapshot) => handle_of(&home, snapshot).await,
                None => Some("nothing".into()),
            };
            if let Some(from) = from {
                make_volume(lab, &claim, from).await;
            }
        }
    }
    for volume in lab.list("persistentvolumes").await {
        if volume["spec"]["csi"]["driver"] == lab.namespace && volume["status"]["phase"] == "Released" {
            lab.delete("persistentvolumes", name(&volume)).await;
        }
    }
}

async fn make_volume(lab: &Lab, claim: &Value, from: Value) {
    let uid = text(&claim["metadata"]["uid"]);
    let spec = json!({
        "csi": {"driver": lab.namespace, "volumeHandle": uid, "volumeAttributes": {"from": from}},
        "claimRef": {"namespace": claim["metadata"]["namespace"], "name": name(claim), "uid": uid},
        "capacity": claim["spec"]["resources"]["requests"],
        "accessModes": claim["spec"]["accessModes"],
        "storageClassName": lab.namespace,
        "persistentVolumeReclaimPolicy": "Delete",
    });
    let annotations = json!({"pv.kubernetes.io/provisioned-by": lab.namespace});
    let labels = &claim["spec"]["selector"]["matchLabels"];
    let metadata = json!({"name": format!("pvc-{uid}"), "labels": labels, "annotations": annotations});
    lab.try_create("persistentvolumes", json!({"metadata": metadata, "spec": spec})).await;
}

async fn upload(lab: &Lab) {
    let velero = lab.at(&lab.velero);
    for upload in velero.list("datauploads").await.iter().filter(|it| it["status"]["phase"].is_null()) {
        let Some(handle) = handle_of(lab, text(&upload["spec"]["csiSnapshot"]["volumeSnapshot"])).await else {
            continue;
        };
        let status = json!({"phase": "Completed", "snapshotID": format!("moved-{}", text(&handle))});
        velero.try_patch("datauploads", name(upload), json!({"status": status})).await;
    }
}

/// As under `WaitForFirstConsumer`, it does nothing for a PVC until the Deployment `consumer` has been restored too.
async fn download(lab: &Lab) {
    let velero = lab.at(&lab.velero);
    for download in velero.list("datadownloads").await.iter().filter(|it| it["status"]["phase"].is_null()) {
        let target = &download["spec"]["targetVolume"];
        let home = lab.at(text(&target["namespace"]));
        let claim = home.get("persistentvolumeclaims", text(&target["pvc"])).await;
        if claim.is_null() || home.get("deployments", "consumer").await.is_null() {
            continue;
        }
        make_volume(lab, &claim, download["spec"]["snapshotID"].clone()).await;
        velero.try_patch("datadownloads", name(download), json!({"status": {"phase": "Completed"}})).await;
    }
}

async fn handle_of(lab: &Lab, snapshot: &str) -> Option<Value> {
    let status = lab.get("volumesnapshots", snapshot).await["status"].take();
    let content = status["boundVolumeSnapshotContentName"].as_str().filter(|_| status["readyToUse"] == true)?;
    Some(lab.get("volumesnapshotcontents", content).await["status"]["snapshotHandle"].take())
}

async fn snapshot(lab: &Lab) {
    let contents = lab.list("volumesnapshotcontents").await;
    for content in contents.iter().filter(|it| it["spec"]["driver"] == lab.namespace) {
        let source = &content["spec"]["source"];
        if !content["metadata"]["deletionTimestamp"].is_null() {
            lab.try_patch("volumesnapshotcontents", name(content), json!({"metadata": {"finalizers": null}})).await;
        } else if content["status"].is_null() {
            let taken = source["volumeHandle"].as_str().map(|volume| json!(format!("snapshot-of-{volume}")));
            let handle = taken.unwrap_or_else(|| source["snapshotHandle"].clone());
            let status = json!({"snapshotHandle": handle, "readyToUse": true, "restoreSize": 1, "creationTime": 1});
            lab.set_status("volumesnapshotcontents", name(content), json!({"status": status})).await;
        }
    }
}
