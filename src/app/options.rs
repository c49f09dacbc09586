//! Every option, set by a flag or by `STEPBACK_*`. The only user of `envy`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{ArgAction, CommandFactory, Parser, ValueEnum};
use clap_complete::Shell;
use http::Uri;
use serde::{Deserialize, Deserializer};
use tracing::level_filters::LevelFilter;

use crate::failure::{Failure, Reason};
use crate::s3::Address;
use crate::{names, spec};

const PREFIX: &str = "STEPBACK_";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Command {
    /// Take one verified Velero Backup for each group, in order, and commit them as a set
    Capture,
    /// Restore each step of recoverOrder, in order, from one set
    Recover,
    /// Read a set from S3 again, and check every byte
    Verify,
    /// Stream a snapshot of an etcd cluster to S3
    EtcdSnapshot,
    /// Replace an etcd cluster's keys with a snapshot's, in place
    EtcdRestore,
    /// Bring back the data that a restore has replaced
    EtcdRollback,
    /// Let go of the volumes that a restore or a rollback has kept
    Release,
    /// Show the sets or snapshots in the repository
    List,
    /// Delete the set or the snapshot that --set or --snapshot names
    Delete,
    /// Show a request's steps
    Status,
    /// Check the document, with no cluster
    Validate,
}

impl Command {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// Ordered Velero backups and in-place etcd restores. Start a request again, and it goes on where it was.
#[derive(Debug, Default, Parser, Deserialize)]
#[command(name = "stepback", version, after_help = AFTER_HELP, args_override_self = true)]
#[serde(default)]
pub struct Options {
    #[arg(ignore_case = true)]
    #[serde(deserialize_with = "some")]
    pub operation: Option<Command>,

    /// The document's path, or - for standard input
    #[arg(short = 'f', long, value_name = "PATH")]
    pub spec: Option<PathBuf>,

    /// The ConfigMap that holds the document
    #[arg(long, value_name = "NAME[/KEY]")]
    pub spec_configmap: Option<String>,

    /// What makes two runs the same request [default: a restore's name, else the Job's UID, else a new id]
    #[arg(long, value_name = "ID")]
    pub request_id: Option<String>,

    /// Used where the document names none [default: the pod's, or the kubeconfig's]
    #[arg(short, long)]
    pub namespace: Option<String>,

    /// [default: as Ramen's ConfigMap says, else velero]
    #[arg(long, value_name = "NAMESPACE")]
    pub velero_namespace: Option<String>,

    /// Ramen's ConfigMap, for Velero's namespace
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pub ramen_configmap: Option<String>,

    /// Velero's BackupStorageLocation [default: its default one]
    #[arg(long, value_name = "NAME")]
    pub storage_location: Option<String>,

    /// The set to recover or verify: a request id, an RFC 3339 time, or latest [default: latest]. To delete: its id
    #[arg(long)]
    pub set: Option<String>,

    /// The snapshot to restore, in the place of the document's: a name, an RFC 3339 time, or latest. To delete: its name
    #[arg(long, value_name = "NAME")]
    pub snapshot: Option<String>,

    /// The image for helper pods [default: the running pod's own]
    #[arg(long)]
    pub image: Option<String>,

    /// Recover into this namespace, and leave all that is cluster-scoped alone
    #[arg(long, value_name = "NAMESPACE")]
    pub into_namespace: Option<String>,

    /// For list and verify with no cluster, with the usual AWS_* variables
    #[arg(long, value_name = "s3://BUCKET/PREFIX", value_parser = Address::parse)]
    #[serde(deserialize_with = "some")]
    pub repository: Option<Address>,

    /// Ends this run with 75 after a duration such as 30m
    #[arg(long, value_name = "DURATION", value_parser = spec::parse_duration)]
    #[serde(deserialize_with = "some")]
    pub timeout: Option<Duration>,

    /// The URL of a Prometheus Pushgateway, for the run's metrics
    #[arg(long, value_name = "URL")]
    #[serde(deserialize_with = "some")]
    pub pushgateway: Option<Uri>,

    /// Also write the files outcome, set, snapshot and report.json here, as for an Argo step's outputs
    #[arg(long, value_name = "FOLDER")]
    pub outputs: Option<PathBuf>,

    /// Print the completion script for bash, zsh, fish, elvish or powershell
    #[arg(long, value_name = "SHELL")]
    #[serde(deserialize_with = "some")]
    pub completions: Option<Shell>,

    /// error, warn, info or debug [default: info]
    #[arg(long, value_name = "LEVEL")]
    #[serde(deserialize_with = "some")]
    pub log: Option<LevelFilter>,

    /// text or json, for the log on standard error
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    #[serde(deserialize_with = "one")]
    pub log_format: Format,

    /// Make every check and show the plan, but write nothing
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(required = false, default_missing_value = "true")]
    #[serde(deserialize_with = "one")]
    pub dry_run: bool,

    /// text or json, for the report on standard output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    #[serde(deserialize_with = "one")]
    pub output: Format,
}

const AFTER_HELP: &str = "\
Each option is also a variable: --request-id is STEPBACK_REQUEST_ID, and the command is STEPBACK_OPERATION. A flag wins.

Exit codes: 0 done, or done before; 1 failed; 2 refused, and nothing changed; 75 interrupted, so start it again.

Examples:
  stepback capture -f shop.yaml --request-id before-upgrade
  stepback recover -f shop.yaml --set before-upgrade
  stepback list --repository s3://bucket/prefix
  stepback delete -f shop.yaml --set before-upgrade
  stepback etcd-restore -f restore.yaml --dry-run
  stepback status -f restore.yaml
  stepback etcd-rollback -n data --request-id undo-the-damage";

/// Options that could not be read, with as much as is known of how to report that.
#[derive(Debug)]
pub struct Invalid {
    pub failure: Failure,
    pub operation: String,
    pub output: Format,
    pub outputs: Option<PathBuf>,
}

impl Options {
    /// Also gives the `STEPBACK_*` variables that mean nothing to us. Exits by itself on `--help` or an unknown flag.
    pub fn read(
        arguments: Vec<OsString>,
        environment: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<(Self, Vec<String>), Box<Invalid>> {
        // clap only finds the values. Both sources are then parsed alike, and an empty value is no value.
        let command = Self::command()
            .mut_args(|it| if it.get_id() == "operation" { it } else { it.value_parser(clap::value_parser!(String)) });
        let known: Vec<String> = command.get_arguments().map(|it| it.get_id().to_string()).collect();
        let matches = command.get_matches_from(arguments);
        let given = known.iter().filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
        let flags = given.filter_map(|id| Some((id.clone(), matches.get_raw(id)?.next()?.to_owned())));
        let variables =
            environment.filter_map(|(name, value)| Some((name.to_str()?.strip_prefix(PREFIX)?.to_lowercase(), value)));
        let texts = |values: &mut dyn Iterator<Item = (String, OsString)>| -> BTreeMap<String, String> {
            let texts = values.map(|(id, value)| (id, value.to_string_lossy().trim().to_owned()));
            texts.filter(|(_, text)| !text.is_empty()).collect()
        };
        let (flags, mut values) = (texts(&mut { flags }), texts(&mut { variables }));
        if flags.contains_key("spec") || flags.contains_key("spec_configmap") {
            values.retain(|id, _| id != "spec" && id != "spec_configmap");
        }
        values.extend(flags);

        Self::from_values(&values, &known).map_err(|failure| {
            let operation = values.get("operation").cloned().unwrap_or_default();
            let output = values.get("output").and_then(|text| Format::parse(text).ok()).unwrap_or_default();
            Box::new(Invalid { failure, operation, output, outputs: values.get("outputs").map(PathBuf::from) })
        })
    }

    fn from_values(values: &BTreeMap<String, String>, known: &[String]) -> Result<(Self, Vec<String>), Failure> {
        let mut ignored = Vec::new();
        for (id, text) in values {
            if known.contains(id) {
                // One at a time, because envy's errors do not always say which value they are about.
                envy::from_iter::<_, Self>([(id.clone(), text.clone())]).map_err(|error| invalid(id, error))?;
            } else if let Some(meant) = known.iter().find(|meant| strsim::osa_distance(id, meant) <= meant.len() / 5) {
                // Ignored, a misspelt STEPBACK_DRY_RUN would start the real thing.
                let misspelt = Reason::InvalidOption.refused(format!("{} is not an option", variable(id)));
                return Err(misspelt.hint(format!("Did you mean {}?", variable(meant))));
            } else if !id.contains("_port") && !id.starts_with("port") && !id.ends_with("service_host") {
                // Those are Kubernetes' own, for a Service whose name begins with "stepback".
                ignored.push(variable(id));
            }
        }
        let options: Self = envy::from_iter(values.clone()).map_err(|error| Reason::InvalidOption.refused(error))?;
        options.check()?;
        Ok((options, ignored))
    }

    fn check(&self) -> Result<(), Failure> {
        let is_pair = |text: &str| {
            text.split_once('/')
                .is_some_and(|(namespace, name)| names::is_dns_label(namespace) && names::is_object_name(name))
        };
        let is_id = |text: &str| text.len() <= 253 && !text.contains(char::is_control);
        let is_key = |text: &str| names::is_object_name(text.split('/').next().unwrap_or_default());
        let rules = [
            ("namespace", &self.namespace, names::is_dns_label as fn(&str) -> bool, "a namespace's name"),
            ("velero_namespace", &self.velero_namespace, names::is_dns_label, "a namespace's name"),
            ("into_namespace", &self.into_namespace, names::is_dns_label, "a namespace's name"),
            ("storage_location", &self.storage_location, names::is_object_name, "a Kubernetes name"),
            ("ramen_configmap", &self.ramen_configmap, is_pair, "of the form namespace/name"),
            ("spec_configmap", &self.spec_configmap, is_key, "of the form name or name/key"),
            ("request_id", &self.request_id, is_id, "one line of at most 253 bytes"),
        ];
        for (id, value, is_valid, expected) in rules {
            if let Some(text) = value.as_deref().filter(|text| !is_valid(text)) {
                return Err(invalid(id, format!("{text:?} is not {expected}")));
            }
        }
        if self.spec.is_some() && self.spec_configmap.is_some() {
            return Err(invalid("spec", "--spec-configmap is set too; keep one"));
        }
        Ok(())
    }
}

fn variable(id: &str) -> String {
    format!("{PREFIX}{}", id.to_uppercase())
}

pub fn invalid(id: &str, why: impl std::fmt::Display) -> Failure {
    let name = if id == "operation" { "the command".into() } else { format!("--{}", id.replace('_', "-")) };
    Reason::InvalidOption.refused(format!("{name} ({}): {why}", variable(id)))
}

/// How an option's text is read.
trait Parse: Sized {
    fn parse(text: &str) -> Result<Self, String>;
}

fn one<'de, T: Parse, D: Deserializer<'de>>(source: D) -> Result<T, D::Error> {
    T::parse(&String::deserialize(source)?).map_err(serde::de::Error::custom)
}

fn some<'de, T: Parse, D: Deserializer<'de>>(source: D) -> Result<Option<T>, D::Error> {
    one(source).map(Some)
}

fn variant<T: ValueEnum>(text: &str) -> Result<T, String> {
    let names = || {
        T::value_variants()
            .iter()
            .filter_map(|it| Some(it.to_possible_value()?.get_name().to_owned()))
            .collect::<Vec<_>>()
    };
    T::from_str(text, true).map_err(|_| format!("'{text}' is not one of {}", names().join(", ")))
}

impl Parse for Command {
    fn parse(text: &str) -> Result<Self, String> {
        variant(text)
    }
}

impl Parse for Format {
    fn parse(text: &str) -> Result<Self, String> {
        variant(text)
    }
}

impl Parse for Shell {
    fn parse(text: &str) -> Result<Self, String> {
        variant(text)
    }
}

/// The error does not quote the text, which may hold a password.
impl Parse for Uri {
    fn parse(text: &str) -> Result<Self, String> {
        let url = text.parse::<Self>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        url.ok_or_else(|| "must be a URL such as http://pushgateway.monitoring:9091".into())
    }
}

impl Parse for Address {
    fn parse(text: &str) -> Result<Self, String> {
        Self::parse(text)
    }
}

impl Parse for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        spec::parse_duration(text)
    }
}

impl Parse for LevelFilter {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| format!("'{text}' is not one of error, warn, info, debug"))
    }
}

impl Parse for bool {
    fn parse(text: &str) -> Result<Self, String> {
        spec::parse_flag(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(flags: &str, variables: &[(&str, &str)]) -> Result<(Options, Vec<String>), String> {
        let arguments = ["stepback"].into_iter().chain(flags.split_whitespace()).map(OsString::from).collect();
        let environment = variables.iter().map(|(name, value)| (format!("{PREFIX}{name}").into(), value.into()));
        Options::read(arguments, environment).map_err(|invalid| invalid.failure.message)
    }

    #[test]
    fn a_flag_wins_and_an_empty_value_is_none() {
        let variables =
            [("OPERATION", "Etcd-Restore\n"), ("NAMESPACE", "a"), ("SET", ""), ("DRY_RUN", "True"), ("TIMEOUT", "1m")];
        let (options, _) = read("-n b --timeout= -o JSON", &variables).unwrap();
        assert_eq!(
            (options.operation, options.namespace.as_deref(), options.set),
            (Some(Command::EtcdRestore), Some("b"), None)
        );
        assert_eq!(
            (options.dry_run, options.timeout, options.output),
            (true, Some(Duration::from_secs(60)), Format::Json)
        );
        assert!(!read("--dry-run=false", &variables).unwrap().0.dry_run);
        assert!(read("--dry-run capture", &[]).unwrap().0.dry_run);
    }

    #[test]
    fn a_wrong_value_is_named_in_both_spellings() {
        assert_eq!(
            read("", &[("TIMEOUT", "2d")]).unwrap_err(),
            "--timeout (STEPBACK_TIMEOUT): '2d' is not a duration such as 90s, 30m or 1h30m"
        );
        assert!(read("-n Shop", &[]).unwrap_err().contains("is not a namespace's name"));
    }

    #[test]
    fn a_misspelt_variable_is_refused_but_service_links_pass() {
        assert_eq!(read("", &[("DRYRUN", "true")]).unwrap_err(), "STEPBACK_DRYRUN is not an option");
        let links = [("PORT", "tcp://x"), ("SERVICE_HOST", "x"), ("WEB_PORT_80_TCP", "x"), ("COLOUR", "x")];
        assert_eq!(read("", &links).unwrap().1, ["STEPBACK_COLOUR"]);
    }
}
