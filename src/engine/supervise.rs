//! The retries, the deadline and the signals around any piece of work.

use std::time::Duration;

use futures::future::{LocalBoxFuture, Shared};

use super::Progress;
use crate::failure::{Failure, Reason, Result};
use crate::retry::patiently;

/// Ends when the run must: on a signal, or at its deadline.
pub type Stop = Shared<LocalBoxFuture<'static, Failure>>;

#[derive(Clone)]
pub struct Supervisor {
    pub progress: Progress,
    pub stop: Stop,
    /// For each piece of work.
    pub timeout: Duration,
}

impl Supervisor {
    pub async fn run<T>(&self, what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        self.run_with(what, attempt, async |_| {}).await
    }

    /// What `attempt` says it is doing goes to the log and to `heartbeat`, and into the failure if it is cut short.
    pub(super) async fn run_with<T>(
        &self,
        what: &str,
        attempt: impl AsyncFn() -> Result<T>,
        heartbeat: impl AsyncFn(String),
    ) -> Result<T> {
        self.progress.clear();
        let last_seen = |failure: Failure| match self.progress.activity() {
            Some(activity) => Failure { message: format!("{failure}, while {activity}"), ..failure },
            None => failure,
        };
        let show = async |activity: String| {
            tracing::info!("{what}: {activity}");
            heartbeat(activity).await;
        };
        tokio::select! {
            biased;
            failure = self.stop.clone() => Err(last_seen(failure.context(what))),
            result = patiently(|| attempt(), |cause| self.progress.retrying(cause)) => result,
            never = self.progress.follow(show) => match never {},
            () = tokio::time::sleep(self.timeout) => {
                Err(last_seen(Reason::StepTimedOut.failed(format!("{what} did not finish in {:?}", self.timeout))))
            }
        }
    }
}
