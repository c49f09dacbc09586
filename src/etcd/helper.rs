//! What runs in a helper pod. Only a pod that mounts a volume can work on it, and the Job's own pod cannot.
//!
//! A helper reads its [`Task`] from a mounted Secret, says what it is doing on stdout, and leaves its result as the
//! container's termination message.

pub(super) mod pod;
pub(super) mod user;

use std::io::{self, BufReader, BufWriter, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::datadir::{self, Order};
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
    /// Looks through a whole volume for what has not been saved.
    Inspect {},
    /// Does nothing, so that [`Probe`]s can be run beside it. Their output, unlike a container's, is never logged.
    Stay,
}

/// What can be asked of a helper by a word on its command line.
#[derive(Clone, Copy)]
pub enum Probe {
    Remains,
    Export,
    /// This and the next need no task: see [`user`].
    CopySelf,
    User,
}

impl Probe {
    pub const ALL: [(&str, Self); 4] =
        [("remains", Self::Remains), ("export", Self::Export), ("copy-self", Self::CopySelf), ("user", Self::User)];

    fn word(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

pub async fn main(probe: Option<Probe>) -> Result<()> {
    match probe {
        Some(Probe::Remains) => {
            datadir::remains(&read_task()?.order.paths).map(|remains| println!("{}", json!(remains)))
        }
        Some(Probe::Export) => {
            datadir::export(&read_task()?.order.paths, &mut BufWriter::new(io::stdout().lock()))?;
            // Kubernetes drops what a slow reader has yet to take once a command ends, so the reader hangs up first.
            io::copy(&mut io::stdin(), &mut io::sink()).ok();
            Ok(())
        }
        Some(Probe::CopySelf) => user::copy_self(),
        Some(Probe::User) => leave(user::current()),
        None => {
            let progress = Progress::default();
            leave(tokio::select! {
                result = perform(read_task()?, &progress) => result,
                never = progress.follow(async |activity| println!("{activity}")) => match never {},
            })
        }
    }
}

fn read_task() -> Result<Task> {
    let internal = |error: &dyn std::error::Error| Reason::Internal.failed(format!("the helper has no task: {error}"));
    let text = std::fs::read(Path::new(TASK_FOLDER).join(TASK_FILE)).map_err(|error| internal(&error))?;
    // Serde's message could quote a password.
    let unreadable = Reason::Internal.failed("the helper's image is of another release than the Job's");
    let mut task: Task = serde_json::from_slice(&text).map_err(|_| unreadable)?;
    task.order.paths = task.order.paths.under(Path::new(VOLUME));
    Ok(task)
}

fn leave(result: Result<impl Serialize>) -> Result<()> {
    std::fs::write("/dev/termination-log", json!(result).to_string())
        .map_err(|error| Reason::Internal.failed(error))?;
    result.map(drop)
}

async fn perform(Task { action, order }: Task, progress: &Progress) -> Result<Value> {
    let crashed = |error| Reason::Internal.failed(format!("the helper crashed: {error}"));
    let volume = Path::new(VOLUME);
    Ok(match action {
        Action::Download(link) => {
            let download = link.download()?;
            let meter = progress.transfer("writing and checking the snapshot", download.size());
            let staged = download.read(&meter, move |source| Ok(datadir::stage(source, &order))).await?;
            json!(staged.map_err(|error| Reason::Internal.failed(error))??)
        }
        Action::Receive(size) => {
            let receive =
                move || datadir::stage(&mut BufReader::with_capacity(1 << 20, io::stdin().take(size)), &order);
            json!(tokio::task::spawn_blocking(receive).await.map_err(crashed)??)
        }
        Action::Examine => json!(datadir::examine(&order.paths, volume, &order.token, &order.peers, &order.logins)?),
        Action::Inspect {} => json!(datadir::unsaved(volume, &order.paths)?),
        Action::Stay => std::future::pending().await,
    })
}
