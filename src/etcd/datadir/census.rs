//! Which keys a database holds, and with what values, as digests: enough to say what a restore would change.

use std::collections::HashMap;
use std::fs::File;
use std::io;

use prost::Message;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::bolt::Db;
use super::contents::{REVISION_BYTES, revision_of};
use super::{damaged, failure};
use crate::failure::Result;

pub struct Census {
    pub revision: i64,
    values: HashMap<u64, u64>,
}

#[derive(Clone, Copy, Serialize)]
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
        let (db, mut census) = (Db::open(snapshot)?, Self { revision: 1, values: HashMap::new() });
        let mut visited = db.no_visits();
        let rows = db
            .buckets(&mut visited)?
            .remove(&b"key"[..])
            .ok_or_else(|| damaged("it is a bolt file, but not etcd's"))?;
        // Rows are in the order of their revisions, so each key's last row stands.
        db.walk(&rows, &mut visited, &mut |row, stored| {
            census.revision = revision_of(row)?;
            let KeyValue { key, value } =
                KeyValue::decode(&stored.head(stored.size())?[..]).map_err(|_| damaged("a row cannot be read"))?;
            match row.len() > REVISION_BYTES || key.is_empty() {
                true => census.values.remove(&xxh3_64(&key)),
                false => census.values.insert(xxh3_64(&key), xxh3_64(&value)),
            };
            Ok(())
        })?;
        Ok(census)
    }

    pub fn keys(&self) -> usize {
        self.values.len()
    }

    /// What putting this database in the place of `live` would do.
    pub fn changes_from(&self, live: &Self) -> Changes {
        let missing_from =
            |one: &Self, other: &Self| other.values.keys().filter(|key| !one.values.contains_key(key)).count();
        let changed = self.values.iter().filter(|(key, value)| live.values.get(key).is_some_and(|live| live != *value));
        Changes { lost: missing_from(self, live), changed: changed.count(), brought_back: missing_from(live, self) }
    }
}
