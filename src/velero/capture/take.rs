//! Taking one Backup until it can be trusted.
//!
//! The attempt's number is recorded, and gives the Backup its name, so a run after a crash finds and adopts the Backup.
//! A rejected attempt is counted before anything else happens, and is deleted before the next is made.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams, ObjectMeta};
use serde_json::{Value, json};

use super::live::{Live, Selection};
use super::preview::is_in_every_namespace;
use super::volumes::{Lack, VolumeBackup};
use super::{Capture, Choices};
use crate::engine::Journal;
use crate::failure::{Class, Failure, Reason, Result, some_of};
use crate::k8s;
use crate::retry::Pauses;
use crate::spec::{CaptureGroup, Filter, Volumes};
use crate::velero::api::{BACKUP, End, MAX_SETBACKS, NOT_SERVED, admit_snapshots, apply_filter};
use crate::velero::archive::ObjectId;
use crate::velero::catalog::NAMESPACES;
use crate::velero::location::Location;
use crate::velero::manifest::StoredBackup;
use crate::velero::stored::{self, Reading};
use crate::velero::volume_data::VolumeData;

/// Velero has no "never". Left to its TTL, it would delete a set group by group, even the last good one.
const CENTURY: &str = "876000h";
/// What Velero says of a type that has gone from its discovery while a Backup runs.
const NOT_KNOWN: &str = "no matches for";
const SKIP_VOLUMES: &str = "stepback-skip-volumes";
/// Velero looks for new types every five minutes. After two such looks, waiting is not the cure.
const DISCOVERY_PATIENCE: Duration = Duration::from_secs(11 * 60);

pub enum Subject<'a> {
    Group {
        selection: Selection<'a>,
        /// Absent if an earlier group has copied all its volumes.
        volumes: Option<&'a Volumes>,
    },
    /// The PVCs that no group copies itself.
    Volumes {
        selection: Selection<'a>,
        planned: &'a VolumeBackup,
        settings: &'a Volumes,
        has_snapshots: bool,
        policy: Value,
    },
    /// Velero adds the definition of each custom type of which a Backup holds an object, and only those.
    Foundation { custom: Vec<String>, needed: BTreeSet<ObjectId>, samples: Vec<LabelSelector> },
}

/// A Backup that counts.
pub struct Accepted {
    pub backup: StoredBackup,
    /// The PVCs that a Backup of volumes has failed to copy.
    pub lacks: BTreeMap<String, Lack>,
    /// By PVC.
    pub file_bytes: BTreeMap<String, u64>,
}

enum Rejection {
    /// It holds no object of these types, although they have some.
    Undiscovered(String),
    Setback(Failure),
    Bad(Failure),
}

impl Capture {
    pub(super) async fn take(
        &self,
        journal: &Journal<Choices>,
        index: usize,
        group: &CaptureGroup,
        subject: &Subject<'_>,
    ) -> Result<()> {
        let choices = journal.choices();
        let (location, progress) = (self.location(&choices).await?, &self.velero.cluster.progress);
        let label =
            if matches!(subject, Subject::Volumes { .. }) { &format!("{}-volumes", group.name) } else { &group.name };
        let name_of = |attempt| self.application.attempt_name(label, &choices.nonce, index, attempt);
        let (started, mut setbacks) = (std::time::Instant::now(), 0);
        let mut pauses = Pauses::between(Duration::from_secs(1), Duration::from_secs(15));
        loop {
            let attempt = journal.choices().attempts.get(&index).copied().unwrap_or(0);
            if attempt > 0 {
                self.velero.delete_backup(location, &name_of(attempt - 1), &self.request).await?;
            }
            let rejection = match self.attempt(&choices, &name_of(attempt), group, subject).await? {
                Ok(accepted) => {
                    let now = self.velero.cluster.now().await?;
                    return journal.choose(|choices| choices.accept(index, accepted, now)).await;
                }
                Err(rejection) => rejection,
            };
            journal.choose(|choices| *choices.attempts.entry(index).or_default() += 1).await?;
            match rejection {
                Rejection::Undiscovered(types) if started.elapsed() < DISCOVERY_PATIENCE => {
                    progress.waiting(format_args!(
                        "Velero to discover {types}, which it does every 5 minutes and at its start"
                    ));
                    pauses.pause().await;
                }
                Rejection::Undiscovered(types) => {
                    let blind =
                        Reason::BackupIncomplete.failed(format!("Velero keeps leaving out every object of {types}"));
                    return Err(blind.hint("See Velero's log for discovery errors, or exclude the type."));
                }
                Rejection::Setback(failure) if setbacks < MAX_SETBACKS => {
                    tracing::warn!("{failure}; taking it again");
                    setbacks += 1;
                }
                Rejection::Setback(failure) | Rejection::Bad(failure) => return Err(failure),
            }
        }
    }

    async fn attempt(
        &self,
        choices: &Choices,
        name: &str,
        group: &CaptureGroup,
        subject: &Subject<'_>,
    ) -> Result<Result<Accepted, Rejection>> {
        let (velero, location) = (&self.velero, self.location(choices).await?);
        let before = self.start(location, name, subject).await?;

        let logs = format!("See `velero -n {} backup logs {name}`.", velero.namespace);
        let failed = |how: String| Reason::BackupFailed.failed(format!("the Backup {name} is {how}")).hint(&logs);
        let end = velero.await_end(&BACKUP, name).await?;
        if matches!(subject, Subject::Volumes { .. }) {
            k8s::delete_own(&velero.cluster.api::<ConfigMap>(&velero.namespace), name, &self.request).await?;
        }
        let is_partial = match end {
            End::Completed => false,
            End::Lost(how) => return Ok(Err(Rejection::Setback(failed(how)))),
            End::Failed(how) => return Ok(Err(Rejection::Bad(failed(how)))),
            End::PartiallyFailed => {
                let errors = stored::backup_errors(&location.bucket, name).await?;
                let partial = failed(format!("PartiallyFailed: {}", some_of(errors.lines().map(k8s::redact_blindly))));
                // Some type, which need not be the application's, has been removed since we listed them.
                if errors.all_show(&[NOT_SERVED, NOT_KNOWN]) {
                    return Ok(Err(Rejection::Setback(partial)));
                }
                if !group.allow_partial {
                    let hint = format!("{logs} To accept this, set allowPartial: true on the group.");
                    return Ok(Err(Rejection::Bad(partial.hint(hint))));
                }
                velero.cluster.progress.note(partial);
                true
            }
        };

        let backup = velero.api(&BACKUP).get(name).await?;
        if !matches!(backup.data["status"]["phase"].as_str(), Some("Completed" | "PartiallyFailed")) {
            return Ok(Err(Rejection::Setback(failed("being run again by Velero".into()))));
        }
        let Reading { files, names: held, data, .. } =
            match stored::inspect(&location.bucket, &backup, &choices.types, &velero.cluster.progress).await {
                Err(failure) if failure.reason == Reason::SetDamaged => {
                    return Ok(Err(Rejection::Bad(
                        failure.context(format!("the Backup {name} is not usable")).hint(&logs),
                    )));
                }
                inspected => inspected?,
            };
        let objects = held.iter().counts_by(|id| id.type_name.clone()).into_iter().collect();
        let standard_objects = held.iter().filter(|id| is_in_every_namespace(id)).count();
        let stored =
            StoredBackup { group: group.name.clone(), name: name.to_owned(), objects, standard_objects, files };
        let lacks = match subject {
            Subject::Volumes { planned, .. } => planned.lacks(&self.application.namespace, &data, &held),
            _ => BTreeMap::new(),
        };
        let stored = Accepted { backup: stored, lacks: self.still_bound(lacks).await?, file_bytes: data.file_bytes() };
        self.note_lacks(&stored.lacks);

        if let Subject::Group { .. } = subject
            && let Some(claims) = self.uncopied(choices, group, &data).await?
        {
            let empty =
                Reason::BackupIncomplete.failed(format!("the Backup {name} lacks the data of the claims {claims}"));
            if !group.allow_partial {
                let hint = "Files need a running pod, and snapshots a driver or plugin that Velero can use. \
                            To accept this, set allowPartial: true on the group.";
                return Ok(Err(Rejection::Bad(empty.hint(hint))));
            }
            velero.cluster.progress.note(empty);
        }
        let missing = match subject {
            Subject::Foundation { needed, .. } => needed.difference(&held).cloned().collect(),
            Subject::Group { selection, .. } | Subject::Volumes { selection, .. } => {
                let absent = before.objects.iter().filter(|(id, _)| !held.contains(id)).collect();
                selection.survivors(&velero.cluster, absent).await?
            }
        };
        if missing.is_empty() {
            return Ok(Ok(stored));
        }
        let incomplete =
            Reason::BackupIncomplete.failed(format!("the Backup {name} lacks {}", some_of(&missing))).hint(&logs);
        let unseen =
            missing.iter().map(|id| &id.type_name).dedup().filter(|of| !stored.backup.objects.contains_key(*of));
        Ok(match (subject, some_of(unseen)) {
            // A sample may have gone meanwhile. The step's next try takes every object.
            (Subject::Foundation { samples, .. }, _) if !samples.is_empty() => {
                Err(Rejection::Bad(incomplete.class(Class::Temporary)))
            }
            (Subject::Foundation { .. }, _) => Err(Rejection::Bad(incomplete.hint(
                "A definition is taken only while its type has an object, and only if it is not excluded from backups. \
                 Capture again with a new request id.",
            ))),
            _ if is_partial => {
                velero.cluster.progress.note(incomplete);
                Ok(stored)
            }
            (_, types) if types.is_empty() => Err(Rejection::Setback(incomplete)),
            (_, types) => Err(Rejection::Undiscovered(types)),
        })
    }

    /// The bound claims that the group was to copy, and has not. Velero passes over one that it cannot, with no error.
    async fn uncopied(&self, choices: &Choices, group: &CaptureGroup, data: &VolumeData) -> Result<Option<String>> {
        let asked = choices.preview.copied.iter().filter(|(_, by)| **by == group.name);
        let lacked = asked.filter_map(|(claim, _)| Some((claim.clone(), data.lack_of(claim)?))).collect();
        Ok(Some(some_of(self.still_bound(lacked).await?.values())).filter(|claims| !claims.is_empty()))
    }

    /// A PVC that has no volume has no data to lose.
    async fn still_bound<T>(&self, mut by_pvc: BTreeMap<String, T>) -> Result<BTreeMap<String, T>> {
        if !by_pvc.is_empty() {
            let pvcs = self.velero.cluster.api::<PersistentVolumeClaim>(&self.application.namespace);
            let pvcs = pvcs.list(&ListParams::default()).await?;
            by_pvc.retain(|name, _| pvcs.iter().any(|pvc| pvc.name_any() == *name && k8s::is_bound(pvc)));
        }
        Ok(by_pvc)
    }

    /// Creates the Backup unless an earlier run has, and gives what was live when it was created.
    async fn start(&self, location: &Location, name: &str, subject: &Subject<'_>) -> Result<Live> {
        let (cluster, backups) = (&self.velero.cluster, self.velero.api(&BACKUP));
        if let Some(own_pod) = cluster.own_pod.as_ref().filter(|pod| pod.namespace() == self.application.namespace) {
            own_pod.hide_from_velero().await?;
        }
        let list = async {
            match subject {
                Subject::Group { selection, .. } | Subject::Volumes { selection, .. } => selection.list(cluster).await,
                Subject::Foundation { custom, .. } => {
                    Ok(Live { types: [custom, &[NAMESPACES.to_owned()][..]].concat(), ..Live::default() })
                }
            }
        };
        let (mut live, ()) = tokio::try_join!(list, self.velero.require_available(&location.name))?;
        if live.types.is_empty() {
            return Err(Reason::UnknownType.failed("the group's types are no longer served"));
        }
        let mut backup = self.backup(name, location, &live.types, subject);
        match subject {
            // Pods' annotations have Velero copy their volumes in every Backup that holds them, unless a policy says not to.
            Subject::Group { volumes: None, .. } => {
                let shared = ObjectMeta {
                    name: Some(SKIP_VOLUMES.into()),
                    labels: Some([(k8s::EXCLUDE_FROM_BACKUP.into(), "true".into())].into()),
                    ..ObjectMeta::default()
                };
                self.attach_policy(&mut backup, shared, &json!([{"conditions": {}, "action": {"type": "skip"}}]))
                    .await?;
            }
            Subject::Volumes { policy, .. } => {
                self.attach_policy(&mut backup, k8s::own_metadata(name, &self.request), policy).await?;
            }
            _ => {}
        }
        let backup = k8s::create_own(&backups, &backup).await?;
        // For a Backup that we adopt, the list is later than its start.
        let created = backup.creation_timestamp().map(|time| time.0).unwrap_or_default();
        live.objects.retain(|_, object| object.created <= created);
        Ok(live)
    }

    fn backup(&self, name: &str, location: &Location, types: &[String], subject: &Subject) -> DynamicObject {
        let mut spec = json!({
            "includedNamespaces": [self.application.namespace],
            "includedResources": types,
            "includeClusterResources": true,
            "storageLocation": location.name,
            "ttl": CENTURY,
            "snapshotVolumes": false,
            "defaultVolumesToFsBackup": false,
        });
        match subject {
            Subject::Foundation { samples, .. } => {
                apply_filter(
                    &mut spec,
                    &Filter { selectors: samples.clone(), cluster_scoped: true, ..Filter::default() },
                );
            }
            Subject::Group { selection, volumes } => {
                apply_filter(&mut spec, selection.filter);
                volumes.iter().for_each(|volumes| apply_volumes(&mut spec, volumes));
                if volumes.is_some_and(Volumes::asks_for_snapshots) {
                    admit_snapshots(&mut spec);
                }
            }
            Subject::Volumes { selection, settings, has_snapshots, .. } => {
                apply_filter(&mut spec, selection.filter);
                apply_volumes(&mut spec, settings);
                if *has_snapshots {
                    admit_snapshots(&mut spec);
                }
            }
        }
        BACKUP.object(k8s::own_metadata(name, &self.request), json!({"spec": spec}))
    }

    async fn attach_policy(&self, backup: &mut DynamicObject, metadata: ObjectMeta, rules: &Value) -> Result<()> {
        backup.data["spec"]["resourcePolicy"] = json!({"kind": "configmap", "name": metadata.name});
        let policy = json!({"version": "v1", "volumePolicies": rules});
        let data = Some([("policy.yaml".into(), policy.to_string())].into());
        let config_map = ConfigMap { metadata, data, ..ConfigMap::default() };
        k8s::create_or_get(&self.velero.cluster.api(&self.velero.namespace), &config_map).await.map(drop)
    }
}

/// Every setting is spelt out, because Velero's server may have defaults of its own.
fn apply_volumes(spec: &mut Value, volumes: &Volumes) {
    spec["snapshotVolumes"] = volumes.asks_for_snapshots().into();
    spec["snapshotMoveData"] = (volumes.snapshot_move_data == Some(true)).into();
    spec["volumeSnapshotLocations"] = json!(volumes.volume_snapshot_locations);
    spec["defaultVolumesToFsBackup"] = volumes.asks_for_files().into();
}
