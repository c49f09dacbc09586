//! KubeDB's `Etcd`, and pausing its provisioner and its backups.

use kube::ResourceExt;
use kube::api::{DynamicObject, Patch};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Database;
use crate::failure::{Reason, Result};
use crate::k8s::{self, Kind, Seen};

pub const ETCD: Kind = Kind::new("kubedb.com", "v1alpha2", "Etcd", "etcds");
const OPS_REQUEST: Kind = Kind::new("ops.kubedb.com", "v1alpha1", "EtcdOpsRequest", "etcdopsrequests");
const BACKUP_CONFIGURATION: Kind =
    Kind::new("core.kubestash.com", "v1alpha1", "BackupConfiguration", "backupconfigurations");
const BACKUP_SESSION: Kind = Kind::new("core.kubestash.com", "v1alpha1", "BackupSession", "backupsessions");

/// What is ours to pause and resume. A pause that someone else had set is not in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    provisioner: bool,
    backups: Vec<String>,
}

/// The Secrets with root's password and a client certificate, which need not exist.
pub fn secret_names(etcd: &DynamicObject) -> [String; 2] {
    let spec = &etcd.data["spec"];
    let client = spec["tls"]["certificates"].as_array().into_iter().flatten().find(|it| it["alias"] == "client");
    let named =
        |name: Option<&str>, suffix: &str| name.map_or_else(|| format!("{}-{suffix}", etcd.name_any()), str::to_owned);
    [
        named(spec["authSecret"]["name"].as_str(), "auth"),
        named(client.and_then(|it| it["secretName"].as_str()), "client-cert"),
    ]
}

fn conditions(etcd: &DynamicObject) -> impl Iterator<Item = &Value> {
    k8s::conditions(&etcd.data["status"])
}

/// `Unknown` once a pause is asked for, and `True` once the provisioner has noticed.
fn pause_status(etcd: &DynamicObject) -> Option<&str> {
    conditions(etcd).find(|it| it["type"] == "Paused")?["status"].as_str().filter(|status| *status != "False")
}

impl Database {
    pub(super) fn etcds(&self) -> kube::Api<DynamicObject> {
        self.cluster.dynamic_api(&ETCD, &self.namespace)
    }

    async fn all(&self, kind: &Kind) -> Result<Vec<DynamicObject>> {
        k8s::list_if_served(&self.cluster.dynamic_api(kind, &self.namespace)).await
    }

    /// Whether a KubeStash reference names this database.
    pub(super) fn is_named_by(&self, reference: &Value) -> bool {
        let in_namespace =
            reference["namespace"].as_str().is_none_or(|namespace| namespace.is_empty() || namespace == self.namespace);
        reference["kind"] == ETCD.name && reference["name"] == self.name() && in_namespace
    }

    pub(super) async fn refuse_running_ops_request(&self) -> Result<()> {
        let is_running = |request: &DynamicObject| {
            request.data["spec"]["databaseRef"]["name"] == self.name()
                && request.data["status"]["phase"] == "Progressing"
        };
        match self.all(&OPS_REQUEST).await?.into_iter().find(is_running) {
            Some(request) => Err(Reason::TargetHeld
                .refused(format!("KubeDB is carrying out the EtcdOpsRequest {} on this database", request.name_any()))
                .hint("Let it end, or delete it.")),
            None => Ok(()),
        }
    }

    async fn backup_configurations(&self) -> Result<Vec<DynamicObject>> {
        let all = self.all(&BACKUP_CONFIGURATION).await?;
        Ok(all.into_iter().filter(|configuration| self.is_named_by(&configuration.data["spec"]["target"])).collect())
    }

    pub(super) async fn plan_pause(&self, etcd: &DynamicObject) -> Result<Pause> {
        let running = self.backup_configurations().await?.into_iter().filter(|it| it.data["spec"]["paused"] != true);
        Ok(Pause { provisioner: pause_status(etcd).is_none(), backups: running.map(|it| it.name_any()).collect() })
    }

    /// A backup of the half-restored database would become the newest snapshot.
    pub(super) async fn pause_backups(&self, pause: &Pause) -> Result<()> {
        self.set_backups_paused(pause, Some(true)).await?;
        let configurations: Vec<String> =
            self.backup_configurations().await?.iter().map(ResourceExt::name_any).collect();
        let is_ours = |session: &DynamicObject| {
            configurations.iter().any(|name| session.data["spec"]["invoker"]["name"] == **name)
        };
        let has_ended = |session: &DynamicObject| {
            matches!(session.data["status"]["phase"].as_str(), Some("Succeeded" | "Failed" | "Skipped"))
        };
        let sessions = self.cluster.dynamic_api(&BACKUP_SESSION, &self.namespace);
        for name in self
            .all(&BACKUP_SESSION)
            .await?
            .iter()
            .filter(|it| is_ours(it) && !has_ended(it))
            .map(ResourceExt::name_any)
        {
            k8s::until(self.progress(), &sessions, &name, |session| {
                Ok(if session.is_none_or(has_ended) {
                    Seen::Ready(())
                } else {
                    Seen::Waiting(format!("the BackupSession {name} to end"))
                })
            })
            .await?;
        }
        Ok(())
    }

    async fn set_backups_paused(&self, pause: &Pause, paused: Option<bool>) -> Result<()> {
        let api = self.cluster.dynamic_api(&BACKUP_CONFIGURATION, &self.namespace);
        for name in &pause.backups {
            k8s::merge_if_there(&api, name, json!({"spec": {"paused": paused}})).await?;
        }
        Ok(())
    }

    /// Cheap if it is paused already. KubeDB drops the pause whenever any of its own requests ends.
    pub(super) async fn pause_provisioner(&self) -> Result<()> {
        let mut etcd = self.etcds().get(self.name()).await?;
        while pause_status(&etcd) != Some("True") {
            if pause_status(&etcd).is_none() {
                let asked = json!({
                    "type": "Paused", "status": "Unknown", "reason": "PauseDatabase", "message": "Paused by stepback",
                    "lastTransitionTime": k8s_openapi::jiff::Timestamp::now().strftime("%FT%TZ").to_string(),
                });
                self.set_pause(&etcd, Some(asked)).await?;
            }
            etcd = k8s::until(self.progress(), &self.etcds(), self.name(), |etcd| match etcd {
                None => Err(Reason::TargetChanged.failed("the Etcd has been deleted")),
                Some(etcd) if pause_status(etcd) == Some("Unknown") => {
                    Ok(Seen::Waiting("KubeDB's provisioner to confirm the pause".into()))
                }
                Some(etcd) => Ok(Seen::Ready(etcd.clone())),
            })
            .await?;
        }
        Ok(())
    }

    pub(super) async fn resume(&self, pause: &Pause) -> Result<()> {
        let etcd = self.etcds().get_opt(self.name()).await?;
        if let Some(etcd) = etcd.filter(|etcd| pause.provisioner && pause_status(etcd).is_some()) {
            self.set_pause(&etcd, None).await?;
        }
        self.set_backups_paused(pause, None).await
    }

    async fn set_pause(&self, etcd: &DynamicObject, condition: Option<Value>) -> Result<()> {
        let conditions: Vec<Value> =
            conditions(etcd).filter(|it| it["type"] != "Paused").cloned().chain(condition).collect();
        let patch =
            json!({"metadata": {"resourceVersion": etcd.resource_version()}, "status": {"conditions": conditions}});
        self.etcds().patch_status(self.name(), &k8s::patch_params(), &Patch::Merge(patch)).await?;
        Ok(())
    }
}
