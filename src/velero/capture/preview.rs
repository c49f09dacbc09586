//! From one look at the namespace: what each group will hold, what none will, and which group copies each volume.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;
use serde::{Deserialize, Serialize};

use super::Capture;
use super::live::{Incarnation, Selection};
use crate::engine::Summary;
use crate::failure::{Reason, Result, some_of};
use crate::k8s::{self, ResourceType};
use crate::spec::{CaptureGroup, Filter};
use crate::velero::archive::ObjectId;
use crate::velero::catalog::{self, CLAIMS, PODS};
use crate::velero::item::comes_with_a_namespace;

/// Of the objects that no group covers, this many are named in the record.
const MAX_NAMED: usize = 100;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    groups: Vec<GroupPreview>,
    uncovered: Vec<String>,
    /// The groups all of whose volumes an earlier group copies.
    pub skips_volumes: BTreeSet<usize>,
    /// From each claim that is to be copied to the name of its group.
    #[serde(default)]
    pub copied: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct GroupPreview {
    group: String,
    objects: usize,
    volumes: usize,
    types: String,
}

impl Preview {
    pub fn add_to(&self, summary: Summary) -> Summary {
        summary.fact("groups", &self.groups).fact("uncovered", &self.uncovered)
    }
}

impl Capture {
    pub(super) async fn preview(&self, types: &[ResourceType]) -> Result<Preview> {
        let (cluster, namespace) = (&self.velero.cluster, &self.application.namespace);
        let selections: Vec<Selection> = self.groups.iter().map(|group| self.selection(group, types)).try_collect()?;
        let (everything, selected) = (Filter::default(), selections.iter().flat_map(|it| it.types.iter().copied()));
        let all = catalog::select(types, &everything)?.into_iter().chain(selected).unique_by(|of| of.name()).collect();
        let live = Selection { namespace, types: all, filter: &everything }.list_what_we_may(cluster).await?.objects;
        let has_claims = live.keys().any(|id| id.type_name == CLAIMS) && live.keys().any(|id| id.type_name == PODS);
        let pods = if has_claims {
            cluster.api::<Pod>(namespace).list(&ListParams::default()).await?.items
        } else {
            Vec::new()
        };

        let (mut preview, mut covered) = (Preview::default(), BTreeSet::new());
        for (index, (group, selection)) in self.groups.iter().zip(&selections).enumerate() {
            let names: BTreeSet<String> = selection.types.iter().map(|of| of.name()).collect();
            let takes = |(id, it): &(&ObjectId, &Incarnation)| {
                names.contains(&id.type_name) && it.labels.matches_any(&group.filter.selectors)
            };
            let held: BTreeSet<&ObjectId> = live.iter().filter(takes).map(|(id, _)| id).collect();
            if held.is_empty() && !group.filter.selectors.is_empty() && !group.allow_empty {
                let empty = Reason::NothingSelected
                    .refused(format!("the selector of group '{}' matches no object", group.name));
                return Err(empty.hint("Correct it, or set allowEmpty: true on the group."));
            }
            let (again, fresh): (Vec<String>, Vec<String>) =
                copies(group, &held, &pods).partition(|claim| preview.copied.contains_key(claim));
            if let (Some(claim), Some(other)) = (again.first(), fresh.first()) {
                let twice = format!(
                    "group '{}' would copy the claim {claim} again after '{}', along with {other}",
                    group.name, preview.copied[claim]
                );
                return Err(Reason::InvalidDocument
                    .refused(twice)
                    .hint("Select each pod that has volumes to copy in one group only."));
            }
            preview.skips_volumes.extend((!again.is_empty()).then_some(index));
            let counts =
                held.iter().map(|id| &id.type_name).dedup_with_count().map(|(count, name)| format!("{count} {name}"));
            preview.groups.push(GroupPreview {
                group: group.name.clone(),
                objects: held.len(),
                volumes: fresh.len(),
                types: some_of(counts),
            });
            preview.copied.extend(fresh.into_iter().map(|claim| (claim, group.name.clone())));
            covered.extend(held);
        }

        // What a controller or the cluster makes again is no loss.
        let is_made_again = |id: &ObjectId, it: &Incarnation| {
            it.has_controller
                || comes_with_a_namespace(id)
                || id.type_name == "endpoints"
                || (id.type_name == "serviceaccounts" && id.own_name() == "default")
        };
        let uncovered =
            live.iter().filter(|(id, it)| id.namespace().is_some() && !covered.contains(id) && !is_made_again(id, it));
        let uncovered = uncovered.map(|(id, _)| id).collect_vec();
        if !uncovered.is_empty() {
            cluster.progress.note(format_args!("no group covers {}", some_of(&uncovered)));
        }
        preview.uncovered = uncovered.iter().take(MAX_NAMED).map(ToString::to_string).collect();
        Ok(preview)
    }
}

/// The claims whose data Velero would copy for a group that holds these objects.
fn copies(group: &CaptureGroup, held: &BTreeSet<&ObjectId>, pods: &[Pod]) -> impl Iterator<Item = String> {
    let by_file_system = pods
        .iter()
        .filter(|pod| !k8s::has_ended(pod) && held.contains(&ObjectId::of(PODS, &pod.metadata)))
        .flat_map(move |pod| {
            let lists = |key: &str, name: &str| {
                pod.annotations().get(key).is_some_and(|names| names.split(',').any(|it| it == name))
            };
            let is_copied = move |name: &str| match group.volumes.default_volumes_to_fs_backup {
                true => !lists("backup.velero.io/backup-volumes-excludes", name),
                false => lists("backup.velero.io/backup-volumes", name),
            };
            let volumes =
                pod.spec.iter().flat_map(|spec| &spec.volumes).flatten().filter(move |volume| is_copied(&volume.name));
            volumes.filter_map(|volume| Some(volume.persistent_volume_claim.as_ref()?.claim_name.clone()))
        });
    let by_snapshot = held.iter().filter(|id| id.type_name == CLAIMS && group.volumes.snapshot_volumes);
    by_file_system.chain(by_snapshot.map(|id| id.own_name().to_owned())).unique()
}
