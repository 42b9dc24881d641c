use std::collections::VecDeque;
use std::time::Duration;

use crate::{Instant, Share, Stake};

const ACTIVE_FOR: Duration = Duration::from_secs(300);
const SLOT: Duration = Duration::from_secs(1);

/// Counts the distinct devices that were active in the last five minutes, without listing them.
#[derive(Debug, Default)]
pub struct Census {
    /// How many devices were last seen in the slot that began at each time.
    slots: VecDeque<(Instant, u64)>,
    active: u64,
    pub(crate) share: Share,
}

/// The slot that one device is counted in. The device keeps it.
#[derive(Clone, Copy, Debug, Default)]
pub struct LastCounted(Option<Instant>);

impl LastCounted {
    pub fn is_active(self, now: Instant) -> bool {
        self.0.is_some_and(|began| now < began + ACTIVE_FOR)
    }
}

impl Census {
    pub fn active(&mut self, now: Instant) -> u64 {
        while let Some((_, count)) = self.slots.pop_front_if(|(began, _)| *began + ACTIVE_FOR <= now) {
            self.active -= count;
        }
        self.active
    }

    pub fn stake(&mut self, now: Instant) -> Stake<'_> {
        let used = self.active(now);
        let expiries = self.slots.iter().map(|&(began, count)| (began + ACTIVE_FOR, count)).collect();
        Stake { share: &mut self.share, used, expiries }
    }

    /// `Err` holds the wait until there is room for this device, or `None` if there never is.
    pub(crate) fn fits(
        &mut self,
        device: LastCounted,
        limit: u64,
        now: Instant,
    ) -> Result<(), Option<Duration>> {
        let mut active = self.active(now);
        if device.is_active(now) || active < limit {
            return Ok(());
        }
        let freeing = self.slots.iter().find(|(_, count)| {
            active -= count;
            active < limit
        });
        Err(freeing.map(|(began, _)| (*began + ACTIVE_FOR).since(now)))
    }

    pub(crate) fn count(&mut self, device: &mut LastCounted, now: Instant) {
        let previous = device.0.and_then(|began| self.slots.binary_search_by_key(&began, |slot| slot.0).ok());
        match previous {
            Some(index) => self.slots[index].1 -= 1,
            None => self.active += 1,
        }
        match self.slots.back_mut() {
            Some((began, count)) if now < *began + SLOT => *count += 1,
            _ => self.slots.push_back((now, 1)),
        }
        device.0 = self.slots.back().map(|slot| slot.0);
    }
}
