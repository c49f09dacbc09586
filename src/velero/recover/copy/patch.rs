//! The patch by which Velero turns a stored object into the copy's.

use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::helm;
use crate::velero::catalog::pod_pointer;
use crate::velero::item::{Patch, merge_patch};

/// All the patches of a Restore share one ConfigMap, of at most 1 MiB.
const MAX_DATA_PATCH_BYTES: usize = 16 << 10;

/// The lists of a pod that a strategic merge patch merges by `name`.
const NAMED_LISTS: [&str; 5] = ["containers", "env", "ephemeralContainers", "initContainers", "volumes"];

/// `None` if it would put a Secret's data, or a great deal of data, into a ConfigMap in Velero's namespace.
pub fn for_velero(type_name: &str, stored: &DynamicObject, copied: &DynamicObject) -> Option<Patch> {
    let (from, to) = (json!(stored), json!(copied));
    if pod_pointer(type_name).is_some() {
        return Some(Patch::Strategic(strategic_patch(&from, &to).to_string()));
    }
    let patch = merge_patch(&from, &to).to_string();
    let is_confidential = type_name == "secrets" || helm::is_release(type_name, stored);
    let is_large = type_name == "configmaps" && patch.len() > MAX_DATA_PATCH_BYTES;
    (stored.data == copied.data || !(is_confidential || is_large)).then_some(Patch::Merge(patch))
}

/// A merge patch replaces whole lists. That would undo what Velero has just done to a pod, such as adding the init
/// container that waits for its files, and would repeat every variable's value.
fn strategic_patch(from: &Value, to: &Value) -> Value {
    let mut patch = merge_patch(from, to);
    for (key, change) in patch.as_object_mut().into_iter().flatten() {
        match (key.as_str(), &from[key], &to[key]) {
            (_, from @ Value::Object(_), to @ Value::Object(_)) => *change = strategic_patch(from, to),
            (key, Value::Array(from), Value::Array(to)) if NAMED_LISTS.contains(&key) => {
                let of_item = |(from, to): (&Value, &Value)| {
                    let mut patch = strategic_patch(from, to);
                    patch["name"] = to["name"].clone();
                    patch
                };
                *change = from.iter().zip(to).filter(|(from, to)| from != to).map(of_item).collect();
            }
            ("ports", _, Value::Array(to)) => {
                *change = to.iter().cloned().chain([json!({"$patch": "replace"})]).collect()
            }
            // This list is merged as a set, so nothing else takes an entry out of it.
            ("finalizers", ..) => *change = Value::Null,
            _ => {}
        }
    }
    patch
}
