use std::cell::{Cell, RefCell};
use std::future::pending;

use futures::future::LocalBoxFuture;

use super::*;
use crate::engine::Progress;

#[derive(Default)]
struct Memory(RefCell<Option<Record>>);

impl Store for Memory {
    fn load(&self) -> LocalBoxFuture<'_, Result<Option<Record>>> {
        async { Ok(self.0.borrow().clone()) }.boxed_local()
    }

    fn save<'a>(&'a self, record: &'a Record) -> LocalBoxFuture<'a, Result<()>> {
        self.0.replace(Some(record.clone()));
        async { Ok(()) }.boxed_local()
    }

    fn delete(&self) -> LocalBoxFuture<'_, Result<()>> {
        self.0.take();
        async { Ok(()) }.boxed_local()
    }

    fn holders(&self) -> LocalBoxFuture<'_, Result<Vec<Record>>> {
        async { Ok(Vec::new()) }.boxed_local()
    }
}

/// Certain for as long as the flag is set.
struct Flag(Rc<Cell<bool>>);

impl Lock for Flag {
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
        self.0.get()
    }

    async fn release(&self) -> Result<()> {
        Ok(())
    }
}

/// Steps `a`, `b` and `c`, of which `b` meets whatever trouble is set.
#[derive(Default)]
struct Letters {
    trouble: Cell<Option<Trouble>>,
    undoable: bool,
    undo_hangs: Cell<bool>,
    certain: Rc<Cell<bool>>,
    log: RefCell<String>,
}

enum Trouble {
    Fail(Failure),
    Hang(Progress),
    Freeze,
}

impl Operation for Letters {
    type Choices = u32;

    async fn plan(&self) -> Result<Plan<u32>> {
        self.log.borrow_mut().push('P');
        Ok(Plan::Run(7))
    }

    fn steps<'a>(&'a self, _: &'a Journal<u32>) -> Vec<Step<'a>> {
        let step = |id: &'static str| {
            Step::new(id, "", async move || {
                match (id == "b").then(|| self.trouble.take()).flatten() {
                    Some(Trouble::Fail(failure)) => return Err(failure),
                    Some(Trouble::Hang(progress)) => {
                        progress.waiting("pod x (Pending)");
                        pending().await
                    }
                    Some(Trouble::Freeze) => {
                        self.certain.set(false);
                        tokio::task::yield_now().await;
                    }
                    None => {}
                }
                self.log.borrow_mut().push_str(id);
                Ok(())
            })
        };
        ["a", "b", "c"].map(step).into()
    }

    fn summary(&self, _: &u32) -> Summary {
        Summary::default()
    }

    fn can_undo(&self, _: &Journal<u32>) -> bool {
        self.undoable
    }

    async fn undo(&self, _: &Journal<u32>) -> Result<()> {
        if self.undo_hangs.take() {
            pending::<()>().await;
        }
        self.log.borrow_mut().push('U');
        Ok(())
    }
}

fn runner(store: &Rc<Memory>) -> Runner<Flag> {
    Runner {
        request: Request { operation: "spell".into(), id: "1".into(), target: "t".into(), meaning: "m".into() },
        store: store.clone(),
        lock: Flag(Rc::new(Cell::new(true))),
        supervisor: Supervisor {
            progress: Progress::default(),
            stop: pending().boxed_local().shared(),
            timeout: Duration::MAX,
        },
        dry_run: false,
    }
}

fn stopped_soon(store: &Rc<Memory>) -> Runner<Flag> {
    let stop = tokio::time::sleep(Duration::from_millis(100)).map(|()| Reason::Terminated.interrupted("stopped"));
    let mut runner = runner(store);
    runner.supervisor.stop = stop.boxed_local().shared();
    runner
}

#[tokio::test]
async fn a_failed_request_goes_on_where_it_was_and_then_does_nothing() {
    let (store, letters) = (Rc::default(), Letters::default());
    letters.trouble.set(Some(Trouble::Fail(Reason::BackupFailed.failed("no"))));
    let mut outcomes = Vec::new();
    for _ in 0..3 {
        outcomes.push(runner(&store).run(&letters).await.outcome);
    }
    assert_eq!(outcomes, [Outcome::Failed, Outcome::Succeeded, Outcome::AlreadyDone]);
    assert_eq!(letters.log.take(), "Pabc");
}

#[tokio::test]
async fn a_refusal_after_a_change_that_stays_is_a_failure() {
    let (store, letters) = (Rc::default(), Letters::default());
    letters.trouble.set(Some(Trouble::Fail(Reason::UnknownType.refused("no"))));
    assert_eq!(runner(&store).run(&letters).await.outcome, Outcome::Failed);
}

#[tokio::test]
async fn a_refusal_that_is_undone_leaves_no_record() {
    let (store, letters) = (Rc::<Memory>::default(), Letters { undoable: true, ..Letters::default() });
    letters.trouble.set(Some(Trouble::Fail(Reason::SnapshotDamaged.refused("no"))));
    assert_eq!(runner(&store).run(&letters).await.outcome, Outcome::Refused);
    assert_eq!((letters.log.take().as_str(), store.0.take()), ("PaU", None));
}

#[tokio::test]
async fn an_undo_that_was_cut_short_is_finished_before_any_step() {
    let (store, letters) = (Rc::default(), Letters { undoable: true, undo_hangs: true.into(), ..Letters::default() });
    letters.trouble.set(Some(Trouble::Fail(Reason::StagingFailed.failed("no"))));
    stopped_soon(&store).run(&letters).await;
    assert_eq!(runner(&store).run(&letters).await.outcome, Outcome::Succeeded);
    assert_eq!(letters.log.take(), "PaUabc");
}

#[tokio::test]
async fn a_deadline_says_what_the_step_last_saw() {
    let (store, letters) = (Rc::default(), Letters::default());
    let mut runner = runner(&store);
    runner.supervisor.timeout = Duration::from_millis(100);
    letters.trouble.set(Some(Trouble::Hang(runner.supervisor.progress.clone())));
    let failure = runner.run(&letters).await.failure.unwrap();
    assert_eq!(failure.message, "b did not finish in 100ms, while waiting for pod x (Pending)");
}

#[tokio::test]
async fn a_step_gets_no_turn_while_the_lock_is_certain() {
    let (store, letters) = (Rc::default(), Letters { certain: Rc::new(true.into()), ..Letters::default() });
    letters.trouble.set(Some(Trouble::Freeze));
    let ending = Runner { lock: Flag(letters.certain.clone()), ..stopped_soon(&store) }.run(&letters).await;
    assert_eq!((ending.outcome, letters.log.take().as_str()), (Outcome::Interrupted, "Pa"));
}

#[tokio::test]
async fn a_reused_id_is_refused_and_a_dry_run_writes_nothing() {
    let (store, letters) = (Rc::<Memory>::default(), Letters::default());
    let planned = Runner { dry_run: true, ..runner(&store) }.run(&letters).await;
    assert_eq!((planned.outcome, planned.steps.len(), store.0.take()), (Outcome::Planned, 3, None));

    runner(&store).run(&letters).await;
    let mut other = runner(&store);
    other.request.meaning = "different".into();
    assert_eq!(other.run(&letters).await.failure.unwrap().reason, Reason::RequestChanged);
}
