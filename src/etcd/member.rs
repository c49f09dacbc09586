//! Talking to one member, at its pod's address: a Service could answer for any of them.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etcd_client::{Certificate, Channel, Client, Identity, TlsOptions};
use k8s_openapi::api::core::v1::Pod;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic::Code;
use tonic::transport::Endpoint;

use super::Database;
use super::access::Access;
use super::layout::Contact;
use crate::failure::{Failure, Reason, Result, chain};
use crate::k8s;
use crate::retry::Pauses;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A member that is starting holds a call until it serves, which takes a joining one 7 seconds.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a member gave no useful answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// No etcd runs there.
    Down(String),
    /// Something may well run there, but the network or TLS keeps us from it.
    Blocked(String),
    /// It runs, but is starting, or has no quorum.
    Silent,
    Denied(String),
    Compacted,
    /// It has answered, but cannot do this now.
    Busy(String),
}

pub type Answer<T> = Result<T, Trouble>;

impl std::fmt::Display for Trouble {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Down(why) | Self::Blocked(why) | Self::Denied(why) | Self::Busy(why) => f.write_str(why),
            Self::Silent => f.write_str("no answer: it is starting, or has no quorum"),
            Self::Compacted => f.write_str("the revision has been compacted"),
        }
    }
}

impl From<etcd_client::Error> for Trouble {
    fn from(error: etcd_client::Error) -> Self {
        let etcd_client::Error::GRpcStatus(status) = error else { return Self::Blocked(chain(&error)) };
        let message = status.message().to_owned();
        match status.code() {
            // Only an error from below gRPC has a source.
            _ if let Some(cause) = std::error::Error::source(&status) => Self::Blocked(chain(cause)),
            Code::Unauthenticated | Code::PermissionDenied => Self::Denied(message),
            _ if ["authentication failed", "user name is empty", "permission denied"]
                .iter()
                .any(|it| message.contains(it)) =>
            {
                Self::Denied(message)
            }
            Code::OutOfRange if message.contains("compacted") => Self::Compacted,
            _ => Self::Busy(message),
        }
    }
}

impl Trouble {
    pub fn failure(self, pod: &str) -> Failure {
        match self {
            Self::Denied(_) => Reason::EtcdRejected.failed(format!("{pod} does not let us in: {self}")),
            _ => Reason::EtcdUnavailable.temporary(format!("{pod}: {self}")),
        }
    }
}

/// Bounds a call. Without quorum, etcd answers many with nothing at all.
pub async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, etcd_client::Error>>) -> Answer<T> {
    Ok(timeout(limit, call).await.map_err(|_| Trouble::Silent)??)
}

/// A connection that is signed in, if the member wants that. `patience` bounds the signing in.
pub async fn connect(pod: Option<&Pod>, contact: &Contact, access: &Access, patience: Duration) -> Answer<Client> {
    let pod = pod.ok_or_else(|| Trouble::Down("it has no pod".into()))?;
    let ip: Option<IpAddr> = pod.status.as_ref().and_then(|status| status.pod_ip.as_ref()?.parse().ok());
    let address = SocketAddr::new(ip.ok_or_else(|| Trouble::Down(k8s::pod_state(pod)))?, contact.port);
    // gRPC's errors do not tell a closed port from a blocked one.
    match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
        Ok(Ok(_)) => {}
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {
            return Err(Trouble::Down(format!("{}, and not listening", k8s::pod_state(pod))));
        }
        Ok(Err(error)) => return Err(Trouble::Blocked(format!("{address}: {error}"))),
        Err(_) => return Err(Trouble::Blocked(format!("{address} does not answer"))),
    }

    let endpoint = endpoint(address, contact, access).map_err(|error| Trouble::Blocked(chain(&error)))?;
    let mut client = Client::from_channel(Channel::Tonic(endpoint.connect_lazy()), None).await?;
    for (user, password) in access.logins.iter().filter_map(|login| Some((login.user.clone(), login.password.clone()?)))
    {
        match within(patience, client.update_user(Some((user, password)))).await {
            Ok(()) => return Ok(client),
            Err(Trouble::Denied(_)) => {}
            Err(Trouble::Busy(why)) if why.contains("authentication is not enabled") => break,
            Err(trouble) => return Err(trouble),
        }
    }
    client.update_user(None).await?;
    Ok(client)
}

fn endpoint(address: SocketAddr, contact: &Contact, access: &Access) -> Result<Endpoint, tonic::transport::Error> {
    let scheme = if contact.tls { "https" } else { "http" };
    // etcd drops a client that pings more often than every five seconds.
    let endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))?
        .connect_timeout(10 * CONNECT_TIMEOUT)
        .http2_keep_alive_interval(Duration::from_secs(20))
        .initial_stream_window_size(4 << 20)
        .initial_connection_window_size(4 << 20);
    if !contact.tls {
        return Ok(endpoint);
    }
    let mut tls = TlsOptions::new().domain_name(contact.host.clone().unwrap_or_else(|| address.ip().to_string()));
    tls = tls.ca_certificates(access.ca.iter().map(Certificate::from_pem));
    if let Some((certificate, key)) = &access.identity {
        tls = tls.identity(Identity::from_pem(certificate, key));
    }
    endpoint.tls_config(tls)
}

impl Database {
    /// Asks a member until `ask` has its answer. etcd has nothing to watch for this, so it polls, and the runner's
    /// deadline ends it. `ask` is given the connection or the reason why there is none.
    pub(super) async fn eventually<T>(
        &self,
        contact: &Contact,
        access: &Access,
        what: &str,
        ask: impl AsyncFn(Answer<Client>, Option<&Pod>) -> Answer<T>,
    ) -> Result<T> {
        let mut pauses = Pauses::between(Duration::from_millis(20), Duration::from_millis(200));
        self.progress().waiting(what);
        loop {
            let pod = self.api::<Pod>().get_opt(&contact.pod).await?;
            match ask(connect(pod.as_ref(), contact, access, CALL_TIMEOUT).await, pod.as_ref()).await {
                Ok(answer) => return Ok(answer),
                Err(denied @ Trouble::Denied(_)) => return Err(denied.failure(&contact.pod)),
                Err(trouble) => self.progress().waiting(format_args!("{what} ({trouble})")),
            }
            pauses.pause().await;
        }
    }
}
