//! The client, and what its errors mean for a run.

use std::sync::LazyLock;
use std::time::Duration;

use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Builder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::runtime::watcher;
use kube::{Client, Config, Error};
use regex::Regex;
use tower::{BoxError, ServiceBuilder};

use super::redact_blindly;
use super::rejections::redacting;
use crate::failure::{Failure, Reason, Result, chain};

/// Sends nothing yet, so an API server that is still starting is met by the retry policy like any other outage.
pub async fn connect() -> Result<Client> {
    let unusable = |error: &(dyn std::error::Error + 'static)| {
        let refusal = Reason::InvalidOption.refused(format!("there is no usable cluster to talk to: {}", chain(error)));
        refusal.hint("Set KUBECONFIG, or run in a pod that mounts its service account's token.")
    };
    let mut config = Config::infer().await.map_err(|error| unusable(&error))?;
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(5));
    // Longer than the API server's own limit for a request, and than any of our watches.
    config.read_timeout = Some(Duration::from_secs(70));
    config.reset_reader_on_write = true;
    let client = if config.proxy_url.is_some() { Client::try_from(config) } else { without_delay(config) };
    client.map(redacting).map_err(|error| unusable(&error))
}

/// kube's own client leaves Nagle's algorithm on, which costs each new connection, and so each watch, 40 ms.
fn without_delay(config: Config) -> Result<Client, Error> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp)?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_reset_reader_on_write(config.reset_reader_on_write);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector));
    Ok(Client::new(service, config.default_namespace))
}

pub fn is_status(error: &Error, code: u16) -> bool {
    matches!(error, Error::Api(status) if status.code == code)
}

/// Admission control answers with 403 too, in words of its own choosing. So only the authorizer's whole sentence counts.
fn is_about_permissions(message: &str) -> bool {
    static DENIAL: LazyLock<Regex> = LazyLock::new(|| {
        let object = r#"(?:\S+ (?:"[^"]*" )?is )?"#;
        let why = r#"User "[^"]*" cannot \S+ (?:resource|path) "|cannot set (?:blockOwnerDeletion|an ownerRef) "#;
        Regex::new(&format!("^{object}forbidden: (?:{why})")).expect("it is a regular expression")
    });
    DENIAL.is_match(message)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Api(status) => status,
            // Serde's message may quote the object, which may be a Secret.
            Error::SerdeError(_) => {
                return Reason::ApiUnavailable.temporary("the API server's answer could not be read");
            }
            Error::BuildRequest(_) | Error::HttpError(_) => return Reason::Internal.failed(chain(&error)),
            _ => return Reason::ApiUnavailable.temporary(format!("the API server is out of reach: {}", chain(&error))),
        };
        let message = status.message.trim();
        match status.code {
            408..=410 | 429 | 500.. => Reason::ApiUnavailable.temporary(format!("the API server answered: {message}")),
            // A webhook chooses its own code.
            _ if message.starts_with("admission webhook ") => Reason::ApiRejected.failed(message),
            401 => Reason::Forbidden.failed("the API server does not accept our credentials").hint("Log in again."),
            403 if is_about_permissions(message) => Reason::Forbidden.failed(message),
            404 => Reason::NotFound.failed(message),
            _ => Reason::ApiRejected.failed(message),
        }
    }
}

impl From<watcher::Error> for Failure {
    fn from(error: watcher::Error) -> Self {
        use watcher::Error::*;
        match error {
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
            WatchError(mut status) => {
                status.message = redact_blindly(&status.message);
                Error::Api(status).into()
            }
            NoResourceVersion => Reason::ApiUnavailable.temporary(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    fn reason(code: u16, message: &str) -> Reason {
        Failure::from(Error::Api(Status::failure(message, "").with_code(code).boxed())).reason
    }

    #[test]
    fn only_the_authorizers_denial_means_missing_permissions() {
        let by_authorizer = [
            r#"pods "a" is forbidden: User "system:serviceaccount:a:b" cannot get resource "pods" in API group """#,
            r#"jobs.batch is forbidden: User "Jo Doe" cannot list resource "jobs" in API group "batch""#,
            r#"forbidden: User "a" cannot get path "/apis""#,
        ];
        assert_eq!(by_authorizer.map(|message| reason(403, message)), [Reason::Forbidden; 3]);
        let by_admission = [
            r#"admission webhook "a.example.com" denied the request: you cannot use the tag latest"#,
            r#"admission webhook "a.example.com" denied the request: User "a" cannot create resource "pods" here"#,
            r#"pods "a" is forbidden: ValidatingAdmissionPolicy 'a' with binding 'a' denied request: it cannot be"#,
            r#"pods "a" is forbidden: a mirror pod cannot reference secrets"#,
        ];
        assert_eq!(by_admission.map(|message| reason(403, message)), [Reason::ApiRejected; 4]);
        assert_eq!([401, 404].map(|code| reason(code, by_admission[0])), [Reason::ApiRejected; 2]);
    }
}
