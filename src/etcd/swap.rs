//! The steps that replace a cluster's volumes, shared by the restore and the rollback.
//!
//! ```text
//! stage | copy   new volumes are written and checked            the old cluster serves; a failure is undone
//! hold           the workload is saved, KubeDB paused
//! teardown, save volumes are parked, the live data saved, the workload deleted
//!                claims and pods are deleted                    downtime begins; from here, only on or a rollback
//! start          the new volumes are bound, members started
//! prove, regrow  each member shows the snapshot's key hash      downtime ends
//! inspect        the old volumes are searched for unsaved data
//! finish         the old volumes are let go                     the only step that destroys data
//! ```

mod copy;
mod finish;
mod hold;
mod inspect;
mod prove;
mod regrow;
mod save;
mod session;
mod stage;
mod start;
mod teardown;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

pub use self::hold::refuse_leftovers;
pub use self::save::STORE_PATIENCE;
use self::save::Save;
pub use self::stage::volume_size;
pub use self::teardown::refuse_other_users;
use super::Database;
use super::access::Target;
use super::datadir::Findings;
use super::helper::pod::{Helper, Placement, Setup};
use super::helper::user::User;
use super::kubedb::Pause;
use super::kubestash::Stashed;
use super::layout::{Layout, Member};
use super::reconcilers::Reconciler;
use super::version::Version;
use super::volume::Volume;
use super::workload::Workload;
use crate::engine::{Journal, Request, Step, Summary};
use crate::failure::{Reason, Result};
use crate::spec::EtcdSettings;
use crate::{k8s, names, s3};

/// The first step that cannot be undone.
pub const MEMBERS_STOPPED: &str = "EtcdRestoreMembersStopped";
/// From the start of this step on, clients may have seen the new data.
pub const WORKLOAD_RESTORED: &str = "EtcdRestorePetSetRestored";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choices {
    /// The request whose mark is on what these steps make.
    pub owner: Request,
    pub settings: EtcdSettings,
    pub image: String,
    pub is_kubedb: bool,
    pub layout: Layout,
    pub method: Method,
    pub source: Source,
    pub token: String,
    pub seen_revision: i64,
    /// Whether the old members were all ready, and so can be expected to be again after a rollback.
    pub was_ready: bool,
    /// The workload's `replicas` before the restore, which may be fewer than its members.
    pub replicas: Option<usize>,
    /// Not for a rollback, which keeps every volume, nor for a restore that a release without these steps has planned.
    #[serde(default)]
    pub saves_live_data: bool,
    pub version: Option<Version>,
    pub volume_size: Quantity,
    #[serde(flatten)]
    pub done: Done,
}

/// What the steps have found out or made so far.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Done {
    /// Whom etcd's image runs as, if the pod template does not say.
    pub user: Option<User>,
    /// The volumes that the members are to start on.
    pub incoming: Vec<Volume>,
    pub findings: Option<Findings>,
    pub hold: Option<Hold>,
    /// The cluster-state ConfigMap's keys, as they were.
    pub cluster_state: Option<BTreeMap<String, Option<String>>>,
    /// Every volume that has been taken from a member.
    pub outgoing: Vec<Volume>,
    /// The members that have given the right hash.
    pub proven: BTreeSet<usize>,
    pub save: Option<Save>,
    /// Why the old volumes may hold something that no snapshot does.
    pub unsaved: Option<String>,
    #[serde(default)]
    pub is_inspected: bool,
    pub released: bool,
    pub is_undone: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hold {
    /// Has the workload's manifest, which may hold passwords.
    pub secret: String,
    pub pause: Option<Pause>,
    pub reconcilers: Vec<Reconciler>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    /// KubeDB adds the other members once it is resumed.
    SeedOnly,
    SeedAndGrow,
    AllMembers,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    S3 {
        object: s3::Object,
        sha256: Option<String>,
        origin: Option<String>,
    },
    KubeStash(Stashed),
    /// For a rollback: what `restore` took from the members.
    OldVolumes {
        restore: Request,
        volumes: Vec<Volume>,
        way: Way,
    },
}

/// How a rollback brings the old data back.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    /// The members never stopped.
    Undo,
    /// No client has seen anything else, so the members start on their old volumes.
    Rebind,
    /// A preStop hook may have taken the members out of their cluster, so they start on copies with a new one.
    StopThenCopy,
    /// Clients have seen the restored revision, so the copies get a higher one. They are made while it still serves.
    CopyThenStop,
}

impl Source {
    pub fn snapshot(&self) -> Option<&str> {
        match self {
            Self::S3 { object, .. } => Some(&object.path),
            Self::KubeStash(stashed) => Some(&stashed.snapshot),
            Self::OldVolumes { .. } => None,
        }
    }
}

impl Choices {
    /// The members that start on a restored volume.
    pub fn restored(&self) -> &[Member] {
        &self.layout.members[..if self.method == Method::AllMembers { self.layout.members.len() } else { 1 }]
    }

    /// Of several old volumes for one member, the first is the one that it had before anything began.
    fn starting_on(&self) -> impl Iterator<Item = &Volume> {
        self.done.incoming.iter().unique_by(|volume| volume.member)
    }

    pub fn kept(&self) -> impl Iterator<Item = &Volume> {
        self.done.outgoing.iter().filter(|volume| !self.done.released && !volume.is_spare)
    }

    /// Whether the member with this index had a pod before the restore.
    fn was_running(&self, member: usize) -> bool {
        member < self.layout.members.len() && self.replicas.is_none_or(|replicas| member < replicas)
    }

    pub fn saved_snapshot(&self) -> Option<&String> {
        self.done.save.as_ref().filter(|save| save.revision.is_some()).map(|save| &save.name)
    }

    /// Why the old volumes must outlast the restore, whatever the document says.
    fn reason_to_keep(&self) -> Option<&str> {
        let started = if self.method == Method::SeedOnly { 1 } else { self.layout.members.len() };
        if self.done.proven.len() < started {
            Some("not every member could be proven to hold the snapshot's keys")
        } else if !self.saves_live_data {
            Some("an earlier release began this restore, and did not save the live data")
        } else {
            self.done.unsaved.as_deref()
        }
    }

    pub fn summary(&self) -> Summary {
        let summary = match &self.source {
            Source::S3 { object: s3::Object { path: snapshot, .. }, .. }
            | Source::KubeStash(Stashed { snapshot, .. }) => {
                Summary::new(format!("{} from the snapshot {snapshot}", self.owner.target)).fact("snapshot", snapshot)
            }
            Source::OldVolumes { restore, .. } => {
                Summary::new(format!("{} as it was before '{}'", restore.target, restore.id))
            }
        };
        let mut summary = summary.fact("keptVolumes", self.kept().map(|volume| &volume.name).collect_vec());
        if let Some(saved) = self.saved_snapshot() {
            summary = summary.fact("savedSnapshot", saved);
        }
        if !self.layout.retired.is_empty() && !matches!(self.source, Source::OldVolumes { .. }) {
            summary =
                summary.fact("retiredMembers", self.layout.retired.iter().map(|it| &it.contact.pod).collect_vec());
        }
        if let Some(Findings { proof, keys, .. }) = &self.done.findings {
            summary.message += &format!(": {keys} keys at revision {}", proof.revision);
            summary = summary.fact("keys", keys).fact("revision", proof.revision).fact("hash", proof.hash);
        }
        summary
    }
}

/// What lasts for one run of a restore or a rollback.
pub struct Context {
    pub database: Database,
    /// For helper pods. Without one, they get the image that the restore was planned with.
    pub image: Option<String>,
    target: RefCell<Option<Rc<Target>>>,
    /// Whether this run has saved the live data, or found the earlier save to be current.
    has_saved: Cell<bool>,
}

impl Context {
    pub fn new(database: Database, image: Option<String>) -> Self {
        let image = image.or_else(|| database.cluster.own_pod.as_ref().and_then(k8s::OwnPod::image));
        Self { database, image, target: RefCell::default(), has_saved: Cell::default() }
    }

    pub fn swap<'a>(&'a self, journal: &'a Journal<Choices>) -> Swap<'a> {
        Swap { database: &self.database, context: self, journal }
    }
}

#[derive(Clone, Copy)]
pub struct Swap<'a> {
    database: &'a Database,
    context: &'a Context,
    journal: &'a Journal<Choices>,
}

impl<'a> Swap<'a> {
    /// From taking hold of the target until no old member and no old claim is left, but for the seed's.
    pub fn teardown_steps(self) -> Vec<Step<'a>> {
        let choices = self.choices();
        let hold = if choices.is_kubedb {
            "pause the Etcd, its backups and its reconcilers, and save its PetSet"
        } else {
            "pause its reconcilers, and save the StatefulSet"
        };
        let mut steps = vec![
            Step::new("Running", hold, async move || self.take_hold().await),
            Step::new("EtcdRestoreVolumesParked", "set every volume to Retain", async move || {
                self.park_volumes().await
            }),
        ];
        if choices.saves_live_data {
            steps.push(Step::new(
                "EtcdRestoreLiveDataSaved",
                "save the live data to the repository",
                async move || self.save_live_data().await,
            ));
        }
        steps.extend([
            Step::new("EtcdRestorePetSetDeleted", "delete the workload, but not its pods", async move || {
                self.delete_workload().await
            }),
            Step::new(MEMBERS_STOPPED, "delete all members' claims and pods at once", async move || {
                self.stop_members().await
            }),
        ]);
        steps.extend(choices.layout.all().enumerate().skip(1).map(|(index, member)| {
            let pod = &member.contact.pod;
            let summary = format!("wait until {pod} and its claim are gone");
            Step::new(format!("EtcdRestoreMembersDiscarded--{pod}"), summary, async move || {
                self.await_discarded(index).await
            })
        }));
        steps.push(Step::new("EtcdRestoreMembersDiscarded", "wait until the seed is gone too", async move || {
            self.await_discarded(0).await
        }));
        steps
    }

    pub fn closing_steps(self) -> [Step<'a>; 2] {
        [
            Step::new("RestoreEtcdSnapshot", "note the request in the repository", async move || {
                self.note_in_repository().await
            }),
            Step::new("Successful", "resume what was paused", async move || self.let_go_of_target().await),
        ]
    }

    fn choices(&self) -> Rc<Choices> {
        self.journal.choices()
    }

    async fn record(&self, change: impl FnOnce(&mut Done)) -> Result<()> {
        self.journal.choose(|choices| change(&mut choices.done)).await
    }

    /// The workload as it was saved, or before that as it is.
    async fn target(&self) -> Result<Rc<Target>> {
        if let Some(target) = self.context.target.borrow().clone() {
            return Ok(target);
        }
        let workload = match &self.choices().done.hold {
            Some(hold) => self.database.saved_workload(hold, self.choices().is_kubedb).await?,
            None => self.database.find_workload().await?,
        };
        let target = Rc::new(self.database.target_of(workload).await?);
        self.context.target.replace(Some(target.clone()));
        Ok(target)
    }

    fn findings(&self) -> Result<Findings> {
        self.choices().done.findings.clone().ok_or_else(|| Reason::UnreadableData.failed("the record has no key hash"))
    }

    /// The name of something that only this request uses.
    fn own_name(&self, role: &str) -> String {
        own_name(self.database, &self.choices().owner, role)
    }

    /// A helper on `claim`, which it mounts as the member would.
    fn setup<'b>(&self, workload: &'b Workload, member: usize, claim: &'b str, placement: Placement) -> Setup<'b> {
        let choices = self.choices();
        let image = self.context.image.as_ref().unwrap_or(&choices.image).clone();
        let sub_path = choices.layout.member(member).sub_path.clone();
        Setup { image, workload, claim, sub_path, placement, user: choices.done.user }
    }

    fn helper<'b>(&'b self, owner: &'b Request, role: &str, member: usize) -> Helper<'b> {
        Helper { database: self.database, owner, name: own_name(self.database, owner, &format!("{role}-{member}")) }
    }

    /// A claim with the template's spec.
    fn claim(&self, workload: &Workload, metadata: ObjectMeta) -> PersistentVolumeClaim {
        let choices = self.choices();
        let mut spec = choices.layout.claim_template(workload).spec.unwrap_or_default();
        spec.resources
            .get_or_insert_default()
            .requests
            .get_or_insert_default()
            .insert("storage".into(), choices.volume_size.clone());
        PersistentVolumeClaim { metadata, spec: Some(spec), status: None }
    }

    /// The claim that the workload's controller would make for a member, and our mark.
    fn member_claim(&self, workload: &Workload, member: usize) -> PersistentVolumeClaim {
        let choices = self.choices();
        let ObjectMeta { labels, annotations, .. } = choices.layout.claim_template(workload).metadata;
        let name = Some(choices.layout.member(member).claim.clone());
        let mut claim = self.claim(workload, ObjectMeta { name, labels, annotations, ..ObjectMeta::default() });
        claim.labels_mut().extend(workload.spec.selector.match_labels.clone().unwrap_or_default());
        claim.annotations_mut().insert(k8s::MARK.into(), k8s::request_mark(&choices.owner));
        claim
    }
}

fn own_name(database: &Database, owner: &Request, role: &str) -> String {
    names::label(&["stepback", database.name()], &format!("{role}-{}", k8s::request_mark(owner)))
}
