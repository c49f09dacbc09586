//! The PVCs that no step would fill are restored with their data ahead of all steps, before anything can use them.

use std::collections::BTreeSet;
use std::rc::Rc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::VolumePlan;
use super::planning::CLASSES;
use crate::engine::{Journal, Step};
use crate::failure::{Reason, Result, some_of};
use crate::spec::Filter;
use crate::velero::catalog::CLAIMS;
use crate::velero::item::Item;
use crate::velero::recover::compare::State;
use crate::velero::recover::plan::{Group, PlannedStep};
use crate::velero::recover::restore::Shortfall;
use crate::velero::recover::{Choices, Recover};

/// In the order in which they are done.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Task {
    CreateClasses,
    /// A PVC with a snapshot gets its data with this.
    CreatePvcs,
    FillPvcs,
}

/// One Restore.
#[derive(Clone, Serialize, Deserialize)]
pub struct Round {
    pub task: Task,
    pub backup: String,
    pub names: BTreeSet<String>,
}

impl Recover {
    pub(in crate::velero::recover) fn volume_steps<'a>(
        &'a self,
        journal: &'a Journal<Choices>,
        plan: &VolumePlan,
    ) -> Vec<Step<'a>> {
        let step = |(number, round): (usize, &Round)| {
            let names = some_of(&round.names);
            let summary = match round.task {
                Task::CreateClasses => format!("restore the storage classes {names}"),
                Task::CreatePvcs => format!("restore the PVCs {names}"),
                Task::FillPvcs => format!("restore the files of the PVCs {names}"),
            };
            Step::new(format!("RestoreVolumes-{}", number + 1), summary, async move || {
                self.run_round(journal, number).await
            })
        };
        let summary = "delete the filler pods that an earlier recovery has left";
        let tidy =
            plan.has_old_fillers.then(|| Step::new("RemoveFillers", summary, async || self.remove_fillers().await));
        tidy.into_iter().chain(plan.ahead.iter().enumerate().map(step)).collect()
    }

    async fn run_round(&self, journal: &Journal<Choices>, number: usize) -> Result<()> {
        let choices = journal.choices();
        let set = self.checked(&choices).await?;
        let Round { task, backup, names } = &choices.volumes.ahead[number];
        let group = set.all_backups().find(|group| group.backup == *backup);
        let group =
            group.ok_or_else(|| Reason::SetDamaged.failed(format!("the set no longer has the Backup {backup}")))?;
        // Restores are counted by index, and the steps and the foundation have the first ones.
        let index = set.steps.len() + 1 + number;
        // What the plan has seen for the first step no longer holds.
        self.first_states.take();
        match task {
            Task::CreateClasses => self.create_ahead(journal, index, &only(group, CLASSES, names)).await,
            Task::CreatePvcs => self.create_ahead(journal, index, &only(group, CLAIMS, names)).await,
            Task::FillPvcs => self.fill(journal, index, group, names).await,
        }
    }

    async fn create_ahead(&self, journal: &Journal<Choices>, index: usize, step: &PlannedStep) -> Result<()> {
        let set = self.checked(&journal.choices()).await?;
        self.await_earlier_restore(journal, index, step).await?;
        let states = self.compare(set, &step.objects).await?;
        self.check_unfilled(&journal.choices().volumes, step, step.objects.iter().zip(&states))?;
        let work = step.objects.iter().cloned().zip(states);
        let work = work.filter(|(_, state)| matches!(state, State::Missing | State::Unknown)).collect_vec();
        let mut shortfall = Shortfall::default();
        if !work.is_empty() {
            self.restore_by_velero(journal, index, step, &work, &mut shortfall).await?;
        }
        shortfall.into_result()
    }
}

/// A step for just these objects. One with the very same labels comes along, since Velero cannot be kept from it.
fn only(group: &Rc<Group>, type_name: &str, names: &BTreeSet<String>) -> PlannedStep {
    let of_type = group.items.iter().filter(|item| item.id.type_name == type_name).cloned();
    let (objects, mut left): (Vec<Rc<Item>>, Vec<_>) = of_type.partition(|item| names.contains(item.id.own_name()));
    left.retain(|other| objects.iter().all(|item| item.labels != other.labels));
    let filter = Filter { cluster_scoped: type_name == CLASSES, ..Filter::default() };
    PlannedStep { group: group.clone(), filter, objects, left, ..PlannedStep::default() }
}
