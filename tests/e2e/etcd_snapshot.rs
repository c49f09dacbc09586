//! `etcd-snapshot`.

use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
use serde_json::{Value, json};

use crate::lab::etcd::{Etcd, ops};
use crate::lab::kills::kill_in_every_step;
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::{eventually, text};

async fn listed(etcd: &Etcd) -> Vec<String> {
    let report = etcd.snapshot().to("list").cli().await.succeeded();
    report.json["snapshots"].as_array().unwrap().iter().map(|snapshot| text(&snapshot["name"]).to_owned()).collect()
}

#[tokio::test]
async fn killed_anywhere_it_publishes_one_whole_snapshot_and_leaves_no_parts() {
    let etcd = Etcd::start("snapshot-kills", "config-map", 1).await;
    let (lab, s3) = (&etcd.lab, Proxy::to_s3().await);
    for number in 0..12 {
        etcd.put(&number.to_string(), &"x".repeat(1_000_000)).await;
    }
    lab.patch("secrets", "backups", json!({"stringData": {"AWS_ENDPOINT_URL": s3.url}})).await;
    let snapshot = etcd.snapshot().id("tick");

    s3.once(Fault::Hold, |call| call.query.contains("partNumber=2"));
    let job = snapshot.start_job().await;
    let part = s3.await_held().await;
    let shows_progress = async || {
        let activity = snapshot.to("status").cli().await.json["request"]["activity"].to_string();
        (activity.contains("streaming from etcd-0: ") && activity.contains("iB/s, ") && activity.contains("s left"))
            .then_some(())
    };
    eventually("status to show the transfer", shows_progress).await;
    job.lab.kill(&job.pod().await).await;
    assert_eq!(lab.keys("etcd", &lab.namespace).await, [""; 0]);

    s3.once(Fault::Reject(503), |call| call.query.contains("partNumber=1"));
    let report =
        kill_in_every_step(&snapshot, &Proxy::to_api().await, async || assert!(listed(&etcd).await.len() <= 1)).await;
    assert_eq!(listed(&etcd).await, [text(&report.json["snapshot"])]);
    let key = part.path.trim_start_matches("/etcd/");
    assert_eq!(lab.s3.list_multipart_uploads().bucket("etcd").prefix(key).send().await.unwrap().uploads(), []);
    assert_eq!(s3.landed("POST", "").iter().filter(|call| call.query.contains("uploadId")).count(), 1);

    let stored = crate::datadir::Oracle::of("3.6", lab.download("etcd", key).await).await;
    assert_eq!(stored.keys.len(), 12);
    snapshot.job().await.already_done();
    etcd.lab.finish().await;
}

#[tokio::test]
async fn it_keeps_the_newest_of_its_own_line_and_touches_nothing_else() {
    let etcd = Etcd::start("keep", "config-map", 1).await;
    let lab = &etcd.lab;
    let keep_two =
        lab.run("etcd-snapshot", &ops("nightly", "type: Snapshot, snapshot: {repository: {name: backups}, keep: 2}"));
    let take = async || text(&keep_two.cli().await.succeeded().json["snapshot"]).to_owned();
    let foreign = ["etcd-old.db", "index.json"].map(|file| format!("{0}/{0}/etcd/{file}", lab.namespace));
    for key in &foreign {
        lab.upload("etcd", key, b"another tool's".to_vec()).await;
    }
    let (good, _) = etcd.snapshot_and_damage().await;
    etcd.put("changed", "good").await;
    let old_line = [take().await, take().await];
    assert_eq!(listed(&etcd).await, [&*old_line[1], &old_line[0]]);

    // The database is lost, and comes back empty.
    lab.remove("statefulsets", "etcd").await;
    lab.until("persistentvolumeclaims", "data-etcd-0", Value::is_null).await;
    etcd.deploy("config-map", "3.6", |_| {}).await;
    etcd.await_ready().await;
    let new_line = [take().await, take().await, take().await];
    assert_eq!(listed(&etcd).await, [&*new_line[2], &new_line[1], &old_line[1], &old_line[0]]);
    etcd.restore("back", "").cli().await.refused("SeveralLines").says(&old_line[1]).says(&new_line[2]);

    let restored = etcd.restore("back", &format!("snapshot: {}", old_line[1])).cli().await.succeeded();
    assert_eq!(etcd.keys_of(0).await["changed"], good["changed"]);
    let joined = take().await;
    assert_eq!(etcd.restore("again", "").option("dry-run", "true").cli().await.planned().json["snapshot"], joined);
    let all = lab.keys("etcd", &lab.namespace).await;
    assert!(foreign.iter().all(|key| all.contains(key)), "{all:?}");
    let mut left = listed(&etcd).await;
    assert_eq!(all.iter().filter(|key| key.ends_with(".db")).count(), left.len() + 1, "{all:?}");
    left.retain(|name| restored.json["savedSnapshot"] != **name);
    assert_eq!(left, [&*joined, &new_line[2], &new_line[1], &old_line[1]]);
    etcd.lab.finish().await;
}

#[tokio::test]
async fn r15_a_repository_that_would_disable_veleros_location_is_refused() {
    let etcd = Etcd::start("r15", "config-map", 1).await;
    let lab = &etcd.lab;
    let into = async |url: &str| {
        lab.patch("secrets", "backups", json!({"stringData": {"url": url}})).await;
        etcd.snapshot().job().await
    };
    into("s3://velero/lab/etcd").await.refused("RepositoryUnusable").says("would disable it");
    // Another cluster's Velero, which only the bucket shows.
    lab.upload("etcd", &format!("{}/backups/b/velero-backup.json", lab.namespace), b"{}".to_vec()).await;
    into(&format!("s3://etcd/{}", lab.namespace)).await.refused("RepositoryUnusable");
    into("s3://velero/lab/metadata/etcd").await.succeeded();

    let checked = |location: &Value| location["status"]["lastValidationTime"].to_string();
    let before = checked(&lab.at("velero").get("backupstoragelocations", "default").await);
    let location =
        lab.at("velero").until("backupstoragelocations", "default", |location| checked(location) != before).await;
    assert_eq!(location["status"]["phase"], "Available");
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_dry_run_of_a_restore_counts_the_keys_that_would_be_lost_changed_and_brought_back() {
    let etcd = Etcd::start("etcd-preview", "guide", 1).await;
    for key in ["kept", "changed", "gone-1", "gone-2"] {
        etcd.put(key, "old").await;
    }
    let snapshot = etcd.snapshot().cli().await.succeeded();
    for (key, value) in [("kept", "old"), ("changed", "new"), ("new-1", ""), ("new-2", ""), ("new-3", "")] {
        etcd.put(key, value).await;
    }
    etcd.client(0).await.unwrap().delete("gone", Some(etcd_client::DeleteOptions::new().with_prefix())).await.unwrap();

    let preview =
        etcd.restore("back", "").option("dry-run", "true").job().await.planned().says(" ago; 3 keys would be lost");
    assert_eq!(preview.json["changes"], json!({"lost": 3, "changed": 1, "broughtBack": 2}));
    assert_eq!(preview.json["revision"], snapshot.json["revision"]);
    etcd.lab.finish().await;
}

/// Stops the members, and starts them again after `change` has had their volumes.
async fn while_stopped(etcd: &Etcd, change: impl AsyncFnOnce()) {
    etcd.lab.patch("statefulsets", "etcd", json!({"spec": {"replicas": 0}})).await;
    eventually("the members to stop", async || etcd.pod_uids().await.is_empty().then_some(())).await;
    change().await;
    etcd.lab.patch("statefulsets", "etcd", json!({"spec": {"replicas": etcd.size}})).await;
    etcd.await_ready().await;
}

#[tokio::test]
async fn an_emptied_etcd_is_another_lineage_whatever_its_revision_and_its_past() {
    let etcd = Etcd::start("emptied", "guide", 1).await;
    let empty_it = async || {
        while_stopped(&etcd, async || etcd.lab.remove("persistentvolumeclaims", "etcd-data-etcd-0").await).await
    };
    let take = async || text(&etcd.snapshot().cli().await.succeeded().json["snapshot"]).to_owned();
    let preview = |more: &str| etcd.restore("next", more).option("dry-run", "true");
    etcd.put("state", "good").await;
    let good = take().await;

    // It has the same cluster id and term, and has overtaken the old revision.
    empty_it().await;
    for _ in 0..5 {
        etcd.put("node", "busy").await;
    }
    let overtaken = take().await;
    preview("").cli().await.refused("SeveralLines");

    // Once it is compacted there are no hashes to compare, and its keys show whose history it has.
    let revision = etcd.put("other", "").await;
    etcd.ask(0, async |client| client.compact(revision, None).await).await;
    let compacted = take().await;
    let listed = etcd.snapshot().to("list").cli().await.succeeded().json["snapshots"].clone();
    assert_eq!(listed[0]["lineage"], listed[1]["lineage"]);
    for name in [overtaken, compacted] {
        etcd.snapshot().to("delete").option("snapshot", &name).cli().await.succeeded();
    }
    take().await;
    preview("recoveryTimestamp: 2100-01-01T00:00:00Z").cli().await.refused("SeveralLines");

    etcd.restore("back", &format!("snapshot: {good}")).cli().await.succeeded();
    let restored = take().await;
    assert_eq!(preview("").cli().await.planned().json["snapshot"], restored);
    empty_it().await;
    take().await;
    preview("").cli().await.refused("SeveralLines").says(&restored);
    etcd.lab.finish().await;
}

#[tokio::test]
async fn it_is_taken_from_the_majority_and_is_suspect_without_one_or_under_an_alarm() {
    let etcd = Etcd::start("diverged", "guide", 3).await;
    let keep_one = etcd
        .lab
        .run("etcd-snapshot", &ops("nightly", "type: Snapshot, snapshot: {repository: {name: backups}, keep: 1}"));
    etcd.put("state", "balance-is-1000").await;
    let corrupt = async |member: usize, value: &str| {
        let path = etcd.folder(&format!("etcd-data-etcd-{member}")).await.join("member/snap/db");
        let bytes = regex::bytes::Regex::new("balance-is-1000")
            .unwrap()
            .replace_all(&std::fs::read(&path).unwrap(), value.as_bytes())
            .into_owned();
        std::fs::write(path, bytes).unwrap();
    };
    while_stopped(&etcd, async || corrupt(0, "balance-is-9000").await).await;
    assert_eq!(etcd.keys_of(0).await["state"], "balance-is-9000");
    let report = keep_one.cli().await.succeeded().says("the data of etcd-0 differs");
    let good = text(&report.json["snapshot"]);
    let file = etcd.lab.download("etcd", &format!("{}/{good}", etcd.lab.namespace)).await;
    assert!(String::from_utf8_lossy(&file).contains("balance-is-1000"));

    let mut client = etcd.client(1).await.unwrap();
    let mut on_member = AlarmOptions::new();
    on_member.with_member(client.status().await.unwrap().header().unwrap().member_id());
    client.alarm(AlarmAction::Activate, AlarmType::Corrupt, Some(on_member.clone())).await.unwrap();
    keep_one.clone().id("alarm").cli().await.failed("SnapshotSuspect").says("CORRUPT");
    client.alarm(AlarmAction::Deactivate, AlarmType::Corrupt, Some(on_member)).await.unwrap();

    while_stopped(&etcd, async || corrupt(1, "balance-is-5000").await).await;
    for _ in 0..2 {
        keep_one.clone().id("discord").cli().await.failed("SnapshotSuspect").says("no majority of 3");
    }
    assert_eq!(listed(&etcd).await.len(), 3);
    let preview = etcd.restore("back", "").option("dry-run", "true").cli().await.planned().says("it is suspect");
    assert_eq!(preview.json["snapshot"], good);
    etcd.lab.finish().await;
}
