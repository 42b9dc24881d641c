//! Running time: how long gateways have run on this folder. Messages age by it alone, so neither a
//! wrong wall clock nor an outage can expire them.

use std::collections::VecDeque;

use crate::{RunningMicros, Uptime};

const SECOND: RunningMicros = 1_000_000;
/// With this many, [`Ages`] are thinned out.
const MOST_AGES: usize = 4_096;
/// A message then expires late by at most this fraction of its age.
const PRECISION: u64 = 200;

#[derive(Clone)]
pub(crate) struct RunningTime {
    uptime: Uptime,
    /// Both readings when the folder was opened.
    running_at_start: RunningMicros,
    uptime_at_start: std::time::Duration,
}

impl RunningTime {
    pub(crate) fn resume(running: RunningMicros, uptime: Uptime) -> Self {
        Self { running_at_start: running, uptime_at_start: uptime(), uptime }
    }

    pub(crate) fn now(&self) -> RunningMicros {
        self.running_at_start + (self.uptime)().saturating_sub(self.uptime_at_start).as_micros() as u64
    }
}

/// When one topic's messages were stored, oldest first.
#[derive(Default)]
pub(crate) struct Ages(VecDeque<Stored>);

/// Every message below `end` had been stored by `time`.
#[derive(Clone, Copy)]
struct Stored {
    end: u64,
    time: RunningMicros,
}

impl Ages {
    pub(crate) fn note(&mut self, end: u64, time: RunningMicros) {
        self.0.pop_back_if(|last| last.time / SECOND == time / SECOND);
        self.0.push_back(Stored { end, time });
        if self.0.len() >= MOST_AGES {
            self.thin_out(time);
        }
    }

    /// The number below which every message was stored before `time`.
    pub(crate) fn end_before(&self, time: RunningMicros) -> u64 {
        let older = self.0.partition_point(|stored| stored.time < time);
        older.checked_sub(1).map_or(0, |last| self.0[last].end)
    }

    pub(crate) fn forget_below(&mut self, number: u64) {
        self.0.drain(..self.0.partition_point(|stored| stored.end <= number));
    }

    /// Without its entry, a message goes by the next one, so it only ever looks younger.
    fn thin_out(&mut self, now: RunningMicros) {
        let mut kept = VecDeque::<Stored>::new();
        let mut entries = self.0.iter().copied().peekable();
        while let Some(stored) = entries.next() {
            let span = kept.back().zip(entries.peek()).map(|(before, after)| after.time - before.time);
            if span.is_none_or(|span| span > (now - stored.time) / PRECISION) {
                kept.push_back(stored);
            }
        }
        self.0 = kept;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_of_ages_stays_small_and_errs_only_a_little_towards_young() {
        let month = 31 * 86_400;
        let mut ages = Ages::default();
        for second in (0..month).step_by(7) {
            ages.note(second + 1, second * SECOND);
            assert!(ages.0.len() < MOST_AGES);
        }
        for age in [600, 86_400, 7 * 86_400, 30 * 86_400] {
            let exact = month - age;
            let found = ages.end_before(exact * SECOND);
            assert!((exact - age / 100 - 7..=exact).contains(&found), "{age}: {found} for {exact}");
        }
    }
}
