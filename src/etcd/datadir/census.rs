//! Which keys a database holds, and with what values, as digests: enough to say what a restore would change.

use std::fs::File;
use std::io;

use itertools::{EitherOrBoth, Itertools};
use prost::Message;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::bolt::Db;
use super::contents::{REVISION_BYTES, revision_of};
use super::sorter::Sorter;
use super::{damaged, failure};
use crate::failure::Result;

const TOMBSTONE: u128 = 1 << 32;

pub struct Census {
    pub revision: i64,
    pub keys: usize,
    /// From the top: 64 bits of the key's digest, the row's index, [`TOMBSTONE`], and 32 bits of the value's digest.
    rows: Sorter,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    pub lost: usize,
    pub changed: usize,
    pub brought_back: usize,
}

#[derive(Message)]
struct KeyValue {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "5")]
    value: Vec<u8>,
}

impl Census {
    pub fn of(snapshot: File) -> Result<Self> {
        Self::read(snapshot).map_err(failure)
    }

    fn read(snapshot: File) -> io::Result<Self> {
        let (db, mut rows, mut revision) = (Db::open(snapshot)?, Sorter::new(&std::env::temp_dir()), 1);
        let mut visited = db.no_visits();
        let bucket = db.buckets(&mut visited)?.remove(&b"key"[..]);
        let bucket = bucket.ok_or_else(|| damaged("it is a bolt file, but not etcd's"))?;
        db.walk(&bucket, &mut visited, &mut |row, stored| {
            revision = revision_of(row)?;
            let KeyValue { key, value } =
                KeyValue::decode(&stored.head(stored.size())?[..]).map_err(|_| damaged("a row cannot be read"))?;
            let is_gone = row.len() > REVISION_BYTES || key.is_empty();
            let state = if is_gone { TOMBSTONE } else { u128::from(xxh3_64(&value) as u32) };
            rows.push(|index| u128::from(xxh3_64(&key)) << 64 | index << 33 | state)
        })?;
        let keys = live_keys(&mut rows)?.process_results(|keys| keys.count())?;
        Ok(Self { revision, keys, rows })
    }

    /// What putting this database in the place of `live` would do.
    pub fn changes_from(&mut self, live: &mut Self) -> io::Result<Changes> {
        let key = |row: &io::Result<(u64, u32)>| row.as_ref().ok().map(|(key, _)| *key);
        let mut changes = Changes::default();
        for pair in live_keys(&mut self.rows)?.merge_join_by(live_keys(&mut live.rows)?, |a, b| key(a).cmp(&key(b))) {
            match pair {
                EitherOrBoth::Left(ours) => changes.brought_back += ours.map(|_| 1)?,
                EitherOrBoth::Right(live) => changes.lost += live.map(|_| 1)?,
                EitherOrBoth::Both(ours, live) => changes.changed += usize::from(ours? != live?),
            }
        }
        Ok(changes)
    }
}

/// The digests of each key and its value. Rows are in the order of their revisions, so a key's last row stands.
fn live_keys(rows: &mut Sorter) -> io::Result<impl Iterator<Item = io::Result<(u64, u32)>>> {
    Ok(rows.greatest_of_each(64)?.filter_ok(|row| row & TOMBSTONE == 0).map_ok(|row| ((row >> 64) as u64, row as u32)))
}
