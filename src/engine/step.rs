//! One entry in an operation's list.

use futures::future::LocalBoxFuture;

use crate::failure::Result;

/// A step looks at the world, does what is still missing, and returns once it has seen the result.
///
/// It may be dropped at any `await` and run again, by this pod or the next, until it is recorded as done.
pub struct Step<'a> {
    /// Unique within the request, and public: records and reports carry it.
    pub id: String,
    pub summary: String,
    action: Box<dyn Action + 'a>,
}

impl<'a> Step<'a> {
    pub fn new(id: impl Into<String>, summary: impl Into<String>, action: impl AsyncFn() -> Result<()> + 'a) -> Self {
        Self { id: id.into(), summary: summary.into(), action: Box::new(action) }
    }

    pub(super) async fn run(&self) -> Result<()> {
        self.action.start().await
    }
}

/// `AsyncFn` in a form that can be boxed.
trait Action {
    fn start(&self) -> LocalBoxFuture<'_, Result<()>>;
}

impl<F: AsyncFn() -> Result<()>> Action for F {
    fn start(&self) -> LocalBoxFuture<'_, Result<()>> {
        Box::pin(self())
    }
}
