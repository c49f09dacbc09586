//! The types that the API server serves.

use itertools::Itertools;
use kube::Client;
use kube::api::{ApiResource, GroupVersionKind};
use serde::{Deserialize, Serialize};

use crate::failure::{Reason, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResourceType {
    pub group: String,
    pub version: String,
    pub kind: String,
    pub plural: String,
    /// The singular where it is not the kind, and the short names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    pub namespaced: bool,
}

impl ResourceType {
    /// `plural.group`, which is also the name of a custom type's definition.
    pub fn name(&self) -> String {
        if self.group.is_empty() { self.plural.clone() } else { format!("{}.{}", self.plural, self.group) }
    }

    pub fn resource(&self) -> ApiResource {
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(&self.group, &self.version, &self.kind), &self.plural)
    }
}

/// Every type that can be read, created and deleted, in its preferred version, the core group first.
pub async fn discover(client: &Client) -> Result<Vec<ResourceType>> {
    let (core, others) =
        tokio::try_join!(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated())?;
    if core.items.is_empty() {
        return Err(
            Reason::ApiRejected.failed("the API server has no aggregated discovery, which came with Kubernetes 1.30")
        );
    }
    let mut types = Vec::new();
    for group in core.items.into_iter().chain(others.items) {
        let name = group.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
        for version in group.versions {
            for resource in version.resources {
                if !["list", "get", "create", "delete"].iter().all(|verb| resource.verbs.iter().any(|has| has == verb))
                {
                    continue;
                }
                let kind = resource.response_kind.and_then(|kind| kind.kind).unwrap_or_default();
                let singular =
                    resource.singular_resource.filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case(&kind));
                types.push(ResourceType {
                    group: name.clone(),
                    version: version.version.clone().unwrap_or_default(),
                    plural: resource.resource.unwrap_or_default(),
                    aliases: singular.into_iter().chain(resource.short_names).collect(),
                    namespaced: resource.scope.as_deref() == Some("Namespaced"),
                    kind,
                });
            }
        }
    }
    Ok(types.into_iter().unique_by(ResourceType::name).collect())
}
