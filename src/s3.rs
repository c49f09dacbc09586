//! A prefix in an S3 bucket, read and written as streams.

mod connect;
mod download;
mod error;
mod index;
mod settings;
mod upload;

use aws_sdk_s3::Client;
use bytes::Bytes;
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::connect::{Credentials, Endpoint};
pub use self::download::{Download, Link};
use self::error::{failure, is_missing};
pub use self::index::Index;
pub use self::settings::Settings;
use self::settings::{keyed, md5};
use crate::failure::{Failure, Reason, Result};

/// Requests for small objects that are under way at once.
pub const CONCURRENCY: usize = 32;
/// Of the JSON objects that are read whole.
const MAX_JSON_BYTES: i64 = 64 << 20;

/// `s3://bucket/prefix`, the prefix with no slash at either end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct Address {
    pub bucket: String,
    pub prefix: String,
}

impl Address {
    /// The prefix is cleaned as Velero cleans it.
    pub fn new(bucket: &str, prefix: &str) -> Self {
        let prefix = prefix.split('/').filter(|part| !matches!(*part, "" | ".")).join("/");
        Self { bucket: bucket.trim_matches('/').to_owned(), prefix }
    }

    /// The error does not quote the text, which may come from a Secret.
    pub fn parse(url: &str) -> Result<Self, String> {
        let (_, path) = url.trim().split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("s3")).unzip();
        let (bucket, prefix) = path.map(|path| path.split_once('/').unwrap_or((path, ""))).unwrap_or_default();
        let is_bucket = !bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        if is_bucket { Ok(Self::new(bucket, prefix)) } else { Err("must have the form s3://bucket/prefix".into()) }
    }

    pub fn key(&self, path: &str) -> String {
        if self.prefix.is_empty() { path.to_owned() } else { format!("{}/{path}", self.prefix) }
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "s3://{}/{}", self.bucket, self.prefix)
    }
}

/// One version of an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct Object {
    /// Below the prefix.
    pub path: String,
    pub size: u64,
    pub etag: String,
}

/// Every path is relative to the address's prefix.
#[derive(Clone)]
pub struct Bucket {
    pub address: Address,
    endpoint: Endpoint,
    client: Client,
    settings: Settings,
}

impl Bucket {
    pub async fn open(address: Address, endpoint: Endpoint, settings: Settings) -> Result<Self> {
        let endpoint = endpoint.with_ca_bundle()?;
        Ok(Self { client: endpoint.client_for(&address.bucket).await?, address, endpoint, settings })
    }

    /// Another prefix of the same bucket.
    pub fn at(&self, prefix: &str) -> Self {
        Self { address: Address::new(&self.address.bucket, prefix), ..self.clone() }
    }

    pub fn url(&self, path: &str) -> String {
        format!("s3://{}/{}", self.address.bucket, self.address.key(path))
    }

    /// Every object whose path begins with `folder`.
    pub async fn list(&self, folder: &str) -> Result<Vec<Object>> {
        let request = self.client.list_objects_v2().bucket(&self.address.bucket).prefix(self.address.key(folder));
        let mut pages = request.into_paginator().send();
        let mut objects = Vec::new();
        while let Some(page) = pages.try_next().await.map_err(|error| failure("list", &self.url(folder), error))? {
            objects.extend(page.contents().iter().filter_map(|object| {
                let path = object.key()?.strip_prefix(&self.address.key("")).filter(|path| !path.ends_with('/'))?;
                Some(Object { path: path.to_owned(), size: object.size()? as u64, etag: object.e_tag()?.to_owned() })
            }));
        }
        Ok(objects)
    }

    /// The paths of the first few objects below `folder`.
    pub async fn sample(&self, folder: &str) -> Result<Vec<String>> {
        let request = self.client.list_objects_v2().bucket(&self.address.bucket).prefix(self.address.key(folder));
        let page = request.max_keys(20).send().await.map_err(|error| failure("list", &self.url(folder), error))?;
        let paths = page.contents().iter().filter_map(|object| object.key()?.strip_prefix(&self.address.key("")));
        Ok(paths.map(str::to_owned).collect())
    }

    pub async fn head(&self, path: &str) -> Result<Option<Object>> {
        let request = self.client.head_object().bucket(&self.address.bucket).key(self.address.key(path));
        match keyed!(request, self.settings.customer_key).send().await {
            Ok(head) => {
                let (size, etag) = (head.content_length.unwrap_or(0) as u64, head.e_tag.unwrap_or_default());
                Ok(Some(Object { path: path.to_owned(), size, etag }))
            }
            Err(error) if is_missing(&error) => Ok(None),
            Err(error) => Err(failure("find", &self.url(path), error)),
        }
    }

    pub async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        self.read_json(path).await?.transpose().map_err(|problem| self.unreadable(path, problem))
    }

    /// The inner error says how the file is damaged.
    async fn read_json<T: DeserializeOwned>(&self, path: &str) -> Result<Option<Result<T, String>>> {
        let url = self.url(path);
        let request = self.client.get_object().bucket(&self.address.bucket).key(self.address.key(path));
        let answer = match keyed!(request, self.settings.customer_key).send().await {
            Err(error) if is_missing(&error) => return Ok(None),
            answer => answer.map_err(|error| failure("read", &url, error))?,
        };
        if answer.content_length > Some(MAX_JSON_BYTES) {
            return Ok(Some(Err("it is larger than the limit of 64 MiB".into())));
        }
        let body = answer.body.collect().await.map_err(|error| error::broken(&url, &error))?.into_bytes();
        let read = serde_json::from_slice(&body).map_err(|error| error.to_string());
        // A later format may differ in a field that stands before its version.
        if read.is_err()
            && let Ok(Versioned { format }) = serde_json::from_slice(&body)
            && let Err(later) = Format::<1>::try_from(format)
        {
            return Err(self.unreadable(path, later));
        }
        Ok(Some(read))
    }

    fn unreadable(&self, path: &str, problem: String) -> Failure {
        let unreadable = Reason::UnreadableData.failed(format!("{} cannot be read: {problem}", self.url(path)));
        unreadable.hint("If a later release wrote it, use that one. If it is damaged, move it out of its folder.")
    }

    pub async fn put_json(&self, path: &str, value: &impl Serialize) -> Result<()> {
        let request = self.client.put_object().bucket(&self.address.bucket).key(self.address.key(path));
        let body = Bytes::from(serde_json::json!(value).to_string());
        keyed!(request, self.settings.customer_key)
            .set_server_side_encryption(self.settings.encryption())
            .set_ssekms_key_id(self.settings.kms_key.clone())
            .set_tagging(self.settings.tags.clone())
            .set_checksum_algorithm(self.settings.checksum())
            // A bucket with Object Lock demands a checksum, and this is the one that every store knows.
            .set_content_md5(self.settings.checksum.is_none().then(|| md5(&body)))
            .content_type("application/json")
            .body(body.into())
            .send()
            .await
            .map_err(|error| failure("write", &self.url(path), error))?;
        Ok(())
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        match self.client.delete_object().bucket(&self.address.bucket).key(self.address.key(path)).send().await {
            Err(error) if !is_missing(&error) => Err(failure("delete", &self.url(path), error)),
            _ => Ok(()),
        }
    }
}

/// The version of a JSON object that we store. Reading fails on a later one, so that it is never half understood.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Format<const VERSION: u32>;

#[derive(serde::Deserialize)]
struct Versioned {
    format: u32,
}

impl<const VERSION: u32> TryFrom<u32> for Format<VERSION> {
    type Error = String;

    fn try_from(found: u32) -> Result<Self, String> {
        let newer = || format!("it has format {found}, and this release reads {VERSION}; use a later release");
        (found == VERSION).then_some(Self).ok_or_else(newer)
    }
}

impl<const VERSION: u32> From<Format<VERSION>> for u32 {
    fn from(_: Format<VERSION>) -> Self {
        VERSION
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_with_or_without_slashes() {
        assert_eq!(Address::parse(" S3://b/./x//y/\n").unwrap().key("k"), "x/y/k");
        assert_eq!(Address::parse("s3://b").unwrap().key("k"), "k");
        for wrong in ["b/x", "https://b/x", "s3:///x", "s3://key:secret@b/x"] {
            assert_eq!(Address::parse(wrong), Err("must have the form s3://bucket/prefix".into()));
        }
    }
}
