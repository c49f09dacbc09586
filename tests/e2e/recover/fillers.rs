//! What else may happen in a namespace while a filler pod gets its files.

use crate::lab::run::Run;
use crate::lab::shop::vrg;
use crate::lab::{Lab, eventually, name};

/// It prints what it finds in its volume.
const READER: &str = "
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}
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
          command: [/bin/sh, -c, 'cat /data/file || echo precious >/data/file; exec sleep 1d']
          volumeMounts: [{name: data, mountPath: /data}]
";

fn is_ready(deployment: &serde_json::Value) -> bool {
    deployment["status"]["readyReplicas"] == 1
}

async fn captured_and_lost(name: &str) -> (Lab, Run) {
    let lab = Lab::new(name).await;
    lab.apply(READER).await;
    lab.until("deployments", "db", is_ready).await;
    let recover = lab.run("recover", &vrg("keep: 1"));
    recover.to("capture").cli().await.succeeded();
    lab.remove("deployments", "db").await;
    lab.remove("persistentvolumeclaims", "data").await;
    (lab, recover)
}

async fn filler(lab: &Lab) -> String {
    name(&eventually("the filler", async || lab.select("pods", "stepback.dev/filler").await.pop()).await).to_owned()
}

#[tokio::test]
async fn a_pvc_that_a_workload_starts_on_while_it_is_filled_is_never_taken_for_restored() {
    let (lab, recover) = captured_and_lost("intruder").await;
    let process = recover.clone().id("one").spawn();
    filler(&lab).await;
    lab.apply(READER.split_once("---").unwrap().1).await;
    process.finish().await.failed("VolumeDataMissing").says("has started on the PVC data").says("delete pvc data");

    lab.remove("deployments", "db").await;
    recover.clone().id("one").cli().await.failed("VolumeDataMissing").says("were in use before");
    recover.id("two").cli().await.refused("VolumeDataMissing").says("delete pvc data");
    lab.finish().await;
}

#[tokio::test]
async fn a_filler_that_is_deleted_holds_up_no_restore_and_is_made_again() {
    let (lab, recover) = captured_and_lost("lost-filler").await;
    let process = recover.spawn();
    lab.delete("pods", &filler(&lab).await).await;
    process.finish().await.succeeded().says("ended the PodVolumeRestore");

    lab.until("deployments", "db", is_ready).await;
    let pod = lab.list("pods").await.remove(0);
    eventually("its file", async || (lab.log(name(&pod), None).await.trim() == "precious").then_some(())).await;
    lab.finish().await;
}
