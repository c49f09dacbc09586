//! Stopping a run at a chosen point, by way of the proxy. It reads the steps off the record, so it covers new ones too.

use std::collections::BTreeSet;

use serde_json::Value;

use super::proxy::{Call, Fault, Proxy};
use super::run::{Report, Run};
use super::{eventually, text};

/// The steps in a write to the record.
fn steps(call: &Call) -> Option<Vec<Value>> {
    let steps = call.body["metadata"]["annotations"]["stepback.dev/steps"]
        .as_str()
        .filter(|_| call.path.contains("/configmaps"))?;
    serde_json::from_str(steps).ok()
}

fn last_in(state: &str, steps: &[Value]) -> Option<String> {
    steps.iter().rfind(|step| step["state"] == state).map(|step| text(&step["id"]).to_owned())
}

/// Whether the call would record the step as done.
pub fn ends(step: &str, call: &Call) -> bool {
    steps(call).is_some_and(|steps| last_in("Done", &steps).as_deref() == Some(step))
}

/// Sends SIGTERM when the step has done all its work, but before that is recorded.
pub async fn stop_in(run: &Run, step: &str) -> Report {
    let (proxy, step) = (Proxy::to_api().await, step.to_owned());
    proxy.once(Fault::Hold, move |call| ends(&step, call));
    let process = run.clone().through(&proxy).spawn();
    proxy.await_held().await;
    process.signal("TERM").await;
    process.finish().await.interrupted("Terminated")
}

/// Runs the request as Jobs, and sends each step's pod SIGKILL twice: when the step's first write has landed, and when
/// all its work is done but not recorded. `check` runs after every kill.
pub async fn kill_in_every_step(run: &Run, proxy: &Proxy, mut check: impl AsyncFnMut()) -> Report {
    let (mut running, mut begun, mut ended) = (None, BTreeSet::new(), BTreeSet::new());
    proxy.rule(move |call| {
        if let Some(steps) = steps(call) {
            if last_in("Done", &steps).is_some_and(|done| ended.insert(done)) {
                return Fault::Hold;
            }
            running = last_in("Running", &steps);
            return Fault::None;
        }
        let is_the_engines = ["/leases", "/jobs/", "/events"].iter().any(|path| call.path.contains(path));
        let is_first = call.is_write() && !is_the_engines && running.clone().is_some_and(|step| begun.insert(step));
        if is_first { Fault::HoldAnswer } else { Fault::None }
    });

    let (run, mut kills) = (run.clone().through(proxy), 0);
    loop {
        let job = run.start_job().await;
        let held_or_ended = async || match proxy.take_held() {
            Some(_) => Some(None),
            None => job.report().await.map(Some),
        };
        if let Some(report) = eventually("a kill point", held_or_ended).await {
            let report = report.succeeded();
            assert!(kills >= report.steps().len(), "only {kills} kills: {}", report.log);
            proxy.heal();
            return report;
        }
        job.lab.kill(&job.pod().await).await;
        kills += 1;
        check().await;
    }
}
