//! `recover`: checks one committed set, imports its Backups, restores the foundation, then each step in order.

mod accounting;
mod by_velero;
mod compare;
mod copy;
mod direct;
mod division;
mod foundation;
mod history;
mod isolation;
mod left;
mod modifiers;
mod orphans;
mod owners;
mod plan;
mod rejections;
mod restore;
mod volumes;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use futures::future::try_join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use self::accounting::Books;
use self::compare::State;
use self::division::Division;
pub use self::history::{Recovery, chosen_sets, holders, recoveries_into, release};
use self::orphans::POD_VOLUME_RESTORE;
use self::plan::CheckedSet;
use self::volumes::VolumePlan;
use super::gates::Finder;
use super::hooks::{HasHooks, HookState, Hooks};
use super::{Application, SetChoice, Velero};
use crate::engine::{Journal, Operation, Phase, Plan, Request, Step, Summary};
use crate::failure::{Reason, Result};
use crate::history::Lineage;
use crate::k8s::ResourceType;
use crate::spec::{Entry, Gate, Protection, RecoverStep, work_in};
use crate::{k8s, names};

const OPERATION: &str = "recover";

pub struct Recover {
    velero: Velero,
    /// Whose sets these are.
    source: Application,
    /// The same, unless the request names another namespace.
    destination: Application,
    protection: Protection,
    choice: SetChoice,
    request: Request,
    /// Every run checks the set once, before it does anything with it.
    checked: OnceCell<CheckedSet>,
    /// The plan's comparison of the first step, which need not be made again a moment later.
    first_states: RefCell<Option<Vec<State>>>,
    /// Learnt by being refused.
    lacks_rights: Cell<bool>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choices {
    nonce: String,
    location: String,
    set: String,
    /// The UID of the Namespace that the set was captured from.
    origin: String,
    /// The lineage that it hands on to its Namespace. A drill hands on none.
    lineage: Option<Lineage>,
    /// How many objects of each type the steps select.
    #[serde(default)]
    selected: BTreeMap<String, usize>,
    summary: Summary,
    groups: Vec<String>,
    /// For each step, its group and how many objects it selects.
    steps: Vec<(String, usize)>,
    types: Vec<ResourceType>,
    /// Of the Namespace that is recovered into, once it exists.
    namespace_uid: Option<String>,
    /// Whether that Namespace was missing when the request was planned.
    #[serde(default)]
    creates_namespace: bool,
    /// By the index of the step, with the foundation last: how many Restores have ended.
    restores: BTreeMap<usize, u32>,
    division: Division,
    volumes: VolumePlan,
    books: Books,
    hooks: HookState,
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
}

impl Recover {
    pub fn new(
        velero: Velero,
        source: Application,
        into_namespace: Option<String>,
        protection: Protection,
        choice: SetChoice,
        id: String,
    ) -> Self {
        let namespace = into_namespace.unwrap_or_else(|| source.namespace.clone());
        let destination = Application { namespace, ..source.clone() };
        let asked = (&protection.recover_order, &choice, &source.namespace, &velero.location);
        // A move writes other objects than a drill does, so neither may resume the other.
        let request = if protection.isolate_copy || destination.namespace == source.namespace {
            super::request(OPERATION, id, &destination, &asked)
        } else {
            super::request(OPERATION, id, &destination, &(asked, "move"))
        };
        let (checked, first_states, lacks_rights) = Default::default();
        Self { velero, source, destination, protection, choice, request, checked, first_states, lacks_rights }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    /// A recovery into another namespace leaves everything outside that namespace alone.
    fn is_drill(&self) -> bool {
        self.destination.namespace != self.source.namespace
    }

    fn hooks(&self) -> Hooks<'_> {
        Hooks { velero: &self.velero, application: &self.destination }
    }

    fn order(&self, groups: &[String]) -> Vec<Entry<RecoverStep>> {
        self.protection.full_recover_order(&groups.iter().map(String::as_str).collect_vec())
    }

    async fn checked(&self, choices: &Choices) -> Result<&CheckedSet> {
        let check = async || {
            let location = self.velero.chosen_location(&choices.location).await?;
            let mut set = self.check_set(location, &SetChoice::Id(choices.set.clone())).await?;
            self.set_aside(&mut set, &choices.volumes);
            Ok(set)
        };
        self.checked.get_or_try_init(check).await
    }

    /// The UID of the Namespace that is recovered into, unless it is absent or on its way out.
    async fn namespace_uid(&self) -> Result<Option<String>> {
        let found = self.velero.cluster.global_api::<Namespace>().get_metadata_opt(&self.destination.namespace).await?;
        Ok(found
            .filter(|namespace| namespace.metadata.deletion_timestamp.is_none())
            .and_then(|namespace| namespace.uid()))
    }

    /// A Restore needs its Backup as an object.
    async fn import(&self, journal: &Journal<Choices>) -> Result<()> {
        let set = self.checked(&journal.choices()).await?;
        if !self.is_drill() {
            journal.hold_target().await?;
        }
        let import = async |name: &String| {
            let gone = || Reason::SetDamaged.failed(format!("the Backup {name} has gone from the bucket"));
            let backup = self.velero.import(&set.location, name).await?.ok_or_else(gone)?;
            let of_backup = set.groups.iter().chain(&set.volumes).find(|group| group.backup == *name);
            self.velero.import_pod_volumes(&backup, of_backup.map_or(&[], |group| &group.data.pod_volumes)).await
        };
        let (_, division) =
            tokio::try_join!(try_join_all(set.manifest.backups().map(|backup| import(&backup.name))), self.divide())?;
        journal.choose(|choices| choices.division = division).await
    }

    async fn await_gates(&self, gates: &[Gate], choices: &Choices) -> Result<()> {
        let cluster = &self.velero.cluster;
        for Gate { targets, test, timeout } in gates {
            let finder = Finder::new(cluster, &self.destination.namespace, &choices.types, targets)?;
            if self.is_drill() && self.checked(choices).await?.leaves_out_all_for(&finder) {
                cluster
                    .progress
                    .note(format_args!("not waiting for {}, which the copy goes without", finder.of.name()));
                continue;
            }
            finder.await_ready(cluster, test, *timeout, false).await?;
        }
        Ok(())
    }

    async fn finish(&self, journal: &Journal<Choices>) -> Result<()> {
        let choices = journal.choices();
        let set = self.checked(&choices).await?;
        self.scale_up(set, &set.steps).await?;
        self.relink(set, &set.steps, true).await?;
        self.await_claims(&choices.volumes).await?;
        if self.is_drill() {
            return k8s::prune_records(&self.velero.cluster, &self.velero.namespace, &self.request).await;
        }
        let mut superseded = holders(&self.velero, &self.request.target).await?;
        superseded.retain(|holder| holder.id != self.request.id);
        release(&self.velero, &superseded).await
    }
}

impl Operation for Recover {
    type Choices = Choices;

    /// Those in the application's namespace are not asked for here: it may not exist yet.
    async fn check_rights(&self) -> Result<()> {
        let home = Some(self.velero.namespace.as_str());
        let mut rights = ["records", "location", "recover"].map(|role| k8s::rights_of(role, home)).concat();
        // The first release's role lacks these, and that is no reason to refuse a recovery.
        rights.retain(|right| right.resource != POD_VOLUME_RESTORE.plural);
        rights.extend(k8s::rights_of("recover-cluster", None));
        rights.extend(self.hooks().rights(&self.protection.recover_order));
        self.velero.cluster.require_rights(rights).await
    }

    async fn plan(&self) -> Result<Plan<Choices>> {
        let (location, namespace_uid) = tokio::try_join!(self.velero.find_location(), self.namespace_uid())?;
        let name = location.name.clone();
        let (mut set, ()) =
            tokio::try_join!(self.check_set(location, &self.choice), self.velero.require_available(&name))?;
        self.hooks().check(&self.protection.recover_order, &set.types)?;
        for Gate { targets, test, .. } in work_in(&self.protection.recover_order).flat_map(|step| &step.wait_for) {
            Finder::new(&self.velero.cluster, &self.destination.namespace, &set.types, targets)?.check(test)?;
        }
        let volumes = self.plan_volumes(&mut set, namespace_uid.is_some()).await?;
        let choices = Choices {
            nonce: names::random(),
            location: name,
            set: set.manifest.request_id.clone(),
            origin: set.manifest.namespace_uid.clone(),
            lineage: (!self.is_drill()).then(|| set.manifest.lineage().restored()),
            selected: set.selected_by_type(),
            summary: set.manifest.summary(),
            groups: set.groups.iter().map(|group| group.name.clone()).collect(),
            steps: set
                .steps
                .iter()
                .map(|step| (step.group.name.clone(), step.objects.len() + step.left.len()))
                .collect(),
            types: set.types.clone(),
            namespace_uid: None,
            creates_namespace: namespace_uid.is_none(),
            restores: BTreeMap::new(),
            division: Division::default(),
            volumes,
            books: self.preview(&set, namespace_uid.is_some()).await?,
            hooks: HookState::default(),
        };
        self.checked.set(set).ok();
        Ok(Plan::Run(choices))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Choices>) -> Vec<Step<'a>> {
        let choices = journal.choices();
        let mut steps = vec![
            Step::new("Import", "make the set's Backups known to Velero", async || self.import(journal).await),
            Step::new("RestoreFoundation", "restore the Namespace and the definitions", async || {
                self.restore_foundation(journal).await
            }),
        ];
        steps.extend(self.volume_steps(journal, &choices.volumes));
        steps.extend(self.hooks().steps(&self.order(&choices.groups), journal, |index, step| {
            let ((group, objects), gates) = (&choices.steps[index], step.wait_for.clone());
            let summary = format!("restore {objects} objects from the group '{group}'");
            let restore =
                Step::new(step_id(index, group), summary, async move || self.restore_step(journal, index).await);
            let summary = format!("wait for {}", gates.iter().map(|gate| &gate.targets.resource).join(", "));
            let wait = (!gates.is_empty()).then(|| {
                Step::new(format!("Wait-{}--{group}", index + 1), summary, async move || {
                    self.await_gates(&gates, &journal.choices()).await
                })
            });
            [restore].into_iter().chain(wait).collect()
        }));
        steps.push(Step::new("Finish", "link objects to their owners, and see that claims are bound", async || {
            self.finish(journal).await
        }));
        steps
    }

    fn summary(&self, choices: &Choices) -> Summary {
        choices.books.add_to(choices.summary.clone(), &choices.steps)
    }

    async fn is_void(&self, choices: &Choices, _: Phase) -> Result<bool> {
        Ok(choices.namespace_uid.is_some() && self.namespace_uid().await? != choices.namespace_uid)
    }

    /// Another set may be just what a failed recovery needs.
    fn takes_over(&self, holder: &Request) -> bool {
        holder.operation == OPERATION
    }

    async fn tidy_up_after_others(&self) -> Result<()> {
        self.hooks().tidy_up_after_others(&self.protection, &self.request).await
    }

    async fn wind_down(&self, journal: &Journal<Choices>) -> Result<()> {
        self.hooks().wind_down(&self.protection.recover_order, journal).await
    }
}

fn step_id(index: usize, group: &str) -> String {
    format!("Restore-{}--{group}", index + 1)
}
