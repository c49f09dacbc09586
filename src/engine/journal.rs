//! A running request's record, with its choices in their own type.

use std::cell::RefCell;
use std::rc::Rc;

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use tokio::sync::Mutex;

use super::{Progress, Record, StepState, Store};
use crate::failure::Result;
use crate::retry::patiently;

/// What can be read here has been saved: a change shows only once the store has taken it.
pub struct Journal<C> {
    store: Rc<dyn Store>,
    progress: Progress,
    record: RefCell<Record>,
    choices: RefCell<Rc<C>>,
    /// The runner's heartbeat, and the parts of a step that run side by side, all save.
    saving: Mutex<()>,
}

impl<C: Serialize + Clone> Journal<C> {
    pub(super) fn new(store: Rc<dyn Store>, progress: Progress, mut record: Record, choices: C) -> Self {
        record.choices = serde_json::json!(choices);
        Self { store, progress, record: record.into(), choices: Rc::new(choices).into(), saving: Mutex::new(()) }
    }

    pub fn choices(&self) -> Rc<C> {
        self.choices.borrow().clone()
    }

    pub fn state_of(&self, step: &str) -> StepState {
        self.record.borrow().state_of(step)
    }

    /// Records a choice. Act on it only after this has returned.
    pub async fn choose(&self, change: impl FnOnce(&mut C)) -> Result<()> {
        let _saving = self.saving.lock().await;
        let mut choices = C::clone(&self.choices());
        change(&mut choices);
        self.save(Record { choices: serde_json::json!(choices), ..self.record() }).await?;
        self.choices.replace(Rc::new(choices));
        Ok(())
    }

    /// Has other requests for the target refused until this one finishes or is undone.
    pub async fn hold_target(&self) -> Result<()> {
        self.update(|record| record.holds_target = true).await
    }

    /// For when what a step did has been taken back.
    pub async fn rewind_to(&self, step: &str) -> Result<()> {
        self.update(|record| record.rewind_to(step)).await
    }

    pub(super) fn record(&self) -> Record {
        self.record.borrow().clone()
    }

    pub(super) async fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let _saving = self.saving.lock().await;
        let mut record = self.record();
        change(&mut record);
        self.save(record).await
    }

    async fn save(&self, mut record: Record) -> Result<()> {
        record.updated = Timestamp::now();
        record.notes = self.progress.notes();
        // The same write again, because one whose answer is lost may have landed, and must not be replaced by another.
        patiently(|| self.store.save(&record), |cause| self.progress.retrying(cause)).await?;
        self.record.replace(record);
        Ok(())
    }
}
