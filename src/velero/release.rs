//! `release`: lets captures go on although a recovery has not finished, or a hook's undo keeps failing.

use super::{Application, Velero, hooks, recover};
use crate::engine::{Journal, Operation, Phase, Plan, Request, Step, Summary};
use crate::failure::{Result, some_of};

pub struct Release {
    velero: Velero,
    request: Request,
}

impl Release {
    pub fn new(velero: Velero, application: &Application) -> Self {
        Self { velero, request: super::request("release", "recoveries".into(), application, &()) }
    }

    pub fn request(&self) -> Request {
        self.request.clone()
    }
}

impl Operation for Release {
    type Choices = Vec<Request>;

    async fn plan(&self) -> Result<Plan<Vec<Request>>> {
        let mut holders = recover::holders(&self.velero, &self.request.target).await?;
        let mut stuck = hooks::stuck(&self.velero, &self.request.target).await?;
        stuck.retain(|request| !holders.contains(request));
        holders.append(&mut stuck);
        Ok(if holders.is_empty() {
            Plan::DoneBefore(Summary::new("no recovery is unfinished"))
        } else {
            Plan::Run(holders)
        })
    }

    fn steps<'a>(&'a self, journal: &'a Journal<Vec<Request>>) -> Vec<Step<'a>> {
        vec![Step::new("Released", "let captures go on", async || {
            hooks::forget(&self.velero, &self.request.target).await?;
            recover::release(&self.velero, &journal.choices()).await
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
        Ok(phase == Phase::Succeeded)
    }

    fn takes_over(&self, _: &Request) -> bool {
        true
    }
}
