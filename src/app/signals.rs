//! The signals and the deadline that stop a run.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use futures::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

use super::report::INTERRUPTED;
use crate::engine::Stop;
use crate::failure::Reason;

/// Longer than undoing hooks and the last writes may take.
const GRACE: Duration = Duration::from_secs(35);

/// The handlers are set at once, because the first process of a container ignores signals that it has none for.
pub fn stop(limit: Option<Duration>) -> anyhow::Result<Stop> {
    let mut kinds = vec![
        ("SIGTERM", SignalKind::terminate()),
        ("SIGINT", SignalKind::interrupt()),
        ("SIGQUIT", SignalKind::quit()),
    ];
    if !is_under_nohup() {
        kinds.push(("SIGHUP", SignalKind::hangup()));
    }
    let mut received = Vec::new();
    for (name, kind) in kinds {
        let mut signals = signal(kind).with_context(|| format!("handling {name}"))?;
        received.push(async move { signals.recv().map(|_| name).await }.boxed());
    }
    let first = select_all(received).map(|(name, ..)| name).shared();
    // The run sees a signal only while its thread is free, and that may be stuck, as on a pipe that nobody reads.
    tokio::spawn(first.clone().then(async |_| {
        tokio::time::sleep(GRACE).await;
        std::process::exit(INTERRUPTED.into())
    }));
    let deadline = tokio::time::sleep(limit.unwrap_or(Duration::MAX));
    let stop = async move {
        tokio::select! {
            name = first => Reason::Terminated.interrupted(format!("stopped by {name}")),
            () = deadline => Reason::TimedOut.interrupted(format!("the run's {:?} are up", limit.unwrap_or_default())),
        }
    };
    Ok(stop.boxed_local().shared())
}

/// Whether the process was started with SIGHUP ignored, which a handler would override.
///
/// Only Linux tells. Elsewhere the sign is that `nohup` takes stderr off the terminal.
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    ignores_hangup(&status).unwrap_or_else(|| !std::io::stderr().is_terminal())
}

fn ignores_hangup(status: &str) -> Option<bool> {
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    // SIGHUP is signal 1, and so has the lowest bit.
    Some(u128::from_str_radix(mask.trim(), 16).ok()? & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sighups_own_bit_shows_that_it_is_ignored() {
        assert_eq!(ignores_hangup("SigBlk:\t0000000000000000\nSigIgn:\t0000000000001001\n"), Some(true));
        assert_eq!(ignores_hangup("SigBlk:\t0000000000000001\nSigIgn:\t0000000000001006\n"), Some(false));
        assert_eq!(ignores_hangup(""), None);
    }
}
