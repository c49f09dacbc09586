//! What etcd keeps in its database, from one checked pass over every bucket.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use prost::Message;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::bolt::{Bucket, Db, Rows, Value, Visited};
use super::damaged;
use super::keyhash::{Crc, KeyHash, Row};

/// A row's key: the revision, `_`, and its place within that revision. A tombstone's has one byte more.
pub const REVISION_BYTES: usize = 17;
/// No real revision comes near, and with this bound no sum of ours overflows.
const MAX_REVISION: i64 = 1 << 60;
/// User keys up to this length are digested in one piece.
const SHORT_KEY: u64 = 4096;
const CORRUPT: i32 = 2;

/// A way to sign in: with a password, or without one by a certificate that has the user as its common name.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Login {
    pub user: String,
    pub password: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum History {
    Kept,
    /// As it is after a revision bump.
    Compacted,
}

pub struct Contents {
    pub buckets: BTreeMap<Vec<u8>, Bucket>,
    pub meta: Rows,
    pub rows: Keys,
    /// At which a member would boot from it.
    pub revision: i64,
    pub compacted: i64,
    pub version: Option<String>,
    pub is_marked_corrupt: bool,
    pub member_ids: Vec<u64>,
    pub admitted: Option<Vec<bool>>,
}

pub struct Keys {
    hash: KeyHash,
    /// A bump leaves a row whose key is empty, which etcd hashes but no client sees.
    has_bump: bool,
}

#[derive(Message)]
struct User {
    #[prost(bytes = "vec", tag = "2")]
    password: Vec<u8>,
    #[prost(string, repeated, tag = "3")]
    roles: Vec<String>,
}

#[derive(Message)]
struct Alarm {
    #[prost(int32, tag = "2")]
    kind: i32,
}

pub fn revision_key(revision: i64) -> Vec<u8> {
    [&revision.to_be_bytes()[..], b"_", &[0; 8]].concat()
}

pub fn revision_of(key: &[u8]) -> io::Result<i64> {
    let revision = key.first_chunk().filter(|_| key.len() >= REVISION_BYTES).map(|bytes| i64::from_be_bytes(*bytes));
    revision.filter(|revision| (0..MAX_REVISION).contains(revision)).ok_or_else(|| damaged("a row has no revision"))
}

pub fn read(db: &Db, scratch: &Path, logins: &[Login], history: History) -> io::Result<Contents> {
    let mut visited = db.no_visits();
    let buckets = db.buckets(&mut visited)?;
    let mut unread = buckets.clone();
    let mut small =
        |name: &str| unread.remove(name.as_bytes()).map_or(Ok(Rows::new()), |bucket| db.rows(&bucket, &mut visited));
    let [meta, cluster, alarms, members, auth] =
        [small("meta")?, small("cluster")?, small("alarm")?, small("members")?, small("auth")?];

    let marks = ["scheduledCompactRev", "finishedCompactRev"].map(|name| meta.get(name.as_bytes()));
    let compacted =
        marks.into_iter().flatten().try_fold(0, |most, mark| revision_of(mark).map(|mark| mark.max(most)))?;
    let hashed_after = if history == History::Kept { compacted } else { i64::MAX };
    let mut rows = Keys { hash: KeyHash::new(scratch)?, has_bump: false };
    let mut revision = compacted.max(1);
    let keys = unread.remove(&b"key"[..]).ok_or_else(|| damaged("it is a bolt file, but not etcd's"))?;
    db.walk(&keys, &mut visited, &mut |key, value| {
        let row_revision = revision_of(key)?;
        revision = revision.max(row_revision);
        rows.push(key, &value, row_revision > hashed_after)
    })?;

    let users = unread.remove(&b"authUsers"[..]).map(|users| admit(db, &users, logins, &mut visited)).transpose()?;
    for bucket in unread.values() {
        db.walk(bucket, &mut visited, &mut |_, _| Ok(()))?;
    }
    let ids = members.keys().filter_map(|id| u64::from_str_radix(str::from_utf8(id).ok()?, 16).ok());
    Ok(Contents {
        version: cluster
            .get(&b"clusterVersion"[..])
            .map(|version| String::from_utf8_lossy(version).chars().take(20).collect()),
        is_marked_corrupt: is_marked_corrupt(&alarms),
        member_ids: itertools::sorted(ids).collect(),
        admitted: users.filter(|_| auth.get(&b"authEnabled"[..]).is_some_and(|enabled| *enabled == [1])),
        buckets,
        meta,
        rows,
        revision,
        compacted,
    })
}

/// `None` if the database cannot be restored from. Every tree is checked.
pub fn applied_index(db: &Db) -> io::Result<Option<u64>> {
    let (mut visited, mut small) = (db.no_visits(), BTreeMap::new());
    for (name, bucket) in db.buckets(&mut visited)? {
        match &name[..] {
            b"meta" | b"alarm" => drop(small.insert(name, db.rows(&bucket, &mut visited)?)),
            _ => db.walk(&bucket, &mut visited, &mut |_, _| Ok(()))?,
        }
    }
    let index = small.get(&b"meta"[..]).and_then(|meta| meta.get(&b"consistent_index"[..])?.first_chunk());
    let is_sound = !small.get(&b"alarm"[..]).is_some_and(is_marked_corrupt);
    Ok(index.filter(|_| is_sound).map(|index| u64::from_be_bytes(*index)))
}

fn is_marked_corrupt(alarms: &Rows) -> bool {
    alarms.keys().any(|alarm| Alarm::decode(&alarm[..]).is_ok_and(|alarm| alarm.kind == CORRUPT))
}

fn admit(db: &Db, users: &Bucket, logins: &[Login], visited: &mut Visited) -> io::Result<Vec<bool>> {
    let mut admitted = vec![false; logins.len()];
    db.walk(users, visited, &mut |name, value| {
        for (index, login) in logins.iter().enumerate().filter(|(_, login)| login.user.as_bytes() == name) {
            let user = User::decode(&value.head(1 << 20)?[..]).map_err(|_| damaged("a user cannot be read"))?;
            let is_right =
                |password: &String| bcrypt::verify(password, &String::from_utf8_lossy(&user.password)).unwrap_or(false);
            admitted[index] =
                user.roles.iter().any(|role| role == "root") && login.password.as_ref().is_none_or(is_right);
        }
        Ok(())
    })?;
    Ok(admitted)
}

impl Keys {
    fn push(&mut self, key: &[u8], value: &Value, is_history: bool) -> io::Result<()> {
        let mut crc = Crc::joinable();
        crc.update(key);
        value.stream(0..value.size(), |piece| crc.update(piece))?;
        self.has_bump |= value.size() == 0;
        self.hash.push(&Row {
            digest: user_key_digest(value)?,
            is_tombstone: key.len() > REVISION_BYTES,
            is_history,
            crc,
        })
    }

    pub fn push_bump(&mut self, revision: i64) -> io::Result<()> {
        let mut crc = Crc::joinable();
        crc.update(&revision_key(revision));
        self.has_bump = true;
        self.hash.push(&Row { digest: xxh3_128(&[]), is_tombstone: false, is_history: false, crc })
    }

    /// The hash, and the number of keys that clients see.
    pub fn finish(&mut self) -> io::Result<(u32, u64)> {
        let (hash, live) = self.hash.finish()?;
        Ok((hash, live.saturating_sub(self.has_bump.into())))
    }
}

/// A row's value is a protobuf message whose first field is the user's key.
fn user_key_digest(value: &Value) -> io::Result<u128> {
    let head = value.head(SHORT_KEY)?;
    let [0x0a, rest @ ..] = &head[..] else { return Ok(xxh3_128(&[])) };
    let mut rest = rest;
    let length = prost::decode_length_delimiter(&mut rest).ok().filter(|length| *length as u64 <= value.size());
    let length = length.ok_or_else(|| damaged("a row has no key"))?;
    if let Some(key) = rest.get(..length) {
        return Ok(xxh3_128(key));
    }
    let (start, mut digest) = ((head.len() - rest.len()) as u64, Xxh3::new());
    value.stream(start..start + length as u64, |piece| digest.update(piece))?;
    Ok(digest.digest128())
}
