//! The objects that a group selects in the cluster right now.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;

use crate::failure::{Reason, Result};
use crate::k8s::{self, Cluster, ResourceType};
use crate::spec::Filter;
use crate::velero::archive::ObjectId;
use crate::velero::catalog::NAMESPACES;
use crate::velero::labels::{self, Labels};

const LISTS_AT_ONCE: usize = 16;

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

pub struct Incarnation {
    pub uid: String,
    pub created: Timestamp,
    pub labels: Labels,
    pub has_controller: bool,
}

impl Selection<'_> {
    pub async fn list(&self, cluster: &Cluster) -> Result<Live> {
        self.list_types(async |of| self.list_type(cluster, of).await).await
    }

    /// Passes over the types that we have no right to list.
    pub async fn list_what_we_may(&self, cluster: &Cluster) -> Result<Live> {
        self.list_types(async |of| match self.list_type(cluster, of).await {
            Err(failure) if failure.reason == Reason::Forbidden => Ok(Live::default()),
            listed => listed,
        })
        .await
    }

    async fn list_types(&self, list: impl AsyncFn(&ResourceType) -> Result<Live>) -> Result<Live> {
        let merge = async |mut all: Live, one: Live| {
            all.types.extend(one.types);
            all.objects.extend(one.objects);
            Ok(all)
        };
        stream::iter(&self.types).map(|of| list(of)).buffered(LISTS_AT_ONCE).try_fold(Live::default(), merge).await
    }

    async fn list_type(&self, cluster: &Cluster, of: &ResourceType) -> Result<Live> {
        let mut live = Live { types: vec![of.name()], ..Live::default() };
        // Velero takes the application's own Namespace, whatever the selector, and no other counts.
        if of.name() == NAMESPACES {
            return Ok(live);
        }
        let backed_up = format!("{}!=true", k8s::EXCLUDE_FROM_BACKUP);
        let queries = self.filter.selectors.iter().map(|selector| format!("{},{backed_up}", labels::query(selector)));
        for query in queries.pad_using(1, |_| backed_up.clone()) {
            let add = |object: DynamicObject| {
                if object.metadata.deletion_timestamp.is_none() {
                    live.objects.insert(
                        ObjectId::of(of.name(), &object.metadata),
                        Incarnation {
                            uid: k8s::uid_of(&object),
                            created: object.creation_timestamp().map(|time| time.0).unwrap_or_default(),
                            has_controller: object
                                .owner_references()
                                .iter()
                                .any(|owner| owner.controller == Some(true)),
                            labels: object.metadata.labels.into(),
                        },
                    );
                }
            };
            if !k8s::list_pages(&cluster.api_of(of, self.namespace), &query, false, add).await? {
                return Ok(Live::default());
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
        Ok(suspects
            .into_iter()
            .filter(|(id, before)| now.get(id).is_some_and(|now| now.uid == before.uid))
            .map(|(id, _)| id.clone())
            .collect())
    }
}
