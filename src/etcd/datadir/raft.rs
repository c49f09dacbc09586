//! A new cluster's ids, and the raft files in which its members have already joined.

use itertools::Itertools;
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha1::{Digest, Sha1};

use super::bolt::Rows;
use super::keyhash::Crc;

pub const TERM: u64 = 1;
pub const WAL_NAME: &str = "0000000000000000-0000000000000000.wal";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub urls: Vec<String>,
}

pub struct Cluster<'a> {
    pub id: u64,
    /// By id.
    members: Vec<(u64, &'a Peer)>,
}

fn short_sha1(bytes: &[u8]) -> u64 {
    Sha1::digest(bytes)[..8].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

impl Peer {
    /// The same URLs and token give the same id, which is why every restore takes a new token.
    pub fn id(&self, token: &str) -> u64 {
        short_sha1(format!("{}{token}", self.urls.iter().sorted().join("")).as_bytes())
    }

    fn json(&self, id: u64) -> Vec<u8> {
        json!({"id": id, "peerURLs": self.urls, "name": self.name}).to_string().into()
    }
}

impl<'a> Cluster<'a> {
    pub fn new(token: &str, peers: &'a [Peer]) -> Self {
        let members = peers.iter().map(|peer| (peer.id(token), peer)).sorted_by_key(|(id, _)| *id).collect_vec();
        Self { id: short_sha1(&members.iter().flat_map(|(id, _)| id.to_be_bytes()).collect_vec()), members }
    }

    pub fn member_ids(&self) -> Vec<u64> {
        self.members.iter().map(|(id, _)| *id).collect()
    }

    /// Of the log's last entry: there is one for each member.
    pub fn index(&self) -> u64 {
        self.members.len() as u64
    }

    /// The database's `members` bucket.
    pub fn rows(&self) -> Rows {
        self.members.iter().map(|(id, peer)| (format!("{id:x}").into(), peer.json(*id))).collect()
    }

    fn voters(&self) -> Option<ConfState> {
        Some(ConfState { voters: self.member_ids() })
    }

    pub fn wal(&self, member: u64) -> Vec<u8> {
        let mut log = Log { bytes: Vec::new(), crc: Crc::standard() };
        log.record(RecordType::Crc, Vec::new());
        log.record(RecordType::Metadata, Metadata { node_id: member, cluster_id: self.id }.encode_to_vec());
        log.record(RecordType::Snapshot, LogSnapshot::default().encode_to_vec());
        for (index, (id, peer)) in (1..).zip(&self.members) {
            let data = AddNode { node_id: *id, context: peer.json(*id), ..AddNode::default() }.encode_to_vec();
            log.record(RecordType::Entry, Entry { kind: CONF_CHANGE, term: TERM, index, data }.encode_to_vec());
        }
        log.record(
            RecordType::State,
            HardState { term: TERM, vote: self.members[0].0, commit: self.index() }.encode_to_vec(),
        );
        log.record(
            RecordType::Snapshot,
            LogSnapshot { index: self.index(), term: TERM, voters: self.voters() }.encode_to_vec(),
        );
        log.bytes
    }

    /// The name and the bytes of the `.snap` file.
    pub fn snap(&self) -> (String, Vec<u8>) {
        let metadata = Some(SnapshotMetadata { voters: self.voters(), index: self.index(), term: TERM });
        let data = RaftSnapshot { data: self.v2_store().to_string().into(), metadata }.encode_to_vec();
        let file = SnapFile { crc: crc_fast::crc32_iscsi(&data), data };
        (format!("{TERM:016x}-{:016x}.snap", self.index()), file.encode_to_vec())
    }

    /// etcd 3.5 reads its members from here.
    fn v2_store(&self) -> Value {
        fn folder(path: &str, children: impl IntoIterator<Item = Value>) -> Value {
            let name =
                |child: &Value| child["Path"].as_str().and_then(|path| path.rsplit('/').next()).map(str::to_owned);
            let children = children.into_iter().map(|child| (name(&child).unwrap_or_default(), child));
            json!({"Path": path, "Children": Value::Object(children.collect())})
        }
        let members = self.members.iter().map(|(id, peer)| {
            let path = format!("/0/members/{id:x}");
            let file = |name: &str, value: Value| json!({"Path": format!("{path}/{name}"), "Value": value.to_string()});
            folder(
                &path,
                [
                    file("raftAttributes", json!({"peerURLs": peer.urls})),
                    file("attributes", json!({"name": peer.name})),
                ],
            )
        });
        let root = folder("/", [folder("/0", [folder("/0/members", members)]), folder("/1", [])]);
        json!({"Root": root, "CurrentIndex": self.index(), "CurrentVersion": 2})
    }
}

enum RecordType {
    Metadata = 1,
    Entry = 2,
    State = 3,
    Crc = 4,
    Snapshot = 5,
}

struct Log {
    bytes: Vec<u8>,
    /// Runs over the data of all records.
    crc: Crc,
}

impl Log {
    fn record(&mut self, kind: RecordType, data: Vec<u8>) {
        self.crc.update(&data);
        let record = Record { kind: kind as i64, crc: self.crc.finish(), data }.encode_to_vec();
        // Records are aligned to 8 bytes, and the length's top byte tells the padding.
        let padding = record.len().next_multiple_of(8) - record.len();
        let mark = if padding == 0 { 0 } else { (0x80 | padding as u64) << 56 };
        self.bytes.extend((record.len() as u64 | mark).to_le_bytes());
        self.bytes.extend(record);
        self.bytes.extend(&[0; 8][..padding]);
    }
}

// etcd's messages are proto2. `required` makes prost write zeros too, as etcd does.

const CONF_CHANGE: i32 = 1;

#[derive(Message)]
struct Record {
    #[prost(int64, required, tag = "1")]
    kind: i64,
    #[prost(uint32, required, tag = "2")]
    crc: u32,
    #[prost(bytes = "vec", tag = "3")]
    data: Vec<u8>,
}

#[derive(Message)]
struct Metadata {
    #[prost(uint64, required, tag = "1")]
    node_id: u64,
    #[prost(uint64, required, tag = "2")]
    cluster_id: u64,
}

#[derive(Message)]
struct LogSnapshot {
    #[prost(uint64, required, tag = "1")]
    index: u64,
    #[prost(uint64, required, tag = "2")]
    term: u64,
    #[prost(message, optional, tag = "3")]
    voters: Option<ConfState>,
}

#[derive(Message)]
struct ConfState {
    #[prost(uint64, repeated, packed = "false", tag = "1")]
    voters: Vec<u64>,
}

#[derive(Message)]
struct Entry {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(uint64, required, tag = "2")]
    term: u64,
    #[prost(uint64, required, tag = "3")]
    index: u64,
    #[prost(bytes = "vec", tag = "4")]
    data: Vec<u8>,
}

/// A change of membership whose kind is 0.
#[derive(Message)]
struct AddNode {
    #[prost(int32, required, tag = "2")]
    kind: i32,
    #[prost(uint64, required, tag = "3")]
    node_id: u64,
    #[prost(bytes = "vec", tag = "4")]
    context: Vec<u8>,
}

#[derive(Message)]
struct HardState {
    #[prost(uint64, required, tag = "1")]
    term: u64,
    #[prost(uint64, required, tag = "2")]
    vote: u64,
    #[prost(uint64, required, tag = "3")]
    commit: u64,
}

#[derive(Message)]
struct SnapFile {
    #[prost(uint32, required, tag = "1")]
    crc: u32,
    #[prost(bytes = "vec", tag = "2")]
    data: Vec<u8>,
}

#[derive(Message)]
struct RaftSnapshot {
    #[prost(bytes = "vec", tag = "1")]
    data: Vec<u8>,
    #[prost(message, optional, tag = "2")]
    metadata: Option<SnapshotMetadata>,
}

#[derive(Message)]
struct SnapshotMetadata {
    #[prost(message, optional, tag = "1")]
    voters: Option<ConfState>,
    #[prost(uint64, required, tag = "2")]
    index: u64,
    #[prost(uint64, required, tag = "3")]
    term: u64,
}
