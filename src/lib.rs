//! Ordered Velero backups and in-place etcd restores, as a one-shot Kubernetes Job.
//!
//! A module imports only from the rows below its own:
//!
//! ```text
//! app                                    options, signals, the report
//! velero, etcd                           the operations, each a list of steps
//! k8s, s3                                clients, waits, the Lease, the record's ConfigMap
//! engine, spec                           runs steps and records them; reads documents
//! failure, retry, yaml, names, history, unpacking
//! ```
//!
//! The library exists for the binary and its tests. It is not a stable interface.

// Operations run on one thread and are never spawned, so their futures need no `Send` bound.
#![allow(async_fn_in_trait)]
// A run is one future, and its type nests deeper than the default allows.
#![recursion_limit = "256"]

pub mod app;
pub mod engine;
pub mod etcd;
pub mod failure;
pub mod history;
pub mod k8s;
pub mod names;
pub mod retry;
pub mod s3;
pub mod spec;
pub mod unpacking;
pub mod velero;
pub mod yaml;
