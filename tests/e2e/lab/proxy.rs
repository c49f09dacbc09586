//! A proxy before the real API server or the real S3 server, which logs requests and spoils those that it is told to.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use kube::client::Body;
use kube::{Client, Config};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Notify;

use super::{NODE, S3, eventually};

#[derive(Clone, Debug)]
pub struct Call {
    pub method: String,
    pub path: String,
    pub query: String,
    pub headers: HeaderMap,
    /// Null unless it is JSON.
    pub body: Value,
    /// 0 until the server has answered.
    pub status: u16,
}

impl Call {
    pub fn is(&self, method: &str, part_of_path: &str) -> bool {
        self.method == method && self.path.contains(part_of_path)
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// As against Velero's.
    pub fn is_stepbacks(&self) -> bool {
        !self.header("user-agent").contains("aws-sdk-go")
    }

    pub fn is_write(&self) -> bool {
        !matches!(&*self.method, "GET" | "HEAD") && !self.path.contains("selfsubject")
    }

    pub fn has_landed(&self) -> bool {
        self.is_write() && (200..300).contains(&self.status)
    }
}

pub enum Fault {
    None,
    /// Answers with this status, in the server's place.
    Reject(u16),
    /// Answers with this status, header and body, in the server's place.
    Answer(u16, (&'static str, &'static str), String),
    /// Sends the server this body instead.
    Rewrite(Value),
    /// Neither passes it on nor answers.
    Hold,
    /// Holds it until [`Proxy::resume`].
    Pause,
    /// Passes on half of the answer, and then breaks the connection, or else falls silent.
    Half {
        breaks: bool,
    },
    /// Passes it on, and never answers.
    HoldAnswer,
    /// Passes it on, and breaks the connection.
    LoseAnswer,
}

type Error = Box<dyn std::error::Error + Send + Sync>;
type Rule = Box<dyn FnMut(&Call) -> Fault + Send>;

#[derive(Clone)]
pub struct Proxy {
    pub url: String,
    upstream: Client,
    is_api: bool,
    resumed: Arc<Notify>,
    state: Arc<Mutex<State>>,
}

struct State {
    rule: Rule,
    calls: Vec<Call>,
    held: Vec<Call>,
}

fn boxed(body: Body) -> UnsyncBoxBody<Bytes, Error> {
    body.map_err(Error::from).boxed_unsync()
}

impl Proxy {
    /// Clients keep their own tokens, and so their own rights. The server is told to refuse unknown fields.
    pub async fn to_api() -> Self {
        let mut config = super::config().await;
        config.auth_info = Default::default();
        Self::start(config, true).await
    }

    pub async fn to_s3() -> Self {
        Self::to(S3).await
    }

    pub async fn to(store: &str) -> Self {
        Self::start(Config::new(store.parse().unwrap()), false).await
    }

    async fn start(mut config: Config, is_api: bool) -> Self {
        config.default_retry = false;
        let listener = TcpListener::bind((NODE, 0)).await.unwrap();
        let proxy = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            upstream: Client::try_from(config).unwrap(),
            is_api,
            resumed: Arc::default(),
            state: Arc::new(Mutex::new(State { rule: Box::new(|_| Fault::None), calls: vec![], held: vec![] })),
        };
        let server = proxy.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let server = server.clone();
                let service = hyper::service::service_fn(move |request| server.clone().serve(request));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service)
                        .with_upgrades(),
                );
            }
        });
        proxy
    }

    pub fn rule(&self, rule: impl FnMut(&Call) -> Fault + Send + 'static) {
        self.state.lock().unwrap().rule = Box::new(rule);
    }

    /// Spoils the first call that `is_it` picks, and no other.
    pub fn once(&self, fault: Fault, is_it: impl Fn(&Call) -> bool + Send + 'static) {
        let mut fault = Some(fault);
        self.rule(move |call| fault.take_if(|_| is_it(call)).unwrap_or(Fault::None));
    }

    pub fn heal(&self) {
        self.rule(|_| Fault::None);
    }

    pub fn resume(&self) {
        self.resumed.notify_one();
    }

    pub fn calls(&self) -> Vec<Call> {
        self.state.lock().unwrap().calls.clone()
    }

    pub fn landed(&self, method: &str, part_of_path: &str) -> Vec<Call> {
        self.calls().into_iter().filter(|call| call.has_landed() && call.is(method, part_of_path)).collect()
    }

    pub fn take_held(&self) -> Option<Call> {
        self.state.lock().unwrap().held.pop()
    }

    pub async fn await_held(&self) -> Call {
        eventually("the proxy to hold a call", async || self.take_held()).await
    }

    async fn serve(self, mut request: Request<Incoming>) -> Result<Response<UnsyncBoxBody<Bytes, Error>>, Error> {
        let upgrade = hyper::upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        let mut body = body.collect().await?.to_bytes();
        let call = Call {
            method: head.method.to_string(),
            path: head.uri.path().to_owned(),
            query: head.uri.query().unwrap_or_default().to_owned(),
            headers: head.headers.clone(),
            body: serde_json::from_slice(&body).unwrap_or_default(),
            status: 0,
        };
        let (index, fault) = {
            let mut state = self.state.lock().unwrap();
            state.calls.push(call.clone());
            (state.calls.len() - 1, (state.rule)(&call))
        };
        match &fault {
            Fault::Reject(code) => {
                return Ok(Response::builder().status(*code).body(boxed(self.rejection(*code).into()))?);
            }
            Fault::Answer(code, (name, value), text) => {
                return Ok(Response::builder()
                    .status(*code)
                    .header(*name, *value)
                    .body(boxed(Bytes::from(text.clone()).into()))?);
            }
            Fault::Pause => {
                self.state.lock().unwrap().held.push(call.clone());
                self.resumed.notified().await;
            }
            Fault::Hold => self.hold(call.clone()).await,
            Fault::Rewrite(other) => {
                head.headers.remove("content-length");
                body = other.to_string().into();
                self.state.lock().unwrap().calls[index].body = other.clone();
            }
            _ => {}
        }
        if self.is_api && matches!(&*call.method, "POST" | "PUT" | "PATCH") {
            head.uri = format!("{}?{}&fieldValidation=Strict", call.path, call.query).parse()?;
        }
        let mut response = self.upstream.send(Request::from_parts(head, body.into())).await?;
        self.state.lock().unwrap().calls[index].status = response.status().as_u16();
        if response.status() == 101 {
            let theirs = hyper::upgrade::on(&mut response);
            tokio::spawn(async {
                let (ours, theirs) = tokio::try_join!(upgrade, theirs).ok()?;
                tokio::io::copy_bidirectional(&mut TokioIo::new(ours), &mut TokioIo::new(theirs)).await.ok()
            });
        }
        match fault {
            Fault::HoldAnswer => self.hold(Call { status: response.status().as_u16(), ..call }).await,
            Fault::Half { breaks } => {
                let (head, body) = response.into_parts();
                let mut half = body.collect().await?.to_bytes();
                half.truncate(half.len() / 2);
                let end = async move {
                    // Long enough for the half to have left.
                    tokio::time::sleep(Duration::from_secs(if breaks { 1 } else { 999 })).await;
                    Err("broken".into())
                };
                let frames = stream::iter([Ok(Frame::data(half))]).chain(stream::once(end));
                return Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()));
            }
            Fault::LoseAnswer => return Err("lost".into()),
            _ => {}
        }
        Ok(response.map(boxed))
    }

    async fn hold(&self, call: Call) {
        self.state.lock().unwrap().held.push(call);
        std::future::pending().await
    }

    fn rejection(&self, code: u16) -> Bytes {
        match self.is_api {
            true => json!({"kind": "Status", "status": "Failure", "code": code, "message": "injected fault"})
                .to_string()
                .into(),
            false => "<Error><Code>Injected</Code><Message>injected fault</Message></Error>".into(),
        }
    }
}
