//! The records of a database's restores, for the commands that follow one.

use super::swap::Choices;
use super::{Database, restore};
use crate::engine::{Record, Request};
use crate::failure::{Failure, Reason, Result, some_of};
use crate::k8s::{self, Cluster, RecordStore};

impl Database {
    /// The database that a recorded restore was for, so that the commands that follow it need no document.
    pub async fn of_restore(cluster: Cluster, namespace: String, id: &str) -> Result<Self> {
        let mut records = k8s::records_by(&cluster, &namespace, restore::OPERATION).await?;
        records.retain(|record| record.request.id == id);
        match records.as_slice() {
            [record] => Ok(Self { settings: choices_in(record)?.settings, cluster, namespace }),
            [] => Err(no_restore(&namespace, id)),
            _ => {
                let targets = some_of(records.iter().map(|record| &record.request.target));
                Err(Reason::InvalidOption
                    .refused(format!("'{id}' names restores of {targets}"))
                    .hint("Give the document."))
            }
        }
    }

    pub(super) async fn record_of(&self, operation: &str, id: &str) -> Result<Option<Record>> {
        let records = k8s::records_of(&self.cluster, &self.namespace, &self.target(), Some(operation)).await?;
        Ok(records.into_iter().find(|record| record.request.id == id))
    }

    /// Records that a request no longer keeps any volume.
    pub(super) async fn mark_released(&self, request: &Request, change: impl FnOnce(&mut Record)) -> Result<()> {
        let release = |record: &mut Record| {
            let mut choices = choices_in(record)?;
            choices.done.released = true;
            (record.summary.facts, record.choices) = (choices.summary().facts, serde_json::json!(choices));
            change(record);
            Ok(())
        };
        RecordStore::of_other(&self.cluster, &self.namespace, request).amend(release).await
    }
}

pub fn choices_in(record: &Record) -> Result<Choices> {
    k8s::from_json("the restore's record", &record.choices)
}

pub fn no_restore(namespace: &str, id: &str) -> Failure {
    let missing =
        Reason::RequestNotFound.refused(format!("there is no record of a restore '{id}' in the namespace {namespace}"));
    missing
        .hint("Check --request-id and --namespace. A restore that was refused has changed nothing, and has no record.")
}
