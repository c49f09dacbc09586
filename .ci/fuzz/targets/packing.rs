//! Whatever another tool has stored a snapshot as.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    parsers::etcd::datadir::stage(&mut { bytes }, &parsers::order(folder.path())).ok();
});
