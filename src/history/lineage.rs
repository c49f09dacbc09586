//! Which backups are of the same data, and so which one "the newest" means.
//!
//! A rebuilt cluster may back up its empty namespace or database before anyone restores it. Such a backup is the
//! newest, but it must never pass for the latest of the old data.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::{RestorePoint, State};
use crate::failure::{Reason, Result, some_of};

/// Sorts backups into lineages. Each has its newest backup first, and the one with the newest backup comes first.
pub fn lineages(backups: &[RestorePoint]) -> Vec<Vec<&RestorePoint>> {
    fn root<'a>(links: &BTreeMap<&'a str, &'a str>, origin: &'a str) -> &'a str {
        std::iter::successors(Some(origin), |origin| links.get(origin).copied()).last().unwrap_or(origin)
    }
    let mut links = BTreeMap::new();
    for RestorePoint { lineage, .. } in backups {
        for earlier in &lineage.restored_from {
            let from = root(&links, &lineage.origin);
            let to = root(&links, earlier);
            if from != to {
                links.insert(from, to);
            }
        }
    }
    let age = |backup: &RestorePoint| (backup.time, backup.id.clone());
    let newest_first = backups.iter().sorted_by_cached_key(|backup| age(backup)).rev();
    let lineages = newest_first.into_group_map_by(|backup| root(&links, &backup.lineage.origin));
    lineages.into_values().sorted_by_cached_key(|lineage| age(lineage[0])).rev().collect()
}

/// The backup that a restore takes if it names none: the newest, or the newest at or before `time`.
///
/// It is refused if other data was backed up before it, unless a restore has settled which data is meant. So is a
/// backup of nothing, where an earlier one holds something.
pub(super) fn newest(backups: &[RestorePoint], time: Option<Timestamp>) -> Result<Option<&RestorePoint>> {
    let is_candidate = |backup: &&RestorePoint| {
        !matches!(backup.state, State::Suspect | State::BeforeRestore) && time.is_none_or(|time| backup.time <= time)
    };
    let heads = lineages(backups).into_iter().filter_map(|lineage| lineage.into_iter().find(is_candidate));
    let heads = heads.sorted_by_key(|head| head.time).rev().collect_vec();
    let Some(&newest) = heads.first() else { return Ok(None) };
    if heads.len() > 1 && !newest.lineage.is_restored {
        return Err(Reason::SeveralLines.refused(format!(
            "the backups come from unrelated data, so the newest may be of an empty replacement; \
             each lineage's newest: {}",
            some_of(heads.iter().map(|head| format!("{} of {}", head.id, head.time)))
        )));
    }
    let with_data = backups.iter().filter(is_candidate).filter(|backup| backup.contents.count != Some(0));
    match with_data.max_by_key(|backup| backup.time) {
        Some(earlier) if newest.contents.count == Some(0) => Err(Reason::SeveralLines
            .refused(format!("the newest backup, {newest}, is empty; the last that is not is {earlier}"))),
        _ => Ok(Some(newest)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::{History, Lineage, Unreadable};

    fn at(hour: u8, origin: &str) -> RestorePoint {
        RestorePoint::example(&format!("2027-01-01T{hour:02}:00"), origin)
    }

    fn restored(backup: RestorePoint) -> RestorePoint {
        RestorePoint { lineage: backup.lineage.restored(), ..backup }
    }

    /// The hour of the backup that is chosen.
    fn chosen(backups: &[RestorePoint], hour: Option<u8>) -> Result<Option<i64>, Reason> {
        let found = newest(backups, hour.map(|hour| at(hour, "").time)).map_err(|failure| failure.reason)?;
        Ok(found.map(|backup| backup.time.as_second() / 3600 % 24))
    }

    #[test]
    fn an_empty_replacement_is_never_chosen_unasked() {
        let backups = [at(1, "good"), at(2, "good"), at(4, "empty")];
        assert_eq!(chosen(&backups, Some(0)), Ok(None));
        assert_eq!(chosen(&backups, Some(1)), Ok(Some(1)));
        assert_eq!(chosen(&backups, Some(3)), Ok(Some(2)));
        for hour in [Some(4), Some(23), None] {
            assert_eq!(chosen(&backups, hour), Err(Reason::SeveralLines));
        }
        let refusal = newest(&backups, None).unwrap_err().message;
        assert!(refusal.contains(&backups[1].id) && refusal.contains(&backups[2].id), "{refusal}");
    }

    #[test]
    fn a_restore_settles_the_choice_from_then_until_the_next_replacement() {
        let mut backups = vec![at(1, "good"), at(2, "empty"), restored(at(4, "good"))];
        assert_eq!(chosen(&backups, None), Ok(Some(4)));
        assert_eq!(chosen(&backups, Some(3)), Err(Reason::SeveralLines));
        backups.push(at(5, "emptied again"));
        assert_eq!(chosen(&backups, None), Err(Reason::SeveralLines));
        assert_eq!(chosen(&backups, Some(4)), Ok(Some(4)));
    }

    #[test]
    fn a_backup_of_nothing_is_chosen_only_if_all_are() {
        let mut emptied = at(2, "good");
        emptied.contents.count = Some(0);
        assert_eq!(chosen(&[emptied.clone()], None), Ok(Some(2)));
        assert_eq!(chosen(&[emptied.clone(), at(3, "good")], Some(2)), Ok(Some(2)));
        assert_eq!(chosen(&[at(1, "good"), emptied], None), Err(Reason::SeveralLines));
    }

    #[test]
    fn an_unreadable_file_stops_the_choice_only_where_it_may_be_the_one_meant() {
        let is_refused = |backup: RestorePoint, hour: Option<u8>| {
            let file = Unreadable { path: String::new(), problem: String::new(), time: hour.map(|it| at(it, "").time) };
            History::new(vec![(backup, ())], vec![file]).newest(None).is_err()
        };
        let replacement = RestorePoint { lineage: Lineage::begun("new".into(), true), ..at(2, "") };
        assert!(!is_refused(at(2, "good"), None));
        assert!(!is_refused(at(2, "good"), Some(1)));
        assert!(is_refused(at(2, "good"), Some(3)));
        assert!(is_refused(replacement.clone(), None));
        assert!(!is_refused(restored(replacement), None));
    }

    #[test]
    fn links_of_the_first_release_still_join_their_origins() {
        let mut recovered = at(3, "new");
        recovered.lineage.restored_from.push("old".into());
        assert_eq!(chosen(&[at(1, "old"), recovered], None), Ok(Some(3)));
    }

    #[test]
    fn what_is_suspect_or_was_saved_by_a_restore_is_neither_chosen_nor_a_rival() {
        for state in [State::Suspect, State::BeforeRestore] {
            for origin in ["good", "other"] {
                assert_eq!(chosen(&[at(1, "good"), RestorePoint { state, ..at(2, origin) }], None), Ok(Some(1)));
            }
        }
    }
}
