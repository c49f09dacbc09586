//! Velero's namespace, as Ramen's ConfigMap gives it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::Value;

use crate::failure::{Reason, Result};
use crate::k8s::Cluster;
use crate::{names, yaml};

const FIELD: &str = "veleroNamespaceName";

/// `None` if the ConfigMap leaves the namespace at its default.
pub async fn velero_namespace(cluster: &Cluster, namespace: &str, name: &str) -> Result<Option<String>> {
    let refused = |why: String| Reason::InvalidOption.refused(format!("Ramen's ConfigMap {namespace}/{name} {why}"));
    let config_map = cluster.api::<ConfigMap>(namespace).get_opt(name).await?;
    let config_map = config_map.ok_or_else(|| refused("does not exist".into()).hint("Correct --ramen-configmap."))?;
    named_in(&config_map.data.unwrap_or_default()).map_err(refused)
}

fn named_in(data: &BTreeMap<String, String>) -> Result<Option<String>, String> {
    fn field<'a>(value: &'a Value, name: &str) -> Option<&'a Value> {
        value.as_object()?.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }
    let text = data.get("ramen_manager_config.yaml").map_or("", String::as_str);
    let mut configs = yaml::documents(text).map_err(|error| format!("is not valid YAML: {error}"))?;
    configs.push(serde_json::json!(data));
    let places = configs.iter().flat_map(|config| field(config, "kubeObjectProtection").into_iter().chain([config]));
    let mut values = places.filter_map(|place| field(place, FIELD)?.as_str()).map(str::trim);
    match values.find(|value| !value.is_empty()) {
        Some(value) if !names::is_dns_label(value) => {
            Err(format!("has {FIELD} '{value}', which is no namespace's name"))
        }
        value => Ok(value.map(str::to_owned)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_real_form_and_the_flat_one_are_both_read() {
        let read = |key: &str, value: &str| named_in(&[(key.to_owned(), value.to_owned())].into());
        let adp = Ok(Some("openshift-adp".to_owned()));
        assert_eq!(
            read("ramen_manager_config.yaml", "kubeObjectProtection:\n  veleroNamespaceName: openshift-adp"),
            adp
        );
        assert_eq!(read("ramen_manager_config.yaml", "VeleroNamespaceName: openshift-adp"), adp);
        assert_eq!(read("VeleroNamespaceName", "openshift-adp\n"), adp);
        assert_eq!(read("ramen_manager_config.yaml", "kubeObjectProtection: {}"), Ok(None));
        assert!(read("VeleroNamespaceName", "Open Shift").is_err());
    }
}
