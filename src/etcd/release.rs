//! `release`: lets go of the volumes that a finished restore or rollback has kept.

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::history::{choices_in, no_restore};
use super::volume::Volume;
use super::{Database, restore, rollback};
use crate::engine::{Journal, Operation, Phase, Plan, Request, Step, Summary};
use crate::failure::{Result, some_of};

pub struct Release {
    database: Database,
    request: Request,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Choices {
    keeper: Request,
    volumes: Vec<Volume>,
}

impl Release {
    pub fn new(database: Database, id: String) -> Self {
        Self { request: database.request("release", id, &()), database }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    async fn release(&self, choices: &Choices) -> Result<()> {
        try_join_all(choices.volumes.iter().map(|volume| self.database.let_go(volume))).await?;
        self.database.mark_released(&choices.keeper, |_| {}).await
    }
}

impl Operation for Release {
    type Choices = Choices;

    async fn check_rights(&self) -> Result<()> {
        self.database.require_release_rights().await
    }

    /// An unfinished restore holds its target, so the runner has refused before this is asked.
    async fn plan(&self) -> Result<Plan<Choices>> {
        let (database, id) = (&self.database, &self.request.id);
        let restore =
            database.record_of(restore::OPERATION, id).await?.ok_or_else(|| no_restore(&database.namespace, id))?;
        let records = [Some(restore), database.record_of(rollback::OPERATION, id).await?];
        for record in records.into_iter().flatten().filter(|record| record.phase == Phase::Succeeded) {
            let volumes: Vec<Volume> = choices_in(&record)?.kept().cloned().collect();
            if !volumes.is_empty() {
                return Ok(Plan::Run(Choices { keeper: record.request, volumes }));
            }
        }
        Ok(Plan::DoneBefore(Summary::new(format!("'{id}' keeps no volume"))))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Choices>) -> Vec<Step<'a>> {
        let summary = "put the kept volumes' reclaim policies back, which destroys their data";
        vec![Step::new("VolumesReleased", summary, async || self.release(&journal.choices()).await)]
    }

    fn summary(&self, choices: &Choices) -> Summary {
        let names: Vec<_> = choices.volumes.iter().map(|volume| &volume.name).collect();
        Summary::new(format!("the volumes {}", some_of(&names))).fact("releasedVolumes", names)
    }

    /// What is kept is asked anew each time: a rollback may have come between two releases.
    async fn is_void(&self, _: &Choices, phase: Phase) -> Result<bool> {
        Ok(phase == Phase::Succeeded)
    }
}
