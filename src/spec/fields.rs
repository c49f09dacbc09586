//! Reads values out of a document as people write them, and collects what is wrong with them.
//!
//! Field names match in any letter case, and an empty value counts as absent, as templates render unset parameters.

use std::cell::RefCell;
use std::fmt::Display;

use itertools::Itertools;
use serde_json::{Map, Value, json};

use crate::names;

#[derive(Default)]
pub struct Problems {
    lines: RefCell<Vec<String>>,
    /// Only while a JSON Schema is being made: what has been asked of each field.
    schema: Option<RefCell<Value>>,
}

impl Problems {
    pub fn into_lines(self) -> impl Iterator<Item = String> {
        self.lines.into_inner().into_iter()
    }

    pub fn describing() -> Self {
        Self { schema: Some(RefCell::default()), ..Self::default() }
    }

    pub fn into_schema(self) -> Value {
        self.schema.unwrap_or_default().into_inner()
    }
}

/// A place in the document, which may be empty. Its readers give `None` for a value that is absent or wrong.
#[derive(Clone)]
pub struct Field<'a> {
    path: String,
    /// The way to its schema.
    pointer: Vec<String>,
    value: Option<&'a Value>,
    problems: &'a Problems,
}

/// The fields of one mapping. [`Self::finish`] reports those that nothing asked for.
#[must_use]
pub struct Fields<'a> {
    pub at: Field<'a>,
    map: Option<&'a Map<String, Value>>,
    known: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    pub fn new(document: &'a Value, problems: &'a Problems) -> Self {
        Field { path: String::new(), pointer: Vec::new(), value: Some(document), problems }.fields()
    }

    pub fn get(&mut self, name: &'static str) -> Field<'a> {
        self.get_any(&[name])
    }

    /// One field that goes by several names.
    pub fn get_any(&mut self, names: &[&'static str]) -> Field<'a> {
        self.known.extend(names);
        names.iter().for_each(|name| self.at.child(name, None).describe(&["title"], (*name).into()));
        let found = self.entries().filter(|(key, _)| is_among(key, names)).collect_vec();
        if found.len() > 1 {
            self.at.problem(format!("{} are the same field; keep one", found.iter().map(|(key, _)| key).join(" and ")));
        }
        found.into_iter().next().map_or_else(|| self.at.child(names[0], None), |(_, field)| field)
    }

    pub fn required(&mut self, name: &'static str) -> Field<'a> {
        let field = self.get(name);
        self.at.describe(&["required", name], true.into());
        // A mapping that is itself missing or wrong has been reported already.
        if !field.is_set() && self.map.is_some() {
            field.problem("is required");
        }
        field
    }

    /// Fields that belong to Ramen, KubeDB or Kubernetes, and change nothing that we do.
    pub fn accept(&mut self, names: &[&'static str]) {
        for name in names {
            self.get(name);
        }
    }

    /// A field that would change the result, but that we cannot honour.
    pub fn refuse(&mut self, name: &'static str, why: &str) {
        let field = self.get(name);
        field.describe(&["type"], "null".into());
        if field.value().is_some_and(|value| value.as_array().is_none_or(|items| !items.is_empty())) {
            field.problem(why);
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = (&'a str, Field<'a>)> {
        self.map.into_iter().flatten().map(|(key, value)| (key.as_str(), self.at.child(key, Some(value))))
    }

    pub fn finish(self) {
        self.at.describe(&["additionalProperties"], false.into());
        for (key, field) in self.entries().filter(|(key, _)| !is_among(key, &self.known)) {
            let nearest = names::nearest(key, self.known.iter().copied()).unwrap_or_default();
            field.problem(format!("unknown field; the nearest known one is {nearest}"));
        }
    }
}

fn is_among(key: &str, names: &[&str]) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(key))
}

impl<'a> Field<'a> {
    fn child(&self, name: &str, value: Option<&'a Value>) -> Self {
        let path = if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) };
        Self { path, pointer: self.pointer_to(&["properties", name]), value, problems: self.problems }
    }

    fn pointer_to(&self, keys: &[&str]) -> Vec<String> {
        let keys = self.pointer.iter().map(String::as_str).chain(keys.iter().copied());
        keys.filter(|_| self.is_being_described()).map(str::to_owned).collect()
    }

    pub fn is_being_described(&self) -> bool {
        self.problems.schema.is_some()
    }

    /// Sets a keyword of this field's schema, if one is being made.
    pub fn describe(&self, keyword: &[&str], value: Value) {
        if let Some(schema) = &self.problems.schema {
            *self.pointer_to(keyword).iter().fold(&mut *schema.borrow_mut(), |schema, key| &mut schema[key]) = value;
        }
    }

    pub fn problem(&self, what: impl Display) {
        let path = if self.path.is_empty() { "the document" } else { &self.path };
        self.problems.lines.borrow_mut().push(format!("{path}: {what}"));
    }

    fn wrong<T>(&self, what: impl Display) -> Option<T> {
        self.problem(what);
        None
    }

    pub fn value(&self) -> Option<&'a Value> {
        self.value.filter(|value| !value.is_null() && value.as_str().is_none_or(|text| !text.trim().is_empty()))
    }

    pub fn is_set(&self) -> bool {
        self.value().is_some()
    }

    /// For a field whose own fields are read only if it is there.
    pub fn is_set_or_described(&self) -> bool {
        self.is_set() || self.is_being_described()
    }

    /// Somewhere below it, to report a problem at.
    pub fn place_of(&self, name: &str) -> Self {
        self.child(name, None)
    }

    /// Whether the value was written as `""`, where that differs from leaving it out.
    pub fn is_empty_text(&self) -> bool {
        self.value.is_some_and(|value| value == "")
    }

    pub fn fields(self) -> Fields<'a> {
        self.describe(&["type"], json!(["object", "null"]));
        let map =
            self.value().and_then(|value| value.as_object().or_else(|| self.wrong("must be a mapping of fields")));
        Fields { at: self, map, known: Vec::new() }
    }

    /// The items of a list. A single value stands for a list of one.
    pub fn items(&self) -> Vec<Self> {
        let item = |path, value| Self { path, pointer: self.pointer_to(&["items"]), value, problems: self.problems };
        match self.value() {
            Some(Value::Array(values)) => values
                .iter()
                .enumerate()
                .map(|(index, value)| item(format!("{}[{index}]", self.path), Some(value)))
                .collect(),
            None if !self.is_being_described() => Vec::new(),
            value => vec![item(self.path.clone(), value)],
        }
    }

    pub fn text(&self) -> Option<String> {
        self.describe(&["type"], json!(["string", "integer", "boolean", "null"]));
        match self.value()? {
            Value::String(text) => Some(text.trim().to_owned()),
            Value::Number(number) if number.is_f64() => self.wrong("must be in quotes, or YAML reads it as a number"),
            Value::Array(_) | Value::Object(_) => self.wrong("must be a single value"),
            other => Some(other.to_string()),
        }
    }

    pub fn parsed<T>(&self, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        parse(&self.text()?).map_or_else(|problem| self.wrong(problem), Some)
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        self.describe(&["pattern"], choices.iter().map(|(name, _)| super::schema::any_case(name)).join("|").into());
        self.describe(&["examples"], choices.iter().map(|(name, _)| *name).collect());
        self.parsed(|text| {
            let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, value)| *value);
            chosen.ok_or_else(|| format!("'{text}' must be {}", choices.iter().map(|(name, _)| name).join(" or ")))
        })
    }

    pub fn flag(&self) -> bool {
        self.optional_flag() == Some(true)
    }

    pub fn optional_flag(&self) -> Option<bool> {
        self.describe(&["examples"], json!([true, false]));
        self.parsed(super::parse_flag)
    }

    pub fn name(&self) -> Option<String> {
        self.checked(names::is_object_name, "a Kubernetes name: lower-case letters, digits, '-' and '.'")
    }

    pub fn namespace(&self) -> Option<String> {
        self.checked(names::is_dns_label, "a namespace's name: at most 63 lower-case letters, digits and '-'")
    }

    pub fn checked(&self, is_valid: impl Fn(&str) -> bool, expected: &str) -> Option<String> {
        self.parsed(
            |text| if is_valid(text) { Ok(text.to_owned()) } else { Err(format!("'{text}' is not {expected}")) },
        )
    }
}
