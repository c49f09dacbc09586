//! Ramen's Recipes, compiled to the same two orders. A field that we cannot honour is refused.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use serde_json::Value;

use super::fields::{Field, Fields, Problems};
use super::hooks::{self, Hook, HookAction, Targets, Test};
use super::protection::{
    self, CaptureGroup, Entry, ExistingPolicy, Filter, Protection, RecoverStep, hooks_in, work_in,
};
use super::{parse_duration, selector};
use crate::failure::some_of;

const NOT_HONOURED: &str = "cannot be honoured; remove it, or say the same with labelSelector";

#[derive(Clone, Debug, PartialEq)]
pub struct RecipeRef {
    pub name: String,
    pub namespace: Option<String>,
    pub parameters: BTreeMap<String, Vec<String>>,
}

struct Group {
    capture: CaptureGroup,
    recover: RecoverStep,
    /// It selects PVCs, whose data is copied at its place in the workflow unless Ramen protects them.
    is_volumes: bool,
    is_essential: bool,
}

/// What can stand in a workflow as `hook/op`.
struct Op {
    hook: Hook,
    inverse: Option<String>,
    is_essential: bool,
}

struct Recipe {
    groups: BTreeMap<String, Group>,
    ops: BTreeMap<String, Op>,
}

pub fn is_named(document: &Value, name: &str) -> bool {
    let unheard = Problems::default();
    let mut top = Fields::new(document, &unheard);
    top.get("kind").choice(&[("Recipe", ())]).is_some()
        && top.get("metadata").fields().get("name").text().as_deref() == Some(name)
}

/// Fills in the orders that the Recipe has workflows for.
pub fn compile(protection: &mut Protection, recipe: &Value, problems: &Problems) {
    let parameters = protection.recipe.take().map(|reference| reference.parameters).unwrap_or_default();
    let longest =
        parameters.values().map(|values| values.iter().map(|value| value.len() + 32).sum()).max().unwrap_or(0);
    if recipe["spec"].to_string().matches('$').count().saturating_mul(longest) > 4 * super::MAX_BYTES {
        return Fields::new(recipe, problems)
            .at
            .problem("with its parameters filled in, it could be past the limit of 4 MiB");
    }
    let spec = serde_json::json!({"spec": substitute(&recipe["spec"], &parameters)});
    let places = mappings_in(&spec);
    let mut spec = Fields::new(&spec, problems).required("spec").fields();
    // A hook is copied for each of its ops, and an op or a group for each entry of a workflow that names it.
    let parts = ["groups", "volumes", "hooks"].into_iter().flat_map(|name| spec.get(name).items());
    let largest = parts.filter_map(|part| Some(part.value()?.to_string().len())).max().unwrap_or(0);
    if places * largest > 8 * super::MAX_BYTES {
        return spec.at.problem("with its hooks and groups written out, it could be past the limit of 8 MiB");
    }
    spec.accept(&["appType"]);
    spec.refuse("jobs", "cannot be honoured; run the command in an exec hook");

    let volumes = Some(spec.get("volumes")).filter(Field::is_set);
    let groups =
        protection::order(&spec.get("groups")).chain(volumes).map(|field| group(field, protection)).collect_vec();
    let ramens = groups.iter().filter(|group| group.is_volumes).map(|group| group.capture.filter.selectors.first());
    protection.ramens_claims.extend(ramens.map(|selector| selector.cloned().unwrap_or_default()));
    let ops = protection::order(&spec.get("hooks")).flat_map(|field| ops(field, protection)).collect_vec();
    for name in groups.iter().map(|group| &group.capture.name).chain(ops.iter().map(|op| &op.hook.name)).duplicates() {
        spec.at.problem(format!("'{name}' is defined twice"));
    }
    let recipe = Recipe {
        groups: groups.into_iter().map(|group| (group.capture.name.clone(), group)).collect(),
        ops: ops.into_iter().map(|op| (op.hook.name.clone(), op)).collect(),
    };

    let older = [("captureWorkflow", "backup"), ("recoverWorkflow", "restore")]
        .map(|(field, name)| (spec.get(field), Some(name)));
    for (field, name) in protection::order(&spec.get("workflows")).map(|field| (field, None)).chain(older) {
        let mut workflow = field.fields();
        let named = workflow.get("name").text();
        match name.or(named.as_deref()).filter(|_| workflow.at.is_set()) {
            Some("backup") => {
                (protection.capture_order, protection.volume_groups) =
                    recipe.order(workflow, |group| group.capture.clone())
            }
            Some("restore") => protection.recover_order = recipe.order(workflow, |group| group.recover.clone()).0,
            // Ramen runs no other.
            _ => {}
        }
    }
    let guards = active_during_backups(protection);
    recipe.undo_the_rest_last(&mut protection.capture_order, &guards);
    recipe.undo_the_rest_last(&mut protection.recover_order, &guards);
    protection::check_orders(protection, &spec.at);
    spec.finish();
}

fn mappings_in(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(mappings_in).sum::<usize>(),
        Value::Array(items) => items.iter().map(mappings_in).sum(),
        _ => 0,
    }
}

fn active_during_backups(protection: &Protection) -> Vec<Hook> {
    let mut open: Vec<&Hook> = Vec::new();
    let mut active = Vec::new();
    for (index, entry) in protection.capture_order.iter().enumerate() {
        match entry {
            Entry::Hook(hook) => open.push(hook),
            Entry::Undo(name) => open.retain(|hook| hook.name != *name),
            Entry::Work(_) => active.append(&mut open),
        }
        if protection.volume_groups.iter().any(|(before, _)| *before == index + 1) {
            active.append(&mut open);
        }
    }
    active.into_iter().cloned().collect()
}

/// Unlike Ramen, this leaves a name that is no parameter alone, so that a command's own variables survive.
fn substitute(value: &Value, parameters: &BTreeMap<String, Vec<String>>) -> Value {
    static REFERENCE: std::sync::LazyLock<regex::Regex> =
        std::sync::LazyLock::new(|| regex::Regex::new(r"\$(?:\{(\w+)\}|(\w+))").expect("it is a regular expression"));
    let values_of = |found: &regex::Captures| parameters.get(found.get(1).or(found.get(2))?.as_str());
    match value {
        Value::String(text) => {
            let replaced =
                |found: &regex::Captures| values_of(found).map_or(found[0].to_owned(), |values| values.join(","));
            REFERENCE.replace_all(text, replaced).into()
        }
        Value::Array(items) => {
            let spread = |item: &Value| {
                let whole = item.as_str().and_then(|text| REFERENCE.captures(text).filter(|found| found[0] == *text));
                match whole.and_then(|found| values_of(&found)) {
                    Some(values) => values.iter().map(|value| value.as_str().into()).collect(),
                    None => vec![substitute(item, parameters)],
                }
            };
            items.iter().flat_map(spread).collect()
        }
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| (key.clone(), substitute(field, parameters))).collect()
        }
        other => other.clone(),
    }
}

fn essential(fields: &mut Fields) -> bool {
    let field = fields.get("essential");
    !field.is_set() || field.flag()
}

fn group(field: Field, protection: &mut Protection) -> Group {
    let mut fields = field.fields();
    let name = protection::entry_name(&mut fields);
    let is_volumes = fields.get("type").choice(&[("resource", false), ("volume", true)]).unwrap_or(false);
    for name in ["parent", "nameSelector", "selectResource", "includedNamespacesByLabel", "excludedNamespaces"] {
        fields.refuse(name, NOT_HONOURED);
    }
    protection.namespaces.extend(fields.get("includedNamespaces").items().iter().filter_map(Field::namespace));
    let filter = Filter {
        included: protection::type_names(&fields.get("includedResourceTypes")),
        excluded: protection::type_names(&fields.get("excludedResourceTypes")),
        selectors: Vec::from_iter(selector::read(fields.get("labelSelector"))),
        cluster_scoped: fields.get("includeClusterResources").flag(),
    };
    let overwrites = fields.get("restoreOverwriteResources");
    let recover = RecoverStep {
        group: Some(fields.get("backupRef").text().unwrap_or_else(|| name.clone())),
        filter: filter.clone(),
        existing: overwrites
            .is_set()
            .then(|| if overwrites.flag() { ExistingPolicy::Update } else { ExistingPolicy::None }),
        status_of: protection::status_of(&mut fields),
        ..RecoverStep::default()
    };
    let is_essential = essential(&mut fields);
    fields.finish();
    Group { capture: CaptureGroup { name, filter, ..CaptureGroup::default() }, recover, is_volumes, is_essential }
}

/// Seconds, or in the first Recipes a duration.
fn timeout(fields: &mut Fields) -> Option<Duration> {
    fields
        .get("timeout")
        .parsed(|text| text.parse().map(Duration::from_secs).or_else(|_| parse_duration(text)))
        .filter(|it| !it.is_zero())
}

fn ops(field: Field, protection: &mut Protection) -> Vec<Op> {
    let mut fields = field.fields();
    let name = protection::entry_name(&mut fields);
    protection.namespaces.extend(fields.get("namespace").namespace());
    let kind = fields.required("type").choice(&["exec", "scale", "check"].map(|kind| (kind, kind)));
    let is_regex = |text: &str| Targets::name_pattern(text).is_ok();
    let resource = fields.get("selectResource").text().unwrap_or_else(|| "pod".into()).to_lowercase();
    let targets = Targets {
        resource: match resource.split('/').collect_vec()[..] {
            [group, _, plural] => format!("{plural}.{group}").trim_end_matches('.').to_owned(),
            _ => resource,
        },
        name: fields.get("nameSelector").checked(is_regex, "a regular expression"),
        selector: selector::read(fields.get("labelSelector")),
        either: true,
    };
    let on_error = |fields: &mut Fields| fields.get("onError").choice(&[("fail", false), ("continue", true)]);
    let (limit, continues, is_essential) = (timeout(&mut fields), on_error(&mut fields), essential(&mut fields));
    let (single_pod, allow_empty) = (fields.get("singlePodOnly").flag(), fields.get("skipHookIfNotPresent").flag());
    let op = |op: &str, action, own: Option<&mut Fields>, inverse: Option<String>| {
        let (own_limit, own_continues) = own.map_or((None, None), |own| (timeout(own), on_error(own)));
        let (timeout, continues_on_error) = (own_limit.or(limit), own_continues.or(continues).unwrap_or(false));
        let hook = Hook {
            name: format!("{name}/{op}"),
            targets: targets.clone(),
            action,
            undo: None,
            timeout,
            continues_on_error,
            allow_empty,
            is_undone_last: false,
        };
        let inverse = inverse.map(|inverse| if inverse.contains('/') { inverse } else { format!("{name}/{inverse}") });
        Op { hook, inverse, is_essential }
    };

    let mut ops = Vec::new();
    if kind == Some("scale") {
        ops.push(op("down", HookAction::ScaleDown, None, Some("up".into())));
        ops.extend([op("up", HookAction::ScaleUp, None, None), op("sync", HookAction::Check(Test::Usual), None, None)]);
    }
    for mut exec in protection::order(&fields.get("ops")).map(Field::fields) {
        let (name, inverse) = (protection::entry_name(&mut exec), exec.get("inverseOp").text());
        let command = hooks::command(&exec.required("command")).unwrap_or_default();
        let action = HookAction::Exec { container: exec.get("container").name(), command, single_pod };
        ops.push(op(&name, action, Some(&mut exec), inverse));
        exec.finish();
    }
    for mut check in protection::order(&fields.get("chks")).map(Field::fields) {
        let (name, test) = (protection::entry_name(&mut check), check.required("condition").parsed(hooks::parse_test));
        ops.push(op(&name, HookAction::Check(test.unwrap_or(Test::Usual)), Some(&mut check), None));
        check.finish();
    }
    fields.refuse("jobs", "cannot be honoured; run the command in an exec hook");
    fields.finish();
    ops
}

impl Recipe {
    /// Also gives the volume groups, each with the number of entries before it.
    fn order<T>(&self, mut workflow: Fields, work: impl Fn(&Group) -> T) -> (Vec<Entry<T>>, Vec<(usize, T)>) {
        let mut volume_groups = Vec::new();
        let fail_on = [("any-error", false), ("essential-error", true)];
        let only_essential = workflow.get("failOn").choice(&fail_on).unwrap_or(false);
        // The hooks that are in force, each with the op that takes it back.
        let (mut order, mut open): (Vec<Entry<T>>, Vec<(String, &String)>) = Default::default();
        for (index, mut item) in protection::order(&workflow.required("sequence")).map(Field::fields).enumerate() {
            match (item.get("group").text(), item.get("hook").text()) {
                (Some(name), None) => match self.groups.get(&name) {
                    None => item.at.problem(format!("there is no group '{name}'")),
                    Some(group) if group.is_volumes => volume_groups.push((order.len(), work(group))),
                    Some(group) if only_essential && !group.is_essential => {
                        item.at.problem(format!("the group '{name}' is not essential, but a set is whole or is none"));
                    }
                    Some(group) => order.push(Entry::Work(work(group))),
                },
                (None, Some(name)) => {
                    match (open.iter().rposition(|(_, inverse)| **inverse == name), self.op(&name, &item.at)) {
                        (Some(at), _) => order.push(Entry::Undo(open.remove(at).0)),
                        (None, Some(op)) => {
                            let mut hook = op.hook.clone();
                            hook.undo = op
                                .inverse
                                .as_ref()
                                .and_then(|inverse| self.op(inverse, &item.at))
                                .map(|it| it.hook.clone().into());
                            hook.continues_on_error |= only_essential && !op.is_essential;
                            if order
                                .iter()
                                .any(|entry| matches!(entry, Entry::Hook(earlier) if earlier.name == hook.name))
                            {
                                hook.name = format!("{}-{}", hook.name, index + 1);
                            }
                            open.extend(op.inverse.as_ref().map(|inverse| (hook.name.clone(), inverse)));
                            order.push(Entry::Hook(hook.into()));
                        }
                        (None, None) => {}
                    }
                }
                _ => item.at.problem("must have either group or hook"),
            }
            item.finish();
        }
        workflow.finish();
        (order, volume_groups)
    }

    /// Marks the hooks whose inverse does not follow them. An entry for it would change recorded requests' digests.
    fn undo_the_rest_last<T>(&self, order: &mut [Entry<T>], guards: &[Hook]) {
        let is_guard = |hook: &Hook| guards.iter().any(|guard| guard.does_the_same_as(hook));
        for index in (0..order.len()).rev() {
            let Entry::Hook(hook) = &order[index] else { continue };
            let Some(undo) = hook.undo.as_deref() else { continue };
            let later = &order[index + 1..];
            let shares_undo = |other: &Hook| other.undo.as_ref().is_some_and(|other| other.does_the_same_as(undo));
            let is_undone = later.iter().any(|entry| match entry {
                Entry::Undo(name) => hooks_in(order).any(|other| other.name == *name && shares_undo(other)),
                Entry::Hook(other) => other.does_the_same_as(undo) || (other.is_undone_last && shares_undo(other)),
                Entry::Work(_) => false,
            });
            // Where freeze and thaw are each other's inverse, a workflow that ends with thaw must not freeze again.
            let is_mutual = self.inverse_of(undo).is_some_and(|inverse| inverse.does_the_same_as(hook));
            let is_thaw = is_mutual && !is_guard(hook) && (is_guard(undo) || work_in(later).next().is_none());
            if let Entry::Hook(hook) = &mut order[index] {
                hook.is_undone_last = !is_undone && !is_thaw;
            }
        }
    }

    fn inverse_of(&self, hook: &Hook) -> Option<&Hook> {
        Some(&self.ops.get(self.ops.get(&hook.name)?.inverse.as_ref()?)?.hook)
    }

    /// A hook's name alone will do if it has one op.
    fn op(&self, name: &str, at: &Field) -> Option<&Op> {
        let prefix = format!("{name}/");
        let of_hook = self.ops.range(prefix.clone()..).take_while(|(op, _)| op.starts_with(&prefix));
        let found = self.ops.get(name).or_else(|| of_hook.exactly_one().ok().map(|(_, op)| op));
        found.or_else(|| {
            at.problem(format!("there is no hook '{name}'; there are {}", some_of(self.ops.keys())));
            None
        })
    }
}
