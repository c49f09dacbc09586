//! What S3's errors mean for a run.

use std::error::Error;

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};

use crate::failure::{Failure, Reason, chain};

/// The object does not exist, as against its bucket.
pub fn is_missing<E: ProvideErrorMetadata>(error: &SdkError<E, HttpResponse>) -> bool {
    status(error) == Some(404) && error.code() != Some("NoSuchBucket")
}

fn status<E>(error: &SdkError<E, HttpResponse>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

pub fn failure<E: ProvideErrorMetadata + Error + 'static>(
    verb: &str,
    url: &str,
    error: SdkError<E, HttpResponse>,
) -> Failure {
    // Only the code and the message: the rest of an answer may repeat the access key and the signature.
    let cause = match (&error, error.code()) {
        (SdkError::ServiceError(_), Some(code)) => format!("{code}: {}", error.message().unwrap_or("no details")),
        (SdkError::ServiceError(_), None) => format!("HTTP {}", status(&error).unwrap_or_default()),
        _ => chain(&error),
    };
    let message = format!("cannot {verb} {url}: {cause}");
    match status(&error) {
        Some(412) => Reason::StoreRejected.failed(format!("{url} has been replaced since this request chose it")),
        Some(403) if error.code() == Some("RequestTimeTooSkewed") => {
            Reason::StoreRejected.failed(message).hint("Set this node's clock right, or the store's.")
        }
        Some(300..=407 | 409..=428 | 430..=499 | 501) if error.code() != Some("RequestTimeout") => {
            Reason::StoreRejected.failed(message)
        }
        None if cause.contains("invalid peer certificate") => Reason::StoreRejected
            .failed(message)
            .hint("Give the store's CA certificate. Certificates are always checked."),
        None if cause.contains("credential")
            && !["io error", "timed out", "timeout"].iter().any(|it| cause.contains(it)) =>
        {
            Reason::StoreRejected.failed(message).hint("Give S3 keys, or an AWS identity for the pod.")
        }
        _ => Reason::StoreUnavailable.temporary(message),
    }
}

pub fn broken(url: &str, error: &(dyn Error + 'static)) -> Failure {
    Reason::StoreUnavailable.temporary(format!("the download of {url} broke off: {}", chain(error)))
}
