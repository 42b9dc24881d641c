use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use weirgate_quota::Instant;
use weirgate_registry::UnixMicros;

/// The monotonic clock starts here, so that usage from before a restart has a place on it.
const ORIGIN: Instant = Instant::from_millis(2 * 86_400_000);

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
    System(std::time::Instant),
    /// Stands still until it is moved.
    Simulated(Arc<watch::Sender<Now>>),
}

impl Clock {
    pub fn system() -> Self {
        Self::System(std::time::Instant::now())
    }

    pub fn simulated(unix_seconds: i64) -> Self {
        Self::Simulated(Arc::new(watch::Sender::new(Now { instant: ORIGIN, unix: unix_seconds * 1_000_000 })))
    }

    pub fn now(&self) -> Now {
        match self {
            Self::System(start) => {
                let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                Now { instant: ORIGIN + start.elapsed(), unix: since_1970.as_micros() as i64 }
            }
            Self::Simulated(now) => *now.borrow(),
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
