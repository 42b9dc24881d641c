//! What keeps other sites from using, framing or scripting the console.

use hyper::HeaderMap;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use weirgate_gateway::Refusal;

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
     connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

/// Browsers set both headers, and no page can change them. `SameSite` alone would not do, since to
/// a cookie every port of a host is the same site.
pub(crate) fn check_same_origin(head: &Parts) -> Result<(), Refusal> {
    let is_ours = match text(head, "sec-fetch-site") {
        Some(site) => site == "same-origin",
        // It is left out over clear text to any host but loopback.
        None => {
            let from = text(head, "origin").and_then(|origin| origin.split_once("://"));
            let host = head.uri.authority().map(|authority| authority.as_str()).or(text(head, "host"));
            from.zip(host).is_some_and(|((_, from), host)| from.eq_ignore_ascii_case(host))
        }
    };
    if is_ours {
        return Ok(());
    }
    Err(Refusal::Denied("This form was not sent from the console's own pages, so nothing was done.".into()))
}

/// Whether the browser uses TLS, which it may do with a proxy in front while we see clear text.
pub(crate) fn is_https(head: &Parts, is_tls: bool) -> bool {
    is_tls || text(head, "origin").is_some_and(|origin| origin.starts_with("https://"))
}

pub(crate) fn harden(headers: &mut HeaderMap) {
    let fixed = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With `no-referrer` a browser would send our own forms with the origin `null`.
        (header::REFERRER_POLICY, "same-origin"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    for (name, value) in fixed {
        headers.entry(name).or_insert(HeaderValue::from_static(value));
    }
}

fn text<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}
