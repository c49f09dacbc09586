//! A database's first keys, which tell it from a replacement after a compaction has made its hashes useless.
//!
//! A key keeps its create revision through compactions. So a live key that is no younger than a snapshot was in it.

use etcd_client::{GetOptions, ResponseHeader};

use super::agreement::{Member, SCAN_TIMEOUT};
use crate::etcd::member::within;
use crate::etcd::repository::KeySample;
use crate::failure::Result;
use crate::names;

const SIZE: i64 = 64;

pub struct LiveKeys {
    pub count: u64,
    revision: i64,
    /// In key order, each with its create revision. A digest stands for both, so that no key is stored in the metadata.
    first: Vec<(String, i64)>,
}

impl LiveKeys {
    pub async fn of(member: &Member) -> Result<Self> {
        let first = GetOptions::new().with_all_keys().with_keys_only().with_limit(SIZE).with_serializable();
        let answer = within(SCAN_TIMEOUT, member.client.clone().get("", Some(first))).await;
        let answer = answer.map_err(|trouble| trouble.failure(&member.pod))?;
        let digested = answer.kvs().iter().map(|row| {
            (names::fingerprint(&[&hex::encode(row.key()), &row.create_revision().to_string()]), row.create_revision())
        });
        let revision = answer.header().map_or(0, ResponseHeader::revision);
        Ok(Self { count: answer.count() as u64, revision, first: digested.collect() })
    }

    pub fn sample(&self) -> KeySample {
        let digests = self.first.iter().map(|(digest, _)| digest.clone()).collect();
        KeySample { revision: self.revision, is_all: self.count == self.first.len() as u64, digests }
    }

    /// Whether a key shows that they come of the database that gave `then`, and none speaks against it.
    pub fn descend_from(&self, then: &KeySample) -> bool {
        self.may_descend_from(then) && self.first.iter().any(|(digest, _)| then.digests.contains(digest))
    }

    /// Whether these keys can have come of the database that gave `then`.
    pub fn may_descend_from(&self, then: &KeySample) -> bool {
        let old = self.first.iter().filter(|(_, created)| *created <= then.revision);
        let was_sampled: Vec<bool> = old.map(|(digest, _)| then.digests.contains(digest)).collect();
        // The sampled keys were the first, so any other old key sorts after them. If none of them is left, the
        // database is taken for another, which at worst keeps too many snapshots.
        let sampled = was_sampled.iter().take_while(|was| **was).count();
        let others = &was_sampled[sampled..];
        others.is_empty() || (!then.is_all && sampled > 0 && !others.contains(&true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_key_that_the_sample_would_have_had_shows_a_replacement() {
        // A letter stands for a key that was created at revision 5 if it is in lower case, and at 50 if not.
        let live = |keys: &str| {
            let first = keys.chars().map(|key| (key.to_string(), if key.is_lowercase() { 5 } else { 50 })).collect();
            LiveKeys { count: keys.len() as u64, revision: 10, first }
        };
        let whole = live("bd").sample();
        let part = KeySample { is_all: false, ..whole.clone() };
        assert!(live("Ad").descend_from(&whole) && !live("ABC").descend_from(&whole));
        for (now, after_whole, after_part) in [
            ("bd", true, true),
            ("AdE", true, true),
            ("ABC", true, true),
            ("", true, true),
            ("bdx", false, true),
            ("bcd", false, false),
            ("Axy", false, false),
        ] {
            let found = (live(now).may_descend_from(&whole), live(now).may_descend_from(&part));
            assert_eq!(found, (after_whole, after_part), "{now}");
        }
    }
}
