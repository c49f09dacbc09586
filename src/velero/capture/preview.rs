//! From one look at the namespace: what each group will hold, what none will, and which group copies each volume.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use serde::{Deserialize, Serialize};

use super::Capture;
use super::live::{Incarnation, Selection};
use super::volumes::{OPT_IN, OPT_OUT, VolumePlan, lists};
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
    /// For the other PVCs.
    #[serde(default)]
    pub volumes: VolumePlan,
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
        let planned = self.volumes.backups.iter().flat_map(|backup| &backup.pvcs);
        let methods: BTreeMap<_, _> = planned.filter_map(|(pvc, method)| Some((pvc, (*method)?))).collect();
        summary.fact("groups", &self.groups).fact("uncovered", &self.uncovered).fact("volumes", methods)
    }
}

impl Capture {
    pub(super) async fn preview(&self, types: &[ResourceType]) -> Result<Preview> {
        let (cluster, namespace) = (&self.velero.cluster, &self.application.namespace);
        let selections: Vec<Selection> = self.groups.iter().map(|group| self.selection(group, types)).try_collect()?;
        let (everything, selected) = (Filter::default(), selections.iter().flat_map(|it| it.types.iter().copied()));
        let all = catalog::select(types, &everything)?.into_iter().chain(selected).unique_by(|of| of.name()).collect();
        let live = Selection { namespace, types: all, filter: &everything }.list_what_we_may(cluster).await?.objects;
        let has_claims = live.keys().any(|id| id.type_name == CLAIMS);
        let pods = if has_claims && live.keys().any(|id| id.type_name == PODS) {
            cluster.api::<Pod>(namespace).list(&ListParams::default()).await?.items
        } else {
            Vec::new()
        };

        let (mut preview, mut covered) = (Preview::default(), BTreeSet::new());
        let mut pvcs_held = Vec::new();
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
            pvcs_held.push(if names.contains(CLAIMS) { pvcs_of(&held, &pods) } else { BTreeSet::new() });
            covered.extend(held);
        }
        if has_claims {
            preview.volumes = self.plan_volumes(types, pvcs_held, &preview.copied, &pods).await?;
        }
        for backup in &preview.volumes.backups {
            if let Some(group) = preview.groups.iter_mut().find(|it| it.group == backup.group) {
                group.volumes += backup.pvcs.values().flatten().count();
            }
            covered.extend(live.keys().filter(|id| id.type_name == CLAIMS && backup.pvcs.contains_key(id.own_name())));
        }

        // What a controller or the cluster makes again is no loss.
        let is_made_again = |id: &ObjectId, it: &Incarnation| {
            it.has_controller || is_in_every_namespace(id) || id.type_name == "endpoints"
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

pub fn is_in_every_namespace(id: &ObjectId) -> bool {
    comes_with_a_namespace(id) || (id.type_name == "serviceaccounts" && id.own_name() == "default")
}

/// Of a group that takes their type. Velero adds those of its pods, whatever their labels.
fn pvcs_of(held: &BTreeSet<&ObjectId>, pods: &[Pod]) -> BTreeSet<String> {
    let selected = held.iter().filter(|id| id.type_name == CLAIMS).map(|id| id.own_name().to_owned());
    let pods = pods.iter().filter(|pod| held.contains(&ObjectId::of(PODS, &pod.metadata)));
    selected.chain(pods.flat_map(k8s::claims_of).cloned()).collect()
}

/// The claims whose data Velero would copy for a group that holds these objects.
fn copies(group: &CaptureGroup, held: &BTreeSet<&ObjectId>, pods: &[Pod]) -> impl Iterator<Item = String> {
    let by_file_system = pods
        .iter()
        .filter(|pod| !k8s::has_ended(pod) && held.contains(&ObjectId::of(PODS, &pod.metadata)))
        .flat_map(move |pod| {
            let is_copied = move |name: &str| match group.volumes.asks_for_files() {
                true => !lists(pod, OPT_OUT, name),
                false => lists(pod, OPT_IN, name),
            };
            let volumes =
                pod.spec.iter().flat_map(|spec| &spec.volumes).flatten().filter(move |volume| is_copied(&volume.name));
            volumes.filter_map(|volume| Some(volume.persistent_volume_claim.as_ref()?.claim_name.clone()))
        });
    let by_snapshot = held.iter().filter(|id| id.type_name == CLAIMS && group.volumes.asks_for_snapshots());
    by_file_system.chain(by_snapshot.map(|id| id.own_name().to_owned())).unique()
}
