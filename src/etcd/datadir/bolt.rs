//! As much of bbolt's file format as a restore needs: a checking reader, and edits that only append pages.
//!
//! A file is pages of one size. Two meta pages name the root bucket, whose rows are the other buckets. Each bucket is
//! a B+tree, or if small a single leaf inside its row. Nothing in the file is trusted before it has been checked.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hasher;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::damaged;

const MAGIC: u32 = 0xED0C_DAED;
const VERSION: u32 = 2;
/// Of a page's header, of each of its elements, and of a bucket's header.
const HEADER: u64 = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
const META: u16 = 4;
const BUCKET_ROW: u32 = 1;
/// bbolt then finds the free pages by itself at open, so pages that we orphan are not lost.
const NO_FREELIST: u64 = u64::MAX;
const MAX_KEY: u64 = 32 << 10;
const MAX_DEPTH: usize = 24;
/// How much of a node is held in memory. It covers the largest table of elements; large values are streamed.
const WINDOW: u64 = (1 << 20) + HEADER;
/// Of the rows that are read into memory whole.
const MAX_SMALL_BYTES: u64 = 4 << 20;

pub type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

pub struct Db {
    file: File,
    page_size: u64,
    root: u64,
    pages: u64,
    txid: u64,
}

/// A bucket as its row in the root bucket has it: the root page, a sequence, and if that page is 0, a leaf.
#[derive(Clone)]
pub struct Bucket(Vec<u8>);

/// The pages that a walk has met. A page met twice means a cycle or a shared subtree.
pub struct Visited(Vec<u64>);

pub struct Value<'a> {
    node: &'a Node<'a>,
    range: Range<u64>,
}

type Visit<'a> = dyn FnMut(&[u8], Value) -> io::Result<()> + 'a;

struct Node<'a> {
    file: &'a File,
    offset: u64,
    size: u64,
    window: Vec<u8>,
}

pub fn has_magic(head: &[u8]) -> bool {
    head.get(16..20) == Some(&MAGIC.to_le_bytes())
}

/// A little-endian number of `width` bytes. Callers have checked that it is in range.
fn number(bytes: &[u8], at: u64, width: usize) -> u64 {
    bytes[at as usize..][..width].iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

fn checksum(meta: &[u8]) -> u64 {
    let mut hash = fnv::FnvHasher::default();
    hash.write(meta);
    hash.finish()
}

impl Db {
    pub fn open(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        // Page size, root, page count and transaction.
        let meta_at = |offset: u64| -> io::Result<Option<[u64; 4]>> {
            let mut page = [0; 80];
            if offset + 80 > length {
                return Ok(None);
            }
            file.read_exact_at(&mut page, offset)?;
            let is_valid = has_magic(&page)
                && number(&page, 20, 4) == u64::from(VERSION)
                && number(&page, 72, 8) == checksum(&page[16..72]);
            Ok(is_valid
                .then(|| [number(&page, 24, 4), number(&page, 32, 8), number(&page, 56, 8), number(&page, 64, 8)]))
        };
        let first = meta_at(0)?;
        let second = meta_at(first.map_or(4096, |[page_size, ..]| page_size))?;
        let newest = first.into_iter().chain(second).max_by_key(|[.., txid]| *txid);
        let [page_size, root, pages, txid] = newest.ok_or_else(|| damaged("it has no valid meta page"))?;
        if !page_size.is_power_of_two() || !(512..=1 << 16).contains(&page_size) || txid > u64::MAX / 2 {
            return Err(damaged("its meta page makes no sense"));
        }
        if pages > length / page_size {
            return Err(damaged(format!("it is cut short: {} of {pages} pages are there", length / page_size)));
        }
        Ok(Self { file, page_size, root, pages, txid })
    }

    /// The bytes in use. A live member's file is longer.
    pub fn size(&self) -> u64 {
        self.pages * self.page_size
    }

    pub fn no_visits(&self) -> Visited {
        Visited(vec![0; self.pages.div_ceil(64) as usize])
    }

    pub fn buckets(&self, visited: &mut Visited) -> io::Result<BTreeMap<Vec<u8>, Bucket>> {
        let root = Bucket([self.root.to_le_bytes(), [0; 8]].concat());
        let rows = self.small_rows(&root, BUCKET_ROW, visited)?;
        Ok(rows.into_iter().map(|(name, value)| (name, Bucket(value))).collect())
    }

    /// All rows of a bucket that is known to be small.
    pub fn rows(&self, bucket: &Bucket, visited: &mut Visited) -> io::Result<Rows> {
        self.small_rows(bucket, 0, visited)
    }

    fn small_rows(&self, bucket: &Bucket, flags: u32, visited: &mut Visited) -> io::Result<Rows> {
        let (mut rows, mut total) = (Rows::new(), 0);
        self.descend(&self.root_of(bucket, visited)?, flags, 0, &mut Vec::new(), visited, &mut |key, value| {
            total += key.len() as u64 + value.size() + 64;
            if total > MAX_SMALL_BYTES {
                return Err(damaged("a bucket that etcd keeps small is not"));
            }
            rows.insert(key.to_vec(), value.head(MAX_SMALL_BYTES)?.into_owned());
            Ok(())
        })?;
        Ok(rows)
    }

    /// Visits every row in order, and fails on any flaw in the tree.
    pub fn walk(&self, bucket: &Bucket, visited: &mut Visited, visit: &mut Visit) -> io::Result<()> {
        self.descend(&self.root_of(bucket, visited)?, 0, 0, &mut Vec::new(), visited, visit)
    }

    fn descend(
        &self,
        node: &Node,
        row_flags: u32,
        depth: usize,
        last_key: &mut Vec<u8>,
        visited: &mut Visited,
        visit: &mut Visit,
    ) -> io::Result<()> {
        if depth > MAX_DEPTH || (depth > 0 && node.count() == 0) {
            return Err(damaged("a tree is too deep, or has an empty page"));
        }
        for index in 0..node.count() {
            let key = node.key(index)?;
            if *key <= **last_key {
                return Err(damaged("its keys are out of order"));
            }
            if node.is_leaf() {
                visit(&key, node.value(index, row_flags)?)?;
                key[..].clone_into(last_key);
            } else {
                let child = self.node(node.child(index), visited)?;
                if child.count() > 0 && child.key(0)? < key {
                    return Err(damaged("a page holds keys that its parent does not lead to"));
                }
                self.descend(&child, row_flags, depth + 1, last_key, visited, visit)?;
            }
        }
        Ok(())
    }

    fn root_of(&self, Bucket(row): &Bucket, visited: &mut Visited) -> io::Result<Node<'_>> {
        let (header, inline) =
            row.split_at_checked(HEADER as usize).ok_or_else(|| damaged("a bucket has no header"))?;
        match number(header, 0, 8) {
            0 => {
                let leaf = Node { file: &self.file, offset: 0, size: inline.len() as u64, window: inline.to_vec() }
                    .checked()?;
                if leaf.is_leaf() { Ok(leaf) } else { Err(damaged("an inline bucket is not a leaf")) }
            }
            page => self.node(page, visited),
        }
    }

    fn node(&self, page: u64, visited: &mut Visited) -> io::Result<Node<'_>> {
        let misplaced = || damaged(format!("page {page} is out of place"));
        if !(2..self.pages).contains(&page) {
            return Err(misplaced());
        }
        let (offset, mut window) = (page * self.page_size, vec![0; self.page_size as usize]);
        self.file.read_exact_at(&mut window, offset)?;
        let end = page + 1 + number(&window, 12, 4);
        if number(&window, 0, 8) != page || end > self.pages || !(page..end).all(|page| visited.insert(page)) {
            return Err(misplaced());
        }
        let size = (end - page) * self.page_size;
        window.resize(size.min(WINDOW) as usize, 0);
        self.file.read_exact_at(&mut window[self.page_size as usize..], offset + self.page_size)?;
        Node { file: &self.file, offset, size, window }.checked()
    }
}

/// Edits. None touches a page in use, and none counts before [`Db::commit`].
impl Db {
    pub fn new_bucket(&mut self, rows: &Rows) -> io::Result<Bucket> {
        Ok(Bucket::at(self.append_leaf(rows.iter().map(|(key, value)| (&key[..], &value[..])), 0)?))
    }

    /// The bucket with one more row, whose key must be above all others. Only the tree's right edge is written anew.
    pub fn with_last_row(&mut self, bucket: &Bucket, key: &[u8], value: &[u8]) -> io::Result<Bucket> {
        let mut visited = self.no_visits();
        let mut node = self.root_of(bucket, &mut visited)?;
        let root = number(&bucket.0, 0, 8);
        if root == 0 || node.count() == 0 {
            let mut rows = self.rows(bucket, &mut self.no_visits())?;
            rows.insert(key.to_vec(), value.to_vec());
            return self.new_bucket(&rows);
        }
        // The last leaf may hold megabytes, so the row gets a leaf of its own beside it.
        let mut edge = if node.is_leaf() { vec![vec![(node.key(0)?.into_owned(), root)]] } else { Vec::new() };
        while !node.is_leaf() {
            let children = (0..node.count()).map(|index| Ok((node.key(index)?.into_owned(), node.child(index))));
            edge.push(children.collect::<io::Result<Vec<_>>>()?);
            node = self.node(node.child(node.count() - 1), &mut visited)?;
        }
        let mut page = self.append_leaf([(key, value)].into_iter(), 0)?;
        for (height, mut children) in edge.into_iter().rev().enumerate() {
            match children.last_mut() {
                Some((_, child)) if height > 0 => *child = page,
                _ => children.push((key.to_vec(), page)),
            }
            page = self.append_branch(&children)?;
        }
        Ok(Bucket::at(page))
    }

    /// Makes these the file's buckets. The caller syncs the file.
    pub fn commit(mut self, buckets: &BTreeMap<Vec<u8>, Bucket>) -> io::Result<File> {
        let root = self.append_leaf(buckets.iter().map(|(name, bucket)| (&name[..], &bucket.0[..])), BUCKET_ROW)?;
        for page in 0..2 {
            // bbolt writes a transaction's meta to the page of its parity.
            let txid = (self.txid | 1) + 1 + page;
            let mut meta = [MAGIC, VERSION, self.page_size as u32, 0].map(u32::to_le_bytes).concat();
            meta.extend([root, 0, NO_FREELIST, self.pages, txid].map(u64::to_le_bytes).concat());
            meta.extend(checksum(&meta).to_le_bytes());
            self.file.write_all_at(&[page_header(page, META, 0, 0), meta].concat(), page * self.page_size)?;
        }
        self.file.set_len(self.size())?;
        Ok(self.file)
    }

    fn append_leaf<'a>(&mut self, rows: impl Iterator<Item = (&'a [u8], &'a [u8])>, flags: u32) -> io::Result<u64> {
        let rows: Vec<_> = rows.collect();
        self.append(LEAF, &rows, |index, position| {
            let (key, value) = rows[index];
            [flags, position, key.len() as u32, value.len() as u32].map(u32::to_le_bytes).concat()
        })
    }

    fn append_branch(&mut self, children: &[(Vec<u8>, u64)]) -> io::Result<u64> {
        let rows: Vec<_> = children.iter().map(|(key, _)| (&key[..], &[][..])).collect();
        self.append(BRANCH, &rows, |index, position| {
            let (key, page) = &children[index];
            [&position.to_le_bytes()[..], &(key.len() as u32).to_le_bytes(), &page.to_le_bytes()].concat()
        })
    }

    /// `element` gets a row's index, and the distance from its element to its key.
    fn append(
        &mut self,
        flags: u16,
        rows: &[(&[u8], &[u8])],
        element: impl Fn(usize, u32) -> Vec<u8>,
    ) -> io::Result<u64> {
        let count = u16::try_from(rows.len()).map_err(|_| damaged("a page has too many rows"))?;
        let (mut elements, mut data) = (Vec::new(), Vec::new());
        for (index, (key, value)) in rows.iter().enumerate() {
            elements.extend(element(index, ((rows.len() - index) * HEADER as usize + data.len()) as u32));
            data.extend([*key, *value].concat());
        }
        let (page, pages) = (self.pages, (HEADER + (elements.len() + data.len()) as u64).div_ceil(self.page_size));
        let mut bytes = [page_header(page, flags, count, pages as u32 - 1), elements, data].concat();
        bytes.resize((pages * self.page_size) as usize, 0);
        self.file.write_all_at(&bytes, page * self.page_size)?;
        self.pages += pages;
        Ok(page)
    }
}

fn page_header(page: u64, flags: u16, count: u16, overflow: u32) -> Vec<u8> {
    [&page.to_le_bytes()[..], &flags.to_le_bytes(), &count.to_le_bytes(), &overflow.to_le_bytes()].concat()
}

impl Bucket {
    fn at(page: u64) -> Self {
        Self([page.to_le_bytes(), [0; 8]].concat())
    }
}

impl Visited {
    fn insert(&mut self, page: u64) -> bool {
        let (word, bit) = (&mut self.0[(page / 64) as usize], 1 << (page % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    }
}

impl Node<'_> {
    fn checked(self) -> io::Result<Self> {
        let has_table = self.size >= HEADER && HEADER * (1 + self.count()) <= self.size;
        let is_valid =
            has_table && (self.is_leaf() || (number(&self.window, 8, 2) == u64::from(BRANCH) && self.count() > 0));
        if is_valid { Ok(self) } else { Err(damaged("a page is neither a branch nor a leaf")) }
    }

    fn is_leaf(&self) -> bool {
        number(&self.window, 8, 2) == u64::from(LEAF)
    }

    fn count(&self) -> u64 {
        number(&self.window, 10, 2)
    }

    /// A field of an element, counted in four bytes.
    fn field(&self, index: u64, field: u64, width: usize) -> u64 {
        number(&self.window, HEADER * (1 + index) + 4 * field, width)
    }

    fn child(&self, index: u64) -> u64 {
        self.field(index, 2, 8)
    }

    fn key_range(&self, index: u64) -> Range<u64> {
        let first = u64::from(self.is_leaf());
        let start = HEADER * (1 + index) + self.field(index, first, 4);
        start..start + self.field(index, first + 1, 4)
    }

    fn key(&self, index: u64) -> io::Result<Cow<'_, [u8]>> {
        match self.key_range(index) {
            range if range.end - range.start > MAX_KEY => Err(damaged("a key is too long")),
            range => self.bytes(range),
        }
    }

    fn value(&self, index: u64, flags: u32) -> io::Result<Value<'_>> {
        let start = self.key_range(index).end;
        let range = start..start + self.field(index, 3, 4);
        if self.field(index, 0, 4) != u64::from(flags) || range.end > self.size {
            return Err(damaged("a row does not fit its page"));
        }
        Ok(Value { node: self, range })
    }

    fn bytes(&self, range: Range<u64>) -> io::Result<Cow<'_, [u8]>> {
        if range.end > self.size {
            return Err(damaged("a row does not fit its page"));
        }
        if let Some(held) = self.window.get(range.start as usize..range.end as usize) {
            return Ok(held.into());
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.read_exact_at(&mut bytes, self.offset + range.start)?;
        Ok(bytes.into())
    }
}

impl Value<'_> {
    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// At most the first `limit` bytes.
    pub fn head(&self, limit: u64) -> io::Result<Cow<'_, [u8]>> {
        self.node.bytes(self.range.start..self.range.start + self.size().min(limit))
    }

    /// Shows `part` of the value, as far as it exists, in pieces of bounded size.
    pub fn stream(&self, part: Range<u64>, mut piece: impl FnMut(&[u8])) -> io::Result<()> {
        let end = self.range.start + part.end.min(self.size());
        for start in (self.range.start + part.start..end).step_by(WINDOW as usize) {
            piece(&self.node.bytes(start..end.min(start + WINDOW))?);
        }
        Ok(())
    }
}
