use itertools::Itertools;
use serde_json::json;

use super::*;
use crate::velero::item::{self, Patch};
use crate::yaml;

fn copier(isolates: bool) -> Copier {
    let types = [
        ("", "ConfigMap", "configmaps", true),
        ("", "Namespace", "namespaces", false),
        ("", "Service", "services", true),
        ("apps", "Deployment", "deployments", true),
        ("batch", "Job", "jobs", true),
        ("networking.k8s.io", "Ingress", "ingresses", true),
        ("rbac.authorization.k8s.io", "ClusterRoleBinding", "clusterrolebindings", false),
        ("rbac.authorization.k8s.io", "Role", "roles", true),
    ];
    let of = |(group, kind, plural, namespaced): (&str, &str, &str, bool)| ResourceType {
        group: group.into(),
        kind: kind.into(),
        plural: plural.into(),
        namespaced,
        ..ResourceType::default()
    };
    Copier::new("shop", "shop-drill", isolates, types.map(of).into()).with_services(["db".into()].into())
}

fn object(yaml: &str) -> DynamicObject {
    let mut object = yaml::documents(&format!("{{{yaml}}}")).unwrap().remove(0);
    object["metadata"]["name"] = "a".into();
    serde_json::from_value(object).unwrap()
}

fn item(type_name: &str, stored: DynamicObject) -> Item {
    copier(true).item(ObjectId::new(type_name, Some("shop"), "a"), stored, 0)
}

/// Each is a type, a stored object, and the copy's.
const CHANGED: &[(&str, &str, &str)] = &[
    (
        "services",
        "metadata: {finalizers: [service.kubernetes.io/load-balancer-cleanup], annotations: {note: kept,
           external-dns.alpha.kubernetes.io/hostname: shop.example.com, metallb.io/loadBalancerIPs: 192.0.2.1,
           kubectl.kubernetes.io/last-applied-configuration: '{}'}},
         spec: {type: LoadBalancer, loadBalancerIP: 192.0.2.1, loadBalancerClass: a, externalTrafficPolicy: Local,
           healthCheckNodePort: 30001, allocateLoadBalancerNodePorts: true, ports: [{port: 80, nodePort: 30080}]}",
        "metadata: {finalizers: [], annotations: {note: kept}}, spec: {type: ClusterIP, ports: [{port: 80}]}",
    ),
    (
        "services",
        "spec: {type: ClusterIP, externalIPs: [192.0.2.1], externalTrafficPolicy: Cluster}",
        "spec: {type: ClusterIP}",
    ),
    (
        "services",
        "spec: {type: ExternalName, externalName: db.shop.svc.cluster.local}",
        "spec: {type: ExternalName, externalName: db.shop-drill.svc.cluster.local}",
    ),
    ("services", "spec: {type: ExternalName, externalName: db.shop}", "spec: {type: ExternalName, externalName: db.shop-drill}"),
    (
        "configmaps",
        "data: {a: 'host=db.shop port=1, db.shop,db-0.db.shop', b: 'db.shop.example.com my-db.shop db.shop-2 web.shop',
           c: 'kubectl -n shop get; kubectl -n shop-2 get', d: 'namespace: shop', WATCH_NAMESPACE: shop, TITLE: shop}",
        "data: {a: 'host=db.shop-drill port=1, db.shop-drill,db-0.db.shop-drill', b: 'db.shop.example.com my-db.shop db.shop-2 web.shop',
           c: 'kubectl -n shop-drill get; kubectl -n shop-2 get', d: 'namespace: shop-drill', WATCH_NAMESPACE: shop-drill, TITLE: shop}",
    ),
    (
        "pods",
        "spec: {volumes: [{name: a, nfs: {}}, {name: b, emptyDir: {}}], containers: [{volumeMounts: [{name: a}, {name: b}]}]}",
        "spec: {volumes: [{name: a, nfs: {}}, {name: b, emptyDir: {}}], containers: [{volumeMounts: [{name: a, readOnly: true}, {name: b}]}]}",
    ),
    ("configmaps", "binaryData: {a: ZGIuc2hvcC5zdmM=}", "binaryData: {a: ZGIuc2hvcC1kcmlsbC5zdmM=}"),
    (
        "pods",
        "spec: {containers: [{args: [--namespace, shop, -n, shop, --name, shop], env: [{name: NAMESPACES, value: 'a, shop,shop-2'}]}]}",
        "spec: {containers: [{args: [--namespace, shop-drill, -n, shop-drill, --name, shop], env: [{name: NAMESPACES, value: 'a, shop-drill,shop-2'}]}]}",
    ),
    ("cronjobs.batch", "spec: {schedule: '@daily', suspend: false}", "spec: {schedule: '@daily', suspend: true}"),
    ("cronworkflows.argoproj.io", "spec: {schedules: ['@daily']}", "spec: {schedules: ['@daily'], suspend: true}"),
    (
        "rolebindings.rbac.authorization.k8s.io",
        "subjects: [{name: a, namespace: shop}, {name: a, namespace: shop-2}, {name: 'system:serviceaccounts:shop'},
           {name: 'system:serviceaccount:shop:shop'}, {name: 'system:serviceaccounts:shop-2'}, {name: shop}]",
        "subjects: [{name: a, namespace: shop-drill}, {name: a, namespace: shop-2},
           {name: 'system:serviceaccounts:shop-drill'}, {name: 'system:serviceaccount:shop-drill:shop'},
           {name: 'system:serviceaccounts:shop-2'}, {name: shop}]",
    ),
    (
        "rolebindings.authorization.openshift.io",
        "groupNames: ['system:serviceaccounts:shop']",
        "groupNames: ['system:serviceaccounts:shop-drill']",
    ),
    (
        "statefulsets.apps",
        "spec: {template: {spec: {containers: [{image: 'registry.shop.svc:5000/db', ports: [{containerPort: 1, hostPort: 1}],
           args: [--leader-election-namespace=shop, --name=shop], env: [{name: WATCH_NAMESPACE, value: shop},
           {name: DATABASE, value: shop}, {name: PEERS, value: 'a=http://a.db.shop.svc:1,b=http://b.db.shop:1'}]}]}}}",
        "spec: {template: {spec: {containers: [{image: 'registry.shop.svc:5000/db', ports: [{containerPort: 1}],
           args: [--leader-election-namespace=shop-drill, --name=shop], env: [{name: WATCH_NAMESPACE, value: shop-drill},
           {name: DATABASE, value: shop}, {name: PEERS, value: 'a=http://a.db.shop-drill.svc:1,b=http://b.db.shop-drill:1'}]}]}}}",
    ),
    (
        "configmaps",
        "data: {a: 'proxy_pass http://api.shop/; resolver shop.svc.cluster.local', b: db.my-shop.svc, c: www.example.shop}",
        "data: {a: 'proxy_pass http://api.shop-drill/; resolver shop-drill.svc.cluster.local', b: db.my-shop.svc, c: www.example.shop}",
    ),
    // From `db.shop.svc` to `db.shop-drill.svc`, beside bytes that are no text.
    ("secrets", "data: {a: ZGIuc2hvcC5zdmM=, b: /w==}", "data: {a: ZGIuc2hvcC1kcmlsbC5zdmM=, b: /w==}"),
    (
        "secrets",
        "metadata: {annotations: {replicator.v1.mittwald.de/replicate-to: '.*', meta.helm.sh/release-name: shop,
           meta.helm.sh/release-namespace: shop}}",
        "metadata: {annotations: {meta.helm.sh/release-name: shop, meta.helm.sh/release-namespace: shop-drill}}",
    ),
    (
        "networkpolicies.networking.k8s.io",
        "spec: {egress: [{to: [{podSelector: {matchLabels: {name: shop}}, namespaceSelector: {matchExpressions:
           [{key: kubernetes.io/metadata.name, values: [shop, dns]}]}}, {namespaceSelector: {matchLabels: {name: shop}}}]}]}",
        "spec: {egress: [{to: [{podSelector: {matchLabels: {name: shop}}, namespaceSelector: {matchExpressions:
           [{key: kubernetes.io/metadata.name, values: [shop-drill, dns]}]}}, {namespaceSelector: {matchLabels: {name: shop-drill}}}]}]}",
    ),
    (
        "namespaces",
        "metadata: {labels: {name: shop, team: shop, kustomize.toolkit.fluxcd.io/name: apps, kustomize.toolkit.fluxcd.io/namespace: flux}}",
        "metadata: {labels: {name: shop-drill, team: shop}}",
    ),
    (
        "configmaps",
        "metadata: {managedFields: [{manager: argocd-controller}], labels: {app.kubernetes.io/instance: shop}}",
        "metadata: {managedFields: [{manager: argocd-controller}], labels: {}}",
    ),
    (
        "configmaps",
        "metadata: {managedFields: [{manager: argocd-controller}], labels: {app.kubernetes.io/instance: shop},
           annotations: {argocd.argoproj.io/tracking-id: 'shop:/ConfigMap:shop/a'}}",
        "metadata: {managedFields: [{manager: argocd-controller}], labels: {app.kubernetes.io/instance: shop}, annotations: {}}",
    ),
];

/// The types that are left out whatever they say.
const LEFT_OUT_TYPES: &str = "kustomizations.kustomize.toolkit.fluxcd.io helmreleases.helm.toolkit.fluxcd.io \
    imageupdateautomations.image.toolkit.fluxcd.io alerts.notification.toolkit.fluxcd.io applications.argoproj.io \
    applicationsets.argoproj.io ingresses.networking.k8s.io httproutes.gateway.networking.k8s.io \
    gateways.gateway.networking.k8s.io gateways.networking.istio.io routes.route.openshift.io ingressroutes.traefik.io \
    dnsendpoints.externaldns.k8s.io targetgroupbindings.elbv2.k8s.aws orders.acme.cert-manager.io endpoints \
    endpointslices.discovery.k8s.io buckets.s3.services.k8s.aws volumereplicationgroups.ramendr.openshift.io";

const LEFT_OUT_CUSTOM: &[&str] = &[
    "spec: {target: shop}",
    "spec: {namespaceSelector: {matchNames: [other, shop]}}",
    "spec: {namespaceSelector: {matchLabels: {team: shop}}}",
    "spec: {selector: {matchLabels: {kubernetes.io/metadata.name: shop}}}",
    "spec: {selector: {matchExpressions: [{key: kubernetes.io/metadata.name, values: [shop]}]}}",
    "spec: {targetRef: {kind: Namespace, name: shop}}",
    "spec: {secretRef: {name: a, namespace: shop}}",
    "spec: {secretName: a, source: shop/a}",
    "spec: {secretName: shop/a}",
    "spec: {watch: 'other, shop'}",
    "spec: {namespaceMapping: {shop: other}}",
    "spec: {url: 'https://db.shop.svc.cluster.local:5432/a'}",
    "spec: {http: [{route: [{destination: {host: reviews.shop}}]}]}",
    "spec: {rules: [{expr: 'up{namespace=\"shop\"} == 0'}]}",
    "spec: {script: 'kubectl delete pods -n shop --all'}",
    "spec: {principals: [cluster.local/ns/shop/sa/web]}",
    "rules: [{namespace: shop}]",
    "spec: {dnsNames: [www.example.com], secretName: tls}",
    "spec: {hosts: ['*'], gateways: [public]}",
    "spec: {ingress: {spec: {rules: [{host: grafana.example.com}]}}}",
    "spec: {service: {ports: [{nodePort: 30080}]}}",
    "spec: {service: {annotations: {external-dns.alpha.kubernetes.io/hostname: a.example.com}}}",
    "spec: {schedule: '0 3 * * *'}",
    "spec: {compositionRef: {name: postgres}}",
    "metadata: {labels: {cli-utils.sigs.k8s.io/inventory-id: a}}",
];

const KEPT: &[(&str, &str)] = &[
    ("services", "spec: {type: ClusterIP, clusterIP: None, selector: {app: shop}, ports: [{port: 80}]}"),
    ("services", "spec: {type: ExternalName, externalName: db.example.com}"),
    ("cronjobs.batch", "spec: {suspend: true}"),
    ("configmaps", "metadata: {labels: {app.kubernetes.io/instance: shop, owner: helm}}, data: {title: shop}"),
    ("persistentvolumeclaims", "metadata: {finalizers: [kubernetes.io/pvc-protection]}"),
    ("pods", "spec: {hostNetwork: true, containers: [{ports: [{containerPort: 1, hostPort: 1}]}]}"),
    ("horizontalpodautoscalers.autoscaling", "spec: {scaleTargetRef: {name: shop}}"),
    ("rollouts.argoproj.io", "spec: {template: {spec: {containers: [{name: shop, image: 'shop/web:1'}]}}}"),
    ("servicemonitors.monitoring.coreos.com", "spec: {selector: {matchLabels: {app: shop}}}"),
    ("prometheuses.monitoring.coreos.com", "spec: {serviceAccountName: shop, alerting: [{namespace: shop-2}]}"),
    ("certificates.cert-manager.io", "spec: {isCA: true, commonName: root, issuerRef: {name: shop}}"),
    ("virtualservices.networking.istio.io", "spec: {hosts: [web], http: [{route: [{destination: {host: a.b}}]}]}"),
    ("gadgets.example.com", "spec: {mail: {host: smtp.example.com}, title: workshop, nodePort: 0}, status: {in: shop}"),
];

#[test]
fn an_object_is_changed_only_in_what_would_reach_the_original() {
    for (type_name, stored, copied) in CHANGED {
        let mut prepared = object(stored);
        assert!(matches!(copier(true).prepare(type_name, &mut prepared), Verdict::Change(_)), "{stored}");
        assert_eq!(json!(prepared), json!(object(copied)));
        assert_eq!(item(type_name, object(stored)).digest, item::digest(type_name, object(copied)), "{stored}");
    }
}

#[test]
fn what_cannot_be_made_harmless_is_left_out_but_not_of_a_move() {
    let by_type = LEFT_OUT_TYPES.split(' ').map(|type_name| (type_name, ""));
    let by_content = LEFT_OUT_CUSTOM.iter().map(|stored| ("gadgets.example.com", *stored));
    for (type_name, stored) in by_type.chain(by_content).chain([("cronworkflows.argoproj.io", "spec: {in: shop}")]) {
        let item = item(type_name, object(stored));
        assert!(item.is_left_out() && item.is_kept_from_velero(), "{type_name} {stored}");
        assert_eq!(item.nature, Nature::Spent);
        assert_eq!(copier(false).prepare(type_name, &mut object(stored)), Verdict::Keep);
    }
}

#[test]
fn what_is_harmless_is_kept_even_if_it_is_named_like_the_namespace() {
    for (type_name, stored) in KEPT {
        let mut prepared = object(stored);
        assert_eq!(copier(true).prepare(type_name, &mut prepared), Verdict::Keep, "{stored}");
        assert_eq!(prepared, object(stored));
    }
}

#[test]
fn a_move_changes_only_subjects_and_helms_marks() {
    for (type_name, stored, _) in CHANGED {
        let follows = type_name.starts_with("rolebindings") || stored.contains("meta.helm.sh");
        assert_eq!(copier(false).prepare(type_name, &mut object(stored)) != Verdict::Keep, follows, "{stored}");
    }
}

#[test]
fn a_copy_of_the_namespace_default_still_finds_the_api_server() {
    let copier = Copier::new("default", "drill", true, Vec::new());
    let mut settings = object("data: {a: 'https://kubernetes.default.svc', b: db.default.svc}");
    copier.prepare("configmaps", &mut settings);
    assert_eq!(settings, object("data: {a: 'https://kubernetes.default.svc', b: db.drill.svc}"));
    let mut gadget = object("spec: {server: 'https://kubernetes.default.svc'}");
    assert_eq!(copier.prepare("gadgets.example.com", &mut gadget), Verdict::Keep);
}

#[test]
fn what_is_not_restored_anyway_is_not_called_isolated() {
    let managed = object("metadata: {labels: {endpoints.kubernetes.io/managed-by: endpoint-controller}}");
    assert!(item("endpoints", managed).isolation.is_none());
}

#[test]
fn veleros_patch_holds_no_secret_and_leaves_a_pods_other_entries_alone() {
    assert!(item("secrets", object("data: {a: ZGIuc2hvcC5zdmM=}")).is_kept_from_velero());
    let pod = object(
        "spec: {initContainers: [{name: first, env: [{name: PASSWORD, value: hunter2}, {name: DB, value: db.shop.svc}]}],
         containers: [{name: web, image: web}]}",
    );
    let Some(Patch::Strategic(patch)) = item("pods", pod).isolation.unwrap().patch else { panic!("no patch") };
    assert_eq!(
        serde_json::from_str::<Value>(&patch).unwrap(),
        json!({"spec": {"initContainers": [{"name": "first", "env": [{"name": "DB", "value": "db.shop-drill.svc"}]}]}})
    );
}

const MANIFEST: &str = r#"---
# Source: blog/templates/settings.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: implicit}
data: {debug: "no"}
---
# Source: blog/templates/web.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: explicit
  namespace: "shop"
spec: {template: {spec: {volumes: [{name: a, configMap: {name: implicit, defaultMode: 0644}}]}}}
script: |
  true
---
{apiVersion: v1, kind: Service, metadata: {name: edge}, spec: {type: NodePort, ports: [{port: 80, nodePort: 30080}]}}
---
{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: front}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: shop}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: wide}
subjects:
  - name: web
    namespace: shop
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: election, namespace: kube-system}}
---
{apiVersion: example.com/v1, kind: Unknown, metadata: {name: unknown}}
"#;

fn record(type_name: &str, namespace: &str) -> DynamicObject {
    let hook = "{apiVersion: batch/v1, kind: Job, metadata: {name: clean-up, namespace: shop}}";
    let release = json!({"name": "blog", "namespace": namespace, "manifest": MANIFEST, "hooks": [{"manifest": hook}],
        "info": {"status": "deployed", "notes": "kubectl -n shop get pods"}});
    object(&format!(
        "metadata: {{labels: {{owner: helm}}}}, data: {{release: '{}'}}",
        helm::encode(type_name, &release)
    ))
}

/// The release that the copy gets, and the objects of its manifest.
fn copied_release(type_name: &str, isolates: bool) -> (Value, Vec<Value>) {
    let mut record = record(type_name, "shop");
    copier(isolates).prepare(type_name, &mut record);
    let release = helm::decode(type_name, &record.data).unwrap();
    let objects = yaml::documents(release["manifest"].as_str().unwrap()).unwrap();
    (release, objects)
}

fn names(objects: &[Value]) -> String {
    objects.iter().map(|object| object["metadata"]["name"].as_str().unwrap()).join(" ")
}

#[test]
fn a_copys_helm_release_lists_only_the_copys_own_objects() {
    for driver in ["secrets", "configmaps"] {
        let (release, objects) = copied_release(driver, true);
        assert_eq!(names(&objects), "implicit explicit edge");
        assert_eq!(release["namespace"], "shop-drill");
        assert_eq!(objects[1]["metadata"]["namespace"], "shop-drill");
        assert_eq!(objects[1]["spec"]["template"]["spec"]["volumes"][0]["configMap"]["defaultMode"], 0o644);
        assert_eq!(objects[1]["script"], "true\n");
        assert_eq!(objects[2]["spec"], json!({"type": "ClusterIP", "ports": [{"port": 80}]}));
        assert!(!release.to_string().replace("shop-drill", "").contains("shop"), "{release}");
        assert!(item(driver, record(driver, "shop")).is_kept_from_velero());
    }
}

#[test]
fn a_moved_helm_release_keeps_its_hooks_and_all_its_objects() {
    let (release, objects) = copied_release("secrets", false);
    assert_eq!(names(&objects), "implicit explicit edge front shop wide election unknown");
    assert_eq!(objects[1]["metadata"]["namespace"], "shop-drill");
    assert_eq!(objects[2]["spec"]["type"], "NodePort");
    assert_eq!(objects[5]["subjects"][0]["namespace"], "shop-drill");
    assert!(release["hooks"][0]["manifest"].as_str().unwrap().contains("shop-drill"));
}

#[test]
fn a_helm_record_that_is_unreadable_or_of_another_namespace_is_left_out() {
    assert!(item("secrets", record("secrets", "other")).is_left_out());
    assert!(item("secrets", object("metadata: {labels: {owner: helm}}, data: {release: AAAA}")).is_left_out());
}
