//! Finding a database's repository: a prefix in S3, or one of KubeStash's.

mod choice;
mod snapshots;

use k8s_openapi::jiff::Timestamp;
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};

pub use self::snapshots::{KeyHash, KeySample, Published, Snapshots};
use super::{Database, kubestash};
use crate::failure::{Reason, Result, some_of};
use crate::history::History;
use crate::k8s::{self, Kind, SecretData};
use crate::s3::{Address, Bucket, Credentials, Endpoint, Settings};
use crate::spec::parse_flag;

const VELERO_LOCATION: Kind = Kind::new("velero.io", "v1", "BackupStorageLocation", "backupstoragelocations");

pub enum Repository {
    S3(Box<Snapshots>),
    KubeStash(Box<DynamicObject>),
}

/// What `list` shows of a repository.
pub enum Listed {
    S3(History<Published>),
    /// Names and times, newest first.
    KubeStash(Vec<(String, Timestamp)>),
}

impl Database {
    pub(super) async fn repository(&self) -> Result<Repository> {
        let reference = &self.settings.repository;
        let (namespace, name) = (self.namespace_of(reference), &reference.name);
        if let Some(found) =
            k8s::get_if_served(&self.cluster.dynamic_api(&kubestash::REPOSITORY, namespace), name).await?
        {
            return Ok(Repository::KubeStash(found.into()));
        }
        let secret = SecretData::read(&self.cluster.api(namespace), name).await?.ok_or_else(|| {
            let missing = format!("there is no KubeStash Repository and no Secret {namespace}/{name}");
            Reason::RepositoryUnusable.refused(missing).hint("Create a Secret with the key url, as in docs/etcd.md.")
        })?;
        let bucket = open(&secret)
            .await
            .map_err(|failure| failure.context(format!("the repository's Secret {namespace}/{name}")))?;
        Ok(Repository::S3(Snapshots { bucket, folder: format!("{}/{}/", self.namespace, self.name()) }.into()))
    }

    pub(super) async fn s3_repository(&self) -> Result<Snapshots> {
        match self.repository().await? {
            Repository::S3(snapshots) => Ok(*snapshots),
            Repository::KubeStash(found) => Err(Reason::RepositoryUnusable
                .refused(format!("{} is a KubeStash Repository, which only KubeStash writes to", found.name_any()))
                .hint("Name a Secret that describes an S3 repository.")),
        }
    }

    pub async fn list(&self) -> Result<Listed> {
        Ok(match self.repository().await? {
            Repository::S3(snapshots) => Listed::S3(snapshots.history().await?),
            Repository::KubeStash(repository) => Listed::KubeStash(self.kubestash_snapshots(&repository).await?),
        })
    }

    /// Velero gives up a storage location, and with it every backup and restore, once a folder of ours appears in it.
    pub(super) async fn refuse_velero_prefix(&self, snapshots: &Snapshots) -> Result<()> {
        let Address { bucket, .. } = &snapshots.bucket.address;
        let ours = snapshots.bucket.address.key(&snapshots.folder);
        // Either look may be denied to us, and a new location has no backups yet, so there are two.
        let locations = Api::all_with(self.cluster.client.clone(), &VELERO_LOCATION.resource());
        let locations = k8s::list_if_served(&locations).await.unwrap_or_default();
        let stores = locations.iter().map(|location| &location.data["spec"]["objectStorage"]);
        let known: Vec<Address> = stores
            .map(|store| {
                Address::new(store["bucket"].as_str().unwrap_or_default(), store["prefix"].as_str().unwrap_or_default())
            })
            .collect();
        for (start, _) in ours.match_indices('/').map(|(at, slash)| (at + 1, slash)).chain([(0, "")]) {
            let (above, below) = (snapshots.bucket.at(&ours[..start]), &ours[start..]);
            if below.is_empty() || below.starts_with("metadata/") || below.starts_with("plugins/") {
                continue;
            }
            let has_backups = async || {
                above
                    .sample("backups/")
                    .await
                    .is_ok_and(|paths| paths.iter().any(|path| path.ends_with("/velero-backup.json")))
            };
            if known.contains(&above.address) || has_backups().await {
                let inside = format!(
                    "s3://{bucket}/{ours} lies in Velero's storage location {}, and would disable it",
                    above.address
                );
                return Err(Reason::RepositoryUnusable.refused(inside).hint("Use another prefix or bucket."));
            }
        }
        Ok(())
    }
}

async fn open(secret: &SecretData) -> Result<Bucket> {
    const KEYS: [&str; 10] = [
        "url",
        "AWS_ENDPOINT_URL",
        "AWS_REGION",
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "ca.crt",
        "s3ForcePathStyle",
        "serverSideEncryption",
        "kmsKeyId",
    ];
    let [url, endpoint, region, id, key, session, ca, path_style, encryption, kms_key] = KEYS.map(|wanted| {
        let value = secret.text(secret.keys().find(|key| key.eq_ignore_ascii_case(wanted))?)?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    });
    let unusable =
        |why: String| Reason::RepositoryUnusable.refused(why).hint(format!("Its keys are {}.", some_of(KEYS)));
    let address = Address::parse(&url.ok_or_else(|| unusable("it has no url".into()))?);
    let credentials = match (id, key) {
        (Some(id), Some(secret)) => Credentials::Keys { id, secret, session },
        (None, None) => Credentials::Ambient,
        _ => return Err(unusable("it has only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".into())),
    };
    let path_style = path_style.as_deref().map(parse_flag).transpose();
    let path_style = path_style.map_err(|why| unusable(format!("its s3ForcePathStyle {why}")))?;
    let endpoint =
        Endpoint { path_style: path_style.unwrap_or(endpoint.is_some()), url: endpoint, region, ca, credentials };
    let settings = Settings { encryption, kms_key, ..Settings::default() };
    Bucket::open(address.map_err(|why| unusable(format!("its url {why}")))?, endpoint, settings).await
}
