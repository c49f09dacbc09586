//! Checks a whole set, and works out what each step will restore from it.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use kube::api::ObjectMeta;
use kube::core::{Selector, SelectorExt};

use super::Recover;
use crate::failure::{Reason, Result, some_of};
use crate::k8s::ResourceType;
use crate::s3::Bucket;
use crate::spec::{ExistingPolicy, Filter, RecoverStep};
use crate::velero::archive::{Contents, ObjectId};
use crate::velero::catalog::{self, DEFINITIONS, NAMESPACES};
use crate::velero::manifest::{Manifest, StoredBackup};
use crate::velero::stored::{self, Depth};

const BACKUPS_AT_ONCE: usize = 4;

pub struct CheckedSet {
    pub manifest: Manifest,
    /// As it was captured.
    pub namespace: ObjectMeta,
    /// The definitions that the foundation brings back.
    pub definitions: Vec<String>,
    pub steps: Vec<PlannedStep>,
}

#[derive(Default)]
pub struct PlannedStep {
    pub group: String,
    pub backup: String,
    pub filter: Filter,
    pub existing: Option<ExistingPolicy>,
    /// The types whose `status` is restored.
    pub status_of: Vec<String>,
    pub objects: BTreeSet<ObjectId>,
}

impl PlannedStep {
    pub fn types(&self) -> impl Iterator<Item = &String> {
        self.objects.iter().map(|id| &id.type_name).dedup()
    }
}

impl Recover {
    pub(super) async fn check_set(
        &self,
        bucket: &Bucket,
        manifest: Manifest,
        served: Vec<ResourceType>,
    ) -> Result<CheckedSet> {
        let order =
            if self.order.is_empty() { manifest.groups.iter().map(whole).collect() } else { self.order.clone() };
        let depth =
            if order.iter().all(|step| step.filter.selectors.is_empty()) { Depth::Names } else { Depth::Labels };
        let meter = self
            .velero
            .cluster
            .progress
            .transfer(format_args!("checking the set '{}'", manifest.request_id), manifest.size());
        let readings = stream::iter(manifest.backups()).map(|backup| stored::reread(bucket, backup, depth, &meter));
        let contents = readings.buffered(BACKUPS_AT_ONCE).map_ok(|reading| reading.contents.unwrap_or_default());
        let mut contents: Vec<Contents> = contents.try_collect().await?;
        let foundation = contents.remove(0);

        // The set's types come first, so that a name means what it meant at the capture.
        let types = manifest.types.iter().chain(&served).unique_by(|of| of.name()).cloned().collect_vec();
        let plan = |(index, step): (usize, &RecoverStep)| {
            let planned = self.plan_step(step, &manifest.groups, &contents, &types);
            planned.map_err(|failure| failure.context(format!("recoverOrder[{index}]")))
        };
        let steps: Vec<PlannedStep> = order.iter().enumerate().map(plan).try_collect()?;

        let definitions = foundation.objects.iter().filter(|id| id.type_name == DEFINITIONS && !self.is_drill());
        let definitions = definitions.map(|id| id.name.clone()).collect_vec();
        // On a type that it cannot list, a Restore may hang, and block every other Restore with it.
        let is_available = |name: &String| definitions.contains(name) || served.iter().any(|of| of.name() == *name);
        let unserved = some_of(steps.iter().flat_map(PlannedStep::types).filter(|name| !is_available(name)).unique());
        if !unserved.is_empty() {
            let refusal = Reason::UnknownType.refused(format!("this cluster does not serve {unserved}"));
            return Err(refusal.hint("Install what provides them, or leave them out with excludedResources."));
        }
        let namespace = foundation.namespaces.into_iter().find(|it| it.name.as_ref() == Some(&self.source.namespace));
        Ok(CheckedSet { namespace: namespace.unwrap_or_default(), definitions, steps, manifest })
    }

    fn plan_step(
        &self,
        step: &RecoverStep,
        groups: &[StoredBackup],
        contents: &[Contents],
        types: &[ResourceType],
    ) -> Result<PlannedStep> {
        let names = groups.iter().map(|backup| backup.group.as_str()).collect_vec();
        let index = step.group_among(&names).map_err(|problem| Reason::InvalidDocument.refused(problem))?;
        let names_of = |filter| {
            Ok::<_, crate::failure::Failure>(catalog::select(types, filter)?.iter().map(|of| of.name()).collect_vec())
        };
        let filter = Filter { cluster_scoped: step.filter.cluster_scoped && !self.is_drill(), ..step.filter.clone() };
        let objects = select(&contents[index], &names_of(&step.filter)?, &filter, &self.source.namespace)?;
        if objects.is_empty() && !filter.selectors.is_empty() && !step.allow_empty {
            let empty = format!("its selector matches no object in the group '{}'", names[index]);
            return Err(Reason::NothingSelected
                .refused(empty)
                .hint("Correct it, or set allowEmpty: true on the step."));
        }
        Ok(PlannedStep {
            group: groups[index].group.clone(),
            backup: groups[index].name.clone(),
            existing: step.existing,
            status_of: step.status_of.as_ref().map(names_of).transpose()?.unwrap_or_default(),
            filter,
            objects,
        })
    }
}

/// The step that brings back all that a group holds.
fn whole(backup: &StoredBackup) -> RecoverStep {
    let filter = Filter { cluster_scoped: true, ..Filter::default() };
    RecoverStep { group: Some(backup.group.clone()), filter, ..RecoverStep::default() }
}

fn select(contents: &Contents, types: &[String], filter: &Filter, namespace: &str) -> Result<BTreeSet<ObjectId>> {
    let selectors: Result<Vec<Selector>, _> = filter.selectors.iter().cloned().map(Selector::try_from).collect();
    let selectors = selectors.map_err(|error| Reason::InvalidDocument.refused(error))?;
    let (types, no_labels): (BTreeSet<_>, _) = (types.iter().collect(), BTreeMap::new());
    let is_selected = |id: &&ObjectId| {
        let in_scope = id.name.split_once('/').map_or(filter.cluster_scoped, |(home, _)| home == namespace);
        let labels = contents.labels.get(id).unwrap_or(&no_labels);
        let matches = selectors.is_empty() || selectors.iter().any(|selector| selector.matches(labels));
        in_scope && matches && id.type_name != NAMESPACES && types.contains(&id.type_name)
    };
    Ok(contents.objects.iter().filter(is_selected).cloned().collect())
}
