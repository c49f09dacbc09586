//! A Backup's tarball. No object's name may lead out of its folder, or of its URL.

#![no_main]

libfuzzer_sys::fuzz_target!(|tar: &[u8]| {
    let mut tarball = flate2::read::GzEncoder::new(tar, flate2::Compression::none());
    let walked = parsers::velero::archive::walk(&mut tarball, |id, body| {
        assert!(!id.type_name.contains(['/', '%']) && !id.own_name().contains(['/', '%']));
        body.parse(&id).map(drop)
    });
    walked.ok();
});
