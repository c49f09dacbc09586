//! YAML text into JSON values, and the only user of `serde_yaml`.

mod cost;

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// Of a file with its aliases written out. A few lines of them can stand for billions of values.
const MAX_VALUES: usize = 200_000;
const MAX_TEXT_BYTES: usize = 4 << 20;
const TOO_LARGE: &str = "with its aliases written out, the file is past the limit of 200,000 values or 4 MiB";
/// A key is part of the path of everything below it.
const MAX_KEY_BYTES: usize = 1024;

/// Every document in `text` that is not empty, with anchors and merge keys resolved.
pub fn documents(text: &str) -> Result<Vec<Value>, String> {
    // serde_yaml counts a byte order mark as a column. Files that were joined have one each.
    let (text, used) = (text.replace('\u{feff}', ""), Cell::default());
    cost::check(&text)?;
    // Collecting stops at the first error, which matters: the iterator repeats a syntax error for ever.
    let documents: Result<Vec<Value>, _> =
        serde_yaml::Deserializer::from_str(&text).map(|source| Builder(&used).deserialize(source)).collect();
    let documents = documents.map_err(|error| explained(&error, &text))?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

fn explained(error: &serde_yaml::Error, text: &str) -> String {
    let line = error.location().and_then(|place| text.lines().nth(place.line().checked_sub(1)?));
    if error.to_string().starts_with("recursion limit exceeded") {
        return cost::too_deep(error.location().map_or(1, |place| place.line()));
    }
    let cause = match line.unwrap_or_default() {
        line if line.trim_start_matches(' ').starts_with('\t') => {
            "; that line is indented with a tab, and YAML needs spaces"
        }
        line if line.starts_with("```") => "; that line is Markdown's fence",
        _ if text.contains('\u{a0}') => "; the file has non-breaking spaces, as text that is copied from a page may",
        _ => "",
    };
    format!("{error}{cause}")
}

/// Builds a value, and counts the values and the bytes of text so far.
#[derive(Clone, Copy)]
struct Builder<'a>(&'a Cell<(usize, usize)>);

impl Builder<'_> {
    fn count<E: Error>(self, values: usize, bytes: usize) -> Result<(), E> {
        let (values, bytes) = (self.0.get().0 + values, self.0.get().1 + bytes);
        self.0.set((values, bytes));
        if values > MAX_VALUES || bytes > MAX_TEXT_BYTES {
            return Err(E::custom(TOO_LARGE));
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<Value, D::Error> {
        self.count(1, 0)?;
        source.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that JSON has too, without a !tag")
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    /// JSON has no infinity, and as null it would count as absent.
    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(if value.is_finite() { value.into() } else { f64::MAX.into() })
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Value, E> {
        self.count(0, value.len()).map(|()| value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            self.count(0, key.len())?;
            if key.len() > MAX_KEY_BYTES {
                return Err(Error::custom(format_args!("a key is longer than the limit of {MAX_KEY_BYTES} bytes")));
            }
            if fields.contains_key(&key) {
                return Err(Error::custom(format_args!("the key '{key}' is there twice")));
            }
            fields.insert(key, entries.next_value_seed(self)?);
        }
        let merged = match fields.remove("<<") {
            Some(Value::Array(several)) => several,
            one => Vec::from_iter(one),
        };
        for source in merged {
            let Value::Object(source) = source else { return Err(Error::custom("<< must name a mapping")) };
            source.into_iter().for_each(|(key, value)| _ = fields.entry(key).or_insert(value));
        }
        Ok(fields.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn byte_order_marks_and_crlf_change_nothing() {
        let joined = documents("\u{feff}a: 1\r\nb: 2\r\n---\r\n\u{feff}c: 3\r\nd: 4\r\n---\r\n");
        assert_eq!(joined, Ok(vec![json!({"a": 1, "b": 2}), json!({"c": 3, "d": 4})]));
    }

    #[test]
    fn chained_merges_are_resolved_and_a_key_of_its_own_wins() {
        let merged = documents("a: &a {x: 1, z: 0}\nb: &b {<<: *a, y: 2}\nc: {z: 3, <<: [*b, {x: 9}]}").unwrap();
        assert_eq!(merged[0]["c"], json!({"x": 1, "y": 2, "z": 3}));
    }

    #[test]
    fn nesting_is_refused_at_once_wherever_closing_brackets_are_only_text() {
        let levels = [
            "[",
            "{a: ",
            r#"{"a":"#,
            "[a,",
            r#"["]","#,
            "[']'']',",
            r#"["\"]","#,
            "[ #]\n",
            "[a #]\r,",
            "[it's,",
            "[&a ']',",
            "[!t ']',",
            "[!<]> a,",
            "[? ']',",
            "{a: ']', b: ",
            "- ",
            "- a: [",
        ];
        for level in levels {
            let refusal = documents(&level.repeat(900_000 / level.len())).unwrap_err();
            assert!(refusal.ends_with("past the limit of 128 levels of nesting"), "{level}: {refusal}");
        }
    }

    #[test]
    fn brackets_in_text_are_no_nesting() {
        let script = "  if [ -f a ]; then echo \"it's ${A}\" '{\"a\": [1]}'; fi # [1]\n".repeat(2000);
        let json = json!({"a": script, "b": vec![json!({"c": ["[", "{"]}); 2000]});
        assert_eq!(documents(&format!("a: |\n{script}---\n{json}")).unwrap().len(), 2);
        assert!(documents(&format!("{}{}", "[".repeat(120), "]".repeat(120))).is_ok());
    }

    #[test]
    fn what_would_be_copied_or_read_again_for_each_value_is_refused() {
        let cases = [
            ("? ".repeat(400_000), "expected a string"),
            (format!("[&a 0.{}, {}]", "1".repeat(400_000), "*a,".repeat(100_000)), "with its aliases written out"),
            (format!("%TAG !a! {}\n--- [{}]", "a".repeat(400_000), "!a!b c,".repeat(50_000)), "%TAG"),
            (format!("? {}\n: [a]", "a".repeat(2000)), "a key is longer"),
        ];
        for (text, cause) in cases {
            assert!(documents(&text).unwrap_err().contains(cause), "{cause}");
        }
    }

    #[test]
    fn duplicate_keys_and_syntax_errors_are_reported() {
        assert!(documents("labels: {a: 1, a: 2}").unwrap_err().contains("labels: the key 'a' is there twice"));
        assert!(documents("a: 1\n---\nb: [\n").unwrap_err().contains("line 4"));
    }
}
