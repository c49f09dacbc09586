//! Every rejection of one of our own calls passes through here, and loses the object's values before anything reads it.

use std::time::Duration;

use http::{Method, Request, Response, StatusCode};
use kube::client::Body;
use kube::{Client, Error};
use serde_json::Value;

use super::redact::{Values, redact_blindly};

/// For the look at the live object, which only makes the message more useful.
const PATIENCE: Duration = Duration::from_secs(3);

pub fn redacting(client: Client) -> Client {
    let namespace = client.default_namespace().to_owned();
    Client::new(tower::service_fn(move |request| send(client.clone(), request)), namespace)
}

async fn send(client: Client, request: Request<Body>) -> Result<Response<Body>, Error> {
    let method = request.method().clone();
    let uri = request.uri().clone();
    let sent = request.body().try_clone();
    let response = client.send(request).await?;
    if !response.status().is_client_error() && !response.status().is_server_error() {
        return Ok(response);
    }

    let (mut head, body) = response.into_parts();
    let body = body.collect_bytes().await?;
    let mut status = serde_json::from_slice::<Value>(&body).ok().filter(|status| status["message"].is_string());
    let text = String::from_utf8_lossy(&body);
    let message = status.as_ref().and_then(|status| status["message"].as_str()).unwrap_or(&text);

    // Admission judges the whole object and the one before it, and a patch or a delete sends neither.
    let is_routine = matches!(head.status, StatusCode::NOT_FOUND | StatusCode::CONFLICT | StatusCode::UNAUTHORIZED)
        || matches!(head.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
    let before = match method {
        Method::POST => Some(Value::Null),
        Method::PUT | Method::PATCH | Method::DELETE if !is_routine => live(&client, uri.path()).await,
        _ => None,
    };
    let message = match (json(sent).await, before) {
        (Some(sent), Some(before)) => Values::of([&sent, &before]).redact(message),
        _ => redact_blindly(message),
    };

    let body = match &mut status {
        Some(status) => {
            status["message"] = message.into();
            // They repeat the message, piece by piece.
            status.get_mut("details").and_then(Value::as_object_mut).map(|details| details.remove("causes"));
            status.to_string()
        }
        None => message,
    };
    head.headers.remove(http::header::CONTENT_LENGTH);
    Ok(Response::from_parts(head, body.into_bytes().into()))
}

async fn json(body: Option<Body>) -> Option<Value> {
    serde_json::from_slice(&body?.collect_bytes().await.ok()?).ok()
}

async fn live(client: &Client, path: &str) -> Option<Value> {
    let read = client.request(Request::get(path).body(Vec::new()).ok()?);
    tokio::time::timeout(PATIENCE, read).await.ok()?.ok()
}
