//! Every command, on inputs of odd shapes and on ten times as much. These have no peer, and each runs once.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::etcd::fill;
use crate::lab::Lab;
use crate::lab::etcd::{Etcd, ops};
use crate::lab::shop::{definition, vrg};
use crate::lab::standins::KubeDb;
use crate::race::noise;
use crate::ways::{self, Request, Way};

pub const HEAD: &str = "| Input | Command | CLI | Its memory | Job | Argo step |\n|---|---|---|---|---|---|";
const SNAPSHOT: &str = "type: Snapshot, snapshot: {repository: {name: backups}}";
const RESTORE: &str = "type: Restore, restore: {fullDBRepository: {name: backups}, keepOldVolumes: true}";

/// For each command, in the order in which they first ran, its cells.
#[derive(Default)]
struct Rows(Vec<(String, BTreeMap<usize, String>)>);

impl Rows {
    /// The requests of one way share an id, as a restore and its rollback must.
    async fn time(&mut self, way: Way, lab: &Lab, command: &str, document: &str) -> Option<Value> {
        let operation = command.trim_end_matches(" --dry-run");
        let lap = way
            .run(Request { lab, operation, document, id: format!("{way:?}"), is_dry_run: operation != command })
            .await;
        if self.0.iter().all(|(known, _)| known != command) {
            self.0.push((command.into(), BTreeMap::new()));
        }
        let cells = &mut self.0.iter_mut().find(|(known, _)| known == command).unwrap().1;
        cells.insert([0, 2, 3][way as usize], format!("{:.2} s", lap.time.as_secs_f64()));
        cells.extend(lap.peak_kib.map(|kib| (1, format!("{} MiB", kib / 1024))));
        lap.peak_kib.map(|_| lap.report())
    }

    fn print(self, input: &str) {
        for (command, cells) in self.0 {
            println!(
                "| {input} | `{command}` | {} |",
                (0..4).map(|column| cells.get(&column).map_or("", String::as_str)).join(" | ")
            );
        }
    }
}

fn config_map(number: usize, bytes: usize) -> Value {
    let metadata = json!({"name": format!("o{number}"), "labels": {"part": number.to_string()}});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"it": hex::encode(noise(bytes / 2))}})
}

pub async fn sets() {
    for scale in [1, 10] {
        let lab = Lab::new("groups").await;
        let groups =
            (0..5 * scale).map(|it| format!("{{name: g{it}, includedResources: [cm], labelSelector: {{part: {it}}}}}"));
        let objects = (0..5 * scale).map(|number| config_map(number, 100)).collect();
        ways::admit_argo(&lab).await;
        of_sets(lab, &format!("{} groups", 5 * scale), &groups.format(",").to_string(), objects, ways::ALL).await;

        let objects = (0..10 * scale).map(|number| config_map(number, 1_000_000)).collect();
        let (input, group) = (format!("{} objects of 1 MB", 10 * scale), "{name: all, includedResources: [cm]}");
        of_sets(Lab::new("huge").await, &input, group, objects, &[Way::Cli]).await;
    }
    for count in [20, 200] {
        let (lab, mut objects) = (Lab::new("types").await, Vec::new());
        for number in 0..count {
            lab.apply(&definition(&format!("Of{count}N{number}"), "NAMESPACE.example")).await;
            let (version, kind) = (format!("{}.example/v1alpha1", lab.namespace), format!("Of{count}N{number}"));
            objects.push(json!({"apiVersion": version, "kind": kind, "metadata": {"name": "it"}}));
        }
        let mut lab = lab;
        lab.own_velero(None, crate::lab::S3).await;
        let group = format!("{{name: all, includedResources: ['*.{}.example']}}", lab.namespace);
        of_sets(lab, &format!("{count} CRDs"), &group, objects, &[Way::Cli]).await;
    }
}

async fn of_sets(lab: Lab, input: &str, groups: &str, objects: Vec<Value>, ways: &[Way]) {
    let (document, mut rows) = (vrg(&format!("captureOrder: [{groups}]")), Rows::default());
    stream::iter(objects.clone()).for_each_concurrent(8, async |object| drop(lab.apply_json(object).await)).await;
    for &way in ways {
        for command in ["validate", "capture --dry-run", "capture", "status", "verify", "recover --dry-run"] {
            rows.time(way, &lab, command, &document).await;
        }
        for object in &objects {
            lab.delete(&format!("{}s", crate::lab::text(&object["kind"]).to_lowercase()), crate::lab::name(object))
                .await;
        }
        if let Some(report) = rows.time(way, &lab, "recover", &document).await {
            let created = report["accounting"].as_array().unwrap().iter().map(|step| step["created"].as_u64().unwrap());
            assert_eq!(created.sum::<u64>(), objects.len() as u64);
        }
    }
    rows.print(input);
    lab.finish().await;
}

/// One real set and one real snapshot, each stored many times over.
pub async fn lists() {
    let etcd = Etcd::start("lists", "guide", 1).await;
    let lab = &etcd.lab;
    ways::admit_argo(lab).await;
    for (what, bucket, document, operation) in
        [("sets", "velero", vrg("{}"), "capture"), ("snapshots", "etcd", ops("it", SNAPSHOT), "etcd-snapshot")]
    {
        lab.run(operation, &document).cli().await.succeeded();
        let key =
            if what == "sets" { lab.manifests().await } else { lab.keys(bucket, &lab.namespace).await }.pop().unwrap();
        let ((folder, file), bytes) = (key.rsplit_once('/').unwrap(), lab.download(bucket, &key).await);
        for count in [100, 1000] {
            let copy = async |number| lab.upload(bucket, &format!("{folder}/{number}-{file}"), bytes.clone()).await;
            stream::iter(1..count).for_each_concurrent(8, copy).await;
            let mut rows = Rows::default();
            for &way in ways::ALL {
                let report = rows.time(way, lab, "list", &document).await;
                assert!(report.is_none_or(|report| report[what].as_array().unwrap().len() == count));
            }
            rows.print(&format!("{count} {what}"));
        }
    }
    etcd.lab.finish().await;
}

pub async fn databases() {
    for scale in [1, 10] {
        let etcd = Etcd::start("tiny", "config-map", 3).await;
        let input = format!("{} keys of 10 bytes, 3 members, regrown", 100_000 * scale);
        of_database(&etcd, &input, (100_000 * scale, 10), if scale == 1 { ways::ALL } else { &[Way::Cli] }).await;
        let etcd = Etcd::start("large", "guide", 3).await;
        of_database(
            &etcd,
            &format!("{} keys of 1 MB, 3 members at once", 20 * scale),
            (20 * scale, 1_000_000),
            &[Way::Cli],
        )
        .await;
    }
    let kubedb = KubeDb::start("kubedb", 3).await;
    of_database(&kubedb.etcd, "1000 keys, KubeDB, until its seed serves", (1000, 100), &[Way::Cli]).await;
}

async fn of_database(etcd: &Etcd, input: &str, (keys, bytes): (usize, usize), ways: &[Way]) {
    let (lab, mut rows) = (&etcd.lab, Rows::default());
    ways::admit_argo(lab).await;
    fill(etcd, keys, bytes).await;
    for &way in ways {
        for command in ["etcd-snapshot --dry-run", "etcd-snapshot"] {
            rows.time(way, lab, command, &ops("it", SNAPSHOT)).await;
        }
        for command in ["etcd-restore --dry-run", "etcd-restore", "etcd-rollback --dry-run", "etcd-rollback", "release"]
        {
            let report = rows.time(way, lab, command, &ops("it", RESTORE)).await;
            assert!(report.is_none_or(|report| report["keys"].is_null() || report["keys"] == keys));
            etcd.await_ready().await;
        }
    }
    rows.print(input);
    lab.clone().finish().await;
}
