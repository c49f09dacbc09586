//! JSON Schemas, made by running the readers over a skeleton document while they note what they ask of each field.
//!
//! So a schema cannot name a field that is not read, nor miss one that is.

use itertools::Itertools;
use serde_json::{Value, json};

use super::fields::Problems;

/// Of each kind of document: its file's name, and the schema.
pub fn schemas() -> [(&'static str, Value); 2] {
    let of_type = |name: &str| {
        let mut schema = described(json!({"kind": super::ETCD.0, "spec": {"type": name}}), &format!("#/$defs/{name}"));
        schema["properties"]["spec"]["properties"]["type"] = json!({"pattern": any_case(name), "examples": [name]});
        schema
    };
    let mut protection = described(json!({"kind": super::PROTECTION.0}), "#");
    let mut etcd = json!({
        "anyOf": [{"$ref": "#/$defs/Restore"}, {"$ref": "#/$defs/Snapshot"}],
        "$defs": {"Restore": of_type("Restore"), "Snapshot": of_type("Snapshot")},
    });
    for (schema, (kind, _)) in [(&mut protection, super::PROTECTION), (&mut etcd, super::ETCD)] {
        schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
        schema["title"] = format!("{kind}, as stepback reads it").into();
    }
    [("volumereplicationgroup.json", protection), ("etcdopsrequest.json", etcd)]
}

fn described(skeleton: Value, place: &str) -> Value {
    let problems = Problems::describing();
    super::read(&skeleton, &problems);
    let mut schema = problems.into_schema();
    schema["properties"]["kind"] =
        json!({"pattern": any_case(skeleton["kind"].as_str().unwrap_or_default()), "examples": [skeleton["kind"]]});
    loosen(&mut schema, place);
    schema
}

/// Adds what every reader allows: names in any letter case, and one value for a list of one.
fn loosen(schema: &mut Value, place: &str) {
    if let Some(items) = schema.get_mut("items") {
        loosen(items, &format!("{place}/items"));
        (schema["if"], schema["else"]) = (json!({"type": "array"}), json!({"$ref": format!("{place}/items")}));
    }
    let names = schema["properties"].as_object().into_iter().flat_map(|fields| fields.keys().cloned()).collect_vec();
    for name in names {
        let place = format!("{place}/properties/{name}");
        loosen(&mut schema["properties"][&name], &place);
        schema["patternProperties"][any_case(&name)] = json!({"$ref": place});
    }
    for (ours, keyword) in [("required", "allOf"), ("requiresOneOf", "anyOf")] {
        if let Some(Value::Object(names)) = schema.as_object_mut().and_then(|keywords| keywords.remove(ours)) {
            let either = |name: &String| json!({"anyOf": [{"required": [name]}, {"required": [name[..1].to_uppercase() + &name[1..]]}]});
            schema[keyword] = names.keys().map(either).collect();
        }
    }
}

pub(super) fn any_case(word: &str) -> String {
    let letter = |c: char| {
        if c.is_alphabetic() { format!("[{}{}]", c.to_lowercase(), c.to_uppercase()) } else { format!("[{c}]") }
    };
    format!("^{}$", word.chars().map(letter).join(""))
}

#[cfg(test)]
mod tests {
    /// `UPDATE=1 cargo test schemas` writes them anew.
    #[test]
    fn the_published_schemas_are_current() {
        for (file, schema) in super::schemas() {
            let (path, text) = (format!("{}/docs/schemas/{file}", env!("CARGO_MANIFEST_DIR")), format!("{schema:#}\n"));
            if std::env::var_os("UPDATE").is_some() {
                std::fs::write(&path, &text).unwrap();
            }
            assert!(std::fs::read_to_string(&path).unwrap() == text, "{path} is out of date");
        }
    }
}
