//! Running a command in each of the ways in which people do.

use std::time::Instant;

use serde_json::{Value, json};

use crate::lab::overlay::Checkout;
use crate::lab::{IMAGE, Lab, name};
use crate::race::{Lap, stepback};

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Cli,
    Job,
    Argo,
}

pub const ALL: &[Way] = &[Way::Cli, Way::Job, Way::Argo];

pub struct Request<'a> {
    pub lab: &'a Lab,
    pub operation: &'a str,
    pub document: &'a str,
    pub id: String,
    pub is_dry_run: bool,
}

/// Gives the Workflows in the namespace `stepback` their rights for this target.
pub async fn admit_argo(lab: &Lab) {
    Checkout::new(lab).apply("argo-workflows").await;
}

impl Way {
    /// From its creation until it is seen to have succeeded.
    pub async fn run(self, Request { lab, operation, document, id, is_dry_run }: Request<'_>) -> Lap {
        let run = lab.run(operation, document).id(&id).option("dry-run", &is_dry_run.to_string());
        match self {
            Self::Cli => {
                stepback(
                    lab,
                    &format!("{operation} --request-id {id} --dry-run={is_dry_run} --image {IMAGE}"),
                    document,
                )
                .await
            }
            Self::Job => {
                let (job, start) = (run.start_job().await, Instant::now());
                let report = job.finish().await;
                assert_eq!(report.code, 0, "{}", report.log);
                Lap::of(start.elapsed())
            }
            Self::Argo => {
                let home = lab.at("stepback");
                home.apply_json(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "timed"}, "data": {"it": document}})).await;
                let shipped = home.get("workflowtemplates", "stepback").await["spec"]["templates"].take();
                let mut template =
                    shipped.as_array().unwrap().iter().find(|it| it["name"] == run.template()).unwrap().clone();
                template["container"]["args"] = json!([operation]);
                let values = [
                    ("document", "timed"),
                    ("namespace", &lab.namespace),
                    ("request-id", &id),
                    ("dry-run", &is_dry_run.to_string()),
                ];
                let parameters = values.map(|(name, value)| json!({"name": name, "value": value}));
                workflow(&home, json!({"entrypoint": run.template(), "templates": [template], "arguments": {"parameters": parameters}})).await
            }
        }
    }
}

pub async fn workflow(home: &Lab, spec: Value) -> Lap {
    let (metadata, start) = (json!({"name": format!("timed-{}", stepback::names::random())}), Instant::now());
    let made = home
        .apply_json(
            json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": metadata, "spec": spec}),
        )
        .await;
    let ended = home.until("workflows", name(&made), |it| it["status"]["finishedAt"].is_string()).await;
    assert_eq!(ended["status"]["phase"], "Succeeded", "{}", ended["status"]);
    Lap::of(start.elapsed())
}
