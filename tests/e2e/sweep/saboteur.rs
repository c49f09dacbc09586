//! Spoils a run's writes, to the API server and to S3 alike.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use regex::Regex;
use serde_json::json;

use super::scene::Scene;
use crate::lab::proxy::{Call, Fault};
use crate::lab::run::{Report, Run};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    KillBefore,
    KillAfter,
    LoseAnswer,
}

pub struct Saboteur {
    scene: Scene,
    mishap: Mishap,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    step: String,
    /// Each write is spoiled the first time that it is tried.
    seen: BTreeSet<String>,
    blows: Vec<String>,
    is_doomed: bool,
}

impl Saboteur {
    /// `tamper` may answer for any call that is not spoiled.
    pub fn at_every_write(scene: &Scene, mishap: Mishap, tamper: fn(&Scene, &Call) -> Option<Fault>) -> Self {
        Self::new(scene, mishap, None, tamper)
    }

    pub fn after_write(scene: &Scene, number: usize) -> Self {
        Self::new(scene, Mishap::KillAfter, Some(number), |_, _| None)
    }

    fn new(scene: &Scene, mishap: Mishap, only: Option<usize>, tamper: fn(&Scene, &Call) -> Option<Fault>) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        for proxy in [&scene.api, &scene.s3] {
            let (state, scene) = (state.clone(), scene.clone());
            proxy.rule(move |call| {
                tamper(&scene, call).unwrap_or_else(|| state.lock().unwrap().judge(call, mishap, only))
            });
        }
        Self { scene: scene.clone(), mishap, state }
    }

    /// `None` if the process has been killed.
    pub async fn run(&self, run: &Run) -> Option<Report> {
        assert!(self.blows() < 999, "it gets nowhere, {}", self.last_blow());
        let held = || self.scene.api.take_held().or_else(|| self.scene.s3.take_held());
        std::iter::from_fn(held).for_each(drop);
        self.state.lock().unwrap().is_doomed = false;
        let struck = async {
            while !held().is_some_and(|call| self.mishap == Mishap::KillBefore || call.status != 0) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        // A process gets SIGKILL when it is dropped.
        tokio::select! {
            report = run.clone().through(&self.scene.api).spawn().finish() => return Some(report),
            () = struck => {}
        }
        self.end_its_pod().await;
        None
    }

    /// Makes the Lease that of a pod which has ended, as it is after a Job's crash. Otherwise each case would wait 15 s.
    async fn end_its_pod(&self) {
        let (home, leases) = (self.scene.home(), self.scene.leases().await);
        for lease in leases {
            let patch = json!({"spec": {"holderIdentity": "default/gone/uid/run"}});
            stepback::k8s::merge_if_there(&home.api("leases").await, &lease, patch).await.unwrap();
        }
    }

    pub fn blows(&self) -> usize {
        self.state.lock().unwrap().blows.len()
    }

    pub fn last_blow(&self) -> String {
        format!("{:?} {:.300}", self.mishap, self.state.lock().unwrap().blows.last().map_or("", String::as_str))
    }
}

impl State {
    fn judge(&mut self, call: &Call, mishap: Mishap, only: Option<usize>) -> Fault {
        let is_stream = call.path.ends_with("/exec") || call.path.ends_with("/attach");
        if !call.is_stepbacks() || !(call.is_write() || is_stream) {
            return Fault::None;
        }
        let write = self.identify(call);
        match () {
            // Of writes that go side by side, the others wait for the next run, so that each is the last one once.
            _ if self.is_doomed => return Fault::Hold,
            _ if !self.seen.insert(write.clone()) || only.is_some_and(|only| only + 1 != self.seen.len()) => {
                return Fault::None;
            }
            _ => self.blows.push(write),
        }
        self.is_doomed = mishap != Mishap::LoseAnswer;
        match mishap {
            Mishap::KillBefore => Fault::Hold,
            Mishap::KillAfter => Fault::HoldAnswer,
            Mishap::LoseAnswer => Fault::LoseAnswer,
        }
    }

    /// What is the same when a later run makes this write again.
    fn identify(&mut self, call: &Call) -> String {
        static VARYING: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[0-9a-f]{8,}|\d+").unwrap());
        let (Call { method, path, body, query, .. }, annotations) = (call, &call.body["metadata"]["annotations"]);
        let of_record = |key: &str| annotations[format!("stepback.dev/{key}")].as_str().unwrap_or_default();
        let what = match &**method {
            _ if path.contains("/leases") || path.contains("/serverstatusrequests") => {
                return format!("{method} {path}");
            }
            _ if !of_record("steps").is_empty() => {
                self.step = of_record("step").into();
                let shape = json!([body["metadata"]["labels"], body["data"]]).to_string();
                format!("{} {}", of_record("phase"), VARYING.replace_all(&shape, "#"))
            }
            "PATCH" => VARYING.replace_all(&body.to_string(), "#").into(),
            _ => {
                let lasting = query.split('&').map(|pair| if pair.starts_with("uploadId") { "uploadId" } else { pair });
                format!("{} {}", body["metadata"]["name"], lasting.collect::<String>())
            }
        };
        format!("in {}: {method} {path} {what}", self.step)
    }
}
