//! `delete`: deletes the one snapshot that is named, pinned or not.

use super::Database;
use crate::engine::{Journal, Operation, Plan, Request, Step, Summary};
use crate::failure::{Reason, Result};
use crate::k8s;

pub struct Delete {
    database: Database,
    /// As the user wrote it.
    snapshot: String,
    request: Request,
}

impl Delete {
    pub fn new(database: Database, snapshot: String, id: String) -> Self {
        let request = database.request("delete", id, &(&database.settings.repository.name, &snapshot));
        Self { database, snapshot, request }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    async fn refuse_if_chosen(&self, path: &str) -> Result<()> {
        let chosen = self.database.chosen_snapshots().await?;
        chosen.get(path).map_or(Ok(()), |by| Err(k8s::in_use_by(path, by, &self.database.namespace)))
    }

    async fn delete(&self, path: &String) -> Result<()> {
        let (snapshots, ()) = tokio::try_join!(self.database.s3_repository(), self.refuse_if_chosen(path))?;
        self.database.forget_request_of(&snapshots.history().await?, path).await?;
        snapshots.delete_all([path].into_iter()).await?;
        snapshots.unpin(path).await?;
        k8s::prune_records(&self.database.cluster, &self.database.namespace, &self.request).await
    }
}

impl Operation for Delete {
    /// The snapshot's path.
    type Choices = String;

    async fn check_rights(&self) -> Result<()> {
        self.database.require_snapshot_rights().await
    }

    async fn plan(&self) -> Result<Plan<String>> {
        let snapshots = self.database.s3_repository().await?;
        let history = snapshots.history().await?;
        let path = snapshots.path_of(&history, &self.snapshot);
        if !history.has_metadata_of(&path) {
            let missing = format!("{} is no snapshot of {}", snapshots.bucket.url(&path), self.request.target);
            let hint = "`stepback list` shows the names. `delete` takes no time, and no file of another tool's.";
            return Err(Reason::SnapshotNotFound.refused(missing).hint(hint));
        }
        self.refuse_if_chosen(&path).await?;
        Ok(Plan::Run(path))
    }

    fn steps<'a>(&'a self, journal: &'a Journal<String>) -> Vec<Step<'a>> {
        let summary = "delete its metadata, and then the snapshot";
        vec![Step::new("SnapshotDeleted", summary, async || self.delete(&journal.choices()).await)]
    }

    fn summary(&self, path: &String) -> Summary {
        Summary::new(format!("deleting the snapshot {path}")).fact("snapshot", path)
    }
}
