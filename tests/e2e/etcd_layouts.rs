//! The layouts that people run, alive and dead.

use std::os::unix::fs::MetadataExt;

use etcd_client::{AlarmAction, AlarmOptions, AlarmType, Txn, TxnOp};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher::{self, Event};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::lab::etcd::{Etcd, container, is_ready, ops};
use crate::lab::kills::stop_in;
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::{NODE, eventually, name, project, sh, state, text};

#[tokio::test]
async fn r19_r24_the_guides_layout_stays_one_cluster_as_each_pod_is_replaced() {
    let etcd = Etcd::start_with("guide", "guide", 3, "3.5", |_| {}).await;
    let (keys, _) = etcd.snapshot_and_damage().await;
    let before = etcd.setup().await;
    etcd.restore("back", "").job().await.succeeded();

    let cluster = etcd.assert_holds(&keys).await;
    for index in 0..3 {
        etcd.lab.remove("pods", &format!("etcd-{index}")).await;
        etcd.await_ready().await;
    }
    assert_eq!(etcd.assert_holds(&keys).await, cluster);
    assert_eq!(etcd.setup().await.workload, before.workload);
    etcd.assert_tidy(&Value::Null).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn kamajis_layout_with_mutual_tls_auth_and_ordered_pods() {
    let on_delete = |workload: &mut Value| workload["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
    let mut etcd = Etcd::start_with("kamaji", "kamaji", 3, "3.6", on_delete).await;
    // With this probe, a first member that is started in order is never ready without the second.
    let gated = |workload: &mut Value| {
        on_delete(workload);
        container(workload)["readinessProbe"] =
            json!({"httpGet": {"path": "/readyz", "port": 2381}, "periodSeconds": 1});
    };
    etcd.deploy("kamaji", "3.6", gated).await;
    etcd.snapshot().cli().await.succeeded();

    // The members' own certificate no longer does.
    etcd.turn_on_auth("hunter2").await;
    etcd.snapshot().cli().await.refused("EtcdRejected").says("credentialsSecret");
    let files = &etcd.pki.as_ref().unwrap().0;
    etcd.secret("root", json!({"tls.crt": files["root.crt"], "tls.key": files["root.key"]})).await;
    let as_root = |operation, spec: &str| {
        etcd.lab.run(operation, &ops("back", &format!("credentialsSecret: {{name: root}}, {spec}")))
    };
    etcd.put("changed", "good").await;
    let keys = etcd.keys_of(0).await;
    as_root("etcd-snapshot", "type: Snapshot, snapshot: {repository: {name: backups}}").job().await.succeeded();
    etcd.damage().await;

    let before = etcd.setup().await;
    etcd.restore("back", "").cli().await.refused("SnapshotUnusable").says("none of our credentials");
    let restore = as_root("etcd-restore", "type: Restore, restore: {fullDBRepository: {name: backups}}");
    stop_in(&restore, "EtcdRestoreMembersHealthy").await;
    let pods = etcd.pod_uids().await;
    restore.job().await.succeeded();
    etcd.assert_holds(&keys).await;
    assert_eq!((etcd.setup().await.workload, etcd.pod_uids().await), (before.workload, pods));
    etcd.assert_tidy(&Value::Null).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn files_belong_to_the_images_user_alone_after_a_restore_and_a_rollback() {
    const IMAGE: &str = "lab.local/etcd-as-4321:3.6";
    let root = tempfile::tempdir().unwrap();
    let build =
        r#"install -D "$(command -v etcd)" "$2/usr/local/bin/etcd" && chmod -R a+rX "$2" && "$0" image "$1" "$2""#;
    let mut command = Command::new("sh");
    sh(command
        .args(["-c", build])
        .arg(project("tests/lab/cluster"))
        .arg(IMAGE)
        .arg(root.path())
        .env("IMAGE_USER", "4321"))
    .await;
    let unnamed_user = |workload: &mut Value| {
        container(workload)["image"] = IMAGE.into();
        workload["spec"]["template"]["spec"]["securityContext"] = json!({"runAsNonRoot": true});
    };
    let etcd = Etcd::start_with("image-user", "guide", 1, "3.6", unnamed_user).await;
    let (good, damaged) = etcd.snapshot_and_damage().await;

    let restore = etcd.restore("back", "keepOldVolumes: true");
    for (run, keys) in [(restore.clone(), good), (restore.to("etcd-rollback"), damaged)] {
        run.cli().await.succeeded();
        etcd.assert_holds(&keys).await;
        let folder = etcd.folder("etcd-data-etcd-0").await;
        for path in ["member", "member/snap", "member/snap/db", "wal", "wal/0000000000000000-0000000000000000.wal"] {
            let file = folder.join(path).metadata().unwrap();
            assert_eq!((file.uid(), file.mode() & 0o077), (4321, 0), "{path}");
        }
    }
    etcd.lab.finish().await;
}

/// With auth on, and the side file that the chart's own entrypoint would have written.
pub async fn bitnami(name: &str) -> Etcd {
    let mut etcd = Etcd::start(name, "bitnami", 3).await;
    etcd.turn_on_auth("hunter2-first").await;
    for index in 0..3 {
        let id = etcd.ask(index, async |client| client.status().await).await.header().unwrap().member_id();
        std::fs::write(etcd.folder(&format!("data-etcd-{index}")).await.join("data/member_id"), format!("{id:x}"))
            .unwrap();
    }
    etcd
}

#[tokio::test]
async fn r22_r23_bitnamis_layout_with_a_rotated_password_and_a_hook_that_removes_members() {
    let mut etcd = bitnami("bitnami").await;
    let (keys, _) = etcd.snapshot_and_damage().await;
    etcd.ask(0, async |client| client.user_change_password("root", "hunter2-second").await).await;
    etcd.secret("etcd-root", json!({"etcd-root-password": "hunter2-second"})).await;
    std::fs::write(etcd.folder("data-etcd-1").await.join("member_removal.log"), "Member 1 removed from cluster 2")
        .unwrap();
    let pods = etcd.pod_uids().await;

    etcd.restore("back", "").cli().await.refused("SnapshotUnusable").says("from the snapshot's time");
    assert_eq!(etcd.pod_uids().await, pods);

    etcd.secret("as-it-was", json!({"password": "hunter2-first"})).await;
    let restore = ops(
        "back",
        "type: Restore, credentialsSecret: {name: as-it-was}, restore: {fullDBRepository: {name: backups}}",
    );
    let report = etcd.lab.run("etcd-restore", &restore).job().await.succeeded().says("is not the snapshot's");
    assert_eq!(report.json["keptVolumes"], json!([]), "the chart's own files are no reason to keep a volume");
    etcd.password = Some("hunter2-first".into());
    etcd.assert_holds(&keys).await;
    let id = etcd.ask(1, async |client| client.status().await).await.header().unwrap().member_id();
    assert_eq!(
        std::fs::read_to_string(etcd.folder("data-etcd-1").await.join("data/member_id")).unwrap().trim(),
        format!("{id:x}")
    );
    etcd.lab.finish().await;
}

#[tokio::test]
async fn the_operators_layout_is_restored_once_its_owner_is_stopped_and_regrows_with_auth_on() {
    let mut etcd = Etcd::start("operator", "operator", 2).await;
    etcd.turn_on_auth("hunter2").await;
    etcd.secret("root", json!({"username": "root", "password": "hunter2\n"})).await;
    let as_root = |operation, spec: &str| {
        etcd.lab.run(operation, &ops("back", &format!("credentialsSecret: {{name: root}}, {spec}")))
    };
    etcd.put("changed", "good").await;
    let keys = etcd.keys_of(0).await;
    as_root("etcd-snapshot", "type: Snapshot, snapshot: {repository: {name: backups}}").cli().await.succeeded();
    etcd.damage().await;

    let owner = etcd.lab.get("secrets", "root").await;
    let owner = json!({"apiVersion": "v1", "kind": "Secret", "name": "root", "uid": owner["metadata"]["uid"], "controller": true});
    etcd.lab.patch("statefulsets", "etcd", json!({"metadata": {"ownerReferences": [owner]}})).await;
    let restore = as_root("etcd-restore", "type: Restore, restore: {fullDBRepository: {name: backups}}");
    restore.cli().await.refused("UnsupportedLayout").says("stepback.dev/owner-stopped=true");
    let before = etcd.setup().await;

    etcd.lab
        .patch("statefulsets", "etcd", json!({"metadata": {"annotations": {"stepback.dev/owner-stopped": "true"}}}))
        .await;
    restore.job().await.succeeded();
    etcd.assert_holds(&keys).await;
    assert!(etcd.folder("etcd-data-etcd-0").await.join("etcd-0/member/snap/db").exists());
    assert_eq!(etcd.setup().await.workload, before.workload);
    etcd.lab.finish().await;
}

#[tokio::test]
async fn r23_five_members_that_are_dead_in_every_way() {
    let etcd = Etcd::start("dead", "guide", 5).await;
    let (lab, (keys, _)) = (&etcd.lab, etcd.snapshot_and_damage().await);
    // Three crash for ever, which leaves the rest without quorum, and one of those has lost its claim.
    for index in 0..3 {
        let pod = format!("etcd-{index}");
        std::fs::write(etcd.folder(&format!("etcd-data-{pod}")).await.join("member/snap/db"), "ruined".repeat(9999))
            .unwrap();
        lab.remove("pods", &pod).await;
    }
    lab.delete("persistentvolumeclaims", "etcd-data-etcd-4").await;
    lab.until("pods", "etcd-0", |pod| pod["status"]["containerStatuses"][0]["restartCount"].as_u64() > Some(0)).await;
    let first = etcd.restore("first", "").cli().await.succeeded();
    etcd.assert_holds(&keys).await;

    // Scaled to zero with no claims, it tells nothing of itself, and its revision must still rise.
    etcd.damage().await;
    lab.patch("statefulsets", "etcd", json!({"spec": {"replicas": 0}})).await;
    for claim in lab.names("persistentvolumeclaims").await {
        lab.remove("persistentvolumeclaims", &claim).await;
    }
    let second = etcd.restore("second", "").cli().await.succeeded();
    etcd.assert_holds(&keys).await;
    assert!(second.json["revision"].as_i64() > first.json["revision"].as_i64().map(|revision| revision + 3));
    assert_eq!(lab.get("statefulsets", "etcd").await["spec"]["replicas"], 5);
    assert!(first.json["keptVolumes"].as_array().unwrap().len() >= 4, "a dead cluster cannot be saved");
    etcd.assert_tidy(&first.json["keptVolumes"]).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn strict_scheduling_immediate_binding_and_retained_volumes() {
    let strict = |workload: &mut Value| {
        let pod = &mut workload["spec"]["template"]["spec"];
        let apart = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "etcd"}}});
        pod["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}});
        pod["tolerations"] = json!([{"key": "dedicated", "operator": "Exists"}]);
        pod["imagePullSecrets"] = json!([{"name": "pull"}]);
    };
    let lab = crate::lab::Lab::new("strict").await;
    lab.apply(
        "{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: NAMESPACE, annotations: {defaultVolumeType: local}},
          provisioner: rancher.io/local-path, volumeBindingMode: Immediate, reclaimPolicy: Retain}",
    )
    .await;
    let etcd = Etcd::planned(&lab, 1);
    let on_that_class = |workload: &mut Value| {
        strict(workload);
        let template = &mut workload["spec"]["volumeClaimTemplates"][0];
        template["spec"]["storageClassName"] = lab.namespace.clone().into();
    };
    // The lab's provisioner needs to be told a node, which with Immediate binding no scheduler does.
    let _told = crate::lab::controller(&lab, async |lab| {
        for claim in lab.list("persistentvolumeclaims").await.iter().filter(|it| it["spec"]["volumeName"].is_null()) {
            let patch = json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "node0"}}});
            stepback::k8s::merge(&lab.api("persistentvolumeclaims").await, name(claim), patch).await.ok();
        }
    });
    etcd.deploy("guide", "3.6", on_that_class).await;
    etcd.await_ready().await;
    let ((keys, _), old, proxy) = (etcd.snapshot_and_damage().await, etcd.setup().await, Proxy::to_api().await);

    let restore = etcd.restore("back", "").through(&proxy);
    proxy.once(Fault::Reject(422), |call| call.is("DELETE", "/statefulsets/"));
    restore.cli().await.failed("ApiRejected");
    etcd.assert_tidy(&Value::Null).await;

    restore.cli().await.succeeded().says("its reclaim policy is Retain");
    etcd.assert_holds(&keys).await;
    let helper = &proxy.landed("POST", "/pods")[0].body["spec"];
    assert_eq!(
        (text(&helper["tolerations"][0]["key"]), text(&helper["imagePullSecrets"][0]["name"])),
        ("dedicated", "pull")
    );
    assert_eq!(etcd.setup().await.claims["etcd-data-etcd-0"].1, "Retain");
    etcd.assert_tidy(&json!([old.claims["etcd-data-etcd-0"].0])).await;
    lab.finish().await;
}

#[tokio::test]
async fn a_stored_alarm_is_cleared_if_that_is_safe_and_else_refused() {
    let etcd = Etcd::start("alarm", "guide", 1).await;
    let lab = &etcd.lab;
    for (file, alarm) in [("corrupt", AlarmType::Corrupt), ("full", AlarmType::Nospace)] {
        let server = crate::datadir::Server::fresh("3.6").await;
        let (mut client, mut options) = (server.client().await, AlarmOptions::new());
        client.put("only", "key", None).await.unwrap();
        options.with_member(1);
        client.alarm(AlarmAction::Activate, alarm, Some(options)).await.unwrap();
        // As k3s stores it.
        lab.upload(
            "etcd",
            &format!("{}/{file}", lab.namespace),
            crate::datadir::packed("zip", &server.snapshot().await).await,
        )
        .await;
    }
    etcd.restore("back", "snapshot: corrupt").cli().await.refused("SnapshotUnusable").says("CORRUPT alarm");
    etcd.restore("back", "snapshot: s3://etcd/NAMESPACE/full").cli().await.succeeded();
    etcd.put("writable", "again").await;
    let keys = [("only", "key"), ("writable", "again")].map(|(key, value)| (key.into(), value.into())).into();
    etcd.assert_holds(&keys).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn an_api_server_and_its_informer_see_the_snapshot_without_a_restart() {
    let etcd = Etcd::start("apiserver", "guide", 1).await;
    let service = "{apiVersion: v1, kind: Service, metadata: {name: client}, spec: {selector: {app: etcd}, ports: [{port: 2379}]}}";
    etcd.lab.apply(service).await;
    let store = etcd.lab.get("services", "client").await["spec"]["clusterIP"].clone();
    let port = crate::lab::free_port();
    let flags = format!(
        "--etcd-servers http://{}:2379 --etcd-prefix /tenant \
         --secure-port {port} --advertise-address {NODE} --tls-cert-file api.crt \
         --tls-private-key-file api.key --token-auth-file tokens.csv --service-account-key-file sa.key \
         --service-account-signing-key-file sa.key --service-account-issuer https://tenant --service-cluster-ip-range 10.97.0.0/16",
        text(&store)
    );
    let mut command = Command::new("kube-apiserver");
    command.args(flags.split_whitespace()).current_dir(state().join("pki")).stderr(std::process::Stdio::null());
    let mut server = command.kill_on_drop(true).spawn().unwrap();
    let mut config = crate::lab::config().await;
    config.cluster_url = format!("https://{NODE}:{port}").parse().unwrap();
    let tenant = crate::lab::Lab { client: config.try_into().unwrap(), ..etcd.lab.at("default") };
    let config_maps = kube::Api::<ConfigMap>::namespaced(tenant.client.clone(), "default");
    let create = async |name: &str| {
        let object: ConfigMap = serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
        eventually("the tenant's API server", async || config_maps.create(&Default::default(), &object).await.ok())
            .await;
    };
    create("lost").await;
    etcd.snapshot().cli().await.succeeded();
    tenant.delete("configmaps", "lost").await;
    create("added").await;

    let (cache, writer) = kube::runtime::reflector::store();
    let events = kube::runtime::reflector(writer, watcher::watcher(config_maps.clone(), Default::default()));
    tokio::spawn(
        kube::runtime::WatchStreamExt::default_backoff(events).map_ok(|_: Event<ConfigMap>| ()).for_each(async |_| ()),
    );
    let sees = async |expected: &str| {
        let names = || cache.state().iter().map(|it| it.metadata.name.clone().unwrap()).collect::<Vec<_>>();
        eventually(&format!("the informer to see only {expected}"), async || (names() == [expected]).then_some(()))
            .await
    };
    sees("added").await;
    etcd.restore("back", "").cli().await.succeeded();
    sees("lost").await;
    assert!(server.try_wait().unwrap().is_none() && is_ready(&etcd.lab.get("pods", "etcd-0").await));

    // The tenant is told of the members, and asked to restore its own store, whose keys are too many to search.
    let mirror = tenant.at(&etcd.lab.namespace);
    mirror.try_create("namespaces", json!({"metadata": {"name": mirror.namespace}})).await;
    mirror.try_create("serviceaccounts", json!({"metadata": {"name": "default"}})).await;
    for (resource, name) in [("statefulsets", "etcd"), ("secrets", "backups"), ("pods", "etcd-0")] {
        let mut object = etcd.lab.get(resource, name).await;
        object["metadata"] = json!({"name": name});
        mirror.try_create(resource, object).await;
    }
    let status = etcd.lab.get("pods", "etcd-0").await["status"].take();
    mirror.set_status("pods", "etcd-0", json!({"status": status})).await;
    for batch in 0..50 {
        let puts: Vec<_> = (0..101).map(|key| TxnOp::put(format!("/a/{batch}/{key}"), "", None)).collect();
        etcd.ask(0, async |client| client.txn(Txn::new().and_then(puts.clone())).await).await;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        std::fs::read_to_string(state().join("kubeconfig")).unwrap().replace(":6443", &format!(":{port}")),
    )
    .unwrap();
    let own = etcd.restore("own", "").option("dry-run", "true").env("KUBECONFIG", file.path().to_str().unwrap());
    own.cli().await.refused("UnsupportedLayout").says("the API server that we talk to");

    // As if this etcd were the store of the API server that stepback talks to.
    server.kill().await.unwrap();
    let key = format!("/-any/prefix/petsets/{}/etcd", etcd.lab.namespace);
    let again = etcd.restore("again", "");
    etcd.put(&key, "another cluster's object of the same name").await;
    again.clone().option("dry-run", "true").cli().await.planned();
    etcd.put(&key, &etcd.lab.get("statefulsets", "etcd").await["metadata"]["uid"].to_string()).await;
    again.cli().await.refused("UnsupportedLayout").says("the API server that we talk to");
    etcd.lab.finish().await;
}
