//! A simulated fleet: many devices that publish at a set pace, and what became of their messages.

mod device;
mod stats;

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

pub use self::stats::{Latencies, Stats, Totals};
use crate::mqtt::Version;
use crate::{Admin, AdminError, Connector, DeviceKey, encode_path};

/// Devices in one call of `:import`.
const REGISTERING: usize = 1_000;
/// How long a stopped fleet waits for its last acknowledgements.
const SETTLE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Mqtt(Version),
    Http,
}

#[derive(Clone, Copy, Debug)]
pub enum Pace {
    /// From each device, evenly spaced. Zero only connects.
    PerSecond(f64),
    /// As fast as acknowledgements allow, with this many unacknowledged. HTTP has one.
    FlatOut { in_flight: u16 },
}

/// Makes a payload from the device's index and the message's number.
pub type Payloads = Arc<dyn Fn(usize, u64) -> Vec<u8> + Send + Sync>;

#[derive(Clone)]
pub struct Plan {
    /// `projects/P/locations/L/registries/R`.
    pub registry: String,
    pub ids: Vec<String>,
    /// All of the devices share it.
    pub key: DeviceKey,
    pub protocol: Protocol,
    pub pace: Pace,
    pub payloads: Payloads,
    /// `events`, `events/SUBFOLDER` or `state`.
    pub topic: String,
    /// False publishes at MQTT QoS 0.
    pub wants_acknowledgement: bool,
    /// The end users that messages name in turn, over HTTP or MQTT 5.
    pub users: Vec<String>,
    /// How far the devices' clocks are off, in seconds.
    pub clock_error: i64,
    /// Only the id is sent as the MQTT client id, for a broker that refuses slashes there.
    pub has_short_client_ids: bool,
    /// How long a device waits before it connects again.
    pub retry: Duration,
    /// A few keep a start gentle. As many as there are devices make a storm.
    pub handshakes_at_once: usize,
}

/// Dropping it drops its devices' connections.
pub struct Fleet {
    pub stats: Arc<Stats>,
    phase: watch::Sender<Phase>,
    devices: JoinSet<()>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Publishing,
    Stopping,
}

struct Shared {
    plan: Plan,
    connector: Connector,
    stats: Arc<Stats>,
    connecting: Semaphore,
}

impl Plan {
    /// Devices `PREFIX-0`, `PREFIX-1` and so on, each sending one 256-byte event a second over MQTT.
    pub fn new(registry: &str, prefix: &str, devices: usize, key: DeviceKey) -> Self {
        Self {
            registry: registry.to_owned(),
            ids: (0..devices).map(|index| format!("{prefix}-{index}")).collect(),
            key,
            protocol: Protocol::Mqtt(Version::V311),
            pace: Pace::PerSecond(1.0),
            payloads: Self::payloads_of(256),
            topic: "events".into(),
            wants_acknowledgement: true,
            users: Vec::new(),
            clock_error: 0,
            has_short_client_ids: false,
            retry: Duration::from_secs(1),
            handshakes_at_once: 64,
        }
    }

    /// Each starts with `INDEX:NUMBER:`, as far as it fits.
    pub fn payloads_of(bytes: usize) -> Payloads {
        Arc::new(move |index, number| {
            let mut payload = format!("{index}:{number}:").into_bytes();
            payload.resize(bytes, b'.');
            payload
        })
    }

    pub fn project(&self) -> &str {
        self.registry.split('/').nth(1).unwrap_or_default()
    }

    /// Creates the registry and the devices if need be, and gives the plan's key to those that exist.
    pub async fn register(&self, admin: &Admin) -> Result<(), AdminError> {
        let (path, mut left) = (format!("{}:import", encode_path(&self.registry)), &self.ids[..]);
        loop {
            let device = |id| json!({ "id": id, "credentials": [self.key.credential()] });
            let devices: Vec<_> = left.iter().take(REGISTERING).map(device).collect();
            let reply = admin.post(&path, json!({ "devices": devices, "replaceKeys": true })).await?;
            let outcomes = reply["devices"].as_array().ok_or(AdminError::NotAGateway(200))?;
            if let Some((error, message)) = outcomes.iter().find_map(|it| Some((it, it["message"].as_str()?)))
            {
                let (http_status, status) = if error["quota"].is_string() {
                    (429, "RESOURCE_EXHAUSTED")
                } else {
                    (400, "FAILED_PRECONDITION")
                };
                return Err(AdminError::Refused {
                    http_status,
                    status: status.into(),
                    message: message.into(),
                    error: error.clone(),
                });
            }
            left = left.get(outcomes.len()..).unwrap_or_default();
            if left.is_empty() {
                return Ok(());
            }
            // Anyone but the owner is held to the project's rate of creates.
            if outcomes.len() < devices.len() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

impl Fleet {
    /// The devices connect, and connect again whenever they are dropped. They send nothing yet.
    pub fn connect(plan: Plan, connector: Connector) -> Self {
        let (stats, phase, mut devices) =
            (Arc::new(Stats::default()), watch::Sender::new(Phase::Connecting), JoinSet::new());
        let shared = Arc::new(Shared {
            connecting: Semaphore::new(plan.handshakes_at_once),
            plan,
            connector,
            stats: stats.clone(),
        });
        for index in 0..shared.plan.ids.len() {
            devices.spawn(device::live(shared.clone(), index, phase.subscribe()));
        }
        Self { stats, phase, devices }
    }

    /// Says whether every device was connected within `patience`.
    pub async fn all_connected(&self, patience: Duration) -> bool {
        let wait = async {
            while self.stats.totals().connected < self.devices.len() as u64 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(patience, wait).await.is_ok()
    }

    pub fn publish(&self) {
        self.phase.send_replace(Phase::Publishing);
    }

    /// Stops sending, waits for the acknowledgements that are still owed, and disconnects.
    pub async fn stop(mut self) -> Totals {
        self.phase.send_replace(Phase::Stopping);
        let _ =
            tokio::time::timeout(SETTLE, async { while self.devices.join_next().await.is_some() {} }).await;
        self.stats.totals()
    }
}
