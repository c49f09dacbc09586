//! Gives the members their new volumes and starts them. None starts before its claim is seen bound to the right one.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use super::{Method, Swap, WORKLOAD_RESTORED};
use crate::engine::StepState;
use crate::failure::Result;
use crate::k8s::{self, Seen};

impl Swap<'_> {
    pub async fn bind_volumes(self) -> Result<()> {
        let (choices, target) = (self.choices(), self.target().await?);
        self.guard().await?;
        // A restore that is being rolled back may have offered its own volumes to the members' claims.
        let spare = choices.done.outgoing.iter().filter(|volume| volume.is_spare);
        try_join_all(spare.map(|volume| self.database.withdraw_offer(volume))).await?;
        let bound = choices
            .starting_on()
            .map(|volume| self.database.bind(volume, self.member_claim(&target.workload, volume.member)));
        try_join_all(bound).await.map(drop)
    }

    pub async fn check_bindings(self) -> Result<()> {
        let choices = self.choices();
        let bound = choices
            .starting_on()
            .map(|volume| self.database.await_bound(&choices.layout.member(volume.member).claim, volume));
        try_join_all(bound).await.map(drop)
    }

    /// Describes the cluster of the first `count` members.
    ///
    /// Even the seed is told `existing`. With its data it ignores that, and without it could found an empty cluster.
    pub async fn describe_cluster(self, count: usize) -> Result<()> {
        let choices = self.choices();
        let Some(state) = &choices.layout.cluster_state else { return Ok(()) };
        let values = [
            (Some(&state.cluster_key), choices.layout.initial_cluster(count)),
            (state.state_key.as_ref(), "existing".into()),
            (state.token_key.as_ref(), choices.token.clone()),
        ];
        self.set_cluster_state(
            &values.into_iter().filter_map(|(key, value)| Some((key?.clone(), Some(value)))).collect(),
        )
        .await
    }

    pub async fn restore_cluster_state(self) -> Result<()> {
        self.set_cluster_state(self.choices().done.cluster_state.as_ref().unwrap_or(&BTreeMap::new())).await
    }

    pub async fn start_members(self) -> Result<()> {
        let (choices, target) = (self.choices(), self.target().await?);
        tokio::try_join!(self.guard(), self.check_bindings())?;
        let mut manifest = target.workload.manifest();
        manifest.annotations_mut().insert(k8s::MARK.into(), k8s::request_mark(&choices.owner));
        // Old volumes that go back as they are have nothing to prove, and are run as they were.
        if choices.done.findings.is_some() {
            manifest.data["spec"]["replicas"] = choices.restored().len().into();
        }
        // In order, the first member would wait for a quorum, and the second for the first to be ready.
        if choices.method == Method::AllMembers && manifest.data["spec"]["replicas"].as_u64() > Some(1) {
            manifest.data["spec"]["podManagementPolicy"] = "Parallel".into();
        }
        k8s::create_own(&self.database.workloads(choices.is_kubedb), &manifest).await.map(drop)
    }

    /// Makes the workload what it was but for its size, whether it is there as we started it, or gone.
    ///
    /// Its pod policy cannot be patched, so for that it is made once more. It adopts the pods, and none restarts.
    pub(super) async fn reinstate_workload(&self) -> Result<()> {
        let (choices, database, target) = (self.choices(), self.database, self.target().await?);
        let (workloads, saved) = (database.workloads(choices.is_kubedb), &target.workload);
        let mut manifest = saved.manifest();
        if choices.method == Method::AllMembers && choices.done.findings.is_some() && self.has_started() {
            manifest.data["spec"]["replicas"] = choices.restored().len().into();
        }
        let policy = |workload: &kube::api::DynamicObject| workload.data["spec"]["podManagementPolicy"].clone();
        let mut found = workloads.get_opt(database.name()).await?;
        if let Some(passing) =
            found.take_if(|found| policy(found) != policy(&manifest) || found.metadata.deletion_timestamp.is_some())
        {
            if passing.metadata.deletion_timestamp.is_none() {
                try_join_all(
                    choices.restored().iter().map(|member| self.await_pod(&member.contact.pod, "exist", |_| true)),
                )
                .await?;
            }
            self.orphan_workload(&k8s::uid_of(&passing)).await?;
        }
        let found = match found {
            Some(found) => found,
            None => k8s::create_or_get(&workloads, &manifest).await?,
        };
        if found.uid() == saved.object.uid() {
            return Ok(());
        }
        // With its fields' managers back, Flux and Helm can change or drop those fields as they did before.
        let metadata = json!({"annotations": {k8s::MARK: null}, "managedFields": saved.object.metadata.managed_fields});
        k8s::merge(&workloads, database.name(), json!({"metadata": metadata})).await.map(drop)
    }

    fn has_started(&self) -> bool {
        self.journal.state_of(WORKLOAD_RESTORED) != StepState::Pending
    }

    pub(super) async fn await_pod(&self, name: &str, to: &str, is_there: impl Fn(&Pod) -> bool) -> Result<()> {
        k8s::until(self.database.progress(), &self.database.api::<Pod>(), name, |pod| {
            Ok(match pod {
                Some(pod) if is_there(pod) => Seen::Ready(()),
                _ => Seen::Waiting(format!(
                    "the pod {name} to {to} ({})",
                    pod.map_or("not made yet".into(), k8s::pod_state)
                )),
            })
        })
        .await
    }
}
