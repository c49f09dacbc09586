//! What a request that deletes backups must know of other requests' records.

use super::records::record_name;
use crate::engine::{Record, Request};
use crate::failure::{Failure, Reason};

/// Those of `records` whose requests began before this one, whose own record is among them.
pub fn begun_before<'a>(records: &'a [Record], request: &Request) -> impl Iterator<Item = &'a Record> + use<'a> {
    let started = records.iter().find(|record| record.request == *request).map(|own| own.started);
    records.iter().filter(move |record| Some(record.started) < started)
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
