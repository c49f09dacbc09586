//! A restore destroys nothing that it has not saved.

use std::os::unix::fs::DirBuilderExt;

use serde_json::{Value, json};

use crate::lab::etcd::{Etcd, Setup};
use crate::lab::kills::stop_in;
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::{eventually, name, text};

fn volumes(setup: &Setup) -> Value {
    setup.claims.values().map(|(volume, _)| volume.clone()).collect()
}

#[tokio::test]
async fn the_replaced_keys_can_be_had_back_with_the_writes_of_a_pause() {
    let etcd = Etcd::start("saved", "config-map", 1).await;
    let (good, _) = etcd.snapshot_and_damage().await;
    // As on any ext4 volume, and closed to etcd's user.
    std::fs::DirBuilder::new().mode(0o700).create(etcd.folder("data-etcd-0").await.join("lost+found")).unwrap();
    let restore = etcd.restore("back", "");
    stop_in(&restore, "EtcdRestorePetSetDeleted").await;
    etcd.put("late", "while the restore stood still").await;
    let replaced = etcd.keys_of(0).await;
    let report = restore.cli().await.succeeded();
    etcd.assert_holds(&good).await;
    etcd.assert_tidy(&Value::Null).await;

    let saved = text(&report.json["savedSnapshot"]);
    restore.to("etcd-rollback").cli().await.refused("TargetChanged").says(saved);
    let newest = etcd.restore("newest", "").option("dry-run", "true").cli().await.planned();
    assert_eq!(newest.json["snapshot"], report.json["snapshot"]);
    etcd.restore("forth", &format!("snapshot: {saved}")).cli().await.succeeded();
    etcd.assert_holds(&replaced).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_member_that_differs_from_the_saved_majority_keeps_the_volumes() {
    let etcd = Etcd::start("odd-one", "guide", 3).await;
    let lab = &etcd.lab;
    let (good, _) = etcd.snapshot_and_damage().await;
    etcd.put("state", "balance-is-1000").await;
    lab.patch("statefulsets", "etcd", json!({"spec": {"replicas": 0}})).await;
    eventually("the members to stop", async || etcd.pod_uids().await.is_empty().then_some(())).await;
    let db = etcd.folder("etcd-data-etcd-1").await.join("member/snap/db");
    let balance = regex::bytes::Regex::new("balance-is-1000").unwrap();
    std::fs::write(&db, balance.replace_all(&std::fs::read(&db).unwrap(), b"balance-is-9000")).unwrap();
    lab.patch("statefulsets", "etcd", json!({"spec": {"replicas": 3}})).await;
    etcd.await_ready().await;
    let before = etcd.setup().await;

    let odd = &before.claims["etcd-data-etcd-1"].0;
    let why = format!("`: etcd-data-etcd-1 ({odd}) was not shown to have the saved data");
    let report = etcd.restore("back", "").cli().await.succeeded().says(&why);
    assert!(report.json["savedSnapshot"].is_string());
    etcd.assert_holds(&good).await;
    etcd.assert_tidy(&volumes(&before)).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_repository_that_must_not_be_written_to_costs_no_data() {
    let etcd = Etcd::start("unsaved", "config-map", 1).await;
    let lab = &etcd.lab;
    let (good, _) = etcd.snapshot_and_damage().await;
    let s3 = Proxy::to_s3().await;
    lab.patch("secrets", "backups", json!({"stringData": {"AWS_ENDPOINT_URL": s3.url}})).await;
    let keeps_old_volumes = async |id: &str, why: &str| {
        let before = etcd.setup().await;
        let stored = lab.keys("etcd", &lab.namespace).await;
        let report = etcd.restore(id, "").cli().await.succeeded().says("could not be saved").says(why);
        assert_eq!((&report.json["keptVolumes"], &report.json["savedSnapshot"]), (&volumes(&before), &Value::Null));
        assert_eq!(lab.keys("etcd", &lab.namespace).await, stored);
        etcd.assert_holds(&good).await;
    };

    s3.rule(|call| if call.is_write() { Fault::Reject(403) } else { Fault::None });
    keeps_old_volumes("read-only", "injected fault").await;
    s3.heal();
    lab.upload("etcd", &format!("{}/backups/b/velero-backup.json", lab.namespace), b"{}".to_vec()).await;
    keeps_old_volumes("in-veleros", "would disable it").await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_file_beyond_etcds_sub_path_keeps_the_volume_and_a_rollback_takes_it_from_its_inspector() {
    let etcd = Etcd::start("neighbour", "operator", 1).await;
    let (good, damaged) = etcd.snapshot_and_damage().await;
    let first = etcd.restore("first", "");
    let proxy = Proxy::to_api().await;
    proxy.once(Fault::HoldAnswer, |call| call.is("POST", "/pods") && name(&call.body).contains("-inspect-"));
    let process = first.clone().through(&proxy).spawn();
    proxy.await_held().await;
    process.signal("TERM").await;
    process.finish().await.interrupted("Terminated");
    first.to("etcd-rollback").cli().await.succeeded();
    first.to("release").cli().await.succeeded();
    etcd.assert_holds(&damaged).await;

    let before = etcd.setup().await;
    let trail = etcd.folder("etcd-data-etcd-0").await.join("audit-trail");
    std::fs::write(&trail, "the only copy").unwrap();
    let report = etcd.restore("second", "").cli().await.succeeded().says("not etcd's, such as audit-trail");
    etcd.assert_holds(&good).await;
    etcd.assert_tidy(&volumes(&before)).await;
    assert!(trail.exists() && report.json["keptVolumes"] == volumes(&before));
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_restore_that_an_earlier_release_has_left_in_the_teardown_goes_on_and_keeps_the_volumes() {
    let etcd = Etcd::start("earlier", "config-map", 1).await;
    let lab = &etcd.lab;
    let (good, _) = etcd.snapshot_and_damage().await;
    let before = etcd.setup().await;
    let restore = etcd.restore("back", "");
    stop_in(&restore, "EtcdRestoreMembersStopped").await;
    let record = lab.select("configmaps", "stepback.dev/operation=etcd-restore").await.remove(0);
    let mut choices: Value = serde_json::from_str(text(&record["data"]["choices.json"])).unwrap();
    for field in ["savesLiveData", "replicas", "user", "save", "unsaved", "isInspected"] {
        choices.as_object_mut().unwrap().remove(field).unwrap();
    }
    choices["layout"].as_object_mut().unwrap().remove("retired").unwrap();
    lab.patch("configmaps", name(&record), json!({"data": {"choices.json": choices.to_string()}})).await;

    let report = restore.cli().await.succeeded().says("an earlier release began this restore");
    assert!(!report.steps().contains(&"EtcdRestoreLiveDataSaved"));
    etcd.assert_holds(&good).await;
    etcd.assert_tidy(&volumes(&before)).await;
    etcd.lab.finish().await;
}
