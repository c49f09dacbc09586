//! The product's parsers, taken in by their paths. The whole library would bring its clients, all to be instrumented.

#![allow(dead_code, reason = "the product uses the rest")]

#[path = "../../src"]
mod product {
    pub mod failure;
    pub mod history;
    pub mod names;
    pub mod spec;
    pub mod unpacking;
    pub mod yaml;

    pub mod etcd {
        pub mod datadir;
        pub mod version;
    }

    pub mod velero {
        pub mod archive;
    }
}

use std::path::Path;

use self::etcd::datadir::{Login, Order, Paths, Peer};
pub use self::product::*;

pub fn order(folder: &Path) -> Order {
    Order {
        paths: Paths { data: folder.into(), wal: None },
        peers: vec![Peer { name: "a".into(), urls: vec!["http://a:2380".into()] }],
        logins: vec![Login { user: "root".into(), password: None }],
        allow_missing_checksum: true,
        limit: Some((1 << 20, "the fuzzer".into())),
        ..Order::default()
    }
}
