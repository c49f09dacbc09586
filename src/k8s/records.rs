//! A request's record as a ConfigMap: progress in annotations, choices in its data. `docs/formats.md` has the keys.

use std::cell::RefCell;
use std::collections::BTreeMap;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Cluster, delete_exact, is_status, own_metadata, post_params, request_mark};
use crate::engine::{Phase, Record, Request, Store};
use crate::failure::{Reason, Result};
use crate::names;

const FORMAT: &str = "1";
const TARGET_LABEL: &str = "stepback.dev/target";
pub(super) const OPERATION_LABEL: &str = "stepback.dev/operation";
const HOLD_LABEL: &str = "stepback.dev/holds-target";
const RECORDS_KEPT: usize = 10;
const CHOICES: &str = "choices.json";
/// Copied to the Job, so that `kubectl describe` shows them.
const MIRRORED: [&str; 7] = ["request-id", "record", "phase", "step", "progress", "activity", "problem"];

pub struct RecordStore {
    cluster: Cluster,
    api: Api<ConfigMap>,
    name: String,
    target: String,
    /// Tells our own write, whose answer was lost, from another run's.
    writer: String,
    seen: RefCell<Option<Version>>,
    mirrored: RefCell<BTreeMap<String, Option<String>>>,
}

#[derive(Clone)]
struct Version {
    uid: Option<String>,
    resource_version: Option<String>,
}

impl RecordStore {
    pub fn new(cluster: &Cluster, namespace: &str, request: &Request) -> Self {
        Self {
            cluster: cluster.clone(),
            api: cluster.api(namespace),
            name: record_name(request),
            target: request.target.clone(),
            writer: names::random(),
            seen: RefCell::default(),
            mirrored: RefCell::default(),
        }
    }

    /// For the record of another request than the running one, which is not to be shown on the Job.
    pub fn of_other(cluster: &Cluster, namespace: &str, request: &Request) -> Self {
        Self::new(&Cluster { own_pod: None, ..cluster.clone() }, namespace, request)
    }

    /// Changes the record, if there is one.
    pub async fn amend(&self, change: impl FnOnce(&mut Record) -> Result<()>) -> Result<()> {
        let Some(mut record) = self.load().await? else { return Ok(()) };
        change(&mut record)?;
        self.save(&record).await
    }

    pub async fn remove(&self) -> Result<()> {
        self.load().await?;
        self.delete().await
    }

    fn see(&self, found: Option<&ConfigMap>) {
        self.seen.replace(found.map(|found| Version { uid: found.uid(), resource_version: found.resource_version() }));
    }

    async fn write(&self, mut config_map: ConfigMap) -> Result<()> {
        loop {
            let seen = self.seen.borrow().clone();
            config_map.metadata.resource_version = seen.clone().and_then(|seen| seen.resource_version);
            let written = match seen {
                Some(_) => self.api.replace(&self.name, &post_params(), &config_map).await,
                None => self.api.create(&post_params(), &config_map).await,
            };
            let found = match written {
                Ok(written) => {
                    self.see(Some(&written));
                    break Ok(());
                }
                Err(error) if is_status(&error, 409) => self.api.get_opt(&self.name).await?,
                // Deleted under us. All that it held is in this write.
                Err(error) if is_status(&error, 404) && seen.is_some() => None,
                Err(error) => break Err(error.into()),
            };
            if found.as_ref().is_some_and(|found| found.annotations().get(&key("writer")) != Some(&self.writer)) {
                break Err(Reason::LeaseLost.interrupted("another run has written to this request's record"));
            }
            self.see(found.as_ref());
        }
    }

    async fn mirror(&self, annotations: &BTreeMap<String, String>) {
        let Some(own_pod) = &self.cluster.own_pod else { return };
        let mirrored = BTreeMap::from(MIRRORED.map(key).map(|key| (key.clone(), annotations.get(&key).cloned())));
        if mirrored != *self.mirrored.borrow() {
            match own_pod.annotate(&mirrored).await {
                Ok(()) => _ = self.mirrored.replace(mirrored),
                Err(failure) => tracing::debug!("progress is not shown on the Job: {failure}"),
            }
        }
    }
}

impl Store for RecordStore {
    fn load(&self) -> LocalBoxFuture<'_, Result<Option<Record>>> {
        async {
            let found = self.api.get_opt(&self.name).await?;
            self.see(found.as_ref());
            found.as_ref().map(decode).transpose()
        }
        .boxed_local()
    }

    fn save<'a>(&'a self, record: &'a Record) -> LocalBoxFuture<'a, Result<()>> {
        async {
            let mut config_map = encode(&self.name, record);
            config_map.annotations_mut().insert(key("writer"), self.writer.clone());
            let mut annotations = config_map.annotations().clone();
            annotations.insert(key("record"), format!("{}/{}", self.api.namespace().unwrap_or_default(), self.name));
            self.write(config_map).await?;
            self.mirror(&annotations).await;
            Ok(())
        }
        .boxed_local()
    }

    fn delete(&self) -> LocalBoxFuture<'_, Result<()>> {
        async {
            let Some(uid) = self.seen.borrow().clone().and_then(|seen| seen.uid) else { return Ok(()) };
            delete_exact(&self.api, &self.name, &uid, DeleteParams::default()).await?;
            self.mirror(&BTreeMap::new()).await;
            Ok(())
        }
        .boxed_local()
    }

    fn holders(&self) -> LocalBoxFuture<'_, Result<Vec<Record>>> {
        async { list(&self.api, &format!("{},{HOLD_LABEL}", of_target(&self.target))).await }.boxed_local()
    }
}

/// The records of a target's requests, of one operation or of all. The one last worked on comes last.
pub async fn records_of(
    cluster: &Cluster,
    namespace: &str,
    target: &str,
    operation: Option<&str>,
) -> Result<Vec<Record>> {
    let of_operation = operation.map(|operation| format!(",{OPERATION_LABEL}={operation}")).unwrap_or_default();
    list(&cluster.api(namespace), &format!("{}{of_operation}", of_target(target))).await
}

/// Deletes all but the latest few records of an operation's finished requests.
pub async fn prune_records(cluster: &Cluster, namespace: &str, request: &Request) -> Result<()> {
    let records = records_of(cluster, namespace, &request.target, Some(&request.operation)).await?;
    for record in records.iter().rev().filter(|record| record.phase == Phase::Succeeded).skip(RECORDS_KEPT) {
        RecordStore::of_other(cluster, namespace, &record.request).remove().await?;
    }
    Ok(())
}

/// The records of one operation, whatever their targets.
pub async fn records_by(cluster: &Cluster, namespace: &str, operation: &str) -> Result<Vec<Record>> {
    list(&cluster.api(namespace), &format!("{OPERATION_LABEL}={operation}")).await
}

pub(super) fn record_name(request: &Request) -> String {
    names::label(&["stepback", &request.operation, &request.id], &request_mark(request))
}

fn of_target(target: &str) -> String {
    format!("{TARGET_LABEL}={}", names::unique_label(&[target]))
}

async fn list(api: &Api<ConfigMap>, labels: &str) -> Result<Vec<Record>> {
    let listed = api.list(&ListParams::default().labels(labels)).await?;
    let mut records = listed.iter().map(decode).collect::<Result<Vec<_>>>()?;
    records.sort_by_key(|record| record.updated);
    Ok(records)
}

pub(super) fn key(name: &str) -> String {
    format!("stepback.dev/{name}")
}

/// Text stands as it is, and anything else as JSON.
fn annotation(value: impl Serialize) -> Option<String> {
    match json!(value) {
        Value::Null => None,
        Value::String(text) => Some(text),
        other => Some(other.to_string()),
    }
}

fn encode(name: &str, record: &Record) -> ConfigMap {
    let annotations = [
        ("format", annotation(FORMAT)),
        ("operation", annotation(&record.request.operation)),
        ("target", annotation(&record.request.target)),
        ("meaning", annotation(&record.request.meaning)),
        ("phase", annotation(record.phase)),
        ("started", annotation(record.started)),
        ("updated", annotation(record.updated)),
        ("step", annotation(record.current_step().map(|step| &step.id))),
        ("progress", annotation(format!("{}/{}", record.steps_done(), record.steps.len()))),
        ("activity", annotation(&record.activity)),
        ("problem", annotation(&record.problem)),
        ("steps", annotation(&record.steps)),
        ("notes", annotation(&record.notes)),
        ("summary", annotation(&record.summary)),
    ];
    let mut config_map = ConfigMap {
        metadata: own_metadata(name, &record.request),
        data: Some([(CHOICES.to_owned(), record.choices.to_string())].into()),
        ..ConfigMap::default()
    };
    config_map.annotations_mut().extend(annotations.into_iter().filter_map(|(name, value)| Some((key(name), value?))));
    config_map.labels_mut().insert(TARGET_LABEL.into(), names::unique_label(&[&record.request.target]));
    config_map.labels_mut().insert(OPERATION_LABEL.into(), record.request.operation.clone());
    config_map.labels_mut().extend(record.holds_target.then(|| (HOLD_LABEL.into(), "true".into())));
    config_map
}

pub(super) fn decode(config_map: &ConfigMap) -> Result<Record> {
    fn from_text<T: DeserializeOwned>(text: Option<&String>) -> serde_json::Result<T> {
        serde_json::from_value(json!(text))
    }
    fn from_json<T: DeserializeOwned>(text: Option<&String>) -> serde_json::Result<T> {
        serde_json::from_str(text.map_or("null", String::as_str))
    }
    let get = |name| config_map.annotations().get(&key(name));
    let name = config_map.name_any();
    if let Some(format) = get("format").filter(|format| *format != FORMAT) {
        let newer =
            Reason::UnreadableData.refused(format!("the record {name} has format {format}, and we read {FORMAT}"));
        return Err(newer.hint("Use the release that wrote it, or a later one."));
    }
    let read = || {
        Ok(Record {
            request: Request {
                operation: from_text(get("operation"))?,
                id: from_text(get("request-id"))?,
                target: from_text(get("target"))?,
                meaning: from_text(get("meaning"))?,
            },
            phase: from_text(get("phase"))?,
            started: from_text(get("started"))?,
            updated: from_text(get("updated"))?,
            holds_target: config_map.labels().contains_key(HOLD_LABEL),
            steps: from_json(get("steps"))?,
            activity: get("activity").cloned(),
            problem: from_json(get("problem"))?,
            notes: from_json(get("notes"))?,
            summary: from_json(get("summary"))?,
            choices: from_json(config_map.data.as_ref().and_then(|data| data.get(CHOICES)))?,
        })
    };
    read().map_err(|error: serde_json::Error| {
        Reason::UnreadableData.refused(format!("the record {name} is damaged: {error}"))
    })
}
