//! Timing contenders in turns, and printing how they did.

use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::process::Command;

use crate::lab::Lab;

const ROUNDS: usize = 3;
/// One run that takes this long says enough.
const LONG: Duration = Duration::from_secs(20);

pub struct Lap {
    pub time: Duration,
    pub peak_kib: Option<u64>,
    pub output: String,
}

type Run<'a> = Box<dyn Fn(usize) -> LocalBoxFuture<'a, Lap> + 'a>;

/// The first contender is stepback. Each is given the number of the round, and checks its own result.
pub struct Race<'a> {
    work: String,
    contenders: Vec<(&'a str, Run<'a>, Vec<Lap>)>,
}

impl<'a> Race<'a> {
    pub fn new(work: impl Into<String>) -> Self {
        Self { work: work.into(), contenders: Vec::new() }
    }

    pub fn with(mut self, who: &'a str, run: impl AsyncFn(usize) -> Lap + Copy + 'a) -> Self {
        self.contenders.push((who, Box::new(move |round| async move { run(round).await }.boxed_local()), Vec::new()));
        self
    }

    pub async fn run(mut self) {
        for round in 0..ROUNDS {
            for (_, run, laps) in self.contenders.iter_mut().filter(|(.., laps)| laps.iter().all(|lap| lap.time < LONG))
            {
                laps.push(run(round).await);
            }
        }
        let median = |laps: &[Lap]| {
            itertools::sorted(laps.iter().map(|lap| lap.time)).nth(laps.len() / 2).unwrap().as_secs_f64()
        };
        for (who, _, laps) in &self.contenders {
            let (time, peak) = (median(laps), laps.iter().filter_map(|lap| lap.peak_kib).max());
            let (ratio, peak) = (time / median(&self.contenders[0].2), peak.map(|kib| format!("{} MiB", kib / 1024)));
            println!(
                "| {} | {who} | {time:.3} s | {ratio:.2} | {} | {} |",
                self.work,
                peak.unwrap_or_default(),
                laps.len()
            );
        }
    }
}

impl Lap {
    pub fn of(time: Duration) -> Self {
        Self { time, peak_kib: None, output: String::new() }
    }

    /// For a peer whose work is done by a server.
    pub fn without_memory(self) -> Self {
        Self { peak_kib: None, ..self }
    }

    /// As the row of a race that has no other contender.
    pub fn print(&self, work: &str) {
        println!(
            "| {work} | stepback | {:.2} s | | {} MiB | 1 |",
            self.time.as_secs_f64(),
            self.peak_kib.unwrap_or(0) / 1024
        );
    }

    pub fn report(&self) -> serde_json::Value {
        serde_json::from_str(&self.output).unwrap()
    }
}

/// Of a shell script, which must succeed. Its peak is that of its largest process.
pub async fn timed(script: &str) -> Lap {
    let mut command = Command::new("/usr/bin/time");
    command.args(["-f", "%M", "bash", "-euo", "pipefail", "-c", script]);
    command.envs([
        ("AWS_ACCESS_KEY_ID", "lab-access"),
        ("AWS_SECRET_ACCESS_KEY", "lab-secret"),
        ("AWS_REGION", "us-east-1"),
    ]);
    let start = Instant::now();
    let output = command.output().await.unwrap();
    let (time, log) = (start.elapsed(), String::from_utf8_lossy(&output.stderr));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{script}\n{log}{stdout}");
    if std::env::var_os("VERBOSE").is_some() {
        eprintln!("{time:?} for {script}\n{log}");
    }
    Lap { time, peak_kib: log.lines().last().and_then(|line| line.parse().ok()), output: stdout }
}

pub const CURL: &str =
    "curl -fsS --aws-sigv4 aws:amz:us-east-1:s3 --user lab-access:lab-secret -H x-amz-content-sha256:UNSIGNED-PAYLOAD";

pub async fn stepback(lab: &Lab, words: &str, document: &str) -> Lap {
    let (binary, Lab { namespace, velero, .. }) = (env!("CARGO_BIN_EXE_stepback"), lab);
    timed(&format!("exec {binary} {words} --namespace {namespace} --velero-namespace {velero} --output json -f - <<'END'\n{document}\nEND")).await
}

/// Bytes that do not compress.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes).unwrap();
    bytes
}
