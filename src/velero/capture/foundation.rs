//! The Backup of the Namespace, and of the CRDs that the groups need.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use itertools::Itertools;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::api::ListParams;

use super::{Capture, Choices, take};
use crate::engine::Journal;
use crate::failure::{Failure, Result};
use crate::k8s::{self, ResourceType};
use crate::spec::CaptureGroup;
use crate::velero::api::DATA_UPLOADS;
use crate::velero::archive::ObjectId;
use crate::velero::catalog;

impl Capture {
    /// Taken last, when it is known which custom types the groups hold, and restored first.
    pub(super) async fn take_foundation(&self, journal: &Journal<Choices>) -> Result<()> {
        let choices = journal.choices();
        let definitions = self.velero.cluster.global_api::<CustomResourceDefinition>();
        // What only Velero's plugins add to a group, such as a claim's snapshot, may have no object left by now.
        let selected = self.groups.iter().flat_map(|group| catalog::select(&choices.types, &group.filter)).flatten();
        let selected: BTreeSet<String> = selected.filter(|of| !of.group.is_empty()).map(ResourceType::name).collect();
        let held = choices.taken.values().flat_map(|backup| backup.objects.keys());
        let held = held.filter(|name| selected.contains(*name) && *name != DATA_UPLOADS).unique();
        let found = try_join_all(held.map(|name| definitions.get_metadata_opt(name))).await?;
        let custom = found.iter().flatten().map(ResourceExt::name_any).collect_vec();
        let needed = custom.iter().map(|name| ObjectId::new(catalog::DEFINITIONS, None, name));
        let needed = needed.chain([ObjectId::new(catalog::NAMESPACES, None, &self.application.namespace)]).collect();
        let group = CaptureGroup { name: "foundation".into(), ..CaptureGroup::default() };
        let samples = self.samples(&choices, &custom).await?;
        let subject = take::Subject::Foundation { custom, needed, samples };
        self.take(journal, self.index_of_foundation(&choices), &group, &subject).await
    }

    /// Selectors that spare the foundation most objects of these types: the labels of one object of each.
    ///
    /// Velero lists every type for every selector, so they pay only for few types with many objects.
    async fn samples(&self, choices: &Choices, custom: &[String]) -> Result<Vec<LabelSelector>> {
        let held = choices.taken.values().flat_map(|backup| &backup.objects).filter(|(name, _)| custom.contains(name));
        let is_first_attempt = !choices.attempts.contains_key(&self.index_of_foundation(choices));
        if !is_first_attempt || held.map(|(_, count)| count).sum::<usize>() < 50 * custom.len().pow(2) {
            return Ok(Vec::new());
        }
        let one = ListParams::default().labels(&format!("{}!=true", k8s::EXCLUDE_FROM_BACKUP)).limit(1);
        let sample = async |of| {
            let listed = self.velero.cluster.api_of(of, &self.application.namespace).list_metadata(&one).await?;
            let labels = listed.into_iter().next().and_then(|object| object.metadata.labels);
            Ok::<_, Failure>(labels.map(|labels| LabelSelector { match_labels: Some(labels), match_expressions: None }))
        };
        let samples = try_join_all(choices.types.iter().filter(|of| custom.contains(&of.name())).map(sample)).await?;
        Ok(samples.into_iter().collect::<Option<_>>().unwrap_or_default())
    }
}
