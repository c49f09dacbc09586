//! Whatever goes wrong around a run, it ends in success, or in a clear failure that is safe to run again.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::EvictParams;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::lab::etcd::{Etcd, Keys, ops};
use crate::lab::kills::{ends, stop_in};
use crate::lab::proxy::{Call, Fault, Proxy};
use crate::lab::run::Run;
use crate::lab::shop::{THREE_GROUPS, vrg};
use crate::lab::{Lab, name, project, sh, state, text};
use crate::sweep::checker;
use crate::sweep::scene::Scene;

/// One call in twelve fails, in each of the ways in which its server can fail it.
async fn through_errors(name: &str) {
    let (reference, scene) = tokio::join!(Scene::undisturbed(name), Scene::set(name));
    for (proxy, is_api) in [(&scene.api, true), (&scene.s3, false)] {
        let mut count = 0_u32;
        proxy.rule(move |call| {
            count += 1;
            let roll = xxhash_rust::xxh3::xxh3_64(&count.to_le_bytes()) % 48;
            match (roll, &*call.method) {
                _ if !call.is_stepbacks() => Fault::None,
                (0, _) => Fault::Reject(429),
                (1, _) => Fault::Reject(500),
                (2, _) => Fault::Reject(503),
                (3..=6, "PUT" | "PATCH") if is_api => Fault::Reject(409),
                (3..=18, _) if call.query.contains("watch=true") => Fault::Reject(410),
                _ => Fault::None,
            }
        });
    }
    let report = scene.run.clone().through(&scene.api).cli().await;
    assert!(scene.api.calls().iter().filter(|call| call.status == 0).count() > 3);
    scene.s3.heal();
    checker::end(&scene, &report, &reference).await.unwrap_or_else(|why| panic!("{why}"));
    tokio::join!(scene.finish(), reference.scene.finish());
}

#[tokio::test]
async fn a_restore_outlasts_429_500_conflicts_and_expired_watches() {
    through_errors("restore_kubedb").await;
}

#[tokio::test]
async fn a_recovery_outlasts_429_500_conflicts_and_expired_watches() {
    through_errors("recover").await;
}

#[tokio::test]
async fn stalled_connections_are_given_up_and_made_anew() {
    let stalled = async |of_api: bool, fault, is_it: fn(&Call) -> bool| {
        let (mut lab, api, s3) = (Lab::with_shop("stalled").await, Proxy::to_api().await, Proxy::to_s3().await);
        lab.own_location(json!({"config": {"s3Url": s3.url}})).await;
        let proxy = if of_api { &api } else { &s3 };
        proxy.once(fault, move |call| call.is_stepbacks() && is_it(call));
        lab.run("capture", &vrg("{}")).through(&api).cli().await.succeeded();
        assert!(proxy.calls().iter().any(is_it));
        assert_eq!(lab.groups_in("backups").await, ["all", "foundation"]);
        lab.finish().await;
    };
    tokio::join!(
        stalled(true, Fault::HoldAnswer, |call| call.is("POST", "/backups")),
        stalled(true, Fault::Hold, |call| call.query.contains("watch=true")),
        stalled(false, Fault::HoldAnswer, |call| call.is("PUT", "/metadata/")),
        stalled(false, Fault::Half { breaks: false }, |call| call.is("GET", ".tar.gz")),
    );
}

#[tokio::test]
async fn velero_with_a_wedged_queue_an_unavailable_location_and_killed_in_a_restore() {
    let (mut lab, s3) = (Lab::with_shop("velero-weather").await, Proxy::to_s3().await);
    lab.own_velero(None, &s3.url).await;
    let (velero, capture) = (lab.at(&lab.velero), lab.run("capture", &vrg(THREE_GROUPS)).id("one"));
    let briefly = async |run: &Run| run.clone().option("timeout", "8s").cli().await.interrupted("TimedOut");

    s3.once(Fault::Hold, |call| call.is("PUT", "/anothers/"));
    velero.apply("{apiVersion: velero.io/v1, kind: Backup, metadata: {name: anothers}, spec: {includedNamespaces: [default]}}").await;
    s3.await_held().await;
    briefly(&capture).await.says("Queued").says("a restart frees it");
    lab.restart_velero().await;
    capture.cli().await.succeeded();

    velero.patch("backupstoragelocations", "default", json!({"spec": {"validationFrequency": "1s"}})).await;
    let becomes = async |phase: &str| {
        velero.until("backupstoragelocations", "default", |location| location["status"]["phase"] == phase).await;
    };
    s3.rule(|call| if call.is_stepbacks() { Fault::None } else { Fault::Reject(403) });
    becomes("Unavailable").await;
    lab.remove("services", "web").await;
    let (second, recover) = (capture.clone().id("two"), capture.to("recover"));
    briefly(&second).await.says("is Unavailable").says("injected fault");
    briefly(&recover).await.says("is Unavailable");
    assert_eq!((lab.groups_in("backups").await.len(), lab.groups_in("restores").await.len()), (4, 0));

    s3.once(Fault::Hold, |call| call.is("GET", "-rest-") && !call.is_stepbacks());
    becomes("Available").await;
    let recovery = recover.spawn();
    s3.await_held().await;
    lab.restart_velero().await;
    let report = recovery.finish().await.succeeded();
    assert_eq!(report.json["accounting"][2]["created"], 1);
    assert!(lab.get("services", "web").await.is_object());
    second.cli().await.succeeded();
    lab.finish().await;
}

#[tokio::test]
async fn backups_are_dated_and_ordered_by_the_api_servers_clock() {
    let etcd = Etcd::start("clocks", "guide", 1).await;
    let (lab, started) = (&etcd.lab, Timestamp::now() - SignedDuration::from_secs(1));
    // Without TLS, because the lab's certificate is too young for a clock that is behind.
    let plain = Proxy::to_api().await;
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    let off_by = |run: Run, offset| {
        run.through(&plain).env("LD_PRELOAD", &library).env("FAKETIME", offset).env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
    };
    for (run, listed) in [(lab.run("capture", &vrg("{}")), "sets"), (etcd.snapshot(), "snapshots")] {
        let mut taken = Vec::new();
        for offset in ["+10m", "-10m"] {
            let report = off_by(run.clone(), offset).cli().await.succeeded();
            taken.insert(0, report.json[listed.trim_end_matches('s')].clone());
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        let list = run.to("list").cli().await.succeeded().json[listed].take();
        for (entry, taken) in itertools::zip_eq(list.as_array().unwrap(), &taken) {
            assert!(entry["id"] == *taken || entry["name"] == *taken, "{list}");
            let time: Timestamp = text(&entry["time"]).parse().unwrap();
            assert!(started <= time && time <= Timestamp::now(), "{list}");
        }
    }
    off_by(lab.run("capture", &vrg("{}")), "+1h").cli().await.refused("StoreRejected").says("clock");
    etcd.lab.finish().await;
}

/// One member whose keys have been spoiled since a snapshot. Gives the keys from before and after that.
async fn damaged(name: &str) -> (Etcd, Keys, Keys) {
    let etcd = Etcd::start(name, "guide", 1).await;
    let (good, damaged) = etcd.snapshot_and_damage().await;
    (etcd, good, damaged)
}

async fn assert_restored(etcd: Etcd, keys: &Keys) {
    etcd.assert_holds(keys).await;
    etcd.assert_tidy(&Value::Null).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_volume_that_fills_up_and_a_helper_that_is_evicted_cost_no_downtime() {
    let (etcd, good, damaged) = damaged("staging").await;
    let (lab, api, s3, pods) = (&etcd.lab, Proxy::to_api().await, Proxy::to_s3().await, etcd.pod_uids().await);
    lab.patch("secrets", "backups", json!({"stringData": {"AWS_ENDPOINT_URL": s3.url}})).await;
    let restore = etcd.restore("back", "").through(&api);

    api.once(Fault::Pause, |call| call.is("POST", "/persistentvolumeclaims"));
    let (process, claim) = (restore.spawn(), api.await_held().await.body);
    let disk = state().join("volumes").join(&lab.namespace);
    sh(Command::new(project("tests/lab/cluster")).arg("small-disk").arg(&disk).arg("12k")).await;
    let spec = json!({
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "storageClassName": "local", "hostPath": {"path": disk},
        "claimRef": {"namespace": lab.namespace, "name": name(&claim)},
    });
    lab.apply_json(
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": lab.namespace}, "spec": spec}),
    )
    .await;
    api.resume();
    process.finish().await.failed("StagingFailed").says("No space left").says("is undone");
    lab.remove("persistentvolumes", &lab.namespace).await;
    assert_eq!((etcd.pod_uids().await, etcd.keys_of(0).await), (pods, damaged));

    s3.once(Fault::Hold, |call| call.is("GET", ".db") && !call.header("range").is_empty());
    let (process, _) = (restore.spawn(), s3.await_held().await);
    let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(lab.client.clone(), &lab.namespace);
    pods.evict(name(&claim), &EvictParams::default()).await.unwrap();
    process.finish().await.succeeded();
    assert_restored(etcd, &good).await;
}

#[tokio::test]
async fn a_pod_or_a_claim_that_will_not_go_is_named_and_the_restore_goes_on_once_it_has() {
    let (etcd, good, _) = damaged("finalizers").await;
    let (lab, stuck) = (&etcd.lab, [("pods", "etcd-0"), ("persistentvolumeclaims", "etcd-data-etcd-0")]);
    let set_finalizers =
        async |(resource, name), all| lab.patch(resource, name, json!({"metadata": {"finalizers": all}})).await;
    for object in stuck {
        set_finalizers(object, json!(["example.com/stuck"])).await;
    }
    let restore = etcd.restore("back", "");
    stop_in(&restore, "EtcdRestoreMembersStopped").await;
    let hurried = ops("back", "type: Restore, restore: {fullDBRepository: {name: backups}}").replace("4m", "6s");
    for object in stuck {
        let report = lab.run("etcd-restore", &hurried).cli().await.failed("StepTimedOut");
        report.says(&format!("{} to go (held by example.com/stuck", object.1)).says("The old data is safe");
        set_finalizers(object, Value::Null).await;
    }
    restore.cli().await.succeeded();
    assert_restored(etcd, &good).await;
}

#[tokio::test]
async fn the_job_and_the_record_deleted_and_the_document_edited_in_the_middle_of_the_swap() {
    let (etcd, good, _) = damaged("meddling").await;
    let (lab, api) = (&etcd.lab, Proxy::to_api().await);
    let restore = etcd.restore("back", "").through(&api);
    let record = async || lab.select("configmaps", "stepback.dev/operation=etcd-restore").await.remove(0);

    api.once(Fault::Hold, |call| call.is("DELETE", "/pods/etcd-0"));
    let (job, _) = (restore.start_job().await, api.await_held().await);
    job.lab.remove("jobs", &job.name).await;
    etcd.restore("back", "recoveryTimestamp: 2999-01-01T00:00:00Z").cli().await.refused("RequestChanged");

    api.once(Fault::Pause, |call| ends("EtcdRestoreSeedPVCWiped", call));
    let (job, _) = (restore.start_job().await, api.await_held().await);
    lab.remove("configmaps", name(&record().await)).await;
    api.resume();
    job.finish().await.succeeded();
    assert_eq!(record().await["metadata"]["annotations"]["stepback.dev/phase"], "Succeeded");
    assert_restored(etcd, &good).await;
}

/// It follows `docs/failure-modes.md`.
#[tokio::test]
async fn a_record_that_is_lost_between_two_runs_leaves_a_way_back() {
    let (etcd, good, _) = damaged("lost-record").await;
    let (lab, restore, old) = (&etcd.lab, etcd.restore("back", ""), etcd.folder("etcd-data-etcd-0").await);
    let kubectl = async |script: &str, label: &str| {
        sh(Command::new("bash").args(["-ec", script]).env("NS", &lab.namespace).env("LABEL", label)).await
    };
    // Gives the label that the refusal names.
    let lose_record_in = async |step, advice| {
        stop_in(&restore, step).await;
        kubectl("kubectl -n $NS delete configmap -l stepback.dev/operation=etcd-restore", "").await;
        let report = restore.cli().await.refused("TargetHeld").says("its record is gone").says(advice);
        let label = regex::Regex::new(r"stepback.dev/request=\w+").unwrap();
        label.find(text(&report.json["hint"])).unwrap().as_str().to_owned()
    };
    let anothers = json!({"name": "anothers", "labels": {"stepback.dev/request": "0123"}});
    lab.apply_json(
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": anothers, "stringData": {"workload.json": "{}"}}),
    )
    .await;
    let label = lose_record_in("EtcdRestoreSnapshotStaged", "It had only been staging").await;
    kubectl("kubectl -n $NS delete pods,pvc,secrets -l $LABEL", &label).await;

    let label = lose_record_in("EtcdRestoreMembersDiscarded", "A lost record").await;
    let docs = crate::lab::read("docs/failure-modes.md");
    let (_, script) = docs.split_once("## A lost record").unwrap().1.split_once("```sh\n").unwrap();
    kubectl(script.split_once("```").unwrap().0, &label).await;
    assert!(lab.get("secrets", "anothers").await.is_object());
    etcd.restore("back", "").cli().await.succeeded();
    etcd.assert_holds(&good).await;
    assert!(old.join("member/snap/db").exists());
    etcd.lab.finish().await;
}

#[tokio::test]
async fn the_next_snapshot_clears_away_what_killed_ones_have_left() {
    let (etcd, s3) = (Etcd::start("abandoned", "guide", 1).await, Proxy::to_s3().await);
    let lab = &etcd.lab;
    lab.patch("secrets", "backups", json!({"stringData": {"AWS_ENDPOINT_URL": s3.url}})).await;
    s3.once(Fault::HoldAnswer, |call| call.query.contains("partNumber"));
    let (process, part) = (etcd.snapshot().spawn(), s3.await_held().await);
    process.signal("TERM").await;
    process.finish().await.interrupted("Terminated");
    stop_in(&etcd.snapshot(), "SnapshotUploaded").await;
    let uploads = async || {
        let listed = lab.s3.list_multipart_uploads().bucket("etcd").prefix(part.path.trim_start_matches("/etcd/"));
        listed.send().await.unwrap().uploads().len()
    };
    assert_eq!((uploads().await, lab.keys("etcd", &lab.namespace).await.len()), (1, 1));

    let taken = etcd.snapshot().cli().await.succeeded().json["snapshot"].take();
    let key = format!("{}/{}", lab.namespace, text(&taken));
    assert_eq!(
        (uploads().await, lab.keys("etcd", &lab.namespace).await),
        (0, vec![key.clone(), format!("{key}.stepback.json")])
    );
    assert_eq!(lab.select("configmaps", "stepback.dev/operation").await.len(), 1);
    etcd.lab.finish().await;
}
