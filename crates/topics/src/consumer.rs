//! Leasing messages from a subscription. Pull, streaming, push and MQTT all come through here.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::subscription::Cursor;
use crate::{AckId, Error, Message, Subscription, embedded, jetstream};

/// One batch stops growing at this size, which is what a consumer that never reads costs in memory.
pub(crate) const BATCH_BYTES: usize = 256 * 1024;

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
    /// Whether the subscription may have given this message to a consumer before.
    pub is_redelivery: bool,
}

/// One of the readers that share a subscription.
pub struct Consumer {
    pub subscription: Arc<Subscription>,
    pub terms: Terms,
    reader: Reader,
}

enum Reader {
    Embedded(embedded::reader::Reader),
    JetStream(Box<jetstream::Reader>),
}

/// What one consumer holds. It changes only under the subscription's lock.
#[derive(Default)]
pub(crate) struct Flow {
    messages: AtomicUsize,
    bytes: AtomicUsize,
}

impl Flow {
    pub(crate) fn hold(&self, size: usize) {
        self.messages.fetch_add(1, Relaxed);
        self.bytes.fetch_add(size, Relaxed);
    }

    pub(crate) fn release(&self, size: usize) {
        self.messages.fetch_sub(1, Relaxed);
        self.bytes.fetch_sub(size, Relaxed);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.messages.load(Relaxed) == 0
    }

    /// How many more messages and bytes it may hold.
    pub(crate) fn room(&self, terms: Terms) -> (usize, usize) {
        let bytes = terms.max_bytes.saturating_sub(self.bytes.load(Relaxed));
        let messages = terms.max_messages.saturating_sub(self.messages.load(Relaxed));
        (if bytes == 0 { 0 } else { messages }, bytes)
    }
}

impl Consumer {
    /// How many messages all consumers of one subscription can hold together, whatever their terms.
    pub const MAX_LEASES: usize = crate::subscription::MAX_LEASES;

    pub fn new(subscription: Arc<Subscription>, terms: Terms) -> Self {
        let reader = match &subscription.cursor {
            Cursor::Embedded(cursor) => {
                Reader::Embedded(embedded::reader::Reader { cursor: cursor.clone(), flow: Arc::default() })
            }
            Cursor::JetStream(cursor) => Reader::JetStream(Box::new(jetstream::Reader::new(cursor.clone()))),
        };
        Self { subscription, terms, reader }
    }

    /// Waits until it can lease at least one message. Dropping the future loses nothing.
    pub async fn next(&self) -> Result<Vec<Delivery>, Error> {
        match &self.reader {
            Reader::Embedded(reader) => reader.next(self.terms).await,
            Reader::JetStream(reader) => Box::pin(reader.next(self.terms)).await,
        }
    }

    /// Leases what is ready now, oldest first, which may be nothing.
    pub async fn take(&self) -> Result<Vec<Delivery>, Error> {
        match &self.reader {
            Reader::Embedded(reader) => reader.take(self.terms).await,
            Reader::JetStream(reader) => Box::pin(reader.take(self.terms)).await,
        }
    }
}
