//! S3 servers that one test has to itself. They have the lab's keys and buckets.

use std::process::Stdio;

use serde_json::json;
use tokio::process::{Child, Command};

use super::etcd::Pki;
use super::{NODE, eventually, free_port, s3_client};

pub struct Store {
    pub url: String,
    _process: Child,
    _folder: tempfile::TempDir,
}

impl Store {
    /// With TLS from a private CA, the region `eu-lab-1` and the KMS key `lab-key`.
    pub async fn strict_minio(pki: &Pki) -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), format!("{NODE}:{}", free_port()));
        ["data/etcd", "data/velero"]
            .iter()
            .for_each(|bucket| std::fs::create_dir_all(folder.path().join(bucket)).unwrap());
        std::fs::write(folder.path().join("public.crt"), &pki.0["server.crt"]).unwrap();
        std::fs::write(folder.path().join("private.key"), &pki.0["server.key"]).unwrap();
        let mut minio = Command::new("minio");
        minio.args(["server", "--quiet", "--certs-dir", ".", "--address", &address, "data"]).envs([
            ("MINIO_ROOT_USER", "lab-access"),
            ("MINIO_ROOT_PASSWORD", "lab-secret"),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_SITE_REGION", "eu-lab-1"),
            ("MINIO_KMS_SECRET_KEY", "lab-key:MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5MDE="),
        ]);
        let store = Self::start(minio, format!("https://{address}"), folder);
        let mut probe = Command::new("curl");
        probe.args(["-fs", "-k", &format!("{}/minio/health/cluster", store.url)]);
        eventually("MinIO to serve", async || probe.status().await.unwrap().success().then_some(())).await;
        store
    }

    pub async fn seaweed() -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let keys = json!([{"accessKey": "lab-access", "secretKey": "lab-secret"}]);
        let config = json!({"identities": [{"name": "lab", "credentials": keys, "actions": ["Admin"]}]});
        std::fs::write(folder.path().join("s3.json"), config.to_string()).unwrap();
        let mut weed = Command::new("weed");
        weed.args(["server", "-dir=.", &format!("-ip={NODE}"), "-master.volumeSizeLimitMB=64", "-volume.max=64"]);
        weed.args(["-s3", "-s3.config=s3.json", &format!("-s3.port={port}"), "-s3.port.iceberg=0"]);
        let ports = ["master.port", "volume.port", "filer.port"]
            .into_iter()
            .flat_map(|flag| [flag.to_owned(), format!("{flag}.grpc")]);
        weed.args(ports.chain(["s3.port.grpc".into()]).map(|flag| format!("-{flag}={}", free_port())));
        let store = Self::start(weed, format!("http://{NODE}:{port}"), folder);
        for bucket in ["velero", "etcd"] {
            let create = async || s3_client(&store.url).create_bucket().bucket(bucket).send().await.ok();
            eventually("SeaweedFS to serve", create).await;
        }
        store
    }

    fn start(mut command: Command, url: String, folder: tempfile::TempDir) -> Self {
        let process =
            command.current_dir(&folder).stderr(Stdio::null()).stdout(Stdio::null()).kill_on_drop(true).spawn();
        Self { url, _process: process.unwrap(), _folder: folder }
    }
}
