//! Takes hold of the target, and saves what the teardown is about to delete. Letting go puts it all back.

use std::collections::BTreeMap;
use std::rc::Rc;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Secret};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::stage::STAGE;
use super::{Done, Hold, Source, Swap, own_name};
use crate::engine::Request;
use crate::etcd::Database;
use crate::etcd::access::Target;
use crate::etcd::layout::Layout;
use crate::etcd::workload::Workload;
use crate::failure::{Failure, Reason, Result};
use crate::k8s::{self, SecretData};

const SAVED: &str = "saved";
const WORKLOAD_KEY: &str = "workload.json";
const MANAGERS_KEY: &str = "cluster-state-managers.json";

pub fn changed_meanwhile(what: &str) -> Failure {
    Reason::TargetChanged
        .refused(format!("{what} since this request was planned"))
        .hint("Start it again, and it plans anew.")
}

/// For a request that has no record. What an earlier run of it has made was made for choices that are now lost.
pub async fn refuse_leftovers(database: &Database, request: &Request) -> Result<()> {
    let (secrets, claims) = (database.api::<Secret>(), database.api::<PersistentVolumeClaim>());
    let (saved, staged) = (own_name(database, request, SAVED), own_name(database, request, &format!("{STAGE}-0")));
    let label = format!("{}={}", k8s::MARK, k8s::request_mark(request));
    let hint = match tokio::try_join!(secrets.get_metadata_opt(&saved), claims.get_metadata_opt(&staged))? {
        (None, None) => return Ok(()),
        (None, Some(_)) => format!(
            "It had only been staging. Delete the pods, PVCs and Secrets with the label {label}, and start it again."
        ),
        (Some(_), _) => format!(
            "The Secret {saved} has the workload as it was, and volumes that it has replaced are on Retain. \
             docs/failure-modes.md has the way back, under \"A lost record\", for the label {label}."
        ),
    };
    let lost = Reason::TargetHeld.refused(format!("'{}' has been started before, and its record is gone", request.id));
    Err(lost.hint(hint))
}

impl Database {
    pub(in crate::etcd) async fn saved_workload(&self, hold: &Hold, is_kubedb: bool) -> Result<Workload> {
        let text = SecretData::require(&self.api(), &hold.secret).await?.text(WORKLOAD_KEY).unwrap_or_default();
        let damaged =
            |_| Reason::UnreadableData.failed(format!("the saved workload in the Secret {} is damaged", hold.secret));
        let object: DynamicObject = serde_json::from_str(&text).map_err(damaged)?;
        let etcd = if is_kubedb { Some(self.etcds().get(&object.name_any()).await?) } else { None };
        Workload::new(object, etcd)
    }
}

impl Swap<'_> {
    pub(super) async fn take_hold(self) -> Result<()> {
        self.journal.hold_target().await?;
        if self.choices().done.hold.is_none() {
            self.save_target().await?;
        }
        self.keep_paused().await?;
        if let Some(Hold { pause: Some(pause), .. }) = &self.choices().done.hold {
            self.database.pause_backups(pause).await?;
        }
        Ok(())
    }

    /// Others can lift a pause, so this is repeated before each step that depends on it.
    pub(super) async fn keep_paused(&self) -> Result<()> {
        let Some(hold) = &self.choices().done.hold else { return Ok(()) };
        self.database.pause_reconcilers(&hold.reconcilers).await?;
        if hold.pause.is_some() { self.database.pause_provisioner().await } else { Ok(()) }
    }

    async fn save_target(&self) -> Result<()> {
        let (choices, database) = (self.choices(), self.database);
        let target = database.find_target().await?;
        self.check_layout(&target).await?;
        let (name, secrets) = (self.own_name(SAVED), database.api::<Secret>());
        let managers = state_of(&choices.layout, &target).map(ResourceExt::managed_fields);
        let saved = [(WORKLOAD_KEY, json!(target.workload.object)), (MANAGERS_KEY, json!(managers))];
        let data = saved.map(|(key, value)| (key.to_owned(), ByteString(value.to_string().into()))).into();
        k8s::delete_own(&secrets, &name, &choices.owner).await?;
        k8s::create_own(
            &secrets,
            &Secret { metadata: k8s::own_metadata(&name, &choices.owner), data: Some(data), ..Secret::default() },
        )
        .await?;

        let reconcilers = database.find_reconcilers(&target).await?;
        let pause = match &target.workload.kubedb {
            Some(etcd) => Some(database.plan_pause(etcd).await?),
            None => None,
        };
        self.record(|done| {
            done.hold = Some(Hold { secret: name, pause, reconcilers });
            // A rollback comes with the values from before its restore.
            done.cluster_state.get_or_insert_with(|| cluster_state(&choices.layout, &target));
        })
        .await?;
        self.context.target.replace(Some(Rc::new(target)));
        Ok(())
    }

    pub(super) async fn check_layout(&self, target: &Target) -> Result<()> {
        let choices = self.choices();
        let now = self.database.layout_of(target).await?;
        // A release that went by `replicas` may have planned for fewer members, and a rollback cannot plan anew by now.
        let is_earlier_rollback = choices.replicas.is_none() && matches!(choices.source, Source::OldVolumes { .. });
        if choices.layout.covers(&now) || (is_earlier_rollback && now.members.starts_with(&choices.layout.members)) {
            return Ok(());
        }
        Err(changed_meanwhile("the members, their names, their paths or their PVCs have changed"))
    }

    /// Before each step that deletes or starts something: nothing else may be at work on the members.
    pub(super) async fn guard(&self) -> Result<()> {
        let choices = self.choices();
        self.keep_paused().await?;
        let found = self.database.workloads(choices.is_kubedb).get_metadata_opt(self.database.name()).await?;
        if found.is_some_and(|found| k8s::mark_on(&found) != Some(&k8s::request_mark(&choices.owner))) {
            let back = Reason::TargetChanged.failed("something has made the workload again in the middle of the swap");
            return Err(back.hint("No volume is lost. Pause whatever manages it, and roll back."));
        }
        Ok(())
    }

    /// `None` removes a key.
    pub(super) async fn set_cluster_state(&self, values: &BTreeMap<String, Option<String>>) -> Result<()> {
        let Some(state) = &self.choices().layout.cluster_state else { return Ok(()) };
        k8s::merge(&self.database.api::<ConfigMap>(), &state.config_map, json!({"data": values})).await.map(drop)
    }

    /// Gives the ConfigMap's keys back to their managers. Whoever applies it would otherwise conflict with us.
    pub(super) async fn disown_cluster_state(&self) -> Result<()> {
        let choices = self.choices();
        let (Some(state), Some(hold)) = (&choices.layout.cluster_state, &choices.done.hold) else { return Ok(()) };
        let saved = SecretData::require(&self.database.api(), &hold.secret).await?;
        let Ok(Value::Array(managers)) = serde_json::from_slice(saved.bytes(MANAGERS_KEY)) else { return Ok(()) };
        let patch = json!({"metadata": {"managedFields": managers}});
        k8s::merge_if_there(&self.database.api::<ConfigMap>(), &state.config_map, patch).await
    }

    pub(super) async fn let_go_of_target(&self) -> Result<()> {
        let choices = self.choices();
        if let Some(hold) = &choices.done.hold {
            if let Some(pause) = &hold.pause {
                self.database.resume(pause).await?;
            }
            self.database.resume_reconcilers(&hold.reconcilers).await?;
        }
        self.record(|done| done.hold = None).await?;
        let restore = if let Source::OldVolumes { restore, .. } = &choices.source { Some(restore) } else { None };
        for owner in restore.into_iter().chain([&choices.owner]) {
            k8s::delete_own(&self.database.api::<Secret>(), &own_name(self.database, owner, SAVED), owner).await?;
        }
        Ok(())
    }

    /// Takes back every step before the members stop.
    pub async fn undo(self) -> Result<()> {
        if self.choices().done.hold.is_some() {
            self.reinstate_workload().await?;
        }
        self.unstage().await?;
        self.discard_unfinished_save().await;
        for volume in &self.choices().done.outgoing {
            self.database.unpark(volume).await?;
        }
        self.let_go_of_target().await?;
        self.record(|done| *done = Done::default()).await
    }

    /// Takes back a rollback's copy, before which it has changed nothing.
    pub async fn undo_copy(self) -> Result<()> {
        self.unstage().await?;
        self.remove_readers().await?;
        self.record(|done| done.is_undone = true).await
    }
}

fn state_of<'a>(layout: &Layout, target: &'a Target) -> Option<&'a ConfigMap> {
    target.sources.config_maps.get(&layout.cluster_state.as_ref()?.config_map)
}

fn cluster_state(layout: &Layout, target: &Target) -> BTreeMap<String, Option<String>> {
    let Some(state) = &layout.cluster_state else { return BTreeMap::new() };
    let data = state_of(layout, target).and_then(|found| found.data.as_ref());
    let keys = [&state.cluster_key].into_iter().chain(&state.state_key).chain(&state.token_key);
    keys.map(|key| (key.clone(), data.and_then(|data| data.get(key)).cloned())).collect()
}
