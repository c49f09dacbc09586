//! Ordered Velero backups: capture a set, verify it, recover from it.

mod api;
mod archive;
mod capture;
mod catalog;
mod delete;
mod gates;
mod hooks;
mod item;
mod labels;
mod lifecycle;
mod location;
mod manifest;
mod ramen;
mod recover;
mod release;
mod sets;
mod stored;
mod verify;
mod volume_data;

pub use self::capture::Capture;
pub use self::delete::Delete;
pub use self::hooks::active_hooks;
pub use self::manifest::Manifest;
pub use self::ramen::velero_namespace;
pub use self::recover::Recover;
pub use self::release::Release;
pub use self::sets::{SetChoice, Sets};
pub use self::verify::Verify;
use crate::engine::Request;
use crate::failure::Result;
use crate::k8s::{Cluster, Right, rights_of};
use crate::names;

/// The objects that one VolumeReplicationGroup protects.
#[derive(Clone, Debug)]
pub struct Application {
    pub namespace: String,
    pub name: String,
}

impl Application {
    pub fn target(&self) -> String {
        format!("VolumeReplicationGroup {}/{}", self.namespace, self.name)
    }

    /// The name of a Backup or Restore. `nonce` is random for each request, so no two ever share a name.
    fn attempt_name(&self, group: &str, nonce: &str, step: usize, attempt: u32) -> String {
        let suffix = names::fingerprint(&[nonce, &step.to_string(), &attempt.to_string()]);
        names::label(&[&self.namespace, &self.name, group], &suffix[..8])
    }
}

/// One installation of Velero, and the storage location to use.
#[derive(Clone)]
pub struct Velero {
    pub cluster: Cluster,
    pub namespace: String,
    /// Velero's default location if absent.
    pub location: Option<String>,
}

impl Velero {
    /// Those of the operation's role and of every writer in Velero's namespace, and `more`.
    async fn require_rights(&self, role: &'static str, more: Vec<Right>) -> Result<()> {
        let here = ["records", "location", role].into_iter().flat_map(|role| rights_of(role, Some(&self.namespace)));
        self.cluster.require_rights(here.chain(more).collect()).await
    }

    pub async fn sets(&self, application: &Application) -> Result<Sets> {
        Ok(Sets::new(self.find_location().await?.bucket, application))
    }
}

fn request(operation: &str, id: String, application: &Application, asked: &impl serde::Serialize) -> Request {
    Request { operation: operation.into(), id, target: application.target(), meaning: Request::meaning_of(asked) }
}
