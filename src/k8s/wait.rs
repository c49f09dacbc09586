//! Waiting on an object by watching it. The deadline, and any retry, are the runner's.

use std::collections::BTreeMap;
use std::pin::pin;

use futures::TryStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, ResourceExt};

use super::Object;
use crate::engine::Progress;
use crate::failure::{Reason, Result};

pub enum Seen<T> {
    Ready(T),
    /// Completes "waiting for ...".
    Waiting(String),
}

/// Shows `judge` each state of the object, absence included, until it is ready or fails.
pub async fn until<K: Object, T>(
    progress: &Progress,
    api: &Api<K>,
    name: &str,
    mut judge: impl FnMut(Option<&K>) -> Result<Seen<T>>,
) -> Result<T> {
    let named = watcher::Config::default().fields(&format!("metadata.name={name}"));
    until_all(progress, api, named, Some, |objects| judge(objects.values().next())).await
}

/// The same for all objects that `which` selects. Each state is looked at once, and `judge` sees what `keep` made of it.
pub async fn until_all<K: Object, V, T>(
    progress: &Progress,
    api: &Api<K>,
    which: watcher::Config,
    keep: impl Fn(K) -> Option<V>,
    mut judge: impl FnMut(&BTreeMap<String, V>) -> Result<Seen<T>>,
) -> Result<T> {
    let (mut events, mut objects) = (pin!(watcher(api.clone(), which.timeout(45))), BTreeMap::new());
    while let Some(event) = events.try_next().await? {
        let is_whole = !matches!(event, Event::Init | Event::InitApply(_));
        match event {
            Event::Init => objects.clear(),
            Event::InitApply(object) | Event::Apply(object) => match (object.name_any(), keep(object)) {
                (name, Some(kept)) => _ = objects.insert(name, kept),
                (name, None) => _ = objects.remove(&name),
            },
            Event::Delete(object) => _ = objects.remove(&object.name_any()),
            Event::InitDone => {}
        }
        match is_whole.then(|| judge(&objects)).transpose()? {
            Some(Seen::Ready(value)) => return Ok(value),
            Some(Seen::Waiting(what)) => progress.waiting(what),
            None => {}
        }
    }
    Err(Reason::ApiUnavailable.temporary("a watch has ended"))
}

/// Waits until the object with this UID no longer exists. Another of the same name may.
pub async fn gone<K: Object>(progress: &Progress, api: &Api<K>, what: &str, name: &str, uid: &str) -> Result<()> {
    until(progress, api, name, |object| {
        Ok(match object.filter(|object| object.meta().uid.as_deref() == Some(uid)).map(ResourceExt::finalizers) {
            None => Seen::Ready(()),
            Some([]) => Seen::Waiting(format!("{what} {name} to go")),
            Some(finalizers) => Seen::Waiting(format!("{what} {name} to go (held by {})", finalizers.join(", "))),
        })
    })
    .await
}
