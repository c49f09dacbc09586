//! Refuses a rollback that would take a later restore away too.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use tokio::time::timeout;

use crate::engine::{Phase, StepState};
use crate::etcd::notes::{self, Note};
use crate::etcd::swap::{MEMBERS_STOPPED, STORE_PATIENCE};
use crate::etcd::{Database, restore};
use crate::failure::{Reason, Result, some_of};
use crate::k8s;

/// What a note or a record says of a restore that has replaced the data.
struct Trace {
    id: String,
    time: Timestamp,
    is_rolled_back: bool,
}

impl From<Note> for Trace {
    fn from(note: Note) -> Self {
        Self { id: note.request_id, time: note.time, is_rolled_back: note.rolled_back }
    }
}

impl Database {
    pub(super) async fn refuse_later_restores(&self, id: &str) -> Result<()> {
        let records = k8s::records_of(&self.cluster, &self.namespace, &self.target(), Some(restore::OPERATION)).await?;
        // One that has not finished has held the database ever since, or has replaced nothing.
        if !records.iter().any(|record| record.request.id == id && record.phase == Phase::Succeeded) {
            return Ok(());
        }
        let on_target = notes::on_target(&self.find_workload().await?)?.into_iter().map(Trace::from).collect_vec();
        // A rollback must not depend on the store.
        let stored = timeout(STORE_PATIENCE, async { self.s3_repository().await?.notes().await }).await;
        let stored = stored.into_iter().flatten().flatten().map(Trace::from);
        let recorded = records.into_iter().filter(|record| record.state_of(MEMBERS_STOPPED) != StepState::Pending);
        let recorded = recorded.map(|record| Trace {
            id: record.request.id,
            time: record.updated,
            is_rolled_back: record.phase == Phase::RolledBack,
        });
        let elsewhere = stored.chain(recorded).collect_vec();

        let later = later_than(id, &on_target, &elsewhere);
        if later.is_empty() {
            return Ok(());
        }
        let names = some_of(later.iter().map(|id| format!("'{id}'")));
        let stale = format!("the database has been restored again since '{id}', by {names}, which this would undo too");
        Err(Reason::TargetChanged.refused(stale).hint("Roll back the later restores first, beginning with the newest."))
    }
}

/// The restores after `id` that are still in force. The workload has its notes in order, which needs no clock.
fn later_than<'a>(id: &str, on_target: &'a [Trace], elsewhere: &'a [Trace]) -> Vec<&'a str> {
    let all = || on_target.iter().chain(elsewhere);
    let position = |id: &str| on_target.iter().position(|trace| trace.id == id);
    let time = |id: &str| all().find(|trace| trace.id == id).map(|trace| trace.time);
    let is_later = |other: &&str| match (position(other), position(id)) {
        (Some(theirs), Some(ours)) => theirs > ours,
        _ => time(other) > time(id),
    };
    let is_in_force = |other: &&str| !all().any(|trace| trace.id == *other && trace.is_rolled_back);
    all().map(|trace| trace.id.as_str()).unique().filter(is_later).filter(is_in_force).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From words such as `b@5`, with a `!` for one that is rolled back.
    fn traces(words: &str) -> Vec<Trace> {
        let trace = |word: &str| {
            let (id, second) = word.trim_end_matches('!').split_once('@').unwrap();
            let time = Timestamp::from_second(second.parse().unwrap()).unwrap();
            Trace { id: id.into(), time, is_rolled_back: word.ends_with('!') }
        };
        words.split_whitespace().map(trace).collect()
    }

    #[test]
    fn a_later_restore_counts_by_any_trace_unless_it_was_rolled_back() {
        let histories = [
            ("the last one", "b@1 a@2", "a@2 b@1", ""),
            ("only a note on the workload is left", "a@1 b@2 c@3", "a@1", "b c"),
            ("the workload has been made again", "", "a@1 b@2", "b"),
            ("a slow clock", "a@5 b@2", "a@5 b@2", "b"),
            ("a fast clock", "b@5 a@2", "a@2 b@5", ""),
            ("a record that was written to later", "a@2", "b@1 a@2 b@3", ""),
            ("rolled back, though the store was not told", "a@1 b@3!", "a@1 b@2", ""),
            ("only the last of two is rolled back", "a@1 b@2 c@4!", "", "b"),
        ];
        for (history, on_target, elsewhere, later) in histories {
            assert_eq!(later_than("a", &traces(on_target), &traces(elsewhere)).join(" "), later, "{history}");
        }
    }
}
