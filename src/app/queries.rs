//! The commands that only look: `list`, `status` and `validate`.

use bytesize::ByteSize;
use itertools::Itertools;
use serde_json::json;

use super::commands::{self, Answer};
use super::session::Session;
use crate::engine::{Ending, Outcome, Record, Summary};
use crate::etcd::{self, Listed};
use crate::failure::{Reason, Result};
use crate::k8s;
use crate::spec::{Body, Document, EtcdAction, Protection, work_in};
use crate::velero::Manifest;

fn answer(summary: Summary, table: Vec<Vec<String>>) -> Answer {
    (Ending::new(Outcome::Succeeded, summary, Vec::new()), table)
}

fn row<const N: usize>(cells: [&dyn std::fmt::Display; N]) -> Vec<String> {
    cells.map(ToString::to_string).into()
}

pub fn validate(documents: &[Document]) -> Answer {
    let described = documents.iter().map(|Document { name, body, .. }| match body {
        Body::Protection(Protection { recipe: Some(recipe), .. }) => {
            format!("{name} follows the Recipe {}, which is not in the file", recipe.name)
        }
        Body::Protection(it) => {
            format!(
                "{name} has {} groups and {} recovery steps",
                work_in(&it.capture_order).count(),
                work_in(&it.recover_order).count()
            )
        }
        Body::Etcd(it) if matches!(it.action, EtcdAction::Restore(_)) => {
            format!("{name} restores {}", it.settings.database)
        }
        Body::Etcd(it) => format!("{name} takes a snapshot of {}", it.settings.database),
    });
    answer(Summary::new(described.format("; ").to_string()), Vec::new())
}

pub async fn list(session: &Session, document: Option<&Document>) -> Result<Answer> {
    let (mut summary, mut table, mut counts) = (Summary::default(), Vec::new(), Vec::new());
    if !matches!(document, Some(Document { body: Body::Etcd(_), .. })) {
        let sets = commands::sets(session, document).await?;
        let sets = session.patiently("listing", async || sets.list().await).await?;
        summary = summary.fact("sets", sets.iter().map(set_facts).collect_vec());
        table
            .extend((!sets.is_empty()).then(|| row([&"SET", &"TIME", &"APPLICATION", &"OBJECTS", &"SIZE", &"GROUPS"])));
        table.extend(sets.iter().map(|set| {
            let (of, groups) =
                (format!("{}/{}", set.namespace, set.name), set.groups.iter().map(|it| &it.group).join(","));
            row([&set.request_id, &set.time, &of, &set.object_count(), &ByteSize(set.size()), &groups])
        }));
        counts.push(format!("{} sets", sets.len()));
    }
    if !matches!(document, Some(Document { body: Body::Protection(_), .. })) {
        let snapshots = snapshots(session, document).await?;
        table.extend((!snapshots.is_empty()).then(|| row([&"SNAPSHOT", &"TIME", &"REVISION", &"SIZE"])));
        table.extend(snapshots.iter().map(|it| {
            row([&it.name, &it.time, &it.revision.iter().format(""), &it.bytes.map(ByteSize).iter().format("")])
        }));
        counts.push(format!("{} snapshots", snapshots.len()));
        summary = summary.fact("snapshots", snapshots);
    }
    Ok(answer(Summary { message: counts.join(" and "), ..summary }, table))
}

fn set_facts(set: &Manifest) -> serde_json::Value {
    let groups = set.groups.iter().map(|it| json!({"name": it.group, "backup": it.name, "objects": it.object_count()}));
    json!({
        "id": set.request_id,
        "time": set.time,
        "namespace": set.namespace,
        "name": set.name,
        "namespaceUid": set.namespace_uid,
        "objects": set.object_count(),
        "bytes": set.size(),
        "groups": groups.collect_vec(),
    })
}

async fn snapshots(session: &Session, document: Option<&Document>) -> Result<Vec<Listed>> {
    let request = document
        .and_then(|document| if let Body::Etcd(request) = &document.body { Some((document, request)) } else { None });
    if let Some(bucket) = session.named_bucket().await? {
        let folder = match request {
            Some((document, it)) => {
                format!("{}/{}/", session.namespace(document.namespace.as_ref()).await?, it.settings.database)
            }
            None => session.options.namespace.iter().map(|namespace| format!("{namespace}/")).join(""),
        };
        return session.patiently("listing", async || etcd::snapshots_in(bucket, &folder).await).await;
    }
    let (document, request) = request.ok_or_else(commands::no_document)?;
    let database = commands::database(session, document, request).await?;
    session.patiently("listing", async || database.list().await).await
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
    let mut records = records.into_iter().filter(|record| id.as_ref().is_none_or(|id| record.request.id == *id));
    let Some(record) = records.next_back() else {
        let of = id.map(|id| format!(" '{id}'")).unwrap_or_default();
        let missing = Reason::RequestNotFound
            .refused(format!("the namespace {home} has no record of a request{of} for {target}"));
        return Err(missing.hint("A request has none until it has passed its checks, so see its Job's log."));
    };
    session.request_id.replace(Some(record.request.id.clone()));
    session.progress.recall_notes(&record.notes);
    Ok((describe(record), Vec::new()))
}

fn describe(record: Record) -> Ending {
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
    Ending::new(Outcome::Succeeded, summary, record.steps)
}
