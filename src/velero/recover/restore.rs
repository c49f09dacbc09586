//! One Velero Restore, and a look at what it really did.
//!
//! The attempt's number is recorded, and gives the Restore its name, so a run after a crash adopts the Restore.

use std::collections::BTreeMap;

use itertools::Itertools;
use kube::api::DynamicObject;
use serde_json::json;

use super::plan::PlannedStep;
use super::{Choices, Recover};
use crate::engine::Journal;
use crate::failure::{Reason, Result, some_of};
use crate::k8s;
use crate::velero::api::{End, MAX_SETBACKS, RESTORE, apply_filter};
use crate::velero::archive::ObjectId;
use crate::velero::catalog::{DEFINITIONS, NAMESPACES};
use crate::velero::stored;

/// Velero does not list finished Pods and Jobs, nor a Namespace that exists.
const UNLISTED: [&str; 3] = ["pods", "jobs.batch", NAMESPACES];

impl Recover {
    pub(super) async fn restore_step(&self, journal: &Journal<Choices>, index: usize) -> Result<()> {
        let (_, set) = self.checked(&journal.choices()).await?;
        self.restore(journal, index, &set.steps[index]).await
    }

    pub(super) async fn restore(&self, journal: &Journal<Choices>, index: usize, step: &PlannedStep) -> Result<()> {
        // To Velero, a Restore of no type is a Restore of all.
        if step.objects.is_empty() {
            return Ok(());
        }
        let mut setbacks = 0;
        loop {
            let choices = journal.choices();
            let attempt = choices.attempts.get(&index).copied().unwrap_or(0);
            let name = self.destination.attempt_name(&step.group, &choices.nonce, index, attempt);
            let (how, is_lost) = match self.attempt(&choices, &name, step).await? {
                End::Completed => return Ok(()),
                End::Lost(how) => (how, true),
                End::Failed(how) => (how, false),
                End::PartiallyFailed => {
                    let results = stored::restore_results(&self.checked(&choices).await?.0.bucket, &name).await?;
                    (format!("PartiallyFailed: {}", some_of(results.errors.lines())), false)
                }
            };
            journal.choose(|choices| *choices.attempts.entry(index).or_default() += 1).await?;
            let failure = Reason::RestoreFailed.failed(format!("the Restore {name} is {how}"));
            if !is_lost || setbacks == MAX_SETBACKS {
                return Err(failure.hint(format!("See `velero -n {} restore logs {name}`.", self.velero.namespace)));
            }
            tracing::warn!("{failure}; starting another");
            setbacks += 1;
        }
    }

    async fn attempt(&self, choices: &Choices, name: &str, step: &PlannedStep) -> Result<End> {
        let (location, set) = self.checked(choices).await?;
        self.velero.require_available(&location.name).await?;
        k8s::create_own(&self.velero.api(&RESTORE), &self.restore_object(name, step)).await?;
        let end = self.velero.await_end(&RESTORE, name).await?;
        if end != End::Completed {
            return Ok(end);
        }

        let Some(list) = stored::restore_list(&location.bucket, name).await? else {
            return Ok(End::Failed("Completed, but has left no list of what it restored".into()));
        };
        let handled: BTreeMap<ObjectId, &str> = list.objects(&set.manifest.types).collect();
        let action_on = |id: &ObjectId| {
            let (home, name) =
                id.name.split_once('/').map_or((None, id.name.as_str()), |(home, name)| (Some(home), name));
            handled.get(&ObjectId::new(&id.type_name, home.map(|_| self.destination.namespace.as_str()), name)).copied()
        };
        let ignored =
            step.objects.iter().filter(|id| action_on(id).is_none() && !UNLISTED.contains(&id.type_name.as_str()));
        if let ignored @ [_, ..] = ignored.collect_vec().as_slice() {
            return Ok(End::Failed(format!("Completed, but has passed over {}", some_of(ignored))));
        }
        // In a Restore without errors, `failed` means that the object exists and that Velero found it different.
        let left = step.objects.iter().filter(|id| action_on(id) == Some("failed") && !is_generated(id));
        if let left @ [_, ..] = left.collect_vec().as_slice() {
            self.velero.cluster.progress.note(format_args!("these exist, and are left as they are: {}", some_of(left)));
        }
        Ok(End::Completed)
    }

    fn restore_object(&self, name: &str, step: &PlannedStep) -> DynamicObject {
        let mut spec = json!({
            "backupName": step.backup,
            "includedNamespaces": [self.source.namespace],
            "includedResources": step.types().collect_vec(),
        });
        apply_filter(&mut spec, &step.filter);
        if let Some(policy) = step.existing {
            spec["existingResourcePolicy"] = json!(policy);
        }
        if !step.status_of.is_empty() {
            spec["restoreStatus"] = json!({"includedResources": step.status_of});
        }
        if self.is_drill() {
            spec["namespaceMapping"] = json!({&self.source.namespace: self.destination.namespace});
        }
        RESTORE.object(k8s::own_metadata(name, &self.request), json!({"spec": spec}))
    }
}

/// What the cluster makes by itself, or the foundation has just brought back.
fn is_generated(id: &ObjectId) -> bool {
    match id.type_name.as_str() {
        "configmaps" => id.name.ends_with("/kube-root-ca.crt") || id.name.ends_with("/openshift-service-ca.crt"),
        "endpoints"
        | "endpointslices.discovery.k8s.io"
        | "replicasets.apps"
        | "controllerrevisions.apps"
        | DEFINITIONS => true,
        _ => false,
    }
}
