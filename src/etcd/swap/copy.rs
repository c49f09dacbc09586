//! For a rollback: stages new volumes from the most advanced of the old members' databases, which are only read.

use futures::future::try_join_all;

use super::stage::STAGE;
use super::{Source, Swap};
use crate::etcd::access::Target;
use crate::etcd::datadir::{Order, Remains};
use crate::etcd::helper::pod::Placement;
use crate::etcd::helper::{Action, Task};
use crate::etcd::volume::Volume;
use crate::failure::Result;
use crate::k8s;

const READ: &str = "read";

impl Swap<'_> {
    pub async fn copy_old_data(self) -> Result<()> {
        let choices = self.choices();
        let Source::OldVolumes { restore, volumes, .. } = &choices.source else { return Ok(()) };
        if choices.done.incoming.is_empty() {
            let target = self.target().await?;
            tokio::try_join!(self.find_user(&target), self.remove_inspectors(restore, volumes))?;
            let remains =
                try_join_all(volumes.iter().enumerate().map(|(index, volume)| self.look_into(&target, index, volume)))
                    .await?;
            let usable = remains.into_iter().enumerate().filter_map(|(index, remains)| Some((index, remains?)));
            // A member that was not running may be left over from an earlier cluster, whose log was longer.
            match usable.max_by_key(|(index, remains)| (choices.was_running(volumes[*index].member), remains.index)) {
                Some((best, remains)) => self.copy_from(&target, best, remains.size).await?,
                None => {
                    self.database
                        .progress()
                        .note("the old volumes hold no usable database, so they go back as they are");
                    self.record(|done| done.incoming.clone_from(volumes)).await?;
                }
            }
        }
        tokio::try_join!(self.remove_readers(), self.park_incoming()).map(drop)
    }

    async fn look_into(&self, target: &Target, index: usize, volume: &Volume) -> Result<Option<Remains>> {
        let choices = self.choices();
        let (reader, member) = (self.helper(&choices.owner, READ, index), choices.layout.member(volume.member));
        self.database.park(volume).await?;
        self.database.bind(volume, self.claim(&target.workload, k8s::own_metadata(&reader.name, reader.owner))).await?;
        let setup = self.setup(&target.workload, volume.member, &reader.name, Placement::Anywhere);
        reader
            .start(
                &setup,
                &Task { action: Action::Stay, order: Order { paths: member.paths.clone(), ..Order::default() } },
            )
            .await?;
        reader.await_start(&format!("the old volume {}", volume.name)).await?;
        reader.remains().await
    }

    async fn copy_from(&self, target: &Target, best: usize, size: u64) -> Result<()> {
        let choices = self.choices();
        let (reader, count) = (self.helper(&choices.owner, READ, best), choices.restored().len());
        let receivers: Vec<_> = (0..count).map(|member| self.helper(&choices.owner, STAGE, member)).collect();
        try_join_all(receivers.iter().enumerate().map(async |(member, receiver)| {
            // One from an earlier attempt has had part of the stream.
            receiver.remove().await?;
            let task = Task { action: Action::Receive(size), order: self.order(target, member) };
            self.start_staging(receiver, target, member, &task).await
        }))
        .await?;
        let meter = self.database.progress().transfer("copying the old database", size * count as u64);
        let findings = try_join_all(receivers.iter().map(async |receiver| {
            reader.export_to(receiver, size, &meter).await?;
            receiver.result().await
        }));
        self.accept_staged(findings.await?).await
    }

    pub async fn remove_readers(self) -> Result<()> {
        let choices = self.choices();
        let Source::OldVolumes { volumes, .. } = &choices.source else { return Ok(()) };
        let readers: Vec<_> = (0..volumes.len()).map(|index| self.helper(&choices.owner, READ, index)).collect();
        try_join_all(readers.iter().map(|reader| self.remove_helper(reader))).await.map(drop)
    }
}
