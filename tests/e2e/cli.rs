//! The command line, with no cluster.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::lab::read;
use crate::lab::run::MEMORY_LIMIT;
use crate::lab::shop::{THREE_GROUPS, vrg};

/// The exit code and the report, under limits on memory and processor time.
fn stepback(arguments: &str, input: &[u8]) -> (i32, String) {
    let mut command = Command::new("/usr/bin/prlimit");
    command
        .args([MEMORY_LIMIT, "--cpu=20", env!("CARGO_BIN_EXE_stepback")])
        .args(arguments.split_whitespace())
        .env_clear()
        .env("KUBECONFIG", "/nowhere")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).ok();
    let output = child.wait_with_output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

#[track_caller]
fn assert_refused(arguments: &str, input: &[u8], cause: &str) {
    let (code, report) = stepback(arguments, input);
    assert!(code == 2 && report.contains(cause) && report.contains("next: "), "{code}: {report}");
}

#[test]
fn validate_needs_no_cluster() {
    let both =
        ["capture", "recover"].map(|name| read(&format!("tests/fixtures/documents/ramen-{name}.yaml"))).join("---\n");
    let (code, report) = stepback("validate -f - -o json", both.as_bytes());
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert_eq!(
        (code, report["outcome"].as_str(), report["operation"].as_str()),
        (0, Some("Succeeded"), Some("validate"))
    );
    let (_, default) = stepback("validate -f -", vrg("{}").as_bytes());
    assert_eq!(default, "Succeeded: shop captures 1 group, and recovers each whole\n");
    assert!(["requestId", "reason", "message", "steps"].iter().all(|field| !report[field].is_null()), "{report}");
}

#[test]
fn bad_input_is_refused_with_its_cause_and_the_next_step() {
    let shop = vrg(THREE_GROUPS);
    assert_refused("", b"", "STEPBACK_OPERATION");
    assert_refused("capture", b"", "--spec-configmap");
    assert_refused("validate -f /nowhere.yaml", b"", "No such file");
    assert_refused("validate -f /dev/zero", b"", "larger than the limit");
    assert_refused("validate -f -", b"\xff\xfek\0i\0", "UTF-8");
    assert_refused("validate -f -", b"kind: x\nspec:\n\tname: y", "indented with a tab");
    assert_refused("validate -f -", shop.replace("name: rest", "name: Config").as_bytes(), "captureOrder[2].name");
    assert_refused(
        "capture -f -",
        format!("{shop}\n---\n{}", shop.replace("shop", "other")).as_bytes(),
        "more than one",
    );
    assert_refused("capture -f - --into-namespace x", shop.as_bytes(), "only for recover");
    assert_refused("delete -f -", shop.as_bytes(), "either --set or --snapshot");
    assert_refused("delete -f - --snapshot x", shop.as_bytes(), "EtcdOpsRequest, and the file has none");
    assert_refused("recover -f - --snapshot x", shop.as_bytes(), "only for etcd-restore and delete");
    assert_refused("capture -f -", shop.as_bytes(), "KUBECONFIG");
}

#[test]
fn a_document_past_a_limit_is_refused_within_little_memory_and_time() {
    let refused = |text: String, cause| assert_refused("validate -f -", text.as_bytes(), cause);
    let aliases = |anchored: String| format!("a: &a {anchored}\nb: [{}]", "*a,".repeat(100_000));
    refused("[".repeat(1 << 20), "128 levels of nesting");
    refused("- ".repeat(1 << 19), "128 levels of nesting");
    refused(aliases(format!("[{}]", "{x: 1},".repeat(50_000))), "200,000 values");
    refused(aliases("x".repeat(500_000)), "4 MiB");
    refused(vrg(&format!("captureOrder: [{}]", "{name: a},".repeat(50_000))), "the limit is 200");
    let parameter = vrg(&format!("{{recipeRef: {{name: r}}, recipeParameters: {{a: {}}}}}", "x".repeat(500_000)));
    refused(
        format!(
            "{parameter}\n---\n{{kind: Recipe, metadata: {{name: r}}, spec: {{appType: {}}}}}",
            "$a ".repeat(99_999)
        ),
        "4 MiB",
    );
}

#[test]
fn the_completions_complete() {
    let (_, script) = stepback("--completions bash", b"");
    let try_it = "COMP_WORDS=(stepback --req); COMP_CWORD=1; _stepback stepback --req stepback; echo ${COMPREPLY[@]}";
    let output = Command::new("bash").args(["-c", &format!("{script}\n{try_it}")]).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "--request-id\n");
}
