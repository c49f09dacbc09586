//! All that is remembered of a request between runs.

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::failure::{Failure, Reason, Result};
use crate::names;

/// A record must fit into one object's annotations, so every text in it is cut to this many bytes.
const MAX_TEXT: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub operation: String,
    pub id: String,
    pub target: String,
    /// A digest of what was asked for, which tells a re-run from a reused id.
    pub meaning: String,
}

impl Request {
    /// Values that are unset, false or empty are left out, so that a release with a new field gives the same digest.
    pub fn meaning_of(asked: &impl Serialize) -> String {
        fn prune(value: &mut Value) {
            match value {
                Value::Array(items) => items.iter_mut().for_each(prune),
                Value::Object(fields) => fields.retain(|_, field| {
                    prune(field);
                    !(field.is_null() || *field == false || field.as_array().is_some_and(Vec::is_empty))
                }),
                _ => {}
            }
        }
        let mut asked = serde_json::json!(asked);
        prune(&mut asked);
        asked.sort_all_objects();
        names::fingerprint(&[&asked.to_string()])
    }

    pub fn check_meaning(&self, recorded: &str) -> Result<()> {
        if self.meaning == recorded {
            return Ok(());
        }
        let refusal =
            Reason::RequestChanged.refused(format!("the request id '{}' was used before, for something else", self.id));
        Err(refusal)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub request: Request,
    pub phase: Phase,
    pub started: Timestamp,
    pub updated: Timestamp,
    /// Whether other requests for the target are refused.
    pub holds_target: bool,
    pub steps: Vec<StepRecord>,
    /// What the running step is doing or waiting for.
    pub activity: Option<String>,
    pub problem: Option<Problem>,
    pub notes: Vec<String>,
    pub summary: Summary,
    pub choices: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Running,
    Interrupted,
    Undoing,
    Failed,
    Succeeded,
    /// Ended by a rollback. Like one that has succeeded, it never acts again.
    RolledBack,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    pub id: String,
    pub state: StepState,
    /// In the run that finished it.
    pub seconds: f64,
    pub summary: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StepState {
    Pending,
    Running,
    Interrupted,
    Failed,
    Done,
}

/// Why the last run did not finish.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub reason: String,
    pub message: String,
    pub hint: Option<String>,
}

impl From<&Failure> for Problem {
    fn from(failure: &Failure) -> Self {
        let hint = failure.hint.as_deref().map(bounded);
        Self { reason: failure.reason.to_string(), message: bounded(&failure.message), hint }
    }
}

/// What a request is about: a line for people, and fields for the JSON report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub message: String,
    pub facts: Map<String, Value>,
}

impl Summary {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), facts: Map::new() }
    }

    pub fn fact(mut self, name: &str, value: impl Serialize) -> Self {
        self.facts.insert(name.to_owned(), serde_json::json!(value));
        self
    }
}

impl Record {
    pub(super) fn new(request: Request) -> Self {
        let now = Timestamp::now();
        Self {
            request,
            phase: Phase::Running,
            started: now,
            updated: now,
            holds_target: false,
            steps: Vec::new(),
            activity: None,
            problem: None,
            notes: Vec::new(),
            summary: Summary::default(),
            choices: Value::Null,
        }
    }

    /// The step that is running, or at which the last run ended.
    pub fn current_step(&self) -> Option<&StepRecord> {
        self.steps.iter().find(|step| !matches!(step.state, StepState::Pending | StepState::Done))
    }

    /// Has this step, and all after it, run again.
    pub fn rewind_to(&mut self, step: &str) {
        self.steps
            .iter_mut()
            .skip_while(|recorded| recorded.id != step)
            .for_each(|later| later.state = StepState::Pending);
    }

    pub fn steps_done(&self) -> usize {
        self.steps.iter().filter(|step| step.state == StepState::Done).count()
    }

    pub fn state_of(&self, step: &str) -> StepState {
        self.steps.iter().find(|recorded| recorded.id == step).map_or(StepState::Pending, |recorded| recorded.state)
    }
}

pub(super) fn bounded(text: &str) -> String {
    if text.len() <= MAX_TEXT { text.to_owned() } else { format!("{}...", &text[..text.floor_char_boundary(MAX_TEXT)]) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_new_field_at_its_default_is_no_new_meaning() {
        let before = Request::meaning_of(&json!([{"name": "a", "types": ["x"]}]));
        assert_eq!(before, Request::meaning_of(&json!([{"types": ["x"], "name": "a", "on": false, "more": []}])));
        assert_ne!(before, Request::meaning_of(&json!([{"types": ["x"], "name": "a", "on": true}])));
    }
}
