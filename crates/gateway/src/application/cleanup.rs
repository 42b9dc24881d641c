//! Skipping for a kept session that never stays connected through a grace period.
//!
//! Such a session would gather unmatched messages until it could no longer read past them. So when it
//! leaves many behind, the grace period runs out in its absence, and they are acknowledged then.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use weirgate_quota::Instant;
use weirgate_topics::{Consumer, Error, Message, Subscription};

use super::leases::TERMS;
use super::topic_name::TopicName;
use crate::Clock;

/// With more filters than this to remember, nothing is skipped.
const MAX_WANTED: usize = 2_000;
/// A cleanup that a connection has put off is still owed for this long after it was due.
const OWED_FOR: Duration = Duration::from_secs(600);

#[derive(Clone, Default)]
pub(super) struct Cleanup {
    /// Every filter that the session has had lately, so that unsubscribing at shutdown loses nothing.
    wanted: BTreeSet<String>,
    /// Whether many unmatched messages have gathered under these filters.
    is_needed: bool,
    /// It stands through later connections, or a client that comes every minute would put it off for ever.
    due: Option<Instant>,
}

impl Cleanup {
    /// A filter that is new here starts everything afresh.
    pub(super) fn want(&mut self, filter: &str) {
        if !self.wanted.contains(filter) && self.wanted.len() <= MAX_WANTED {
            self.wanted.insert(filter.to_owned());
            self.is_needed = false;
            self.due = None;
        }
    }

    pub(super) fn need(&mut self) {
        self.is_needed = true;
    }

    pub(super) fn is_owed(&self, now: Instant) -> bool {
        self.due.is_some_and(|due| now < due + OWED_FOR)
    }

    /// Fixes its time as a connection ends. `None` if there is nothing to do.
    pub(super) fn schedule(mut self, grace_end: Instant) -> Option<Self> {
        if !self.is_needed || !(1..=MAX_WANTED).contains(&self.wanted.len()) {
            return None;
        }
        self.due.get_or_insert(grace_end);
        Some(self)
    }

    /// Waits until it is due, and acknowledges all that waits and is not wanted.
    pub(super) async fn run(self, subscription: Arc<Subscription>, clock: Clock) -> Result<(), Error> {
        clock.sleep_until(self.due.unwrap_or(Instant::NEVER)).await;
        // The wanted messages stay leased, and so out of the way, until the consumer is dropped.
        let consumer = Consumer::new(subscription, TERMS);
        loop {
            let deliveries = consumer.take().await?;
            if deliveries.is_empty() {
                return Ok(());
            }
            let unwanted = deliveries.iter().filter(|delivery| !self.wants(&delivery.message));
            let ack_ids: Vec<_> = unwanted.map(|delivery| delivery.ack_id).collect();
            consumer.subscription.acknowledge(&ack_ids);
        }
    }

    fn wants(&self, message: &Message) -> bool {
        let names = TopicName::both_of(message);
        self.wanted.iter().any(|filter| names.iter().any(|name| name.matches(filter)))
    }
}
