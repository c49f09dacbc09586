//! The one retry policy, and the only user of `backoff`.

use std::time::Duration;

use backoff::ExponentialBackoff;
use backoff::backoff::Backoff;
use tokio::time::Instant;

use crate::failure::{Class, Result};

/// How long a server may keep failing before the run ends and leaves the rest to the next pod.
const PATIENCE: Duration = Duration::from_secs(120);

/// An attempt that lasted this long was making progress, so its failure starts a new streak.
const PROGRESS: Duration = Duration::from_secs(90);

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
    let mut failing_since = Instant::now();
    loop {
        let started = Instant::now();
        let failure = match attempt().await {
            Err(failure) if failure.class == Class::Temporary => failure,
            result => return result,
        };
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
    use crate::failure::Reason;

    #[tokio::test]
    async fn only_temporary_failures_are_tried_again() {
        let answers = vec![Ok(()), Err(Reason::Forbidden.failed("no")), Err(Reason::ApiUnavailable.temporary("busy"))];
        let answers = std::cell::RefCell::new(answers);
        let result =
            patiently(async || answers.borrow_mut().pop().unwrap(), |message| assert_eq!(message, "busy")).await;
        assert_eq!(result.unwrap_err().reason, Reason::Forbidden);
        assert_eq!(answers.take().len(), 1);
    }
}
