//! `capture`: one verified Backup for each group, in order, then the foundation, then the manifest.

mod descent;
mod foundation;
mod incomplete;
mod live;
mod preview;
mod retention;
mod take;
mod volumes;

use std::collections::BTreeMap;

use futures::future::try_join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use self::descent::{Descent, descent};
use self::live::Selection;
use self::volumes::{Lack, VolumeBackup};
use super::hooks::{HasHooks, HookState, Hooks};
use super::location::Location;
use super::manifest::StoredBackup;
use super::{Application, Manifest, Sets, Velero, catalog, recover, stored};
use crate::engine::{Journal, Operation, Plan, Request, Step, Summary};
use crate::failure::{Reason, Result, some_of};
use crate::history::Lineage;
use crate::k8s::{self, ResourceType};
use crate::spec::{CaptureGroup, Entry, Protection, work_in};
use crate::{names, s3};

pub const OPERATION: &str = "capture";
/// They tell how volumes can be copied. The first release's roles lack them, and a capture does what it can without.
const OPTIONAL_READS: [&str; 4] = ["pods", "persistentvolumes", "volumesnapshotclasses", "volumereplicationgroups"];

pub struct Capture {
    velero: Velero,
    application: Application,
    order: Vec<Entry<CaptureGroup>>,
    groups: Vec<CaptureGroup>,
    protection: Protection,
    request: Request,
    location: OnceCell<Location>,
}

/// What one Backup before the foundation is of.
#[derive(Clone)]
enum Part {
    /// By its index among the groups.
    Group(usize),
    Volumes(VolumeBackup),
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choices {
    nonce: String,
    location: String,
    namespace_uid: String,
    /// Only in records of the first release, which have no `lineage`.
    recovered_from: Vec<String>,
    lineage: Option<Lineage>,
    #[serde(default)]
    is_partly_recovered: bool,
    types: Vec<ResourceType>,
    /// By the index of the part, with the foundation last: how many Backups have been rejected.
    attempts: BTreeMap<usize, u32>,
    taken: BTreeMap<usize, StoredBackup>,
    /// The PVCs that each of those has failed to copy.
    #[serde(default)]
    lacks: BTreeMap<usize, BTreeMap<String, Lack>>,
    /// Of an incomplete set that has outlived its record. All that is left to do is to say so again.
    #[serde(default)]
    committed_before: Option<Summary>,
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
    fn accept(&mut self, index: usize, accepted: take::Accepted, now: Timestamp) {
        self.taken.insert(index, accepted.backup);
        self.lacks.insert(index, accepted.lacks);
        for (pvc, bytes) in accepted.file_bytes {
            self.preview.volumes.contents.entry(pvc).and_modify(|contents| contents.bytes = Some(bytes));
        }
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

    /// The document's order, with the Backups of volumes in their places.
    fn parts(&self, choices: &Choices) -> Vec<Entry<Part>> {
        let volumes_at = |at| {
            let here = choices.preview.volumes.backups.iter().filter(move |backup| backup.at == at);
            here.map(|backup| Entry::Work(Part::Volumes(backup.clone())))
        };
        let mut parts = volumes_at(0).collect_vec();
        for (index, entry) in self.order.iter().enumerate() {
            parts.push(match entry {
                Entry::Work(_) => Entry::Work(Part::Group(work_in(&self.order[..index]).count())),
                Entry::Hook(hook) => Entry::Hook(hook.clone()),
                Entry::Undo(name) => Entry::Undo(name.clone()),
            });
            parts.extend(volumes_at(index + 1));
        }
        parts
    }

    fn index_of_foundation(&self, choices: &Choices) -> usize {
        self.groups.len() + choices.preview.volumes.backups.len()
    }

    async fn take_group(&self, journal: &Journal<Choices>, index: usize, group_index: usize) -> Result<()> {
        let (choices, group) = (journal.choices(), &self.groups[group_index]);
        let volumes = Some(&group.volumes).filter(|_| !choices.preview.skips_volumes.contains(&group_index));
        let subject = take::Subject::Group { selection: self.selection(group, &choices.types)?, volumes };
        self.take(journal, index, group, &subject).await
    }

    fn manifest(&self, choices: &Choices) -> Option<Manifest> {
        let mut groups = Vec::new();
        let mut volumes = Vec::new();
        for (index, part) in work_in(&self.parts(choices)).enumerate() {
            let backups = if matches!(part, Part::Group(_)) { &mut groups } else { &mut volumes };
            backups.push(choices.taken.get(&index)?.clone());
        }
        Some(Manifest {
            format: s3::Format,
            request_id: self.request.id.clone(),
            meaning: self.request.meaning.clone(),
            namespace: self.application.namespace.clone(),
            name: self.application.name.clone(),
            namespace_uid: choices.namespace_uid.clone(),
            recovered_from: choices.recovered_from.clone(),
            lineage: choices.lineage.clone(),
            incomplete: self.incomplete(choices).into_keys().map(str::to_owned).collect(),
            pvcs: choices.pvcs(),
            is_partly_recovered: choices.is_partly_recovered,
            time: choices.time?,
            foundation: choices.taken.get(&self.index_of_foundation(choices))?.clone(),
            groups,
            volumes,
            types: choices.types.clone(),
        })
    }

    /// For a request whose incomplete set is there, and whose record is not.
    fn choices_after(&self, set: &Manifest, location: &Location) -> Choices {
        let lack = Lack { group: String::new(), why: "it could not be copied at the time".into() };
        let mut choices = Choices {
            location: location.name.clone(),
            namespace_uid: set.namespace_uid.clone(),
            lineage: Some(set.lineage()),
            committed_before: Some(set.summary().fact("incomplete", &set.incomplete)),
            ..Choices::default()
        };
        choices.preview.volumes.uncopied = set.incomplete.iter().map(|pvc| (pvc.clone(), lack.clone())).collect();
        choices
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
        found.map_err(|failure| {
            if failure.reason == Reason::SetDamaged { failure.hint(start_anew).for_good() } else { failure }
        })?;
        if self.namespace_uid().await? != choices.namespace_uid {
            return Err(Reason::TargetChanged
                .failed("the namespace has been replaced since this request began")
                .hint(start_anew)
                .for_good());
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
        let home = Some(self.velero.namespace.as_str());
        let mut own = ["records", "location", "capture"].map(|role| k8s::rights_of(role, home)).concat();
        own.extend(k8s::rights_of("capture-cluster", None));
        own.retain(|right| !OPTIONAL_READS.contains(&right.resource.as_str()));
        cluster.require_rights([own, rights, self.hooks().rights(&self.order)].concat()).await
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
            return Ok(match set.incomplete.is_empty() {
                true => Plan::DoneBefore(set.summary()),
                false => Plan::Run(self.choices_after(&set, &location)),
            });
        }
        if location.read_only {
            let read_only =
                Reason::LocationUnusable.refused(format!("the storage location {} is ReadOnly", location.name));
            return Err(read_only.hint("Name another with --storage-location."));
        }
        let namespace_uid = self.namespace_uid().await?;
        self.hooks().check(&self.order, &types)?;
        let (preview, history, recoveries, ()) = tokio::try_join!(
            self.preview(&types),
            sets.manifests(),
            recover::recoveries_into(&self.velero, &self.application.namespace, &namespace_uid),
            self.velero.require_available(&location.name),
        )?;
        self.note_lacks(&preview.volumes.uncopied);
        let Descent { lineage, is_partly_recovered } =
            descent(history.metadata(), &namespace_uid, &preview.volumes.contents, &recoveries);
        let choices = Choices {
            nonce: names::random(),
            location: location.name.clone(),
            lineage: Some(lineage),
            is_partly_recovered,
            namespace_uid,
            types,
            preview,
            ..Choices::default()
        };
        self.location.set(location).ok();
        Ok(Plan::Run(choices))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Choices>) -> Vec<Step<'a>> {
        let choices = journal.choices();
        let check = match some_of(self.incomplete(&choices).keys()) {
            pvcs if pvcs.is_empty() => "see that the set holds the data of its PVCs".to_owned(),
            pvcs => format!("fail, because the set lacks the data of the PVCs {pvcs}"),
        };
        let check = Step::new("CheckVolumes", check, async || self.check_volumes(&journal.choices()));
        if choices.committed_before.is_some() {
            return vec![check];
        }
        let mut steps = self.hooks().steps(&self.parts(&choices), journal, |index, part| match part.clone() {
            Part::Group(group) => {
                let name = &self.groups[group].name;
                let summary = format!("back up the group '{name}', and verify it in S3");
                vec![Step::new(format!("Backup--{name}"), summary, async move || {
                    self.take_group(journal, index, group).await
                })]
            }
            Part::Volumes(planned) => {
                let id = format!("BackupVolumes--{}", planned.group);
                let summary = format!("back up the PVCs {}, and verify that in S3", some_of(planned.pvcs.keys()));
                vec![Step::new(id, summary, async move || self.take_volumes(journal, index, &planned).await)]
            }
        });
        let foundation = "back up the Namespace and the definitions that the groups need";
        let prune = format!("delete what is no longer to be kept ({}), and failed captures", self.protection.keep);
        steps.extend([
            Step::new("BackupFoundation", foundation, async || self.take_foundation(journal).await),
            Step::new("Commit", "write the set's manifest", async || self.commit(journal).await),
            Step::new("Prune", prune, async || self.prune(journal).await),
        ]);
        let volumes = &choices.preview.volumes;
        steps.extend((!volumes.backups.is_empty() || !volumes.uncopied.is_empty()).then_some(check));
        steps
    }

    fn summary(&self, choices: &Choices) -> Summary {
        if let Some(summary) = &choices.committed_before {
            return summary.clone();
        }
        let begun = || Summary::new(format!("set '{}' of {}", self.request.id, self.application.target()));
        let summary = self.manifest(choices).map_or_else(begun, |manifest| manifest.summary());
        choices.preview.add_to(summary).fact("incomplete", self.incomplete(choices).into_keys().collect_vec())
    }

    async fn tidy_up_after_others(&self) -> Result<()> {
        self.hooks().tidy_up_after_others(&self.protection, &self.request).await
    }

    async fn wind_down(&self, journal: &Journal<Choices>) -> Result<()> {
        self.hooks().wind_down(&self.order, journal).await
    }
}
