//! The one path under every door: identify, admit, route, store.
//!
//! A device comes in through [`Gateway::sign_in`], the only way to get the [`Agent`] that publishing
//! needs. An operator comes in through [`Gateway::operator`], the only way to get the [`Caller`] that
//! the admin calls need. Whatever is turned down is a [`Refusal`], which each door only translates.
//!
//! Locks are taken in this order: `changing`, the activity outlet or a device, its registry, its project, a topic.

mod access;
mod activity;
mod admin;
mod application;
mod clock;
mod cluster;
mod device;
mod directory;
mod identity;
mod ingest;
mod lobby;
mod metrics;
mod names;
mod presence;
mod project;
mod pruning;
mod pulse;
mod refusal;
mod refused;
mod requests;
mod routes;
mod session;
mod session_numbers;
mod states;
mod storage;
mod tally;
mod upkeep;
mod usage;

use std::sync::Arc;

use arc_swap::ArcSwap;
use weirgate_quota::Limits;
use weirgate_registry::{Counter, Store};
use weirgate_topics::{Budget, Retention, Topics, Upkeep};
pub use {
    weirgate_auth as auth, weirgate_quota as quota, weirgate_registry as registry, weirgate_topics as topics,
};

pub use crate::access::{Caller, Permission, ROLES, parse_role, role_name};
pub use crate::activity::{ActivityFilter, Entry, EventType, LimitDetails, Status};
pub use crate::admin::*;
pub use crate::application::{Application, ApplicationRequest, Publication, Recipient};
pub use crate::clock::{Clock, Now};
pub use crate::identity::{Agent, Bridge, Origin};
pub use crate::ingest::{MessageKind, Stored, Upload};
pub use crate::lobby::{Lobby, Visitor};
pub use crate::metrics::{ClusterHealth, Entrance, Health, ProjectCounters, ProjectReport, Traffic};
pub use crate::names::DeviceName;
pub use crate::refusal::{Code, Reason, Refusal, RelayFault};
pub use crate::refused::{RefusedMessage, refused_notice, refused_topic};
pub use crate::requests::{Relay, Request};
pub use crate::session::{Channel, Door, Effect, Fault, Notice, Outgoing, Qos, Session, Step};
pub use crate::storage::{Storage, Survey};
pub use crate::usage::{Period, Usage, UsageSubject};

/// What the configuration decides.
#[derive(Clone, Debug)]
pub struct Options {
    /// Every project's limits, until they are changed through the API.
    pub quotas: Limits,
    pub retention: Retention,
    /// The bytes that all queues may hold together.
    pub queue_bytes: usize,
    /// How many MQTT applications one project may have connected.
    pub applications_per_project: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            quotas: Limits::default(),
            retention: Retention::default(),
            queue_bytes: 128 << 20,
            applications_per_project: 1_000,
        }
    }
}

pub struct Gateway {
    pub clock: Clock,
    pub budget: Arc<Budget>,
    options: Options,
    store: Store,
    topics: Topics,
    directory: directory::Directory,
    /// Written while the registry changes, and read while a device is loaded from it, so that no
    /// cache can be filled with what has just been replaced.
    changing: tokio::sync::RwLock<()>,
    operators: access::Operators,
    activity: activity::Outlet,
    states: states::StateLog,
    applications: application::Applications,
    pulse: pulse::Pulse,
    counters: metrics::ProcessCounters,
    disk: ArcSwap<Upkeep>,
    session_numbers: session_numbers::SessionNumbers,
    /// Zero unless the registry has been restored.
    least_config_version: u64,
    pruning: pruning::Pruning,
    writers: upkeep::Writers,
    subscriptions_changed: tokio::sync::Notify,
    /// One of these two is set.
    storage: Option<Storage>,
    cluster: Option<cluster::Cluster>,
}

impl Gateway {
    async fn assemble(
        store: Store,
        topics: Topics,
        budget: Arc<Budget>,
        clock: Clock,
        options: Options,
        storage: Option<Storage>,
        cluster: Option<cluster::Cluster>,
    ) -> Result<Arc<Self>, Refusal> {
        let gateway = Arc::new(Self {
            states: states::StateLog::open(&topics).await?,
            operators: access::Operators::new(store.tokens().await?),
            pulse: pulse::Pulse::default(),
            directory: Default::default(),
            changing: Default::default(),
            activity: Default::default(),
            applications: Default::default(),
            counters: Default::default(),
            disk: Default::default(),
            session_numbers: session_numbers::SessionNumbers::load(&store).await?,
            least_config_version: store.counter(Counter::LeastConfigVersion).await?.unwrap_or(0),
            pruning: pruning::Pruning::new(&clock),
            writers: Default::default(),
            subscriptions_changed: Default::default(),
            clock,
            budget,
            options,
            store,
            topics,
            storage,
            cluster,
        });
        gateway.load_directory().await?;
        Ok(gateway)
    }

    /// Whether the whole process has just stood still, so that a peer's silence proves nothing.
    pub fn has_stalled(&self, now: Now) -> bool {
        self.pulse.stall(now.instant).is_some()
    }

    /// Whether messages come so fast that it pays to let them gather.
    pub fn is_busy(&self) -> bool {
        self.pulse.is_busy()
    }

    /// The limits of a project that has changed none.
    pub fn default_limits(&self) -> &Limits {
        &self.options.quotas
    }
}

fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref());
    hash
}

/// From the system's generator, which unlike one seeded by the clock never repeats itself after a restore.
fn random_in(range: std::ops::Range<u64>) -> u64 {
    let mut seed = [0; 8];
    let is_filled = aws_lc_rs::rand::fill(&mut seed).is_ok();
    let mut random =
        if is_filled { fastrand::Rng::with_seed(u64::from_le_bytes(seed)) } else { fastrand::Rng::new() };
    random.u64(range)
}

/// A new operator token: 192 random bits behind a prefix that secret scanners can look for.
pub fn new_secret() -> Result<String, Refusal> {
    let mut bytes = [0; 24];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Refusal::Internal("no random numbers".into()))?;
    Ok(bytes.iter().fold(String::from("wg_"), |text, byte| format!("{text}{byte:02x}")))
}
