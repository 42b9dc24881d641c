//! Kept sessions of MQTT applications, and what their tests share.

mod filters;
mod packet_ids;
mod storage;

use std::sync::Arc;

use weirgate_gateway::topics::{Attribute, Attributes, Topic};

use super::{MILLISECOND, Rig, SECOND, Wire};
use crate::harness::mqtt::Message;
use crate::harness::*;

const TOPIC: &str = "projects/farm/topics/events";
const ALARMS: &str = "/devices/+/events/alarms";
const READINGS: &str = "/devices/+/events/readings";

/// A gateway on whose topic `events` the MQTT 5 client `reader` has a kept session with no filter.
struct Scene {
    rig: Rig,
    login: Login,
    topic: Arc<Topic>,
    /// The name of the session's subscription.
    session: String,
}

impl Scene {
    async fn start() -> Self {
        let rig = Rig::start().await;
        let token = json!({ "name": "backend", "role": "subscriber" });
        let token = rig.admin.post("projects/farm/tokens", token).await.unwrap();
        let login = Login::application(TOPIC, token["token"].as_str().unwrap(), "reader");
        let login = Login { version: Version::V5, keep_alive: 0, keeps_session: true, ..login };
        Wire::sign_in(&rig, &login).await.unwrap();
        Self::on(rig, login).await
    }

    async fn on(rig: Rig, login: Login) -> Self {
        let caller = rig.gateway.operator(&login.password).unwrap();
        let topic = rig.gateway.topic(&caller, TOPIC).unwrap();
        let listed = rig.admin.get("projects/farm/subscriptions").await.unwrap();
        let session = listed["subscriptions"][0]["name"].as_str().unwrap().to_owned();
        Self { rig, login, topic, session }
    }

    async fn after_restart(self) -> Self {
        self.rig.gateway.close().await.unwrap();
        Self::on(self.rig.after_power_cut().await, self.login).await
    }

    /// Stores events of the device `pump`, past all quotas.
    async fn store(&self, subfolder: &str, payloads: impl IntoIterator<Item = impl ToString>) {
        let device = Attributes::new(&[(Attribute::DeviceId, "pump"), (Attribute::DeviceNumId, "42")]);
        let own = [(Attribute::SubFolder, subfolder)];
        let now = self.rig.clock.now().unix;
        let mut last = None;
        for payload in payloads {
            last = self.topic.append(&device, &own, payload.to_string().as_bytes(), now);
        }
        within(last.unwrap()).await;
    }

    async fn connect(&self) -> Wire {
        Wire::sign_in(&self.rig, &self.login).await.unwrap()
    }

    /// `properties` go into its CONNECT.
    async fn connect_with(&self, properties: &[u8]) -> Wire {
        let session_expiry = [0x11, 0xff, 0xff, 0xff, 0xff];
        let properties = mqtt::sized(&[&session_expiry, properties].concat());
        let Login { client_id, user_name, password, .. } = &self.login;
        let fields = [client_id, user_name, password].map(mqtt::field).concat();
        let connect = mqtt::packet(0x10, &[&mqtt::field("MQTT"), &[5, 0xc0, 0, 0], &properties, &fields]);
        let mut wire = Wire::open(&self.rig, Version::V5);
        wire.ask(&connect).await.unwrap();
        wire
    }

    async fn backlog(&self) -> u64 {
        self.backlog_field("messages").await
    }

    async fn backlog_field(&self, field: &str) -> u64 {
        self.rig.admin.get(&format!("{}/backlog", self.session)).await.unwrap()[field].as_u64().unwrap()
    }

    async fn await_backlog(&self, field: &str, count: u64) {
        eventually(async || (self.backlog_field(field).await == count).then_some(())).await;
    }

    /// Runs the connection until a field of the backlog has this count. Nothing may be sent meanwhile.
    async fn run_until(&self, wire: &mut Wire, field: &str, count: u64) {
        tokio::select! {
            biased;
            packet = wire.next() => panic!("expected nothing, and got {packet:?}"),
            () = self.await_backlog(field, count) => {}
        }
    }
}

async fn subscribe(wire: &mut Wire, filter: &str, qos: u8) {
    wire.send(&wire.version.subscribe(filter, qos));
    assert_eq!(wire.next().await, Some(Packet::SubAck { codes: vec![qos] }));
}

async fn unsubscribe(wire: &mut Wire, filter: &str) {
    wire.send(&wire.version.unsubscribe(filter));
    assert_eq!(wire.next().await, Some(Packet::UnsubAck));
}

fn acknowledge(wire: &mut Wire, message: &Message) {
    wire.send(&mqtt::puback(message.id.unwrap()));
}

/// Expects these payloads in this order, none as a duplicate, and acknowledges each.
async fn consume(wire: &mut Wire, payloads: impl IntoIterator<Item = impl ToString>) {
    for payload in payloads {
        let message = wire.message().await;
        assert_eq!(message.payload, payload.to_string());
        assert!(!message.is_duplicate, "{message:?}");
        acknowledge(wire, &message);
    }
}

/// Ends the connection as a client does that stops in good order.
fn leave(mut wire: Wire) {
    wire.send(&mqtt::DISCONNECT);
    assert!(wire.connection.is_closed());
}
