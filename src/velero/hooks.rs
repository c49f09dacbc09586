//! Hooks as steps, and the bookkeeping that makes sure that each is taken back.
//!
//! A hook is recorded as in force before it runs. When the request fails or is stopped, the hooks in force are taken
//! back, and the steps from the first of them on are to run again: what followed relied on it.

mod act;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::act::{REPLICAS_BEFORE, scale_up};
use super::{Application, Velero};
use crate::engine::{Journal, Phase, Record, Request, Step};
use crate::failure::{Class, Result};
use crate::k8s::{self, RecordStore, ResourceType, Right, rights_of};
use crate::spec::{Entry, Hook, HookAction, Protection, hooks_in};

/// Only names: a command may hold a password, so it is always taken from the document.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HookState {
    pub in_force: Vec<String>,
    /// Those that were taken back early, and have not run again since.
    pub cut_short: Vec<String>,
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
                Entry::Undo(name) => {
                    steps.extend(hooks_in(order).find(|hook| hook.name == *name).cloned().map(|hook| {
                        Step::new(format!("Undo--{name}"), "take the hook back", async move || {
                            self.take_back(journal, &hook).await
                        })
                    }))
                }
            }
        }
        steps
    }

    /// `next` is the index of the first group or step after it.
    async fn put_in_force<C: HasHooks>(&self, journal: &Journal<C>, hook: &Hook, next: usize) -> Result<()> {
        let (name, choices) = (&hook.name, journal.choices());
        // An earlier attempt may have got some of the way.
        if choices.hooks().in_force.contains(name) {
            self.try_undo(hook, choices.types()).await?;
        }
        if hook.undo.is_some() {
            let begin = |choices: &mut C| {
                let state = choices.hooks_mut();
                state.in_force.retain(|other| other != name);
                state.in_force.push(name.clone());
                if state.cut_short.extract_if(.., |other| other == name).count() > 0 {
                    choices.forget_from(next);
                }
            };
            journal.choose(begin).await?;
        }
        self.run(hook, choices.types()).await
    }

    async fn take_back<C: HasHooks>(&self, journal: &Journal<C>, hook: &Hook) -> Result<()> {
        let choices = journal.choices();
        let Some(undo) = hook.undo.as_ref().filter(|_| choices.hooks().in_force.contains(&hook.name)) else {
            return Ok(());
        };
        self.run(undo, choices.types()).await?;
        journal.choose(|choices| choices.hooks_mut().in_force.retain(|name| *name != hook.name)).await
    }

    /// For a hook that may not be in force at all, so that its undo may well fail.
    async fn try_undo(&self, hook: &Hook, types: &[ResourceType]) -> Result<()> {
        let Some(undo) = &hook.undo else { return Ok(()) };
        self.run(&Hook { continues_on_error: true, ..Hook::clone(undo) }, types).await
    }

    async fn run(&self, hook: &Hook, types: &[ResourceType]) -> Result<()> {
        let cluster = &self.velero.cluster;
        match act::act(cluster, &self.application.namespace, types, hook)
            .await
            .map_err(|it| it.context(format!("hook '{}'", hook.name)))
        {
            Err(failure) if hook.continues_on_error && failure.class != Class::Temporary => {
                cluster.progress.note(failure);
                Ok(())
            }
            result => result,
        }
    }

    /// Takes back every hook in force, the last one first. One that fails does not keep the others in force.
    pub async fn wind_down<T, C: HasHooks>(&self, order: &[Entry<T>], journal: &Journal<C>) -> Result<()> {
        let in_force = journal.choices().hooks().in_force.clone();
        let Some(first) = in_force.first() else { return Ok(()) };
        journal.choose(|choices| choices.hooks_mut().cut_short.clone_from(&in_force)).await?;
        journal.rewind_to(&step_id(first)).await?;
        let mut result = Ok(());
        for hook in in_force.iter().rev().filter_map(|name| hooks_in(order).find(|hook| hook.name == *name)) {
            tracing::info!("taking back the hook '{}'", hook.name);
            result = result.and(self.take_back(journal, hook).await);
        }
        result.map_err(|failure| failure.context("still in force"))
    }

    /// The same for requests that were killed, and that may never be started again.
    pub async fn tidy_up_after_others(&self, protection: &Protection, own: &Request) -> Result<()> {
        let Velero { cluster, namespace, .. } = self.velero;
        let known: Vec<&Hook> =
            hooks_in(&protection.capture_order).chain(hooks_in(&protection.recover_order)).collect();
        for record in k8s::records_of(cluster, namespace, &own.target, None).await? {
            let state: HookState = serde_json::from_value(record.choices["hooks"].clone()).unwrap_or_default();
            let is_left = record.phase != Phase::Succeeded
                && (&record.request.operation, &record.request.id) != (&own.operation, &own.id);
            let Some(first) = state.in_force.first().filter(|_| is_left) else { continue };
            let store = RecordStore::of_other(cluster, namespace, &record.request);
            let amend = async |in_force: &[String]| {
                let state = HookState { in_force: in_force.to_vec(), cut_short: state.in_force.clone() };
                let rewind = |record: &mut Record| {
                    record.rewind_to(&step_id(first));
                    record.choices["hooks"] = serde_json::json!(state);
                    Ok(())
                };
                store.amend(rewind).await
            };
            amend(&state.in_force).await?;
            let types = k8s::discover(&cluster.client).await?;
            for name in state.in_force.iter().rev() {
                let left = format!("the request '{}' had left the hook '{name}' in force", record.request.id);
                match known.iter().find(|hook| hook.name == *name) {
                    Some(hook) => self
                        .try_undo(hook, &types)
                        .await
                        .map(|()| cluster.progress.note(format_args!("{left}, which is now taken back")))?,
                    None => cluster
                        .progress
                        .note(format_args!("{left}, and this document does not have it: take it back by hand")),
                }
            }
            amend(&[]).await?;
        }
        Ok(())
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
