//! `list`: the sets or snapshots in a repository, and the state of each.

use bytesize::ByteSize;
use itertools::Itertools;
use serde_json::{Value, json};

use super::commands::{self, Answer};
use super::session::Session;
use crate::engine::{Ending, Outcome, Summary};
use crate::etcd::{Listed, Published, Snapshots};
use crate::failure::Result;
use crate::history::{History, RestorePoint, Unreadable, retention};
use crate::spec::{Body, Document};
use crate::velero::Manifest;

const SET_COLUMNS: [&str; 8] = ["SET", "TIME", "APPLICATION", "OBJECTS", "SIZE", "GROUPS", "LINEAGE", "STATE"];
const SNAPSHOT_COLUMNS: [&str; 8] = ["SNAPSHOT", "TIME", "DOCUMENT", "KEYS", "SIZE", "REVISION", "LINEAGE", "STATE"];

/// One backup, for people and for programs.
struct Row {
    cells: Vec<String>,
    facts: Value,
}

#[derive(Default)]
struct Listing {
    summary: Summary,
    table: Vec<Vec<String>>,
    counts: Vec<String>,
    unreadable: Vec<Unreadable>,
}

impl Listing {
    fn add(&mut self, name: &str, columns: [&str; 8], rows: Vec<Row>) {
        self.counts.push(format!("{} {name}", rows.len()));
        self.table.extend((!rows.is_empty()).then(|| columns.map(String::from).into()));
        let (cells, facts): (Vec<_>, Vec<_>) = rows.into_iter().map(|row| (row.cells, row.facts)).unzip();
        self.table.extend(cells);
        self.summary.facts.insert(name.into(), facts.into());
    }
}

pub async fn list(session: &Session, document: Option<&Document>) -> Result<Answer> {
    let mut listing = Listing::default();
    if !matches!(document, Some(Document { body: Body::Etcd(_), .. })) {
        let sets = commands::sets(session, document).await?;
        let history = session.patiently("listing", async || sets.history().await).await?;
        listing.add("sets", SET_COLUMNS, rows(&history, set_row));
        listing.unreadable.extend(history.unreadable);
    }
    if !matches!(document, Some(Document { body: Body::Protection(_), .. })) {
        match snapshots(session, document).await? {
            Listed::S3(history) => {
                listing.add("snapshots", SNAPSHOT_COLUMNS, rows(&history, snapshot_row));
                listing.unreadable.extend(history.unreadable);
            }
            Listed::KubeStash(snapshots) => {
                let row = |(name, time)| Row {
                    facts: json!({"name": name, "time": time, "revision": null, "bytes": null}),
                    cells: vec![name, format!("{time}")],
                };
                listing.add("snapshots", SNAPSHOT_COLUMNS, snapshots.into_iter().map(row).collect());
            }
        }
    }
    let Listing { summary, table, counts, unreadable } = listing;
    unreadable.iter().for_each(|file| session.progress.note(file));
    let summary = Summary { message: counts.join(" and "), ..summary }.fact("unreadable", unreadable);
    Ok((Ending::new(Outcome::Succeeded, summary, Vec::new()), table))
}

/// Adds what sets and snapshots have in common to each one's own row.
fn rows<T>(history: &History<T>, own_row: fn(&T) -> Row) -> Vec<Row> {
    let drops = retention::last_before_drops(history.points());
    let row = |(point, metadata): (&RestorePoint, &T)| {
        let Row { mut cells, mut facts } = own_row(metadata);
        let is_before_drop = drops.contains(&point);
        let lineage: String = point.lineage.origin.chars().take(8).collect();
        let state = if point.is_damaged { "Damaged".into() } else { format!("{:?}", point.state) };
        let mark = if is_before_drop { ", last before a drop" } else { "" };
        facts["lineage"] = json!(lineage);
        facts["state"] = json!(state);
        facts["lastBeforeDrop"] = json!(is_before_drop);
        cells.extend([lineage, format!("{state}{mark}")]);
        Row { cells, facts }
    };
    history.iter().map(row).collect()
}

fn set_row(set: &Manifest) -> Row {
    let groups = set.groups.iter().map(|it| json!({"name": it.group, "backup": it.name, "objects": it.object_count()}));
    let facts = json!({
        "id": set.request_id,
        "time": set.time,
        "namespace": set.namespace,
        "name": set.name,
        "namespaceUid": set.namespace_uid,
        "objects": set.object_count(),
        "bytes": set.size(),
        "groups": groups.collect_vec(),
        "incomplete": set.incomplete,
    });
    let cells = vec![
        set.request_id.clone(),
        set.time.to_string(),
        format!("{}/{}", set.namespace, set.name),
        set.object_count().to_string(),
        ByteSize(set.size()).to_string(),
        set.groups.iter().map(|backup| &backup.group).join(","),
    ];
    Row { cells, facts }
}

fn snapshot_row(snapshot: &Published) -> Row {
    let facts = json!({
        "name": snapshot.name,
        "time": snapshot.time,
        "requestId": snapshot.request_id,
        "document": snapshot.document,
        "revision": snapshot.revision,
        "keys": snapshot.keys,
        "bytes": snapshot.size,
        "suspicion": snapshot.suspicion,
    });
    let cells = vec![
        snapshot.name.clone(),
        snapshot.time.to_string(),
        snapshot.document.clone().unwrap_or("-".into()),
        snapshot.keys.map_or("-".into(), |keys| keys.to_string()),
        ByteSize(snapshot.size).to_string(),
        snapshot.revision.to_string(),
    ];
    Row { cells, facts }
}

async fn snapshots(session: &Session, document: Option<&Document>) -> Result<Listed> {
    let request = document
        .and_then(|document| if let Body::Etcd(request) = &document.body { Some((document, request)) } else { None });
    if let Some(bucket) = session.named_bucket().await? {
        let folder = match request {
            Some((document, it)) => {
                format!("{}/{}/", session.namespace(document.namespace.as_ref()).await?, it.settings.database)
            }
            None => session.options.namespace.iter().map(|namespace| format!("{namespace}/")).join(""),
        };
        let snapshots = Snapshots { bucket: bucket.clone(), folder };
        return session.patiently("listing", async || snapshots.history().await.map(Listed::S3)).await;
    }
    let (document, request) = request.ok_or_else(commands::no_document)?;
    let database = commands::database(session, document, request).await?;
    session.patiently("listing", async || database.list().await).await
}
