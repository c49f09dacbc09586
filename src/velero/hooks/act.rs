//! What each kind of hook does.

use std::cell::Cell;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, DynamicObject, ListParams};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::failure::{Failure, Reason, Result, some_of};
use crate::k8s::{self, Cluster, ResourceType, Seen};
use crate::spec::{Hook, HookAction};
use crate::velero::catalog::PODS;
use crate::velero::gates::Finder;
use crate::velero::labels;

/// Ramen's, so that either of us can scale up what the other has captured.
pub const REPLICAS_BEFORE: &str = "ramendr.io/scale-hook-replicas-count";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// Of what a failed command has written to stderr, this much goes into the report.
const STDERR_BYTES: u64 = 500;

pub fn check(cluster: &Cluster, namespace: &str, types: &[ResourceType], hook: &Hook) -> Result<()> {
    let finder = Finder::new(cluster, namespace, types, &hook.targets)?;
    let is_workload = ["deployments.apps", "statefulsets.apps"].contains(&finder.of.name().as_str());
    match &hook.action {
        HookAction::Check(test) => finder.check(test),
        HookAction::Exec { .. } if finder.of.name() == PODS => Ok(()),
        _ if is_workload => Ok(()),
        _ => Err(Reason::InvalidDocument
            .refused(format!("it cannot act on {}", finder.of.name()))
            .hint("Name deployments or statefulsets, or for exec, pods.")),
    }
}

pub async fn has_targets(cluster: &Cluster, namespace: &str, types: &[ResourceType], hook: &Hook) -> Result<bool> {
    Ok(!Finder::new(cluster, namespace, types, &hook.targets)?.list().await?.is_empty())
}

/// Sets `did_nothing` if there was nothing to act on, or the command is known to have failed in every pod.
pub async fn act(
    cluster: &Cluster,
    namespace: &str,
    types: &[ResourceType],
    hook: &Hook,
    did_nothing: &Cell<bool>,
) -> Result<()> {
    let (finder, pods) = (Finder::new(cluster, namespace, types, &hook.targets)?, cluster.api::<Pod>(namespace));
    let timeout = hook.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let some = |found: Vec<DynamicObject>| {
        did_nothing.set(found.is_empty());
        if found.is_empty() && !hook.allow_empty {
            let missing = Reason::HookFailed.failed(format!("there are no {}", finder.describe()));
            return Err(missing.hint("Correct it, or set allowEmpty: true on it."));
        }
        Ok(found)
    };
    let act = async {
        match &hook.action {
            HookAction::Check(test) => finder.await_ready(cluster, test, hook.timeout, hook.allow_empty).await,
            HookAction::ScaleDown => {
                try_join_all(some(finder.list().await?)?.iter().map(|it| scale_down(cluster, &finder.api, &pods, it)))
                    .await
                    .map(drop)
            }
            HookAction::ScaleUp => {
                try_join_all(finder.list().await?.iter().map(|it| scale_up(&finder.api, it))).await.map(drop)
            }
            HookAction::Exec { container, command, single_pod } => {
                let running = some(running_pods(&finder, &pods, *single_pod).await?)?;
                cluster
                    .progress
                    .waiting(format_args!("the command in {}", some_of(running.iter().map(ResourceExt::name_any))));
                // All run to their end, so that none is still at work when the undo begins.
                let ends = join_all(running.iter().map(|pod| exec(&pods, pod, container.as_deref(), command))).await;
                did_nothing.set(ends.iter().all(|end| matches!(end, End::Failed(_))));
                running.iter().zip(ends).try_for_each(|(pod, end)| match end {
                    End::Succeeded => Ok(()),
                    // It may have run, so it is not tried again.
                    End::Failed(why) | End::Unknown(why) => {
                        Err(Reason::HookFailed.failed(format!("in the pod {}: {why}", pod.name_any())))
                    }
                })
            }
        }
    };
    if matches!(hook.action, HookAction::Check(_)) {
        return act.await;
    }
    let overdue = || {
        Reason::HookFailed
            .failed(format!("{timeout:?} passed while {}", cluster.progress.activity().unwrap_or_default()))
    };
    tokio::time::timeout(timeout, act).await.unwrap_or_else(|_| Err(overdue()))
}

fn pods_of(workload: &DynamicObject) -> Result<String> {
    Ok(labels::query(&k8s::from_json("a workload's selector", &workload.data["spec"]["selector"])?))
}

async fn running_pods(finder: &Finder<'_>, pods: &Api<Pod>, only_one: bool) -> Result<Vec<DynamicObject>> {
    let mut groups = vec![finder.list().await?];
    if finder.of.name() != PODS {
        for workload in groups.remove(0) {
            let listed = pods.list(&ListParams::default().labels(&pods_of(&workload)?)).await?;
            groups.push(k8s::from_json("a list of pods", &json!(listed.items))?);
        }
    }
    let is_running =
        |pod: &DynamicObject| pod.data["status"]["phase"] == "Running" && pod.metadata.deletion_timestamp.is_none();
    let limit = if only_one { 1 } else { usize::MAX };
    Ok(groups.into_iter().flat_map(|group| group.into_iter().filter(is_running).take(limit)).collect())
}

/// Of a command in one pod.
enum End {
    Succeeded,
    Failed(String),
    Unknown(String),
}

async fn exec(pods: &Api<Pod>, pod: &DynamicObject, container: Option<&str>, command: &[String]) -> End {
    let default = pod.annotations().get("kubectl.kubernetes.io/default-container").map(String::as_str);
    let container = container.or(default).or(pod.data["spec"]["containers"][0]["name"].as_str()).unwrap_or_default();
    let params = AttachParams::default().container(container).stdout(false);
    let mut process = match pods.exec(&pod.name_any(), command, &params).await {
        Ok(process) => process,
        Err(error) => return End::Unknown(Failure::from(error).message),
    };
    let (status, mut said) = (process.take_status(), Vec::new());
    if let Some(mut stderr) = process.stderr() {
        (&mut stderr).take(STDERR_BYTES).read_to_end(&mut said).await.ok();
        tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await.ok();
    }
    let status = match status {
        Some(status) => status.await,
        None => None,
    };
    // The runtime's own message quotes the command.
    let code = status.as_ref().and_then(|status| status.details.as_ref()?.causes.as_ref()?.first()?.message.clone());
    let code = code.and_then(|code| code.parse::<i32>().ok());
    match (status.and_then(|status| status.status).as_deref(), code) {
        (Some("Success"), _) => End::Succeeded,
        (_, Some(code)) => {
            End::Failed(format!("the command ended with {code}: {}", String::from_utf8_lossy(&said).trim()))
        }
        (Some(_), None) => End::Failed(format!("the command could not be started in the container {container}")),
        (None, None) => End::Unknown("the connection broke before the command ended".into()),
    }
}

async fn scale_down(
    cluster: &Cluster,
    api: &Api<DynamicObject>,
    pods: &Api<Pod>,
    workload: &DynamicObject,
) -> Result<()> {
    let (name, spec) = (workload.name_any(), &workload.data["spec"]);
    if spec["persistentVolumeClaimRetentionPolicy"]["whenScaled"] == "Delete" {
        let fatal = Reason::HookFailed.failed(format!("scaling {name} down would delete its claims"));
        return Err(fatal.hint("Set its whenScaled to Retain, or use an exec hook."));
    }
    if spec["replicas"] != 0 {
        let annotations = json!({REPLICAS_BEFORE: spec["replicas"].as_u64().unwrap_or(1).to_string()});
        let metadata = json!({"resourceVersion": workload.resource_version(), "annotations": annotations});
        k8s::merge(api, &name, json!({"metadata": metadata, "spec": {"replicas": 0}})).await?;
    }
    let (which, running) =
        (watcher::Config::default().labels(&pods_of(workload)?), |pod| (!k8s::has_ended(&pod)).then_some(()));
    k8s::until_all(&cluster.progress, pods, which, running, |running| {
        Ok(match some_of(running.keys()) {
            left if left.is_empty() => Seen::Ready(()),
            left => Seen::Waiting(format!("the pods {left} to stop")),
        })
    })
    .await
}

/// Puts back the size that is noted on the workload, if one is.
pub async fn scale_up(api: &Api<DynamicObject>, workload: &DynamicObject) -> Result<()> {
    let Some(replicas) = workload.annotations().get(REPLICAS_BEFORE).and_then(|count| count.parse::<u32>().ok()) else {
        return Ok(());
    };
    let patch = json!({"metadata": {"annotations": {REPLICAS_BEFORE: null}}, "spec": {"replicas": replicas}});
    k8s::merge_if_there(api, &workload.name_any(), patch).await
}
