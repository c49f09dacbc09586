//! Claims and their data, with Velero's real node agent and the real snapshot-controller.

use serde_json::{Value, json};

use crate::lab::proxy::{Fault, Proxy};
use crate::lab::shop::vrg;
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
      volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
      containers:
        - name: db
          image: lab.local/busybox:1
          command: [/bin/sh, -c, 'echo start >>/data/journal; cat /data/journal; exec sleep 1d']
          volumeMounts: [{name: data, mountPath: /data}]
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
    assert_eq!(copies().await.len(), 1);

    lab.remove("namespaces", &lab.namespace).await;
    lab.until("persistentvolumes", &volume, Value::is_null).await;
    lab.at("velero").remove("podvolumebackups", name(&copies().await[0])).await;
    lab.create_namespace().await;
    let too_soon = vrg("recoverOrder: [{backupName: all, excludedResources: [pods]}, {backupName: all}]");
    lab.run("recover", &too_soon).cli().await.refused("VolumeDataMissing").says("claims data");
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
    let recover = lab.run("recover", &vrg("keepSets: 1"));
    recover.to("capture").cli().await.succeeded();
    reclaim("Retain").await;
    lab.remove("namespaces", &lab.namespace).await;
    recover.clone().option("into-namespace", "elsewhere").cli().await.refused("VolumeDataMissing");
    recover.cli().await.succeeded();
    assert_eq!(starts(&lab).await, 2);

    reclaim("Delete").await;
    lab.remove("namespaces", &lab.namespace).await;
    recover.cli().await.refused("VolumeDataMissing").says("allowEmptyVolumes");
    assert!(lab.get("namespaces", &lab.namespace).await.is_null());
    lab.run("recover", &format!("{}\n  pvcSelector: {{matchLabels: {{app: db}}}}", vrg("keepSets: 1")))
        .cli()
        .await
        .succeeded();
    assert_eq!(lab.names("persistentvolumeclaims").await.len(), 0, "they are Ramen's");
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
    let spec = json!({"storageClassName": lab.namespace, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    let claim =
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": spec});
    let its_snapshot = format!("snapshot-of-{}", text(&lab.apply_json(claim).await["metadata"]["uid"]));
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
