//! The WorkflowTemplate and its examples, on the real Argo Workflows controller.

use serde_json::{Value, json};

use crate::lab::etcd::Etcd;
use crate::lab::overlay::Checkout;
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::shop::SHOP;
use crate::lab::{Lab, eventually, name, read, text};

const WEB: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, labels: {app: shop}}
spec:
  selector: {matchLabels: {app: shop}}
  template:
    metadata: {labels: {app: shop}}
    spec: {terminationGracePeriodSeconds: 0, containers: [{name: web, image: 'lab.local/pause:1'}]}
";

struct Workflow {
    home: Lab,
    name: String,
}

impl Workflow {
    fn example(lab: &Lab, file: &str) -> Value {
        let yaml =
            read(&format!("argo/examples/{file}.yaml")).replace("value: shop", &format!("value: {}", lab.namespace));
        stepback::yaml::documents(&yaml).unwrap().remove(0)
    }

    async fn submit(lab: &Lab, spec: &Value) -> Self {
        let workflow = Self { home: lab.at("stepback"), name: format!("test-{}", &stepback::names::random()[..8]) };
        workflow.home.apply_json(json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": workflow.name}, "spec": spec})).await;
        workflow
    }

    /// Of one template of the WorkflowTemplate.
    async fn of(lab: &Lab, template: &str, document: &str) -> Self {
        let parameters = json!([{"name": "document", "value": format!("documents/{document}")}, {"name": "namespace", "value": lab.namespace}]);
        Self::submit(lab, &json!({"workflowTemplateRef": {"name": "stepback"}, "entrypoint": template, "arguments": {"parameters": parameters}})).await
    }

    async fn node(&self, display_name: &str, phase: &str) -> Value {
        let find = async || {
            let workflow = self.home.get("workflows", &self.name).await;
            let mut nodes = workflow["status"]["nodes"].as_object().into_iter().flat_map(|nodes| nodes.values());
            let found = nodes.find(|node| node["displayName"] == display_name && node["phase"] == phase).cloned();
            assert!(
                found.is_some() || workflow["status"]["finishedAt"].is_null(),
                "{display_name} is not {phase}: {}",
                workflow["status"]
            );
            found
        };
        eventually(&format!("{display_name} of {} to be {phase}", self.name), find).await
    }

    async fn output(&self, display_name: &str, phase: &str, parameter: &str) -> String {
        let node = self.node(display_name, phase).await;
        text(&node["outputs"]["parameters"].as_array().unwrap().iter().find(|it| it["name"] == parameter).unwrap()["value"]).to_owned()
    }

    /// As `argo resume` and `argo stop` end a suspended step.
    async fn decide(&self, display_name: &str, phase: &str) {
        let id = self.node(display_name, "Running").await["id"].clone();
        let node = json!({"phase": phase, "finishedAt": "2027-01-01T00:00:00Z"});
        self.home.patch("workflows", &self.name, json!({"status": {"nodes": {text(&id): node}}})).await;
    }
}

/// One test, because the WorkflowTemplate has one name.
#[tokio::test]
async fn r32_every_template_and_example_runs_to_its_end() {
    let etcd = Etcd::start("argo", "guide", 1).await;
    let (lab, checkout, s3) = (&etcd.lab, Checkout::new(&etcd.lab), Proxy::to_s3().await);
    lab.apply(SHOP).await;
    lab.apply(WEB).await;
    lab.patch("secrets", "backups", json!({"stringData": {"AWS_ENDPOINT_URL": s3.url}})).await;
    checkout.edit(
        "argo-workflows/protection.yaml",
        "{name: everything}",
        "{name: everything, labelSelector: {app: shop}}",
    );
    checkout.apply("argo-workflows").await;
    etcd.put("changed", "good").await;
    let keys = etcd.keys_of(0).await;

    let nothing_yet = Workflow::of(lab, "verify", "protection.yaml").await;
    assert_eq!(nothing_yet.output(&nothing_yet.name, "Failed", "outcome").await, "Refused");
    assert_eq!(
        nothing_yet.node(&nothing_yet.name, "Failed").await["children"].as_array().unwrap().len(),
        1,
        "a refusal is not retried"
    );

    // The CronWorkflow's own tick, whose snapshot's pod is deleted in the middle of the upload.
    s3.once(Fault::Hold, |call| call.query.contains("partNumber=1"));
    let mut nightly = Workflow::example(lab, "nightly");
    nightly["spec"]["schedules"] = json!(["* * * * *"]);
    lab.apply_json(nightly).await;
    let home = lab.at("stepback");
    let is_ours = |workflow: &Value| {
        name(workflow).starts_with("stepback-nightly") && workflow.to_string().contains(&lab.namespace)
    };
    let tick = eventually("a tick", async || home.list("workflows").await.into_iter().find(is_ours)).await;
    home.patch("cronworkflows", "stepback-nightly", json!({"spec": {"suspend": true}})).await;
    let tick = Workflow { home: home.clone(), name: name(&tick).into() };
    s3.await_held().await;
    let pods = home.select("pods", &format!("workflows.argoproj.io/workflow={}", tick.name)).await;
    home.delete("pods", name(pods.iter().find(|pod| name(pod).contains("etcd-snapshot")).unwrap())).await;
    assert!(tick.output("snapshot", "Succeeded", "snapshot").await.ends_with(".db"));
    assert_eq!(tick.output("verify", "Succeeded", "set").await, tick.output("capture", "Succeeded", "set").await);
    assert_eq!(
        lab.select("configmaps", "stepback.dev/operation=etcd-snapshot").await.len(),
        1,
        "a retry is the same request"
    );

    let upgrade = Workflow::submit(lab, &Workflow::example(lab, "upgrade")["spec"]).await;
    upgrade.node("upgrade", "Running").await;
    lab.patch("configmaps", "settings", json!({"data": {"colour": "blue", "size": "large"}})).await;
    lab.apply(&WEB.replace("pause:1", "absent:2")).await;
    lab.remove("services", "web").await;
    upgrade.decide("upgrade", "Failed").await;
    assert_eq!(
        upgrade.output("recover", "Succeeded", "set").await,
        upgrade.output("capture", "Succeeded", "set").await
    );
    assert_eq!(lab.get("configmaps", "settings").await["data"], json!({"colour": "red"}));
    assert!(!lab.get("services", "web").await.is_null());
    let web = lab.until("deployments", "web", |web| web["status"]["replicas"] == 1).await;
    assert_eq!(web["spec"]["template"]["spec"]["containers"][0]["image"], "lab.local/pause:1");

    let mut drill = Workflow::example(lab, "drill");
    drill["spec"]["suspend"] = true.into();
    lab.apply(read("argo/examples/drill.yaml").split_once("---\n").unwrap().1).await;
    lab.apply_json(drill.clone()).await;
    let drill = Workflow::submit(lab, &drill["spec"]["workflowSpec"]).await;
    let report: Value = serde_json::from_str(&drill.output("recover", "Succeeded", "report").await).unwrap();
    assert!(
        report["accounting"][0]["created"].as_u64() > Some(0) && !report["notes"].to_string().contains("no right"),
        "{report}"
    );
    drill.node(&drill.name, "Succeeded").await;
    drill.node("delete", "Succeeded").await;
    assert!(lab.get("namespaces", "stepback-drill").await.is_null());

    let damaged = etcd.damage().await;
    let restore = Workflow::submit(lab, &Workflow::example(lab, "approved-restore")["spec"]).await;
    assert!(restore.output("dry-run", "Succeeded", "report").await.contains(r#""outcome":"Planned""#));
    restore.node("approve", "Running").await;
    etcd.assert_holds(&damaged).await;
    etcd.snapshot().cli().await.succeeded();
    restore.decide("approve", "Succeeded").await;
    assert_eq!(restore.output("restore", "Succeeded", "outcome").await, "Succeeded");
    etcd.assert_holds(&keys).await;

    for (template, outcome) in
        [("etcd-restore", "AlreadyDone"), ("etcd-rollback", "Succeeded"), ("release", "Succeeded")]
    {
        let workflow = Workflow::of(lab, template, "restore.yaml").await;
        assert_eq!(workflow.output(&workflow.name, "Succeeded", "outcome").await, outcome);
    }
    etcd.assert_holds(&damaged).await;
    etcd.assert_tidy(&Value::Null).await;
    home.delete("cronworkflows", "stepback-nightly").await;
    etcd.lab.finish().await;
}
