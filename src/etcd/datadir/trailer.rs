//! The SHA-256 that etcd appends to a snapshot, checked while the snapshot streams by.

use std::io::{self, BufRead, Write};

use sha2::{Digest, Sha256};

use crate::failure::{Reason, Result};

pub(super) const LENGTH: usize = 32;

#[derive(Default)]
pub struct Trailer {
    hash: Sha256,
    /// The last bytes so far, which are hashed only once more have followed.
    tail: Vec<u8>,
    size: u64,
}

impl Trailer {
    pub fn update(&mut self, chunk: &[u8]) {
        self.size += chunk.len() as u64;
        let (body, end) = chunk.split_at(chunk.len().saturating_sub(LENGTH));
        let displaced = (self.tail.len() + end.len()).saturating_sub(LENGTH);
        self.hash.update(self.tail.drain(..displaced));
        self.hash.update(body);
        self.tail.extend(end);
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Copies to the end, or until more than `limit` bytes have passed.
    pub(super) fn copy(source: &mut dyn BufRead, sink: &mut dyn Write, limit: u64) -> io::Result<Self> {
        let mut trailer = Self::default();
        while trailer.size <= limit
            && let chunk @ [_, ..] = source.fill_buf()?
        {
            trailer.update(chunk);
            sink.write_all(chunk)?;
            let count = chunk.len();
            source.consume(count);
        }
        Ok(trailer)
    }

    /// The checksum in hex, if there is one and it is right.
    pub fn finish(self, allow_missing: bool) -> Result<Option<String>> {
        let damaged = |why: &str| Err(Reason::SnapshotDamaged.refused(format!("the snapshot {why}")));
        // A database is a whole number of pages, so the size tells whether a checksum follows it.
        match self.size % 512 {
            _ if self.size == 0 => damaged("is empty"),
            32 if self.hash.finalize()[..] == self.tail => Ok(Some(hex::encode(self.tail))),
            32 => damaged("is damaged: its SHA-256 is not the one that etcd appended to it"),
            0 if allow_missing => Ok(None),
            0 => damaged("has no SHA-256 at its end: it is cut short, or is a copy of member/snap/db").map_err(
                |refusal| {
                    refusal
                        .hint("If it is such a copy, set restore.allowMissingChecksum: true. Otherwise choose another.")
                },
            ),
            _ => damaged(&format!("is cut short, at {} bytes", self.size)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn check(bytes: &[u8], chunk: usize) -> Result<Option<String>> {
        let mut trailer = Trailer::default();
        bytes.chunks(chunk).for_each(|chunk| trailer.update(chunk));
        trailer.finish(false)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_the_whole_snapshot_passes_however_it_is_split(
            body in prop::collection::vec(any::<u8>(), 1024), chunk in 1..1100usize, at in 0..1056usize, bit in 0..8u8,
        ) {
            let mut snapshot = [&body, &Sha256::digest(&body)[..]].concat();
            prop_assert!(check(&snapshot, chunk).is_ok());
            prop_assert!(check(&snapshot[..at], chunk).is_err());
            snapshot[at] ^= 1u8 << bit;
            prop_assert!(check(&snapshot, chunk).is_err());
        }
    }
}
