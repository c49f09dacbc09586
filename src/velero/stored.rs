//! Velero's files in the bucket, each read once as a stream.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::{self, Read};
use std::sync::Arc;

use futures::future::try_join_all;
use itertools::Itertools;
use kube::api::DynamicObject;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::api::DATA_UPLOADS;
use super::archive::{self, ObjectId};
use super::item::Item;
use super::manifest::{StoredBackup, StoredFile};
use super::volume_data::VolumeData;
use crate::engine::{Meter, Progress};
use crate::failure::{Failure, Reason, Result, some_of};
use crate::k8s::{ResourceType, mark_on};
use crate::s3::{Bucket, Object};
use crate::unpacking::Limited;

const TARBALL: &str = ".tar.gz";
const METADATA: &str = "velero-backup.json";
/// Of a list or a results file, unpacked.
const MAX_JSON_BYTES: u64 = 64 << 20;

/// How much of a Backup to look into. Every byte is hashed at each depth.
#[derive(Clone)]
pub enum Depth {
    Bytes,
    /// Every file is unpacked, too.
    Names,
    /// Every object is read, too.
    Items(MakeItem),
}

/// Says what is kept of an object of this size.
pub type MakeItem = Arc<dyn Fn(ObjectId, DynamicObject, usize) -> Item + Send + Sync>;

/// What was found in a Backup's files, as far as the depth goes.
#[derive(Default)]
pub struct Reading {
    pub files: Vec<StoredFile>,
    /// The very version of it that was read.
    pub tarball: Option<Object>,
    pub names: BTreeSet<ObjectId>,
    pub items: Vec<Item>,
    pub resource_list: Option<ResourceList>,
    pub data: VolumeData,
}

impl Reading {
    fn take_in(&mut self, role: &str, source: &mut dyn Read, depth: &Depth) -> io::Result<()> {
        match (role, depth) {
            (_, Depth::Bytes) => {}
            (TARBALL, Depth::Names) => archive::walk(source, |id, _| {
                self.names.insert(id);
                Ok(())
            })?,
            (TARBALL, Depth::Items(make)) => archive::walk(source, |id, body| {
                body.parse(&id).map(|(object, size)| self.items.push(make(id, object, size)))
            })?,
            ("-resource-list.json.gz", Depth::Names) => self.resource_list = Some(unpack_json(source)?),
            ("-podvolumebackups.json.gz", _) => {
                self.data.pod_volumes = unpack_json::<Option<_>>(source)?.unwrap_or_default()
            }
            ("-volumeinfo.json.gz", _) => self.data.volumes = unpack_json::<Option<_>>(source)?.unwrap_or_default(),
            // Some stores keep the framing of an upload as if it were data.
            _ if role.ends_with(".gz") => _ = io::copy(&mut archive::gunzip(source), &mut io::sink())?,
            _ => {}
        }
        Ok(())
    }

    fn join(mut self, mut other: Self) -> Self {
        self.files.append(&mut other.files);
        self.names.append(&mut other.names);
        self.items.append(&mut other.items);
        self.data.pod_volumes.append(&mut other.data.pod_volumes);
        self.data.volumes.append(&mut other.data.volumes);
        Self {
            tarball: self.tarball.or(other.tarball),
            resource_list: self.resource_list.or(other.resource_list),
            ..self
        }
    }
}

/// From `group/version/Kind` to names.
#[derive(Default, Deserialize)]
pub struct ResourceList(BTreeMap<String, Vec<String>>);

/// The errors of a Backup or Restore.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Errors {
    velero: Vec<String>,
    cluster: Vec<String>,
    namespaces: BTreeMap<String, Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Results {
    errors: Errors,
}

impl Errors {
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.velero.iter().chain(&self.cluster).chain(self.namespaces.values().flatten()).map(|line| line.trim())
    }

    /// Whether there are errors, and each has one of these signs.
    pub fn all_show(&self, signs: &[&str]) -> bool {
        self.lines().next().is_some() && self.lines().all(|line| signs.iter().any(|sign| line.contains(sign)))
    }
}

impl ResourceList {
    /// Each object, with what a Restore did to it: `created`, `updated`, `skipped` or `failed`.
    pub fn objects(&self, types: &[ResourceType]) -> impl Iterator<Item = (ObjectId, &str)> {
        self.0.iter().flat_map(move |(key, names)| {
            let (group, kind) = match key.split('/').collect_vec()[..] {
                [group, _, kind] => (group, kind),
                [.., kind] => ("", kind),
                [] => ("", ""),
            };
            let known = types.iter().find(|known| known.group == group && known.kind == kind);
            let type_name = known.map_or(key.clone(), ResourceType::name);
            names.iter().map(move |name| {
                let (name, action) =
                    name.strip_suffix(')').and_then(|name| name.rsplit_once('(')).unwrap_or((name, ""));
                (ObjectId::new(&type_name, None, name), action)
            })
        })
    }
}

fn folder(backup: &str) -> String {
    format!("backups/{backup}/")
}

/// The Backup as Velero stored it, which is all that another cluster ever learns of it.
pub async fn metadata(bucket: &Bucket, backup: &str) -> Result<Option<DynamicObject>> {
    bucket.get_json(&format!("{}{METADATA}", folder(backup))).await
}

/// Whether the bucket has the repository in which Velero keeps the files of a namespace's volumes.
pub async fn has_file_repository(bucket: &Bucket, namespace: &str) -> Result<bool> {
    let [kopia, restic] = [format!("kopia/{namespace}/kopia.repository"), format!("restic/{namespace}/config")];
    // They are listed, because a read would send the location's customer key, which Velero does not use for them.
    Ok(!bucket.list(&kopia).await?.is_empty() || !bucket.list(&restic).await?.is_empty())
}

pub async fn backup_errors(bucket: &Bucket, name: &str) -> Result<Errors> {
    errors_in(bucket, &format!("backups/{name}/{name}-results.gz")).await
}

pub async fn restore_errors(bucket: &Bucket, name: &str) -> Result<Errors> {
    errors_in(bucket, &format!("restores/{name}/restore-{name}-results.gz")).await
}

async fn errors_in(bucket: &Bucket, path: &str) -> Result<Errors> {
    Ok(gzipped_json::<Results>(bucket, path).await?.unwrap_or_default().errors)
}

pub async fn backup_list(bucket: &Bucket, name: &str) -> Result<Option<ResourceList>> {
    gzipped_json(bucket, &format!("backups/{name}/{name}-resource-list.json.gz")).await
}

pub async fn restore_list(bucket: &Bucket, name: &str) -> Result<Option<ResourceList>> {
    gzipped_json(bucket, &format!("restores/{name}/restore-{name}-resource-list.json.gz")).await
}

/// Velero's word on how a Restore has filled each volume.
pub async fn restored_volumes(bucket: &Bucket, name: &str) -> Result<Vec<serde_json::Value>> {
    let volumes = gzipped_json::<Option<_>>(bucket, &format!("restores/{name}/{name}-volumeinfo.json.gz")).await?;
    Ok(volumes.flatten().unwrap_or_default())
}

async fn gzipped_json<T: DeserializeOwned + Send + 'static>(bucket: &Bucket, path: &str) -> Result<Option<T>> {
    let Some(object) = bucket.head(path).await? else { return Ok(None) };
    let parsed = bucket.download(&object).read(&Meter::default(), |source| unpack_json(source)).await?;
    parsed.map(Some).map_err(|error| damaged(format!("{} cannot be read: {error}", bucket.url(path))))
}

fn unpack_json<T: DeserializeOwned>(source: &mut dyn Read) -> io::Result<T> {
    Ok(serde_json::from_reader(io::BufReader::new(Limited::new(archive::gunzip(source), "it", MAX_JSON_BYTES)))?)
}

/// The files of a Backup, found by listing, as Velero's sync finds them.
async fn list(bucket: &Bucket, backup: &str) -> Result<Vec<Object>> {
    bucket.list(&folder(backup)).await
}

async fn read(bucket: &Bucket, backup: &str, files: &[Object], depth: Depth, meter: &Meter) -> Result<Reading> {
    let read_file = async |file: &Object| {
        let name = file.path.strip_prefix(&folder(backup)).unwrap_or(&file.path).to_owned();
        let role = name.strip_prefix(backup).unwrap_or(&name).to_owned();
        let object = file.clone();
        let depth = depth.clone();
        let consume = move |source: &mut dyn io::BufRead| {
            let (mut source, size) = (Hashed { source, hash: Sha256::new() }, object.size);
            let mut reading = Reading { tarball: (role == TARBALL).then_some(object), ..Reading::default() };
            reading.take_in(&role, &mut source, &depth)?;
            reading.files.push(StoredFile { name, size, sha256: source.finish()? });
            Ok(reading)
        };
        let read = bucket.download(file).read(meter, consume).await?;
        read.map_err(|error| damaged(format!("{} cannot be unpacked: {error}", bucket.url(&file.path))))
    };
    Ok(try_join_all(files.iter().map(read_file)).await?.into_iter().fold(Reading::default(), Reading::join))
}

/// Sends the wanted objects of a tarball that has been checked, in its order, for as long as they are taken.
pub async fn send_objects(
    bucket: &Bucket,
    tarball: &Object,
    mut wanted: HashSet<ObjectId>,
    to: tokio::sync::mpsc::Sender<(ObjectId, DynamicObject)>,
) -> Result<()> {
    let send = move |source: &mut dyn io::BufRead| {
        let walked = archive::walk(source, |id, body| {
            let is_over = wanted.remove(&id)
                && (to.blocking_send((id.clone(), body.parse(&id)?.0)).is_err() || wanted.is_empty());
            if is_over { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
        });
        walked.or_else(|error| if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) })
    };
    let sent = bucket.download(tarball).read(&Meter::default(), send).await?;
    sent.map_err(|error| damaged(format!("{} cannot be unpacked: {error}", bucket.url(&tarball.path))))
}

/// The files that a manifest names, each of which must be there at its size. Others beside them do no harm.
pub async fn find(bucket: &Bucket, backup: &StoredBackup) -> Result<Vec<Object>> {
    let listed = list(bucket, &backup.name).await?;
    let find = |file: &StoredFile| {
        let path = format!("{}{}", folder(&backup.name), file.name);
        match listed.iter().find(|object| object.path == path) {
            Some(object) if object.size == file.size => Ok(object.clone()),
            Some(object) => Err(damaged(format!("{} has {} bytes, not {}", bucket.url(&path), object.size, file.size))),
            None => Err(damaged(format!("{} is not in the bucket", bucket.url(&path)))),
        }
    };
    backup.files.iter().map(find).collect()
}

/// Reads a committed Backup, and fails unless every byte is what the manifest says.
pub async fn reread(bucket: &Bucket, backup: &StoredBackup, depth: Depth, meter: &Meter) -> Result<Reading> {
    let reading = read(bucket, &backup.name, &find(bucket, backup).await?, depth, meter).await?;
    match backup.files.iter().find(|file| !reading.files.contains(file)) {
        Some(file) => {
            let url = bucket.url(&format!("{}{}", folder(&backup.name), file.name));
            Err(damaged(format!("{url} does not have the SHA-256 that it had when it was captured")))
        }
        None => Ok(reading),
    }
}

/// Reads a Backup that has just ended, and fails unless another cluster could restore from it.
pub async fn inspect(
    bucket: &Bucket,
    backup: &DynamicObject,
    types: &[ResourceType],
    progress: &Progress,
) -> Result<Reading> {
    let name = backup.metadata.name.as_deref().unwrap_or_default();
    let url = bucket.url(&folder(name));
    let (files, stored) = tokio::try_join!(list(bucket, name), metadata(bucket, name))?;
    let stored = stored.filter(|_| files.iter().any(|file| file.path.ends_with(METADATA)));
    let stored = stored.ok_or_else(|| damaged(format!("{url} has no {METADATA}")))?;
    let (phase, stored_phase) = (&backup.data["status"]["phase"], &stored.data["status"]["phase"]);
    if stored_phase != phase {
        return Err(damaged(format!(
            "it is {phase} in the cluster but {stored_phase} in {url}, so its last upload failed"
        )));
    }
    if mark_on(&stored) != mark_on(backup) {
        return Err(damaged(format!("the files in {url} are another Backup's")));
    }

    let meter = progress.transfer(format_args!("verifying {url}"), files.iter().map(|file| file.size).sum());
    let reading = read(bucket, name, &files, Depth::Names, &meter).await?;
    let held =
        reading.tarball.as_ref().map(|_| &reading.names).ok_or_else(|| damaged(format!("{url} has no tarball")))?;
    let list = reading.resource_list.as_ref().ok_or_else(|| damaged(format!("{url} has no resource list")))?;
    let listed: BTreeSet<ObjectId> = list.objects(types).map(|(id, _)| id).collect();
    // Velero lists an object before it writes it, so after an error the list may name more.
    let unwritten = listed.difference(held).filter(|_| phase == "Completed");
    // Once it has moved a snapshot, it adds the record of that to the tarball, and leaves the list as it was.
    let unlisted = held.difference(&listed).filter(|id| id.type_name != DATA_UPLOADS);
    match some_of(unlisted.chain(unwritten)) {
        odd if odd.is_empty() => Ok(reading),
        odd => Err(damaged(format!("the tarball and the resource list in {url} disagree on {odd}"))),
    }
}

fn damaged(message: String) -> Failure {
    Reason::SetDamaged.failed(message)
}

struct Hashed<R> {
    source: R,
    hash: Sha256,
}

impl<R: io::BufRead> Hashed<R> {
    /// Of all that has been read, and of the rest.
    fn finish(mut self) -> io::Result<String> {
        while let chunk @ [_, ..] = self.source.fill_buf()? {
            self.hash.update(chunk);
            let count = chunk.len();
            self.source.consume(count);
        }
        Ok(hex::encode(self.hash.finalize()))
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}
