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
            let (spec, uid) = (&claim["spec"], text(&claim["metadata"]["uid"]));
            if spec["storageClassName"] != lab.namespace || !spec["volumeName"].is_null() {
                continue;
            }
            let from = match spec["dataSource"]["name"].as_str() {
                Some(snapshot) => handle_of(&home, snapshot).await,
                None => Some("nothing".into()),
            };
            let Some(from) = from else { continue };
            let spec = json!({
                "csi": {"driver": lab.namespace, "volumeHandle": uid, "volumeAttributes": {"from": from}},
                "claimRef": {"namespace": namespace, "name": name(&claim), "uid": uid},
                "capacity": spec["resources"]["requests"],
                "accessModes": spec["accessModes"],
                "storageClassName": lab.namespace,
                "persistentVolumeReclaimPolicy": "Delete",
            });
            let metadata = json!({"name": format!("pvc-{uid}"), "annotations": {"pv.kubernetes.io/provisioned-by": lab.namespace}});
            lab.try_create("persistentvolumes", json!({"metadata": metadata, "spec": spec})).await;
        }
    }
    for volume in lab.list("persistentvolumes").await {
        if volume["spec"]["csi"]["driver"] == lab.namespace && volume["status"]["phase"] == "Released" {
            lab.delete("persistentvolumes", name(&volume)).await;
        }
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
