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
            fetched: VecDeque::new(),
            finished: Vec::new(),
            returning: Vec::new(),
        }
    }

    pub(super) fn subscription(&self) -> &Arc<Subscription> {
        &self.consumer.subscription
    }

    pub(super) fn is_fetching(&self) -> bool {
        self.fetching.is_some()
    }

    /// Leases the next batch, which must then be given to [`accept`](Self::accept).
    pub(super) fn poll_fetch(&mut self, context: &mut Context<'_>) -> Poll<Result<Vec<Delivery>, Error>> {
        let fetching = self.fetching.get_or_insert_with(|| {
            let consumer = self.consumer.clone();
            Box::pin(async move { consumer.next().await })
        });
        let outcome = ready!(fetching.as_mut().poll(context));
        self.fetching = None;
        Poll::Ready(outcome)
    }

    /// Has these messages come again, ahead of all that have not been dealt with.
    pub(super) fn rewind(&mut self, earlier: Vec<AckId>) {
        if earlier.is_empty() {
            return;
        }
        self.returning.extend(earlier);
        self.returning.extend(self.fetched.drain(..).map(|delivery| delivery.ack_id));
        // JetStream may still be answering a request for later messages, which must not overtake these.
        let consumer = self.consumer.clone();
        self.fetching = Some(Box::pin(async move { Ok(consumer.take().await.unwrap_or_default()) }));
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
        self.fetching = None;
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
