//! Takes the old cluster apart. Every volume is recorded and parked before its claim is deleted, so none is lost.

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams};

use super::hold::changed_meanwhile;
use super::stage::STAGE;
use super::{Source, Swap};
use crate::etcd::Database;
use crate::etcd::layout::Layout;
use crate::failure::{Reason, Result, some_of};
use crate::k8s;

/// etcd takes 8 seconds to stop by itself, and has nothing to save. With 0, the pod would go before its process.
const GRACE_SECONDS: u32 = 1;

/// The members' pods, and all others that keep the members' claims from going.
async fn users_of_claims(database: &Database, layout: &Layout) -> Result<Vec<Pod>> {
    let uses_claim = |pod: &Pod| k8s::claims_of(pod).any(|claim| layout.all().any(|it| it.claim == *claim));
    let pods = database.api::<Pod>().list(&ListParams::default()).await?;
    Ok(pods.into_iter().filter(|pod| uses_claim(pod) || is_member(pod, layout)).collect())
}

fn is_member(pod: &Pod, layout: &Layout) -> bool {
    layout.all().any(|member| member.contact.pod == pod.name_any())
}

fn is_ours_to_delete(pod: &Pod, layout: &Layout) -> bool {
    is_member(pod, layout) || k8s::has_ended(pod)
}

pub async fn refuse_other_users(database: &Database, layout: &Layout) -> Result<()> {
    let pods = users_of_claims(database, layout).await?;
    match some_of(pods.iter().filter(|pod| !is_ours_to_delete(pod, layout)).map(ResourceExt::name_any)) {
        others if others.is_empty() => Ok(()),
        others => Err(Reason::TargetHeld
            .refused(format!("the members' claims are also used by the pods {others}"))
            .hint("Stop them.")),
    }
}

impl Swap<'_> {
    pub(super) async fn park_volumes(self) -> Result<()> {
        self.secure_claims().await?;
        self.park_incoming().await
    }

    /// Frees the staged volumes from their helpers.
    pub(super) async fn park_incoming(&self) -> Result<()> {
        let choices = self.choices();
        try_join_all(choices.done.incoming.iter().map(async |volume| {
            self.database.park(volume).await?;
            self.remove_helper(&self.helper(&choices.owner, STAGE, volume.member)).await
        }))
        .await
        .map(drop)
    }

    /// Records and parks the volume of each claim that the members have now, and gives those claims.
    async fn secure_claims(&self) -> Result<Vec<PersistentVolumeClaim>> {
        let (choices, database) = (self.choices(), self.database);
        let found = try_join_all(choices.layout.all().enumerate().map(async |(index, member)| {
            let Some(claim) = database.api::<PersistentVolumeClaim>().get_opt(&member.claim).await? else {
                return Ok(None);
            };
            database.volume_of(&claim, index).await.map(|volume| Some((claim, volume)))
        }));
        let (claims, volumes): (Vec<_>, Vec<_>) = found.await?.into_iter().flatten().unzip();

        let old = if let Source::OldVolumes { volumes, .. } = &choices.source { &volumes[..] } else { &[] };
        let is_known = |uid: &String| choices.done.outgoing.iter().chain(old).any(|known| known.uid == *uid);
        let new: Vec<_> = volumes.iter().flatten().filter(|volume| !is_known(&volume.uid)).cloned().collect();
        if !new.is_empty() {
            self.record(|done| done.outgoing.extend(new)).await?;
        }
        try_join_all(volumes.iter().flatten().map(|volume| database.park(volume))).await?;
        Ok(claims)
    }

    /// Its controller would otherwise make every pod and claim again. This is also the last look before the downtime.
    pub(super) async fn delete_workload(self) -> Result<()> {
        let (choices, database, target) = (self.choices(), self.database, self.target().await?);
        let workloads = database.workloads(choices.is_kubedb);
        let found = workloads.get_metadata_opt(database.name()).await?;
        if !matches!(choices.source, Source::OldVolumes { .. }) {
            let saved = &target.workload.object.metadata;
            let is_other = |now: &&kube::api::ObjectMeta| {
                now.uid != saved.uid || (now.generation != saved.generation && now.deletion_timestamp.is_none())
            };
            if found.as_ref().map(|found| &found.metadata).filter(is_other).is_some() {
                return Err(changed_meanwhile("the workload has changed"));
            }
            tokio::try_join!(self.check_layout(&target), self.check_revision())?;
        }
        try_join_all(choices.done.incoming.iter().map(|volume| database.require_volume(volume))).await?;
        self.keep_paused().await?;
        match found {
            Some(found) => self.orphan_workload(&k8s::uid_of(&found)).await,
            None => Ok(()),
        }
    }

    async fn check_revision(&self) -> Result<()> {
        let (choices, target) = (self.choices(), self.target().await?);
        let Some(findings) = &choices.done.findings else { return Ok(()) };
        if self.database.survey(&choices.layout.contacts(), &target.access).await?.revision() >= findings.proof.revision
        {
            return Err(changed_meanwhile("the cluster's revision has passed the staged one"));
        }
        Ok(())
    }

    pub(super) async fn orphan_workload(&self, uid: &str) -> Result<()> {
        let (workloads, name) = (self.database.workloads(self.choices().is_kubedb), self.database.name());
        k8s::delete_exact(&workloads, name, uid, DeleteParams::orphan()).await?;
        k8s::gone(self.database.progress(), &workloads, "the workload", name, uid).await
    }

    /// Claims go first: each stays for as long as its pod does, and is then gone at once.
    pub(super) async fn stop_members(self) -> Result<()> {
        let (choices, database) = (self.choices(), self.database);
        self.save_live_data().await?;
        self.guard().await?;
        let (claims, pods) = tokio::try_join!(self.secure_claims(), users_of_claims(database, &choices.layout))?;
        try_join_all(claims.iter().map(async |claim| {
            k8s::delete_exact(
                &database.api::<PersistentVolumeClaim>(),
                &claim.name_any(),
                &k8s::uid_of(claim),
                DeleteParams::default(),
            )
            .await
        }))
        .await?;
        try_join_all(pods.iter().filter(|pod| is_ours_to_delete(pod, &choices.layout)).map(async |pod| {
            let params = DeleteParams::default().grace_period(GRACE_SECONDS);
            k8s::delete_exact(&database.api::<Pod>(), &pod.name_any(), &k8s::uid_of(pod), params).await
        }))
        .await
        .map(drop)
    }

    pub(super) async fn await_discarded(self, member: usize) -> Result<()> {
        let choices = self.choices();
        let member = choices.layout.member(member);
        self.await_gone::<Pod>("the pod", &member.contact.pod).await?;
        self.await_gone::<PersistentVolumeClaim>("the claim", &member.claim).await
    }

    /// One of that name that is not being deleted has been made since.
    async fn await_gone<K>(&self, what: &str, name: &str) -> Result<()>
    where
        K: k8s::Object<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        let api = self.database.api::<K>();
        match api.get_metadata_opt(name).await? {
            None => Ok(()),
            Some(found) if found.metadata.deletion_timestamp.is_some() => {
                k8s::gone(self.database.progress(), &api, what, name, &k8s::uid_of(&found)).await
            }
            Some(_) => Err(Reason::TargetChanged
                .failed(format!("something has made {what} {name} again in the middle of the swap"))
                .hint("No volume is lost. Pause whatever manages it, and roll back.")),
        }
    }
}
