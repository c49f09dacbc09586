//! What the records of an application's recoveries mean for other requests.

use std::collections::{BTreeMap, BTreeSet};

use super::{Choices, OPERATION};
use crate::engine::{Phase, Record, Request};
use crate::failure::Result;
use crate::history::Lineage;
use crate::k8s::{self, RecordStore};
use crate::velero::{Application, Manifest, Velero};

async fn records(velero: &Velero, target: &str) -> Result<Vec<Record>> {
    k8s::records_of(&velero.cluster, &velero.namespace, target, Some(OPERATION)).await
}

/// What a finished recovery has brought into its Namespace.
pub struct Recovery {
    /// Absent for a drill, and in records of the first release.
    pub lineage: Option<Lineage>,
    /// The UID of the Namespace that the set was captured from.
    pub origin: String,
    /// How many objects of each type its steps selected.
    pub restored: BTreeMap<String, usize>,
}

/// The finished recoveries into the Namespace with this UID, whichever documents they came from. The latest is last.
pub async fn recoveries_into(velero: &Velero, namespace: &str, namespace_uid: &str) -> Result<Vec<Recovery>> {
    let in_namespace = Application { namespace: namespace.to_owned(), name: String::new() }.target();
    let is_wanted = |target: &str, phase| phase == Phase::Succeeded && target.starts_with(&in_namespace);
    let records = k8s::records_where::<Choices>(&velero.cluster, &velero.namespace, OPERATION, is_wanted).await?;
    let here = records.into_iter().filter(|(_, choices)| choices.namespace_uid.as_deref() == Some(namespace_uid));
    Ok(here
        .map(|(_, Choices { lineage, origin, selected, .. })| Recovery { lineage, origin, restored: selected })
        .collect())
}

/// From each of these sets that an unfinished recovery or drill has chosen, to that request's record.
pub async fn chosen_sets(velero: &Velero, sets: &[Manifest]) -> Result<BTreeMap<String, Record>> {
    let mut chosen = BTreeMap::new();
    // A drill's target is the namespace that it recovers into, so the records of all targets are read.
    let is_unfinished = |_: &str, phase| phase != Phase::Succeeded;
    let records = k8s::records_where::<Choices>(&velero.cluster, &velero.namespace, OPERATION, is_unfinished).await?;
    for (record, choices) in records {
        if sets.iter().any(|set| set.request_id == choices.set && set.namespace_uid == choices.origin) {
            chosen.insert(choices.set, record);
        }
    }
    Ok(chosen)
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
