//! The store and the lock of an operation that only reads: it keeps nothing and excludes nobody.

use futures::future::{LocalBoxFuture, ok, pending};

use super::{Lock, Record, Store};
use crate::failure::{Failure, Result};

pub struct Unrecorded;

impl Store for Unrecorded {
    fn load(&self) -> LocalBoxFuture<'_, Result<Option<Record>>> {
        Box::pin(ok(None))
    }

    fn save<'a>(&'a self, _: &'a Record) -> LocalBoxFuture<'a, Result<()>> {
        Box::pin(ok(()))
    }

    fn delete(&self) -> LocalBoxFuture<'_, Result<()>> {
        Box::pin(ok(()))
    }

    fn holders(&self) -> LocalBoxFuture<'_, Result<Vec<Record>>> {
        Box::pin(ok(Vec::new()))
    }
}

impl Lock for Unrecorded {
    async fn acquire(&self) -> Result<()> {
        Ok(())
    }

    async fn is_left_over(&self) -> Result<bool> {
        Ok(false)
    }

    async fn keep(&self) -> Failure {
        pending().await
    }

    fn is_certain(&self) -> bool {
        true
    }

    async fn release(&self) -> Result<()> {
        Ok(())
    }
}
