//! Looks through a replaced volume for what a snapshot of the live cluster does not hold.

use std::path::{Path, PathBuf};
use std::{fs, io};

use wildmatch::WildMatch;

use super::{Paths, bolt, contents, failure};
use crate::failure::{Result, some_of};

/// Enough to tell whose they are, and few enough for a pod's termination message.
const MAX_NAMED: usize = 5;
const MAX_NAME_LENGTH: usize = 120;

/// Why the volume at `root` must be kept, if it must. `paths` lie below `root`.
///
/// `saved_revision` is for a member that was not running, whose keys need not be those of the cluster that was saved.
pub fn unsaved(root: &Path, paths: &Paths, saved_revision: Option<i64>) -> Result<Option<String>> {
    let foreign = foreign_files(root, paths).map_err(failure)?;
    if !foreign.is_empty() {
        let shorten = |path: &PathBuf| path.to_string_lossy().chars().take(MAX_NAME_LENGTH).collect::<String>();
        return Ok(Some(format!("holds files that are not etcd's, such as {}", some_of(foreign.iter().map(shorten)))));
    }
    let Some(saved) = saved_revision else { return Ok(None) };
    let revision = fs::File::open(paths.db()).and_then(bolt::Db::open).and_then(|db| contents::last_revision(&db));
    match revision {
        Ok(revision) if revision > saved => Ok(Some(format!("is at revision {revision}, past the saved {saved}"))),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failure(error)),
        _ => Ok(None),
    }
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
            if kind.is_dir() && path != root.join("lost+found") {
                folders.push(path);
            } else if kind.is_symlink() || (kind.is_file() && !is_etcds(&path, paths)) {
                found.push(path.strip_prefix(root).unwrap_or(&path).to_owned());
                if found.len() == MAX_NAMED {
                    return Ok(found);
                }
            }
        }
    }
    Ok(found)
}

/// It goes by names as well as by folders, so that a copy which someone has left beside the database is not etcd's.
fn is_etcds(file: &Path, paths: &Paths) -> bool {
    const LOG: &[&str] = &["*.wal", "*.wal.broken", "?.tmp"];
    const SNAP: &[&str] = &["db", "db.tmp*", "tmp*", "*.snap", "*.snap.db", "*.snap.broken"];
    // Bitnami's scripts keep track of the membership in these.
    const BITNAMI: &[&str] = &["member_id", "new_member_envs", "member_removal.log", ".disaster_recovery"];
    let known = [
        (paths.wal(), LOG),
        (paths.wal().with_added_extension("tmp"), LOG),
        (paths.member().join("snap"), SNAP),
        // Our own marker, from an earlier restore.
        (paths.member(), &["restored-stepback-*"]),
        (paths.data.clone(), BITNAMI),
        (paths.data.parent().unwrap_or(&paths.data).to_owned(), BITNAMI),
    ];
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let mut patterns = known.iter().filter(|(folder, _)| file.parent() == Some(folder)).flat_map(|(_, names)| *names);
    patterns.any(|pattern| WildMatch::new(pattern).matches(&name))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ETCDS: [&str; 9] = [
        "pod/data/member/snap/db",
        "pod/data/member/snap/0000000000000002-00000000000186a1.snap",
        "pod/data/member/restored-stepback-0123",
        "pod/log/0000000000000000-0000000000000000.wal",
        "pod/log/0.tmp",
        "pod/data/member_id",
        "pod/data/new_member_envs",
        "pod/member_removal.log",
        "lost+found/#12",
    ];

    fn verdict(change: impl Fn(&Path), saved_revision: Option<i64>) -> Result<Option<String>> {
        let root = tempfile::tempdir().unwrap();
        ETCDS.iter().for_each(|file| create(root.path(), file));
        change(root.path());
        let paths = Paths { data: "pod/data".into(), wal: Some("pod/log".into()) };
        unsaved(root.path(), &paths.under(root.path()), saved_revision)
    }

    fn create(root: &Path, file: &str) {
        fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        fs::write(root.join(file), "").unwrap();
    }

    #[test]
    fn what_etcd_and_the_charts_write_is_no_reason_to_keep_a_volume() {
        assert_eq!(verdict(|root| fs::create_dir_all(root.join("empty/too")).unwrap(), None).unwrap(), None);
    }

    #[test]
    fn any_other_file_is_named_wherever_it_lies() {
        let others = [
            "audit/trail",
            ".hidden",
            "pod/backup.db",
            "pod/data/member/snap/db.bak",
            "pod/data/member.old/snap/db",
            "pod/log/notes",
            "other-pod/data/member/snap/db",
        ];
        for file in others {
            let why = verdict(|root| create(root, file), None).unwrap().unwrap();
            assert!(why.ends_with(&format!("such as {file}")), "{why}");
        }
        let link = |root: &Path| std::os::unix::fs::symlink("/", root.join("link")).unwrap();
        assert!(verdict(link, None).unwrap().unwrap().ends_with("such as link"));
    }

    #[test]
    fn a_stopped_members_database_that_cannot_be_compared_is_not_taken_for_saved() {
        assert!(verdict(|_| {}, Some(7)).is_err());
        let remove = |root: &Path| fs::remove_file(root.join(ETCDS[0])).unwrap();
        assert_eq!(verdict(remove, Some(7)).unwrap(), None);
    }
}
