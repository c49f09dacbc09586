//! Which objects are left out of a copy: by their type where we know it, and by what they say where we do not.

use std::sync::LazyLock;

use kube::api::DynamicObject;
use serde_json::Value;
use wildmatch::WildMatch;

use super::built_in::{NAME_LABEL, SCHEDULED, can_be_suspended};
use super::{Copier, Why};

const DEPLOYS: Why = "it deploys or prunes, and would do so to the original";
const HOST_NAMES: Why = "it would take the original's host names or load balancer";
const BACKENDS: Why = "it lists the addresses of the original's backends";
const OUTSIDE: Why = "it manages something outside the namespace, which the original manages too";
const NAMES_NAMESPACE: Why = "its spec names the original namespace";

/// Globs over `plural.group`. A suspended GitOps object would keep its finalizer, and be one command from pruning.
const DANGEROUS_TYPES: [(Why, &str); 5] = [
    (
        DEPLOYS,
        "*.fluxcd.io *.fluxcd.controlplane.io applications.argoproj.io applicationsets.argoproj.io \
         *.kargo.akuity.io *.fleet.cattle.io *.helm.cattle.io apps.kappctrl.k14s.io *.packaging.carvel.dev \
         *.configsync.gke.io resourcegroups.kpt.dev *.apps.open-cluster-management.io *.operators.coreos.com \
         *runs.tekton.dev",
    ),
    (
        HOST_NAMES,
        "ingresses.networking.k8s.io *routes.gateway.networking.* gateways.* *listenersets.gateway.networking.* \
         routes.route.openshift.io ingressroute*.traefik.* httpproxies.projectcontour.io *.getambassador.io \
         *ingresses.configuration.konghq.com apisixroutes.* *.k8s.nginx.org domainmappings.serving.knative.dev \
         dnsendpoints.* targetgroupbindings.* serviceexports.* certificaterequests.* *.acme.cert-manager.io",
    ),
    (SCHEDULED, "scaledjobs.keda.sh eventsources.argoproj.io sensors.argoproj.io *.k8up.io backupconfigurations.*"),
    (BACKENDS, "endpoints endpointslices.discovery.k8s.io workloadentries.networking.istio.io"),
    (
        OUTSIDE,
        "*.crossplane.io *.upbound.io *.services.k8s.aws *.cnrm.cloud.google.com *.azure.com *.terraform.io \
         stacks.pulumi.com *.cluster.x-k8s.io pushsecrets.external-secrets.io *.ramendr.openshift.io \
         *.volsync.backube *.replication.storage.openshift.io objectbucketclaims.objectbucket.io",
    ),
];

/// The groups with a dot in their name that Kubernetes serves itself, and OpenShift's view of RBAC.
const BUILT_IN_GROUPS: [&str; 6] = [
    "authorization.openshift.io",
    "coordination.k8s.io",
    "discovery.k8s.io",
    "networking.k8s.io",
    "rbac.authorization.k8s.io",
    "resource.k8s.io",
];

/// Fields that hold a DNS name which the object answers to, if they are at the top of its spec or under an ingress.
const HOST_FIELDS: [&str; 9] =
    ["commonName", "dnsNames", "domain", "domains", "fqdn", "host", "hostname", "hostnames", "hosts"];
const ADDRESS_FIELDS: [&str; 3] = ["externalIPs", "loadBalancerIP", "nodePort"];
const SCHEDULE_FIELDS: [&str; 5] = ["cron", "cronSchedule", "cronSpec", "schedule", "schedules"];

/// Applications are often named like their namespace. In these fields that name cannot mean the namespace.
const LABEL_FIELDS: [&str; 6] = ["labels", "matchExpressions", "matchLabels", "nodeSelector", "podLabels", "selector"];
const NAME_FIELDS: [&str; 9] = [
    "claimName",
    "ingressClassName",
    "priorityClassName",
    "schedulerName",
    "secretName",
    "serviceAccount",
    "serviceAccountName",
    "storageClass",
    "storageClassName",
];

pub fn is_custom(type_name: &str) -> bool {
    type_name.split_once('.').is_some_and(|(_, group)| group.contains('.') && !BUILT_IN_GROUPS.contains(&group))
}

pub fn danger_of_type(type_name: &str) -> Option<Why> {
    static GLOBS: LazyLock<Vec<(Why, WildMatch)>> = LazyLock::new(|| {
        let globs_of = |(why, globs): (Why, &'static str)| globs.split(' ').map(move |it| (why, WildMatch::new(it)));
        DANGEROUS_TYPES.into_iter().flat_map(globs_of).collect()
    });
    GLOBS.iter().find(|(_, glob)| glob.matches(type_name)).map(|(why, _)| *why)
}

impl Copier {
    /// Some custom types have no `spec`, so every field counts but `status`.
    pub(super) fn custom_danger(&self, type_name: &str, object: &DynamicObject) -> Option<Why> {
        let mut found = None;
        for (key, value) in object.data.as_object().into_iter().flatten().filter(|(key, _)| *key != "status") {
            each_leaf(&mut vec![key], value, &mut |path, value| {
                found = found.or_else(|| self.danger_of_field(type_name, path, value));
            });
        }
        found
    }

    fn danger_of_field(&self, type_name: &str, path: &[&str], value: &Value) -> Option<Why> {
        let text = value.as_str().unwrap_or_default();
        let is_set = !text.is_empty() || value.as_u64().is_some_and(|number| number > 0);
        let top = if let ["spec", top, ..] = path { *top } else { "" };
        if self.names_original(path, text) {
            Some(NAMES_NAMESPACE)
        } else if is_set && takes_address(path, text) {
            Some(HOST_NAMES)
        } else if is_set && SCHEDULE_FIELDS.contains(&top) && !can_be_suspended(type_name) {
            Some(SCHEDULED)
        } else {
            // A Crossplane claim is of a type that its user has named.
            ["compositionRef", "crossplane"].contains(&top).then_some(OUTSIDE)
        }
    }

    fn names_original(&self, path: &[&str], text: &str) -> bool {
        let is_of_namespaces = path.iter().any(|key| key.to_lowercase().contains("namespace") || *key == NAME_LABEL);
        let is_other_name = match path {
            [.., parent, "name"] if parent.ends_with("Ref") || parent.ends_with("ontainers") => text == self.original,
            [.., "image"] => true,
            [.., last] if NAME_FIELDS.contains(last) => text == self.original,
            _ => path.iter().any(|key| LABEL_FIELDS.contains(key)),
        };
        if is_of_namespaces {
            self.is_mentioned_in(text) || path.contains(&self.original.as_str())
        } else {
            self.is_mentioned_in(text) && !is_other_name
        }
    }
}

fn takes_address(path: &[&str], text: &str) -> bool {
    let [parents @ .., last] = path else { return false };
    let is_entrance = |key: &&str| {
        ["ingress", "route", "virtualhost", "hostname"].iter().any(|word| key.to_lowercase().contains(word))
    };
    // A mesh's own names have no dot, or end in a Service's domain.
    let is_public = text.contains(['.', '*']) && !text.contains(".svc");
    // Under a route's `destination`, a host is one that the object sends to.
    let is_its_own = parents == ["spec"] || (parents.iter().any(is_entrance) && !parents.contains(&"destination"));
    ADDRESS_FIELDS.contains(last)
        || last.starts_with("external-dns.")
        || (HOST_FIELDS.contains(last) && is_public && is_its_own)
}

/// Shows `visit` each plain value with the keys that lead to it.
fn each_leaf<'a>(path: &mut Vec<&'a str>, value: &'a Value, visit: &mut impl FnMut(&[&str], &Value)) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| each_leaf(path, item, visit)),
        Value::Object(fields) if !fields.is_empty() => {
            // `{kind: Namespace, name: shop}` and `{name: WATCH_NAMESPACE, value: shop}` say by one field what another is.
            let context = ["kind", "key", "name"].map(|key| value[key].as_str());
            let context =
                context.into_iter().flatten().find(|it| it.to_lowercase().contains("namespace") || *it == NAME_LABEL);
            let depth = path.len();
            for (key, field) in fields {
                path.extend(context.into_iter().chain([key.as_str()]));
                each_leaf(path, field, visit);
                path.truncate(depth);
            }
        }
        _ => visit(path, value),
    }
}
