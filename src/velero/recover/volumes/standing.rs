//! What a live PVC is to the captured one of its name. Their objects can be the same while one of them is empty.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;

use super::intruders::is_spoiled;
use crate::k8s;
use crate::velero::item::HOLDS_DATA;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It has the captured data, or what the application has made of that since.
    Kept,
    /// An unfinished recovery has created it, and has yet to fill it.
    Unfilled,
    /// It has never had a volume, so there is nothing in it to lose.
    Blank,
    /// Someone has made it anew, and nothing shows what is in it.
    Foreign,
}

/// What is known of a PVC from elsewhere.
#[derive(Default)]
pub struct Evidence<'a> {
    pub captured_uid: &'a str,
    /// It is bound to the very volume that the captured one had.
    pub has_captured_volume: bool,
    /// The Backups from which a Restore brings back all that the set has of it.
    pub backups: Vec<&'a str>,
    /// Some recovery that has not finished was to fill it, and has not.
    pub is_unfilled: bool,
    /// That recovery still holds the namespace, so nobody takes the PVC for ready.
    pub is_held: bool,
}

pub fn standing(live: &PersistentVolumeClaim, evidence: &Evidence) -> Standing {
    let uid = k8s::uid_of(live);
    let spec = live.spec.clone().unwrap_or_default();
    let restored_from = live.labels().get("velero.io/backup-name");
    let has_source = spec.data_source.is_some() || spec.data_source_ref.is_some();
    let is_from_the_set = restored_from.is_some_and(|backup| evidence.backups.contains(&backup.as_str()));
    if uid == evidence.captured_uid || evidence.has_captured_volume || live.annotations().get(HOLDS_DATA) == Some(&uid)
    {
        Standing::Kept
    } else if is_spoiled(live) {
        Standing::Foreign
    } else if evidence.is_held && restored_from.is_some() {
        Standing::Unfilled
    } else if is_from_the_set && !evidence.is_unfilled && (k8s::is_bound(live) || has_source) {
        Standing::Kept
    } else if spec.volume_name.is_none() && spec.selector.is_none() && !has_source {
        Standing::Blank
    } else {
        Standing::Foreign
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::Standing::*;
    use super::*;
    use crate::velero::item::USED_TOO_EARLY;

    #[test]
    fn a_live_pvc_is_kept_only_on_evidence_that_it_has_the_data() {
        let bound =
            |metadata: Value| json!({"metadata": metadata, "spec": {"volumeName": "pv"}, "status": {"phase": "Bound"}});
        let restored = |backup: &str| bound(json!({"uid": "new", "labels": {"velero.io/backup-name": backup}}));
        let marked = |uid: &str| bound(json!({"uid": "new", "annotations": {HOLDS_DATA: uid}}));
        let mut spoiled = restored("with-data");
        spoiled["metadata"]["annotations"] = json!({USED_TOO_EARLY: "new"});
        let pending = |spec: Value| json!({"metadata": {"uid": "new"}, "spec": spec});
        let usual = || Evidence { captured_uid: "old", backups: vec!["with-data"], ..Evidence::default() };
        let rows = [
            (bound(json!({"uid": "old"})), usual(), Kept),
            (bound(json!({"uid": "new"})), usual(), Foreign),
            (bound(json!({"uid": "new"})), Evidence { has_captured_volume: true, ..usual() }, Kept),
            (bound(json!({"uid": "new"})), Evidence { is_unfilled: true, is_held: true, ..usual() }, Foreign),
            (marked("new"), Evidence { is_unfilled: true, ..usual() }, Kept),
            (marked("copied from another"), usual(), Foreign),
            (restored("with-data"), usual(), Kept),
            (restored("without-data"), usual(), Foreign),
            (restored("with-data"), Evidence { is_unfilled: true, ..usual() }, Foreign),
            (restored("with-data"), Evidence { is_unfilled: true, is_held: true, ..usual() }, Unfilled),
            (spoiled, Evidence { is_unfilled: true, is_held: true, ..usual() }, Foreign),
            (pending(json!({})), usual(), Blank),
            (pending(json!({"volumeName": "pv"})), usual(), Foreign),
            (pending(json!({"dataSource": {"kind": "VolumeSnapshot", "name": "theirs"}})), usual(), Foreign),
        ];
        for (live, evidence, expected) in rows {
            assert_eq!(standing(&serde_json::from_value(live.clone()).unwrap(), &evidence), expected, "{live}");
        }
    }
}
