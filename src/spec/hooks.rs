//! Gates, and the hooks that stand between groups or steps.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Serialize;

use super::fields::{Field, Fields};
use super::{Expression, parse_duration, selector};

/// Objects of one type, in the document's namespace unless the type is cluster-scoped.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Targets {
    pub resource: String,
    /// A regular expression for the whole name.
    pub name: Option<String>,
    pub selector: Option<LabelSelector>,
    /// A Recipe takes what matches its name or its labels. Otherwise both must match.
    pub either: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Test {
    /// What readiness means for the kind.
    Usual,
    Condition {
        name: String,
        status: String,
    },
    Expression(Expression),
}

/// What is serialised here and in [`Hook`] is part of a request's meaning.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Gate {
    pub targets: Targets,
    pub test: Test,
    #[serde(skip)]
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Hook {
    pub name: String,
    pub targets: Targets,
    pub action: HookAction,
    /// What takes it back. It also runs when the request fails or is stopped.
    pub undo: Option<Box<Hook>>,
    #[serde(skip)]
    pub timeout: Option<Duration>,
    #[serde(skip)]
    pub continues_on_error: bool,
    #[serde(skip)]
    pub allow_empty: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum HookAction {
    Exec { container: Option<String>, command: Vec<String>, single_pod: bool },
    ScaleDown,
    ScaleUp,
    Check(Test),
}

impl Hook {
    /// With an undo that does `action` to the same objects.
    pub fn undone_by(self, action: HookAction) -> Self {
        Self { undo: Some(Self { action, ..self.clone() }.into()), ..self }
    }
}

pub fn gate(field: Field) -> Gate {
    let mut fields = field.fields();
    let gate = Gate {
        targets: targets(&mut fields, None),
        test: test(&mut fields),
        timeout: fields.get("timeout").parsed(parse_duration),
    };
    fields.finish();
    gate
}

/// One of `exec`, `scale` and `check`, with the fields beside it.
pub fn hook(name: String, entry: &mut Fields) -> Hook {
    let on_error = [("fail", false), ("continue", true)];
    let mut hook = Hook {
        name,
        targets: Targets::default(),
        action: HookAction::ScaleDown,
        undo: None,
        timeout: entry.get("timeout").parsed(parse_duration),
        continues_on_error: entry.get("onError").choice(&on_error).unwrap_or(false),
        allow_empty: entry.get("allowEmpty").flag(),
    };
    let [exec, scale, check] =
        KINDS.map(|kind| Some(entry.get(kind)).filter(Field::is_set_or_described).map(Field::fields));
    if [&exec, &scale, &check].into_iter().flatten().count() > 1 {
        entry.at.problem("has more than one of exec, scale and check; give each its own entry");
    }
    if let Some(mut exec) = exec {
        hook.targets = targets(&mut exec, Some("pods"));
        let (container, single_pod) = (exec.get("container").name(), exec.get("singlePodOnly").flag());
        let run = |command| HookAction::Exec { container: container.clone(), command, single_pod };
        hook.action = run(command(&exec.required("command")).unwrap_or_default());
        if let Some(undo) = command(&exec.get("undo")) {
            hook = hook.undone_by(run(undo));
        }
        exec.finish();
    }
    if let Some(mut scale) = scale {
        hook.targets = targets(&mut scale, None);
        hook = hook.undone_by(HookAction::ScaleUp);
        scale.finish();
    }
    if let Some(mut check) = check {
        (hook.targets, hook.action) = (targets(&mut check, None), HookAction::Check(test(&mut check)));
        check.finish();
    }
    hook
}

pub const KINDS: [&str; 3] = ["exec", "scale", "check"];

fn targets(fields: &mut Fields, default: Option<&str>) -> Targets {
    let resource = if default.is_some() { fields.get("resource") } else { fields.required("resource") };
    Targets {
        resource: resource.text().as_deref().or(default).unwrap_or_default().to_lowercase(),
        name: fields.get("name").text().map(|name| regex::escape(&name)),
        selector: selector::read(fields.get("labelSelector")),
        either: false,
    }
}

fn test(fields: &mut Fields) -> Test {
    fields.get_any(&["condition", "jsonPath"]).parsed(parse_test).unwrap_or(Test::Usual)
}

pub fn parse_test(text: &str) -> Result<Test, String> {
    let (name, status) = text.split_once('=').unwrap_or((text, "True"));
    let is_condition = name.trim().starts_with(char::is_alphabetic)
        && !text.contains(['{', '<', '>', '!'])
        && !status.starts_with('=');
    if is_condition {
        return Ok(Test::Condition { name: name.trim().to_owned(), status: status.trim().to_owned() });
    }
    Expression::parse(text).map(Test::Expression)
}

/// A list of words, or one line that is split as a shell would split it. No shell runs it.
pub fn command(field: &Field) -> Option<Vec<String>> {
    let Some(line) = field.value()?.as_str() else {
        let word = |item: &Field| item.value().and_then(|it| it.as_str().map(str::to_owned)).or_else(|| item.text());
        return Some(field.items().iter().map(|item| word(item).unwrap_or_default()).collect())
            .filter(|words: &Vec<_>| words.is_empty().then(|| field.problem("is empty")).is_none());
    };
    let words = serde_json::from_str(line).ok().or_else(|| shlex::split(line)).filter(|words| !words.is_empty());
    // The line is not quoted, because it may hold a password.
    words.or_else(|| {
        field.problem("has a quote that is not closed");
        None
    })
}
