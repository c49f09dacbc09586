//! Sets whose files someone has changed, with a manifest to match.

use std::io::Write;

use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::lab::run::Run;
use crate::lab::shop::vrg;
use crate::lab::{Lab, text};

type Tarball = tar::Builder<GzEncoder<Vec<u8>>>;

struct Forger {
    lab: Lab,
    manifest: Value,
    /// As they were captured, by the pointer to their Backup in the manifest.
    tarballs: Vec<(&'static str, Vec<u8>)>,
}

const FOUNDATION: &str = "/foundation";
const GROUP: &str = "/groups/0";

fn add(tarball: &mut Tarball, path: &str, bytes: &[u8]) {
    let mut header = tar::Header::new_gnu();
    header.set_size(bytes.len() as u64);
    header.set_mode(0o644);
    // The crate would refuse to write `..` itself.
    tarball.append_pax_extensions([("path", path.as_bytes())]).unwrap();
    tarball.append_data(&mut header, "x", bytes).unwrap();
}

fn add_object(tarball: &mut Tarball, folder: &str, object: &Value) {
    add(tarball, &format!("resources/{folder}/{}.json", crate::lab::name(object)), object.to_string().as_bytes());
}

impl Forger {
    async fn new(name: &str) -> Self {
        let lab = Lab::with_shop(name).await;
        lab.run("capture", &vrg("{}")).cli().await.succeeded();
        let manifest = serde_json::from_slice(&lab.download("velero", &lab.manifests().await[0]).await).unwrap();
        let mut forger = Self { lab, manifest, tarballs: Vec::new() };
        for backup in [FOUNDATION, GROUP] {
            forger.tarballs.push((backup, forger.lab.download("velero", &forger.key(backup, ".tar.gz")).await));
        }
        forger
    }

    fn name(&self, backup: &str) -> &str {
        text(&self.manifest.pointer(backup).unwrap()["name"])
    }

    fn key(&self, backup: &str, ending: &str) -> String {
        let name = self.name(backup);
        format!("lab/backups/{name}/{}{ending}", if ending == ".tar.gz" { name } else { "" })
    }

    async fn replace(&mut self, backup: &str, ending: &str, bytes: Vec<u8>) {
        let key = self.key(backup, ending);
        let files = self.manifest.pointer_mut(backup).unwrap()["files"].as_array_mut().unwrap();
        let file = files.iter_mut().find(|file| text(&file["name"]).ends_with(ending)).unwrap();
        (file["size"], file["sha256"]) = (bytes.len().into(), hex::encode(Sha256::digest(&bytes)).into());
        self.lab.upload("velero", &key, bytes).await;
        self.lab.upload("velero", &self.lab.manifests().await[0], self.manifest.to_string().into()).await;
    }

    /// Stores the tarball as it was captured, with what `more` adds.
    async fn extend(&mut self, backup: &str, more: impl FnOnce(&mut Tarball)) {
        let mut tarball = Tarball::new(GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        let (_, original) = self.tarballs.iter().find(|(of, _)| *of == backup).unwrap();
        for entry in tar::Archive::new(GzDecoder::new(&original[..])).entries().unwrap() {
            let entry = entry.unwrap();
            let path = entry.path().unwrap().into_owned();
            tarball.append_data(&mut entry.header().clone(), &path, entry).unwrap();
        }
        more(&mut tarball);
        self.replace(backup, ".tar.gz", tarball.into_inner().unwrap().finish().unwrap()).await;
    }

    fn recover(&self, by: &str) -> Run {
        self.lab.run("recover", &vrg(&format!("restoreWith: {by}")))
    }
}

#[tokio::test]
async fn nothing_is_written_outside_the_namespace_and_the_scope_that_the_request_names() {
    let mut forger = Forger::new("forged").await;
    let (lab, namespace) = (forger.lab.clone(), forger.lab.namespace.clone());
    let other = lab.at(&format!("{namespace}-other"));
    other.create_namespace().await;
    let config_map = |name: &str, namespace: &str| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": namespace}});
    let class = |metadata| json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata, "provisioner": "none"});
    let (own, classes) = (format!("configmaps/namespaces/{namespace}"), "storageclasses.storage.k8s.io");

    forger.extend(GROUP, |it| add_object(it, &own, &config_map("forged", &other.namespace))).await;
    forger.recover("Auto").cli().await.refused("SetDamaged").says("does not hold that object");
    forger.extend(GROUP, |it| add_object(it, &format!("x/../{own}"), &config_map("forged", &namespace))).await;
    forger.recover("Auto").cli().await.refused("SetDamaged").says("no such path");
    let mut wider = config_map("forged", &namespace);
    wider["metadata"]["annotations"] = json!({"restore.velero.io/must-include-additional-items": "true"});
    forger.extend(GROUP, |it| add_object(it, &own, &wider)).await;
    forger.recover("Velero").cli().await.refused("SetDamaged").says("would write outside the namespace");
    forger.extend(GROUP, |_| {}).await;
    let foreign = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": format!("{namespace}-new")}});
    forger.extend(FOUNDATION, |it| add_object(it, "namespaces/cluster", &foreign)).await;
    forger.recover("Auto").cli().await.refused("SetDamaged").says("what no capture puts there");
    forger.extend(FOUNDATION, |_| {}).await;

    // Velero would carry out a Backup that is imported with no phase.
    let key = forger.key(FOUNDATION, "velero-backup.json");
    let mut backup: Value = serde_json::from_slice(&lab.download("velero", &key).await).unwrap();
    (backup["status"], backup["spec"]["includedNamespaces"]) = (json!({}), json!([other.namespace]));
    forger.replace(FOUNDATION, "velero-backup.json", backup.to_string().into()).await;
    lab.at("velero").remove("backups", forger.name(FOUNDATION)).await;

    forger
        .extend(GROUP, |tarball| {
            add_object(
                tarball,
                &format!("configmaps/namespaces/{}", other.namespace),
                &config_map("forged", &other.namespace),
            );
            add_object(tarball, &format!("{classes}/cluster"), &class(json!({"name": namespace})));
        })
        .await;
    for by in ["Auto", "Velero"] {
        lab.remove("configmaps", "settings").await;
        forger.recover(by).cli().await.succeeded().says("no step restores");
        assert_eq!(lab.colour().await, "red");
    }
    assert_eq!(lab.at("velero").get("backups", forger.name(FOUNDATION)).await["status"]["phase"], "Failed");

    // A manifest that calls a cluster-scoped type namespaced, and its object filed accordingly.
    let types = forger.manifest["types"].as_array_mut().unwrap();
    types.iter_mut().find(|of| of["plural"] == "storageclasses").unwrap()["namespaced"] = true.into();
    let disguised = class(json!({"name": namespace, "namespace": namespace}));
    forger.extend(GROUP, |it| add_object(it, &format!("{classes}/namespaces/{namespace}"), &disguised)).await;
    forger.recover("Velero").cli().await.refused("SetDamaged").says("does not fit its type");

    assert_eq!(
        (other.get("configmaps", "forged").await, lab.get("storageclasses", &namespace).await),
        (Value::Null, Value::Null)
    );
    lab.finish().await;
}

#[tokio::test]
async fn a_set_past_the_limits_is_refused_within_the_jobs_memory() {
    let mut forger = Forger::new("limits").await;
    let (folder, namespace) = (format!("configmaps/namespaces/{}", forger.lab.namespace), forger.lab.namespace.clone());
    let refused =
        async |forger: &Forger, limit| _ = forger.recover("Auto").cli().await.refused("SetDamaged").says(limit);

    forger.extend(GROUP, |it| add(it, &format!("resources/{folder}/huge.json"), &vec![b' '; 17 << 20])).await;
    refused(&forger, "limit of 16.0 MiB").await;
    let endless_name = |tarball: &mut Tarball| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::GNULongName);
        header.set_size(1 << 30);
        header.set_cksum();
        tarball.get_mut().write_all(&[header.as_bytes(), &[b'a'; 1 << 20][..]].concat()).unwrap();
    };
    forger.extend(GROUP, endless_name).await;
    refused(&forger, "a tar header is larger than the limit").await;
    let many = |tarball: &mut Tarball| {
        for number in 0..500_001 {
            let (mut header, json) =
                (tar::Header::new_gnu(), format!(r#"{{"metadata":{{"name":"{number}","namespace":"{namespace}"}}}}"#));
            header.set_size(json.len() as u64);
            tarball.append_data(&mut header, format!("resources/{folder}/{number}.json"), json.as_bytes()).unwrap();
        }
    };
    forger.extend(GROUP, many).await;
    refused(&forger, "limit of 500,000 objects").await;
    forger.lab.finish().await;
}
