//! The one clock that all runs share.

use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::Cluster;
use crate::failure::{Reason, Result};

impl Cluster {
    /// The API server's time, to the millisecond. Backups are ordered and chosen by it, and a node's may be far off.
    ///
    /// The server tells only the second, so our own clock stands for as far as it agrees with that.
    pub async fn now(&self) -> Result<Timestamp> {
        let request = http::Request::get("/version").body(Vec::new().into());
        let sent = std::time::Instant::now();
        let answer = self.client.send(request.map_err(|error| Reason::Internal.failed(error))?).await?;
        let theirs = answer.headers().get("date").and_then(|date| DateTimeParser::new().parse_timestamp(date).ok());
        let mut now = Timestamp::now();
        if let Some(theirs) = theirs {
            now = now.clamp(theirs, theirs + SignedDuration::from_secs(1) + sent.elapsed());
        }
        Ok(Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now))
    }
}
