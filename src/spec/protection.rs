//! Ramen's VolumeReplicationGroup: which objects to capture and recover, and in what order.

use std::collections::BTreeSet;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Serialize;

use super::fields::{Field, Fields};
use super::selector;
use crate::names;

/// Of groups, and of recovery steps. It keeps a request's record within the size of annotations.
const MAX_STEPS: usize = 200;

const NOT_SUPPORTED: &str = "is not supported by this release";

/// Either order may be empty, which stands for everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Protection {
    pub capture_order: Vec<CaptureGroup>,
    pub recover_order: Vec<RecoverStep>,
}

/// What is serialised here is a request's meaning. The two allowances may be changed to get a failed request going.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct CaptureGroup {
    pub name: String,
    pub filter: Filter,
    #[serde(skip)]
    pub allow_empty: bool,
    #[serde(skip)]
    pub allow_partial: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct RecoverStep {
    /// May be left out where the set has one group.
    pub group: Option<String>,
    pub filter: Filter,
    pub existing: Option<ExistingPolicy>,
    /// The types whose `status` is restored too.
    pub status_of: Option<Filter>,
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
    /// The groups that a capture takes.
    pub fn groups(&self) -> Vec<CaptureGroup> {
        match self.capture_order.as_slice() {
            [] => vec![CaptureGroup { name: "all".into(), ..CaptureGroup::default() }],
            groups => groups.to_vec(),
        }
    }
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
        "pvcSelector",
        "replicationState",
        "runFinalSync",
        "s3Profiles",
        "sync",
        "volSync",
    ]);
    spec.refuse("protectedNamespaces", "is not supported: write a document for each namespace");
    let mut fields = spec.get("kubeObjectProtection").fields();
    spec.finish();

    fields.accept(&["captureInterval"]);
    for name in ["keepSets", "kubeObjectSelector", "recipeRef", "recipeParameters"] {
        fields.refuse(name, NOT_SUPPORTED);
    }
    // Both give the same result, and Velero restores everything under either.
    fields.get("restoreWith").choice(&[("Auto", ()), ("Velero", ())]);

    let mut seen = BTreeSet::new();
    let capture_order = order(&fields.get("captureOrder")).map(|field| group(field, &mut seen)).collect_vec();
    let groups = capture_order.iter().map(|group| group.name.as_str()).collect_vec();
    let recover_order = order(&fields.get("recoverOrder")).map(|field| step(field, &groups)).collect();
    fields.finish();
    Protection { capture_order, recover_order }
}

fn order<'a>(list: &Field<'a>) -> impl Iterator<Item = Field<'a>> + use<'a> {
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

fn group(field: Field, seen: &mut BTreeSet<String>) -> CaptureGroup {
    let mut fields = field.fields();
    let name_field = fields.required("name");
    let is_plain = |name: &str| name.len() <= names::MAX_LENGTH && !name.contains(char::is_control);
    let name = name_field.checked(is_plain, "one line of at most 63 characters").unwrap_or_default();
    if !name.is_empty() && !seen.insert(name.to_lowercase()) {
        name_field.problem(format!("'{name}' is the name of an earlier group too"));
    }
    let group = CaptureGroup {
        name,
        filter: filter(&mut fields),
        allow_empty: fields.get("allowEmpty").flag(),
        allow_partial: fields.get("allowPartial").flag(),
    };
    fields.finish();
    group
}

fn step(field: Field, groups: &[&str]) -> RecoverStep {
    let mut fields = field.fields();
    let policies = [("none", ExistingPolicy::None), ("update", ExistingPolicy::Update)];
    let step = RecoverStep {
        group: fields.get("backupName").text(),
        filter: filter(&mut fields),
        existing: fields.get("existingResourcePolicy").choice(&policies),
        status_of: Some(fields.get("restoreStatus")).filter(|it| it.is_set() || it.is_being_described()).map(|field| {
            let mut fields = field.fields();
            let filter = Filter { cluster_scoped: true, ..types(&mut fields) };
            fields.finish();
            filter
        }),
        allow_empty: fields.get("allowEmpty").flag(),
    };
    fields.refuse("waitFor", NOT_SUPPORTED);
    // Without a captureOrder beside it, the step is checked against the set.
    if let (false, Err(problem)) = (groups.is_empty(), step.group_among(groups)) {
        fields.at.problem(problem);
    }
    fields.finish();
    step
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
    let mut names = |field| {
        let texts = fields.get(field).items().iter().filter_map(Field::text).collect_vec();
        // Velero's command line takes several in one string.
        let names = texts.iter().flat_map(|text| text.split(',')).map(|name| name.trim().to_lowercase());
        names.filter(|name| !name.is_empty()).sorted().dedup().collect()
    };
    Filter { included: names("includedResources"), excluded: names("excludedResources"), ..Filter::default() }
}
