//! YAML text into JSON values, and the only user of `serde_yaml`.

use serde::Deserialize;
use serde_json::Value;

/// Every document in `text` that is not empty, with anchors and merge keys resolved.
pub fn documents(text: &str) -> Result<Vec<Value>, String> {
    // serde_yaml counts a byte order mark as a column of the first line.
    let text = text.trim_start_matches('\u{feff}');
    // Collecting stops at the first error, which matters: the iterator repeats a syntax error for ever.
    let documents: Result<Vec<Value>, String> = serde_yaml::Deserializer::from_str(text).map(document).collect();
    Ok(documents?.into_iter().filter(|document| !document.is_null()).collect())
}

fn document(source: serde_yaml::Deserializer) -> Result<Value, String> {
    // Unlike a JSON map, serde_yaml's own value rejects duplicate keys.
    let mut value = serde_yaml::Value::deserialize(source).map_err(|error| error.to_string())?;
    // One pass resolves one level of merges, and leaves those that it brought in.
    loop {
        let before = value.clone();
        value.apply_merge().map_err(|error| error.to_string())?;
        if value == before {
            return serde_json::to_value(value).map_err(|error| error.to_string());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_byte_order_mark_and_crlf_change_nothing() {
        assert_eq!(documents("\u{feff}a: 1\r\nb: 2\r\n---\r\n"), Ok(vec![json!({"a": 1, "b": 2})]));
    }

    #[test]
    fn chained_merges_are_resolved() {
        let merged = documents("a: &a {x: 1}\nb: &b {<<: *a, y: 2}\nc: {<<: *b, z: 3}").unwrap();
        assert_eq!(merged[0]["c"], json!({"x": 1, "y": 2, "z": 3}));
    }

    #[test]
    fn duplicate_keys_and_syntax_errors_are_reported() {
        assert!(documents("labels: {a: 1, a: 2}").unwrap_err().contains("duplicate"));
        assert!(documents("a: 1\n---\nb: [\n").unwrap_err().contains("line 4"));
    }
}
