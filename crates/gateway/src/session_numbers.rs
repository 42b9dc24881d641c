//! Numbers for sessions, which rise and are never given twice.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use weirgate_registry::{Counter, Store};

use crate::{Now, Refusal, random_in};

/// The lower bound is more than are given between two saves. The rest is chance, which keeps two restores
/// of one backup apart when the clock cannot.
const SKIPPED: std::ops::Range<u64> = 1 << 24..1 << 36;
/// A wrong clock can show the same times in two runs. This is less than a restart takes, so numbers still rise.
const LEAD_MICROS: std::ops::Range<u64> = 0..1 << 15;

/// They follow the wall clock, in microseconds, for as long as that is ahead of every number that is known.
pub(crate) struct SessionNumbers {
    next: AtomicU64,
    /// The highest number that earlier runs are known to have given.
    before_start: u64,
    saved: AtomicU64,
    /// How far this run's numbers are ahead of its clock.
    lead: u64,
}

impl SessionNumbers {
    pub(crate) async fn load(store: &Store) -> Result<Self, Refusal> {
        let before_start = store.counter(Counter::LastSession).await?.unwrap_or(0);
        Ok(Self { next: 0.into(), before_start, saved: before_start.into(), lead: random_in(LEAD_MICROS) })
    }

    /// For a device whose last session had the number `last`.
    pub(crate) fn next(&self, last: Option<u64>, now: Now) -> u64 {
        let by_clock = now.unix.max(1) as u64 + self.lead;
        let known = self.before_start.max(last.unwrap_or(0));
        let is_behind = by_clock.max(self.next.load(Relaxed)) <= known;
        self.next.fetch_max(if is_behind { known + random_in(SKIPPED) } else { by_clock }, Relaxed);
        self.next.fetch_add(1, Relaxed)
    }

    /// Another node has given this number.
    pub(crate) fn go_past(&self, number: u64) {
        self.next.fetch_max(number.saturating_add(1), Relaxed);
    }

    pub(crate) async fn save(&self, store: &Store) -> Result<(), Refusal> {
        let last = self.next.load(Relaxed).saturating_sub(1);
        if last > self.saved.load(Relaxed) {
            store.raise_counter(Counter::LastSession, last).await?;
            self.saved.fetch_max(last, Relaxed);
        }
        Ok(())
    }
}
