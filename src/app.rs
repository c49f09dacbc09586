//! The process: options in, one command, a report and an exit code out.

mod announce;
mod commands;
mod documents;
mod hints;
mod list;
mod metrics;
mod options;
mod queries;
mod report;
mod session;

use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;
use futures::FutureExt;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::options::{Format, Options};
use self::report::Report;
use self::session::Session;
use crate::engine::Stop;
use crate::etcd::helper::{self, Probe};
use crate::failure::Reason;

pub fn main() -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new().context("starting the runtime")?;
    let code = runtime.block_on(run());
    // A transfer that was interrupted may still have a thread, which is not waited for.
    runtime.shutdown_background();
    code
}

async fn run() -> anyhow::Result<ExitCode> {
    let arguments: Vec<_> = std::env::args_os().collect();
    if arguments.get(1).is_some_and(|first| first == helper::COMMAND) {
        start_logging(LevelFilter::WARN, Format::Text);
        let probe = Probe::ALL.into_iter().find(|(word, _)| arguments.get(2).is_some_and(|second| second == word));
        let stop = stop_signal(None)?;
        tokio::select! {
            result = helper::main(probe.map(|(_, probe)| probe)) => result?,
            _ = stop => return Ok(ExitCode::from(report::INTERRUPTED)),
        }
        return Ok(ExitCode::SUCCESS);
    }

    let (report, output, outputs) = match Options::read(arguments, std::env::vars_os()) {
        Ok((Options { completions: Some(shell), .. }, _)) => {
            clap_complete::generate(shell, &mut Options::command(), "stepback", &mut std::io::stdout());
            return Ok(ExitCode::SUCCESS);
        }
        Ok((options, ignored)) => {
            start_logging(options.log.unwrap_or(LevelFilter::INFO), options.log_format);
            ignored.iter().for_each(|name| tracing::warn!("{name} is not an option, and is ignored"));
            let session = Session::new(stop_signal(options.timeout)?, options);
            (run_and_announce(&session).await, session.options.output, session.options.outputs)
        }
        Err(invalid) => {
            (Report::new(invalid.operation, None, invalid.failure.into(), Vec::new()), invalid.output, invalid.outputs)
        }
    };
    announce::leave_files(&report, outputs.as_deref());
    report.print(output).context("writing the report")?;
    Ok(ExitCode::from(report.exit_code()))
}

async fn run_and_announce(session: &Session) -> Report {
    let started = std::time::Instant::now();
    let report = commands::run(session).await;
    let push = async {
        let subject = session.subject.take().filter(|_| !session.options.dry_run);
        if let Some((gateway, subject)) = session.options.pushgateway.as_ref().zip(subject) {
            metrics::push(gateway, &subject, &report, started.elapsed()).await;
        }
    };
    tokio::join!(push, announce::outcome_event(session, &report));
    report
}

/// Only our own lines: libraries log whole requests and answers, which hold secrets.
fn start_logging(level: LevelFilter, format: Format) {
    let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let layer = if format == Format::Json { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
    tracing_subscriber::registry().with(layer).with(Targets::new().with_target("stepback", level)).init();
}

/// The handlers are set at once, because the first process of a container ignores signals that it has none for.
fn stop_signal(limit: Option<std::time::Duration>) -> anyhow::Result<Stop> {
    let mut terminate = signal(SignalKind::terminate()).context("handling SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("handling SIGINT")?;
    end_at_the_latest_after_a_signal()?;
    let deadline = tokio::time::sleep(limit.unwrap_or(std::time::Duration::MAX));
    let stop = async move {
        tokio::select! {
            _ = terminate.recv() => Reason::Terminated.interrupted("stopped by SIGTERM"),
            _ = interrupt.recv() => Reason::Terminated.interrupted("stopped by SIGINT"),
            () = deadline => Reason::TimedOut.interrupted(format!("the run's {:?} are up", limit.unwrap_or_default())),
        }
    };
    Ok(stop.boxed_local().shared())
}

/// The run sees a signal only while its thread is free, and that may be stuck, as on a pipe that nobody reads.
fn end_at_the_latest_after_a_signal() -> anyhow::Result<()> {
    /// Longer than undoing hooks and the last writes may take.
    const GRACE: std::time::Duration = std::time::Duration::from_secs(35);
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let mut signals = signal(kind).context("handling signals")?;
        tokio::spawn(async move {
            signals.recv().await;
            tokio::time::sleep(GRACE).await;
            std::process::exit(report::INTERRUPTED.into())
        });
    }
    Ok(())
}
