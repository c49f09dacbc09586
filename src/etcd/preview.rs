//! A dry run's answer to "what would this restore cost?". The snapshot and the live data each pass through `TMPDIR`.

use std::fs::File;
use std::io::Write;

use k8s_openapi::jiff::Timestamp;

use super::Database;
use super::datadir::{self, Census, Changes};
use super::member::{Answer, CALL_TIMEOUT, within};
use super::survey::Survey;
use crate::engine::Summary;
use crate::failure::{Failure, Reason, Result, some_of};
use crate::s3::{Bucket, Object};

pub struct Preview {
    /// Not known of another tool's snapshot.
    time: Option<Timestamp>,
    snapshot: Census,
    changes: Option<Changes>,
}

fn no_room(error: std::io::Error) -> Failure {
    let unusable =
        Reason::StagingFailed.refused(format!("a dry run cannot use {}: {error}", std::env::temp_dir().display()));
    unusable.hint("Set TMPDIR to a folder with room for the snapshot.")
}

impl Preview {
    /// Fails if the snapshot is damaged.
    pub async fn of(
        database: &Database,
        bucket: &Bucket,
        object: &Object,
        time: Option<Timestamp>,
        allow_missing_checksum: bool,
    ) -> Result<Self> {
        let (url, mut file) = (bucket.url(&object.path), tempfile::tempfile().map_err(no_room)?);
        let meter = database.progress().transfer(format_args!("checking {url}"), object.size);
        let read = move |source: &mut dyn std::io::BufRead| {
            Ok(datadir::check(source, &mut file, allow_missing_checksum).and_then(|()| Census::of(file)))
        };
        let snapshot =
            bucket.download(object).read(&meter, read).await?.map_err(|error| Reason::Internal.failed(error))?;
        Ok(Self { time, snapshot: snapshot.map_err(|failure| failure.context(&url))?, changes: None })
    }

    pub async fn compare(&mut self, database: &Database, survey: &Survey) -> Result<()> {
        let members = survey.0.iter().filter_map(|visit| {
            let (client, status) = visit.answer.as_ref().ok()?;
            let header = status.header()?;
            Some(((&visit.pod, client), (header.cluster_id(), header.revision())))
        });
        let (members, positions): (Vec<_>, Vec<_>) = members.unzip();
        let (source, apart) = largest_cluster(&positions);
        if !apart.is_empty() {
            let pods = some_of(apart.into_iter().map(|index| members[index].0));
            database.progress().note(format_args!(
                "the keys of {pods} are of another cluster and are not counted; the old volumes would be kept"
            ));
        }
        let mut file = tempfile::tempfile().map_err(no_room)?;
        if let Some((_, client)) = source.map(|index| members[index])
            && let Ok(written) = copy(client.clone(), &mut file).await
        {
            written.map_err(no_room)?;
            let live = tokio::task::spawn_blocking(|| Census::of(file))
                .await
                .map_err(|error| Reason::Internal.failed(error))?;
            self.changes =
                live.ok().map(|mut live| self.snapshot.changes_from(&mut live)).transpose().map_err(no_room)?;
        }
        if self.changes.is_none() {
            database.progress().note("no member gives its data, so it is not known which keys would be lost");
        }
        Ok(())
    }

    pub fn add_to(&self, mut summary: Summary) -> Summary {
        let (keys, revision) = (self.snapshot.keys, self.snapshot.revision);
        summary.message += &format!(": {keys} keys at revision {revision}");
        if let Some(time) = self.time {
            let age = k8s_openapi::jiff::SignedDuration::from_secs(Timestamp::now().duration_since(time).as_secs());
            summary.message += &format!(", taken {age:#} ago");
        }
        if let Some(Changes { lost, changed, brought_back }) = self.changes {
            summary.message +=
                &format!("; {lost} keys would be lost, {changed} changed and {brought_back} brought back");
        }
        summary
            .fact("keys", keys)
            .fact("revision", revision)
            .fact("snapshotTime", self.time)
            .fact("changes", self.changes)
    }
}

/// Of members with these cluster ids and revisions: the most advanced one of the largest cluster, and those outside it.
fn largest_cluster(members: &[(u64, i64)]) -> (Option<usize>, Vec<usize>) {
    let size = |cluster: u64| members.iter().filter(|(id, _)| *id == cluster).count();
    let source = (0..members.len()).max_by_key(|&index| (size(members[index].0), members[index].1));
    let is_apart = |index: &usize| source.is_some_and(|source| members[source].0 != members[*index].0);
    (source, (0..members.len()).filter(is_apart).collect())
}

async fn copy(mut client: etcd_client::Client, file: &mut File) -> Answer<std::io::Result<()>> {
    let mut messages = within(CALL_TIMEOUT, client.snapshot()).await?;
    while let Some(message) = within(6 * CALL_TIMEOUT, messages.message()).await? {
        if let Err(error) = file.write_all(message.blob()) {
            return Ok(Err(error));
        }
    }
    Ok(Ok(()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_counted_against_the_largest_cluster_even_if_a_lone_member_is_ahead() {
        assert_eq!(largest_cluster(&[]), (None, vec![]));
        assert_eq!(largest_cluster(&[(1, 5), (1, 6), (1, 4)]), (Some(1), vec![]));
        assert_eq!(largest_cluster(&[(1, 6), (1, 5), (2, 12)]), (Some(0), vec![2]));
        assert_eq!(largest_cluster(&[(2, 12), (1, 5)]), (Some(0), vec![1]));
    }
}
