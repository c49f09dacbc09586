//! Reading archives within limits. A few kilobytes of gzip can unpack to gigabytes.

use std::cell::Cell;
use std::io::{self, Read};
use std::rc::Rc;

use bytesize::ByteSize;

/// The tar crate holds an entry's long name and its PAX records in memory, whatever their size.
const MAX_HEADER_BYTES: u64 = 64 << 10;

/// Unlike `Read::take`, it fails at its limit, so that a part never passes for the whole.
pub struct Limited<R> {
    source: R,
    left: Rc<Cell<u64>>,
    limit: u64,
    what: &'static str,
}

impl<R> Limited<R> {
    pub fn new(source: R, what: &'static str, limit: u64) -> Self {
        Self { source, left: Rc::new(limit.into()), limit, what }
    }
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.left.set(self.left.get().checked_sub(count as u64).ok_or_else(|| too_large(self.what, self.limit))?);
        Ok(count)
    }
}

pub fn too_large(what: &str, limit: u64) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{what} is larger than the limit of {}", ByteSize(limit)))
}

/// Shows `visit` the path, the size and the bytes of each entry, until it has found something.
pub fn find_in_tar<T>(
    source: &mut dyn Read,
    mut visit: impl FnMut(&str, u64, &mut dyn Read) -> io::Result<Option<T>>,
) -> io::Result<Option<T>> {
    let source = Limited::new(source, "a tar header", MAX_HEADER_BYTES);
    let allowance = source.left.clone();
    for entry in tar::Archive::new(source).entries()? {
        let mut entry = entry?;
        // Its holes would be read as zeros that no limit on the source counts.
        if entry.header().entry_type().is_gnu_sparse() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it has a sparse file; pack it without --sparse"));
        }
        let (path, size) = (String::from_utf8_lossy(&entry.path_bytes()).into_owned(), entry.size());
        allowance.set(size);
        if let Some(found) = visit(&path, size, &mut entry)? {
            return Ok(Some(found));
        }
        allowance.set(allowance.get().saturating_add(MAX_HEADER_BYTES));
    }
    Ok(None)
}
