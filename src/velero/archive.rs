//! What a Backup's tarball holds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use kube::api::ObjectMeta;
use serde::Deserialize;

use super::catalog::NAMESPACES;

/// Far more than the API server takes for one object.
const MAX_OBJECT_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectId {
    /// `plural.group`.
    pub type_name: String,
    /// `namespace/name`, or only the name if cluster-scoped.
    pub name: String,
}

impl ObjectId {
    pub fn new(type_name: impl Into<String>, namespace: Option<&str>, name: &str) -> Self {
        Self {
            type_name: type_name.into(),
            name: namespace.map_or(name.into(), |namespace| format!("{namespace}/{name}")),
        }
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.type_name, self.name)
    }
}

#[derive(Debug, Default)]
pub struct Contents {
    pub objects: BTreeSet<ObjectId>,
    /// Only if they were asked for, and only of objects that have any.
    pub labels: BTreeMap<ObjectId, BTreeMap<String, String>>,
    pub namespaces: Vec<ObjectMeta>,
}

/// Reads a gzipped tarball to its very end, which is where gzip's checksum is.
pub fn read(source: &mut dyn Read, with_labels: bool) -> io::Result<Contents> {
    #[derive(Deserialize)]
    struct Object {
        metadata: ObjectMeta,
    }
    let mut archive = tar::Archive::new(MultiGzDecoder::new(source));
    let (mut contents, mut json) = (Contents::default(), Vec::new());
    for entry in archive.entries()? {
        let entry = entry?;
        let Some(id) = object_at(&String::from_utf8_lossy(&entry.path_bytes())) else { continue };
        if with_labels || id.type_name == NAMESPACES {
            json.clear();
            entry.take(MAX_OBJECT_BYTES).read_to_end(&mut json)?;
            // Serde's message may quote the object, which may be a Secret.
            let unreadable = |_| io::Error::other(format!("{id} is not a Kubernetes object"));
            let Object { metadata } = serde_json::from_slice(&json).map_err(unreadable)?;
            contents.labels.extend(metadata.labels.clone().map(|labels| (id.clone(), labels)));
            contents.namespaces.extend((id.type_name == NAMESPACES).then_some(metadata));
        }
        contents.objects.insert(id);
    }
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(contents)
}

/// Velero stores every object a second time, one folder deeper, under its version. That copy is passed over.
fn object_at(path: &str) -> Option<ObjectId> {
    match path.strip_suffix(".json")?.split('/').collect::<Vec<_>>()[..] {
        ["resources", type_name, "namespaces", namespace, name] => {
            Some(ObjectId::new(type_name, Some(namespace), name))
        }
        ["resources", type_name, "cluster", name] => Some(ObjectId::new(type_name, None, name)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use flate2::write::GzEncoder;

    use super::*;

    fn tarball() -> Vec<u8> {
        let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), flate2::Compression::none()));
        for path in
            ["secrets/namespaces/shop/a", "secrets/v1-preferredversion/namespaces/shop/a", "namespaces/cluster/shop"]
        {
            let json = br#"{"metadata": {"labels": {"app": "shop"}}}"#;
            let mut header = tar::Header::new_gnu();
            header.set_size(json.len() as u64);
            builder.append_data(&mut header, format!("resources/{path}.json"), &json[..]).unwrap();
        }
        builder.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn each_object_counts_once() {
        let contents = read(&mut &tarball()[..], true).unwrap();
        assert_eq!(
            Vec::from_iter(contents.objects.iter().map(ToString::to_string)),
            ["namespaces shop", "secrets shop/a"]
        );
        assert_eq!(contents.labels[&ObjectId::new("secrets", Some("shop"), "a")]["app"], "shop");
    }

    #[test]
    fn damage_after_the_last_entry_is_found() {
        let whole = tarball();
        assert!(read(&mut &whole[..whole.len() - 1], false).is_err());
        let mut flipped = whole.clone();
        flipped[whole.len() - 100] ^= 1;
        assert!(read(&mut &flipped[..], false).is_err());
    }
}
