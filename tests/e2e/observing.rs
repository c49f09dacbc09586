//! Events, the termination message, JSON logs and metrics, and what none of them may hold.

use serde_json::{Value, json};
use tokio::process::Command;

use crate::lab::run::assert_no_secret;
use crate::lab::shop::{THREE_GROUPS, vrg};
use crate::lab::{Lab, NODE, eventually, project, sh, text};

#[tokio::test]
async fn a_run_is_seen_in_events_its_last_message_and_debians_pushgateway() {
    let (lab, address) = (Lab::with_shop("seen").await, format!("{NODE}:{}", crate::lab::free_port()));
    let mut gateway = Command::new("prometheus-pushgateway");
    let _gateway = gateway
        .args(["--web.listen-address", &address, "--persistence.file=", "--log.level=error"])
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let scraper = kube::Client::try_from(kube::Config::new(format!("http://{address}").parse().unwrap())).unwrap();
    let gauge = async |name: &str, label: &str| {
        let page = eventually("the Pushgateway", async || {
            scraper.request_text(http::Request::get("/metrics").body(vec![]).unwrap()).await.ok()
        })
        .await;
        let line = page.lines().find(|line| line.starts_with(&format!("stepback_{name}{{")) && line.contains(label));
        line.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
    };
    assert_eq!(gauge("objects", "").await, None);

    let awkward = vrg(&THREE_GROUPS.replace("name: rest", r#"name: 'a "b" \c'"#));
    let capture = |document: &str| {
        lab.run("capture", document)
            .option("pushgateway", &format!("http://user:hunter2@{address}"))
            .option("log-format", "json")
    };
    let job = capture(&awkward).start_job().await;
    let report = job.finish().await.succeeded();
    assert!(report.log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{}", report.log);
    let last_message = &job.pods().await[0]["status"]["containerStatuses"][0]["state"]["terminated"]["message"];
    assert!(text(last_message).starts_with("Succeeded: set '"), "{last_message}");
    let events = async || {
        let ours = job
            .lab
            .list("events")
            .await
            .into_iter()
            .filter(|it| it["source"]["component"] == "stepback" && it["involvedObject"]["kind"] == "Job");
        itertools::sorted(ours.map(|event| format!("{} {}", text(&event["type"]), text(&event["reason"]))))
            .collect::<Vec<_>>()
    };
    assert_eq!(events().await, [["Normal StepStarted"; 6].as_slice(), &["Normal Succeeded"]].concat());

    let target = format!(r#"target_namespace="{}""#, lab.namespace);
    let last_success = gauge("last_success_timestamp_seconds", &target).await;
    assert!(last_success.is_some() && gauge("step_duration_seconds", r#"step="Backup--a \"b\" \\c""#).await.is_some());
    assert_eq!(
        (gauge("objects", "").await, gauge("bytes", "").await),
        (report.json["objects"].as_f64(), report.json["bytes"].as_f64())
    );

    capture(&awkward.replace("Secret", "Secrit")).job().await.refused("UnknownType");
    assert!(events().await.contains(&"Warning UnknownType".into()));
    assert_eq!(
        (gauge("last_run_succeeded", "").await, gauge("last_success_timestamp_seconds", "").await),
        (Some(0.0), last_success)
    );
    sh(Command::new("promtool").args(["check", "rules"]).arg(project("docs/alerts.yaml"))).await;
    lab.finish().await;
}

/// Denies a ConfigMap with a password, and quotes it, also where the write itself does not touch it.
const ECHOING_POLICY: &str = r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: NAMESPACE}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [configmaps]}]
  validations:
    - expression: "!('password' in object.data)"
      reason: Forbidden
      messageExpression: "'you cannot keep ' + object.data.password + ' here'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: NAMESPACE}
spec:
  policyName: NAMESPACE
  validationActions: [Deny]
  matchResources: {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: NAMESPACE}}}
"#;

#[tokio::test]
async fn a_rejection_keeps_its_reason_and_loses_its_values_whoever_writes() {
    let lab = Lab::new("rejected").await;
    let job = |image: &str| {
        let container = json!({"name": "it", "image": image, "env": [{"name": "PASSWORD", "value": "hunter2"}]});
        let spec =
            json!({"suspend": true, "template": {"spec": {"restartPolicy": "Never", "containers": [container]}}});
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "migrate"}, "spec": spec})
    };
    let config_map = |name: &str, password: &str| {
        let data = json!({"password": password, "colour": "red"});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
    };
    for object in [job("lab.local/busybox:1"), config_map("lost", "a-hunter2"), config_map("changed", "b-hunter2")] {
        lab.apply_json(object).await;
    }
    let order =
        "captureOrder: [{name: all, includedResources: [jobs, cm]}]\nrecoverOrder: [{existingResourcePolicy: update}]";
    lab.run("capture", &vrg(order)).cli().await.succeeded();

    lab.remove("jobs", "migrate").await;
    lab.apply_json(job("lab.local/pause:1")).await;
    lab.remove("configmaps", "lost").await;
    lab.patch("configmaps", "changed", json!({"data": {"colour": "blue"}})).await;
    lab.apply(ECHOING_POLICY).await;
    let probe = serde_json::from_value(config_map("probe", "x")).unwrap();
    let dry_run = kube::api::PostParams { dry_run: true, field_manager: None };
    eventually("the policy", async || lab.api("configmaps").await.create(&dry_run, &probe).await.err()).await;

    // Each report is checked for the password as it is read.
    let direct = lab.run("recover", &vrg(order)).cli().await.failed("RestoreFailed");
    let direct = direct.says("spec.template: Invalid value: <hidden>: field is immutable");
    assert_eq!(text(&direct.json["message"]).matches("you cannot keep <hidden> here").count(), 2, "{}", direct.log);
    let by_velero = lab.run("recover", &vrg(&format!("{order}\nrestoreWith: Velero")));
    by_velero.cli().await.failed("RestoreFailed").says("you cannot keep <hidden> here");
    let records = lab.at(&lab.velero).select("configmaps", "stepback.dev/operation=recover").await;
    assert!(json!(records).to_string().contains("field is immutable"));
    assert_no_secret(&json!(records).to_string());

    for resource in ["validatingadmissionpolicybindings", "validatingadmissionpolicies"] {
        lab.delete(resource, &lab.namespace).await;
    }
    lab.finish().await;
}
