//! One device's events as they are stored, as server-sent events.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt as _;
use futures_util::stream::{once, unfold};
use http_body_util::{BodyExt as _, StreamBody};
use hyper::body::Frame;
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use weirgate_gateway::Refusal;
use weirgate_gateway::topics::{Attribute, Consumer, Message, Subscription, Terms};

use crate::sessions::Session;
use crate::ui::format::{Payload, bytes};
use crate::visit::Visit;
use crate::{Reply, reply};

/// A comment is sent this often, so that a browser that has left is noticed.
const HEARTBEAT: Duration = Duration::from_secs(15);
const COMMENT: &str = ":\n\n";
const SHOWN_BYTES: usize = 2_048;

pub(crate) async fn stream(
    visit: &Visit,
    device: &str,
    session: &Arc<Session>,
    streams: &Arc<Semaphore>,
) -> Result<Reply, Refusal> {
    let place = streams.clone().try_acquire_owned();
    let place = place.map_err(|_| Refusal::Unavailable("too many consoles are watching telemetry"))?;
    let (num_id, watches) = visit.gateway.watch_device(&visit.caller, device).await?;
    // The readers stop when the stream, which owns them, is dropped.
    let ((sender, receiver), mut readers) = (mpsc::channel(16), JoinSet::new());
    for watch in watches {
        readers.spawn(forward(watch, num_id.to_string(), sender.clone()));
    }
    let events = unfold((receiver, readers, place), async |mut held| {
        let event = tokio::time::timeout(HEARTBEAT, held.0.recv()).await.unwrap_or(Some(COMMENT.into()))?;
        Some((event, held))
    });
    let frames = once(async { COMMENT.to_owned() })
        .chain(events)
        .take_until(session.clone().ended(visit.gateway.clock.clone()))
        .map(|event| Ok(Frame::data(Bytes::from(event))));
    Ok(reply::with_type("text/event-stream", StreamBody::new(frames).boxed_unsync()))
}

/// Passes on the device's own messages until the topic or the stream is gone.
async fn forward(watch: Arc<Subscription>, num_id: String, sender: mpsc::Sender<String>) {
    let consumer = Consumer::new(watch, Terms { max_messages: 1_024, max_bytes: usize::MAX, lease: None });
    while let Ok(deliveries) = consumer.next().await {
        consumer.subscription.acknowledge(&deliveries.iter().map(|it| it.ack_id).collect::<Vec<_>>());
        let messages = deliveries.into_iter().map(|delivery| delivery.message);
        for event in messages.filter_map(|message| as_event(&message, &num_id)) {
            if sender.send(event).await.is_err() {
                return;
            }
        }
    }
}

/// States and presence may share the topic, and have no subfolder.
fn as_event(message: &Message, num_id: &str) -> Option<String> {
    message.attribute(Attribute::DeviceNumId).filter(|sender| *sender == num_id)?;
    let subfolder = message.attribute(Attribute::SubFolder)?;
    let payload = Payload::of(&message.payload, SHOWN_BYTES);
    let about =
        [subfolder, &bytes(message.payload.len() as u64), if payload.is_base64 { "base64" } else { "" }];
    let about: Vec<_> = about.into_iter().filter(|part| !part.is_empty()).collect();
    let event = json!({ "time": message.time / 1_000, "about": about.join(" · "), "payload": payload.text });
    Some(format!("data: {event}\n\n"))
}
