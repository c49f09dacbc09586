//! What every command has: its options, its way to be stopped, and on demand a cluster.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::sync::OnceCell;

use super::announce::Announcing;
use super::metrics::Subject;
use super::options::{Options, invalid};
use crate::engine::{Ending, Operation, Progress, Request, Runner, Stop, Store, Supervisor, Unrecorded};
use crate::failure::{Failure, Reason, Result};
use crate::k8s::{self, Cluster, LeaseLock, OwnPod, RecordStore};
use crate::names;
use crate::s3::{Bucket, Endpoint, Settings};
use crate::velero::{self, Velero};

/// For steps whose document sets no timeout. It is Velero's own limit for one operation on an item.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(4 * 3600);

pub struct Session {
    pub options: Options,
    pub progress: Progress,
    /// For the report, once it is known.
    pub request_id: RefCell<Option<String>>,
    /// For the metrics, of an operation that acts or verifies.
    pub subject: RefCell<Option<Subject>>,
    stop: Stop,
    cluster: OnceCell<Cluster>,
    bucket: OnceCell<Bucket>,
}

/// Where a request's id may come from, if the options give none.
pub enum DefaultId<'a> {
    Document(&'a str),
    Job,
    /// A recreated Job has a new UID, and must not make a new recovery.
    NotInAPod,
}

impl Session {
    pub fn new(stop: Stop, options: Options) -> Self {
        let request_id = options.request_id.clone().into();
        Self {
            options,
            progress: Progress::default(),
            request_id,
            subject: RefCell::default(),
            stop,
            cluster: OnceCell::new(),
            bucket: OnceCell::new(),
        }
    }

    /// Runs a read under the same retries, deadline and signals as a step.
    pub async fn patiently<T>(&self, what: &str, read: impl AsyncFn() -> Result<T>) -> Result<T> {
        self.supervisor(STEP_TIMEOUT).run(what, read).await
    }

    fn supervisor(&self, timeout: Duration) -> Supervisor {
        Supervisor { progress: self.progress.clone(), stop: self.stop.clone(), timeout }
    }

    pub async fn cluster(&self) -> Result<&Cluster> {
        let connect = async || {
            let client = k8s::connect().await?;
            let own_pod = self.patiently("connecting", async || OwnPod::find(&client).await).await?;
            Ok(Cluster { client, own_pod, progress: self.progress.clone() })
        };
        self.cluster.get_or_try_init(connect).await
    }

    /// The one that `--repository` names, if it is set.
    pub async fn named_bucket(&self) -> Result<Option<&Bucket>> {
        let Some(address) = &self.options.repository else { return Ok(None) };
        let open = async || Bucket::open(address.clone(), Endpoint::from_env(), Settings::default()).await;
        self.bucket.get_or_try_init(|| self.patiently("finding the bucket", open)).await.map(Some)
    }

    pub fn own_pod(&self) -> Option<&OwnPod> {
        self.cluster.get()?.own_pod.as_ref()
    }

    /// `named` is the document's.
    pub async fn namespace(&self, named: Option<&String>) -> Result<String> {
        match named.or(self.options.namespace.as_ref()) {
            Some(namespace) => Ok(namespace.clone()),
            None => Ok(self.cluster().await?.client.default_namespace().to_owned()),
        }
    }

    pub async fn velero(&self) -> Result<Velero> {
        let cluster = self.cluster().await?;
        let mut namespace = self.options.velero_namespace.clone();
        if let (None, Some((home, name))) =
            (&namespace, self.options.ramen_configmap.as_ref().and_then(|it| it.split_once('/')))
        {
            namespace = self
                .patiently("reading Ramen's ConfigMap", async || velero::velero_namespace(cluster, home, name).await)
                .await?;
        }
        let namespace = namespace.unwrap_or_else(|| "velero".into());
        Ok(Velero { cluster: cluster.clone(), namespace, location: self.options.storage_location.clone() })
    }

    pub async fn settle_request_id(&self, default: DefaultId<'_>) -> Result<String> {
        let own_pod = self.cluster().await?.own_pod.as_ref();
        let id = match (&self.options.request_id, default, own_pod.map(OwnPod::job)) {
            (Some(id), ..) => id.clone(),
            (_, DefaultId::Document(name), _) => name.to_owned(),
            (_, DefaultId::Job, Some(Some(job))) => job.uid.clone(),
            // A pod that we may not read is refused by the check of rights, with all else that is missing.
            (_, _, Some(_)) if !self.options.dry_run && own_pod.and_then(OwnPod::lacking_right).is_none() => {
                let needed = "is needed here, or the next pod could not tell that it is the same request";
                return Err(
                    invalid("request_id", needed).hint("Set one that stays the same when this pod is made again.")
                );
            }
            _ => format!("{}-{}", Timestamp::now().strftime("%Y%m%d-%H%M%S"), &names::random()[..4]),
        };
        self.request_id.replace(Some(id.clone()));
        Ok(id)
    }

    /// Runs an operation whose record and Lease live in `home`.
    pub async fn run(
        &self,
        operation: &impl Operation,
        request: Request,
        home: &str,
        step_timeout: Duration,
    ) -> Result<Ending> {
        let cluster = self.cluster().await?;
        tracing::info!("{} of {}, request '{}'", request.operation, request.target, request.id);
        let (store, lock) = (RecordStore::new(cluster, home, &request), LeaseLock::new(cluster, home, &request));
        let ending = self.runner(request, store, lock, step_timeout).run(operation).await;
        Ok(match ending.failure {
            Some(Failure { reason: Reason::NotFound, ref message, .. })
                if *message == format!("namespaces \"{home}\" not found") =>
            {
                let hint = "Check the namespace's name. Velero's is set by --velero-namespace or --ramen-configmap.";
                Reason::NotFound.refused(format!("the namespace {home} does not exist")).hint(hint).into()
            }
            _ => ending,
        })
    }

    /// Runs an operation that only reads.
    pub async fn run_unrecorded(&self, operation: &impl Operation) -> Ending {
        self.runner(Request::default(), Unrecorded, Unrecorded, STEP_TIMEOUT).run(operation).await
    }

    fn runner<L>(&self, request: Request, store: impl Store + 'static, lock: L, step_timeout: Duration) -> Runner<L> {
        let store = Rc::new(Announcing::new(store, self.own_pod().cloned()));
        Runner { request, store, lock, supervisor: self.supervisor(step_timeout), dry_run: self.options.dry_run }
    }
}
