//! The hash that etcd's HashKV will give, from one pass over the rows and in bounded memory.
//!
//! It is a CRC-32C over the rows that count, in their order. A row from before the last compaction counts only if it is
//! its key's newest and no tombstone, which is known only at the end. So each row leaves two small notes in temporary
//! files: its own CRC, and its key's digest. Sorting the digests finds the newest rows, and their CRCs are then joined.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;

use crc_fast::{CrcAlgorithm, Digest};

use super::damaged;
use super::sorter::{INDEX_BITS, Sorter, records};

pub struct KeyHash {
    /// For each row, its CRC and its length, with the length's top bit set if it counts in any case.
    crcs: BufWriter<File>,
    /// From the top: the digest of the row's key, the row's index, and a bit for a tombstone.
    keys: Sorter,
}

pub struct Row {
    /// Of the user's key.
    pub digest: u128,
    pub is_tombstone: bool,
    /// Newer than the last compaction.
    pub is_history: bool,
    pub crc: Crc,
}

/// CRC-32C.
pub struct Crc(Digest);

impl Crc {
    /// With no start value, in which form CRCs can be joined.
    pub fn joinable() -> Self {
        Self::from_state(0)
    }

    pub fn standard() -> Self {
        Self::from_state(!0)
    }

    pub fn finish(&self) -> u32 {
        !self.state()
    }

    fn from_state(state: u32) -> Self {
        Self(Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, state.into()))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn state(&self) -> u32 {
        self.0.get_state() as u32
    }
}

/// A CRC is linear: going on over some bytes is going on over as many zeros, xor the CRC of those bytes alone.
fn join(state: u32, crc: u32, length: usize) -> u32 {
    static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
    let mut shifted = Crc::from_state(state);
    (0..length).step_by(ZEROS.len()).for_each(|done| shifted.update(&ZEROS[..ZEROS.len().min(length - done)]));
    shifted.state() ^ crc
}

impl KeyHash {
    pub fn new(scratch: &Path) -> io::Result<Self> {
        let crcs = BufWriter::with_capacity(1 << 16, tempfile::tempfile_in(scratch)?);
        Ok(Self { crcs, keys: Sorter::new(scratch) })
    }

    pub fn push(&mut self, row: &Row) -> io::Result<()> {
        let length = row.crc.0.get_amount();
        if length >> 31 != 0 {
            return Err(damaged("it has a row of more than 2 GiB"));
        }
        let note = u64::from(row.is_history) << 63 | length << 32 | u64::from(row.crc.state());
        self.crcs.write_all(&note.to_le_bytes())?;
        self.keys.push(|index| (row.digest << INDEX_BITS | index) << 1 | u128::from(row.is_tombstone))
    }

    /// The hash, and the number of live keys.
    pub fn finish(&mut self) -> io::Result<(u32, u64)> {
        let is_live = self.live_rows()?;
        self.crcs.rewind()?;
        let mut start = Crc::standard();
        start.update(b"key");
        let mut state = start.state();
        for (index, note) in records(self.crcs.get_ref(), self.keys.rows()).enumerate() {
            let note = u64::from_le_bytes(note?);
            if note >> 63 == 1 || is_live[index / 64] >> (index % 64) & 1 == 1 {
                state = join(state, note as u32, (note << 1 >> 33) as usize);
            }
        }
        Ok((!state, is_live.iter().map(|word| u64::from(word.count_ones())).sum()))
    }

    /// A bit for each row.
    fn live_rows(&mut self) -> io::Result<Vec<u64>> {
        let mut is_live = vec![0; self.keys.rows().div_ceil(64)];
        for newest in self.keys.greatest_of_each(INDEX_BITS + 1)? {
            let newest = newest? as u32 as usize;
            let (index, is_tombstone) = (newest >> 1, newest & 1 == 1);
            is_live[index / 64] |= u64::from(!is_tombstone) << (index % 64);
        }
        Ok(is_live)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn it_equals_the_plain_crc_of_the_rows_that_count(
            rows in prop::collection::vec((0..20u128, any::<bool>(), prop_oneof![0..50usize, 65_000..70_000usize]), 0..60),
            compacted in 0..70usize,
        ) {
            let mut hash = KeyHash::new(&std::env::temp_dir()).unwrap();
            let (mut counted, mut live) = (b"key".to_vec(), 0);
            for (index, &(digest, is_tombstone, length)) in rows.iter().enumerate() {
                let (bytes, mut crc) = (vec![index as u8 + 1; length], Crc::joinable());
                crc.update(&bytes);
                hash.push(&Row { digest, is_tombstone, is_history: index >= compacted, crc }).unwrap();
                let is_live = !is_tombstone && rows[index + 1..].iter().all(|later| later.0 != digest);
                live += u64::from(is_live);
                if is_live || index >= compacted {
                    counted.extend(bytes);
                }
            }
            prop_assert_eq!(hash.finish().unwrap(), (crc_fast::crc32_iscsi(&counted), live));
        }
    }
}
