//! `etcd-restore` from S3, on a StatefulSet that reads its cluster from a ConfigMap.

mod saving;
mod size;

use etcd_client::WatchOptions;
use serde_json::{Value, json};

use crate::lab::etcd::{Etcd, add_flag, ops};
use crate::lab::kills::{ends, kill_in_every_step, stop_in};
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::{IMAGE, eventually, name, state, text};

#[tokio::test]
async fn r25_killed_in_every_step_it_finishes_and_wipes_once() {
    let etcd = Etcd::start("restore-kills", "config-map", 3).await;
    let (lab, proxy) = (&etcd.lab, Proxy::to_api().await);
    lab.patch(
        "namespaces",
        &lab.namespace,
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}),
    )
    .await;
    let (mut keys, damaged) = etcd.snapshot_and_damage().await;
    let (before, old_cluster) = (etcd.setup().await, etcd.assert_holds(&damaged).await);
    let old_claims = lab.list("persistentvolumeclaims").await;

    let check = async || {
        let record = lab.select("configmaps", "stepback.dev/operation=etcd-restore").await.remove(0);
        let step = text(&record["metadata"]["annotations"]["stepback.dev/step"]);
        if step.starts_with("EtcdRestoreMemberRegrown--etcd-1") && !keys.contains_key("since") {
            etcd.put("since", "the seed came up").await;
            keys.insert("since".into(), "the seed came up".into());
        }
        if !["EtcdRestoreVolumesReclaimed", "RestoreEtcdSnapshot", "Successful"].contains(&step) {
            for (volume, _) in before.claims.values() {
                let path = lab.get("persistentvolumes", volume).await["spec"]["local"]["path"].clone();
                assert!(state().join(text(&path)).join("data/member/snap/db").exists(), "{volume} is gone in {step}");
            }
        }
    };
    let report = kill_in_every_step(&etcd.restore("back", ""), &proxy, check).await;

    let kubedbs = [
        "Running",
        "EtcdRestorePetSetDeleted",
        "EtcdRestoreMembersDiscarded--etcd-1",
        "EtcdRestoreMembersDiscarded",
        "EtcdRestoreSeedPVCWiped",
        "EtcdRestoreSnapshotApplied",
        "EtcdRestoreClusterStateSeeded",
        "EtcdRestorePetSetRestored",
        "EtcdRestoreSingleMemberHealthy",
        "EtcdRestoreVolumesReclaimed",
        "RestoreEtcdSnapshot",
        "Successful",
    ];
    assert_eq!(report.steps().into_iter().filter(|step| kubedbs.contains(step)).collect::<Vec<_>>(), kubedbs);
    assert!(keys.contains_key("since"));
    assert_ne!(etcd.assert_holds(&keys).await, old_cluster);
    let is_old = |uid: &Value| old_claims.iter().any(|claim| claim["metadata"]["uid"] == *uid);
    assert!(
        proxy
            .landed("DELETE", "/persistentvolumeclaims/data-")
            .iter()
            .all(|call| is_old(&call.body["preconditions"]["uid"]))
    );
    let helpers = proxy.landed("POST", "/pods");
    assert_eq!(
        helpers.iter().filter(|call| name(&call.body).contains("-stage-")).count(),
        1,
        "the snapshot is staged once"
    );

    let after = etcd.setup().await;
    assert_eq!(after.workload, before.workload);
    assert!(after.claims.values().all(|(_, policy)| policy == "Delete"), "{after:?}");
    assert_eq!(after.config_maps[0]["ETCD_INITIAL_CLUSTER"], etcd.peers("http", 3));
    etcd.assert_tidy(&Value::Null).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn r18_a_bad_snapshot_is_refused_while_every_member_still_runs() {
    let etcd = Etcd::start("r18", "config-map", 3).await;
    let (lab, (_, keys)) = (&etcd.lab, etcd.snapshot_and_damage().await);
    let (before, pods) = (etcd.setup().await, etcd.pod_uids().await);
    let key = lab.keys("etcd", &lab.namespace).await.remove(0);
    let good = lab.download("etcd", &key).await;
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;

    let bad = [
        (&[][..], "is empty"),
        (&good[..good.len() - 1000], "is cut short"),
        (&flipped, "its SHA-256 is not"),
        (&good[..good.len() - 32], "allowMissingChecksum"),
        (b"<html>Access denied</html>", "not an etcd snapshot"),
    ];
    for (bytes, cause) in bad {
        lab.upload("etcd", &key, bytes.to_vec()).await;
        etcd.restore("back", "").option("dry-run", "true").cli().await.refused("SnapshotDamaged").says(cause);
        etcd.restore("back", "").cli().await.refused("SnapshotDamaged").says(cause);
        assert_eq!(etcd.pod_uids().await, pods);
    }
    lab.upload("etcd", &format!("{}/cut", lab.namespace), good[..8192].to_vec()).await;
    etcd.restore("back", "snapshot: cut, allowMissingChecksum: true")
        .cli()
        .await
        .refused("SnapshotDamaged")
        .says("cut short");

    etcd.assert_holds(&keys).await;
    assert_eq!(etcd.setup().await, before);
    etcd.assert_tidy(&Value::Null).await;
    etcd.restore("back", "").to("status").cli().await.refused("RequestNotFound");
    etcd.lab.finish().await;
}

#[tokio::test]
async fn each_precondition_has_its_own_refusal() {
    let etcd =
        Etcd::start_with("preconditions", "config-map", 1, "3.5", |it| add_flag(it, "--quota-backend-bytes=500000"))
            .await;
    let lab = &etcd.lab;
    etcd.restore("back", "").cli().await.refused("SnapshotNotFound").says("has no snapshot");
    etcd.snapshot_and_damage().await;
    let (before, pods, proxy) = (etcd.setup().await, etcd.pod_uids().await, Proxy::to_api().await);

    let other = |from: &str, to: &str| {
        lab.run(
            "etcd-restore",
            &ops("back", "type: Restore, restore: {fullDBRepository: {name: backups}}").replace(from, to),
        )
    };
    let refusals = [
        (etcd.restore("back", "recoveryTimestamp: 2020-01-01T00:00:00Z"), "SnapshotNotFound", "at or before 2020"),
        (etcd.restore("back", "snapshot: other.db"), "SnapshotNotFound", "other.db does not exist"),
        (etcd.restore("back", "encryptionSecret: {name: key}"), "InvalidDocument", "is for KubeStash"),
        (etcd.restore("back", "").option("image", ""), "InvalidOption", "--image"),
        (other("name: backups", "name: other"), "RepositoryUnusable", "no KubeStash Repository and no Secret"),
        (other("name: etcd}", "name: other}"), "NotFound", "no KubeDB Etcd and no StatefulSet"),
        (other("timeout: 4m,", ""), "InvalidDocument", "spec.timeout: is required"),
        (etcd.snapshot().to("etcd-restore"), "InvalidDocument", "of type Restore"),
    ];
    for (run, reason, cause) in refusals {
        run.through(&proxy).cli().await.refused(reason).says(cause);
    }
    etcd.restore("back", "").option("dry-run", "true").through(&proxy).cli().await.planned();
    assert!(proxy.calls().iter().all(|call| !call.is_write() || call.path.contains("/leases")));

    // An error is not "there is no such Repository".
    proxy.rule(|call| if call.is("GET", "/repositories/") { Fault::Reject(403) } else { Fault::None });
    etcd.restore("back", "").through(&proxy).cli().await.refused("ApiRejected");

    for (file, version, value, cause) in [
        ("newer", "3.6", 1, "is from etcd 3.6, and the members run 3.5"),
        ("large", "3.5", 600_000, "--quota-backend-bytes"),
    ] {
        let snapshot = crate::datadir::snapshot_with(version, &vec![1; value]).await;
        lab.upload("etcd", &format!("{}/{file}", lab.namespace), snapshot).await;
        etcd.restore("back", &format!("snapshot: {file}")).cli().await.refused("SnapshotUnusable").says(cause);
    }
    assert_eq!((etcd.setup().await, etcd.pod_uids().await), (before, pods));
    etcd.assert_tidy(&Value::Null).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn r26_r27_a_restore_left_in_git_runs_once() {
    let etcd = Etcd::start("r26-etcd", "config-map", 1).await;
    let (lab, (mut keys, _)) = (&etcd.lab, etcd.snapshot_and_damage().await);
    let (older, newer) = (etcd.restore("older", ""), etcd.restore("newer", "keepOldVolumes: false"));
    stop_in(&older, "EtcdRestoreSeedPVCWiped").await.says("stepback etcd-rollback --namespace");
    newer.cli().await.refused("TargetHeld").says("'older'");
    etcd.snapshot().cli().await.refused("TargetHeld");
    older
        .to("status")
        .cli()
        .await
        .succeeded()
        .says("Interrupted at EtcdRestoreSeedPVCWiped")
        .says("The old data is safe on pvc-");

    let next_release = |run: &crate::lab::run::Run| run.clone().option("image", &IMAGE.replace("dev", "next"));
    next_release(&older).job().await.succeeded();
    newer.job().await.succeeded();
    etcd.put("since", "K").await;
    keys.insert("since".into(), "K".into());

    newer.job().await.already_done();
    next_release(&older).job().await.already_done();
    etcd.restore("older", "snapshot: other.db").cli().await.refused("RequestChanged");
    // Without the record, the note on the StatefulSet says so; and without that too, the one in the repository.
    for record in lab.select("configmaps", "stepback.dev/request").await {
        lab.remove("configmaps", name(&record)).await;
    }
    let notes = lab.keys("etcd", &format!("{0}/{0}/etcd/restores/older", lab.namespace)).await;
    lab.s3.delete_object().bucket("etcd").key(&notes[0]).send().await.unwrap();
    older.cli().await.already_done();
    lab.patch("statefulsets", "etcd", json!({"metadata": {"annotations": {"stepback.dev/restores": null}}})).await;
    newer.cli().await.already_done();
    etcd.assert_holds(&keys).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn r21_the_revision_only_rises_and_watchers_are_told_to_list_again() {
    let etcd = Etcd::start_with("r21", "config-map", 1, "3.7", |_| {}).await;
    let (first, _) = etcd.snapshot_and_damage().await;
    etcd.snapshot().cli().await.succeeded();
    let times = etcd.snapshot().to("list").cli().await.succeeded().json["snapshots"].clone();

    for id in ["once", "twice"] {
        let seen = etcd.put("live", id).await;
        let report = etcd.restore(id, &format!("recoveryTimestamp: {}", times[1]["time"])).cli().await.succeeded();
        assert_eq!(report.json["snapshot"], times[1]["name"]);
        etcd.assert_holds(&first).await;

        let mut watch = etcd
            .client(0)
            .await
            .unwrap()
            .watch("live", Some(WatchOptions::new().with_start_revision(seen + 1)))
            .await
            .unwrap();
        let cancelled =
            eventually("the watch to end", async || watch.message().await.unwrap().filter(|it| it.canceled())).await;
        assert!(cancelled.compact_revision() > seen);
        assert!(etcd.put("after", id).await > seen);
    }
    etcd.lab.finish().await;
}

#[tokio::test]
async fn r20_a_member_that_is_ready_on_other_data_fails_the_proof() {
    let etcd = Etcd::start("r20", "guide", 3).await;
    let (lab, (_, damaged)) = (&etcd.lab, etcd.snapshot_and_damage().await);
    let (before, restore) = (etcd.setup().await, etcd.restore("back", ""));
    stop_in(&restore, "EtcdRestoreSnapshotApplied").await;

    // The ids and the log are the restore's, so the cluster forms and is healthy. Only the keys differ.
    let db = etcd.folder("etcd-data-etcd-2").await.join("member/snap/db");
    let mut bytes = std::fs::read(&db).unwrap();
    for at in (0..bytes.len() - 4).filter(|at| bytes[*at..].starts_with(b"good")).collect::<Vec<_>>() {
        bytes[at] = b'w';
    }
    std::fs::write(&db, bytes).unwrap();

    restore
        .cli()
        .await
        .failed("ProofFailed")
        .says("etcd-2 does not hold the restored keys: its key hash")
        .says("etcd-rollback");
    etcd.await_ready().await;
    assert_eq!(etcd.keys_of(2).await["changed"], "wood");
    assert_eq!(etcd.unclaimed().await, before.claims.values().map(|(volume, _)| volume.clone()).collect());

    lab.run("etcd-rollback", "").id("back").cli().await.succeeded();
    etcd.assert_holds(&damaged).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn members_that_join_after_a_compaction_are_compared_with_the_seed() {
    let etcd = Etcd::start("compacted", "config-map", 2).await;
    let (mut keys, _) = etcd.snapshot_and_damage().await;
    let restore = etcd.restore("back", "");
    stop_in(&restore, "EtcdRestoreSingleMemberHealthy").await;
    let revision = etcd.put("since", "1").await;
    keys.insert("since".into(), "1".into());
    etcd.ask(0, async |client| client.compact(revision, None).await).await;

    let report = restore.cli().await.succeeded();
    assert_eq!((&report.json["notes"], &report.json["keptVolumes"]), (&json!([]), &json!([])));
    etcd.assert_holds(&keys).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_failure_before_the_teardown_is_undone() {
    let etcd = Etcd::start("undone", "config-map", 1).await;
    let (lab, (good, damaged)) = (&etcd.lab, etcd.snapshot_and_damage().await);
    let (before, pods, proxy) = (etcd.setup().await, etcd.pod_uids().await, Proxy::to_api().await);
    let assert_untouched = async || {
        assert_eq!((&etcd.setup().await, &etcd.pod_uids().await), (&before, &pods));
        etcd.assert_holds(&damaged).await;
        etcd.assert_tidy(&Value::Null).await;
    };

    // No volume of the class can be had.
    proxy.rule(|call| {
        let mut claim = call.body.clone();
        claim["spec"]["storageClassName"] = "none".into();
        if call.is("POST", "/persistentvolumeclaims") { Fault::Rewrite(claim) } else { Fault::None }
    });
    let hurried = ops("back", "type: Restore, restore: {fullDBRepository: {name: backups}}").replace("4m", "8s");
    lab.run("etcd-restore", &hurried)
        .through(&proxy)
        .cli()
        .await
        .failed("StepTimedOut")
        .says("one of 1 spare volumes of 1Gi");
    assert_untouched().await;

    // The last moment: every volume is parked, and the StatefulSet is gone.
    let restore = etcd.restore("back", "").through(&proxy);
    proxy.once(Fault::Reject(422), |call| ends("EtcdRestorePetSetDeleted", call));
    restore.cli().await.failed("ApiRejected").says("is undone");
    assert_untouched().await;

    restore.cli().await.succeeded();
    etcd.assert_holds(&good).await;
    etcd.lab.finish().await;
}
