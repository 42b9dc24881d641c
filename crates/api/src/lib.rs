//! The device manager, Pub/Sub and limits APIs. Each method is written once, as a function from a
//! request message to a reply, and `methods` serves it as REST and as gRPC.

mod device_manager;
mod grpc;
mod json;
mod limits;
mod methods;
mod metrics;
mod operations;
mod paging;
mod pubsub;
mod rest;

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt as _;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::{Request, Response};
use tokio_util::sync::CancellationToken;
use weirgate_gateway::{Caller, Gateway, Refusal, Visitor};
use weirgate_rest::{Reply, bearer, error_reply, json_reply};

pub use crate::pubsub::push_forever;

pub type Body = UnsyncBoxBody<Bytes, tonic::Status>;

/// Of one request, as JSON or protobuf.
const MAX_REQUEST_BYTES: usize = 4 << 20;

pub struct Api {
    gateway: Arc<Gateway>,
    stopping: CancellationToken,
    methods: methods::Methods,
}

/// What every method is given.
#[derive(Clone)]
struct Call {
    gateway: Arc<Gateway>,
    caller: Caller,
    stopping: CancellationToken,
}

impl Api {
    /// Streams and long polls end when `stopping` is cancelled.
    pub fn new(gateway: Arc<Gateway>, stopping: CancellationToken) -> Self {
        Self { gateway, stopping, methods: methods::Methods::all() }
    }

    /// Whether the request is for [`answer`](Self::answer), rather than for the console.
    pub fn serves<B>(request: &Request<B>) -> bool {
        is_grpc(request) || request.uri().path().starts_with("/v1/") || request.uri().path() == "/metrics"
    }

    /// The answer to `/healthz` or `/readyz`, which need no token.
    ///
    /// A full disk leaves the gateway ready, because its consumers must still reach it to drain it.
    pub fn health(&self, path: &str) -> Option<Reply> {
        if !matches!(path, "/healthz" | "/readyz") {
            return None;
        }
        if path == "/readyz" && self.stopping.is_cancelled() {
            return Some(error_reply(&Refusal::ShuttingDown));
        }
        let health = self.gateway.health();
        if let Some(why) = health.cluster.and_then(|cluster| cluster.trouble).filter(|_| path == "/readyz") {
            return Some(error_reply(&Refusal::Unavailable(why)));
        }
        let is_out_of_touch = health.cluster.is_some_and(|cluster| cluster.trouble.is_some());
        let status = if health.disk_is_full || health.disk_is_failing || is_out_of_touch {
            "not acknowledging devices"
        } else {
            "ok"
        };
        Some(json_reply(format!("{{\"status\":\"{status}\"}}\n")))
    }

    pub async fn answer(&self, request: Request<Incoming>, visitor: &Visitor) -> Response<Body> {
        let secret = String::from_utf8_lossy(bearer(request.headers()));
        let call = self.gateway.operator(&secret).map(|caller| {
            visitor.signed_in();
            Call { gateway: self.gateway.clone(), caller, stopping: self.stopping.clone() }
        });
        match call {
            Ok(call) if is_grpc(&request) => grpc::answer(&self.methods, call, request).await,
            Ok(call) => rest::answer(&self.methods, call, request)
                .await
                .unwrap_or_else(|refusal| boxed(error_reply(&refusal))),
            Err(refusal) => refuse(&request, &refusal),
        }
    }
}

/// A refusal in the protocol of the request.
pub fn refuse<B>(request: &Request<B>, refusal: &Refusal) -> Response<Body> {
    if is_grpc(request) { grpc::refuse(refusal) } else { boxed(error_reply(refusal)) }
}

pub fn boxed<B>(reply: Response<B>) -> Response<Body>
where
    B: hyper::body::Body<Data = Bytes, Error = Infallible> + Send + 'static,
{
    reply.map(|body| body.map_err(|never| match never {}).boxed_unsync())
}

fn is_grpc<B>(request: &Request<B>) -> bool {
    request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

impl Call {
    /// Ready when something long-lived must end.
    async fn interrupted(&self) -> Refusal {
        tokio::select! {
            refusal = self.caller.revoked() => refusal,
            () = self.stopping.cancelled() => Refusal::ShuttingDown,
        }
    }
}
