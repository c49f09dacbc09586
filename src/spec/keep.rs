//! `keep`: a count, or restic's tiers.

use serde_json::{Value, json};

use super::fields::{Field, Fields};
use crate::history::retention::Keep;

/// `keepSets: N` is an older way to write `keep: N`.
pub fn of_sets(fields: &mut Fields) -> Option<Keep> {
    let keep = read(fields.get("keep"));
    let count = fields.get("keepSets");
    if keep.is_some() && count.is_set() {
        fields.at.problem("has both keep and keepSets; write the count as keep.last");
    }
    keep.or(last(&count))
}

fn last(field: &Field) -> Option<Keep> {
    checked(Keep::last(field.parsed(count)?), field)
}

pub fn read(field: Field) -> Option<Keep> {
    if !field.is_being_described() && !field.value().is_some_and(Value::is_object) {
        return last(&field);
    }
    let mut fields = field.clone().fields();
    field.describe(&["type"], json!(["object", "string", "integer", "null"]));
    let mut tier = |name| fields.get(name).parsed(count).unwrap_or(0);
    let keep = Keep {
        last: tier("last"),
        hourly: tier("hourly"),
        daily: tier("daily"),
        weekly: tier("weekly"),
        monthly: tier("monthly"),
        yearly: tier("yearly"),
    };
    // A template whose parameters are all unset renders a mapping of empty values.
    let is_set = fields.entries().any(|(_, tier)| tier.is_set());
    fields.finish();
    is_set.then(|| checked(keep, &field)).flatten()
}

fn count(text: &str) -> Result<usize, String> {
    if text.eq_ignore_ascii_case("unlimited") {
        return Ok(Keep::UNLIMITED);
    }
    text.parse().map_err(|_| format!("'{text}' must be a number of backups, or unlimited"))
}

fn checked(keep: Keep, field: &Field) -> Option<Keep> {
    if keep == Keep::default() {
        field.problem("would keep nothing; a count must be 1 or more, or unlimited");
        return None;
    }
    Some(keep)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::{Body, parse};

    fn kept(fields: &str) -> Result<Keep, String> {
        let text = format!(
            "{{kind: VolumeReplicationGroup, metadata: {{name: a}}, spec: {{kubeObjectProtection: {{{fields}}}}}}}"
        );
        match parse(&text).map_err(|failure| failure.message)?.remove(0).body {
            Body::Protection(protection) => Ok(protection.keep),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn it_is_a_count_or_tiers() {
        for (fields, keep) in [
            ("keep: 3", Keep::last(3)),
            ("keepSets: '3'", Keep::last(3)),
            ("keep: Unlimited", Keep::ALL),
            ("keep: {Last: 3, daily: 0, weekly: ''}", Keep::last(3)),
            ("keep: {hourly: 24, yearly: unlimited}", Keep { hourly: 24, yearly: Keep::UNLIMITED, ..Keep::default() }),
            ("keep: {daily: ''}", Keep::last(30)),
        ] {
            assert_eq!(kept(fields), Ok(keep), "{fields}");
        }
    }

    #[test]
    fn what_could_delete_more_than_was_meant_is_refused() {
        for (fields, problem) in [
            ("keep: 0", "would keep nothing"),
            ("keep: {daily: 0}", "would keep nothing"),
            ("keep: 30d", "must be a number of backups"),
            ("keep: {last: 1, daily: -1}", "keep.daily"),
            ("keep: {last: 1, dayly: 7}", "the nearest known one is daily"),
            ("keep: [7]", "must be a single value"),
            ("keep: {daily: 7}, keepSets: 3", "both keep and keepSets"),
        ] {
            assert!(kept(fields).is_err_and(|message| message.contains(problem)), "{fields}: {:?}", kept(fields));
        }
    }
}
