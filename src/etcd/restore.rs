//! `etcd-restore`: its preconditions, and which of the swap's steps a target and a source call for.

use std::cell::RefCell;
use std::path::Path;

use itertools::Itertools;
use kube::ResourceExt;

use super::access::Target;
use super::layout::{self, Layout};
use super::member::Trouble;
use super::notes::{self, Note};
use super::preview::Preview;
use super::repository::{Published, Repository, Snapshots};
use super::survey::Survey;
use super::swap::{self, Choices, Context, Done, MEMBERS_STOPPED, Method, Source, WORKLOAD_RESTORED};
use super::version::Version;
use super::{Database, datadir};
use crate::engine::{Journal, Operation, Phase, Plan, Request, Step, StepState, Summary};
use crate::failure::{Reason, Result, some_of};
use crate::history::History;
use crate::{k8s, names, spec};

pub const OPERATION: &str = "etcd-restore";

pub struct Restore {
    context: Context,
    asked: spec::Restore,
    named: Option<String>,
    /// No helper will read the snapshot, so the plan does.
    is_dry_run: bool,
    preview: RefCell<Option<Preview>>,
    request: Request,
}

impl Restore {
    /// `named` takes the place of the snapshot that `asked` would choose. It is checked against the record, and is no
    /// part of the digest, so that a request which was started with it can be resumed by its document alone.
    pub fn new(
        database: Database,
        asked: spec::Restore,
        named: Option<String>,
        image: Option<String>,
        is_dry_run: bool,
        id: String,
    ) -> Self {
        let request = database.request(OPERATION, id, &(&database.settings.repository.name, &asked));
        let asked = match named {
            Some(_) => spec::Restore { snapshot: named.clone(), recovery_timestamp: None, ..asked },
            None => asked,
        };
        Self { context: Context::new(database, image), asked, named, is_dry_run, preview: RefCell::default(), request }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    fn database(&self) -> &Database {
        &self.context.database
    }

    async fn choose_stored(&self, snapshots: &Snapshots, published: &History<Published>) -> Result<Source> {
        if self.asked.encryption_secret.is_some() {
            let unused = Reason::InvalidDocument
                .refused("spec.restore.encryptionSecret is for KubeStash, and this is an S3 repository");
            return Err(unused.hint("Remove it. To encrypt snapshots, turn on the bucket's own encryption."));
        }
        let (object, own) = self.database().choose_snapshot(snapshots, published, &self.asked).await?;
        let url = snapshots.bucket.url(&object.path);
        let allow = self.asked.allow_missing_checksum;
        if object.size == 0 {
            datadir::check(&mut std::io::empty(), &mut std::io::sink(), allow)
                .map_err(|failure| failure.context(&url))?;
        }
        if self.is_dry_run {
            let preview =
                Preview::of(self.database(), &snapshots.bucket, &object, own.map(|it| it.time), allow).await?;
            self.preview.replace(Some(preview));
        }
        Ok(Source::S3 {
            object,
            sha256: own.map(|it| it.sha256.clone()),
            origin: own.map(|it| it.lineage.origin.clone()),
        })
    }

    /// How the members are, and the version that they will run.
    async fn check_cluster(&self, target: &Target, layout: &Layout) -> Result<(Survey, Option<Version>)> {
        let (database, workload) = (self.database(), &target.workload);
        if let Some(mark) = k8s::mark_on(&workload.object) {
            let held =
                Reason::TargetHeld.refused("an unfinished restore has made this workload, and its record is gone");
            let parked = "The volumes that it replaced have the annotation stepback.dev/reclaim-policy.";
            return Err(held.hint(format!(
                "{parked} To go on regardless, remove the annotation {}={mark} from the workload.",
                k8s::MARK
            )));
        }
        if workload.kubedb.is_some() {
            database.refuse_running_ops_request().await?;
        }
        swap::refuse_other_users(database, layout).await?;
        database.find_reconcilers(target).await?;
        let survey = database.survey(&layout.contacts(), &target.access).await?;
        survey.require_a_way_in()?;
        database.refuse_own_store(&survey, workload).await?;
        layout::check_membership(workload, &target.sources, &survey.voters().await)?;
        if survey.0.iter().any(|visit| matches!(visit.answer, Err(Trouble::Denied(_)))) {
            database.progress().note("the running members do not let us in, so their revision is not known");
        }
        let version =
            workload.container.image.as_deref().and_then(Version::of_image).into_iter().chain(survey.version()).min();
        match version {
            Some(version) if version < Version(3, 5) => {
                return Err(Reason::UnsupportedLayout
                    .refused(format!("the members run etcd {version}"))
                    .hint("Upgrade them to 3.5."));
            }
            Some(_) => {}
            None => {
                database.progress().note("no member tells its version, so the snapshot's is not checked against it")
            }
        }
        Ok((survey, version))
    }

    fn note_size(&self, layout: &Layout, replicas: usize) {
        let progress = self.database().progress();
        let size = layout.members.len();
        if size > replicas {
            progress.note(format_args!(
                "replicas goes from {replicas} to {size}, as the initial cluster has it: set that in Git or Helm too"
            ));
        }
        if !layout.retired.is_empty() {
            let pvcs = some_of(layout.retired.iter().map(|member| &member.claim));
            progress.note(format_args!("the leftover PVCs {pvcs} are retired: their volumes are kept as old volumes"));
        }
    }
}

pub fn new_token() -> String {
    format!("stepback-{}", names::random())
}

impl Operation for Restore {
    type Choices = Choices;

    async fn check_rights(&self) -> Result<()> {
        self.database().require_restore_rights().await
    }

    async fn plan(&self) -> Result<Plan<Choices>> {
        let database = self.database();
        swap::refuse_leftovers(database, &self.request).await?;
        let (workload, repository) = tokio::try_join!(database.find_workload(), database.repository())?;
        let (published, mut restores) = match &repository {
            Repository::S3(snapshots) => tokio::try_join!(snapshots.history(), snapshots.notes_for(&self.request.id))?,
            Repository::KubeStash(_) => Default::default(),
        };
        restores.extend(notes::on_target(&workload)?);
        if let Some(Note { meaning, time, rolled_back, .. }) =
            restores.iter().find(|note| note.request_id == self.request.id)
        {
            self.request.check_meaning(meaning)?;
            let done = if *rolled_back { "rolled back" } else { "restored" };
            return Ok(Plan::DoneBefore(Summary::new(format!("{} was {done} at {time:.0}", database.target()))));
        }

        let target = database.target_of(workload).await?;
        let layout = database.layout_of(&target).await?;
        let is_kubedb = target.workload.kubedb.is_some();
        let source = match &repository {
            Repository::S3(snapshots) => self.choose_stored(snapshots, &published).await?,
            Repository::KubeStash(found) if is_kubedb => {
                Source::KubeStash(database.choose_stashed(found, &self.asked).await?)
            }
            Repository::KubeStash(found) => {
                let foreign = format!("KubeStash restores the Repository {} only into a KubeDB Etcd", found.name_any());
                return Err(Reason::RepositoryUnusable
                    .refused(foreign)
                    .hint("Name a Secret that describes an S3 repository."));
            }
        };
        let (survey, version) = self.check_cluster(&target, &layout).await?;
        if let Some(mut preview) = self.preview.take() {
            preview.compare(database, &survey).await?;
            self.preview.replace(Some(preview));
        }
        let replicas = if is_kubedb { layout.members.len() } else { target.workload.replicas() };
        self.note_size(&layout, replicas);
        let image = self.context.image.clone().or(self.is_dry_run.then(String::new));
        // A dead cluster tells no revision, but it has been at least as far as these.
        let earlier = restores
            .iter()
            .map(|note| note.revision)
            .chain(published.metadata().iter().map(|snapshot| snapshot.revision));
        Ok(Plan::Run(Choices {
            owner: self.request(),
            settings: database.settings.clone(),
            image: image.ok_or_else(|| {
                Reason::InvalidOption
                    .refused("the image for helper pods is not known")
                    .hint("Name stepback's image with --image.")
            })?,
            is_kubedb,
            method: match (is_kubedb, &layout.cluster_state) {
                (true, _) => Method::SeedOnly,
                (false, Some(_)) => Method::SeedAndGrow,
                (false, None) => Method::AllMembers,
            },
            volume_size: swap::volume_size(database, &target.workload, &layout).await?,
            layout,
            source,
            token: new_token(),
            seen_revision: earlier.fold(survey.revision(), i64::max),
            was_ready: survey.0.iter().take(replicas).all(|visit| visit.is_ready),
            replicas: Some(replicas),
            saves_live_data: true,
            version,
            done: Done::default(),
        }))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Choices>) -> Vec<Step<'a>> {
        let (swap, choices) = (self.context.swap(journal), journal.choices());
        let (is_staged, is_seeded) =
            (matches!(choices.source, Source::S3 { .. }), choices.method != Method::AllMembers);
        let mut steps = Vec::new();
        if is_staged {
            steps.push(Step::new(
                "EtcdRestoreSnapshotStaged",
                "write the snapshot to new volumes, and check it",
                async move || swap.stage_snapshot(self.asked.allow_missing_checksum).await,
            ));
        }
        steps.extend(swap.teardown_steps());
        let (wiped, applied) = ("EtcdRestoreSeedPVCWiped", "EtcdRestoreSnapshotApplied");
        if is_staged {
            steps.push(Step::new(wiped, "make the claims anew, on the new volumes", async move || {
                swap.bind_volumes().await
            }));
            steps.push(Step::new(applied, "check that each claim has its checked volume", async move || {
                swap.check_bindings().await
            }));
        } else {
            steps.extend([
                Step::new(wiped, "make the seed's claim anew, empty", async move || swap.create_empty_seed().await),
                Step::new("EtcdRestoreSessionCreated", "create the RestoreSession", async move || {
                    swap.create_session().await
                }),
                Step::new(applied, "wait for it, and check what it wrote", async move || swap.await_session().await),
            ]);
        }
        if is_seeded {
            let summary = "describe a cluster of one in the ConfigMap";
            steps.push(Step::new("EtcdRestoreClusterStateSeeded", summary, async move || {
                swap.describe_cluster(1).await
            }));
        }
        let started = choices.restored().iter().map(|member| &member.contact.pod).join(", ");
        let healthy = if is_seeded { "EtcdRestoreSingleMemberHealthy" } else { "EtcdRestoreMembersHealthy" };
        steps.push(Step::new(WORKLOAD_RESTORED, format!("make the workload again, with {started}"), async move || {
            swap.start_members().await
        }));
        steps.push(Step::new(healthy, "prove the keys by their hash, and wait for readiness", async move || {
            swap.prove_restored().await
        }));
        for (index, member) in
            choices.layout.members.iter().enumerate().skip(1).filter(|_| choices.method == Method::SeedAndGrow)
        {
            let pod = &member.contact.pod;
            let summary = format!("add {pod} as a learner, promote it and prove it");
            steps.push(Step::new(format!("EtcdRestoreMemberRegrown--{pod}"), summary, async move || {
                swap.regrow(index).await
            }));
        }
        let keep = self.asked.keep_old_volumes;
        let reclaim = if keep {
            "keep the old volumes, for a rollback"
        } else {
            "put the reclaim policies back, which destroys the old data if all of it is saved"
        };
        steps.push(Step::new("EtcdRestoreWorkloadSettled", "make the workload what it was", async move || {
            swap.settle_workload().await
        }));
        if choices.saves_live_data && !keep {
            let summary = "search the old volumes for what has not been saved";
            steps.push(Step::new("EtcdRestoreVolumesInspected", summary, async move || {
                swap.inspect_old_volumes().await
            }));
        }
        steps.push(Step::new("EtcdRestoreVolumesReclaimed", reclaim, async move || swap.reclaim_volumes(keep).await));
        steps.extend(swap.closing_steps());
        steps
    }

    fn summary(&self, choices: &Choices) -> Summary {
        self.preview.borrow().iter().fold(choices.summary(), |summary, preview| preview.add_to(summary))
    }

    async fn is_void(&self, choices: &Choices, _: Phase) -> Result<bool> {
        let is_same =
            |named: &str, chosen: &str| Path::new(named).ends_with(chosen) || Path::new(chosen).ends_with(named);
        match self.named.as_deref().zip(choices.source.snapshot()) {
            Some((named, chosen)) if !is_same(named, chosen) => Err(Reason::RequestChanged
                .refused(format!("the request id '{}' was used before, for the snapshot {chosen}", self.request.id))),
            _ => Ok(false),
        }
    }

    fn can_undo(&self, journal: &Journal<Choices>) -> bool {
        journal.state_of(MEMBERS_STOPPED) == StepState::Pending
    }

    async fn undo(&self, journal: &Journal<Choices>) -> Result<()> {
        self.context.swap(journal).undo().await
    }

    fn aftermath(&self, journal: &Journal<Choices>) -> Option<String> {
        let choices = journal.choices();
        if self.can_undo(journal) {
            return Some("The old members have not been stopped.".into());
        }
        let words =
            ["stepback", "etcd-rollback", "--namespace", &self.database().namespace, "--request-id", &self.request.id];
        let (command, kept) = (shlex::try_join(words).ok()?, some_of(choices.kept().map(|volume| &volume.name)));
        let whereabouts = if kept.is_empty() { String::new() } else { format!("The old data is safe on {kept}. ") };
        (!choices.done.released).then(|| format!("{whereabouts}To go back instead, run: {command}"))
    }
}
