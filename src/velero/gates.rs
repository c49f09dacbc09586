//! Waiting until objects are ready: order alone does not bring an application back.

use std::cell::Cell;
use std::time::Duration;

use itertools::Itertools;
use kube::api::DynamicObject;
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use regex::bytes::Regex;
use serde_json::Value;

use super::catalog::{self, CLAIMS, DEFINITIONS, JOBS, PODS};
use super::labels::{self, Labels};
use crate::failure::{Reason, Result};
use crate::k8s::{self, Cluster, ResourceType, Seen};
use crate::spec::{Targets, Test};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// A controller may be about to make what a gate is for. Without a timeout of its own, it is given this long.
const TO_APPEAR: Duration = Duration::from_secs(30);

const WITH_USUAL_READINESS: [&str; 8] =
    ["deployments.apps", "statefulsets.apps", "daemonsets.apps", "replicasets.apps", JOBS, PODS, CLAIMS, DEFINITIONS];

/// Targets whose type has been resolved.
pub struct Finder<'a> {
    pub of: &'a ResourceType,
    pub api: Api<DynamicObject>,
    targets: &'a Targets,
    name: Option<Regex>,
}

#[derive(Debug, PartialEq, Eq)]
enum Readiness {
    Ready,
    Pending(String),
    Failed(String),
}

impl<'a> Finder<'a> {
    pub fn new(cluster: &Cluster, namespace: &str, types: &'a [ResourceType], targets: &'a Targets) -> Result<Self> {
        let of = catalog::one(types, &targets.resource)?;
        let name = targets.name.as_deref().map(Targets::name_pattern).transpose();
        Ok(Self {
            of,
            api: cluster.api_of(of, namespace),
            targets,
            name: name.map_err(|error| Reason::InvalidDocument.refused(error))?,
        })
    }

    /// What the API server can be asked to filter by.
    fn query(&self) -> String {
        let is_enough = !(self.targets.either && self.name.is_some());
        self.targets.selector.as_ref().filter(|_| is_enough).map(labels::query).unwrap_or_default()
    }

    pub fn takes(&self, object: &DynamicObject) -> bool {
        let by_name = self.name.as_ref().map(|name| name.is_match(object.name_any().as_bytes()));
        let by_labels =
            self.targets.selector.as_ref().map(|it| Labels::from(object.metadata.labels.clone()).matches(it));
        let is_selected = match (by_name, by_labels) {
            (Some(by_name), Some(by_labels)) if self.targets.either => by_name || by_labels,
            _ => by_name != Some(false) && by_labels != Some(false),
        };
        is_selected && object.metadata.deletion_timestamp.is_none()
    }

    pub async fn list(&self) -> Result<Vec<DynamicObject>> {
        let mut found = Vec::new();
        k8s::list_pages(&self.api, &self.query(), true, |object| found.extend(self.takes(&object).then_some(object)))
            .await?;
        Ok(found)
    }

    pub fn describe(&self) -> String {
        let name = self.targets.name.iter().map(|name| format!(" named {}", name.replace('\\', "")));
        let labels = self.targets.selector.iter().map(|selector| format!(" with {}", labels::query(selector)));
        format!("{}{}", self.of.name(), name.chain(labels).join(""))
    }

    pub fn check(&self, test: &Test) -> Result<()> {
        if *test == Test::Usual && !WITH_USUAL_READINESS.contains(&self.of.name().as_str()) {
            let unknown = Reason::InvalidDocument.refused(format!("it is not known when {} are ready", self.of.name()));
            return Err(unknown.hint("Give it a condition, such as Ready or {.status.phase} == Running."));
        }
        Ok(())
    }

    /// Until there is at least one, and all pass the test.
    pub async fn await_ready(
        &self,
        cluster: &Cluster,
        test: &Test,
        timeout: Option<Duration>,
        allow_empty: bool,
    ) -> Result<()> {
        let (has_seen_one, type_name) = (Cell::new(false), self.of.name());
        let (which, kind) = (watcher::Config::default().labels(&self.query()), &self.of.kind);
        let look = |object: DynamicObject| self.takes(&object).then(|| readiness(&type_name, test, &object));
        let ready = k8s::until_all(&cluster.progress, &self.api, which, look, |all| {
            has_seen_one.set(has_seen_one.get() || !all.is_empty());
            let failed = all.iter().find(|(_, it)| matches!(it, Readiness::Failed(_)));
            match failed.or_else(|| all.iter().find(|(_, it)| **it != Readiness::Ready)) {
                Some((name, Readiness::Failed(why))) => {
                    Err(Reason::GateFailed.failed(format!("{kind} {name} has failed: {why}")))
                }
                Some((name, Readiness::Pending(why))) => Ok(Seen::Waiting(format!("{kind} {name} ({why})"))),
                _ if all.is_empty() && !allow_empty => {
                    Ok(Seen::Waiting(format!("{}, of which there are none", self.describe())))
                }
                _ => Ok(Seen::Ready(())),
            }
        });
        let overdue = async {
            tokio::time::sleep(timeout.unwrap_or(TO_APPEAR)).await;
            if timeout.is_none() && has_seen_one.get() {
                tokio::time::sleep(DEFAULT_TIMEOUT - TO_APPEAR).await;
            }
            match cluster.progress.activity().filter(|_| has_seen_one.get()) {
                Some(activity) => Reason::GateFailed.failed(format!("the time ran out while {activity}")),
                None => Reason::GateFailed
                    .failed(format!("there are no {} to wait for", self.describe()))
                    .hint("Correct its resource, name or labelSelector."),
            }
        };
        tokio::select! {
            ready = ready => ready,
            failure = overdue => Err(failure),
        }
    }
}

fn condition<'a>(status: &'a Value, name: &str) -> Option<&'a Value> {
    k8s::conditions(status).find(|it| it["type"].as_str().is_some_and(|has| has.eq_ignore_ascii_case(name)))
}

fn readiness(type_name: &str, test: &Test, object: &DynamicObject) -> Readiness {
    let (spec, status) = (&object.data["spec"], &object.data["status"]);
    let is_stale = |said: &Value| {
        said["observedGeneration"].as_i64().zip(object.metadata.generation).is_some_and(|(seen, is)| seen < is)
    };
    let message_of = |condition: &Value| {
        k8s::redacted_for(&serde_json::json!(object), condition["message"].as_str().unwrap_or_default())
    };
    let unless = |is_ready: bool, why: String| if is_ready { Readiness::Ready } else { Readiness::Pending(why) };
    let is = |name: &str, wanted: &str| match condition(status, name).filter(|found| !is_stale(found)) {
        None => Readiness::Pending(format!("it has no condition {name} yet")),
        Some(found) => {
            let has = found["status"].as_str().unwrap_or_default();
            if has.eq_ignore_ascii_case(wanted) {
                return Readiness::Ready;
            }
            Readiness::Pending(format!("{name} is {has}: {}", message_of(found)).trim_end_matches([':', ' ']).into())
        }
    };
    let all_of = |wanted: &Value, counts: &[&str]| {
        let (wanted, count) = (wanted.as_u64().unwrap_or(1), |field: &&str| status[*field].as_u64().unwrap_or(0));
        let is_seen = !status["observedGeneration"].is_null();
        unless(
            is_seen && counts.iter().all(|field| count(field) == wanted),
            format!("{} of {wanted} ready", count(&counts[0])),
        )
    };
    match (test, type_name) {
        _ if is_stale(status) => Readiness::Pending("its controller has not seen it yet".into()),
        (Test::Expression(expression), _) => {
            let mut whole = serde_json::json!(object);
            // The items of a list do not say what they are.
            match type_name {
                "secrets" => whole["kind"] = "Secret".into(),
                "configmaps" => whole["kind"] = "ConfigMap".into(),
                _ => {}
            }
            expression.check(&whole).map_or_else(Readiness::Pending, |()| Readiness::Ready)
        }
        (Test::Condition { name, status }, _) => is(name, status),
        (_, JOBS) => match condition(status, "Failed").filter(|failed| failed["status"] == "True") {
            Some(failed) => Readiness::Failed(message_of(failed)),
            None => is("Complete", "True"),
        },
        (_, "deployments.apps") => all_of(&spec["replicas"], &["availableReplicas", "updatedReplicas", "replicas"]),
        (_, "daemonsets.apps") => {
            all_of(&status["desiredNumberScheduled"], &["numberAvailable", "updatedNumberScheduled"])
        }
        (_, "statefulsets.apps" | "replicasets.apps") => all_of(&spec["replicas"], &["readyReplicas"]),
        (_, CLAIMS) => unless(status["phase"] == "Bound", status["phase"].as_str().unwrap_or("Pending").to_owned()),
        (_, DEFINITIONS) => is("Established", "True"),
        _ if status["phase"] == "Succeeded" => Readiness::Ready,
        _ => is("Ready", "True"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn usual(type_name: &str, spec: Value, status: Value) -> Readiness {
        let object = json!({"metadata": {"generation": 2}, "spec": spec, "status": status});
        readiness(type_name, &Test::Usual, &serde_json::from_value(object).unwrap())
    }

    #[test]
    fn a_conditions_message_does_not_repeat_the_objects_values() {
        let ready = json!({"type": "Ready", "status": "False", "message": "login with hunter2 failed"});
        let pending = usual("databases.example.com", json!({"password": "hunter2"}), json!({"conditions": [ready]}));
        assert_eq!(pending, Readiness::Pending("Ready is False: login with <hidden> failed".into()));
    }

    #[test]
    fn a_workload_is_ready_only_once_its_controller_says_so_of_this_generation() {
        let pending = |why: &str| Readiness::Pending(why.into());
        let deployment = |seen, available| {
            let status = json!({"observedGeneration": seen, "availableReplicas": available, "updatedReplicas": 2, "replicas": 2});
            usual("deployments.apps", json!({"replicas": 2}), status)
        };
        assert_eq!(
            [deployment(2, 2), deployment(2, 1), deployment(1, 2)],
            [Readiness::Ready, pending("1 of 2 ready"), pending("its controller has not seen it yet")]
        );
        assert_eq!(usual("daemonsets.apps", json!({}), json!({"desiredNumberScheduled": 0})), pending("0 of 0 ready"));
        assert_eq!(
            usual("statefulsets.apps", json!({"replicas": 0}), json!({"observedGeneration": 2})),
            Readiness::Ready
        );
        let failed = json!({"conditions": [{"type": "Failed", "status": "True", "message": "too many"}]});
        assert_eq!(usual(JOBS, json!({}), failed), Readiness::Failed("too many".into()));
    }
}
