//! Hooks as steps, and the bookkeeping that makes sure that each is taken back.
//!
//! A hook is recorded as in force before it runs. When the request fails or is stopped, the hooks in force are taken
//! back, and the steps from the first of them on are to run again: what followed relied on it. A hook leaves
//! the record only once its undo has succeeded.

mod act;
mod left_over;

use std::cell::Cell;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::act::{REPLICAS_BEFORE, scale_up};
pub use self::left_over::{active_hooks, forget, has_active_hooks, left_over, stuck};
use super::{Application, Velero};
use crate::engine::{Journal, Step};
use crate::failure::{Class, Reason, Result};
use crate::k8s::{ResourceType, Right, rights_of};
use crate::spec::{Entry, Hook, HookAction, hooks_in};

const UNDO_FAILED: &str = "The hook is still active, and each run tries its undo again. \
    If it has been undone some other way, run `stepback release`.";

/// Only names: a command may hold a password, so it is always taken from the document.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HookState {
    pub in_force: Vec<String>,
    /// Those that were taken back early, and have not run again since.
    pub cut_short: Vec<String>,
    /// Those in force that failed everywhere, or had nothing to act on. Their undo may fail for having nothing to undo.
    #[serde(default)]
    pub doubtful: Vec<String>,
}

impl HookState {
    /// Those that an earlier attempt has already undone stay marked.
    fn mark_cut_short(&mut self) {
        self.cut_short.retain(|name| !self.in_force.contains(name));
        self.cut_short.extend(self.in_force.iter().cloned());
    }

    fn remove(&mut self, hook: &str) {
        self.in_force.retain(|name| name != hook);
        self.doubtful.retain(|name| name != hook);
    }
}

/// An operation's choices, whose field for this is named `hooks`.
pub trait HasHooks: Serialize + DeserializeOwned + Clone {
    fn hooks(&self) -> &HookState;
    fn hooks_mut(&mut self) -> &mut HookState;
    fn types(&self) -> &[ResourceType];
    /// Forgets the groups or steps from this one on.
    fn forget_from(&mut self, _work: usize) {}
}

#[derive(Clone, Copy)]
pub struct Hooks<'a> {
    pub velero: &'a Velero,
    pub application: &'a Application,
}

fn step_id(hook: &str) -> String {
    format!("Hook--{hook}")
}

impl<'a> Hooks<'a> {
    /// A step for each hook and each undo, and those that `work` makes of each group or step with its index.
    pub fn steps<T, C: HasHooks>(
        self,
        order: &[Entry<T>],
        journal: &'a Journal<C>,
        mut work: impl FnMut(usize, &T) -> Vec<Step<'a>>,
    ) -> Vec<Step<'a>> {
        let (mut steps, mut index) = (Vec::new(), 0);
        let undo_step = |hook: &Hook| {
            let hook = hook.clone();
            Step::new(format!("Undo--{}", hook.name), "take the hook back", async move || {
                let is_doubtful = journal.choices().hooks().doubtful.contains(&hook.name);
                match self.take_back(journal, &hook).await {
                    Err(failure) if is_doubtful && failure.class != Class::Temporary => {
                        self.velero.cluster.progress.note(failure);
                        journal.choose(|choices| choices.hooks_mut().remove(&hook.name)).await
                    }
                    result => result,
                }
            })
        };
        for entry in order {
            match entry {
                Entry::Work(item) => {
                    steps.extend(work(index, item));
                    index += 1;
                }
                Entry::Hook(hook) => {
                    let (id, summary, hook) = (step_id(&hook.name), summary(hook), hook.clone());
                    steps.push(Step::new(id, summary, async move || self.put_in_force(journal, &hook, index).await));
                }
                Entry::Undo(name) => steps.extend(hooks_in(order).find(|hook| hook.name == *name).map(undo_step)),
            }
        }
        let last: Vec<Step> = hooks_in(order).filter(|hook| hook.is_undone_last).map(undo_step).collect();
        steps.extend(last.into_iter().rev());
        steps
    }

    /// `next` is the index of the first group or step after it.
    async fn put_in_force<C: HasHooks>(&self, journal: &Journal<C>, hook: &Hook, next: usize) -> Result<()> {
        let (name, choices) = (&hook.name, journal.choices());
        // An earlier attempt may have got some of the way, or none, so that its undo may well fail.
        let mut may_be_active = false;
        if choices.hooks().in_force.contains(name) {
            let undone = self.undo(hook, choices.types()).await;
            may_be_active = undone.is_err() && !choices.hooks().doubtful.contains(name);
            self.only_noted(undone)?;
        }
        if hook.undo.is_some() {
            let begin = |choices: &mut C| {
                let state = choices.hooks_mut();
                state.remove(name);
                state.in_force.push(name.clone());
                if state.cut_short.extract_if(.., |other| other == name).count() > 0 {
                    choices.forget_from(next);
                }
            };
            journal.choose(begin).await?;
        }
        let did_nothing = Cell::new(false);
        let result = act::act(&self.velero.cluster, &self.application.namespace, choices.types(), hook, &did_nothing);
        let result = result.await.map_err(|failure| failure.context(format!("hook '{name}'")));
        if hook.undo.is_some() && did_nothing.get() && !may_be_active {
            journal.choose(|choices| choices.hooks_mut().doubtful.push(name.clone())).await?;
        }
        if hook.continues_on_error { self.only_noted(result) } else { result }
    }

    async fn take_back<C: HasHooks>(&self, journal: &Journal<C>, hook: &Hook) -> Result<()> {
        let choices = journal.choices();
        if !choices.hooks().in_force.contains(&hook.name) {
            return Ok(());
        }
        self.undo(hook, choices.types()).await?;
        journal.choose(|choices| choices.hooks_mut().remove(&hook.name)).await
    }

    /// `onError: continue` does not cover this: an application that stays frozen is no success.
    async fn undo(&self, hook: &Hook, types: &[ResourceType]) -> Result<()> {
        let Some(undo) = &hook.undo else { return Ok(()) };
        let undone = act::act(&self.velero.cluster, &self.application.namespace, types, undo, &Cell::default()).await;
        undone.map_err(|failure| {
            let failure = failure.context(format!("the undo of the hook '{}'", hook.name));
            if failure.reason == Reason::HookFailed { failure.hint(UNDO_FAILED) } else { failure }
        })
    }

    /// An outage is still to be retried.
    fn only_noted(&self, result: Result<()>) -> Result<()> {
        match result {
            Err(failure) if failure.class != Class::Temporary => {
                self.velero.cluster.progress.note(failure);
                Ok(())
            }
            result => result,
        }
    }

    /// Takes back every hook in force, the last one first. One that fails does not keep the others in force.
    pub async fn wind_down<T, C: HasHooks>(&self, order: &[Entry<T>], journal: &Journal<C>) -> Result<()> {
        let in_force = journal.choices().hooks().in_force.clone();
        let Some(first) = in_force.first() else { return Ok(()) };
        journal.choose(|choices| choices.hooks_mut().mark_cut_short()).await?;
        journal.rewind_to(&step_id(first)).await?;
        let mut result = Ok(());
        for hook in in_force.iter().rev().filter_map(|name| hooks_in(order).find(|hook| hook.name == *name)) {
            tracing::info!("taking back the hook '{}'", hook.name);
            result = result.and(self.take_back(journal, hook).await);
        }
        result.map_err(|failure| failure.context("still in force"))
    }

    /// What can be known before anything runs.
    pub fn check<T>(&self, order: &[Entry<T>], types: &[ResourceType]) -> Result<()> {
        let check = |hook: &Hook| {
            let checked = act::check(&self.velero.cluster, &self.application.namespace, types, hook);
            checked.map_err(|failure| failure.context(format!("hook '{}'", hook.name)))
        };
        hooks_in(order).flat_map(|hook| [Some(hook), hook.undo.as_deref()]).flatten().try_for_each(check)
    }

    pub fn rights<T>(&self, order: &[Entry<T>]) -> Vec<Right> {
        let needs = |right: &Right, hook: &Hook| match (&hook.action, right.resource.as_str()) {
            (HookAction::Exec { .. }, resource) => resource.starts_with("pods"),
            (HookAction::Check(_), resource) => resource == "*",
            (_, resource) => resource != "pods/exec" && resource != "*",
        };
        let all = rights_of("hooks", Some(&self.application.namespace)).into_iter();
        all.filter(|right| hooks_in(order).any(|hook| needs(right, hook))).collect()
    }
}

fn summary(hook: &Hook) -> String {
    let verb = match hook.action {
        HookAction::Exec { .. } => "run a command in",
        HookAction::ScaleDown => "scale down",
        HookAction::ScaleUp => "scale up",
        HookAction::Check(_) => "wait for",
    };
    format!("{verb} {}", hook.targets.resource)
}
