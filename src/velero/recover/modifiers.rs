//! Velero's resource modifiers, which change an object before Velero creates it. A Restore has one ConfigMap of them.

use itertools::Itertools;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Serialize;
use serde_json::{Value, json};

use super::Recover;
use crate::failure::Result;
use crate::k8s;

/// One rule, in Velero's format.
#[derive(Serialize)]
pub struct Modifier(pub(super) Value);

impl Modifier {
    /// Applies a JSON merge patch to the objects with these names.
    pub fn merge<'a>(type_name: &str, names: impl Iterator<Item = &'a str>, patch: &str) -> Self {
        Self::new("mergePatches", type_name, names, patch)
    }

    /// The same with a strategic merge patch, which Velero has for the groups `apps` and `batch` and the core group.
    pub fn strategic<'a>(type_name: &str, names: impl Iterator<Item = &'a str>, patch: &str) -> Self {
        Self::new("strategicPatches", type_name, names, patch)
    }

    fn new<'a>(kind: &str, type_name: &str, names: impl Iterator<Item = &'a str>, patch: &str) -> Self {
        let names = format!("^({})$", names.map(regex::escape).join("|"));
        let conditions = json!({"groupResource": type_name, "resourceNameRegex": names});
        Self(json!({"conditions": conditions, kind: [{"patchData": patch}]}))
    }
}

impl Recover {
    /// Stores the rules under the Restore's name, and points its `spec` at them.
    pub(super) async fn attach_modifiers(&self, restore: &str, rules: &[Modifier], spec: &mut Value) -> Result<()> {
        if rules.is_empty() {
            return Ok(());
        }
        // A run that was killed may have left rules for other objects under this name.
        self.drop_modifiers(restore).await?;
        let rules = json!({"version": "v1", "resourceModifierRules": rules});
        let config_map = ConfigMap {
            metadata: k8s::own_metadata(restore, &self.request),
            data: Some([("rules".to_owned(), rules.to_string())].into()),
            ..ConfigMap::default()
        };
        spec["resourceModifier"] = json!({"kind": "configmap", "name": restore});
        k8s::create_own(&self.velero.cluster.api(&self.velero.namespace), &config_map).await.map(drop)
    }

    pub(super) async fn drop_modifiers(&self, restore: &str) -> Result<()> {
        let config_maps = self.velero.cluster.api::<ConfigMap>(&self.velero.namespace);
        k8s::delete_own(&config_maps, restore, &self.request).await.map(drop)
    }
}
