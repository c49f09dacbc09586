//! A BackupStorageLocation, and its bucket opened with the same endpoint and credentials.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::Deserialize;

use super::Velero;
use super::api::LOCATION;
use crate::failure::{Failure, Reason, Result, some_of};
use crate::k8s::{self, SecretData, Seen};
use crate::s3::{Address, Bucket, Credentials, Endpoint, Settings};

#[derive(Clone)]
pub struct Location {
    pub name: String,
    pub read_only: bool,
    pub bucket: Bucket,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    provider: String,
    object_storage: ObjectStorage,
    config: Option<BTreeMap<String, String>>,
    credential: Option<SecretKey>,
    access_mode: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ObjectStorage {
    bucket: String,
    #[serde(default)]
    prefix: String,
    ca_cert: Option<ByteString>,
    ca_cert_ref: Option<SecretKey>,
}

#[derive(Deserialize)]
struct SecretKey {
    name: String,
    key: String,
}

impl Velero {
    pub(super) async fn find_location(&self) -> Result<Location> {
        let all = k8s::list_if_served(&self.api(&LOCATION)).await?;
        let named = |name: &str| all.iter().find(|location| location.name_any() == name);
        let found = match &self.location {
            Some(name) => named(name),
            None => all.iter().find(|location| location.data["spec"]["default"] == true).or_else(|| named("default")),
        };
        match (found, all.is_empty()) {
            (Some(location), _) => self.open(location).await,
            (None, true) => Err(unusable(format!("the namespace {} has no BackupStorageLocation", self.namespace))
                .hint("Install Velero, or name its namespace with --velero-namespace or --ramen-configmap.")),
            (None, false) => {
                let wanted = self.location.as_deref().map_or("no default".into(), |name| format!("no '{name}'"));
                let known = some_of(all.iter().map(ResourceExt::name_any));
                Err(unusable(format!("there is {wanted} among the storage locations in {}: {known}", self.namespace))
                    .hint("Name one with --storage-location."))
            }
        }
    }

    /// The location that a request chose, whichever is the default by now.
    pub(super) async fn chosen_location(&self, name: &str) -> Result<Location> {
        self.open(&self.api(&LOCATION).get(name).await?).await
    }

    /// Velero fails a Backup or Restore for good on a location that it has not found available.
    pub(super) async fn require_available(&self, name: &str) -> Result<()> {
        k8s::until(&self.cluster.progress, &self.api(&LOCATION), name, |location| {
            let status =
                &location.ok_or_else(|| unusable(format!("the storage location {name} is gone")))?.data["status"];
            match status["phase"].as_str() {
                Some("Available") => Ok(Seen::Ready(())),
                Some(phase) => {
                    let why = status["message"].as_str().unwrap_or("Velero gives no reason");
                    let down =
                        Reason::LocationUnusable.temporary(format!("the storage location {name} is {phase}: {why}"));
                    Err(down.hint("See `velero backup-location get` and Velero's log."))
                }
                None => Ok(Seen::Waiting(format!("Velero in {} to check the storage location {name}", self.namespace))),
            }
        })
        .await
    }

    async fn open(&self, location: &DynamicObject) -> Result<Location> {
        let name = location.name_any();
        let spec: Spec = k8s::from_json(&format!("the storage location {name}"), &location.data["spec"])?;
        let config = |key: &str| spec.config.as_ref()?.get(key).filter(|value| !value.is_empty()).cloned();
        if !matches!(spec.provider.as_str(), "aws" | "velero.io/aws") {
            let other = unusable(format!("the storage location {name} has the provider {}, not S3", spec.provider));
            return Err(other.hint("Name a location whose provider is aws with --storage-location."));
        }
        let customer_key = match (config("customerKeyEncryptionSecret"), config("customerKeyEncryptionFile")) {
            (Some(reference), _) => {
                let (secret, key) = reference.split_once('/').unwrap_or((&reference, ""));
                Some(SecretData::require(&self.cluster.api(&self.namespace), secret).await?.bytes(key).to_vec())
            }
            (_, path) => path.map(|path| velero_file(&name, &path)).transpose()?,
        };
        let customer_key = customer_key.map(|key| key.first_chunk().copied());
        if customer_key == Some(None) {
            return Err(unusable(format!("the customer key of the storage location {name} does not have 32 bytes")));
        }

        let storage = &spec.object_storage;
        let ca = match &storage.ca_cert_ref {
            Some(reference) => Some(self.secret_value(reference).await?),
            None => storage.ca_cert.as_ref().map(|pem| String::from_utf8_lossy(&pem.0).into_owned()),
        };
        let file = match &spec.credential {
            Some(reference) => Some(self.secret_value(reference).await?),
            None if let Some(path) = config("credentialsFile") => {
                Some(String::from_utf8_lossy(&velero_file(&name, &path)?).into_owned())
            }
            // Where `velero install` and OADP keep the server's own credentials.
            None => {
                let installed = SecretData::read(&self.cluster.api(&self.namespace), "cloud-credentials").await?;
                installed.and_then(|secret| secret.text("cloud"))
            }
        };
        let endpoint = Endpoint {
            url: config("s3Url"),
            region: config("region"),
            path_style: config("s3ForcePathStyle")
                .is_some_and(|value| matches!(&*value.to_lowercase(), "true" | "t" | "1")),
            ca: ca.filter(|pem| !pem.is_empty()),
            credentials: file
                .map_or(Credentials::Ambient, |text| Credentials::File { text, profile: config("profile") }),
        };
        let settings = Settings {
            encryption: config("serverSideEncryption"),
            kms_key: config("kmsKeyId"),
            customer_key: customer_key.flatten(),
            tags: config("tagging"),
            checksum: config("checksumAlgorithm"),
        };
        let bucket = Bucket::open(Address::new(&storage.bucket, &storage.prefix), endpoint, settings).await?;
        Ok(Location { name, read_only: spec.access_mode.as_deref() == Some("ReadOnly"), bucket })
    }

    async fn secret_value(&self, SecretKey { name, key }: &SecretKey) -> Result<String> {
        let secret = SecretData::require(&self.cluster.api(&self.namespace), name).await?;
        secret.text(key).ok_or_else(|| unusable(format!("the Secret {}/{name} has no key {key}", self.namespace)))
    }
}

/// A file that the location names by its path in Velero's pod.
fn velero_file(location: &str, path: &str) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| {
        let missing = unusable(format!("the storage location {location} needs the file {path}: {error}"));
        missing.hint("Mount it at the same path as in Velero's pod, or have the location name a Secret instead.")
    })
}

fn unusable(message: String) -> Failure {
    Reason::LocationUnusable.failed(message)
}
