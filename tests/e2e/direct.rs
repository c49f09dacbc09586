//! Direct restore, with real Velero as the oracle.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::accounting::tallies;
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::shop::{definition, vrg};
use crate::lab::{Lab, S3, name};

const VARIED: &str = "
{apiVersion: v1, kind: ConfigMap, metadata: {name: binary, annotations: {note: 'ü \"x\"'}}, binaryData: {b: AAEC}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: empty, labels: {app: shop, velero.io/backup-name: older}}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: robot}}
---
{apiVersion: v1, kind: LimitRange, metadata: {name: limits}, spec: {limits: [{type: Container, default: {memory: 1Gi}}]}}
---
{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: budget}, spec: {minAvailable: 1, selector: {}}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: reader, labels: {app: shop}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, labels: {app: shop}}
spec: {replicas: 0, selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, spec: {containers: [{name: a, image: 'lab.local/pause:1'}]}}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: later}
spec: {suspend: true, template: {spec: {restartPolicy: Never, containers: [{name: a, image: 'lab.local/pause:1'}]}}}
---
apiVersion: NAMESPACE.example.com/v1alpha1
kind: Gadget
metadata: {name: one, labels: {app: shop}}
spec: {big: 9007199254740993, ratio: 0.1, list: [1, {a: []}], nested: {kept: 1}}
status: {seen: true}
";
const TYPES: &str =
    "configmaps secrets services serviceaccounts limitranges poddisruptionbudgets roles deployments jobs gadgets";

/// Every object, less only what no two copies of an object share.
async fn everything(lab: &Lab) -> BTreeMap<String, String> {
    let mut all = BTreeMap::new();
    for resource in TYPES.split(' ') {
        for mut object in lab.list(resource).await {
            let uid = object["metadata"]["uid"].take();
            let appliers = object["metadata"]["managedFields"]
                .take()
                .as_array()
                .into_iter()
                .flatten()
                .filter(|it| it["operation"] == "Apply")
                .count();
            for field in ["namespace", "resourceVersion", "creationTimestamp", "generation"] {
                object["metadata"][field] = Value::Null;
            }
            let name = name(&object).to_owned();
            if ["kube-root-ca.crt", "default"].contains(&name.as_str()) {
                continue;
            }
            for varying in ["/metadata/labels/velero.io~1restore-name", "/spec/clusterIP", "/spec/clusterIPs"] {
                object.pointer_mut(varying).map(Value::take);
            }
            object["metadata"]["annotations"]
                .as_object_mut()
                .map(|all| all.remove("deployment.kubernetes.io/revision"));
            object["metadata"]["annotations"] =
                object["metadata"]["annotations"].as_object().cloned().unwrap_or_default().into();
            if resource != "gadgets" {
                object["status"] = Value::Null;
            }
            object.sort_all_objects();
            all.insert(
                format!("{resource} {name}"),
                format!("{appliers} {}", object.to_string().replace(uid.as_str().unwrap(), "UID")),
            );
        }
    }
    all
}

#[tokio::test]
async fn the_result_is_veleros_under_each_policy_and_filter() {
    let mut lab = Lab::with_shop("oracle").await;
    lab.apply(&definition("Gadget", &format!("{}.example.com", lab.namespace))).await;
    lab.apply(VARIED).await;
    lab.own_velero(None, S3).await;
    lab.run("capture", &vrg("keepSets: 1")).cli().await.succeeded();

    let steps = [
        "{labelSelector: {app: shop}, excludedResources: [svc]}",
        "{orLabelSelectors: [{app: none}, {matchExpressions: [{key: app, operator: DoesNotExist}]}], includedResources: [cm, jobs]}",
        "{existingResourcePolicy: none, restoreStatus: {includedResources: [pdb]}}",
        "{existingResourcePolicy: update}",
    ];
    let mut before = BTreeMap::new();
    for step in steps {
        let recover_with = async |writer: &str| {
            let copy = lab.at(&format!("{}-by-{}", lab.namespace, writer.to_lowercase()));
            if step.contains("Policy: none") {
                copy.patch("configmaps", "settings", json!({"data": {"colour": "green", "added": "since"}})).await;
                copy.patch(
                    "gadgets",
                    "one",
                    json!({"spec": {"list": [2], "nested": {"added": 1}}, "metadata": {"labels": {"new": "1"}}}),
                )
                .await;
                copy.patch("deployments", "web", json!({"spec": {"minReadySeconds": 3}})).await;
            }
            let recover = lab.run("recover", &vrg(&format!("restoreWith: {writer}\nrecoverOrder: [{step}]")));
            let report = recover.option("into-namespace", &copy.namespace).cli().await.succeeded();
            (everything(&copy).await, tallies(&report.json["accounting"]))
        };
        let (ours, veleros) = tokio::join!(recover_with("Auto"), recover_with("Velero"));
        for (key, object) in &veleros.0 {
            assert_eq!(ours.0.get(key), Some(object), "{step}");
        }
        assert_eq!((ours.0.len(), &ours.1), (veleros.0.len(), &veleros.1), "{step}");
        assert_ne!(ours.0, before, "{step} changes something");
        before = ours.0;
    }
    let restores = lab.in_velero("restores").await;
    let ours = restores.iter().filter(|restore| restore["spec"]["namespaceMapping"].to_string().contains("-auto"));
    assert!(
        ours.map(|restore| restore["spec"]["includedResources"].to_string())
            .all(|types| !types.contains("configmaps") && !types.contains("gadgets"))
    );
    lab.finish().await;
}

#[tokio::test]
async fn large_objects_among_small_ones_are_listed_in_short_pages() {
    let (lab, proxy) = (Lab::new("pages").await, Proxy::to_api().await);
    for number in 0..30 {
        let data = json!({"it": "x".repeat(if number < 12 { 1_000_000 } else { 1 })});
        lab.apply_json(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("o{number}")}, "data": data}),
        )
        .await;
    }
    let capture = lab.run("capture", &vrg("captureOrder: {name: all, includedResources: [cm]}"));
    capture.cli().await.succeeded();
    lab.remove("configmaps", "o3").await;
    let tally = capture.to("recover").through(&proxy).cli().await.succeeded().json["accounting"][0].take();
    assert_eq!((&tally["created"], &tally["same"]), (&json!(1), &json!(29)));
    assert!(proxy.calls().iter().any(|call| call.query.contains("limit=5&continue=")));
    lab.finish().await;
}

#[tokio::test]
async fn it_backs_off_when_told_to_and_leaves_to_velero_what_it_may_not_write() {
    let lab = Lab::new("back-off").await;
    for number in 0..60 {
        lab.apply_json(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": format!("s{number}")}})).await;
    }
    let (recover, proxy) =
        (lab.run("recover", &vrg("captureOrder: [{name: all, includedResources: [secrets]}]")), Proxy::to_api().await);
    recover.to("capture").cli().await.succeeded();
    let lose_all =
        async || lab.api("secrets").await.delete_collection(&Default::default(), &Default::default()).await.unwrap();

    lose_all().await;
    let mut faults = [429, 503].into_iter().flat_map(|code| [Some(code), None]).cycle().take(40);
    proxy.rule(move |call| {
        if call.is("POST", "/secrets") {
            faults.next().flatten().map_or(Fault::None, Fault::Reject)
        } else {
            Fault::None
        }
    });
    assert_eq!(
        tallies(&recover.clone().through(&proxy).cli().await.succeeded().json["accounting"]),
        [[60, 0, 0, 0, 0, 0]]
    );
    assert_eq!(tallies(&recover.cli().await.succeeded().json["accounting"]), [[0, 0, 60, 0, 0, 0]]);
    assert_eq!((lab.names("secrets").await.len(), lab.in_velero("restores").await.len()), (60, 0));

    lose_all().await;
    recover.grant("recover").await;
    let binding = format!("stepback-recover-target-{}", lab.namespace);
    lab.remove("rolebindings", &binding).await;
    recover.job().await.refused("Forbidden").says("stepback-recover-target");
    lab.apply(
        "{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: only-lists},
          roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-capture-target},
          subjects: [{kind: ServiceAccount, name: stepback-recover, namespace: NAMESPACE-jobs}]}",
    )
    .await;
    recover.job().await.succeeded().says("Velero restores what we have no right to");
    assert_eq!((lab.names("secrets").await.len(), lab.in_velero("restores").await.len()), (60, 1));
    lab.finish().await;
}
