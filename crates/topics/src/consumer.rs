//! Leasing messages from a subscription. Pull, streaming, push and MQTT all come through here.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use crate::log::Position;
use crate::subscription::{Lease, MAX_LEASES};
use crate::{AckId, Error, Message, Subscription, blocking};

/// One batch stops growing at this size, which is what a consumer that never reads costs in memory.
const BATCH_BYTES: usize = 256 * 1024;
/// Looking for ended leases walks all of them, so it is done no more often than this.
const LEASE_PRECISION: Duration = Duration::from_millis(50);

/// How much one consumer may hold, and for how long.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub max_messages: usize,
    pub max_bytes: usize,
    /// `None` leases for as long as the [`Consumer`] lives.
    pub lease: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct Delivery {
    pub ack_id: AckId,
    pub message: Message,
}

/// One of the readers that share a subscription.
pub struct Consumer {
    pub subscription: Arc<Subscription>,
    pub terms: Terms,
    flow: Arc<Flow>,
}

/// What one consumer holds. It changes only under the subscription's lock.
#[derive(Default)]
pub(crate) struct Flow {
    messages: AtomicUsize,
    bytes: AtomicUsize,
}

impl Flow {
    pub(crate) fn release(&self, size: usize) {
        self.messages.fetch_sub(1, Relaxed);
        self.bytes.fetch_sub(size, Relaxed);
    }
}

impl Consumer {
    pub fn new(subscription: Arc<Subscription>, terms: Terms) -> Self {
        Self { subscription, terms, flow: Arc::default() }
    }

    /// Waits until it can lease at least one message. Dropping the future loses nothing.
    pub async fn next(&self) -> Result<Vec<Delivery>, Error> {
        let subscription = &*self.subscription;
        loop {
            let (changed, grew) =
                (pin!(subscription.changed.notified()), pin!(subscription.topic.log.grew.notified()));
            let deliveries = self.take().await?;
            if !deliveries.is_empty() {
                return Ok(deliveries);
            }
            let deadline = subscription.state.lock().earliest_deadline;
            tokio::select! {
                () = changed => {}
                () = grew, if self.room().0 > 0 => {}
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now) + LEASE_PRECISION), if deadline.is_some() => {}
            }
        }
    }

    /// Leases what is ready now, oldest first, which may be nothing.
    pub async fn take(&self) -> Result<Vec<Delivery>, Error> {
        let subscription = &*self.subscription;
        let mut position = subscription.position.lock().await;
        loop {
            let (wanted, epoch, count, bytes) = {
                let mut state = subscription.state.lock();
                if state.deleted {
                    return Err(Error::Gone);
                }
                let now = Instant::now();
                if state.earliest_deadline.is_some_and(|deadline| deadline + LEASE_PRECISION <= now) {
                    state.end_leases(|lease| lease.deadline.is_some_and(|deadline| deadline <= now));
                    subscription.changed.notify_waiters();
                }
                let (count, bytes) = self.room();
                let count = count.min(MAX_LEASES - state.leases.len());
                let synced = subscription.topic.log.synced();
                let wanted: Vec<_> = (state.ready.iter().map(|range| range.start..range.end.min(synced)))
                    .take_while(|range| !range.is_empty())
                    .take(count.min(256))
                    .collect();
                (wanted, state.epoch, count, bytes.min(BATCH_BYTES))
            };
            if wanted.is_empty() {
                return Ok(Vec::new());
            }

            let stretches = self.read(wanted, &mut position, count, bytes).await?;

            let mut state = subscription.state.lock();
            if state.epoch != epoch {
                continue;
            }
            let deadline = self.terms.lease.map(|lease| Instant::now() + lease);
            let mut deliveries = Vec::new();
            for (numbers, messages) in stretches {
                let mut expected = numbers.start;
                for message in messages {
                    state.forget(expected..message.number);
                    expected = message.number + 1;
                    if state.unacknowledged.contains(&message.number) {
                        self.flow.messages.fetch_add(1, Relaxed);
                        self.flow.bytes.fetch_add(message.size(), Relaxed);
                        let lease = Lease { deadline, size: message.size(), holder: self.flow.clone() };
                        state.leases.insert(message.number, lease);
                        deliveries
                            .push(Delivery { ack_id: AckId { epoch, number: message.number }, message });
                    }
                }
                state.forget(expected..numbers.end);
                state.ready.remove(numbers);
            }
            if !deliveries.is_empty() {
                if state.earliest_deadline.is_none() && deadline.is_some() {
                    // Other consumers are waiting with no timer for this lease's end.
                    subscription.changed.notify_waiters();
                }
                state.note_deadline(deadline);
                return Ok(deliveries);
            }
        }
    }

    /// Some of `wanted`, which is not empty: ranges, each with the messages of it that still exist.
    async fn read(
        &self,
        wanted: Vec<Range<u64>>,
        position: &mut Position,
        mut count: usize,
        mut bytes: usize,
    ) -> Result<Vec<(Range<u64>, Vec<Message>)>, Error> {
        let log = self.subscription.topic.log.clone();
        let recent = log.read_recent(wanted[0].clone(), count, bytes);
        if let Some(last) = recent.last() {
            return Ok(vec![(wanted[0].start..last.number + 1, recent)]);
        }
        let (mut stretches, mut hint) = (Vec::new(), *position);
        (stretches, *position) = blocking(move || {
            for mut range in wanted {
                while !range.is_empty() && count > 0 && bytes > 0 {
                    let stretch = log.read(range.clone(), hint, count, bytes)?;
                    count -= stretch.messages.len();
                    bytes = bytes.saturating_sub(stretch.messages.iter().map(Message::size).sum());
                    hint = stretch.position;
                    stretches.push((range.start..stretch.end, stretch.messages));
                    range.start = stretch.end;
                }
            }
            Ok((stretches, hint))
        })
        .await?;
        Ok(stretches)
    }

    /// How many more messages and bytes this consumer may hold.
    fn room(&self) -> (usize, usize) {
        let bytes = self.terms.max_bytes.saturating_sub(self.flow.bytes.load(Relaxed));
        let messages = self.terms.max_messages.saturating_sub(self.flow.messages.load(Relaxed));
        (if bytes == 0 { 0 } else { messages }, bytes)
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        if self.terms.lease.is_none() && self.flow.messages.load(Relaxed) > 0 {
            let is_ours = |lease: &Lease| lease.deadline.is_none() && Arc::ptr_eq(&lease.holder, &self.flow);
            self.subscription.state.lock().end_leases(is_ours);
            self.subscription.changed.notify_waiters();
        }
    }
}
