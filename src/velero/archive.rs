//! What a Backup's tarball holds.

use std::fmt;
use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use kube::core::{DynamicObject, ObjectMeta};

use crate::unpacking::{Limited, find_in_tar, too_large};

/// Far more than the API server takes for one object.
const MAX_OBJECT_BYTES: u64 = 16 << 20;
const MAX_OBJECTS: usize = 500_000;
const MAX_PATH_BYTES: usize = 1024;
/// Velero stores each object twice, and etcd is not meant for more than 8 GiB.
const MAX_UNPACKED_BYTES: u64 = 32 << 30;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

    pub fn of(type_name: impl Into<String>, metadata: &ObjectMeta) -> Self {
        Self::new(type_name, metadata.namespace.as_deref(), metadata.name.as_deref().unwrap_or_default())
    }

    pub fn namespace(&self) -> Option<&str> {
        self.name.split_once('/').map(|(namespace, _)| namespace)
    }

    pub fn own_name(&self) -> &str {
        self.name.split_once('/').map_or(&self.name, |(_, name)| name)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.type_name, self.name)
    }
}

/// What one of a Backup's compressed files holds.
pub fn gunzip(source: impl Read) -> impl Read {
    io::BufReader::with_capacity(1 << 16, Limited::new(MultiGzDecoder::new(source), "it", MAX_UNPACKED_BYTES))
}

/// Shows `visit` each object of a gzipped tarball, and reads on to its very end, which is where gzip's checksum is.
pub fn walk(source: &mut dyn Read, mut visit: impl FnMut(ObjectId, Body) -> io::Result<()>) -> io::Result<()> {
    let (mut tarball, mut count) = (gunzip(source), 0);
    find_in_tar(&mut tarball, |path, size, source| {
        if size > MAX_OBJECT_BYTES {
            return Err(too_large(path, MAX_OBJECT_BYTES));
        }
        if let Some(id) = object_at(path)? {
            count += 1;
            if count > MAX_OBJECTS {
                return Err(io::Error::other("it holds more than the limit of 500,000 objects"));
            }
            visit(id, Body { source, size })?;
        }
        Ok(None::<()>)
    })?;
    io::copy(&mut tarball, &mut io::sink()).map(drop)
}

/// An object's JSON, which is read only if it is asked for.
pub struct Body<'a> {
    source: &'a mut dyn Read,
    size: u64,
}

impl Body<'_> {
    /// The object, and its size in bytes.
    pub fn parse(self, id: &ObjectId) -> io::Result<(DynamicObject, usize)> {
        let mut json = Vec::with_capacity(self.size as usize + 1);
        self.source.read_to_end(&mut json)?;
        // Serde's message may quote the object, which may be a Secret.
        let object = serde_json::from_slice::<DynamicObject>(&json).ok();
        // The path decides what is selected, so it must not lead to some other object.
        let is_it = |it: &DynamicObject| ObjectId::of(&id.type_name, &it.metadata) == *id;
        let object = object
            .filter(is_it)
            .ok_or_else(|| io::Error::other(format!("the file of {id} does not hold that object")))?;
        Ok((object, json.len()))
    }
}

/// Velero stores every object a second time, one folder deeper, under its version. That copy is passed over.
fn object_at(path: &str) -> io::Result<Option<ObjectId>> {
    let parts: Vec<_> = path.trim_end_matches('/').split('/').collect();
    // Velero would unpack such a file to a place where we have not seen it. No object's name has a percent sign.
    if path.len() > MAX_PATH_BYTES || parts.iter().any(|part| matches!(*part, "" | "." | "..") || part.contains('%')) {
        return Err(io::Error::other(format!("Velero writes no such path as {path:.200}")));
    }
    Ok(match parts[..] {
        ["resources", type_name, "namespaces", namespace, file] => Some((type_name, Some(namespace), file)),
        ["resources", type_name, "cluster", file] => Some((type_name, None, file)),
        _ => None,
    }
    // Velero restores a file there whatever its ending.
    .map(|(type_name, namespace, file)| {
        ObjectId::new(type_name, namespace, file.strip_suffix(".json").unwrap_or(file))
    }))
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
            let json = br#"{"metadata": {"name": "a", "namespace": "kube-system"}}"#;
            let mut header = tar::Header::new_gnu();
            header.set_size(json.len() as u64);
            builder.append_data(&mut header, format!("resources/{path}.json"), &json[..]).unwrap();
        }
        builder.into_inner().unwrap().finish().unwrap()
    }

    fn names(tarball: &[u8]) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        let visit = |id: ObjectId, _: Body| {
            names.push(id.to_string());
            Ok(())
        };
        walk(&mut { tarball }, visit).map(|()| names)
    }

    #[test]
    fn each_object_counts_once() {
        assert_eq!(names(&tarball()).unwrap(), ["secrets shop/a", "namespaces shop"]);
    }

    #[test]
    fn a_file_that_holds_another_object_than_its_path_says_is_refused() {
        let refusal = walk(&mut &tarball()[..], |id, body| body.parse(&id).map(drop)).unwrap_err();
        assert_eq!(refusal.to_string(), "the file of secrets shop/a does not hold that object");
    }

    #[test]
    fn damage_after_the_last_entry_is_found() {
        let whole = tarball();
        assert!(names(&whole[..whole.len() - 1]).is_err());
        let mut flipped = whole.clone();
        flipped[whole.len() - 100] ^= 1;
        assert!(names(&flipped).is_err());
    }
}
