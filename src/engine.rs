//! Runs a request's steps so that it can be killed anywhere and started again.
//!
//! An [`Operation`] makes its choices and lists its steps. The [`Runner`] takes the target's lock, runs the steps that
//! the [`Record`] does not show as done, and alone deals with retries, deadlines and signals.

mod journal;
mod progress;
mod record;
mod runner;
mod step;
mod supervise;
mod unrecorded;

use futures::future::LocalBoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::journal::Journal;
pub use self::progress::{Meter, Progress};
pub use self::record::{Phase, Problem, Record, Request, StepRecord, StepState, Summary};
pub use self::runner::{Ending, Outcome, Runner};
pub use self::step::Step;
pub use self::supervise::{Stop, Supervisor};
pub use self::unrecorded::Unrecorded;
use crate::failure::{Failure, Result};

pub trait Operation {
    /// Everything that is decided once. It is recorded before it is acted on, and holds no secret.
    type Choices: Serialize + DeserializeOwned + Clone;

    /// Fails with every right that is missing. It is asked before the lock is taken, on each run with work to do.
    async fn check_rights(&self) -> Result<()> {
        Ok(())
    }

    /// Sees to what other requests have left in force on the target. It is asked once the lock is held.
    async fn tidy_up_after_others(&self) -> Result<()> {
        Ok(())
    }

    /// Checks every precondition and makes the first choices. It writes nothing.
    async fn plan(&self) -> Result<Plan<Self::Choices>>;

    /// The same choices must always give the same list.
    fn steps<'a>(&'a self, journal: &'a Journal<Self::Choices>) -> Vec<Step<'a>>;

    fn summary(&self, choices: &Self::Choices) -> Summary;

    /// Whether what the recorded steps did has gone with its target, so that the request starts afresh.
    async fn is_void(&self, _choices: &Self::Choices, _phase: Phase) -> Result<bool> {
        Ok(false)
    }

    /// Whether this request may act although `holder` holds the target.
    fn takes_over(&self, _holder: &Request) -> bool {
        false
    }

    /// Whether a failure at this point is to be followed by [`Self::undo`].
    fn can_undo(&self, _journal: &Journal<Self::Choices>) -> bool {
        false
    }

    /// Takes back all that the steps did. Like a step, it may be cut short and run again.
    async fn undo(&self, _journal: &Journal<Self::Choices>) -> Result<()> {
        Ok(())
    }

    /// Ends what must not stay in force once this run has failed or been stopped. After a signal it has little time.
    async fn wind_down(&self, _journal: &Journal<Self::Choices>) -> Result<()> {
        Ok(())
    }

    /// What to tell the user about the state that an unfinished request leaves its target in.
    fn aftermath(&self, _journal: &Journal<Self::Choices>) -> Option<String> {
        None
    }
}

/// A user's text as one word of a command that a hint prints.
pub fn quoted(text: &str) -> std::borrow::Cow<'_, str> {
    // Only a NUL cannot be quoted, and no option holds one.
    shlex::try_quote(text).unwrap_or_default()
}

pub enum Plan<C> {
    Run(C),
    /// There is no record, but something that outlived it shows that the request has finished.
    DoneBefore(Summary),
}

/// Where one request's record is kept.
pub trait Store {
    fn load(&self) -> LocalBoxFuture<'_, Result<Option<Record>>>;

    /// Fails if another run has saved since this one last loaded or saved.
    fn save<'a>(&'a self, record: &'a Record) -> LocalBoxFuture<'a, Result<()>>;

    fn delete(&self) -> LocalBoxFuture<'_, Result<()>>;

    /// The records of the requests that hold this one's target.
    fn holders(&self) -> LocalBoxFuture<'_, Result<Vec<Record>>>;
}

/// Lets one run at a time act on a target.
pub trait Lock {
    /// Waits for as long as another run has it.
    async fn acquire(&self) -> Result<()>;

    /// Whether a run of this very request has it, or had it when it was killed.
    async fn is_left_over(&self) -> Result<bool>;

    /// Renews the lock, and ends only when it is lost.
    async fn keep(&self) -> Failure;

    /// Whether the last renewal is so recent that no other run can have the lock.
    fn is_certain(&self) -> bool;

    async fn release(&self) -> Result<()>;
}
