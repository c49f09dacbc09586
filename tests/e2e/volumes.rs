//! Claims and their data, with Velero's real node agent and the real snapshot-controller.

use serde_json::{Value, json};

use crate::lab::kills::kill_in_every_step;
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::shop::{definition, vrg};
use crate::lab::{Lab, S3, eventually, name, text};

/// Each start adds a line to the volume, and prints all of them.
const JOURNAL: &str = "
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data, labels: {app: db}}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: db}
spec:
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      terminationGracePeriodSeconds: 0
      volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: scratch, emptyDir: {}}]
      containers:
        - name: db
          image: lab.local/busybox:1
          command: [/bin/sh, -c, 'echo start >>/data/journal; cat /data/journal; exec sleep 1d']
          volumeMounts: [{name: data, mountPath: /data}, {name: scratch, mountPath: /scratch}]
";

async fn starts(lab: &Lab) -> usize {
    lab.until("deployments", "db", |it| it["status"]["readyReplicas"] == 1).await;
    let pods = lab.list("pods").await;
    assert_eq!(pods.len(), 1);
    eventually("its journal", async || {
        Some(lab.log(name(&pods[0]), Some("db")).await.lines().count()).filter(|lines| *lines > 0)
    })
    .await
}

async fn with_journal(name: &str) -> (Lab, String) {
    let lab = Lab::new(name).await;
    lab.apply(JOURNAL).await;
    assert_eq!(starts(&lab).await, 1);
    let volume = text(&lab.get("persistentvolumeclaims", "data").await["spec"]["volumeName"]).to_owned();
    (lab, volume)
}

/// Creates the PVC `data` on the stand-in for a CSI driver, and gives the handle that its snapshots have.
async fn pvc_with_snapshots(lab: &Lab) -> String {
    let spec = json!({"storageClassName": lab.namespace, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    let pvc = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": spec});
    format!("snapshot-of-{}", text(&lab.apply_json(pvc).await["metadata"]["uid"]))
}

#[tokio::test]
async fn by_default_a_pvc_is_copied_without_its_pods_group_and_an_empty_namesake_is_refused() {
    let (lab, _) = with_journal("default").await;
    let groups = "captureOrder: [{name: disks, includedResources: [pvc]}, {name: apps, includedResources: [deploy]}]";
    let recover = lab.run("recover", &vrg(groups));
    let captured = recover.to("capture").job().await.succeeded();
    assert_eq!(captured.json["volumes"], json!({"data": "Files"}));
    let copies = lab.at("velero").list("podvolumebackups").await;
    let copies = copies.iter().filter(|it| it["spec"]["pod"]["namespace"] == lab.namespace);
    assert_eq!(Vec::from_iter(copies.map(|it| text(&it["spec"]["volume"]))), ["data"], "and not the emptyDir");
    recover.clone().id("intact").cli().await.succeeded().says("keep what is in them");
    let drill = lab.at(&format!("{}-drill", lab.namespace));
    let drilled = recover.clone().option("into-namespace", &drill.namespace).cli().await.succeeded();
    assert_eq!(drilled.json["accounting"], drilled.json["expected"]);
    assert_eq!(starts(&drill).await, 2);

    // GitOps is there first.
    lab.remove("namespaces", &lab.namespace).await;
    lab.create_namespace().await;
    lab.apply(JOURNAL).await;
    assert_eq!(starts(&lab).await, 1);
    recover.cli().await.refused("VolumeDataMissing").says("created anew").says("delete pvc data");
    lab.remove("deployments", "db").await;
    lab.remove("persistentvolumeclaims", "data").await;

    let proxy = Proxy::to_api().await;
    proxy.once(Fault::Reject(403), |call| call.is("DELETE", "/pods/"));
    recover.clone().through(&proxy).cli().await.failed("ApiRejected");
    assert!(recover.clone().id("other").cli().await.succeeded().steps().contains(&"RemoveFillers"));
    assert_eq!(starts(&lab).await, 2);
    let again = recover.id("again").job().await.succeeded();
    assert!(!again.steps().contains(&"RestoreVolumes-1"), "{}", again.log);
    lab.finish().await;
}

#[tokio::test]
async fn a_recipes_volume_group_is_copied_and_restored_where_there_is_no_ramen() {
    let (lab, _) = with_journal("volume-group").await;
    let recipe = "
kind: Recipe
metadata: {name: db}
spec:
  groups:
    - {name: disks, type: volume, labelSelector: {app: db}}
    - {name: apps, type: resource, includedResourceTypes: [deployments]}
  workflows:
    - {name: backup, sequence: [{group: disks}, {group: apps}]}
    - {name: restore, sequence: [{group: disks}, {group: apps}]}";
    let recover = lab.run("recover", &format!("{}\n---{recipe}", vrg("recipeRef: {name: db}")));
    assert_eq!(recover.to("capture").cli().await.succeeded().steps()[..2], ["BackupVolumes--disks", "Backup--apps"]);
    lab.remove("deployments", "db").await;
    lab.remove("persistentvolumeclaims", "data").await;
    kill_in_every_step(&recover.id("killed"), &Proxy::to_api().await, async || {}).await;
    assert_eq!(starts(&lab).await, 2);
    lab.finish().await;
}

#[tokio::test]
async fn an_application_that_is_installed_again_on_a_new_volume_does_not_displace_the_set_with_its_data() {
    let (lab, _) = with_journal("reinstalled").await;
    let capture = lab.run("capture", &vrg("keep: 1"));
    capture.clone().id("good").cli().await.succeeded();
    let manifest: Value = serde_json::from_slice(&lab.download("velero", &lab.manifests().await[0]).await).unwrap();
    assert_eq!(manifest["pvcs"]["data"]["bytes"], "start\n".len());
    lab.remove("deployments", "db").await;
    lab.remove("persistentvolumeclaims", "data").await;
    lab.apply(JOURNAL).await;
    assert_eq!(starts(&lab).await, 1);
    capture.clone().id("empty").cli().await.succeeded();
    capture.to("recover").cli().await.refused("SeveralLines").says("good of");

    let repository = format!("{}/kopia/{}/kopia.repository", lab.prefix, lab.namespace);
    lab.s3.delete_object().bucket("velero").key(repository).send().await.unwrap();
    capture.to("verify").option("set", "good").cli().await.failed("SetDamaged");
    assert_eq!(capture.to("list").cli().await.succeeded().json["sets"][1]["state"], "Damaged");
    lab.finish().await;
}

#[tokio::test]
async fn a_set_without_a_pvcs_data_is_committed_as_incomplete_unless_that_is_accounted_for() {
    let (lab, _) = with_journal("incomplete").await;
    lab.remove("deployments", "db").await;
    eventually("its pod to go", async || lab.list("pods").await.is_empty().then_some(())).await;
    let document = |more: &str| vrg(&format!("captureOrder: [{{name: all, includedResources: [pvc]}}]\n{more}"));
    let capture = lab.run("capture", &format!("{}\n  pvcSelector: {{}}", document(""))).id("one");

    let foreseen = capture.clone().option("dry-run", "true").cli().await.planned().says("no running pod mounts it");
    assert_eq!(foreseen.json["incomplete"], json!(["data"]));
    for _ in 0..2 {
        capture.cli().await.failed("BackupIncomplete").says("PVCs data (").says("no running pod mounts it");
    }
    let manifest: Value = serde_json::from_slice(&lab.download("velero", &lab.manifests().await[0]).await).unwrap();
    assert_eq!(manifest["incomplete"], json!(["data"]));

    lab.run("capture", &document("allowEmptyVolumes: true")).id("two").cli().await.succeeded();
    capture.to("status").cli().await.refused("RequestNotFound");
    capture.cli().await.failed("BackupIncomplete").says("PVCs data (");

    lab.apply(&definition("VolumeReplicationGroup", "ramendr.openshift.io")).await;
    lab.apply(
        "{apiVersion: ramendr.openshift.io/v1alpha1, kind: VolumeReplicationGroup, metadata: {name: ramens},
          status: {protectedPVCs: [{name: data}]}}",
    )
    .await;
    capture.clone().id("three").cli().await.succeeded().says("Ramen protects the PVCs data");
    lab.remove("persistentvolumeclaims", "data").await;
    assert_eq!(capture.to("recover").cli().await.succeeded().json["accounting"][0]["left"], 1);
    lab.finish().await;
}

#[tokio::test]
async fn by_default_a_snapshot_is_taken_and_with_a_node_agent_it_is_moved() {
    let mut lab = Lab::new("moved").await;
    let _driver = lab.start_csi_driver().await;
    lab.own_velero(None, S3).await;
    let (its_snapshot, ()) = tokio::join!(pvc_with_snapshots(&lab), lab.set_velero_csi(true));
    assert_eq!(lab.origin_of("data").await, "nothing");
    lab.apply(
        "{apiVersion: apps/v1, kind: Deployment, metadata: {name: consumer}, spec: {replicas: 0, selector: {matchLabels: {a: b}},
          template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: 'lab.local/pause:1'}]}}}}",
    )
    .await;
    let drill_into = async |name: &str, document: &str| {
        let drill = lab.at(&format!("{}-{name}", lab.namespace));
        let recover = lab.run("recover", document).option("into-namespace", &drill.namespace);
        recover.clone().id("first").cli().await.succeeded();
        recover.id("second").cli().await.succeeded();
        drill.origin_of("data").await
    };

    let default = vrg("{}");
    assert_eq!(lab.run("capture", &default).job().await.succeeded().json["volumes"], json!({"data": "Snapshot"}));
    assert_eq!(drill_into("local", &default).await, its_snapshot);

    let _mover = lab.start_data_mover().await;
    let moved = lab.run("capture", &default).id("moved").cli().await.succeeded();
    assert_eq!(moved.json["volumes"], json!({"data": "MovedSnapshot"}));
    assert_eq!(drill_into("default", &default).await, format!("moved-{its_snapshot}"));

    let asked = vrg("captureOrder: [{name: all, snapshotMoveData: true}]");
    lab.run("capture", &asked).id("asked").cli().await.succeeded();
    assert_eq!(drill_into("asked", &asked).await, format!("moved-{its_snapshot}"));
    lab.finish().await;
}

#[tokio::test]
async fn files_are_copied_once_come_back_and_never_overwrite_a_live_claim() {
    let (lab, volume) = with_journal("files").await;
    let groups =
        "captureOrder: [{name: all, defaultVolumesToFsBackup: true}, {name: again, defaultVolumesToFsBackup: true}]";
    let recover = lab.run("recover", &vrg(groups));
    recover.to("capture").cli().await.succeeded();
    let copies = async || {
        lab.at("velero")
            .list("podvolumebackups")
            .await
            .into_iter()
            .filter(|it| it["spec"]["pod"]["namespace"] == lab.namespace)
            .collect::<Vec<_>>()
    };
    assert_eq!(copies().await.len(), 2, "the PVC and the emptyDir");

    lab.remove("namespaces", &lab.namespace).await;
    lab.until("persistentvolumes", &volume, Value::is_null).await;
    for copy in copies().await {
        lab.at("velero").remove("podvolumebackups", name(&copy)).await;
    }
    lab.create_namespace().await;
    // The Deployment comes before the pod that would fill its PVC.
    let too_soon = vrg("recoverOrder: [{backupName: all, excludedResources: [pods]}, {backupName: all}]");
    let drill = lab.at(&format!("{}-drill", lab.namespace));
    lab.run("recover", &too_soon).option("into-namespace", &drill.namespace).cli().await.succeeded();
    assert_eq!(starts(&drill).await, 2);
    // One recovery gets as far as the empty claim, which the next must not take for live data.
    let proxy = Proxy::to_api().await;
    proxy.once(Fault::Reject(403), |call| call.is("POST", "/restores") && call.body.to_string().contains(r#""pods""#));
    let claims_first = vrg("recoverOrder: [{backupName: all, includedResources: [pvc]}, {backupName: all}]");
    lab.run("recover", &claims_first).through(&proxy).cli().await.failed("ApiRejected");
    assert_eq!(lab.names("persistentvolumeclaims").await, ["data"]);
    recover.job().await.succeeded();
    assert_eq!(starts(&lab).await, 2);

    lab.remove("deployments", "db").await;
    eventually("its pod to go", async || lab.list("pods").await.is_empty().then_some(())).await;
    recover.id("again").cli().await.succeeded().says("neither those pods nor their files");
    assert_eq!(starts(&lab).await, 3);
    lab.finish().await;
}

#[tokio::test]
async fn a_claim_without_data_gets_its_surviving_volume_or_needs_consent() {
    let (lab, volume) = with_journal("claims").await;
    let reclaim = async |policy: &str| {
        lab.patch("persistentvolumes", &volume, json!({"spec": {"persistentVolumeReclaimPolicy": policy}})).await
    };
    let no_data = "captureOrder: [{name: all, snapshotVolumes: false, defaultVolumesToFsBackup: false}]";
    let recover = lab.run("recover", &vrg(no_data));
    recover.to("capture").cli().await.succeeded().says("keep the data of the PVCs data out of the set");
    reclaim("Retain").await;
    lab.remove("namespaces", &lab.namespace).await;
    recover.clone().option("into-namespace", "elsewhere").cli().await.refused("VolumeDataMissing");
    recover.cli().await.succeeded();
    assert_eq!(starts(&lab).await, 2);

    reclaim("Delete").await;
    lab.remove("namespaces", &lab.namespace).await;
    recover.cli().await.refused("VolumeDataMissing").says("allowEmptyVolumes");
    assert!(lab.get("namespaces", &lab.namespace).await.is_null());
    let selected = format!("{}\n  pvcSelector: {{matchLabels: {{app: db}}}}", vrg("keepSets: 1"));
    lab.run("recover", &selected).cli().await.refused("VolumeDataMissing");
    lab.run("recover", &vrg("allowEmptyVolumes: true")).cli().await.succeeded();
    assert_eq!(lab.get("persistentvolumeclaims", "data").await["status"]["phase"], "Bound");
    assert_eq!(starts(&lab).await, 1);
    lab.finish().await;
}

#[tokio::test]
async fn a_claim_comes_back_from_its_snapshot_or_the_request_fails() {
    let mut lab = Lab::new("snapshots").await;
    let _driver = lab.start_csi_driver().await;
    lab.own_velero(None, S3).await;
    let its_snapshot = pvc_with_snapshots(&lab).await;
    assert_eq!(lab.origin_of("data").await, "nothing");

    let recover = lab.run("recover", &vrg("captureOrder: [{name: all, snapshotVolumes: true}]"));
    recover.to("capture").cli().await.failed("BackupIncomplete").says("lacks the data of the claims data");
    lab.set_velero_csi(true).await;
    recover.to("capture").job().await.succeeded();
    let drill = lab.at(&format!("{}-drill", lab.namespace));
    let drilled = recover.clone().option("into-namespace", &drill.namespace).cli().await.succeeded();
    assert_eq!(drilled.json["unrestored"], json!([]));
    assert_eq!(drill.origin_of("data").await, its_snapshot);

    // A new cluster's Velero has not been told of CSI, and makes the claim with nothing in it.
    tokio::join!(lab.remove("namespaces", &lab.namespace), lab.set_velero_csi(false));
    for id in ["one", "one", "two"] {
        recover.clone().id(id).cli().await.failed("VolumeDataMissing").says("EnableCSI").says("delete that claim");
        assert_eq!(lab.origin_of("data").await, "nothing");
    }
    tokio::join!(lab.remove("persistentvolumeclaims", "data"), lab.set_velero_csi(true));
    recover.id("two").job().await.succeeded();
    assert_eq!(lab.origin_of("data").await, its_snapshot);
    lab.finish().await;
}

#[tokio::test]
async fn a_capture_whose_files_were_not_copied_fails_unless_its_group_allows_that() {
    let (lab, _) = with_journal("uncopied").await;
    let with = |allowance: &str| {
        let group = format!("{{name: all, defaultVolumesToFsBackup: true, {allowance}}}");
        lab.run("capture", &vrg(&format!("captureOrder: [{{name: stop, scale: {{resource: deployments}}}}, {group}]")))
    };
    with("").cli().await.failed("BackupIncomplete").says("lacks the data of the claims data").says("a running pod");
    assert_eq!((lab.manifests().await.len(), starts(&lab).await), (0, 2));
    with("allowPartial: true").cli().await.succeeded().says("lacks the data of the claims data");
    lab.finish().await;
}
