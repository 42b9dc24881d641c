//! Reading a request body within a bound on size, memory and time.

use std::io::Read as _;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt as _;
use hyper::HeaderMap;
use hyper::body::{Body as _, Incoming};
use hyper::header::CONTENT_ENCODING;
use weirgate_gateway::Refusal;
use weirgate_gateway::topics::{Budget, Reservation};

/// A larger body takes its size from the process's budget.
const SMALL_BODY: usize = 4 * 1024;
/// After decompressing this much, other connections get their turn.
const LONG_WORK: usize = 64 * 1024;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_BODY: Duration = Duration::from_secs(300);

/// A whole body, with gzip undone.
pub struct Body {
    pub bytes: Bytes,
    _memory: Option<Reservation>,
}

/// `None` if the body has more than `limit` bytes, on the wire or once it is decompressed.
pub async fn read_body(
    headers: &HeaderMap,
    body: &mut Incoming,
    limit: usize,
    budget: &Arc<Budget>,
) -> Result<Option<Body>, Refusal> {
    let is_gzip =
        match headers.get(CONTENT_ENCODING).map(|name| name.as_bytes().to_ascii_lowercase()).as_deref() {
            None | Some(b"" | b"identity") => false,
            Some(b"gzip" | b"x-gzip") => true,
            Some(_) => {
                return Err(Refusal::invalid("The content-encoding header", "must be gzip, or be left out"));
            }
        };
    let stated = body.size_hint().exact().map(|size| size.try_into().unwrap_or(usize::MAX));
    if stated.is_some_and(|size: usize| size > limit) {
        return Ok(None);
    }
    let Some(Body { mut bytes, _memory: mut memory }) = collect(body, stated, limit, budget).await? else {
        return Ok(None);
    };
    if is_gzip {
        let mut opened = Vec::new();
        let mut decoder = flate2::bufread::MultiGzDecoder::new(&bytes[..]).take(limit as u64 + 1);
        decoder
            .read_to_end(&mut opened)
            .map_err(|error| Refusal::invalid("The body", format_args!("is not valid gzip: {error}")))?;
        let is_long = opened.len() > LONG_WORK;
        let opened = Some(opened).filter(|opened| opened.len() <= limit);
        memory = reserve(budget, opened.as_ref().map_or(0, Vec::len))?;
        if is_long {
            tokio::task::yield_now().await;
        }
        let Some(opened) = opened else { return Ok(None) };
        bytes = opened.into();
    }
    Ok(Some(Body { bytes, _memory: memory }))
}

fn reserve(budget: &Arc<Budget>, size: usize) -> Result<Option<Reservation>, Refusal> {
    let full = Refusal::Unavailable("the gateway's queues are full");
    (size > SMALL_BODY).then(|| budget.try_reserve(size).ok_or(full)).transpose()
}

/// A body that states no length takes memory as it grows.
async fn collect(
    body: &mut Incoming,
    stated: Option<usize>,
    limit: usize,
    budget: &Arc<Budget>,
) -> Result<Option<Body>, Refusal> {
    let (mut bytes, mut give_up, mut room) = (Vec::new(), None, stated.unwrap_or(0));
    let mut _memory = reserve(budget, room)?;
    loop {
        let now = tokio::time::Instant::now();
        let deadline = (now + LONGEST_PAUSE).min(*give_up.get_or_insert(now + LONGEST_BODY));
        let frame = tokio::time::timeout_at(deadline, body.frame())
            .await
            .map_err(|_| Refusal::TooSlow("its request body"))?;
        let Some(frame) = frame else { return Ok(Some(Body { bytes: bytes.into(), _memory })) };
        let frame = frame
            .map_err(|error| Refusal::invalid("The body", format_args!("could not be read: {error}")))?;
        let Ok(data) = frame.into_data() else { continue };
        if bytes.is_empty() && Some(data.len()) == stated {
            return Ok(Some(Body { bytes: data, _memory }));
        }
        if bytes.len() + data.len() > limit {
            return Ok(None);
        }
        if bytes.len() + data.len() > room {
            room = (bytes.len() + data.len()).next_power_of_two().min(limit);
            _memory = reserve(budget, room)?;
        }
        bytes.reserve_exact(room - bytes.len());
        bytes.extend_from_slice(&data);
    }
}
