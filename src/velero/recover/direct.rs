//! Writing plain objects from the verified tarball, many at once, as Velero would have written them one by one.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use kube::api::{DynamicObject, ObjectMeta};
use kube::{Api, ResourceExt};
use serde::de::IgnoredAny;
use serde_json::json;

use super::Recover;
use super::compare::{State, Work};
use super::plan::{CheckedSet, Group, PlannedStep};
use super::restore::Shortfall;
use crate::failure::{Class, Failure, Reason, Result};
use crate::k8s;
use crate::retry::Pauses;
use crate::s3::Bucket;
use crate::spec::ExistingPolicy;
use crate::velero::archive::ObjectId;
use crate::velero::catalog::JOBS;
use crate::velero::item::{self, Item};
use crate::velero::stored;

pub const BACKUP_LABEL: &str = "velero.io/backup-name";
const WRITES_AT_ONCE: usize = 32;
/// Of the objects that are being written. Each is in memory several times over.
const BYTES_AT_ONCE: usize = 8 << 20;
/// Small types are read in one pass over the tarball and held. A type past this size is streamed by itself.
const BATCH_BYTES: usize = 4 << 20;
/// For one object, before the whole step is left to the runner's retries.
const RETRIES: u32 = 8;

fn at_once<'a>(items: impl Iterator<Item = &'a Rc<Item>>) -> usize {
    let largest = items.map(|item| item.size).max().unwrap_or(0);
    (BYTES_AT_ONCE / (largest + 1)).clamp(1, WRITES_AT_ONCE)
}

/// Whether we have created it, and were stopped before we could name its fields' managers.
pub fn lacks_its_managers(stored: &Item, live: &ObjectMeta) -> bool {
    let managers = || live.managed_fields.iter().flatten().filter(|entry| entry.subresource.is_none());
    stored.is_applied
        && live.labels.as_ref().is_some_and(|labels| labels.contains_key(BACKUP_LABEL))
        && managers().map(|entry| entry.manager.as_deref()).dedup().eq([Some(k8s::MANAGER)])
}

impl Group {
    /// Gives `consume` the stored form of `items`, in the tarball's order.
    async fn stream<T>(
        &self,
        bucket: &Bucket,
        items: &[Rc<Item>],
        consume: impl AsyncFnOnce(stream::LocalBoxStream<'_, (Rc<Item>, DynamicObject)>) -> Result<T>,
    ) -> Result<T> {
        let tarball = self
            .tarball
            .as_ref()
            .ok_or_else(|| Reason::SetDamaged.failed(format!("the Backup {} has no tarball", self.backup)))?;
        let by_id: HashMap<&ObjectId, &Rc<Item>> = items.iter().map(|item| (&item.id, item)).collect();
        let (sender, mut receiver) = tokio::sync::mpsc::channel(at_once(items.iter()));
        let objects = stream::poll_fn(move |context| receiver.poll_recv(context))
            .map(|(id, object)| (by_id[&id].clone(), object));
        let wanted = items.iter().map(|item| item.id.clone()).collect();
        Ok(tokio::try_join!(stored::send_objects(bucket, tarball, wanted, sender), consume(objects.boxed_local()))?.1)
    }

    pub async fn load(&self, bucket: &Bucket, items: &[Rc<Item>]) -> Result<Vec<(Rc<Item>, DynamicObject)>> {
        self.stream(bucket, items, async |objects| Ok(objects.collect().await)).await
    }
}

/// Writes the objects of one type.
struct Writer<'a> {
    client: &'a kube::Client,
    api: Api<DynamicObject>,
    set: &'a CheckedSet,
    step: &'a PlannedStep,
    restore_name: &'a str,
}

impl Recover {
    pub(super) async fn restore_directly(
        &self,
        set: &CheckedSet,
        step: &PlannedStep,
        restore_name: &str,
        work: &[Work],
        shortfall: &mut Shortfall,
    ) -> Result<()> {
        let (bucket, cluster) = (&set.location.bucket, &self.velero.cluster);
        let size = |work: &[Work]| work.iter().map(|(item, _)| item.size).sum::<usize>();
        let items = |work: &[&[Work]]| work.iter().copied().flatten().map(|(item, _)| item.clone()).collect_vec();
        let mut types = work.chunk_by(|(one, _), (other, _)| one.id.type_name == other.id.type_name).peekable();
        while let Some(first) = types.next() {
            let mut total = size(first);
            let fits = |next: &&[Work]| {
                total += size(next);
                total <= BATCH_BYTES
            };
            let batch = [first].into_iter().chain(types.peeking_take_while(fits)).collect_vec();
            let mut held = if batch.len() > 1 { step.group.load(bucket, &items(&batch)).await? } else { Vec::new() };
            for work in &batch {
                let type_name = &work[0].0.id.type_name;
                cluster.progress.doing(format_args!("writing {} {type_name}", work.len()));
                let writer =
                    Writer { client: &cluster.client, api: self.api_for(set, &work[0].0)?, set, step, restore_name };
                if batch.len() > 1 {
                    let objects = held.extract_if(.., |(item, _)| item.id.type_name == *type_name).collect_vec();
                    writer.write_all(stream::iter(objects), work, shortfall).await?;
                } else {
                    step.group
                        .stream(bucket, &items(&batch), async |objects| {
                            writer.write_all(objects, work, shortfall).await
                        })
                        .await?;
                }
            }
        }
        Ok(())
    }
}

impl Writer<'_> {
    /// A rejection concerns one object. An outage ends the type, and a lack of rights ends everything.
    async fn write_all(
        &self,
        objects: impl Stream<Item = (Rc<Item>, DynamicObject)>,
        work: &[Work],
        shortfall: &mut Shortfall,
    ) -> Result<()> {
        let different: HashSet<&ObjectId> =
            work.iter().filter(|(_, state)| *state == State::Different).map(|(item, _)| &item.id).collect();
        let unwritten = RefCell::new(work.iter().map(|(item, state)| (&item.id, *state)).collect::<HashMap<_, _>>());
        let shortfall = RefCell::new(shortfall);
        let write = async |(item, object): (Rc<Item>, DynamicObject)| {
            let object = self.set.prepared(&item, object);
            let written = self.write_patiently(&item, &object, different.contains(&item.id)).await;
            match written.map_err(|failure| failure.context(&item.id)) {
                Ok(is_written) => {
                    unwritten.borrow_mut().remove(&item.id);
                    shortfall.borrow_mut().passed_over.extend((!is_written).then_some(item));
                }
                Err(failure) if failure.reason == Reason::ApiRejected => {
                    let rejected = Failure { reason: Reason::RestoreFailed, ..failure };
                    shortfall.borrow_mut().causes.push(rejected.hint("See to what rejects them."));
                }
                Err(failure) => return Err(failure),
            }
            Ok(())
        };
        let outage =
            objects.map(Ok).try_for_each_concurrent(at_once(work.iter().map(|(item, _)| item)), write).await.err();
        if let Some(failure) = outage.clone().filter(|failure| failure.class != Class::Temporary) {
            return Err(failure);
        }
        let shortfall = shortfall.into_inner();
        shortfall.unwritten.extend(unwritten.into_inner().into_values());
        shortfall.causes.extend(outage);
        Ok(())
    }

    /// False if something else has created it meanwhile, and it is left as it is.
    async fn write_patiently(&self, item: &Item, stored: &DynamicObject, exists: bool) -> Result<bool> {
        let (mut pauses, mut retries) =
            (Pauses::between(Duration::from_millis(50), Duration::from_secs(2)), 0..RETRIES);
        loop {
            let written = if exists {
                self.update(&item.id, stored).await.map(|()| true)
            } else {
                self.create(item, stored).await
            };
            // A new type takes a moment to be served, and an object that has just gone is created by the next try.
            let written = written.map_err(|failure| {
                if failure.reason == Reason::NotFound { failure.class(Class::Temporary) } else { failure }
            });
            match written {
                Err(failure) if failure.class == Class::Temporary && retries.next().is_some() => pauses.pause().await,
                written => return written,
            }
        }
    }

    fn marks(&self) -> [(String, String); 2] {
        [
            (BACKUP_LABEL.into(), self.step.group.backup.clone()),
            ("velero.io/restore-name".into(), self.restore_name.into()),
        ]
    }

    async fn create(&self, item: &Item, stored: &DynamicObject) -> Result<bool> {
        let id = &item.id;
        let DynamicObject {
            types,
            metadata: ObjectMeta { name, labels, annotations, finalizers, managed_fields, .. },
            mut data,
        } = stored.clone();
        data.as_object_mut().map(|fields| fields.remove("status"));
        if id.type_name == JOBS {
            item::forget_job_uid(&mut data);
        }
        let mut object = DynamicObject {
            types,
            metadata: ObjectMeta { name, labels, annotations, finalizers, ..ObjectMeta::default() },
            data,
        };
        object.labels_mut().extend(self.marks());
        // `Api::create` would parse the answer, which is a third of our work.
        let request = kube::core::Request::new(self.api.resource_url())
            .create(&k8s::post_params(), serde_json::to_vec(&object).map_err(kube::Error::SerdeError)?);
        match self.client.request::<IgnoredAny>(request.map_err(kube::Error::BuildRequest)?).await {
            // Made since we looked, or by a try whose answer was lost. A quota's counter also answers 409.
            Err(kube::Error::Api(status)) if status.reason == "AlreadyExists" => {
                let live = self.api.get_metadata(id.own_name()).await?;
                let updates = self.step.existing == Some(ExistingPolicy::Update);
                if updates {
                    self.update(id, stored).await?;
                }
                if !lacks_its_managers(item, &live.metadata) {
                    return Ok(updates || live.labels().get(BACKUP_LABEL) == Some(&self.step.group.backup));
                }
            }
            created => _ = created?,
        }
        // Whoever applies it on the server side would otherwise meet us as the owner of its fields.
        if item.is_applied {
            k8s::merge(&self.api, id.own_name(), json!({"metadata": {"managedFields": managed_fields}})).await?;
        }
        Ok(true)
    }

    async fn update(&self, id: &ObjectId, stored: &DynamicObject) -> Result<()> {
        let live = self.api.get(id.own_name()).await?;
        let version = live.resource_version();
        let mut patch =
            item::merge_patch(&item::content(&id.type_name, live), &item::content(&id.type_name, stored.clone()));
        patch["metadata"]["resourceVersion"] = json!(version);
        self.marks().into_iter().for_each(|(key, value)| patch["metadata"]["labels"][key] = value.into());
        k8s::merge(&self.api, id.own_name(), patch).await.map(drop)
    }
}
