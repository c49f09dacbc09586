//! Starting a helper pod, following it and removing it.

use std::collections::BTreeMap;

use futures::{AsyncBufReadExt, StreamExt};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Affinity, Pod, Secret};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{AttachParams, LogParams};
use kube::{Api, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::user::{self, User};
use super::{Action, COMMAND, Probe, TASK_FILE, TASK_FOLDER, Task, VOLUME};
use crate::engine::{Meter, Request};
use crate::etcd::Database;
use crate::etcd::datadir::Remains;
use crate::etcd::volume::bytes_in;
use crate::etcd::workload::Workload;
use crate::failure::{Failure, Reason, Result, chain};
use crate::k8s::{self, Seen};

/// Where the Dockerfile puts the binary. A probe is not given the image's entrypoint.
const BINARY: &str = "/usr/local/bin/stepback";
const CONTAINER: &str = "helper";
const STREAM_BUFFER: usize = 1 << 20;

/// A helper's pod and the Secret with its task, which share a name.
pub struct Helper<'a> {
    pub database: &'a Database,
    pub owner: &'a Request,
    pub name: String,
}

pub struct Setup<'a> {
    pub image: String,
    pub workload: &'a Workload,
    pub claim: &'a str,
    pub sub_path: Option<String>,
    pub placement: Placement,
    /// Whom etcd runs as, if that is left to its image.
    pub user: Option<User>,
}

/// The first pod of a new volume decides its node or zone, and so where its member can run.
pub enum Placement {
    Anywhere,
    /// Where the member runs now, which is known to suit all its rules.
    Node(String),
    /// Away from the members and from the other helpers, as far as the members must be from each other.
    Apart,
}

/// Whether the pod template says which user etcd runs as. If not, its image does.
pub fn knows_user(workload: &Workload) -> bool {
    let of_container = workload.container.security_context.as_ref().and_then(|context| context.run_as_user);
    of_container.or(workload.pod.security_context.as_ref().and_then(|context| context.run_as_user)).is_some()
}

/// Whom a helper may run as, best first. `None` leaves it to the template, or else to our image.
fn users(setup: &Setup) -> Vec<Option<User>> {
    let Workload { pod, container, .. } = setup.workload;
    let security = container.security_context.clone().unwrap_or_default();
    let is_non_root = security.run_as_non_root.or(pod.security_context.as_ref().and_then(|it| it.run_as_non_root));
    let has_capabilities = security.capabilities.is_none_or(|it| it.drop.is_none());
    let root = (is_non_root != Some(true) && has_capabilities).then_some(User { uid: 0, gid: 0 });
    match setup.user {
        _ if knows_user(setup.workload) => vec![None],
        // A new volume may be root's until an init container has handed it to etcd.
        Some(user) if pod.init_containers.is_some() => root.into_iter().chain([user]).map(Some).collect(),
        Some(user) => vec![Some(user)],
        // Only a helper that reads is started without asking for the user.
        None => root.into_iter().map(Some).chain([None]).collect(),
    }
}

/// The page cache counts against the limit. With as much room as etcd has, neither our check nor etcd's first start has
/// to wait for the disk.
fn memory_limits(workload: &Workload) -> Vec<Option<Quantity>> {
    let (etcds, enough) = (limit_of(workload, "memory"), Quantity("256Mi".into()));
    let is_more = etcds.as_ref().is_none_or(|etcds| bytes_in(etcds) > bytes_in(&enough));
    is_more.then_some(etcds).into_iter().chain([Some(enough)]).collect()
}

fn limit_of(workload: &Workload, resource: &str) -> Option<Quantity> {
    workload.container.resources.as_ref()?.limits.as_ref()?.get(resource).cloned()
}

impl Helper<'_> {
    fn pods(&self) -> Api<Pod> {
        self.database.api()
    }

    /// Adopts a helper that an earlier run has started.
    pub async fn start(&self, setup: &Setup<'_>, task: &Task) -> Result<()> {
        if self.pods().get_metadata_opt(&self.name).await?.is_none() {
            // A task that is left over may hold a link that has expired.
            self.remove().await?;
        }
        let data = [(TASK_FILE.to_owned(), ByteString(json!(task).to_string().into()))].into();
        let secret =
            Secret { metadata: k8s::own_metadata(&self.name, self.owner), data: Some(data), ..Secret::default() };
        k8s::create_own(&self.database.api(), &secret).await?;

        let choices = itertools::iproduct!(users(setup), memory_limits(setup.workload));
        self.create(choices.map(|(user, memory)| self.pod(setup, &task.action, user, memory))).await
    }

    /// Runs a container of etcd's image, and gives the user that it ran as.
    pub async fn ask_for_user(&self, setup: &Setup<'_>) -> Result<User> {
        let etcd = &setup.workload.container;
        let pod = |memory| {
            let mut pod = self.pod(setup, &Action::Stay, None, memory);
            let mut copier = pod["spec"]["containers"][0].take();
            copier["volumeMounts"] = json!([{"name": "shared", "mountPath": user::SHARED_FOLDER}]);
            let mut asker = copier.clone();
            copier["name"] = "copy".into();
            copier["args"] = json!([COMMAND, Probe::CopySelf.word()]);
            asker["image"] = json!(etcd.image);
            asker["imagePullPolicy"] = json!(etcd.image_pull_policy);
            asker["command"] = json!(user::COPY);
            asker["args"] = json!([COMMAND, Probe::User.word()]);
            pod["spec"]["initContainers"] = json!([copier]);
            pod["spec"]["containers"] = json!([asker]);
            pod["spec"]["volumes"] = json!([{"name": "shared", "emptyDir": {}}]);
            pod
        };
        self.create(memory_limits(setup.workload).into_iter().map(pod)).await?;
        self.await_start("our image and etcd's").await?;
        self.result().await
    }

    /// Creates the first of these that is admitted. Admission or a quota may refuse what we would rather have.
    async fn create(&self, pods: impl Iterator<Item = Value>) -> Result<()> {
        let mut created = Ok(());
        for pod in pods {
            let pod = k8s::from_json("the helper pod", &pod)?;
            created = k8s::create_own(&self.pods(), &pod).await.map(drop);
            if created.as_ref().err().is_none_or(|failure| failure.reason != Reason::ApiRejected) {
                break;
            }
        }
        created
    }

    /// It runs as etcd does and where etcd may, but has none of its labels, so that no Service takes it for a member.
    fn pod(&self, setup: &Setup, action: &Action, user: Option<User>, memory: Option<Quantity>) -> Value {
        let (etcd, container) = (&setup.workload.pod, &setup.workload.container);
        let mut metadata = k8s::own_metadata(&self.name, self.owner);
        let no_mesh = [("sidecar.istio.io/inject", "false"), ("linkerd.io/inject", "disabled")];
        metadata.annotations.get_or_insert_default().extend(no_mesh.map(|(key, value)| (key.into(), value.into())));
        let mut security = container.security_context.clone().unwrap_or_default();
        security.read_only_root_filesystem = Some(true);
        if let Some(User { uid, gid }) = user {
            security.run_as_user = Some(uid.into());
            security.run_as_group = Some(gid.into());
        }
        let limits = [("cpu", limit_of(setup.workload, "cpu")), ("memory", memory)];
        let limits: BTreeMap<_, _> = limits.into_iter().filter_map(|(name, limit)| Some((name, limit?))).collect();
        let own_pull_secrets =
            self.database.cluster.own_pod.iter().flat_map(|own| own.pull_secrets(&self.database.namespace));
        let only_reads = matches!(action, Action::Stay | Action::Inspect { .. });
        let receives = matches!(action, Action::Receive(_));
        json!({
            "metadata": metadata,
            "spec": {
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "serviceAccountName": etcd.service_account_name,
                "securityContext": etcd.security_context,
                "imagePullSecrets": etcd.image_pull_secrets.iter().flatten().cloned().chain(own_pull_secrets).collect::<Vec<_>>(),
                "nodeSelector": etcd.node_selector,
                "tolerations": etcd.tolerations,
                "priorityClassName": etcd.priority_class_name,
                "runtimeClassName": etcd.runtime_class_name,
                "schedulerName": etcd.scheduler_name,
                "hostAliases": etcd.host_aliases,
                "affinity": affinity(etcd.affinity.clone().unwrap_or_default(), &setup.placement, &k8s::request_mark(self.owner)),
                "containers": [{
                    "name": CONTAINER,
                    "image": setup.image,
                    "args": [COMMAND],
                    "env": [{"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}],
                    "stdin": receives,
                    "stdinOnce": receives,
                    "securityContext": security,
                    "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": limits},
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                    "volumeMounts": [
                        {"name": "task", "mountPath": TASK_FOLDER, "readOnly": true},
                        {"name": "data", "mountPath": VOLUME, "subPath": setup.sub_path, "readOnly": only_reads},
                    ],
                }],
                "volumes": [
                    {"name": "task", "secret": {"secretName": self.name}},
                    {"name": "data", "persistentVolumeClaim": {"claimName": setup.claim, "readOnly": only_reads}},
                ],
            },
        })
    }

    /// Waits until it runs, or has run. `needs` says what may be keeping it.
    pub async fn await_start(&self, needs: &str) -> Result<()> {
        self.until(|pod| {
            let state = k8s::pod_state(pod);
            match k8s::pod_phase(pod) {
                "Running" | "Succeeded" | "Failed" => Ok(Seen::Ready(())),
                _ if state.starts_with("InvalidImageName") || state.starts_with("ErrImageNeverPull") => {
                    Err(Reason::StagingFailed
                        .failed(format!("the helper pod cannot start: {state}"))
                        .hint("Correct --image."))
                }
                _ => Ok(Seen::Waiting(format!("the helper pod {}, which needs {needs} ({state})", self.name))),
            }
        })
        .await
    }

    /// A helper that has failed is removed, so that the next attempt starts a new one.
    pub async fn result<T: DeserializeOwned>(&self) -> Result<T> {
        let ended = self.until(|pod| {
            Ok(match k8s::has_ended(pod) {
                true => Seen::Ready(result_of(pod)),
                false => Seen::Waiting(format!("the helper pod {} to finish", self.name)),
            })
        });
        let result = tokio::select! {
            ended = ended => ended?,
            never = self.relay_progress() => match never {},
        };
        if result.is_err() {
            self.remove().await?;
        }
        result
    }

    async fn until<T>(&self, mut judge: impl FnMut(&Pod) -> Result<Seen<T>>) -> Result<T> {
        let deleted = || Reason::StagingFailed.temporary(format!("the helper pod {} was deleted", self.name));
        k8s::until(self.database.progress(), &self.pods(), &self.name, |pod| judge(pod.ok_or_else(deleted)?)).await
    }

    async fn relay_progress(&self) -> std::convert::Infallible {
        let params = LogParams { follow: true, tail_lines: Some(1), ..LogParams::default() };
        if let Ok(log) = self.pods().log_stream(&self.name, &params).await {
            let mut lines = log.lines();
            while let Some(Ok(line)) = lines.next().await {
                self.database.progress().doing(format_args!("{}: {line}", self.name));
            }
        }
        std::future::pending().await
    }

    pub async fn remove(&self) -> Result<()> {
        k8s::delete_own(&self.database.api::<Secret>(), &self.name, self.owner).await?;
        match k8s::delete_own(&self.pods(), &self.name, self.owner).await? {
            Some(uid) => k8s::gone(self.database.progress(), &self.pods(), "the helper pod", &self.name, &uid).await,
            None => Ok(()),
        }
    }

    pub async fn remains(&self) -> Result<Option<Remains>> {
        let (mut output, mut errors) = (String::new(), String::new());
        let mut probe =
            self.pods().exec(&self.name, [BINARY, COMMAND, Probe::Remains.word()], &AttachParams::default()).await?;
        let (mut stdout, mut stderr) = probe.stdout().zip(probe.stderr()).ok_or_else(|| self.broken(None))?;
        tokio::try_join!(stdout.read_to_string(&mut output), stderr.read_to_string(&mut errors))
            .map_err(|error| self.broken(Some(&error)))?;
        serde_json::from_str(&output).map_err(|_| match errors.trim() {
            "" => self.broken(None),
            errors => {
                Reason::StagingFailed.failed(format!("the helper pod {} cannot read the old data: {errors}", self.name))
            }
        })
    }

    /// Streams this helper's database into another's stdin, by way of the API server, which every pod can be reached by.
    pub async fn export_to(&self, receiver: &Helper<'_>, size: u64, meter: &Meter) -> Result<()> {
        let output = AttachParams::default().stdin(true).stderr(false).max_stdout_buf_size(STREAM_BUFFER);
        let input = AttachParams::default().stdin(true).stderr(false).max_stdin_buf_size(STREAM_BUFFER);
        let mut to = self.pods().attach(&receiver.name, &input).await?;
        let mut from = self.pods().exec(&self.name, [BINARY, COMMAND, Probe::Export.word()], &output).await?;
        let (mut stdout, mut stdin) = from.stdout().zip(to.stdin()).ok_or_else(|| self.broken(None))?;
        let mut answer = to.stdout().ok_or_else(|| self.broken(None))?;
        let relay = async {
            let (mut buffer, mut left) = (vec![0; STREAM_BUFFER], size);
            while left > 0 {
                let chunk = &mut buffer[..left.min(STREAM_BUFFER as u64) as usize];
                stdout.read_exact(chunk).await?;
                stdin.write_all(chunk).await?;
                meter.add(chunk.len());
                left -= chunk.len() as u64;
            }
            std::future::pending::<std::io::Result<()>>().await
        };
        // The receiver's output ends when it does. To hang up sooner could cut off its last bytes.
        let mut sink = tokio::io::sink();
        tokio::select! {
            biased;
            _ = tokio::io::copy(&mut answer, &mut sink) => Ok(()),
            Err(error) = relay => Err(self.broken(Some(&error))),
        }
    }

    fn broken(&self, error: Option<&std::io::Error>) -> Failure {
        let cause = error.map_or("it gave no output".into(), |error| chain(error));
        Reason::StagingFailed.temporary(format!("the stream from the helper pod {} broke off: {cause}", self.name))
    }
}

fn result_of<T: DeserializeOwned>(pod: &Pod) -> Result<T> {
    // An init container has the last word only if it has failed, and the other has never run.
    let statuses = pod.status.iter().flat_map(|status| [&status.container_statuses, &status.init_container_statuses]);
    let mut containers = statuses.flatten().flatten();
    let ended = containers.find_map(|container| container.state.clone()?.terminated).unwrap_or_default();
    let message = ended.message.unwrap_or_default();
    serde_json::from_str(&message).unwrap_or_else(|_| {
        let how = format!(
            "the helper pod {} ended with {} ({}): {}",
            pod.name_any(),
            ended.exit_code,
            k8s::pod_state(pod),
            message.trim()
        );
        // Signals and evictions, and an exit with no word, say nothing of the snapshot.
        Err(match ended.exit_code {
            1 | 2 | 101 | 126..=128 => {
                Reason::StagingFailed.failed(how).hint("Check that --image is this release of stepback.")
            }
            _ => Reason::StagingFailed.temporary(how),
        })
    })
}

fn affinity(members: Affinity, placement: &Placement, mark: &str) -> Value {
    let mut affinity = json!({"nodeAffinity": members.node_affinity});
    match placement {
        Placement::Anywhere => {}
        // `nodeName` would bypass the scheduler, and the claim would never be bound.
        Placement::Node(node) => {
            let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
            affinity["nodeAffinity"] =
                json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
        }
        Placement::Apart => {
            let mut apart = members.pod_anti_affinity.unwrap_or_default();
            let required = apart.required_during_scheduling_ignored_during_execution.take().unwrap_or_default();
            let from_helpers = required.iter().map(
                |term| json!({"topologyKey": term.topology_key, "labelSelector": {"matchLabels": {k8s::MARK: mark}}}),
            );
            affinity["podAntiAffinity"] = json!(apart);
            affinity["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                required.iter().map(|term| json!(term)).chain(from_helpers).collect();
        }
    }
    affinity
}
