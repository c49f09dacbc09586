//! `capture` and `verify`, against real Velero and MinIO.

use serde_json::json;

use crate::lab::kills::kill_in_every_step;
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::shop::{THREE_GROUPS, definition, vrg};
use crate::lab::{Lab, S3, eventually, name, text};

#[tokio::test]
async fn r17_killed_in_every_step_latest_is_always_whole_and_no_backup_is_repeated() {
    let lab = Lab::with_shop("capture-kills").await;
    let (capture, proxy) = (lab.run("capture", &vrg(THREE_GROUPS)), Proxy::to_api().await);
    capture.clone().id("first").cli().await.succeeded();

    let mut latest = Vec::new();
    let check = async || latest.push(capture.to("verify").cli().await.succeeded().json["set"].clone());
    let report = kill_in_every_step(&capture.clone().id("second"), &proxy, check).await;

    assert_eq!(
        report.steps(),
        ["Backup--config", "Backup--secrets", "Backup--rest", "BackupFoundation", "Commit", "Prune"]
    );
    assert_eq!(latest.split_off(latest.len() - 2), ["second"; 2], "the last kills come after the manifest is written");
    assert!(latest.iter().all(|set| set == "first"), "{latest:?}");
    assert_eq!(lab.groups_in("backups").await, ["config", "secrets", "rest", "foundation"].repeat(2));
    capture.to("verify").job().await.succeeded();
    lab.finish().await;
}

#[tokio::test]
async fn what_would_silently_capture_nothing_is_refused_before_any_backup() {
    let lab = Lab::with_shop("capture-refusals").await;
    let capture =
        |group: &str| lab.run("capture", &vrg(&format!("captureOrder: [{{name: all}}, {{name: second, {group}}}]")));

    capture("includedResources: [Secrit]")
        .cli()
        .await
        .refused("UnknownType")
        .says("group 'second': 'secrit' matches no type; the nearest is Secret");
    capture("excludedResources: ['*.nowhere.example']").cli().await.refused("UnknownType");
    capture("labelSelector: {app: shoop}").cli().await.refused("NothingSelected").says("allowEmpty");
    capture("").option("storage-location", "other").cli().await.refused("LocationUnusable").says("no 'other'");
    capture("")
        .option("velero-namespace", "default")
        .cli()
        .await
        .refused("LocationUnusable")
        .says("--velero-namespace");
    capture("").option("velero-namespace", "nowhere").cli().await.refused("NotFound").says("--velero-namespace");
    capture("").option("namespace", "nowhere").cli().await.refused("NotFound").says("namespace nowhere does not exist");
    capture("").option("dry-run", "true").cli().await.planned();
    assert_eq!(lab.in_velero("backups").await.len(), 0);
    capture("").to("status").cli().await.refused("RequestNotFound");

    capture("labelSelector: {app: shoop}, allowEmpty: true").cli().await.succeeded();
    lab.finish().await;
}

#[tokio::test]
async fn r6_a_job_in_the_protected_namespace_is_not_in_its_own_backup() {
    let lab = Lab::with_shop("r6").await;
    let capture = lab.run("capture", &vrg("{}")).inside_the_target();
    let job = capture.start_job().await;
    let report = job.finish().await.succeeded();

    assert_eq!(report.json["requestId"], job.uid);
    let mirrored = &lab.get("jobs", &job.name).await["metadata"]["annotations"];
    assert_eq!((text(&mirrored["stepback.dev/phase"]), text(&mirrored["stepback.dev/progress"])), ("Succeeded", "4/4"));
    let manifest: serde_json::Value =
        serde_json::from_slice(&lab.download("velero", &lab.manifests().await[0]).await).unwrap();
    let held = manifest["groups"][0]["objects"].as_object().unwrap();
    assert!(held.contains_key("secrets"), "{held:?}");
    assert!(
        !["pods", "jobs.batch", "leases.coordination.k8s.io"].iter().any(|ours| held.contains_key(*ours)),
        "{held:?}"
    );
    lab.finish().await;
}

#[tokio::test]
async fn r7_a_type_that_velero_has_not_discovered_is_captured_once_it_has() {
    let (mut lab, s3) = (Lab::with_shop("r7").await, Proxy::to_s3().await);
    lab.own_velero(None, &s3.url).await;
    lab.apply(&definition("Widget", "NAMESPACE.example")).await;
    for number in 1..=3 {
        lab.apply(&format!("{{apiVersion: NAMESPACE.example/v1alpha1, kind: Widget, metadata: {{name: w{number}}}}}"))
            .await;
    }
    let capture =
        lab.run("capture", &vrg("captureOrder: [{name: widgets, includedResources: [widget.NAMESPACE]}]")).id("now");
    let job = capture.start_job().await;

    let waits = async || {
        capture
            .to("status")
            .cli()
            .await
            .json
            .to_string()
            .contains("waiting for Velero to discover widgets.")
            .then_some(())
    };
    eventually("status to say what the capture waits for", waits).await;
    assert_eq!(lab.manifests().await.len(), 0);
    // The restart cuts short the deletion of a rejected attempt.
    s3.once(Fault::Hold, |call| call.is("DELETE", "-widgets-"));
    s3.await_held().await;
    lab.restart_velero().await;

    assert_eq!(job.finish().await.succeeded().json["objects"], 3);
    assert_eq!(lab.groups_in("backups").await, ["widgets", "foundation"], "rejected attempts are deleted");
    lab.finish().await;
}

#[tokio::test]
async fn r8_r9_r10_a_backup_that_is_not_good_ends_the_run_and_publishes_nothing() {
    let (mut lab, s3, api) = (Lab::with_shop("r9").await, Proxy::to_s3().await, Proxy::to_api().await);
    lab.own_velero(None, &s3.url).await;
    let capture = lab.run("capture", &vrg(THREE_GROUPS)).id("one").through(&api);
    let only_up_to = async |groups: &[&str]| {
        assert_eq!(lab.groups_in("backups").await, groups);
        assert_eq!(lab.manifests().await.len(), 0);
    };

    s3.rule(|call| {
        if call.is("PUT", "-config-") && call.path.ends_with(".tar.gz") { Fault::Reject(403) } else { Fault::None }
    });
    capture.cli().await.failed("BackupFailed").says("is Failed: ").says("injected fault");
    only_up_to(&["config"]).await;

    // The upload that would make its stored phase final.
    s3.rule(|call| {
        if call.is("PUT", "-secrets-") && call.body["status"]["phase"] == "Completed" {
            Fault::Reject(403)
        } else {
            Fault::None
        }
    });
    capture.cli().await.failed("SetDamaged").says("Finalizing");
    only_up_to(&["config", "secrets"]).await;
    s3.heal();

    let hooked = "{apiVersion: v1, kind: Pod, metadata: {name: hooked, annotations: {pre.hook.backup.velero.io/command: /bin/false}},
        spec: {terminationGracePeriodSeconds: 1, containers: [{name: main, image: 'lab.local/busybox:1', args: [-c, sleep 999]}]}}";
    lab.apply(hooked).await;
    lab.until("pods", "hooked", |pod| pod["status"]["phase"] == "Running").await;
    capture.cli().await.failed("BackupFailed").says("PartiallyFailed").says("executing hook").says("allowPartial");
    only_up_to(&["config", "secrets", "rest"]).await;

    let tolerant = vrg(&THREE_GROUPS.replace("name: rest", "name: rest, allowPartial: true"));
    lab.run("capture", &tolerant).id("one").cli().await.succeeded().says("executing hook");
    assert_eq!(lab.manifests().await.len(), 1);

    // Last, because a failed validation can wedge Velero's queue.
    api.rule(|call| {
        let mut backup = call.body.clone();
        backup["spec"]["excludedResources"] = json!(["*"]);
        if call.is("POST", "/backups") { Fault::Rewrite(backup) } else { Fault::None }
    });
    capture.id("two").cli().await.failed("BackupFailed").says("FailedValidation: Invalid included/excluded");
    assert_eq!((lab.in_velero("backups").await.len(), lab.manifests().await.len()), (5, 1));
    lab.finish().await;
}

#[tokio::test]
async fn r11_a_stuck_velero_is_described_and_its_restart_costs_one_group() {
    let (mut lab, s3) = (Lab::with_shop("r11").await, Proxy::to_s3().await);
    lab.own_velero(None, &s3.url).await;
    let capture = lab.run("capture", &vrg(THREE_GROUPS)).id("one");
    s3.once(Fault::Hold, |call| call.is("PUT", "-secrets-"));

    let stuck = capture.spawn();
    s3.await_held().await;
    stuck.signal("TERM").await;
    stuck.finish().await.interrupted("Terminated");
    capture
        .clone()
        .option("timeout", "5s")
        .cli()
        .await
        .interrupted("TimedOut")
        .says("Backup--secrets")
        .says("(InProgress, ")
        .says(" items)");
    let before = lab.in_velero("backups").await;

    let resumed = capture.spawn();
    lab.restart_velero().await;
    resumed.finish().await.succeeded();
    let after = lab.in_velero("backups").await;
    assert_eq!(lab.groups_in("backups").await, ["config", "secrets", "rest", "foundation"]);
    assert_eq!(name(&after[0]), name(&before[0]));
    assert_ne!(name(&after[1]), name(&before[1]));
    lab.finish().await;
}

#[tokio::test]
async fn a_type_that_is_removed_under_a_backup_costs_one_attempt() {
    let (mut lab, proxy) = tokio::join!(Lab::with_shop("removed-type"), Proxy::to_api());
    lab.apply(&definition("Passing", "NAMESPACE.example")).await;
    lab.own_velero(None, S3).await;
    proxy.once(Fault::Pause, |call| call.is("POST", "/backups"));
    let capture = lab
        .run("capture", &vrg("captureOrder: [{name: all, includedResources: [cm, passings]}]"))
        .through(&proxy)
        .spawn();
    proxy.await_held().await;
    // Velero learns of a removal only every five minutes.
    lab.remove("customresourcedefinitions", &format!("passings.{}.example", lab.namespace)).await;
    proxy.resume();
    assert!(capture.finish().await.succeeded().log.contains("taking it again"));
    assert_eq!(lab.groups_in("backups").await, ["all", "foundation"]);
    lab.finish().await;
}

#[tokio::test]
async fn one_changed_byte_fails_verify_and_refuses_recover() {
    let lab = Lab::with_shop("damage").await;
    let capture = lab.run("capture", &vrg(THREE_GROUPS));
    capture.clone().id("one").cli().await.succeeded();
    let from_the_bucket_alone = |operation| lab.run(operation, "").on_bucket(S3, "s3://velero/lab");
    from_the_bucket_alone("verify").cli().await.succeeded();
    assert_eq!(from_the_bucket_alone("list").cli().await.succeeded().json["sets"][0]["groups"][2]["name"], "rest");

    let backup = name(&lab.in_velero("backups").await[2]).to_owned();
    let files = lab.keys("velero", &format!("lab/backups/{backup}/")).await;
    assert!(files.len() >= 5, "{files:?}");
    for key in &files {
        let good = lab.download("velero", key).await;
        let mut bad = good.clone();
        // Within gzip's header, where no checksum of its own covers it.
        bad[5] ^= 1;
        lab.upload("velero", key, bad).await;
        from_the_bucket_alone("verify").cli().await.failed("SetDamaged").says(key);
        capture.to("recover").cli().await.refused("SetDamaged").says(key);
        lab.upload("velero", key, good).await;
    }
    lab.s3.delete_object().bucket("velero").key(&files[0]).send().await.unwrap();
    capture.to("recover").cli().await.refused("SetDamaged").says("is not in the bucket");
    assert_eq!(lab.in_velero("restores").await.len(), 0);
    lab.finish().await;
}
