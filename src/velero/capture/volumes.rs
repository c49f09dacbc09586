//! The PVCs that no group has been told to copy: how each is copied, in a Backup of volumes, or why it cannot be.
//!
//! Those Backups stand beside the groups' own, so it does not matter which groups a PVC and its pod fall into.

mod abilities;
mod backup;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use self::abilities::Abilities;
use crate::history::VolumeContents;
use crate::k8s;
use crate::spec::Volumes;
use crate::velero::item::HOLDS_DATA;

pub const OPT_IN: &str = "backup.velero.io/backup-volumes";
pub const OPT_OUT: &str = "backup.velero.io/backup-volumes-excludes";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VolumePlan {
    pub backups: Vec<VolumeBackup>,
    /// By PVC.
    pub uncopied: BTreeMap<String, Lack>,
    /// Of each bound PVC whose data the set is to hold.
    #[serde(default)]
    pub contents: BTreeMap<String, VolumeContents>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeBackup {
    pub group: String,
    /// The number of entries of the order before it.
    pub at: usize,
    /// A PVC with no method is here only because no group holds the object.
    pub pvcs: BTreeMap<String, Option<Method>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    Files,
    Snapshot,
    MovedSnapshot,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lack {
    pub group: String,
    pub why: String,
}

/// A place in the order where PVCs can be copied: after a group that holds them, or at a Recipe's volume group.
#[derive(Default)]
struct Place {
    group: String,
    at: usize,
    settings: Volumes,
    pvcs: BTreeSet<String>,
    holds_objects: bool,
    /// The pods that a hook will have stopped by then.
    stopped: BTreeSet<String>,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Copy(Method),
    /// The user has said that it is not to be copied.
    Declined,
    /// With the cause, and what would fix it.
    Impossible(String),
}

/// `copied` has the PVCs that a group copies itself. Also gives those that the user has declined to have copied.
fn plan(
    places: &[Place],
    pvcs: &[&PersistentVolumeClaim],
    pods: &[Pod],
    copied: &BTreeMap<String, String>,
    can: &Abilities,
) -> (VolumePlan, Vec<String>) {
    let mut plan = VolumePlan::default();
    let mut declined = Vec::new();
    let mut contents: BTreeMap<usize, BTreeMap<String, Option<Method>>> = BTreeMap::new();
    for pvc in pvcs {
        let name = pvc.name_any();
        let homes = places.iter().enumerate().filter(|(_, place)| place.pvcs.contains(&name)).collect_vec();
        if let Some((first, _)) = homes.first().filter(|_| homes.iter().all(|(_, place)| !place.holds_objects)) {
            contents.entry(*first).or_default().insert(name.clone(), None);
        }
        let verdicts = homes.iter().map(|(index, place)| (*index, judge(pvc, place, pods, can)));
        let needs_copy = k8s::is_bound(pvc) && !copied.contains_key(&name);
        let best = verdicts.filter(|_| needs_copy).min_by_key(|(_, verdict)| match verdict {
            Verdict::Copy(_) => 0,
            Verdict::Impossible(_) => 1,
            Verdict::Declined => 2,
        });
        if k8s::is_bound(pvc) && !matches!(best, Some((_, Verdict::Declined))) {
            plan.contents.insert(name.clone(), contents_of(pvc));
        }
        match best {
            Some((index, Verdict::Copy(method))) => _ = contents.entry(index).or_default().insert(name, Some(method)),
            Some((index, Verdict::Impossible(why))) => {
                plan.uncopied.insert(name, Lack { group: places[index].group.clone(), why });
            }
            Some((_, Verdict::Declined)) => declined.push(name),
            None => {}
        }
    }
    let backup =
        |(index, pvcs): (usize, _)| VolumeBackup { group: places[index].group.clone(), at: places[index].at, pvcs };
    plan.backups = contents.into_iter().map(backup).collect();
    (plan, declined)
}

fn contents_of(pvc: &PersistentVolumeClaim) -> VolumeContents {
    VolumeContents {
        volume: pvc.spec.as_ref().and_then(|spec| spec.volume_name.clone()).unwrap_or_default(),
        is_recovered: pvc.annotations().get(HOLDS_DATA) == Some(&k8s::uid_of(pvc)),
        has_data: true,
        bytes: None,
    }
}

/// A snapshot comes first, because it is of one instant and needs no pod.
fn judge(pvc: &PersistentVolumeClaim, place: &Place, pods: &[Pod], can: &Abilities) -> Verdict {
    let settings = &place.settings;
    let no_snapshot = match settings.snapshot_volumes {
        Some(false) => Some("the group has snapshotVolumes: false".to_owned()),
        _ => can.obstacle_to_snapshot(pvc),
    };
    let Some(no_snapshot) = no_snapshot else {
        let moves = can.has_node_agent() && settings.snapshot_move_data != Some(false);
        return Verdict::Copy(if moves { Method::MovedSnapshot } else { Method::Snapshot });
    };

    let name = pvc.name_any();
    let users = pods.iter().filter(|pod| !k8s::has_ended(pod)).filter_map(|pod| Some((pod, volume_of(pod, &name)?)));
    let (opted_out, users): (Vec<_>, Vec<_>) = users.partition(|(pod, volume)| lists(pod, OPT_OUT, volume));
    let rules_out_files = settings.default_volumes_to_fs_backup == Some(false);
    if (users.is_empty() && !opted_out.is_empty()) || (rules_out_files && settings.snapshot_volumes == Some(false)) {
        return Verdict::Declined;
    }
    let running = users.into_iter().filter(|(pod, volume)| is_mounted(pod, volume)).map(|(pod, _)| pod);
    let (stopped, running): (Vec<_>, Vec<_>) = running.partition(|pod| place.stopped.contains(&pod.name_any()));
    let no_files = if rules_out_files {
        Some("the group has defaultVolumesToFsBackup: false".to_owned())
    } else if running.is_empty() && !stopped.is_empty() {
        Some("a hook scales down the pod that they would be read through".to_owned())
    } else if !running.is_empty() && running.iter().all(|pod| is_excluded(pod)) {
        Some(format!("its pod has the label {}", k8s::EXCLUDE_FROM_BACKUP))
    } else {
        can.obstacle_to_files(pvc, &running)
    };
    match no_files {
        None => Verdict::Copy(Method::Files),
        Some(no_files) => Verdict::Impossible(format!("no snapshot, as {no_snapshot}; no files, as {no_files}")),
    }
}

fn is_excluded(pod: &Pod) -> bool {
    pod.labels().get(k8s::EXCLUDE_FROM_BACKUP).is_some_and(|value| value == "true")
}

/// The name that the pod has for the PVC.
fn volume_of<'a>(pod: &'a Pod, pvc: &str) -> Option<&'a str> {
    let mut volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
    let volume = volumes.find(|it| it.persistent_volume_claim.as_ref().is_some_and(|source| source.claim_name == pvc));
    volume.map(|volume| volume.name.as_str())
}

/// Velero reads a volume's files only while a container of a running pod mounts it.
fn is_mounted(pod: &Pod, volume: &str) -> bool {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let is_running = k8s::pod_phase(pod) == "Running" && pod.metadata.deletion_timestamp.is_none();
    is_running && containers.flat_map(|it| &it.volume_mounts).flatten().any(|mount| mount.name == volume)
}

/// Whether one of Velero's annotations on the pod names the volume.
pub fn lists(pod: &Pod, annotation: &str, volume: &str) -> bool {
    pod.annotations().get(annotation).is_some_and(|names| names.split(',').any(|name| name == volume))
}

#[cfg(test)]
mod tests;
