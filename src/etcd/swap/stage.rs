//! Writes the snapshot to new volumes while the old cluster still serves, so that a bad one costs nothing.
//!
//! A crash leaves claims and helper pods with this request's names, which the next run adopts.

use futures::future::try_join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::{Source, Swap};
use crate::etcd::Database;
use crate::etcd::access::Target;
use crate::etcd::datadir::{Findings, Order};
use crate::etcd::helper::pod::{Helper, Placement, knows_user};
use crate::etcd::helper::{Action, Task};
use crate::etcd::layout::Layout;
use crate::etcd::volume::{Volume, bytes_in, requested};
use crate::etcd::workload::Workload;
use crate::failure::{Class, Reason, Result};
use crate::k8s;

pub const STAGE: &str = "stage";
const ASK_USER: &str = "user";
/// What etcd needs beside its database: two log files of 64 MB. A very small volume is asked for a quarter of itself.
const LOG_BYTES: u64 = 128 << 20;

/// The template's size, or more if the members' claims have been expanded since. KubeDB's are as its template says.
pub async fn volume_size(database: &Database, workload: &Workload, layout: &Layout) -> Result<Quantity> {
    let mut claims = vec![layout.claim_template(workload)];
    for member in layout.members.iter().filter(|_| workload.kubedb.is_none()) {
        claims.extend(database.api::<PersistentVolumeClaim>().get_opt(&member.claim).await?);
    }
    Ok(claims.iter().rev().filter_map(requested).max_by_key(|size| bytes_in(size)).cloned().unwrap_or_default())
}

impl Swap<'_> {
    pub async fn stage_snapshot(self, allow_missing_checksum: bool) -> Result<()> {
        let choices = self.choices();
        let (Source::S3 { object, sha256, .. }, None) = (&choices.source, &choices.done.findings) else {
            return Ok(());
        };
        let (target, snapshots) = tokio::try_join!(self.target(), self.database.s3_repository())?;
        self.find_user(&target).await?;
        let link = snapshots.bucket.link(object, 2 * self.database.settings.timeout).await?;
        let room = bytes_in(&choices.volume_size)
            .map(|size| (size - LOG_BYTES.min(size / 4), "room on a member's volume".into()));
        let limit = room.into_iter().chain([(choices.layout.quota, "the members' --quota-backend-bytes".into())]).min();

        let stage = async |member| {
            let order = Order {
                sha256: sha256.clone(),
                allow_missing_checksum,
                version: choices.version,
                limit: limit.clone(),
                ..self.order(&target, member)
            };
            let helper = self.helper(&choices.owner, STAGE, member);
            self.start_staging(
                &helper,
                &target,
                member,
                &Task { action: Action::Download(link.clone().into()), order },
            )
            .await?;
            helper.result::<Findings>().await
        };
        let findings = try_join_all((0..choices.restored().len()).map(stage)).await;
        let findings = findings.map_err(|failure| failure.context(snapshots.bucket.url(&object.path)))?;
        self.check_logins(&target, &findings[0])?;
        self.accept_staged(findings).await
    }

    /// The files must be etcd's alone, so a helper has to know whom etcd runs as.
    pub(super) async fn find_user(&self, target: &Target) -> Result<()> {
        if knows_user(&target.workload) {
            return Ok(());
        }
        let choices = self.choices();
        let helper = self.helper(&choices.owner, ASK_USER, 0);
        if choices.done.user.is_none() {
            let user = helper.ask_for_user(&self.setup(&target.workload, 0, "", Placement::Anywhere)).await;
            let user = user.map_err(|failure| match failure.reason {
                Reason::StagingFailed if failure.class != Class::Temporary => failure
                    .context("asking etcd's image for its user")
                    .hint("Check --image, or set runAsUser in the pod template."),
                _ => failure,
            })?;
            self.record(|done| done.user = Some(user)).await?;
        }
        helper.remove().await
    }

    pub(super) fn order(&self, target: &Target, member: usize) -> Order {
        let choices = self.choices();
        Order {
            paths: choices.layout.members[member].paths.clone(),
            token: choices.token.clone(),
            peers: choices.layout.peers(choices.restored().len()),
            member,
            seen_revision: choices.seen_revision,
            logins: target.access.logins.clone(),
            owner: choices.done.user.map(|user| user.uid),
            member_id_file: choices.layout.is_bitnami,
            ..Order::default()
        }
    }

    /// Makes a spare volume for the member, and waits until a helper runs on it.
    pub(super) async fn start_staging(
        &self,
        helper: &Helper<'_>,
        target: &Target,
        member: usize,
        task: &Task,
    ) -> Result<()> {
        let (choices, database) = (self.choices(), self.database);
        let claim = self.claim(&target.workload, k8s::own_metadata(&helper.name, helper.owner));
        k8s::create_own(&database.api(), &claim).await?;

        let node =
            database.api::<Pod>().get_opt(&choices.layout.members[member].contact.pod).await?.and_then(live_node);
        let setup = self.setup(&target.workload, member, &helper.name, node.map_or(Placement::Apart, Placement::Node));
        helper.start(&setup, task).await?;
        helper
            .await_start(&format!("one of {} spare volumes of {}", choices.restored().len(), choices.volume_size.0))
            .await
    }

    /// Records the staged volumes, with what each must prove to hold.
    pub(super) async fn accept_staged(&self, findings: Vec<Findings>) -> Result<()> {
        let (choices, mut incoming) = (self.choices(), Vec::new());
        for member in 0..findings.len() {
            let claim = self
                .database
                .api::<PersistentVolumeClaim>()
                .get(&self.helper(&choices.owner, STAGE, member).name)
                .await?;
            let volume = self.database.volume_of(&claim, member).await?;
            let volume = volume.ok_or_else(|| Reason::StagingFailed.failed("a staged volume has been deleted"))?;
            incoming.push(Volume { is_spare: true, ..volume });
        }
        let Ok(findings) = findings.into_iter().all_equal_value() else {
            return Err(Reason::StagingFailed.failed("the members' volumes did not come out the same"));
        };
        self.record(|done| (done.incoming, done.findings) = (incoming, Some(findings))).await
    }

    /// Users and passwords are part of the snapshot, so the restore may lock out us, the probes and the operator.
    pub(super) fn check_logins(&self, target: &Target, findings: &Findings) -> Result<()> {
        let (logins, progress) = (&target.access.logins, self.database.progress());
        let Some(admitted) = &findings.admitted else {
            if logins.iter().any(|login| login.password.is_some()) {
                progress.note("the snapshot has authentication turned off, and so will the restored cluster");
            }
            return Ok(());
        };
        if !admitted.contains(&true) {
            let locked =
                "the snapshot has authentication on, and none of our credentials is that of an administrator in it";
            return Err(Reason::SnapshotUnusable
                .refused(locked)
                .hint("Put those from the snapshot's time in a Secret, and name it in spec.credentialsSecret."));
        }
        for (login, _) in
            logins.iter().zip(admitted).filter(|(login, admitted)| login.password.is_some() && !**admitted)
        {
            progress.note(format_args!(
                "a Secret's password for '{}' is not the snapshot's, which now counts: change one of them, or its users are locked out",
                login.user
            ));
        }
        Ok(())
    }

    /// Removes a helper, and the claim of the same name. Its volume goes too, unless that is parked.
    pub(super) async fn remove_helper(&self, helper: &Helper<'_>) -> Result<()> {
        let claims = self.database.api::<PersistentVolumeClaim>();
        helper.remove().await?;
        match k8s::delete_own(&claims, &helper.name, helper.owner).await? {
            Some(uid) => k8s::gone(self.database.progress(), &claims, "the claim", &helper.name, &uid).await,
            None => Ok(()),
        }
    }

    /// Takes back the staging, however far it had got.
    pub(super) async fn unstage(&self) -> Result<()> {
        let (choices, database) = (self.choices(), self.database);
        self.helper(&choices.owner, ASK_USER, 0).remove().await?;
        try_join_all((0..choices.restored().len()).map(async |member| {
            let helper = self.helper(&choices.owner, STAGE, member);
            // Recorded, because nothing else leads to the volume once its claim is gone, and its class may retain it.
            if let Some(claim) = database.api::<PersistentVolumeClaim>().get_opt(&helper.name).await?
                && let Some(volume) = database.volume_of(&claim, member).await?
                && !choices.done.incoming.iter().any(|known| known.uid == volume.uid)
            {
                self.record(|done| done.incoming.push(Volume { is_spare: true, ..volume })).await?;
            }
            self.remove_helper(&helper).await
        }))
        .await?;
        try_join_all(
            self.choices().done.incoming.iter().filter(|volume| volume.is_spare).map(|volume| database.let_go(volume)),
        )
        .await?;
        self.record(|done| (done.incoming, done.findings) = (Vec::new(), None)).await
    }
}

/// The pod's node, unless the node has stopped reporting: its pods then turn unready while their containers stay ready.
fn live_node(pod: Pod) -> Option<String> {
    let holds = |name| k8s::has_condition(&pod, name);
    let is_lost = pod.metadata.deletion_timestamp.is_some() || (holds("ContainersReady") && !holds("Ready"));
    pod.spec?.node_name.filter(|_| !is_lost)
}
