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

#[test]
fn gates_take_what_people_write_for_kubectl_wait() {
    let status = json!({"phase": "Running", "ready": 2, "conditions": [{"type": "Up", "status": "True"}]});
    let labels = json!({"app.kubernetes.io/name": "shop"});
    let object = json!({"metadata": {"name": "a", "labels": labels}, "data": {"my-key": "a b"}, "status": status});
    let holding = [
        "status.phase=Running",
        "status.phase == Running",
        ".status.phase=Running",
        "$.status.phase=Running",
        "{status.phase}=Running",
        "'{.status.phase}'=Running",
        "'{.status.phase}=Running'",
        "jsonpath={.status.phase}=Running",
        "--for=jsonpath='{.status.phase}'=Running",
        "--for 'jsonpath={.status.phase}=Running'",
        "status.phase",
        "status.ready>=2",
        r#"jsonpath='{.status.conditions[?(@.type=="Up")].status}'=True"#,
        r#"status.conditions[?(@.type == "Up")].status=True"#,
        "{.status.conditions[-1:].type}=Up",
        r"{.metadata.labels.app\.kubernetes\.io/name}=shop",
        r"{.metadata.labels['app\.kubernetes\.io/name']}=shop",
        "metadata.labels.app.kubernetes.io/name=shop",
        "data.my-key='a b'",
        "create",
    ];
    for text in holding {
        let Ok(Test::Expression(expression)) = hooks::parse_test(text) else { panic!("{text}") };
        assert_eq!(expression.check(&object), Ok(()), "{text}");
        assert!(expression.check(&json!({"status": {}})).is_err(), "{text}");
    }
    for (text, name, status) in [
        ("condition=Ready", "Ready", "True"),
        ("--for=condition=Ready=false", "Ready", "false"),
        ("example.com/feature-1", "example.com/feature-1", "True"),
        ("Degraded='False'", "Degraded", "False"),
    ] {
        assert_eq!(hooks::parse_test(text), Ok(Test::Condition { name: name.into(), status: status.into() }));
    }
}

#[test]
fn a_gate_that_could_never_hold_or_always_would_is_refused() {
    let cases = [
        ("phase=Running", "write {.status.phase} == Running"),
        ("Ready, Synced", "not a condition's name"),
        ("delete", "can never hold"),
        ("{.status.phase} == Running || Succeeded", "names no field"),
        ("{.status.phase} >= Running", "is no number"),
        ("{.status.size} >= 10GB", "is no number"),
        ("{.status.ready} != spec.replicas", "the field {.spec.replicas} or the text"),
        ("{.items[0].status.phase}=Running", "a path in a list"),
        ("{.Status.Phase}=Running", "objects spell it status"),
    ];
    for (text, cause) in cases {
        assert!(hooks::parse_test(text).is_err_and(|problem| problem.contains(cause)), "{text}");
    }
}

/// `lock` is undone by `unlock`, and `on` and `off` by each other.
fn recipe(backup: &str, restore: &str) -> Protection {
    let sequence = |steps: &str| {
        let step = |name| if name == "all" { json!({"group": name}) } else { json!({"hook": format!("db/{name}")}) };
        steps.split(' ').map(step).collect::<Vec<_>>()
    };
    let ops = [("lock", "unlock"), ("unlock", ""), ("on", "off"), ("off", "on")];
    let ops = ops.map(|(name, inverse)| json!({"name": name, "command": name, "inverseOp": inverse}));
    let spec = json!({
        "groups": [{"name": "all"}],
        "hooks": [{"name": "db", "type": "exec", "ops": ops}],
        "workflows": [{"name": "backup", "sequence": sequence(backup)}, {"name": "restore", "sequence": sequence(restore)}],
    });
    let recipe = json!({"kind": "Recipe", "metadata": {"name": "it"}, "spec": spec});
    protection(&format!("{}\n---\n{recipe}", vrg("{recipeRef: {name: it}}")))
}

#[test]
fn a_recipes_hook_is_undone_last_if_its_inverse_does_not_follow() {
    let cases = [
        ("lock all", "all", "db/lock"),
        ("lock all unlock", "lock all", "db/lock"),
        ("lock all unlock lock", "all", "db/lock-4"),
        ("lock lock all", "all", "db/lock-2"),
        ("lock lock all unlock", "all", ""),
        ("on all", "all off", "db/on"),
        ("off on all off", "all", ""),
    ];
    for (backup, restore, expected) in cases {
        let it = recipe(backup, restore);
        let last = hooks_in(&it.capture_order).chain(hooks_in(&it.recover_order)).filter(|hook| hook.is_undone_last);
        assert_eq!(last.map(|hook| hook.name.as_str()).collect::<String>(), expected, "{backup}; {restore}");
    }
}

#[test]
fn an_undo_that_the_workflow_lacks_does_not_change_the_requests_digest() {
    let order = recipe("lock all", "all").capture_order;
    assert_eq!(order.len(), 2);
    assert!(!json!(order).to_string().contains("undone"));
}

#[test]
fn a_recipe_that_would_be_copied_into_gigabytes_is_refused() {
    let hooks = json!([{"name": "db", "type": "exec", "ops": [{"name": "it", "command": "a ".repeat(100_000)}]}]);
    let workflows = json!([{"name": "backup", "sequence": vec![json!({"hook": "db/it"}); 200]}]);
    let recipe =
        json!({"kind": "Recipe", "metadata": {"name": "it"}, "spec": {"hooks": hooks, "workflows": workflows}});
    assert_problems(&format!("{}\n---\n{recipe}", vrg("{recipeRef: {name: it}}")), &["past the limit of 8 MiB"]);
}
