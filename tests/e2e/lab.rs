//! The vocabulary of the tests: a namespace on the lab, and what can be done in it.

pub mod csi;
pub mod etcd;
pub mod kills;
pub mod overlay;
pub mod proxy;
pub mod run;
pub mod shop;
pub mod standins;
pub mod store;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region};
use kube::api::{DeleteParams, DynamicObject, ListParams, LogParams, Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use serde_json::{Value, json};
use stepback::k8s::{self, ResourceType};

pub const NODE: &str = "10.200.0.1";
pub const S3: &str = "http://10.200.0.1:9000";
pub const IMAGE: &str = "lab.local/stepback:dev";
/// Generous, because many tests share two cores. No test measures time by it.
const PATIENCE: Duration = Duration::from_secs(300);

/// The lab's own, never the user's cluster.
pub fn state() -> PathBuf {
    std::env::var("LAB_STATE").expect("these tests need the lab: run `make test`").into()
}

pub fn kubeconfig() -> Kubeconfig {
    Kubeconfig::read_from(state().join("kubeconfig")).unwrap()
}

pub async fn config() -> Config {
    let mut config = Config::from_custom_kubeconfig(kubeconfig(), &KubeConfigOptions::default()).await.unwrap();
    config.proxy_url = None;
    config
}

pub fn s3_client(url: &str) -> aws_sdk_s3::Client {
    let config = aws_sdk_s3::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .endpoint_url(url)
        .force_path_style(true)
        .region(Region::new("us-east-1"))
        .credentials_provider(Credentials::new("lab-access", "lab-secret", None, None, "lab"));
    aws_sdk_s3::Client::from_conf(config.build())
}

/// Below the range from which the kernel picks, in the lab's own network.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(20_000);
    std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|port| std::net::TcpListener::bind(("0.0.0.0", *port)).is_ok())
        .unwrap()
}

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read(path: &str) -> String {
    std::fs::read_to_string(project(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// Runs a program that must succeed, and gives its output.
pub async fn sh(command: &mut tokio::process::Command) -> String {
    let output = command.kill_on_drop(true).output().await.unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// Runs `pass` again and again on a thread of its own, until the result is dropped.
pub fn controller(lab: &Lab, pass: impl AsyncFn(&Lab) + Send + 'static) -> tokio::sync::oneshot::Sender<()> {
    let (lab, (running, stopped)) = (lab.clone(), tokio::sync::oneshot::channel::<()>());
    let passes = async move || {
        // A connection dies with the runtime that opened it, so none of this thread's may get into the test's pools.
        let lab = Lab { client: Client::try_from(config().await).unwrap(), s3: s3_client(S3), ..lab };
        loop {
            pass(&lab).await;
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
    };
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(futures::future::select(stopped, Box::pin(passes())));
    });
    running
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

#[derive(Clone)]
pub struct Lab {
    pub client: Client,
    /// The target's. Other namespaces of the test begin with it.
    pub namespace: String,
    pub velero: String,
    /// Of Velero's storage location.
    pub prefix: String,
    /// Empty for the default one.
    pub location: String,
    pub s3: aws_sdk_s3::Client,
}

impl Lab {
    pub async fn new(name: &str) -> Self {
        let lab = Self {
            client: Client::try_from(config().await).unwrap(),
            namespace: format!("{name}-{}", &stepback::names::random()[..5]),
            velero: "velero".into(),
            prefix: "lab".into(),
            location: String::new(),
            s3: s3_client(S3),
        };
        lab.create_namespace().await;
        lab
    }

    pub async fn create_namespace(&self) {
        self.apply(&format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: {}}}}}", self.namespace)).await;
        self.until("serviceaccounts", "default", |account| !account.is_null()).await;
    }

    /// The same lab, with its reads and writes in another namespace.
    pub fn at(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }

    /// Starts a Velero for this test alone, which knows every type that exists now.
    pub async fn own_velero(&mut self, namespace: Option<&str>, s3: &str) {
        self.velero = namespace.map_or(format!("{}-velero", self.namespace), str::to_owned);
        self.prefix = self.namespace.clone();
        self.remove_velero().await;
        self.until("namespaces", &self.velero, Value::is_null).await;
        let mut addons = tokio::process::Command::new(project("tests/lab/addons"));
        sh(addons
            .arg("another")
            .env("VELERO_NAMESPACE", &self.velero)
            .env("VELERO_PREFIX", &self.prefix)
            .env("S3_URL", s3))
        .await;
        // So that no test can pass by the luck of a sync.
        self.at(&self.velero)
            .patch("backupstoragelocations", "default", json!({"spec": {"backupSyncPeriod": "0s"}}))
            .await;
    }

    /// Gives the shared Velero a storage location for this test alone: the default one, with `changes` to its spec.
    pub async fn own_location(&mut self, changes: Value) {
        (self.location, self.prefix) = (self.namespace.clone(), self.namespace.clone());
        let config = json!({"region": "us-east-1", "s3ForcePathStyle": "true", "s3Url": S3});
        let storage = json!({"bucket": "velero", "prefix": self.prefix});
        let mut spec = json!({"provider": "aws", "backupSyncPeriod": "0s", "config": config, "objectStorage": storage});
        for (field, change) in changes.as_object().unwrap() {
            match change.as_object() {
                Some(fields) => fields.iter().for_each(|(key, value)| spec[field][key] = value.clone()),
                None => spec[field] = change.clone(),
            }
        }
        let velero = self.at(&self.velero);
        velero.remove("backupstoragelocations", &self.location).await;
        velero.apply_json(json!({"apiVersion": "velero.io/v1", "kind": "BackupStorageLocation", "metadata": {"name": self.location}, "spec": spec})).await;
    }

    async fn remove_velero(&self) {
        let velero = self.at(&self.velero);
        velero.delete("deployments", "velero").await;
        // Without their server, their finalizers would hold the namespace.
        for restore in velero.list("restores").await {
            velero
                .api("restores")
                .await
                .patch(
                    name(&restore),
                    &PatchParams::default(),
                    &Patch::Merge(json!({"metadata": {"finalizers": null}})),
                )
                .await
                .ok();
        }
        self.delete("clusterrolebindings", &format!("velero-{}", self.velero)).await;
        self.delete("namespaces", &self.velero).await;
    }

    pub async fn finish(self) {
        if self.velero != "velero" {
            self.remove_velero().await;
        } else if !self.location.is_empty() {
            self.at(&self.velero).delete("backupstoragelocations", &self.location).await;
        }
        for resource in
            ["namespaces", "clusterrolebindings", "clusterroles", "customresourcedefinitions", "storageclasses"]
        {
            for object in self.list(resource).await.iter().filter(|object| name(object).contains(&self.namespace)) {
                self.delete(resource, name(object)).await;
            }
        }
    }

    async fn find_type(&self, is_it: impl Fn(&ResourceType) -> bool) -> ResourceType {
        static KNOWN: std::sync::Mutex<Vec<ResourceType>> = std::sync::Mutex::new(Vec::new());
        eventually("a type to be served", async || {
            let found = KNOWN.lock().unwrap().iter().find(|known| is_it(known)).cloned();
            if found.is_none() {
                let served = k8s::discover(&self.client).await.unwrap();
                *KNOWN.lock().unwrap() = served;
            }
            found
        })
        .await
    }

    fn api_of(&self, of: &ResourceType, namespace: &str) -> Api<DynamicObject> {
        match of.namespaced {
            true => Api::namespaced_with(self.client.clone(), namespace, &of.resource()),
            false => Api::all_with(self.client.clone(), &of.resource()),
        }
    }

    /// `resource` is a plural, with or without its group.
    pub async fn api(&self, resource: &str) -> Api<DynamicObject> {
        self.api_of(&self.find_type(|it| it.plural == resource || it.name() == resource).await, &self.namespace)
    }

    /// `NAMESPACE` in the text stands for the test's.
    pub async fn apply(&self, yaml: &str) {
        for object in stepback::yaml::documents(&yaml.replace("NAMESPACE", &self.namespace)).unwrap() {
            self.apply_json(object).await;
        }
    }

    pub async fn apply_json(&self, object: Value) -> Value {
        let group = text(&object["apiVersion"]).rsplit_once('/').map_or("", |(group, _)| group);
        let of = self.find_type(|it| it.kind == object["kind"] && it.group == group).await;
        let api = self.api_of(&of, object["metadata"]["namespace"].as_str().unwrap_or(&self.namespace));
        let params = PatchParams::apply("test").force().validation_strict();
        json!(
            api.patch(name(&object), &params, &Patch::Apply(&object))
                .await
                .unwrap_or_else(|error| panic!("{object}: {error}"))
        )
    }

    /// Null if there is none.
    pub async fn get(&self, resource: &str, name: &str) -> Value {
        json!(k8s::get_if_served(&self.api(resource).await, name).await.unwrap())
    }

    pub async fn list(&self, resource: &str) -> Vec<Value> {
        self.select(resource, "").await
    }

    pub async fn select(&self, resource: &str, labels: &str) -> Vec<Value> {
        self.api(resource)
            .await
            .list(&ListParams::default().labels(labels))
            .await
            .unwrap()
            .iter()
            .map(|it| json!(it))
            .collect()
    }

    pub async fn names(&self, resource: &str) -> Vec<String> {
        self.list(resource).await.iter().map(|object| name(object).to_owned()).collect()
    }

    pub async fn patch(&self, resource: &str, name: &str, patch: Value) {
        self.api(resource).await.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
    }

    pub async fn delete(&self, resource: &str, name: &str) {
        let params =
            DeleteParams { grace_period_seconds: (resource == "pods").then_some(1), ..DeleteParams::background() };
        self.api(resource).await.delete_opt(name, &params).await.unwrap();
    }

    /// Deletes the object, and waits until that very one is gone.
    pub async fn remove(&self, resource: &str, name: &str) {
        let uid = self.get(resource, name).await["metadata"]["uid"].clone();
        self.delete(resource, name).await;
        self.until(resource, name, |now| now.is_null() || now["metadata"]["uid"] != uid).await;
    }

    pub async fn until(&self, resource: &str, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let what = format!("{resource} {}/{name}", self.namespace);
        eventually(&what, async || Some(self.get(resource, name).await).filter(&holds)).await
    }

    pub async fn log(&self, pod: &str, container: Option<&str>) -> String {
        let pods = Api::<k8s_openapi::api::core::v1::Pod>::namespaced(self.client.clone(), &self.namespace);
        pods.logs(pod, &LogParams { container: container.map(str::to_owned), ..LogParams::default() })
            .await
            .unwrap_or_default()
    }

    /// SIGKILL, as from the kernel when memory runs out.
    pub async fn kill(&self, pod: &str) {
        let pod = self.until("pods", pod, |pod| pod["status"]["containerStatuses"][0]["containerID"].is_string()).await;
        let id = text(&pod["status"]["containerStatuses"][0]["containerID"]).trim_start_matches("containerd://");
        sh(tokio::process::Command::new(project("tests/lab/cluster")).args(["kill", id])).await;
    }

    pub async fn keys(&self, bucket: &str, prefix: &str) -> Vec<String> {
        let listed = self.s3.list_objects_v2().bucket(bucket).prefix(prefix).send().await.unwrap();
        listed.contents().iter().map(|object| object.key().unwrap().to_owned()).collect()
    }

    pub async fn download(&self, bucket: &str, key: &str) -> Vec<u8> {
        self.s3.get_object().bucket(bucket).key(key).send().await.unwrap().body.collect().await.unwrap().to_vec()
    }

    pub async fn upload(&self, bucket: &str, key: &str, bytes: Vec<u8>) {
        self.s3.put_object().bucket(bucket).key(key).body(bytes.into()).send().await.unwrap();
    }
}
