//! One Velero Restore, and a look at what it really did.
//!
//! A step's Restores are counted in the record and named by that count, so a run after a crash finds the last one.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::compare::{State, Work};
use super::plan::{CheckedSet, PlannedStep};
use super::restore::Shortfall;
use super::{Choices, Recover};
use crate::engine::Journal;
use crate::failure::{Class, Reason, Result, some_of};
use crate::k8s;
use crate::spec::Filter;
use crate::velero::api::{End, NOT_SERVED, RESTORE, admit_snapshots, apply_filter};
use crate::velero::archive::ObjectId;
use crate::velero::catalog::{CLAIMS, NAMESPACES, is_part_of_snapshot};
use crate::velero::item::Nature;
use crate::velero::stored;

/// Velero does not list a Namespace, nor a volume that it leaves to be provisioned.
const UNLISTED: [&str; 2] = [NAMESPACES, "persistentvolumes"];
/// What the API server says of something that is plainly not ready yet.
const NOT_READY_YET: [&str; 4] =
    ["failed calling webhook", NOT_SERVED, "conversion webhook", "error looking up service account"];

const NO_RESULTS: &str = "it has stored no results, so Velero must be able to write to restores/ in the bucket";

impl Recover {
    pub(super) fn restore_name(&self, choices: &Choices, index: usize, step: &PlannedStep) -> String {
        self.destination.attempt_name(
            &step.group.name,
            &choices.nonce,
            index,
            choices.restores.get(&index).copied().unwrap_or(0),
        )
    }

    /// Nothing else is written while a Restore of a killed run is still at work.
    pub(super) async fn await_earlier_restore(
        &self,
        journal: &Journal<Choices>,
        index: usize,
        step: &PlannedStep,
    ) -> Result<()> {
        let name = self.restore_name(&journal.choices(), index, step);
        if let Some(restore) = self.velero.api(&RESTORE).get_opt(&name).await? {
            self.see_out(journal, index, step, &restore).await?;
        }
        Ok(())
    }

    async fn see_out(
        &self,
        journal: &Journal<Choices>,
        index: usize,
        step: &PlannedStep,
        restore: &DynamicObject,
    ) -> Result<End> {
        let (name, types) = (restore.name_any(), &restore.data["spec"]["includedResources"]);
        let pvcs = journal.choices().volumes.to_get_files(step, types);
        let end = self.await_filling(&name, &pvcs).await?;
        self.drop_modifiers(&name).await?;
        let spoiled = self.spoiled(&name, &pvcs).await?;
        let mut volumes = Vec::new();
        if !journal.choices().volumes.unfilled.is_empty() {
            volumes = stored::restored_volumes(&self.checked(&journal.choices()).await?.location.bucket, &name).await?;
        }
        let count = |choices: &mut Choices| {
            *choices.restores.entry(index).or_default() += 1;
            if let (End::Completed, Value::Array(types), None) = (&end, types, &spoiled) {
                choices.volumes.count_as_filled(step, types, &volumes);
            }
        };
        journal.choose(count).await?;
        spoiled.map_or(Ok(end), Err)
    }

    pub(super) async fn restore_by_velero(
        &self,
        journal: &Journal<Choices>,
        index: usize,
        step: &PlannedStep,
        work: &[Work],
        shortfall: &mut Shortfall,
    ) -> Result<()> {
        let choices = journal.choices();
        let (set, name) = (self.checked(&choices).await?, self.restore_name(&choices, index, step));
        let mut spec = self.restore_spec(step, work)?;
        let mut modifiers = step.modifiers(work);
        if work.iter().any(|(item, _)| item.id.type_name == CLAIMS) {
            modifiers.extend(self.prepare_claims(&choices.volumes).await?);
        }
        self.attach_modifiers(&name, &modifiers, &mut spec).await?;
        self.velero.require_available(&set.location.name).await?;
        let restore = RESTORE.object(k8s::own_metadata(&name, &self.request), json!({"spec": spec}));
        let mut end =
            self.see_out(journal, index, step, &k8s::create_own(&self.velero.api(&RESTORE), &restore).await?).await?;

        let unwritten = self.account_for(set, step, &name, work, shortfall).await?;
        let mut errors = Vec::new();
        if end == End::PartiallyFailed {
            errors.extend(stored::restore_errors(&set.location.bucket, &name).await?.lines().map(str::to_owned));
            let meant = errors.extract_if(.., |error| self.is_meant_refusal(step, work, error)).count();
            if meant > 0 && errors.is_empty() {
                end = End::Completed;
            }
        }
        let (how, class) = match end {
            End::Completed if unwritten.is_empty() => {
                let written = work.iter().map(|(item, _)| (item, &State::Same));
                return self.check_unfilled(&journal.choices().volumes, step, written);
            }
            End::Completed => (format!("Completed, but has not written {}", some_of(unwritten)), Class::Failed),
            End::Lost(how) => (how, Class::Temporary),
            End::Failed(how) => (how, Class::Failed),
            End::PartiallyFailed => {
                let may_pass = |error: &String| NOT_READY_YET.iter().any(|sign| error.contains(sign));
                let class =
                    if !errors.is_empty() && errors.iter().all(may_pass) { Class::Temporary } else { Class::Failed };
                let said = Some(self.redacted(set, step, work, &errors).await).filter(|said| !said.is_empty());
                (format!("PartiallyFailed: {}", said.as_deref().unwrap_or(NO_RESULTS)), class)
            }
        };
        let failure = Reason::RestoreFailed.failed(format!("the Restore {name} is {how}")).class(class);
        shortfall.causes.push(failure.hint(format!("See `velero -n {} restore logs {name}`.", self.velero.namespace)));
        Ok(())
    }

    /// Gives the objects that the Restore should have written, and has not.
    async fn account_for<'a>(
        &self,
        set: &CheckedSet,
        step: &PlannedStep,
        name: &str,
        work: &'a [Work],
        shortfall: &mut Shortfall,
    ) -> Result<Vec<&'a ObjectId>> {
        let list = stored::restore_list(&set.location.bucket, name).await?.unwrap_or_default();
        let actions: HashMap<ObjectId, &str> = list.objects(&set.types).collect();
        let errors = stored::restore_errors(&set.location.bucket, name).await?;
        let (mut unwritten, mut different) = (Vec::new(), Vec::new());
        for (item, state) in work.iter().filter(|(item, _)| !UNLISTED.contains(&item.id.type_name.as_str())) {
            let id = ObjectId::new(
                &item.id.type_name,
                item.id.namespace().map(|_| self.destination.namespace.as_str()),
                item.id.own_name(),
            );
            // Without an error that names it, `failed` means that the object exists and is not as Velero would have it.
            let is_rejected = || errors.lines().any(|line| line.contains(&format!("/{}:", id.name)));
            let was_to_update = step.has_to_write(State::Different) && item.nature != Nature::Volatile;
            match (actions.get(&id).copied(), state) {
                (Some("created"), State::Unknown) => shortfall.unseen.created += 1,
                (Some("updated"), State::Unknown) => shortfall.unseen.updated += 1,
                (Some("skipped"), State::Unknown) => shortfall.unseen.same += 1,
                (Some("skipped"), State::Missing) => shortfall.passed_over.push(item.clone()),
                (Some("created" | "updated" | "skipped"), _) => {}
                (Some(_), State::Unknown) if !is_rejected() && item.nature == Nature::Volatile => {
                    shortfall.unseen.same += 1
                }
                (Some(_), State::Unknown) if !is_rejected() => different.push(&item.id),
                (Some(_), State::Missing) if !is_rejected() && !was_to_update => {
                    shortfall.passed_over.push(item.clone())
                }
                _ => {
                    unwritten.push(&item.id);
                    shortfall.unwritten.push(*state);
                }
            }
        }
        shortfall.unseen.different += different.len();
        if !different.is_empty() {
            self.velero.cluster.progress.note(format_args!(
                "we may not read these, which Velero found different and has left: {}",
                some_of(different)
            ));
        }
        Ok(unwritten)
    }

    fn restore_spec(&self, step: &PlannedStep, work: &[Work]) -> Result<Value> {
        let types = work.iter().map(|(item, _)| &item.id.type_name).dedup().collect_vec();
        let mut spec = json!({"backupName": step.group.backup, "includedNamespaces": [self.source.namespace], "includedResources": types});
        apply_filter(&mut spec, &narrowed(step, work)?);
        if let Some(policy) = step.existing {
            spec["existingResourcePolicy"] = json!(policy);
        }
        if !step.status_of.is_empty() {
            spec["restoreStatus"] = json!({"includedResources": step.status_of});
        }
        if self.is_drill() {
            spec["namespaceMapping"] = json!({&self.source.namespace: self.destination.namespace});
        }
        if work.iter().any(|(item, _)| step.group.has_snapshot_of(item)) {
            admit_snapshots(&mut spec);
            let snapshots =
                step.group.items.iter().map(|item| &item.id.type_name).dedup().filter(|name| is_part_of_snapshot(name));
            spec["includedResources"]
                .as_array_mut()
                .into_iter()
                .for_each(|types| types.extend(snapshots.clone().map(|name| json!(name))));
        }
        Ok(spec)
    }
}

/// The step's filter, with selectors that take all of `work` and nothing that is off limits.
fn narrowed(step: &PlannedStep, work: &[Work]) -> Result<Filter> {
    let wanted: HashSet<_> = work.iter().map(|(item, _)| &item.labels).collect();
    // A copy's resource modifiers keep out those of its objects that no selector can.
    let off_limits = step
        .off_limits(&work[0].0.id.type_name)
        .filter(|item| !(item.is_kept_from_velero() && wanted.contains(&item.labels)));
    let off_limits = off_limits.map(|item| &item.labels).unique().collect_vec();
    if off_limits.is_empty() {
        return Ok(step.filter.clone());
    }
    let mut selectors = Vec::new();
    for (item, _) in work {
        if selectors.iter().any(|selector| item.labels.matches(selector)) {
            continue;
        }
        selectors.push(item.labels.narrowed(&step.filter.selectors, &off_limits).ok_or_else(|| {
            let twin = Reason::RestoreFailed.failed(format!(
                "{} has the same labels as one that must not run again, and Velero selects only by labels",
                item.id
            ));
            twin.hint(format!(
                "Leave {} out of the step with excludedResources, under a new request id.",
                item.id.type_name
            ))
        })?);
    }
    Ok(Filter { selectors, ..step.filter.clone() })
}
