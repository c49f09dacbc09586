//! End-to-end tests, against the cluster that `tests/lab/lab up` starts. `make test` runs them.
//!
//! Each test has namespaces of its own, which it removes when it passes. Tests named `rN` are the field reports in
//! `docs/testing.md`.

mod accounting;
mod argo;
mod capture;
mod cli;
mod datadir;
mod direct;
mod engine;
mod etcd_layouts;
mod etcd_restore;
mod etcd_rollback;
mod etcd_snapshot;
mod forged;
mod gitops;
mod hooks;
mod kubedb;
mod lab;
mod observing;
mod overlays;
mod recover;
mod retention;
mod stored;
mod stores;
mod sweep;
mod volumes;
mod weather;
