//! Pulling messages from JetStream for one consumer.
//!
//! A request is bounded by count alone. NATS 2.9 drops a redelivery that does not fit a bound in bytes
//! until its next lease ends, and repeats another message in its place.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_nats::{StatusCode, Subscriber};
use futures_util::StreamExt as _;
use serde_json::json;
use tokio::time::Instant;

use super::Cursor;
use super::engines::{PATIENCE, unreachable};
use crate::consumer::{BATCH_BYTES, Flow};
use crate::{AckId, Delivery, Error, Terms};

/// An idle consumer asks this often.
const LONG_WAIT: Duration = Duration::from_secs(1);
/// A message that was just stored reaches the server that leads the consumer within this.
const SHORT_WAIT: Duration = Duration::from_millis(50);
const AFTER_FAILURE: Duration = Duration::from_millis(200);
/// JetStream turns a request away while others wait for the few messages that it has.
const AFTER_REBUFF: Duration = Duration::from_millis(5);
/// Times the largest message, this is the most that a consumer holds if messages suddenly grow.
const BATCH_MESSAGES: usize = 256;

pub(crate) struct Reader {
    cursor: Arc<Cursor>,
    flow: Arc<Flow>,
    pull: tokio::sync::Mutex<Pull>,
}

/// Everything that must outlive a future that is dropped halfway.
#[derive(Default)]
struct Pull {
    inbox: Option<(String, Subscriber)>,
    open: Option<OpenRequest>,
    /// Each with when it came. They are leased as there is room for them.
    gathered: VecDeque<(Delivery, Instant)>,
    /// The size that the next messages are expected to have. Zero until one has come.
    usual_size: usize,
    is_broken: bool,
    has_delivered: bool,
}

/// Each is read to its end before the next is made, which keeps messages in order.
struct OpenRequest {
    epoch: u32,
    messages_left: usize,
    gives_up: Instant,
}

/// What JetStream says of one delivery.
struct Reply {
    ack_id: AckId,
    time: i64,
    is_redelivery: bool,
}

/// Reads `$JS.ACK.stream.consumer.count.place.delivery.nanoseconds.pending`.
fn read_reply(epoch: u32, message: &async_nats::Message) -> Option<Reply> {
    let mut numbers = message.reply.as_ref()?.rsplit('.').skip(1).map(|text| text.parse::<u64>().ok());
    let nanoseconds = numbers.next()??;
    let delivery = numbers.next()??;
    let number = numbers.next()??;
    let count = numbers.next()??;
    let ack_id = AckId { epoch, number, delivery };
    Some(Reply { ack_id, time: (nanoseconds / 1_000) as i64, is_redelivery: count > 1 })
}

impl Reader {
    pub(crate) fn new(cursor: Arc<Cursor>) -> Self {
        Self { cursor, flow: Arc::default(), pull: Default::default() }
    }

    /// It waits out any trouble with JetStream.
    pub(crate) async fn next(&self, terms: Terms) -> Result<Vec<Delivery>, Error> {
        loop {
            let (changed, start) = (pin!(self.cursor.changed.notified()), Instant::now());
            match self.fetch(terms, Some(LONG_WAIT)).await {
                Ok(deliveries) if !deliveries.is_empty() => return Ok(deliveries),
                Ok(_) if self.flow.room(terms).0 == 0 => changed.await,
                Ok(_) => tokio::time::sleep_until(start + AFTER_REBUFF).await,
                Err(Error::JetStream(_)) => tokio::time::sleep(AFTER_FAILURE).await,
                Err(error) => return Err(error),
            }
        }
    }

    pub(crate) async fn take(&self, terms: Terms) -> Result<Vec<Delivery>, Error> {
        let is_first = !self.pull.lock().await.has_delivered;
        self.fetch(terms, is_first.then_some(SHORT_WAIT)).await
    }

    async fn fetch(&self, terms: Terms, wait: Option<Duration>) -> Result<Vec<Delivery>, Error> {
        let pull = &mut *self.pull.lock().await;
        if self.cursor.is_deleted() {
            return Err(Error::Gone);
        }
        if pull.open.is_none() && pull.gathered.is_empty() && self.flow.room(terms).0 > 0 {
            tokio::time::timeout(PATIENCE * 2, self.request(pull, terms, wait))
                .await
                .map_err(unreachable)??;
        }
        if let Err(error) = self.gather(pull).await {
            (pull.inbox, pull.open, pull.is_broken) = (None, None, true);
            if pull.gathered.is_empty() {
                return Err(error);
            }
        }

        let (state, mut deliveries) = (&mut *self.cursor.state.lock(), Vec::new());
        while let Some((delivery, came)) = pull.gathered.pop_front_if(|_| self.flow.room(terms).0 > 0) {
            if state.epoch == delivery.ack_id.epoch || !self.cursor.is_durable {
                state.leases.add(delivery.ack_id, delivery.message.size(), &self.flow, terms.lease, came);
                deliveries.push(delivery);
            }
        }
        pull.has_delivered |= !deliveries.is_empty();
        Ok(deliveries)
    }

    async fn request(&self, pull: &mut Pull, terms: Terms, wait: Option<Duration>) -> Result<(), Error> {
        let (cursor, nats) = (&self.cursor, &self.cursor.stream.engines.nats);
        if pull.is_broken && !cursor.is_durable {
            cursor.watch_anew().await?;
        }
        pull.is_broken = false;
        // What was given back must be in line before more is asked for.
        cursor.tell().await?;
        let inbox = match &pull.inbox {
            Some((inbox, _)) => inbox.clone(),
            None => {
                let inbox = nats.new_inbox();
                pull.inbox = Some((inbox.clone(), nats.subscribe(inbox.clone()).await.map_err(unreachable)?));
                inbox
            }
        };
        let ((messages, bytes), epoch) = (self.flow.room(terms), cursor.state.lock().epoch);
        let seen = cursor.stream.last_seen();
        let size = match pull.usual_size {
            0 => seen.bytes.checked_div(seen.messages).unwrap_or(0) as usize,
            size => size,
        };
        let batch = bytes.min(BATCH_BYTES).div_ceil(size.max(1)).min(messages).clamp(1, BATCH_MESSAGES);
        // With `no_wait`, it ends as soon as it has something and there is no more.
        let wait = wait.unwrap_or_default();
        let body = json!({ "batch": batch, "no_wait": true, "expires": wait.as_nanos() as u64 });
        let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{}", cursor.stream.consumer(epoch));
        nats.publish_with_reply(subject, inbox, body.to_string().into()).await.map_err(unreachable)?;
        pull.open =
            Some(OpenRequest { epoch, messages_left: batch, gives_up: Instant::now() + wait + PATIENCE });
        Ok(())
    }

    async fn gather(&self, pull: &mut Pull) -> Result<(), Error> {
        let (Some(open), Some((_, inbox))) = (&mut pull.open, &mut pull.inbox) else { return Ok(()) };
        let mut too_late = pin!(tokio::time::sleep_until(open.gives_up));
        while open.messages_left > 0 {
            let message = tokio::select! {
                biased;
                Some(message) = inbox.next() => message,
                () = &mut too_late => return Err(unreachable("no answer in time")),
            };
            let Some(Reply { ack_id, time, is_redelivery }) = read_reply(open.epoch, &message) else {
                if message.status == Some(StatusCode::NO_RESPONDERS) {
                    return Err(unreachable("no server leads the subscription"));
                }
                break;
            };
            open.messages_left -= 1;
            let message = self.cursor.stream.decode(ack_id.number, time, message.payload)?;
            if !self.cursor.is_durable {
                let state = &mut *self.cursor.state.lock();
                if ack_id.delivery != state.last_read.1 + 1 {
                    return Err(unreachable("a message was lost on its way"));
                }
                state.last_read = (ack_id.number, ack_id.delivery);
            }
            pull.usual_size = message.size().max(pull.usual_size - pull.usual_size / 8);
            pull.gathered.push_back((Delivery { ack_id, message, is_redelivery }, Instant::now()));
        }
        pull.open = None;
        Ok(())
    }
}

impl Drop for Reader {
    /// Gives back what nobody will acknowledge.
    fn drop(&mut self) {
        let pull = self.pull.get_mut();
        let mut ids: Vec<_> = self.cursor.state.lock().leases.open_ended(&self.flow).collect();
        ids.extend(pull.gathered.iter().map(|(delivery, _)| delivery.ack_id));
        ids.sort_unstable();
        self.cursor.extend(&ids, Duration::ZERO);

        let runtime = tokio::runtime::Handle::try_current().ok().filter(|_| self.cursor.is_durable);
        if let (Some(runtime), Some(open), Some((_, mut inbox))) =
            (runtime, pull.open.take(), pull.inbox.take())
        {
            let cursor = self.cursor.clone();
            runtime.spawn(tokio::time::timeout(PATIENCE, async move {
                let _ = inbox.drain().await;
                while let Some(message) = inbox.next().await {
                    if let Some(reply) = read_reply(open.epoch, &message) {
                        cursor.extend(&[reply.ack_id], Duration::ZERO);
                    }
                }
            }));
        }
    }
}
