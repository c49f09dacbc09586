//! etcd's major and minor version, which decide what data it can read.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u32, pub u32);

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.trim_start_matches('v').split(['.', '-', '_']).map(str::parse);
        Some(Self(numbers.next()?.ok()?, numbers.next()?.ok()?))
    }

    /// From a tag such as `v3.6.4` or `3.5.21-debian-12-r0`. Any other is a vendor's own numbering.
    pub fn of_image(image: &str) -> Option<Self> {
        let (_, tag) = image.split('@').next()?.rsplit('/').next()?.split_once(':')?;
        Self::parse(tag).filter(|version| version.0 == 3)
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_etcds_own_tags_give_a_version() {
        assert_eq!(Version::of_image("host:5000/etcd:v3.6.4@sha256:3.1"), Some(Version(3, 6)));
        assert_eq!(Version::of_image("bitnami/etcd:3.5.21-debian-12-r0"), Some(Version(3, 5)));
        assert_eq!(["etcd:latest", "host:3.1/etcd", "wrapper:v0.4.0"].map(Version::of_image), [None; 3]);
    }
}
