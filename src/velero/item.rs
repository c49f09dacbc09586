//! What is kept in memory of each object in a set, and what it means for two objects to be the same.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::{DynamicObject, ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::archive::ObjectId;
use super::catalog::pod_pointer;
use super::catalog::{CLAIMS, DEFINITIONS, JOBS, NAMESPACES, PODS};
use super::hooks::REPLICAS_BEFORE;
use super::labels::Labels;
use crate::k8s;

pub const JOB_UID_LABELS: [&str; 2] = ["batch.kubernetes.io/controller-uid", "controller-uid"];

/// Velero restores what an object with this annotation refers to, whatever the Restore's filters and scope.
pub const LIFTS_FILTERS: &str = "restore.velero.io/must-include-additional-items";

/// On a PVC whose data a recovery has filled in, or the user has vouched for: its own UID, so that no copy inherits it.
pub const HOLDS_DATA: &str = "stepback.dev/holds-data";

/// On a PVC that a pod has used before a recovery had put its files in. It too holds the PVC's own UID.
pub const USED_TOO_EARLY: &str = "stepback.dev/used-too-early";

/// Velero has a PVC select by this label the volume that its data mover is going to fill.
pub const AWAITS_MOVED_DATA: &str = "velero.io/dynamic-pv-restore";

/// The starts of the labels and annotations that the cluster or a restore sets, and that say nothing of the content.
const INCIDENTAL: [&str; 17] = [
    "backup.velero.io/must-include-additional-items",
    "batch.kubernetes.io/controller-uid",
    "controller-uid",
    "deployment.kubernetes.io/revision",
    "deprecated.daemonset.template.generation",
    "kubectl.kubernetes.io/last-applied-configuration",
    "pv.kubernetes.io/",
    "velero.io/backup-name",
    "velero.io/data-upload-name",
    "velero.io/restore-name",
    "velero.io/volume-snapshot-name",
    "volume.beta.kubernetes.io/storage-provisioner",
    "volume.kubernetes.io/",
    HOLDS_DATA,
    LIFTS_FILTERS,
    REPLICAS_BEFORE,
    USED_TOO_EARLY,
];

pub struct Item {
    pub id: ObjectId,
    /// The version of its type that it is stored in.
    pub version: Box<str>,
    pub labels: Labels,
    pub owners: Box<[OwnerReference]>,
    /// The PVCs that it mounts, or that its pods do.
    pub pvcs: Box<[String]>,
    /// Of its [`content`].
    pub digest: u128,
    pub size: usize,
    pub nature: Nature,
    pub is_applied: bool,
    pub lifts_filters: bool,
    /// Only in a recovery into another namespace, for an object that does not go there as it is stored.
    pub isolation: Option<Box<Isolation>>,
}

pub struct Isolation {
    pub action: Action,
    pub why: Vec<&'static str>,
    /// What makes the stored form into the copy's. Without one, Velero must not write the object.
    pub patch: Option<Patch>,
    /// Whether the application runs without it.
    pub is_dispensable: bool,
}

/// In the order in which the report lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    LeftOut,
    Suspended,
    Changed,
    /// Only its labels, annotations or finalizers are changed.
    Relabelled,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Patch {
    Merge(String),
    Strategic(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Nature {
    Plain,
    /// The cluster makes it again, or it has run its course. Velero may be let at it, to no effect.
    Generated,
    /// It would run again, or in a copy would act on the original, and must not.
    Spent,
    /// It is restored if it is missing, but is never called different, because the cluster keeps rewriting it.
    Volatile,
    /// Velero does something to it that we do not.
    Special,
    /// A hook had scaled it to zero when it was captured.
    ScaledDown,
    Claim(Box<Claim>),
    Namespace(Box<ObjectMeta>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub uid: String,
    pub volume: Option<String>,
    pub class: Option<String>,
}

impl Item {
    pub fn new(id: ObjectId, object: DynamicObject, size: usize) -> Self {
        let version =
            object.types.as_ref().and_then(|types| types.api_version.rsplit('/').next()).unwrap_or_default().into();
        let (labels, owners) = (object.metadata.labels.clone().into(), object.owner_references().into());
        let (nature, is_applied) = (nature(&id, &object), is_applied(&object));
        let lifts_filters = object.annotations().contains_key(LIFTS_FILTERS);
        Self {
            lifts_filters,
            isolation: None,
            version,
            labels,
            owners,
            pvcs: pvcs_of(&id.type_name, &object.data),
            size,
            nature,
            is_applied,
            digest: digest(&id.type_name, object),
            id,
        }
    }

    /// Whether a copy goes without it, although a recovery in place would restore it.
    pub fn is_left_out(&self) -> bool {
        self.isolation.as_ref().is_some_and(|isolation| isolation.action == Action::LeftOut)
    }

    /// Whether a copy goes without it, or has it in a form that only we can write.
    pub fn is_kept_from_velero(&self) -> bool {
        self.isolation.as_ref().is_some_and(|isolation| isolation.patch.is_none())
    }

    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owners.iter().find(|owner| owner.controller == Some(true))
    }
}

/// Whether someone applies it on the server side.
fn is_applied(object: &DynamicObject) -> bool {
    object.managed_fields().iter().any(|manager| manager.operation.as_deref() == Some("Apply"))
}

/// What every namespace has, whatever is restored into it.
pub fn comes_with_a_namespace(id: &ObjectId) -> bool {
    id.type_name == "configmaps" && ["kube-root-ca.crt", "openshift-service-ca.crt"].contains(&id.own_name())
}

fn pvcs_of(type_name: &str, content: &Value) -> Box<[String]> {
    let pod = pod_pointer(type_name).and_then(|pointer| content.pointer(pointer));
    let volumes = pod.and_then(|pod| pod["spec"]["volumes"].as_array()).into_iter().flatten();
    volumes.filter_map(|volume| Some(volume["persistentVolumeClaim"]["claimName"].as_str()?.to_owned())).collect()
}

fn nature(id: &ObjectId, object: &DynamicObject) -> Nature {
    let (spec, status) = (&object.data["spec"], &object.data["status"]);
    let has = |condition: &str| k8s::conditions(status).any(|it| it["type"] == condition && it["status"] == "True");
    let is_ours = || {
        object.annotations().contains_key("stepback.dev/request-id")
            || spec.to_string().contains(r#""name":"STEPBACK_"#)
    };
    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    let is_managed = |by: &str| object.labels().get(by).is_some_and(|manager| manager.contains("controller"));
    match id.type_name.as_str() {
        _ if comes_with_a_namespace(id) => Nature::Generated,
        PODS if matches!(status["phase"].as_str(), Some("Succeeded" | "Failed")) => Nature::Generated,
        PODS if object.labels().contains_key("workflows.argoproj.io/workflow") || is_ours() => Nature::Spent,
        JOBS if !status["completionTime"].is_null() => Nature::Generated,
        JOBS if has("Failed") || has("FailureTarget") || is_ours() => Nature::Spent,
        "workflows.argoproj.io" | "workflowtaskresults.argoproj.io" | "workflowtasksets.argoproj.io" => Nature::Spent,
        "endpointslices.discovery.k8s.io" if is_managed("endpointslice.kubernetes.io/managed-by") => Nature::Generated,
        "endpoints" if is_managed("endpoints.kubernetes.io/managed-by") => Nature::Generated,
        "endpoints" | "leases.coordination.k8s.io" | "persistentvolumes" | DEFINITIONS => Nature::Volatile,
        "serviceaccounts" if id.own_name() == "default" => Nature::Volatile,
        "secrets" if object.data["type"] == "kubernetes.io/service-account-token" => Nature::Volatile,
        CLAIMS => {
            let uid = k8s::uid_of(object);
            Nature::Claim(
                Claim { uid, volume: text(&spec["volumeName"]), class: text(&spec["storageClassName"]) }.into(),
            )
        }
        NAMESPACES => Nature::Namespace(object.metadata.clone().into()),
        _ if object.annotations().contains_key(REPLICAS_BEFORE) => Nature::ScaledDown,
        _ if object.annotations().contains_key("velero.io/restore-status") => Nature::Special,
        _ => Nature::Plain,
    }
}

pub fn digest(type_name: &str, object: DynamicObject) -> u128 {
    xxhash_rust::xxh3::xxh3_128(&serde_json::to_vec(&content(type_name, object)).unwrap_or_default())
}

/// An object less all that may differ between it and a faithful restore of it.
pub fn content(type_name: &str, object: DynamicObject) -> Value {
    let DynamicObject { metadata: ObjectMeta { labels, annotations, .. }, data: mut content, .. } = object;
    if let Some(replicas) = annotations.as_ref().and_then(|all| all.get(REPLICAS_BEFORE)?.parse::<u64>().ok())
        && let Some(stored) = content.pointer_mut("/spec/replicas")
    {
        *stored = replicas.into();
    }
    remove(&mut content, "", &["status", "apiVersion", "kind"]);
    match type_name {
        "services" => {
            remove(&mut content, "/spec", &["clusterIP", "clusterIPs", "healthCheckNodePort"]);
            each(&mut content, "/spec/ports", |port| remove(port, "", &["nodePort"]));
        }
        CLAIMS => {
            remove(&mut content, "/spec", &["volumeName", "dataSource", "dataSourceRef"]);
            if !content["spec"]["selector"]["matchLabels"][AWAITS_MOVED_DATA].is_null() {
                remove(&mut content, "/spec", &["selector"]);
            }
        }
        JOBS => forget_job_uid(&mut content),
        PODS => {
            remove(&mut content, "/spec", &["nodeName", "priority", "ephemeralContainers"]);
            let is_added = |it: &Value| {
                it["name"].as_str().is_some_and(|name| name.starts_with("kube-api-access-") || name == "restore-wait")
            };
            for list in ["/spec/volumes", "/spec/initContainers"] {
                retain(&mut content, list, |it| !is_added(it));
            }
            for containers in ["/spec/containers", "/spec/initContainers"] {
                each(&mut content, containers, |container| {
                    retain(container, "/volumeMounts", |mount| !is_added(mount))
                });
            }
        }
        "serviceaccounts" => {
            let is_added = |it: &Value| {
                it["name"].as_str().is_some_and(|name| name.contains("-token-") || name.contains("-dockercfg-"))
            };
            ["/secrets", "/imagePullSecrets"]
                .into_iter()
                .for_each(|list| retain(&mut content, list, |it| !is_added(it)));
        }
        _ => {}
    }
    let telling = |pairs: Option<std::collections::BTreeMap<String, String>>| {
        Value::from_iter(
            pairs.into_iter().flatten().filter(|(key, _)| !INCIDENTAL.iter().any(|start| key.starts_with(start))),
        )
    };
    content["metadata"] = json!({"labels": telling(labels), "annotations": telling(annotations)});
    content.sort_all_objects();
    content
}

/// A new Job gets a selector of its own.
pub fn forget_job_uid(job: &mut Value) {
    remove(job, "/spec/selector/matchLabels", &JOB_UID_LABELS);
    remove(job, "/spec/template/metadata/labels", &JOB_UID_LABELS);
}

fn remove(value: &mut Value, pointer: &str, keys: &[&str]) {
    if let Some(fields) = value.pointer_mut(pointer).and_then(Value::as_object_mut) {
        keys.iter().for_each(|key| drop(fields.remove(*key)));
    }
}

fn each(value: &mut Value, pointer: &str, change: impl Fn(&mut Value)) {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten().for_each(change);
}

/// A list that ends up empty goes, as it would have been absent.
fn retain(value: &mut Value, pointer: &str, keep: impl Fn(&Value) -> bool) {
    let Some(items) = value.pointer_mut(pointer).and_then(Value::as_array_mut) else { return };
    items.retain(keep);
    if let (true, Some((parent, key))) = (items.is_empty(), pointer.rsplit_once('/')) {
        remove(value, parent, &[key]);
    }
}

/// The JSON merge patch that makes `from` into `to`.
pub fn merge_patch(from: &Value, to: &Value) -> Value {
    let (Some(from), Some(to)) = (from.as_object(), to.as_object()) else { return to.clone() };
    let gone = from.keys().filter(|key| !to.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = to.iter().filter(|(key, value)| from.get(*key) != Some(value));
    gone.chain(
        changed.map(|(key, value)| {
            (key.clone(), from.get(key).map_or_else(|| value.clone(), |old| merge_patch(old, value)))
        }),
    )
    .collect()
}

/// The paths of the fields in which two objects differ, and never their values.
pub fn differing_fields(one: &Value, other: &Value) -> Vec<String> {
    let keys =
        |value: &Value| value.as_object().into_iter().flat_map(|fields| fields.keys().cloned()).collect::<Vec<_>>();
    let parts: Vec<(String, &Value, &Value)> = match (one, other) {
        _ if one == other => return Vec::new(),
        (Value::Object(_), Value::Object(_)) => {
            let keys = std::collections::BTreeSet::from_iter([keys(one), keys(other)].concat());
            keys.into_iter().map(|key| (format!(".{key}"), &one[&key], &other[&key])).collect()
        }
        (Value::Array(ones), Value::Array(others)) if ones.len() == others.len() => ones
            .iter()
            .zip(others)
            .enumerate()
            .map(|(index, (one, other))| (format!("[{index}]"), one, other))
            .collect(),
        _ => return vec![String::new()],
    };
    let below = |(part, one, other)| differing_fields(one, other).into_iter().map(move |rest| format!("{part}{rest}"));
    parts.into_iter().flat_map(below).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn content_of(type_name: &str, object: Value) -> Value {
        content(type_name, serde_json::from_value(object).unwrap())
    }

    #[test]
    fn a_restored_service_is_the_same_until_its_own_fields_change() {
        let service = |ip: &str, port: u16, labels: Value| {
            let spec = json!({"clusterIP": ip, "ports": [{"port": port, "nodePort": ip.len()}]});
            content_of(
                "services",
                json!({"metadata": {"name": "web", "uid": ip, "labels": labels}, "spec": spec, "status": {"ip": ip}}),
            )
        };
        let stored = service("10.0.0.1", 80, json!(null));
        assert_eq!(stored, service("10.0.0.22", 80, json!({"velero.io/backup-name": "b"})));
        assert_eq!(
            differing_fields(&stored, &service("10.0.0.1", 81, json!({"a": "b"}))),
            [".metadata.labels.a", ".spec.ports[0].port"]
        );
    }

    #[test]
    fn a_workload_that_a_hook_had_scaled_down_is_the_same_as_at_its_full_size() {
        let down = json!({"metadata": {"annotations": {REPLICAS_BEFORE: "3"}}, "spec": {"replicas": 0}});
        assert_eq!(
            content_of("deployments.apps", down),
            content_of("deployments.apps", json!({"metadata": {}, "spec": {"replicas": 3}}))
        );
    }

    #[test]
    fn a_merge_patch_removes_what_was_added_since() {
        let (live, stored) = (json!({"data": {"a": "2", "b": "1", "c": "1"}}), json!({"data": {"a": "1", "b": "1"}}));
        assert_eq!(merge_patch(&live, &stored), json!({"data": {"a": "1", "c": null}}));
    }
}
