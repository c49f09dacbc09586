//! One step: compare, write what is needed, and account for it. Run again, it does only what is still left.

use std::rc::Rc;

use super::accounting::Tally;
use super::compare::{State, Work};
use super::division::Division;
use super::plan::{CheckedSet, PlannedStep};
use super::{Choices, Recover};
use crate::engine::Journal;
use crate::failure::{Class, Failure, Reason, Result, some_of};
use crate::k8s;
use crate::spec::{HookAction, hooks_in};
use crate::velero::hooks;
use crate::velero::item::{Item, Nature};

/// What has not gone as the comparison foresaw.
#[derive(Default)]
pub struct Shortfall {
    /// The state of each object that could not be written.
    pub unwritten: Vec<State>,
    pub causes: Vec<Failure>,
    /// Those that were missing and yet have not been created: something else was first, or a plugin has declined.
    pub passed_over: Vec<Rc<Item>>,
    /// Of the objects whose state we could not see, by Velero's word.
    pub unseen: Tally,
    /// Those that a copy goes without, because we may not write them and Velero must not.
    pub forgone: Vec<Work>,
}

impl Shortfall {
    /// `found` are the states of those that were passed over.
    fn applied_to(&self, begun: Tally, found: &[State]) -> Tally {
        let found_as = |wanted| found.iter().filter(|state| **state == wanted).count();
        let unwritten = |wanted| self.unwritten.iter().filter(|state| **state == wanted).count();
        let forgone = self.forgone.iter().filter(|(_, state)| *state == State::Missing).count();
        Tally {
            created: begun.created.saturating_sub(unwritten(State::Missing) + found.len() + forgone)
                + self.unseen.created,
            updated: begun.updated.saturating_sub(unwritten(State::Different)) + self.unseen.updated,
            same: begun.same + self.unseen.same + found_as(State::Same),
            different: begun.different + self.unseen.different + found_as(State::Different),
            left: begun.left + found_as(State::Missing) + self.forgone.len(),
            failed: self.unwritten.len(),
        }
    }

    /// Worth another try only if every cause may pass.
    pub fn into_result(self) -> Result<()> {
        let Some(worst) = self.causes.iter().find(|cause| cause.class != Class::Temporary).or(self.causes.first())
        else {
            return Ok(());
        };
        Err(Failure { message: some_of(&self.causes), ..worst.clone() })
    }
}

impl Recover {
    pub(super) async fn restore_step(&self, journal: &Journal<Choices>, index: usize) -> Result<()> {
        let set = self.checked(&journal.choices()).await?;
        let step = &set.steps[index];
        if journal.choices().books.begun.contains_key(&index) {
            self.await_earlier_restore(journal, index, step).await?;
        }
        let states = match self.first_states.take().filter(|_| index == 0) {
            Some(states) => states,
            None => self.compare(set, &step.objects).await?,
        };
        self.check_unfilled(&journal.choices().volumes, step, step.objects.iter().zip(&states))?;
        if !journal.choices().books.begun.contains_key(&index) {
            let found = journal.choices().volumes.as_found(index, step, &states);
            journal.choose(|choices| _ = choices.books.begun.insert(index, step.tally(&found))).await?;
        }

        let mut shortfall = self.write(journal, index, &states).await?;
        shortfall.passed_over.sort_by(|one, other| one.id.cmp(&other.id));
        let found = self.compare(set, &shortfall.passed_over).await?;
        let tally = shortfall.applied_to(journal.choices().books.begun[&index], &found);
        let end = |choices: &mut Choices| {
            choices.books.ended.insert(index, tally);
            choices.books.isolated.set_forgone(index, &shortfall.forgone);
        };
        journal.choose(end).await?;
        let left = step.objects.iter().zip(states).filter(|(_, state)| !step.has_to_write(*state));
        self.note_unrestored(left.chain(shortfall.passed_over.iter().zip(found)).collect());
        shortfall.into_result()?;

        // Unless the order says when, they come up at once, so that the step's gates mean something.
        let scales = hooks_in(&self.protection.recover_order)
            .any(|hook| matches!(hook.action, HookAction::ScaleDown | HookAction::ScaleUp));
        self.scale_up(set, if scales { &[] } else { &set.steps[index..=index] }).await?;
        self.relink(set, &set.steps[..=index], false).await
    }

    fn note_unrestored(&self, unwritten: Vec<(&Rc<Item>, State)>) {
        let notes = [
            (State::Different, "these differ from the set, and are left as they are"),
            (State::Missing, "Velero has declined to restore these"),
        ];
        for (wanted, note) in notes {
            let items = unwritten.iter().filter(|(item, state)| *state == wanted && item.nature != Nature::Volatile);
            let names = some_of(items.map(|(item, _)| &item.id));
            if !names.is_empty() {
                self.velero.cluster.progress.note(format_args!("{note}: {names}"));
            }
        }
    }

    /// It goes on past a rejection, since a later type may be just what an admission webhook is waiting for.
    async fn write(&self, journal: &Journal<Choices>, index: usize, states: &[State]) -> Result<Shortfall> {
        let (set, mut shortfall) = (self.checked(&journal.choices()).await?, Shortfall::default());
        let (step, progress) = (&set.steps[index], &self.velero.cluster.progress);
        let division = if self.lacks_rights.get() { Division::AllToVelero } else { journal.choices().division };
        let lack = || {
            progress.note(format_args!(
                "Velero restores what we have no right to: stepback-recover-target is not bound in {}",
                self.destination.namespace
            ))
        };
        if step
            .objects
            .iter()
            .zip(states)
            .any(|(item, state)| *state == State::Unknown && item.id.namespace().is_some())
        {
            lack();
        }
        for turn in division.turns(step, states) {
            if !turn.is_direct {
                self.restore_by_velero(journal, index, step, &turn.work, &mut shortfall).await?;
                continue;
            }
            if self.lacks_rights.get() || turn.work.iter().all(|(_, state)| *state == State::Unknown) {
                self.forgo(&turn.work, &mut shortfall);
                continue;
            }
            let name = self.restore_name(&journal.choices(), index, step);
            match self.restore_directly(set, step, &name, &turn.work, &mut shortfall).await {
                Err(failure) if failure.reason == Reason::Forbidden => {
                    lack();
                    self.lacks_rights.set(true);
                    return Err(failure.class(Class::Temporary));
                }
                written => written?,
            }
        }
        Ok(shortfall)
    }

    /// Those that a hook had scaled down when they were captured.
    pub(super) async fn scale_up(&self, set: &CheckedSet, steps: &[PlannedStep]) -> Result<()> {
        for item in
            steps.iter().flat_map(|step| &step.objects).filter(|item: &&Rc<Item>| item.nature == Nature::ScaledDown)
        {
            let api = self.api_for(set, item)?;
            if let Some(live) = k8s::get_if_served(&api, item.id.own_name()).await? {
                hooks::scale_up(&api, &live).await?;
            }
        }
        Ok(())
    }
}
