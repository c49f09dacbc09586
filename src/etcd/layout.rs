//! Where a workload's members keep their data, and how they find each other. Pure: it is read off the pod template.

mod config;
mod size;
mod sources;

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use http::Uri;
use itertools::Itertools;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, VolumeMount};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

pub use self::config::Config;
pub use self::size::check_membership;
pub use self::sources::Sources;
use super::datadir::{Paths, Peer};
use super::workload::{OWNER_STOPPED, Workload};
use crate::failure::{Failure, Reason, Result};
use crate::spec::parse_flag;

const DEFAULT_QUOTA: u64 = 2 << 30;

/// How to reach one member. It is all that a snapshot needs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub pod: String,
    pub port: u16,
    pub tls: bool,
    /// The name that its certificate is for, unless that is its address.
    pub host: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub contact: Contact,
    pub peer: Peer,
    pub claim: String,
    pub sub_path: Option<String>,
    /// Below the mount.
    pub paths: Paths,
}

/// The keys of the ConfigMap from which members learn what cluster to found or join.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterState {
    pub config_map: String,
    pub cluster_key: String,
    /// Absent where the template itself says `existing`.
    pub state_key: Option<String>,
    pub token_key: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Layout {
    pub members: Vec<Member>,
    /// Members that have a PVC, but no place in the restored cluster.
    #[serde(default)]
    pub retired: Vec<Member>,
    pub claim_template: String,
    pub mount_path: PathBuf,
    /// Absent if the initial cluster is fixed.
    pub cluster_state: Option<ClusterState>,
    pub quota: u64,
    pub is_bitnami: bool,
}

pub fn unsupported(why: impl std::fmt::Display, what_to_do: &str) -> Failure {
    Reason::UnsupportedLayout.refused(format!("this etcd's layout is not supported: {why}")).hint(what_to_do)
}

fn first_ordinal(workload: &Workload) -> usize {
    workload.spec.ordinals.as_ref().and_then(|ordinals| ordinals.start).unwrap_or(0) as usize
}

/// The settings of each member that should be running. A restore may start more: see [`Layout::of`].
pub fn configs(workload: &Workload, sources: &Sources) -> Result<Vec<Config>> {
    let first = first_ordinal(workload);
    let config = |index: usize| Config::of(workload, sources, first + index);
    let size = match &workload.kubedb {
        Some(etcd) => etcd.data["spec"]["replicas"].as_u64().unwrap_or(3) as usize,
        None => workload.replicas(),
    };
    (0..size.max(1)).map(config).collect()
}

impl Contact {
    pub fn of(config: &Config) -> Result<Self> {
        let urls = |flag| config.text(flag).split(',').filter_map(|url| url.trim().parse::<Uri>().ok()).collect_vec();
        let is_local = |url: &&Uri| matches!(url.host(), Some("localhost" | "127.0.0.1" | "[::1]") | None);
        let (listening, advertised) = (urls("listen-client-urls"), urls("advertise-client-urls"));
        let Some(url) = listening.iter().find(|url| !is_local(url)) else {
            return Err(unsupported("it listens for clients on no address of its pod", "Set --listen-client-urls."));
        };
        let hosts = advertised.iter().filter(|url| !is_local(url)).chain(&advertised).filter_map(Uri::host);
        Ok(Self {
            pod: config.pod.clone(),
            port: url.port_u16().unwrap_or(2379),
            tls: url.scheme_str() == Some("https"),
            host: hosts.map(str::to_owned).next().filter(|host| !host.contains(config::AT_RUN_TIME)),
        })
    }
}

impl Layout {
    fn of_members(workload: &Workload, sources: &Sources, configs: &[Config]) -> Result<Self> {
        refuse_hazards(workload, &configs[0])?;
        let mount = data_mount(workload, &configs[0])?;
        refuse_split_data(workload, &configs[0], mount)?;
        let members: Vec<Member> = configs.iter().map(|config| member(config, mount)).try_collect()?;
        let distinct =
            |of: fn(&Member) -> &String| members.iter().map(of).collect::<BTreeSet<_>>().len() == members.len();
        if !distinct(|member| &member.peer.name) || !distinct(|member| &member.peer.urls[0]) {
            let same = "its members do not each have a name and a peer URL of their own";
            return Err(unsupported(same, "Set --name and --initial-advertise-peer-urls from the pod's name."));
        }
        let cluster_state = cluster_state(&configs[0], sources);
        if workload.kubedb.is_some() && cluster_state.is_none() {
            let unknown = "its PetSet does not read ETCD_INITIAL_CLUSTER and its state from one ConfigMap";
            return Err(unsupported(unknown, "Use KubeDB's own EtcdOpsRequest for this version of KubeDB."));
        }
        let quota = configs[0].text("quota-backend-bytes").parse::<i64>().unwrap_or(0);
        Ok(Self {
            members,
            retired: Vec::new(),
            claim_template: mount.name.clone(),
            mount_path: mount.mount_path.clone().into(),
            cluster_state,
            // A negative quota turns it off.
            quota: if quota == 0 { DEFAULT_QUOTA } else { u64::try_from(quota).unwrap_or(u64::MAX) },
            is_bitnami: mount.mount_path.starts_with("/bitnami/"),
        })
    }

    /// The members, then the retired ones. A volume names its member by its index in this order.
    pub fn all(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().chain(&self.retired)
    }

    pub fn member(&self, index: usize) -> &Member {
        self.members.get(index).unwrap_or_else(|| &self.retired[index - self.members.len()])
    }

    pub fn contacts(&self) -> Vec<Contact> {
        self.all().map(|member| member.contact.clone()).collect()
    }

    pub fn peers(&self, count: usize) -> Vec<Peer> {
        self.members[..count].iter().map(|member| member.peer.clone()).collect()
    }

    /// `--initial-cluster` for the first `count` members.
    pub fn initial_cluster(&self, count: usize) -> String {
        self.peers(count).iter().flat_map(|peer| peer.urls.iter().map(|url| format!("{}={url}", peer.name))).join(",")
    }

    pub fn claim_template(&self, workload: &Workload) -> PersistentVolumeClaim {
        let mut templates = workload.spec.volume_claim_templates.iter().flatten();
        templates.find(|template| template.name_any() == self.claim_template).cloned().unwrap_or_default()
    }
}

fn refuse_hazards(workload: &Workload, config: &Config) -> Result<()> {
    let is_on = |value: &str| parse_flag(value) == Ok(true);
    if let Some(etcd) = &workload.kubedb {
        let spec = &etcd.data["spec"];
        if spec["storageType"].as_str().is_some_and(|kind| kind != "Durable") || spec["storage"].is_null() {
            return Err(unsupported(
                "the Etcd has no volumes to restore into",
                "Set its storageType to Durable, and its storage.",
            ));
        }
        if workload.object.data["spec"]["distributed"] == true {
            return Err(unsupported(
                "its PetSet is distributed over several clusters",
                "Use KubeDB's own EtcdOpsRequest.",
            ));
        }
    } else if let Some(owner) = workload.object.owner_references().iter().find(|owner| owner.controller == Some(true))
        && !workload.is_owner_stopped()
    {
        return Err(unsupported(
            format!(
                "the {} {} owns its StatefulSet, and would make it again in the middle of the restore",
                owner.kind, owner.name
            ),
            &format!("Scale that operator to zero, then annotate the StatefulSet with {OWNER_STOPPED}=true."),
        ));
    }
    if is_on(&config.text("disaster-recovery")) {
        let wipes = "with ETCD_DISASTER_RECOVERY, its entrypoint deletes the data whenever all members start at once";
        return Err(unsupported(wipes, "Turn the chart's disasterRecovery.enabled off for the restore."));
    }
    if is_on(&config.text("force-new-cluster")) {
        return Err(unsupported(
            "with --force-new-cluster, each member would found its own cluster",
            "Remove that flag.",
        ));
    }
    Ok(())
}

/// The mount that holds `path`.
pub fn mount_of<'a>(workload: &'a Workload, path: &Path) -> Option<&'a VolumeMount> {
    let mounts = workload.container.volume_mounts.iter().flatten();
    mounts.filter(|mount| path.starts_with(&mount.mount_path)).max_by_key(|mount| mount.mount_path.len())
}

fn data_mount<'a>(workload: &'a Workload, config: &Config) -> Result<&'a VolumeMount> {
    let data_dir = config.path("data-dir")?.unwrap_or_default();
    let mut templates = workload.spec.volume_claim_templates.iter().flatten();
    let is_claim = |mount: &&VolumeMount| templates.any(|template| template.name_any() == mount.name);
    mount_of(workload, &data_dir.join("member/snap")).filter(is_claim).ok_or_else(|| {
        let what_to_do =
            "A restore needs a volume of its own for each member: set --data-dir below such a volume's mount.";
        unsupported(
            format!("its data directory '{}' is not on a volume from volumeClaimTemplates", data_dir.display()),
            what_to_do,
        )
    })
}

/// A log on a mount of its own would outlast the restore, and be replayed onto the restored database.
fn refuse_split_data(workload: &Workload, config: &Config, mount: &VolumeMount) -> Result<()> {
    let default = config.path("data-dir")?.unwrap_or_default().join("member/wal");
    match mount_of(workload, &config.path("wal-dir")?.unwrap_or(default)).filter(|other| *other != mount) {
        Some(other) => Err(unsupported(
            format!("its write-ahead log is on the mount at {}, apart from its database", other.mount_path),
            &format!("Move it to the mount at {}.", mount.mount_path),
        )),
        None => Ok(()),
    }
}

fn member(config: &Config, mount: &VolumeMount) -> Result<Member> {
    let below_mount = |flag: &str| {
        let Some(path) = config.path(flag)? else { return Ok(None) };
        let below =
            path.strip_prefix(&mount.mount_path).ok().filter(|it| !it.components().contains(&Component::ParentDir));
        let apart =
            || unsupported(format!("its --{flag} is not on the volume at {}", mount.mount_path), "Move it there.");
        below.map(|below| Some(below.to_owned())).ok_or_else(apart)
    };
    let paths = Paths { data: below_mount("data-dir")?.unwrap_or_default(), wal: below_mount("wal-dir")? };
    if paths.wal.as_ref().is_some_and(|wal| paths.data.starts_with(wal)) {
        return Err(unsupported("its --wal-dir holds its data directory", "Give the log a folder of its own."));
    }

    let name = config.fixed("name")?.unwrap_or_else(|| "default".into());
    let urls = match config.fixed("initial-advertise-peer-urls")? {
        Some(urls) => urls.split(',').map(|url| url.trim().to_owned()).collect(),
        None => config
            .initial_cluster()?
            .into_iter()
            .filter(|(listed, _)| *listed == name)
            .map(|(_, url)| url)
            .collect_vec(),
    };
    let urls = if urls.is_empty() { vec!["http://localhost:2380".into()] } else { urls.into_iter().sorted().collect() };
    let sub_path = mount.sub_path_expr.as_ref().map(|expression| config.expand(expression)).or(mount.sub_path.clone());
    if sub_path.as_ref().is_some_and(|path| path.contains(config::AT_RUN_TIME)) {
        return Err(unsupported(
            "its volume's subPathExpr differs from one pod to the next",
            "Base it on the pod's name.",
        ));
    }
    let claim = format!("{}-{}", mount.name, config.pod);
    Ok(Member { contact: Contact::of(config)?, peer: Peer { name, urls }, claim, sub_path, paths })
}

/// Members can join one by one only if we can tell each what cluster it joins, and that the cluster exists.
fn cluster_state(config: &Config, sources: &Sources) -> Option<ClusterState> {
    let (config_map, cluster_key) = config.origin("initial-cluster").filter(|(name, _)| sources.is_mutable(name))?;
    let key_of = |flag| config.origin(flag).filter(|(name, _)| *name == config_map).map(|(_, key)| key);
    let state_key = key_of("initial-cluster-state").or_else(|| config.spare_key("initial-cluster-state", &config_map));
    let token_key = key_of("initial-cluster-token");
    let can_join = state_key.is_some() || config.text("initial-cluster-state") == "existing";
    can_join.then_some(ClusterState { config_map, cluster_key, state_key, token_key })
}

#[cfg(test)]
mod tests;
