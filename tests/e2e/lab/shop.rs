//! A small application to capture and recover.

use serde_json::Value;

use super::{Lab, name, text};

pub const SHOP: &str = "
apiVersion: v1
kind: ConfigMap
metadata: {name: settings, labels: {app: shop}}
data: {colour: red}
---
apiVersion: v1
kind: Secret
metadata: {name: password}
stringData: {password: hunter2}
---
apiVersion: v1
kind: Service
metadata: {name: web, labels: {app: shop}}
spec: {ports: [{port: 80}]}
";

pub const THREE_GROUPS: &str = "
captureOrder:
  - {name: config, includedResources: [ConfigMap]}
  - {name: secrets, includedResources: [Secret]}
  - {name: rest, excludedResources: [cm, secret]}
";

pub fn vrg(protection: &str) -> String {
    let indented = protection.replace('\n', "\n    ");
    format!("kind: VolumeReplicationGroup\nmetadata: {{name: shop}}\nspec:\n  kubeObjectProtection:\n    {indented}")
}

pub fn definition(kind: &str, group: &str) -> String {
    let plural = format!("{}s", kind.to_lowercase());
    format!(
        "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: {plural}.{group}}},
          spec: {{group: {group}, scope: Namespaced, names: {{kind: {kind}, plural: {plural}}}, versions: [{{name: v1alpha1,
          served: true, storage: true, schema: {{openAPIV3Schema: {{type: object, x-kubernetes-preserve-unknown-fields: true}}}}}}]}}}}"
    )
}

impl Lab {
    pub async fn with_shop(name: &str) -> Self {
        let lab = Self::new(name).await;
        lab.apply(SHOP).await;
        lab
    }

    /// This test's Backups or Restores, in the order in which they were made.
    pub async fn in_velero(&self, resource: &str) -> Vec<Value> {
        let mut ours = self.at(&self.velero).list(resource).await;
        ours.retain(|object| name(object).starts_with(&self.namespace));
        ours.sort_by_key(|object| text(&object["metadata"]["resourceVersion"]).parse::<u64>().unwrap());
        ours
    }

    /// The group of each of them.
    pub async fn groups_in(&self, resource: &str) -> Vec<String> {
        self.in_velero(resource)
            .await
            .iter()
            .map(|object| name(object).rsplit('-').nth(1).unwrap().to_owned())
            .collect()
    }

    pub async fn manifests(&self) -> Vec<String> {
        self.keys("velero", &format!("{}/metadata/stepback/{}/", self.prefix, self.namespace)).await
    }

    pub async fn colour(&self) -> Value {
        self.get("configmaps", "settings").await["data"]["colour"].clone()
    }

    pub async fn restart_velero(&self) {
        let velero = self.at(&self.velero);
        for pod in velero.names("pods").await {
            velero.kill(&pod).await;
        }
    }
}
