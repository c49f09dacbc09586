//! What earlier releases have stored must open whole. The fixtures are never changed: a new format gets a new folder.

use serde_json::{Value, json};
use tokio::process::Command;

use crate::lab::etcd::Etcd;
use crate::lab::{Lab, S3, name, project, read, sh};

const FIXTURES: &str = "tests/fixtures/stored/1";
/// Records and sets are found by it.
const NAMESPACE: &str = "stored";

#[tokio::test]
async fn format_1_opens_and_a_later_one_is_refused_by_name() {
    let scratch = Lab::new("formats").await;
    let mut lab = scratch.at(NAMESPACE);
    lab.remove("namespaces", NAMESPACE).await;
    lab.create_namespace().await;
    lab.own_location(json!({})).await;
    let fixture = |file: &str| read(&format!("{FIXTURES}/{file}"));
    let buckets = project(FIXTURES).join("buckets");
    for path in sh(Command::new("find").arg(&buckets).args(["-type", "f", "-printf", "%P\\n"])).await.lines() {
        let (bucket, key) = path.split_once('/').unwrap();
        lab.upload(bucket, key, std::fs::read(buckets.join(path)).unwrap()).await;
    }
    let records: Vec<Value> = serde_json::from_str(&fixture("records.json")).unwrap();
    for record in &records {
        lab.at(crate::lab::text(&record["metadata"]["namespace"])).remove("configmaps", name(record)).await;
        lab.apply_json(record.clone()).await;
    }

    // Each finds its record by name, reads its choices, and gives the document the meaning that it had then.
    let run = |operation: &str| lab.run(operation, &fixture("requests.yaml"));
    assert_eq!(run("capture").id("first").cli().await.already_done().json["objects"], 3);
    run("etcd-snapshot").id("first").cli().await.already_done();
    run("etcd-restore").id("undone").cli().await.already_done().says("rolled back");
    run("etcd-rollback").id("undone").cli().await.already_done();
    let unfinished = run("etcd-restore").id("stopped").option("dry-run", "true").cli().await.planned();
    assert_eq!(unfinished.json["steps"][1]["state"], "Done");
    let held = records.iter().find(|record| name(record).contains("-stopped-")).unwrap();
    lab.remove("configmaps", name(held)).await;

    // The recovery's record is of a Namespace that has gone, so it runs again.
    run("recover").id("back").cli().await.succeeded();
    assert_eq!(lab.colour().await, "red");
    let etcd = Etcd::planned(&lab, 1);
    etcd.deploy("guide", "3.6", |_| {}).await;
    run("etcd-restore").id("today").cli().await.succeeded();
    etcd.assert_holds(&[("colour".into(), "red".into())].into()).await;

    let capture = records.iter().find(|record| name(record).contains("-capture-")).unwrap();
    lab.at("velero")
        .patch("configmaps", name(capture), json!({"metadata": {"annotations": {"stepback.dev/format": "2"}}}))
        .await;
    run("capture").id("first").cli().await.refused("UnreadableData").says("has format 2");
    lab.at("velero").remove("configmaps", name(capture)).await;
    for (bucket, key) in
        [("velero", "metadata/stepback/stored/shop/later.json"), ("etcd", "stored/etcd/later.stepback.json")]
    {
        let key = format!("{NAMESPACE}/{key}");
        lab.upload(bucket, &key, br#"{"etcdVersion": 4, "format": 2}"#.into()).await;
        let list = lab.run("list", "").on_bucket(S3, &format!("s3://{bucket}/{NAMESPACE}"));
        list.cli().await.refused("UnreadableData").says("it has format 2, and this release reads 1");
        lab.s3.delete_object().bucket(bucket).key(key).send().await.unwrap();
    }
    tokio::join!(lab.finish(), scratch.finish());
}
