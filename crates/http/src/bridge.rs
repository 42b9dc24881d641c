//! The three calls of the HTTP bridge.

use std::sync::atomic::Ordering::Relaxed;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use http_body_util::BodyExt as _;
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONNECTION, EXPECT, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request as HttpRequest};
use percent_encoding::percent_decode_str;
use weirgate_gateway::{Bridge, EventType, MessageKind, Origin, Refusal, Request, Upload};
use weirgate_rest::{Reply, bearer, error_reply, json_reply, read_body};

use crate::messages::{ConfigQuery, PublishEvent, SetState, decode_payload, parse};
use crate::{Connection, websocket};

const USER_HEADER: &str = "x-renlayer-user";
/// Of a refused request's body, this much is read and dropped, so that the client gets to hear why.
const MAX_DISCARDED: u64 = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Call {
    PublishEvent,
    SetState,
    GetConfig,
}

impl Connection {
    pub(crate) async fn answer(&self, mut request: HttpRequest<Incoming>) -> Reply {
        if request.uri().path() == "/mqtt" {
            let reply = websocket::accept(request.headers());
            *self.upgrade.lock() = reply.is_ok().then(|| hyper::upgrade::on(&mut request));
            return reply.unwrap_or_else(|refusal| error_reply(&refusal));
        }
        let (head, mut body) = request.into_parts();
        match self.call(&head, &mut body).await {
            Ok(reply) => reply,
            Err(refusal) => {
                let mut reply = error_reply(&refusal);
                // A client that waits for 100 Continue has sent no body, and must not be asked for it.
                if !body.is_end_stream()
                    && (head.headers.contains_key(EXPECT) || !Box::pin(discard(body)).await)
                {
                    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                reply
            }
        }
    }

    async fn call(&self, head: &Parts, body: &mut Incoming) -> Result<Reply, Refusal> {
        let (name, call) = route(head)?;
        let name = percent_decode_str(name).decode_utf8_lossy();
        // Decoded once, and an encoded slash is never a separator.
        if matches!(name, std::borrow::Cow::Owned(_)) && head.uri.path().to_ascii_lowercase().contains("%2f")
        {
            return Err(Refusal::NotADeviceName(Refusal::quote(head.uri.path())));
        }
        let origin = Origin { bridge: Bridge::Http, address: self.visitor.address };
        let agent =
            self.gateway.sign_in(&name, bearer(&head.headers), origin, self.gateway.clock.now()).await?;
        self.visitor.signed_in();

        self.steps.fetch_add(1, Relaxed);
        let mut request = self.gateway.request(agent);
        let reply = match call {
            Call::GetConfig => Box::pin(config(&mut request, head.uri.query().unwrap_or_default())).await,
            _ => self.publish(&mut request, call, head, body).await.map(|()| json_reply("{}")),
        };
        self.steps.fetch_add(1, Relaxed);
        reply
    }

    async fn publish(
        &self,
        request: &mut Request<'_>,
        call: Call,
        head: &Parts,
        body: &mut Incoming,
    ) -> Result<(), Refusal> {
        let event = if call == Call::SetState { EventType::State } else { EventType::Publish };
        let user = head
            .headers
            .get(USER_HEADER)
            .filter(|user| !user.is_empty())
            .map(|user| String::from_utf8_lossy(user.as_bytes()));
        let user = user.as_deref();
        // Base64 takes a third more, and some encoders then write each / as \/.
        let limit = self.gateway.largest_payload() * 8 / 3 + 16 * 1024;
        let body = read_body(&head.headers, body, limit, &self.gateway.budget).await;
        let Some(body) = body.map_err(|refusal| request.refuse_message(event, user, refusal))? else {
            let kind = if call == Call::SetState {
                MessageKind::State
            } else {
                MessageKind::Event { subfolder: "" }
            };
            return request.publish(None, Upload { kind, payload: Err(limit), user }).await;
        };

        let message = if call == Call::SetState {
            parse::<SetState<'_>>(&body.bytes).map(PublishEvent::from)
        } else {
            parse(&body.bytes)
        };
        let message = message.map_err(|refusal| request.refuse_message(event, user, refusal))?;
        let read = decode_payload(&message, call == Call::SetState)
            .and_then(|payload| Ok((payload, message.relay()?)));
        let (payload, relay) = read.map_err(|refusal| request.refuse_message(event, user, refusal))?;
        let kind = if call == Call::SetState {
            MessageKind::State
        } else {
            MessageKind::Event { subfolder: message.subfolder() }
        };
        request.publish(relay, Upload { kind, payload: Ok(&payload), user }).await
    }
}

fn route(head: &Parts) -> Result<(&str, Call), Refusal> {
    let path = head.uri.path();
    let call = path.strip_prefix("/v1/").or_else(|| path.strip_prefix("/v1beta1/")).and_then(|rest| {
        let ending = |suffix, call| rest.strip_suffix(suffix).map(|name| (name, call));
        match head.method {
            Method::POST => {
                ending(":publishEvent", Call::PublishEvent).or_else(|| ending(":setState", Call::SetState))
            }
            Method::GET => ending("/config", Call::GetConfig),
            _ => None,
        }
    });
    call.ok_or_else(|| {
        let served = "This port serves POST /v1/DEVICE:publishEvent, POST /v1/DEVICE:setState and GET /v1/DEVICE/config.";
        Refusal::NotFound(format!("{served} {} {}", head.method, Refusal::quote(path)))
    })
}

async fn config(request: &mut Request<'_>, query: &str) -> Result<Reply, Refusal> {
    let query = ConfigQuery::parse(query)?;
    let config = request.config(query.gateway_info.relay()?, query.local_version).await?;
    // Google's ESP8266 sample reads this line by line, and cuts the data at the comma that ends its line.
    let data = if config.data.is_empty() {
        String::new()
    } else {
        format!("  \"binaryData\": \"{}\",\n", STANDARD.encode(&config.data))
    };
    Ok(json_reply(format!("{{\n{data}  \"version\": \"{}\"\n}}\n", config.number)))
}

/// Says whether the body came to its end.
async fn discard(mut body: Incoming) -> bool {
    if body.size_hint().lower() > MAX_DISCARDED {
        return false;
    }
    let mut left = MAX_DISCARDED;
    let read_all = async {
        while let Some(frame) = body.frame().await {
            left = left.checked_sub(frame.ok()?.data_ref().map_or(0, |data| data.len() as u64))?;
        }
        Some(())
    };
    matches!(tokio::time::timeout(std::time::Duration::from_secs(3), read_all).await, Ok(Some(())))
}
