//! `verify`: reads a committed set again, and checks every byte against its manifest.

use super::stored::{self, Depth};
use super::{Manifest, SetChoice, Sets};
use crate::engine::{Journal, Operation, Plan, Progress, Step, Summary};
use crate::failure::{Reason, Result, some_of};

pub struct Verify {
    pub sets: Sets,
    pub choice: SetChoice,
    pub allow_empty_volumes: bool,
    pub progress: Progress,
}

impl Operation for Verify {
    type Choices = Manifest;

    async fn plan(&self) -> Result<Plan<Manifest>> {
        Ok(Plan::Run(self.sets.choose(&self.choice, &self.progress).await?))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Manifest>) -> Vec<Step<'a>> {
        let manifest = journal.choices();
        let ids = std::iter::once("VerifyFoundation".to_owned());
        let ids = ids.chain(manifest.groups.iter().map(|backup| format!("Verify--{}", backup.group)));
        let ids = ids.chain(manifest.volumes.iter().map(|backup| format!("VerifyVolumes--{}", backup.group)));
        let steps = ids.zip(manifest.backups().cloned()).map(|(id, backup)| {
            Step::new(id, format!("check the {} files of {}", backup.files.len(), backup.name), async move || {
                let meter = self.progress.transfer(format_args!("reading {}", backup.name), backup.size());
                let read = stored::reread(&self.sets.bucket, &backup, Depth::Bytes, &meter).await;
                read.map(drop).map_err(|failure| failure.hint("Do not rely on this set: capture a new one."))
            })
        });
        let mut steps: Vec<Step> = steps.collect();
        if !manifest.incomplete.is_empty() && !self.allow_empty_volumes {
            let lacking = format!("the set lacks the data of the PVCs {}", some_of(&manifest.incomplete));
            let failure = Reason::BackupIncomplete.failed(lacking).hint("Its capture's report says why.");
            steps.push(Step::new("VerifyComplete", "check that it has its PVCs' data", async move || {
                Err(failure.clone())
            }));
        }
        steps
    }

    fn summary(&self, manifest: &Manifest) -> Summary {
        manifest.summary()
    }
}
