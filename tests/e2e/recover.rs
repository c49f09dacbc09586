//! `recover`, against real Velero and MinIO.

mod copies;
mod fillers;

use serde_json::{Value, json};

use crate::lab::kills::kill_in_every_step;
use crate::lab::proxy::Proxy;
use crate::lab::shop::{SHOP, THREE_GROUPS, definition, vrg};
use crate::lab::{Lab, S3, eventually, name, project, read, sh, state, text};

const CPD_APPLICATION: &str = "
apiVersion: v1
kind: Namespace
metadata: {name: NAMESPACE, labels: {team: cpd}, annotations: {owner: platform}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, labels: {app: my-app}}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {terminationGracePeriodSeconds: 1, containers: [{name: web, image: 'lab.local/pause:1'}]}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: robot, labels: {app: my-app}}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: NAMESPACE, labels: {app: my-app}}}
---
{apiVersion: cpd.ibm.com/v1alpha1, kind: Sample1, metadata: {name: one, labels: {app: my-app}}, spec: {size: 1}}
---
{apiVersion: cpd.ibm.com/v1alpha1, kind: Sample2, metadata: {name: two}, spec: {size: 2}}
";

/// The third custom type has no object, so the new cluster never serves it, and its name must resolve all the same.
#[tokio::test]
async fn r1_r13_r15_ramens_examples_bring_everything_back_from_the_bucket_alone() {
    let mut lab = Lab::with_shop("ramen").await;
    let definitions = [1, 2, 3].map(|number| format!("sample{number}s.cpd.ibm.com"));
    for number in 1..=3 {
        lab.apply(&definition(&format!("Sample{number}"), "cpd.ibm.com")).await;
    }
    lab.apply(CPD_APPLICATION).await;
    lab.own_velero(Some("openshift-adp"), S3).await;
    let jobs = format!("{}-jobs", lab.namespace);
    let with_ramen = |operation, document: &str, config_map: &str| {
        lab.run(operation, document)
            .option("velero-namespace", "")
            .option("ramen-configmap", &format!("{jobs}/{config_map}"))
    };
    let capture = with_ramen("capture", &read("tests/fixtures/documents/ramen-capture.yaml"), "real");
    let recover = with_ramen("recover", &read("tests/fixtures/documents/ramen-recover.yaml"), "flat");
    capture.grant("capture").await;
    lab.at(&jobs).apply(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: flat}, data: {VeleroNamespaceName: openshift-adp}}\n---
         {apiVersion: v1, kind: ConfigMap, metadata: {name: real},
          data: {ramen_manager_config.yaml: '{kind: RamenConfig, kubeObjectProtection: {veleroNamespaceName: openshift-adp}}'}}\n---
         {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: NAMESPACE-everything},
          roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-capture-target},
          subjects: [{kind: ServiceAccount, name: stepback-capture, namespace: NAMESPACE}]}",
    ).await;
    capture.job().await.succeeded();

    let backups = lab.in_velero("backups").await;
    assert_eq!(lab.groups_in("backups").await, ["config", "cpd", "deployments", "everything", "foundation"]);
    assert!(
        backups
            .windows(2)
            .all(|pair| text(&pair[0]["status"]["completionTimestamp"])
                <= text(&pair[1]["metadata"]["creationTimestamp"]))
    );

    // A new cluster: no application, no definitions, no Backups, no records, and a Velero that has seen none of them.
    lab.remove("namespaces", &lab.namespace).await;
    lab.remove("clusterroles", &lab.namespace).await;
    for definition in &definitions {
        lab.remove("customresourcedefinitions", definition).await;
    }
    lab.own_velero(Some("openshift-adp"), S3).await;
    assert_eq!(lab.at("openshift-adp").get("backupstoragelocations", "default").await["status"]["phase"], "Available");
    recover
        .clone()
        .option("into-namespace", "elsewhere")
        .cli()
        .await
        .refused("UnknownType")
        .says("does not serve sample1s.cpd.ibm.com");
    recover.job().await.succeeded();

    assert_eq!(lab.groups_in("restores").await, ["foundation", "config", "cpd", "deployments", "everything"]);
    let namespace = lab.get("namespaces", &lab.namespace).await;
    assert_eq!(
        (text(&namespace["metadata"]["labels"]["team"]), text(&namespace["metadata"]["annotations"]["owner"])),
        ("cpd", "platform")
    );
    assert_eq!(lab.get("sample1s", "one").await["spec"]["size"], 1);
    assert_eq!(lab.get("sample2s", "two").await["spec"]["size"], 2);
    assert_eq!(lab.colour().await, "red");
    for (resource, name) in [
        ("secrets", "password"),
        ("deployments", "web"),
        ("serviceaccounts", "robot"),
        ("clusterroles", &lab.namespace),
    ] {
        assert!(lab.get(resource, name).await.is_object(), "{resource} {name}");
    }

    lab.remove("sample2s", "two").await;
    let by_suffix = vrg("recoverOrder: [{backupName: cpd, includedResources: ['*.cpd.ibm.com']}]")
        .replace("name: shop", "name: volumereplicationgroup-sample");
    lab.run("recover", &by_suffix).cli().await.succeeded();
    assert_eq!(lab.get("sample2s", "two").await["spec"]["size"], 2);
    // Here, because only one test at a time can have OADP's namespace.
    let example = crate::lab::overlay::Checkout::new(&lab);
    example.apply("openshift").await;
    example.tick("capture").await.succeeded();
    for definition in &definitions[..2] {
        lab.delete("customresourcedefinitions", definition).await;
    }
    lab.finish().await;
}

const OTHER_ORDER: &str = "
recoverOrder:
  - {backupName: all, includedResources: [svc]}
  - {backupName: secrets}
  - {backupName: all, labelSelector: {app: shop}, includedResources: [ConfigMap], existingResourcePolicy: update}
captureOrder:
  - {name: secrets, includedResources: [Secret]}
  - {name: all}
";

#[tokio::test]
async fn killed_in_every_step_it_keeps_its_order_and_its_set() {
    let lab = Lab::with_shop("recover-kills").await;
    let (capture, proxy) = (lab.run("capture", &vrg(OTHER_ORDER)), Proxy::to_api().await);
    capture.cli().await.succeeded();
    lab.patch("configmaps", "settings", json!({"data": {"colour": "green"}})).await;
    lab.remove("services", "web").await;
    lab.remove("secrets", "password").await;

    // A newer set, of the damage, appears after the first kill.
    let mut newer = Some(capture.clone());
    let capture_once = async || {
        if let Some(capture) = newer.take() {
            capture.to("release").cli().await.succeeded();
            capture.cli().await.succeeded();
        }
    };
    let report = kill_in_every_step(&capture.to("recover"), &proxy, capture_once).await;

    assert_eq!(
        report.steps(),
        ["Import", "RestoreFoundation", "Restore-1--all", "Restore-2--secrets", "Restore-3--all", "Finish"]
    );
    let types: Vec<Value> =
        lab.in_velero("restores").await.iter().map(|it| it["spec"]["includedResources"].clone()).collect();
    assert_eq!(json!(types), json!([["services"]]));
    assert_eq!(lab.colour().await, "red");
    assert_eq!(
        (lab.names("services").await, lab.names("secrets").await),
        (vec!["web".into()], vec!["password".into()])
    );
    lab.finish().await;
}

#[tokio::test]
async fn r26_a_finished_recovery_holds_for_as_long_as_its_namespace() {
    let lab = Lab::with_shop("r26-recover").await;
    let recover = lab.run("recover", &vrg(OTHER_ORDER));
    recover.to("capture").cli().await.succeeded();
    recover.clone().id("").job().await.refused("InvalidOption").says("STEPBACK_REQUEST_ID");
    recover.job().await.succeeded();

    lab.patch("configmaps", "settings", json!({"data": {"colour": "written since"}})).await;
    recover.job().await.already_done();
    assert_eq!(lab.colour().await, "written since");
    recover.clone().option("set", "2999-01-01T00:00:00Z").job().await.refused("RequestChanged");

    lab.remove("namespaces", &lab.namespace).await;
    let report = recover.job().await.succeeded().says("stepback-recover-target is not bound");
    assert_eq!(crate::accounting::tallies(&report.json["accounting"]), [[1, 0, 0, 0, 0, 0]; 3]);
    assert_eq!(lab.colour().await, "red");
    lab.finish().await;
}

#[tokio::test]
async fn an_empty_replacement_of_the_namespace_is_never_taken_for_the_latest() {
    let lab = Lab::with_shop("lines").await;
    lab.patch("namespaces", &lab.namespace, json!({"metadata": {"labels": {"team": "shop", "tier": "old"}}})).await;
    let (capture, recover) = (lab.run("capture", &vrg(THREE_GROUPS)), lab.run("recover", &vrg(THREE_GROUPS)));
    capture.clone().id("good").cli().await.succeeded();
    lab.remove("namespaces", &lab.namespace).await;
    lab.create_namespace().await;
    lab.patch("namespaces", &lab.namespace, json!({"metadata": {"labels": {"tier": "new"}}})).await;
    capture.clone().id("empty").cli().await.succeeded();

    recover.cli().await.refused("SeveralLines").says("good of").says("empty of");
    recover.clone().option("set", "goood").cli().await.refused("SetNotFound").says("'good' of");
    recover.clone().option("set", "2001-01-01T00:00:00+02:00").cli().await.refused("SetNotFound");
    let time = capture.to("list").cli().await.succeeded().json["sets"][1]["time"].clone();
    assert_eq!(recover.clone().option("set", text(&time)).cli().await.succeeded().json["set"], "good");
    assert_eq!(lab.colour().await, "red");
    let labels = &lab.get("namespaces", &lab.namespace).await["metadata"]["labels"];
    assert_eq!((text(&labels["team"]), text(&labels["tier"])), ("shop", "new"));

    capture.clone().id("recovered").cli().await.succeeded();
    assert_eq!(capture.to("verify").cli().await.succeeded().json["set"], "recovered");
    lab.finish().await;
}

#[tokio::test]
async fn a_step_that_velero_cannot_finish_stops_the_rest_until_it_can() {
    let lab = Lab::with_shop("rejected").await;
    let recover = lab.run("recover", &vrg(&format!("restoreWith: Velero{THREE_GROUPS}"))).id("one");
    recover.to("capture").cli().await.succeeded();
    lab.run("recover", &vrg("recoverOrder: [{backupName: confg}]"))
        .cli()
        .await
        .refused("InvalidDocument")
        .says("config, secrets, rest");
    lab.remove("secrets", "password").await;
    lab.remove("services", "web").await;
    lab.apply("{apiVersion: v1, kind: ResourceQuota, metadata: {name: none}, spec: {hard: {secrets: '0'}}}").await;
    lab.until("resourcequotas", "none", |quota| quota["status"]["used"].is_object()).await;

    recover.cli().await.failed("RestoreFailed").says("exceeded quota");
    recover.to("status").cli().await.succeeded().says("recover is Failed at Restore-2--secrets").says("restore logs");
    assert_eq!(lab.names("services").await.len(), 0);

    lab.remove("resourcequotas", "none").await;
    recover.cli().await.succeeded();
    assert_eq!(lab.groups_in("restores").await, ["secrets", "secrets", "rest"]);
    assert_eq!(lab.names("secrets").await, ["password"]);
    lab.finish().await;
}

#[tokio::test]
async fn into_another_namespace_leaves_the_original_alone() {
    let lab = Lab::new("drill").await;
    lab.apply(SHOP).await;
    let recover = lab.run("recover", &vrg(OTHER_ORDER));
    recover.to("capture").cli().await.succeeded();
    lab.patch("configmaps", "settings", json!({"data": {"colour": "green"}})).await;

    let copy = lab.at(&format!("{}-copy", lab.namespace));
    recover.option("into-namespace", &copy.namespace).job().await.succeeded();
    assert_eq!((copy.colour().await, lab.colour().await), (json!("red"), json!("green")));
    assert_eq!(name(&copy.get("services", "web").await), "web");
    lab.finish().await;
}

/// The two clusters' networks are apart, so the second one's S3 server is given the bucket's files.
#[tokio::test]
async fn a_second_empty_cluster_needs_nothing_but_the_bucket_even_if_its_api_server_restarts() {
    struct Cluster(tempfile::TempDir);
    impl Cluster {
        fn run(&self, script: &str) -> std::process::Command {
            let mut command = std::process::Command::new(project("tests/lab").join(script));
            command.env("LAB_STATE", self.0.path().join("lab"));
            command
        }
    }
    impl Drop for Cluster {
        fn drop(&mut self) {
            self.run("cluster").arg("down").status().ok();
        }
    }

    let lab = Lab::with_shop("second").await;
    lab.run("capture", &vrg(THREE_GROUPS)).cli().await.succeeded();
    let second = Cluster(tempfile::tempdir().unwrap());
    let run = async |script, words: &[&str]| sh(tokio::process::Command::from(second.run(script)).args(words)).await;
    run("cluster", &["up"]).await;
    run("addons", &["velero"]).await;
    let copy = r#"cd "$1" && cp -r --parents s3/velero/lab/backups/"$3"-* s3/velero/lab/metadata/stepback/"$3" "$2""#;
    sh(tokio::process::Command::new("sh")
        .args(["-c", copy, "-"])
        .arg(state())
        .arg(second.0.path().join("lab"))
        .arg(&lab.namespace))
    .await;

    let document = second.0.path().join("request.yaml");
    std::fs::write(&document, vrg(THREE_GROUPS)).unwrap();
    // With Velero stopped, the recovery is waiting in a watch when the API server is killed.
    let velero = async |words: &str| run("cluster", &["exec", "sh", "-c", &format!("kubectl -n velero {words}")]).await;
    velero("scale deployment/velero --replicas 0 && kubectl -n velero wait --for delete pod --all --timeout 2m").await;
    let words =
        ["exec", env!("CARGO_BIN_EXE_stepback"), "recover", "-n", &lab.namespace, "-f", document.to_str().unwrap()];
    let restart = async {
        eventually("the import", async || velero("get backups -o name").await.contains("foundation").then_some(()))
            .await;
        run("cluster", &["restart-api"]).await;
        velero("version; until kubectl -n velero scale deployment/velero --replicas 1; do sleep 1; done").await;
    };
    tokio::join!(run("cluster", &words), restart);
    let found = run(
        "cluster",
        &["exec", "kubectl", "-n", &lab.namespace, "get", "cm/settings", "secret/password", "svc/web", "-o", "yaml"],
    )
    .await;
    assert!(
        found.contains("colour: red") && found.contains("password: aHVudGVyMg==") && found.contains("port: 80"),
        "{found}"
    );
    lab.finish().await;
}
