//! Reading one version of an object, in order, over several connections.

use std::io::{self, BufRead};
use std::ops::Range;
use std::time::Duration;

use aws_sdk_s3::Client;
use aws_sdk_s3::presigning::PresigningConfig;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::error::{broken, failure};
use super::settings::keyed;
use super::{Bucket, Credentials, Endpoint, Object};
use crate::engine::Meter;
use crate::failure::{Failure, Reason, Result};
use crate::retry::patiently;

/// Stores cap each connection, so speed comes from ranges side by side. Their product bounds the memory.
const RANGE_BYTES: u64 = 2 << 20;
const RANGES_AT_ONCE: usize = 10;

#[derive(Clone)]
pub struct Download {
    client: Client,
    bucket: String,
    key: String,
    object: Object,
    signed_url: Option<String>,
    customer_key: Option<[u8; 32]>,
}

/// The right to read one object for a while. A helper pod gets this, and never our keys.
#[derive(Clone, Serialize, Deserialize)]
pub struct Link {
    signed_url: String,
    ca: Option<String>,
    bucket: String,
    key: String,
    object: Object,
}

impl Bucket {
    pub fn download(&self, object: &Object) -> Download {
        let (bucket, key) = (self.address.bucket.clone(), self.address.key(&object.path));
        let (client, customer_key) = (self.client.clone(), self.settings.customer_key);
        Download { client, bucket, key, object: object.clone(), signed_url: None, customer_key }
    }

    pub async fn link(&self, object: &Object, valid_for: Duration) -> Result<Link> {
        let (bucket, key) = (self.address.bucket.clone(), self.address.key(&object.path));
        let week = Duration::from_secs(7 * 24 * 3600);
        let config =
            PresigningConfig::expires_in(valid_for.min(week)).map_err(|error| Reason::Internal.failed(error))?;
        let signed = self.client.get_object().bucket(&bucket).key(&key).presigned(config).await;
        let signed = signed.map_err(|error| failure("sign a link to", &self.url(&object.path), error))?;
        Ok(Link {
            signed_url: signed.uri().to_owned(),
            ca: self.endpoint.ca.clone(),
            bucket,
            key,
            object: object.clone(),
        })
    }
}

impl Link {
    pub fn download(self) -> Result<Download> {
        let Self { signed_url, ca, bucket, key, object } = self;
        let client = Endpoint { ca, credentials: Credentials::None, ..Endpoint::default() }.client()?;
        Ok(Download { client, bucket, key, object, signed_url: Some(signed_url), customer_key: None })
    }
}

impl Download {
    pub fn size(&self) -> u64 {
        self.object.size
    }

    /// Hands the bytes to `consume` on a thread of its own.
    ///
    /// The outer error is the download's, and the inner one says that `consume` could not use what it got.
    pub async fn read<T: Send + 'static>(
        &self,
        meter: &Meter,
        consume: impl FnOnce(&mut dyn BufRead) -> io::Result<T> + Send + 'static,
    ) -> Result<io::Result<T>> {
        // A closed channel is not the end of the object: only `None` is, so a cancelled download never looks whole.
        let (sender, mut receiver) = mpsc::channel::<Option<Bytes>>(4);
        let chunks = stream::poll_fn(move |context| {
            receiver
                .poll_recv(context)
                .map(|chunk| chunk.map_or(Some(Err(io::Error::other("cancelled"))), |it| it.map(Ok)))
        });
        let mut reader = SyncIoBridge::new(StreamReader::new(chunks.fuse()));
        let consumer = tokio::task::spawn_blocking(move || consume(&mut reader));

        let size = self.object.size;
        let ranges = (0..size).step_by(RANGE_BYTES as usize).map(|start| start..size.min(start + RANGE_BYTES));
        let tasks = stream::iter(ranges).map(|range| {
            // A task goes on while we wait for the consumer, and ends when its handle is dropped.
            let (task, handle) = self.clone().fetch(range).remote_handle();
            tokio::spawn(task);
            handle
        });
        let mut fetched = tasks.buffered(RANGES_AT_ONCE);
        'feed: while let Some(chunks) = fetched.try_next().await? {
            for chunk in chunks {
                meter.add(chunk.len());
                if sender.send(Some(chunk)).await.is_err() {
                    break 'feed;
                }
            }
        }
        sender.send(None).await.ok();
        consumer.await.map_err(crashed)
    }

    /// Retries by itself, so that one broken connection does not cost the whole download.
    async fn fetch(self, range: Range<u64>) -> Result<Vec<Bytes>> {
        patiently(|| self.fetch_once(range.clone()), |cause| tracing::warn!("trying again after: {cause}")).await
    }

    async fn fetch_once(&self, range: Range<u64>) -> Result<Vec<Bytes>> {
        let url = format!("s3://{}/{}", self.bucket, self.key);
        let request = self.client.get_object().bucket(&self.bucket).key(&self.key).if_match(&self.object.etag);
        let signed_url = self.signed_url.clone();
        let request =
            keyed!(request, self.customer_key).range(format!("bytes={}-{}", range.start, range.end - 1)).customize();
        let request = request.map_request(move |mut request| {
            signed_url.as_deref().map_or(Ok(()), |signed_url| request.set_uri(signed_url)).map(|()| request)
        });
        let answer = request.send().await.map_err(|error| failure("read", &url, error))?;
        if answer.content_length != Some((range.end - range.start) as i64) {
            return Err(
                Reason::StoreRejected.failed(format!("the store did not send the part of {url} that was asked for"))
            );
        }
        Ok(answer.body.collect().await.map_err(|error| broken(&url, &error))?.into_segments().collect())
    }
}

pub(super) fn crashed(error: tokio::task::JoinError) -> Failure {
    Reason::Internal.failed(format!("a transfer crashed: {error}"))
}
