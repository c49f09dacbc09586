//! A Restore's errors quote the API server's rejections, and so the values of the objects that were rejected.

use itertools::Itertools;
use serde_json::{Value, json};

use super::Recover;
use super::compare::Work;
use super::plan::{CheckedSet, PlannedStep};
use crate::failure::some_of;
use crate::k8s::{self, Values};

/// A message lists no more. Each costs a pass over the tarball.
const SHOWN: usize = 10;

impl Recover {
    /// The errors for a message, without those values.
    pub(super) async fn redacted(
        &self,
        set: &CheckedSet,
        step: &PlannedStep,
        work: &[Work],
        errors: &[String],
    ) -> String {
        let mut lines = Vec::new();
        for line in errors.iter().take(SHOWN) {
            lines.push(match self.objects_named_in(set, step, work, line).await {
                Some(objects) => Values::of(&objects).redact(line),
                None => k8s::redact_blindly(line),
            });
        }
        some_of(lines.into_iter().chain(errors.iter().skip(SHOWN).map(|_| String::new())))
    }

    /// As they are stored, as they are written and as they are live. `None` if the line names none, or one cannot be read.
    async fn objects_named_in(
        &self,
        set: &CheckedSet,
        step: &PlannedStep,
        work: &[Work],
        line: &str,
    ) -> Option<Vec<Value>> {
        let subject = line.strip_prefix("error restoring ")?.split_once(": ")?.0;
        let name = subject.rsplit('/').next()?;
        let items = work.iter().map(|(item, _)| item).filter(|item| item.id.own_name() == name);
        let items = Some(items.cloned().collect_vec()).filter(|items| !items.is_empty())?;
        let mut objects = Vec::new();
        for (item, stored) in step.group.load(&set.location.bucket, &items).await.ok()? {
            let live = k8s::get_if_served(&self.api_for(set, &item).ok()?, name).await.ok()?;
            objects.extend([json!(stored), json!(set.prepared(&item, stored)), json!(live)]);
        }
        Some(objects)
    }
}
