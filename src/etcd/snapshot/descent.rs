//! Which lineage the live data is of, judged by what etcd says of itself.
//!
//! The cluster id alone cannot tell: an etcd that has lost its volumes starts empty under the id that it had before.

use itertools::Itertools;

use super::agreement::Source;
use super::sample::LiveKeys;
use crate::etcd::member::Trouble;
use crate::etcd::notes::Note;
use crate::etcd::repository::{KeyHash, Published};
use crate::failure::Result;
use crate::history::{History, Lineage};
use crate::names;

/// What the live cluster says of itself.
#[derive(Clone, Copy)]
struct Live {
    hash: KeyHash,
    raft_term: u64,
}

pub async fn lineage_of(
    source: &Source,
    keys: &LiveKeys,
    history: &History<Published>,
    restores: &[Note],
) -> Result<Lineage> {
    let live = Live { hash: source.hash, raft_term: source.member.status.raft_term() };
    // Two clusters may write to one folder, so each lineage's newest is tried.
    let trusted = history.iter().filter(|(_, snapshot)| snapshot.suspicion.is_none());
    for (point, snapshot) in trusted.unique_by(|(point, _)| &point.lineage.origin) {
        let by_keys = || snapshot.key_sample.as_ref().is_none_or(|then| keys.may_descend_from(then));
        if may_continue(snapshot, live) && has_its_history(source, snapshot).await?.unwrap_or_else(by_keys) {
            return Ok(point.lineage.clone());
        }
    }
    let begun = || Lineage::begun(names::random(), !history.points().is_empty());
    let has_its_keys = |snapshot: &Published| snapshot.key_sample.as_ref().is_some_and(|then| keys.descend_from(then));
    Ok(without_hashes(history, restores, live, has_its_keys).unwrap_or_else(begun))
}

/// None of these goes back while a cluster keeps its data.
fn may_continue(snapshot: &Published, live: Live) -> bool {
    snapshot.key_hash.is_some_and(|then| {
        then.cluster_id == live.hash.cluster_id
            && then.revision <= live.hash.revision
            && then.compact_revision <= live.hash.compact_revision
            && snapshot.raft_term <= live.raft_term
    })
}

/// Tells a replacement that has overtaken the old revision. `None` if the hashes cannot be compared.
async fn has_its_history(source: &Source, snapshot: &Published) -> Result<Option<bool>> {
    let Source { member, hash: now, .. } = source;
    // The hash of a member that is in doubt proves nothing, and releases of etcd may hash differently.
    let is_comparable = source.suspicion.is_none() && snapshot.etcd_version == member.status.version();
    let Some(then) = snapshot.key_hash.filter(|then| is_comparable && then.compact_revision == now.compact_revision)
    else {
        return Ok(None);
    };
    if then.revision == now.revision {
        return Ok(Some(then == *now));
    }
    match member.hash_at(then.revision).await {
        Ok(again) => Ok((again.compact_revision == then.compact_revision).then_some(again == then)),
        Err(Trouble::Compacted) => Ok(None),
        Err(trouble) => Err(trouble.failure(&member.pod)),
    }
}

/// For the first snapshot after a restore, a rollback, or an upgrade from the first release.
fn without_hashes(
    history: &History<Published>,
    restores: &[Note],
    live: Live,
    has_its_keys: impl Fn(&Published) -> bool,
) -> Option<Lineage> {
    let has_started_it = |note: &&Note| {
        // Notes of the first release have no cluster id. Their revision is far above any replacement's.
        let is_its = note.cluster_id.map_or(note.origin.is_some(), |id| id == live.hash.cluster_id);
        is_its && note.revision <= live.hash.revision
    };
    let Some(note) = restores.iter().filter(has_started_it).max_by_key(|note| note.revision) else {
        let (point, newest) = history.iter().next()?;
        return (newest.key_hash.is_none() && newest.revision <= live.hash.revision).then(|| point.lineage.clone());
    };
    if note.rolled_back {
        let saved = |(_, it): &(_, &Published)| it.is_before_restore && it.request_id == note.request_id;
        // Nothing was saved of a cluster that had no quorum.
        let by_keys = || history.iter().find(|(_, snapshot)| has_its_keys(snapshot));
        return history.iter().find(saved).or_else(by_keys).map(|(point, _)| point.lineage.clone());
    }
    // Another tool's snapshot begins a lineage of its own.
    let origin = note.origin.clone().unwrap_or_else(names::random);
    let known = history.points().iter().find(|point| point.lineage.origin == origin);
    Some(known.map_or_else(|| Lineage::new(origin), |point| point.lineage.clone()).restored())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;

    use super::*;
    use crate::etcd::datadir::REVISION_MARGIN;

    const THEN: KeyHash = KeyHash { cluster_id: 1, revision: 50, compact_revision: 10, hash: 0 };

    fn snapshot(origin: &str) -> Published {
        Published {
            lineage: Lineage::new(origin.into()),
            revision: THEN.revision,
            key_hash: Some(THEN),
            raft_term: 4,
            ..Published::default()
        }
    }

    fn live(cluster_id: u64, revision: i64) -> Live {
        Live { hash: KeyHash { cluster_id, revision, ..THEN }, raft_term: 4 }
    }

    fn origin(snapshots: &[Published], restores: &[Note], live: Live) -> Option<(String, bool)> {
        let points = snapshots.iter().map(|it| (it.point(Some(it.size), false), it.clone())).collect();
        without_hashes(&History::new(points, Vec::new()), restores, live, |it| it.lineage.origin == "same keys")
            .map(|it| (it.origin, it.is_restored))
    }

    fn restore() -> Note {
        Note {
            request_id: "back".into(),
            meaning: String::new(),
            time: Timestamp::UNIX_EPOCH,
            revision: REVISION_MARGIN,
            cluster_id: Some(2),
            origin: Some("good".into()),
            rolled_back: false,
        }
    }

    #[test]
    fn whatever_has_gone_back_shows_a_replacement() {
        assert!(may_continue(&snapshot("good"), live(1, 50)));
        assert!(may_continue(&snapshot("good"), live(1, 51)));
        let uncompacted = Live { hash: KeyHash { compact_revision: -1, ..THEN }, raft_term: 4 };
        for replaced in [live(2, 51), live(1, 49), Live { raft_term: 2, ..live(1, 51) }, uncompacted] {
            assert!(!may_continue(&snapshot("good"), replaced));
        }
    }

    #[test]
    fn a_restore_counts_only_for_the_cluster_that_it_started() {
        let snapshots = [snapshot("good")];
        for note in [restore(), Note { cluster_id: None, ..restore() }] {
            let notes = [note];
            assert_eq!(origin(&snapshots, &notes, live(2, REVISION_MARGIN + 1)), Some(("good".into(), true)));
            assert_eq!(origin(&snapshots, &notes, live(2, 60)), None);
        }
        assert_eq!(origin(&snapshots, &[restore()], live(3, REVISION_MARGIN + 1)), None);
    }

    #[test]
    fn a_rollback_goes_back_to_the_lineage_that_the_restore_had_saved() {
        let saved = Published { is_before_restore: true, request_id: "back".into(), ..snapshot("before") };
        let notes = [Note { rolled_back: true, origin: None, ..restore() }];
        let after = live(2, REVISION_MARGIN);
        assert_eq!(origin(&[snapshot("good"), saved], &notes, after), Some(("before".into(), false)));
        assert_eq!(origin(&[snapshot("good")], &notes, after), None);
        assert_eq!(
            origin(&[snapshot("good"), snapshot("same keys")], &notes, after),
            Some(("same keys".into(), false))
        );
    }

    #[test]
    fn a_snapshot_of_the_first_release_is_judged_by_its_revision() {
        let snapshots = [Published { key_hash: None, ..snapshot("good") }];
        assert_eq!(origin(&snapshots, &[], live(1, 50)), Some(("good".into(), false)));
        assert_eq!(origin(&snapshots, &[], live(1, 49)), None);
    }
}
