//! `etcd-rollback`: brings back what a restore has replaced, from wherever that restore stands.

mod later;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use super::history::{choices_in, no_restore};
use super::layout::{Layout, Member};
use super::restore::{self, new_token};
use super::swap::{Choices, Context, Done, MEMBERS_STOPPED, Method, Source, Swap, WORKLOAD_RESTORED, Way};
use super::volume::Volume;
use super::{Database, swap};
use crate::engine::{Journal, Operation, Phase, Plan, Record, Request, Step, StepState, Summary};
use crate::failure::{Reason, Result};
use crate::k8s;

pub const OPERATION: &str = "etcd-rollback";
const COPIED: &str = "EtcdRollbackOldDataCopied";
const CLOSED: &str = "EtcdRollbackRestoreClosed";

pub struct Rollback {
    context: Context,
    request: Request,
}

impl Rollback {
    pub fn new(database: Database, image: Option<String>, id: String) -> Self {
        Self { request: database.request(OPERATION, id, &()), context: Context::new(database, image) }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    fn database(&self) -> &Database {
        &self.context.database
    }

    async fn plan_swap(&self, record: &Record, restore: Choices) -> Result<Choices> {
        let database = self.database();
        let mut old = restore.done.outgoing.clone();
        let instead = match restore.saved_snapshot() {
            Some(saved) => format!("It was saved first: to get it back, restore with spec.restore.snapshot: {saved}"),
            None => "Only restore.keepOldVolumes keeps it.".into(),
        };
        database.refuse_later_restores(&self.request.id).await?;
        try_join_all(old.iter().map(|volume| database.require_volume(volume))).await.map_err(
            |failure| match failure.reason {
                Reason::TargetChanged => failure.context("the replaced data is gone").hint(instead),
                _ => failure,
            },
        )?;
        // A restore that has let go of its target has not saved it, and the workload may have changed since.
        let workload = match &restore.done.hold {
            Some(hold) => database.saved_workload(hold, restore.is_kubedb).await?,
            None => database.find_workload().await?,
        };
        let target = database.target_of(workload).await?;
        let mut layout = match restore.done.hold {
            Some(_) => restore.layout.clone(),
            None => database.layout_of(&target).await?,
        };
        for volume in &mut old {
            volume.member = place_in(&mut layout, restore.layout.member(volume.member));
        }

        let has_hook =
            target.workload.container.lifecycle.as_ref().is_some_and(|lifecycle| lifecycle.pre_stop.is_some());
        let way = match record.state_of(WORKLOAD_RESTORED) {
            StepState::Pending if has_hook => Way::StopThenCopy,
            StepState::Pending => Way::Rebind,
            _ => Way::CopyThenStop,
        };
        let mut seen_revision =
            restore.done.findings.as_ref().map_or(0, |it| it.proof.revision).max(restore.seen_revision);
        let mut spare = Vec::new();
        if way == Way::CopyThenStop {
            swap::refuse_other_users(database, &layout).await?;
            database.find_reconcilers(&target).await?;
            seen_revision = seen_revision.max(database.survey(&layout.contacts(), &target.access).await?.revision());
        } else {
            spare = self.never_used(&restore).await?;
        }
        Ok(Choices {
            owner: self.request(),
            layout,
            method: Method::AllMembers,
            token: new_token(),
            seen_revision,
            replicas: restore.replicas.or(Some(restore.layout.members.len())),
            saves_live_data: false,
            done: Done {
                user: restore.done.user.filter(|_| restore.done.hold.is_some()),
                incoming: if way == Way::Rebind { old.clone() } else { Vec::new() },
                outgoing: spare,
                hold: restore.done.hold.clone(),
                cluster_state: restore.done.cluster_state.clone(),
                ..Done::default()
            },
            source: Source::OldVolumes { restore: record.request.clone(), volumes: old, way },
            ..restore
        })
    }

    /// The volumes that the restore has made, but has started no member on.
    async fn never_used(&self, restore: &Choices) -> Result<Vec<Volume>> {
        let (database, mark) = (self.database(), k8s::request_mark(&restore.owner));
        if !restore.done.incoming.is_empty() {
            return Ok(restore.done.incoming.clone());
        }
        // KubeStash's is recorded only once it has been checked.
        let seed = database.api::<PersistentVolumeClaim>().get_opt(&restore.layout.members[0].claim).await?;
        let Some(seed) = seed.filter(|claim| k8s::mark_on(claim) == Some(&mark)) else { return Ok(Vec::new()) };
        Ok(Vec::from_iter(database.volume_of(&seed, 0).await?.map(|volume| Volume { is_spare: true, ..volume })))
    }

    async fn close(&self, swap: Swap<'_>, restore: &Request) -> Result<()> {
        let closed = self.database().mark_released(restore, |record| {
            (record.phase, record.holds_target, record.problem) = (Phase::RolledBack, false, None);
            record.summary.message = format!("'{}' has been rolled back, and never acts again", restore.id);
        });
        closed.await?;
        swap.remove_session_of(restore).await
    }
}

/// The index of a member that has had a volume. The cluster may have been scaled since, so it may have to be added.
fn place_in(layout: &mut Layout, member: &Member) -> usize {
    let found = layout.all().position(|known| known.claim == member.claim);
    found.unwrap_or_else(|| {
        layout.retired.push(member.clone());
        layout.all().count() - 1
    })
}

impl Operation for Rollback {
    type Choices = Choices;

    async fn check_rights(&self) -> Result<()> {
        self.database().require_restore_rights().await
    }

    async fn plan(&self) -> Result<Plan<Choices>> {
        let (database, id) = (self.database(), &self.request.id);
        let record =
            database.record_of(restore::OPERATION, id).await?.ok_or_else(|| no_restore(&database.namespace, id))?;
        let restore = choices_in(&record)?;
        Ok(match (record.phase, record.state_of(MEMBERS_STOPPED)) {
            (Phase::RolledBack, _) => Plan::DoneBefore(record.summary),
            (_, StepState::Pending) => {
                let source = Source::OldVolumes { restore: record.request, volumes: Vec::new(), way: Way::Undo };
                Plan::Run(Choices { source, ..restore })
            }
            _ => Plan::Run(self.plan_swap(&record, restore).await?),
        })
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Choices>) -> Vec<Step<'a>> {
        let swap = self.context.swap(journal);
        let Source::OldVolumes { restore, way, .. } = journal.choices().source.clone() else { return Vec::new() };
        let copy = || {
            Step::new(COPIED, "copy the old keys to new volumes, at a higher revision", async move || {
                swap.copy_old_data().await
            })
        };

        let mut steps = vec![Step::new("EtcdRollbackAccepted", "keep the restore from going on", async || {
            // Until the target is held, another restore may come between two runs of this request.
            self.database().refuse_later_restores(&self.request.id).await?;
            journal.hold_target().await
        })];
        steps.extend((way == Way::CopyThenStop).then(copy));
        steps.push(Step::new(CLOSED, "end the restore for good", async move || self.close(swap, &restore).await));
        if way == Way::Undo {
            steps.push(Step::new("EtcdRollbackUndone", "take back what it had prepared", async move || {
                swap.undo().await
            }));
            steps.push(Step::new(
                "EtcdRollbackWorkloadRestored",
                "note the rollback on the workload",
                async move || swap.note_on_target().await,
            ));
        } else {
            steps.extend(swap.teardown_steps());
            steps.extend((way == Way::StopThenCopy).then(copy));
            steps.extend([
                Step::new("EtcdRollbackVolumesBound", "make the claims anew, on the old data", async move || {
                    swap.bind_volumes().await
                }),
                Step::new("EtcdRollbackClusterStateRestored", "put the ConfigMap back", async move || {
                    swap.restore_cluster_state().await
                }),
                Step::new(WORKLOAD_RESTORED, "make the workload again", async move || swap.start_members().await),
                Step::new(
                    "EtcdRestoreMembersHealthy",
                    "wait for the members, if they can be expected",
                    async move || swap.prove_restored().await,
                ),
                Step::new("EtcdRollbackVolumesSettled", "put the reclaim policies back", async move || {
                    swap.settle_volumes().await
                }),
                Step::new(
                    "EtcdRollbackWorkloadRestored",
                    "hand the workload back, and note the rollback on it",
                    async move || swap.settle_workload().await,
                ),
            ]);
        }
        steps.extend(swap.closing_steps());
        steps
    }

    fn summary(&self, choices: &Choices) -> Summary {
        choices.summary()
    }

    /// The restore may have gone on since this rollback gave up.
    async fn is_void(&self, choices: &Choices, _: Phase) -> Result<bool> {
        Ok(choices.done.is_undone)
    }

    fn takes_over(&self, holder: &Request) -> bool {
        holder.operation == restore::OPERATION && holder.id == self.request.id
    }

    fn can_undo(&self, journal: &Journal<Choices>) -> bool {
        journal.state_of(COPIED) != StepState::Pending && journal.state_of(CLOSED) == StepState::Pending
    }

    async fn undo(&self, journal: &Journal<Choices>) -> Result<()> {
        self.context.swap(journal).undo_copy().await
    }
}
