use weirgate_client::Connector;
use weirgate_client::mqtt::Message;

use super::*;

pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) num_id: String,
    pub(crate) key: DeviceKey,
    pub(crate) mqtt_port: Connector,
    pub(crate) http_port: Connector,
}

impl Device {
    pub(crate) fn jwt(&self) -> String {
        self.key.jwt(self.name.split('/').nth(1).unwrap(), unix_now(), 3_600)
    }

    pub(crate) fn login(&self, version: Version) -> Login {
        Login { version, ..Login::device(&self.name, &self.jwt()) }
    }

    pub(crate) async fn mqtt(&self) -> Client {
        Client::sign_in(&self.mqtt_port, &self.login(Version::V311)).await.unwrap()
    }

    pub(crate) async fn mqtt5(&self) -> Client {
        Client::sign_in(&self.mqtt_port, &self.login(Version::V5)).await.unwrap()
    }

    pub(crate) async fn http(&self) -> HttpDevice {
        HttpDevice::connect(&self.http_port, &self.name, &self.jwt()).await.unwrap()
    }
}

#[track_caller]
pub(crate) fn expect_message(packet: Option<Packet>) -> Message {
    match packet {
        Some(Packet::Publish(message)) => message,
        other => panic!("expected a message, and got {other:?}"),
    }
}

/// Steps that a test expects to work.
pub(crate) trait ClientExt {
    /// `None` once the gateway has closed the connection.
    async fn next(&mut self) -> Option<Packet>;
    async fn exchange(&mut self, bytes: &[u8]) -> Option<Packet>;
    async fn message(&mut self) -> Message;
    async fn publish_acknowledged(&mut self, topic: &str, payload: &[u8]);
    /// The code and the reason of the MQTT 5 DISCONNECT that comes next.
    async fn disconnect(&mut self) -> (u8, String);
    /// The code in the SUBACK.
    async fn subscribe(&mut self, filter: &str, qos: u8) -> u8;
}

impl ClientExt for Client {
    async fn next(&mut self) -> Option<Packet> {
        within(self.receive()).await.unwrap()
    }

    async fn exchange(&mut self, bytes: &[u8]) -> Option<Packet> {
        self.send(bytes).await.unwrap();
        self.next().await
    }

    async fn message(&mut self) -> Message {
        expect_message(self.next().await)
    }

    async fn publish_acknowledged(&mut self, topic: &str, payload: &[u8]) {
        let answer = self.exchange(&self.version.publish(topic, Some(7), payload)).await;
        assert!(matches!(answer, Some(Packet::PubAck { id: 7, code: 0, .. })), "{answer:?}");
    }

    async fn disconnect(&mut self) -> (u8, String) {
        match self.next().await {
            Some(Packet::Disconnect { code, properties }) => (code, properties.reason),
            other => panic!("expected a DISCONNECT, and got {other:?}"),
        }
    }

    async fn subscribe(&mut self, filter: &str, qos: u8) -> u8 {
        match self.exchange(&self.version.subscribe(filter, qos)).await {
            Some(Packet::SubAck { codes }) => codes[0],
            other => panic!("expected a SUBACK, and got {other:?}"),
        }
    }
}
