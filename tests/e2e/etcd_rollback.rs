//! `etcd-rollback` and `release`.

use std::time::Duration;

use etcd_client::WatchOptions;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, AttachParams};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::lab::etcd::Etcd;
use crate::lab::kills::{kill_in_every_step, stop_in};
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::{eventually, name};

#[tokio::test]
async fn once_the_old_volumes_have_gone_it_is_refused_and_a_rolled_back_restore_never_acts_again() {
    let etcd = Etcd::start("rollback-late", "config-map", 1).await;
    let (good, damaged) = etcd.snapshot_and_damage().await;
    let first = etcd.restore("first", "");
    stop_in(&first, "EtcdRestoreSingleMemberHealthy").await;
    first.to("etcd-rollback").cli().await.succeeded();
    first.cli().await.already_done().says("rolled back");
    etcd.assert_holds(&damaged).await;

    let restore = etcd.restore("whole", "");
    restore.cli().await.succeeded();
    restore.to("etcd-rollback").cli().await.refused("TargetChanged").says("the replaced data is gone");
    etcd.assert_holds(&good).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn it_is_refused_past_a_later_restore_until_that_one_is_rolled_back() {
    let etcd = Etcd::start("rollback-stale", "config-map", 1).await;
    let lab = &etcd.lab;
    let (_, damaged) = etcd.snapshot_and_damage().await;
    let [january, june] = ["january", "june"].map(|id| etcd.restore(id, "keepOldVolumes: true"));
    january.cli().await.succeeded();
    june.cli().await.succeeded();
    january.to("etcd-rollback").cli().await.refused("TargetChanged").says("by 'june'");

    let records = lab.select("configmaps", "stepback.dev/operation=etcd-restore").await;
    let mut record = records.into_iter().find(|record| name(record).contains("june")).unwrap();
    lab.remove("configmaps", name(&record)).await;
    january.to("etcd-rollback").cli().await.refused("TargetChanged").says("by 'june'");
    record["metadata"].as_object_mut().unwrap().retain(|key, _| ["name", "labels", "annotations"].contains(&&**key));
    lab.try_create("configmaps", record).await;

    june.to("etcd-rollback").cli().await.succeeded();
    january.to("etcd-rollback").cli().await.succeeded();
    etcd.assert_holds(&damaged).await;
    etcd.lab.finish().await;
}

/// Kubernetes would drop the end of a large one.
#[tokio::test]
async fn the_export_of_an_old_database_outlasts_its_last_byte() {
    let (etcd, proxy) = (Etcd::start("rollback-export", "guide", 1).await, Proxy::to_api().await);
    let (lab, restore) = (&etcd.lab, etcd.restore("back", "keepOldVolumes: true"));
    etcd.snapshot_and_damage().await;
    restore.cli().await.succeeded();
    proxy.once(Fault::Pause, |call| call.query.contains("command=export"));
    let (rollback, export) = (restore.to("etcd-rollback").through(&proxy).spawn(), proxy.await_held().await);
    assert!(export.query.contains("stdin=true"));

    let (pods, pod) =
        (Api::<Pod>::namespaced(lab.client.clone(), &lab.namespace), export.path.rsplit('/').nth(1).unwrap());
    let params = AttachParams::default().stdin(true).stderr(false);
    let mut process = pods.exec(pod, ["stepback", "helper", "export"], &params).await.unwrap();
    let (mut output, mut bytes) = (process.stdout().unwrap(), Vec::new());
    while bytes.len() % 512 != 32 {
        assert_ne!(output.read_buf(&mut bytes).await.unwrap(), 0);
    }
    assert!(tokio::time::timeout(Duration::from_secs(2), output.read_to_end(&mut bytes)).await.is_err());
    proxy.resume();
    rollback.finish().await.succeeded();
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_staged_volume_that_was_offered_to_a_members_claim_does_not_get_it() {
    let (etcd, proxy) = (Etcd::start("rollback-offer", "guide", 1).await, Proxy::to_api().await);
    let ((_, damaged), before) = (etcd.snapshot_and_damage().await, etcd.setup().await);
    let restore = etcd.restore("back", "").through(&proxy);
    proxy.once(Fault::Reject(422), |call| {
        call.is("POST", "claims") && call.body["metadata"]["name"] == "etcd-data-etcd-0"
    });
    restore.cli().await.failed("ApiRejected");

    proxy.once(Fault::Pause, |call| call.is("POST", "claims"));
    let (rollback, _) = (restore.to("etcd-rollback").spawn(), proxy.await_held().await);
    let wanted = json!({"namespace": etcd.lab.namespace, "name": "etcd-data-etcd-0"});
    let offered =
        etcd.lab.list("persistentvolumes").await.into_iter().filter(|it| it["spec"]["claimRef"]["uid"].is_null());
    let is_its =
        |volume: &Value| ["namespace", "name"].iter().all(|key| volume["spec"]["claimRef"][key] == wanted[key]);
    assert_eq!(offered.filter(is_its).count(), 1);
    proxy.resume();
    rollback.finish().await.succeeded();
    assert_eq!((etcd.setup().await, etcd.keys_of(0).await), (before, damaged));
    etcd.assert_tidy(&Value::Null).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn after_success_killed_in_every_step_with_no_watcher_left_hanging() {
    let etcd = Etcd::start("rollback-kills", "guide", 3).await;
    let (_, keys) = etcd.snapshot_and_damage().await;
    let (before, restore) = (etcd.setup().await, etcd.restore("back", "keepOldVolumes: true"));
    let old_db = etcd.folder("etcd-data-etcd-0").await.join("member/snap/db");
    let kept = restore.cli().await.succeeded().json["keptVolumes"].clone();
    assert_eq!(kept, json!(before.claims.values().map(|(volume, _)| volume).collect::<Vec<_>>()));
    assert_eq!(restore.to("status").cli().await.succeeded().json["keptVolumes"], kept);
    let (seen, old_bytes) = (etcd.put("written", "to the restored cluster").await, std::fs::read(&old_db).unwrap());

    let report = kill_in_every_step(&restore.to("etcd-rollback"), &Proxy::to_api().await, async || {}).await;
    etcd.assert_holds(&keys).await;
    assert_eq!(etcd.setup().await.workload, before.workload);
    assert_eq!(std::fs::read(&old_db).unwrap(), old_bytes);
    let mut watch = etcd
        .client(0)
        .await
        .unwrap()
        .watch("any", Some(WatchOptions::new().with_start_revision(seen + 1)))
        .await
        .unwrap();
    eventually("the watch to end", async || watch.message().await.unwrap().filter(|it| it.compact_revision() > seen))
        .await;

    assert_eq!(report.json["keptVolumes"].as_array().unwrap().len(), 6);
    etcd.assert_tidy(&report.json["keptVolumes"]).await;
    restore.to("release").job().await.succeeded();
    etcd.assert_tidy(&Value::Null).await;
    restore.to("release").cli().await.already_done();
    restore.to("etcd-rollback").cli().await.already_done();
    etcd.assert_holds(&keys).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn r23_members_that_removed_themselves_as_they_stopped_come_back_whole() {
    let etcd = crate::etcd_layouts::bitnami("rollback-hook").await;
    let (_, keys) = etcd.snapshot_and_damage().await;
    let restore = etcd.restore("back", "");
    stop_in(&restore, "EtcdRestoreSeedPVCWiped").await;
    let report = restore.to("etcd-rollback").cli().await.succeeded();
    etcd.assert_holds(&keys).await;
    etcd.assert_tidy(&report.json["keptVolumes"]).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn an_old_cluster_that_was_dead_goes_back_as_it_was() {
    let etcd = Etcd::start("rollback-dead", "guide", 1).await;
    let (keys, _) = etcd.snapshot_and_damage().await;
    std::fs::write(etcd.folder("etcd-data-etcd-0").await.join("member/snap/db"), "ruined".repeat(9999)).unwrap();
    etcd.lab.remove("pods", "etcd-0").await;
    let (before, restore) = (etcd.setup().await, etcd.restore("back", "keepOldVolumes: true"));
    restore.cli().await.succeeded();
    etcd.assert_holds(&keys).await;

    let report = restore.to("etcd-rollback").cli().await.succeeded().says("no usable database");
    assert_eq!(etcd.setup().await, before);
    etcd.assert_tidy(&report.json["keptVolumes"]).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_workload_that_comes_back_in_the_middle_of_the_swap_costs_no_data() {
    let etcd = Etcd::start("comes-back", "guide", 1).await;
    let (_, keys) = etcd.snapshot_and_damage().await;
    let (before, restore) = (etcd.setup().await, etcd.restore("back", ""));
    stop_in(&restore, "EtcdRestoreMembersDiscarded").await;
    etcd.deploy("guide", "3.6", |_| {}).await;
    etcd.await_ready().await;

    restore.cli().await.failed("TargetChanged").says("in the middle of the swap");
    let report = restore.to("etcd-rollback").cli().await.succeeded();
    etcd.assert_holds(&keys).await;
    assert_eq!(etcd.setup().await, before);
    assert_eq!(report.json["keptVolumes"].as_array().unwrap().len(), 1, "clients may have written to the blank member");
    etcd.lab.finish().await;
}
