//! Our data directories against `etcdutl`'s, each booted by the real servers.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use etcd_client::{Client, CompactionOptions, GetOptions, MemberAddOptions, PutOptions, Txn, TxnOp};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use sha2::{Digest, Sha256};
use stepback::etcd::datadir::{self, Findings, Login, Order, Paths, Peer};
use stepback::failure::Reason;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::lab::{eventually, free_port, sh};

const VERSIONS: [&str; 3] = ["3.5", "3.6", "3.7"];
const TOKEN: &str = "token";

fn tool(version: &str, name: &str) -> Command {
    Command::new(PathBuf::from(std::env::var("LAB_BIN").unwrap()).join(format!("etcd-{version}/{name}")))
}

fn peer(name: &str) -> Peer {
    Peer { name: name.into(), urls: vec![format!("http://127.0.0.1:{}", free_port())] }
}

pub struct Server {
    version: String,
    peer: Peer,
    url: String,
    folder: TempDir,
    process: Child,
}

impl Server {
    pub async fn fresh(version: &str) -> Self {
        Self::boot(version, tempfile::tempdir().unwrap(), peer("old"), &[]).await
    }

    /// With `others`, it joins them.
    async fn boot(version: &str, folder: TempDir, peer: Peer, others: &[&Peer]) -> Self {
        let url = format!("http://127.0.0.1:{}", free_port());
        let cluster =
            others.iter().chain([&&peer]).map(|it| format!("{}={}", it.name, it.urls[0])).collect::<Vec<_>>().join(",");
        let flags = format!(
            "--name {} --data-dir data --listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url} --listen-client-urls {url} \
             --advertise-client-urls {url} --initial-cluster {cluster} --initial-cluster-state {} --unsafe-no-fsync \
             --max-request-bytes 10000000 --bcrypt-cost 4 --log-outputs log",
            peer.name,
            if others.is_empty() { "new" } else { "existing" },
            peer_url = peer.urls[0],
        );
        let process = tool(version, "etcd")
            .args(flags.split_whitespace())
            .current_dir(&folder)
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn();
        let mut server = Self { version: version.into(), peer, url, folder, process: process.unwrap() };
        // Until its cluster's version is decided, it would store none.
        let has_version =
            |log: &str| others.len() == 1 || log.contains("cluster version") || log.contains("cluster-version");
        eventually("etcd to serve", async || {
            let log = std::fs::read_to_string(server.folder.path().join("log")).unwrap_or_default();
            assert!(server.process.try_wait().unwrap().is_none(), "etcd {version} has exited: {log}");
            (log.contains("ready to serve client requests") && has_version(&log)).then_some(())
        })
        .await;
        server
    }

    pub async fn client(&self) -> Client {
        Client::connect([&self.url], None).await.unwrap()
    }

    pub async fn snapshot(&self) -> Vec<u8> {
        let (mut stream, mut bytes) = (self.client().await.snapshot().await.unwrap(), Vec::new());
        while let Some(message) = stream.message().await.unwrap() {
            bytes.extend(message.blob());
        }
        bytes
    }

    async fn restart(mut self) -> Self {
        self.process.kill().await.unwrap();
        std::fs::remove_file(self.folder.path().join("log")).unwrap();
        Self::boot(&self.version, self.folder, self.peer, &[]).await
    }
}

pub async fn snapshot_with(version: &str, value: &[u8]) -> Vec<u8> {
    let server = Server::fresh(version).await;
    server.client().await.put("key", value, None).await.unwrap();
    server.snapshot().await
}

/// As the real programs pack it.
pub async fn packed(format: &str, snapshot: &[u8]) -> Vec<u8> {
    let script = match format {
        "gzip" => "gzip <db >out",
        "zstd" => "zstd -q <db >out",
        "zlib" => "pigz -z <db >out",
        // Through a pipe, so that the size comes after the data, as from Go's zip writer.
        "zip" => "zip -q - db | cat >out",
        _ => "mkdir backup && echo notes >backup/README && mv db backup && tar --sort=name -czf out backup",
    };
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("db"), snapshot).unwrap();
    sh(Command::new("sh").args(["-ec", script]).current_dir(&folder)).await;
    std::fs::read(folder.path().join("out")).unwrap()
}

/// All that a client can tell of a server's data.
#[derive(Debug, PartialEq)]
pub struct Oracle {
    /// With a digest of the value, the two revisions, the version and the lease.
    pub keys: Vec<(Vec<u8>, Vec<u8>, [i64; 4])>,
    leases: Vec<i64>,
    users: Vec<String>,
    revision: i64,
    hash: u32,
    ids: (u64, u64),
}

impl Oracle {
    pub async fn of(version: &str, snapshot: Vec<u8>) -> Self {
        Self::read(&by_etcdutl(version, &snapshot, peer("new"), 1).await).await
    }

    async fn read(server: &Server) -> Self {
        let mut client = server.client().await;
        let mut kv = client.kv_client().max_decoding_message_size(usize::MAX);
        let mut all = kv.get("", Some(GetOptions::new().with_all_keys())).await.unwrap();
        let header = all.take_header().unwrap();
        let row = |it: &etcd_client::KeyValue| {
            (
                it.key().to_vec(),
                Sha256::digest(it.value()).to_vec(),
                [it.create_revision(), it.mod_revision(), it.version(), it.lease()],
            )
        };
        Self {
            keys: all.kvs().iter().map(row).collect(),
            leases: itertools::sorted(client.leases().await.unwrap().leases().iter().map(|lease| lease.id())).collect(),
            users: client.user_list().await.unwrap().users().to_vec(),
            revision: header.revision(),
            hash: client.hash_kv(header.revision()).await.unwrap().hash(),
            ids: (header.cluster_id(), header.member_id()),
        }
    }
}

async fn etcdutl_restore(version: &str, snapshot: &[u8], peer: &Peer, bump: i64) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("snapshot"), snapshot).unwrap();
    let (name, url) = (&peer.name, &peer.urls[0]);
    let bump = if bump > 0 { format!("--mark-compacted --bump-revision {bump}") } else { String::new() };
    let flags = format!(
        "snapshot restore snapshot --data-dir data --name {name} --initial-advertise-peer-urls {url} --initial-cluster {name}={url} \
         --initial-cluster-token {TOKEN} {bump}"
    );
    sh(tool(version, "etcdutl").args(flags.split_whitespace()).current_dir(&folder)).await;
    folder
}

async fn by_etcdutl(version: &str, snapshot: &[u8], peer: Peer, bump: i64) -> Server {
    Server::boot(version, etcdutl_restore(version, snapshot, &peer, bump).await, peer, &[]).await
}

fn order(folder: &Path, peer: &Peer) -> Order {
    Order {
        paths: Paths { data: folder.join("data"), wal: None },
        token: TOKEN.into(),
        peers: vec![peer.clone()],
        ..Order::default()
    }
}

fn by_us(snapshot: &[u8], peer: &Peer) -> (TempDir, Findings) {
    let folder = tempfile::tempdir().unwrap();
    let findings = datadir::stage(&mut &snapshot[..], &order(folder.path(), peer)).unwrap();
    (folder, findings)
}

/// Restores both ways, and compares. Gives our server.
async fn compare(version: &str, snapshot: &[u8]) -> Server {
    let peer = peer("new");
    let (folder, findings) = by_us(snapshot, &peer);
    // It runs bbolt's own check of the structure, and tells the revision of the last row, from which etcdutl bumps.
    let status = async |file: &Path| {
        let status = sh(tool("3.6", "etcdutl").args(["snapshot", "status", "-w", "json"]).arg(file)).await;
        serde_json::from_str::<serde_json::Value>(&status).unwrap()["revision"].as_i64().unwrap()
    };
    assert_eq!(status(&folder.path().join("data/member/snap/db")).await, findings.proof.revision);
    std::fs::write(folder.path().join("snapshot"), snapshot).unwrap();
    let bump = findings.proof.revision - status(&folder.path().join("snapshot")).await;

    let mut theirs = by_etcdutl(version, snapshot, peer.clone(), bump).await;
    let expected = Oracle::read(&theirs).await;
    theirs.process.kill().await.unwrap();
    let ours = Server::boot(version, folder, peer, &[]).await;
    assert_eq!(Oracle::read(&ours).await, expected);
    let proof = datadir::Proof {
        cluster_id: expected.ids.0,
        revision: expected.revision,
        compacted: expected.revision,
        hash: expected.hash,
    };
    assert_eq!((findings.proof, findings.keys as usize), (proof, expected.keys.len()));
    ours
}

async fn rich_snapshot(version: &str) -> Vec<u8> {
    let server = Server::fresh(version).await;
    let mut client = server.client().await;
    let put_many = |round: usize| {
        Txn::new().and_then(Vec::from_iter(
            (0..100).map(|n| TxnOp::put(format!("{}/{n}", round % 40), vec![round as u8; n * 3], None)),
        ))
    };
    // A tree of three levels, whose pages are then left scattered by a compaction.
    for round in 0..120 {
        client.txn(put_many(round)).await.unwrap();
    }
    let deleted = client.delete("1", Some(etcd_client::DeleteOptions::new().with_prefix())).await.unwrap();
    client.compact(deleted.header().unwrap().revision(), Some(CompactionOptions::new().with_physical())).await.unwrap();
    client.txn(put_many(10)).await.unwrap();
    let lease = client.lease_grant(3600, None).await.unwrap().id();
    client.put("leased", "", Some(PutOptions::new().with_lease(lease))).await.unwrap();
    client.put(vec![0xff; 70_000], "a key that is longer than a page", None).await.unwrap();
    client.put("huge", vec![1; 5_000_000], None).await.unwrap();
    client.delete("2/7", None).await.unwrap();
    client.put("huge", vec![2; 3_000_000], None).await.unwrap();
    client.user_add("alice", "hunter2", None).await.unwrap();
    server.snapshot().await
}

async fn agrees_with_etcdutl(version: &str) {
    compare(version, &Server::fresh(version).await.snapshot().await).await;
    let seed = compare(version, &rich_snapshot(version).await).await;

    let mut client = seed.client().await;
    client.put("written", "since", None).await.unwrap();
    let seed = seed.restart().await;
    let expected = Oracle::read(&seed).await;
    assert!(expected.keys.len() > 2900 && expected.leases.len() == 1 && expected.users == ["alice"]);
    // Its own snapshot holds the row of the first bump.
    compare(version, &seed.snapshot().await).await;

    let (learner, mut client) = (peer("learner"), seed.client().await);
    let added = client.member_add(&learner.urls, Some(MemberAddOptions::new().with_is_learner())).await.unwrap();
    let learner = Server::boot(version, tempfile::tempdir().unwrap(), learner, &[&seed.peer]).await;
    eventually("the promotion", async || client.member_promote(added.member().unwrap().id()).await.ok()).await;
    let is_voter =
        async || tokio::time::timeout(Duration::from_secs(5), learner.client().await.get("x", None)).await.ok()?.ok();
    eventually("the learner to serve", is_voter).await;
    let joined = Oracle::read(&learner).await;
    assert_eq!(Oracle { ids: (joined.ids.0, expected.ids.1), ..joined }, expected);
}

#[tokio::test]
async fn agrees_with_etcdutl_3_5() {
    agrees_with_etcdutl("3.5").await;
}

#[tokio::test]
async fn agrees_with_etcdutl_3_6() {
    agrees_with_etcdutl("3.6").await;
}

#[tokio::test]
async fn agrees_with_etcdutl_3_7() {
    agrees_with_etcdutl("3.7").await;
}

#[tokio::test]
async fn agrees_with_etcdutl_after_any_history() {
    let step = (0..10u8, 0..30u8, prop_oneof![4 => 0..200usize, 1 => 3000..20_000usize]);
    let (histories, mut runner) = (prop::collection::vec(step, 0..400), TestRunner::deterministic());
    for case in 0..6 {
        // Snapshots are restored on their own version, and on later ones.
        let (taken_on, restored_on) = (VERSIONS[case / 3], VERSIONS[(case % 3).max(case / 3)]);
        let server = Server::fresh(taken_on).await;
        let (mut client, mut revision) = (server.client().await, 1);
        for (kind, key, size) in histories.new_tree(&mut runner).unwrap().current() {
            match kind {
                0 => drop(client.compact(revision - i64::from(key % 3), None).await),
                1..=3 => revision = client.delete([key], None).await.unwrap().header().unwrap().revision(),
                _ => revision = client.put([key], vec![kind; size], None).await.unwrap().header().unwrap().revision(),
            }
        }
        let snapshot = server.snapshot().await;
        compare(restored_on, &snapshot).await;

        // With no bump, as KubeStash restores, the history counts too.
        let (peer, scratch) = (peer("new"), std::env::temp_dir());
        let folder = etcdutl_restore(restored_on, &snapshot, &peer, 0).await;
        let Order { paths, peers, .. } = order(folder.path(), &peer);
        let proof = datadir::examine(&paths, &scratch, TOKEN, &peers, &[]).unwrap().proof;
        assert!(datadir::examine(&paths, &scratch, "another", &peers, &[]).is_err());
        let booted = Oracle::read(&Server::boot(restored_on, folder, peer, &[]).await).await;
        assert_eq!(
            (proof.cluster_id, proof.revision, proof.hash),
            (booted.ids.0, booted.revision, booted.hash),
            "case {case}"
        );
    }
}

#[tokio::test]
async fn other_tools_packings_give_the_same_directory() {
    let (snapshot, peer) = (snapshot_with("3.6", b"value").await, peer("new"));
    let expected = by_us(&snapshot, &peer).1;
    for format in ["gzip", "zstd", "zlib", "zip", "tar"] {
        let packed = packed(format, &snapshot).await;
        assert_eq!(by_us(&packed, &peer).1, expected, "{format}");
        assert_eq!(
            datadir::check(&mut &packed[..packed.len() / 2], &mut std::io::sink(), false).unwrap_err().reason,
            Reason::SnapshotDamaged,
            "{format}"
        );
    }
    let folder = tempfile::tempdir().unwrap();
    let copied_db = [&snapshot[..snapshot.len() - 32], &[0; 8192]].concat();
    let opted_in = Order { allow_missing_checksum: true, ..order(folder.path(), &peer) };
    assert_eq!(datadir::stage(&mut &copied_db[..], &opted_in).unwrap(), expected);
}

#[tokio::test]
async fn it_redoes_its_own_directory_and_leaves_any_other_alone() {
    let (snapshot, peer) = (snapshot_with("3.6", b"value").await, peer("new"));
    let (folder, first) = by_us(&snapshot, &peer);
    assert_eq!(datadir::stage(&mut &snapshot[..], &order(folder.path(), &peer)).unwrap(), first);
    let db = std::fs::read(folder.path().join("data/member/snap/db")).unwrap();
    let other = Order { token: "another".into(), ..order(folder.path(), &peer) };
    assert!(datadir::stage(&mut &snapshot[..], &other).unwrap_err().message.contains("left alone"));
    assert_eq!(std::fs::read(folder.path().join("data/member/snap/db")).unwrap(), db);
}

#[tokio::test]
async fn only_an_administrator_of_the_snapshot_is_admitted() {
    let server = Server::fresh("3.6").await;
    let mut client = server.client().await;
    for user in ["root", "alice"] {
        client.user_add(user, "hunter2", None).await.unwrap();
    }
    client.user_grant_role("root", "root").await.unwrap();
    client.auth_enable().await.unwrap();
    let file = server.folder.path().join("snapshot");
    sh(tool("3.6", "etcdctl")
        .args(["--endpoints", &server.url, "--user", "root:hunter2", "snapshot", "save"])
        .arg(&file))
    .await;

    let logins = [
        ("root", Some("hunter2")),
        ("root", Some("other")),
        ("alice", Some("hunter2")),
        ("root", None),
        ("nobody", None),
    ];
    let logins = logins.map(|(user, password)| Login { user: user.into(), password: password.map(Into::into) }).into();
    let folder = tempfile::tempdir().unwrap();
    let findings =
        datadir::stage(&mut &std::fs::read(file).unwrap()[..], &Order { logins, ..order(folder.path(), &peer("new")) });
    assert_eq!(findings.unwrap().admitted.unwrap(), [true, false, false, true, false]);
}

/// The checksum is made right again, so that only the reader of the structure stands in the way.
#[tokio::test]
async fn damaged_structure_is_refused_or_harmless_and_never_a_panic() {
    let server = Server::fresh("3.6").await;
    for number in 0..150 {
        server.client().await.put(number.to_string(), vec![0; 100], None).await.unwrap();
    }
    let (snapshot, peer, mut runner) = (server.snapshot().await, peer("new"), TestRunner::deterministic());
    let pages = snapshot.len() / 4096;
    let mut refused = 0;
    for _ in 0..300 {
        let mut db = snapshot[..pages * 4096].to_vec();
        // The headers and the tables of elements are at the start of a page.
        for (page, at, byte) in
            prop::collection::vec((0..pages, 0..96usize, any::<u8>()), 1..4).new_tree(&mut runner).unwrap().current()
        {
            db[page * 4096 + at] = byte;
        }
        db.extend(Sha256::digest(&db));
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        if let Err(failure) = datadir::stage(&mut &db[..], &order(folder.path(), &peer)) {
            assert_eq!(failure.reason, Reason::SnapshotDamaged, "{failure}");
            assert_eq!(std::fs::read_dir(folder.path().join("data")).unwrap().count(), 0);
            refused += 1;
        }
    }
    assert!(refused > 100, "only {refused} were refused");
}
