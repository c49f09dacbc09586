//! Writing an object from a stream. It appears only if the stream ends well.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use bytes::{Bytes, BytesMut};
use futures::{Stream, TryStreamExt};
use tokio::task::JoinSet;

use super::download::crashed;
use super::error::{failure, is_missing};
use super::settings::md5;
use super::{Bucket, Object};
use crate::failure::{Class, Reason, Result};
use crate::retry::patiently;

/// S3 takes 10,000 parts of at least 5 MiB.
const PART_BYTES: u64 = 5 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 8;

impl Bucket {
    /// `expected_size` need only be about right.
    pub async fn upload(
        &self,
        path: &str,
        expected_size: u64,
        chunks: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Object> {
        let (url, key) = (self.url(path), self.address.key(path));
        self.abort_uploads(path).await;
        let request = self.client.create_multipart_upload().bucket(&self.address.bucket).key(&key);
        let request = request.set_server_side_encryption(self.settings.encryption());
        let created = request.set_ssekms_key_id(self.settings.kms_key.clone()).send().await;
        let id = created.map_err(|error| failure("write", &url, error))?.upload_id.unwrap_or_default();

        let completed = async {
            let part_bytes = PART_BYTES.max(2 * expected_size / MAX_PARTS) as usize;
            let (parts, size) = self.upload_parts(path, &id, part_bytes, chunks).await?;
            let request = self.client.complete_multipart_upload().bucket(&self.address.bucket).key(&key).upload_id(&id);
            let parts = CompletedMultipartUpload::builder().set_parts(Some(parts)).build();
            request.multipart_upload(parts).send().await.map_err(|error| failure("write", &url, error))?;
            Ok(size)
        };
        let size = match completed.await {
            Ok(size) => size,
            Err(failure) => {
                self.abort_upload(path, &id).await.ok();
                return Err(failure);
            }
        };
        let stored = self.head(path).await?.filter(|stored| stored.size == size);
        stored
            .ok_or_else(|| Reason::StoreRejected.failed(format!("{url} does not have the {size} bytes that were sent")))
    }

    async fn upload_parts(
        &self,
        path: &str,
        id: &str,
        part_bytes: usize,
        chunks: impl Stream<Item = Result<Bytes>>,
    ) -> Result<(Vec<CompletedPart>, u64)> {
        let (mut chunks, mut sending) = (pin!(chunks), JoinSet::new());
        let (mut parts, mut size, wants_md5) = (Vec::new(), 0, Arc::default());
        let mut chunk = chunks.try_next().await?;
        for number in 1.. {
            // Some stores want every part but the last to have exactly the same size.
            let mut part = BytesMut::with_capacity(part_bytes);
            while let Some(rest) = chunk.as_mut().filter(|_| part.len() < part_bytes) {
                part.extend_from_slice(&rest.split_to(rest.len().min(part_bytes - part.len())));
                if rest.is_empty() {
                    chunk = chunks.try_next().await?;
                }
            }
            size += part.len() as u64;
            sending.spawn(self.clone().upload_part(
                path.to_owned(),
                id.to_owned(),
                number,
                part.freeze(),
                Arc::clone(&wants_md5),
            ));
            let allowed = if chunk.is_some() { PARTS_AT_ONCE - 1 } else { 0 };
            while sending.len() > allowed {
                parts.extend(sending.join_next().await.transpose().map_err(crashed)?.transpose()?);
            }
            if chunk.is_none() {
                break;
            }
        }
        parts.sort_by_key(CompletedPart::part_number);
        Ok((parts, size))
    }

    /// MD5 is slower than all the rest, so it is sent only once the store has asked, as one with Object Lock does.
    async fn upload_part(
        self,
        path: String,
        id: String,
        number: i32,
        body: Bytes,
        wants_md5: Arc<AtomicBool>,
    ) -> Result<CompletedPart> {
        let send = || async {
            let digest = wants_md5.load(Ordering::Relaxed).then(|| md5(&body));
            let request = self.client.upload_part().bucket(&self.address.bucket).key(self.address.key(&path));
            let request = request.upload_id(&id).part_number(number).set_content_md5(digest.clone());
            request.body(body.clone().into()).send().await.map_err(|error| {
                let failure = failure("write", &self.url(&path), error);
                let is_asked = digest.is_none() && failure.message.to_lowercase().contains("content-md5");
                wants_md5.fetch_or(is_asked, Ordering::Relaxed);
                if is_asked { failure.class(Class::Temporary) } else { failure }
            })
        };
        let sent = patiently(send, |cause| tracing::warn!("trying again after: {cause}")).await?;
        Ok(CompletedPart::builder().part_number(number).set_e_tag(sent.e_tag).build())
    }

    /// Frees the parts that a killed run left. Credentials may lack the right, which must not stop a backup.
    pub async fn abort_uploads(&self, path: &str) {
        let key = self.address.key(path);
        let listed = self.client.list_multipart_uploads().bucket(&self.address.bucket).prefix(&key).send().await;
        for upload in listed.iter().flat_map(|listed| listed.uploads()).filter(|upload| upload.key() == Some(&key)) {
            if let Err(failure) = self.abort_upload(path, upload.upload_id().unwrap_or_default()).await {
                tracing::warn!("{failure}");
            }
        }
    }

    async fn abort_upload(&self, path: &str, id: &str) -> Result<()> {
        let request = self.client.abort_multipart_upload().bucket(&self.address.bucket).key(self.address.key(path));
        match request.upload_id(id).send().await {
            Err(error) if !is_missing(&error) => Err(failure("abort an upload to", &self.url(path), error)),
            _ => Ok(()),
        }
    }
}
