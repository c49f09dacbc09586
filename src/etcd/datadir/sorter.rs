//! Sorts a note on each of a database's rows in bounded memory, by way of temporary files.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::damaged;

/// Notes that are sorted in memory at a time, at 16 bytes each.
const RUN: usize = 1 << 19;
/// Of a row's index.
pub const INDEX_BITS: u32 = 31;

pub struct Sorter {
    scratch: PathBuf,
    rows: usize,
    run: Vec<u128>,
    run_length: usize,
    sorted_runs: Vec<(File, usize)>,
}

impl Sorter {
    pub fn new(scratch: &Path) -> Self {
        Self { scratch: scratch.into(), rows: 0, run: Vec::new(), run_length: RUN, sorted_runs: Vec::new() }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// `note` is given the row's index.
    pub fn push(&mut self, note: impl FnOnce(u128) -> u128) -> io::Result<()> {
        if self.rows >> INDEX_BITS != 0 {
            return Err(damaged("it has more than 2 billion rows"));
        }
        self.run.push(note(self.rows as u128));
        self.rows += 1;
        if self.run.len() == self.run_length { self.spill() } else { Ok(()) }
    }

    fn spill(&mut self) -> io::Result<()> {
        self.run.sort_unstable();
        let mut file = BufWriter::with_capacity(1 << 16, tempfile::tempfile_in(&self.scratch)?);
        self.run.iter().try_for_each(|note| file.write_all(&note.to_le_bytes()))?;
        self.sorted_runs.push((file.into_inner()?, self.run.len()));
        self.run.clear();
        Ok(())
    }

    /// In order, the greatest of each group of notes that differ only in their `low_bits`.
    pub fn greatest_of_each(&mut self, low_bits: u32) -> io::Result<impl Iterator<Item = io::Result<u128>>> {
        self.spill()?;
        self.run = Vec::new();
        self.sorted_runs.iter_mut().try_for_each(|(file, _)| file.rewind())?;
        let runs = self.sorted_runs.iter().map(|(file, length)| records(file, *length).map_ok(u128::from_le_bytes));
        Ok(runs.kmerge_by(|a, b| a.as_ref().ok() < b.as_ref().ok()).coalesce(move |a, b| match (a, b) {
            (Ok(a), Ok(b)) if a >> low_bits == b >> low_bits => Ok(Ok(b)),
            apart => Err(apart),
        }))
    }
}

pub fn records<const SIZE: usize>(file: &File, count: usize) -> impl Iterator<Item = io::Result<[u8; SIZE]>> {
    let mut reader = BufReader::with_capacity(1 << 14, file);
    (0..count).map(move |_| {
        let mut record = [0; SIZE];
        reader.read_exact(&mut record).map(|()| record)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn each_keys_last_row_stands_however_many_runs_there_are(
            keys in prop::collection::vec(0..20u128, 0..100),
            run_length in 1..30usize,
        ) {
            let mut sorter = Sorter { run_length, ..Sorter::new(&std::env::temp_dir()) };
            keys.iter().for_each(|key| sorter.push(|index| key << 8 | index).unwrap());
            let last = BTreeMap::from_iter(keys.iter().zip(0..)).into_iter().map(|(key, index)| key << 8 | index).collect_vec();
            for _ in 0..2 {
                prop_assert_eq!(&sorter.greatest_of_each(8).unwrap().map(Result::unwrap).collect_vec(), &last);
            }
        }
    }
}
