//! Type names as people write them, into the one spelling that Velero never misreads: `plural.group`.

use itertools::Itertools;
use wildmatch::WildMatch;

use crate::failure::{Failure, Reason, Result, some_of};
use crate::k8s::ResourceType;
use crate::names;
use crate::spec::Filter;

pub const NAMESPACES: &str = "namespaces";
pub const CLAIMS: &str = "persistentvolumeclaims";
pub const PODS: &str = "pods";
pub const JOBS: &str = "jobs.batch";
pub const DEFINITIONS: &str = "customresourcedefinitions.apiextensions.k8s.io";

/// Velero does not restore these, or takes them only along with a volume. No group holds them.
const LEFT_TO_THE_CLUSTER: [&str; 11] = [
    "backuprepositories.velero.io",
    "backups.velero.io",
    "csinodes.storage.k8s.io",
    "events",
    "events.events.k8s.io",
    "nodes",
    "resticrepositories.velero.io",
    "restores.velero.io",
    "volumeattachments.storage.k8s.io",
    "volumesnapshotcontents.snapshot.storage.k8s.io",
    "volumesnapshots.snapshot.storage.k8s.io",
];

/// Velero takes these along with a claim's snapshot, and restores them with the claim.
pub fn is_part_of_snapshot(type_name: &str) -> bool {
    type_name.ends_with("snapshot.storage.k8s.io") || type_name == "datauploads.velero.io"
}

/// The types that a filter selects. Never none, because Velero would take an empty list for all.
pub fn select<'a>(types: &'a [ResourceType], filter: &Filter) -> Result<Vec<&'a ResourceType>> {
    let in_scope = |found: &&ResourceType| found.namespaced || filter.cluster_scoped;
    let mut included = if filter.included.is_empty() { types.iter().collect() } else { Vec::new() };
    for name in &filter.included {
        let found = resolve(types, name)?;
        if !found.iter().any(in_scope) {
            let outside = Reason::UnknownType.refused(format!("'{name}' is cluster-scoped, so it would be left out"));
            return Err(outside.hint("Set includeClusterResources: true there, or remove the name."));
        }
        included.extend(found);
    }
    let excluded: Vec<_> = filter.excluded.iter().map(|name| resolve(types, name)).flatten_ok().try_collect()?;
    let wanted =
        |found: &&ResourceType| !excluded.contains(found) && !LEFT_TO_THE_CLUSTER.contains(&found.name().as_str());
    let selected = included.into_iter().filter(in_scope).filter(wanted).unique_by(|found| found.name()).collect_vec();
    if selected.is_empty() {
        let nothing = Reason::NothingSelected.refused("no type is left that Velero can restore");
        return Err(nothing.hint("Correct includedResources and excludedResources."));
    }
    Ok(selected)
}

/// The one type of this name.
pub fn one<'a>(types: &'a [ResourceType], name: &str) -> Result<&'a ResourceType> {
    let found = resolve(types, name)?.into_iter().exactly_one();
    found.map_err(|_| Reason::UnknownType.refused(format!("'{name}' must name one type, not several")))
}

fn resolve<'a>(types: &'a [ResourceType], name: &str) -> Result<Vec<&'a ResourceType>> {
    if name.contains(['*', '?']) {
        let glob = WildMatch::new(name);
        let found = types.iter().filter(|candidate| glob.matches(&candidate.name())).collect_vec();
        return if found.is_empty() { Err(unknown(types, name)) } else { Ok(found) };
    }
    let (resource, group) = name.split_once('.').unwrap_or((name, ""));
    // As for kubectl, the start of a group will do: `storageclass.storage`.
    let in_group = |candidate: &str| group.is_empty() || format!("{candidate}.").starts_with(&format!("{group}."));
    let candidates =
        types.iter().filter(|it| in_group(&it.group) && spellings(it).any(|spelling| spelling == resource));
    let best = candidates.min_set_by_key(|candidate| (candidate.group != group, !is_built_in(&candidate.group)));
    match best.len() {
        0 => Err(unknown(types, name)),
        1 => Ok(best),
        _ => {
            let meanings = some_of(best.iter().map(|candidate| candidate.name()));
            Err(Reason::UnknownType
                .refused(format!("'{name}' could mean {meanings}"))
                .hint("Write the one that you mean."))
        }
    }
}

fn spellings(of: &ResourceType) -> impl Iterator<Item = String> {
    [&of.plural, &of.kind].into_iter().chain(&of.aliases).map(|spelling| spelling.to_lowercase())
}

fn is_built_in(group: &str) -> bool {
    !group.contains('.') || group.ends_with(".k8s.io")
}

fn unknown(types: &[ResourceType], name: &str) -> Failure {
    let known = types.iter().flat_map(|known| [known.name(), known.kind.clone()]).collect_vec();
    let nearest = names::nearest(name, known.iter().map(String::as_str)).unwrap_or_default();
    Reason::UnknownType.refused(format!("'{name}' matches no type; the nearest is {nearest}"))
}

/// Where a type has its pod, or the template of its pods.
pub fn pod_pointer(type_name: &str) -> Option<&'static str> {
    match type_name {
        PODS => Some(""),
        "cronjobs.batch" => Some("/spec/jobTemplate/spec/template"),
        "daemonsets.apps" | "deployments.apps" | "replicasets.apps" | "statefulsets.apps" => Some("/spec/template"),
        JOBS | "replicationcontrollers" => Some("/spec/template"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(included: &[&str], excluded: &[&str], cluster_scoped: bool) -> Result<String, String> {
        let types = [
            ("", "ConfigMap", "configmaps", true),
            ("", "Event", "events", true),
            ("", "Service", "services", true),
            ("serving.knative.dev", "Service", "services", true),
            ("storage.k8s.io", "StorageClass", "storageclasses", false),
            ("cpd.ibm.com", "Sample1", "sample1s", true),
            ("a.cpd.ibm.com", "Widget", "widgets", true),
            ("example.com", "Widget", "widgets", true),
        ];
        let types = types.map(|(group, kind, plural, namespaced)| ResourceType {
            group: group.into(),
            kind: kind.into(),
            plural: plural.into(),
            aliases: Vec::from_iter((kind == "ConfigMap").then(|| "cm".into())),
            namespaced,
            ..ResourceType::default()
        });
        let owned = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
        let filter = Filter { included: owned(included), excluded: owned(excluded), cluster_scoped, selectors: vec![] };
        select(&types, &filter)
            .map(|types| types.iter().map(|it| it.name()).join(" "))
            .map_err(|failure| failure.message)
    }

    #[test]
    fn every_spelling_gives_plural_and_group() {
        assert_eq!(
            selected(&["configmap", "cm", "sample1.cpd.ibm.com"], &[], false).unwrap(),
            "configmaps sample1s.cpd.ibm.com"
        );
        assert_eq!(selected(&["*.cpd.ibm.com"], &["sample1"], false).unwrap(), "widgets.a.cpd.ibm.com");
        assert_eq!(
            selected(&["service", "storageclass.storage"], &[], true).unwrap(),
            "services storageclasses.storage.k8s.io"
        );
        assert_eq!(selected(&[], &["*.*"], false).unwrap(), "configmaps services");
    }

    #[test]
    fn a_name_that_would_silently_select_nothing_is_refused() {
        let refusal = |included, excluded| selected(included, excluded, false).unwrap_err();
        assert_eq!(refusal(&["confgmap"], &[]), "'confgmap' matches no type; the nearest is ConfigMap");
        assert!(refusal(&[], &["*.nowhere"]).contains("matches no type"));
        assert_eq!(refusal(&["widget"], &[]), "'widget' could mean widgets.a.cpd.ibm.com, widgets.example.com");
        assert!(refusal(&["storageclass"], &[]).contains("is cluster-scoped"));
        assert!(refusal(&["cm", "events"], &["cm"]).contains("no type is left"));
    }
}
