//! Deleting old activity and usage. Only time that the gateway has really run through makes them old.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use weirgate_registry::UnixMicros;

use crate::tally::UNBOUNDED_KINDS;
use crate::{Clock, Gateway, Refusal};

pub(crate) const DAY: Duration = Duration::from_secs(86_400);
const ACTIVITY_KEPT: Duration = Duration::from_secs(30 * 86_400);
const USAGE_NAMES_KEPT: u64 = 100_000;
const STALE_USAGE_PER_ROUND: u64 = 5_000;

pub(crate) struct Pruning {
    /// The uptime that the registry has been told of.
    counted: tokio::sync::Mutex<Duration>,
    /// The earliest that the wall clock has shown since.
    earliest: AtomicI64,
    /// Usage from before this is more than a day old, whatever the wall clock says.
    usage_cutoff: AtomicI64,
}

impl Pruning {
    pub(crate) fn new(clock: &Clock) -> Self {
        Self {
            counted: clock.uptime().into(),
            earliest: clock.now().unix.into(),
            usage_cutoff: UnixMicros::MIN.into(),
        }
    }

    /// Call it about once a second.
    pub(crate) fn note_wall_clock(&self, now: UnixMicros) {
        self.earliest.fetch_min(now, Relaxed);
    }

    pub(crate) fn usage_cutoff(&self) -> UnixMicros {
        self.usage_cutoff.load(Relaxed)
    }
}

impl Gateway {
    /// Deletes the activity and usage that are too old, or too many.
    pub async fn prune(&self) -> Result<(), Refusal> {
        self.topics.drop_idle_indexes();
        self.save_running_time().await?;
        if let Some(cutoff) = self.time_before(ACTIVITY_KEPT).await? {
            self.store.delete_activity_before(cutoff).await?;
        }
        for project in
            self.directory.projects().iter().filter(|project| project.state.lock().tallies.names() > 0)
        {
            for kind in UNBOUNDED_KINDS {
                self.store.keep_heaviest_usage(&project.id, kind, USAGE_NAMES_KEPT).await?;
            }
        }

        let Some(cutoff) = self.time_before(DAY).await? else { return Ok(()) };
        self.pruning.usage_cutoff.store(cutoff, Relaxed);
        self.store.delete_long_usage_before(cutoff).await?;
        let stale = self.store.stale_usage(cutoff + DAY.as_micros() as i64, STALE_USAGE_PER_ROUND).await?;
        let _merging = self.writers.usage.lock().await;
        self.writers.note_merge_of(stale.len());
        self.merge_usage(stale.into_iter().map(|key| (key, Vec::new())).collect()).await
    }

    /// What has an earlier time than this is older than `age` both in running time and by the wall clock.
    pub(crate) async fn time_before(&self, age: Duration) -> Result<Option<UnixMicros>, Refusal> {
        let by_wall_clock = self.clock.now().unix - age.as_micros() as i64;
        Ok(self.store.time_before(age).await?.map(|time| time.min(by_wall_clock)))
    }

    pub(crate) async fn save_running_time(&self) -> Result<(), Refusal> {
        let mut counted = self.pruning.counted.lock().await;
        let uptime = self.clock.uptime();
        // The nodes of a cluster run through the same time, so one counts it for all.
        let ran = if self.is_first_node() { uptime - *counted } else { Duration::ZERO };
        let earliest = self.pruning.earliest.swap(self.clock.now().unix, Relaxed);
        if let Err(error) = self.store.add_running_time(ran, earliest).await {
            self.pruning.note_wall_clock(earliest);
            return Err(error.into());
        }
        *counted = uptime;
        Ok(())
    }
}
