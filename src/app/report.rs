//! The report on stdout, and the exit code.

use std::io::{self, Write};

use itertools::Itertools;
use serde::Serialize;
use serde_json::{Map, Value};

use super::hints;
use super::options::{Format, Options};
use crate::engine::{Ending, Outcome, StepRecord, StepState};

/// `EX_TEMPFAIL`, which Jobs and Workflows are told to retry.
pub const INTERRUPTED: u8 = 75;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub operation: String,
    request_id: String,
    pub outcome: Outcome,
    pub reason: String,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<String>,
    notes: Vec<String>,
    pub steps: Vec<StepRecord>,
    #[serde(flatten)]
    pub facts: Map<String, Value>,
    /// For people. Programs have the facts.
    #[serde(skip)]
    table: Vec<Vec<String>>,
}

impl Report {
    pub fn new(operation: String, request_id: Option<String>, ending: Ending, notes: Vec<String>) -> Self {
        let Ending { outcome, failure, summary, steps } = ending;
        let (reason, message, hint) = match failure {
            Some(failure) => (failure.reason.to_string(), failure.to_string(), Some(failure.advice().to_owned())),
            None => (format!("{outcome:?}"), summary.message, None),
        };
        let (request_id, hint) = (request_id.unwrap_or_default(), hint.filter(|hint| !hint.is_empty()));
        Self {
            operation,
            request_id,
            outcome,
            reason,
            message,
            hint,
            notes,
            steps,
            facts: summary.facts,
            table: Vec::new(),
        }
    }

    pub fn with_table(self, table: Vec<Vec<String>>) -> Self {
        Self { table, ..self }
    }

    pub fn with_runnable_commands(mut self, options: &Options) -> Self {
        // The message of `status` repeats the request's hint.
        let message = Some(&mut self.message).filter(|_| self.operation == "status");
        for text in self.notes.iter_mut().chain(&mut self.hint).chain(message) {
            *text = hints::completed(text, options);
        }
        self
    }

    pub fn exit_code(&self) -> u8 {
        match self.outcome {
            Outcome::Succeeded | Outcome::AlreadyDone | Outcome::Planned => 0,
            Outcome::Failed => 1,
            Outcome::Refused => 2,
            Outcome::Interrupted => INTERRUPTED,
        }
    }

    pub fn print(&self, format: Format) -> io::Result<()> {
        let text = match format {
            Format::Json => serde_json::to_string(self)?,
            Format::Text => self.lines().join("\n"),
        };
        match writeln!(io::stdout(), "{text}") {
            // A reader such as `head` has seen enough, and the exit code is still the run's.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written,
        }
    }

    fn lines(&self) -> Vec<String> {
        let steps = self.steps.iter().filter(|_| self.outcome != Outcome::AlreadyDone).map(|step| {
            let seconds = if step.state == StepState::Done { format!("{:.1}s", step.seconds) } else { String::new() };
            vec![format!("{:?}", step.state), seconds, step.id.clone(), step.summary.clone()]
        });
        let mut lines = aligned(&steps.chain(self.table.iter().cloned()).collect_vec());
        let tallies = if self.outcome == Outcome::Planned { "expected" } else { "accounting" };
        lines.extend(self.table_of("groups", &["group", "objects", "volumes", "types"]));
        lines.extend(self.table_of(tallies, &["step", "created", "updated", "same", "different", "left", "failed"]));
        lines.extend(self.table_of("differences", &["object", "fields"]));
        lines.extend(self.table_of("isolated", &["object", "action", "reason"]));
        let kept = self.facts.get("keptVolumes").and_then(Value::as_array).filter(|kept| !kept.is_empty());
        lines.extend(kept.map(|kept| format!("kept volumes: {}", kept.iter().filter_map(Value::as_str).join(", "))));
        lines.extend(self.notes.iter().map(|note| format!("note: {note}")));
        lines.push(self.verdict());
        lines
    }

    /// A fact that is a list of objects.
    fn table_of(&self, fact: &str, columns: &[&str]) -> Vec<String> {
        fn cell(value: &Value) -> String {
            match value {
                Value::String(text) => text.clone(),
                Value::Array(items) => items.iter().map(cell).join(", "),
                other => other.to_string(),
            }
        }
        let rows = self
            .facts
            .get(fact)
            .and_then(Value::as_array)
            .filter(|rows| !rows.is_empty() && self.outcome != Outcome::AlreadyDone);
        let Some(rows) = rows else { return Vec::new() };
        let rows = rows.iter().map(|row| columns.iter().map(|column| cell(&row[column])).collect());
        aligned(&[columns.iter().map(|column| column.to_uppercase()).collect()].into_iter().chain(rows).collect_vec())
    }

    /// How it ended, and what to do next.
    pub fn verdict(&self) -> String {
        let ended = match (self.operation.as_str(), self.exit_code()) {
            ("status", 0) => format!("'{}': {}", self.request_id, self.message),
            (_, 0) => format!("{:?}: {}", self.outcome, self.message),
            _ => format!("{:?} ({}): {}", self.outcome, self.reason, self.message),
        };
        self.hint.iter().fold(ended, |ended, hint| format!("{ended}\nnext: {hint}"))
    }
}

fn aligned(rows: &[Vec<String>]) -> Vec<String> {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widths =
        (0..columns).map(|column| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max());
    let widths = widths.flatten().collect_vec();
    let line = |row: &Vec<String>| row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).join("  ");
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}
