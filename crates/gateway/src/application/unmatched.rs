//! Messages that match none of a kept session's filters, while a filter for them may yet come.
//!
//! Clients subscribe one packet at a time, and some unsubscribe as they stop. So such messages stay
//! leased, and are acknowledged only once the filters have been left alone for a grace period.

use std::collections::BTreeMap;
use std::time::Duration;

use weirgate_quota::Instant;
use weirgate_topics::{AckId, Delivery};

pub(super) const GRACE: Duration = Duration::from_secs(60);
/// From either size on, reading past them takes much of a short connection's time.
const MANY_MESSAGES: usize = 10_000;
const MANY_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Unmatched {
    /// By the message's number. The subscription's bound on leases bounds it.
    leases: BTreeMap<u64, AckId>,
    bytes: usize,
    /// `None` once the grace period is over, and in a clean session.
    grace_end: Option<Instant>,
}

impl Unmatched {
    pub(super) fn count(&self) -> usize {
        self.leases.len()
    }

    pub(super) fn are_many(&self) -> bool {
        self.leases.len() >= MANY_MESSAGES || self.bytes >= MANY_BYTES
    }

    pub(super) fn grace_end(&self) -> Option<Instant> {
        self.grace_end
    }

    pub(super) fn start_grace(&mut self, now: Instant) {
        self.grace_end = Some(now + GRACE);
    }

    /// Gives the leases that are to be acknowledged.
    pub(super) fn end_grace(&mut self) -> Vec<AckId> {
        self.grace_end = None;
        self.take()
    }

    pub(super) fn add(&mut self, delivery: &Delivery) {
        if self.leases.insert(delivery.message.number, delivery.ack_id).is_none() {
            self.bytes += delivery.message.size();
        }
    }

    /// Oldest first.
    pub(super) fn take(&mut self) -> Vec<AckId> {
        self.bytes = 0;
        std::mem::take(&mut self.leases).into_values().collect()
    }
}
