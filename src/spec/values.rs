//! Flags, durations and times, as documents and options spell them.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

/// Takes `yes` and `no` too, as kubectl does.
pub fn parse_flag(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("'{text}' must be true or false")),
    }
}

/// A positive duration in Go's syntax.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = text.parse::<kube::core::Duration>().ok().filter(|duration| !duration.is_negative());
    let positive = parsed.map(Duration::from).filter(|duration| !duration.is_zero());
    positive.ok_or_else(|| format!("'{text}' is not a duration such as 90s, 30m or 1h30m"))
}

/// A time without an offset is refused: guessing its zone could pick a backup from after the damage.
pub fn parse_time(text: &str) -> Result<Timestamp, String> {
    text.parse().map_err(|_| format!("'{text}' is not a time with a zone, such as 2027-01-31T09:30:00Z"))
}
