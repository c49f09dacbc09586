//! The objects that a group selects in the cluster right now.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{DynamicObject, ListParams};
use kube::core::Selector;

use crate::failure::{Reason, Result};
use crate::k8s::{self, Cluster, ResourceType};
use crate::spec::Filter;
use crate::velero::archive::ObjectId;
use crate::velero::catalog::NAMESPACES;

const LISTS_AT_ONCE: usize = 16;
const PAGE: u32 = 1000;

pub struct Selection<'a> {
    pub namespace: &'a str,
    pub types: Vec<&'a ResourceType>,
    pub filter: &'a Filter,
}

#[derive(Default)]
pub struct Live {
    /// The selected types that are still served. Velero fails on one that it remembers but that has gone.
    pub types: Vec<String>,
    pub objects: BTreeMap<ObjectId, Incarnation>,
}

#[derive(PartialEq, Eq)]
pub struct Incarnation {
    pub uid: String,
    pub created: Timestamp,
}

impl Selection<'_> {
    pub async fn list(&self, cluster: &Cluster) -> Result<Live> {
        let backed_up = format!("{}!=true", k8s::EXCLUDE_FROM_BACKUP);
        let mut selectors = Vec::new();
        for selector in &self.filter.selectors {
            let selector =
                Selector::try_from(selector.clone()).map_err(|error| Reason::InvalidDocument.refused(error))?;
            selectors.push(format!("{selector},{backed_up}"));
        }
        if selectors.is_empty() {
            selectors.push(backed_up);
        }
        let lists = stream::iter(&self.types).map(|of| self.list_type(cluster, of, &selectors)).buffered(LISTS_AT_ONCE);
        let merge = async |mut all: Live, one: Live| {
            all.types.extend(one.types);
            all.objects.extend(one.objects);
            Ok(all)
        };
        lists.try_fold(Live::default(), merge).await
    }

    async fn list_type(&self, cluster: &Cluster, of: &ResourceType, selectors: &[String]) -> Result<Live> {
        let mut live = Live { types: vec![of.name()], ..Live::default() };
        // Velero takes the application's own Namespace, whatever the selector, and no other counts.
        if of.name() == NAMESPACES {
            return Ok(live);
        }
        let api: Api<DynamicObject> = if of.namespaced {
            Api::namespaced_with(cluster.client.clone(), self.namespace, &of.resource())
        } else {
            Api::all_with(cluster.client.clone(), &of.resource())
        };
        for selector in selectors {
            let mut params = ListParams::default().labels(selector).limit(PAGE);
            loop {
                let page = match api.list_metadata(&params).await {
                    Err(error) if k8s::is_status(&error, 404) => return Ok(Live::default()),
                    page => page?,
                };
                let objects = page.items.into_iter().map(|object| object.metadata);
                live.objects.extend(objects.filter(|object| object.deletion_timestamp.is_none()).map(|object| {
                    let id = ObjectId::new(of.name(), object.namespace.as_deref(), &object.name.unwrap_or_default());
                    let created = object.creation_timestamp.map(|time| time.0).unwrap_or_default();
                    (id, Incarnation { uid: object.uid.unwrap_or_default(), created })
                }));
                params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
                if params.continue_token.is_none() {
                    break;
                }
            }
        }
        Ok(live)
    }

    /// Those of `suspects` that are still there and still selected.
    pub async fn survivors(
        &self,
        cluster: &Cluster,
        suspects: Vec<(&ObjectId, &Incarnation)>,
    ) -> Result<Vec<ObjectId>> {
        let names = suspects.iter().map(|(id, _)| &id.type_name).dedup().collect_vec();
        let types = self.types.iter().copied().filter(|of| names.contains(&&of.name())).collect();
        let now = Selection { types, ..*self }.list(cluster).await?.objects;
        Ok(suspects.into_iter().filter(|(id, before)| now.get(id) == Some(before)).map(|(id, _)| id.clone()).collect())
    }
}
