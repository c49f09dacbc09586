//! Reads and writes that are safe to repeat after a crash or a lost answer.

use std::collections::BTreeMap;
use std::fmt::Debug;

use k8s_openapi::api::core::v1::Secret;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, ObjectMeta, Patch, PatchParams, PostParams,
    Preconditions,
};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Values, is_status};
use crate::engine::Request;
use crate::failure::{Reason, Result};
use crate::names;

pub const EXCLUDE_FROM_BACKUP: &str = "velero.io/exclude-from-backup";
/// On everything that a request makes: a fingerprint of its target, operation and id.
/// It is a label on our own objects, and an annotation on those that become the user's.
pub const MARK: &str = "stepback.dev/request";
/// Our own name, because Flux takes over the fields of kubectl's managers.
pub const MANAGER: &str = "stepback";

pub trait Object: Resource + Clone + Debug + Serialize + DeserializeOwned + Send + 'static {}
impl<K: Resource + Clone + Debug + Serialize + DeserializeOwned + Send + 'static> Object for K {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    pub group: &'static str,
    pub version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

impl Kind {
    pub const fn new(group: &'static str, version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { group, version, name, plural }
    }

    pub fn resource(&self) -> ApiResource {
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(self.group, self.version, self.name), self.plural)
    }

    pub fn object(&self, metadata: ObjectMeta, data: Value) -> DynamicObject {
        DynamicObject { metadata, data, ..DynamicObject::new("", &self.resource()) }
    }
}

pub fn request_mark(request: &Request) -> String {
    names::fingerprint(&[&request.target, &request.operation, &request.id])
}

pub fn mark_on(object: &impl Resource) -> Option<&String> {
    object.labels().get(MARK).or_else(|| object.annotations().get(MARK))
}

/// Metadata for an object that a request makes for its own use. It takes nothing over from the Job.
pub fn own_metadata(name: &str, request: &Request) -> ObjectMeta {
    let labels = [(MARK, request_mark(request)), (EXCLUDE_FROM_BACKUP, "true".into())];
    ObjectMeta {
        name: Some(name.to_owned()),
        labels: Some(labels.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()),
        annotations: Some(BTreeMap::from([("stepback.dev/request-id".to_owned(), request.id.clone())])),
        ..ObjectMeta::default()
    }
}

pub fn post_params() -> PostParams {
    PostParams { dry_run: false, field_manager: Some(MANAGER.into()) }
}

/// Creates the object, or else gives the one that has its name.
pub async fn create_or_get<K: Object>(api: &Api<K>, object: &K) -> Result<K> {
    match api.create(&post_params(), object).await {
        Err(error) if is_status(&error, 409) => api.get_opt(&object.name_any()).await?.ok_or_else(|| error.into()),
        created => Ok(created?),
    }
}

/// Creates the object, or adopts the one that an earlier attempt of the same request created.
pub async fn create_own<K: Object>(api: &Api<K>, object: &K) -> Result<K> {
    let found = create_or_get(api, object).await?;
    if mark_on(&found) != mark_on(object) {
        let kind = serde_json::json!(object)["kind"].as_str().unwrap_or("object").to_owned();
        let taken = Reason::TargetChanged.failed(format!("the {kind} {} exists, and is not ours", object.name_any()));
        return Err(taken.hint("Find what made it, stop that, and move it out of the way."));
    }
    Ok(found)
}

/// Deletes the object only if it still has this UID. That it is gone, or replaced, is as good.
pub async fn delete_exact<K: Object>(api: &Api<K>, name: &str, uid: &str, params: DeleteParams) -> Result<()> {
    let params = params.preconditions(Preconditions { uid: Some(uid.to_owned()), resource_version: None });
    match api.delete(name, &params).await {
        Err(error) if !is_status(&error, 404) && !is_status(&error, 409) => Err(error.into()),
        _ => Ok(()),
    }
}

/// Deletes the object of this name if the request made it, and gives the UID that it had.
pub async fn delete_own<K: Object>(api: &Api<K>, name: &str, request: &Request) -> Result<Option<String>> {
    let found = api.get_metadata_opt(name).await?;
    let Some(own) = found.filter(|found| mark_on(found) == Some(&request_mark(request))) else {
        return Ok(None);
    };
    let uid = own.metadata.uid.unwrap_or_default();
    delete_exact(api, name, &uid, DeleteParams::default()).await?;
    Ok(Some(uid))
}

/// A JSON merge patch. With `metadata.uid` or `metadata.resourceVersion` in it, it applies only if they match.
pub async fn merge<K: Object>(api: &Api<K>, name: &str, patch: Value) -> Result<K> {
    Ok(api.patch(name, &patch_params(), &Patch::Merge(patch)).await?)
}

/// For an object that has nothing left to change if it is gone.
pub async fn merge_if_there<K: Object>(api: &Api<K>, name: &str, patch: Value) -> Result<()> {
    match merge(api, name, patch).await {
        Err(failure) if failure.reason != Reason::NotFound => Err(failure),
        _ => Ok(()),
    }
}

pub fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() }
}

/// The objects in a namespace. A kind that the cluster does not serve has none.
pub async fn list_if_served(api: &Api<DynamicObject>) -> Result<Vec<DynamicObject>> {
    match api.list(&ListParams::default()).await {
        Err(error) if is_status(&error, 404) => Ok(Vec::new()),
        listed => Ok(listed?.items),
    }
}

/// Like `get_opt`, but also for a kind that the cluster does not serve, whose 404 carries no reason.
pub async fn get_if_served(api: &Api<DynamicObject>, name: &str) -> Result<Option<DynamicObject>> {
    match api.get(name).await {
        Err(error) if is_status(&error, 404) => Ok(None),
        found => Ok(Some(found?)),
    }
}

pub fn uid_of(object: &impl Resource) -> String {
    object.meta().uid.clone().unwrap_or_default()
}

/// Reads part of a dynamic object, or builds a typed one from JSON.
pub fn from_json<T: DeserializeOwned>(what: &str, value: &Value) -> Result<T> {
    T::deserialize(value).map_err(|error| {
        let why = Values::of([value]).redact(&error.to_string());
        Reason::UnreadableData.failed(format!("{what} is not as expected: {why}"))
    })
}

/// A Secret's values. It is not `Debug`, so that it cannot reach a log.
#[derive(Clone, Default)]
pub struct SecretData(BTreeMap<String, Vec<u8>>);

impl SecretData {
    pub async fn read(api: &Api<Secret>, name: &str) -> Result<Option<Self>> {
        let data = api.get_opt(name).await?.map(|secret| secret.data.unwrap_or_default());
        Ok(data.map(|data| Self(data.into_iter().map(|(key, value)| (key, value.0)).collect())))
    }

    pub async fn require(api: &Api<Secret>, name: &str) -> Result<Self> {
        Self::read(api, name).await?.ok_or_else(|| {
            let namespace = api.namespace().unwrap_or_default();
            Reason::NotFound
                .failed(format!("there is no Secret {namespace}/{name}"))
                .hint("Create it, or correct its name.")
        })
    }

    /// Without the line break that `echo` and editors leave at the end. An empty value is none.
    pub fn text(&self, key: &str) -> Option<String> {
        let text = String::from_utf8_lossy(self.0.get(key)?);
        Some(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
            .filter(|text| !text.is_empty())
    }

    /// Empty if there is no such key.
    pub fn bytes(&self, key: &str) -> &[u8] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}
