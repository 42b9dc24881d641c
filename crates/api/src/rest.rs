//! A REST request as one JSON object: its body, its query and the name in its path.

use std::collections::BTreeMap;

use hyper::body::Incoming;
use hyper::{Request, Response};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};
use weirgate_gateway::Refusal;
use weirgate_rest::{json_reply, read_body};

use crate::json::is_same_name;
use crate::methods::{Methods, Route};
use crate::{Body, Call, MAX_REQUEST_BYTES, boxed, metrics, pubsub};

/// Google's clients may add these to any call, along with anything that starts with `$`.
const STANDARD_PARAMETERS: [&str; 9] = [
    "alt",
    "prettyPrint",
    "fields",
    "key",
    "access_token",
    "oauth_token",
    "quotaUser",
    "uploadType",
    "upload_protocol",
];

pub(crate) async fn answer(
    methods: &Methods,
    call: Call,
    request: Request<Incoming>,
) -> Result<Response<Body>, Refusal> {
    let (head, mut body) = request.into_parts();
    let Some(path) = head.uri.path().strip_prefix("/v1/") else {
        return metrics::scrape(&call).await.map(boxed);
    };
    if let Some(topic) = path.strip_suffix(":watch") {
        return pubsub::watch(call, &decode_name(topic)?).await;
    }
    // A route with a suffix goes first, since a `*` would also match an id with `:verb` behind it.
    let matching = methods
        .rest
        .iter()
        .filter_map(|(route, handler)| Some((route, handler, route.name_in(head.method.as_str(), path)?)));
    let (route, handler, name) =
        matching.min_by_key(|(route, ..)| route.suffix.is_empty()).ok_or_else(|| {
            Refusal::NotFound(format!("The method {} {}", head.method, Refusal::quote(head.uri.path())))
        })?;

    let body = read_body(&head.headers, &mut body, MAX_REQUEST_BYTES, &call.gateway.budget).await?;
    let body = body.ok_or_else(|| Refusal::invalid("The body", "must have at most 4 MB"))?;
    let query = head.uri.query().unwrap_or_default();
    let reply = handler(call, assemble(route, decode_name(name)?, query, &body.bytes)?).await?;
    Ok(boxed(json_reply(if query.contains("prettyPrint=false") {
        reply.to_string()
    } else {
        format!("{reply:#}\n")
    })))
}

/// Decoded once. A `+` stays a `+`, and an encoded slash is never a separator.
fn decode_name(name: &str) -> Result<String, Refusal> {
    if name.to_ascii_lowercase().contains("%2f") {
        return Err(Refusal::invalid("The path", "must not hold an encoded slash"));
    }
    Ok(percent_decode_str(name).decode_utf8_lossy().into_owned())
}

fn assemble(route: &Route, name: String, query: &str, body: &[u8]) -> Result<Value, Refusal> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
    let body: Map<_, _> = match body {
        [] => Map::new(),
        text => serde_json::from_slice(text)
            .map_err(|error| Refusal::invalid("The body", format_args!("is not a JSON object: {error}")))?,
    };
    let mut request =
        if route.body.is_empty() { body } else { Map::from_iter([(route.body.clone(), body.into())]) };

    let mut parameters = BTreeMap::<_, Vec<Value>>::new();
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        if !key.starts_with('$') && !STANDARD_PARAMETERS.contains(&&*key) {
            parameters.entry(key).or_default().push(value.into());
        }
    }
    if parameters.len() > 32 {
        return Err(Refusal::invalid("The query", "must have at most 32 different parameters"));
    }
    for (path, mut values) in parameters {
        set(&mut request, &path, if values.len() == 1 { values.remove(0) } else { values.into() })?;
    }
    set(&mut request, &route.field, name.into())?;
    Ok(request.into())
}

/// Puts `value` at a dotted path, in place of whatever is there under either spelling.
fn set(mut object: &mut Map<String, Value>, path: &str, value: Value) -> Result<(), Refusal> {
    let wrong = || Refusal::invalid(Refusal::quote(path), "is not a field of this request");
    let mut names: Vec<&str> = path.splitn(5, '.').collect();
    let leaf = names.pop().ok_or_else(wrong)?;
    let spelling = |object: &Map<String, Value>, name: &str| {
        object.keys().find(|key| is_same_name(key, name)).map_or(name, |key| key).to_owned()
    };
    for name in names {
        object = object
            .entry(spelling(object, name))
            .or_insert_with(|| Map::new().into())
            .as_object_mut()
            .ok_or_else(wrong)?;
    }
    object.insert(spelling(object, leaf), value);
    Ok(())
}
