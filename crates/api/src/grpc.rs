//! gRPC framing and statuses around the methods.

use std::collections::HashMap;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf as _, BufMut as _, Bytes};
use http_body_util::BodyExt as _;
use hyper::body::Incoming;
use hyper::{Request, Response};
use tonic::Status;
use tonic::codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::codegen::Service;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;
use tonic_types::StatusExt as _;
use weirgate_gateway::Refusal;
use weirgate_rest::ErrorDetails;

use crate::methods::Methods;
use crate::{Body, Call, MAX_REQUEST_BYTES, pubsub};

pub(crate) async fn answer(methods: &Methods, call: Call, request: Request<Incoming>) -> Response<Body> {
    let path = request.uri().path();
    let response = if let Some(handler) = methods.grpc.get(path) {
        let unary = |request: tonic::Request<Bytes>| {
            let work = handler(call.clone(), request.into_inner());
            async { work.await.map(tonic::Response::new).map_err(|refusal| status(&refusal)) }
        };
        framing(Encoded).unary(Once(unary), request).await
    } else if path == "/google.pubsub.v1.Subscriber/StreamingPull" {
        let streaming = |request: tonic::Request<_>| {
            std::future::ready(Ok(tonic::Response::new(pubsub::streaming_pull(
                call.clone(),
                request.into_inner(),
            ))))
        };
        framing(ProstCodec::default()).streaming(Once(streaming), request).await
    } else {
        return refuse(&Refusal::Unimplemented(format!("The method {}", Refusal::quote(path))));
    };
    response.map(|body| body.boxed_unsync())
}

pub(crate) fn refuse(refusal: &Refusal) -> Response<Body> {
    status(refusal).into_http()
}

pub(crate) fn status(refusal: &Refusal) -> Status {
    let (ErrorDetails { info, retry_seconds, violation }, mut details) =
        (ErrorDetails::of(refusal), tonic_types::ErrorDetails::new());
    if let Some((reason, metadata)) = info {
        let metadata: HashMap<_, _> =
            metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        details.set_error_info(reason, ErrorDetails::DOMAIN, metadata);
    }
    if let Some(seconds) = retry_seconds {
        details.set_retry_info(Some(Duration::from_secs(seconds)));
    }
    if let Some((field, rule)) = violation {
        details.add_bad_request_violation(field, rule);
    }
    Status::with_error_details((refusal.code() as i32).into(), refusal.to_string(), details)
}

fn framing<C: Codec>(codec: C) -> Grpc<C> {
    Grpc::new(codec).accept_compressed(CompressionEncoding::Gzip).max_decoding_message_size(MAX_REQUEST_BYTES)
}

/// A closure as the service that tonic calls for one request.
struct Once<F>(F);

impl<F, Request, Reply, Work> Service<Request> for Once<F>
where
    F: FnMut(Request) -> Work,
    Work: Future<Output = Result<Reply, Status>>,
{
    type Response = Reply;
    type Error = Status;
    type Future = Work;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Work {
        (self.0)(request)
    }
}

/// Leaves messages encoded, so that one instance of tonic's machinery serves every unary method.
#[derive(Clone, Copy)]
struct Encoded;

impl Codec for Encoded {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
