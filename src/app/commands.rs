//! From a command and a document to an operation.

use super::metrics::Subject;
use super::options::{Command, invalid};
use super::report::Report;
use super::session::{DefaultId, STEP_TIMEOUT, Session};
use super::{documents, list, queries};
use crate::engine::Ending;
use crate::etcd::{self, Database};
use crate::failure::Result;
use crate::spec::{self, Body, Document, EtcdAction, EtcdRequest, Protection};
use crate::velero::{self, Application, Capture, Recover, SetChoice, Sets};

pub async fn run(session: &Session) -> Report {
    let (ending, listing) = match dispatch(session).await {
        Ok(answer) => answer,
        Err(failure) => (failure.before_any_change().into(), Vec::new()),
    };
    let operation = session.options.operation.map(Command::name).unwrap_or_default();
    Report::new(operation, session.request_id.take(), ending, session.progress.notes())
        .with_table(listing)
        .with_runnable_commands(&session.options)
}

/// The ending, and for a query the rows of its table.
pub type Answer = (Ending, Vec<Vec<String>>);

async fn dispatch(session: &Session) -> Result<Answer> {
    use Command::{Delete, EtcdRestore, EtcdRollback, List, Recover, Release, Status, Validate, Verify};
    let options = &session.options;
    let command = options.operation.ok_or_else(|| invalid("operation", "is missing"))?;
    // Ignored, either would send a run somewhere else than the user meant.
    if options.into_namespace.is_some() && !matches!(command, Recover | Status | Validate) {
        return Err(invalid("into_namespace", "is only for recover"));
    }
    if options.repository.is_some() && !matches!(command, List | Verify | Validate) {
        return Err(invalid("repository", "is only for list and verify"));
    }
    if options.snapshot.is_some() && !matches!(command, EtcdRestore | Delete | Status | Validate) {
        return Err(invalid("snapshot", "is only for etcd-restore and delete"));
    }
    if command == Delete && options.set.is_some() == options.snapshot.is_some() {
        let unnamed = invalid("operation", "delete needs either --set or --snapshot");
        return Err(unnamed.hint("Name one backup. `stepback list` shows them."));
    }

    let document = match (command, documents::load(session).await?) {
        (Validate, Some(documents)) => return Ok(queries::validate(&documents)),
        (_, documents) => documents.map(|documents| documents::choose(command, options, documents)).transpose()?,
    };
    if let Some(document) = document.as_ref().filter(|_| !matches!(command, List | Status)) {
        let namespace = session.namespace(document.namespace.as_ref()).await?;
        session.subject.replace(Some(Subject { namespace, name: document.target_name().to_owned() }));
    }
    let ending = match (command, document) {
        (List, document) => return list::list(session, document.as_ref()).await,
        (Status, document) => return queries::status(session, document.as_ref()).await,
        (Verify, document) => {
            let sets = sets(session, document.as_ref()).await?;
            let allow_empty_volumes =
                matches!(document, Some(Document { body: Body::Protection(ref it), .. }) if it.allow_empty_volumes);
            let progress = session.progress.clone();
            session
                .run_unrecorded(&velero::Verify { sets, choice: set_choice(session), allow_empty_volumes, progress })
                .await
        }
        (Delete, Some(document)) => delete(session, &document).await?,
        (EtcdRollback | Release, document @ (None | Some(Document { body: Body::Etcd(_), .. }))) => {
            after_restore(session, command, document.as_ref()).await?
        }
        (_, Some(document)) => match &document.body {
            Body::Protection(protection) => protect(session, command, &document, protection).await?,
            Body::Etcd(request) => snapshot_or_restore(session, &document, request).await?,
        },
        (_, None) => return Err(no_document()),
    };
    Ok((ending, Vec::new()))
}

pub fn no_document() -> crate::failure::Failure {
    invalid("spec", "is missing").hint("Name the document with --spec or --spec-configmap.")
}

pub async fn application(session: &Session, document: &Document) -> Result<Application> {
    Ok(Application { namespace: session.namespace(document.namespace.as_ref()).await?, name: document.name.clone() })
}

pub async fn database(session: &Session, document: &Document, request: &EtcdRequest) -> Result<Database> {
    let namespace = session.namespace(document.namespace.as_ref()).await?;
    Ok(Database { cluster: session.cluster().await?.clone(), namespace, settings: request.settings.clone() })
}

/// The document's sets, or with only a bucket, all that are in it.
pub async fn sets(session: &Session, document: Option<&Document>) -> Result<Sets> {
    match (session.named_bucket().await?.cloned(), document) {
        (Some(bucket), Some(document)) => Ok(Sets::new(bucket, &application(session, document).await?)),
        (Some(bucket), None) => Ok(Sets::of_all(bucket, session.options.namespace.as_deref())),
        (None, Some(document)) => {
            let (velero, application) = (session.velero().await?, application(session, document).await?);
            session.patiently("finding the storage location", async || velero.sets(&application).await).await
        }
        (None, None) => Err(no_document()),
    }
}

fn set_choice(session: &Session) -> SetChoice {
    session.options.set.as_deref().map(SetChoice::from).unwrap_or_default()
}

async fn protect(session: &Session, command: Command, document: &Document, protection: &Protection) -> Result<Ending> {
    let (velero, application) = (session.velero().await?, application(session, document).await?);
    let home = velero.namespace.clone();
    if command == Command::Release {
        // Only hooks need the Recipe, and a hold must be released without it too.
        let compiled = documents::with_recipe(session, protection.clone(), &application.namespace).await;
        let protection = compiled.map_err(|failure| session.progress.note(failure)).unwrap_or_default();
        let release = velero::Release::new(velero, &application).with_hooks_of(protection);
        return session.run(&release, release.request(), &home, STEP_TIMEOUT).await;
    }
    let protection = documents::with_recipe(session, protection.clone(), &application.namespace).await?;
    if command == Command::Capture {
        let id = session.settle_request_id(DefaultId::Job).await?;
        if !matches!(SetChoice::from(id.as_str()), SetChoice::Id(_)) {
            return Err(
                invalid("request_id", format!("--set would not take '{id}' for an id")).hint("Put a word before it.")
            );
        }
        let capture = Capture::new(velero, application, protection, id);
        session.run(&capture, capture.request(), &home, STEP_TIMEOUT).await
    } else {
        let id = session.settle_request_id(DefaultId::NotInAPod).await?;
        let into = session.options.into_namespace.clone();
        let recover = Recover::new(velero, application, into, protection, set_choice(session), id);
        session.run(&recover, recover.request(), &home, STEP_TIMEOUT).await
    }
}

async fn snapshot_or_restore(session: &Session, document: &Document, request: &EtcdRequest) -> Result<Ending> {
    let database = database(session, document, request).await?;
    let (home, timeout, options) = (database.namespace.clone(), request.settings.timeout, &session.options);
    match &request.action {
        EtcdAction::Snapshot(asked) => {
            let id = session.settle_request_id(DefaultId::Job).await?;
            let snapshot = etcd::Snapshot::new(database, document.name.clone(), asked.keep, id);
            session.run(&snapshot, snapshot.request(), &home, timeout).await
        }
        EtcdAction::Restore(_) if options.set.is_some() => Err(invalid("set", "is for sets, not snapshots")
            .hint("Use --snapshot, spec.restore.snapshot or spec.restore.recoveryTimestamp.")),
        EtcdAction::Restore(asked) => {
            let id = session.settle_request_id(DefaultId::Document(&document.name)).await?;
            let (asked, named) = with_snapshot_option(asked.clone(), options.snapshot.as_deref());
            let restore = etcd::Restore::new(database, asked, named, options.image.clone(), options.dry_run, id);
            session.run(&restore, restore.request(), &home, timeout).await
        }
    }
}

/// `--snapshot` takes the place of what the document asks for. Gives the name too, if it is one.
fn with_snapshot_option(asked: spec::Restore, option: Option<&str>) -> (spec::Restore, Option<String>) {
    let at = |recovery_timestamp| spec::Restore { snapshot: None, recovery_timestamp, ..asked.clone() };
    match option.map(SetChoice::from) {
        None => (asked, None),
        Some(SetChoice::Latest) => (at(None), None),
        Some(SetChoice::AtOrBefore(time)) => (at(Some(time)), None),
        Some(SetChoice::Id(name)) => (asked, Some(name)),
    }
}

/// The request's id is the backup's name, so that the same command finishes a deletion that was cut short.
async fn delete(session: &Session, document: &Document) -> Result<Ending> {
    let name = session.options.set.clone().or(session.options.snapshot.clone()).unwrap_or_default();
    let id = session.settle_request_id(DefaultId::Document(&name)).await?;
    match &document.body {
        Body::Protection(_) => {
            let velero = session.velero().await?;
            let home = velero.namespace.clone();
            let delete = velero::Delete::new(velero, application(session, document).await?, name, id);
            session.run(&delete, delete.request(), &home, STEP_TIMEOUT).await
        }
        Body::Etcd(request) => {
            let database = database(session, document, request).await?;
            let home = database.namespace.clone();
            let delete = etcd::Delete::new(database, name, id);
            session.run(&delete, delete.request(), &home, request.settings.timeout).await
        }
    }
}

/// The database and the id of a restore, by its document or else by its record.
pub async fn restore_of(session: &Session, document: Option<&Document>) -> Result<(Database, String)> {
    if let Some(document @ Document { body: Body::Etcd(request), .. }) = document {
        let id = session.settle_request_id(DefaultId::Document(&document.name)).await?;
        return Ok((database(session, document, request).await?, id));
    }
    let id = session.options.request_id.clone().ok_or_else(no_document)?;
    let (cluster, namespace) = (session.cluster().await?, session.namespace(None).await?);
    let find = async || Database::of_restore(cluster.clone(), namespace.clone(), &id).await;
    Ok((session.patiently("finding the restore", find).await?, id))
}

async fn after_restore(session: &Session, command: Command, document: Option<&Document>) -> Result<Ending> {
    let (database, id) = restore_of(session, document).await?;
    let (home, timeout) = (database.namespace.clone(), database.settings.timeout);
    if command == Command::Release {
        let release = etcd::Release::new(database, id);
        session.run(&release, release.request(), &home, timeout).await
    } else {
        let rollback = etcd::Rollback::new(database, session.options.image.clone(), id);
        session.run(&rollback, rollback.request(), &home, timeout).await
    }
}
