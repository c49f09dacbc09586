//! Hooks that other requests have left active: they were killed, or their undo failed, and they may never run again.

use super::{HookState, Hooks, act, step_id};
use crate::engine::{Phase, Record, Request};
use crate::failure::{Result, some_of};
use crate::k8s::{self, RecordStore, ResourceType};
use crate::spec::{Hook, Protection, hooks_in};
use crate::velero::Velero;

fn state_in(record: &Record) -> HookState {
    serde_json::from_value(record.choices["hooks"].clone()).unwrap_or_default()
}

/// The names of those that have run, or begun to, and have not been undone.
pub fn active_hooks(record: &Record) -> Vec<String> {
    if record.phase == Phase::Succeeded { Vec::new() } else { state_in(record).in_force }
}

/// Such a record is all that remembers them, and must be kept.
pub fn has_active_hooks(record: &Record) -> bool {
    !active_hooks(record).is_empty()
}

async fn amend(velero: &Velero, request: &Request, change: impl Fn(&mut HookState)) -> Result<()> {
    let amend = |record: &mut Record| {
        let mut state = state_in(record);
        let Some(first) = state.in_force.first() else { return Ok(()) };
        // Should the request be resumed, what followed the hook has relied on it.
        record.rewind_to(&step_id(first));
        state.mark_cut_short();
        change(&mut state);
        record.choices["hooks"] = serde_json::json!(state);
        Ok(())
    };
    RecordStore::of_other(&velero.cluster, &velero.namespace, request).amend(amend).await
}

impl Hooks<'_> {
    /// Undoes them, the last one first. One that fails stays in its record and fails this run, after the others.
    pub async fn tidy_up_after_others(&self, protection: &Protection, own: &Request) -> Result<()> {
        let Velero { cluster, namespace, .. } = self.velero;
        let mut result = Ok(());
        for record in k8s::records_of(cluster, namespace, &own.target, None).await? {
            let request = &record.request;
            if !has_active_hooks(&record) || (&request.operation, &request.id) == (&own.operation, &own.id) {
                continue;
            }
            amend(self.velero, request, |_| {}).await?;
            let types = k8s::discover(&cluster.client).await?;
            // Both orders may have a hook of one name.
            let hooks: Vec<&Hook> = match request.operation.as_str() {
                "recover" => hooks_in(&protection.recover_order).collect(),
                _ => hooks_in(&protection.capture_order).collect(),
            };
            for name in state_in(&record).in_force.iter().rev() {
                let left = format!("the request '{}' had left the hook '{name}' in force", request.id);
                match hooks.iter().find(|hook| hook.name == *name && hook.undo.is_some()) {
                    Some(hook) => result = result.and(self.undo_left_over(&record, hook, &types, &left).await),
                    None => cluster.progress.note(format_args!(
                        "{left}, and this document does not have it: undo it by hand, and run `stepback release`"
                    )),
                }
            }
        }
        result
    }

    async fn undo_left_over(&self, record: &Record, hook: &Hook, types: &[ResourceType], left: &str) -> Result<()> {
        let cluster = &self.velero.cluster;
        let is_doubtful = state_in(record).doubtful.contains(&hook.name);
        // The application may be lost, and this run the recovery that brings it back.
        if !act::has_targets(cluster, &self.application.namespace, types, hook).await? {
            cluster.progress.note(format_args!("{left}, and its undo will run once there is something to act on"));
            let doubt = |state: &mut HookState| state.doubtful.extend((!is_doubtful).then(|| hook.name.clone()));
            return amend(self.velero, &record.request, doubt).await;
        }
        match self.undo(hook, types).await.map_err(|failure| failure.context(left)) {
            Ok(()) => cluster.progress.note(format_args!("{left}, which is now taken back")),
            Err(failure) if is_doubtful => self.only_noted(Err(failure))?,
            Err(failure) => return Err(failure),
        }
        amend(self.velero, &record.request, |state| state.remove(&hook.name)).await
    }
}

/// The records of the target that have active hooks.
pub async fn left_over(velero: &Velero, target: &str) -> Result<Vec<Record>> {
    let records = k8s::records_of(&velero.cluster, &velero.namespace, target, None).await?;
    Ok(records.into_iter().filter(has_active_hooks).collect())
}

/// The requests with a hook that is still active although a run has tried to undo it.
pub async fn stuck(velero: &Velero, target: &str) -> Result<Vec<Request>> {
    Ok(left_over(velero, target).await?.into_iter().filter(is_stuck).map(|record| record.request).collect())
}

fn is_stuck(record: &Record) -> bool {
    let state = state_in(record);
    state.in_force.iter().any(|name| state.cut_short.contains(name))
}

/// Takes the user's word that the hooks of these requests are no longer active.
pub async fn forget(velero: &Velero, target: &str, requests: &[Request]) -> Result<()> {
    for record in left_over(velero, target).await?.iter().filter(|record| requests.contains(&record.request)) {
        let names = some_of(active_hooks(record));
        velero.cluster.progress.note(format_args!(
            "these hooks of '{}' are not undone, and no run will undo them: {names}",
            record.request.id
        ));
        amend(velero, &record.request, |state| state.in_force.clear()).await?;
    }
    Ok(())
}
