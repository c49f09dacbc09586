//! The shipped manifests and schemas, and the rights that they grant.

use serde_json::{Value, json};
use tokio::process::Command;

use crate::lab::etcd::{Etcd, Pki};
use crate::lab::overlay::Checkout;
use crate::lab::proxy::Proxy;
use crate::lab::shop::{THREE_GROUPS, vrg};
use crate::lab::store::Store;
use crate::lab::{Lab, eventually, name, project, read, sh, text};

#[tokio::test]
async fn the_cron_job_ticks_by_itself_and_the_recover_overlay_brings_its_set_back() {
    let lab = Lab::with_shop("cron").await;
    let checkout = Checkout::new(&lab);
    checkout.apply("nightly-capture").await;
    let cron_job = format!("stepback-capture-{}-nightly", lab.namespace);
    lab.at("stepback").patch("cronjobs", &cron_job, json!({"spec": {"schedule": "* * * * *"}})).await;
    let tick = checkout.job("capture").await;
    lab.at("stepback").patch("cronjobs", &cron_job, json!({"spec": {"suspend": true}})).await;

    // Its Pushgateway does not exist.
    let report = tick.finish().await.succeeded();
    assert!(report.log.contains("the metrics could not be pushed") && report.log.contains(&tick.uid), "{}", report.log);
    checkout.tick("verify").await.succeeded();
    lab.remove("namespaces", &lab.namespace).await;
    lab.create_namespace().await;
    checkout.apply("recover").await;
    assert!(checkout.job("recover").await.finish().await.succeeded().log.contains("request 'recover-2027-01-02'"));
    assert_eq!(lab.colour().await, "red");
    lab.finish().await;
}

#[tokio::test]
async fn snapshots_and_a_restore_through_a_store_with_a_private_ca() {
    let etcd = Etcd::start("private-ca", "guide", 1).await;
    let pki = Pki::new("unused").await;
    let store = Store::strict_minio(&pki).await;
    etcd.lab.patch("secrets", "backups", json!({"stringData": {"AWS_ENDPOINT_URL": store.url}})).await;
    etcd.snapshot().cli().await.refused("StoreRejected").says("CA certificate");

    let checkout = Checkout::new(&etcd.lab);
    checkout.write("kustomize/examples/etcd-snapshots/ca.crt", &pki.0["ca.crt"]);
    checkout.apply("etcd-snapshots").await;
    etcd.put("changed", "good").await;
    let keys = etcd.keys_of(0).await;
    checkout.tick("etcd-snapshot").await.succeeded();
    let account = etcd
        .lab
        .at("stepback")
        .get("serviceaccounts", &format!("stepback-etcd-snapshot-{}-hourly", etcd.lab.namespace))
        .await;
    assert_eq!(
        account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"],
        "arn:aws:iam::111122223333:role/etcd-backups"
    );

    etcd.damage().await;
    etcd.lab.patch("secrets", "backups", json!({"stringData": {"ca.crt": pki.0["ca.crt"]}})).await;
    checkout.apply("etcd-restore").await;
    checkout.job("etcd-restore").await.finish().await.succeeded();
    etcd.assert_holds(&keys).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn r32_missing_rights_are_listed_together_and_fail_the_job_after_one_pod() {
    let (lab, proxy) = (Lab::with_shop("rights").await, Proxy::to_api().await);
    let capture = lab.run("capture", &vrg(THREE_GROUPS)).through(&proxy);
    capture.grant("capture").await;
    let jobs = lab.at(&format!("{}-jobs", lab.namespace));
    for (place, binding) in
        [(&lab.at("velero"), "records"), (&lab.at("velero"), "work"), (&lab, "target"), (&jobs, "self")]
    {
        place.remove("rolebindings", &format!("stepback-capture-{binding}-{}", lab.namespace)).await;
    }

    let job = capture.start_job().await;
    let report = job.finish().await.refused("Forbidden");
    let (namespace, message) = (&lab.namespace, text(&report.json["message"]));
    let expected = [
        "in velero: get, list, watch, create on backups.velero.io",
        "in velero: get, list, watch, create, update, delete on leases.coordination.k8s.io",
        &format!("in {namespace}: list on secrets"),
        &format!("in {namespace}-jobs: get on pods"),
    ];
    assert!(expected.iter().all(|line| message.contains(line)), "{message}");
    assert!(!proxy.calls().iter().any(|call| call.has_landed()));
    let has_failed = |job: &Value| job["status"]["conditions"].to_string().contains("PodFailurePolicy");
    jobs.until("jobs", &job.name, has_failed).await;
    assert_eq!(job.pods().await.len(), 1);
    lab.finish().await;
}

#[tokio::test]
async fn every_base_builds_and_every_template_passes_the_restricted_level() {
    let lab = Lab::new("bases").await;
    lab.apply(&read("job-templates/setup/namespace.yaml")).await;
    for base in std::fs::read_dir(project("kustomize/bases")).unwrap() {
        let built = sh(Command::new("kustomize").arg("build").arg(base.unwrap().path())).await;
        for object in stepback::yaml::documents(&built).unwrap() {
            assert_eq!(object["metadata"]["labels"]["velero.io/exclude-from-backup"], "true", "{}", name(&object));
            let pod = [&object["spec"]["template"], &object["spec"]["jobTemplate"]["spec"]["template"]]
                .into_iter()
                .find(|it| it.is_object());
            let Some(mut pod) = pod.cloned() else { continue };
            (pod["metadata"]["name"], pod["spec"]["serviceAccountName"]) = (json!("trial"), Value::Null);
            let (pods, params) =
                (lab.at("stepback").api("pods").await, kube::api::PostParams { dry_run: true, field_manager: None });
            eventually(name(&object), async || {
                pods.create(&params, &serde_json::from_value(pod.clone()).unwrap()).await.ok()
            })
            .await;
        }
    }
    lab.finish().await;
}

/// By a validator that is not ours.
#[tokio::test]
async fn the_schemas_pass_what_validate_passes_and_catch_mistakes() {
    let script = "import sys, json, yaml, jsonschema
schema, document = json.load(open(sys.argv[1])), yaml.load(sys.argv[2], yaml.BaseLoader)
jsonschema.Draft202012Validator.check_schema(schema)
print(jsonschema.Draft202012Validator(schema).is_valid(document), end='')";
    let is_valid = async |document: &str| {
        let schema = if document.contains("EtcdOps") { "etcdopsrequest" } else { "volumereplicationgroup" };
        sh(Command::new("/usr/bin/python3")
            .args(["-c", script])
            .arg(project(&format!("docs/schemas/{schema}.json")))
            .arg(document))
        .await
            == "True"
    };
    let files =
        ["fixtures/documents/ramen-capture", "fixtures/documents/ramen-recover", "demo/restore", "demo/snapshot"];
    let [capture, recover, restore, snapshot] = files.map(|file| read(&format!("tests/{file}.yaml")));
    for good in [&capture, &recover, &restore, &snapshot] {
        assert!(is_valid(good).await, "{good}");
    }
    let bad = [
        capture.replace("includedResources", "includedResource"),
        capture.replace("- Name: cpd", "- allowEmpty: true"),
        recover.replace("backupName: cpd", "existingResourcePolicy: replace"),
        restore.replace("  timeout: 10m\n", ""),
        snapshot.replace("type: Snapshot", "type: Restore"),
    ];
    for bad in bad {
        assert!(!is_valid(&bad).await && stepback::spec::parse(&bad).is_err(), "{bad}");
    }
}
