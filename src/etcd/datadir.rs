//! etcd's data directory, written straight from a snapshot's bytes. One format serves etcd 3.5 to 3.7.
//!
//! The snapshot is written once and read back once. That read checks its structure and computes the key hash that the
//! restored members must give. Memory does not grow with the snapshot.
//!
//! ```text
//! member/snap/db             the snapshot, with pages appended for the new members and the revision bump
//! member/snap/<..>.snap      a raft snapshot, without which a member that joins later gets no keys
//! member/wal/<..>.wal        the ids, and a log in which the members have joined
//! ```

mod bolt;
mod census;
mod contents;
mod keyhash;
mod raft;
mod sorter;
mod stage;
mod trailer;
mod unpack;
mod unsaved;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::census::{Census, Changes};
pub use self::contents::Login;
pub use self::raft::Peer;
pub use self::stage::{Order, REVISION_MARGIN, stage};
pub use self::trailer::Trailer;
pub use self::unsaved::unsaved;
use crate::failure::{Failure, Reason, Result};

/// Where a member keeps its files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paths {
    pub data: PathBuf,
    /// Only if it is apart from the data.
    pub wal: Option<PathBuf>,
}

impl Paths {
    pub fn under(&self, root: &Path) -> Self {
        Self { data: root.join(&self.data), wal: self.wal.as_ref().map(|wal| root.join(wal)) }
    }

    fn member(&self) -> PathBuf {
        self.data.join("member")
    }

    fn db(&self) -> PathBuf {
        self.member().join("snap/db")
    }

    fn wal(&self) -> PathBuf {
        self.wal.clone().unwrap_or_else(|| self.member().join("wal"))
    }
}

/// What a member that has booted from a directory answers, if and only if it holds that directory's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Proof {
    pub cluster_id: u64,
    pub revision: i64,
    /// The revision up to which history is compacted, and so not in the hash.
    pub compacted: i64,
    pub hash: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    pub proof: Proof,
    pub keys: u64,
    /// Whether each of the order's logins is an administrator's. `None` if the data has auth turned off.
    pub admitted: Option<Vec<bool>>,
}

/// Checks a directory that another tool has restored for these peers. `scratch` takes temporary files.
pub fn examine(paths: &Paths, scratch: &Path, token: &str, peers: &[Peer], logins: &[Login]) -> Result<Findings> {
    let has = |folder: PathBuf, extension: &str| {
        let mut files = std::fs::read_dir(folder).into_iter().flatten().flatten();
        files.any(|file| file.path().extension().is_some_and(|found| found == extension))
    };
    let needed = [
        ("database", paths.db().is_file()),
        ("write-ahead log", has(paths.wal(), "wal")),
        ("raft snapshot", has(paths.member().join("snap"), "snap")),
    ];
    if let Some((missing, _)) = needed.into_iter().find(|(_, is_there)| !is_there) {
        return Err(Reason::SnapshotUnusable.failed(format!("there is no {missing} where the member will look for it")));
    }
    let read = || {
        let db = bolt::Db::open(std::fs::File::open(paths.db())?)?;
        contents::read(&db, scratch, logins, contents::History::Kept)
    };
    let mut contents = read().map_err(failure)?;
    let cluster = raft::Cluster::new(token, peers);
    if contents.member_ids != cluster.member_ids() {
        return Err(Reason::SnapshotUnusable.failed("the directory was not restored for this member and token"));
    }
    let (hash, keys) = contents.rows.finish().map_err(failure)?;
    Ok(Findings {
        proof: Proof { cluster_id: cluster.id, revision: contents.revision, compacted: contents.compacted, hash },
        keys,
        admitted: contents.admitted,
    })
}

/// A stopped member's database.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remains {
    /// How much of raft's log it has applied. The member with the most has every write that was acknowledged.
    pub index: u64,
    /// Of what [`export`] writes.
    pub size: u64,
}

/// `None` if there is no database, or none that etcd could use.
pub fn remains(paths: &Paths) -> Result<Option<Remains>> {
    let read = || {
        let db = bolt::Db::open(std::fs::File::open(paths.db())?)?;
        Ok(contents::applied_index(&db)?.map(|index| Remains { index, size: db.size() + trailer::LENGTH as u64 }))
    };
    read().or_else(|error: io::Error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::InvalidData => Ok(None),
        _ => Err(failure(error)),
    })
}

/// Writes a stopped member's database as a snapshot.
pub fn export(paths: &Paths, sink: &mut dyn Write) -> Result<()> {
    let mut write = || {
        let size = bolt::Db::open(std::fs::File::open(paths.db())?)?.size();
        let (mut file, mut hash, mut buffer) =
            (std::fs::File::open(paths.db())?.take(size), Sha256::new(), vec![0; 1 << 20]);
        while let count @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..count]);
            sink.write_all(&buffer[..count])?;
        }
        sink.write_all(&hash.finalize())?;
        sink.flush()
    };
    write().map_err(failure)
}

/// Unpacks a stored snapshot into `sink`, and checks its SHA-256.
pub fn check(source: &mut dyn io::BufRead, sink: &mut impl Write, allow_missing_checksum: bool) -> Result<()> {
    let trailer = unpack::unpacked(source, &mut |snapshot| Trailer::copy(snapshot, sink, u64::MAX));
    trailer.map_err(failure)?.finish(allow_missing_checksum).map(drop)
}

fn damaged(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

fn failure(error: io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof => {
            Reason::SnapshotDamaged.refused(format!("the snapshot is damaged: {error}"))
        }
        _ => Reason::StagingFailed.failed(format!("the volume cannot be used: {error}")),
    }
}
