//! One member's flags and environment, as the kubelet and etcd would work them out.

use std::collections::BTreeMap;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::EnvVar;
use kube::ResourceExt;

use super::{Sources, unsupported};
use crate::etcd::workload::Workload;
use crate::failure::Result;

/// Stands for what is known only once a pod runs, such as its address. It is a valid host name, so URLs still parse.
pub const AT_RUN_TIME: &str = "at-run-time.invalid";

/// A script that we cannot follow must leave these to the environment.
const DECISIVE: [&str; 6] =
    ["name", "data-dir", "wal-dir", "initial-cluster", "initial-advertise-peer-urls", "config-file"];

/// Not `Debug`: the environment may hold passwords.
pub struct Config {
    pub pod: String,
    variables: BTreeMap<String, Setting>,
    flags: BTreeMap<String, Setting>,
    /// The ConfigMaps whose every key becomes a variable of the same name.
    imported: Vec<String>,
}

#[derive(Clone, Default)]
struct Setting {
    value: String,
    /// The ConfigMap and the key that are the whole of the value.
    origin: Option<(String, String)>,
}

impl From<String> for Setting {
    fn from(value: String) -> Self {
        Self { value, origin: None }
    }
}

impl Config {
    pub fn of(workload: &Workload, sources: &Sources, ordinal: usize) -> Result<Self> {
        let pod = format!("{}-{ordinal}", workload.object.name_any());
        let mut config = Self { pod, variables: BTreeMap::new(), flags: BTreeMap::new(), imported: Vec::new() };
        for from in workload.container.env_from.iter().flatten() {
            let prefix = from.prefix.as_deref().unwrap_or_default();
            if let Some((name, found)) =
                from.config_map_ref.as_ref().and_then(|it| sources.config_maps.get_key_value(&it.name))
            {
                config.imported.extend(prefix.is_empty().then(|| name.clone()));
                for (key, value) in found.data.iter().flatten() {
                    let setting = Setting { value: value.clone(), origin: Some((name.clone(), key.clone())) };
                    config.variables.insert(format!("{prefix}{key}"), setting);
                }
            }
            if let Some(secret) = from.secret_ref.as_ref().and_then(|it| sources.secrets.get(&it.name)) {
                let values =
                    secret.keys().map(|key| (format!("{prefix}{key}"), secret.text(key).unwrap_or_default().into()));
                config.variables.extend(values);
            }
        }
        for variable in workload.container.env.iter().flatten() {
            let setting = config.resolve(variable, workload, sources, ordinal);
            config.variables.extend(setting.map(|setting| (variable.name.clone(), setting)));
        }

        let words = workload.container.command.iter().chain(&workload.container.args).flatten();
        let words = words.map(|word| config.substitute(word, KUBELET)).collect();
        config.flags = flags(config.command_line(words)?);
        if !config.text("config-file").is_empty() {
            return Err(unsupported(
                "it is configured by a file",
                "Restore it with the operator that writes that file.",
            ));
        }
        Ok(config)
    }

    fn resolve(&self, variable: &EnvVar, workload: &Workload, sources: &Sources, ordinal: usize) -> Option<Setting> {
        let Some(from) = &variable.value_from else {
            return Some(self.substitute(variable.value.as_deref().unwrap_or_default(), KUBELET));
        };
        if let Some(key) = &from.config_map_key_ref {
            let value = sources.config_maps.get(&key.name)?.data.as_ref()?.get(&key.key)?.clone();
            return Some(Setting { value, origin: Some((key.name.clone(), key.key.clone())) });
        }
        if let Some(key) = &from.secret_key_ref {
            return Some(sources.secrets.get(&key.name)?.text(&key.key)?.into());
        }
        let template = workload.spec.template.metadata.clone().unwrap_or_default();
        let value = match from.field_ref.as_ref().map_or("", |field| &field.field_path) {
            "metadata.name" | "metadata.labels['statefulset.kubernetes.io/pod-name']" => Some(self.pod.clone()),
            "metadata.labels['apps.kubernetes.io/pod-index']" => Some(ordinal.to_string()),
            "metadata.namespace" => workload.object.namespace(),
            path => match path.strip_suffix("']").and_then(|path| path.split_once("['")) {
                Some(("metadata.labels", key)) => template.labels.and_then(|mut labels| labels.remove(key)),
                Some(("metadata.annotations", key)) => template.annotations.and_then(|mut all| all.remove(key)),
                _ => None,
            },
        };
        Some(value.unwrap_or_else(|| AT_RUN_TIME.into()).into())
    }

    /// etcd's arguments. A shell that only starts etcd is seen through; any other script is taken to add none.
    fn command_line(&mut self, words: Vec<Setting>) -> Result<Vec<Setting>> {
        let is_shell = words.first().is_some_and(|program| program.value.ends_with("sh"));
        let script = words.iter().skip_while(|word| !(word.value.starts_with('-') && word.value.ends_with('c'))).nth(1);
        let Some(script) = script.filter(|_| is_shell).map(|script| script.value.replace("\\\n", " ")) else {
            return Ok(words);
        };

        self.variables.entry("HOSTNAME".into()).or_insert_with(|| self.pod.clone().into());
        let is_one_command = !script.trim().contains(['\n', ';', '|', '&', '`', '(', '\'']);
        let words = shlex::split(&script).filter(|_| is_one_command).unwrap_or_default();
        let mut words = words.iter().skip_while(|word| *word == "exec").peekable();
        if words.peek().is_some_and(|program| program.rsplit('/').next() == Some("etcd")) {
            return Ok(words.map(|word| self.substitute(word, SHELL)).collect());
        }
        let is_set = |flag: &&str| {
            let assignment = format!("{}=", variable_for(flag));
            [format!("-{flag}="), format!("-{flag} "), assignment].iter().any(|spelling| script.contains(spelling))
        };
        match DECISIVE.into_iter().find(is_set) {
            Some(flag) => Err(unsupported(
                format!("a script works out its --{flag}"),
                "Give it as an argument of the container, or as an ETCD_ variable in its env.",
            )),
            None => Ok(Vec::new()),
        }
    }

    fn substitute(&self, text: &str, syntax: Syntax) -> Setting {
        let (mut value, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once('$') {
            value.push_str(before);
            let Some((name, after)) = (syntax.reference)(after) else {
                value.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            };
            match self.variables.get(name) {
                Some(setting) => value.push_str(&setting.value),
                None if syntax.keeps_unknown => value.push_str(&format!("$({name})")),
                None => value.push_str(AT_RUN_TIME),
            }
            rest = after;
        }
        // A value, or a flag's, that is nothing but one variable comes from where that variable does.
        let bare = text.split_once('=').filter(|(flag, _)| flag.starts_with('-')).map_or(text, |(_, value)| value);
        let whole = bare.strip_prefix('$').and_then(syntax.reference).filter(|(_, after)| after.is_empty());
        Setting { value: value + rest, origin: whole.and_then(|(name, _)| self.variables.get(name)?.origin.clone()) }
    }

    pub fn expand(&self, text: &str) -> String {
        self.substitute(text, KUBELET).value
    }

    fn setting(&self, flag: &str) -> Option<&Setting> {
        self.flags
            .get(flag)
            .or_else(|| self.variables.get(&variable_for(flag)))
            .filter(|setting| !setting.value.is_empty())
    }

    /// The flag or its variable, and empty if neither is set.
    pub fn text(&self, flag: &str) -> String {
        self.setting(flag).map(|setting| setting.value.trim().to_owned()).unwrap_or_default()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        self.variables.get(name).map(|setting| setting.value.clone()).filter(|value| !value.is_empty())
    }

    /// A flag that must be the same in the member's next pod.
    pub fn fixed(&self, flag: &str) -> Result<Option<String>> {
        let text = self.text(flag);
        if text.contains(AT_RUN_TIME) || text.contains("$(") {
            let varies = format!("its --{flag} is known only once a pod runs");
            return Err(unsupported(varies, "Build it from the pod's name and namespace."));
        }
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    pub fn path(&self, flag: &str) -> Result<Option<PathBuf>> {
        Ok(self.fixed(flag)?.map(PathBuf::from))
    }

    /// Pairs of a name and a peer URL.
    pub fn initial_cluster(&self) -> Result<Vec<(String, String)>> {
        let list = self.fixed("initial-cluster")?.unwrap_or_default();
        let pairs = list.split(',').filter_map(|entry| entry.trim().split_once('='));
        Ok(pairs.map(|(name, url)| (name.to_owned(), url.to_owned())).collect())
    }

    pub fn origin(&self, flag: &str) -> Option<(String, String)> {
        self.setting(flag)?.origin.clone()
    }

    /// The key by which `config_map` could set a flag that nothing sets yet.
    pub fn spare_key(&self, flag: &str, config_map: &str) -> Option<String> {
        let is_spare = !self.flags.contains_key(flag) && !self.variables.contains_key(&variable_for(flag));
        (is_spare && self.imported.iter().any(|name| name == config_map)).then(|| variable_for(flag))
    }
}

fn variable_for(flag: &str) -> String {
    format!("ETCD_{}", flag.to_uppercase().replace('-', "_"))
}

/// `--flag=value`, `--flag value` and a bare `--flag`, with one dash or two. The last one wins.
fn flags(words: Vec<Setting>) -> BTreeMap<String, Setting> {
    let (mut flags, mut words) = (BTreeMap::new(), words.into_iter().peekable());
    while let Some(word) = words.next() {
        let Some(flag) = word.value.strip_prefix('-').map(|flag| flag.trim_start_matches('-')) else { continue };
        let (name, setting) = match flag.split_once('=') {
            Some((name, value)) => (name, Setting { value: value.to_owned(), origin: word.origin.clone() }),
            None => {
                (flag, words.next_if(|next| !next.value.starts_with('-')).unwrap_or_else(|| "true".to_owned().into()))
            }
        };
        flags.insert(name.to_owned(), setting);
    }
    flags
}

/// How variables are referred to.
#[derive(Clone, Copy)]
struct Syntax {
    /// Splits what follows a `$` into a name and the rest.
    reference: fn(&str) -> Option<(&str, &str)>,
    keeps_unknown: bool,
}

const KUBELET: Syntax = Syntax { reference: |text| text.strip_prefix('(')?.split_once(')'), keeps_unknown: true };

const SHELL: Syntax = Syntax {
    reference: |text| match text.strip_prefix('{') {
        Some(braced) => braced.split_once('}'),
        None => Some(text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()))),
    },
    keeps_unknown: false,
};
