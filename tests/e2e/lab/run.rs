//! Running stepback, as a process or as a Job made from the shipped templates with exactly the shipped rights.

use std::collections::BTreeMap;
use std::process::Stdio;

use serde_json::{Value, json};
use tokio::process::{Child, Command};

use super::proxy::Proxy;
use super::{IMAGE, Lab, eventually, name, read, state, text};

/// That of the shipped Jobs, for `prlimit`.
pub const MEMORY_LIMIT: &str = "--data=536870912";

/// Every password and key of the fixtures has one of these in it.
const SECRETS: [&str; 4] = ["lab-secret", "hunter2", "X-Amz-Signature", "PRIVATE KEY"];

#[track_caller]
pub fn assert_no_secret(text: &str) {
    assert!(!SECRETS.iter().any(|secret| text.contains(secret)), "a secret has leaked: {text}");
}

#[derive(Clone)]
pub struct Run {
    lab: Lab,
    pub operation: String,
    document: String,
    env: BTreeMap<String, String>,
    api: Option<String>,
    /// Where its Job runs.
    home: String,
    /// As a user might write it, without the labels that keep it out of backups.
    is_unlabelled: bool,
    pods: usize,
}

pub struct Process {
    child: Child,
    _files: tempfile::TempDir,
}

pub struct Job {
    pub lab: Lab,
    pub name: String,
    pub uid: String,
}

pub struct Report {
    pub code: i64,
    pub json: Value,
    pub log: String,
}

impl Lab {
    pub fn run(&self, operation: &str, document: &str) -> Run {
        let env = [
            ("STEPBACK_NAMESPACE", &*self.namespace),
            ("STEPBACK_VELERO_NAMESPACE", &self.velero),
            ("STEPBACK_STORAGE_LOCATION", &self.location),
            ("STEPBACK_OUTPUT", "json"),
            ("STEPBACK_TIMEOUT", "280s"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ];
        Run {
            lab: self.clone(),
            operation: operation.into(),
            document: document.replace("NAMESPACE", &self.namespace),
            env: env.map(|(name, value)| (name.into(), value.into())).into(),
            api: None,
            home: format!("{}-jobs", self.namespace),
            is_unlabelled: false,
            pods: 1,
        }
    }
}

impl Run {
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    pub fn option(self, name: &str, value: &str) -> Self {
        self.env(&format!("STEPBACK_{}", name.to_uppercase().replace('-', "_")), value)
    }

    pub fn id(self, id: &str) -> Self {
        self.option("request-id", id)
    }

    pub fn through(self, proxy: &Proxy) -> Self {
        self.api(&proxy.url)
    }

    pub fn api(self, url: &str) -> Self {
        Self { api: Some(url.into()), ..self }
    }

    /// The same request, for another command.
    pub fn to(&self, operation: &str) -> Self {
        Self { operation: operation.into(), ..self.clone() }
    }

    /// With no cluster, and only the lab's S3 keys.
    pub fn on_bucket(self, endpoint: &str, url: &str) -> Self {
        let keys = self.env("AWS_ACCESS_KEY_ID", "lab-access").env("AWS_SECRET_ACCESS_KEY", "lab-secret\n");
        keys.env("AWS_ENDPOINT_URL", endpoint).env("KUBECONFIG", "/nowhere").option("repository", url)
    }

    pub fn parallel(self, pods: usize) -> Self {
        Self { pods, ..self }
    }

    pub fn inside_the_target(self) -> Self {
        Self { home: self.lab.namespace.clone(), is_unlabelled: true, ..self }
    }

    fn kubeconfig(&self, user: Value) -> String {
        let config = json!({
            "clusters": [{"name": "lab", "cluster": {"server": self.api}}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        });
        config.to_string()
    }

    pub fn spawn(&self) -> Process {
        let files = tempfile::tempdir().unwrap();
        let mut command = Command::new("/usr/bin/prlimit");
        command
            .args([MEMORY_LIMIT, env!("CARGO_BIN_EXE_stepback"), &self.operation])
            .env_clear()
            .env("KUBECONFIG", state().join("kubeconfig"))
            .env("STEPBACK_IMAGE", IMAGE);
        if !self.document.is_empty() {
            std::fs::write(files.path().join("request.yaml"), &self.document).unwrap();
            command.arg("-f").arg(files.path().join("request.yaml"));
        }
        if self.api.is_some() {
            let admin = json!(super::kubeconfig().auth_infos[0].auth_info);
            std::fs::write(files.path().join("kubeconfig"), self.kubeconfig(admin)).unwrap();
            command.env("KUBECONFIG", files.path().join("kubeconfig"));
        }
        let child =
            command.envs(&self.env).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        Process { child, _files: files }
    }

    pub async fn cli(&self) -> Report {
        self.spawn().finish().await
    }

    pub async fn job(&self) -> Report {
        self.start_job().await.finish().await
    }

    /// A shipped manifest, with this test's namespaces in place of those that users replace.
    pub fn localised(&self, path: &str) -> Vec<Value> {
        let places = [("stepback", &self.home), ("my-app", &self.lab.namespace), ("velero", &self.lab.velero)];
        let yaml = places.iter().fold(read(path), |yaml, (from, to)| {
            yaml.replace(&format!("namespace: {from}"), &format!("namespace: {to}"))
        });
        stepback::yaml::documents(&yaml).unwrap()
    }

    pub async fn grant(&self, access: &str) {
        if self.home != self.lab.namespace {
            self.lab
                .apply(
                    &read("job-templates/setup/namespace.yaml")
                        .replace("name: stepback", &format!("name: {}", self.home)),
                )
                .await;
        }
        self.lab.apply(&read("job-templates/setup/roles.yaml")).await;
        for mut object in self.localised(&format!("job-templates/access/{access}/access.yaml")) {
            if object["kind"] != "ServiceAccount" {
                object["metadata"]["name"] = format!("{}-{}", name(&object), self.lab.namespace).into();
            }
            // As `kubectl apply` would, this goes on past a binding whose namespace has been lost.
            let home = object["metadata"]["namespace"].as_str().unwrap_or(&self.home);
            if self.lab.get("namespaces", home).await.is_object() {
                self.lab.apply_json(object).await;
            }
        }
    }

    /// The commands that people run by hand have no templates of their own.
    pub fn template(&self) -> &str {
        match &*self.operation {
            "list" | "status" | "validate" | "delete" if self.document.contains("EtcdOpsRequest") => "etcd-snapshot",
            "list" | "status" | "validate" | "delete" => "capture",
            operation => operation,
        }
    }

    /// Replaces an earlier Job of this operation, as a reconciler would.
    pub async fn start_job(&self) -> Job {
        let (home, mut job) = (
            self.lab.at(&self.home),
            self.localised(&format!("job-templates/jobs/{}/job.yaml", self.template())).remove(0),
        );
        let name = name(&job).to_owned();
        (job["spec"]["parallelism"], job["spec"]["completions"]) = (self.pods.into(), self.pods.into());
        if self.is_unlabelled {
            job["metadata"]["labels"].take();
            job["spec"]["template"]["metadata"]["labels"].take();
        }
        let pod = &mut job["spec"]["template"]["spec"];
        let account = text(&pod["serviceAccountName"]).to_owned();
        if home.get("serviceaccounts", &account).await.is_null() {
            self.grant(account.trim_start_matches("stepback-")).await;
        }

        let (mut files, mut env) = (json!({"request.yaml": self.document}), self.env.clone());
        if self.api.is_some() {
            files["kubeconfig"] =
                self.kubeconfig(json!({"tokenFile": "/var/run/secrets/kubernetes.io/serviceaccount/token"})).into();
            env.insert("KUBECONFIG".into(), "/etc/stepback/kubeconfig".into());
        }
        // A name of its own, so that the kubelet cannot serve an earlier one from its cache.
        let config_map = format!("request-{}", stepback::names::random());
        home.apply_json(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": config_map}, "data": files}),
        )
        .await;
        pod["volumes"][0]["configMap"]["name"] = config_map.into();
        let container = &mut pod["containers"][0];
        container["image"] = IMAGE.into();
        if self.template() != self.operation {
            container["args"] = json!([self.operation]);
        }
        let variables = container["env"].as_array_mut().unwrap();
        variables.retain(|variable| !env.contains_key(text(&variable["name"])));
        variables.extend(env.iter().map(|(name, value)| json!({"name": name, "value": value})));

        home.remove("jobs", &name).await;
        let uid = text(&home.apply_json(job).await["metadata"]["uid"]).to_owned();
        Job { lab: home, name, uid }
    }
}

impl Process {
    pub async fn signal(&self, signal: &str) {
        super::sh(Command::new("kill").args([&format!("-{signal}"), &self.child.id().unwrap().to_string()])).await;
    }

    pub async fn finish(self) -> Report {
        let output = self.child.wait_with_output().await.unwrap();
        let log = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
        Report::new(output.status.code().unwrap_or(-1).into(), log)
    }
}

impl Job {
    /// Oldest first.
    pub async fn pods(&self) -> Vec<Value> {
        let mut pods = self.lab.select("pods", &format!("batch.kubernetes.io/controller-uid={}", self.uid)).await;
        pods.sort_by_key(|pod| pod["metadata"]["creationTimestamp"].to_string());
        pods
    }

    pub async fn pod(&self) -> String {
        eventually("the Job's pod", async || Some(name(self.pods().await.last()?).to_owned())).await
    }

    /// The report of a pod that has ended the Job, if one has.
    pub async fn report(&self) -> Option<Report> {
        self.report_of(self.pods().await.last()?).await
    }

    pub async fn report_of(&self, pod: &Value) -> Option<Report> {
        let code = pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"]
            .as_i64()
            .filter(|code| *code <= 2)?;
        Some(Report::new(code, self.lab.log(name(pod), None).await))
    }

    pub async fn finish(&self) -> Report {
        eventually(&format!("the Job {}/{} to end", self.lab.namespace, self.name), async || self.report().await).await
    }
}

impl Report {
    pub fn new(code: i64, log: String) -> Self {
        assert_no_secret(&log);
        let json = log
            .lines()
            .rev()
            .find_map(|line| serde_json::from_str::<Value>(line).ok().filter(|it| it["outcome"].is_string()));
        Self { code, json: json.unwrap_or_else(|| Self::from_text(&log)), log }
    }

    /// The shipped manifests print the report for people.
    fn from_text(log: &str) -> Value {
        let (log, hint) = log.split_once("\nnext: ").map_or((log, None), |(log, hint)| (log, Some(hint)));
        let (verdict, message) = log.lines().last().and_then(|line| line.split_once(": ")).unwrap_or_default();
        let (outcome, reason) = verdict.trim_end_matches(')').split_once(" (").unwrap_or((verdict, verdict));
        json!({"outcome": outcome, "reason": reason, "message": message, "hint": hint})
    }

    #[track_caller]
    fn ends(self, code: i64, outcome: &str, reason: &str) -> Self {
        let found = (self.code, self.json["outcome"].as_str(), self.json["reason"].as_str());
        assert_eq!(found, (code, Some(outcome), Some(reason)), "{}", self.log);
        assert!(
            code == 0 || reason == "Terminated" || reason == "TimedOut" || self.json["hint"].is_string(),
            "no next step: {}",
            self.log
        );
        self
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.ends(0, "Succeeded", "Succeeded")
    }

    #[track_caller]
    pub fn already_done(self) -> Self {
        self.ends(0, "AlreadyDone", "AlreadyDone")
    }

    #[track_caller]
    pub fn planned(self) -> Self {
        self.ends(0, "Planned", "Planned")
    }

    #[track_caller]
    pub fn failed(self, reason: &str) -> Self {
        self.ends(1, "Failed", reason)
    }

    #[track_caller]
    pub fn refused(self, reason: &str) -> Self {
        self.ends(2, "Refused", reason)
    }

    #[track_caller]
    pub fn interrupted(self, reason: &str) -> Self {
        self.ends(75, "Interrupted", reason)
    }

    /// Anywhere in the report.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.json.to_string().contains(words), "no '{words}' in the report: {}", self.log);
        self
    }

    pub fn steps(&self) -> Vec<&str> {
        self.json["steps"].as_array().unwrap().iter().map(|step| text(&step["id"])).collect()
    }
}
