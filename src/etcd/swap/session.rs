//! Has KubeStash write its snapshot to an empty seed claim, and checks what it wrote before any member starts on it.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::{DeleteParams, DynamicObject};
use serde_json::json;

use super::{Source, Swap};
use crate::engine::Request;
use crate::etcd::helper::pod::Placement;
use crate::etcd::helper::{Action, Task};
use crate::etcd::kubestash::{ETCD_ADDON, SESSION, Stashed};
use crate::etcd::volume::Volume;
use crate::failure::{Reason, Result, some_of};
use crate::k8s::{self, Seen};
use crate::names;

const EXAMINE: &str = "examine";

fn session_name(request: &Request) -> String {
    let name = format!("{}-snapshot-restorer", request.id);
    if names::is_object_name(&name) {
        name
    } else {
        format!("{}-snapshot-restorer", names::unique_label(&[&request.id]))
    }
}

impl Swap<'_> {
    fn sessions(&self) -> kube::Api<DynamicObject> {
        self.database.cluster.dynamic_api(&SESSION, &self.database.namespace)
    }

    pub async fn create_empty_seed(self) -> Result<()> {
        let target = self.target().await?;
        self.guard().await?;
        k8s::create_own(&self.database.api(), &self.member_claim(&target.workload, 0)).await.map(drop)
    }

    /// The session is never rewritten, so a backup that ends meanwhile cannot change what is restored.
    pub async fn create_session(self) -> Result<()> {
        let (choices, target) = (self.choices(), self.target().await?);
        let Source::KubeStash(Stashed { task, data_source, .. }) = &choices.source else { return Ok(()) };
        let (layout, pod) = (&choices.layout, &target.workload.pod);
        let seed = &layout.members[0];
        // The task's own defaults are a directory one level too high, and no check of the hash.
        let params = json!({
            "dataDir": layout.mount_path.join(seed.sub_path.as_deref().unwrap_or_default()).join(&seed.paths.data),
            "memberName": seed.peer.name,
            "initialCluster": layout.initial_cluster(1),
            "initialClusterToken": choices.token,
            "peerURLs": seed.peer.urls.join(","),
            "skipHashCheck": "false",
        });
        let mut job = json!({
            "securityContext": pod.security_context,
            "containerSecurityContext": target.workload.container.security_context,
            "nodeSelector": pod.node_selector,
            "tolerations": pod.tolerations,
            "imagePullSecrets": pod.image_pull_secrets,
            "affinity": pod.affinity,
        });
        job.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let spec = json!({
            "target": {"kind": "PersistentVolumeClaim", "name": seed.claim, "namespace": self.database.namespace},
            "dataSource": data_source,
            "addon": {"name": ETCD_ADDON, "tasks": [{"name": task, "params": params}], "jobTemplate": {"spec": job}},
            "restoreTimeout": format!("{}s", self.database.settings.timeout.as_secs().max(1)),
        });
        self.guard().await?;
        let metadata = k8s::own_metadata(&session_name(&choices.owner), &choices.owner);
        k8s::create_own(&self.sessions(), &SESSION.object(metadata, json!({"spec": spec}))).await.map(drop)
    }

    /// KubeStash has been seen to report success over an empty or misplaced directory.
    pub async fn await_session(self) -> Result<()> {
        let (choices, database, target) = (self.choices(), self.database, self.target().await?);
        let helper = self.helper(&choices.owner, EXAMINE, 0);
        if choices.done.findings.is_none() {
            let (name, seed) = (session_name(&choices.owner), &choices.layout.members[0]);
            let retry = format!("To try it again, delete the RestoreSession {name}.");
            if self.sessions().get_metadata_opt(&name).await?.is_none() {
                self.create_session().await?;
            }
            k8s::until(database.progress(), &self.sessions(), &name, |session| {
                judge(&name, session).map_err(|it| it.hint(&retry))
            })
            .await?;

            let setup = self.setup(&target.workload, 0, &seed.claim, Placement::Anywhere);
            helper.start(&setup, &Task { action: Action::Examine, order: self.order(&target, 0) }).await?;
            helper.await_start(&format!("the claim {}", seed.claim)).await?;
            let findings = helper
                .result()
                .await
                .map_err(|failure| failure.context(format!("the RestoreSession {name} succeeded, but")).hint(retry))?;
            self.check_logins(&target, &findings)?;

            let claim = database.api::<PersistentVolumeClaim>().get(&seed.claim).await?;
            let volume = database.volume_of(&claim, 0).await?.map(|volume| Volume { is_spare: true, ..volume });
            self.record(|done| (done.incoming, done.findings) = (Vec::from_iter(volume), Some(findings))).await?;
        }
        helper.remove().await
    }

    /// For a rollback: their pods would keep the seed claim from going.
    pub async fn remove_session_of(self, restore: &Request) -> Result<()> {
        let name = session_name(restore);
        self.helper(restore, EXAMINE, 0).remove().await?;
        match k8s::get_if_served(&self.sessions(), &name)
            .await?
            .filter(|it| k8s::mark_on(it) == Some(&k8s::request_mark(restore)))
        {
            Some(session) => {
                k8s::delete_exact(&self.sessions(), &name, &k8s::uid_of(&session), DeleteParams::background()).await
            }
            None => Ok(()),
        }
    }
}

fn judge(name: &str, session: Option<&DynamicObject>) -> Result<Seen<()>> {
    let Some(session) = session else {
        return Err(Reason::RestoreFailed.temporary(format!("the RestoreSession {name} was deleted")));
    };
    let status = &session.data["status"];
    match status["phase"].as_str().unwrap_or("Pending") {
        "Succeeded" => Ok(Seen::Ready(())),
        phase @ ("Failed" | "Invalid" | "Unknown") => {
            let errors =
                status["components"].as_object().into_iter().flatten().filter_map(|(_, it)| it["error"].as_str());
            let unmet = k8s::conditions(status).filter(|it| it["status"] == "False");
            let why = some_of(errors.chain(unmet.filter_map(|it| it["message"].as_str())).map(k8s::redact_blindly));
            Err(Reason::RestoreFailed.failed(format!("the RestoreSession {name} is {phase}: {why}")))
        }
        phase => Ok(Seen::Waiting(format!("the RestoreSession {name} ({phase})"))),
    }
}
