//! Gates, hooks and Recipes.

use std::path::Path;

use serde_json::json;
use tokio::process::Command;

use crate::lab::proxy::{Fault, Proxy};
use crate::lab::run::Report;
use crate::lab::shop::{definition, vrg};
use crate::lab::{Lab, eventually, read, sh, state, text};

/// Its log shows each hook that has run in it.
const DATABASE: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, labels: {app: web}}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {terminationGracePeriodSeconds: 0, containers: [{name: web, image: 'lab.local/pause:1'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: db, labels: {app: db}}
spec: {terminationGracePeriodSeconds: 0, containers: [{name: db, image: 'lab.local/busybox:1', command: [/bin/sleep, 1d]}]}
";

const FROZEN: &str = "
captureOrder:
  - {name: flush, exec: {name: db, command: [/bin/sh, -c, 'echo flush >/proc/1/fd/1']}}
  - name: freeze
    exec: {labelSelector: {app: db}, command: [/bin/sh, -c, 'echo freeze >/proc/1/fd/1'], undo: [/bin/sh, -c, 'echo thaw >/proc/1/fd/1']}
  - {name: stop, scale: {resource: deployments, name: web}}
  - {name: all, includedResources: [cm, deployments]}
";

async fn with_database(name: &str) -> Lab {
    let lab = Lab::with_shop(name).await;
    lab.apply(DATABASE).await;
    lab.until("pods", "db", |pod| pod["status"]["phase"] == "Running").await;
    lab
}

async fn assert_state(lab: &Lab, hooks: &str, replicas: u64) {
    let has_run = async || (lab.log("db", None).await.replace('\n', " ").trim() == hooks).then_some(());
    eventually(&format!("the hooks {hooks}"), has_run).await;
    assert_eq!(lab.get("deployments", "web").await["spec"]["replicas"], replicas);
}

/// Runs the command in a report's hint as it is printed, with the document back where that run had it.
async fn run_hint(report: &Report, document: &str) -> String {
    let words = shlex::split(text(&report.json["hint"]).split('`').nth(1).unwrap()).unwrap();
    let path = Path::new(words.iter().skip_while(|word| *word != "-f").nth(1).unwrap());
    std::fs::create_dir(path.parent().unwrap()).unwrap();
    std::fs::write(path, document).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_stepback"));
    let printed = sh(command.args(&words[1..]).env("KUBECONFIG", state().join("kubeconfig"))).await;
    std::fs::remove_dir_all(path.parent().unwrap()).unwrap();
    printed
}

#[tokio::test]
async fn a_hook_is_taken_back_on_failure_on_sigterm_and_after_sigkill() {
    let (lab, proxy) = (with_database("undo").await, Proxy::to_api().await);
    let capture = lab.run("capture", &vrg(FROZEN)).id("one").through(&proxy);
    let at_backup = |fault| proxy.once(fault, |call| call.is("POST", "/backups"));
    at_backup(Fault::Reject(403));
    capture.cli().await.failed("ApiRejected");
    assert_state(&lab, "flush freeze thaw", 2).await;

    let stopped_by = async |signal| {
        at_backup(Fault::Hold);
        let process = capture.spawn();
        proxy.await_held().await;
        process.signal(signal).await;
        process
    };
    stopped_by("TERM").await.finish().await.interrupted("Terminated");
    assert_state(&lab, "flush freeze thaw freeze thaw", 2).await;
    let _killed = stopped_by("KILL").await;
    assert_state(&lab, "flush freeze thaw freeze thaw freeze", 0).await;

    // The next tick is another request, and a Job with the shipped rights.
    let next = lab.run("capture", &vrg(FROZEN)).id("two");
    next.job().await.refused("Forbidden").says("stepback-hooks");
    lab.apply_json(next.localised("kustomize/components/hooks/binding.yaml").remove(0)).await;
    next.job().await.succeeded().says("had left the hook 'freeze' in force");
    assert_state(&lab, "flush freeze thaw freeze thaw freeze thaw flush freeze thaw", 2).await;

    // It was captured with no replicas.
    lab.remove("deployments", "web").await;
    let gated = vrg("recoverOrder: [{waitFor: [{resource: deployments}]}]");
    assert!(lab.run("recover", &gated).job().await.succeeded().steps().contains(&"Wait-1--all"));
    assert_eq!(lab.get("deployments", "web").await["status"]["availableReplicas"], 2);
    lab.finish().await;
}

#[tokio::test]
async fn a_hangup_undoes_hooks_and_those_that_a_kill_leaves_are_shown_harmless_to_other_sets_and_released() {
    let (lab, proxy) = (with_database("left-over").await, Proxy::to_api().await);
    let capture = lab.run("capture", &vrg(FROZEN)).id("one");
    let stopped_by = async |signal| {
        proxy.once(Fault::Hold, |call| call.is("POST", "/backups"));
        let process = capture.clone().through(&proxy).spawn();
        proxy.await_held().await;
        process.signal(signal).await;
        process
    };
    stopped_by("HUP").await.finish().await.interrupted("Terminated").says("SIGHUP");
    stopped_by("QUIT").await.finish().await.interrupted("Terminated").says("SIGQUIT");
    assert_state(&lab, "flush freeze thaw freeze thaw", 2).await;
    let _killed = stopped_by("KILL").await;
    let status = capture.to("status").cli().await.succeeded();
    let active = json!([{"hook": "freeze", "requestId": "one"}, {"hook": "stop", "requestId": "one"}]);
    assert_eq!(status.json["activeHooks"], active);

    let other = "{kind: VolumeReplicationGroup, metadata: {name: other, namespace: NAMESPACE},
        spec: {kubeObjectProtection: {captureOrder: [{name: all, includedResources: [deployments]}]}}}";
    let copy = lab.at(&format!("{}-drill", lab.namespace));
    lab.run("capture", other).cli().await.succeeded();
    lab.run("recover", other).option("into-namespace", &copy.namespace).cli().await.succeeded();
    assert_eq!(copy.get("deployments", "web").await["spec"]["replicas"], 2);
    assert_state(&lab, "flush freeze thaw freeze thaw freeze", 0).await;

    lab.run("release", &vrg("keep: 1")).cli().await.failed("HookFailed").says("not undone: freeze, stop");
    let release = lab.run("release", &vrg(FROZEN));
    release.cli().await.succeeded().says("'freeze' in force, which is now taken back");
    assert_state(&lab, "flush freeze thaw freeze thaw freeze thaw", 2).await;
    assert_eq!(capture.to("status").cli().await.succeeded().json["activeHooks"], json!([]));
    release.cli().await.already_done();
    lab.finish().await;
}

#[tokio::test]
async fn an_undo_that_fails_fails_each_run_until_it_succeeds_or_is_released() {
    let lab = with_database("stuck").await;
    let shell = |line: &str| format!("[/bin/sh, -c, '{line} >/proc/1/fd/1']");
    let document = |freeze: &str, thaw: &str| {
        let exec = format!("{{name: db, command: {}, undo: {}}}", shell(freeze), shell(thaw));
        vrg(&format!(
            "captureOrder: [{{name: it, onError: continue, exec: {exec}}}, {{name: all, includedResources: [cm]}}]"
        ))
    };
    let stuck = lab.run("capture", &document("echo freeze", "false"));
    let mended = lab.run("capture", &document("echo freeze", "echo thaw"));
    stuck.clone().id("one").cli().await.failed("HookFailed").says("the undo of the hook 'it'");
    stuck.clone().id("two").cli().await.failed("HookFailed").says("the request 'one' had left");
    assert_state(&lab, "freeze", 2).await;
    mended.cli().await.succeeded().says("which is now taken back");
    assert_state(&lab, "freeze thaw freeze thaw", 2).await;

    stuck.clone().id("three").cli().await.failed("HookFailed").says("stepback release");
    stuck.to("release").cli().await.succeeded().says("no run will undo");
    // With nothing to undo, the undo's failure means nothing.
    lab.run("capture", &document("false", "false")).cli().await.succeeded().says("the undo of the hook 'it'");
    assert_state(&lab, "freeze thaw freeze thaw freeze", 2).await;
    lab.finish().await;
}

#[tokio::test]
async fn r16_a_hook_or_gate_with_nothing_to_act_on_fails_and_passes_once_there_is() {
    let lab = with_database("r16").await;
    let hook = |fields: &str| lab.run("capture", &vrg(&format!("captureOrder: [{{name: it, {fields}}}]")));
    hook("exec: {labelSelector: {app: bd}, command: /bin/true}")
        .cli()
        .await
        .failed("HookFailed")
        .says("no pods with app=bd");
    hook("exec: {name: db, command: [/bin/sleep, '60']}, timeout: 1s")
        .cli()
        .await
        .failed("HookFailed")
        .says("1s passed");
    let failing = r#"exec: {name: db, command: [/bin/sh, -c, 'echo locked >&2; exit 3 # hunter2']}"#;
    hook(failing).cli().await.failed("HookFailed").says("ended with 3: locked");
    hook(&format!("{failing}, onError: continue")).cli().await.succeeded().says("ended with 3");

    let order = "recoverOrder: [{includedResources: [cm], waitFor: [{resource: cm, name: go, jsonPath: '{.data.state} == ready', timeout: 2s}]}]";
    let recover = lab.run("recover", &vrg(order)).id("one");
    recover.cli().await.failed("GateFailed").says("no configmaps named go");
    lab.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: go}, data: {state: warming}}").await;
    recover.cli().await.failed("GateFailed").says("ConfigMap go").says("is warming");

    let capture = lab.run("capture", &vrg(order));
    let blocked = capture.cli().await.refused("TargetHeld").says("recover request 'one'");
    assert!(run_hint(&blocked, &vrg(order)).await.contains("'one': recover is Failed"));
    capture.to("release").cli().await.succeeded();
    capture.clone().option("dry-run", "true").cli().await.planned();
    lab.patch("configmaps", "go", json!({"data": {"state": "ready"}})).await;
    recover.cli().await.succeeded();
    lab.finish().await;
}

#[tokio::test]
async fn a_job_that_has_failed_fails_its_gate_while_another_still_waits() {
    let lab = Lab::new("failed-job").await;
    for (name, is_suspended) in [("a-waits", true), ("b-fails", false)] {
        let pod = json!({"restartPolicy": "Never", "containers": [{"name": "it", "image": "lab.local/busybox:1", "command": ["/bin/false"]}]});
        let spec = json!({"suspend": is_suspended, "backoffLimit": 0, "template": {"spec": pod}});
        lab.apply_json(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}))
            .await;
    }
    let capture = lab.run("capture", &vrg("captureOrder: [{name: done, check: {resource: jobs}}]"));
    capture.cli().await.failed("GateFailed").says("Job b-fails has failed");
    lab.finish().await;
}

#[tokio::test]
async fn r2_r3_nothing_of_a_step_is_written_before_the_gate_of_the_one_before() {
    let mut lab = Lab::new("r2").await;
    let group = format!("{}.example.com", lab.namespace);
    for kind in ["Alpha", "Zeta"] {
        lab.apply(&definition(kind, &group)).await;
        lab.apply(&format!("{{apiVersion: {group}/v1alpha1, kind: {kind}, metadata: {{name: it}}, status: {{conditions: [{{type: Ready, status: 'True'}}]}}}}")).await;
    }
    lab.own_velero(None, crate::lab::S3).await;
    let order = "recoverOrder: [{includedResources: [zeta], waitFor: [{resource: zeta, condition: Ready}]}, {includedResources: [alpha]}]";
    let (recover, proxy) = (lab.run("recover", &vrg(order)), Proxy::to_api().await);
    recover.to("capture").cli().await.succeeded();
    lab.remove("zetas", "it").await;
    lab.remove("alphas", "it").await;
    // A webhook whose server has not started.
    let webhook = format!(
        "{{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {{name: NAMESPACE}}, webhooks: [{{
          name: {group}, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {{service: {{namespace: NAMESPACE, name: absent}}}},
          rules: [{{operations: [CREATE], apiGroups: [{group}], apiVersions: ['*'], resources: [alphas]}}]}}]}}"
    );
    lab.apply(&webhook).await;

    let (process, attempts) =
        (recover.through(&proxy).spawn(), || proxy.calls().iter().filter(|call| call.is("POST", "/alphas")).count());
    let is_at_gate = async || {
        proxy.calls().iter().any(|call| call.is("GET", "/zetas") && call.query.contains("watch")).then_some(())
    };
    eventually("the gate", is_at_gate).await;
    assert_eq!(attempts(), 0);
    lab.patch("zetas", "it", json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})).await;
    eventually("the step to be tried again", async || (attempts() > 5).then_some(())).await;
    lab.remove("validatingwebhookconfigurations", &lab.namespace).await;
    process.finish().await.succeeded();
    assert_eq!(lab.names("alphas").await, ["it"]);
    lab.finish().await;
}

#[tokio::test]
async fn a_recipe_runs_from_the_file_or_from_the_cluster() {
    let lab = with_database("recipe").await;
    let both = read("tests/fixtures/documents/recipe.yaml");
    let (document, recipe) = both.split_once("---\n").unwrap();
    lab.run("capture", document).cli().await.refused("NotFound").says("neither in the file nor in the cluster");
    lab.apply(&definition("Recipe", "ramendr.openshift.io")).await;
    lab.apply(recipe).await;
    let steps = lab.run("capture", document).cli().await.succeeded().steps()[..6].join(" ");
    assert_eq!(
        steps,
        "Hook--db/quiesce Backup--config Hook--web/down Backup--workloads Undo--web/down Undo--db/quiesce"
    );
    assert_state(&lab, "quiesce orders resume", 2).await;

    let no_inverses = both.replacen("        - hook: web/up\n        - hook: db/resume\n", "", 1);
    assert_ne!(no_inverses, both);
    assert_eq!(lab.run("capture", &no_inverses).cli().await.succeeded().steps()[..6].join(" "), steps);
    assert_state(&lab, "quiesce orders resume quiesce orders resume", 2).await;

    lab.remove("namespaces", &lab.namespace).await;
    lab.run("recover", &both).cli().await.succeeded();
    assert_eq!(
        (lab.colour().await, &lab.get("deployments", "web").await["status"]["readyReplicas"]),
        (json!("red"), &json!(2))
    );
    let foreign = both.replace("NS: [NAMESPACE]", "NS: [other]");
    lab.run("capture", &foreign).cli().await.refused("InvalidDocument").says("names the namespace other");
    let unhonoured = both.replace("type: resource,", "type: resource, nameSelector: x,");
    lab.run("validate", &unhonoured).cli().await.refused("InvalidDocument").says("nameSelector");
    lab.finish().await;
}
