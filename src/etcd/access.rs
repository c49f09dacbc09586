//! The certificates and passwords with which to talk to the members: a named Secret's first, then the pod template's.

use std::path::Path;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{KeyToPath, PersistentVolumeClaim};
use kube::ResourceExt;
use kube::api::ListParams;

use super::datadir::Login;
use super::layout::{self, Config, Contact, Layout, Sources};
use super::workload::Workload;
use super::{Database, kubedb};
use crate::failure::{Reason, Result};
use crate::k8s::SecretData;

/// Not `Debug`, so that it cannot reach a log.
#[derive(Clone, Default)]
pub struct Access {
    pub ca: Option<String>,
    /// A certificate and its key, in PEM.
    pub identity: Option<(String, String)>,
    /// To be tried in turn: the password may have changed since the snapshot, and so differ before and after a restore.
    pub logins: Vec<Login>,
}

/// A workload with all that its template refers to.
pub struct Target {
    pub workload: Workload,
    pub sources: Sources,
    pub configs: Vec<Config>,
    pub access: Access,
}

impl Target {
    pub fn contacts(&self) -> Result<Vec<Contact>> {
        self.configs.iter().map(Contact::of).collect()
    }
}

impl Database {
    pub(super) async fn find_target(&self) -> Result<Target> {
        self.target_of(self.find_workload().await?).await
    }

    pub(super) async fn target_of(&self, workload: Workload) -> Result<Target> {
        let sources = Sources::read(self, &workload).await?;
        let configs = layout::configs(&workload, &sources)?;
        let access = self.access(&workload, &configs[0]).await?;
        Ok(Target { workload, sources, configs, access })
    }

    pub(super) async fn layout_of(&self, target: &Target) -> Result<Layout> {
        let pvcs = self.api::<PersistentVolumeClaim>().list_metadata(&ListParams::default()).await?;
        Layout::of(&target.workload, &target.sources, &pvcs.iter().map(ResourceExt::name_any).collect_vec())
    }

    async fn access(&self, workload: &Workload, config: &Config) -> Result<Access> {
        let mut found = Vec::new();
        if let Some(named) = &self.settings.credentials_secret {
            let access = Access::from(&self.secret(named).await?);
            if access.ca.is_none() && access.identity.is_none() && access.logins.is_empty() {
                let empty =
                    format!("the Secret {} has no password, no tls.crt with tls.key, and no ca.crt", named.name);
                return Err(Reason::EtcdRejected.refused(empty));
            }
            found.push(access);
        }
        for name in workload.kubedb.iter().flat_map(kubedb::secret_names) {
            found.extend(SecretData::read(&self.api(), &name).await?.as_ref().map(Access::from));
        }
        found.push(self.template_access(workload, config).await?);

        let identity = found.iter().find_map(|access| access.identity.clone());
        let by_certificate = identity.as_ref().and_then(|(certificate, _)| common_name(certificate));
        let passwords = found.iter().flat_map(|access| access.logins.clone()).dedup();
        let logins = passwords.chain(by_certificate.map(|user| Login { user, password: None })).collect();
        let ca = Some(found.iter().filter_map(|access| access.ca.as_ref()).join("\n")).filter(|ca| !ca.is_empty());
        if ca.is_none() && Contact::of(config)?.tls {
            let unknown = "the members serve TLS, and their pod template mounts no Secret with the CA";
            return Err(Reason::EtcdRejected.refused(unknown));
        }
        Ok(Access { ca, identity, logins })
    }

    async fn template_access(&self, workload: &Workload, config: &Config) -> Result<Access> {
        let file = async |path: &str| self.mounted_file(workload, Path::new(path)).await;
        let variable = |name| config.variable(name).unwrap_or_default();
        let mut access = Access::default();
        if Contact::of(config)?.tls {
            let server_certificate = config.text("cert-file");
            let beside_it = Path::new(&server_certificate).with_file_name("ca.crt").to_string_lossy().into_owned();
            let mut roots = Vec::new();
            for path in [variable("ETCDCTL_CACERT"), config.text("trusted-ca-file"), beside_it] {
                roots.extend(file(&path).await?);
            }
            access.ca = Some(roots.join("\n")).filter(|ca| !ca.is_empty());
            // A server's own certificate is usually good for a client too: etcd's gateway needs it to be.
            for (certificate, key) in
                [(variable("ETCDCTL_CERT"), variable("ETCDCTL_KEY")), (server_certificate, config.text("key-file"))]
            {
                if access.identity.is_none() {
                    access.identity = file(&certificate).await?.zip(file(&key).await?);
                }
            }
        }
        let root = config.variable("ETCD_ROOT_PASSWORD").or(file(&variable("ETCD_ROOT_PASSWORD_FILE")).await?);
        access.logins.extend(root.map(|password| Login { user: "root".into(), password: Some(password) }));
        let user = variable("ETCDCTL_USER");
        let (user, password) =
            user.split_once(':').map_or((user.as_str(), config.variable("ETCDCTL_PASSWORD")), |(user, password)| {
                (user, Some(password.into()))
            });
        access.logins.extend((password.is_some() && !user.is_empty()).then(|| Login { user: user.into(), password }));
        Ok(access)
    }

    /// The text of a file in the etcd container, if it comes from a Secret.
    async fn mounted_file(&self, workload: &Workload, path: &Path) -> Result<Option<String>> {
        let Some(mount) = layout::mount_of(workload, path) else { return Ok(None) };
        let below = path.strip_prefix(&mount.mount_path).unwrap_or(path);
        let in_volume = Path::new(mount.sub_path.as_deref().unwrap_or_default()).join(below);
        for volume in workload.pod.volumes.iter().flatten().filter(|volume| volume.name == mount.name) {
            let whole = volume.secret.iter().filter_map(|it| Some((it.secret_name.as_ref()?, &it.items)));
            let projected =
                volume.projected.iter().flat_map(|it| &it.sources).flatten().filter_map(|it| it.secret.as_ref());
            for (name, items) in whole.chain(projected.map(|it| (&it.name, &it.items))) {
                let Some(secret) = SecretData::read(&self.api(), name).await? else { continue };
                let key = match items.as_deref() {
                    None | Some([]) => secret.keys().find(|key| Path::new(key) == in_volume),
                    Some(items) => {
                        items.iter().find(|KeyToPath { path, .. }| Path::new(path) == in_volume).map(|item| &*item.key)
                    }
                };
                if let Some(text) = key.and_then(|key| secret.text(key)) {
                    return Ok(Some(text));
                }
            }
        }
        Ok(None)
    }
}

impl From<&SecretData> for Access {
    fn from(secret: &SecretData) -> Self {
        let user = secret.text("username").unwrap_or_else(|| "root".into());
        Self {
            ca: secret.text("ca.crt"),
            identity: secret.text("tls.crt").zip(secret.text("tls.key")),
            logins: Vec::from_iter(secret.text("password").map(|password| Login { user, password: Some(password) })),
        }
    }
}

/// With auth on, etcd takes it for the user's name.
fn common_name(certificate: &str) -> Option<String> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).ok()?;
    Some(pem.parse_x509().ok()?.subject().iter_common_name().next()?.as_str().ok()?.to_owned())
}
