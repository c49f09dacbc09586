//! Paths as kubectl takes them, into standard JSONPath.

use jsonpath_rust::JsonPath;
use serde_json::Value;

use super::MAX_DEPTH;

const ROOTS: [&str; 3] = ["metadata", "spec", "status"];

/// Whether a word without quotes can only be meant as a path.
pub fn is_plainly_one(word: &str) -> bool {
    let first = word.split(['.', '[']).next().unwrap_or_default();
    let is_rooted = first != word && (first == "$" || ROOTS.contains(&first));
    is_rooted || word.strip_prefix('.').is_some_and(|rest| !rest.starts_with(|next: char| next.is_ascii_digit()))
}

/// The error completes "the condition ...".
pub fn standard(written: &str) -> Result<String, String> {
    let invalid = || format!("has {written}, which is not a JSONPath");
    let dotted = if written.starts_with(['$', '.', '[']) { written.to_owned() } else { format!(".{written}") };
    let mut rest = dotted.trim_start_matches('$');
    let mut path = String::from("$");
    while !rest.is_empty() {
        let length = match rest.strip_prefix('.') {
            Some(after) => {
                // Labels and annotations hold only text, so every dot is part of the key.
                let is_flat = path.ends_with(".metadata.labels") || path.ends_with(".metadata.annotations");
                let key = if is_flat { after } else { &after[..key_length(after)] };
                path += &step_to(&key.replace("\\.", ".")).ok_or_else(invalid)?;
                1 + key.len()
            }
            None => {
                let length = length_until(rest, |character| character == '.');
                path += &rest[..length].replace("\\.", ".");
                length
            }
        };
        rest = &rest[length..];
    }
    if path.matches(['(', '[']).count() >= MAX_DEPTH || Value::Null.query(&path).is_err() {
        return Err(invalid());
    }
    let first = path.trim_start_matches("$.").split(['.', '[']).next().unwrap_or_default();
    match ROOTS.iter().find(|root| root.eq_ignore_ascii_case(first) && **root != first) {
        Some(root) => Err(format!("has {written}, and objects spell it {root}")),
        None if first == "items" => Err(format!("has {written}, which is a path in a list and not in one object")),
        None => Ok(path),
    }
}

/// Up to the next bracket, or dot without a backslash.
fn key_length(text: &str) -> usize {
    let mut ends = text.match_indices(['.', '[']).map(|(at, _)| at);
    ends.find(|at| !text[..*at].ends_with('\\')).unwrap_or(text.len())
}

fn step_to(key: &str) -> Option<String> {
    let has_only = |others: &str| key.chars().all(|it| it.is_alphanumeric() || others.contains(it));
    if key == "*" || (has_only("_") && !key.starts_with(|first: char| first.is_ascii_digit())) {
        return Some(format!(".{key}"));
    }
    has_only("_-./:").then(|| format!("['{key}']"))
}

/// Up to the first character that ends it and is not between square brackets.
pub fn length_until(text: &str, ends: impl Fn(char) -> bool) -> usize {
    let mut depth = 0_usize;
    let is_end = |character| {
        match character {
            '[' => depth += 1,
            ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == 0 && ends(character)
    };
    text.find(is_end).unwrap_or(text.len())
}
