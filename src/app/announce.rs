//! Tells those who do not read the log: Kubernetes by Events and the termination message, and Argo by files.
//!
//! None of it may fail a run.

use std::cell::RefCell;
use std::path::Path;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::report::Report;
use super::session::Session;
use crate::engine::{Outcome, Record, StepState, Store};
use crate::failure::Result;
use crate::k8s::OwnPod;

/// The kubelet keeps no more.
const TERMINATION_BYTES: usize = 4096;
/// The pod may be in its grace period.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// A store that announces each step as it begins.
pub struct Announcing<S> {
    store: S,
    own_pod: Option<OwnPod>,
    announced: RefCell<Option<String>>,
}

impl<S> Announcing<S> {
    pub fn new(store: S, own_pod: Option<OwnPod>) -> Self {
        Self { store, own_pod, announced: RefCell::default() }
    }

    async fn announce(&self, record: &Record) {
        if let Some(path) = std::env::var_os("ARGO_PROGRESS_FILE") {
            std::fs::write(path, format!("{}/{}\n", record.steps_done(), record.steps.len())).ok();
        }
        let Some(step) = record.current_step().filter(|step| step.state == StepState::Running) else { return };
        if let Some(own_pod) = &self.own_pod
            && self.announced.replace(Some(step.id.clone())).as_ref() != Some(&step.id)
        {
            let message = format!("[{}/{}] {}: {}", record.steps_done() + 1, record.steps.len(), step.id, step.summary);
            own_pod.publish_event(false, "StepStarted", &message).await;
        }
    }
}

impl<S: Store> Store for Announcing<S> {
    fn load(&self) -> LocalBoxFuture<'_, Result<Option<Record>>> {
        self.store.load()
    }

    fn save<'a>(&'a self, record: &'a Record) -> LocalBoxFuture<'a, Result<()>> {
        async { tokio::join!(self.store.save(record), self.announce(record)).0 }.boxed_local()
    }

    fn delete(&self) -> LocalBoxFuture<'_, Result<()>> {
        self.store.delete()
    }

    fn holders(&self) -> LocalBoxFuture<'_, Result<Vec<Record>>> {
        self.store.holders()
    }
}

/// A run that had nothing to do, or was a dry run, writes no Event either.
pub async fn outcome_event(session: &Session, report: &Report) {
    let is_news = !matches!(report.outcome, Outcome::AlreadyDone | Outcome::Planned) && !session.options.dry_run;
    if let Some(own_pod) = session.own_pod().filter(|_| is_news) {
        let verdict = report.verdict();
        let published = own_pod.publish_event(report.exit_code() != 0, &report.reason, &verdict);
        tokio::time::timeout(LAST_WORDS, published).await.ok();
    }
}

pub fn leave_files(report: &Report, outputs: Option<&Path>) {
    let (verdict, termination_log) = (report.verdict(), Path::new("/dev/termination-log"));
    if termination_log.exists() {
        std::fs::write(termination_log, &verdict[..verdict.floor_char_boundary(TERMINATION_BYTES)]).ok();
    }
    let Some(folder) = outputs else { return };
    let fact = |name: &str| report.facts.get(name).and_then(|fact| fact.as_str()).unwrap_or_default().to_owned();
    let files = [
        ("outcome", format!("{:?}", report.outcome)),
        ("set", fact("set")),
        ("snapshot", fact("snapshot")),
        ("report.json", serde_json::json!(report).to_string()),
    ];
    let written = std::fs::create_dir_all(folder)
        .and_then(|()| files.iter().try_for_each(|(name, text)| std::fs::write(folder.join(name), text)));
    if let Err(error) = written {
        tracing::warn!("the outputs cannot be written to {}: {error}", folder.display());
    }
}
