//! What a store may demand of each object: encryption, tags and a checksum.

use aws_sdk_s3::types::{ChecksumAlgorithm, ServerSideEncryption};
use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};

/// Not `Debug`, so that the key cannot reach a log.
#[derive(Clone, Default)]
pub struct Settings {
    pub encryption: Option<String>,
    pub kms_key: Option<String>,
    /// For SSE-C, where every read needs it too.
    pub customer_key: Option<[u8; 32]>,
    /// As in a URL's query.
    pub tags: Option<String>,
    pub checksum: Option<String>,
}

impl Settings {
    pub(super) fn encryption(&self) -> Option<ServerSideEncryption> {
        let kms = self.kms_key.as_ref().map(|_| ServerSideEncryption::AwsKms);
        kms.or_else(|| self.encryption.as_deref().map(ServerSideEncryption::from))
    }

    pub(super) fn checksum(&self) -> Option<ChecksumAlgorithm> {
        self.checksum.as_deref().map(ChecksumAlgorithm::from)
    }
}

pub(super) fn md5(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(Md5::digest(bytes))
}

/// A request of any type, with the customer key if there is one.
macro_rules! keyed {
    ($request:expr, $key:expr) => {
        match &$key {
            None => $request,
            Some(key) => $request
                .sse_customer_algorithm("AES256")
                .sse_customer_key(base64::Engine::encode(&base64::prelude::BASE64_STANDARD, key))
                .sse_customer_key_md5($crate::s3::settings::md5(key)),
        }
    };
}
pub(super) use keyed;
