//! Snapshots and restores of 1 GB, against etcd's own tools.

use std::time::{Duration, Instant};

use etcd_client::{GetOptions, Txn, TxnOp};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use stepback::engine::Meter;
use stepback::etcd::datadir::{self, Order, Paths, Peer};
use stepback::s3::{Address, Bucket, Endpoint, Settings};

use crate::lab::etcd::{Etcd, add_flag, ops};
use crate::lab::{S3, eventually, text};
use crate::race::{CURL, Lap, Race, noise, stepback, timed};
use crate::relay;

/// The word that has this program do a helper pod's work, so that its memory can be measured.
pub const STAGE: &str = "stage";
const KEYS: usize = 500_000;

pub async fn stage(endpoint: &str, key: &str, folder: &str) {
    let endpoint = Endpoint { url: Some(endpoint.into()), path_style: true, ..Endpoint::from_env() };
    let bucket = Bucket::open(Address::new("etcd", ""), endpoint, Settings::default()).await.unwrap();
    let peers = vec![Peer { name: "a".into(), urls: vec!["http://a:2380".into()] }];
    let order = Order { paths: Paths { data: folder.into(), wal: None }, token: "t".into(), peers, ..Order::default() };
    let download = bucket.download(&bucket.head(key).await.unwrap().unwrap());
    let findings = download.read(&Meter::default(), move |source| Ok(datadir::stage(source, &order))).await;
    assert_eq!(findings.unwrap().unwrap().unwrap().keys, KEYS as u64);
}

async fn roomy(name: &str, size: usize) -> Etcd {
    let room = |workload: &mut Value| {
        workload["spec"]["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"] = "20Gi".into();
        add_flag(workload, "--quota-backend-bytes=12000000000");
    };
    Etcd::start_with(name, "guide", size, "3.6", room).await
}

pub async fn fill(etcd: &Etcd, keys: usize, bytes: usize) {
    let (client, at_once) = (etcd.client(0).await.unwrap(), (1_000_000 / bytes).min(125));
    let put = async |first: usize| {
        let puts =
            (first..keys.min(first + at_once)).map(|number| TxnOp::put(format!("/key/{number}"), noise(bytes), None));
        let all = Txn::new().and_then(Vec::from_iter(puts));
        eventually("etcd to take keys", async || client.clone().txn(all.clone()).await.ok()).await;
    };
    stream::iter((0..keys).step_by(at_once)).for_each_concurrent(8, put).await;
}

/// Only for its memory.
pub async fn eight_gigabytes() {
    let (etcd, scratch) = (roomy("eight", 1).await, tempfile::tempdir().unwrap());
    fill(&etcd, KEYS, 16_000).await;
    let snapshot = stepback(
        &etcd.lab,
        "etcd-snapshot",
        &ops("nightly", "type: Snapshot, snapshot: {repository: {name: backups}}"),
    )
    .await;
    assert!(snapshot.report()["bytes"].as_u64() > Some(8_000_000_000));
    let key = format!("{}/{}", etcd.lab.namespace, text(&snapshot.report()["snapshot"]));
    snapshot.print("`etcd-snapshot`, 8 GB");
    etcd.lab.clone().finish().await;
    let program = std::env::current_exe().unwrap();
    let stage = timed(&format!("{} {STAGE} {S3} {key} {}", program.display(), scratch.path().display())).await;
    stage.print("8 GB from S3 to a bootable directory");
    etcd.lab.s3.delete_object().bucket("etcd").key(key).send().await.unwrap();
}

pub async fn gigabyte() {
    let etcd = &roomy("gigabyte", 1).await;
    let lab = &etcd.lab;
    fill(etcd, KEYS, 1900).await;

    let (scratch, address) = (tempfile::tempdir().unwrap(), &etcd.address(0).await.unwrap());
    let (folder, tools) =
        (&scratch.path().display(), &format!("PATH={}/etcd-3.6:$PATH", std::env::var("LAB_BIN").unwrap()));
    let document = &ops("nightly", "type: Snapshot, snapshot: {repository: {name: backups}, keep: 1}");
    let peers_key = &format!("{}/peer.db", lab.namespace);
    for (place, endpoint) in [(", distant S3", relay::start().await.as_str()), ("", S3)] {
        lab.patch("secrets", "backups", json!({"stringData": {"AWS_ENDPOINT_URL": endpoint}})).await;
        let save = format!(
            "{tools}; etcdctl --endpoints {address} snapshot save {folder}/db; etcdutl snapshot status {folder}/db"
        );
        Race::new(format!("`etcd-snapshot`, 1 GB{place}"))
            .with("stepback", async |_| stepback(lab, "etcd-snapshot", document).await)
            .with("`etcdctl snapshot save`, `etcdutl snapshot status` and `curl`", async |_| {
                timed(&format!("{save}; {CURL} -T {folder}/db {endpoint}/etcd/{peers_key}")).await
            })
            .with("`curl` alone, of the saved file", async |_| {
                timed(&format!("{CURL} -T {folder}/db {endpoint}/etcd/{peers_key}")).await
            })
            .run()
            .await;

        let on_clean_disk = async |script: String| {
            timed(&format!("rm -rf {folder}/*; sync")).await;
            timed(&script).await
        };
        let restore = format!(
            "etcdutl snapshot restore {folder}/db --data-dir {folder}/data --bump-revision 1000000000 --mark-compacted"
        );
        let program = std::env::current_exe().unwrap();
        Race::new(format!("1 GB from S3 to a bootable directory{place}"))
            .with("stepback", async |_| {
                on_clean_disk(format!("{} {STAGE} {endpoint} {peers_key} {folder}/data", program.display())).await
            })
            .with("`curl` and `etcdutl`", async |_| {
                on_clean_disk(format!("{tools}; {CURL} -o {folder}/db {endpoint}/etcd/{peers_key}; {restore}")).await
            })
            .with("`curl` and `sync` alone", async |_| {
                on_clean_disk(format!("{CURL} -o {folder}/db {endpoint}/etcd/{peers_key}; sync {folder}/db")).await
            })
            .run()
            .await;
    }
    lab.clone().finish().await;
}

pub async fn downtimes() {
    let (one, three) = &tokio::join!(roomy("one", 1), roomy("three", 3));
    fill(one, KEYS, 1900).await;
    let snapshot = format!("snapshot: {}", text(&one.snapshot().cli().await.succeeded().json["snapshot"]));
    three.lab.patch("secrets", "backups", json!({"data": one.lab.get("secrets", "backups").await["data"]})).await;
    one.lab.clone().finish().await;
    let restore = async |name: &str| {
        let report = three.restore(name, &snapshot).job().await.succeeded();
        let count = three
            .ask(2, async |client| client.get("/key/", Some(GetOptions::new().with_prefix().with_count_only())).await);
        assert_eq!(count.await.count(), KEYS as i64, "{}", text(&report.json["message"]));
        if std::env::var_os("VERBOSE").is_some() {
            eprintln!("{}", report.log);
        }
    };
    restore("fill").await;
    let restart = async || {
        timed(&format!("kubectl -n {} delete pods -l app=etcd", three.lab.namespace)).await;
        three.await_ready().await;
    };
    Race::new("Write downtime, three members of 1 GB")
        .with("stepback, as a Job", async |round| downtime(three, restore(&format!("again-{round}"))).await)
        .with("Restarting the three pods", async |_| downtime(three, restart()).await)
        .run()
        .await;
    three.lab.clone().finish().await;
}

/// The longest time between two writes that are acknowledged, by any member, around `work`.
async fn downtime(etcd: &Etcd, work: impl Future<Output = ()>) -> Lap {
    let write = async || {
        let to_member = async |index| etcd.client(index).await.ok_or(())?.put("/probe", "", None).await.map_err(drop);
        while !matches!(
            tokio::time::timeout(
                Duration::from_millis(500),
                futures::future::select_ok((0..etcd.size).map(|index| Box::pin(to_member(index))))
            )
            .await,
            Ok(Ok(_))
        ) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let (mut work, mut is_over, mut longest) = (std::pin::pin!(work), false, Duration::ZERO);
    while !is_over {
        let (start, mut next) = (
            Instant::now(),
            std::pin::pin!(async {
                tokio::time::sleep(Duration::from_millis(100)).await;
                write().await;
            }),
        );
        tokio::select! {
            () = &mut next => {}
            () = &mut work => {
                is_over = true;
                next.await;
            }
        }
        longest = longest.max(start.elapsed());
    }
    Lap::of(longest)
}
