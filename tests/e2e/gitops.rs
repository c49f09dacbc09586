//! Under the real kustomize-controller, and under a stand-in for Argo CD, which cannot be had.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_sdk_s3::presigning::PresigningConfig;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::process::Command;

use crate::lab::etcd::Etcd;
use crate::lab::kills::stop_in;
use crate::lab::overlay::Checkout;
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::run::Report;
use crate::lab::standins::schemaless;
use crate::lab::{Lab, controller, eventually, name, read, sh, text};

const SKIP: &str = "argocd.argoproj.io/skip-reconcile";

/// Does the source-controller's part: serves the checkout as the GitRepository that is named after the test.
pub async fn push(lab: &Lab, checkout: &Checkout) {
    let tarball = tempfile::NamedTempFile::new().unwrap();
    sh(Command::new("tar").arg("-C").arg(checkout.path("")).arg("-czf").arg(tarball.path()).arg(".")).await;
    let bytes = std::fs::read(tarball).unwrap();
    let digest = format!("sha256:{}", hex::encode(Sha256::digest(&bytes)));
    let key = format!("git/{}", &digest[7..]);
    lab.upload("etcd", &key, bytes).await;
    let link = lab
        .s3
        .get_object()
        .bucket("etcd")
        .key(&key)
        .presigned(PresigningConfig::expires_in(Duration::from_secs(3600)).unwrap())
        .await;
    let artifact = json!({"url": link.unwrap().uri(), "revision": format!("main@{digest}"), "digest": digest, "path": key, "lastUpdateTime": "2027-01-01T00:00:00Z"});
    let metadata = json!({"name": lab.namespace, "namespace": "flux-system"});
    lab.apply_json(json!({"apiVersion": "source.toolkit.fluxcd.io/v1", "kind": "GitRepository", "metadata": metadata, "status": {"artifact": artifact}})).await;
}

/// Deletes the Job, and gives the report of the one that the reconciler makes in its place.
async fn recreated(checkout: &Checkout, operation: &str) -> Report {
    let job = checkout.job(operation).await;
    job.lab.remove("jobs", &job.name).await;
    checkout.job(operation).await.finish().await
}

/// The command at the end of a failed restore's advice, run as it is printed.
async fn roll_back_as_told(report: &Report) {
    let command = text(&report.json["hint"]).split("run: ").nth(1).unwrap();
    sh(Command::new("sh").args(["-c", command])).await;
}

const NO_STATEFUL_SETS: &str =
    "{apiVersion: v1, kind: ResourceQuota, metadata: {name: none}, spec: {hard: {count/statefulsets.apps: '0'}}}";

/// Has the Job in Git fail after its teardown, rolls it back, and then restores by a second one.
async fn fail_roll_back_and_restore(
    etcd: &Etcd,
    checkout: &Checkout,
    example: &str,
    commit: impl AsyncFn(),
    is_paused: impl AsyncFn() -> bool,
) {
    let (lab, (mut keys, damaged)) = (&etcd.lab, etcd.snapshot_and_damage().await);
    lab.apply(NO_STATEFUL_SETS).await;
    commit().await;
    let failed = checkout.job("etcd-restore").await;
    let report = failed.finish().await.failed("ApiRejected").says("exceeded quota");
    lab.remove("resourcequotas", "none").await;
    // Several of the reconciler's passes.
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert!(is_paused().await && lab.get("statefulsets", "etcd").await.is_null());

    roll_back_as_told(&report).await;
    assert!(!is_paused().await);
    etcd.assert_holds(&damaged).await;
    recreated(checkout, "etcd-restore").await.already_done().says("rolled back");

    let replaced = checkout.job("etcd-restore").await;
    checkout.edit(&format!("{example}/request.yaml"), "undo-the-damage", "second-try");
    commit().await;
    replaced.lab.until("jobs", &replaced.name, |job| job["metadata"]["uid"] != replaced.uid).await;
    checkout.job("etcd-restore").await.finish().await.succeeded();
    assert!(!is_paused().await);
    etcd.put("since", "K").await;
    keys.insert("since".into(), "K".into());
    for _ in 0..3 {
        recreated(checkout, "etcd-restore").await.already_done();
    }
    etcd.assert_holds(&keys).await;
}

#[tokio::test]
async fn r29_flux_with_the_restore_in_the_databases_own_kustomization() {
    let lab = Lab::new("flux").await;
    let (etcd, checkout, flux) = (Etcd::planned(&lab, 1), Checkout::new(&lab), lab.at("flux-system"));
    checkout.write(
        "data/etcd.yaml",
        &etcd.manifests("config-map", "3.6").iter().map(|it| format!("{it}\n---\n")).collect::<String>(),
    );
    checkout.write("data/kustomization.yaml", "resources: [etcd.yaml]");
    push(&lab, &checkout).await;
    let kustomization = "{apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization, metadata: {name: NAME},
        spec: {sourceRef: {kind: GitRepository, name: NAME}, path: data, interval: 3s, prune: true, wait: true, timeout: 30s}}";
    flux.apply(&kustomization.replace("NAME", &lab.namespace)).await;
    etcd.await_ready().await;

    let commit = async || {
        checkout.write("data/kustomization.yaml", "resources: [etcd.yaml, ../kustomize/examples/flux-restore]");
        push(&lab, &checkout).await;
    };
    let is_paused = async || !flux.get("kustomizations", &lab.namespace).await["spec"]["suspend"].is_null();
    fail_roll_back_and_restore(&etcd, &checkout, "flux-restore", commit, is_paused).await;
    flux.remove("kustomizations", &lab.namespace).await;
    lab.finish().await;
}

#[tokio::test]
async fn flux_applies_a_release_only_after_its_capture() {
    let lab = Lab::with_shop("release").await;
    let (checkout, flux) = (Checkout::new(&lab), lab.at("flux-system"));
    let release = async |version: &str| {
        checkout.write("shop/version.yaml", &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": version, "namespace": lab.namespace}}).to_string());
        push(&lab, &checkout).await;
    };
    release("v2").await;
    let ours = read("kustomize/examples/flux-backup/flux.yaml")
        .replace("name: platform", "name: NAME")
        .replace("name: shop", "name: NAME");
    flux.apply(&ours.replace("NAME", &lab.namespace).replace("10m", "3s")).await;
    lab.until("configmaps", "v2", Value::is_object).await;
    assert_eq!(lab.manifests().await.len(), 1);

    checkout.edit("flux-backup/kustomization.yaml", "before-v2", "before-v3");
    release("v3").await;
    lab.until("configmaps", "v3", Value::is_object).await;
    assert_eq!(lab.manifests().await.len(), 2);
    for name in [lab.namespace.clone(), format!("{}-backup", lab.namespace)] {
        flux.remove("kustomizations", &name).await;
    }
    lab.finish().await;
}

async fn install_argo_cd(lab: &Lab) {
    lab.apply("{apiVersion: v1, kind: Namespace, metadata: {name: argocd}}").await;
    for kind in ["Application", "ApplicationSet"] {
        lab.apply_json(schemaless("argoproj.io", "v1alpha1", kind, "Namespaced")).await;
    }
}

fn tracked(lab: &Lab, mut object: Value) -> Value {
    let (kind, namespace) = (text(&object["kind"]), object["metadata"]["namespace"].as_str().unwrap_or_default());
    let id = format!("{}:apps/{kind}:{namespace}/{}", lab.namespace, name(&object));
    object["metadata"]["annotations"]["argocd.argoproj.io/tracking-id"] = id.into();
    object
}

/// Self-heals: unless it is skipped, it applies what is missing or has other replicas, and replaces a changed Job.
async fn argo_cd(lab: &Lab, git: &Mutex<Vec<Value>>) {
    let wanted = git.lock().unwrap().clone();
    for object in wanted.into_iter().map(|object| tracked(lab, object)) {
        let (resource, there) = (
            format!("{}s", text(&object["kind"]).to_lowercase()),
            lab.at(object["metadata"]["namespace"].as_str().unwrap_or("default")),
        );
        let live = there.get(&resource, name(&object)).await;
        let request = |job: &Value| job["spec"]["template"]["spec"]["volumes"][0]["configMap"]["name"].clone();
        let is_stale = resource == "jobs" && request(&live) != request(&object);
        if !(live.is_null() || is_stale || live["spec"]["replicas"] != object["spec"]["replicas"]) {
            continue;
        }
        if lab.at("argocd").get("applications", &lab.namespace).await["metadata"]["annotations"][SKIP] == "true" {
            return;
        }
        if is_stale {
            there.remove("jobs", name(&object)).await;
        }
        there.apply_json(object).await;
    }
}

#[tokio::test]
async fn r28_r29_argo_cd_with_the_restore_in_the_databases_own_application() {
    let lab = Lab::new("argocd").await;
    install_argo_cd(&lab).await;
    lab.apply(&read("argo/examples/argocd-application.yaml").replace("name: data", "name: NAMESPACE")).await;
    let (etcd, checkout) = (Etcd::planned(&lab, 1), Checkout::new(&lab));
    let git = Arc::new(Mutex::new(etcd.manifests("config-map", "3.6")));
    let its_git = git.clone();
    let argo = controller(&lab, async move |lab| argo_cd(lab, &its_git).await);
    etcd.await_ready().await;

    let commit = async || {
        let restore = checkout.build("argocd-restore").await;
        *git.lock().unwrap() = [etcd.manifests("config-map", "3.6"), restore].concat();
    };
    let is_paused =
        async || !lab.at("argocd").get("applications", &lab.namespace).await["metadata"]["annotations"][SKIP].is_null();
    fail_roll_back_and_restore(&etcd, &checkout, "argocd-restore", commit, is_paused).await;
    drop(argo);
    lab.finish().await;
}

#[tokio::test]
async fn r28_r30_each_sync_takes_a_new_set_that_owes_nothing_to_its_hook() {
    let lab = Lab::with_shop("presync").await;
    let checkout = Checkout::new(&lab);
    lab.apply(&["namespace", "roles"].map(|file| read(&format!("job-templates/setup/{file}.yaml"))).join("---\n"))
        .await;
    let mut hooks = checkout.build("argocd-presync").await;
    assert!(hooks.iter().all(|hook| hook["metadata"]["annotations"]["argocd.argoproj.io/hook"] == "PreSync"));
    hooks.sort_by_key(|hook| hook["metadata"]["annotations"]["argocd.argoproj.io/sync-wave"] != "-1");
    let managers = json!({"app.kubernetes.io/instance": "shop", "app.kubernetes.io/managed-by": "Helm", "kustomize.toolkit.fluxcd.io/name": "shop"});
    let job = hooks.last_mut().unwrap();
    (job["metadata"]["labels"], job["spec"]["template"]["metadata"]["labels"]) = (managers.clone(), managers);

    for _ in 0..2 {
        for hook in &hooks {
            lab.apply_json(tracked(&lab, hook.clone())).await;
        }
        let job = checkout.job("capture").await;
        job.finish().await.succeeded();
        job.lab.remove("jobs", &job.name).await;
    }
    assert_eq!((lab.manifests().await.len(), lab.in_velero("backups").await.len()), (2, 6));
    let mut made =
        [lab.in_velero("backups").await, lab.at("velero").select("configmaps", "stepback.dev/request").await].concat();
    made.retain(|object| object.to_string().contains(&lab.namespace));
    for metadata in made.iter().map(|object| object["metadata"].to_string()) {
        assert!(
            !["ownerReferences", "app.kubernetes.io/", "fluxcd.io", "argoproj.io"]
                .iter()
                .any(|it| metadata.contains(it)),
            "{metadata}"
        );
    }
    lab.finish().await;
}

#[tokio::test]
async fn r29_what_would_not_stay_paused_is_refused_and_anothers_pause_stays() {
    let etcd = Etcd::start("parents", "guide", 1).await;
    let (lab, argocd) = (&etcd.lab, etcd.lab.at("argocd"));
    etcd.snapshot_and_damage().await;
    install_argo_cd(lab).await;
    lab.apply_json(schemaless("helm.toolkit.fluxcd.io", "v2", "HelmRelease", "Namespaced")).await;
    let (restore, ours) = (etcd.restore("back", ""), lab.namespace.as_str());
    let mark = async |metadata: Value| lab.patch("statefulsets", "etcd", json!({"metadata": metadata})).await;

    // Argo CD on another cluster.
    mark(json!({"annotations": {"argocd.argoproj.io/tracking-id": format!("{ours}:apps/StatefulSet:{ours}/etcd")}}))
        .await;
    restore.cli().await.refused("ReconcilerActive").says("is not in this cluster");

    let set = argocd
        .apply_json(json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "ApplicationSet", "metadata": {"name": ours}}))
        .await;
    let owner =
        json!({"apiVersion": set["apiVersion"], "kind": "ApplicationSet", "name": ours, "uid": set["metadata"]["uid"]});
    argocd.apply_json(json!({"apiVersion": set["apiVersion"], "kind": "Application", "metadata": {"name": ours, "ownerReferences": [owner]}})).await;
    restore.cli().await.refused("ReconcilerActive").says("preservedFields");
    argocd.patch("applicationsets", ours, json!({"spec": {"preservedFields": {"annotations": [SKIP]}}})).await;
    restore.job().await.refused("Forbidden").says("stepback-pause in argocd");

    // Tracked by a label now, and paused by a person.
    mark(json!({"annotations": {"argocd.argoproj.io/tracking-id": null}, "labels": {"app.kubernetes.io/instance": ours}})).await;
    argocd
        .set_status(
            "applications",
            ours,
            json!({"status": {"resources": [{"kind": "StatefulSet", "namespace": ours, "name": "etcd"}]}}),
        )
        .await;
    restore.job().await.refused("Forbidden").says("stepback-pause in argocd");
    argocd.patch("applications", ours, json!({"metadata": {"annotations": {SKIP: "true"}}})).await;

    mark(json!({"labels": {"helm.toolkit.fluxcd.io/name": "etcd", "helm.toolkit.fluxcd.io/namespace": ours}})).await;
    let from_git =
        json!({"kustomize.toolkit.fluxcd.io/name": "parent", "kustomize.toolkit.fluxcd.io/namespace": "flux-system"});
    let release = json!({"apiVersion": "helm.toolkit.fluxcd.io/v2", "kind": "HelmRelease", "metadata": {"name": "etcd", "labels": from_git}, "spec": {"suspend": false}});
    let as_flux = kube::api::PatchParams::apply("kustomize-controller");
    lab.api("helmreleases").await.patch("etcd", &as_flux, &kube::api::Patch::Apply(release)).await.unwrap();
    restore.cli().await.refused("ReconcilerActive").says("its parent would undo our pause");
    lab.patch("helmreleases", "etcd", json!({"metadata": {"labels": null}})).await;

    let switches = async || {
        json!([
            lab.get("helmreleases", "etcd").await["spec"]["suspend"],
            argocd.get("applications", ours).await["metadata"]["annotations"][SKIP]
        ])
    };
    let proxy = Proxy::to_api().await;
    proxy.once(Fault::Reject(422), |call| call.is("DELETE", "/statefulsets/"));
    restore.clone().through(&proxy).cli().await.failed("ApiRejected").says("is undone");
    assert_eq!((proxy.landed("PATCH", "/helmreleases/").len(), switches().await), (2, json!([false, "true"])));
    stop_in(&restore, "EtcdRestoreMembersDiscarded").await;
    assert_eq!(switches().await, json!([true, "true"]));
    restore.cli().await.succeeded();
    eventually("the switches to be as they were", async || (switches().await == json!([false, "true"])).then_some(()))
        .await;
    etcd.lab.finish().await;
}
