//! What `recover` says of every object, before and after, and what it leaves alone.

use serde_json::{Value, json};

use crate::lab::proxy::{Fault, Proxy};
use crate::lab::shop::{THREE_GROUPS, vrg};
use crate::lab::{Lab, eventually, name, text};

/// Created, updated, same, different, left and failed, for each step.
pub fn tallies(rows: &Value) -> Vec<[u64; 6]> {
    let columns = ["created", "updated", "same", "different", "left", "failed"];
    rows.as_array().unwrap().iter().map(|row| columns.map(|column| row[column].as_u64().unwrap())).collect()
}

#[tokio::test]
async fn r5_an_object_that_differs_is_refused_left_or_updated_as_its_step_says() {
    for writer in ["Auto", "Velero"] {
        let lab = Lab::with_shop("r5").await;
        lab.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: frozen}, immutable: true, data: {v: '1'}}").await;
        let with = |policy: &str| {
            let order = format!("restoreWith: {writer}\nrecoverOrder: [{{includedResources: [cm, secret], {policy}}}]");
            lab.run("recover", &vrg(&order))
        };
        with("").to("capture").cli().await.succeeded();
        lab.patch("configmaps", "settings", json!({"data": {"colour": "green", "added": "since"}})).await;
        lab.patch("secrets", "password", json!({"stringData": {"password": "hunter3"}})).await;
        lab.remove("configmaps", "frozen").await;

        let refusal = with("")
            .cli()
            .await
            .refused("ObjectsDiffer")
            .says("settings: .data.added, .data.colour")
            .says("password: .data.password");
        assert!(!refusal.log.contains("aHVudGVy") && lab.get("configmaps", "frozen").await.is_null());

        let proxy = Proxy::to_api().await;
        let preview =
            with("existingResourcePolicy: update").option("dry-run", "true").through(&proxy).cli().await.planned();
        assert_eq!(tallies(&preview.json["expected"]), [[1, 2, 0, 0, 1, 0]]);
        assert!(
            preview.json["unrestored"].to_string().contains("/web")
                && !proxy.calls().iter().any(|call| call.is_write())
        );

        let left = with("existingResourcePolicy: none").cli().await.succeeded().says("left as they are");
        assert_eq!((tallies(&left.json["accounting"]), lab.colour().await), (vec![[1, 0, 0, 2, 1, 0]], json!("green")));

        lab.remove("configmaps", "frozen").await;
        lab.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: frozen}, immutable: true, data: {v: '2'}}").await;
        let stuck = with("existingResourcePolicy: update").cli().await.failed("RestoreFailed").says("frozen");
        assert_eq!(tallies(&stuck.json["accounting"]), [[0, 2, 0, 0, 1, 1]], "{writer}");
        assert_eq!(lab.get("configmaps", "settings").await["data"], json!({"colour": "red"}));
        lab.finish().await;
    }
}

#[tokio::test]
async fn an_object_that_something_else_makes_during_the_step_does_not_count_as_created() {
    for (writer, write) in [("Auto", "/configmaps"), ("Velero", "/restores")] {
        let (lab, proxy) = tokio::join!(Lab::with_shop("overtaken"), Proxy::to_api());
        let recover =
            lab.run("recover", &vrg(&format!("restoreWith: {writer}\nrecoverOrder: [{{includedResources: [cm]}}]")));
        recover.to("capture").cli().await.succeeded();
        lab.remove("configmaps", "settings").await;
        proxy.once(Fault::Pause, move |call| {
            call.is("POST", write) && call.body["metadata"]["labels"]["stepback.dev/operation"].is_null()
        });
        let process = recover.through(&proxy).spawn();
        proxy.await_held().await;
        lab.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {colour: green}}").await;
        proxy.resume();
        let report = process.finish().await.succeeded().says("left as they are: configmaps");
        assert_eq!(
            (tallies(&report.json["accounting"]), lab.colour().await),
            (vec![[0, 0, 0, 1, 1, 0]], json!("green"))
        );
        lab.finish().await;
    }
}

const WORKLOADS: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: &pod {terminationGracePeriodSeconds: 0, containers: [{name: web, image: 'lab.local/pause:1'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: bare}
spec: {terminationGracePeriodSeconds: 0, containers: [{name: web, image: 'lab.local/pause:1'}]}
---
apiVersion: batch/v1
kind: Job
metadata: {name: migration}
spec:
  backoffLimit: 0
  template: {spec: {restartPolicy: Never, containers: [{name: it, image: 'lab.local/busybox:1', command: [/bin/false]}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: later}
spec:
  suspend: true
  template: {spec: {restartPolicy: Never, containers: [{name: it, image: 'lab.local/busybox:1'}]}}
---
{apiVersion: argoproj.io/v1alpha1, kind: Workflow, metadata: {name: once}, spec: {entrypoint: a, templates: [{name: a, suspend: {}}]}}
";

#[tokio::test]
async fn r4_owners_are_linked_again_and_nothing_runs_twice() {
    let lab = Lab::with_shop("r4").await;
    lab.apply(WORKLOADS).await;
    lab.until("jobs", "migration", |job| job["status"]["failed"] == 1).await;
    let old = lab.until("deployments", "web", |it| it["status"]["readyReplicas"] == 1).await;
    let owned_by = |kind: &str, owner: &Value| json!({"metadata": {"ownerReferences": [{"apiVersion": owner["apiVersion"], "kind": kind, "name": name(owner), "uid": owner["metadata"]["uid"]}]}});
    lab.patch("secrets", "password", owned_by("Deployment", &old)).await;
    lab.patch("configmaps", "settings", owned_by("Workflow", &lab.get("workflows", "once").await)).await;
    let old_pods = lab.names("pods").await;
    lab.run("capture", &vrg(THREE_GROUPS)).cli().await.succeeded();

    for writer in ["Auto", "Velero"] {
        lab.remove("namespaces", &lab.namespace).await;
        let recover = lab.run("recover", &vrg(&format!("restoreWith: {writer}{THREE_GROUPS}")));
        recover.cli().await.succeeded().says("have lost an owner").says("/settings");

        let new = lab.until("deployments", "web", |it| it["status"]["readyReplicas"] == 1).await;
        assert_eq!(
            lab.get("secrets", "password").await["metadata"]["ownerReferences"],
            owned_by("Deployment", &new)["metadata"]["ownerReferences"]
        );
        assert!(lab.get("configmaps", "settings").await["metadata"]["ownerReferences"].is_null());
        assert_eq!((lab.names("jobs").await, lab.names("workflows").await.len()), (vec!["later".into()], 0));
        let pods = lab.names("pods").await;
        assert!(pods.len() == 2 && pods[0] == "bare" && !old_pods.contains(&pods[1]), "{pods:?}");
    }
    lab.finish().await;
}

#[tokio::test]
async fn a_capture_tells_what_each_group_holds_and_what_none_does() {
    let lab = Lab::with_shop("preview").await;
    let capture = lab
        .run("capture", &vrg("captureOrder: [{name: shop, labelSelector: {app: shop}, includedResources: [cm, svc]}]"));
    for report in [capture.clone().option("dry-run", "true").cli().await.planned(), capture.cli().await.succeeded()] {
        assert_eq!(text(&report.json["groups"][0]["types"]), "1 configmaps, 1 services");
        assert_eq!(report.json["uncovered"], json!([format!("secrets {}/password", lab.namespace)]));
    }
    lab.finish().await;
}

#[tokio::test]
async fn r12_sets_expire_whole_and_only_after_a_newer_one_of_their_own_line() {
    let lab = Lab::with_shop("r12").await;
    let capture = lab.run("capture", &vrg("keepSets: 2"));
    let sets = async || {
        let listed = capture.to("list").cli().await.succeeded().json["sets"].clone();
        listed.as_array().unwrap().iter().map(|set| text(&set["id"]).to_owned()).collect::<Vec<_>>()
    };
    capture.clone().id("one").cli().await.succeeded();
    let failing = "keepSets: 1\ncaptureOrder: [{name: all}, {name: no-pod, exec: {name: absent, command: [x]}}]";
    for id in ["bad-1", "bad-2"] {
        lab.run("capture", &vrg(failing)).id(id).cli().await.failed("HookFailed");
    }
    assert_eq!((sets().await, lab.in_velero("backups").await.len()), (vec!["one".to_owned()], 4));

    capture.clone().id("two").cli().await.succeeded();
    capture.clone().id("three").cli().await.succeeded();
    assert_eq!(sets().await, ["three", "two"]);
    capture.to("status").id("bad-1").cli().await.refused("RequestNotFound");
    let stored = async || {
        let keys = lab.keys("velero", &format!("lab/backups/{}-", lab.namespace)).await;
        (keys.iter().filter(|key| key.ends_with("velero-backup.json")).count() == 4).then_some(())
    };
    eventually("only the Backups of two sets to be left", stored).await;

    // The day of the disaster: the CronJob captures the empty namespace.
    lab.remove("namespaces", &lab.namespace).await;
    lab.create_namespace().await;
    lab.run("capture", &vrg("keepSets: 1")).id("empty").cli().await.succeeded();
    assert_eq!(sets().await, ["empty", "three", "two"]);
    capture.to("verify").option("set", "two").cli().await.succeeded();
    lab.finish().await;
}
