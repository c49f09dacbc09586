//! `delete`: deletes the one set that is named, pinned or not.

use futures::future::try_join_all;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::api::BACKUP;
use super::{Application, Manifest, Sets, Velero, recover, stored};
use crate::engine::{Journal, Operation, Phase, Plan, Request, Step, Summary};
use crate::failure::{Reason, Result, some_of};
use crate::history::History;
use crate::k8s;

pub struct Delete {
    velero: Velero,
    application: Application,
    set: String,
    request: Request,
}

/// Recorded first, because without its manifest nothing leads to a set's Backups.
#[derive(Clone, Serialize, Deserialize)]
pub struct Choices {
    location: String,
    set: String,
    backups: Vec<String>,
}

impl Velero {
    /// The names of the Backups in the cluster that this capture has made.
    pub(super) async fn backups_of(&self, capture: &Request) -> Result<Vec<String>> {
        let labels = format!("{}={}", k8s::MARK, k8s::request_mark(capture));
        let mut names = Vec::new();
        k8s::list_pages(&self.api(&BACKUP), &labels, false, |backup| names.push(backup.name_any())).await?;
        Ok(names)
    }
}

impl Delete {
    pub fn new(velero: Velero, application: Application, set: String, id: String) -> Self {
        let request = super::request("delete", id, &application, &(&set, &velero.location));
        Self { velero, application, set, request }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    /// The request whose label the set's Backups have.
    fn capture(&self) -> Request {
        super::request(super::capture::OPERATION, self.set.clone(), &self.application, &())
    }

    async fn sets(&self, choices: &Choices) -> Result<Sets> {
        Ok(Sets::new(self.velero.chosen_location(&choices.location).await?.bucket, &self.application))
    }

    async fn refuse_if_chosen(&self, history: &History<Manifest>) -> Result<()> {
        let chosen = recover::chosen_sets(&self.velero, history.metadata()).await?;
        chosen.get(&self.set).map_or(Ok(()), |by| Err(k8s::in_use_by(&self.set, by, &self.velero.namespace)))
    }

    async fn withdraw(&self, choices: &Choices) -> Result<()> {
        let sets = self.sets(choices).await?;
        self.refuse_if_chosen(&sets.manifests().await?).await?;
        k8s::forget_finished(&self.velero.cluster, &self.velero.namespace, &self.capture()).await?;
        sets.withdraw(&self.set).await?;
        sets.unpin(&self.set).await
    }

    async fn delete_backups(&self, choices: &Choices) -> Result<()> {
        let location = self.velero.chosen_location(&choices.location).await?;
        let capture = self.capture();
        let is_left = async |name: &String| {
            self.velero.delete_backup(&location, name, &capture).await?;
            stored::metadata(&location.bucket, name).await.map(|found| found.map(|_| name.clone()))
        };
        match some_of(try_join_all(choices.backups.iter().map(is_left)).await?.into_iter().flatten()) {
            left if left.is_empty() => {
                k8s::prune_records(&self.velero.cluster, &self.velero.namespace, &self.request).await
            }
            left => Err(Reason::BackupFailed
                .failed(format!("the set is no longer listed, but its Backups {left} are still in the bucket"))
                .hint("The notes say why.")),
        }
    }
}

impl Operation for Delete {
    type Choices = Choices;

    async fn check_rights(&self) -> Result<()> {
        self.velero.require_rights("capture", Vec::new()).await
    }

    async fn plan(&self) -> Result<Plan<Choices>> {
        let location = self.velero.find_location().await?;
        let sets = Sets::new(location.bucket.clone(), &self.application);
        let history = sets.manifests().await?;
        if !sets.is_committed(&history, &self.set) {
            let missing = sets.not_found(&history, &format!(" '{}'", self.set));
            return Err(missing.hint("`stepback list` shows the ids. `delete` takes neither a time nor latest."));
        }
        if location.read_only {
            return Err(Reason::LocationUnusable.refused(format!("the storage location {} is ReadOnly", location.name)));
        }
        tokio::try_join!(self.refuse_if_chosen(&history), self.velero.require_available(&location.name))?;
        let backups = match history.get(&self.set) {
            Some((_, set)) => set.backups().map(|backup| backup.name.clone()).collect(),
            None => self.velero.backups_of(&self.capture()).await?,
        };
        Ok(Plan::Run(Choices { location: location.name, set: self.set.clone(), backups }))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Choices>) -> Vec<Step<'a>> {
        let backups = format!("have Velero delete {}", some_of(&journal.choices().backups));
        vec![
            Step::new("SetWithdrawn", "delete the set's manifest", async || self.withdraw(&journal.choices()).await),
            Step::new("BackupsDeleted", backups, async || self.delete_backups(&journal.choices()).await),
        ]
    }

    fn summary(&self, choices: &Choices) -> Summary {
        Summary::new(format!("deleting the set '{}' of {}", choices.set, self.request.target)).fact("set", &choices.set)
    }

    /// A later capture may have used the id again.
    async fn is_void(&self, choices: &Choices, phase: Phase) -> Result<bool> {
        if phase != Phase::Succeeded {
            return Ok(false);
        }
        let sets = self.sets(choices).await?;
        Ok(sets.is_committed(&sets.manifests().await?, &choices.set))
    }
}
