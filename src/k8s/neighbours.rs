//! What a request that deletes backups must know of other requests' records.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde::de::DeserializeOwned;

use super::records::{OPERATION_LABEL, decode, key, record_name};
use super::{Cluster, RecordStore, from_json};
use crate::engine::{Phase, Record, Request, Store};
use crate::failure::{Failure, Reason, Result};

/// The records of an operation whose target and phase are wanted, with their choices. The latest comes last.
///
/// They are many and large, so only the wanted ones are fetched. One that is damaged cannot be resumed, and may be
/// another application's, so it is passed over.
pub async fn records_where<C: DeserializeOwned>(
    cluster: &Cluster,
    namespace: &str,
    operation: &str,
    is_wanted: impl Fn(&str, Phase) -> bool,
) -> Result<Vec<(Record, C)>> {
    let api: Api<ConfigMap> = cluster.api(namespace);
    let listed = api.list_metadata(&ListParams::default().labels(&format!("{OPERATION_LABEL}={operation}"))).await?;
    let wanted = listed.iter().filter(|record| {
        let annotation = |name| record.annotations().get(&key(name)).map_or("", String::as_str);
        from_json("a phase", &annotation("phase").into()).is_ok_and(|phase| is_wanted(annotation("target"), phase))
    });
    let mut records = Vec::new();
    for name in wanted.map(ResourceExt::name_any) {
        let Some(found) = api.get_opt(&name).await? else { continue };
        let with_choices = |record: Record| from_json(&name, &record.choices).map(|choices| (record, choices));
        match decode(&found).and_then(with_choices) {
            Ok(record) => records.push(record),
            Err(damaged) => cluster.progress.note(damaged),
        }
    }
    records.sort_by_key(|(record, _)| record.updated);
    Ok(records)
}

/// Those of `records` whose requests began before this one, whose own record is among them.
pub fn begun_before<'a>(records: &'a [Record], request: &Request) -> impl Iterator<Item = &'a Record> + use<'a> {
    let started = records.iter().find(|record| record.request == *request).map(|own| own.started);
    records.iter().filter(move |record| Some(record.started) < started)
}

/// Before a backup is deleted: its finished request must not go on saying that the backup has been taken.
pub async fn forget_finished(cluster: &Cluster, namespace: &str, request: &Request) -> Result<()> {
    let record = RecordStore::of_other(cluster, namespace, request);
    match record.load().await? {
        Some(Record { phase: Phase::Succeeded, .. }) => record.delete().await,
        _ => Ok(()),
    }
}

/// The refusal to delete a backup that an unfinished request, whose record is in `namespace`, has chosen.
pub fn in_use_by(backup: &str, by: &Record, namespace: &str) -> Failure {
    let Request { operation, id, target, .. } = &by.request;
    let in_use = format!("the unfinished {operation} request '{id}' for {target} has chosen '{backup}'");
    let refusal = Reason::TargetHeld.refused(in_use);
    if by.holds_target {
        return refusal.hint("Finish that request first. `stepback status` says how.");
    }
    let record = record_name(&by.request);
    refusal.hint(format!("Finish that request, or give it up with: kubectl -n {namespace} delete configmap {record}"))
}
