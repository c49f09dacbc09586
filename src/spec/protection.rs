//! Ramen's VolumeReplicationGroup: which objects to capture and recover, and in what order.

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Serialize;

use super::fields::{Field, Fields};
use super::hooks::{self, Gate, Hook};
use super::recipe::RecipeRef;
use super::{keep, selector};
use crate::history::retention::Keep;
use crate::names;

/// Of the entries in an order. It keeps a request's record within the size of annotations.
const MAX_STEPS: usize = 200;
const DEFAULT_KEEP: Keep = Keep::last(30);
/// The group of a capture that lists none.
const ALL: &str = "all";

/// An order with no group or step in it stands for everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Protection {
    pub capture_order: Vec<Entry<CaptureGroup>>,
    pub recover_order: Vec<Entry<RecoverStep>>,
    /// For the one group of a capture that lists none.
    pub selector: Option<LabelSelector>,
    pub keep: Keep,
    /// Whether a recovery into another namespace is kept from acting on the original.
    pub isolate_copy: bool,
    pub only_velero_restores: bool,
    pub allow_empty_volumes: bool,
    /// `pvcSelector` and a Recipe's volume groups. Their PVCs are in the set, unless a live Ramen protects them.
    pub ramens_claims: Vec<LabelSelector>,
    /// The volume groups in a Recipe's backup workflow, each with the number of entries of `capture_order` before it.
    pub volume_groups: Vec<(usize, CaptureGroup)>,
    /// Until its orders have been compiled in.
    pub recipe: Option<RecipeRef>,
    /// Those that its Recipe names, each of which must be the document's own.
    pub namespaces: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Entry<T> {
    Work(T),
    Hook(Box<Hook>),
    /// Takes back the hook of this name.
    Undo(String),
}

/// The groups or the steps of an order.
pub fn work_in<T>(order: &[Entry<T>]) -> impl Iterator<Item = &T> {
    order.iter().filter_map(|entry| if let Entry::Work(work) = entry { Some(work) } else { None })
}

pub fn hooks_in<T>(order: &[Entry<T>]) -> impl Iterator<Item = &Hook> {
    order.iter().filter_map(|entry| if let Entry::Hook(hook) = entry { Some(&**hook) } else { None })
}

/// What is serialised here is a request's meaning. The two allowances may be changed to get a failed request going.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct CaptureGroup {
    pub name: String,
    pub filter: Filter,
    pub volumes: Volumes,
    #[serde(skip)]
    pub allow_empty: bool,
    #[serde(skip)]
    pub allow_partial: bool,
}

/// Velero's own settings, under its own names. `false` rules a method out, and no word leaves the choice to us.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Volumes {
    pub snapshot_volumes: Option<bool>,
    pub snapshot_move_data: Option<bool>,
    pub volume_snapshot_locations: Vec<String>,
    pub default_volumes_to_fs_backup: Option<bool>,
}

impl Volumes {
    /// Only a snapshot can be moved, so asking for the one asks for the other.
    pub fn asks_for_snapshots(&self) -> bool {
        self.snapshot_volumes.or(self.snapshot_move_data) == Some(true)
    }

    pub fn asks_for_files(&self) -> bool {
        self.default_volumes_to_fs_backup == Some(true)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct RecoverStep {
    /// May be left out where the set has one group.
    pub group: Option<String>,
    pub filter: Filter,
    pub existing: Option<ExistingPolicy>,
    /// The types whose `status` is restored too.
    pub status_of: Option<Filter>,
    pub wait_for: Vec<Gate>,
    #[serde(skip)]
    pub allow_empty: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ExistingPolicy {
    None,
    Update,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Filter {
    /// Type names and globs as written. Empty means every type.
    pub included: Vec<String>,
    pub excluded: Vec<String>,
    /// An object must match one of these, if there are any.
    pub selectors: Vec<LabelSelector>,
    pub cluster_scoped: bool,
}

impl Protection {
    /// With its one group, if it lists none.
    pub fn full_capture_order(&self) -> Vec<Entry<CaptureGroup>> {
        let filter = Filter { selectors: Vec::from_iter(self.selector.clone()), ..Filter::default() };
        around(&self.capture_order, vec![CaptureGroup { name: ALL.into(), filter, ..CaptureGroup::default() }])
    }

    /// Each with the number of entries of the full capture order before it.
    pub fn placed_volume_groups(&self) -> impl Iterator<Item = (usize, &CaptureGroup)> {
        let default_group = place_of_default(&self.capture_order);
        let shift = move |at: usize| usize::from(default_group.is_some_and(|default| default <= at));
        self.volume_groups.iter().map(move |(at, group)| (at + shift(*at), group))
    }

    /// With a step for the whole of each of the set's groups, if it lists none.
    ///
    /// Only the document can widen a step to the cluster: what the bucket holds is not the user's word.
    pub fn full_recover_order(&self, groups: &[&str]) -> Vec<Entry<RecoverStep>> {
        let whole = |name: &&str| {
            let captured = work_in(&self.capture_order).find(|group| group.name.eq_ignore_ascii_case(name));
            let cluster_scoped = captured.is_some_and(|group| group.filter.cluster_scoped);
            let filter = Filter { cluster_scoped, ..Filter::default() };
            RecoverStep { group: Some(name.to_string()), filter, ..RecoverStep::default() }
        };
        around(&self.recover_order, groups.iter().map(whole).collect())
    }
}

fn around<T: Clone>(order: &[Entry<T>], default: Vec<T>) -> Vec<Entry<T>> {
    let mut full = order.to_vec();
    if let Some(at) = place_of_default(order) {
        full.splice(at..at, default.into_iter().map(Entry::Work));
    }
    full
}

/// An order of hooks alone has the default groups or steps before its first undo.
fn place_of_default<T>(order: &[Entry<T>]) -> Option<usize> {
    let first_undo = order.iter().position(|entry| matches!(entry, Entry::Undo(_)));
    work_in(order).next().is_none().then(|| first_undo.unwrap_or(order.len()))
}

impl RecoverStep {
    /// The index of the step's group among `groups`.
    pub fn group_among(&self, groups: &[&str]) -> Result<usize, String> {
        let known = groups.join(", ");
        match &self.group {
            Some(name) => {
                let index = groups.iter().position(|group| group.eq_ignore_ascii_case(name));
                index.ok_or_else(|| format!("backupName '{name}' names no group; the groups are {known}"))
            }
            None if groups.len() == 1 => Ok(0),
            None => Err(format!("needs a backupName; the groups are {known}")),
        }
    }
}

pub fn read(mut spec: Fields) -> Protection {
    spec.accept(&[
        "action",
        "async",
        "dryRun",
        "prepareForFinalSync",
        "replicationState",
        "runFinalSync",
        "s3Profiles",
        "sync",
        "volSync",
    ]);
    spec.refuse("protectedNamespaces", "is not supported: write a document for each namespace");
    // An empty one selects every claim.
    let claims = spec.get("pvcSelector");
    let ramens_claims = Vec::from_iter(selector::read(claims.clone()).or(claims.is_set().then(LabelSelector::default)));
    let mut fields = spec.get("kubeObjectProtection").fields();
    spec.finish();

    fields.accept(&["captureInterval"]);
    let protection = Protection {
        capture_order: entries(&fields.get("captureOrder"), group),
        recover_order: entries(&fields.get("recoverOrder"), step),
        selector: selector::read(fields.get("kubeObjectSelector")),
        keep: keep::of_sets(&mut fields).unwrap_or(DEFAULT_KEEP),
        isolate_copy: fields.get("isolateCopy").optional_flag().unwrap_or(true),
        only_velero_restores: fields.get("restoreWith").choice(&[("Auto", false), ("Velero", true)]).unwrap_or(false),
        allow_empty_volumes: fields.get("allowEmptyVolumes").flag(),
        ramens_claims,
        volume_groups: Vec::new(),
        recipe: recipe_ref(&mut fields),
        namespaces: Vec::new(),
    };
    if protection.recipe.is_some() && !(protection.capture_order.is_empty() && protection.recover_order.is_empty()) {
        fields.at.problem("has both recipeRef and an order of its own; keep one");
    }
    check_orders(&protection, &fields.at);
    fields.finish();
    protection
}

fn recipe_ref(protection: &mut Fields) -> Option<RecipeRef> {
    let parameters = protection.get("recipeParameters").fields();
    let values =
        |(name, field): (&str, Field)| (name.to_owned(), field.items().iter().filter_map(Field::text).collect());
    let mut fields = protection.get("recipeRef").fields();
    let (name, namespace) = (fields.required("name").name(), fields.get("namespace").namespace());
    fields.finish();
    if name.is_none() && parameters.at.is_set() {
        parameters.at.problem("is for a Recipe, and there is no recipeRef");
    }
    Some(RecipeRef { name: name?, namespace, parameters: parameters.entries().map(values).collect() })
}

/// What holds between entries, however the orders were written.
pub(super) fn check_orders(protection: &Protection, at: &Field) {
    let at = |order: &str, index: usize| at.place_of(&format!("{order}[{index}]"));
    let groups = work_in(&protection.capture_order).map(|group| group.name.as_str()).collect_vec();
    let mut earlier: Vec<&str> = Vec::new();
    for (index, entry) in protection.capture_order.iter().enumerate() {
        let Entry::Work(CaptureGroup { name, .. }) = entry else { continue };
        if !name.is_empty() && earlier.iter().any(|earlier| earlier.eq_ignore_ascii_case(name)) {
            at("captureOrder", index).place_of("name").problem(format!("'{name}' is the name of an earlier group too"));
        }
        if protection.selector.is_some() && earlier.is_empty() {
            at("captureOrder", index)
                .problem("would ignore kubeObjectSelector; give each group a labelSelector instead");
        }
        earlier.push(name);
    }
    // Without groups beside it, a step is checked against the set.
    for (index, entry) in protection.recover_order.iter().enumerate().filter(|_| !groups.is_empty()) {
        if let Entry::Work(step) = entry
            && let Err(problem) = step.group_among(&groups)
        {
            at("recoverOrder", index).problem(problem);
        }
    }
}

/// A hook that no entry takes back is taken back at the end, the last one first.
fn entries<T>(list: &Field, work: fn(&mut Fields) -> T) -> Vec<Entry<T>> {
    let (mut entries, mut open): (Vec<Entry<T>>, Vec<String>) = Default::default();
    for mut fields in order(list).map(Field::fields) {
        let has = |name: &str| fields.entries().any(|(key, field)| key.eq_ignore_ascii_case(name) && field.is_set());
        let (is_hook, is_undo, describes) = (hooks::KINDS.into_iter().any(has), has("undo"), list.is_being_described());
        if is_hook || describes {
            let hook = hooks::hook(entry_name(&mut fields), &mut fields);
            if hooks_in(&entries).any(|earlier| earlier.name.eq_ignore_ascii_case(&hook.name)) {
                fields.at.problem(format!("'{}' is the name of an earlier hook too", hook.name));
            }
            open.extend(hook.undo.as_ref().map(|_| hook.name.clone()));
            entries.push(Entry::Hook(hook.into()));
        }
        if (is_undo && !is_hook) || describes {
            let field = fields.get("undo");
            match open.iter().position(|name| field.text().is_some_and(|text| text.eq_ignore_ascii_case(name))) {
                Some(at) => entries.push(Entry::Undo(open.remove(at))),
                None => field.problem("names no earlier hook that has an undo left to run"),
            }
        }
        if !is_hook && !is_undo {
            entries.push(Entry::Work(work(&mut fields)));
        }
        // Which fields are required depends on the kind of entry.
        fields.at.describe(&["required"], serde_json::Value::Null);
        fields.finish();
    }
    entries.extend(open.into_iter().rev().map(Entry::Undo));
    entries
}

pub(super) fn order<'a>(list: &Field<'a>) -> impl Iterator<Item = Field<'a>> + use<'a> {
    let items = list.items();
    if items.len() > MAX_STEPS {
        list.problem(format!("has {} entries, and the limit is {MAX_STEPS}", items.len()));
    }
    items.into_iter().take(MAX_STEPS).inspect(|item| {
        if !item.is_set() {
            item.problem("is empty");
        }
    })
}

pub(super) fn entry_name(fields: &mut Fields) -> String {
    let is_plain = |name: &str| name.len() <= names::MAX_LENGTH && !name.contains(char::is_control);
    fields.required("name").checked(is_plain, "one line of at most 63 characters").unwrap_or_default()
}

fn group(fields: &mut Fields) -> CaptureGroup {
    fields.at.describe(&["requiresOneOf"], serde_json::json!({"name": true, "undo": true}));
    CaptureGroup {
        name: entry_name(fields),
        filter: filter(fields),
        volumes: Volumes {
            snapshot_volumes: fields.get("snapshotVolumes").optional_flag(),
            snapshot_move_data: fields.get("snapshotMoveData").optional_flag(),
            volume_snapshot_locations: fields
                .get("volumeSnapshotLocations")
                .items()
                .iter()
                .filter_map(Field::name)
                .collect(),
            default_volumes_to_fs_backup: fields.get("defaultVolumesToFsBackup").optional_flag(),
        },
        allow_empty: fields.get("allowEmpty").flag(),
        allow_partial: fields.get("allowPartial").flag(),
    }
}

fn step(fields: &mut Fields) -> RecoverStep {
    let policies = [("none", ExistingPolicy::None), ("update", ExistingPolicy::Update)];
    RecoverStep {
        group: fields.get("backupName").text(),
        filter: filter(fields),
        existing: fields.get("existingResourcePolicy").choice(&policies),
        status_of: status_of(fields),
        wait_for: order(&fields.get("waitFor")).map(hooks::gate).collect(),
        allow_empty: fields.get("allowEmpty").flag(),
    }
}

pub(super) fn status_of(step: &mut Fields) -> Option<Filter> {
    let mut fields = Some(step.get("restoreStatus")).filter(Field::is_set_or_described)?.fields();
    let filter = Filter { cluster_scoped: true, ..types(&mut fields) };
    fields.finish();
    Some(filter)
}

fn filter(fields: &mut Fields) -> Filter {
    let single = selector::read(fields.get("labelSelector"));
    let alternatives = fields.get("orLabelSelectors").items().into_iter().map(selector::read).collect_vec();
    if single.is_some() && !alternatives.is_empty() {
        fields.at.problem("has both labelSelector and orLabelSelectors; keep one");
    }
    // One alternative that selects everything makes the others pointless.
    let alternatives: Option<Vec<LabelSelector>> = alternatives.into_iter().collect();
    Filter {
        selectors: single.into_iter().chain(alternatives.into_iter().flatten()).collect(),
        cluster_scoped: fields.get_any(&["includeClusterResources", "includeClusterScopedResources"]).flag(),
        ..types(fields)
    }
}

fn types(fields: &mut Fields) -> Filter {
    let [included, excluded] = ["includedResources", "excludedResources"].map(|name| type_names(&fields.get(name)));
    Filter { included, excluded, ..Filter::default() }
}

pub(super) fn type_names(field: &Field) -> Vec<String> {
    let texts = field.items().iter().filter_map(Field::text).collect_vec();
    // Velero's command line takes several in one string.
    let names = texts.iter().flat_map(|text| text.split(',')).map(|name| name.trim().to_lowercase());
    names.filter(|name| !name.is_empty()).sorted().dedup().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Request;

    #[test]
    fn volume_settings_keep_the_digests_of_the_first_release() {
        let digest = |volumes: Volumes| Request::meaning_of(&volumes);
        let unset = Request::meaning_of(&serde_json::json!({}));
        assert_eq!(digest(Volumes::default()), unset);
        assert_eq!(digest(Volumes { snapshot_volumes: Some(false), ..Volumes::default() }), unset);
        let moved = Volumes { snapshot_move_data: Some(true), ..Volumes::default() };
        assert!(moved.asks_for_snapshots());
        assert_eq!(digest(moved), Request::meaning_of(&serde_json::json!({"snapshotMoveData": true})));
    }
}
