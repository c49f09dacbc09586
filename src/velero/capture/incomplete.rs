//! A set that lacks volume data is committed, since the rest is worth having. Its capture fails all the same.

use std::collections::BTreeMap;

use super::volumes::Lack;
use super::{Capture, Choices};
use crate::failure::{Reason, Result, some_of};
use crate::history::VolumeContents;

impl Choices {
    /// The PVCs that cannot be copied, and those that a Backup has failed to copy.
    fn all_lacks(&self) -> impl Iterator<Item = (&String, &Lack)> {
        let failed = self.lacks.iter().filter(|(index, _)| self.taken.contains_key(index)).flat_map(|(_, lacks)| lacks);
        self.preview.volumes.uncopied.iter().chain(failed)
    }

    pub(super) fn pvcs(&self) -> BTreeMap<String, VolumeContents> {
        let mut pvcs = self.preview.volumes.contents.clone();
        for (name, _) in self.all_lacks() {
            pvcs.entry(name.clone()).and_modify(|contents| contents.has_data = false);
        }
        pvcs
    }
}

impl Capture {
    /// The PVCs whose data is not in the set, or is not going to be, without the document's consent. With the causes.
    pub(super) fn incomplete<'a>(&self, choices: &'a Choices) -> BTreeMap<&'a str, &'a str> {
        let is_allowed = |group: &str| {
            self.protection.allow_empty_volumes || self.groups.iter().any(|it| it.name == group && it.allow_partial)
        };
        let lacks = choices.all_lacks().filter(|(_, lack)| !is_allowed(&lack.group));
        lacks.map(|(pvc, lack)| (pvc.as_str(), lack.why.as_str())).collect()
    }

    /// For the dry run, and for the user who has given consent.
    pub(super) fn note_lacks<'a>(&self, lacks: impl IntoIterator<Item = (&'a String, &'a Lack)>) {
        for (pvc, lack) in lacks {
            self.velero.cluster.progress.note(format_args!("the data of the PVC {pvc} cannot be copied: {}", lack.why));
        }
    }

    pub(super) fn check_volumes(&self, choices: &Choices) -> Result<()> {
        let lacks = some_of(self.incomplete(choices).into_iter().map(|(pvc, why)| format!("{pvc} ({why})")));
        if lacks.is_empty() {
            return Ok(());
        }
        let id = &self.request.id;
        let incomplete = format!("the set '{id}' is committed as incomplete, without the data of the PVCs {lacks}");
        Err(Reason::BackupIncomplete.failed(incomplete).hint(
            "Give Velero a way to copy them: CSI snapshots, or its node agent and a running pod. Then capture with a \
             new request id. To do without one volume's data, list it in its pod's annotation \
             backup.velero.io/backup-volumes-excludes; to do without all, set allowEmptyVolumes: true.",
        ).for_good())
    }
}
