//! What runs in a helper pod. Only a pod that mounts a volume can work on it, and the Job's own pod cannot.
//!
//! A helper reads its [`Task`] from a mounted Secret, says what it is doing on stdout, and leaves its result as the
//! container's termination message.

pub(super) mod pod;

use std::io::{self, BufReader, BufWriter, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::datadir::{self, Findings, Order};
use crate::engine::Progress;
use crate::failure::{Reason, Result};
use crate::s3::Link;

/// The hidden command that runs [`main`].
pub const COMMAND: &str = "helper";
const TASK_FOLDER: &str = "/task";
const TASK_FILE: &str = "task.json";
const VOLUME: &str = "/volume";

#[derive(Serialize, Deserialize)]
pub(super) struct Task {
    pub action: Action,
    /// Its paths are below the volume's mount.
    pub order: Order,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Action {
    /// Writes the data directory from a stored snapshot.
    Download(Box<Link>),
    /// Writes it from this many bytes of stdin.
    Receive(u64),
    /// Checks the directory that KubeStash wrote.
    Examine,
    /// Does nothing, so that [`Probe`]s can be run beside it. Their output, unlike a container's, is never logged.
    Stay,
}

/// What can be asked of a helper that stays.
#[derive(Clone, Copy)]
pub enum Probe {
    Remains,
    Export,
}

impl Probe {
    pub const ALL: [(&str, Self); 2] = [("remains", Self::Remains), ("export", Self::Export)];

    fn word(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

pub async fn main(probe: Option<Probe>) -> Result<()> {
    let internal = |error: &dyn std::error::Error| Reason::Internal.failed(format!("the helper has no task: {error}"));
    let text = std::fs::read(Path::new(TASK_FOLDER).join(TASK_FILE)).map_err(|error| internal(&error))?;
    // Serde's message could quote a password.
    let unreadable = Reason::Internal.failed("the helper's image is of another release than the Job's");
    let Task { action, mut order } = serde_json::from_slice(&text).map_err(|_| unreadable)?;
    order.paths = order.paths.under(Path::new(VOLUME));
    match probe {
        Some(Probe::Remains) => {
            datadir::remains(&order.paths).map(|remains| println!("{}", serde_json::json!(remains)))
        }
        Some(Probe::Export) => {
            datadir::export(&order.paths, &mut BufWriter::new(io::stdout().lock()))?;
            // Kubernetes drops what a slow reader has yet to take once a command ends, so the reader hangs up first.
            io::copy(&mut io::stdin(), &mut io::sink()).ok();
            Ok(())
        }
        None => {
            let progress = Progress::default();
            let result = tokio::select! {
                result = perform(action, order, &progress) => result,
                never = progress.follow(async |activity| println!("{activity}")) => match never {},
            };
            let message = serde_json::json!(result).to_string();
            std::fs::write("/dev/termination-log", message).map_err(|error| Reason::Internal.failed(error))?;
            result.map(drop)
        }
    }
}

async fn perform(action: Action, order: Order, progress: &Progress) -> Result<Findings> {
    let crashed = |error| Reason::Internal.failed(format!("the helper crashed: {error}"));
    match action {
        Action::Download(link) => {
            let download = link.download()?;
            let meter = progress.transfer("writing and checking the snapshot", download.size());
            download
                .read(&meter, move |source| Ok(datadir::stage(source, &order)))
                .await?
                .map_err(|error| Reason::Internal.failed(error))?
        }
        Action::Receive(size) => {
            let receive =
                move || datadir::stage(&mut BufReader::with_capacity(1 << 20, io::stdin().take(size)), &order);
            tokio::task::spawn_blocking(receive).await.map_err(crashed)?
        }
        Action::Examine => datadir::examine(&order.paths, Path::new(VOLUME), &order.token, &order.peers, &order.logins),
        Action::Stay => std::future::pending().await,
    }
}
