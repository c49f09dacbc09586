//! Finds out which user etcd's image runs as, which the Kubernetes API does not tell.
//!
//! That image may have no shell. So an init container copies our binary, with its loader and libraries, into a folder
//! that the pod shares, and a container of etcd's image runs the copy.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::failure::{Reason, Result};

pub const SHARED_FOLDER: &str = "/stepback";
/// Starts the copy. The loader is named, because etcd's image may have another C library, or none.
pub const COPY: [&str; 4] = ["/stepback/loader", "--library-path", SHARED_FOLDER, "/stepback/stepback"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

pub fn current() -> Result<User> {
    let process = fs::metadata("/proc/self").map_err(|error| Reason::StagingFailed.failed(error))?;
    Ok(User { uid: process.uid(), gid: process.gid() })
}

pub fn copy_self() -> Result<()> {
    let copy = || {
        let maps = fs::read_to_string("/proc/self/maps")?;
        let files: BTreeSet<&str> = maps.lines().filter_map(|line| Some(&line[line.find('/')?..])).collect();
        for file in files {
            let name = file.rsplit('/').next().unwrap_or_default();
            fs::copy(file, Path::new(SHARED_FOLDER).join(if name.starts_with("ld-") { "loader" } else { name }))?;
        }
        Ok(())
    };
    copy().map_err(|error: io::Error| Reason::StagingFailed.failed(format!("the helper cannot copy itself: {error}")))
}
