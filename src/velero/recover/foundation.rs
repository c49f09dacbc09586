//! Brings back the Namespace and the definitions, before any object that needs them.
//!
//! Left to a later Restore, the Namespace would be created blank, and Velero never updates one that exists.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use super::compare::State;
use super::plan::{CheckedSet, PlannedStep};
use super::restore::Shortfall;
use super::{Choices, Recover};
use crate::engine::Journal;
use crate::failure::{Reason, Result};
use crate::k8s::{self, Seen};
use crate::spec::Filter;
use crate::velero::archive::ObjectId;
use crate::velero::catalog::{DEFINITIONS, NAMESPACES};
use crate::velero::item::Patch;

impl Recover {
    pub(super) async fn restore_foundation(&self, journal: &Journal<Choices>) -> Result<()> {
        let set = self.checked(&journal.choices()).await?;
        let (cluster, name) = (&self.velero.cluster, &self.destination.namespace);
        let (namespaces, definitions) =
            (cluster.global_api::<Namespace>(), cluster.global_api::<CustomResourceDefinition>());

        let exists = k8s::until(&cluster.progress, &namespaces, name, |namespace| {
            Ok(match namespace.map(|namespace| namespace.metadata.deletion_timestamp.is_some()) {
                Some(true) => Seen::Waiting(format!("the old namespace {name} to finish terminating")),
                state => Seen::Ready(state.is_some()),
            })
        });
        let exists = exists.await? || self.create_isolated_namespace(set).await?;
        let mut missing = Vec::from_iter((!exists).then(|| ObjectId::new(NAMESPACES, None, &self.source.namespace)));
        let found = try_join_all(set.definitions.iter().map(|name| definitions.get_metadata_opt(name))).await?;
        let absent = set.definitions.iter().zip(found).filter(|(_, found)| found.is_none());
        missing.extend(absent.map(|(name, _)| ObjectId::new(DEFINITIONS, None, name)));

        let filter = Filter { cluster_scoped: true, ..Filter::default() };
        let (step, index) =
            (PlannedStep { group: set.foundation.clone(), filter, ..PlannedStep::default() }, set.steps.len());
        let work = set
            .foundation
            .items
            .iter()
            .filter(|item| missing.contains(&item.id))
            .map(|item| (item.clone(), State::Missing));
        if let work @ [_, ..] = Vec::from_iter(work).as_slice() {
            let mut shortfall = Shortfall::default();
            self.restore_by_velero(journal, index, &step, work, &mut shortfall).await?;
            shortfall.into_result()?;
        }
        try_join_all(set.definitions.iter().map(|name| {
            k8s::until(&cluster.progress, &definitions, name, move |definition| {
                Ok(if definition.is_some_and(is_established) {
                    Seen::Ready(())
                } else {
                    Seen::Waiting(format!("the CustomResourceDefinition {name} to be established"))
                })
            })
        }))
        .await?;

        if let Some(patch) = namespace_patch(set).filter(|_| journal.choices().creates_namespace) {
            k8s::merge(&namespaces, name, patch).await?;
        }
        let namespace = namespaces.get_metadata(name).await?;
        if let Some(patch) = lacking(&namespace.metadata, &set.namespace) {
            k8s::merge(&namespaces, name, patch).await?;
        }
        journal.choose(|choices| choices.namespace_uid = namespace.uid()).await
    }

    /// Velero applies no resource modifier to a Namespace, so we create one that the copy has in another form.
    ///
    /// False if there is no need, or we may not. Velero's is then patched while it is still empty.
    async fn create_isolated_namespace(&self, set: &CheckedSet) -> Result<bool> {
        if namespace_patch(set).is_none() {
            return Ok(false);
        }
        let ObjectMeta { labels, annotations, .. } = set.namespace.clone();
        let name = Some(self.destination.namespace.clone());
        let metadata = ObjectMeta { name, labels, annotations, ..ObjectMeta::default() };
        match k8s::create_or_get(&self.velero.cluster.global_api(), &Namespace { metadata, ..Namespace::default() })
            .await
        {
            Err(failure) if failure.reason == Reason::Forbidden => Ok(false),
            created => created.map(|_| true),
        }
    }
}

/// What makes the labels and annotations of the captured Namespace into the copy's, if they differ.
fn namespace_patch(set: &CheckedSet) -> Option<Value> {
    let namespace = set.foundation.items.iter().find(|item| item.id.type_name == NAMESPACES)?;
    let Some(Patch::Merge(patch)) = &namespace.isolation.as_ref()?.patch else { return None };
    let patch: Value = serde_json::from_str(patch).ok()?;
    let changes_to = |key: &str| patch["metadata"].get(key).cloned().unwrap_or_else(|| json!({}));
    Some(json!({"metadata": {"labels": changes_to("labels"), "annotations": changes_to("annotations")}}))
}

fn is_established(definition: &CustomResourceDefinition) -> bool {
    let mut conditions = definition.status.iter().flat_map(|status| &status.conditions).flatten();
    definition.metadata.deletion_timestamp.is_none()
        && conditions.any(|it| it.type_ == "Established" && it.status == "True")
}

/// A patch with the captured labels and annotations that the live Namespace lacks. What it has stays as it is.
fn lacking(live: &ObjectMeta, captured: &ObjectMeta) -> Option<serde_json::Value> {
    type Pairs = Option<BTreeMap<String, String>>;
    fn absent<'a>(live: &Pairs, captured: &'a Pairs) -> BTreeMap<&'a String, &'a String> {
        captured.iter().flatten().filter(|(key, _)| live.as_ref().is_none_or(|live| !live.contains_key(*key))).collect()
    }
    let (labels, annotations) =
        (absent(&live.labels, &captured.labels), absent(&live.annotations, &captured.annotations));
    let metadata = json!({"resourceVersion": live.resource_version, "labels": labels, "annotations": annotations});
    (!labels.is_empty() || !annotations.is_empty()).then(|| json!({"metadata": metadata}))
}
