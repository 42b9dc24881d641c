//! One topic's stream. Each of our messages is one of its messages.
//!
//! | Bytes | Holds |
//! |---|---|
//! | 1 | The version of this layout |
//! | 8 | The message's id. Version 1 has none: there it is the message's number. |
//! | 8 | The message's time if it was moved here, or zero to go by JetStream's |
//! | 4 | The length of the attributes, which come next, and then the payload |
//!
//! A stream is never purged: NATS 2.9 then forgets every delivery that is not yet acknowledged.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_nats::{Subject, Subscriber};
use base64::Engine as _;
use bytes::{Buf as _, BufMut as _, Bytes, BytesMut};
use futures_util::StreamExt as _;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::engines::{Engines, Outcome, PATIENCE, unreachable};
use crate::batches::{Batches, RETRY_AFTER_FAILURE, let_others_add};
use crate::record::{self, Header};
use crate::{Error, Message, UnixMicros};

const VERSION: u8 = 2;
/// So much is sent before waiting for JetStream, and is sent again if any of it fails.
const WINDOW_BYTES: usize = 1 << 20;

pub(crate) struct Stream {
    pub(super) engines: Engines,
    pub(super) id: u32,
    pub(super) name: String,
    /// A message's number is this plus its place in the stream.
    pub(super) base: u64,
    seen: Mutex<StreamState>,
    pub(super) is_removed: AtomicBool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(crate) struct StreamState {
    pub(super) messages: u64,
    pub(crate) bytes: u64,
    pub(super) first_seq: u64,
    pub(super) last_seq: u64,
}

pub(super) struct Publisher {
    stream: Arc<Stream>,
    subject: Subject,
    /// Given up after a failure, so that no late answer is counted for another message.
    inbox: Option<(Subject, Subscriber)>,
}

pub(super) fn encode(
    id: u64,
    kept_time: UnixMicros,
    attributes: &[u8],
    payload: &[u8],
    out: &mut BytesMut,
) -> Bytes {
    out.put_u8(VERSION);
    out.put_u64_le(id);
    out.put_i64_le(kept_time);
    out.put_u32_le(attributes.len() as u32);
    out.extend_from_slice(attributes);
    out.extend_from_slice(payload);
    out.split().freeze()
}

fn decode(stream: &str, number: u64, stored_at: UnixMicros, mut bytes: Bytes) -> Result<Message, Error> {
    let damaged =
        || Error::Damaged { file: stream.to_owned(), cause: format!("message {number} is cut short") };
    let id = match bytes.try_get_u8().map_err(|_| damaged())? {
        1 => number,
        VERSION => bytes.try_get_u64_le().map_err(|_| damaged())?,
        found => return Err(Error::NewerFormat { file: stream.to_owned(), found: found.into() }),
    };
    let kept_time = bytes.try_get_i64_le().map_err(|_| damaged())?;
    let length = bytes.try_get_u32_le().ok().filter(|&length| length as usize <= bytes.len());
    let attributes = bytes.split_to(length.ok_or_else(damaged)? as usize);
    let time = if kept_time == 0 { stored_at } else { kept_time };
    Ok(Message { id, number, time, attributes, payload: bytes })
}

impl Stream {
    pub(super) fn new(engines: &Engines, id: u32, base: u64) -> Arc<Self> {
        let (name, (seen, is_removed)) = (format!("{}-{id:08x}", engines.name), Default::default());
        Arc::new(Self { engines: engines.clone(), id, name, base, seen, is_removed })
    }

    /// With no `age`, a message stays until it is acknowledged.
    pub(super) fn config(&self, age: Option<Duration>) -> Value {
        json!({
            "name": self.name,
            "subjects": [self.subject()],
            "storage": "file",
            "num_replicas": self.engines.replicas(),
            "retention": if age.is_some() { "limits" } else { "workqueue" },
            "max_age": age.map_or(0, |age| age.as_nanos().min(i64::MAX as u128) as u64),
            "deny_purge": true,
        })
    }

    pub(super) async fn create(&self, age: Option<Duration>) -> Result<(), Error> {
        self.engines.command(format!("STREAM.CREATE.{}", self.name), self.config(age)).await
    }

    /// Leaves the rest of the configuration as an operator may have set it.
    pub(super) async fn set_age(&self, age: Duration) -> Result<(), Error> {
        let mut info: Value = self.engines.call(format!("STREAM.INFO.{}", self.name), Value::Null).await?;
        let (mut config, age) = (info["config"].take(), self.config(Some(age))["max_age"].take());
        if !config.is_object() || config["max_age"] == age {
            return Ok(());
        }
        (config["max_age"], config["duplicate_window"]) = (age, 0.into());
        self.engines.command(format!("STREAM.UPDATE.{}", self.name), config).await
    }

    pub(super) async fn delete(&self) -> Result<(), Error> {
        self.is_removed.store(true, Relaxed);
        match self.engines.command(format!("STREAM.DELETE.{}", self.name), Value::Null).await {
            Err(Error::Gone) => Ok(()),
            outcome => outcome,
        }
    }

    pub(super) async fn state(&self) -> Result<StreamState, Error> {
        #[derive(Deserialize)]
        struct Info {
            state: StreamState,
        }
        let Info { state } = self.engines.call(format!("STREAM.INFO.{}", self.name), Value::Null).await?;
        *self.seen.lock() = state;
        Ok(state)
    }

    pub(crate) fn last_seen(&self) -> StreamState {
        *self.seen.lock()
    }

    pub(super) fn decode(&self, place: u64, stored_at: UnixMicros, bytes: Bytes) -> Result<Message, Error> {
        decode(&self.name, self.base + place, stored_at, bytes)
    }

    /// `None` if that message has expired.
    pub(super) async fn time_at(&self, place: u64) -> Result<Option<UnixMicros>, Error> {
        let got =
            self.engines.call::<Value>(format!("STREAM.MSG.GET.{}", self.name), json!({ "seq": place }));
        let reply = match got.await {
            Err(Error::Gone) => return Ok(None),
            reply => reply?,
        };
        let field = |name: &str| reply["message"][name].as_str().unwrap_or_default();
        let bytes = base64::engine::general_purpose::STANDARD.decode(field("data")).map_err(unreachable)?;
        let stored_at = field("time").parse::<jiff::Timestamp>().map_err(unreachable)?.as_microsecond();
        Ok(Some(self.decode(place, stored_at, bytes.into())?.time))
    }

    /// The place of the first message at or after `time`.
    pub(super) async fn place_at(&self, time: UnixMicros) -> Result<u64, Error> {
        let state = self.state().await?;
        let (mut low, mut high) = (state.first_seq.max(1), state.last_seq + 1);
        while low < high {
            let middle = low.midpoint(high);
            if self.time_at(middle).await?.is_none_or(|stored| stored < time) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }

    fn subject(&self) -> String {
        format!("{}.topic.{:08x}", self.engines.name, self.id)
    }
}

impl Publisher {
    pub(super) fn new(stream: Arc<Stream>) -> Self {
        Self { subject: stream.subject().into(), stream, inbox: None }
    }

    /// Returns once JetStream has acknowledged every one of them.
    pub(super) async fn publish(&mut self, messages: Vec<Bytes>) -> Result<(), Error> {
        let (nats, count) = (&self.stream.engines.nats, messages.len());
        let send = async {
            let (inbox, answers) = match self.inbox.take() {
                Some(inbox) => inbox,
                None => {
                    let inbox = Subject::from(nats.new_inbox());
                    (inbox.clone(), nats.subscribe(inbox).await.map_err(unreachable)?)
                }
            };
            for message in messages {
                nats.publish_with_reply(self.subject.clone(), inbox.clone(), message)
                    .await
                    .map_err(unreachable)?;
            }
            Ok::<_, Error>((inbox, answers))
        };
        let late = |_| unreachable("no answer in time");
        let (inbox, mut answers) = tokio::time::timeout(PATIENCE * 5, send).await.map_err(late)??;
        // Only a lack of progress fails: sending again to a server that is slow would slow it more.
        for _ in 0..count {
            let answer = tokio::time::timeout(PATIENCE, answers.next()).await.map_err(late)?;
            let answer = answer.filter(|answer| answer.status.is_none());
            Outcome::check(&answer.ok_or_else(|| unreachable("no server has the stream"))?.payload)?;
        }
        self.inbox = Some((inbox, answers));
        Ok(())
    }

    /// Stores each batch that is announced in `scheduled`, until the topic is dropped.
    pub(super) async fn store_batches(mut self, mut scheduled: mpsc::UnboundedReceiver<Arc<Batches>>) {
        while let Some(batches) = scheduled.recv().await {
            let_others_add().await;
            let Some(batch) = batches.take() else { continue };
            let mut rest = &batch.records[..];
            while let Err(error) = self.store(&mut rest, batches.id_offset).await {
                batches.fail(&error);
                tokio::time::sleep(RETRY_AFTER_FAILURE).await;
            }
            batches.finish(&batch);
        }
    }

    /// Takes what JetStream has acknowledged off the front of `records`.
    async fn store(&mut self, records: &mut &[u8], id_offset: u64) -> Result<(), Error> {
        while !records.is_empty() && !self.stream.is_removed.load(Relaxed) {
            let mut buffer = BytesMut::with_capacity(WINDOW_BYTES.min(records.len()));
            let mut window = Vec::new();
            let mut end = 0;
            while let Some(header) =
                Header::parse(self.stream.id, &records[end..]).filter(|_| end < WINDOW_BYTES)
            {
                let (attributes, payload) =
                    records[end + record::HEADER..end + header.size].split_at(header.attributes);
                window.push(encode(id_offset + header.number, 0, attributes, payload, &mut buffer));
                end += header.size;
            }
            self.publish(window).await?;
            *records = &records[end..];
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Attribute;

    #[test]
    fn a_message_in_the_first_layout_keeps_its_number_as_its_id() {
        let stored = Bytes::from_static(b"\x01\0\0\0\0\0\0\0\0\x07\0\0\0\0\x04\0pump21.5");
        let message = decode("stream", 42, 1_000, stored).unwrap();
        assert_eq!((message.id, message.time, &message.payload[..]), (42, 1_000, &b"21.5"[..]));
        assert_eq!(message.attribute(Attribute::DeviceId), Some("pump"));
    }
}
