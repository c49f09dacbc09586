//! What the engine promises for every operation, seen through `capture`.

use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::lab::kills::ends;
use crate::lab::proxy::{Fault, Proxy};
use crate::lab::run::assert_no_secret;
use crate::lab::shop::{THREE_GROUPS, vrg};
use crate::lab::{Lab, NODE, eventually};

const ONE_SET: [&str; 4] = ["config", "secrets", "rest", "foundation"];

#[tokio::test]
async fn r31_of_two_pods_at_once_one_writes() {
    let lab = Lab::with_shop("r31-pods").await;
    let (capture, proxy) = (lab.run("capture", &vrg(THREE_GROUPS)).id("slot"), Proxy::to_api().await);
    let job = capture.through(&proxy).parallel(2).start_job().await;
    lab.at(&job.lab.namespace).until("jobs", &job.name, |job| job["status"]["succeeded"] == 2).await;

    let mut outcomes = Vec::new();
    for pod in job.pods().await {
        outcomes.push(job.report_of(&pod).await.unwrap().json["outcome"].to_string());
    }
    outcomes.sort();
    assert_eq!(outcomes, [r#""AlreadyDone""#, r#""Succeeded""#]);
    assert_eq!(proxy.calls().iter().filter(|call| call.is("POST", "/backups")).count(), 4);
    lab.finish().await;
}

#[tokio::test]
async fn r31_a_holder_that_was_frozen_past_its_lease_writes_nothing_more() {
    let lab = Lab::with_shop("r31-frozen").await;
    let (capture, proxy) = (lab.run("capture", &vrg(THREE_GROUPS)).id("slot"), Proxy::to_api().await);
    let frozen = capture.clone().through(&proxy).spawn();
    eventually("the first Backup", async || proxy.landed("POST", "/backups").pop()).await;
    frozen.signal("STOP").await;

    let successor = capture.cli().await.succeeded();
    assert!(successor.log.contains("waiting for the Lease"), "{}", successor.log);
    let before = proxy.calls().len();
    frozen.signal("CONT").await;
    frozen.finish().await.interrupted("LeaseLost");

    let late: Vec<_> = proxy.calls().split_off(before).into_iter().filter(|call| call.is_write()).collect();
    assert!(late.iter().all(|call| call.path.contains("/leases/") && !call.has_landed()), "{late:?}");
    assert_eq!(lab.groups_in("backups").await, ONE_SET);
    lab.finish().await;
}

#[tokio::test]
async fn the_jobs_own_retry_resumes_without_waiting_out_the_lease() {
    let lab = Lab::with_shop("retry").await;
    let proxy = Proxy::to_api().await;
    proxy.once(Fault::Hold, |call| ends("Backup--secrets", call));
    let job = lab.run("capture", &vrg(THREE_GROUPS)).through(&proxy).start_job().await;
    proxy.await_held().await;
    job.lab.kill(&job.pod().await).await;

    let report = job.finish().await.succeeded();
    assert_eq!(job.pods().await.len(), 2);
    assert!(!report.log.contains("Backup--config:") && !report.log.contains("waiting for the Lease"), "{}", report.log);
    assert_eq!(lab.groups_in("backups").await, ONE_SET);
    lab.finish().await;
}

#[tokio::test]
async fn lost_answers_and_server_errors_repeat_nothing() {
    let lab = Lab::with_shop("weather").await;
    let (capture, proxy) = (lab.run("capture", &vrg(THREE_GROUPS)).id("one"), Proxy::to_api().await);
    let (mut spoiled, mut count) = (std::collections::BTreeSet::new(), 0);
    proxy.rule(move |call| {
        count += 1;
        let what = (
            call.method.clone(),
            call.path.clone(),
            call.body["metadata"]["name"].to_string(),
            call.body["metadata"]["annotations"]["stepback.dev/progress"].to_string(),
        );
        match count {
            _ if call.is_write() && spoiled.insert(what) => Fault::LoseAnswer,
            3 | 20 => Fault::Reject(500),
            9 | 40 => Fault::Reject(429),
            _ => Fault::None,
        }
    });
    capture.clone().through(&proxy).cli().await.succeeded();
    assert_eq!(lab.groups_in("backups").await, ONE_SET);

    let velero = lab.at(&lab.velero);
    let is_ours = |object: &serde_json::Value| object.to_string().contains(&lab.namespace);
    assert!(!velero.list("leases").await.iter().any(is_ours));
    let record = velero.list("configmaps").await.into_iter().find(is_ours).unwrap();
    assert_no_secret(&record.to_string());
    assert_eq!(record["metadata"]["annotations"]["stepback.dev/phase"], "Succeeded");

    let quiet = Proxy::to_api().await;
    capture.clone().through(&quiet).job().await.already_done();
    assert!(quiet.calls().len() <= 10 && !quiet.calls().iter().any(|call| call.is_write()), "{:?}", quiet.calls());

    // The set in the bucket shows the request to be done, even once its record is gone.
    velero.remove("configmaps", crate::lab::name(&record)).await;
    capture.cli().await.already_done();
    lab.run("capture", &vrg("{}")).id("one").cli().await.refused("RequestChanged");
    lab.finish().await;
}

#[tokio::test]
async fn an_api_server_that_is_not_there_yet_is_waited_for() {
    let (lab, proxy) = (Lab::with_shop("late-api").await, Proxy::to_api().await);
    // Bound, so that no other test gets the port, but not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(format!("{NODE}:0").parse().unwrap()).unwrap();
    let capture = lab.run("capture", &vrg("{}")).api(&format!("http://{}", socket.local_addr().unwrap()));
    let waiting = capture.spawn();
    capture.option("timeout", "3s").cli().await.interrupted("TimedOut").says("the API server is out of reach");

    let listener: TcpListener = socket.listen(64).unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(proxy.url.trim_start_matches("http://")).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
        }
    });
    waiting.finish().await.succeeded();
    lab.finish().await;
}

#[tokio::test]
async fn the_document_may_be_read_from_a_config_map() {
    let lab = Lab::with_shop("config-map").await;
    let data = json!({"shop.yaml": vrg(THREE_GROUPS), "notes": "x"});
    lab.apply_json(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "plan"}, "data": data})).await;
    let capture = lab.run("capture", "").option("dry-run", "true");
    capture.clone().option("spec-configmap", "plan").cli().await.refused("InvalidOption").says("notes, shop.yaml");
    assert_eq!(capture.option("spec-configmap", "plan/shop.yaml").cli().await.planned().steps().len(), 6);
    lab.finish().await;
}

#[tokio::test]
async fn a_signal_ends_a_run_that_waits_for_its_document() {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_stepback"));
    let command = command.args(["validate", "-f", "-"]).env_clear().kill_on_drop(true);
    let mut child = command.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::null()).spawn().unwrap();
    // More than a pipe holds, so the process is reading once this has been written.
    let mut input = child.stdin.take().unwrap();
    tokio::io::AsyncWriteExt::write_all(&mut input, &[b'#'; 200_000]).await.unwrap();
    crate::lab::sh(tokio::process::Command::new("kill").arg(child.id().unwrap().to_string())).await;
    let ended = tokio::time::timeout(std::time::Duration::from_secs(5), child.wait()).await;
    assert_eq!(ended.unwrap().unwrap().code(), Some(75));
}
