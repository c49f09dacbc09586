//! Gates, and the hooks that stand between groups or steps.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use regex::bytes::{Regex, RegexBuilder};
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

impl Targets {
    /// In ASCII, as Ramen reads it. Unicode's classes take a thousand times as long to compile.
    pub fn name_pattern(name: &str) -> Result<Regex, regex::Error> {
        RegexBuilder::new(&format!("^(?:{name})$")).unicode(false).size_limit(100_000).build()
    }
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
    /// No entry of its order undoes it, so that is done after the last.
    #[serde(skip)]
    pub is_undone_last: bool,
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

    /// Whatever their names and timeouts.
    pub fn does_the_same_as(&self, other: &Self) -> bool {
        self.action == other.action && self.targets == other.targets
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
        is_undone_last: false,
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

/// A condition's name or an expression, also as `kubectl wait` takes them after `--for`.
pub fn parse_test(written: &str) -> Result<Test, String> {
    let text = unquoted(written.strip_prefix("--for").map_or(written, |rest| rest.trim_start_matches(['=', ' '])));
    let (name, status) = text.split_once('=').unwrap_or((text, "True"));
    match (name.to_lowercase().as_str(), text) {
        (_, "create") => Expression::parse("{.metadata.name}").map(Test::Expression),
        (_, "delete") => Err("'delete' can never hold: a gate waits for objects that exist".into()),
        ("jsonpath", _) => Expression::parse(unquoted(status)).map(Test::Expression),
        ("condition", _) => condition(unquoted(status)),
        _ if is_condition(text) => condition(text),
        _ => Expression::parse(text).map(Test::Expression),
    }
}

/// Without the shell's quotes around all of it.
fn unquoted(text: &str) -> &str {
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote).filter(|inside| !inside.contains(quote));
    inside('\'').or_else(|| inside('"')).unwrap_or(text)
}

/// A condition's name has dots only as a domain does, as in example.com/Ready.
fn is_condition(text: &str) -> bool {
    let name = text.split('=').next().unwrap_or_default();
    let is_field = ["metadata.", "spec.", "status.", "data."].iter().any(|root| name.starts_with(root));
    let is_path = is_field || (name.contains('.') && !name.contains('/'));
    name.starts_with(char::is_alphabetic)
        && !is_path
        && !text.contains(['{', '[', '<', '>', '!'])
        && !text.contains("==")
}

fn condition(text: &str) -> Result<Test, String> {
    let (name, status) = text.split_once('=').unwrap_or((text, "True"));
    let name = name.trim();
    let status = unquoted(status.trim());
    if name.is_empty() || !name.chars().all(|it| it.is_alphanumeric() || "-_./:".contains(it)) {
        return Err(format!("'{name}' is not a condition's name; give each condition a gate of its own"));
    }
    if !["True", "False", "Unknown"].iter().any(|known| known.eq_ignore_ascii_case(status)) {
        let field = format!("{{.status.{name}}} == {status}");
        return Err(format!(
            "'{text}' can never hold: a condition is True, False or Unknown; for a field, write {field}"
        ));
    }
    Ok(Test::Condition { name: name.to_owned(), status: status.to_owned() })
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
