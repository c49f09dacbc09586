//! Label selectors, in Kubernetes' form or as a bare map of labels.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use serde_json::json;

use super::fields::{Field, Fields};
use crate::names;

const LABEL_TEXT: &str = "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

/// `None` selects everything. Velero cannot take an empty selector, so none is ever made.
pub fn read(field: Field) -> Option<LabelSelector> {
    if field.value().is_some_and(|value| !value.is_object()) {
        field.problem("must be a mapping, such as {app: shop} or {matchLabels: {app: shop}}");
        return None;
    }
    let mut fields = field.fields();
    let is_full_form = fields.entries().any(|(key, field)| {
        let named = ["matchLabels", "matchExpressions"].iter().any(|name| name.eq_ignore_ascii_case(key));
        named || field.value().is_some_and(|value| value.is_object() || value.is_array())
    });
    let at = fields.at.clone();
    let (labels, expressions) = if is_full_form || at.is_being_described() {
        let labels = labels(&fields.get("matchLabels").fields());
        let expressions = fields.get("matchExpressions").items().into_iter().filter_map(expression).collect();
        fields.finish();
        (labels, expressions)
    } else {
        (labels(&fields), Vec::new())
    };
    at.describe(&["additionalProperties"], json!({"type": ["string", "integer", "boolean"]}));
    at.describe(&["type"], json!(["object", "null", "string"]));
    at.describe(&["maxLength"], 0.into());
    let selector = LabelSelector {
        match_labels: Some(labels).filter(|labels| !labels.is_empty()),
        match_expressions: Some(expressions).filter(|expressions| !expressions.is_empty()),
    };
    Some(selector).filter(|selector| *selector != LabelSelector::default())
}

fn labels(fields: &Fields) -> BTreeMap<String, String> {
    let label = |(key, field): (&str, Field)| {
        if !is_key(key) {
            field.problem(format!("is not a label's key: an optional prefix and '/', then {LABEL_TEXT}"));
        }
        Some((key.to_owned(), value(&field)?))
    };
    fields.entries().filter_map(label).collect()
}

fn expression(field: Field) -> Option<LabelSelectorRequirement> {
    if !field.is_set() {
        field.problem("is empty");
    }
    let mut fields = field.fields();
    let key = fields.required("key").checked(is_key, "a label's key");
    let operator =
        fields.required("operator").choice(&["In", "NotIn", "Exists", "DoesNotExist"].map(|name| (name, name)));
    let values: Vec<String> = fields.get("values").items().iter().filter_map(value).collect();
    match operator {
        Some(operator @ ("In" | "NotIn")) if values.is_empty() => fields.at.problem(format!("{operator} needs values")),
        Some(operator @ ("Exists" | "DoesNotExist")) if !values.is_empty() => {
            fields.at.problem(format!("{operator} takes no values"));
        }
        _ => {}
    }
    fields.finish();
    let values = Some(values).filter(|values| !values.is_empty());
    Some(LabelSelectorRequirement { key: key?, operator: operator?.to_owned(), values })
}

/// A missing value is a problem, because dropping its label would widen the selection.
fn value(field: &Field) -> Option<String> {
    if field.is_empty_text() {
        return Some(String::new());
    }
    if !field.is_set() {
        field.problem("has no value; write \"\" to select the empty one");
    }
    field.checked(is_label_text, &format!("a label's value: {LABEL_TEXT}"))
}

fn is_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => names::is_object_name(prefix) && is_label_text(name),
        None => is_label_text(text),
    }
}

fn is_label_text(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= names::MAX_LENGTH
        && text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}
