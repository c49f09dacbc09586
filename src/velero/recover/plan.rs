//! Checks a whole set, and works out what each step will restore from it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use kube::Api;
use kube::api::{DynamicObject, ObjectMeta};

use super::Recover;
use super::copy::Copier;
use crate::failure::{Failure, Reason, Result, some_of};
use crate::k8s::{self, ResourceType};
use crate::s3::{Bucket, Object};
use crate::spec::{ExistingPolicy, Filter, RecoverStep, work_in};
use crate::velero::archive::ObjectId;
use crate::velero::catalog::{self, DEFINITIONS, NAMESPACES};
use crate::velero::item::{Item, LIFTS_FILTERS, Nature};
use crate::velero::location::Location;
use crate::velero::manifest::{Manifest, StoredBackup};
use crate::velero::stored::{self, Depth, MakeItem, Reading};
use crate::velero::volume_data::VolumeData;
use crate::velero::{SetChoice, Sets};

const SERVICES: &str = "services";
const BACKUPS_AT_ONCE: usize = 4;

pub struct CheckedSet {
    pub location: Location,
    pub manifest: Manifest,
    /// The set's come first, so that a name means what it meant at the capture.
    pub types: Vec<ResourceType>,
    pub foundation: Rc<Group>,
    /// As it was captured, or as the copy is to have it.
    pub namespace: ObjectMeta,
    /// The definitions that the foundation brings back.
    pub definitions: Vec<String>,
    pub groups: Vec<Rc<Group>>,
    /// The Backups of volume data, which no step names.
    pub volumes: Vec<Rc<Group>>,
    pub steps: Vec<PlannedStep>,
    /// For a recovery into another namespace.
    copier: Option<Arc<Copier>>,
}

/// What one Backup holds.
#[derive(Default)]
pub struct Group {
    pub name: String,
    pub backup: String,
    pub tarball: Option<Object>,
    /// By type, then by name.
    pub items: Vec<Rc<Item>>,
    pub data: VolumeData,
}

#[derive(Default)]
pub struct PlannedStep {
    pub group: Rc<Group>,
    pub filter: Filter,
    pub existing: Option<ExistingPolicy>,
    /// The types whose `status` is restored.
    pub status_of: Vec<String>,
    /// By type, then by name.
    pub objects: Vec<Rc<Item>>,
    /// Selected, but not to be restored.
    pub left: Vec<Rc<Item>>,
}

impl Group {
    fn new(backup: &StoredBackup, reading: Reading) -> Self {
        let Reading { tarball, items, data, .. } = reading;
        let items = items.into_iter().map(Rc::new).sorted_unstable_by(|one, other| one.id.cmp(&other.id)).collect();
        Self { name: backup.group.clone(), backup: backup.name.clone(), tarball, items, data }
    }
}

impl CheckedSet {
    pub fn selected_by_type(&self) -> BTreeMap<String, usize> {
        let selected = self.steps.iter().flat_map(|step| step.objects.iter().chain(&step.left));
        selected.map(|item| &item.id).unique().counts_by(|id| id.type_name.clone()).into_iter().collect()
    }

    /// The form in which an object is written, of which its item has the digest.
    pub fn prepared(&self, item: &Item, mut stored: DynamicObject) -> DynamicObject {
        if let (Some(copier), Some(_)) = (&self.copier, &item.isolation) {
            copier.prepare(&item.id.type_name, &mut stored);
        }
        stored
    }

    /// In the version and the scope that the object is stored in. It was selected by that scope, whatever its type says.
    fn type_of(&self, item: &Item) -> Result<ResourceType> {
        let found = self.types.iter().find(|of| of.name() == item.id.type_name);
        let found = found.ok_or_else(|| Reason::UnknownType.failed(format!("the type of {} is not known", item.id)))?;
        Ok(ResourceType {
            version: item.version.to_string(),
            namespaced: item.id.namespace().is_some(),
            ..found.clone()
        })
    }
}

impl Recover {
    pub(super) fn api_for(&self, set: &CheckedSet, item: &Item) -> Result<Api<DynamicObject>> {
        Ok(self.velero.cluster.api_of(&set.type_of(item)?, &self.destination.namespace))
    }

    /// Objects are changed as they are read, so the Services' names come from the lists beside the tarballs.
    async fn copier(&self, bucket: &Bucket, manifest: &Manifest) -> Result<Copier> {
        let holders = manifest.groups.iter().filter(|group| group.objects.contains_key(SERVICES));
        let lists = try_join_all(holders.map(|group| stored::backup_list(bucket, &group.name))).await?;
        let ids = lists.iter().flatten().flat_map(|list| list.objects(&manifest.types)).map(|(id, _)| id);
        let services = ids.filter(|id| id.type_name == SERVICES).map(|id| id.own_name().to_owned()).collect();
        let (original, copy) = (&self.source.namespace, &self.destination.namespace);
        Ok(Copier::new(original, copy, self.protection.isolate_copy, manifest.types.clone()).with_services(services))
    }

    pub(super) async fn check_set(&self, location: Location, choice: &SetChoice) -> Result<CheckedSet> {
        let (cluster, bucket) = (&self.velero.cluster, &location.bucket);
        let sets = Sets::new(bucket.clone(), &self.source);
        let (manifest, served) =
            tokio::try_join!(sets.choose(choice, &cluster.progress), k8s::discover(&cluster.client))?;
        let meter =
            cluster.progress.transfer(format_args!("checking the set '{}'", manifest.request_id), manifest.size());
        let copier = if self.is_drill() { Some(Arc::new(self.copier(bucket, &manifest).await?)) } else { None };
        let make_item: MakeItem = match copier.clone() {
            Some(copier) => Arc::new(move |id, stored, size| copier.item(id, stored, size)),
            None => Arc::new(Item::new),
        };
        let read = async |backup| {
            let reading = stored::reread(bucket, backup, Depth::Items(make_item.clone()), &meter).await?;
            Ok::<_, Failure>(Rc::new(Group::new(backup, reading)))
        };
        let mut groups: Vec<Rc<Group>> =
            stream::iter(manifest.backups()).map(read).buffered(BACKUPS_AT_ONCE).try_collect().await?;
        let foundation = groups.remove(0);
        let volumes = groups.split_off(manifest.groups.len());
        self.check_foundation(&foundation, &manifest)?;

        let types = manifest.types.iter().chain(&served).unique_by(|of| of.name()).cloned().collect_vec();
        let order = self.order(&groups.iter().map(|group| group.name.clone()).collect_vec());
        let plan = |(index, step)| {
            self.plan_step(step, &groups, &types).map_err(|it| it.context(format!("recovery step {}", index + 1)))
        };
        let steps: Vec<PlannedStep> = work_in(&order).enumerate().map(plan).try_collect()?;

        let definitions = foundation.items.iter().filter(|item| item.id.type_name == DEFINITIONS && !self.is_drill());
        let definitions = definitions.map(|item| item.id.name.clone()).collect_vec();
        // On a type that it cannot list, a Restore may hang, and block every other Restore with it.
        let is_available = |name: &String| definitions.contains(name) || served.iter().any(|of| of.name() == *name);
        let needed = steps.iter().flat_map(|step| &step.objects).map(|item| &item.id.type_name).dedup();
        let unserved = some_of(needed.unique().filter(|name| !is_available(name)));
        if !unserved.is_empty() {
            let refusal = Reason::UnknownType.refused(format!("this cluster does not serve {unserved}"));
            return Err(refusal.hint("Install what provides them, or leave them out with excludedResources."));
        }
        let is_misfiled = |item: &&Rc<Item>| {
            served.iter().any(|of| of.namespaced != item.id.namespace().is_some() && of.name() == item.id.type_name)
        };
        let kinds = steps.iter().flat_map(|step| &step.objects).dedup_by(|one, other| {
            (&one.id.type_name, one.id.namespace()) == (&other.id.type_name, other.id.namespace())
        });
        if let Some(item) = kinds.into_iter().find(is_misfiled) {
            return Err(Reason::SetDamaged.failed(format!("the scope of {} does not fit its type", item.id)));
        }
        let namespace = foundation.items.iter().find_map(|item| match &item.nature {
            Nature::Namespace(metadata) if item.id.name == self.source.namespace => Some(ObjectMeta::clone(metadata)),
            _ => None,
        });
        Ok(CheckedSet {
            namespace: namespace.unwrap_or_default(),
            location,
            manifest,
            types,
            foundation,
            definitions,
            groups,
            volumes,
            steps,
            copier,
        })
    }

    /// Velero restores every Namespace and definition that it holds, so it may hold only those that the groups need.
    fn check_foundation(&self, foundation: &Group, manifest: &Manifest) -> Result<()> {
        let is_foreign = |id: &&ObjectId| match id.type_name.as_str() {
            NAMESPACES => id.name != self.source.namespace,
            DEFINITIONS => manifest.groups.iter().all(|group| !group.objects.contains_key(&id.name)),
            _ => false,
        };
        match some_of(foundation.items.iter().map(|item| &item.id).filter(is_foreign)) {
            foreign if foreign.is_empty() => Ok(()),
            foreign => Err(Reason::SetDamaged
                .failed(format!("the Backup {} holds what no capture puts there: {foreign}", foundation.backup))),
        }
    }

    fn plan_step(&self, step: &RecoverStep, groups: &[Rc<Group>], types: &[ResourceType]) -> Result<PlannedStep> {
        let names = groups.iter().map(|group| group.name.as_str()).collect_vec();
        let group = &groups[step.group_among(&names).map_err(|problem| Reason::InvalidDocument.refused(problem))?];
        let names_of =
            |filter| Ok::<_, Failure>(catalog::select(types, filter)?.iter().map(|of| of.name()).collect_vec());
        let filter = Filter { cluster_scoped: step.filter.cluster_scoped && !self.is_drill(), ..step.filter.clone() };
        let selected_types = BTreeSet::from_iter(names_of(&step.filter)?);
        let is_selected = |item: &&Rc<Item>| {
            let in_scope = item.id.namespace().map_or(filter.cluster_scoped, |home| home == self.source.namespace);
            let is_of_type = item.id.type_name != NAMESPACES && selected_types.contains(&item.id.type_name);
            in_scope && is_of_type && item.labels.matches_any(&filter.selectors)
        };
        let objects = group.items.iter().filter(is_selected).cloned().collect_vec();
        if objects.is_empty() && !filter.selectors.is_empty() && !step.allow_empty {
            let empty = Reason::NothingSelected
                .refused(format!("its selector matches no object in the group '{}'", group.name));
            return Err(empty.hint("Correct it, or set allowEmpty: true on the step."));
        }
        if let Some(item) = objects.iter().find(|item| item.lifts_filters && !filter.cluster_scoped) {
            let wider = format!(
                "{} has the annotation {LIFTS_FILTERS}, by which Velero would write outside the namespace",
                item.id
            );
            return Err(Reason::SetDamaged
                .refused(wider)
                .hint("Leave it out of the step, or set includeClusterResources: true there."));
        }
        let status_of = step.status_of.as_ref().map(names_of).transpose()?.unwrap_or_default();
        Ok(PlannedStep { group: group.clone(), existing: step.existing, status_of, filter, objects, left: Vec::new() })
    }
}
