//! Looks through a replaced volume for what a snapshot of the live cluster does not hold.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use regex::Regex;

use super::{Paths, failure};
use crate::failure::{Result, some_of};

/// Enough to tell whose they are, and few enough for a pod's termination message.
const MAX_NAMED: usize = 5;
const MAX_NAME_LENGTH: usize = 120;

/// The names in the WAL's folder: segments, those that a repair has set aside, and the next one.
static WAL: LazyLock<Regex> = LazyLock::new(|| any_of(&[r"<hex>-<hex>\.wal(\.broken)?", r"[01]\.tmp"]));
/// The database, one that is being defragmented or received, and Raft's snapshots.
static SNAP: LazyLock<Regex> = LazyLock::new(|| {
    any_of(&["db", r"(db\.tmp\.|tmp)[0-9]{1,10}", r"<hex>\.snap\.db", r"<hex>-<hex>\.snap(\.broken)?"])
});
/// Our own marker, from an earlier restore.
static MARKER: LazyLock<Regex> = LazyLock::new(|| any_of(&["restored-stepback-<hex>"]));
/// Bitnami's scripts keep track of the membership in these.
static BITNAMI: LazyLock<Regex> =
    LazyLock::new(|| any_of(&["member_id", "new_member_envs", r"member_removal\.log", r"\.disaster_recovery"]));

/// Matches whole names, in which `<hex>` stands for a number as `%016x` prints it.
fn any_of(forms: &[&str]) -> Regex {
    let forms = forms.join("|").replace("<hex>", "[0-9a-f]{16}");
    Regex::new(&format!("^(?:{forms})$")).expect("it is a regular expression")
}

/// Why the volume at `root` must be kept, if it must. `paths` lie below `root`.
pub fn unsaved(root: &Path, paths: &Paths) -> Result<Option<String>> {
    let foreign = foreign_files(root, paths).map_err(failure)?;
    let shorten = |path: &PathBuf| path.to_string_lossy().chars().take(MAX_NAME_LENGTH).collect::<String>();
    let names = some_of(foreign.iter().map(shorten));
    Ok((!foreign.is_empty()).then(|| format!("holds files that are not etcd's, such as {names}")))
}

/// The first few, relative to `root`. Links are not followed, and sockets and pipes hold no data.
fn foreign_files(root: &Path, paths: &Paths) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let path = entry.path();
            let kind = entry.file_type()?;
            let is_foreign = if !kind.is_dir() {
                kind.is_symlink() || (kind.is_file() && !is_etcds(&path, paths))
            } else if path == root.join("lost+found") && is_closed_to_us(&path) {
                looks_used(&entry.metadata()?)
            } else {
                folders.push(path);
                continue;
            };
            if is_foreign {
                found.push(path.strip_prefix(root).unwrap_or(&path).to_owned());
                if found.len() == MAX_NAMED {
                    return Ok(found);
                }
            }
        }
    }
    Ok(found)
}

fn is_closed_to_us(folder: &Path) -> bool {
    fs::read_dir(folder).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// Every ext4 volume has a `lost+found` that only root may list, so it has to be judged from outside. As `mkfs` leaves
/// it, it has no subfolder, takes 16 KiB at most, and has not been written to.
fn looks_used(folder: &fs::Metadata) -> bool {
    let is_written_to = matches!((folder.created(), folder.modified()), (Ok(made), Ok(written)) if written > made);
    folder.nlink() > 2 || folder.len() > (16 << 10).max(2 * folder.blksize()) || is_written_to
}

/// It goes by exact names as well as by folders, so that a copy which someone has left beside the database is not etcd's.
fn is_etcds(file: &Path, paths: &Paths) -> bool {
    let known = [
        (paths.wal(), &WAL),
        (paths.wal().with_added_extension("tmp"), &WAL),
        (paths.member().join("snap"), &SNAP),
        (paths.member(), &MARKER),
        (paths.data.clone(), &BITNAMI),
        (paths.data.parent().unwrap_or(&paths.data).to_owned(), &BITNAMI),
    ];
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    known.iter().any(|(folder, names)| file.parent() == Some(folder) && names.is_match(&name))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::time::Duration;

    use super::*;

    const ETCDS: &[&str] = &[
        "pod/data/member/snap/db",
        "pod/data/member/snap/db.tmp.2596996162",
        "pod/data/member/snap/tmp431874650",
        "pod/data/member/snap/00000000000186a1.snap.db",
        "pod/data/member/snap/0000000000000002-00000000000186a1.snap",
        "pod/data/member/snap/0000000000000002-00000000000186a0.snap.broken",
        "pod/data/member/restored-stepback-0123456789abcdef",
        "pod/log/0000000000000000-0000000000000000.wal",
        "pod/log/0000000000000000-0000000000000000.wal.broken",
        "pod/log/0.tmp",
        "pod/log/1.tmp",
        "pod/log.tmp/0000000000000000-0000000000000000.wal",
        "pod/data/member_id",
        "pod/data/new_member_envs",
        "pod/member_removal.log",
    ];

    fn verdict(change: impl Fn(&Path)) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        ETCDS.iter().for_each(|file| create(root.path(), file));
        fs::create_dir(root.path().join("lost+found")).unwrap();
        change(root.path());
        let paths = Paths { data: "pod/data".into(), wal: Some("pod/log".into()) };
        unsaved(root.path(), &paths.under(root.path())).unwrap()
    }

    fn create(root: &Path, file: &str) {
        fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        fs::write(root.join(file), "").unwrap();
    }

    #[test]
    fn what_etcd_and_the_charts_write_is_no_reason_to_keep_a_volume() {
        assert_eq!(verdict(|root| fs::create_dir_all(root.join("empty/too")).unwrap()), None);
    }

    #[test]
    fn any_other_file_is_named_wherever_it_lies() {
        let others = [
            "audit/trail",
            ".hidden",
            "pod/backup.db",
            "pod/data/member/snap/db.bak",
            "pod/data/member.old/snap/db",
            "pod/data/member/snap/db.tmp",
            "pod/data/member/snap/db.tmp.bak",
            "pod/data/member/snap/tmp-copy",
            "pod/data/member/snap/backup.snap",
            "pod/data/member/snap/before-upgrade.snap.db",
            "pod/data/member/snap/20260104.snap.db",
            "pod/data/member/snap/old-00000000000186a1.snap.db",
            "pod/data/member/snap/00000000000186a1.snap.db.gz",
            "pod/data/member/restored-stepback-notes",
            "pod/log/notes",
            "pod/log/old.wal",
            "pod/log/a.tmp",
            "lost+found/#12",
            "lost+found/#13/db",
            "other-pod/data/member/snap/db",
        ];
        for file in others {
            let why = verdict(|root| create(root, file)).unwrap();
            assert!(why.ends_with(&format!("such as {file}")), "{why}");
        }
        let link = |root: &Path| std::os::unix::fs::symlink("/", root.join("link")).unwrap();
        assert!(verdict(link).unwrap().ends_with("such as link"));
    }

    #[test]
    fn a_lost_and_found_that_cannot_be_listed_is_judged_from_outside() {
        let close =
            |root: &Path| fs::set_permissions(root.join("lost+found"), fs::Permissions::from_mode(0o0)).unwrap();
        assert_eq!(verdict(close), None);

        let root = tempfile::tempdir().unwrap();
        let folder = fs::File::open(root.path()).unwrap();
        let fresh = folder.metadata().unwrap();
        assert!(!looks_used(&fresh));

        // Not every filesystem tells when a folder was made, or counts its subfolders.
        folder.set_modified(fresh.modified().unwrap() + Duration::from_secs(1)).unwrap();
        assert_eq!(looks_used(&folder.metadata().unwrap()), fresh.created().is_ok());
        fs::create_dir(root.path().join("#13")).unwrap();
        folder.set_modified(fresh.modified().unwrap()).unwrap();
        assert_eq!(looks_used(&folder.metadata().unwrap()), fresh.nlink() == 2);
    }
}
