//! Names for objects and keys, made from text that users chose.

use itertools::Itertools;
use sha2::{Digest, Sha256};

/// The longest label value, and so the longest name that is safe everywhere.
pub const MAX_LENGTH: usize = 63;

/// Twelve hex digits that tell this list of parts from every other, whatever the parts contain.
pub fn fingerprint(parts: &[&str]) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    hex::encode(&hash.finalize()[..6])
}

pub fn random() -> String {
    let mut bytes = [0; 8];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    hex::encode(bytes)
}

/// A DNS label that shows as much of `parts` as fits before `suffix`, which alone keeps it unique.
pub fn label(parts: &[&str], suffix: &str) -> String {
    let words = parts.iter().flat_map(|part| part.split(|c: char| !c.is_ascii_alphanumeric()));
    let mut shown = words.filter(|word| !word.is_empty()).join("-").to_ascii_lowercase();
    shown.truncate(MAX_LENGTH - suffix.len() - 1);
    format!("{}-{suffix}", shown.trim_end_matches('-')).trim_start_matches('-').to_owned()
}

/// A DNS label for exactly these parts.
pub fn unique_label(parts: &[&str]) -> String {
    label(parts, &fingerprint(parts))
}

pub fn is_dns_label(text: &str) -> bool {
    text.len() <= MAX_LENGTH && !text.contains('.') && is_object_name(text)
}

pub fn is_object_name(text: &str) -> bool {
    let is_part = |part: &str| {
        let allowed = part.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        allowed && !part.is_empty() && !part.starts_with('-') && !part.ends_with('-')
    };
    text.len() <= 253 && text.split('.').all(is_part)
}

/// The candidate that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates.into_iter().min_by_key(|candidate| strsim::osa_distance(&word, &candidate.to_lowercase()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn parts_that_join_to_the_same_text_get_different_labels() {
        assert_ne!(unique_label(&["a-b", "c"]), unique_label(&["a", "b-c"]));
        assert_eq!(label(&["myApp", "vrg1", "Config Maps"], "1f"), "myapp-vrg1-config-maps-1f");
    }

    #[test]
    fn fingerprints_never_change_because_records_are_found_by_them() {
        assert_eq!(fingerprint(&["etcd", "nightly"]), "3cf34c18f84f");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_text_gives_a_valid_label(a in ".{0,80}", b in ".{0,80}") {
            prop_assert!(is_dns_label(&unique_label(&[&a, &b])));
        }
    }
}
