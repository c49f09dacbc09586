//! The client, and what its errors mean for a run.

use std::time::Duration;

use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Builder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::runtime::watcher;
use kube::{Client, Config, Error};
use tower::{BoxError, ServiceBuilder};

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
    client.map_err(|error| unusable(&error))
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
            401 => Reason::Forbidden.failed("the API server does not accept our credentials").hint("Log in again."),
            // Admission control answers with 403 too.
            403 if message.contains(" cannot ") => Reason::Forbidden.failed(message),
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
            WatchError(status) => Error::Api(status).into(),
            NoResourceVersion => Reason::ApiUnavailable.temporary(error),
        }
    }
}
