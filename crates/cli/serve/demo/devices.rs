//! The demo's devices, which connect through the real listeners.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use weirgate_client::fleet::{Fleet, Pace, Plan, Protocol};
use weirgate_client::mqtt::{self, Client, Login, Packet, Version};
use weirgate_client::{DeviceKey, unix_now};

use super::{Demo, PROJECT};

pub(super) const PUMP_STATIONS: &str = "projects/demo/locations/local/registries/pump-stations";
pub(super) const RIVER_GAUGES: &str = "projects/demo/locations/local/registries/river-gauges";
pub(super) const PUMPS: usize = 6;
pub(super) const NOISY: &str = "flow-meter-noisy";
pub(super) const BLOCKED: &str = "gauge-blocked";
const RETRY: Duration = Duration::from_secs(10);

/// Devices that behave alike.
pub(super) struct Group {
    pub(super) plan: Plan,
    /// Shown in their metadata.
    pub(super) behaviour: &'static str,
}

pub(super) fn pump_id(index: usize) -> String {
    format!("pump-{}", index + 1)
}

impl Demo {
    pub(super) fn groups(&self) -> Vec<Group> {
        let reading = |_, number| {
            json!({ "level_cm": 140 + fastrand::u32(..25), "sequence": number }).to_string().into_bytes()
        };
        let usual = |registry, ids: &[&str]| Plan {
            ids: ids.iter().map(|&id| id.into()).collect(),
            pace: Pace::PerSecond(0.5),
            payloads: Arc::new(reading),
            retry: RETRY,
            ..Plan::new(registry, "", 0, self.key.clone())
        };
        let numbered =
            |prefix: &str, count: usize| (1..=count).map(|number| format!("{prefix}-{number:02}")).collect();
        let other_key = DeviceKey::new_es256().unwrap_or_else(|_| self.key.clone());
        let users = ["north-basin", "south-basin", "estuary"].map(String::from).to_vec();
        let groups = [
            ("Reports over MQTT.", Plan { ids: numbered("gauge", 24), ..usual(RIVER_GAUGES, &[]) }),
            (
                "Reports over HTTP, for three users.",
                Plan {
                    ids: numbered("rain", 4),
                    protocol: Protocol::Http,
                    users,
                    ..usual(RIVER_GAUGES, &[])
                },
            ),
            (
                "Sends faster than its limit allows.",
                Plan { pace: Pace::PerSecond(10.0), ..usual(PUMP_STATIONS, &[NOISY]) },
            ),
            (
                "Publishes to a topic that is not allowed.",
                Plan { topic: "telemetry".into(), ..usual(PUMP_STATIONS, &["valve-wrong-topic"]) },
            ),
            (
                "Its clock is three days behind.",
                Plan { clock_error: -3 * 86_400, ..usual(RIVER_GAUGES, &["gauge-wrong-clock"]) },
            ),
            (
                "Signs with a key that is not registered.",
                Plan { key: other_key, ..usual(RIVER_GAUGES, &["gauge-wrong-key"]) },
            ),
            ("Is blocked. Unblock it, and it connects.", usual(RIVER_GAUGES, &[BLOCKED])),
        ];
        groups.into_iter().map(|(behaviour, plan)| Group { plan, behaviour }).collect()
    }

    pub(super) fn start_fleets(&self) -> Vec<Fleet> {
        let start = |Group { plan, .. }| {
            let port = if plan.protocol == Protocol::Http { &self.http } else { &self.mqtt };
            let fleet = Fleet::connect(plan, port.clone());
            fleet.publish();
            fleet
        };
        self.groups().into_iter().map(start).collect()
    }

    /// Whatever ends its session is in its history, and it comes back.
    pub(super) async fn run_pump(self, index: usize) {
        loop {
            let _ = self.pump_session(&pump_id(index)).await;
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Unlike the fleets it listens too: it takes configs and commands, and reports the last as its state.
    async fn pump_session(&self, id: &str) -> io::Result<()> {
        let (version, topic) = (Version::V311, |leaf: &str| format!("/devices/{id}/{leaf}"));
        let login = Login::device(
            &format!("{PUMP_STATIONS}/devices/{id}"),
            &self.key.jwt(PROJECT, unix_now(), 3_600),
        );
        let mut client = Client::sign_in(&self.mqtt, &login).await?;
        client
            .send(
                &[version.subscribe(&topic("config"), 1), version.subscribe(&topic("commands/#"), 1)]
                    .concat(),
            )
            .await?;
        let mut state = Some(json!({ "running": true }));
        let mut ticks = tokio::time::interval(Duration::from_millis(1_500));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = ticks.tick() => {
                    let event = json!({ "rpm": 1_440 + fastrand::u32(..30), "flow_lps": 36 + fastrand::u32(..6), "motor_c": 58 + fastrand::u32(..4) });
                    client.send(&version.publish(&topic("events"), Some(1), event.to_string().as_bytes())).await?;
                    if let Some(state) = state.take() {
                        client.send(&version.publish(&topic("state"), Some(2), state.to_string().as_bytes())).await?;
                    }
                }
                packet = client.receive() => {
                    let Some(packet) = packet? else { return Ok(()) };
                    let Packet::Publish(message) = packet else { continue };
                    if let Some(packet_id) = message.id {
                        client.send(&mqtt::puback(packet_id)).await?;
                    }
                    let kind = if message.topic == topic("config") { "applied_config" } else { "last_command" };
                    let text = String::from_utf8_lossy(&message.payload[..message.payload.len().min(200)]);
                    state = Some(json!({ "running": true, kind: serde_json::from_str(&text).unwrap_or(json!(text)) }));
                }
            }
        }
    }
}
