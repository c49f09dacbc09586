//! `etcd-restore` of a KubeDB Etcd: real etcd pods, and stand-ins for the three controllers.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::lab::etcd::{Etcd, ops};
use crate::lab::kills::{kill_in_every_step, stop_in};
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::run::Run;
use crate::lab::standins::{FAULT, KubeDb, pause_of};
use crate::lab::{eventually, text};

const SNAPSHOTS: &str = "snapshots.storage.kubestash.com";

/// Stores the database's keys as they are, as a successful full Snapshot but for what `change` does to it.
pub async fn stash(etcd: &Etcd, name: &str, hour: u32, change: impl Fn(&mut Value)) {
    let (mut stream, mut bytes) = (etcd.client(0).await.unwrap().snapshot().await.unwrap(), Vec::new());
    while let Some(message) = stream.message().await.unwrap() {
        bytes.extend(message.blob());
    }
    let metadata = json!({"name": name, "labels": {"stepback.dev/request": "not-part-of-the-setup"}});
    etcd.lab.apply_json(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "binaryData": {"db": BASE64_STANDARD.encode(bytes)}})).await;

    let dump = json!({"phase": "Succeeded", "resticStats": [{"summary": {"endTime": format!("2027-01-01T{hour:02}:30:00Z")}}]});
    let mut snapshot = json!({
        "apiVersion": "storage.kubestash.com/v1alpha1", "kind": "Snapshot", "metadata": {"name": name},
        "spec": {"repository": "etcd-full", "type": "FullBackup", "appRef": {"apiGroup": "kubedb.com", "kind": "Etcd", "name": "etcd"}},
        "status": {"phase": "Succeeded", "snapshotTime": format!("2027-01-01T{hour:02}:00:00Z"), "components": {"dump": dump}},
    });
    change(&mut snapshot);
    etcd.lab.apply_json(snapshot.clone()).await;
    etcd.lab.set_status(SNAPSHOTS, name, json!({"status": snapshot["status"]})).await;
}

pub fn from_kubestash(etcd: &Etcd, name: &str, more: &str) -> Run {
    let restore = format!(
        "type: Restore, restore: {{fullDBRepository: {{name: etcd-full}}, encryptionSecret: {{name: backup-key}}, {more}}}"
    );
    etcd.lab.run("etcd-restore", &ops(name, &restore))
}

/// Of the database, and of its two BackupConfigurations.
async fn pauses(etcd: &Etcd) -> Value {
    let paused = async |name| etcd.lab.get("backupconfigurations", name).await["spec"]["paused"].clone();
    json!([
        pause_of(&etcd.lab.get("etcds", "etcd").await),
        paused("etcd-archiver").await,
        paused("paused-by-hand").await
    ])
}

#[tokio::test]
async fn the_whole_procedure_from_kubestash_killed_in_every_step() {
    let kubedb = KubeDb::start("kubedb", 2).await;
    let (etcd, proxy) = (&kubedb.etcd, Proxy::to_api().await);
    etcd.put("changed", "good").await;
    let (keys, before) = (etcd.keys_of(0).await, etcd.setup().await);
    stash(etcd, "good", 1, |_| {}).await;
    etcd.damage().await;
    stash(etcd, "of-the-damage", 0, |_| {}).await;

    let check = async || {
        // A backup that ends while the restore runs.
        etcd.lab
            .set_status(
                SNAPSHOTS,
                "of-the-damage",
                json!({"status": {"components": null, "snapshotTime": "2027-01-01T09:00:00Z"}}),
            )
            .await;
        if etcd.lab.get("petsets", "etcd").await.is_null() {
            assert_eq!(pauses(etcd).await, json!(["True", true, true]));
        }
    };
    let report = kill_in_every_step(&from_kubestash(etcd, "back", ""), &proxy, check).await;

    let conditions = "Running EtcdRestoreVolumesParked EtcdRestoreLiveDataSaved EtcdRestorePetSetDeleted \
        EtcdRestoreMembersStopped EtcdRestoreMembersDiscarded--etcd-1 EtcdRestoreMembersDiscarded \
        EtcdRestoreSeedPVCWiped EtcdRestoreSessionCreated EtcdRestoreSnapshotApplied EtcdRestoreClusterStateSeeded \
        EtcdRestorePetSetRestored EtcdRestoreSingleMemberHealthy EtcdRestoreWorkloadSettled \
        EtcdRestoreVolumesInspected EtcdRestoreVolumesReclaimed RestoreEtcdSnapshot Successful";
    assert_eq!(report.steps().join(" "), conditions);
    let [session] = &proxy.landed("POST", "/restoresessions")[..] else { panic!("not one RestoreSession") };
    assert_eq!(session.body["metadata"]["name"], "back-snapshot-restorer");
    let params = &session.body["spec"]["addon"]["tasks"][0]["params"];
    assert_eq!((text(&params["dataDir"]), text(&params["skipHashCheck"])), ("/var/lib/etcd/data", "false"));
    let seed = &proxy.landed("POST", "/persistentvolumeclaims")[0].body;
    assert_eq!(seed["spec"], json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}));
    assert_eq!(
        seed["metadata"]["labels"],
        json!({"app": "etcd", "app.kubernetes.io/instance": "etcd", "tier": "database"})
    );
    assert_eq!(proxy.landed("POST", "/petsets")[0].body["spec"]["replicas"], 1);

    assert_eq!(pauses(etcd).await, json!([null, null, true]));
    etcd.await_ready().await;
    etcd.assert_holds(&keys).await;
    assert_eq!(etcd.setup().await.workload, before.workload);
    assert_eq!(
        report.json["keptVolumes"].as_array().unwrap().len(),
        etcd.size,
        "only KubeStash writes to its repository"
    );
    etcd.assert_tidy(&report.json["keptVolumes"]).await;
    etcd.lab.clone().finish().await;
}

#[tokio::test]
async fn only_a_full_and_successful_snapshot_of_this_database_is_chosen() {
    let kubedb = KubeDb::start("kubedb-choice", 1).await;
    let (etcd, lab) = (&kubedb.etcd, &kubedb.etcd.lab);
    let plan = async |more: &str| from_kubestash(etcd, "back", more).option("dry-run", "true").cli().await;
    stash(etcd, "failed", 5, |it| it["status"]["phase"] = "Failed".into()).await;
    stash(etcd, "incremental", 6, |it| it["spec"]["type"] = "IncrementalBackup".into()).await;
    stash(etcd, "of-another-database", 7, |it| it["spec"]["appRef"]["name"] = "other".into()).await;
    stash(etcd, "of-another-repository", 8, |it| it["spec"]["repository"] = "other".into()).await;
    plan("").await.refused("SnapshotNotFound").says("no successful full Snapshot of this database");
    plan("snapshot: failed").await.refused("SnapshotNotFound");

    stash(etcd, "one", 1, |_| {}).await;
    stash(etcd, "two", 2, |_| {}).await;
    for (more, chosen) in [
        ("", "two"),
        ("snapshot: one", "one"),
        ("recoveryTimestamp: 2027-01-01T02:29:59Z", "one"),
        ("recoveryTimestamp: 2027-01-01T03:30:00+01:00", "two"),
    ] {
        assert_eq!(plan(more).await.planned().json["snapshot"], chosen, "{more}");
    }
    assert_eq!(
        from_kubestash(etcd, "back", "").to("list").cli().await.succeeded().json["snapshots"].as_array().unwrap().len(),
        2
    );

    let keyless = ops("back", "type: Restore, restore: {fullDBRepository: {name: etcd-full}}");
    lab.run("etcd-restore", &keyless).cli().await.refused("RepositoryUnusable").says("is encrypted");
    lab.apply("{apiVersion: ops.kubedb.com/v1alpha1, kind: EtcdOpsRequest, metadata: {name: theirs}, spec: {databaseRef: {name: etcd}}}").await;
    lab.set_status("etcdopsrequests", "theirs", json!({"status": {"phase": "Progressing"}})).await;
    plan("").await.refused("TargetHeld").says("EtcdOpsRequest theirs");
    lab.patch("etcds", "etcd", json!({"spec": {"storageType": "Ephemeral"}})).await;
    plan("").await.refused("UnsupportedLayout").says("Durable");
    lab.clone().finish().await;
}

#[tokio::test]
async fn a_session_that_goes_wrong_starts_no_member_and_is_rolled_back() {
    let kubedb = KubeDb::start("kubedb-faults", 1).await;
    let etcd = &kubedb.etcd;
    etcd.put("live", "data").await;
    let (keys, before) = (etcd.keys_of(0).await, etcd.setup().await);

    for (fault, reason, cause) in [
        ("empty", "SnapshotUnusable", "no database"),
        ("misplaced", "SnapshotUnusable", "no database"),
        ("failed", "RestoreFailed", "wrong password"),
    ] {
        stash(etcd, fault, 1, |it| it["metadata"]["annotations"] = json!({FAULT: fault})).await;
        let restore = from_kubestash(etcd, fault, &format!("snapshot: {fault}"));
        restore.cli().await.failed(reason).says(cause).says("etcd-rollback");
        assert_eq!((etcd.pod_uids().await, pauses(etcd).await), (vec![], json!(["True", true, true])));

        restore.to("etcd-rollback").job().await.succeeded();
        etcd.assert_holds(&keys).await;
        assert_eq!((etcd.setup().await, pauses(etcd).await), (before.clone(), json!([null, null, true])));
        etcd.assert_tidy(&Value::Null).await;
    }
    etcd.lab.clone().finish().await;
}

#[tokio::test]
async fn from_s3_it_waits_for_a_running_backup_and_pauses_again_when_kubedb_drops_the_pause() {
    let kubedb = KubeDb::start("kubedb-s3", 1).await;
    let (etcd, lab) = (&kubedb.etcd, &kubedb.etcd.lab);
    let (keys, _) = etcd.snapshot_and_damage().await;
    let restore = etcd.restore("back", "");
    lab.apply("{apiVersion: core.kubestash.com/v1alpha1, kind: BackupSession, metadata: {name: busy}, spec: {invoker: {kind: BackupConfiguration, name: etcd-archiver}}}").await;
    let waits = async || {
        restore.to("status").cli().await.json.to_string().contains("waiting for the BackupSession busy").then_some(())
    };
    let end_it = async {
        eventually("the restore to wait for the backup", waits).await;
        lab.set_status("backupsessions", "busy", json!({"status": {"phase": "Succeeded"}})).await;
    };
    tokio::join!(stop_in(&restore, "EtcdRestoreVolumesParked"), end_it);

    lab.set_status("etcds", "etcd", json!({"status": {"conditions": []}})).await;
    let proxy = Proxy::to_api().await;
    proxy.once(Fault::Hold, |call| call.is("DELETE", "/petsets/"));
    let process = restore.clone().through(&proxy).spawn();
    proxy.await_held().await;
    assert_eq!(pauses(etcd).await[0], "True");
    process.signal("TERM").await;
    process.finish().await.interrupted("Terminated");

    restore.job().await.succeeded();
    etcd.assert_holds(&keys).await;
    assert_eq!(pauses(etcd).await, json!([null, null, true]));

    // A pause that someone else has set stays.
    let by_hand = json!({"type": "Paused", "status": "True", "lastTransitionTime": "2027-01-01T00:00:00Z"});
    lab.set_status("etcds", "etcd", json!({"status": {"conditions": [by_hand]}})).await;
    etcd.restore("again", "").cli().await.succeeded();
    assert_eq!(pauses(etcd).await, json!(["True", null, true]));
    lab.clone().finish().await;
}
