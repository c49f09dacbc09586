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
mod signals;

use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::options::{Format, Options};
use self::report::Report;
use self::session::Session;
use crate::etcd::helper::{self, Probe};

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
        let stop = signals::stop(None)?;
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
            let session = Session::new(signals::stop(options.timeout)?, options);
            (run_and_announce(&session).await, session.options.output, session.options.outputs)
        }
        Err(invalid) => {
            (Report::new(invalid.operation, None, invalid.failure.into(), Vec::new()), invalid.output, invalid.outputs)
        }
    };
    announce::leave_files(&report, outputs.as_deref());
    match (report.print(output), report.exit_code()) {
        (Err(error), 0) => Err(error).context("writing the report"),
        // The terminal may have closed, and the code must still say why the run has ended.
        (_, code) => Ok(ExitCode::from(code)),
    }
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
    // A write that fails, as to a closed terminal, would be reported on stderr too, and that panics.
    let layer = layer.log_internal_errors(false);
    let layer = if format == Format::Json { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
    tracing_subscriber::registry().with(layer).with(Targets::new().with_target("stepback", level)).init();
}
