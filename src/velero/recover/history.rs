//! What the records of an application's recoveries mean for other requests.

use std::collections::BTreeSet;

use super::{Choices, OPERATION};
use crate::engine::{Phase, Record, Request};
use crate::failure::Result;
use crate::k8s::{self, RecordStore};
use crate::velero::{Application, Velero};

async fn records(velero: &Velero, target: &str) -> Result<Vec<Record>> {
    k8s::records_of(&velero.cluster, &velero.namespace, target, Some(OPERATION)).await
}

/// The UIDs of the Namespaces whose sets have been recovered into the one with `namespace_uid`.
pub async fn origins(velero: &Velero, application: &Application, namespace_uid: &str) -> Result<Vec<String>> {
    let mut origins = Vec::new();
    for record in records(velero, &application.target()).await? {
        let choices: Choices = k8s::from_json("a recovery's record", &record.choices)?;
        let is_here = record.phase == Phase::Succeeded && choices.namespace_uid.as_deref() == Some(namespace_uid);
        if is_here && choices.origin != namespace_uid && !origins.contains(&choices.origin) {
            origins.push(choices.origin);
        }
    }
    Ok(origins)
}

/// The unfinished recoveries that keep captures from the target.
pub async fn holders(velero: &Velero, target: &str) -> Result<Vec<Request>> {
    Ok(records(velero, target)
        .await?
        .into_iter()
        .filter(|record| record.holds_target)
        .map(|record| record.request)
        .collect())
}

/// The claims that those have yet to fill, in the Namespace with this UID.
pub(super) async fn unfilled(velero: &Velero, target: &str, namespace_uid: Option<String>) -> Result<BTreeSet<String>> {
    let mut claims = BTreeSet::new();
    for record in records(velero, target).await?.iter().filter(|record| record.holds_target) {
        let choices: Choices = k8s::from_json("a recovery's record", &record.choices)?;
        claims.extend(choices.volumes.unfilled.into_iter().filter(|_| choices.namespace_uid == namespace_uid));
    }
    Ok(claims)
}

pub async fn release(velero: &Velero, holders: &[Request]) -> Result<()> {
    let let_go = |record: &mut Record| {
        record.holds_target = false;
        Ok(())
    };
    for holder in holders {
        RecordStore::of_other(&velero.cluster, &velero.namespace, holder).amend(let_go).await?;
    }
    Ok(())
}
