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

/// The lineage of the Namespace after its finished recoveries, whichever documents they came from.
pub async fn recovered_lineage(
    velero: &Velero,
    namespace: &str,
    namespace_uid: &str,
    otherwise: Lineage,
) -> Result<Lineage> {
    let mut lineage = otherwise;
    let in_namespace = Application { namespace: namespace.to_owned(), name: String::new() }.target();
    let is_wanted = |target: &str, phase| phase == Phase::Succeeded && target.starts_with(&in_namespace);
    for (_, choices) in k8s::records_where::<Choices>(&velero.cluster, &velero.namespace, OPERATION, is_wanted).await? {
        if choices.namespace_uid.as_deref() != Some(namespace_uid) {
            continue;
        }
        match choices.lineage {
            Some(recovered) => lineage = recovered,
            // The first release recorded only a UID. So does a drill, whose UID no set of this namespace has.
            None if choices.origin != lineage.origin && !lineage.restored_from.contains(&choices.origin) => {
                lineage.restored_from.push(choices.origin);
            }
            None => {}
        }
    }
    Ok(lineage)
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
