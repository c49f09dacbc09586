//! The commands that only look: `status` and `validate`.

use std::iter::repeat;

use itertools::Itertools;
use serde_json::json;

use super::commands::{self, Answer};
use super::session::Session;
use crate::engine::{Ending, Outcome, Record, Summary};
use crate::failure::{Reason, Result};
use crate::spec::{Body, Document, EtcdAction, Protection, work_in};
use crate::{k8s, velero};

fn answer(summary: Summary, table: Vec<Vec<String>>) -> Answer {
    (Ending::new(Outcome::Succeeded, summary, Vec::new()), table)
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn validate(documents: &[Document]) -> Answer {
    let described = documents.iter().map(|Document { name, body, .. }| match body {
        Body::Protection(Protection { recipe: Some(recipe), .. }) => {
            format!("{name} follows the Recipe {}, which is not in the file", recipe.name)
        }
        Body::Protection(it) => {
            let groups = work_in(&it.full_capture_order()).count();
            match work_in(&it.recover_order).count() {
                0 => format!("{name} captures {}, and recovers each whole", counted(groups, "group")),
                steps if work_in(&it.capture_order).next().is_none() => {
                    format!("{name} recovers in {}", counted(steps, "step"))
                }
                steps => {
                    format!("{name} captures {}, and recovers in {}", counted(groups, "group"), counted(steps, "step"))
                }
            }
        }
        Body::Etcd(it) if matches!(it.action, EtcdAction::Restore(_)) => {
            format!("{name} restores {}", it.settings.database)
        }
        Body::Etcd(it) => format!("{name} takes a snapshot of {}", it.settings.database),
    });
    answer(Summary::new(described.format("; ").to_string()), Vec::new())
}

/// Of the request with the given id, or a restore's own, or else of the target's latest.
pub async fn status(session: &Session, document: Option<&Document>) -> Result<Answer> {
    let (home, target) = match document.map(|document| (document, &document.body)) {
        Some((document, Body::Protection(_))) => {
            let mut application = commands::application(session, document).await?;
            application.namespace = session.options.into_namespace.clone().unwrap_or(application.namespace);
            (session.velero().await?.namespace, application.target())
        }
        Some((document, Body::Etcd(request))) if matches!(request.action, EtcdAction::Snapshot(_)) => {
            let database = commands::database(session, document, request).await?;
            (database.namespace.clone(), database.target())
        }
        _ => {
            let (database, _) = commands::restore_of(session, document).await?;
            (database.namespace.clone(), database.target())
        }
    };
    let (cluster, id) = (session.cluster().await?, session.request_id.take());
    let records =
        session.patiently("reading records", async || k8s::records_of(cluster, &home, &target, None).await).await?;
    let hooks = active_hooks(&records);
    let mut records = records.into_iter().filter(|record| id.as_ref().is_none_or(|id| record.request.id == *id));
    let Some(record) = records.next_back() else {
        let of = id.map(|id| format!(" '{id}'")).unwrap_or_default();
        let missing = Reason::RequestNotFound
            .refused(format!("the namespace {home} has no record of a request{of} for {target}"));
        return Err(missing.hint("A request has none until it has passed its checks, so see its Job's log."));
    };
    session.request_id.replace(Some(record.request.id.clone()));
    session.progress.recall_notes(&record.notes);
    Ok((describe(record, &hooks), Vec::new()))
}

/// Each with its request's id. A later request's record would hide those that an earlier one has left.
fn active_hooks(records: &[Record]) -> Vec<(String, String)> {
    let with_id = |record: &Record| velero::active_hooks(record).into_iter().zip(repeat(record.request.id.clone()));
    records.iter().flat_map(with_id).collect()
}

fn describe(record: Record, hooks: &[(String, String)]) -> Ending {
    let step = record.current_step().map(|step| step.id.clone());
    let at = step
        .iter()
        .map(|step| format!(" at {step}, {} of {} steps done", record.steps_done(), record.steps.len()))
        .join("");
    let mut lines = vec![
        format!("{} is {:?}{at}, as of {:.0}", record.request.operation, record.phase, record.updated),
        record.summary.message,
    ];
    lines.extend(record.activity.clone());
    lines.extend(record.problem.iter().map(|problem| format!("{}: {}", problem.reason, problem.message)));
    lines.extend(record.problem.iter().filter_map(|problem| Some(format!("next: {}", problem.hint.as_ref()?))));
    if !hooks.is_empty() {
        let names = hooks.iter().map(|(hook, id)| format!("{hook} (of '{id}')")).join(", ");
        lines.push(format!("active hooks: {names}. If no run is at work, `stepback release` undoes them."));
    }
    let hooks = hooks.iter().map(|(hook, id)| json!({"hook": hook, "requestId": id})).collect_vec();
    let request = json!({
        "operation": record.request.operation,
        "phase": record.phase,
        "step": step,
        "activity": record.activity,
        "problem": record.problem,
        "started": record.started,
        "updated": record.updated,
    });
    let summary = Summary { message: lines.join("\n"), facts: record.summary.facts }.fact("request", request);
    Ending::new(Outcome::Succeeded, summary.fact("activeHooks", hooks), record.steps)
}
