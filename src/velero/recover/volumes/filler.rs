//! Velero puts files back only through the pod that it read them from. So that pod is restored as a filler: with its
//! name and its wishes about nodes, but with nothing to run except Velero's own helper. Then it is deleted.

use std::collections::BTreeSet;
use std::iter::once;
use std::rc::Rc;

use futures::future::try_join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use crate::engine::Journal;
use crate::failure::{Class, Failure, Reason, Result, some_of};
use crate::k8s::{self, Seen};
use crate::spec::Filter;
use crate::velero::api::{End, MAX_SETBACKS, RESTORE, apply_filter};
use crate::velero::catalog::PODS;
use crate::velero::recover::modifiers::Modifier;
use crate::velero::recover::orphans::POD_IS_GONE;
use crate::velero::recover::plan::{Group, PlannedStep};
use crate::velero::recover::{Choices, Recover};
use crate::velero::stored;
use crate::velero::volume_data::selectors_for;

/// The label of a filler.
const FILLER: &str = "stepback.dev/filler";
/// The init container that Velero adds, first of all, to a pod whose volumes it is to fill.
pub const HELPER: &str = "restore-wait";

pub fn is_one(pod: &Pod) -> bool {
    pod.labels().contains_key(FILLER)
}

/// The rules that make a filler of a stored pod. With no volume `to_fill`, it is never even scheduled.
fn rules(name: &str, stored: &Value, to_fill: &[&str], owner: &Value) -> Vec<Modifier> {
    // Velero passes over a projected volume, and an empty one needs nothing that is yet to be restored.
    let keep_or_blank = |volume: &Value| match to_fill.iter().any(|name| volume["name"] == *name) {
        // Without `readOnly`, should the pod have had that.
        true => {
            json!({"name": volume["name"], "persistentVolumeClaim": {"claimName": volume["persistentVolumeClaim"]["claimName"]}})
        }
        false => json!({"name": volume["name"], "projected": {"sources": []}}),
    };
    let volumes = stored["spec"]["volumes"].as_array().into_iter().flatten().map(keep_or_blank).collect_vec();
    // With an owner no controller adopts it, and with a gate that never opens no Service sends it traffic.
    let metadata = json!({
        "labels": {FILLER: "true", k8s::EXCLUDE_FROM_BACKUP: "true"},
        "annotations": null,
        "finalizers": null,
        "ownerReferences": [owner],
    });
    let spec = json!({
        "volumes": volumes,
        "readinessGates": [{"conditionType": FILLER}],
        "schedulingGates": to_fill.is_empty().then(|| json!([{"name": FILLER}])),
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": false,
        "affinity": {"podAffinity": null},
        "activeDeadlineSeconds": null,
        "ephemeralContainers": null,
        "preemptionPolicy": null,
        "priorityClassName": null,
        "resourceClaims": null,
        "serviceAccount": null,
        "serviceAccountName": null,
    });
    let mut rules = vec![Modifier::merge(PODS, once(name), &json!({"metadata": metadata, "spec": spec}).to_string())];
    if to_fill.is_empty() {
        return rules;
    }
    // A pod must have a container, and the helper's image is the only one that is sure to be harmless.
    let mounts =
        to_fill.iter().map(|name| json!({"name": name, "mountPath": format!("/restores/{name}")})).collect_vec();
    let set = |path: &str, value: Value| json!({"operation": "add", "path": path, "value": value.to_string()});
    let copy = |from: &str, path: &str| json!({"operation": "copy", "from": from, "path": path});
    let patches = [
        set("/spec/containers", json!([])),
        copy("/spec/initContainers/0", "/spec/containers/0"),
        set("/spec/initContainers", json!([])),
        copy("/spec/containers/0", "/spec/initContainers/0"),
        set("/spec/initContainers/0/volumeMounts", json!(mounts)),
        set("/spec/containers/0/volumeMounts", json!([])),
        set("/spec/containers/0/name", json!("idle")),
    ];
    let conditions = json!({"groupResource": PODS, "resourceNameRegex": format!("^{}$", regex::escape(name))});
    rules.push(Modifier(json!({"conditions": conditions, "patches": patches})));
    rules
}

impl Recover {
    pub(super) fn pods(&self) -> Api<Pod> {
        self.velero.cluster.api(&self.destination.namespace)
    }

    /// Nothing else uses the PVCs yet, so a try that has failed can simply be made again.
    pub(super) async fn fill(
        &self,
        journal: &Journal<Choices>,
        index: usize,
        group: &Rc<Group>,
        pvcs: &BTreeSet<String>,
    ) -> Result<()> {
        let choices = journal.choices();
        let pvcs = pvcs & &choices.volumes.unfilled;
        let name = self.restore_name(&choices, index, &PlannedStep { group: group.clone(), ..PlannedStep::default() });
        if self.velero.api(&RESTORE).get_opt(&name).await?.is_none() {
            self.remove_fillers().await?;
            if pvcs.is_empty() {
                return Ok(());
            }
            self.await_static_volumes(&pvcs).await?;
            self.spoiled(&name, &pvcs).await?.map_or(Ok(()), Err)?;
            self.start_fillers(&choices, &name, group, &pvcs).await?;
        }
        let end = self.await_filling(&name, &pvcs).await?;
        self.drop_modifiers(&name).await?;
        let unfilled = self.check_filled(&choices, index, &name, end, &pvcs).await?;
        let verdict = self.spoiled(&name, &pvcs).await?.or(unfilled);
        if verdict.is_none() {
            self.await_helpers().await?;
            self.mark_filled(pvcs.iter()).await?;
        }
        let count = |choices: &mut Choices| {
            *choices.restores.entry(index).or_default() += 1;
            choices.volumes.unfilled.retain(|pvc| verdict.is_some() || !pvcs.contains(pvc));
        };
        journal.choose(count).await?;
        self.remove_fillers().await?;
        verdict.map_or(Ok(()), Err)
    }

    /// Velero would wait hours for a pod whose PVC nobody binds, and hold up every other Restore meanwhile.
    async fn await_static_volumes(&self, pvcs: &BTreeSet<String>) -> Result<()> {
        for name in pvcs {
            k8s::until(&self.velero.cluster.progress, &self.pvcs(), name, |pvc| {
                let pvc = pvc.ok_or_else(|| {
                    let deleted = Reason::TargetChanged.failed(format!("the PVC {name} has been deleted"));
                    deleted.hint("Recover under a new request id.").for_good()
                })?;
                let class = pvc.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref()).unwrap_or_default();
                Ok(match k8s::is_bound(pvc) || !class.is_empty() {
                    true => Seen::Ready(()),
                    false => Seen::Waiting(format!(
                        "someone to create a PersistentVolume for the PVC {name}, which has no class"
                    )),
                })
            })
            .await?;
        }
        Ok(())
    }

    async fn start_fillers(&self, choices: &Choices, name: &str, group: &Group, pvcs: &BTreeSet<String>) -> Result<()> {
        let set = self.checked(choices).await?;
        let carriers = pvcs.iter().filter_map(|pvc| Some((group.carrier_of(pvc)?, pvc))).collect_vec();
        let pods = group.items.iter().filter(|item| item.id.type_name == PODS);
        let wanted = carriers.iter().map(|(pod, _)| &pod.labels).collect_vec();
        let selectors = selectors_for(&wanted, pods.clone().map(|pod| &pod.labels));
        let selected = pods.filter(|pod| pod.labels.matches_any(&selectors)).cloned().collect_vec();

        let namespace = &self.destination.namespace;
        let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": namespace, "uid": choices.namespace_uid, "controller": true});
        let mut modifiers = Vec::new();
        for (pod, stored) in group.load(&set.location.bucket, &selected).await? {
            let its = carriers.iter().filter(|(carrier, _)| carrier.id == pod.id);
            let to_fill =
                its.filter_map(|(_, pvc)| group.data.volume_with_files_of(pod.id.own_name(), pvc)).collect_vec();
            modifiers.extend(rules(pod.id.own_name(), &stored.data, &to_fill, &owner));
        }
        let mut spec = json!({"backupName": group.backup, "includedNamespaces": [self.source.namespace], "includedResources": [PODS]});
        apply_filter(&mut spec, &Filter { selectors, ..Filter::default() });
        if self.is_drill() {
            spec["namespaceMapping"] = json!({&self.source.namespace: namespace});
        }
        self.attach_modifiers(name, &modifiers, &mut spec).await?;
        self.velero.require_available(&set.location.name).await?;
        let restore = RESTORE.object(k8s::own_metadata(name, &self.request), json!({"spec": spec}));
        k8s::create_own(&self.velero.api(&RESTORE), &restore).await.map(drop)
    }

    /// Gives the failure, if Velero does not say that it has filled them all.
    async fn check_filled(
        &self,
        choices: &Choices,
        index: usize,
        name: &str,
        end: End,
        pvcs: &BTreeSet<String>,
    ) -> Result<Option<Failure>> {
        let bucket = &self.checked(choices).await?.location.bucket;
        let (how, class) = match end {
            End::Completed => {
                let volumes = stored::restored_volumes(bucket, name).await?;
                if pvcs.iter().all(|pvc| volumes.iter().any(|volume| volume["pvcName"] == *pvc)) {
                    return Ok(None);
                }
                ("Completed, but has passed over a pod or a volume".to_owned(), Class::Failed)
            }
            End::PartiallyFailed => {
                let errors = stored::restore_errors(bucket, name).await?;
                let is_early = errors.all_show(&["error looking up service account", "failed calling webhook"]);
                // Whatever has deleted the filler may do so every time.
                let is_setback = errors.all_show(&[POD_IS_GONE])
                    && choices.restores.get(&index).is_none_or(|tries| *tries < MAX_SETBACKS);
                (
                    format!("PartiallyFailed: {}", some_of(errors.lines().map(k8s::redact_blindly))),
                    if is_early || is_setback { Class::Temporary } else { Class::Failed },
                )
            }
            End::Lost(how) => (how, Class::Temporary),
            End::Failed(how) => (how, Class::Failed),
        };
        let failure = format!("the PVCs {} have not got their files: the Restore {name} is {how}", some_of(pvcs));
        let hint =
            format!("See `velero -n {} restore logs {name}`, and that its node agent runs.", self.velero.namespace);
        Ok(Some(Reason::VolumeDataMissing.failed(failure).class(class).hint(hint)))
    }

    pub(super) async fn fillers(&self) -> Result<Vec<Pod>> {
        Ok(self.pods().list(&ListParams::default().labels(FILLER)).await?.items)
    }

    /// Each removes Velero's marks from its volumes before it ends.
    async fn await_helpers(&self) -> Result<()> {
        for name in self.fillers().await?.iter().map(ResourceExt::name_any) {
            k8s::until(&self.velero.cluster.progress, &self.pods(), &name, |pod| {
                let mut helpers =
                    pod.iter().flat_map(|pod| &pod.status).flat_map(|it| &it.init_container_statuses).flatten();
                let is_at_work =
                    helpers.any(|it| it.name == HELPER && it.state.as_ref().is_none_or(|it| it.terminated.is_none()));
                Ok(if is_at_work {
                    Seen::Waiting(format!("Velero's helper in the pod {name} to end"))
                } else {
                    Seen::Ready(())
                })
            })
            .await?;
        }
        Ok(())
    }

    /// Also those of a recovery that has been given up.
    pub(super) async fn remove_fillers(&self) -> Result<()> {
        let remove = async |pod: &Pod| {
            let (name, uid) = (pod.name_any(), k8s::uid_of(pod));
            k8s::delete_exact(&self.pods(), &name, &uid, DeleteParams::default()).await?;
            k8s::gone(&self.velero.cluster.progress, &self.pods(), "the pod", &name, &uid).await
        };
        try_join_all(self.fillers().await?.iter().map(remove)).await.map(drop)
    }
}
