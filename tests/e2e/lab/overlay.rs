//! The shipped overlays, copied and edited as a user would: the namespace, the suffix and the image.

use std::path::PathBuf;

use serde_json::{Value, json};
use tokio::process::Command;

use super::run::{Job, Report};
use super::{Lab, eventually, name, project, sh, text};

pub struct Checkout {
    lab: Lab,
    folder: tempfile::TempDir,
}

impl Checkout {
    pub fn new(lab: &Lab) -> Self {
        let checkout = Self { lab: lab.clone(), folder: tempfile::tempdir().unwrap() };
        let mut copy = std::process::Command::new("cp");
        assert!(
            copy.arg("-r")
                .args(["job-templates", "kustomize", "argo"].map(project))
                .arg(checkout.path(""))
                .status()
                .unwrap()
                .success()
        );
        for example in std::fs::read_dir(checkout.path("kustomize/examples")).unwrap() {
            let file = example.unwrap().path().join("kustomization.yaml");
            let mut text = std::fs::read_to_string(&file).unwrap();
            for placeholder in ["namespace=shop", "namespace=data", "nameSuffix: -shop", "nameSuffix: -data"] {
                text =
                    text.replace(placeholder, &format!("{}{}", &placeholder[..placeholder.len() - 4], lab.namespace));
            }
            std::fs::write(
                file,
                text.replace("registry.example/stepback, newTag: 0.1.0", "lab.local/stepback, newTag: dev"),
            )
            .unwrap();
        }
        checkout
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn write(&self, file: &str, text: &str) {
        std::fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        std::fs::write(self.path(file), text).unwrap();
    }

    /// Of a file below `kustomize/examples`.
    pub fn edit(&self, file: &str, from: &str, to: &str) {
        let file = format!("kustomize/examples/{file}");
        let text = std::fs::read_to_string(self.path(&file)).unwrap();
        assert!(text.contains(from), "{file} has no '{from}'");
        self.write(&file, &text.replace(from, to));
    }

    pub async fn build(&self, example: &str) -> Vec<Value> {
        let built =
            sh(Command::new("kustomize").arg("build").arg(self.path(&format!("kustomize/examples/{example}")))).await;
        stepback::yaml::documents(&built).unwrap()
    }

    pub async fn apply(&self, example: &str) {
        for object in self.build(example).await {
            self.lab.apply_json(object).await;
        }
    }

    fn home(&self) -> Lab {
        self.lab.at("stepback")
    }

    async fn ours(&self, resource: &str, operation: &str) -> Value {
        let start = format!("stepback-{operation}-{}", self.lab.namespace);
        eventually(&start, async || {
            self.home().list(resource).await.into_iter().find(|it| name(it).starts_with(&start))
        })
        .await
    }

    pub async fn job(&self, operation: &str) -> Job {
        let job = self.ours("jobs", operation).await;
        Job { lab: self.home(), name: name(&job).into(), uid: text(&job["metadata"]["uid"]).into() }
    }

    /// Runs the CronJob once, as `kubectl create job --from` does.
    pub async fn tick(&self, operation: &str) -> Report {
        let (mut job, name) = (
            self.ours("cronjobs", operation).await["spec"]["jobTemplate"].take(),
            format!("tick-{}", stepback::names::random()),
        );
        (job["apiVersion"], job["kind"], job["metadata"]["name"]) = (json!("batch/v1"), json!("Job"), json!(name));
        let uid = text(&self.home().apply_json(job).await["metadata"]["uid"]).into();
        Job { lab: self.home(), name, uid }.finish().await
    }
}
