//! stepback's promises, checked from outside: in the cluster, on the disks, in the bucket and in the proxies' logs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use itertools::Itertools;
use regex::Regex;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::scene::{Reference, Scene};
use crate::lab::proxy::Call;
use crate::lab::run::{Report, Run};
use crate::lab::{name, text};

type Verdict = Result<(), String>;
/// A line for each thing that exists, with all that differs between two namespaces masked.
type State = Vec<String>;

/// For controllers to finish what a run has left to them.
const TO_SETTLE: Duration = Duration::from_secs(120);

fn ensure(holds: bool, otherwise: impl Into<String>) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// What must hold wherever a run is killed.
pub async fn moment(scene: &Scene) -> Verdict {
    let Some(database) = &scene.database else { return sets_are_whole(scene).await };
    if ["etcd-snapshot", "delete"].contains(&&*scene.run.operation) {
        return snapshots_are_whole(scene).await;
    }
    let mut is_old_safe = true;
    for volume in &scene.old_volumes {
        is_old_safe &= is_safe(scene, volume).await;
    }
    let is_new_proven = async || {
        let records = scene.lab.select("configmaps", "stepback.dev/operation=etcd-restore").await;
        let proven = |record: &Value| choices(record)["proven"].as_array().map_or(0, Vec::len);
        records.iter().any(|record| proven(record) == database.etcd.size)
            && database.etcd.keys_of(0).await == database.good
    };
    let may_let_go = scene.run.operation != "etcd-rollback";
    ensure(is_old_safe || (may_let_go && is_new_proven().await), "neither the old data nor proven new data is safe")
}

/// It has a database, and nothing is about to reclaim it.
async fn is_safe(scene: &Scene, volume: &str) -> bool {
    let spec = &scene.lab.get("persistentvolumes", volume).await["spec"];
    let Some(folder) = spec["local"]["path"].as_str().map(std::path::Path::new) else { return false };
    let claim = scene.lab.get("persistentvolumeclaims", text(&spec["claimRef"]["name"])).await;
    let is_claimed = claim["spec"]["volumeName"] == volume && claim["metadata"]["deletionTimestamp"].is_null();
    let has_database = ["member/snap/db", "data/member/snap/db"].iter().any(|path| folder.join(path).exists());
    has_database && (is_claimed || spec["persistentVolumeReclaimPolicy"] == "Retain")
}

async fn sets_are_whole(scene: &Scene) -> Verdict {
    let (lab, manifests) = (&scene.lab, scene.lab.manifests().await);
    let stored = lab.keys("velero", &format!("{}/backups/", lab.prefix)).await;
    for key in &manifests {
        let manifest: Value = serde_json::from_slice(&lab.download("velero", key).await).unwrap();
        for backup in manifest["groups"].as_array().unwrap().iter().chain([&manifest["foundation"]]) {
            for file in backup["files"].as_array().unwrap() {
                let path = format!("{}/backups/{}/{}", lab.prefix, text(&backup["name"]), text(&file["name"]));
                ensure(stored.contains(&path), format!("{key} is listed, but {path} is gone"))?;
            }
        }
    }
    let latest = scene.run.to("verify").option("set", "latest").cli().await;
    ensure(latest.code == 0, format!("a set is listed, but latest is not whole: {}", latest.log))
}

async fn snapshots_are_whole(scene: &Scene) -> Verdict {
    let stored = scene.lab.keys("etcd", &scene.lab.namespace).await;
    let published = stored.iter().filter_map(|key| key.strip_suffix(".stepback.json")).collect_vec();
    for key in &published {
        ensure(stored.iter().any(|stored| stored == key), format!("{key} is listed, but gone"))?;
        let bytes = scene.lab.download("etcd", key).await;
        let (database, trailer) = bytes.split_at(bytes.len() - 32);
        ensure(Sha256::digest(database)[..] == *trailer, format!("{key} is listed, but damaged"))?;
    }
    ensure(!published.is_empty(), "no snapshot is left")
}

/// What must hold once the request has finished.
pub async fn end(scene: &Scene, report: &Report, reference: &Reference) -> Verdict {
    ensure(report.code == 0, &report.log)?;
    moment(scene).await?;
    history(scene, &reference.scene)?;
    let facts = |report: &Report| ["accounting", "objects", "keys"].map(|fact| report.json[fact].clone());
    ensure(facts(report) == facts(&reference.report), format!("{} is not {}", report.json, reference.report.json))?;
    settles(async || (state(scene).await, state(&reference.scene).await)).await
}

/// Rolls the restore back from wherever it stands, which must leave the old keys on a cluster that is as it was.
pub async fn rollback(scene: &Scene, restore: &Run, before: &State) -> Verdict {
    let database = scene.database.as_ref().unwrap();
    let report = restore.to("etcd-rollback").cli().await;
    ensure(report.code == 0 || report.json["reason"] == "RequestNotFound", &report.log)?;
    database.etcd.await_ready().await;
    database.etcd.assert_holds(&database.damaged).await;
    restore.to("release").cli().await;
    settles(async || (lasting_state(scene).await, before.clone())).await
}

/// Without what tells of requests that have ended: their records, notes, saved snapshots and marks on claims.
pub async fn lasting_state(scene: &Scene) -> State {
    static MARKS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r" stepback.dev/(request|restores)=\S+").unwrap());
    let is_history =
        |line: &String| (line.starts_with("record ") && !line.ends_with("holding")) || line.ends_with(".restore.json");
    let mut lines = state(scene).await.into_iter().filter(|line| !is_history(line)).collect_vec();
    // Each published snapshot after the first is one that a restore has saved. An unpublished one is a leftover.
    for metadata in lines.iter().filter(|line| line.ends_with(".db.stepback.json")).skip(1).cloned().collect_vec() {
        for file in [&metadata, metadata.trim_end_matches(".stepback.json")] {
            lines.remove(lines.iter().position(|line| line == file).expect("a snapshot is listed, but gone"));
        }
    }
    lines.iter().map(|line| MARKS.replace_all(line, "").into_owned()).sorted().collect()
}

async fn settles(states: impl AsyncFn() -> (State, State)) -> Verdict {
    let started = Instant::now();
    loop {
        let (found, expected) = states().await;
        if found == expected {
            return Ok(());
        }
        let only_in = |one: &State, other: &State| {
            let count = |state: &State, line: &String| state.iter().filter(|it| *it == line).count();
            one.iter().filter(|line| count(one, line) > count(other, line)).join("\n  ")
        };
        let (surplus, lacking) = (only_in(&found, &expected), only_in(&expected, &found));
        ensure(started.elapsed() < TO_SETTLE, format!("it has left\n  {surplus}\nand not\n  {lacking}"))?;
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

fn choices(record: &Value) -> Value {
    serde_json::from_str(text(&record["data"]["choices.json"])).unwrap()
}

/// No step runs again once it is recorded as done, no choice is made again, and nothing more is destroyed.
fn history(scene: &Scene, reference: &Scene) -> Verdict {
    let (mut done, records) = (BTreeSet::new(), saved_records(scene));
    for record in &records {
        let steps: Vec<Value> =
            serde_json::from_str(text(&record["metadata"]["annotations"]["stepback.dev/steps"])).unwrap();
        for step in steps {
            ensure(
                step["state"] == "Done" || !done.contains(text(&step["id"])),
                format!("{} has run again", step["id"]),
            )?;
            done.extend((step["state"] == "Done").then(|| text(&step["id"]).to_owned()));
        }
    }
    // What an undisturbed run changes too is bookkeeping.
    let remade = &changed_choices(&records) - &changed_choices(&saved_records(reference));
    ensure(remade.is_empty(), format!("the choice {remade:?} has been made again"))?;

    let destroyed = |scene: &Scene| {
        let is_theirs = |call: &Call| !call.path.contains("/stepback-") && !call.path.contains("/velero/");
        let deletes = scene.api.landed("DELETE", "").into_iter().filter(is_theirs);
        deletes.map(|call| call.body["preconditions"]["uid"].to_string()).unique().count()
    };
    ensure(destroyed(scene) <= destroyed(reference), "it has deleted more than an undisturbed run does")
}

fn saved_records(scene: &Scene) -> Vec<Value> {
    let is_it = |call: &Call| call.body["metadata"]["annotations"]["stepback.dev/operation"] == *scene.run.operation;
    scene.api.calls().into_iter().filter(|call| call.has_landed() && is_it(call)).map(|call| call.body).collect()
}

/// The paths of the values that were set, and then were something else.
fn changed_choices(records: &[Value]) -> BTreeSet<String> {
    fn compare(path: String, before: &Value, after: &Value, changed: &mut BTreeSet<String>) {
        match before {
            Value::Null => {}
            Value::Object(fields) => fields.iter().for_each(|(key, field)| {
                compare(format!("{path}.{}", key.trim_matches(char::is_numeric)), field, &after[key], changed)
            }),
            Value::Array(items) if items.iter().all(|item| after.as_array().is_some_and(|now| now.contains(item))) => {}
            _ => changed.extend((before != after).then_some(path)),
        }
    }
    let mut changed = BTreeSet::new();
    records
        .iter()
        .map(choices)
        .tuple_windows()
        .for_each(|(before, after)| compare(String::new(), &before, &after, &mut changed));
    changed
}

async fn state(scene: &Scene) -> State {
    let (lab, mut lines) = (&scene.lab, Vec::new());
    let mut resources = vec![
        "pods",
        "persistentvolumeclaims",
        "secrets",
        "configmaps",
        "services",
        "leases",
        "deployments",
        "statefulsets",
        "kustomizations",
    ];
    if scene.database.as_ref().is_some_and(|database| database.etcd.service != "etcd") {
        resources.extend(["petsets", "etcds", "backupconfigurations"]);
    }
    for resource in resources {
        lines.extend(lab.list(resource).await.iter().map(|object| describe(resource, object)));
    }
    let is_ours = |object: &&Value| object.to_string().contains(&lab.namespace);
    for resource in
        ["backups", "deletebackuprequests", "configmaps", "leases"].into_iter().filter(|_| scene.database.is_none())
    {
        lines.extend(scene.home().list(resource).await.iter().filter(is_ours).map(|object| describe(resource, object)));
    }
    for volume in lab.list("persistentvolumes").await.iter().filter(is_ours) {
        let parked = &volume["metadata"]["annotations"]["stepback.dev/reclaim-policy"];
        lines.push(format!(
            "volume {} {} {parked}",
            volume["status"]["phase"], volume["spec"]["persistentVolumeReclaimPolicy"]
        ));
    }

    let bucket = if scene.database.is_some() { "etcd" } else { "velero" };
    let files = lab.keys(bucket, &format!("{}/", lab.namespace)).await;
    lines.extend(files.into_iter().filter(|key| !key.starts_with(&format!("{}/restores/", lab.namespace))));
    // MinIO lists the uploads of one key at a time.
    for path in scene.s3.calls().iter().filter(|call| call.query.contains("uploads")).map(|call| &call.path).unique() {
        let Some(key) = path.strip_prefix("/etcd/").filter(|key| !key.is_empty()) else { continue };
        let uploads = lab.s3.list_multipart_uploads().bucket("etcd").prefix(key).send().await.unwrap();
        lines.extend(uploads.uploads().iter().map(|_| format!("an upload to {key}")));
    }
    if let Some(database) = &scene.database {
        for index in 0..database.etcd.size {
            lines.push(format!("member {index} has {:?}", database.etcd.keys_of(index).await));
        }
    }

    static VARYING: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\d{4}-\d\d-\d\dT[\d:.]+Z|\d{8}T\d{6}Z|[0-9a-f]{8}[0-9a-f-]*|\d+\.\d+\.\d+\.\d+").unwrap()
    });
    lines
        .iter()
        .map(|line| VARYING.replace_all(&line.replace(&lab.namespace, "NAMESPACE"), "#").into_owned())
        .sorted()
        .collect()
}

/// A busy Velero may run a finished Backup again. It then meets its own files, leaves them alone, and fails the Backup.
fn phase_of(backup: &Value) -> &str {
    let status = &backup["status"];
    let is_run_twice =
        status["failureReason"].as_str().is_some_and(|why| why.contains("already exists in object storage"));
    match status["phase"].as_str().unwrap_or("New") {
        "Failed" if is_run_twice => "Completed",
        phase => phase,
    }
}

fn describe(resource: &str, object: &Value) -> String {
    let metadata = &object["metadata"];
    let of_record = |key: &str| &metadata["annotations"][format!("stepback.dev/{key}")];
    let owners = metadata["ownerReferences"].as_array().into_iter().flatten().map(|owner| &owner["kind"]).join(" ");
    let managers = metadata["managedFields"].as_array().into_iter().flatten();
    let appliers = managers.filter(|it| it["operation"] == "Apply").map(|it| &it["manager"]).join(" ");
    let pairs = |field: &str| {
        let pairs: BTreeMap<&String, &Value> = metadata[field].as_object().into_iter().flatten().collect();
        let is_telling = |key: &str| {
            !["deployment.kubernetes.io/", "pv.kubernetes.io/", "volume."].iter().any(|start| key.starts_with(start))
        };
        pairs
            .iter()
            .filter(|(key, _)| is_telling(key))
            .map(|(key, value)| format!(" {key}={}", text(value).replace(' ', "_")))
            .join("")
    };
    match resource {
        _ if of_record("phase").is_string() => {
            let hold = if metadata["labels"]["stepback.dev/holds-target"].is_null() { "" } else { " holding" };
            format!("record {} {} {}{hold}", of_record("operation"), of_record("request-id"), of_record("phase"))
        }
        "pods" => format!("pod {} of {owners}", if owners.contains("ReplicaSet") { "" } else { name(object) }),
        "backups" => format!("backup {} {}", name(object), phase_of(object)),
        // They hold a port and a snapshot, which differ.
        _ if ["backups", "good"].contains(&name(object)) => format!("{resource} {}", name(object)),
        "persistentvolumeclaims" => {
            format!("claim {} of {owners}{}{}", name(object), pairs("labels"), pairs("annotations"))
        }
        _ => {
            let content = json!([object["spec"], object["data"], crate::lab::standins::pause_of(object)]);
            format!(
                "{resource} {} of {owners} by {appliers}{}{} {content}",
                name(object),
                pairs("labels"),
                pairs("annotations")
            )
        }
    }
}
