//! Takes a request from whatever its record says to its end.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::FutureExt;
use serde::Serialize;
use tokio::time::timeout;
use tracing::{info, warn};

use super::{
    Journal, Lock, Operation, Phase, Plan, Record, Request, Step, StepRecord, StepState, Store, Summary, Supervisor,
    quoted,
};
use crate::failure::{Class, Failure, Reason, Result};
use crate::retry::patiently;

/// For each of the last writes of a run that has been told to stop. Together they fit into a pod's grace period.
const FAREWELL: Duration = Duration::from_secs(4);
const WIND_DOWN_AFTER_SIGNAL: Duration = Duration::from_secs(18);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Outcome {
    Succeeded,
    AlreadyDone,
    Planned,
    Failed,
    Refused,
    Interrupted,
}

/// How a run ended.
#[derive(Debug)]
pub struct Ending {
    pub outcome: Outcome,
    pub failure: Option<Failure>,
    pub summary: Summary,
    pub steps: Vec<StepRecord>,
}

impl Ending {
    pub fn new(outcome: Outcome, summary: Summary, steps: Vec<StepRecord>) -> Self {
        Self { outcome, failure: None, summary, steps }
    }
}

impl From<Failure> for Ending {
    fn from(failure: Failure) -> Self {
        let outcome = match failure.class {
            Class::Refused => Outcome::Refused,
            Class::Failed => Outcome::Failed,
            Class::Temporary | Class::Interrupted => Outcome::Interrupted,
        };
        Self { outcome, failure: Some(failure), summary: Summary::default(), steps: Vec::new() }
    }
}

pub struct Runner<L> {
    pub request: Request,
    pub store: Rc<dyn Store>,
    pub lock: L,
    pub supervisor: Supervisor,
    pub dry_run: bool,
}

/// Where a request stands before any step of this run.
enum Standing<C> {
    Finished(Ending),
    Unfinished(Box<Record>, C),
    New,
}

impl<L: Lock> Runner<L> {
    pub async fn run<O: Operation>(&self, operation: &O) -> Ending {
        let ending = async {
            // A finished request needs no lock and few rights, so a re-run writes nothing at all.
            let standing = self.supervisor.run("record", async || self.standing(operation).await).await;
            if !matches!(standing, Ok(Standing::Finished(_)))
                && standing.as_ref().err().is_none_or(|it| it.reason == Reason::Forbidden)
            {
                self.supervisor.run("rights", async || operation.check_rights().await).await?;
            }
            match standing? {
                Standing::Finished(ending) => {
                    self.clear_left_over_lock().await;
                    Ok(ending)
                }
                _ if self.dry_run => self.rehearse(operation).await,
                _ => self.perform(operation).await,
            }
        };
        ending.await.unwrap_or_else(|failure| failure.before_any_change().into())
    }

    /// For a run that was killed after its last step. The request is done whether or not this succeeds.
    async fn clear_left_over_lock(&self) {
        if !self.dry_run && matches!(timeout(FAREWELL, self.lock.is_left_over()).await, Ok(Ok(true))) {
            self.supervisor.run("lock", async || self.lock.acquire().await).await.ok();
            self.release_lock().await;
        }
    }

    async fn release_lock(&self) {
        if !matches!(timeout(FAREWELL, patiently(|| self.lock.release(), |_| {})).await, Ok(Ok(()))) {
            warn!("the Lease could not be released, so the next run may have to wait it out");
        }
    }

    async fn rehearse<O: Operation>(&self, operation: &O) -> Result<Ending> {
        Ok(match self.supervisor.run("checks", async || self.open(operation).await).await? {
            Ok(journal) => {
                let steps = listed(&operation.steps(&journal), &journal.record());
                Ending::new(Outcome::Planned, operation.summary(&journal.choices()), steps)
            }
            Err(ending) => ending,
        })
    }

    async fn perform<O: Operation>(&self, operation: &O) -> Result<Ending> {
        self.supervisor.run("lock", async || self.lock.acquire().await).await.map_err(|failure| {
            match failure.reason {
                // Another run's slowness is no fault of this request.
                Reason::StepTimedOut => failure.class(Class::Interrupted),
                _ => failure,
            }
        })?;
        let ending = self.fenced(self.perform_locked(operation)).await;
        self.release_lock().await;
        ending
    }

    /// Gives `work` no turn while the lock is in doubt. A process that was frozen wakes up here, not in a step.
    async fn fenced<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let (mut keep, mut work, mut stop) = (pin!(self.lock.keep()), pin!(work), pin!(self.supervisor.stop.clone()));
        poll_fn(|context| match keep.as_mut().poll(context) {
            Poll::Ready(lost) => Poll::Ready(Err(lost)),
            Poll::Pending if self.lock.is_certain() => work.as_mut().poll(context),
            Poll::Pending => stop.as_mut().poll(context).map(Err),
        })
        .await
    }

    async fn perform_locked<O: Operation>(&self, operation: &O) -> Result<Ending> {
        match self.supervisor.run("tidying", async || operation.tidy_up_after_others().await).await {
            // A command has run, so this is no refusal that has changed nothing.
            Err(failure) if failure.reason == Reason::HookFailed => return Ok(failure.into()),
            tidied => tidied?,
        }
        let journal = match self.supervisor.run("checks", async || self.open(operation).await).await? {
            Ok(journal) => journal,
            Err(ending) => return Ok(ending),
        };
        let ending = match self.run_steps(operation, &journal).await {
            Ok(()) => Ending::new(Outcome::Succeeded, Summary::default(), Vec::new()),
            Err(failure) => self.give_up(operation, &journal, failure).await.into(),
        };
        Ok(Ending { summary: operation.summary(&journal.choices()), steps: journal.record().steps, ..ending })
    }

    async fn standing<O: Operation>(&self, operation: &O) -> Result<Standing<O::Choices>> {
        let Some(record) = self.store.load().await? else { return Ok(Standing::New) };
        let choices = serde_json::from_value(record.choices.clone())
            .map_err(|error| Reason::UnreadableData.refused(format!("the request's record cannot be read: {error}")))?;
        if operation.is_void(&choices, record.phase).await? {
            return Ok(Standing::New);
        }
        self.request.check_meaning(&record.request.meaning)?;
        self.supervisor.progress.recall_notes(&record.notes);
        Ok(match record.phase {
            Phase::Succeeded | Phase::RolledBack => {
                Standing::Finished(Ending::new(Outcome::AlreadyDone, record.summary, record.steps))
            }
            _ => Standing::Unfinished(record.into(), choices),
        })
    }

    /// The journal to go on with, or else how the request has already ended. Writes nothing.
    async fn open<O: Operation>(&self, operation: &O) -> Result<Result<Journal<O::Choices>, Ending>> {
        let unfinished = match self.standing(operation).await? {
            Standing::Finished(ending) => return Ok(Err(ending)),
            Standing::Unfinished(record, choices) => Some((*record, choices)),
            Standing::New => None,
        };
        let is_in_the_way = |holder: &Record| holder.request != self.request && !operation.takes_over(&holder.request);
        if let Some(holder) = self.store.holders().await?.into_iter().find(is_in_the_way) {
            let Request { operation, id, target, .. } = holder.request;
            let refusal =
                Reason::TargetHeld.refused(format!("the unfinished {operation} request '{id}' holds {target}"));
            let status = format!("stepback status --request-id={}", quoted(&id));
            return Err(refusal.hint(format!("Start that request again to finish it. `{status}` shows where it is.")));
        }
        let (record, choices) = match unfinished {
            Some(unfinished) => unfinished,
            None => match operation.plan().await? {
                Plan::Run(choices) => (Record::new(self.request.clone()), choices),
                Plan::DoneBefore(summary) => return Ok(Err(Ending::new(Outcome::AlreadyDone, summary, Vec::new()))),
            },
        };
        Ok(Ok(Journal::new(self.store.clone(), self.supervisor.progress.clone(), record, choices)))
    }

    async fn run_steps<O: Operation>(&self, operation: &O, journal: &Journal<O::Choices>) -> Result<()> {
        if journal.record().phase == Phase::Undoing {
            self.undo(operation, journal).await?;
        }
        let steps = operation.steps(journal);
        let mut states = listed(&steps, &journal.record());
        loop {
            // One write ends a step and begins the next.
            let next = states.iter().position(|step| step.state != StepState::Done);
            if let Some(index) = next {
                states[index].state = StepState::Running;
            }
            self.save(journal, |record| {
                record.phase = if next.is_some() { Phase::Running } else { Phase::Succeeded };
                record.holds_target &= next.is_some();
                record.steps.clone_from(&states);
                record.summary = operation.summary(&journal.choices());
                (record.activity, record.problem) = (None, None);
            })
            .await?;
            let Some(index) = next else { return Ok(()) };

            let (step, started) = (&steps[index], Instant::now());
            info!("[{}/{}] {}: {}", index + 1, steps.len(), step.id, step.summary);
            let heartbeat = async |activity| {
                // Only a courtesy to readers of the record: the step's own saves are the ones that count.
                journal.update(|record| record.activity = Some(activity)).await.ok();
            };
            self.supervisor.run_with(&step.id, async || step.run().await, heartbeat).await?;
            states[index].state = StepState::Done;
            states[index].seconds = started.elapsed().as_millis() as f64 / 1000.0;
        }
    }

    /// Undoes the request if it can be, and records why it stopped.
    async fn give_up<O: Operation>(&self, operation: &O, journal: &Journal<O::Choices>, failure: Failure) -> Failure {
        let before = journal.record();
        if failure.reason == Reason::LeaseLost || before.steps.is_empty() {
            return failure.before_any_change();
        }
        self.wind_down(operation, journal).await;
        let undoable = failure.class != Class::Interrupted && operation.can_undo(journal);
        let undone = undoable
            && self.undo(operation, journal).await.map_err(|cause| self.supervisor.progress.note(cause)).is_ok();
        if undone
            && failure.class == Class::Refused
            && self.supervisor.run("record", async || self.store.delete().await).await.is_ok()
        {
            return failure;
        }

        let (class, phase, state) = match failure.class {
            Class::Interrupted => (Class::Interrupted, Phase::Interrupted, StepState::Interrupted),
            _ => (Class::Failed, Phase::Failed, StepState::Failed),
        };
        let next = match class {
            Class::Interrupted => "Start the same request again, and it goes on where it was.",
            _ if failure.is_for_good => "",
            _ if undone => "What it had done is undone. Once the cause is fixed, start the same request again.",
            _ => "Once the cause is fixed, start the same request again, and it goes on where it was.",
        };
        let hints = [failure.advice(), next, &operation.aftermath(journal).unwrap_or_default()].join(" ");
        let failure = failure.class(class).hint(hints.trim());
        let stopped_at = before.current_step().map(|step| &step.id);
        let saved = journal.update(|record| {
            if record.phase != Phase::Undoing {
                record.phase = phase;
            }
            record.steps.iter_mut().filter(|step| Some(&step.id) == stopped_at).for_each(|step| step.state = state);
            (record.activity, record.problem) = (None, Some((&failure).into()));
        });
        if !matches!(timeout(FAREWELL, saved).await, Ok(Ok(()))) {
            warn!("the record could not be updated, so `status` will not show why this run ended");
        }
        failure
    }

    /// It goes on for a while after the run has been told to stop, which is when it matters most.
    async fn wind_down<O: Operation>(&self, operation: &O, journal: &Journal<O::Choices>) {
        let stop = self.supervisor.stop.clone().then(async |failure| {
            tokio::time::sleep(WIND_DOWN_AFTER_SIGNAL).await;
            failure
        });
        let lenient = Supervisor { stop: stop.boxed_local().shared(), ..self.supervisor.clone() };
        if let Err(failure) = lenient.run("winding down", async || operation.wind_down(journal).await).await {
            self.supervisor.progress.note(failure);
        }
    }

    /// The phase is saved first, so that a run after a crash in here finishes the undo before it trusts any step.
    async fn undo<O: Operation>(&self, operation: &O, journal: &Journal<O::Choices>) -> Result<()> {
        info!("undoing what the request has done");
        self.save(journal, |record| record.phase = Phase::Undoing).await?;
        self.supervisor.run("undo", async || operation.undo(journal).await).await?;
        self.save(journal, |record| {
            (record.phase, record.holds_target) = (Phase::Failed, false);
            record.steps.iter_mut().for_each(|step| step.state = StepState::Pending);
        })
        .await
    }

    async fn save<C: Serialize + Clone>(&self, journal: &Journal<C>, change: impl Fn(&mut Record)) -> Result<()> {
        self.supervisor.run("record", async || journal.update(&change).await).await
    }
}

/// The operation's steps, each in the state that the record has for it.
fn listed(steps: &[Step], record: &Record) -> Vec<StepRecord> {
    let listed = |step: &Step| {
        let recorded = record.steps.iter().find(|recorded| recorded.id == step.id);
        let done = recorded.is_some_and(|recorded| recorded.state == StepState::Done);
        StepRecord {
            id: step.id.clone(),
            summary: step.summary.clone(),
            state: if done { StepState::Done } else { StepState::Pending },
            seconds: recorded.map_or(0.0, |recorded| recorded.seconds),
        }
    };
    steps.iter().map(listed).collect()
}

#[cfg(test)]
mod tests;
