//! Documents into checked types, with every problem reported at once.

mod etcd;
mod expression;
mod fields;
mod hooks;
mod keep;
mod protection;
mod recipe;
mod schema;
mod selector;
mod values;

use serde_json::Value;

pub use self::etcd::{EtcdAction, EtcdRequest, EtcdSettings, Reference, Restore, Snapshot};
pub use self::expression::Expression;
use self::fields::{Fields, Problems};
pub use self::hooks::{Gate, Hook, HookAction, Targets, Test};
pub use self::protection::{
    CaptureGroup, Entry, ExistingPolicy, Filter, Protection, RecoverStep, Volumes, hooks_in, work_in,
};
pub use self::recipe::RecipeRef;
pub use self::schema::schemas;
pub use self::values::{parse_duration, parse_flag, parse_time};
use crate::failure::{Failure, Reason, Result};
use crate::yaml;

/// No ConfigMap holds more.
pub const MAX_BYTES: usize = 1 << 20;
/// Each may have a Recipe looked for and compiled.
const MAX_RECIPE_USERS: usize = 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Document {
    pub name: String,
    pub namespace: Option<String>,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Protection(Protection),
    Etcd(EtcdRequest),
}

impl Document {
    /// Of the application, or of the database.
    pub fn target_name(&self) -> &str {
        match &self.body {
            Body::Protection(_) => &self.name,
            Body::Etcd(request) => &request.settings.database,
        }
    }
}

const PROTECTION: (&str, &str) = ("VolumeReplicationGroup", "ramendr.openshift.io/v1alpha1");
const ETCD: (&str, &str) = ("EtcdOpsRequest", "ops.kubedb.com/v1alpha1");

/// The documents of our kinds in `text`, of which there must be one at least. Others may stand beside them.
pub fn parse(text: &str) -> Result<Vec<Document>> {
    if text.len() > MAX_BYTES {
        return Err(invalid("the file is larger than the limit of 1 MiB"));
    }
    let values = yaml::documents(text).map_err(|error| invalid(format!("the file cannot be read as YAML: {error}")))?;
    let values: Vec<&Value> = values.iter().flat_map(unlisted).collect();
    let mut documents = Vec::new();
    let mut problems = Vec::new();
    for (index, value) in values.iter().enumerate() {
        let found = Problems::default();
        documents.extend(read(value, &found));
        let place = if values.len() > 1 { format!("document {}: ", index + 1) } else { String::new() };
        problems.extend(found.into_lines().map(|problem| format!("{place}{problem}")));
    }
    if documents.is_empty() && problems.is_empty() {
        return Err(invalid(format!("the file holds no {} and no {}", PROTECTION.0, ETCD.0)));
    }
    let recipe_users = documents.iter_mut().filter_map(|document| match &mut document.body {
        Body::Protection(protection) if protection.recipe.is_some() => Some(protection),
        _ => None,
    });
    for (index, protection) in recipe_users.enumerate() {
        if index == MAX_RECIPE_USERS {
            return Err(invalid(format!(
                "the file is past the limit of {MAX_RECIPE_USERS} documents with a recipeRef"
            )));
        }
        let is_named = |value: &&&Value| protection.recipe.as_ref().is_some_and(|it| recipe::is_named(value, &it.name));
        if let Some(recipe) = values.iter().find(is_named) {
            problems.extend(compiled(protection, recipe));
        }
    }
    no_problems(&problems).map(|()| documents)
}

impl Protection {
    /// For a Recipe that is not in the file, but in the cluster.
    pub fn compile(&mut self, recipe: &Value) -> Result<()> {
        no_problems(&compiled(self, recipe))
    }
}

fn compiled(protection: &mut Protection, recipe: &Value) -> Vec<String> {
    let problems = Problems::default();
    recipe::compile(protection, recipe, &problems);
    let name = recipe["metadata"]["name"].as_str().unwrap_or_default();
    problems.into_lines().map(|problem| format!("Recipe {name}: {problem}")).collect()
}

fn no_problems(problems: &[String]) -> Result<()> {
    match problems {
        [] => Ok(()),
        [problem] => Err(invalid(problem)),
        _ => Err(invalid(format!(
            "there are {} problems:\n  {}",
            problems.len(),
            problems[..problems.len().min(50)].join("\n  ")
        ))),
    }
}

fn invalid(message: impl std::fmt::Display) -> Failure {
    Reason::InvalidDocument.refused(message)
}

/// The items of a list as `kubectl get -o yaml` prints it, or else the value itself.
fn unlisted(value: &Value) -> &[Value] {
    value["items"].as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn read(value: &Value, problems: &Problems) -> Option<Document> {
    let mut top = Fields::new(value, problems);
    let kind = top.required("kind").text()?;
    // Passed over as a kind that is not ours, a misspelt document would be missed in silence.
    let is_near = |ours: &&str| (1..=2).contains(&strsim::osa_distance(&ours.to_lowercase(), &kind.to_lowercase()));
    if let Some(meant) = [PROTECTION.0, ETCD.0].into_iter().find(is_near) {
        top.get("kind").problem(format!("'{kind}' is unknown; the nearest known one is {meant}"));
    }
    let (kind, api_version) = [PROTECTION, ETCD].into_iter().find(|(ours, _)| ours.eq_ignore_ascii_case(&kind))?;
    top.get("apiVersion").choice(&[(api_version, ())]);
    top.accept(&["status"]);

    let mut metadata = top.required("metadata").fields();
    let name = metadata.required("name").name().unwrap_or_default();
    let namespace = metadata.get("namespace").namespace();
    metadata.accept(&[
        "annotations",
        "creationTimestamp",
        "deletionGracePeriodSeconds",
        "deletionTimestamp",
        "finalizers",
        "generateName",
        "generation",
        "labels",
        "managedFields",
        "ownerReferences",
        "resourceVersion",
        "selfLink",
        "uid",
    ]);
    metadata.finish();

    let body = if kind == ETCD.0 {
        etcd::read(top.required("spec").fields()).map(Body::Etcd)
    } else {
        Some(Body::Protection(protection::read(top.get("spec").fields())))
    };
    top.finish();
    Some(Document { name, namespace, body: body? })
}

#[cfg(test)]
mod tests;
