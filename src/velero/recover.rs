//! `recover`: checks one committed set, imports its Backups, restores the foundation, then each step in order.

mod foundation;
mod plan;
mod restore;

use std::collections::BTreeMap;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::OnceCell;

use self::plan::CheckedSet;
use super::api::BACKUP;
use super::location::Location;
use super::{Application, SetChoice, Sets, Velero, stored};
use crate::engine::{Journal, Operation, Phase, Plan, Request, Step, Summary};
use crate::failure::{Reason, Result};
use crate::spec::RecoverStep;
use crate::{k8s, names};

const OPERATION: &str = "recover";

pub struct Recover {
    velero: Velero,
    /// Whose sets these are.
    source: Application,
    /// The same, unless the request names another namespace.
    destination: Application,
    order: Vec<RecoverStep>,
    choice: SetChoice,
    request: Request,
    /// Every run checks the set once, before it does anything with it.
    checked: OnceCell<(Location, CheckedSet)>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choices {
    nonce: String,
    location: String,
    set: String,
    /// The UID of the Namespace that the set was captured from.
    origin: String,
    summary: Summary,
    /// For each step, its group and how many objects it selects.
    steps: Vec<(String, usize)>,
    /// Of the Namespace that is recovered into, once it exists.
    namespace_uid: Option<String>,
    /// By the index of the step, with the foundation last: how many Restores have failed.
    attempts: BTreeMap<usize, u32>,
}

impl Recover {
    pub fn new(
        velero: Velero,
        source: Application,
        into_namespace: Option<String>,
        order: Vec<RecoverStep>,
        choice: SetChoice,
        id: String,
    ) -> Self {
        let namespace = into_namespace.unwrap_or_else(|| source.namespace.clone());
        let destination = Application { namespace, ..source.clone() };
        let request =
            super::request(OPERATION, id, &destination, &(&order, &choice, &source.namespace, &velero.location));
        Self { velero, source, destination, order, choice, request, checked: OnceCell::new() }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    /// A recovery into another namespace leaves everything outside that namespace alone.
    fn is_drill(&self) -> bool {
        self.destination.namespace != self.source.namespace
    }

    async fn checked(&self, choices: &Choices) -> Result<&(Location, CheckedSet)> {
        let check = async || {
            let location = self.velero.chosen_location(&choices.location).await?;
            self.check(location, &SetChoice::Id(choices.set.clone())).await
        };
        self.checked.get_or_try_init(check).await
    }

    async fn check(&self, location: Location, choice: &SetChoice) -> Result<(Location, CheckedSet)> {
        let sets = Sets::new(location.bucket.clone(), &self.source);
        let (manifest, served) = tokio::try_join!(sets.choose(choice), k8s::discover(&self.velero.cluster.client))?;
        let checked = self.check_set(&location.bucket, manifest, served).await?;
        Ok((location, checked))
    }

    /// Does what Velero's sync would do within a minute or two: a Restore needs its Backup as an object.
    async fn import(&self, choices: &Choices) -> Result<()> {
        let (location, set) = self.checked(choices).await?;
        let import = async |name: &String| {
            let gone = || Reason::SetDamaged.failed(format!("the Backup {name} has gone from the bucket"));
            let stored = stored::metadata(&location.bucket, name).await?.ok_or_else(gone)?;
            let (labels, annotations) = (stored.metadata.labels, stored.metadata.annotations);
            let metadata = ObjectMeta { name: Some(name.clone()), labels, annotations, ..ObjectMeta::default() };
            let mut backup = BACKUP.object(metadata, stored.data);
            backup.labels_mut().insert("velero.io/storage-location".into(), location.name.clone());
            backup.data["spec"]["storageLocation"] = json!(location.name);
            // Velero deletes an expired Backup from the bucket the moment that it sees one.
            backup.data["status"]["expiration"].take();
            k8s::create_own(&self.velero.api(&BACKUP), &backup).await
        };
        try_join_all(set.manifest.backups().map(|backup| import(&backup.name))).await.map(drop)
    }
}

impl Operation for Recover {
    type Choices = Choices;

    async fn check_rights(&self) -> Result<()> {
        self.velero.require_rights("recover", k8s::rights_of("recover-cluster", None)).await
    }

    async fn plan(&self) -> Result<Plan<Choices>> {
        let check = async || self.check(self.velero.find_location().await?, &self.choice).await;
        let (location, set) = self.checked.get_or_try_init(check).await?;
        self.velero.require_available(&location.name).await?;
        Ok(Plan::Run(Choices {
            nonce: names::random(),
            location: location.name.clone(),
            set: set.manifest.request_id.clone(),
            origin: set.manifest.namespace_uid.clone(),
            summary: set.manifest.summary(),
            steps: set.steps.iter().map(|step| (step.group.clone(), step.objects.len())).collect(),
            namespace_uid: None,
            attempts: BTreeMap::new(),
        }))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Choices>) -> Vec<Step<'a>> {
        let first = [
            Step::new("Import", "make the set's Backups known to Velero", async || {
                self.import(&journal.choices()).await
            }),
            Step::new("RestoreFoundation", "restore the Namespace and the definitions", async || {
                self.restore_foundation(journal).await
            }),
        ];
        let ordered = journal.choices().steps.clone().into_iter().enumerate().map(|(index, (group, objects))| {
            let summary = format!("restore {objects} objects from the group '{group}'");
            Step::new(format!("Restore-{}--{group}", index + 1), summary, async move || {
                self.restore_step(journal, index).await
            })
        });
        first.into_iter().chain(ordered).collect()
    }

    fn summary(&self, choices: &Choices) -> Summary {
        choices.summary.clone()
    }

    async fn is_void(&self, choices: &Choices) -> Result<bool> {
        let Some(uid) = &choices.namespace_uid else { return Ok(false) };
        let namespace =
            self.velero.cluster.global_api::<Namespace>().get_metadata_opt(&self.destination.namespace).await?;
        Ok(namespace.is_none_or(|now| now.uid().as_ref() != Some(uid) || now.metadata.deletion_timestamp.is_some()))
    }
}

/// The UIDs of the Namespaces whose sets have been recovered into the one with `namespace_uid`.
pub async fn origins(velero: &Velero, application: &Application, namespace_uid: &str) -> Result<Vec<String>> {
    let mut origins = Vec::new();
    for record in k8s::records_of(&velero.cluster, &velero.namespace, &application.target(), Some(OPERATION)).await? {
        let choices: Choices = k8s::from_json("a recovery's record", &record.choices)?;
        let is_here = record.phase == Phase::Succeeded && choices.namespace_uid.as_deref() == Some(namespace_uid);
        if is_here && choices.origin != namespace_uid && !origins.contains(&choices.origin) {
            origins.push(choices.origin);
        }
    }
    Ok(origins)
}
