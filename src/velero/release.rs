//! `release`: lets captures go on although a recovery has not finished, and clears up the hooks that are left active.

use tokio::sync::OnceCell;

use super::hooks::{self, Hooks};
use super::{Application, Velero, recover};
use crate::engine::{Journal, Operation, Phase, Plan, Request, Step, Summary};
use crate::failure::{Class, Reason, Result, some_of};
use crate::spec::Protection;

const NOT_UNDONE: &str = "Fix the cause, or undo the hooks by hand. \
    The next `stepback release` tries once more, and forgets those that it cannot undo.";

pub struct Release {
    velero: Velero,
    application: Application,
    /// Where the undo commands come from, since no record holds them.
    protection: Protection,
    request: Request,
    /// The requests whose hooks some run before this one has tried to undo.
    stuck: OnceCell<Vec<Request>>,
}

impl Release {
    pub fn new(velero: Velero, application: &Application) -> Self {
        let request = super::request("release", "recoveries".into(), application, &());
        let application = application.clone();
        Self { velero, application, protection: Protection::default(), request, stuck: OnceCell::new() }
    }

    pub fn with_hooks_of(self, protection: Protection) -> Self {
        Self { protection, ..self }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }

    /// A hook is forgotten only when the user has been told that its undo fails, and it has now failed again.
    async fn clear_up_hooks(&self) -> Result<()> {
        let target = &self.request.target;
        let stuck = self.stuck.get_or_try_init(|| hooks::stuck(&self.velero, target)).await?;
        let hooks = Hooks { velero: &self.velero, application: &self.application };
        let cause = match hooks.tidy_up_after_others(&self.protection, &self.request).await {
            Err(failure) if failure.class == Class::Temporary => return Err(failure),
            undone => undone.err(),
        };
        cause.iter().for_each(|cause| self.velero.cluster.progress.note(cause));
        hooks::forget(&self.velero, target, stuck).await?;
        let left = hooks::left_over(&self.velero, target).await?;
        if left.is_empty() {
            return Ok(());
        }
        let names = some_of(left.iter().flat_map(hooks::active_hooks));
        Err(Reason::HookFailed.failed(format!("these hooks are not undone: {names}")).hint(NOT_UNDONE))
    }
}

impl Operation for Release {
    type Choices = Vec<Request>;

    async fn plan(&self) -> Result<Plan<Vec<Request>>> {
        let mut holders = recover::holders(&self.velero, &self.request.target).await?;
        for record in hooks::left_over(&self.velero, &self.request.target).await? {
            if !holders.contains(&record.request) {
                holders.push(record.request);
            }
        }
        Ok(if holders.is_empty() {
            Plan::DoneBefore(Summary::new("no recovery is unfinished, and no hook is active"))
        } else {
            Plan::Run(holders)
        })
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Vec<Request>>) -> Vec<Step<'a>> {
        vec![Step::new("Released", "let captures go on, and undo left-over hooks", async || {
            recover::release(&self.velero, &journal.choices()).await?;
            self.clear_up_hooks().await
        })]
    }

    fn summary(&self, holders: &Vec<Request>) -> Summary {
        Summary::new(format!(
            "{} is no longer held by {}",
            self.request.target,
            some_of(holders.iter().map(|it| &it.id))
        ))
    }

    /// What holds the target is asked anew each time.
    async fn is_void(&self, _: &Vec<Request>, phase: Phase) -> Result<bool> {
        Ok(matches!(phase, Phase::Succeeded | Phase::Failed))
    }

    fn takes_over(&self, _: &Request) -> bool {
        true
    }
}
