//! The cluster's size is not the StatefulSet's `replicas`.

use serde_json::{Value, json};

use crate::lab::etcd::Etcd;
use crate::lab::kills::stop_in;

#[tokio::test]
async fn a_cluster_that_is_scaled_down_comes_back_with_all_that_its_initial_cluster_lists() {
    let etcd = Etcd::start("scaled-down", "guide", 3).await;
    let lab = &etcd.lab;
    let (good, _) = etcd.snapshot_and_damage().await;
    lab.patch("statefulsets", "etcd", json!({"spec": {"replicas": 1}})).await;
    for pod in ["etcd-1", "etcd-2"] {
        lab.until("pods", pod, Value::is_null).await;
    }

    let report = etcd.restore("back", "").cli().await.succeeded().says("replicas goes from 1 to 3");
    etcd.assert_holds(&good).await;
    assert_eq!(report.json["keptVolumes"].as_array().unwrap().len(), 3, "without quorum, nothing could be saved");
    etcd.assert_tidy(&report.json["keptVolumes"]).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_leftover_pvc_is_retired_with_the_other_old_volumes_and_comes_back_with_them() {
    let retain = |workload: &mut Value| workload["spec"]["persistentVolumeClaimRetentionPolicy"] = json!({});
    let mut etcd = Etcd::start_with("retired", "config-map", 2, "3.6", retain).await;
    let (good, damaged) = etcd.snapshot_and_damage().await;
    let leaving = etcd.ask(1, async |client| client.status().await).await.header().unwrap().member_id();
    etcd.ask(0, async |client| client.member_remove(leaving).await).await;
    etcd.size = 1;
    etcd.deploy("config-map", "3.6", retain).await;
    etcd.lab.until("pods", "etcd-1", Value::is_null).await;
    let before = etcd.setup().await;
    assert_eq!(before.claims.len(), 2);

    let first = etcd.restore("first", "");
    stop_in(&first, "EtcdRestoreSeedPVCWiped").await;
    first.to("etcd-rollback").cli().await.succeeded();
    assert_eq!(etcd.setup().await, before);
    etcd.assert_holds(&damaged).await;

    let report = etcd.restore("second", "").cli().await.succeeded().says("not shown to have the saved data");
    assert_eq!(report.json["keptVolumes"].as_array().unwrap().len(), 2);
    assert_eq!(report.json["retiredMembers"], json!(["etcd-1"]));
    assert_eq!(etcd.lab.names("persistentvolumeclaims").await, ["data-etcd-0"]);
    etcd.assert_holds(&good).await;
    etcd.assert_tidy(&report.json["keptVolumes"]).await;
    etcd.lab.finish().await;
}
