//! What is expected to become of every object, and what has.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::compare::State;
use super::isolation::Isolated;
use super::plan::{CheckedSet, PlannedStep};
use super::{Recover, step_id};
use crate::engine::Summary;
use crate::failure::{Reason, Result, some_of};
use crate::spec::{ExistingPolicy, hooks_in};
use crate::velero::archive::ObjectId;
use crate::velero::catalog::{NAMESPACES, is_part_of_snapshot};
use crate::velero::item::{self, Item, Nature};

/// Of the objects that differ, this many have their fields named.
const MAX_DIFFERENCES: usize = 20;
const MAX_UNRESTORED: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub created: usize,
    pub updated: usize,
    pub same: usize,
    /// And left as they are.
    pub different: usize,
    /// To their controllers or to Ramen, or because they have run, or would act on a copy's original.
    pub left: usize,
    pub failed: usize,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Books {
    expected: Vec<Tally>,
    /// By the index of the step: what there was to do when it first began, which a later run can no longer see.
    pub begun: BTreeMap<usize, Tally>,
    pub ended: BTreeMap<usize, Tally>,
    differences: Vec<Difference>,
    unrestored: Vec<String>,
    #[serde(default)]
    pub isolated: Isolated,
}

#[derive(Clone, Serialize, Deserialize)]
struct Difference {
    object: String,
    fields: Vec<String>,
}

impl PlannedStep {
    pub fn has_to_write(&self, state: State) -> bool {
        matches!(state, State::Missing | State::Unknown)
            || (state == State::Different && self.existing == Some(ExistingPolicy::Update))
    }

    /// If all goes well. What we cannot see is not counted before Velero has said what it did.
    pub fn tally(&self, states: &[State]) -> Tally {
        let count = |wanted| states.iter().filter(|state| **state == wanted).count();
        let updated = if self.has_to_write(State::Different) { count(State::Different) } else { 0 };
        let (created, same, different) = (count(State::Missing), count(State::Same), count(State::Different) - updated);
        Tally { created, updated, same, different, left: self.left.len(), failed: 0 }
    }
}

impl Books {
    pub fn add_to(&self, summary: Summary, steps: &[(String, usize)]) -> Summary {
        let row = |(index, tally): (usize, &Tally)| {
            let mut row = json!(tally);
            row["step"] = step_id(index, &steps[index].0).into();
            row
        };
        summary
            .fact("expected", self.expected.iter().enumerate().map(row).collect_vec())
            .fact("accounting", self.ended.iter().map(|(index, tally)| row((*index, tally))).collect_vec())
            .fact("differences", &self.differences)
            .fact("unrestored", &self.unrestored)
            .fact("isolated", self.isolated.entries())
            .fact("isolatedCount", self.isolated.count)
    }
}

impl Recover {
    /// Refuses if an object differs, and no step that selects it says what to do about that.
    pub(super) async fn preview(&self, set: &CheckedSet, has_namespace: bool) -> Result<Books> {
        let (mut books, mut written, mut differing) = (Books::default(), HashSet::new(), Vec::new());
        for (index, step) in set.steps.iter().enumerate() {
            let mut states = self.compare_at_start(set, &step.objects, has_namespace).await?;
            if index == 0 && has_namespace && hooks_in(&self.protection.recover_order).next().is_none() {
                self.first_states.replace(Some(states.clone()));
            }
            for (item, state) in step.objects.iter().zip(&mut states) {
                if written.contains(&item.id) {
                    *state = State::Same;
                }
                differing.extend((*state == State::Different).then_some((step, item)));
                written.extend((step.has_to_write(*state) && index + 1 < set.steps.len()).then_some(&item.id));
            }
            books.expected.push(step.tally(&states));
        }

        let with_policy = set.steps.iter().filter(|step| step.existing.is_some() && !differing.is_empty());
        let settled: HashSet<&ObjectId> = with_policy.flat_map(|step| &step.objects).map(|item| &item.id).collect();
        let differing = differing.into_iter().unique_by(|(_, item)| &item.id);
        let (decided, undecided): (Vec<_>, Vec<_>) = differing.partition(|(_, item)| settled.contains(&item.id));
        if !undecided.is_empty() {
            let named = self
                .differences(set, &undecided)
                .await?
                .into_iter()
                .map(|it| format!("\n  {}: {}", it.object, some_of(&it.fields)));
            return Err(Reason::ObjectsDiffer.refused(format!(
                "{} live objects differ from the set:{}",
                undecided.len(),
                named.format("")
            )));
        }
        books.differences = self.differences(set, &decided).await?;

        let selected: HashSet<&ObjectId> =
            set.steps.iter().flat_map(|step| step.objects.iter().chain(&step.left)).map(|item| &item.id).collect();
        let is_missed = |item: &&Rc<Item>| {
            let is_no_loss = matches!(item.nature, Nature::Generated | Nature::Spent | Nature::Volatile)
                || item.id.type_name == NAMESPACES
                || is_part_of_snapshot(&item.id.type_name);
            !selected.contains(&item.id) && !is_no_loss && !set.definitions.contains(&item.id.name)
        };
        let unrestored = set
            .groups
            .iter()
            .flat_map(|group| &group.items)
            .filter(is_missed)
            .map(|item| &item.id)
            .unique()
            .collect_vec();
        if !unrestored.is_empty() {
            self.velero.cluster.progress.note(format_args!("no step restores {}", some_of(&unrestored)));
        }
        books.unrestored = unrestored.iter().take(MAX_UNRESTORED).map(ToString::to_string).collect();
        books.isolated = Isolated::of(set);
        Ok(books)
    }

    async fn differences(&self, set: &CheckedSet, differing: &[(&PlannedStep, &Rc<Item>)]) -> Result<Vec<Difference>> {
        let mut differences = Vec::new();
        for of_step in
            differing[..differing.len().min(MAX_DIFFERENCES)].chunk_by(|one, other| std::ptr::eq(one.0, other.0))
        {
            let items = of_step.iter().map(|(_, item)| Rc::clone(item)).collect_vec();
            for (item, stored) in of_step[0].0.group.load(&set.location.bucket, &items).await? {
                let Some(live) = self.api_for(set, &item)?.get_opt(item.id.own_name()).await? else { continue };
                let [stored, live] =
                    [set.prepared(&item, stored), live].map(|object| item::content(&item.id.type_name, object));
                let fields = item::differing_fields(&stored, &live).into_iter().take(MAX_DIFFERENCES).collect();
                differences.push(Difference { object: item.id.to_string(), fields });
            }
        }
        Ok(differences)
    }
}
