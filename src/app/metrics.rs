//! Gauges for a Prometheus Pushgateway. A failure to push is only logged.

use std::fmt::Write;
use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use k8s_openapi::jiff::Timestamp;
use regex::bytes::{Captures, Regex};

use super::report::Report;
use crate::engine::{Outcome, StepState};

const PATIENCE: Duration = Duration::from_secs(5);

/// What a run was about. With its operation, that is the group that its gauges replace.
#[derive(Clone)]
pub struct Subject {
    pub namespace: String,
    pub name: String,
}

pub async fn push(gateway: &Uri, subject: &Subject, report: &Report, took: Duration) {
    // A request that was done before is no new success.
    if matches!(report.outcome, Outcome::AlreadyDone | Outcome::Planned) {
        return;
    }
    let path = format!(
        "/metrics/job/stepback/operation/{}/target_namespace/{}/target/{}",
        report.operation, subject.namespace, subject.name
    );
    let pushed = tokio::time::timeout(PATIENCE, post(gateway, &path, gauges(report, took, Timestamp::now()))).await;
    if let Err(error) = pushed.context("no answer").and_then(|pushed| pushed) {
        tracing::warn!("the metrics could not be pushed: {error:#}");
    }
}

/// POST replaces only the gauges that it names, so a failed run leaves the time of the last success standing.
async fn post(gateway: &Uri, path: &str, body: String) -> anyhow::Result<()> {
    let mut request = http::Request::post(path).header("content-type", "text/plain; version=0.0.4");
    let mut address = gateway.to_string();
    if let Some((login, _)) = gateway.authority().and_then(|authority| authority.as_str().rsplit_once('@')) {
        request = request.header("authorization", format!("Basic {}", BASE64_STANDARD.encode(credentials(login))));
        address = address.replacen(&format!("{login}@"), "", 1);
    }
    // kube's client is a plain HTTPS client too, and spares the image a second one.
    let mut config = kube::Config::new(address.parse()?);
    config.default_retry = false;
    let status = kube::Client::try_from(config)?.send(request.body(body.into_bytes().into())?).await?.status();
    anyhow::ensure!(status.is_success(), "the Pushgateway answered {status}");
    Ok(())
}

/// The `user:password` of a URL, where characters such as `@` and `/` are percent-encoded.
fn credentials(login: &str) -> Vec<u8> {
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let escape = Regex::new("%([[:xdigit:]]{2})").expect("it is a regular expression");
    let decoded = |found: &Captures| hex::decode(&found[1]).unwrap_or_default();
    escape.replace_all(format!("{user}:{password}").as_bytes(), decoded).into_owned()
}

fn gauges(report: &Report, took: Duration, now: Timestamp) -> String {
    let (has_succeeded, now) = (report.outcome == Outcome::Succeeded, now.as_second() as f64);
    let on_success =
        |value: Option<f64>| Vec::from_iter(value.filter(|_| has_succeeded).map(|value| (String::new(), value)));
    let always = |value: f64| vec![(String::new(), value)];
    let fact = |name: &str| report.facts.get(name).and_then(|fact| fact.as_f64());
    let steps = report.steps.iter().filter(|step| step.state == StepState::Done);
    let steps =
        steps.map(|step| (format!("{{step=\"{}\"}}", step.id.replace('\\', r"\\").replace('"', "\\\"")), step.seconds));
    let families = [
        ("last_run_timestamp_seconds", always(now)),
        ("last_run_succeeded", always(has_succeeded.into())),
        ("last_run_duration_seconds", always(took.as_secs_f64())),
        ("last_success_timestamp_seconds", on_success(Some(now))),
        ("objects", on_success(fact("objects").or(fact("keys")))),
        ("bytes", on_success(fact("bytes"))),
        ("step_duration_seconds", steps.collect()),
    ];
    let mut text = String::new();
    for (name, samples) in families.iter().filter(|(_, samples)| !samples.is_empty()) {
        writeln!(text, "# TYPE stepback_{name} gauge").ok();
        for (labels, value) in samples {
            writeln!(text, "stepback_{name}{labels} {value}").ok();
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_percent_decoded() {
        assert_eq!(credentials("me%40shop:p%2Fa%3As+s%25%zz"), b"me@shop:p/a:s+s%%zz");
        assert_eq!(credentials("token"), b"token:");
    }
}
