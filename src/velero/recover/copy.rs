//! Turns a stored object into the one that belongs in another namespace, where it must not act on the original.
//!
//! [`Copier::prepare`] is pure. It runs before an object is digested and before it is written, and Velero gets its
//! result as a patch. So every writer writes the same form, and a second recovery finds no difference.

mod built_in;
mod custom;
mod helm;
mod metadata;
mod patch;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use itertools::Itertools;
use kube::api::DynamicObject;
use regex::Regex;
use serde_json::Value;

use crate::k8s::ResourceType;
use crate::velero::archive::ObjectId;
use crate::velero::catalog::{NAMESPACES, is_part_of_snapshot};
use crate::velero::item::{Action, Isolation, Item, Nature};

/// This Service is the cluster's, even if the original is the namespace `default`.
const API_SERVER: &str = "kubernetes.default";

pub struct Copier {
    original: String,
    copy: String,
    /// False for a move, in which only the namespace's name changes.
    isolates: bool,
    /// Those of the cluster that was captured. They say which objects of a Helm release are cluster-scoped.
    types: Vec<ResourceType>,
    /// Finds the original's name in the address of one of its Services. It is the one group that matches.
    address: Regex,
    /// The original's Services, whose names make `db.shop` an address with nothing else around it.
    services: BTreeSet<String>,
    /// Finds words of that form. The groups are the two names.
    short_address: Regex,
    /// Finds it as the value of a flag or a variable, or in a list of such values.
    setting: Regex,
    /// Finds it in any text that plainly means the namespace.
    mention: Regex,
}

/// Why an object is changed or left out, as the report puts it.
type Why = &'static str;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    Change(Vec<Why>),
    LeaveOut(Why),
}

impl Copier {
    pub fn new(original: &str, copy: &str, isolates: bool, types: Vec<ResourceType>) -> Self {
        let pattern = |forms: &[&str]| {
            Regex::new(&forms.join("|").replace("NS", &regex::escape(original))).expect("a name is escaped")
        };
        let addresses = [r"(?:^|[^\w-])(NS)\.svc\b", r"\w\.(NS):\d", r#"(?://|@)[a-z0-9-]+\.(NS)(?:$|[/"'\s])"#];
        let others = [
            r"^(?:[\w.-]+,\s*)*NS(?:$|/|,)",
            r"^[a-z0-9*-]+\.NS$",
            r#"(?:(?i:namespaces?)["']?\s*(?:[:=/]|=~|\s)|\s-n[ =]|/ns/|system:serviceaccounts?:)\s*["']?NS(?:$|[^\w-])"#,
        ];
        Self {
            original: original.into(),
            copy: copy.into(),
            isolates,
            types,
            address: pattern(&addresses),
            services: BTreeSet::new(),
            short_address: pattern(&[r"([a-z0-9-]+)\.(NS)\b"]),
            setting: pattern(&[
                r#"(?:(?i:namespaces?)["']?\s*[:=]\s*|--[\w-]*namespaces?\s+|(?:^|\s)-n[\s=]+)["']?(?:[a-z0-9-]+,\s*)*(NS)\b"#,
            ]),
            mention: pattern(&[addresses, others].concat()),
        }
    }

    pub fn with_services(self, services: BTreeSet<String>) -> Self {
        Self { services, ..self }
    }

    /// Makes `object` the copy's, unless it is to be left out.
    pub fn prepare(&self, type_name: &str, object: &mut DynamicObject) -> Verdict {
        let mut changes = Vec::new();
        if helm::is_release(type_name, object) {
            match self.rewrite_release(type_name, object) {
                Verdict::Change(why) => changes.extend(why),
                Verdict::Keep => {}
                left_out => return left_out,
            }
        }
        if self.isolates {
            if let Some(why) = self.danger(type_name, object) {
                return Verdict::LeaveOut(why);
            }
            changes.extend(self.isolate_content(type_name, &mut object.data));
            changes.extend(self.isolate_metadata(type_name, &mut object.metadata));
        }
        changes.extend(self.map_subjects(type_name, &mut object.data));
        changes.extend(self.map_release_annotation(&mut object.metadata));
        if changes.is_empty() {
            return Verdict::Keep;
        }
        if self.isolates {
            metadata::forget_last_applied(&mut object.metadata);
        }
        Verdict::Change(changes)
    }

    /// Why the object cannot be in the copy in any form.
    fn danger(&self, type_name: &str, object: &DynamicObject) -> Option<Why> {
        let by_content = || if custom::is_custom(type_name) { self.custom_danger(type_name, object) } else { None };
        custom::danger_of_type(type_name).or_else(|| metadata::inventory_danger(&object.metadata)).or_else(by_content)
    }

    /// The item of a stored object, with the digest of the copy's form. Selectors still see the stored labels.
    pub fn item(&self, id: ObjectId, stored: DynamicObject, size: usize) -> Item {
        let is_copied = id.namespace() == Some(&self.original) || id.type_name == NAMESPACES;
        if !is_copied || is_part_of_snapshot(&id.type_name) {
            return Item::new(id, stored, size);
        }
        let mut copied = stored.clone();
        let (action, why) = match self.prepare(&id.type_name, &mut copied) {
            Verdict::Keep => return Item::new(id, stored, size),
            Verdict::LeaveOut(why) => (Action::LeftOut, vec![why]),
            Verdict::Change(why) if why.contains(&built_in::SCHEDULED) => (Action::Suspended, why),
            Verdict::Change(why) if copied.data == stored.data => (Action::Relabelled, why),
            Verdict::Change(why) => (Action::Changed, why),
        };
        let isolation = Isolation {
            action,
            why,
            patch: (action != Action::LeftOut).then(|| patch::for_velero(&id.type_name, &stored, &copied)).flatten(),
            is_dispensable: helm::is_release(&id.type_name, &stored),
        };
        let mut item = Item { labels: stored.metadata.labels.into(), ..Item::new(id, copied, size) };
        // What is not restored anyway needs no isolation, and no line in the report.
        if !matches!(item.nature, Nature::Generated | Nature::Spent) {
            item.isolation = Some(isolation.into());
            if action == Action::LeftOut {
                item.nature = Nature::Spent;
            }
        }
        item
    }

    /// The text with the copy in the place of the original, if it has a Service's address or sets a namespace to it.
    fn with_addresses_mapped(&self, text: &str) -> Option<String> {
        let addresses = self.address.captures_iter(text).filter_map(|found| found.iter().skip(1).flatten().next());
        let of_services = self.short_address.captures_iter(text).filter(|found| self.services.contains(&found[1]));
        let settings = self.setting.captures_iter(text).filter_map(|found| found.get(1));
        // Neither `shop-2` nor `db.shop.example.com` means the namespace.
        let is_whole = |name: &regex::Match| match text.as_bytes()[name.end()..] {
            [b'-', ..] => false,
            [b'.', next, ..] => !next.is_ascii_alphanumeric(),
            _ => true,
        };
        let words = of_services.filter_map(|found| found.get(2)).chain(settings).filter(is_whole);
        let names = addresses.chain(words).filter(|name| !text[..name.end()].ends_with(API_SERVER));
        let mut mapped = String::new();
        let mut end = 0;
        for name in names.sorted_by_key(regex::Match::start).dedup_by(|one, other| one.start() == other.start()) {
            mapped.extend([&text[end..name.start()], &self.copy]);
            end = name.end();
        }
        (end > 0).then(|| mapped + &text[end..])
    }

    fn is_mentioned_in(&self, text: &str) -> bool {
        text.split(API_SERVER).any(|part| self.mention.is_match(part))
    }

    /// Gives a value that is the original's name the copy's instead. True if it was.
    fn map_name(&self, value: Option<&mut Value>) -> bool {
        value.filter(|value| **value == self.original).map(|value| *value = self.copy.as_str().into()).is_some()
    }
}
