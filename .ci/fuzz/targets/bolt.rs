//! Any database is refused, or becomes a directory that reads back with the same proof.

#![no_main]

use std::hash::Hasher;
use std::io::Write;

use parsers::etcd::datadir::{self, Census};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // With whole pages and good checksums, changes to the meta pages get past the first checks.
    let mut bytes = bytes[..bytes.len() / 512 * 512].to_vec();
    for meta in bytes.chunks_mut(4096).take(2) {
        let mut hash = fnv::FnvHasher::default();
        hash.write(&meta[16..72]);
        meta[72..80].copy_from_slice(&hash.finish().to_le_bytes());
    }
    let (folder, mut file) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
    file.write_all(&bytes).unwrap();
    Census::of(file).ok();

    let order = parsers::order(folder.path());
    if let Ok(staged) = datadir::stage(&mut &bytes[..], &order) {
        assert_eq!(
            datadir::examine(&order.paths, folder.path(), &order.token, &order.peers, &order.logins),
            Ok(staged)
        );
        assert!(datadir::remains(&order.paths).unwrap().is_some());
    }
});
