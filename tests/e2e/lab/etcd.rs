//! An etcd cluster in a test's namespace, and checks on it that use none of stepback's code.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use etcd_client::{Certificate, Client, ConnectOptions, GetOptions, Identity, TlsOptions};
use serde_json::{Value, json};
use tokio::process::Command;

use super::run::{Run, assert_no_secret};
use super::{Lab, NODE, eventually, name, read, sh, text};

pub type Keys = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Etcd {
    pub lab: Lab,
    pub size: usize,
    pub password: Option<String>,
    pub pki: Option<Pki>,
    /// Of the headless Service.
    pub service: &'static str,
}

/// A CA, a certificate for the members, and one whose common name is root.
#[derive(Clone)]
pub struct Pki(pub BTreeMap<&'static str, String>);

/// The objects that a restore must not change before the teardown, and that a rollback must bring back.
#[derive(Clone, Debug, PartialEq)]
pub struct Setup {
    pub workload: Value,
    pub config_maps: Vec<Value>,
    /// Each claim's volume, with its reclaim policy.
    pub claims: BTreeMap<String, (String, String)>,
}

pub fn ops(name: &str, spec: &str) -> String {
    format!(
        "kind: EtcdOpsRequest\nmetadata: {{name: {name}}}\nspec: {{databaseRef: {{name: etcd}}, timeout: 4m, {spec}}}"
    )
}

impl Pki {
    pub async fn new(domain: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let openssl = async |name: &str, subject: &str, more: &str| {
            let new = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout {name}.key -out {name}.crt -subj /CN={subject} {more}"
            );
            sh(Command::new("openssl").current_dir(&folder).args(new.split_whitespace())).await;
        };
        let leaf =
            "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth";
        openssl("ca", "ca", "").await;
        openssl("server", "etcd", &format!("{leaf} -addext subjectAltName=DNS:*.{domain},IP:{NODE}")).await;
        openssl("root", "root", leaf).await;
        let files = ["ca.crt", "server.crt", "server.key", "root.crt", "root.key"];
        Self(files.map(|file| (file, std::fs::read_to_string(folder.path().join(file)).unwrap())).into())
    }
}

impl Etcd {
    /// One that something else is to deploy.
    pub fn planned(lab: &Lab, size: usize) -> Self {
        Self { lab: lab.clone(), size, password: None, pki: None, service: "etcd" }
    }

    pub async fn start(name: &str, layout: &str, size: usize) -> Self {
        Self::start_with(name, layout, size, "3.6", |_| {}).await
    }

    /// `change` may edit the StatefulSet first.
    pub async fn start_with(name: &str, layout: &str, size: usize, version: &str, change: impl Fn(&mut Value)) -> Self {
        let mut etcd = Self::planned(&Lab::new(name).await, size);
        if layout == "kamaji" {
            let pki = Pki::new(&etcd.domain()).await;
            etcd.secret("etcd-certs", json!({"ca.crt": pki.0["ca.crt"], "server.pem": pki.0["server.crt"], "server-key.pem": pki.0["server.key"]})).await;
            etcd.pki = Some(pki);
        }
        etcd.deploy(layout, version, change).await;
        etcd.await_ready().await;
        etcd
    }

    pub async fn deploy(&self, layout: &str, version: &str, change: impl Fn(&mut Value)) {
        for mut object in self.manifests(layout, version) {
            if object["kind"] == "StatefulSet" {
                change(&mut object);
            }
            self.lab.apply_json(object).await;
        }
    }

    pub fn manifests(&self, layout: &str, version: &str) -> Vec<Value> {
        let yaml = ["common", layout]
            .map(|file| read(&format!("tests/fixtures/etcd/{file}.yaml")))
            .join("---\n")
            .replace("INITIAL_PEERS", &self.peers("http", self.size))
            .replace("INITIAL_TLS_PEERS", &self.peers("https", self.size))
            .replace("REPLICAS", &self.size.to_string())
            .replace("MINOR", version)
            .replace("NAMESPACE.svc", &format!("{}.svc", self.lab.namespace))
            .replace("/NAMESPACE", &format!("/{}", self.lab.namespace));
        let mut objects = stepback::yaml::documents(&yaml).unwrap();
        objects.iter_mut().for_each(|object| object["metadata"]["namespace"] = self.lab.namespace.clone().into());
        objects
    }

    pub fn domain(&self) -> String {
        format!("{}.{}.svc.cluster.local", self.service, self.lab.namespace)
    }

    pub fn peers(&self, scheme: &str, count: usize) -> String {
        (0..count)
            .map(|index| format!("etcd-{index}={scheme}://etcd-{index}.{}:2380", self.domain()))
            .collect::<Vec<_>>()
            .join(",")
    }

    pub async fn secret(&self, name: &str, data: Value) {
        self.lab
            .apply_json(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}))
            .await;
    }

    pub async fn await_ready(&self) {
        for index in 0..self.size {
            self.lab.until("pods", &format!("etcd-{index}"), is_ready).await;
            self.ask(index, async |client| client.get("any", None).await).await;
        }
    }

    pub async fn address(&self, index: usize) -> Option<String> {
        Some(format!("{}:2379", self.lab.get("pods", &format!("etcd-{index}")).await["status"]["podIP"].as_str()?))
    }

    pub async fn client(&self, index: usize) -> Option<Client> {
        let mut options = ConnectOptions::new().with_connect_timeout(Duration::from_secs(2));
        if let Some(password) = &self.password {
            options = options.with_user("root", password);
        }
        if let Some(Pki(files)) = &self.pki {
            let tls = TlsOptions::new()
                .domain_name(format!("etcd-{index}.{}", self.domain()))
                .ca_certificate(Certificate::from_pem(&files["ca.crt"]));
            options = options.with_tls(tls.identity(Identity::from_pem(&files["root.crt"], &files["root.key"])));
        }
        Client::connect([self.address(index).await?], Some(options)).await.ok()
    }

    /// Asks one member until it answers.
    pub async fn ask<T>(&self, index: usize, call: impl AsyncFn(&mut Client) -> Result<T, etcd_client::Error>) -> T {
        let attempt = async || call(&mut self.client(index).await?).await.ok();
        let what = format!("{}/etcd-{index} to answer", self.lab.namespace);
        eventually(&what, async || tokio::time::timeout(Duration::from_secs(10), attempt()).await.ok()?).await
    }

    pub async fn put(&self, key: &str, value: &str) -> i64 {
        self.ask(0, async |client| client.put(key, value, None).await).await.header().unwrap().revision()
    }

    pub async fn keys_of(&self, index: usize) -> Keys {
        let found = self.ask(index, async |client| client.get("", Some(GetOptions::new().with_all_keys())).await).await;
        found.kvs().iter().map(|row| (row.key_str().unwrap().into(), row.value_str().unwrap().into())).collect()
    }

    pub async fn turn_on_auth(&mut self, password: &str) {
        let mut client = self.client(0).await.unwrap();
        client.user_add("root", password, None).await.unwrap();
        client.role_add("root").await.unwrap();
        client.user_grant_role("root", "root").await.unwrap();
        client.auth_enable().await.unwrap();
        self.password = Some(password.into());
    }

    pub fn snapshot(&self) -> Run {
        self.lab.run("etcd-snapshot", &ops("nightly", "type: Snapshot, snapshot: {repository: {name: backups}}"))
    }

    /// `more` holds further fields of `spec.restore`.
    pub fn restore(&self, name: &str, more: &str) -> Run {
        self.lab.run(
            "etcd-restore",
            &ops(name, &format!("type: Restore, restore: {{fullDBRepository: {{name: backups}}, {more}}}")),
        )
    }

    /// Writes keys, takes a snapshot, and spoils them. Gives the keys of the snapshot, and those since.
    pub async fn snapshot_and_damage(&self) -> (Keys, Keys) {
        for (key, value) in [("kept", "1"), ("changed", "draft"), ("changed", "good"), ("deleted", "3")] {
            self.put(key, value).await;
        }
        let good = self.keys_of(0).await;
        self.snapshot().cli().await.succeeded();
        (good, self.damage().await)
    }

    pub async fn damage(&self) -> Keys {
        self.put("changed", "bad").await;
        self.put("added", "4").await;
        self.ask(0, async |client| client.delete("deleted", None).await).await;
        self.keys_of(0).await
    }

    /// Every member, asked directly, has exactly these keys, and all are voters of one cluster. Gives that one's id.
    pub async fn assert_holds(&self, keys: &Keys) -> u64 {
        let mut clusters = BTreeSet::new();
        for index in 0..self.size {
            assert_eq!(self.keys_of(index).await, *keys, "etcd-{index}");
            let list = self.ask(index, async |client| client.member_list().await).await;
            assert_eq!(list.members().iter().filter(|member| !member.is_learner()).count(), self.size);
            clusters.insert(list.header().unwrap().cluster_id());
        }
        assert_eq!(clusters.len(), 1);
        clusters.pop_first().unwrap()
    }

    pub async fn setup(&self) -> Setup {
        let mut workload = self.lab.get(if self.service == "etcd" { "statefulsets" } else { "petsets" }, "etcd").await;
        let mut annotations = workload["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
        annotations.remove("stepback.dev/restores");
        let managers = workload["metadata"]["managedFields"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["operation"] == "Apply");
        let managers: Vec<Value> = managers.map(|it| json!([it["manager"], it["fieldsV1"]["f:spec"]])).collect();
        let owners = workload["metadata"]["ownerReferences"].take();
        let mut claims = BTreeMap::new();
        for claim in self.lab.list("persistentvolumeclaims").await {
            let volume = self.lab.get("persistentvolumes", text(&claim["spec"]["volumeName"])).await;
            claims.insert(
                name(&claim).into(),
                (name(&volume).into(), text(&volume["spec"]["persistentVolumeReclaimPolicy"]).into()),
            );
        }
        Setup {
            workload: json!([workload["metadata"]["labels"], annotations, owners, managers, workload["spec"]]),
            config_maps: self
                .lab
                .select("configmaps", "!stepback.dev/request")
                .await
                .iter()
                .map(|it| it["data"].clone())
                .collect(),
            claims,
        }
    }

    /// Where a claim's volume is on this machine.
    pub async fn folder(&self, claim: &str) -> std::path::PathBuf {
        let claim = self.lab.get("persistentvolumeclaims", claim).await;
        text(&self.lab.get("persistentvolumes", text(&claim["spec"]["volumeName"])).await["spec"]["local"]["path"])
            .into()
    }

    pub async fn pod_uids(&self) -> Vec<Value> {
        self.lab.select("pods", "app=etcd").await.iter().map(|pod| pod["metadata"]["uid"].clone()).collect()
    }

    /// The volumes that belong to this namespace but to no claim.
    pub async fn unclaimed(&self) -> BTreeSet<String> {
        let is_unclaimed =
            |it: &&Value| it["spec"]["claimRef"]["namespace"] == self.lab.namespace && it["status"]["phase"] != "Bound";
        self.lab
            .list("persistentvolumes")
            .await
            .iter()
            .filter(is_unclaimed)
            .map(|volume| name(volume).to_owned())
            .collect()
    }

    /// Nothing of a request is left but its record, and the volumes that it says it keeps.
    pub async fn assert_tidy(&self, kept: &Value) {
        let kept: BTreeSet<String> = kept.as_array().into_iter().flatten().map(|name| text(name).to_owned()).collect();
        eventually(&format!("the unclaimed volumes to be {kept:?}"), async || {
            (self.unclaimed().await == kept).then_some(())
        })
        .await;
        for resource in ["pods", "persistentvolumeclaims", "secrets", "leases"] {
            let left = self.lab.select(resource, "stepback.dev/request").await;
            assert_eq!(left.iter().map(name).collect::<Vec<_>>(), [""; 0], "{resource}");
        }
        for record in self.lab.select("configmaps", "stepback.dev/request").await {
            assert_no_secret(&record.to_string());
            assert!(record["metadata"]["labels"]["stepback.dev/holds-target"].is_null(), "{record}");
        }
    }
}

pub fn is_ready(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    pod["metadata"]["deletionTimestamp"].is_null()
        && conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
}

pub fn container(workload: &mut Value) -> &mut Value {
    &mut workload["spec"]["template"]["spec"]["containers"][0]
}

pub fn add_flag(workload: &mut Value, flag: &str) {
    container(workload)["args"].as_array_mut().unwrap().push(flag.into());
}
