//! What went wrong, in the form that decides retries and the exit code.

use std::error::Error;
use std::fmt::{self, Display};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Class {
    /// A bad request or an unmet precondition.
    Refused,
    /// Trying again unchanged will not help.
    Failed,
    /// Worth trying again in this run.
    Temporary,
    /// This run must end, and the next one goes on.
    Interrupted,
}

/// Declares each reason with what to do about it, for failures that have no better advice of their own.
macro_rules! reasons {
    ($($name:ident => $advice:literal,)*) => {
        /// The `reason` of a report. The names are public: `docs/failure-modes.md` explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Reason { $($name,)* }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            fn advice(self) -> &'static str {
                match self { $(Self::$name => $advice,)* }
            }
        }
    };
}

reasons! {
    InvalidOption => "See `stepback --help`.",
    InvalidDocument => "Correct the document. `stepback validate` checks it without a cluster.",
    RequestChanged => "Give the new request an id of its own, or put the document and options back as they were.",
    RequestNotFound => "Check --request-id and --namespace. A request that was refused has no record.",
    TargetHeld => "Let what holds the target finish first.",
    Terminated => "",
    TimedOut => "",
    StepTimedOut => "See to what it was waiting for, or raise the timeout.",
    LeaseLost => "See `stepback status` for what the other run has done.",
    UnreadableData => "Use the release that wrote it or a later one, and do not edit it.",
    Internal => "This is a bug: please report it, with the log.",
    ApiUnavailable => "Check the API server, and the way to it.",
    ApiRejected => "Check the namespace's quotas and admission policies.",
    Forbidden => "Grant this right; docs/jobs.md lists all that are needed.",
    NotFound => "Create what is missing, or correct its name.",
    StoreUnavailable => "Check the S3 endpoint, and the way to it.",
    StoreRejected => "Check the bucket, the endpoint, the region and the credentials' rights.",
    LocationUnusable => "See `velero backup-location get`, or name another with --storage-location.",
    UnknownType => "Correct the name, or install its CustomResourceDefinition.",
    NothingSelected => "Correct the filters.",
    BackupFailed => "See `velero backup logs`.",
    BackupIncomplete => "See `velero backup logs`.",
    SetNotFound => "`stepback list` shows the sets.",
    SetDamaged => "Do not rely on this set. `stepback list` shows the others, and --set names one.",
    SeveralLines => "Name the one that you mean.",
    RestoreFailed => "See `velero restore logs`.",
    ObjectsDiffer => "Set existingResourcePolicy on their step: update to overwrite them, or none to leave them.",
    VolumeDataMissing => "Capture with volume data, or set allowEmptyVolumes: true to accept empty volumes.",
    GateFailed => "See why it is not ready, or raise its timeout.",
    HookFailed => "Correct the hook, or set onError: continue on it.",
    UnsupportedLayout => "docs/etcd.md has the layouts that can be restored.",
    ReconcilerActive => "Pause what manages the database.",
    RepositoryUnusable => "docs/etcd.md describes the repository's Secret.",
    SnapshotNotFound => "`stepback list` shows the snapshots.",
    SnapshotDamaged => "Choose another snapshot; `stepback list` shows them.",
    SnapshotUnusable => "Choose another snapshot, or make the cluster fit for this one.",
    SnapshotSuspect => "Repair or replace the members that differ, then take another snapshot with a new request id.",
    EtcdUnavailable => "See the members' pods and logs.",
    EtcdRejected => "Name a Secret in spec.credentialsSecret, with root's password or tls.crt and tls.key, and ca.crt.",
    StagingFailed => "Check the storage class, and that volumes have room.",
    TargetChanged => "Find what else is changing the target, and stop it.",
    ProofFailed => "See its log for what its entrypoint did to the data, and which directory it used.",
}

impl Reason {
    pub fn refused(self, message: impl Display) -> Failure {
        self.with_class(Class::Refused, message)
    }

    pub fn failed(self, message: impl Display) -> Failure {
        self.with_class(Class::Failed, message)
    }

    pub fn temporary(self, message: impl Display) -> Failure {
        self.with_class(Class::Temporary, message)
    }

    pub fn interrupted(self, message: impl Display) -> Failure {
        self.with_class(Class::Interrupted, message)
    }

    fn with_class(self, class: Class, message: impl Display) -> Failure {
        Failure { class, reason: self, message: message.to_string(), hint: None, is_for_good: false }
    }
}

impl Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub class: Class,
    pub reason: Reason,
    pub message: String,
    /// What the user should do next, where the reason's own advice is too general.
    pub hint: Option<String>,
    /// The same request will always end so, whatever is fixed.
    #[serde(default)]
    pub is_for_good: bool,
}

impl Failure {
    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    pub fn for_good(self) -> Self {
        Self { is_for_good: true, ..self }
    }

    pub fn advice(&self) -> &str {
        self.hint.as_deref().unwrap_or(self.reason.advice())
    }

    /// Puts what was being done before the message.
    pub fn context(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    pub fn class(self, class: Class) -> Self {
        Self { class, ..self }
    }

    /// For a failure that has changed nothing, which makes a permanent one a refusal.
    pub fn before_any_change(self) -> Self {
        if self.class == Class::Failed { self.class(Class::Refused) } else { self }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for Failure {}

/// An error and all its causes on one line. Client libraries keep the useful part at the end of the chain.
pub fn chain(error: &(dyn Error + 'static)) -> String {
    let mut line = String::new();
    for cause in std::iter::successors(Some(error), |&cause| cause.source()).map(ToString::to_string) {
        if !line.contains(&cause) {
            line = if line.is_empty() { cause } else { format!("{line}: {cause}") };
        }
    }
    line
}

/// A list for a message: the first few items, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(10).join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_have_exactly_these_reasons() {
        let rows = include_str!("../docs/failure-modes.md")
            .lines()
            .skip_while(|line| *line != "## Reasons")
            .filter_map(|line| line.strip_prefix("| `")?.split_once('`'));
        assert_eq!(
            rows.map(|(reason, _)| reason).collect_vec(),
            Reason::ALL.iter().map(Reason::to_string).collect_vec()
        );
    }
}
