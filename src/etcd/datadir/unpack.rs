//! Finds the snapshot inside whatever another tool stored it as. Names say nothing, so the first bytes decide.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};

use super::{bolt, damaged};
use crate::unpacking::find_in_tar;

/// Enough for a tar header.
const HEAD: u64 = 512;
/// A tarball in a compressed file is two.
const MAX_LAYERS: u8 = 2;

type Consume<'a, T> = dyn FnMut(&mut dyn BufRead) -> io::Result<T> + 'a;

pub fn unpacked<T>(source: &mut dyn BufRead, consume: &mut Consume<T>) -> io::Result<T> {
    let unknown = || damaged("it is not an etcd snapshot, whether plain or in gzip, zlib, zstd, zip or tar");
    search(source, MAX_LAYERS, consume)?.ok_or_else(unknown)
}

fn search<T>(source: &mut dyn BufRead, layers: u8, consume: &mut Consume<T>) -> io::Result<Option<T>> {
    let mut head = Vec::new();
    source.take(HEAD).read_to_end(&mut head)?;
    let mut source = head.as_slice().chain(source);
    let mut within = |inner: &mut dyn Read| search(&mut BufReader::with_capacity(1 << 20, inner), layers - 1, consume);
    match head[..] {
        _ if bolt::has_magic(&head) || (head.is_empty() && layers == MAX_LAYERS) => consume(&mut source).map(Some),
        _ if layers == 0 => Ok(None),
        _ if head.get(257..262) == Some(b"ustar") => find_in_tar(&mut source, |_, _, entry| within(entry)),
        [0x1f, 0x8b, ..] => within(&mut MultiGzDecoder::new(source)),
        [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => within(&mut ZlibDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => within(&mut zstd::Decoder::with_buffer(source)?),
        // k3s and RKE2 write one deflated entry whose size stands only after it, which zip readers need to seek for.
        [b'P', b'K', 3, 4, _, _, _, _, 8, 0, ..] if head.len() >= 30 => {
            let length_at = |at: usize| u64::from(u16::from_le_bytes([head[at], head[at + 1]]));
            io::copy(&mut (&mut source).take(30 + length_at(26) + length_at(28)), &mut io::sink())?;
            within(&mut DeflateDecoder::new(source))
        }
        _ => Ok(None),
    }
}
