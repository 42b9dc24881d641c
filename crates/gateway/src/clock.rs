use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::watch;
use weirgate_quota::Instant;
use weirgate_registry::UnixMicros;

/// The monotonic clock starts here, so that usage from before a restart has a place on it.
const ORIGIN: Instant = Instant::from_millis(2 * 86_400_000);

/// Uptime is read every second. After a longer silence, the process or its machine was suspended.
const LONGEST_STEP: Duration = Duration::from_secs(5);

/// One reading of both clocks. Windows and timers go by `instant`; tokens and records by `unix`.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    pub unix: UnixMicros,
}

impl Now {
    pub fn unix_seconds(self) -> i64 {
        self.unix.div_euclid(1_000_000)
    }

    pub(crate) fn instant_of(self, time: UnixMicros) -> Instant {
        let distance = Duration::from_micros(time.abs_diff(self.unix));
        if time < self.unix { self.instant - distance } else { self.instant + distance }
    }

    pub(crate) fn unix_of(self, earlier: Instant) -> UnixMicros {
        self.unix - self.instant.since(earlier).as_micros() as i64
    }
}

#[derive(Clone, Debug)]
pub enum Clock {
    System(Arc<SystemClock>),
    /// Stands still until it is moved.
    Simulated(Arc<watch::Sender<Now>>),
}

#[derive(Debug)]
pub struct SystemClock {
    start: std::time::Instant,
    uptime: Mutex<Uptime>,
}

#[derive(Debug, Default)]
struct Uptime {
    counted: Duration,
    /// When it was last read, from the start.
    read_at: Duration,
}

impl Uptime {
    fn read(&mut self, since_start: Duration) -> Duration {
        self.counted += since_start.saturating_sub(self.read_at).min(LONGEST_STEP);
        self.read_at = since_start;
        self.counted
    }
}

impl Clock {
    pub fn system() -> Self {
        Self::System(Arc::new(SystemClock { start: std::time::Instant::now(), uptime: Mutex::default() }))
    }

    pub fn simulated(unix_seconds: i64) -> Self {
        Self::Simulated(Arc::new(watch::Sender::new(Now { instant: ORIGIN, unix: unix_seconds * 1_000_000 })))
    }

    pub fn now(&self) -> Now {
        match self {
            Self::System(clock) => {
                let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                Now { instant: ORIGIN + clock.start.elapsed(), unix: since_1970.as_micros() as i64 }
            }
            Self::Simulated(now) => *now.borrow(),
        }
    }

    /// How long the process has really run. This is what ages stored data.
    pub fn uptime(&self) -> Duration {
        match self {
            Self::System(clock) => clock.uptime.lock().read(clock.start.elapsed()),
            Self::Simulated(now) => now.borrow().instant.since(ORIGIN),
        }
    }

    /// Sets a simulated wall clock, as an operator or a time server would. No time passes.
    pub fn set_wall_clock(&self, unix_seconds: i64) {
        if let Self::Simulated(now) = self {
            now.send_modify(|now| now.unix = unix_seconds * 1_000_000);
        }
    }

    /// Moves a simulated clock. The system's moves by itself.
    pub fn advance(&self, by: Duration) {
        if let Self::Simulated(now) = self {
            now.send_modify(|now| {
                *now = Now { instant: now.instant + by, unix: now.unix + by.as_micros() as i64 }
            });
        }
    }

    pub async fn sleep_until(&self, end: Instant) {
        match self {
            Self::System(_) => tokio::time::sleep(end.since(self.now().instant)).await,
            // The sender is `self`, so it outlives the wait.
            Self::Simulated(now) => drop(now.subscribe().wait_for(|now| now.instant >= end).await),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspension_adds_almost_nothing_to_the_uptime() {
        let mut uptime = Uptime::default();
        let counted =
            [1, 2, 1_000_000, 1_000_001].map(|seconds| uptime.read(Duration::from_secs(seconds)).as_secs());
        assert_eq!(counted, [1, 2, 7, 8]);
    }
}
