//! One connection's way to its subscription: messages come in batches, and go back in batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use weirgate_topics::{AckId, Consumer, Delivery, Error, Subscription, Terms};

/// Unmatched messages must not use up the consumer's flow control, so it has none. What a connection
/// holds in memory is one batch, since it asks for the next only when it has dealt with that.
pub(super) const TERMS: Terms = Terms { max_messages: usize::MAX, max_bytes: usize::MAX, lease: None };

/// Dropping it gives back all that was not finished.
pub(super) struct Leases {
    consumer: Arc<Consumer>,
    fetching: Option<BoxFuture<'static, Result<Vec<Delivery>, Error>>>,
    /// A fetch has begun and not ended, though it may be suspended.
    is_fetching: bool,
    /// Leased, and yet to be dealt with.
    pub(super) fetched: VecDeque<Delivery>,
    /// To be acknowledged together.
    pub(super) finished: Vec<AckId>,
    /// To be given back once the present fetch has ended.
    returning: Vec<AckId>,
}

impl Leases {
    pub(super) fn new(subscription: Arc<Subscription>) -> Self {
        Self {
            consumer: Arc::new(Consumer::new(subscription, TERMS)),
            fetching: None,
            is_fetching: false,
            fetched: VecDeque::new(),
            finished: Vec::new(),
            returning: Vec::new(),
        }
    }

    pub(super) fn subscription(&self) -> &Arc<Subscription> {
        &self.consumer.subscription
    }

    pub(super) fn is_fetching(&self) -> bool {
        self.is_fetching
    }

    /// Call it before any time in which [`poll_fetch`](Self::poll_fetch) is not called. A fetch may hold
    /// a lock that saving the subscription needs.
    pub(super) fn suspend_fetch(&mut self) {
        self.fetching = None;
    }

    /// Leases the next batch, which must then be given to [`accept`](Self::accept).
    pub(super) fn poll_fetch(&mut self, context: &mut Context<'_>) -> Poll<Result<Vec<Delivery>, Error>> {
        let fetching = self.fetching.get_or_insert_with(|| {
            let consumer = self.consumer.clone();
            if self.returning.is_empty() {
                return Box::pin(async move { consumer.next().await });
            }
            // JetStream may still be answering a request for later messages, which must not overtake
            // those that go back. A failure shows in the next fetch.
            Box::pin(async move { Ok(consumer.take().await.unwrap_or_default()) })
        });
        self.is_fetching = true;
        let outcome = ready!(fetching.as_mut().poll(context));
        self.fetching = None;
        self.is_fetching = false;
        Poll::Ready(outcome)
    }

    /// Has these messages come again, ahead of all that have not been dealt with.
    pub(super) fn rewind(&mut self, earlier: Vec<AckId>) {
        if earlier.is_empty() {
            return;
        }
        self.returning.extend(earlier);
        self.returning.extend(self.fetched.drain(..).map(|delivery| delivery.ack_id));
        self.suspend_fetch();
        self.is_fetching = true;
    }

    /// Takes in what [`poll_fetch`](Self::poll_fetch) gave.
    pub(super) fn accept(&mut self, mut deliveries: Vec<Delivery>) {
        // JetStream delivers messages again in the order in which they were given back.
        deliveries.sort_by_key(|delivery| delivery.message.number);
        if self.returning.is_empty() {
            self.fetched = deliveries.into();
            return;
        }
        let mut ack_ids = std::mem::take(&mut self.returning);
        ack_ids.extend(deliveries.iter().map(|delivery| delivery.ack_id));
        self.subscription().extend(&ack_ids, Duration::ZERO);
    }

    /// Gives back all that was not finished, once JetStream has answered the request that is open.
    /// That request would otherwise take the first of them, which would then come late and out of order.
    pub(super) async fn give_back_after_fetch(mut self) {
        self.acknowledge_finished();
        self.suspend_fetch();
        // Whatever this leases is given back with the rest.
        let _ = self.consumer.take().await;
    }

    pub(super) fn acknowledge_finished(&mut self) {
        if !self.finished.is_empty() {
            self.consumer.subscription.acknowledge(&std::mem::take(&mut self.finished));
        }
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        self.acknowledge_finished();
    }
}
