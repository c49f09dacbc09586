//! The ConfigMaps and Secrets that the etcd container takes its environment from.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;

use crate::etcd::Database;
use crate::etcd::workload::Workload;
use crate::failure::{Reason, Result};
use crate::k8s::SecretData;

#[derive(Default)]
pub struct Sources {
    pub config_maps: BTreeMap<String, ConfigMap>,
    pub secrets: BTreeMap<String, SecretData>,
}

impl Sources {
    /// One that is required but missing is an error: without it, no member would start again.
    pub async fn read(database: &Database, workload: &Workload) -> Result<Self> {
        let whole = workload.container.env_from.iter().flatten();
        let single = workload.container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref());
        let config_maps =
            (whole.clone().filter_map(|from| from.config_map_ref.as_ref()).map(|it| (&it.name, it.optional))).chain(
                single.clone().filter_map(|from| from.config_map_key_ref.as_ref()).map(|it| (&it.name, it.optional)),
            );
        let secrets = (whole.filter_map(|from| from.secret_ref.as_ref()).map(|it| (&it.name, it.optional)))
            .chain(single.filter_map(|from| from.secret_key_ref.as_ref()).map(|it| (&it.name, it.optional)));

        let mut sources = Self::default();
        for (name, optional) in BTreeMap::from_iter(config_maps) {
            let found = database.api::<ConfigMap>().get_opt(name).await?;
            sources.config_maps.extend(needed("ConfigMap", name, optional, found)?);
        }
        for (name, optional) in BTreeMap::from_iter(secrets) {
            sources.secrets.extend(needed("Secret", name, optional, SecretData::read(&database.api(), name).await?)?);
        }
        Ok(sources)
    }

    pub fn is_mutable(&self, config_map: &str) -> bool {
        self.config_maps.get(config_map).is_some_and(|found| found.immutable != Some(true))
    }
}

fn needed<T>(kind: &str, name: &str, optional: Option<bool>, found: Option<T>) -> Result<Option<(String, T)>> {
    if found.is_none() && optional != Some(true) {
        let missing = Reason::NotFound.failed(format!("the members need the {kind} {name}, which does not exist"));
        return Err(missing.hint("Create it: no member can start without it."));
    }
    Ok(found.map(|found| (name.to_owned(), found)))
}
