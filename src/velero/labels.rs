//! Labels and selectors. Velero cannot pick objects by name, so a selector is the only way to leave some out.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

/// A sorted list, which is a tenth of the size of a map. A set may hold 50,000 objects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Labels(Box<[(String, String)]>);

impl From<Option<BTreeMap<String, String>>> for Labels {
    fn from(labels: Option<BTreeMap<String, String>>) -> Self {
        Self(labels.into_iter().flatten().collect())
    }
}

impl Labels {
    pub fn get(&self, key: &str) -> Option<&String> {
        self.0.iter().find(|(has, _)| has == key).map(|(_, value)| value)
    }

    pub fn to_map(&self) -> BTreeMap<String, String> {
        self.0.iter().cloned().collect()
    }

    pub fn matches(&self, selector: &LabelSelector) -> bool {
        let has_all = selector.match_labels.iter().flatten().all(|(key, value)| self.get(key) == Some(value));
        has_all && selector.match_expressions.iter().flatten().all(|requirement| self.meets(requirement))
    }

    /// No selector at all selects everything.
    pub fn matches_any(&self, selectors: &[LabelSelector]) -> bool {
        selectors.is_empty() || selectors.iter().any(|selector| self.matches(selector))
    }

    fn meets(&self, requirement: &LabelSelectorRequirement) -> bool {
        let value = self.get(&requirement.key);
        let is_listed = value.is_some_and(|value| requirement.values.iter().flatten().contains(value));
        match requirement.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            _ => value.is_none(),
        }
    }

    /// Something that these labels meet and `other` does not. `None` if they are the same.
    fn difference_from(&self, other: &Self) -> Option<LabelSelectorRequirement> {
        let requirement = |key: &String, operator: &str, values| LabelSelectorRequirement {
            key: key.clone(),
            operator: operator.into(),
            values,
        };
        let lacked = other
            .0
            .iter()
            .find(|(key, _)| self.get(key).is_none())
            .map(|(key, _)| requirement(key, "DoesNotExist", None));
        let own = || self.0.iter().find(|(key, value)| other.get(key) != Some(value));
        lacked.or_else(|| own().map(|(key, value)| requirement(key, "In", Some(vec![value.clone()]))))
    }

    /// Narrows one of `selectors` that matches these labels, until it matches none of `unwanted`.
    pub fn narrowed(&self, selectors: &[LabelSelector], unwanted: &[&Self]) -> Option<LabelSelector> {
        let mut selector = selectors.iter().find(|selector| self.matches(selector)).cloned().unwrap_or_default();
        for other in unwanted {
            if other.matches(&selector) {
                selector.match_expressions.get_or_insert_default().push(self.difference_from(other)?);
            }
        }
        Some(selector)
    }
}

/// As the API server takes it in a query.
pub fn query(selector: &LabelSelector) -> String {
    kube::core::Selector::try_from(selector.clone()).map(|selector| selector.to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn labels() -> impl Strategy<Value = Labels> {
        prop::collection::btree_map("[a-c]", "[xy]", 0..4).prop_map(|labels| Some(labels).into())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_narrowed_selector_takes_the_wanted_and_none_of_the_rest(wanted in labels(), rest in prop::collection::vec(labels(), 0..8)) {
            match wanted.narrowed(&[], &rest.iter().collect_vec()) {
                Some(selector) => prop_assert!(wanted.matches(&selector) && !rest.iter().any(|other| other.matches(&selector))),
                None => prop_assert!(rest.contains(&wanted)),
            }
        }
    }
}
