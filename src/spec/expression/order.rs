//! How two values compare. A text may be a number, a quantity, a version, a time or a duration, and none is guessed.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::LazyLock;
use std::time::Duration;

use itertools::Itertools;
use regex::Regex;
use serde_json::Value;

use crate::spec::{parse_duration, parse_time};

pub fn text(value: &Value) -> Cow<'_, str> {
    value.as_str().map_or_else(|| value.to_string().into(), Cow::from)
}

/// `True` is `true`, and `1Gi` is `1024Mi`. The texts `1.1` and `1.10` may be versions, and differ.
pub fn are_equal(left: &Value, right: &Value) -> bool {
    let is_both = |word: &str| [left, right].iter().all(|side| text(side).eq_ignore_ascii_case(word));
    let is_bare = |side: &Value| side.as_str().is_some_and(|text| text.parse::<f64>().is_ok());
    text(left) == text(right)
        || is_both("true")
        || is_both("false")
        || (!(is_bare(left) && is_bare(right)) && order(left, right) == Some(Ordering::Equal))
}

/// The order on which all readings agree. As numbers 1.9 is above 1.10, and as versions below, so they have none.
pub fn order(left: &Value, right: &Value) -> Option<Ordering> {
    let is_number = left.is_number() || right.is_number();
    let left = &*text(left);
    let right = &*text(right);
    let as_amounts = Amount::parse(left).zip(Amount::parse(right)).and_then(|(left, right)| left.order(right));
    if is_number {
        return as_amounts;
    }
    let as_versions = Version::parse(left).zip(Version::parse(right)).and_then(|(left, right)| left.order(&right));
    let as_times = order_as(left, right, |text| parse_time(text).ok());
    let as_durations =
        order_as(left, right, |text| if text == "0s" { Some(Duration::ZERO) } else { parse_duration(text).ok() });
    [as_amounts, as_versions, as_times, as_durations].into_iter().flatten().dedup().exactly_one().ok()
}

fn order_as<T: PartialOrd>(left: &str, right: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Ordering> {
    parse(left)?.partial_cmp(&parse(right)?)
}

/// A number or one of Kubernetes' quantities, exactly: `digits` times ten to the `power`.
#[derive(Clone, Copy)]
struct Amount {
    digits: i128,
    power: i32,
}

impl Amount {
    fn parse(text: &str) -> Option<Self> {
        static FORM: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^([+-]?[0-9]*)\.?([0-9]*)([eE][+-]?[0-9]{1,3}|[KMGTPE]i|[numkMGTPE]|)$")
                .expect("it is a regular expression")
        });
        let (_, [whole, fraction, unit]) = FORM.captures(text)?.extract();
        let position = |units: &[&str]| units.iter().position(|known| *known == unit);
        let binary = position(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]);
        let decimal = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]);
        let (factor, power) = match (binary, decimal) {
            (Some(steps), _) => (1 << (10 * steps), 0),
            (_, Some(steps)) => (1, 3 * steps as i32 - 9),
            _ => (1, unit[1..].parse().ok()?),
        };
        let digits = format!("{whole}{fraction}").parse::<i128>().ok()?.checked_mul(factor)?;
        Some(Self { digits, power: power - fraction.len() as i32 })
    }

    fn order(self, other: Self) -> Option<Ordering> {
        let least = self.power.min(other.power);
        let scaled = |amount: Self| amount.digits.checked_mul(10_i128.checked_pow(amount.power.abs_diff(least))?);
        Some(scaled(self)?.cmp(&scaled(other)?))
    }
}

struct Version<'a> {
    /// Without the zeros at the end, so that 1.2 is 1.2.0.
    numbers: Vec<u64>,
    suffix: &'a str,
}

impl<'a> Version<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let without_build = text.split('+').next()?;
        let (core, suffix) = without_build.split_once('-').unwrap_or((without_build, ""));
        if core != text && !core.contains(['v', '.']) {
            return None;
        }
        let numbers = core.strip_prefix('v').unwrap_or(core).split('.').map(|number| number.parse().ok());
        let mut numbers: Vec<u64> = numbers.collect::<Option<_>>()?;
        while numbers.pop_if(|last| *last == 0).is_some() {}
        Some(Self { numbers, suffix })
    }

    /// `-rc.1` comes before its release and `-gke.100` after it, so a suffix never decides.
    fn order(&self, other: &Self) -> Option<Ordering> {
        Some(self.numbers.cmp(&other.numbers)).filter(|order| order.is_ne() || self.suffix == other.suffix)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn quantities_versions_times_and_durations_are_ordered_as_what_they_are() {
        let ascending = [
            ("9Gi", "10Gi"),
            ("1G", "1Gi"),
            ("900Mi", "0.9Gi"),
            ("500m", "1"),
            ("999", "1e3"),
            ("-2", "-1"),
            ("9", "10"),
            ("0.25", "0.75"),
            ("9007199254740992", "9007199254740993"),
            ("1.9", "v1.10"),
            ("1.9.0", "1.10"),
            ("v1.9.3-gke.100", "v1.10.0+k3s1"),
            ("2027-01-01T12:00:00+05:00", "2027-01-01T08:00:00Z"),
            ("90s", "10m"),
        ];
        for (low, high) in ascending {
            let both_ways = [order(&json!(low), &json!(high)), order(&json!(high), &json!(low))];
            assert_eq!(both_ways, [Some(Ordering::Less), Some(Ordering::Greater)], "{low} < {high}");
        }
        assert_eq!(order(&json!(0.5), &json!("0.25")), Some(Ordering::Greater));
    }

    #[test]
    fn what_would_take_a_guess_has_no_order() {
        let pairs = [
            ("1.9", "1.10"),
            ("1.1", "1.10"),
            ("1.2.0-rc.1", "1.2.0"),
            ("Running", "Pending"),
            ("9GB", "10GB"),
            ("NaN", "1"),
            ("", "0"),
            ("5-abc", "7-def"),
            ("10Gi", "1.2.3"),
        ];
        for (left, right) in pairs {
            assert_eq!(order(&json!(left), &json!(right)), None, "{left} and {right}");
        }
        assert_eq!(order(&json!([2]), &json!("1")), None);
    }

    #[test]
    fn one_amount_in_two_spellings_is_equal() {
        assert!(are_equal(&json!("1Gi"), &json!("1024Mi")) && are_equal(&json!(1), &json!("1000m")));
        assert!(!are_equal(&json!("1.1"), &json!("1.10")) && !are_equal(&json!("007"), &json!("7")));
    }
}
