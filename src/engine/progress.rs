//! How a step says what it is doing. The runner passes it on to the log and the record.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytesize::ByteSize;

use super::record::bounded;

const MAX_NOTES: usize = 30;

#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    activity: Option<Activity>,
    notes: Vec<String>,
}

enum Activity {
    Text(String),
    Transfer { what: String, total: u64, meter: Meter, started: Instant },
}

/// Counts the bytes of a transfer.
#[derive(Clone, Default)]
pub struct Meter(Arc<AtomicU64>);

impl Meter {
    pub fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Ordering::Relaxed);
    }
}

impl Progress {
    pub fn doing(&self, activity: impl Display) {
        self.state().activity = Some(Activity::Text(bounded(&activity.to_string())));
    }

    pub fn waiting(&self, what: impl Display) {
        self.doing(format_args!("waiting for {what}"));
    }

    pub fn retrying(&self, cause: &str) {
        self.doing(format_args!("trying again after: {cause}"));
    }

    pub fn transfer(&self, what: impl Display, total: u64) -> Meter {
        let meter = Meter::default();
        let transfer =
            Activity::Transfer { what: what.to_string(), total, meter: meter.clone(), started: Instant::now() };
        self.state().activity = Some(transfer);
        meter
    }

    /// Something that the user should know although the run goes on. It is kept for the report.
    pub fn note(&self, note: impl Display) {
        let note = bounded(&note.to_string());
        let notes = &mut self.state().notes;
        if !notes.contains(&note) {
            tracing::warn!("{note}");
            if notes.len() < MAX_NOTES {
                notes.push(note);
            }
        }
    }

    pub fn notes(&self) -> Vec<String> {
        self.state().notes.clone()
    }

    pub fn recall_notes(&self, notes: &[String]) {
        self.state().notes = notes.to_vec();
    }

    pub(super) fn clear(&self) {
        self.state().activity = None;
    }

    pub fn activity(&self) -> Option<String> {
        Some(match self.state().activity.as_ref()? {
            Activity::Text(text) => text.clone(),
            Activity::Transfer { what, total, meter, started } => {
                format!("{what}: {}", transfer_line(meter.0.load(Ordering::Relaxed), *total, started.elapsed()))
            }
        })
    }

    /// Shows the activity when it has changed, and now and then when it has not. Never ends.
    pub async fn follow(&self, mut show: impl AsyncFnMut(String)) -> std::convert::Infallible {
        let started = Instant::now();
        let mut shown: Option<(String, Instant)> = None;
        loop {
            // Quick steps stay quiet, and long ones do not flood the log.
            tokio::time::sleep((Duration::from_secs(1) + started.elapsed() / 10).min(Duration::from_secs(10))).await;
            let Some(activity) = self.activity() else { continue };
            if shown.as_ref().is_none_or(|(last, at)| *last != activity || at.elapsed() > Duration::from_secs(60)) {
                shown = Some((activity.clone(), Instant::now()));
                show(activity).await;
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn transfer_line(done: u64, total: u64, elapsed: Duration) -> String {
    let rate = done as f64 / elapsed.as_secs_f64().max(0.001);
    let amounts = format!("{} of {}", ByteSize(done), ByteSize(total.max(done)));
    match done {
        0 => amounts,
        _ => format!("{amounts}, {}/s, {:.0}s left", ByteSize(rate as u64), total.saturating_sub(done) as f64 / rate),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transfer_shows_bytes_rate_and_time_left() {
        let line = transfer_line(200 << 20, 1 << 30, Duration::from_secs(4));
        assert_eq!(line, "200.0 MiB of 1.0 GiB, 50.0 MiB/s, 16s left");
        assert_eq!(transfer_line(0, 2048, Duration::ZERO), "0 B of 2.0 KiB");
    }
}
