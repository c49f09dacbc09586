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

impl Verify {
    async fn check_volume_data(&self, set: &Manifest) -> Result<()> {
        if set.has_volume_files() && !stored::has_file_repository(&self.sets.bucket, &set.namespace).await? {
            let place = self.sets.bucket.url(&format!("kopia/{}/", set.namespace));
            let gone =
                Reason::SetDamaged.failed(format!("the files of the set's PVCs are gone: {place} has no repository"));
            return Err(
                gone.hint("Do not rely on this set. Check the bucket's lifecycle rules, and capture a new one.")
            );
        }
        self.progress.note("only Velero can read the data of the set's PVCs; a drill with --into-namespace checks it");
        Ok(())
    }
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
        if manifest.pvcs.values().any(|pvc| pvc.has_data) {
            let summary = "see that Velero's repository of volume data is there";
            steps.push(Step::new("VerifyVolumeData", summary, async || {
                self.check_volume_data(&journal.choices()).await
            }));
        }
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
