//! Finds all missing rights at once, before the first write. The shipped roles are the list of what is needed.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::ResourceExt;

use super::{Cluster, post_params};
use crate::failure::{Failure, Reason, Result};

const ROLES: &str = include_str!("../../job-templates/setup/roles.yaml");
const REVIEWS_AT_ONCE: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Right {
    /// Cluster-wide if absent.
    pub namespace: Option<String>,
    pub group: String,
    /// May be `resource/subresource`.
    pub resource: String,
    pub verb: String,
    /// The shipped role that has it, less its prefix.
    pub role: &'static str,
}

/// The rules of the shipped role `stepback-<role>`, as bound in a namespace or cluster-wide.
pub fn rights_of(role: &'static str, namespace: Option<&str>) -> Vec<Right> {
    static PARSED: std::sync::LazyLock<Vec<ClusterRole>> = std::sync::LazyLock::new(|| {
        let roles = crate::yaml::documents(ROLES).expect("the shipped roles are YAML");
        roles
            .into_iter()
            .map(|role| serde_json::from_value(role).expect("the shipped roles are ClusterRoles"))
            .collect()
    });
    let found =
        PARSED.iter().find(|it| it.name_any().strip_prefix("stepback-") == Some(role)).expect("the role is shipped");
    let rules = found.rules.iter().flatten();
    let each = rules.flat_map(|rule| {
        itertools::iproduct!(rule.api_groups.iter().flatten(), rule.resources.iter().flatten(), &rule.verbs)
    });
    let right = |(group, resource, verb): (&String, &String, &String)| Right {
        namespace: namespace.map(str::to_owned),
        group: group.clone(),
        resource: resource.clone(),
        verb: verb.clone(),
        role,
    };
    each.map(right).collect()
}

impl Cluster {
    pub async fn has_right(&self, right: &Right) -> Result<bool> {
        let (resource, subresource) = right.resource.split_once('/').unwrap_or((&right.resource, ""));
        let attributes = ResourceAttributes {
            // A namespace counts as lying in itself.
            name: right.namespace.clone().filter(|_| resource == "namespaces"),
            namespace: right.namespace.clone(),
            group: Some(right.group.clone()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            verb: Some(right.verb.clone()),
            ..ResourceAttributes::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), non_resource_attributes: None };
        let review = SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() };
        Ok(self.global_api().create(&post_params(), &review).await?.status.is_some_and(|status| status.allowed))
    }

    pub async fn require_rights(&self, mut rights: Vec<Right>) -> Result<()> {
        let everything = Right { namespace: None, group: "*".into(), resource: "*".into(), verb: "*".into(), role: "" };
        if self.has_right(&everything).await? {
            return Ok(());
        }
        rights.extend(self.own_pod.iter().flat_map(|pod| pod.lacking_right()));
        let reviews = stream::iter(rights.into_iter().unique())
            .map(async |right| Ok::<_, Failure>((!self.has_right(&right).await?).then_some(right)));
        let missing: Vec<Option<Right>> = reviews.buffered(REVIEWS_AT_ONCE).try_collect().await?;
        refusal(missing.into_iter().flatten().collect()).map_or(Ok(()), Err)
    }
}

fn refusal(missing: Vec<Right>) -> Option<Failure> {
    let place =
        |right: &Right| right.namespace.as_ref().map_or("cluster-wide".into(), |namespace| format!("in {namespace}"));
    let mut verbs = BTreeMap::<_, Vec<&str>>::new();
    for right in &missing {
        let resource = format!("{}.{}", right.resource, right.group);
        verbs.entry((place(right), resource.trim_end_matches('.').to_owned())).or_default().push(&right.verb);
    }
    let lines = verbs
        .iter()
        .map(|((place, resource), verbs)| format!("\n  {place}: {} on {resource}", verbs.join(", ")))
        .join("");
    let roles = missing.iter().map(|right| format!("stepback-{} {}", right.role, place(right))).unique().join(", ");
    let refusal = Reason::Forbidden.refused(format!("these rights are missing:{lines}"));
    (!missing.is_empty()).then(|| refusal.hint(format!("Bind these roles from job-templates/setup: {roles}.")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_give_a_reason_for_every_rule() {
        let rows =
            include_str!("../../docs/jobs.md").lines().filter(|line| line.starts_with("| `stepback-")).collect_vec();
        let mut expected = Vec::new();
        for role in crate::yaml::documents(ROLES).unwrap() {
            let role: ClusterRole = serde_json::from_value(role).unwrap();
            for rule in role.rules.iter().flatten() {
                let resources = rule.resources.iter().flatten().map(|resource| format!("`{resource}`")).join(", ");
                expected.push(format!("| `{}` | {resources} | {} | ", role.name_any(), rule.verbs.join(", ")));
            }
        }
        for (row, start) in rows.iter().zip_eq(&expected) {
            assert!(row.starts_with(start) && row.len() > start.len() + 10, "{row} should begin with {start}");
        }
    }
}
