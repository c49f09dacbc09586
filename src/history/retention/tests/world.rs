//! A target, two schedules and a repository. It knows the truth about its data, and judges every deletion by that.

use std::collections::BTreeSet;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::history::retention::{Decision, Keep};
use crate::history::{Contents, Lineage, RestorePoint, State};

pub type Decide = fn(&[RestorePoint], &str, &Keep, &BTreeSet<String>) -> Decision;

/// A number picks among whatever there is at the time.
#[derive(Clone, Debug)]
pub enum Event {
    /// A run that is killed has committed its backup, and not pruned.
    Backup {
        schedule: usize,
        state: State,
        is_killed: bool,
    },
    Resume(usize),
    Change {
        group: usize,
        objects: u64,
    },
    /// The target is lost, and comes back empty.
    Replace,
    BeginRestore(usize),
    FinishRestore {
        is_partial: bool,
    },
    Damage(usize),
    Minutes(i64),
}

pub struct World {
    keep: [Keep; 2],
    decide: Decide,
    now: Timestamp,
    lineage: Lineage,
    groups: [u64; 2],
    /// Oldest first.
    repository: Vec<RestorePoint>,
    /// Backups and their schedules.
    killed: Vec<(RestorePoint, usize)>,
    chosen: BTreeSet<String>,
    /// Noted when the drop happens, and not worked out from what is left in the repository.
    before_drops: BTreeSet<String>,
}

fn is_sibling(one: &RestorePoint, other: &RestorePoint) -> bool {
    one.document == other.document && one.lineage.origin == other.lineage.origin
}

impl World {
    pub fn new(keep: [Keep; 2], decide: Decide) -> Self {
        Self {
            keep,
            decide,
            now: Timestamp::UNIX_EPOCH,
            lineage: Lineage::new("first".into()),
            groups: [100, 10],
            repository: Vec::new(),
            killed: Vec::new(),
            chosen: BTreeSet::new(),
            before_drops: BTreeSet::new(),
        }
    }

    /// The error names the rule that a run has broken.
    pub fn apply(&mut self, event: Event) -> Result<(), String> {
        self.now += SignedDuration::from_mins(1);
        let stored = self.repository.len();
        match event {
            Event::Backup { schedule, state, is_killed } => {
                let own = self.commit(Some(schedule), state);
                if !is_killed {
                    return self.prune(&own, schedule);
                }
                self.killed.push((own, schedule));
            }
            Event::Resume(pick) if !self.killed.is_empty() => {
                let (own, schedule) = self.killed.remove(pick % self.killed.len());
                return self.prune(&own, schedule);
            }
            Event::Change { group, objects } => self.groups[group] = objects,
            Event::Replace => (self.lineage, self.groups) = (Lineage::new(self.now.to_string()), [0, 0]),
            Event::BeginRestore(pick) if stored > 0 => {
                _ = self.chosen.insert(self.repository[pick % stored].id.clone())
            }
            Event::FinishRestore { is_partial } => self.finish_restore(is_partial),
            Event::Damage(pick) if stored > 0 => self.repository[pick % stored].is_damaged = true,
            Event::Minutes(minutes) => self.now += SignedDuration::from_mins(minutes),
            Event::Resume(_) | Event::BeginRestore(_) | Event::Damage(_) => {}
        }
        Ok(())
    }

    fn finish_restore(&mut self, is_partial: bool) {
        let Some(id) = self.chosen.pop_first() else { return };
        self.commit(None, State::BeforeRestore);
        let backup = self.repository.iter().find(|backup| backup.id == id).expect("what is chosen stays");
        self.lineage = backup.lineage.restored();
        self.groups = [backup.contents.groups["0"], if is_partial { 0 } else { backup.contents.groups["1"] }];
    }

    fn commit(&mut self, schedule: Option<usize>, state: State) -> RestorePoint {
        let groups = self.groups.iter().enumerate().map(|(index, count)| (index.to_string(), *count)).collect();
        let backup = RestorePoint {
            id: self.now.to_string(),
            time: self.now,
            document: schedule.map(|schedule| schedule.to_string()),
            lineage: self.lineage.clone(),
            state,
            is_damaged: false,
            contents: Contents { count: Some(self.groups.iter().sum()), groups, ..Contents::default() },
            is_pinned: false,
        };
        self.repository.push(backup.clone());
        backup
    }

    /// A drop counts from the first run that can see both of its sides.
    fn note_drops(&mut self, own: &RestorePoint) {
        let is_good = |it: &&RestorePoint| is_sibling(it, own) && it.state == State::Whole && !it.is_damaged;
        let good: Vec<_> = self.repository.iter().filter(is_good).collect();
        for pair in good.windows(2) {
            let (before, after) = (&pair[0].contents, &pair[1].contents);
            let has_emptied = before.groups.iter().any(|(name, count)| *count > 0 && after.groups[name] == 0);
            if has_emptied || after.count.map(|count| 2 * count) < before.count {
                self.before_drops.insert(pair[0].id.clone());
            }
        }
    }

    fn prune(&mut self, own: &RestorePoint, schedule: usize) -> Result<(), String> {
        let keep = self.keep[schedule];
        let Decision { to_pin, expired, .. } = (self.decide)(&self.repository, &own.id, &keep, &self.chosen);
        let is_usable = |it: &RestorePoint| it.id == own.id && !it.is_damaged && it.state != State::Suspect;
        let may_prune = self.repository.iter().any(is_usable);
        if may_prune {
            self.note_drops(own);
        }
        let is_good = |it: &&RestorePoint| is_sibling(it, own) && it.state == State::Whole && !it.is_damaged;
        let good = self.repository.iter().rev().filter(is_good).filter(|it| it.time <= own.time);
        let newest_good: Vec<_> = good.take(keep.last.max(1)).collect();
        for gone in self.repository.iter().filter(|backup| expired.contains(&backup.id)) {
            let rules = [
                (gone.document != own.document, "another document's"),
                (gone.lineage.origin != own.lineage.origin, "another lineage's"),
                (gone.time >= own.time, "newer than the run, or its own"),
                (self.chosen.contains(&gone.id), "chosen by a restore"),
                (self.before_drops.contains(&gone.id), "the last before a drop"),
                (newest_good.contains(&gone), "among the newest whole ones"),
                (!may_prune, "pruned by a run with no good backup"),
            ];
            if let Some((_, rule)) = rules.iter().find(|(is_broken, _)| *is_broken) {
                return Err(format!("{} is {rule}", gone.id));
            }
        }
        self.repository.retain(|backup| !expired.contains(&backup.id));
        self.repository.iter_mut().for_each(|backup| backup.is_pinned |= to_pin.contains(&backup.id));

        // Whole backups, and all together, may each fill the counts.
        let is_counted = |it: &&RestorePoint| {
            is_sibling(it, own) && it.time <= own.time && !it.is_pinned && !self.chosen.contains(&it.id)
        };
        let counted = self.repository.iter().filter(is_counted).count();
        let limit = 2 * (keep.last + keep.hourly + keep.daily + keep.weekly);
        if may_prune && counted > limit { Err(format!("{counted} are too many for {keep}")) } else { Ok(()) }
    }
}
