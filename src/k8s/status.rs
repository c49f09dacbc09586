//! What objects say of themselves.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use serde_json::Value;

use super::Values;

/// The conditions in an untyped `status`.
pub fn conditions(status: &Value) -> impl Iterator<Item = &Value> {
    status["conditions"].as_array().into_iter().flatten()
}

/// A message in an object's status, which may quote its spec, as when a controller passes on a rejection.
pub fn redacted_for(object: &Value, message: &str) -> String {
    let fields = object.as_object().into_iter().flatten().filter(|(key, _)| *key != "status");
    Values::of([&fields.map(|(key, field)| (key.clone(), field.clone())).collect()]).redact(message)
}

pub fn pod_phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

pub fn has_ended(pod: &Pod) -> bool {
    matches!(pod_phase(pod), "Succeeded" | "Failed")
}

pub fn has_condition(pod: &Pod, name: &str) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|it| it.type_ == name && it.status == "True")
}

pub fn is_ready(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none() && has_condition(pod, "Ready")
}

pub fn is_bound(claim: &PersistentVolumeClaim) -> bool {
    claim.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Bound")
}

pub fn claims_of(pod: &Pod) -> impl Iterator<Item = &String> {
    let volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
    volumes.filter_map(|volume| Some(&volume.persistent_volume_claim.as_ref()?.claim_name))
}

/// Why a pod is not running well, in the cluster's words, or else its phase.
pub fn pod_state(pod: &Pod) -> String {
    let status = pod.status.clone().unwrap_or_default();
    let containers = status.init_container_statuses.into_iter().chain(status.container_statuses).flatten();
    let mut waiting =
        containers.filter_map(|container| container.state?.waiting).map(|state| (state.reason, state.message));
    let unscheduled =
        status.conditions.into_iter().flatten().find(|it| it.type_ == "PodScheduled" && it.status == "False");
    let cause = unscheduled.map(|condition| (condition.reason, condition.message)).or_else(|| waiting.next());
    match cause.unwrap_or((status.reason.or(status.phase), status.message)) {
        (Some(reason), Some(message)) => format!("{reason}: {message}"),
        (reason, message) => reason.or(message).unwrap_or_else(|| "Pending".into()),
    }
}
