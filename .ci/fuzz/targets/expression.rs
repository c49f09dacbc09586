//! The conditions of gates and hooks.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let object =
        serde_json::json!({"spec": {"replicas": 1}, "status": {"conditions": [{"type": "Up", "status": "True"}]}});
    parsers::spec::Expression::parse(text).map(|expression| expression.check(&object)).ok();
});
