//! The admin API over REST.

use std::time::Duration;

use bytes::{Buf as _, Bytes, BytesMut};
use futures_util::{Stream, stream};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Certificate, Client, Method, RequestBuilder, Response};
use serde_json::Value;

/// The largest message that a gateway can be set to take, as base64, and its attributes.
const MAX_LINE_BYTES: usize = 24 << 20;

#[derive(Clone)]
pub struct Admin {
    http: Client,
    endpoint: String,
    token: String,
    patience: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    /// `status` is the name of a `google.rpc.Code`, and `error` the whole of Google's error object.
    #[error("{message}")]
    Refused { http_status: u16, status: String, message: String, error: Value },
    #[error("cannot reach the gateway")]
    Unreachable(#[from] reqwest::Error),
    #[error("what answers there is not a gateway's admin port (HTTP {0})")]
    NotAGateway(u16),
}

/// A resource name as it must stand in a URL. Ids may hold `%`.
pub fn encode_path(name: &str) -> String {
    const KEPT: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(name, KEPT).to_string()
}

impl Admin {
    /// `endpoint` is `http://HOST:PORT` or `https://HOST:PORT`. Without `ca`, the system's roots are trusted.
    pub fn new(endpoint: &str, token: &str, ca: Option<&str>) -> Result<Self, AdminError> {
        let mut builder = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(10));
        if ca.is_some() || endpoint.starts_with("http:") {
            builder =
                builder.tls_certs_only(Certificate::from_pem_bundle(ca.unwrap_or_default().as_bytes())?);
        }
        Ok(Self {
            http: builder.build()?,
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.to_owned(),
            patience: Duration::ZERO,
        })
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.to_owned(), ..self.clone() }
    }

    /// A call that is over a rate is tried again, for as long as the waits add up to no more than this.
    pub fn with_patience(&self, patience: Duration) -> Self {
        Self { patience, ..self.clone() }
    }

    /// `path` follows `/v1/`, unless it starts with a slash. It is percent-encoded already.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let prefix = if path.starts_with('/') { "" } else { "/v1/" };
        self.http.request(method, format!("{}{prefix}{path}", self.endpoint)).bearer_auth(&self.token)
    }

    /// Sends a request, and leaves the body of a good reply unread.
    pub async fn send(request: RequestBuilder) -> Result<Response, AdminError> {
        let response = request.send().await?;
        let http_status = response.status().as_u16();
        if response.status().is_success() {
            return Ok(response);
        }
        let error = serde_json::from_slice::<Value>(&response.bytes().await?)
            .unwrap_or_default()
            .get("error")
            .cloned()
            .unwrap_or_default();
        let (status, message) = error["status"]
            .as_str()
            .zip(error["message"].as_str())
            .ok_or(AdminError::NotAGateway(http_status))?;
        Err(AdminError::Refused {
            http_status,
            status: status.to_owned(),
            message: message.to_owned(),
            error,
        })
    }

    /// A null `body` is left out.
    pub async fn call(&self, method: Method, path: &str, body: Value) -> Result<Value, AdminError> {
        let (body, mut patience) =
            (Bytes::from(if body.is_null() { String::new() } else { body.to_string() }), self.patience);
        loop {
            let request = self.request(method.clone(), path).header("content-type", "application/json");
            let error = match Self::send(request.body(body.clone())).await {
                Ok(response) => return parse(&response.bytes().await?),
                Err(error) => error,
            };
            let Some(delay) = error.retry_delay().filter(|delay| *delay <= patience) else {
                return Err(error);
            };
            patience -= delay;
            tokio::time::sleep(delay).await;
        }
    }

    /// A reply that goes on, one JSON value a line.
    pub async fn lines(
        &self,
        path: &str,
    ) -> Result<impl Stream<Item = Result<Value, AdminError>> + use<>, AdminError> {
        let response = Self::send(self.request(Method::GET, path)).await?;
        Ok(stream::try_unfold((response, BytesMut::new()), async |(mut response, mut unread)| {
            loop {
                match unread.iter().position(|&byte| byte == b'\n') {
                    Some(0) => unread.advance(1),
                    Some(end) => return Ok(Some((parse(&unread.split_to(end))?, (response, unread)))),
                    None if unread.len() > MAX_LINE_BYTES => return Err(AdminError::NotAGateway(200)),
                    None => match response.chunk().await? {
                        Some(chunk) => unread.extend_from_slice(&chunk),
                        None => return Ok(None),
                    },
                }
            }
        }))
    }

    pub async fn get(&self, path: &str) -> Result<Value, AdminError> {
        self.call(Method::GET, path, Value::Null).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Result<Value, AdminError> {
        self.call(Method::POST, path, body).await
    }

    pub async fn put(&self, path: &str, body: Value) -> Result<Value, AdminError> {
        self.call(Method::PUT, path, body).await
    }

    pub async fn patch(&self, path: &str, body: Value) -> Result<Value, AdminError> {
        self.call(Method::PATCH, path, body).await
    }

    pub async fn delete(&self, path: &str) -> Result<Value, AdminError> {
        self.call(Method::DELETE, path, Value::Null).await
    }
}

fn parse(json: &[u8]) -> Result<Value, AdminError> {
    serde_json::from_slice(json).map_err(|_| AdminError::NotAGateway(200))
}

impl AdminError {
    /// How long to wait, if the call was over a rate and waiting helps.
    fn retry_delay(&self) -> Option<Duration> {
        let Self::Refused { http_status: 429, error, .. } = self else { return None };
        let delay = error["details"].as_array()?.iter().find_map(|detail| detail["retryDelay"].as_str())?;
        Some(Duration::from_secs(delay.strip_suffix('s')?.parse::<u64>().ok()?.max(1)))
    }

    /// The name of the `google.rpc.Code`, or nothing if the gateway did not answer.
    pub fn status(&self) -> &str {
        if let Self::Refused { status, .. } = self { status } else { "" }
    }
}
