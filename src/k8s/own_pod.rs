//! The pod that this process runs in, and its Job.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, LocalObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, ObjectMeta};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::{EXCLUDE_FROM_BACKUP, Right, is_status, merge, post_params, rights_of, uid_of};
use crate::failure::Result;

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

#[derive(Clone)]
pub struct OwnPod {
    client: Client,
    pod: Pod,
    is_readable: bool,
}

impl OwnPod {
    /// The pod's token names it, so a manifest needs no downward API for this.
    pub async fn find(client: &Client) -> Result<Option<Self>> {
        let Some((namespace, name)) = std::fs::read_to_string(TOKEN).ok().and_then(|token| named_in(&token)) else {
            return Ok(None);
        };
        let (pod, is_readable) = match Api::<Pod>::namespaced(client.clone(), &namespace).get_opt(&name).await {
            // The check of rights reports this, along with all else that is missing.
            Err(error) if is_status(&error, 403) => {
                let metadata = ObjectMeta { name: Some(name), namespace: Some(namespace), ..ObjectMeta::default() };
                (Some(Pod { metadata, ..Pod::default() }), false)
            }
            // A pod that is not there belongs to another cluster than the one our kubeconfig names.
            found => (found?, true),
        };
        Ok(pod.map(|pod| Self { client: client.clone(), pod, is_readable }))
    }

    pub fn lacking_right(&self) -> Option<Right> {
        let mut rights = rights_of("self", Some(&self.namespace())).into_iter();
        rights.find(|right| !self.is_readable && right.resource == "pods" && right.verb == "get")
    }

    pub fn namespace(&self) -> String {
        self.pod.namespace().unwrap_or_default()
    }

    /// `namespace/name/uid`.
    pub fn identity(&self) -> String {
        format!("{}/{}/{}", self.namespace(), self.pod.name_any(), uid_of(&self.pod))
    }

    pub fn job(&self) -> Option<&OwnerReference> {
        self.pod.owner_references().iter().find(|owner| owner.kind == "Job" && owner.api_version == "batch/v1")
    }

    /// The image of our container, which in a pod with sidecars goes by its name or its image's.
    pub fn image(&self) -> Option<String> {
        let containers = &self.pod.spec.as_ref()?.containers;
        let named = |name: &str| containers.iter().find(|container| container.name == name);
        let by_image =
            || containers.iter().find(|it| it.image.as_ref().is_some_and(|image| image.contains("stepback")));
        let only = containers.first().filter(|_| containers.len() == 1);
        only.or_else(|| named("stepback")).or_else(by_image).or_else(|| named("main"))?.image.clone()
    }

    /// Those that a pod in `namespace` can use to pull our image.
    pub fn pull_secrets(&self, namespace: &str) -> Vec<LocalObjectReference> {
        let spec = self.pod.spec.as_ref().filter(|_| self.namespace() == namespace);
        spec.and_then(|spec| spec.image_pull_secrets.clone()).unwrap_or_default()
    }

    /// Sets annotations on the Job, or on the pod if it has none. `None` removes one.
    pub async fn annotate(&self, annotations: &BTreeMap<String, Option<String>>) -> Result<()> {
        let patch = |uid: &str| json!({"metadata": {"uid": uid, "annotations": annotations}});
        match self.job() {
            Some(job) => merge(&self.api::<Job>(), &job.name, patch(&job.uid)).await.map(drop),
            None => merge(&self.api::<Pod>(), &self.pod.name_any(), patch(&uid_of(&self.pod))).await.map(drop),
        }
    }

    /// On the Job, or on the pod if it has none. It is only a courtesy, so a failure is not reported.
    pub async fn publish_event(&self, is_warning: bool, reason: &str, message: &str) {
        let (api_version, kind, name, uid) = match self.job() {
            Some(job) => ("batch/v1", "Job", job.name.clone(), job.uid.clone()),
            None => ("v1", "Pod", self.pod.name_any(), uid_of(&self.pod)),
        };
        let now = Time(Timestamp::now());
        let event = json!({
            "metadata": {"name": format!("{name}.{}", crate::names::random()), "labels": {EXCLUDE_FROM_BACKUP: "true"}},
            "involvedObject": {"apiVersion": api_version, "kind": kind, "namespace": self.namespace(), "name": name, "uid": uid},
            "type": if is_warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message[..message.floor_char_boundary(1024)],
            "source": {"component": "stepback"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let Ok(event) = serde_json::from_value::<Event>(event) else { return };
        if let Err(error) = self.api().create(&post_params(), &event).await {
            tracing::debug!("no Event is published: {error}");
        }
    }

    /// Keeps the Job and all its pods out of Backups: restored, they would capture a half-recovered namespace.
    pub async fn hide_from_velero(&self) -> Result<()> {
        let patch = json!({"metadata": {"labels": {EXCLUDE_FROM_BACKUP: "true"}}});
        let mut pods = vec![self.pod.name_any()];
        if let Some(job) = self.job() {
            merge(&self.api::<Job>(), &job.name, patch.clone()).await?;
            let visible = format!("batch.kubernetes.io/controller-uid={},{EXCLUDE_FROM_BACKUP}!=true", job.uid);
            let listed = self.api::<Pod>().list_metadata(&ListParams::default().labels(&visible)).await?;
            pods = listed.iter().map(ResourceExt::name_any).collect();
        }
        for pod in pods {
            merge(&self.api::<Pod>(), &pod, patch.clone()).await?;
        }
        Ok(())
    }

    fn api<K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace())
    }
}

/// The namespace and the name of the pod that a service account's token is bound to.
fn named_in(token: &str) -> Option<(String, String)> {
    let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    let bound = &claims["kubernetes.io"];
    Some((bound["namespace"].as_str()?.to_owned(), bound["pod"]["name"].as_str()?.to_owned()))
}
