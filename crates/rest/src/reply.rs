use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use hyper::{HeaderMap, Response, StatusCode};
use serde_json::{Map, Value, json};
use weirgate_gateway::{Code, Refusal};

pub type Reply = Response<Full<Bytes>>;

/// The token of an `authorization: Bearer` header, or nothing.
pub fn bearer(headers: &HeaderMap) -> &[u8] {
    let value = headers.get(AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
    value
        .split_at_checked(7)
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
        .map_or(&[], |(_, token)| token.trim_ascii())
}

pub fn json_reply(json: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(json.into()));
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json; charset=UTF-8"));
    reply
}

/// The HTTP status, and the name of the code.
pub fn http_status(code: Code) -> (StatusCode, &'static str) {
    match code {
        Code::InvalidArgument => (StatusCode::BAD_REQUEST, "INVALID_ARGUMENT"),
        Code::DeadlineExceeded => (StatusCode::GATEWAY_TIMEOUT, "DEADLINE_EXCEEDED"),
        Code::NotFound => (StatusCode::NOT_FOUND, "NOT_FOUND"),
        Code::AlreadyExists => (StatusCode::CONFLICT, "ALREADY_EXISTS"),
        Code::PermissionDenied => (StatusCode::FORBIDDEN, "PERMISSION_DENIED"),
        Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "RESOURCE_EXHAUSTED"),
        Code::FailedPrecondition => (StatusCode::BAD_REQUEST, "FAILED_PRECONDITION"),
        Code::Aborted => (StatusCode::CONFLICT, "ABORTED"),
        Code::OutOfRange => (StatusCode::BAD_REQUEST, "OUT_OF_RANGE"),
        Code::Unimplemented => (StatusCode::NOT_IMPLEMENTED, "UNIMPLEMENTED"),
        Code::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL"),
        Code::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "UNAVAILABLE"),
        Code::Unauthenticated => (StatusCode::UNAUTHORIZED, "UNAUTHENTICATED"),
    }
}

/// The `google.rpc` details of a refusal. REST and gRPC carry the same.
pub struct ErrorDetails<'a> {
    /// The reason and metadata of an `ErrorInfo` in the domain `weirgate`.
    pub info: Option<(String, Vec<(&'static str, String)>)>,
    pub retry_seconds: Option<u64>,
    /// The field and description of a `BadRequest`.
    pub violation: Option<(&'a str, &'a str)>,
}

impl<'a> ErrorDetails<'a> {
    pub const DOMAIN: &'static str = "weirgate";

    pub fn of(refusal: &'a Refusal) -> Self {
        Self {
            info: (refusal.code() == Code::ResourceExhausted)
                .then(|| (refusal.reason().as_str().to_ascii_uppercase(), refusal.details())),
            retry_seconds: match refusal {
                Refusal::Quota(exceeded) => exceeded.retry_after_seconds(),
                Refusal::Unavailable(_) | Refusal::ShuttingDown => Some(1),
                _ => None,
            },
            violation: if let Refusal::Invalid { field, rule } = refusal {
                Some((field, rule))
            } else {
                None
            },
        }
    }
}

pub fn error_reply(refusal: &Refusal) -> Reply {
    let ((status, name), ErrorDetails { info, retry_seconds, violation }) =
        (http_status(refusal.code()), ErrorDetails::of(refusal));
    let kind = |name: &str| format!("type.googleapis.com/google.rpc.{name}");
    let info = info.map(|(reason, metadata)| {
        let metadata: Map<_, _> = metadata.into_iter().map(|(key, value)| (key.to_owned(), value.into())).collect();
        json!({ "@type": kind("ErrorInfo"), "domain": ErrorDetails::DOMAIN, "reason": reason, "metadata": metadata })
    });
    let retry = retry_seconds
        .map(|seconds| json!({ "@type": kind("RetryInfo"), "retryDelay": format!("{seconds}s") }));
    let violation = violation.map(|(field, rule)| json!({ "@type": kind("BadRequest"), "fieldViolations": [{ "field": field, "description": rule }] }));
    let details: Vec<Value> = [info, retry, violation].into_iter().flatten().collect();
    let error = json!({ "error": { "code": status.as_u16(), "status": name, "message": refusal.to_string(), "details": details } });

    let mut reply = json_reply(format!("{error:#}\n"));
    *reply.status_mut() = status;
    reply.headers_mut().extend(retry_seconds.map(|seconds| (RETRY_AFTER, seconds.into())));
    if status == StatusCode::UNAUTHORIZED {
        reply.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    reply
}
