use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::velero::labels::Labels;

fn from<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn pvc(name: &str, size: &str, labels: Value) -> PersistentVolumeClaim {
    let status = json!({"phase": "Bound", "capacity": {"storage": size}});
    from(json!({"metadata": {"name": name, "labels": labels}, "spec": {"storageClassName": "fast"}, "status": status}))
}

fn pod(name: &str, pvcs: &[&str]) -> Pod {
    let volumes =
        pvcs.iter().map(|pvc| json!({"name": pvc, "persistentVolumeClaim": {"claimName": pvc}})).collect_vec();
    let mounts = pvcs.iter().map(|pvc| json!({"name": pvc, "mountPath": "/"})).collect_vec();
    let spec = json!({"nodeName": "one", "volumes": volumes, "containers": [{"name": "main", "volumeMounts": mounts}]});
    from(json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": spec, "status": {"phase": "Running"}}))
}

fn velero(feature: &str, agent_on: Option<&str>, classes: usize, volume: Value) -> Abilities {
    let server =
        json!({"spec": {"containers": [{"name": "velero", "command": ["/velero"], "args": ["server", feature]}]}});
    let agent =
        |node| json!({"metadata": {"labels": {"role": "node-agent"}}, "spec": {"nodeName": node, "containers": []}});
    Abilities {
        velero_pods: Some([server].into_iter().chain(agent_on.map(agent)).map(from).collect()),
        snapshot_classes: Some(vec![from(json!({"metadata": {"name": "class"}, "driver": "disks"})); classes]),
        volumes: [("data".to_owned(), from(volume))].into(),
    }
}

fn csi() -> Value {
    json!({"csi": {"driver": "disks", "volumeHandle": "1"}})
}

fn verdict(place: &Place, pods: &[Pod], can: &Abilities) -> String {
    format!("{:?}", judge(&pvc("data", "1Gi", json!({})), place, pods, can))
}

#[test]
fn a_pvc_is_copied_by_what_this_velero_can_do_or_the_cause_is_named() {
    let on = "--features=EnableCSI";
    let running = [pod("db", &["data"])];
    let rows = [
        (velero(on, Some("one"), 1, csi()), &running[..], "Copy(MovedSnapshot)"),
        (velero(on, None, 1, csi()), &[], "Copy(Snapshot)"),
        (velero("", Some("one"), 1, csi()), &running, "Copy(Files)"),
        (velero(on, Some("one"), 0, csi()), &running, "Copy(Files)"),
        (velero(on, Some("one"), 1, json!({})), &running, "Copy(Files)"),
        (Abilities::default(), &running, "Copy(Files)"),
        (velero("", None, 1, csi()), &running, "EnableCSI; no files, as Velero has no node agent"),
        (velero(on, Some("one"), 2, csi()), &[], "csi-volumesnapshot-class; no files, as no running pod"),
        (
            velero(on, Some("two"), 0, csi()),
            &running,
            "no VolumeSnapshotClass; no files, as Velero's node agent does not",
        ),
        (velero(on, Some("one"), 1, json!({"hostPath": {"path": "/"}})), &running, "does not read hostPath"),
    ];
    for (can, pods, expected) in rows {
        let found = verdict(&Place::default(), pods, &can);
        assert!(found.contains(expected), "{found} is not {expected}");
    }
}

#[test]
fn settings_and_annotations_are_the_users_word() {
    let with = |snapshot_volumes, snapshot_move_data, default_volumes_to_fs_backup| Place {
        settings: Volumes { snapshot_volumes, snapshot_move_data, default_volumes_to_fs_backup, ..Volumes::default() },
        ..Place::default()
    };
    let both = velero("--features=EnableCSI", Some("one"), 1, csi());
    let files = velero("", Some("one"), 1, csi());
    let mut pods = [pod("db", &["data"])];
    let no = Some(false);
    assert_eq!(verdict(&with(no, None, None), &pods, &both), "Copy(Files)");
    assert_eq!(verdict(&with(None, no, no), &pods, &both), "Copy(Snapshot)");
    assert_eq!(verdict(&with(no, None, no), &pods, &both), "Declined");
    assert!(verdict(&with(None, None, no), &pods, &files).contains("defaultVolumesToFsBackup: false"));
    assert!(verdict(&Place { stopped: ["db".into()].into(), ..Place::default() }, &pods, &files).contains("a hook"));
    pods[0].labels_mut().insert(k8s::EXCLUDE_FROM_BACKUP.into(), "true".into());
    assert!(verdict(&Place::default(), &pods, &files).contains("its pod has the label"));
    pods[0].annotations_mut().insert(OPT_OUT.into(), "other,data".into());
    assert_eq!(verdict(&Place::default(), &pods, &files), "Declined");
}

#[test]
fn each_pvc_is_copied_once_at_its_first_place_and_one_that_no_group_holds_is_kept() {
    let place = |group: &str, pvcs: &[&str], holds_objects| Place {
        group: group.into(),
        pvcs: pvcs.iter().map(|pvc| pvc.to_string()).collect(),
        holds_objects,
        ..Place::default()
    };
    let places = [place("disks", &["data", "idle"], false), place("all", &["data", "logs", "own", "new"], true)];
    let mut pvcs = ["data", "idle", "logs", "own", "new"].map(|name| pvc(name, "1Gi", json!({})));
    pvcs[4].status = None;
    let copied = [("own".to_owned(), "all".to_owned())].into();
    let pods = [pod("db", &["data", "logs", "own"])];
    let (plan, _) = plan(&places, &pvcs.iter().collect_vec(), &pods, &copied, &Abilities::default());
    let backups = plan.backups.iter().map(|backup| json!([backup.group, backup.pvcs])).collect_vec();
    assert_eq!(json!(backups), json!([["disks", {"data": "Files", "idle": null}], ["all", {"logs": "Files"}]]));
    assert_eq!(plan.uncopied.keys().collect_vec(), ["idle"]);
}

#[test]
fn a_backup_of_volumes_keeps_velero_from_other_pods_and_volumes() {
    let backup = VolumeBackup { group: "all".into(), at: 1, pvcs: [("data".to_owned(), Some(Method::Files))].into() };
    let pvcs = [
        pvc("data", "1Gi", json!({})),
        pvc("larger", "2Gi", json!({})),
        pvc("labelled", "1Gi", json!({"backup": "no"})),
        pvc("twin", "1Gi", json!({})),
        pvc("elsewhere", "3Gi", json!({"app": "web"})),
    ];
    let pods = [pod("db", &["data", "larger", "labelled", "twin"]), pod("web", &["elsewhere"])];
    let selectors = backup.selectors(&pvcs, &pods);
    assert_eq!(
        pods.each_ref().map(|pod| Labels::from(pod.metadata.labels.clone()).matches_any(&selectors)),
        [true, false]
    );
    let policy = backup.policy(&pvcs, &pods, &selectors);
    let skipped = policy.as_array().unwrap().iter().map(|rule| &rule["conditions"]).collect_vec();
    let expected = json!([
        {"capacity": "0,1"},
        {"capacity": "2Gi,2Gi", "storageClass": ["fast"]},
        {"capacity": "1Gi,1Gi", "storageClass": ["fast"], "pvcLabels": {"backup": "no"}},
    ]);
    assert_eq!(json!(skipped), expected);
}
