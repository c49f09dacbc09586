//! Makes the commands in hints and notes ones that can be run as they stand.
//!
//! The code that gives a hint knows what to run, but not how this run was told its document and its namespaces.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::options::{Command, Options};
use crate::engine::quoted;

/// Adds this run's options to each `stepback` and `velero` command between backticks that does not have its own.
pub fn completed(text: &str, options: &Options) -> String {
    static COMMAND: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"`(stepback|velero) ([a-z][a-z-]*)((?:'[^']*'|[^`])*)`").expect("it is a regular expression")
    });
    let complete = |found: &Captures| {
        let (_, [program, command, rest]) = found.extract();
        let words = shlex::split(rest).unwrap_or_default();
        let has =
            |flags: &[&str]| words.iter().any(|word| word.split('=').next().is_some_and(|it| flags.contains(&it)));
        let added = match program {
            "velero" if has(&["-n", "--namespace"]) => Vec::new(),
            "velero" => vec![("-n", options.velero_namespace.clone())],
            _ if has(&["-f", "--spec", "--spec-configmap", "--repository"]) => Vec::new(),
            // It is only named, and takes what this run cannot know.
            _ if command == "delete" && words.is_empty() => Vec::new(),
            _ => target_of(options, command),
        };
        let added = added.into_iter().filter(|(flag, _)| !has(&[flag]));
        let added: String = added.filter_map(|(flag, value)| Some(format!(" {flag} {}", quoted(&value?)))).collect();
        format!("`{program} {command}{rest}{added}`")
    };
    COMMAND.replace_all(text, complete).into_owned()
}

/// The options that say what a run is about, as far as `command` takes them.
fn target_of(options: &Options, command: &str) -> Vec<(&'static str, Option<String>)> {
    let is_among = |commands: &[&str]| commands.contains(&command);
    let repository = options.repository.as_ref().filter(|_| is_among(&["list", "verify"]));
    // These find a restore by its id.
    let is_about_restore =
        matches!(options.operation, Some(Command::EtcdRestore | Command::EtcdRollback | Command::Status))
            && is_among(&["status", "etcd-rollback", "release"]);
    vec![
        ("--request-id", options.request_id.clone().filter(|_| is_about_restore)),
        ("-f", options.spec.as_ref().map(|path| path.display().to_string())),
        ("--spec-configmap", options.spec_configmap.clone()),
        ("--repository", repository.map(ToString::to_string)),
        ("-n", options.namespace.clone()),
        ("--into-namespace", options.into_namespace.clone().filter(|_| is_among(&["recover", "status"]))),
        ("--velero-namespace", options.velero_namespace.clone()),
        ("--ramen-configmap", options.ramen_configmap.clone()),
        ("--storage-location", options.storage_location.clone()),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_gets_the_document_and_the_namespaces_of_the_run_that_prints_it() {
        let options = Options {
            spec: Some("my shop.yaml".into()),
            namespace: Some("shop".into()),
            velero_namespace: Some("adp".into()),
            ..Options::default()
        };
        let ours = "-f 'my shop.yaml' -n shop --velero-namespace adp";
        let cases = [
            ("`stepback list` shows them.", format!("`stepback list {ours}` shows them.")),
            ("`stepback status --request-id='a `b` -f'`", format!("`stepback status --request-id='a `b` -f' {ours}`")),
            ("`velero backup-location get`", "`velero backup-location get -n adp`".into()),
        ];
        for (hint, expected) in cases {
            assert_eq!(completed(hint, &options), expected);
        }
        for whole in ["`stepback --help`", "`stepback list -f other.yaml`", "`velero -n adp backup logs a`"] {
            assert_eq!(completed(whole, &options), whole);
        }
    }
}
