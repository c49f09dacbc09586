//! One run per target, by a Lease.
//!
//! No clocks are compared. A waiter takes the Lease over when it has itself seen no renewal for [`DURATION`], or when
//! the API shows that the holder's pod has ended. A holder stops acting [`CERTAIN_FOR`] after it sent its last renewal.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Preconditions};
use kube::{Api, ResourceExt};
use tokio::time::{sleep, timeout};

use super::{
    Cluster, OwnPod, Seen, has_ended, is_status, mark_on, own_metadata, post_params, request_mark, uid_of, until,
};
use crate::engine::{Lock, Progress, Request};
use crate::failure::{Failure, Reason, Result};
use crate::names;
use crate::retry::patiently;

const DURATION: Duration = Duration::from_secs(15);
const CERTAIN_FOR: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(3);

pub struct LeaseLock {
    cluster: Cluster,
    api: Api<Lease>,
    name: String,
    request: Request,
    /// `namespace/pod/uid/run`, or outside a pod only the run.
    identity: String,
    held: RefCell<Option<Lease>>,
    renewed: Cell<Option<Instant>>,
}

impl LeaseLock {
    pub fn new(cluster: &Cluster, namespace: &str, request: &Request) -> Self {
        let identity =
            cluster.own_pod.iter().map(OwnPod::identity).chain([names::random()]).collect::<Vec<_>>().join("/");
        Self {
            cluster: cluster.clone(),
            api: cluster.api(namespace),
            name: names::unique_label(&["stepback", &request.target]),
            request: request.clone(),
            identity,
            held: RefCell::default(),
            renewed: Cell::default(),
        }
    }

    /// Writes our name over the Lease as it was `seen`. False if it has changed since.
    async fn write(&self, seen: Option<&Lease>) -> Result<bool> {
        let spec = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        let mut lease = Lease { metadata: own_metadata(&self.name, &self.request), spec: Some(spec) };
        let sent = Instant::now();
        let written = match seen {
            None => self.api.create(&post_params(), &lease).await,
            Some(seen) => {
                // With the UID, an update of a deleted Lease fails. Without, it would create one.
                (lease.metadata.uid, lease.metadata.resource_version) = (seen.uid(), seen.resource_version());
                self.api.replace(&self.name, &post_params(), &lease).await
            }
        };
        match written {
            Ok(lease) => {
                self.held.replace(Some(lease));
                self.renewed.set(Some(sent));
                Ok(true)
            }
            Err(error) if is_status(&error, 409) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    async fn renew(&self) -> Result<()> {
        let mut seen = self.held.borrow().clone();
        while !self.write(seen.as_ref()).await? {
            // A renewal whose answer was lost has changed the Lease too.
            seen = self.api.get_opt(&self.name).await?.filter(|lease| holder(lease) == self.identity);
            if seen.is_none() {
                return Err(
                    Reason::LeaseLost.interrupted(format!("another run has taken over {}", self.request.target))
                );
            }
        }
        Ok(())
    }

    /// Waits on another run's Lease. True if that run is gone, false if the Lease has changed.
    async fn is_abandoned(&self, lease: &Lease) -> Result<bool> {
        let id = lease.annotations().get("stepback.dev/request-id").cloned().unwrap_or_default();
        let waiting = format!("the Lease {}, which request '{id}' holds as {}", self.name, holder(lease));
        let changed = until(&self.cluster.progress, &self.api, &self.name, |now| {
            let same = now.is_some_and(|now| now.resource_version() == lease.resource_version());
            Ok(if same { Seen::Waiting(waiting.clone()) } else { Seen::Ready(false) })
        });
        tokio::select! {
            changed = changed => changed,
            // Without the right to see the holder's pod, only the time is left.
            Some(()) = self.pod_ends(holder(lease)) => Ok(true),
            () = sleep(DURATION) => Ok(true),
        }
    }

    async fn pod_ends(&self, holder: &str) -> Option<()> {
        let [namespace, name, uid, _] = holder.split('/').collect::<Vec<_>>().try_into().ok()?;
        let (unheard, pods) = (Progress::default(), self.cluster.api::<Pod>(namespace));
        let ended = until(&unheard, &pods, name, |pod| {
            let is_over = pod.filter(|pod| uid_of(*pod) == uid).is_none_or(has_ended);
            Ok(if is_over { Seen::Ready(()) } else { Seen::Waiting(String::new()) })
        });
        ended.await.ok()
    }
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

impl Lock for LeaseLock {
    async fn acquire(&self) -> Result<()> {
        loop {
            let seen = self.api.get_opt(&self.name).await?;
            let is_free = match &seen {
                Some(lease) if holder(lease) != self.identity => self.is_abandoned(lease).await?,
                _ => true,
            };
            if is_free && self.write(seen.as_ref()).await? {
                return Ok(());
            }
        }
    }

    async fn is_left_over(&self) -> Result<bool> {
        let found = self.api.get_metadata_opt(&self.name).await?;
        Ok(found.is_some_and(|found| mark_on(&found) == Some(&request_mark(&self.request))))
    }

    async fn keep(&self) -> Failure {
        let renew = async || {
            let stalled = Reason::ApiUnavailable.temporary("the API server did not answer");
            timeout(DURATION - CERTAIN_FOR, self.renew()).await.unwrap_or(Err(stalled))
        };
        loop {
            sleep(RENEW_EVERY).await;
            if let Err(failure) = patiently(renew, |cause| tracing::warn!("renewing the Lease: {cause}")).await {
                self.held.take();
                let lost = Reason::LeaseLost.interrupted(failure.context("this run has lost its Lease"));
                return lost.hint("Start the same request again, and it goes on where it was.");
            }
        }
    }

    fn is_certain(&self) -> bool {
        self.renewed.get().is_some_and(|sent| sent.elapsed() < CERTAIN_FOR)
    }

    async fn release(&self) -> Result<()> {
        let mut seen = self.held.borrow().clone();
        while let Some(lease) = seen {
            let unchanged = Preconditions { uid: lease.uid(), resource_version: lease.resource_version() };
            seen = match self.api.delete(&self.name, &DeleteParams::default().preconditions(unchanged)).await {
                Err(error) if is_status(&error, 409) => {
                    self.api.get_opt(&self.name).await?.filter(|lease| holder(lease) == self.identity)
                }
                Err(error) if !is_status(&error, 404) => return Err(error.into()),
                _ => None,
            };
        }
        Ok(())
    }
}
