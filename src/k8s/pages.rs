//! Listing any number of objects, of any size, in bounded memory.

use std::pin::pin;

use futures::AsyncReadExt;
use kube::Api;
use kube::api::{DynamicObject, ListParams, ObjectList};

use super::is_status;
use crate::failure::{Reason, Result};

/// A page is asked for by count, and 500 objects may have 500 MB. One past this size is dropped for a shorter one.
const PAGE_BYTES: u64 = 8 << 20;

/// Shows `visit` every object, a page at a time. False if the type is not served.
pub async fn list_pages(
    api: &Api<DynamicObject>,
    labels: &str,
    with_bodies: bool,
    mut visit: impl FnMut(DynamicObject),
) -> Result<bool> {
    let (client, requests) = (api.clone().into_client(), kube::core::Request::new(api.resource_url()));
    let most = if with_bodies { 500 } else { 2000 };
    let (mut params, mut count, mut json) = (ListParams::default().labels(labels), most, Vec::new());
    loop {
        params.limit = Some(count);
        let request = if with_bodies { requests.list(&params) } else { requests.list_metadata(&params) };
        let body = match client.request_stream(request.map_err(kube::Error::BuildRequest)?).await {
            Err(error) if is_status(&error, 404) => return Ok(false),
            body => body?,
        };
        let limit = if count > 1 { PAGE_BYTES } else { u64::MAX };
        json.clear();
        let read = pin!(body.take(limit)).read_to_end(&mut json).await;
        let size = read.map_err(|error| Reason::ApiUnavailable.temporary(format!("a list broke off: {error}")))? as u64;
        if size == limit {
            count = count.div_ceil(10);
            continue;
        }
        let page: ObjectList<DynamicObject> = serde_json::from_slice(&json).map_err(kube::Error::SerdeError)?;
        page.items.into_iter().for_each(&mut visit);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(true);
        }
        if size < PAGE_BYTES / 4 {
            count = most.min(2 * count);
        }
    }
}
