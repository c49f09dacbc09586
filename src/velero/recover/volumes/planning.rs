//! Where each PVC's data is to come from. What would lose data, or overwrite it, is refused before the first write.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use kube::api::ListParams;

use super::ahead::{Round, Task};
use super::standing::{Evidence, Standing, standing};
use super::{VolumePlan, filler};
use crate::engine::Phase;
use crate::failure::{Reason, Result, some_of};
use crate::k8s;
use crate::velero::archive::ObjectId;
use crate::velero::catalog::{CLAIMS, PODS};
use crate::velero::item::{Claim, HOLDS_DATA, Item, Nature};
use crate::velero::recover::plan::{CheckedSet, Group};
use crate::velero::recover::{Choices, OPERATION, Recover, history, left};
use crate::velero::volume_data::ramen;

pub const CLASSES: &str = "storageclasses.storage.k8s.io";

/// A PVC that this recovery is to bring back.
struct Wanted<'a> {
    item: &'a Rc<Item>,
    claim: &'a Claim,
    group: &'a Group,
    /// The first step that selects it. One that only a volume group or `pvcSelector` selects has none.
    step: Option<usize>,
}

impl<'a> Wanted<'a> {
    fn new(item: &'a Rc<Item>, group: &'a Group, step: Option<usize>) -> Option<Self> {
        let Nature::Claim(claim) = &item.nature else { return None };
        Some(Self { item, claim, group, step })
    }

    fn name(&self) -> &'a str {
        self.item.id.own_name()
    }
}

/// The PVCs that stand in the way.
#[derive(Default)]
struct Obstacles {
    /// Nothing has their data.
    empty: Vec<String>,
    /// Someone has made them anew, and the set has their data.
    foreign: Vec<String>,
}

impl Group {
    fn has(&self, type_name: &str, name: &str) -> bool {
        self.items.iter().any(|item| item.id.type_name == type_name && item.id.own_name() == name)
    }

    /// The pod through which Velero can put the PVC's files back.
    pub(super) fn carrier_of(&self, pvc: &str) -> Option<&Rc<Item>> {
        let pods = self.data.pods_with_files_of(pvc).collect_vec();
        pods.first()?;
        self.items.iter().find(|item| item.id.type_name == PODS && pods.contains(&item.id.own_name()))
    }
}

impl CheckedSet {
    pub(super) fn all_backups(&self) -> impl Iterator<Item = &Rc<Group>> {
        self.groups.iter().chain(&self.volumes)
    }

    fn with_snapshot_of(&self, pvc: &str) -> Option<&Rc<Group>> {
        self.all_backups().find(|group| group.data.has_snapshot_of(pvc) && group.has(CLAIMS, pvc))
    }

    fn with_files_of(&self, pvc: &str) -> Option<&Rc<Group>> {
        self.all_backups().find(|group| group.carrier_of(pvc).is_some())
    }

    fn with_data_of(&self, pvc: &str) -> Option<&Rc<Group>> {
        self.with_snapshot_of(pvc).or_else(|| self.with_files_of(pvc))
    }

    /// Whether a step restores the pod that fills this claim: not before the claim, and before any rival for it.
    fn fills(&self, wanted: &Wanted) -> bool {
        self.steps.iter().enumerate().skip(wanted.step.unwrap_or(usize::MAX)).any(|(index, step)| {
            let pods = step.group.data.pods_with_files_of(wanted.name()).collect_vec();
            let is_filler = |item: &&Rc<Item>| item.id.type_name == PODS && pods.contains(&item.id.own_name());
            let has_rival = |pod: &Item| {
                left::makers(pod)
                    .any(|maker| self.steps[..index].iter().flat_map(|step| &step.objects).any(|item| item.id == maker))
            };
            // Any other pod that mounts it would start before it is filled. A ReplicaSet stands for its Deployment.
            let is_shared = |pod: &Item| {
                let so_far = self.steps[..=index].iter().flat_map(|step| step.objects.iter().chain(&step.left));
                let mut users = so_far.filter(|item| item.pvcs.iter().any(|pvc| pvc == wanted.name()));
                users.any(|user| {
                    let is_its_own = user.id == pod.id || left::makers(pod).any(|maker| maker == user.id);
                    !is_its_own && user.id.type_name != left::REPLICA_SETS
                })
            };
            step.objects.iter().filter(is_filler).any(|pod| !has_rival(pod) && !is_shared(pod))
        })
    }

    /// The step that restores this cluster-scoped object.
    fn step_with(&self, type_name: &str, name: &str) -> Option<usize> {
        let id = ObjectId::new(type_name, None, name);
        self.steps.iter().position(|step| step.objects.iter().any(|item| item.id == id))
    }
}

impl Recover {
    /// It also sets aside what is not to be restored, since that depends on which claims exist.
    pub(in crate::velero::recover) async fn plan_volumes(
        &self,
        set: &mut CheckedSet,
        has_namespace: bool,
    ) -> Result<VolumePlan> {
        let mut plan = VolumePlan { ramens: Some(BTreeSet::new()), ..VolumePlan::default() };
        let has_pvcs = set.all_backups().any(|group| {
            !group.data.pod_volumes.is_empty() || group.items.iter().any(|item| item.id.type_name == CLAIMS)
        });
        let mut live = BTreeMap::new();
        if has_pvcs && has_namespace {
            live = self.standings(set).await?;
            plan.has_old_fillers = !self.fillers().await?.is_empty();
            let mut ramens = ramen::protected_pvcs(&self.velero.cluster, &self.destination.namespace).await?;
            // If one is gone in spite of Ramen, and the set has its data, it is ours to restore.
            ramens.retain(|pvc| live.contains_key(pvc) || set.with_data_of(pvc).is_none());
            plan.ramens = Some(ramens);
        }
        self.spare_pods(set, &mut plan, &live, has_namespace).await?;

        let mut obstacles = Obstacles::default();
        let mut rounds = BTreeMap::new();
        let mut kept = Vec::new();
        for wanted in self.wanted(set, &plan) {
            let standing = live.get(wanted.name()).copied();
            if standing == Some(Standing::Kept) && set.with_data_of(wanted.name()).is_some() {
                kept.push(wanted.name());
            }
            let tasks = self.plan_pvc(set, &wanted, standing, &mut plan, &mut obstacles).await?;
            for (task, backup, name) in tasks {
                rounds.entry((task, backup)).or_insert_with(BTreeSet::new).insert(name);
            }
        }
        plan.ahead = rounds.into_iter().map(|((task, backup), names)| Round { task, backup, names }).collect();
        plan.with_data = plan.unfilled.clone();
        self.check_obstacles(obstacles)?;
        if !kept.is_empty() {
            self.velero.cluster.progress.note(format_args!(
                "the PVCs {} exist and keep what is in them; delete them first to get the set's data",
                some_of(kept)
            ));
        }
        if has_namespace {
            self.require_unused(plan.with_data.iter().filter(|pvc| set.with_snapshot_of(pvc).is_none()).collect())
                .await?;
        }
        Ok(plan)
    }

    /// Of the live PVCs.
    async fn standings(&self, set: &CheckedSet) -> Result<BTreeMap<String, Standing>> {
        let (velero, target) = (&self.velero, &self.request.target);
        let namespace_uid = self.namespace_uid().await?;
        let held = history::unfilled(velero, target, namespace_uid.clone()).await?;
        // A drill holds nothing, and nor does a recovery that has been released.
        let mut unfilled = BTreeSet::new();
        for record in k8s::records_of(&velero.cluster, &velero.namespace, target, Some(OPERATION)).await? {
            let choices: Choices = k8s::from_json("a recovery's record", &record.choices)?;
            if record.phase != Phase::Succeeded && choices.namespace_uid == namespace_uid {
                unfilled.extend(choices.volumes.unfilled);
            }
        }

        let captured: BTreeMap<&str, &Claim> = set
            .all_backups()
            .flat_map(|group| group.items.iter().filter_map(|item| Wanted::new(item, group, None)))
            .map(|pvc| (pvc.name(), pvc.claim))
            .collect();
        let mut standings = BTreeMap::new();
        for pvc in self.pvcs().list(&ListParams::default()).await? {
            let name = pvc.name_any();
            if pvc.metadata.deletion_timestamp.is_some() {
                continue;
            }
            let Some(claim) = captured.get(name.as_str()) else {
                standings.insert(name, Standing::Kept);
                continue;
            };
            let sources = set.with_data_of(&name).map_or_else(|| set.all_backups().collect(), |group| vec![group]);
            let evidence = Evidence {
                captured_uid: &claim.uid,
                has_captured_volume: self.has_captured_volume(set, &pvc, claim).await?,
                backups: sources.iter().map(|group| group.backup.as_str()).collect(),
                is_unfilled: unfilled.contains(&name),
                is_held: held.contains(&name),
            };
            standings.insert(name, standing(&pvc, &evidence));
        }
        Ok(standings)
    }

    async fn has_captured_volume(&self, set: &CheckedSet, live: &PersistentVolumeClaim, claim: &Claim) -> Result<bool> {
        let volume = live.spec.as_ref().and_then(|spec| spec.volume_name.as_ref());
        let is_in_doubt = volume == claim.volume.as_ref() && k8s::uid_of(live) != claim.uid;
        let Some(volume) = volume.filter(|_| is_in_doubt) else { return Ok(false) };
        let found = self.velero.cluster.global_api::<PersistentVolume>().get_opt(volume).await?;
        Ok(found.is_some_and(|found| is_older_than(set, &found)))
    }

    /// Velero fills the volumes of each pod that it creates, so a pod is left out if one of them has data by then.
    async fn spare_pods(
        &self,
        set: &mut CheckedSet,
        plan: &mut VolumePlan,
        live: &BTreeMap<String, Standing>,
        has_namespace: bool,
    ) -> Result<()> {
        let has_data = |pvc: &str| matches!(live.get(pvc), Some(Standing::Kept | Standing::Foreign));
        let over_live =
            set.groups.iter().flat_map(|group| group.data.copies()).filter(|(_, pvc)| pvc.is_some_and(has_data));
        plan.spared = over_live.map(|(pod, _)| pod.to_owned()).collect();
        if !plan.spared.is_empty() {
            self.velero.cluster.progress.note(format_args!(
                "the claims of the pods {} exist, so neither those pods nor their files are restored",
                some_of(&plan.spared)
            ));
        }
        // A controller that is there already would adopt the pod, and might delete it while it is being filled.
        for group in set.groups.iter().filter(|_| has_namespace) {
            for pod in group.items.iter().filter(|item| group.carries_data(item)) {
                if !plan.spared.contains(pod.id.own_name()) && self.has_live_maker(set, pod).await? {
                    plan.spared.insert(pod.id.own_name().to_owned());
                }
            }
        }
        // What no step fills is filled ahead of them all, and a pod that its controller makes again must not refill it.
        loop {
            self.set_aside(set, plan);
            let wanted = self.wanted(set, plan);
            let ahead = wanted.iter().filter(|pvc| !set.fills(pvc));
            let carriers = ahead.flat_map(|pvc| set.groups.iter().filter_map(|group| group.carrier_of(pvc.name())));
            let before = plan.spared.len();
            plan.spared
                .extend(carriers.filter(|pod| left::maker(pod).is_some()).map(|pod| pod.id.own_name().to_owned()));
            if plan.spared.len() == before {
                return Ok(());
            }
        }
    }

    async fn has_live_maker(&self, set: &CheckedSet, pod: &Item) -> Result<bool> {
        for maker in left::makers(pod) {
            let Some(of) = set.types.iter().find(|of| of.name() == maker.type_name) else { continue };
            let api = self.velero.cluster.api_of(of, &self.destination.namespace);
            if api.get_metadata_opt(maker.own_name()).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Those that a step selects, and those that a volume group or `pvcSelector` has brought into the set.
    fn wanted<'a>(&self, set: &'a CheckedSet, plan: &VolumePlan) -> Vec<Wanted<'a>> {
        let steps = set.steps.iter().enumerate();
        let selected = steps.flat_map(|(index, step)| {
            step.objects.iter().filter_map(move |item| Wanted::new(item, &step.group, Some(index)))
        });
        let is_selected_as_volume = |pvc: &Wanted| {
            let is_in_a_group = || set.groups.iter().any(|group| group.has(CLAIMS, pvc.name()));
            self.protection.ramens_claims.iter().any(|selector| pvc.item.labels.matches(selector))
                || (set.with_data_of(pvc.name()).is_some() && !is_in_a_group())
        };
        let others =
            set.all_backups().flat_map(|group| group.items.iter().filter_map(|item| Wanted::new(item, group, None)));
        let others = others.filter(|pvc| {
            pvc.item.id.namespace() == Some(&self.source.namespace)
                && !self.leaves_pvc(pvc.item, plan)
                && is_selected_as_volume(pvc)
        });
        selected.chain(others).unique_by(Wanted::name).collect()
    }

    /// Gives what has to be done for it ahead of the steps: each task with its Backup and its object's name.
    async fn plan_pvc(
        &self,
        set: &CheckedSet,
        wanted: &Wanted<'_>,
        standing: Option<Standing>,
        plan: &mut VolumePlan,
        obstacles: &mut Obstacles,
    ) -> Result<Vec<(Task, String, String)>> {
        let (name, claim) = (wanted.name(), wanted.claim);
        let snapshot = set.with_snapshot_of(name);
        let files = set.with_files_of(name).filter(|_| snapshot.is_none());
        let has_data = snapshot.is_some() || files.is_some();
        match standing {
            None | Some(Standing::Unfilled) => {}
            // Files can be put into a PVC that exists, but a snapshot only into a new one.
            Some(Standing::Blank) if files.is_some() => {}
            Some(Standing::Kept) => return Ok(Vec::new()),
            Some(Standing::Blank | Standing::Foreign) => {
                let obstacle = if has_data { &mut obstacles.foreign } else { &mut obstacles.empty };
                obstacle.extend((has_data || claim.volume.is_some()).then(|| name.to_owned()));
                return Ok(Vec::new());
            }
        }
        plan.missing.insert(name.to_owned());

        let by_its_step = wanted.step.is_some()
            && if snapshot.is_some() { wanted.group.has_snapshot_of(wanted.item) } else { set.fills(wanted) };
        // With its pod, Velero would write the set's files over the newer ones on the volume.
        let may_rebind = standing.is_none() && snapshot.is_none() && !by_its_step;
        let rebound = if may_rebind { self.volume_to_rebind(set, wanted, has_data).await? } else { None };
        let is_filled = has_data && rebound.is_none();
        let is_restored =
            |volume: &String| wanted.step.is_some() && set.step_with("persistentvolumes", volume) == wanted.step;
        let needs_class = rebound.is_none() && (is_filled || !claim.volume.as_ref().is_some_and(is_restored));
        if needs_class && standing != Some(Standing::Blank) {
            self.require_class(set, name, claim).await?;
            plan.afresh.extend(snapshot.is_none().then(|| name.to_owned()));
        }
        obstacles.empty.extend((!has_data && rebound.is_none() && claim.volume.is_some()).then(|| name.to_owned()));
        plan.rebound.extend(rebound.map(|volume| (name.to_owned(), volume)));
        plan.unfilled.extend(is_filled.then(|| name.to_owned()));
        plan.moved.extend(snapshot.filter(|it| it.data.has_moved_snapshot_of(name)).map(|_| name.to_owned()));
        if by_its_step || (wanted.step.is_some() && !is_filled) {
            return Ok(Vec::new());
        }

        let mut tasks = Vec::new();
        if let Some(class) = &claim.class
            && let Some(step) = set.step_with(CLASSES, class)
            && self.velero.cluster.global_api::<StorageClass>().get_metadata_opt(class).await?.is_none()
        {
            tasks.push((Task::CreateClasses, set.steps[step].group.backup.clone(), class.clone()));
            plan.counted_in.insert(ObjectId::new(CLASSES, None, class).to_string(), step);
        }
        let source = snapshot.or(files).filter(|group| group.has(CLAIMS, name)).map_or(wanted.group, |group| group);
        tasks.push((Task::CreatePvcs, source.backup.clone(), name.to_owned()));
        plan.counted_in
            .extend(wanted.step.filter(|_| standing.is_none()).map(|step| (wanted.item.id.to_string(), step)));
        tasks.extend(files.filter(|_| is_filled).map(|group| (Task::FillPvcs, group.backup.clone(), name.to_owned())));
        Ok(tasks)
    }

    /// Its surviving volume. Where the set has its data, only if no provisioner would make another for that.
    async fn volume_to_rebind(&self, set: &CheckedSet, wanted: &Wanted<'_>, has_data: bool) -> Result<Option<String>> {
        let (cluster, name) = (&self.velero.cluster, wanted.name());
        let Some(volume) = self.surviving_volume(name, wanted.claim).await? else { return Ok(None) };
        let volume_name = volume.name_any();
        if !has_data {
            return Ok(Some(volume_name));
        }
        if volume.annotations().contains_key("pv.kubernetes.io/provisioned-by") {
            return Ok(None);
        }
        if !is_older_than(set, &volume) {
            let doubt =
                format!("the volume {volume_name} of the PVC {name} has been made anew, and may or may not hold data");
            return Err(Reason::VolumeDataMissing.refused(doubt).hint(format!(
                "If it is empty, create it under another name, and it gets the set's data. To keep what is on it, \
                 create the PVC yourself and annotate it with {HOLDS_DATA}=<its UID>."
            )));
        }
        cluster
            .progress
            .note(format_args!("the PVC {name} gets its volume {volume_name} back, and not the set's older files"));
        Ok(Some(volume_name))
    }

    async fn surviving_volume(&self, name: &str, claim: &Claim) -> Result<Option<PersistentVolume>> {
        let Some(volume) = claim.volume.as_ref().filter(|_| !self.is_drill()) else { return Ok(None) };
        let found = self.velero.cluster.global_api::<PersistentVolume>().get_opt(volume).await?;
        Ok(found.filter(|found| {
            let spec = found.spec.clone().unwrap_or_default();
            let is_its = spec.claim_ref.is_none_or(|to| {
                (to.namespace.as_ref(), to.name.as_deref()) == (Some(&self.source.namespace), Some(name))
            });
            let is_retained = spec.persistent_volume_reclaim_policy.as_deref() == Some("Retain");
            found.metadata.deletion_timestamp.is_none() && is_its && is_retained
        }))
    }

    async fn require_class(&self, set: &CheckedSet, name: &str, claim: &Claim) -> Result<()> {
        let (cluster, Some(class)) = (&self.velero.cluster, &claim.class) else { return Ok(()) };
        if set.step_with(CLASSES, class).is_some()
            || cluster.global_api::<StorageClass>().get_metadata_opt(class).await?.is_some()
        {
            return Ok(());
        }
        let mappings = ListParams::default().labels("velero.io/change-storage-class");
        let mappings = cluster.api::<ConfigMap>(&self.velero.namespace).list(&mappings).await?;
        if mappings.iter().flat_map(|mapping| &mapping.data).any(|mapping| mapping.contains_key(class)) {
            return Ok(());
        }
        let stuck = Reason::NotFound
            .refused(format!("the claim {name} needs the storage class {class}, which this cluster does not have"));
        Err(stuck.hint("Create it, or map it to another with Velero's change-storage-class ConfigMap."))
    }

    fn check_obstacles(&self, Obstacles { empty, foreign }: Obstacles) -> Result<()> {
        let namespace = &self.destination.namespace;
        if let Some(first) = foreign.first() {
            let recreated = format!(
                "the PVCs {} have been created anew, and not from the set, which holds their data",
                some_of(&foreign)
            );
            return Err(Reason::VolumeDataMissing.refused(recreated).hint(format!(
                "To get that data, suspend whatever creates them, such as Argo CD or Flux, delete the workloads that \
                 use them, run `kubectl -n {namespace} delete pvc {}`, and recover again. To keep what is in one \
                 instead: `kubectl -n {namespace} annotate --overwrite pvc {first} {HOLDS_DATA}=$(kubectl -n \
                 {namespace} get pvc {first} -o jsonpath={{.metadata.uid}})`.",
                foreign.join(" ")
            )));
        }
        if empty.is_empty() {
            return Ok(());
        }
        let empty =
            format!("the set lacks the data of the PVCs {}, and no volume here is known to hold it", some_of(empty));
        if !self.protection.allow_empty_volumes {
            return Err(Reason::VolumeDataMissing.refused(empty));
        }
        self.velero.cluster.progress.note(empty);
        Ok(())
    }

    /// A pod that is waiting for one of these PVCs would start on it while its files are still being written.
    async fn require_unused(&self, pvcs: BTreeSet<&String>) -> Result<()> {
        if pvcs.is_empty() {
            return Ok(());
        }
        let pods = self.velero.cluster.api::<Pod>(&self.destination.namespace).list(&ListParams::default()).await?;
        let is_in_the_way =
            |pod: &&Pod| !k8s::has_ended(pod) && !filler::is_one(pod) && pod.metadata.deletion_timestamp.is_none();
        let uses = pods.iter().filter(is_in_the_way).filter_map(|pod| {
            let pvc = k8s::claims_of(pod).find(|pvc| pvcs.contains(pvc))?;
            Some(format!("{pvc} (by the pod {})", pod.name_any()))
        });
        match some_of(uses) {
            uses if uses.is_empty() => Ok(()),
            uses => Err(Reason::VolumeDataMissing
                .refused(format!("these PVCs are to get the set's files, but are in use: {uses}"))
                .hint(
                    "Delete those pods, and first whatever would make them again. Suspend Argo CD or Flux before that.",
                )),
        }
    }
}

fn is_older_than(set: &CheckedSet, volume: &PersistentVolume) -> bool {
    volume.creation_timestamp().is_some_and(|created| created.0 <= set.manifest.time)
}
