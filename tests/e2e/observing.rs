//! Events, the termination message, JSON logs and metrics.

use serde_json::Value;
use tokio::process::Command;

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
