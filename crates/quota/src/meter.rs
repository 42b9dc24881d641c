use std::collections::VecDeque;
use std::time::Duration;

use crate::{Excuse, Instant, Limit, Share, Stake, Window};

/// A request is always forgotten this much early, so that delay on the way cannot make a client
/// that keeps to the limit look as if it did not.
const JITTER: Duration = Duration::from_millis(50);

/// One subject's usage under one limit.
///
/// Requests that come within `slack - JITTER` of a slot's first share that slot, and the slot is
/// forgotten `window - JITTER` after it began. So each request is remembered for more than
/// `window - slack` and at most `window - JITTER`, in at most 53 slots.
#[derive(Debug)]
pub(crate) struct Meter {
    /// Most requests touch only the next three, and so nothing on the heap.
    newest: Slot,
    /// From when a request no longer shares the newest slot.
    newest_closes: Instant,
    /// No slot is forgotten before this.
    next_expiry: Instant,
    older: VecDeque<Slot>,
    used: u64,
    window: Window,
    last_charged: Instant,
    /// What was admitted since the start of the sender's present excuse.
    excused_since: Instant,
    excused_amount: u64,
    /// In a cluster, how much of the limit this node may spend.
    pub(crate) share: Option<Box<Share>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    began: Instant,
    amount: u64,
}

impl Meter {
    pub(crate) fn new(window: Window) -> Self {
        Self {
            newest: Slot::default(),
            newest_closes: Instant::default(),
            next_expiry: Instant::NEVER,
            older: VecDeque::new(),
            used: 0,
            window,
            last_charged: Instant::default(),
            excused_since: Instant::NEVER,
            excused_amount: 0,
            share: None,
        }
    }

    #[inline]
    pub(crate) fn set_window(&mut self, window: Window) {
        if self.window != window {
            (self.window, self.newest_closes, self.next_expiry) =
                (window, Instant::default(), Instant::default());
        }
    }

    pub(crate) fn window(&self) -> Window {
        self.window
    }

    pub(crate) fn last_charged(&self) -> Instant {
        self.last_charged
    }

    #[inline]
    pub(crate) fn used(&mut self, now: Instant) -> u64 {
        if now >= self.next_expiry {
            self.forget_expired(now);
        }
        self.used
    }

    fn forget_expired(&mut self, now: Instant) {
        loop {
            let oldest = self.slots().next().map_or(Instant::NEVER, |slot| self.expiry(slot));
            if now < oldest || oldest == Instant::NEVER {
                return self.next_expiry = oldest;
            }
            let slot = self.older.pop_front().unwrap_or_else(|| std::mem::take(&mut self.newest));
            self.used = self.used.saturating_sub(slot.amount);
        }
    }

    /// `Err` holds the wait until `cost` fits, or `None` if it never will.
    #[inline]
    pub(crate) fn fits(&mut self, amount: u64, cost: u64, now: Instant) -> Result<(), Option<Duration>> {
        let room = amount.checked_sub(cost).ok_or(None)?;
        let mut used = self.used(now);
        if used <= room {
            return Ok(());
        }
        let freeing = self.slots().find(|slot| {
            used = used.saturating_sub(slot.amount);
            used <= room
        });
        Err(freeing.map(|slot| self.expiry(slot).since(now)))
    }

    /// Whether a sender that keeps to `limit` could have sent this much since we fell behind.
    pub(crate) fn excuses(&self, limit: &Limit, cost: u64, excuse: &Excuse) -> bool {
        let admitted = if self.excused_since == excuse.since { self.excused_amount } else { 0 };
        let window = limit.window.length().as_nanos();
        let span = window + (excuse.arrived.since(excuse.since) + JITTER).as_nanos();
        u128::from(admitted.saturating_add(cost)) <= u128::from(limit.amount).saturating_mul(span) / window
    }

    #[inline]
    pub(crate) fn charge(&mut self, cost: u64, excuse: Option<&Excuse>, now: Instant) {
        if let Some(excuse) = excuse {
            if self.excused_since != excuse.since {
                (self.excused_since, self.excused_amount) = (excuse.since, 0);
            }
            self.excused_amount = self.excused_amount.saturating_add(cost);
        }
        if cost == 0 {
            return;
        }
        self.last_charged = now;
        self.used = self.used.saturating_add(cost);
        if now >= self.newest_closes || self.newest.amount == 0 {
            self.begin_slot(now);
        }
        self.newest.amount = self.newest.amount.saturating_add(cost);
    }

    fn begin_slot(&mut self, now: Instant) {
        let closed = std::mem::replace(&mut self.newest, Slot { began: now, amount: 0 });
        self.older.extend(Some(closed).filter(|slot| slot.amount > 0));
        self.newest_closes = now + (self.window.slack() - JITTER);
        self.next_expiry = self.next_expiry.min(self.expiry(&self.newest));
    }

    /// Oldest first.
    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.older.iter().chain(Some(&self.newest).filter(|slot| slot.amount > 0))
    }

    /// When each remembered amount was admitted, oldest first.
    pub(crate) fn history(&self) -> impl Iterator<Item = (Instant, u64)> {
        self.slots().map(|slot| (slot.began, slot.amount))
    }

    pub(crate) fn stake(&mut self, now: Instant) -> Option<Stake<'_>> {
        let used = self.used(now);
        let expiries = self.slots().map(|slot| (self.expiry(slot), slot.amount)).collect();
        Some(Stake { share: self.share.as_mut()?, used, expiries })
    }

    fn expiry(&self, slot: &Slot) -> Instant {
        slot.began + (self.window.length() - JITTER)
    }
}
