//! Links restored objects to their owners again. An old UID is never written: the collector would delete its bearer.

use std::collections::HashMap;

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::Recover;
use super::direct::BACKUP_LABEL;
use super::plan::{CheckedSet, PlannedStep};
use crate::failure::{Reason, Result, some_of};
use crate::k8s;
use crate::velero::archive::ObjectId;
use crate::velero::item::Item;

const PATCHES_AT_ONCE: usize = 16;

/// By API group and kind, then by name.
type Uids<'a> = HashMap<(&'a str, &'a str), HashMap<String, String>>;

fn kind_of(owner: &OwnerReference) -> (&str, &str) {
    (owner.api_version.split_once('/').map_or("", |(group, _)| group), &owner.kind)
}

/// The references that a live object should have, and whether one of its owners is absent.
fn relinked(stored: &[OwnerReference], live: &[OwnerReference], uids: &Uids) -> (Vec<OwnerReference>, bool) {
    let (mut all, mut is_orphan) = (live.to_vec(), false);
    for owner in stored {
        let is_taken = |has: &OwnerReference| {
            (kind_of(has), &has.name) == (kind_of(owner), &owner.name)
                || (has.controller, owner.controller) == (Some(true), Some(true))
        };
        match uids.get(&kind_of(owner)).and_then(|names| names.get(&owner.name)) {
            _ if live.iter().any(is_taken) => {}
            Some(uid) => all.push(OwnerReference { uid: uid.clone(), ..owner.clone() }),
            None => is_orphan = true,
        }
    }
    (all, is_orphan)
}

impl Recover {
    /// Only the last time is an absent owner worth a note: until then a later step may bring it.
    pub(super) async fn relink(&self, set: &CheckedSet, steps: &[PlannedStep], is_last: bool) -> Result<()> {
        let owned = steps.iter().flat_map(|step| &step.objects).filter(|item| !item.owners.is_empty());
        let owned = owned.map(|item| &**item).into_group_map_by(|item| &item.id.type_name);
        let (mut uids, mut orphans) = (Uids::new(), Vec::new());
        for kind in owned.values().flatten().flat_map(|item| &item.owners).map(kind_of).unique() {
            uids.insert(kind, self.uids_of(set, kind).await?);
        }
        for items in owned.values() {
            match self.relink_type(set, items, &uids).await {
                Err(failure) if failure.reason == Reason::Forbidden => {
                    orphans.extend(items.iter().map(|item| &item.id))
                }
                linked => orphans.extend(linked?),
            }
        }
        if is_last && !orphans.is_empty() {
            let orphans = some_of(orphans.into_iter().sorted().dedup());
            self.velero
                .cluster
                .progress
                .note(format_args!("these have lost an owner, which is absent or beyond our rights: {orphans}"));
        }
        Ok(())
    }

    async fn uids_of(&self, set: &CheckedSet, kind: (&str, &str)) -> Result<HashMap<String, String>> {
        let mut uids = HashMap::new();
        let is_it = |of: &&k8s::ResourceType| {
            (of.group.as_str(), of.kind.as_str()) == kind && (of.namespaced || !self.is_drill())
        };
        let Some(of) = set.types.iter().find(is_it) else { return Ok(uids) };
        let add = |owner: DynamicObject| {
            uids.extend(owner.metadata.deletion_timestamp.is_none().then(|| (owner.name_any(), k8s::uid_of(&owner))))
        };
        match k8s::list_pages(&self.velero.cluster.api_of(of, &self.destination.namespace), "", false, add).await {
            Err(failure) if failure.reason != Reason::Forbidden => Err(failure),
            _ => Ok(uids),
        }
    }

    /// Touches only what has been restored from this set. Gives the orphans.
    async fn relink_type<'a>(
        &self,
        set: &CheckedSet,
        items: &[&'a Item],
        uids: &Uids<'_>,
    ) -> Result<Vec<&'a ObjectId>> {
        let by_name: HashMap<&str, &Item> = items.iter().map(|item| (item.id.own_name(), *item)).collect();
        let (api, mut patches, mut orphans) = (self.api_for(set, items[0])?, Vec::new(), Vec::new());
        let judge = |live: DynamicObject| {
            let Some(item) = by_name.get(live.name_any().as_str()) else { return };
            let (owners, is_orphan) = relinked(&item.owners, live.owner_references(), uids);
            orphans.extend(is_orphan.then_some(&item.id));
            if owners != live.owner_references() {
                patches.push((item.id.own_name(), owners, live.resource_version()));
            }
        };
        let restored = format!("{BACKUP_LABEL} in ({})", set.groups.iter().map(|group| &group.backup).join(","));
        k8s::list_pages(&api, &restored, false, judge).await?;
        let patch = |(name, owners, version)| {
            k8s::merge_if_there(
                &api,
                name,
                json!({"metadata": {"resourceVersion": version, "ownerReferences": owners}}),
            )
        };
        stream::iter(patches).map(Ok).try_for_each_concurrent(PATCHES_AT_ONCE, patch).await.map(|()| orphans)
    }
}
