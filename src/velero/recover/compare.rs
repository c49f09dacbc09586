//! How the cluster's objects stand to those of a set.

use std::collections::HashMap;
use std::rc::Rc;

use futures::{StreamExt, TryStreamExt, stream};
use kube::ResourceExt;
use kube::api::DynamicObject;

use super::Recover;
use super::direct::lacks_its_managers;
use super::plan::CheckedSet;
use crate::failure::{Reason, Result};
use crate::k8s;
use crate::velero::item::{self, Item, Nature};

const LISTS_AT_ONCE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Missing,
    Same,
    Different,
    /// We have no right to look.
    Unknown,
}

/// An object that is to be written.
pub type Work = (Rc<Item>, State);

/// `items` are sorted by type.
fn by_type(items: &[Rc<Item>]) -> impl Iterator<Item = &[Rc<Item>]> {
    items.chunk_by(|one, other| one.id.type_name == other.id.type_name)
}

impl Recover {
    /// The state of each of `items`, in their order.
    pub(super) async fn compare(&self, set: &CheckedSet, items: &[Rc<Item>]) -> Result<Vec<State>> {
        stream::iter(by_type(items))
            .map(|items| self.compare_type(set, items))
            .buffered(LISTS_AT_ONCE)
            .try_concat()
            .await
    }

    /// The same before the first write. In a namespace that exists, going on blind could pass over any difference.
    pub(super) async fn compare_at_start(
        &self,
        set: &CheckedSet,
        items: &[Rc<Item>],
        has_namespace: bool,
    ) -> Result<Vec<State>> {
        let mut states = Vec::new();
        if !has_namespace {
            for items in by_type(items) {
                states.extend(match items[0].id.namespace() {
                    Some(_) => vec![State::Missing; items.len()],
                    None => self.compare_type(set, items).await?,
                });
            }
            return Ok(states);
        }
        states = self.compare(set, items).await?;
        let Some((unseen, _)) =
            items.iter().zip(&states).find(|(item, state)| **state == State::Unknown && item.id.namespace().is_some())
        else {
            return Ok(states);
        };
        let namespace = &self.destination.namespace;
        let blind = Reason::Forbidden
            .refused(format!("we may not list {} in {namespace}, to compare them with the set", unseen.id.type_name));
        Err(blind.hint(format!("Bind the role stepback-recover-target in {namespace}.")))
    }

    async fn compare_type(&self, set: &CheckedSet, items: &[Rc<Item>]) -> Result<Vec<State>> {
        let places: HashMap<&str, usize> =
            items.iter().enumerate().map(|(place, item)| (item.id.own_name(), place)).collect();
        let (mut states, mut leaving) = (vec![State::Missing; items.len()], None);
        let judge = |live: DynamicObject| {
            let Some(&place) = places.get(live.name_any().as_str()) else { return };
            let stored = &items[place];
            if live.metadata.deletion_timestamp.is_some() {
                leaving = Some(&stored.id);
            }
            if lacks_its_managers(stored, &live.metadata) {
                return;
            }
            let is_same =
                stored.nature == Nature::Volatile || item::digest(&stored.id.type_name, live) == stored.digest;
            states[place] = if is_same { State::Same } else { State::Different };
        };
        let with_bodies = items.iter().any(|item| item.nature != Nature::Volatile);
        match (k8s::list_pages(&self.api_for(set, &items[0])?, "", with_bodies, judge).await, leaving) {
            (Err(failure), _) if failure.reason == Reason::Forbidden => Ok(vec![State::Unknown; items.len()]),
            // It would count as there, and be gone a moment later.
            (Ok(_), Some(id)) => Err(Reason::RestoreFailed.temporary(format!("{id} is still being deleted"))),
            (listed, _) => listed.map(|_| states),
        }
    }
}
