//! Turns a snapshot into a member's directory. Until the last rename, nothing is where etcd would boot from it.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufWriter, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::bolt::{Db, Rows};
use super::contents::{self, Contents, History, Login, revision_key};
use super::raft::{Cluster, Peer, TERM, WAL_NAME};
use super::{Findings, Paths, Proof, Trailer, failure, unpack};
use crate::etcd::version::Version;
use crate::failure::{Reason, Result};

/// How far above the last known revision a restored cluster starts. The old one goes on writing while we stage.
pub const REVISION_MARGIN: i64 = 1_000_000_000;
const STAGING: &str = ".stepback-staging";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Order {
    pub paths: Paths,
    pub token: String,
    pub peers: Vec<Peer>,
    /// The index among `peers` of the member that the directory is for.
    pub member: usize,
    /// The highest revision that clients may have seen.
    pub seen_revision: i64,
    pub sha256: Option<String>,
    pub allow_missing_checksum: bool,
    /// Of the etcd that is to run on it.
    pub version: Option<Version>,
    /// The most bytes that the database may have, and what sets that limit.
    pub limit: Option<(u64, String)>,
    pub logins: Vec<Login>,
    /// The uid that etcd runs as, for a helper that may be root.
    pub owner: Option<u32>,
    /// Bitnami's older scripts read the member's id from a file.
    pub member_id_file: bool,
}

pub fn stage(source: &mut dyn BufRead, order: &Order) -> Result<Findings> {
    let staging = order.paths.data.join(STAGING);
    make_room(order, &staging)?;
    let staged = receive(source, order, &staging).and_then(|file| rewrite(file, order, &staging));
    if staged.is_err() {
        fs::remove_dir_all(&staging).ok();
    }
    staged
}

/// The file that shows a directory to be an earlier attempt of this same order.
fn marker(order: &Order) -> String {
    format!("restored-{}", order.token)
}

/// Removes what an earlier attempt left, and nothing else.
fn make_room(order: &Order, staging: &Path) -> Result<()> {
    let (member, wal) = (order.paths.member(), order.paths.wal());
    let is_ours = member.join(marker(order)).exists();
    if !is_ours && (member.exists() || fs::read_dir(&wal).is_ok_and(|mut files| files.next().is_some())) {
        let occupied =
            Reason::StagingFailed.failed("the spare volume already holds an etcd member's data, which is left alone");
        return Err(occupied.hint("Provide an empty volume."));
    }
    let clear = || {
        if is_ours {
            remove(&wal)?;
            // Moved first, so that a crash never leaves part of it without its marker.
            remove(staging)?;
            fs::rename(&member, staging)?;
        }
        remove(staging)?;
        [&order.paths.data, staging, &staging.join("snap"), &staging.join("wal")]
            .into_iter()
            .try_for_each(|path| create_folder(path, order))
    };
    clear().map_err(failure)
}

fn receive(source: &mut dyn BufRead, order: &Order, staging: &Path) -> Result<File> {
    let file = create_file(&staging.join("snap/db"), order).map_err(failure)?;
    let (limit, cause) = order.limit.clone().unwrap_or((u64::MAX, String::new()));
    let trailer = unpack::unpacked(source, &mut |snapshot| {
        let mut sink = BufWriter::with_capacity(256 << 10, &file);
        let trailer = Trailer::copy(snapshot, &mut sink, limit)?;
        sink.flush().map(|()| trailer)
    });
    let trailer = trailer.map_err(failure)?;
    if trailer.size() > limit {
        return Err(
            Reason::SnapshotUnusable.refused(format!("the snapshot is larger than the {} of {cause}", ByteSize(limit)))
        );
    }
    let sha256 = trailer.finish(order.allow_missing_checksum)?;
    if order.sha256.is_some() && sha256 != order.sha256 {
        return Err(Reason::SnapshotDamaged.refused("the object is not the snapshot that was published under its name"));
    }
    Ok(file)
}

fn rewrite(file: File, order: &Order, staging: &Path) -> Result<Findings> {
    let db = file.try_clone().and_then(Db::open).map_err(failure)?;
    // The disk takes the bytes while we read them back from the page cache.
    let read = std::thread::scope(|scope| {
        let synced = scope.spawn(|| file.sync_data());
        let contents = contents::read(&db, staging, &order.logins, History::Compacted);
        synced.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(contents)
    });
    let mut contents = read.map_err(failure)?;
    check_usable(&contents, order)?;

    let cluster = Cluster::new(&order.token, &order.peers);
    let revision = contents.revision.max(order.seen_revision) + REVISION_MARGIN;
    let write = || {
        contents.rows.push_bump(revision)?;
        let (hash, keys) = contents.rows.finish()?;
        let admitted = contents.admitted.take();
        adopt(db, contents, &cluster, revision)?.sync_all()?;
        publish(order, &cluster, staging)?;
        Ok(Findings { proof: Proof { cluster_id: cluster.id, revision, compacted: revision, hash }, keys, admitted })
    };
    write().map_err(failure)
}

fn check_usable(contents: &Contents, order: &Order) -> Result<()> {
    let unusable = |why: String| Reason::SnapshotUnusable.refused(format!("the snapshot {why}"));
    if let (Some(taken_on), Some(target)) = (contents.version.as_deref().and_then(Version::parse), order.version)
        && taken_on > target
    {
        let newer = unusable(format!("is from etcd {taken_on}, and the members run {target}"));
        return Err(newer.hint("Upgrade the members first, or choose an older snapshot."));
    }
    if contents.is_marked_corrupt {
        return Err(unusable("holds a CORRUPT alarm: etcd had found its members to disagree".into())
            .hint("Choose an older one."));
    }
    Ok(())
}

/// Makes the database the new cluster's, at `revision` and with all history before it marked as compacted.
fn adopt(mut db: Db, contents: Contents, cluster: &Cluster, revision: i64) -> io::Result<File> {
    let Contents { mut buckets, mut meta, .. } = contents;
    meta.insert("consistent_index".into(), cluster.index().to_be_bytes().into());
    meta.insert("term".into(), TERM.to_be_bytes().into());
    meta.insert("scheduledCompactRev".into(), revision_key(revision));
    let keys = db.with_last_row(&buckets[&b"key"[..]], &revision_key(revision), &[])?;
    buckets.insert("key".into(), keys);
    // A NOSPACE alarm names a member that no longer exists, so nobody could disarm it. The size has been checked.
    for (name, rows) in
        [("meta", meta), ("members", cluster.rows()), ("members_removed", Rows::new()), ("alarm", Rows::new())]
    {
        buckets.insert(name.into(), db.new_bucket(&rows)?);
    }
    db.commit(&buckets)
}

fn publish(order: &Order, cluster: &Cluster, staging: &Path) -> io::Result<()> {
    let write = |path: &Path, bytes: &[u8]| {
        let mut file = create_file(path, order)?;
        file.write_all(bytes).and_then(|()| file.sync_all())
    };
    let sync = |folder: &Path| File::open(folder)?.sync_all();
    let (id, (snap_name, snap)) = (order.peers[order.member].id(&order.token), cluster.snap());
    write(&staging.join("snap").join(snap_name), &snap)?;
    write(&staging.join("wal").join(WAL_NAME), &cluster.wal(id))?;
    write(&staging.join(marker(order)), &[])?;
    if order.member_id_file {
        write(&order.paths.data.join("member_id"), format!("{id:x}\n").as_bytes())?;
    }
    [&staging.join("snap"), &staging.join("wal"), staging].into_iter().try_for_each(sync)?;

    let member = order.paths.member();
    fs::rename(staging, &member)?;
    if let Some(wal) = order.paths.wal.as_ref().filter(|wal| **wal != member.join("wal")) {
        let parent = wal.parent().unwrap_or(wal);
        create_folder(parent, order)?;
        fs::rename(member.join("wal"), wal)?;
        [parent, &member].into_iter().try_for_each(sync)?;
    }
    sync(&order.paths.data)
}

fn remove(folder: &Path) -> io::Result<()> {
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

/// Folders that exist, such as the volume's root, keep their mode.
fn create_folder(path: &Path, order: &Order) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.exists()) else { return Ok(()) };
    create_folder(parent, order)?;
    fs::create_dir(path)?;
    make_private(path, 0o700, order)?;
    File::open(parent)?.sync_all()
}

fn create_file(path: &Path, order: &Order) -> io::Result<File> {
    let file = File::options().read(true).write(true).create(true).truncate(true).open(path)?;
    make_private(path, 0o600, order)?;
    Ok(file)
}

fn make_private(path: &Path, mode: u32, order: &Order) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    if order.owner.is_some() { chown(path, order.owner, None) } else { Ok(()) }
}
