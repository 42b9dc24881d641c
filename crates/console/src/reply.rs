//! HTTP replies, and the files that are compiled in.

use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash as _, Hasher as _};
use std::sync::LazyLock;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt as _, Full};
use hyper::header::{CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_TYPE, HeaderValue, LOCATION};
use hyper::http::request::Parts;
use hyper::{Response, StatusCode};
use maud::{Markup, html};
use weirgate_gateway::{Code, Refusal};
use weirgate_rest::http_status;

use crate::ui::layout::Page;
use crate::ui::widgets::{Tone, callout};

pub type Body = UnsyncBoxBody<Bytes, Infallible>;
pub type Reply = Response<Body>;

const STYLE: &str = concat!(
    include_str!("../assets/base.css"),
    include_str!("../assets/layout.css"),
    include_str!("../assets/parts.css"),
);
const ASSETS: [(&str, &str, &str); 3] = [
    ("console.css", "text/css; charset=utf-8", STYLE),
    ("console.js", "text/javascript; charset=utf-8", include_str!("../assets/console.js")),
    ("icon.svg", "image/svg+xml", include_str!("../assets/icon.svg")),
];

/// Named after the contents, so that browsers can keep them and still see an upgrade.
pub(crate) static ASSET_FOLDER: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    ASSETS.hash(&mut hasher);
    format!("/assets/{:016x}/", hasher.finish())
});

/// The console's script asks for parts of pages, and follows redirects itself.
pub(crate) fn is_for_script(head: &Parts) -> bool {
    head.headers.contains_key("x-console-script")
}

pub(crate) fn with_type(content_type: &'static str, body: Body) -> Reply {
    let mut reply = Response::new(body);
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

pub(crate) fn html(status: StatusCode, markup: Markup) -> Reply {
    let mut reply = with_type("text/html; charset=utf-8", whole(markup.into_string()));
    *reply.status_mut() = status;
    reply
}

pub(crate) fn redirect(head: &Parts, to: &str) -> Reply {
    let mut reply = Response::new(whole(""));
    *reply.status_mut() = if is_for_script(head) { StatusCode::NO_CONTENT } else { StatusCode::SEE_OTHER };
    reply.headers_mut().insert(LOCATION, HeaderValue::try_from(to).unwrap_or(HeaderValue::from_static("/")));
    reply
}

pub(crate) fn asset(path: &str) -> Option<Reply> {
    let wanted = path.strip_prefix(ASSET_FOLDER.as_str())?;
    let (_, content_type, contents) = ASSETS.into_iter().find(|(name, ..)| *name == wanted)?;
    let mut reply = with_type(content_type, whole(contents));
    reply.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("max-age=31536000, immutable"));
    Some(reply)
}

pub(crate) fn download(name: &str, contents: String) -> Reply {
    let mut reply = with_type("application/octet-stream", whole(contents));
    let disposition = HeaderValue::try_from(format!("attachment; filename={name}"));
    reply.headers_mut().extend(disposition.map(|value| (CONTENT_DISPOSITION, value)));
    reply
}

/// With the status that the API would give. The script shows it inside the form that caused it.
pub(crate) fn refusal(head: &Parts, refusal: &Refusal, frame: impl FnOnce(Page) -> Markup) -> Reply {
    let (status, _) = http_status(refusal.code());
    if is_for_script(head) {
        return html(status, callout(Tone::Bad, html! { (refusal) }));
    }
    let title = match refusal.code() {
        Code::NotFound => "Not found",
        Code::PermissionDenied | Code::Unauthenticated => "Not allowed",
        Code::ResourceExhausted => "Over a limit",
        Code::Internal | Code::Unavailable | Code::DeadlineExceeded => "The gateway could not do this",
        _ => "That did not work",
    };
    html(status, frame(Page::message(title, html! { p { (refusal) } })))
}

fn whole(contents: impl Into<Bytes>) -> Body {
    Full::new(contents.into()).boxed_unsync()
}
