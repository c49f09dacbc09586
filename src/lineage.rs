//! Which backups descend from the same data.
//!
//! A rebuilt cluster may back up its empty namespace or database before anyone restores it. Such a backup is the
//! newest, but it must never pass for the latest of the old data. So every backup names its origin, a restore links
//! a new origin to an old one, and the backups of linked origins form a line.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use crate::failure::{Reason, Result, some_of};

pub trait Descendant {
    /// What users call it.
    fn id(&self) -> &str;
    fn time(&self) -> Timestamp;
    fn origin(&self) -> &str;
    /// The origins whose data had been restored into this one.
    fn restored_from(&self) -> &[String];
}

/// Sorts backups into lines, each with its newest first, the line with the newest backup first.
fn lines<T: Descendant>(backups: &[T]) -> Vec<Vec<&T>> {
    fn root<'a>(links: &BTreeMap<&'a str, &'a str>, origin: &'a str) -> &'a str {
        std::iter::successors(Some(origin), |origin| links.get(origin).copied()).last().unwrap_or(origin)
    }
    let mut links = BTreeMap::new();
    for backup in backups {
        for earlier in backup.restored_from() {
            let (from, to) = (root(&links, backup.origin()), root(&links, earlier));
            if from != to {
                links.insert(from, to);
            }
        }
    }
    let newest_first = backups.iter().sorted_by_key(|backup| backup.time()).rev();
    let lines = newest_first.into_group_map_by(|backup| root(&links, backup.origin()));
    lines.into_values().sorted_by_key(|line| line[0].time()).rev().collect()
}

/// The other backups in the line of the one with this id, newest first.
pub fn kin<'a, T: Descendant>(backups: &'a [T], id: &str) -> Vec<&'a T> {
    let line = lines(backups).into_iter().find(|line| line.iter().any(|backup| backup.id() == id));
    line.into_iter().flatten().filter(|backup| backup.id() != id).collect()
}

/// The newest backup at or before `time`. Without a time, the newest of all, unless there are several lines.
pub fn newest<T: Descendant>(backups: &[T], time: Option<Timestamp>) -> Result<Option<&T>> {
    if let Some(time) = time {
        return Ok(backups.iter().filter(|backup| backup.time() <= time).max_by_key(|backup| backup.time()));
    }
    let heads = lines(backups).into_iter().map(|line| line[0]).collect_vec();
    if heads.len() > 1 {
        let heads = some_of(heads.iter().map(|head| format!("{} of {}", head.id(), head.time())));
        return Err(Reason::SeveralLines.refused(format!(
            "the backups come from unrelated data, so the newest may be of an empty replacement; each line's newest: {heads}"
        )));
    }
    Ok(heads.first().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug)]
    struct Backup(&'static str, i64, &'static str, Vec<String>);

    impl Descendant for Backup {
        fn id(&self) -> &str {
            self.0
        }
        fn time(&self) -> Timestamp {
            at(self.1)
        }
        fn origin(&self) -> &str {
            self.2
        }
        fn restored_from(&self) -> &[String] {
            &self.3
        }
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn an_empty_replacement_is_never_taken_for_the_latest() {
        let mut backups = vec![Backup("good", 1, "old", vec![]), Backup("empty", 2, "new", vec![])];
        let refusal = newest(&backups, None).unwrap_err();
        assert!(refusal.message.contains("empty of") && refusal.message.contains("good of"));

        backups.push(Backup("recovered", 3, "new", vec!["old".into()]));
        assert_eq!(newest(&backups, None).unwrap().unwrap().0, "recovered");
    }

    #[test]
    fn a_time_picks_the_newest_at_or_before_it() {
        let backups = [Backup("b", 20, "x", vec![]), Backup("a", 10, "x", vec![]), Backup("c", 30, "y", vec![])];
        let picked = |second| newest(&backups, Some(at(second))).unwrap().map(|backup| backup.0);
        assert_eq!([picked(9), picked(10), picked(29), picked(30)], [None, Some("a"), Some("b"), Some("c")]);
    }
}
