//! Argo CD and Flux: finding what manages the database, and pausing it. Unpaused, it would undo the teardown.

use std::time::Duration;

use itertools::Itertools;
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Database;
use super::access::Target;
use super::workload::OWNER_STOPPED;
use crate::failure::{Failure, Reason, Result};
use crate::k8s::{self, Kind, Right, Seen};

const APPLICATION: Kind = Kind::new("argoproj.io", "v1alpha1", "Application", "applications");
const APPLICATION_SET: Kind = Kind::new("argoproj.io", "v1alpha1", "ApplicationSet", "applicationsets");
const KUSTOMIZATION: Kind = Kind::new("kustomize.toolkit.fluxcd.io", "v1", "Kustomization", "kustomizations");
const HELM_RELEASE: Kind = Kind::new("helm.toolkit.fluxcd.io", "v2", "HelmRelease", "helmreleases");

/// Turning automated sync off instead would still let a person's sync, or a running one, go on.
const SKIP_RECONCILE: &str = "argocd.argoproj.io/skip-reconcile";
const TRACKING_ID: &str = "argocd.argoproj.io/tracking-id";
const TRACKING_LABELS: [&str; 2] = ["argocd.argoproj.io/instance", "app.kubernetes.io/instance"];
/// For a pass of Flux that had begun before the pause. It may be waiting for this very Job, so not for longer.
const LAST_PASS: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Tool {
    Application,
    Kustomization,
    HelmRelease,
}

/// One that is ours to pause. One that someone else had paused is left out, and so stays paused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reconciler {
    tool: Tool,
    namespace: String,
    name: String,
    /// What its switch was set to, and null if it had none.
    was: Value,
}

impl Tool {
    fn kind(self) -> &'static Kind {
        match self {
            Self::Application => &APPLICATION,
            Self::Kustomization => &KUSTOMIZATION,
            Self::HelmRelease => &HELM_RELEASE,
        }
    }

    fn switch_of(self, object: &DynamicObject) -> Value {
        match self {
            Self::Application => json!(object.annotations().get(SKIP_RECONCILE)),
            _ => object.data["spec"]["suspend"].clone(),
        }
    }

    fn paused(self) -> Value {
        if self == Self::Application { "true".into() } else { true.into() }
    }

    /// The patch that sets the switch.
    fn set(self, value: &Value) -> Value {
        match self {
            Self::Application => json!({"metadata": {"annotations": {SKIP_RECONCILE: value}}}),
            _ => json!({"spec": {"suspend": value}}),
        }
    }
}

impl Reconciler {
    pub fn rights(&self) -> Vec<Right> {
        let all = k8s::rights_of("pause", Some(&self.namespace)).into_iter();
        all.filter(|right| right.resource == self.tool.kind().plural).collect()
    }
}

/// An object's place in the cluster, and what its managers have written on it.
struct Managed<'a> {
    kind: &'a str,
    metadata: &'a kube::api::ObjectMeta,
}

impl Managed<'_> {
    fn label(&self, key: &str) -> Option<&String> {
        self.metadata.labels.as_ref()?.get(key)
    }

    fn flux_owners(&self) -> impl Iterator<Item = (Tool, &String, &String)> {
        [Tool::Kustomization, Tool::HelmRelease].into_iter().filter_map(|tool| {
            let group = tool.kind().group;
            Some((tool, self.label(&format!("{group}/namespace"))?, self.label(&format!("{group}/name"))?))
        })
    }

    /// The Application that its tracking id names. An id that was copied from another object does not count.
    fn tracked_by(&self) -> Option<&str> {
        let (application, object) = self.metadata.annotations.as_ref()?.get(TRACKING_ID)?.split_once(':')?;
        let (namespace, name) = (self.metadata.namespace.as_ref()?, self.metadata.name.as_ref()?);
        object.ends_with(&format!("/{}:{namespace}/{name}", self.kind)).then_some(application)
    }

    /// Helm's charts set the same label, so by a label alone it counts only if the Application lists the object.
    fn belongs_to(&self, application: &DynamicObject) -> bool {
        let (name, namespace) = (application.name_any(), application.namespace().unwrap_or_default());
        let is_named = |said: &str| said == name || said == format!("{namespace}_{name}");
        let is_it = |it: &Value| {
            it["kind"] == self.kind
                && it["name"] == json!(self.metadata.name)
                && it["namespace"] == json!(self.metadata.namespace)
        };
        let is_listed =
            application.data["status"]["resources"].as_array().is_some_and(|resources| resources.iter().any(is_it));
        match self.tracked_by() {
            Some(said) => is_named(said),
            None => is_listed && TRACKING_LABELS.iter().filter_map(|key| self.label(key)).any(|said| is_named(said)),
        }
    }
}

impl Database {
    fn reconciler_api(&self, tool: Tool, namespace: &str) -> Api<DynamicObject> {
        self.cluster.dynamic_api(tool.kind(), namespace)
    }

    /// What manages the workload or its ConfigMaps, and is running. Refuses one that would not stay paused.
    pub(super) async fn find_reconcilers(&self, target: &Target) -> Result<Vec<Reconciler>> {
        let top = target.workload.top();
        if target.workload.is_owner_stopped() {
            return Ok(Vec::new());
        }
        let kind = if target.workload.kubedb.is_some() { "Etcd" } else { "StatefulSet" };
        let state =
            target.configs[0].origin("initial-cluster").and_then(|(name, _)| target.sources.config_maps.get(&name));
        let mut managed = vec![Managed { kind, metadata: &top.metadata }];
        managed.extend(state.map(|config_map| Managed { kind: "ConfigMap", metadata: &config_map.metadata }));

        let mut found = Vec::new();
        for (tool, namespace, name) in managed.iter().flat_map(Managed::flux_owners).unique() {
            let object = k8s::get_if_served(&self.reconciler_api(tool, namespace), name).await?;
            found.push((tool, object.ok_or_else(|| elsewhere(tool, &format!("{namespace}/{name}"), kind))?));
        }
        let may_be_tracked =
            |it: &Managed| it.tracked_by().is_some() || TRACKING_LABELS.iter().any(|key| it.label(key).is_some());
        if managed.iter().any(may_be_tracked) {
            let all = k8s::list_if_served(&Api::all_with(self.cluster.client.clone(), &APPLICATION.resource())).await?;
            let is_orphan = |it: &&Managed| !all.iter().any(|application| it.belongs_to(application));
            if let Some(name) = managed.iter().filter(is_orphan).find_map(Managed::tracked_by) {
                return Err(elsewhere(Tool::Application, name, kind));
            }
            let ours = all.into_iter().filter(|application| managed.iter().any(|it| it.belongs_to(application)));
            found.extend(ours.map(|application| (Tool::Application, application)));
        }

        let mut reconcilers = Vec::new();
        for (tool, object) in found.into_iter().filter(|(tool, object)| tool.switch_of(object) != tool.paused()) {
            let (namespace, name) = (object.namespace().unwrap_or_default(), object.name_any());
            if let Some(what_to_do) = self.would_be_unpaused(tool, &object).await? {
                let undone =
                    format!("the {tool:?} {namespace}/{name} manages this etcd, and its parent would undo our pause");
                return Err(Reason::ReconcilerActive.refused(undone).hint(what_to_do));
            }
            reconcilers.push(Reconciler { tool, namespace, name, was: tool.switch_of(&object) });
        }
        Ok(reconcilers)
    }

    /// What to do about it, if so.
    async fn would_be_unpaused(&self, tool: Tool, object: &DynamicObject) -> Result<Option<String>> {
        if let Some(owner) = object.owner_references().iter().find(|owner| owner.kind == APPLICATION_SET.name) {
            let sets = self.cluster.dynamic_api(&APPLICATION_SET, &object.namespace().unwrap_or_default());
            let spec =
                k8s::get_if_served(&sets, &owner.name).await?.map(|set| set.data["spec"].clone()).unwrap_or_default();
            let is_preserved = spec["preservedFields"]["annotations"]
                .as_array()
                .is_some_and(|keys| keys.contains(&json!(SKIP_RECONCILE)));
            let advice = format!(
                "Add {SKIP_RECONCILE} to spec.preservedFields.annotations of the ApplicationSet {}.",
                owner.name
            );
            return Ok((!is_preserved).then_some(advice));
        }
        // A parent puts back only what Git declares, and one that manages itself is paused along with itself.
        let child = Managed { kind: tool.kind().name, metadata: &object.metadata };
        let is_itself = |(parent, namespace, name): (Tool, &String, &String)| {
            parent == tool && object.metadata.namespace.as_ref() == Some(namespace) && *name == object.name_any()
        };
        let has_parent = child.flux_owners().any(|owner| !is_itself(owner))
            || child.tracked_by().is_some_and(|name| name != object.name_any());
        let advice = "Git sets its pause to false. Take that line out, or pause both it and its parent yourself.";
        Ok((has_parent && is_declared(tool, object)).then(|| advice.to_owned()))
    }

    /// Also for before each destructive step, in case someone has lifted a pause.
    pub(super) async fn pause_reconcilers(&self, reconcilers: &[Reconciler]) -> Result<()> {
        for Reconciler { tool, namespace, name, .. } in reconcilers {
            let api = self.reconciler_api(*tool, namespace);
            if api.get_opt(name).await?.is_none_or(|now| tool.switch_of(&now) == tool.paused()) {
                continue;
            }
            k8s::merge(&api, name, tool.set(&tool.paused())).await?;
            let at_rest = k8s::until(self.progress(), &api, name, |now| {
                Ok(if now.is_some_and(is_applying) {
                    Seen::Waiting(format!("the {tool:?} {name} to end its pass"))
                } else {
                    Seen::Ready(())
                })
            });
            tokio::time::timeout(LAST_PASS, at_rest).await.unwrap_or(Ok(()))?;
        }
        Ok(())
    }

    pub(super) async fn resume_reconcilers(&self, reconcilers: &[Reconciler]) -> Result<()> {
        for Reconciler { tool, namespace, name, was } in reconcilers {
            k8s::merge_if_there(&self.reconciler_api(*tool, namespace), name, tool.set(was)).await?;
        }
        Ok(())
    }
}

/// Whether the switch was applied from Git, as against being left over from a person's `flux resume`.
fn is_declared(tool: Tool, object: &DynamicObject) -> bool {
    let is_a_reconciler = |manager: &str| manager.ends_with("-controller") || manager == "helm";
    let field = if tool == Tool::Application { format!("f:{SKIP_RECONCILE}") } else { "f:suspend".into() };
    let mut entries =
        object.managed_fields().iter().filter(|entry| entry.manager.as_deref().is_some_and(is_a_reconciler));
    entries.any(|entry| {
        let fields = json!(entry.fields_v1);
        !fields["f:spec"][&field].is_null() || !fields["f:metadata"]["f:annotations"][&field].is_null()
    })
}

/// Flux applies nothing more once it is at its health checks.
fn is_applying(object: &DynamicObject) -> bool {
    k8s::conditions(&object.data["status"]).any(|it| {
        let is_checking = it["message"].as_str().is_some_and(|message| message.contains("health checks"));
        it["type"] == "Reconciling" && it["status"] == "True" && it["reason"] == "Progressing" && !is_checking
    })
}

fn elsewhere(tool: Tool, name: &str, kind: &str) -> Failure {
    let unknown =
        format!("this etcd is managed by the {tool:?} {name}, which is not in this cluster, so we cannot pause it");
    let what_to_do = format!("Pause it where it runs, then annotate the {kind} with {OWNER_STOPPED}=true.");
    Reason::ReconcilerActive.refused(unknown).hint(what_to_do)
}
