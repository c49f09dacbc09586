//! What changes in the content of the types that come with Kubernetes.

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use serde_json::Value;

use super::{Copier, Why, metadata};
use crate::velero::catalog::pod_pointer;

pub const SCHEDULED: Why = "it would run on the original's schedule";
const EXPOSED: Why = "it would take a load balancer, an external IP or a node port";
const HOST_PORT: Why = "its pods would take the original's host ports or DNS names";
const SHARED_VOLUME: Why = "its pods would write to the original's files, on a node or a server";
const ADDRESS: Why = "it has an address in the original namespace, or a setting that names it";
const NAMES_NAMESPACE: Why = "it names the original namespace";
const SUBJECTS: Why = "its subjects name the original namespace";

/// The label by which selectors pick a namespace by name.
pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// The fields that a ClusterIP Service may not have, or with which it would still take traffic from outside.
const EXTERNAL_FIELDS: [&str; 7] = [
    "allocateLoadBalancerNodePorts",
    "externalIPs",
    "externalTrafficPolicy",
    "healthCheckNodePort",
    "loadBalancerClass",
    "loadBalancerIP",
    "loadBalancerSourceRanges",
];

pub fn can_be_suspended(type_name: &str) -> bool {
    ["cronjobs.batch", "cronworkflows.argoproj.io", "scheduledbackups.postgresql.cnpg.io"].contains(&type_name)
}

impl Copier {
    pub(super) fn isolate_content(&self, type_name: &str, content: &mut Value) -> Vec<Why> {
        let mut changes = Vec::new();
        let mut note = |why, is_changed: bool| changes.extend(is_changed.then_some(why));
        if can_be_suspended(type_name) {
            note(SCHEDULED, content.get_mut("spec").is_some_and(suspend));
        }
        if let Some(pod) = pod_pointer(type_name).and_then(|pointer| content.pointer_mut(pointer)) {
            note(HOST_PORT, free_host_ports(pod) | metadata::unpublish_template(pod));
            note(SHARED_VOLUME, protect_inline_volumes(pod));
            note(ADDRESS, self.map_addresses(pod.get_mut("spec")));
            note(NAMES_NAMESPACE, any(containers(pod), |container| self.map_namespace_settings(container)));
        }
        match type_name {
            "services" => {
                note(EXPOSED, content.get_mut("spec").is_some_and(make_internal));
                note(ADDRESS, self.map_addresses(content.pointer_mut("/spec/externalName")));
            }
            "configmaps" => {
                note(ADDRESS, any(values(content, "/data"), |value| self.map_addresses(Some(value))));
                note(ADDRESS, any(entries(content, "binaryData"), |(key, value)| self.map_encoded(key, value)));
                note(NAMES_NAMESPACE, any(entries(content, "data"), |(key, value)| self.map_setting(key, Some(value))));
            }
            "secrets" => note(ADDRESS, any(entries(content, "data"), |(key, value)| self.map_encoded(key, value))),
            "networkpolicies.networking.k8s.io" => note(NAMES_NAMESPACE, self.map_peers(content)),
            _ => {}
        }
        changes.dedup();
        changes
    }

    /// Velero maps only the subjects that are ServiceAccounts. OpenShift's own RoleBinding has two more lists.
    pub(super) fn map_subjects(&self, type_name: &str, binding: &mut Value) -> Option<Why> {
        if !type_name.starts_with("rolebindings.") {
            return None;
        }
        let mut is_changed = any(values(binding, "/subjects"), |subject| {
            self.map_name(subject.get_mut("namespace"))
                | subject.get_mut("name").is_some_and(|name| self.map_principal(name))
        });
        for list in ["/userNames", "/groupNames"] {
            is_changed |= any(values(binding, list), |name| self.map_principal(name));
        }
        is_changed.then_some(SUBJECTS)
    }

    fn map_principal(&self, name: &mut Value) -> bool {
        let mut parts: Vec<&str> = name.as_str().unwrap_or_default().split(':').collect();
        match &mut parts[..] {
            ["system", "serviceaccounts", namespace] | ["system", "serviceaccount", namespace, _]
                if *namespace == self.original =>
            {
                *namespace = &self.copy;
                *name = parts.join(":").into();
                true
            }
            _ => false,
        }
    }

    /// In every text but an image's name: pulling from the original's registry does it no harm.
    fn map_addresses(&self, value: Option<&mut Value>) -> bool {
        match value {
            Some(Value::String(text)) => self.with_addresses_mapped(text).map(|mapped| *text = mapped).is_some(),
            Some(Value::Array(items)) => any(items, |item| self.map_addresses(Some(item))),
            Some(Value::Object(fields)) => {
                any(fields, |(key, value)| key != "image" && self.map_addresses(Some(value)))
            }
            _ => false,
        }
    }

    fn map_encoded(&self, key: &str, value: &mut Value) -> bool {
        let text = value.as_str().and_then(|encoded| String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok());
        let mut text = Value::from(text);
        let is_changed = self.map_addresses(Some(&mut text)) | self.map_setting(key, Some(&mut text));
        if let Some(mapped) = text.as_str().filter(|_| is_changed) {
            *value = BASE64_STANDARD.encode(mapped).into();
        }
        is_changed
    }

    /// Where the name of a setting stands apart from its value, as for `WATCH_NAMESPACES` and `shop,other`.
    fn map_setting(&self, name: &str, value: Option<&mut Value>) -> bool {
        let is_about_namespaces = name == "-n" || name.to_lowercase().contains("namespace");
        let Some(Value::String(text)) = value.filter(|_| is_about_namespaces) else { return false };
        let map = |item: &str| {
            if item.trim() == self.original { item.replace(&self.original, &self.copy) } else { item.into() }
        };
        let mapped = text.split(',').map(map).join(",");
        std::mem::replace(text, mapped) != *text
    }

    fn map_namespace_settings(&self, container: &mut Value) -> bool {
        let mut is_changed = any(values(container, "/env"), |variable| {
            let name = variable["name"].as_str().unwrap_or_default().to_owned();
            self.map_setting(&name, variable.get_mut("value"))
        });
        let mut flag = String::new();
        for list in ["/command", "/args"] {
            for argument in values(container, list) {
                is_changed |= self.map_setting(&flag, Some(argument));
                flag =
                    argument.as_str().filter(|it| it.starts_with('-') && !it.contains('=')).unwrap_or_default().into();
            }
        }
        is_changed
    }

    /// A NetworkPolicy that names its own namespace would cut the copy off from itself, and open it to the original.
    fn map_peers(&self, value: &mut Value) -> bool {
        let Some(selector) = value.get_mut("namespaceSelector") else {
            return any(values(value, ""), |part| self.map_peers(part));
        };
        any([NAME_LABEL, "name"], |key| {
            let by_label = self.map_name(selector.get_mut("matchLabels").and_then(|labels| labels.get_mut(key)));
            let terms = values(selector, "/matchExpressions").into_iter().filter(|term| term["key"] == key);
            by_label | any(terms.flat_map(|term| values(term, "/values")), |name| self.map_name(Some(name)))
        })
    }
}

fn suspend(spec: &mut Value) -> bool {
    spec.as_object_mut().is_some_and(|spec| spec.insert("suspend".into(), true.into()) != Some(true.into()))
}

/// Velero, which writes every Service, clears the cluster IPs itself.
fn make_internal(spec: &mut Value) -> bool {
    let is_exposed = matches!(spec["type"].as_str(), Some("NodePort" | "LoadBalancer"));
    if is_exposed {
        spec["type"] = "ClusterIP".into();
    }
    is_exposed
        | any(EXTERNAL_FIELDS, |field| remove(spec, field))
        | any(values(spec, "/ports"), |port| remove(port, "nodePort"))
}

/// On the host's network, the API server would put them back.
fn free_host_ports(pod: &mut Value) -> bool {
    pod["spec"]["hostNetwork"] != true
        && any(containers(pod).flat_map(|container| values(container, "/ports")), |port| remove(port, "hostPort"))
}

/// A `hostPath`, `nfs` or like volume is the very one that the original's pods have, so the copy may only read it.
fn protect_inline_volumes(pod: &mut Value) -> bool {
    const OWN: [&str; 8] =
        ["configMap", "downwardAPI", "emptyDir", "ephemeral", "image", "persistentVolumeClaim", "projected", "secret"];
    let volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
    let shared = volumes.filter(|volume| OWN.iter().all(|source| volume.get(source).is_none()));
    let shared: Vec<Value> = shared.map(|volume| volume["name"].clone()).collect();
    any(containers(pod).flat_map(|container| values(container, "/volumeMounts")), |mount| {
        shared.contains(&mount["name"]) && std::mem::replace(&mut mount["readOnly"], true.into()) != true
    })
}

fn containers(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = pod.get_mut("spec").and_then(Value::as_object_mut).into_iter().flatten();
    fields.filter(|(key, _)| *key == "containers" || *key == "initContainers").flat_map(|(_, list)| values(list, ""))
}

/// The items of a list, or the values of a map.
fn values<'a>(value: &'a mut Value, pointer: &str) -> Vec<&'a mut Value> {
    match value.pointer_mut(pointer) {
        Some(Value::Array(items)) => items.iter_mut().collect(),
        Some(Value::Object(fields)) => fields.values_mut().collect(),
        _ => Vec::new(),
    }
}

fn entries<'a>(value: &'a mut Value, field: &str) -> impl Iterator<Item = (&'a String, &'a mut Value)> + use<'a> {
    value.get_mut(field).and_then(Value::as_object_mut).into_iter().flatten()
}

fn remove(value: &mut Value, key: &str) -> bool {
    value.as_object_mut().is_some_and(|fields| fields.remove(key).is_some())
}

/// Unlike `Iterator::any`, this goes on to change every item.
fn any<T>(items: impl IntoIterator<Item = T>, mut change: impl FnMut(T) -> bool) -> bool {
    items.into_iter().fold(false, |is_changed, item| change(item) | is_changed)
}
