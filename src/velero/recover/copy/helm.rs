//! Helm's release records. `helm uninstall` deletes what a record lists, wherever that is, and runs its hooks.

use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use itertools::Itertools;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::{Copier, Verdict, Why};
use crate::unpacking::Limited;
use crate::yaml;

const REWRITTEN: Why = "this Helm release record lists the original's objects";
const UNREADABLE: Why = "this Helm release record cannot be read, and may list the original's objects";
const ELSEWHERE: Why = "this Helm release is installed in another namespace";

/// Of a record, unpacked. Packed, it has at most 1 MiB.
const MAX_RELEASE_BYTES: u64 = 32 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Helm finds its records by this label, with either driver.
pub fn is_release(type_name: &str, object: &DynamicObject) -> bool {
    ["secrets", "configmaps"].contains(&type_name)
        && object.labels().get("owner").is_some_and(|owner| owner == "helm")
        && object.data["data"]["release"].is_string()
}

/// A record is gzipped JSON in base64, which a Secret puts in base64 once more.
fn layers(type_name: &str) -> usize {
    if type_name == "secrets" { 2 } else { 1 }
}

pub fn decode(type_name: &str, record: &Value) -> Option<Value> {
    let mut bytes = record["data"]["release"].as_str()?.as_bytes().to_vec();
    for _ in 0..layers(type_name) {
        bytes = BASE64_STANDARD.decode(bytes).ok()?;
    }
    if bytes.starts_with(&GZIP_MAGIC) {
        let mut unpacked = Vec::new();
        Limited::new(GzDecoder::new(&bytes[..]), "it", MAX_RELEASE_BYTES).read_to_end(&mut unpacked).ok()?;
        bytes = unpacked;
    }
    serde_json::from_slice(&bytes).ok().filter(Value::is_object)
}

pub fn encode(type_name: &str, release: &Value) -> String {
    let mut packer = GzEncoder::new(Vec::new(), Compression::best());
    let packed = packer.write_all(release.to_string().as_bytes()).and_then(|()| packer.finish());
    let once = BASE64_STANDARD.encode(packed.expect("it is written to memory"));
    (1..layers(type_name)).fold(once, |text, _| BASE64_STANDARD.encode(text))
}

impl Copier {
    pub(super) fn rewrite_release(&self, type_name: &str, record: &mut DynamicObject) -> Verdict {
        let Some(mut release) = decode(type_name, &record.data) else { return Verdict::LeaveOut(UNREADABLE) };
        if !self.map_name(release.get_mut("namespace")) {
            return if self.isolates { Verdict::LeaveOut(ELSEWHERE) } else { Verdict::Keep };
        }
        self.rewrite_manifest_of(&mut release);
        if self.isolates {
            // A hook is any program at all, and the notes have commands to paste. Both were rendered for the original.
            release.as_object_mut().map(|release| release.remove("hooks"));
            release.get_mut("info").and_then(Value::as_object_mut).map(|info| info.remove("notes"));
        }
        for hook in release.get_mut("hooks").and_then(Value::as_array_mut).into_iter().flatten() {
            self.rewrite_manifest_of(hook);
        }
        record.data["data"]["release"] = encode(type_name, &release).into();
        Verdict::Change(vec![REWRITTEN])
    }

    fn rewrite_manifest_of(&self, holder: &mut Value) {
        if let Some(Value::String(manifest)) = holder.get_mut("manifest") {
            let lines = format!("\n{manifest}");
            let documents = lines.split("\n---").filter(|document| !document.trim().is_empty());
            let copied = documents.filter_map(|document| self.rewrite_document(document));
            *manifest = copied.map(|document| format!("---\n{}\n", document.trim_start_matches('\n'))).join("");
        }
    }

    /// The document as the copy has it, so that a rollback does not bring the original's form back.
    ///
    /// `None` for all that is not surely the copy's own. A moved release keeps its cluster-scoped objects.
    fn rewrite_document(&self, document: &str) -> Option<String> {
        let Some((type_name, mut object)) = self.own_object(document) else {
            return (!self.isolates).then(|| self.moved_elsewhere(document));
        };
        let is_moved = object.metadata.namespace.as_mut().map(|namespace| namespace.clone_from(&self.copy)).is_some();
        match self.prepare(&type_name, &mut object) {
            Verdict::LeaveOut(_) => None,
            Verdict::Keep if !is_moved => Some(document.into()),
            _ => Some(rewritten(document, json!(object))),
        }
    }

    /// The object in a document, with its type, if it lives in the original namespace.
    fn own_object(&self, document: &str) -> Option<(String, DynamicObject)> {
        let mut object: DynamicObject = serde_json::from_value(parse(document)?).ok()?;
        object.metadata.namespace.take_if(|namespace| namespace.is_empty());
        let names = object.types.as_ref()?;
        let group = names.api_version.rsplit_once('/').map_or("", |(group, _)| group);
        let of = self.types.iter().find(|of| of.group == group && of.kind == names.kind)?;
        let is_here = object.metadata.namespace.as_ref().is_none_or(|namespace| *namespace == self.original);
        (of.namespaced && is_here).then(|| (of.name(), object))
    }

    /// In a move, such a document is kept. Only those of its fields change that are a `namespace` with the old name.
    fn moved_elsewhere(&self, document: &str) -> String {
        let moved = |line: &str| match line.split_once("namespace:") {
            Some((indent, name)) if name.trim().trim_matches(['"', '\'']) == self.original => {
                format!("{indent}namespace: \"{}\"", self.copy)
            }
            _ => line.to_owned(),
        };
        document.lines().map(moved).join("\n")
    }
}

fn parse(document: &str) -> Option<Value> {
    // The split has taken the last newline, which belongs to a block of text that ends the document.
    yaml::documents(&format!("{document}\n")).ok()?.into_iter().exactly_one().ok()
}

/// JSON is YAML too. Helm's comment on which template made the document is kept.
fn rewritten(document: &str, mut object: Value) -> String {
    read_octal_modes(&mut object);
    let source = document.lines().find(|line| line.starts_with("# Source:"));
    source.into_iter().chain([format!("{object:#}").as_str()]).join("\n")
}

/// Helm reads YAML 1.1, where `defaultMode: 0644` is a number. Our parser has taken it for text.
fn read_octal_modes(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(read_octal_modes),
        Value::Object(fields) => {
            let is_file = fields.contains_key("path");
            for (key, field) in fields {
                let mode = field.as_str().filter(|_| key == "defaultMode" || (key == "mode" && is_file));
                match mode.and_then(|digits| u32::from_str_radix(digits, 8).ok()) {
                    Some(mode) => *field = mode.into(),
                    None => read_octal_modes(field),
                }
            }
        }
        _ => {}
    }
}
