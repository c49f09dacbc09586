//! PersistentVolumes: parking, rebinding and letting go. Only the last can destroy data.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Database;
use crate::failure::{Reason, Result};
use crate::k8s::{self, Seen};

/// On a parked volume, so that its own policy is known even without the record.
const PARKED_FROM: &str = "stepback.dev/reclaim-policy";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// The index of the member that it is, or was, for.
    pub member: usize,
    pub name: String,
    pub uid: String,
    /// The reclaim policy to put back.
    pub policy: String,
    /// We made it and no member has run on it, so it goes whatever its policy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_spare: bool,
}

pub fn bytes_in(Quantity(text): &Quantity) -> Option<u64> {
    // A small m is a thousandth, and the API server writes 1.2Gi so.
    let (number, parts) = text.strip_suffix('m').map_or((text.as_str(), 1.0), |thousandths| (thousandths, 1000.0));
    let plain = number.parse::<f64>().map(|number| (number / parts).ceil() as u64);
    plain.or_else(|_| text.parse::<bytesize::ByteSize>().map(|size| size.0)).ok()
}

pub fn volume_name(claim: &PersistentVolumeClaim) -> Option<&String> {
    claim.spec.as_ref()?.volume_name.as_ref()
}

pub fn requested(claim: &PersistentVolumeClaim) -> Option<&Quantity> {
    claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage")
}

fn policy(volume: &PersistentVolume) -> Option<&String> {
    volume.spec.as_ref()?.persistent_volume_reclaim_policy.as_ref()
}

fn phase(volume: &PersistentVolume) -> &str {
    volume.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

impl Database {
    fn volumes(&self) -> Api<PersistentVolume> {
        self.cluster.global_api()
    }

    /// The volume that a claim is bound to, if it still exists.
    pub(super) async fn volume_of(&self, claim: &PersistentVolumeClaim, member: usize) -> Result<Option<Volume>> {
        let Some(name) = volume_name(claim) else { return Ok(None) };
        Ok(self.volumes().get_opt(name).await?.map(|found| {
            let policy =
                found.annotations().get(PARKED_FROM).or(policy(&found)).cloned().unwrap_or_else(|| "Retain".into());
            Volume { member, name: name.clone(), uid: k8s::uid_of(&found), policy, is_spare: false }
        }))
    }

    async fn find_volume(&self, volume: &Volume) -> Result<Option<PersistentVolume>> {
        Ok(self.volumes().get_opt(&volume.name).await?.filter(|found| k8s::uid_of(found) == volume.uid))
    }

    /// Fails unless the volume is there, and is not on its way out.
    pub(super) async fn require_volume(&self, volume: &Volume) -> Result<PersistentVolume> {
        let is_doomed = |found: &PersistentVolume| {
            let is_reclaimed = phase(found) == "Released" && policy(found).is_some_and(|policy| policy != "Retain");
            is_reclaimed || found.metadata.deletion_timestamp.is_some()
        };
        let found = self.find_volume(volume).await?.filter(|found| !is_doomed(found));
        found.ok_or_else(|| Reason::TargetChanged.failed(format!("the volume {} has been deleted", volume.name)))
    }

    async fn patch_volume(&self, volume: &Volume, parked_from: Option<&str>, spec: Value) -> Result<()> {
        let patch = json!({"metadata": {"uid": volume.uid, "annotations": {PARKED_FROM: parked_from}}, "spec": spec});
        k8s::merge_if_there(&self.volumes(), &volume.name, patch).await
    }

    /// Makes the volume outlive its claim.
    pub(super) async fn park(&self, volume: &Volume) -> Result<()> {
        match self.find_volume(volume).await? {
            Some(found) if policy(&found).is_some_and(|policy| policy != "Retain") => {
                self.patch_volume(volume, Some(&volume.policy), json!({"persistentVolumeReclaimPolicy": "Retain"}))
                    .await
            }
            _ => Ok(()),
        }
    }

    /// Puts the policy back on a volume that is in use. On any other, that would destroy it, so it stays parked.
    pub(super) async fn unpark(&self, volume: &Volume) -> Result<()> {
        let Some(found) = self.find_volume(volume).await? else { return Ok(()) };
        if self.live_claim(&found).await?.is_none_or(|claim| claim.metadata.deletion_timestamp.is_some()) {
            self.progress().note(format_args!("the volume {} has lost its claim, and stays on Retain", volume.name));
            return Ok(());
        }
        self.patch_volume(volume, None, json!({"persistentVolumeReclaimPolicy": volume.policy})).await
    }

    /// Hands a volume that is no longer needed to its own reclaim policy.
    pub(super) async fn let_go(&self, volume: &Volume) -> Result<()> {
        let Some(found) = self.find_volume(volume).await? else { return Ok(()) };
        if let Some(claim) = self.live_claim(&found).await? {
            self.progress().note(format_args!(
                "the volume {} is left, because the claim {} uses it",
                volume.name,
                claim.name_any()
            ));
            return Ok(());
        }
        let is_provisioned = found.annotations().contains_key("pv.kubernetes.io/provisioned-by");
        let policy = if volume.is_spare && is_provisioned { "Delete" } else { &volume.policy };
        if policy == "Retain" {
            self.progress().note(format_args!(
                "the volume {} is unused, and stays because its reclaim policy is Retain",
                volume.name
            ));
        }
        // A volume is reclaimed only once a claim that had it is gone, so one that was merely offered is given such a claim.
        let mut spec = json!({"persistentVolumeReclaimPolicy": policy});
        if phase(&found) != "Released" {
            spec["claimRef"] = self.no_claim(volume);
        }
        self.patch_volume(volume, None, spec).await
    }

    /// Takes back the first half of a [`Self::bind`], after which any new claim of that name could get the volume.
    pub(super) async fn withdraw_offer(&self, volume: &Volume) -> Result<()> {
        let Some(found) = self.find_volume(volume).await? else { return Ok(()) };
        if found.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()).is_some_and(|claim| claim.uid.is_none()) {
            let patch = json!({"metadata": {"resourceVersion": found.resource_version()}, "spec": {"claimRef": self.no_claim(volume)}});
            k8s::merge_if_there(&self.volumes(), &volume.name, patch).await?;
        }
        Ok(())
    }

    /// A reference that no claim will ever match.
    fn no_claim(&self, volume: &Volume) -> Value {
        json!({"namespace": self.namespace, "name": "stepback-released", "uid": volume.uid})
    }

    async fn live_claim(&self, volume: &PersistentVolume) -> Result<Option<PersistentVolumeClaim>> {
        let Some(reference) = volume.spec.as_ref().and_then(|spec| spec.claim_ref.clone()) else { return Ok(None) };
        let claims = self.cluster.api::<PersistentVolumeClaim>(&reference.namespace.unwrap_or_default());
        let claim = claims.get_opt(&reference.name.unwrap_or_default()).await?;
        Ok(claim.filter(|claim| claim.uid() == reference.uid))
    }

    /// Creates `claim` on a parked volume, and waits until the two are bound.
    ///
    /// Only the volume names the claim, and the claim is made after the volume is seen waiting for it. Any other way,
    /// the binder may leave them for its next round, 15 seconds later.
    pub(super) async fn bind(&self, volume: &Volume, mut claim: PersistentVolumeClaim) -> Result<()> {
        let (claims, name) = (self.api::<PersistentVolumeClaim>(), claim.name_any());
        let (found, existing) = (self.require_volume(volume).await?, claims.get_opt(&name).await?);
        if existing.is_none() {
            if let Some(other) = self.live_claim(&found).await? {
                let taken = format!("the volume {} is in use by the claim {}", volume.name, other.name_any());
                return Err(Reason::TargetChanged.failed(taken));
            }
            let wanted = json!({"namespace": self.namespace, "name": name, "uid": null, "resourceVersion": null});
            k8s::merge(
                &self.volumes(),
                &volume.name,
                json!({"metadata": {"uid": volume.uid}, "spec": {"claimRef": wanted}}),
            )
            .await?;
            k8s::until(self.progress(), &self.volumes(), &volume.name, |found| {
                Ok(match found.map_or("gone", phase) {
                    "Available" | "Bound" => Seen::Ready(()),
                    phase => Seen::Waiting(format!("the volume {} to be available ({phase})", volume.name)),
                })
            })
            .await?;
        }
        fit(&mut claim, found);
        k8s::create_own(&claims, &claim).await?;
        self.await_bound(&name, volume).await
    }

    pub(super) async fn await_bound(&self, claim: &str, volume: &Volume) -> Result<()> {
        k8s::until(self.progress(), &self.api::<PersistentVolumeClaim>(), claim, |found| {
            match found.filter(|found| found.metadata.deletion_timestamp.is_none()).map(volume_name) {
                None => Err(Reason::TargetChanged.failed(format!("the claim {claim} has been deleted"))),
                Some(Some(other)) if *other != volume.name => Err(Reason::TargetChanged
                    .failed(format!("the claim {claim} is bound to {other}, not to {}", volume.name))),
                Some(_) if found.is_some_and(k8s::is_bound) => Ok(Seen::Ready(())),
                Some(_) => Ok(Seen::Waiting(format!("the claim {claim} to be bound to {}", volume.name))),
            }
        })
        .await
    }
}

/// A claim that asks for more than the volume has, or for another class, would be given a new and empty one.
fn fit(claim: &mut PersistentVolumeClaim, volume: PersistentVolume) {
    let volume = volume.spec.unwrap_or_default();
    let capacity = volume.capacity.and_then(|mut capacity| capacity.remove("storage"));
    let too_small = capacity.filter(|capacity| bytes_in(capacity) < requested(claim).and_then(bytes_in));
    let spec = claim.spec.get_or_insert_default();
    spec.storage_class_name = Some(volume.storage_class_name.unwrap_or_default());
    if let Some(capacity) = too_small {
        spec.resources.get_or_insert_default().requests = Some([("storage".into(), capacity)].into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_quantity_is_read_as_kubernetes_means_it() {
        let forms = ["2Gi", "1536Mi", "3G", "500k", "1e9", "4096", "1288490188800m"];
        let bytes = [2 << 30, 1536 << 20, 3_000_000_000, 500_000, 1_000_000_000, 4096, 1_288_490_189];
        assert_eq!(forms.map(|text| bytes_in(&Quantity(text.into()))), bytes.map(Some));
    }
}
