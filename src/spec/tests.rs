use serde_json::json;

use super::*;

const CAPTURE: &str = include_str!("../../tests/fixtures/documents/ramen-capture.yaml");
const RECOVER: &str = include_str!("../../tests/fixtures/documents/ramen-recover.yaml");

fn protection(text: &str) -> Protection {
    match parse(text).unwrap().remove(0).body {
        Body::Protection(protection) => protection,
        other => panic!("{other:?}"),
    }
}

fn vrg(protection: &str) -> String {
    format!("kind: VolumeReplicationGroup\nmetadata: {{name: shop}}\nspec:\n  kubeObjectProtection: {protection}")
}

fn ops(spec: &str) -> String {
    format!("kind: EtcdOpsRequest\nmetadata: {{name: r}}\nspec: {spec}")
}

#[track_caller]
fn assert_problems(text: &str, expected: &[&str]) {
    let message = parse(text).unwrap_err().message;
    for problem in expected {
        assert!(message.contains(problem), "no '{problem}' in: {message}");
    }
    assert_eq!(message.lines().count().saturating_sub(1).max(1), expected.len(), "{message}");
}

#[test]
fn ramens_examples_are_read_as_printed() {
    let groups = work_in(&protection(CAPTURE).capture_order).cloned().collect::<Vec<_>>();
    assert_eq!(
        groups.iter().map(|group| &group.name).collect::<Vec<_>>(),
        ["config", "cpd", "deployments", "everything"]
    );
    let everything = json!({
        "included": [], "excluded": [], "cluster_scoped": true, "selectors": [{"matchLabels": {"app": "my-app"}}],
    });
    assert_eq!(json!(groups[3].filter), everything);

    let steps = work_in(&protection(RECOVER).recover_order).cloned().collect::<Vec<_>>();
    assert_eq!(steps[0].filter.included, ["configmap", "secret"]);
    assert_eq!((steps[3].group.as_deref(), steps[3].filter.excluded.len()), (Some("everything"), 6));
}

#[test]
fn ordinary_spellings_give_the_same_plan() {
    let clean = protection(&vrg(
        "{captureOrder: [{name: a, includedResources: [configmap, secret], includeClusterResources: true,
          labelSelector: {matchLabels: {v: '1'}}}]}",
    ));
    let sloppy = vrg("{CAPTUREORDER: [{Name: ' a', includedResources: 'Secret, ConfigMap', excludedResources: [''],
          includeClusterScopedResources: 'True', labelSelector: {v: 1}, orLabelSelectors: null}], recoverOrder: ''}");
    assert_eq!(protection(&format!("\u{feff}kind: ConfigMap\n---\n{sloppy}\n---\n").replace('\n', "\r\n")), clean);
}

#[test]
fn json_anchors_and_what_kubectl_prints_give_the_same_plan() {
    let clean = parse(&ops("{type: Restore, databaseRef: {name: etcd}, timeout: 90s,
        restore: {fullDBRepository: {name: etcd}, recoveryTimestamp: 2027-01-01T10:00:00Z, keepOldVolumes: true}}"));
    let restore = json!({"fullDBRepository": {"name": "etcd", "namespace": ""}, "recoveryTimestamp": "2027-01-01T15:30:00+05:30",
        "keepOldVolumes": "true", "snapshot": "", "encryptionSecret": null});
    let printed = json!({
        "apiVersion": "ops.kubedb.com/v1alpha1", "kind": "EtcdOpsRequest", "status": {"phase": "Failed"},
        "metadata": {"name": "r", "uid": "1", "resourceVersion": "2", "creationTimestamp": null, "annotations": {"a": "{}"}},
        "spec": {"type": "Restore", "apply": "IfReady", "databaseRef": {"name": "etcd\n"}, "timeout": "1m30s", "restore": restore},
    });
    let forms = [
        printed.to_string(),
        format!("{printed:#}").replace("  ", "\t"),
        serde_yaml::to_string(&json!({"apiVersion": "v1", "kind": "List", "items": [printed]})).unwrap(),
        ops("{<<: {type: Restore, timeout: 1h}, timeout:\t90s, databaseRef: &same {name: etcd},
            restore: {fullDBRepository: *same, recoveryTimestamp: 2027-01-01 02:00:00-08:00, keepOldVolumes: yes}}"),
    ];
    for form in forms {
        assert_eq!(parse(&form), Ok(clean.clone().unwrap()), "{form}");
    }
}

#[test]
fn all_problems_are_reported_at_once_with_their_paths() {
    let text =
        vrg("{captureOrder: [{name: a, includedResource: [x]}, {name: A, labelSelector: {app: 'a,b', v: 1.10, w: }}],
          recoverOrder: [{backupName: b, existingResourcePolicy: replace}, {}]}");
    assert_problems(
        &text,
        &[
            "captureOrder[0].includedResource: unknown field; the nearest known one is includedResources",
            "captureOrder[1].name: 'A' is the name of an earlier group too",
            "captureOrder[1].labelSelector.app: 'a,b' is not a label's value",
            "labelSelector.v: must be in quotes",
            "labelSelector.w: has no value",
            "recoverOrder[0].existingResourcePolicy: 'replace' must be none or update",
            "recoverOrder[0]: backupName 'b' names no group",
            "recoverOrder[1]: needs a backupName",
        ],
    );
}

#[test]
fn a_misspelt_selector_is_refused_rather_than_dropped() {
    let text = vrg("{captureOrder: [{name: a, labelSelector: {matchLabel: {app: x}}}]}");
    assert_problems(&text, &["matchLabel: unknown field; the nearest known one is matchLabels"]);
}

#[test]
fn one_field_in_two_spellings_is_ambiguous() {
    assert_problems(&vrg("{captureOrder: [{name: a, Name: b}]}"), &["Name and name are the same field"]);
}

#[test]
fn a_restore_needs_its_repository_and_timeout() {
    assert_problems(
        &ops("{type: Restore, databaseRef: {name: etcd}, restore: {keepOldVolumes: true}}"),
        &["spec.timeout: is required", "spec.restore.fullDBRepository: is required"],
    );
    let text = ops("{type: Restore, databaseRef: {name: etcd}, timeout: 30, apply: Always,
        restore: {fullDBRepository: {name: r}, recoveryTimestamp: 2027-01-01 10:00:00}}");
    assert_problems(&text, &["'30' is not a duration", "is not a time with a zone"]);
}

#[test]
fn a_snapshot_document_cannot_carry_a_restore() {
    let text =
        ops("{type: Snapshot, databaseRef: {name: etcd}, timeout: 1m, snapshot: {repository: {name: r}}, restore: {}}");
    assert_problems(&text, &["spec.restore: belongs to type Restore"]);
}

#[test]
fn a_file_without_our_kinds_says_so() {
    assert_problems("", &["holds no VolumeReplicationGroup"]);
    assert_problems(&format!("{}\n---\nkind: EtcdOpRequest", vrg("{}")), &["the nearest known one is EtcdOpsRequest"]);
    assert_problems("just words", &["must be a mapping"]);
    assert_problems(&"#".repeat(MAX_BYTES + 1), &["larger than the limit"]);
}
