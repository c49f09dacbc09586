//! What retention spares, what `list` says of each backup, and `delete`. The rules themselves have unit tests.

use serde_json::json;

use crate::lab::etcd::{Etcd, ops};
use crate::lab::kills::stop_in;
use crate::lab::run::Run;
use crate::lab::shop::vrg;
use crate::lab::{Lab, text};

/// Each backup as `id state`, with a `!` if it is the last before a drop.
async fn listed(run: &Run) -> Vec<String> {
    let report = run.to("list").cli().await.succeeded();
    let backups = report.json["sets"].as_array().or(report.json["snapshots"].as_array()).unwrap();
    let described = backups.iter().map(|it| {
        let id = it["id"].as_str().unwrap_or_else(|| text(&it["requestId"]));
        format!("{id} {}{}", text(&it["state"]), if it["lastBeforeDrop"] == true { "!" } else { "" })
    });
    described.collect()
}

fn schedule(lab: &Lab, name: &str, keep: &str) -> Run {
    let spec = format!("type: Snapshot, snapshot: {{repository: {{name: backups}}, keep: {keep}}}");
    lab.run("etcd-snapshot", &ops(name, &spec))
}

async fn take(schedule: &Run, id: &str) -> String {
    text(&schedule.clone().id(id).cli().await.succeeded().json["snapshot"]).to_owned()
}

#[tokio::test]
async fn a_schedule_spares_other_schedules_snapshots_chosen_ones_and_the_last_before_a_drop() {
    let etcd = Etcd::start("spared", "guide", 1).await;
    let lab = &etcd.lab;
    let (daily, hourly) = (schedule(lab, "daily", "{daily: 7}"), schedule(lab, "hourly", "1"));
    for key in ["a", "b", "c"] {
        etcd.put(key, "1").await;
    }
    let day = take(&daily, "day").await;
    let chosen = take(&hourly, "chosen").await;
    // Its helper cannot start, so it fails and undoes itself.
    let no_room = json!({"hard": {"persistentvolumeclaims": "1"}});
    lab.apply_json(json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "full"}, "spec": no_room}))
        .await;
    lab.until("resourcequotas", "full", |quota| quota["status"]["used"].is_object()).await;
    etcd.restore("waiting", "").cli().await.failed("ApiRejected");
    etcd.restore("waiting", "").option("snapshot", &day).cli().await.refused("RequestChanged").says(&chosen);

    take(&hourly, "expires").await;
    let full = take(&hourly, "full").await;
    etcd.ask(0, async |client| client.delete("", Some(etcd_client::DeleteOptions::new().with_all_keys())).await).await;
    take(&hourly, "emptied").await;
    let preview = etcd.restore("new", "").option("dry-run", "true");
    preview.cli().await.refused("SeveralLines").says(&full);
    etcd.put("x", "2").await;
    take(&hourly, "little").await;
    preview.cli().await.planned().says("the last before a drop");
    for key in ["y", "z"] {
        etcd.put(key, "2").await;
    }
    take(&hourly, "refilled").await;
    assert_eq!(listed(&hourly).await, ["refilled Whole", "full Whole!", "chosen Whole", "day Whole"]);

    let delete = |name: &str| hourly.to("delete").option("snapshot", name);
    let in_use = delete(&chosen).cli().await.refused("TargetHeld").says("'waiting'");
    let record = text(&in_use.json["hint"]).rsplit(' ').next().unwrap();
    lab.remove("configmaps", record).await;
    delete(&chosen).cli().await.succeeded();
    delete("latest").cli().await.refused("SnapshotNotFound");
    let file_name = full.rsplit('/').next().unwrap();
    delete(file_name).option("dry-run", "true").cli().await.planned();
    delete(file_name).job().await.succeeded();
    delete(file_name).cli().await.already_done();
    assert_eq!(listed(&hourly).await, ["refilled Whole", "day Whole"]);
    assert_eq!(lab.keys("etcd", &lab.namespace).await.len(), 4);
    for deleted_or_pruned in ["full", "expires"] {
        take(&hourly, deleted_or_pruned).await;
    }
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_damaged_snapshot_blocks_no_other_and_takes_no_whole_ones_place() {
    let etcd = Etcd::start("damaged-snapshot", "guide", 1).await;
    let lab = &etcd.lab;
    let nightly = schedule(lab, "nightly", "3");
    let key = |name: &str| format!("{}/{name}", lab.namespace);
    let whole = take(&nightly, "whole").await;
    let garbled = take(&nightly, "garbled").await;
    let gone = take(&nightly, "gone").await;
    lab.upload("etcd", &key(&format!("{garbled}.stepback.json")), b"{\"format\": 1, \"na".into()).await;
    lab.s3.delete_object().bucket("etcd").key(key(&gone)).send().await.unwrap();

    let preview = etcd.restore("back", "").option("dry-run", "true");
    preview.cli().await.refused("SnapshotNotFound").says(&gone);
    assert_eq!(preview.option("snapshot", &whole).cli().await.planned().json["snapshot"], whole);
    schedule(lab, "nightly", "2").id("next").cli().await.succeeded().says(&garbled);
    assert_eq!(listed(&nightly).await, ["next Whole", "gone Damaged", "whole Whole"]);

    nightly.to("delete").option("snapshot", &garbled).cli().await.succeeded();
    assert_eq!(nightly.to("list").cli().await.succeeded().json["unreadable"], json!([]));
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_capture_spares_a_drills_set_and_the_last_before_a_group_went_empty() {
    let lab = Lab::with_shop("spared-sets").await;
    let groups = "[{name: config, includedResources: [cm]}, {name: rest, includedResources: [secrets, svc]}]";
    let capture = lab.run("capture", &vrg(&format!("{{keep: {{last: 1}}, captureOrder: {groups}}}")));
    let copy = format!("{}-copy", lab.namespace);
    capture.clone().id("chosen").cli().await.succeeded();
    let drill = capture.to("recover").id("drill").option("into-namespace", &copy);
    stop_in(&drill, "Import").await;

    capture.clone().id("full").cli().await.succeeded().says("an unfinished restore has chosen it");
    // The group keeps kube-root-ca.crt, which does not count.
    lab.remove("configmaps", "settings").await;
    capture.clone().id("emptied").cli().await.succeeded().says("stepback delete");
    assert_eq!(listed(&capture).await, ["emptied Whole", "full Whole!", "chosen Whole"]);
    let delete = |id: &str| capture.to("delete").option("set", id);
    delete("chosen").cli().await.refused("TargetHeld").says("'drill'");
    assert_eq!(drill.cli().await.succeeded().json["set"], "chosen");

    let tarballs = async || {
        let mut keys = lab.keys("velero", &format!("lab/backups/{}-", lab.namespace)).await;
        keys.retain(|key| key.ends_with(".tar.gz"));
        keys
    };
    stop_in(&delete("chosen"), "SetWithdrawn").await;
    delete("chosen").job().await.succeeded();
    assert_eq!((listed(&capture).await.len(), tarballs().await.len()), (2, 6));

    capture.clone().id("chosen").option("dry-run", "true").cli().await.planned();

    lab.upload("velero", &format!("lab/metadata/stepback/{}/shop/stray.json", lab.namespace), b"".into()).await;
    assert_eq!(capture.to("verify").cli().await.succeeded().says("stray.json").json["set"], "emptied");
    lab.s3.delete_object().bucket("velero").key(&tarballs().await[0]).send().await.unwrap();
    assert_eq!(listed(&capture).await.iter().filter(|set| set.contains("Damaged")).count(), 1);
    lab.remove("namespaces", &copy).await;
    lab.finish().await;
}

#[tokio::test]
async fn a_recovery_carries_on_every_schedule_but_not_the_empty_replacement() {
    let lab = Lab::with_shop("schedules").await;
    let document = vrg("{keep: 1, captureOrder: {name: all, includedResources: [cm]}}");
    let daily = lab.run("capture", &document);
    let weekly = lab.run("capture", &document.replace("name: shop", "name: weekly"));
    daily.clone().id("day").cli().await.succeeded();
    weekly.clone().id("week").cli().await.succeeded();
    lab.remove("namespaces", &lab.namespace).await;
    lab.create_namespace().await;
    weekly.clone().id("empty").cli().await.succeeded();
    weekly.to("verify").option("set", "2100-01-01T00:00:00Z").cli().await.refused("SeveralLines");

    daily.to("recover").id("back").cli().await.succeeded();
    weekly.clone().id("next-week").cli().await.succeeded();
    assert_eq!(weekly.to("verify").cli().await.succeeded().json["set"], "next-week");
    assert_eq!(listed(&weekly).await, ["next-week Whole", "empty Whole"]);
    lab.finish().await;
}
