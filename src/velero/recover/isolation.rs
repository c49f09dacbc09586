//! What a recovery into another namespace does about the objects that the copier changes or leaves out.

use std::collections::BTreeMap;
use std::rc::Rc;

use itertools::Itertools;
use kube::api::{DynamicObject, ObjectMeta};
use serde::{Deserialize, Serialize};

use super::Recover;
use super::compare::{State, Work};
use super::modifiers::Modifier;
use super::plan::{CheckedSet, PlannedStep};
use super::restore::Shortfall;
use crate::failure::{Reason, some_of};
use crate::velero::catalog::NAMESPACES;
use crate::velero::gates::Finder;
use crate::velero::item::{Action, Isolation, Item, Patch};

const MAX_LISTED: usize = 100;

/// Has the API server refuse an object, for no object's name may hold a percent sign.
const UNNAMED: &str = r#"{"metadata": {"name": "left-out-of-the-copy%"}}"#;

/// For the report: the objects that are not as in the set, the gravest first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Isolated {
    listed: Vec<Entry>,
    pub count: usize,
    /// By the index of the step: those of `listed` that its last run has left out for lack of permissions.
    forgone: BTreeMap<usize, Vec<String>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    object: String,
    action: Action,
    reason: String,
}

fn isolated<'a>(items: impl Iterator<Item = &'a Rc<Item>>) -> impl Iterator<Item = (&'a Item, &'a Isolation)> {
    items.filter_map(|item| Some((&**item, item.isolation.as_deref()?)))
}

impl Isolated {
    pub fn of(set: &CheckedSet) -> Self {
        let namespace = set.foundation.items.iter().filter(|item| item.id.type_name == NAMESPACES);
        let restored = set.steps.iter().flat_map(|step| &step.objects);
        let left_out = set.steps.iter().flat_map(|step| &step.left).filter(|item| item.is_left_out());
        Self::listing(namespace.chain(restored).chain(left_out))
    }

    fn listing<'a>(items: impl Iterator<Item = &'a Rc<Item>>) -> Self {
        let all = isolated(items)
            .unique_by(|(item, _)| &item.id)
            .sorted_by_key(|(item, isolation)| (isolation.action, &item.id));
        let entry = |(item, isolation): (&Item, &Isolation)| Entry {
            object: item.id.to_string(),
            action: isolation.action,
            reason: isolation.why.join("; "),
        };
        Self { count: all.len(), listed: all.take(MAX_LISTED).map(entry).collect(), forgone: BTreeMap::new() }
    }

    pub fn set_forgone(&mut self, step: usize, forgone: &[Work]) {
        let objects = forgone.iter().map(|(item, _)| item.id.to_string());
        let listed = objects.filter(|object| self.listed.iter().any(|entry| entry.object == *object));
        self.forgone.insert(step, listed.collect());
    }

    pub fn entries(&self) -> Vec<Entry> {
        let is_forgone = |entry: &Entry| self.forgone.values().flatten().contains(&entry.object);
        let action = |entry: &Entry| if is_forgone(entry) { Action::LeftOut } else { entry.action };
        self.listed.iter().map(|entry| Entry { action: action(entry), ..entry.clone() }).collect()
    }
}

impl PlannedStep {
    /// A Restore takes whatever its selectors match of its types, so the rules cover more objects than `work`.
    fn in_reach_of<'a>(&'a self, work: &[Work]) -> impl Iterator<Item = (&'a Item, &'a Isolation)> {
        let types = work.iter().map(|(item, _)| &item.id.type_name).dedup().collect_vec();
        isolated(self.objects.iter().chain(&self.left)).filter(move |(item, _)| types.contains(&&item.id.type_name))
    }

    /// The rules by which a Restore of `work` writes nothing in its stored form that has another in the copy.
    ///
    /// Velero cannot skip an object by name. One that it must not write, and that has the same labels as one that it
    /// must, gets a name which the API server refuses.
    pub fn modifiers(&self, work: &[Work]) -> Vec<Modifier> {
        let unnamed = Patch::Merge(UNNAMED.into());
        let by_patch = self
            .in_reach_of(work)
            .map(|(item, it)| ((&item.id.type_name, it.patch.as_ref().unwrap_or(&unnamed)), item.id.own_name()))
            .into_group_map();
        let rule = |((type_name, patch), names): ((&String, &Patch), Vec<&str>)| match patch {
            Patch::Merge(patch) => Modifier::merge(type_name, names.into_iter(), patch),
            Patch::Strategic(patch) => Modifier::strategic(type_name, names.into_iter(), patch),
        };
        by_patch.into_iter().sorted().map(rule).collect()
    }
}

impl Recover {
    /// Whether one of a Restore's errors is a refusal that [`PlannedStep::modifiers`] has brought about.
    pub(super) fn is_meant_refusal(&self, step: &PlannedStep, work: &[Work], error: &str) -> bool {
        step.in_reach_of(work).filter(|(item, _)| item.is_kept_from_velero()).any(|(item, _)| {
            error.contains(&format!("{}/{}/{}:", item.id.type_name, self.destination.namespace, item.id.own_name()))
        })
    }

    /// Accounts for objects that only we can write in the copy's form, when we may not.
    pub(super) fn forgo(&self, work: &[Work], shortfall: &mut Shortfall) {
        let namespace = &self.destination.namespace;
        let is_dispensable = |(item, state): &&Work| {
            *state != State::Different && item.isolation.as_ref().is_some_and(|it| it.is_dispensable)
        };
        let (dispensable, needed): (Vec<_>, Vec<_>) = work.iter().partition(is_dispensable);
        if !needed.is_empty() {
            let names = some_of(needed.iter().map(|(item, _)| &item.id));
            let forbidden =
                Reason::Forbidden.failed(format!("we may not write {names}, whose data Velero cannot adapt"));
            shortfall.causes.push(forbidden.hint(format!("Bind the role stepback-recover-target in {namespace}.")));
            shortfall.unwritten.extend(needed.iter().map(|(_, state)| *state));
        }
        if dispensable.is_empty() {
            return;
        }
        self.velero.cluster.progress.note(format_args!(
            "these Helm release records are left out, because we may not write them in {namespace}: {}",
            some_of(dispensable.iter().map(|(item, _)| &item.id))
        ));
        shortfall.forgone.extend(dispensable.into_iter().cloned());
    }
}

impl CheckedSet {
    /// Whether a gate is only for objects that the copy does not get, and so could never open.
    pub fn leaves_out_all_for(&self, finder: &Finder) -> bool {
        let is_its = |item: &&Rc<Item>| {
            let name = Some(item.id.own_name().to_owned());
            let metadata = ObjectMeta { name, labels: Some(item.labels.to_map()), ..ObjectMeta::default() };
            finder.takes(&DynamicObject { types: None, metadata, data: serde_json::Value::Null })
        };
        let type_name = finder.of.name();
        let selected = self.steps.iter().flat_map(|step| step.objects.iter().chain(&step.left));
        let targets = selected.filter(|item| item.id.type_name == type_name).filter(is_its);
        targets.map(|item| item.is_left_out()).all_equal_value().is_ok_and(|is_left_out| is_left_out)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::velero::archive::ObjectId;
    use crate::velero::recover::copy::Copier;

    #[test]
    fn a_long_list_is_cut_after_what_is_left_out_and_counts_each_object_once() {
        let copier = Copier::new("shop", "drill", true, Vec::new());
        let item = |type_name, number: usize| {
            let stored = json!({"metadata": {"annotations": {"meta.helm.sh/release-namespace": "shop"}}});
            let id = ObjectId::new(type_name, Some("shop"), &number.to_string());
            Rc::new(copier.item(id, serde_json::from_value(stored).unwrap(), 0))
        };
        let mut items = (0..150).map(|number| item("configmaps", number)).collect_vec();
        items.push(item("ingresses.networking.k8s.io", 0));

        let isolated = Isolated::listing(items.iter().chain(&items));
        assert_eq!((isolated.count, isolated.entries().len()), (151, MAX_LISTED));
        assert_eq!(isolated.entries()[0].object, "ingresses.networking.k8s.io shop/0");
    }
}
