//! Which lineage a new set is of, judged by its Namespace, its PVCs and the recoveries that have filled it.

use std::collections::BTreeMap;

use crate::history::{Lineage, VolumeContents};
use crate::names;
use crate::velero::Manifest;
use crate::velero::recover::Recovery;

#[derive(Debug, PartialEq, Eq)]
pub struct Descent {
    pub lineage: Lineage,
    /// The lineage comes from another Namespace, and much of what the document's last set held there is not back.
    pub is_partly_recovered: bool,
}

/// `sets` are the document's, newest first. `recoveries` are those into this Namespace by any document, oldest first.
pub fn descent(
    sets: &[Manifest],
    namespace_uid: &str,
    pvcs: &BTreeMap<String, VolumeContents>,
    recoveries: &[Recovery],
) -> Descent {
    // The Namespace's last set remembers its lineage, should the records be lost.
    let previous = sets.iter().find(|set| set.namespace_uid == namespace_uid).map(Manifest::lineage);
    let own = previous.unwrap_or_else(|| Lineage::begun(namespace_uid.to_owned(), !sets.is_empty()));
    let recovered = recoveries.iter().fold(own.clone(), after);
    let lineage = [recovered, own].into_iter().find(|lineage| !has_lost_its_volumes(sets, lineage, pvcs));
    let lineage = lineage.unwrap_or_else(|| Lineage::begun(names::random(), true));
    let inherited = sets_of(sets, &lineage).find(|set| set.namespace_uid != namespace_uid);
    Descent { is_partly_recovered: inherited.is_some_and(|set| !is_back(set, recoveries)), lineage }
}

fn after(mut lineage: Lineage, recovery: &Recovery) -> Lineage {
    if let Some(recovered) = &recovery.lineage {
        return recovered.clone();
    }
    // The first release recorded only a UID. So does a drill, whose UID no set of this namespace has.
    if recovery.origin != lineage.origin && !lineage.restored_from.contains(&recovery.origin) {
        lineage.restored_from.push(recovery.origin.clone());
    }
    lineage
}

fn sets_of<'a>(sets: &'a [Manifest], lineage: &'a Lineage) -> impl Iterator<Item = &'a Manifest> {
    sets.iter().filter(|set| {
        let origin = set.lineage().origin;
        origin == lineage.origin || lineage.restored_from.contains(&origin)
    })
}

/// An application that is uninstalled and installed again keeps its Namespace, and starts on new volumes.
fn has_lost_its_volumes(sets: &[Manifest], lineage: &Lineage, pvcs: &BTreeMap<String, VolumeContents>) -> bool {
    let replacements = |set: &Manifest| -> Vec<bool> {
        pvcs.iter()
            .filter_map(|(name, now)| Some(now.has_replaced(set.pvcs.get(name).filter(|then| then.has_data)?)))
            .collect()
    };
    let latest = sets_of(sets, lineage).map(replacements).find(|replaced| !replaced.is_empty());
    latest.is_some_and(|replaced| !replaced.contains(&false))
}

/// Whether some recovery has restored at least half as many objects of each type as the set holds.
fn is_back(set: &Manifest, recoveries: &[Recovery]) -> bool {
    set.groups.iter().flat_map(|group| &group.objects).all(|(type_name, held)| {
        let restored = recoveries.iter().filter_map(|recovery| recovery.restored.get(type_name)).max();
        2 * restored.unwrap_or(&0) >= *held
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pvcs(volumes: &[(&str, &str)]) -> BTreeMap<String, VolumeContents> {
        let contents = |volume: &str| VolumeContents {
            volume: volume.into(),
            is_recovered: volume.starts_with("filled"),
            has_data: volume != "uncopied",
            bytes: None,
        };
        volumes.iter().map(|(name, volume)| (name.to_string(), contents(volume))).collect()
    }

    fn set(namespace_uid: &str, origin: &str, volumes: &[(&str, &str)]) -> Manifest {
        let backup = json!({"group": "all", "name": "b", "objects": {"configmaps": 4, "secrets": 2}, "files": []});
        let set = json!({
            "format": 1, "requestId": "", "meaning": "", "namespace": "shop", "name": "shop", "types": [],
            "namespaceUid": namespace_uid, "recoveredFrom": [], "lineage": Lineage::new(origin.into()),
            "time": "2027-01-01T00:00:00Z", "foundation": backup, "groups": [backup], "pvcs": pvcs(volumes),
        });
        serde_json::from_value(set).unwrap()
    }

    fn recovery(restored: &[(&str, usize)]) -> Recovery {
        Recovery {
            lineage: Some(Lineage::new("old".into()).restored()),
            origin: "old".into(),
            restored: restored.iter().map(|(name, count)| (name.to_string(), *count)).collect(),
        }
    }

    #[test]
    fn a_recovery_hands_its_lineage_on_and_a_partial_one_says_so() {
        let sets = [set("new", "new", &[]), set("old", "old", &[])];
        let found = |recoveries: &[Recovery]| {
            let Descent { lineage, is_partly_recovered } = descent(&sets, "new", &pvcs(&[]), recoveries);
            (lineage.origin, lineage.restored_from, is_partly_recovered)
        };
        let config = recovery(&[("configmaps", 4)]);
        assert_eq!(found(&[]), ("new".into(), vec![], false));
        assert_eq!(found(std::slice::from_ref(&config)), ("old".into(), vec![], true));
        assert_eq!(found(&[config, recovery(&[("secrets", 1)])]), ("old".into(), vec![], false));
        assert_eq!(found(&[Recovery { lineage: None, ..recovery(&[]) }]), ("new".into(), vec!["old".into()], true));
    }

    #[test]
    fn volumes_that_are_all_replaced_begin_a_lineage() {
        let good = set("uid", "old", &[("a", "pv-a"), ("b", "pv-b")]);
        let without_pvcs = set("uid", "old", &[]);
        let emptied = set("uid", "emptied", &[("a", "new-a")]);
        let recovered = [recovery(&[])];
        let origin = |sets: &[&Manifest], live: &[(&str, &str)], recoveries: &[Recovery]| {
            let sets: Vec<Manifest> = sets.iter().copied().cloned().collect();
            descent(&sets, "uid", &pvcs(live), recoveries).lineage.origin
        };
        assert_eq!(origin(&[&good], &[("a", "pv-a"), ("b", "new-b")], &[]), "old");
        assert_eq!(origin(&[&good], &[("c", "pv-c")], &[]), "old");
        assert_eq!(origin(&[&set("uid", "old", &[("a", "uncopied")])], &[("a", "new-a")], &[]), "old");
        assert_ne!(origin(&[&good], &[("a", "new-a"), ("c", "pv-c")], &[]), "old");
        assert_ne!(origin(&[&without_pvcs, &good], &[("a", "new-a")], &recovered), "old");
        assert_eq!(origin(&[&emptied, &good], &[("a", "new-a")], &recovered), "emptied");
        assert_eq!(origin(&[&emptied, &good], &[("a", "filled-a")], &recovered), "old");
    }
}
