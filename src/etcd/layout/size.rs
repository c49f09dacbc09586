//! Which members a restore starts and which it retires. `replicas` only says how many run now.
//!
//! A member that the initial cluster lists is restored, because on an empty volume it would found a second cluster with
//! the others. Any other member that has a PVC is retired: it loses the PVC, and the new cluster does not know it.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{Config, Layout, Sources, configs, data_mount, first_ordinal, member, unsupported};
use crate::etcd::datadir::Peer;
use crate::etcd::workload::Workload;
use crate::failure::{Result, some_of};

/// How many ordinals are searched for a member's name. An etcd cluster has seven members or fewer.
const SEARCHED: usize = 32;

impl Layout {
    /// `pvcs` are the names of all PVCs in the namespace.
    pub fn of(workload: &Workload, sources: &Sources, pvcs: &[String]) -> Result<Self> {
        let first = first_ordinal(workload);
        let config = |ordinal| Config::of(workload, sources, ordinal);
        let mut configs = configs(workload, sources)?;
        // KubeDB writes the initial cluster itself, for as many members as the Etcd asks for.
        if workload.kubedb.is_none() {
            let listed = positions(workload, sources, &initial_peers(&configs[0]), "its initial cluster")?;
            for index in configs.len()..listed.last().map_or(0, |last| last + 1) {
                configs.push(config(first + index)?);
            }
        }
        let mut layout = Self::of_members(workload, sources, &configs)?;

        let mount = data_mount(workload, &configs[0])?;
        let prefix = format!("{}-{}-", mount.name, workload.object.metadata.name.as_deref().unwrap_or_default());
        let ordinals = pvcs.iter().filter_map(|pvc| ordinal_in(pvc.strip_prefix(&prefix)?));
        for ordinal in ordinals.filter(|ordinal| !(first..first + configs.len()).contains(ordinal)).sorted() {
            layout.retired.push(member(&config(ordinal)?, mount)?);
        }
        Ok(layout)
    }

    /// Whether a request that was planned for this layout can go on with the one that is there now.
    pub fn covers(&self, now: &Self) -> bool {
        now.retired.iter().all(|member| self.retired.contains(member))
            && *self == Self { retired: self.retired.clone(), ..now.clone() }
    }
}

/// Checks the members that etcd itself lists.
pub fn check_membership(workload: &Workload, sources: &Sources, voters: &[Peer]) -> Result<()> {
    positions(workload, sources, voters, "its member list").map(drop)
}

fn ordinal_in(text: &str) -> Option<usize> {
    text.parse().ok().filter(|ordinal: &usize| ordinal.to_string() == text)
}

fn initial_peers(config: &Config) -> Vec<Peer> {
    // One that is known only once a pod runs lists nobody that we could name.
    let by_name = config.initial_cluster().unwrap_or_default().into_iter().into_group_map();
    by_name.into_iter().sorted().map(|(name, urls)| Peer { name, urls }).collect()
}

/// Which of the workload's pods these peers are, counted from its first.
///
/// Members that run elsewhere can be neither restored nor retired. A minority of them stops serving once the new cluster
/// has shut it out, but a majority would go on taking writes.
fn positions(workload: &Workload, sources: &Sources, peers: &[Peer], list: &str) -> Result<BTreeSet<usize>> {
    let first = first_ordinal(workload);
    let searched = first..first + SEARCHED.max(workload.replicas());
    let pods: Vec<Config> = searched.map(|ordinal| Config::of(workload, sources, ordinal)).try_collect()?;
    let position = |peer: &Peer| {
        let has_url = |url: &str| peer.urls.iter().any(|own| own == url.trim());
        let is_it = |pod: &Config| {
            pod.text("name") == peer.name || pod.text("initial-advertise-peer-urls").split(',').any(has_url)
        };
        pods.iter().position(is_it).ok_or_else(|| peer.name.clone())
    };
    let (own, outsiders): (BTreeSet<usize>, Vec<String>) = peers.iter().map(position).partition_result();
    // If none is recognised, the names come from somewhere that we cannot see.
    if !own.is_empty() && outsiders.len() > peers.len() / 2 {
        return Err(unsupported(
            format!("{list} has {}, which run elsewhere and would go on as a second cluster", some_of(outsiders)),
            &format!("Stop those members, and take them out of {list}."),
        ));
    }
    Ok(own)
}
