//! The one retry policy, and the only user of `backoff`.

use std::time::Duration;

use backoff::ExponentialBackoff;
use backoff::backoff::Backoff;
use tokio::time::Instant;

use crate::failure::{Class, Reason, Result};

/// How long a server may keep failing before the run ends and leaves the rest to the next pod.
const PATIENCE: Duration = Duration::from_secs(120);

/// An attempt that lasted this long was making progress, so its failure starts a new streak.
const PROGRESS: Duration = Duration::from_secs(90);

/// An API server that has just started denies requests until it has loaded its roles.
const WAKING: Duration = Duration::from_secs(10);

/// Growing, jittered pauses.
pub struct Pauses(ExponentialBackoff);

impl Pauses {
    pub fn between(first: Duration, longest: Duration) -> Self {
        Self(ExponentialBackoff {
            current_interval: first,
            initial_interval: first,
            max_interval: longest,
            randomization_factor: 0.2,
            // The crate would give up by a clock of its own. Deadlines are the caller's.
            max_elapsed_time: None,
            ..ExponentialBackoff::default()
        })
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0.next_backoff().unwrap_or(self.0.max_interval)).await;
    }
}

/// Repeats `attempt` while it fails temporarily, telling `on_failure` each time.
pub async fn patiently<T, F>(attempt: impl Fn() -> F, on_failure: impl Fn(&str)) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut pauses = Pauses::between(Duration::from_millis(50), Duration::from_secs(5));
    let (mut failing_since, mut last_outage) = (Instant::now(), None::<Instant>);
    loop {
        let started = Instant::now();
        let failure = match attempt().await {
            Err(failure) if failure.class == Class::Temporary => failure,
            Err(failure)
                if failure.reason == Reason::Forbidden && last_outage.is_some_and(|at| at.elapsed() < WAKING) =>
            {
                failure
            }
            result => return result,
        };
        if failure.reason == Reason::ApiUnavailable {
            last_outage = Some(Instant::now());
        }
        if started.elapsed() > PROGRESS {
            failing_since = Instant::now();
        }
        if failing_since.elapsed() > PATIENCE {
            return Err(failure.class(Class::Interrupted));
        }
        on_failure(&failure.message);
        pauses.pause().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::failure::Failure;

    /// The failure at which it gives up.
    async fn last_of(failures: Vec<Failure>) -> String {
        let failures = std::cell::RefCell::new(failures.into_iter());
        patiently(async || Err::<(), _>(failures.borrow_mut().next().unwrap()), |_| {}).await.unwrap_err().message
    }

    #[tokio::test]
    async fn only_temporary_failures_are_tried_again() {
        assert_eq!(
            last_of(vec![Reason::StoreUnavailable.temporary("busy"), Reason::Forbidden.failed("no")]).await,
            "no"
        );
    }

    #[tokio::test]
    async fn a_denial_just_after_an_outage_of_the_api_server_is_not_believed() {
        let waking = vec![
            Reason::ApiUnavailable.temporary("down"),
            Reason::Forbidden.failed("no"),
            Reason::NotFound.failed("gone"),
        ];
        assert_eq!(last_of(waking).await, "gone");
    }
}
