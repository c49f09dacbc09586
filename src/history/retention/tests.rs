use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::world::{Event, World};
use super::*;
use crate::history::VolumeContents;

mod world;

/// A history of one schedule from times and counts, oldest first.
fn history(backups: &[(&str, u64)]) -> Vec<RestorePoint> {
    let backup = |(time, count): &(&str, u64)| RestorePoint {
        contents: Contents { count: Some(*count), ..Contents::default() },
        ..RestorePoint::example(time, "data")
    };
    backups.iter().map(backup).collect()
}

/// The ids that are left after the newest has pruned.
fn left(backups: &[RestorePoint], keep: Keep) -> Vec<&str> {
    let expired = decide(backups, &backups[backups.len() - 1].id, &keep, |_| false).expired;
    backups.iter().map(|backup| backup.id.as_str()).filter(|id| !expired.iter().any(|it| it == id)).collect()
}

#[test]
fn each_tier_keeps_the_newest_of_its_periods() {
    let times = [
        "2025-06-01T00:00",
        "2025-12-31T10:00",
        "2026-11-30T23:00",
        "2026-12-27T08:00",
        // The same ISO week as the three after it.
        "2026-12-28T08:00",
        "2027-01-02T09:00",
        "2027-01-03T09:10",
        "2027-01-03T09:50",
    ];
    let backups = history(&times.map(|time| (time, 100)));
    let none = Keep::default();
    for (keep, expected) in [
        (Keep::last(2), &[6, 7][..]),
        (Keep { hourly: 2, ..none }, &[5, 7]),
        (Keep { daily: 3, ..none }, &[4, 5, 7]),
        (Keep { weekly: 2, ..none }, &[3, 7]),
        (Keep { monthly: 3, ..none }, &[2, 4, 7]),
        (Keep { yearly: 3, ..none }, &[1, 4, 7]),
        (Keep { yearly: 4, ..none }, &[0, 1, 4, 7]),
        (Keep { last: 2, weekly: 2, ..none }, &[3, 6, 7]),
        (Keep::ALL, &[0, 1, 2, 3, 4, 5, 6, 7]),
    ] {
        assert_eq!(left(&backups, keep), expected.iter().map(|index| times[*index]).collect_vec(), "{keep}");
    }
}

#[test]
fn a_drop_is_more_than_half_a_whole_group_or_a_pvcs_data() {
    let count = |count| Contents { count: Some(count), ..Contents::default() };
    let groups = |groups: &[(&str, u64)]| Contents {
        groups: groups.iter().map(|(name, count)| (name.to_string(), *count)).collect(),
        ..count(100)
    };
    let bytes = |bytes| Contents { bytes, ..Contents::default() };
    let pvcs = |pvcs: &[(&str, &str, u64)]| {
        let contents = |volume: &str, bytes| VolumeContents {
            volume: volume.into(),
            is_recovered: volume == "filled",
            has_data: true,
            bytes,
        };
        let pvcs = pvcs.iter().map(|(name, volume, bytes)| (name.to_string(), contents(volume, Some(*bytes))));
        Contents { pvcs: pvcs.collect(), ..count(100) }
    };
    let uncopied = |mut set: Contents| {
        set.pvcs.values_mut().for_each(|pvc| pvc.has_data = false);
        set
    };
    let partial = |uid: &str| Contents { partly_recovered_into: Some(uid.into()), ..count(100) };
    for (earlier, later, expected) in [
        (pvcs(&[("a", "pv", 100), ("b", "pv-b", 9)]), pvcs(&[("a", "pv", 10)]), false),
        (pvcs(&[("a", "pv", 100)]), pvcs(&[("a", "pv", 9)]), true),
        (pvcs(&[("a", "pv", 100)]), pvcs(&[("a", "new", 100)]), true),
        (pvcs(&[("a", "pv", 100)]), pvcs(&[("a", "filled", 100)]), false),
        (pvcs(&[("a", "pv", 100)]), pvcs(&[]), true),
        (pvcs(&[("a", "pv", 100)]), uncopied(pvcs(&[("a", "pv", 100)])), true),
        (uncopied(pvcs(&[("a", "pv", 100)])), pvcs(&[("a", "new", 100)]), false),
        (count(100), partial("new"), true),
        (partial("new"), partial("new"), false),
        (partial("new"), partial("newer"), true),
        (partial("new"), count(100), false),
        (count(100), count(50), false),
        (count(100), count(49), true),
        (count(3), count(1), true),
        (count(1), count(0), true),
        (count(0), count(0), false),
        (groups(&[("a", 1), ("b", 9)]), groups(&[("a", 0), ("b", 9)]), true),
        (groups(&[("a", 1), ("b", 9)]), groups(&[("b", 9)]), true),
        (groups(&[("a", 0), ("b", 9)]), groups(&[("a", 0), ("b", 1), ("c", 0)]), false),
        (bytes(900), Contents { bytes: 400, ..count(5) }, true),
        (bytes(900), Contents { bytes: 900, ..count(0) }, false),
    ] {
        assert_eq!(is_drop(&earlier, &later), expected, "{earlier:?} to {later:?}");
    }
}

#[test]
fn the_last_before_a_drop_is_pinned_and_outlasts_the_evidence() {
    let mut backups = history(&[("2027-01-01T01:00", 90), ("2027-01-01T02:00", 100), ("2027-01-01T03:00", 4)]);
    let decision = decide(&backups, &backups[2].id, &Keep::last(1), |_| false);
    assert_eq!((decision.to_pin, decision.expired), (vec![backups[1].id.clone()], vec![backups[0].id.clone()]));

    backups[1].is_pinned = true;
    backups[2].contents.count = Some(100);
    assert_eq!(left(&backups, Keep::last(1)), [&backups[1].id, &backups[2].id]);
    assert_eq!(last_before_drops(&backups), [&backups[1]]);
}

#[test]
fn worse_backups_expire_among_themselves_and_push_out_no_whole_one() {
    let mut backups =
        history(&["01", "02", "03", "04"].map(|hour| format!("2027-01-01T{hour}:00")).each_ref().map(|it| (&**it, 9)));
    backups[1..].iter_mut().for_each(|backup| backup.state = State::Incomplete);
    assert_eq!(left(&backups, Keep::last(1)), [&backups[0].id, &backups[3].id]);
    backups[3].state = State::Suspect;
    assert_eq!(left(&backups, Keep::last(1)).len(), 4);
}

fn keeps() -> impl Strategy<Value = Keep> {
    let tiers = (0..3usize, 0..3usize, 0..3usize, 0..2usize);
    let keep = tiers.prop_map(|(last, hourly, daily, weekly)| Keep { last, hourly, daily, weekly, ..Keep::default() });
    keep.prop_filter("it keeps nothing", |keep| *keep != Keep::default())
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let state = prop_oneof![8 => Just(State::Whole), 1 => Just(State::Incomplete), 1 => Just(State::Suspect)];
    let event = prop_oneof![
        12 => (0..2usize, state, prop::bool::weighted(0.2))
            .prop_map(|(schedule, state, is_killed)| Event::Backup { schedule, state, is_killed }),
        2 => any::<usize>().prop_map(Event::Resume),
        3 => (0..2usize, 0..200u64).prop_map(|(group, objects)| Event::Change { group, objects }),
        1 => (0..2usize).prop_map(|group| Event::Change { group, objects: 0 }),
        1 => Just(Event::Replace),
        2 => any::<usize>().prop_map(Event::BeginRestore),
        1 => any::<bool>().prop_map(|is_partial| Event::FinishRestore { is_partial }),
        1 => any::<usize>().prop_map(Event::Damage),
        3 => (1..3000i64).prop_map(Event::Minutes),
    ];
    prop::collection::vec(event, 0..120)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_history_loses_a_backup_that_it_needs(keep in [keeps(), keeps()], events in events()) {
        let mut world = World::new(keep, |backups, own, keep, chosen| decide(backups, own, keep, |id| chosen.contains(id)));
        for event in events {
            prop_assert_eq!(world.apply(event), Ok(()));
        }
    }
}

/// Each of these hides one fact from `decide`, or throws a part of its answer away.
#[test]
fn the_model_finds_each_rule_that_is_left_out() {
    fn blind(
        backups: &[RestorePoint],
        own: &str,
        keep: &Keep,
        chosen: &BTreeSet<String>,
        hide: fn(&mut RestorePoint),
    ) -> Decision {
        decide(&backups.iter().cloned().update(hide).collect_vec(), own, keep, |id| chosen.contains(id))
    }
    let faulty: [(&str, world::Decide); 8] = [
        ("another document's", |b, o, k, c| {
            blind(b, o, k, c, |it| it.document = it.document.as_ref().map(|_| "one".into()))
        }),
        ("another lineage's", |b, o, k, c| blind(b, o, k, c, |it| it.lineage.origin.clear())),
        ("before a drop", |b, o, k, c| blind(b, o, k, c, |it| it.contents = Contents::default())),
        ("before a drop", |b, o, k, c| blind(b, o, k, c, |it| it.is_pinned = false)),
        ("newest whole", |b, o, k, c| blind(b, o, k, c, |it| it.is_damaged = false)),
        ("chosen", |b, o, k, _| decide(b, o, k, |_| false)),
        ("newer", |b, o, k, c| {
            let own = b.iter().find(|it| it.id == o);
            let is_sibling = |it: &&RestorePoint| {
                own.is_some_and(|own| (&own.document, &own.lineage.origin) == (&it.document, &it.lineage.origin))
            };
            decide(b, b.iter().rfind(is_sibling).map_or(o, |newest| &newest.id), k, |id| c.contains(id))
        }),
        ("too many", |_, _, _, _| Decision::default()),
    ];
    for (rule, decide) in faulty {
        let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
        let mut runner = proptest::test_runner::TestRunner::new(config);
        let is_found = (0..2000).any(|_| {
            let (keep, events) =
                proptest::strategy::ValueTree::current(&([keeps(), keeps()], events()).new_tree(&mut runner).unwrap());
            let mut world = World::new(keep, decide);
            events.into_iter().try_for_each(|event| world.apply(event)).is_err_and(|broken| broken.contains(rule))
        });
        assert!(is_found, "{rule}");
    }
}
