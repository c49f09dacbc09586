//! Which backups may be deleted. `docs/retention.md` has the rules.

use std::collections::BTreeSet;

use itertools::Itertools;
use k8s_openapi::jiff::tz::TimeZone;

use super::{Contents, RestorePoint, State, lineage};

/// How many backups to keep, with restic's meaning. A backup stays if any of the counts keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keep {
    pub last: usize,
    pub hourly: usize,
    pub daily: usize,
    pub weekly: usize,
    pub monthly: usize,
    pub yearly: usize,
}

/// What a run is to do once its own backup is committed. All are ids.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Decision {
    /// To be pinned before anything is deleted, because the backup that shows the drop may go.
    pub to_pin: Vec<String>,
    pub expired: Vec<String>,
    /// These would have expired, but an unfinished request has chosen them.
    pub in_use: Vec<String>,
}

impl Keep {
    pub const UNLIMITED: usize = usize::MAX;
    pub const ALL: Self = Self::last(Self::UNLIMITED);

    pub const fn last(last: usize) -> Self {
        Self { last, hourly: 0, daily: 0, weekly: 0, monthly: 0, yearly: 0 }
    }

    /// Each tier's name and count, and the `strftime` format that tells its periods apart.
    fn tiers(&self) -> [(&'static str, usize, &'static str); 5] {
        [
            ("hourly", self.hourly, "%F %H"),
            ("daily", self.daily, "%F"),
            ("weekly", self.weekly, "%G %V"),
            ("monthly", self.monthly, "%Y %m"),
            ("yearly", self.yearly, "%Y"),
        ]
    }

    /// The ids of those of `backups`, newest first, that stay.
    fn select<'a>(&self, backups: &[&'a RestorePoint]) -> BTreeSet<&'a str> {
        let mut kept = backups.iter().take(self.last).collect_vec();
        for (_, count, format) in self.tiers() {
            let period = |backup: &&&RestorePoint| backup.time.to_zoned(TimeZone::UTC).strftime(format).to_string();
            // The oldest backup fills a tier that is not full yet, so that a young history reaches back to its start.
            kept.extend(backups.iter().unique_by(period).chain(backups.last()).take(count));
        }
        kept.into_iter().map(|backup| backup.id.as_str()).collect()
    }
}

impl Decision {
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let pinned = self.to_pin.iter().map(|id| {
            format!("'{id}' is the last backup before much was lost, so it stays until `stepback delete` names it")
        });
        let in_use = self.in_use.iter().map(|id| format!("'{id}' stays, because an unfinished restore has chosen it"));
        pinned.chain(in_use)
    }
}

impl std::fmt::Display for Keep {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let tiers = self.tiers().map(|(name, count, _)| (name, count));
        let counts = [("last", self.last)].into_iter().chain(tiers).filter(|(_, count)| *count > 0);
        let mut counts = counts.map(|(name, count)| match count {
            Self::UNLIMITED => format!("{name}: unlimited"),
            _ => format!("{name}: {count}"),
        });
        f.write_str(&counts.join(", "))
    }
}

/// Decides for the run that has committed the backup `own`. `is_chosen` tells what unfinished restores have chosen.
pub fn decide(backups: &[RestorePoint], own: &str, keep: &Keep, is_chosen: impl Fn(&str) -> bool) -> Decision {
    let schedules = schedules(backups);
    let is_own = |backup: &&RestorePoint| backup.id == own && backup.is_trusted();
    let found = schedules.iter().find_map(|schedule| Some((schedule, schedule.iter().position(is_own)?)));
    let Some((schedule, place)) = found else { return Decision::default() };
    // A run that is resumed late neither counts nor deletes what has been taken since.
    let older = &schedule[place..];
    let drops = last_before_drops_in(schedule);

    // Whole backups are also counted by themselves, so that a worse backup never takes the place of one.
    let mut kept = keep.select(older);
    kept.extend(keep.select(&whole(older)));
    kept.extend(drops.iter().map(|backup| backup.id.as_str()));
    let is_expired = |backup: &&&RestorePoint| backup.time < older[0].time && !kept.contains(backup.id.as_str());
    let beyond = older.iter().filter(is_expired).map(|backup| backup.id.clone());
    let (in_use, expired) = beyond.partition(|id| is_chosen(id));
    let to_pin = drops.iter().filter(|backup| !backup.is_pinned).map(|backup| backup.id.clone()).collect();
    Decision { to_pin, expired, in_use }
}

/// The backups that stay until `delete` names them, because the next one of their schedule had lost much.
pub fn last_before_drops(backups: &[RestorePoint]) -> Vec<&RestorePoint> {
    schedules(backups).iter().flat_map(|schedule| last_before_drops_in(schedule)).collect()
}

/// The backups that one document has taken of one lineage, newest first. What a restore has saved is in none.
fn schedules(backups: &[RestorePoint]) -> Vec<Vec<&RestorePoint>> {
    let by_document = |lineage: Vec<_>| {
        let scheduled = lineage.into_iter().filter(|backup: &&RestorePoint| backup.state != State::BeforeRestore);
        scheduled.into_group_map_by(|backup| backup.document.clone()).into_values()
    };
    lineage::lineages(backups).into_iter().flat_map(by_document).collect()
}

fn whole<'a>(backups: &[&'a RestorePoint]) -> Vec<&'a RestorePoint> {
    backups.iter().copied().filter(|backup| backup.is_whole()).collect()
}

fn last_before_drops_in<'a>(schedule: &[&'a RestorePoint]) -> Vec<&'a RestorePoint> {
    let trusted = schedule.iter().copied().filter(|backup| backup.is_trusted()).collect_vec();
    // Where the last one before a drop is incomplete, the last whole one is needed too.
    let neighbours = [whole(schedule), trusted].into_iter().flat_map(|backups| backups.into_iter().tuple_windows());
    let found = neighbours.filter(|(later, earlier)| is_drop(&earlier.contents, &later.contents));
    let pinned = schedule.iter().copied().filter(|backup| backup.is_pinned);
    found.map(|(_, earlier)| earlier).chain(pinned).unique_by(|backup| &backup.id).collect()
}

/// Whether more than half has gone, all of a group, or the data of a PVC; or a recovery has brought back only a part.
pub fn is_drop(earlier: &Contents, later: &Contents) -> bool {
    let (before, after) = earlier.count.zip(later.count).unwrap_or((earlier.bytes, later.bytes));
    let has_emptied = |(group, count)| count > &0 && later.groups.get(group).is_none_or(|left: &u64| *left == 0);
    let is_partial =
        later.partly_recovered_into.is_some() && later.partly_recovered_into != earlier.partly_recovered_into;
    after < before.div_ceil(2)
        || earlier.groups.iter().any(has_emptied)
        || has_lost_volume_data(earlier, later)
        || is_partial
}

/// PVCs come and go, and logs shrink, so only the loss of all PVCs counts, or of nearly all that one of them held.
fn has_lost_volume_data(earlier: &Contents, later: &Contents) -> bool {
    earlier.pvcs.iter().filter(|(_, then)| then.has_data).any(|(name, then)| match later.pvcs.get(name) {
        Some(now) => {
            !now.has_data
                || now.has_replaced(then)
                || now.bytes.zip(then.bytes).is_some_and(|(now, then)| now < then.div_ceil(10))
        }
        None => later.pvcs.is_empty(),
    })
}

#[cfg(test)]
mod tests;
