//! A folder of small JSON files, read so that a damaged one does not hide the others.

use std::collections::HashMap;

use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;

use super::{Bucket, CONCURRENCY};
use crate::failure::{Failure, Result};
use crate::history::Unreadable;

pub struct Index<T> {
    /// The size of every file in the folder, by its path.
    pub sizes: HashMap<String, u64>,
    /// With their paths.
    pub entries: Vec<(String, T)>,
    pub unreadable: Vec<Unreadable>,
}

impl Bucket {
    /// Reads every file below `folder` whose name has this ending, less those that are deleted meanwhile.
    ///
    /// A file of a later format fails it: that one is not damaged, and may well be the newest.
    pub async fn index<T: DeserializeOwned>(&self, folder: &str, ending: &str) -> Result<Index<T>> {
        let sizes = self.sizes(folder).await?;
        let paths = sizes.keys().filter(|path| path.ends_with(ending));
        let read = async |path: &String| Ok::<_, Failure>((path.clone(), self.read_json(path).await?));
        let read: Vec<_> = stream::iter(paths).map(read).buffer_unordered(CONCURRENCY).try_collect().await?;
        let mut index = Index { sizes, entries: Vec::new(), unreadable: Vec::new() };
        for (path, file) in read {
            match file {
                Some(Ok(entry)) => index.entries.push((path, entry)),
                Some(Err(problem)) => index.unreadable.push(Unreadable { path, problem, time: None }),
                None => {}
            }
        }
        index.unreadable.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(index)
    }

    /// The size of every file whose path begins with `prefix`.
    pub async fn sizes(&self, prefix: &str) -> Result<HashMap<String, u64>> {
        Ok(self.list(prefix).await?.into_iter().map(|object| (object.path, object.size)).collect())
    }
}
