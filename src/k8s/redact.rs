//! Takes an object's values out of what the API server, a webhook or a controller says about it.
//!
//! Any field may hold a password. The reason, the field paths and the names stay.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use regex::Regex;
use serde_json::Value;

const HIDDEN: &str = "<hidden>";
const MAX_MESSAGE_BYTES: usize = 4096;
/// Shorter values and words are in every sentence, and are no secrets.
const SHORTEST_VALUE: usize = 3;
const SHORTEST_WORD: usize = 4;
/// A word this long is not inside a value by chance, so it is a piece of that value.
const SHORTEST_PIECE: usize = 6;

/// A field's path, and what kind of fault it has.
const FIELD_ERROR: &str =
    r"[\w.\[\]/-]*\w\]?: (?:(?:Invalid|Required|Unsupported|Duplicate) value|Forbidden|Not found|Too long|Too many)";

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("it is a regular expression")
}

/// The API server's own phrases that hold only names, paths and amounts.
static SAFE: LazyLock<Regex> = LazyLock::new(|| {
    let start = r"(?:^|^error restoring \S+: )";
    let forbidden = r#"[a-z][\w.-]*(?: "[^"\s]*")? is forbidden: "#;
    let phrases = [
        format!(r"{start}{forbidden}(?:(?:exceeded quota:|failed quota:|violates PodSecurity |User .* cannot ).*)?"),
        format!(r#"{start}[A-Z][\w.-]* "[^"\s]*" is invalid: "#),
        format!(r#"{start}[a-z]+s(?:\.[\w.-]+)? "[^"\s]*" (?:not found|already exists)$"#),
        FIELD_ERROR.into(),
        r#"admission webhook "[\w.-]+" denied the request|failed calling webhook "[\w.-]+""#.into(),
        r"ValidatingAdmissionPolicy '[\w.-]+'(?: with binding '[\w.-]+')? denied request".into(),
        r"^error restoring \S+:|the server could not find the requested resource".into(),
    ];
    regex(&phrases.join("|"))
});

/// What follows these is anybody's own text.
static FREE_TEXT: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"denied (?:the )?request: |conversion webhook for .*? failed: |cannot be handled as an? \w+: ")
});

/// What an object holds, so that it can be recognised in a message.
#[derive(Default)]
pub struct Values {
    /// In lower case, as are the others.
    texts: HashSet<String>,
    /// The words of the texts: a message may quote one line of a file, or the password in a URL.
    words: HashSet<String>,
    /// The words of the keys and names, which a message needs to be of use.
    public: HashSet<String>,
    /// A label often repeats one, which does not make it a secret.
    names: HashSet<String>,
}

impl Values {
    pub fn of<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut values = Self::default();
        objects.into_iter().for_each(|object| values.take_in(object, false));
        values
    }

    /// `is_data` is true below a field whose keys are the user's, where `name` is a key like any other.
    fn take_in(&mut self, value: &Value, is_data: bool) {
        match value {
            Value::Object(fields) => {
                for (key, field) in fields {
                    self.public.extend(words_of(key));
                    match (key.as_str(), field) {
                        _ if is_data => self.take_in(field, true),
                        ("managedFields", _) => {}
                        ("apiVersion" | "kind" | "name" | "namespace", Value::String(name)) => {
                            self.public.extend(words_of(name));
                            self.names.insert(name.to_ascii_lowercase());
                        }
                        _ => self.take_in(field, matches!(key.as_str(), "data" | "stringData" | "binaryData")),
                    }
                }
            }
            Value::Array(items) => items.iter().for_each(|item| self.take_in(item, is_data)),
            Value::String(text) => match serde_json::from_str(text) {
                // Such as kubectl's copy of the whole object, in an annotation.
                Ok(inner @ Value::Object(_)) if !is_data => self.take_in(&inner, false),
                _ => {
                    let decoded = BASE64_STANDARD.decode(text).ok().and_then(|bytes| String::from_utf8(bytes).ok());
                    decoded.iter().chain([text]).for_each(|text| self.add(text));
                }
            },
            Value::Number(number) => self.add(&number.to_string()),
            Value::Bool(_) | Value::Null => {}
        }
    }

    fn add(&mut self, text: &str) {
        self.words.extend(words_of(text));
        self.texts.extend(Some(text.trim().to_ascii_lowercase()).filter(|text| text.len() >= SHORTEST_VALUE));
    }

    /// For a message about these objects.
    pub fn redact(&self, message: &str) -> String {
        let message = without_dumps(message);
        let mut is_hidden = vec![false; message.len()];
        self.found_in(&message.to_ascii_lowercase()).into_iter().for_each(|found| is_hidden[found].fill(true));
        let own_words = &message[..FREE_TEXT.find(&message).map_or(message.len(), |start| start.end())];
        SAFE.find_iter(own_words).for_each(|safe| is_hidden[safe.range()].fill(false));
        message.match_indices(HIDDEN).for_each(|(at, _)| is_hidden[at..at + HIDDEN.len()].fill(true));
        let mut redacted = String::new();
        for (at, character) in message.char_indices() {
            if !is_hidden[at] {
                redacted.push(character);
            } else if !redacted.trim_end().ends_with(HIDDEN) {
                redacted.push_str(HIDDEN);
            } else {
                redacted.truncate(redacted.trim_end().len());
            }
        }
        redacted
    }

    fn found_in(&self, message: &str) -> Vec<Range<usize>> {
        static TERM: LazyLock<Regex> = LazyLock::new(|| regex(r#"[^\s"'`,()]*[^\s"'`,():.]"#));
        static ESCAPE: LazyLock<Regex> = LazyLock::new(|| regex(r"\\u[0-9a-f]{4}|\\[a-z]|%[0-9a-f]{2}"));
        let stands_alone = |found: &Range<usize>| {
            !message[..found.start].ends_with(char::is_alphanumeric)
                && !message[found.end..].starts_with(char::is_alphanumeric)
        };
        let whole = self.texts.difference(&self.names).flat_map(|text| message.match_indices(text.as_str()));
        let whole = whole.map(|(at, text)| at..at + text.len());
        let whole = whole.filter(|found| found.len() >= SHORTEST_PIECE || stands_alone(found));

        let is_private = |word: String| {
            let is_piece = || word.len() >= SHORTEST_PIECE && self.words.iter().any(|known| known.contains(&word));
            !self.public.contains(&word) && (self.words.contains(&word) || is_piece())
        };
        let pieces = TERM.find_iter(message).filter(|term| {
            words_of(term.as_str()).chain(words_of(&ESCAPE.replace_all(term.as_str(), " "))).any(is_private)
        });
        whole.chain(pieces.map(|term| term.range())).collect()
    }
}

fn words_of(text: &str) -> impl Iterator<Item = String> {
    let words = text.split(|character: char| !character.is_alphanumeric());
    words.filter(|word| word.len() >= SHORTEST_WORD).map(str::to_ascii_lowercase)
}

/// For a message about an object that is not at hand. What a webhook or a rule wrote could be any of it, and goes.
pub fn redact_blindly(message: &str) -> String {
    static FAULT: LazyLock<Regex> =
        LazyLock::new(|| regex(&format!("{FIELD_ERROR}(?:: {HIDDEN}: field is immutable)?")));
    let message = without_dumps(message);
    // A webhook that cannot be reached has said nothing.
    let free_text = FREE_TEXT.find(&message).filter(|start| !message[start.end()..].starts_with("Post \""));
    let own_words = &message[..free_text.map_or(message.len(), |start| start.end())];
    match (FAULT.find(own_words), free_text) {
        (Some(first), _) => {
            let mut faults = FAULT.find_iter(own_words).map(|fault| fault.as_str().trim_start_matches('['));
            format!("{}{}", &own_words[..first.start()], faults.join(", "))
        }
        (None, Some(_)) => format!("{own_words}{HIDDEN}"),
        (None, None) => message,
    }
}

/// Without what is a value by its place or its form. That also covers values that we never saw, such as injected ones.
fn without_dumps(message: &str) -> String {
    static START: LazyLock<Regex> = LazyLock::new(|| {
        let in_field_error = r"(?:(?:Invalid|Unsupported|Duplicate) value|: Not found): (?<value>)";
        let before_diff = r": Forbidden: [^\n]*(?<diff>)\n";
        let structure = r#"(?<structure>)(?:[&\w.]*\{\s*\\*"?[\w./-]+\\*"?:|map\[|\[\]byte\{|\[\d+ \d+ \d+ )"#;
        regex(&[in_field_error, before_diff, structure].join("|"))
    });
    let mut kept = String::new();
    let mut rest = message.trim();
    while let Some(found) = START.captures(rest).filter(|_| kept.len() < MAX_MESSAGE_BYTES) {
        let Some(start) = found.iter().skip(1).flatten().next().map(|mark| mark.start()) else { break };
        kept.push_str(&rest[..start]);
        if found.name("diff").is_some() {
            rest = "";
        } else {
            kept.push_str(HIDDEN);
            rest = &rest[start + value_length(&rest[start..], found.name("structure").is_some())..];
        }
    }
    kept.push_str(rest);
    if kept.len() > MAX_MESSAGE_BYTES {
        // At a space, since half a value might not be recognised.
        let most = &kept[..kept.floor_char_boundary(MAX_MESSAGE_BYTES)];
        return format!("{} ...", most.rsplit_once(' ').unwrap_or_default().0);
    }
    kept
}

/// Of the value that `text` begins with, as Go or JSON prints it. One that does not end takes all the rest.
fn value_length(text: &str, ends_with_its_bracket: bool) -> usize {
    let mut depth = 0_usize;
    let mut is_quoted = false;
    let mut bytes = text.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b'{' | b'[' | b'(' => depth += 1,
            b'}' | b']' | b')' if depth == 0 => return at,
            b'}' | b']' | b')' => {
                depth -= 1;
                // Go's types have brackets too, as in map[string]string{"a":"b"}.
                let goes_on = text[at + 1..].starts_with(|next: char| next.is_alphabetic() || "{[*".contains(next));
                if depth == 0 && ends_with_its_bracket && !goes_on {
                    return at + 1;
                }
            }
            b':' | b',' if depth == 0 && text[at + 1..].starts_with(' ') => return at,
            _ => {}
        }
    }
    text.len()
}

#[cfg(test)]
mod tests;
