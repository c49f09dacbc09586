//! The PVCs that a live Ramen protects. A selector in our document proves nothing, but what Ramen itself reports does.

use std::collections::BTreeSet;

use kube::Api;
use kube::api::DynamicObject;

use crate::failure::{Reason, Result};
use crate::k8s::{self, Cluster, Kind};

const GROUP: Kind = Kind::new("ramendr.openshift.io", "v1alpha1", "VolumeReplicationGroup", "volumereplicationgroups");

pub async fn protected_pvcs(cluster: &Cluster, namespace: &str) -> Result<BTreeSet<String>> {
    // Ramen keeps the groups of discovered applications in a namespace of its own.
    let everywhere = Api::all_with(cluster.client.clone(), &GROUP.resource());
    for api in [everywhere, cluster.dynamic_api(&GROUP, namespace)] {
        match k8s::list_if_served(&api).await {
            Err(failure) if failure.reason == Reason::Forbidden => {}
            groups => return Ok(groups?.iter().flat_map(|group| protected_by(group, namespace)).collect()),
        }
    }
    Ok(BTreeSet::new())
}

fn protected_by(group: &DynamicObject, namespace: &str) -> Vec<String> {
    if group.metadata.deletion_timestamp.is_some() {
        return Vec::new();
    }
    let pvcs = group.data["status"]["protectedPVCs"].as_array().into_iter().flatten();
    pvcs.filter(|pvc| pvc["namespace"].as_str().or(group.metadata.namespace.as_deref()) == Some(namespace))
        .filter_map(|pvc| Some(pvc["name"].as_str()?.to_owned()))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_what_ramen_reports_of_this_namespace_counts() {
        let protected = |metadata: Value, pvcs: Value| {
            let group = json!({"metadata": metadata, "spec": {"pvcSelector": {}}, "status": {"protectedPVCs": pvcs}});
            protected_by(&serde_json::from_value(group).unwrap(), "shop").join(" ")
        };
        let pvcs =
            json!([{"name": "own"}, {"name": "ours", "namespace": "shop"}, {"name": "other", "namespace": "blog"}]);
        assert_eq!(protected(json!({"namespace": "shop"}), pvcs.clone()), "own ours");
        assert_eq!(protected(json!({"namespace": "ramen-ops"}), pvcs.clone()), "ours");
        assert_eq!(protected(json!({"namespace": "shop", "deletionTimestamp": "2027-01-01T00:00:00Z"}), pvcs), "");
        assert_eq!(protected(json!({"namespace": "shop"}), Value::Null), "");
    }
}
