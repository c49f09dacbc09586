use serde_json::json;

use super::*;

fn job() -> Values {
    let env = json!([
        {"name": "PASSWORD", "value": "hunter2"},
        {"name": "URL", "value": "postgres://app:s3cr3t@db/orders"},
        {"name": "ODD", "value": "p@s$ \"w0\""},
        {"name": "FILE", "value": "[client]\nletmein\ntoken=0123456789abcdef0123"},
    ]);
    let container = json!({"name": "migrate", "env": env, "resources": {"requests": {"memory": "10Gi"}}});
    let job = json!({"kind": "Job", "metadata": {"name": "migrate", "labels": {"app": "migrate"}}, "spec": {"pin": 90210, "containers": [container]}});
    let secret = json!({"kind": "Secret", "data": {"name": BASE64_STANDARD.encode("opensesame")}});
    Values::of([&job, &secret])
}

#[test]
fn field_errors_keep_their_paths_and_reasons_whatever_the_object_held() {
    let cases = [
        (
            r#"Job.batch "a" is invalid: spec.template: Invalid value: core.PodTemplateSpec{Env:[]core.EnvVar{core.EnvVar{Value:"x\": }, y"}}, Ptr:(*int64)(nil)}: field is immutable"#,
            r#"Job.batch "a" is invalid: spec.template: Invalid value: <hidden>: field is immutable"#,
        ),
        (
            r#"[spec.a: Invalid value: {"env":[{"value":"x"}]}: too odd, spec.b: Unsupported value: "x, y": supported values: "A", "B", spec.c[1]: Duplicate value: "x", spec.d: Not found: "x"]"#,
            r#"[spec.a: Invalid value: <hidden>: too odd, spec.b: Unsupported value: <hidden>: supported values: "A", "B", spec.c[1]: Duplicate value: <hidden>, spec.d: Not found: <hidden>]"#,
        ),
        (
            r#"patch: Invalid value: "{\"data\":{\"a\":\"x\"}}": strict decoding error: unknown field "b""#,
            r#"patch: Invalid value: <hidden>: strict decoding error: unknown field "b""#,
        ),
        (
            "Pod \"a\" is invalid: spec: Forbidden: pod updates may not change fields\n  core.PodSpec{\n- \tValue: \"x\",\n}",
            "Pod \"a\" is invalid: spec: Forbidden: pod updates may not change fields",
        ),
        (r#"spec: Invalid value: {"cut": "off in the mid"#, "spec: Invalid value: <hidden>"),
        (r#"bad map[string]string{"a":"x"} and map[a:x b:y] here"#, "bad <hidden> and <hidden> here"),
        (r#"got &v1.Secret{Data:"x"} or {"a":"x"} or [104 117 110 116]."#, "got <hidden> or <hidden> or <hidden>."),
    ];
    for (message, expected) in cases {
        assert_eq!(Values::default().redact(message), expected);
    }
}

#[test]
fn without_the_object_only_paths_and_kinds_of_fault_stay() {
    let cases = [
        (
            r#"Db.a.io "a" is invalid: [spec.a[0]: Invalid value: "hunter2": spec.a in body must be of type uuid: "hunter2", spec: Forbidden: hunter2 is weak]"#,
            r#"Db.a.io "a" is invalid: spec.a[0]: Invalid value, spec: Forbidden"#,
        ),
        (
            r#"Job.batch "a" is invalid: spec.template: Invalid value: {"a":"hunter2"}: field is immutable"#,
            r#"Job.batch "a" is invalid: spec.template: Invalid value: <hidden>: field is immutable"#,
        ),
        (
            r#"Job in version "v1" cannot be handled as a Job: parsing time "hunter2""#,
            r#"Job in version "v1" cannot be handled as a Job: <hidden>"#,
        ),
    ];
    for (message, expected) in cases {
        assert_eq!(redact_blindly(message), expected);
    }
}

#[test]
fn a_value_is_recognised_in_any_sentence_whole_or_in_part() {
    let denied = r#"admission webhook "policy.example.com" denied the request: "#;
    let cases = [
        ("PASSWORD of migrate is hunter2, which is weak", "PASSWORD of migrate is <hidden>, which is weak"),
        ("'HUNTER2' is weak", "'<hidden>' is weak"),
        ("hunter2: Invalid value", "<hidden>: Invalid value"),
        ("xhunter2x is weak", "x<hidden>x is weak"),
        ("the login has s3cr3t in it", "the login has <hidden> in it"),
        (r#"not p@s$ "w0" again"#, "not <hidden> again"),
        (r"line 2 of ]\nletmein\n is bad", "line 2 of <hidden> is bad"),
        ("it begins with 0123456789...", "it begins with <hidden>..."),
        ("spec.pin must not be 90210", "spec.pin must not be <hidden>"),
        ("b3BlbnNlc2FtZQ== is opensesame", "<hidden> is <hidden>"),
    ];
    for (said, expected) in cases {
        assert_eq!(job().redact(&format!("{denied}{said}")), format!("{denied}{expected}"));
        assert_eq!(redact_blindly(&format!("{denied}{said}")), format!("{denied}<hidden>"));
    }
}

#[test]
fn messages_without_secrets_stay_whole() {
    let messages = [
        r#"pods "migrate" is forbidden: exceeded quota: small, requested: requests.memory=10Gi, used: requests.memory=0, limited: requests.memory=1Gi"#,
        r#"pods "migrate" is forbidden: violates PodSecurity "restricted:latest": unrestricted capabilities (container "migrate" must set securityContext.capabilities.drop=["ALL"])"#,
        r#"jobs.batch is forbidden: User "orders" cannot create resource "jobs" in API group "batch""#,
        r#"namespaces "orders" not found"#,
        r#"Internal error occurred: failed calling webhook "orders.example.com": service "absent" not found"#,
        r#"conversion webhook for example.com/v1, Kind=A failed: Post "https://a.b.svc:443": connection refused"#,
    ];
    for message in messages {
        assert_eq!([job().redact(message), redact_blindly(message)], [message; 2]);
    }
    let gatekeeper = r#"admission webhook "gatekeeper.sh" denied the request: you must provide labels: {"owner"}"#;
    assert_eq!(job().redact(gatekeeper), gatekeeper);
}

proptest::proptest! {
    #[test]
    fn no_password_survives_in_any_message(
        password in "[a-zA-Z0-9]{3}[0-9][ -~é]{0,12}[a-zA-Z0-9]{4}",
        before in "[ -~é\n]{0,30}",
        after in "[ -~é\n]{0,30}",
    ) {
        let redacted = Values::of([&json!({"spec": {"a": password}})]).redact(&format!("{before}{password}{after}"));
        proptest::prop_assert!(!redacted.contains(&password), "{redacted}");
    }
}
