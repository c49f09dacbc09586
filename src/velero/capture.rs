//! `capture`: one verified Backup for each group, in order, then the foundation, then the manifest.

mod live;
mod preview;
mod retention;
mod take;

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use self::live::Selection;
use super::archive::ObjectId;
use super::hooks::{HasHooks, HookState, Hooks};
use super::location::Location;
use super::manifest::StoredBackup;
use super::{Application, Manifest, Sets, Velero, catalog, stored};
use crate::engine::{Journal, Operation, Plan, Request, Step, Summary};
use crate::failure::{Failure, Reason, Result};
use crate::history::Lineage;
use crate::k8s::{self, ResourceType};
use crate::spec::{CaptureGroup, Entry, Protection, work_in};
use crate::{names, s3};

pub const OPERATION: &str = "capture";

pub struct Capture {
    velero: Velero,
    application: Application,
    order: Vec<Entry<CaptureGroup>>,
    groups: Vec<CaptureGroup>,
    protection: Protection,
    request: Request,
    location: OnceCell<Location>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choices {
    nonce: String,
    location: String,
    namespace_uid: String,
    /// Only in records of the first release, which have no `lineage`.
    recovered_from: Vec<String>,
    lineage: Option<Lineage>,
    types: Vec<ResourceType>,
    /// By the index of the group, with the foundation last: how many Backups have been rejected.
    attempts: BTreeMap<usize, u32>,
    taken: BTreeMap<usize, StoredBackup>,
    time: Option<Timestamp>,
    hooks: HookState,
    preview: preview::Preview,
    expired: Option<Vec<retention::Expired>>,
}

impl HasHooks for Choices {
    fn hooks(&self) -> &HookState {
        &self.hooks
    }

    fn hooks_mut(&mut self) -> &mut HookState {
        &mut self.hooks
    }

    fn types(&self) -> &[ResourceType] {
        &self.types
    }

    /// Groups that were taken under one freeze do not belong with those under the next. Nor does one that was begun.
    fn forget_from(&mut self, group: usize) {
        let last = self.taken.split_off(&group).into_keys().next_back().map_or(group, |taken| taken + 1);
        (group..=last).for_each(|index| *self.attempts.entry(index).or_default() += 1);
    }
}

impl Choices {
    fn accept(&mut self, index: usize, backup: StoredBackup, now: Timestamp) {
        self.taken.insert(index, backup);
        self.time = Some(now);
    }
}

impl Capture {
    pub fn new(velero: Velero, application: Application, protection: Protection, id: String) -> Self {
        let order = protection.full_capture_order();
        let request = super::request(OPERATION, id, &application, &(&order, &velero.location));
        Self {
            velero,
            application,
            groups: work_in(&order).cloned().collect(),
            order,
            protection,
            request,
            location: OnceCell::new(),
        }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    async fn location(&self, choices: &Choices) -> Result<&Location> {
        self.location.get_or_try_init(|| self.velero.chosen_location(&choices.location)).await
    }

    async fn namespace_uid(&self) -> Result<String> {
        let name = &self.application.namespace;
        let namespace = self.velero.cluster.global_api::<Namespace>().get_metadata_opt(name).await?;
        let Some(namespace) = namespace.filter(|namespace| namespace.metadata.deletion_timestamp.is_none()) else {
            let missing = Reason::NotFound.failed(format!("the namespace {name} does not exist, or is being deleted"));
            return Err(missing.hint("Correct the document's metadata.namespace, or --namespace."));
        };
        if namespace.labels().get(k8s::EXCLUDE_FROM_BACKUP).is_some_and(|value| value == "true") {
            let excluded = format!("the namespace {name} has the label {}", k8s::EXCLUDE_FROM_BACKUP);
            return Err(Reason::NothingSelected.failed(excluded).hint("Remove the label: Velero will not back it up."));
        }
        Ok(k8s::uid_of(&namespace))
    }

    fn selection<'a>(&'a self, group: &'a CaptureGroup, types: &'a [ResourceType]) -> Result<Selection<'a>> {
        let types = catalog::select(types, &group.filter)
            .map_err(|failure| failure.context(format!("group '{}'", group.name)))?;
        Ok(Selection { namespace: &self.application.namespace, types, filter: &group.filter })
    }

    fn hooks(&self) -> Hooks<'_> {
        Hooks { velero: &self.velero, application: &self.application }
    }

    async fn take_group(&self, journal: &Journal<Choices>, index: usize) -> Result<()> {
        let (choices, group) = (journal.choices(), &self.groups[index]);
        let volumes = Some(&group.volumes).filter(|_| !choices.preview.skips_volumes.contains(&index));
        let subject = take::Subject::Group { selection: self.selection(group, &choices.types)?, volumes };
        self.take(journal, index, group, &subject).await
    }

    /// Taken last, when it is known which custom types the groups hold, and restored first.
    async fn take_foundation(&self, journal: &Journal<Choices>) -> Result<()> {
        let choices = journal.choices();
        let definitions = self.velero.cluster.global_api::<CustomResourceDefinition>();
        // What only Velero's plugins add to a group, such as a claim's snapshot, may have no object left by now.
        let selected = self.groups.iter().flat_map(|group| catalog::select(&choices.types, &group.filter)).flatten();
        let selected: BTreeSet<String> = selected.filter(|of| !of.group.is_empty()).map(ResourceType::name).collect();
        let held = choices.taken.values().flat_map(|backup| backup.objects.keys());
        let held = held.filter(|name| selected.contains(*name)).unique();
        let found = try_join_all(held.map(|name| definitions.get_metadata_opt(name))).await?;
        let custom = found.iter().flatten().map(ResourceExt::name_any).collect_vec();
        let needed = custom.iter().map(|name| ObjectId::new(catalog::DEFINITIONS, None, name));
        let needed = needed.chain([ObjectId::new(catalog::NAMESPACES, None, &self.application.namespace)]).collect();
        let group = CaptureGroup { name: "foundation".into(), ..CaptureGroup::default() };
        let samples = self.samples(&choices, &custom).await?;
        self.take(journal, self.groups.len(), &group, &take::Subject::Foundation { custom, needed, samples }).await
    }

    /// Selectors that spare the foundation most objects of these types: the labels of one object of each.
    ///
    /// Velero lists every type for every selector, so they pay only for few types with many objects.
    async fn samples(&self, choices: &Choices, custom: &[String]) -> Result<Vec<LabelSelector>> {
        let held = choices.taken.values().flat_map(|backup| &backup.objects).filter(|(name, _)| custom.contains(name));
        let is_first_attempt = !choices.attempts.contains_key(&self.groups.len());
        if !is_first_attempt || held.map(|(_, count)| count).sum::<usize>() < 50 * custom.len().pow(2) {
            return Ok(Vec::new());
        }
        let one = ListParams::default().labels(&format!("{}!=true", k8s::EXCLUDE_FROM_BACKUP)).limit(1);
        let sample = async |of| {
            let listed = self.velero.cluster.api_of(of, &self.application.namespace).list_metadata(&one).await?;
            let labels = listed.into_iter().next().and_then(|object| object.metadata.labels);
            Ok::<_, Failure>(labels.map(|labels| LabelSelector { match_labels: Some(labels), match_expressions: None }))
        };
        let samples = try_join_all(choices.types.iter().filter(|of| custom.contains(&of.name())).map(sample)).await?;
        Ok(samples.into_iter().collect::<Option<_>>().unwrap_or_default())
    }

    fn manifest(&self, choices: &Choices) -> Option<Manifest> {
        Some(Manifest {
            format: s3::Format,
            request_id: self.request.id.clone(),
            meaning: self.request.meaning.clone(),
            namespace: self.application.namespace.clone(),
            name: self.application.name.clone(),
            namespace_uid: choices.namespace_uid.clone(),
            recovered_from: choices.recovered_from.clone(),
            lineage: choices.lineage.clone(),
            incomplete: Vec::new(),
            time: choices.time?,
            foundation: choices.taken.get(&self.groups.len())?.clone(),
            groups: (0..self.groups.len()).map(|index| choices.taken.get(&index).cloned()).collect::<Option<_>>()?,
            volumes: Vec::new(),
            types: choices.types.clone(),
        })
    }

    /// The one write that makes the set exist. Before it, a crash leaves only Backups that nothing refers to.
    async fn commit(&self, journal: &Journal<Choices>) -> Result<()> {
        let choices = journal.choices();
        let manifest =
            self.manifest(&choices).ok_or_else(|| Reason::UnreadableData.failed("the record lacks a Backup"))?;
        let bucket = &self.location(&choices).await?.bucket;
        // A request may be resumed long after its first Backups were verified.
        let start_anew = "These Backups no longer make a set. Capture again with a new request id.";
        let found = try_join_all(manifest.backups().map(|backup| stored::find(bucket, backup))).await;
        found
            .map_err(|failure| if failure.reason == Reason::SetDamaged { failure.hint(start_anew) } else { failure })?;
        if self.namespace_uid().await? != choices.namespace_uid {
            return Err(Reason::TargetChanged
                .failed("the namespace has been replaced since this request began")
                .hint(start_anew));
        }
        Sets::new(bucket.clone(), &self.application).commit(&manifest).await
    }
}

impl Operation for Capture {
    type Choices = Choices;

    async fn check_rights(&self) -> Result<()> {
        let (cluster, namespace) = (&self.velero.cluster, self.application.namespace.as_str());
        let is_cluster_wide = self.groups.iter().any(|group| group.filter.cluster_scoped);
        let mut rights = k8s::rights_of("capture-target", Some(namespace).filter(|_| !is_cluster_wide));
        // If a Recipe had to be read, it has been.
        rights.retain(|right| right.resource != "recipes");
        // The shipped role lists every type, but the groups' own types will do.
        if let Some(all) = rights.iter().position(|right| right.resource == "*").map(|index| rights.remove(index))
            && !cluster.has_right(&all).await?
        {
            let types = k8s::discover(&cluster.client).await?;
            let selected = self.groups.iter().flat_map(|group| catalog::select(&types, &group.filter)).flatten();
            rights.extend(selected.map(|of| k8s::Right {
                namespace: of.namespaced.then(|| namespace.to_owned()),
                group: of.group.clone(),
                resource: of.plural.clone(),
                ..all.clone()
            }));
        }
        self.velero
            .require_rights(
                "capture",
                [rights, k8s::rights_of("capture-cluster", None), self.hooks().rights(&self.order)].concat(),
            )
            .await
    }

    async fn plan(&self) -> Result<Plan<Choices>> {
        let cluster = &self.velero.cluster;
        let names = self.groups.iter().map(|group| group.name.as_str()).collect_vec();
        if let Some(problem) = work_in(&self.protection.recover_order).find_map(|step| step.group_among(&names).err()) {
            let useless = Reason::InvalidDocument.refused(format!("recoverOrder could not use this set: {problem}"));
            return Err(useless.hint("Add the captureOrder that it refers to."));
        }
        let (location, types) = tokio::try_join!(self.velero.find_location(), k8s::discover(&cluster.client))?;
        let sets = Sets::new(location.bucket.clone(), &self.application);
        if let Some(set) = sets.get(&self.request.id).await? {
            self.request.check_meaning(&set.meaning)?;
            return Ok(Plan::DoneBefore(set.summary()));
        }
        if location.read_only {
            let read_only =
                Reason::LocationUnusable.refused(format!("the storage location {} is ReadOnly", location.name));
            return Err(read_only.hint("Name another with --storage-location."));
        }
        let namespace_uid = self.namespace_uid().await?;
        self.hooks().check(&self.order, &types)?;
        let (preview, lineage, ()) = tokio::try_join!(
            self.preview(&types),
            self.lineage(&sets, &namespace_uid),
            self.velero.require_available(&location.name),
        )?;
        let choices = Choices {
            nonce: names::random(),
            location: location.name.clone(),
            recovered_from: Vec::new(),
            lineage: Some(lineage),
            namespace_uid,
            types,
            attempts: BTreeMap::new(),
            taken: BTreeMap::new(),
            time: None,
            hooks: HookState::default(),
            preview,
            expired: None,
        };
        self.location.set(location).ok();
        Ok(Plan::Run(choices))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Choices>) -> Vec<Step<'a>> {
        let mut steps = self.hooks().steps(&self.order, journal, |index, CaptureGroup { name, .. }| {
            let summary = format!("back up the group '{name}', and verify it in S3");
            vec![Step::new(format!("Backup--{name}"), summary, async move || self.take_group(journal, index).await)]
        });
        let foundation = "back up the Namespace and the definitions that the groups need";
        let prune = format!("delete what is no longer to be kept ({}), and failed captures", self.protection.keep);
        steps.extend([
            Step::new("BackupFoundation", foundation, async || self.take_foundation(journal).await),
            Step::new("Commit", "write the set's manifest", async || self.commit(journal).await),
            Step::new("Prune", prune, async || self.prune(journal).await),
        ]);
        steps
    }

    fn summary(&self, choices: &Choices) -> Summary {
        let begun = || Summary::new(format!("set '{}' of {}", self.request.id, self.application.target()));
        choices.preview.add_to(self.manifest(choices).map_or_else(begun, |manifest| manifest.summary()))
    }

    async fn tidy_up_after_others(&self) -> Result<()> {
        self.hooks().tidy_up_after_others(&self.protection, &self.request).await
    }

    async fn wind_down(&self, journal: &Journal<Choices>) -> Result<()> {
        self.hooks().wind_down(&self.order, journal).await
    }
}
