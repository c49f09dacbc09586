//! Finding the document that a command is to act on.

use std::io::Read;
use std::path::Path;

use itertools::Itertools;
use k8s_openapi::api::core::v1::ConfigMap;

use super::options::{Command, Options, invalid};
use super::session::Session;
use crate::failure::{Reason, Result, some_of};
use crate::k8s::{self, Kind};
use crate::spec::{self, Body, Document, EtcdAction, Protection, RecipeRef};

const RECIPE: Kind = Kind::new("ramendr.openshift.io", "v1alpha1", "Recipe", "recipes");

/// `None` if the options name no document.
pub async fn load(session: &Session) -> Result<Option<Vec<Document>>> {
    let (place, text) = match (&session.options.spec, &session.options.spec_configmap) {
        (Some(path), _) => (path.display().to_string(), aside(session, path.clone(), |path| read_file(&path)).await??),
        (_, Some(reference)) => (format!("ConfigMap {reference}"), read_config_map(session, reference).await?),
        _ => return Ok(None),
    };
    aside(session, text, |text| spec::parse(&text)).await?.map(Some).map_err(|failure| failure.context(place))
}

/// On another thread, so that a signal or `--timeout` ends the run while it parses or waits on standard input.
async fn aside<I: Clone + Send + 'static, T: Send + 'static>(
    session: &Session,
    input: I,
    work: fn(I) -> T,
) -> Result<T> {
    let attempt = async || {
        let input = input.clone();
        tokio::task::spawn_blocking(move || work(input)).await.map_err(|error| Reason::Internal.failed(error))
    };
    session.patiently("reading the document", attempt).await
}

fn read_file(path: &Path) -> Result<String> {
    let mut text = String::new();
    // One byte past the limit is enough to have it refused.
    let mut read = |source: &mut dyn Read| source.take(spec::MAX_BYTES as u64 + 1).read_to_string(&mut text);
    let read = if path == "-" {
        read(&mut std::io::stdin())
    } else {
        std::fs::File::open(path).and_then(|mut file| read(&mut file))
    };
    read.map_err(|error| {
        invalid("spec", format!("{}: {error}", path.display())).hint("Name one YAML or JSON file, saved as UTF-8.")
    })?;
    Ok(text)
}

async fn read_config_map(session: &Session, reference: &str) -> Result<String> {
    let (name, key) = reference.split_once('/').map_or((reference, None), |(name, key)| (name, Some(key)));
    let cluster = session.cluster().await?;
    // A Job's ConfigMap is beside the Job, wherever its target is.
    let own = cluster.own_pod.as_ref().map(|pod| pod.namespace());
    let namespaces = own.into_iter().chain([session.namespace(None).await?]).dedup().collect_vec();
    for namespace in &namespaces {
        let read = async || Ok(cluster.api::<ConfigMap>(namespace).get_opt(name).await?);
        let Some(found) = session.patiently("reading the document", read).await? else { continue };
        let mut data = found.data.unwrap_or_default();
        let keys = some_of(data.keys());
        let text = match key {
            Some(key) => data.remove(key),
            None => data.into_values().exactly_one().ok(),
        };
        return text.ok_or_else(|| {
            invalid("spec_configmap", format!("name one key of {namespace}/{name} as name/key; it has [{keys}]"))
        });
    }
    Err(invalid("spec_configmap", format!("there is no ConfigMap {name} in {}", namespaces.join(" or "))))
}

/// With the orders of its Recipe, if that is in the cluster and not in the file.
pub async fn with_recipe(session: &Session, mut protection: Protection, namespace: &str) -> Result<Protection> {
    if let Some(RecipeRef { name, namespace: home, .. }) = protection.recipe.clone() {
        let (cluster, home) = (session.cluster().await?, home.as_deref().unwrap_or(namespace));
        let read = async || k8s::get_if_served(&cluster.dynamic_api(&RECIPE, home), &name).await;
        let recipe = session.patiently("reading the Recipe", read).await?.ok_or_else(|| {
            let missing =
                Reason::NotFound.refused(format!("the Recipe {home}/{name} is neither in the file nor in the cluster"));
            missing.hint("Add it to the file as a second document, where it outlasts the cluster.")
        })?;
        protection.compile(&serde_json::json!(recipe))?;
    }
    match protection.namespaces.iter().find(|named| *named != namespace) {
        Some(other) => Err(Reason::InvalidDocument
            .refused(format!("the Recipe names the namespace {other}, and the document is for {namespace}"))
            .hint("Write a document and a Recipe for each namespace.")),
        None => Ok(protection),
    }
}

/// The one document that suits the command. Several will do if they cannot differ in anything that it uses.
pub fn choose(command: Command, options: &Options, documents: Vec<Document>) -> Result<Document> {
    use Command::*;
    let (wanted, suits): (&str, fn(&Body) -> bool) = match command {
        Delete if options.snapshot.is_some() => ("EtcdOpsRequest", |body| matches!(body, Body::Etcd(_))),
        Capture | Recover | Verify | Delete => ("VolumeReplicationGroup", |body| matches!(body, Body::Protection(_))),
        EtcdSnapshot => {
            ("EtcdOpsRequest of type Snapshot", |body| matches!(action(body), Some(EtcdAction::Snapshot(_))))
        }
        Release => ("VolumeReplicationGroup, or an EtcdOpsRequest of type Restore", |body| {
            !matches!(action(body), Some(EtcdAction::Snapshot(_)))
        }),
        EtcdRestore | EtcdRollback => {
            ("EtcdOpsRequest of type Restore", |body| matches!(action(body), Some(EtcdAction::Restore(_))))
        }
        List | Status | Validate => ("document", |_| true),
    };
    let has_its_order = |document: &Document| match (&document.body, command) {
        (Body::Protection(protection), Capture) => !protection.capture_order.is_empty(),
        (Body::Protection(protection), Recover | Release) => !protection.recover_order.is_empty(),
        _ => false,
    };
    let suitable = documents.into_iter().filter(|document| suits(&document.body)).collect_vec();
    let names = some_of(suitable.iter().map(|document| &document.name));
    let is_one_target = suitable.iter().map(|document| (&document.namespace, target(document))).all_equal();
    let mut best = suitable.into_iter().max_set_by_key(has_its_order);
    match best.len() {
        0 => Err(Reason::InvalidDocument
            .refused(format!("{} needs one {wanted}, and the file has none", command.name()))
            .hint("Check the command and the file.")),
        count if is_one_target && (count == 1 || matches!(command, Verify | List | Status | Delete)) => {
            Ok(best.remove(0))
        }
        _ => Err(Reason::InvalidDocument
            .refused(format!("the file has more than one {wanted}: {names}"))
            .hint("Give each its own file.")),
    }
}

fn action(body: &Body) -> Option<&EtcdAction> {
    if let Body::Etcd(request) = body { Some(&request.action) } else { None }
}

fn target(document: &Document) -> (&str, Option<&str>) {
    match &document.body {
        Body::Protection(_) => (&document.name, None),
        Body::Etcd(request) => (&request.settings.database, Some(&request.settings.repository.name)),
    }
}
