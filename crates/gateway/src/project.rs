//! A project: its limits, and the usage that its devices share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use weirgate_auth::Rules;
use weirgate_quota::{Census, Limit, LimitId, Limits, Quota, Setting, Share, TenantLedger};
use weirgate_registry::{CustomLimit, ProjectSettings};

use crate::metrics::ProjectCounters;
use crate::tally::ProjectTallies;

const DEFAULT_BYTES_PER_TOKEN: u64 = 4;

pub(crate) struct Project {
    pub(crate) id: String,
    pub(crate) policy: ArcSwap<Policy>,
    pub(crate) state: Mutex<ProjectState>,
    /// Where devices wait while the project is over a limit on events, and on states.
    pub(crate) lines: [Arc<Line>; 2],
    pub(crate) is_over_storage_cap: AtomicBool,
}

/// Replaced whole on each change, which is how a change reaches live connections.
pub(crate) struct Policy {
    pub(crate) settings: ProjectSettings,
    pub(crate) limits: Limits,
}

#[derive(Default)]
pub(crate) struct ProjectState {
    pub(crate) ledger: TenantLedger,
    /// A registry knows its place in this list.
    pub(crate) locations: Vec<Location>,
    pub(crate) counters: ProjectCounters,
    pub(crate) tallies: ProjectTallies,
}

#[derive(Default)]
pub(crate) struct Location {
    pub(crate) id: String,
    pub(crate) registries: u64,
    pub(crate) devices: u64,
    pub(crate) connections: u64,
    /// In a cluster, how many of those this node may have.
    pub(crate) connection_share: Share,
    pub(crate) http_devices: Census,
}

impl Project {
    pub(crate) fn new(id: String, settings: ProjectSettings, defaults: &Limits) -> Self {
        let line = || Arc::new(Line { head: Arc::new(Semaphore::new(1)), length: AtomicUsize::new(0) });
        Self {
            id,
            policy: ArcSwap::from_pointee(Policy::new(settings, defaults)),
            state: Mutex::default(),
            lines: [line(), line()],
            is_over_storage_cap: AtomicBool::new(false),
        }
    }

    pub(crate) fn limit(&self, quota: Quota) -> u64 {
        self.policy.load().limits.get(quota)
    }
}

impl ProjectState {
    /// The location's place in the list. The place of one that has no registry left is reused.
    pub(crate) fn place_of(&mut self, location: &str) -> usize {
        if let Some(place) = self.locations.iter().position(|known| known.id == location) {
            return place;
        }
        let is_vacant = |known: &Location| known.registries == 0 && known.connections == 0;
        let place = self.locations.iter().position(is_vacant).unwrap_or_else(|| {
            self.locations.push(Location::default());
            self.locations.len() - 1
        });
        self.locations[place] = Location { id: location.to_owned(), ..Location::default() };
        place
    }
}

impl Policy {
    pub(crate) fn new(settings: ProjectSettings, defaults: &Limits) -> Self {
        let mut limits = Limits::new(|quota| {
            let (default, changed) =
                (defaults.setting(quota), settings.quotas.get(&quota).copied().unwrap_or_default());
            let limit = changed.ceiling.unwrap_or(default.limit).min(changed.lowered.unwrap_or(u64::MAX));
            Setting { limit, action: changed.action.unwrap_or(default.action) }
        });
        settings.limits.iter().for_each(|custom| limits.stack(as_limit(custom), custom.agent.as_deref()));
        Self { settings, limits }
    }

    pub(crate) fn bytes_per_token(&self) -> u64 {
        self.settings.bytes_per_token.unwrap_or(DEFAULT_BYTES_PER_TOKEN)
    }
}

pub(crate) fn as_limit(custom: &CustomLimit) -> Limit {
    let CustomLimit { number, scope, dimension, window, limit, action, .. } = *custom;
    Limit { id: LimitId::Custom(number), scope, dimension, window, amount: limit, action }
}

pub(crate) fn token_rules(limits: &Limits) -> Rules {
    let seconds = |quota| limits.get(quota).try_into().unwrap_or(i64::MAX);
    Rules { clock_skew: seconds(Quota::JwtClockSkew), lifetime: seconds(Quota::JwtLifetime) }
}

/// First come, first served: the device at the head gets one message in, then goes to the back.
pub(crate) struct Line {
    head: Arc<Semaphore>,
    length: AtomicUsize,
}

/// A place in a [`Line`], given up when dropped.
pub(crate) struct Place {
    line: Arc<Line>,
    _head: Option<OwnedSemaphorePermit>,
}

impl Line {
    pub(crate) fn is_empty(&self) -> bool {
        self.length.load(Relaxed) == 0
    }

    /// Ready at the head of the line.
    pub(crate) async fn join(self: Arc<Self>) -> Place {
        self.length.fetch_add(1, Relaxed);
        let mut place = Place { line: self, _head: None };
        place._head = place.line.head.clone().acquire_owned().await.ok();
        place
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.line.length.fetch_sub(1, Relaxed);
    }
}
