//! Looks into the replaced volumes before they are released.
//!
//! By now the restored cluster serves, so this is no downtime, and nothing can write to them after the look.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::timeout;

use super::Swap;
use crate::engine::Request;
use crate::etcd::datadir::Order;
use crate::etcd::helper::pod::{Helper, Placement, Setup};
use crate::etcd::helper::{Action, Task};
use crate::etcd::volume::Volume;
use crate::failure::{Class, Reason, Result, some_of};
use crate::k8s;

const INSPECT: &str = "inspect";
/// Time for a cloud disk to be attached again. A volume on a node that is lost never is.
const PATIENCE: Duration = Duration::from_secs(120);

impl Swap<'_> {
    pub async fn inspect_old_volumes(self) -> Result<()> {
        let choices = self.choices();
        let volumes = &choices.done.outgoing;
        if !choices.done.is_inspected && choices.reason_to_keep().is_none() {
            let found = try_join_all(volumes.iter().enumerate().map(|(index, volume)| self.inspect(index, volume)));
            let unsaved = Some(some_of(found.await?.into_iter().flatten())).filter(|reasons| !reasons.is_empty());
            self.record(|done| {
                done.is_inspected = true;
                done.unsaved = unsaved;
            })
            .await?;
        }
        self.remove_inspectors(&choices.owner, volumes).await
    }

    /// Why the volume must be kept, if it must.
    async fn inspect(&self, index: usize, volume: &Volume) -> Result<Option<String>> {
        let limit = PATIENCE.min(self.database.settings.timeout / 2);
        let choices = self.choices();
        let named = |why: &str| Some(format!("{} ({}) {why}", choices.layout.member(volume.member).claim, volume.name));
        if !self.has_saved_keys(volume) {
            return Ok(named("was not shown to have the saved data: its member was stopped, retired or differed"));
        }
        let helper = self.helper(&choices.owner, INSPECT, index);
        let why = match timeout(limit, self.run_inspector(&helper, volume)).await {
            Ok(Ok(None)) => return Ok(None),
            Ok(Ok(Some(why))) => why,
            Ok(Err(failure)) if failure.class == Class::Interrupted || failure.reason == Reason::ApiUnavailable => {
                return Err(failure);
            }
            Ok(Err(failure)) => format!("could not be inspected: {}", failure.message),
            Err(_) => format!("could not be mounted and inspected in {limit:.0?}"),
        };
        Ok(named(&why))
    }

    /// Only a live member can show that. Neither a revision nor a cluster id on a volume tells one history from another.
    fn has_saved_keys(&self, volume: &Volume) -> bool {
        let choices = self.choices();
        let pod = &choices.layout.member(volume.member).contact.pod;
        // If its PVC was replaced in the middle of the restore, nobody knows from which volume it answered.
        let has_one_volume = choices.done.outgoing.iter().filter(|other| other.member == volume.member).count() == 1;
        has_one_volume && choices.done.save.as_ref().is_some_and(|save| save.agreeing_pods.contains(pod))
    }

    async fn run_inspector(&self, helper: &Helper<'_>, volume: &Volume) -> Result<Option<String>> {
        let choices = self.choices();
        let target = self.target().await?;
        let member = choices.layout.member(volume.member);
        let pvc = self.claim(&target.workload, k8s::own_metadata(&helper.name, helper.owner));
        self.database.bind(volume, pvc).await?;

        // The whole volume is mounted, because other containers may have other subPaths on it.
        let setup =
            Setup { sub_path: None, ..self.setup(&target.workload, volume.member, &helper.name, Placement::Anywhere) };
        let paths = member.paths.under(member.sub_path.as_deref().unwrap_or_default().as_ref());
        helper.start(&setup, &Task { action: Action::Inspect {}, order: Order { paths, ..Order::default() } }).await?;
        helper.await_start(&format!("the old volume {}", volume.name)).await?;
        helper.result().await
    }

    /// Frees the volumes that `restore` has replaced from its inspectors, however far those have got.
    pub(super) async fn remove_inspectors(&self, restore: &Request, volumes: &[Volume]) -> Result<()> {
        let removed = volumes.iter().enumerate().map(async |(index, volume)| {
            self.remove_helper(&self.helper(restore, INSPECT, index)).await?;
            self.database.withdraw_offer(volume).await
        });
        try_join_all(removed).await.map(drop)
    }
}
