//! The labels, annotations and finalizers by which controllers would take a copy for the original.

use std::collections::BTreeMap;

use kube::api::ObjectMeta;
use serde_json::Value;

use super::{Copier, Why};
use crate::velero::catalog::NAMESPACES;

const TRACKED: Why = "the original's GitOps tool would take it for its own";
const PUBLISHED: Why = "its annotations would publish it in the original's place";
const FINALIZERS: Why = "its finalizers would hold up the copy's deletion, or clean up after the original";
const RELEASE: Why = "it belongs to the copy's Helm release";
const NAMED: Why = "selectors would take it for the original namespace";
const INVENTORY: Why = "it lists the original's objects for a tool that prunes them";

/// The starts of the keys by which a deployment tool knows its objects, in any namespace.
const TRACKING: [&str; 14] = [
    "applyset.kubernetes.io/part-of",
    "argocd.argoproj.io/installation-id",
    "argocd.argoproj.io/instance",
    "argocd.argoproj.io/tracking-id",
    "config.k8s.io/owning-inventory",
    "configmanagement.gke.io/",
    "configsync.gke.io/",
    "helm.toolkit.fluxcd.io/name",
    "kapp.k14s.io/app",
    "kapp.k14s.io/association",
    "kapp.k14s.io/identity",
    "kustomize.toolkit.fluxcd.io/name",
    "objectset.rio.cattle.io/",
    "resourceset.fluxcd.controlplane.io/name",
];
/// Argo CD tracked by this label up to version 2. Charts set it too, and select by it.
const INSTANCE_LABEL: &str = "app.kubernetes.io/instance";

/// The starts of the annotations that ask for a DNS name, an address or a replica outside the namespace.
const PUBLISHING: [&str; 16] = [
    "cloud.google.com/neg",
    "consul.hashicorp.com/service-",
    "dns.alpha.kubernetes.io/",
    "dns.gardener.cloud/",
    "external-dns.",
    "getambassador.io/config",
    "kube-vip.io/",
    "kubed.appscode.com/sync",
    "lbipam.cilium.io/",
    "loadbalancer.openstack.org/",
    "metallb.",
    "reflector.v1.k8s.emberstack.com/reflection-",
    "replicator.v1.mittwald.de/replicate-to",
    "service.beta.kubernetes.io/",
    "service.kubernetes.io/load-balancer",
    "tailscale.com/",
];

/// The labels of the records from which kubectl, kpt, kapp and Helm 2 learn what to delete.
const INVENTORY_LABELS: [&str; 3] =
    ["applyset.kubernetes.io/id", "cli-utils.sigs.k8s.io/inventory-id", "kapp.k14s.io/is-app"];

type Pairs = Option<BTreeMap<String, String>>;

fn has_start(key: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| key.starts_with(start))
}

/// True if there were any.
fn remove(pairs: &mut Pairs, starts: &[&str]) -> bool {
    pairs.as_mut().is_some_and(|pairs| pairs.extract_if(.., |key, _| has_start(key, starts)).count() > 0)
}

pub fn inventory_danger(metadata: &ObjectMeta) -> Option<Why> {
    let mut labels = metadata.labels.iter().flatten();
    let is_inventory = |(key, value): (&String, &String)| {
        INVENTORY_LABELS.contains(&key.as_str()) || (key == "OWNER" && value == "TILLER")
    };
    labels.any(is_inventory).then_some(INVENTORY)
}

/// That annotation holds the whole of the original's form.
pub fn forget_last_applied(metadata: &mut ObjectMeta) {
    remove(&mut metadata.annotations, &["kubectl.kubernetes.io/last-applied-configuration"]);
}

/// Takes the publishing annotations out of a template of pods. True if there were any.
pub fn unpublish_template(template: &mut Value) -> bool {
    template.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut).is_some_and(|annotations| {
        let count = annotations.len();
        annotations.retain(|key, _| !has_start(key, &PUBLISHING));
        annotations.len() < count
    })
}

fn untrack(metadata: &mut ObjectMeta) -> bool {
    let mut managers = metadata.managed_fields.iter().flatten().filter_map(|entry| entry.manager.as_deref());
    let mut keys = metadata.annotations.iter().chain(&metadata.labels).flat_map(BTreeMap::keys);
    let is_tracked_by_instance = managers.any(|manager| manager.starts_with("argocd"))
        && !keys.any(|key| key == "argocd.argoproj.io/tracking-id" || key == "argocd.argoproj.io/instance");
    // A controller finds what it owns by its labels, and no tool prunes what a controller owns.
    let is_owned = metadata.owner_references.iter().flatten().any(|owner| owner.controller == Some(true));
    let by_instance = is_tracked_by_instance && !is_owned && remove(&mut metadata.labels, &[INSTANCE_LABEL]);
    let by_label = !is_owned && remove(&mut metadata.labels, &TRACKING);
    by_instance | by_label | remove(&mut metadata.annotations, &TRACKING)
}

/// A controller that looks after the copy adds its finalizer again. One that does not would never remove it.
fn drop_finalizers(metadata: &mut ObjectMeta) -> bool {
    let is_foreign = |finalizer: &mut String| !has_start(finalizer, &["kubernetes.io/", "batch.kubernetes.io/"]);
    metadata.finalizers.as_mut().is_some_and(|finalizers| finalizers.extract_if(.., is_foreign).count() > 0)
}

impl Copier {
    pub(super) fn isolate_metadata(&self, type_name: &str, metadata: &mut ObjectMeta) -> Vec<Why> {
        let changes = [
            (TRACKED, untrack(metadata)),
            (PUBLISHED, remove(&mut metadata.annotations, &PUBLISHING)),
            (FINALIZERS, drop_finalizers(metadata)),
            (NAMED, type_name == NAMESPACES && self.map_entry(&mut metadata.labels, "name")),
        ];
        changes.into_iter().filter_map(|(why, is_changed)| is_changed.then_some(why)).collect()
    }

    pub(super) fn map_release_annotation(&self, metadata: &mut ObjectMeta) -> Option<Why> {
        self.map_entry(&mut metadata.annotations, "meta.helm.sh/release-namespace").then_some(RELEASE)
    }

    fn map_entry(&self, pairs: &mut Pairs, key: &str) -> bool {
        let value = pairs.as_mut().and_then(|pairs| pairs.get_mut(key));
        value.filter(|value| **value == self.original).map(|value| value.clone_from(&self.copy)).is_some()
    }
}
