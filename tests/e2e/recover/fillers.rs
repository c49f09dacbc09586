//! A filler pod that goes before it has got its files.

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

#[tokio::test]
async fn a_filler_that_is_deleted_holds_up_no_restore_and_is_made_again() {
    let lab = Lab::new("lost-filler").await;
    let is_ready = |deployment: &serde_json::Value| deployment["status"]["readyReplicas"] == 1;
    lab.apply(READER).await;
    lab.until("deployments", "db", is_ready).await;
    let recover = lab.run("recover", &vrg("keep: 1"));
    recover.to("capture").cli().await.succeeded();
    lab.remove("deployments", "db").await;
    lab.remove("persistentvolumeclaims", "data").await;

    let process = recover.spawn();
    let filler = eventually("the filler", async || lab.select("pods", "stepback.dev/filler").await.pop()).await;
    lab.delete("pods", name(&filler)).await;
    process.finish().await.succeeded().says("ended the PodVolumeRestore");

    lab.until("deployments", "db", is_ready).await;
    let pod = lab.list("pods").await.remove(0);
    eventually("its file", async || (lab.log(name(&pod), None).await.trim() == "precious").then_some(())).await;
    lab.finish().await;
}
