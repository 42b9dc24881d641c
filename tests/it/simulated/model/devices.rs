//! What devices and their operator do.

use super::Model;
use crate::harness::*;
use crate::simulated::{SECOND, Wire};

impl Model {
    pub(super) async fn set_up_devices(&mut self) {
        let rig = &self.rig;
        for id in ["pump", "meter", "sensor", "unbound"] {
            rig.device(id).await;
        }
        rig.create("hub", gateway_fields("ASSOCIATION_ONLY")).await.unwrap();
        bind(&rig.admin, "hub", "sensor").await.unwrap();
        let presence = json!({ "pubsubTopicName": "projects/farm/topics/presence" });
        rig.admin.patch(&format!("{REGISTRY}/presenceConfig"), presence).await.unwrap();
    }

    pub(super) async fn publish_without_waiting(&mut self) {
        self.rig.clock.advance(SECOND * 2);
        let payload = self.next_payload();
        let mut wire = self.rig.connect("pump", Version::V311).await;
        wire.send(&wire.version.publish("/devices/pump/events/a", Some(1), payload.as_bytes()));
        if self.is_acknowledged(&mut wire, true).await {
            self.timeline.note_event(&payload);
        }
    }

    pub(super) async fn publish_over_mqtt(&mut self) {
        let version = if self.random.bool() { Version::V311 } else { Version::V5 };
        let mut wire = self.rig.connect("pump", version).await;
        let payloads: Vec<_> = (0..self.random.u8(1..5)).map(|_| self.next_payload()).collect();
        for (id, payload) in (1..).zip(&payloads) {
            let topic = if self.random.bool() { "/devices/pump/events/a" } else { "/devices/pump/events/b" };
            wire.send(&version.publish(topic, Some(id), payload.as_bytes()));
        }
        for payload in &payloads {
            if self.is_acknowledged(&mut wire, self.disk_is_full).await {
                self.timeline.note_event(payload);
            }
        }
    }

    pub(super) async fn publish_over_http(&mut self) {
        let payload = self.next_payload();
        match self.rig.post_event("meter", payload.as_bytes()).await {
            Ok(_) => self.timeline.note_event(&payload),
            Err(error) => assert!(self.disk_is_full, "seed {}: {error}", self.seed),
        }
    }

    /// Attached or not, and for a device that it may or may not act for.
    pub(super) async fn publish_through_a_gateway(&mut self) {
        if self.disk_is_full {
            return;
        }
        let mut hub = self.rig.connect("hub", Version::V311).await;
        hub.ask(&hub.version.subscribe("/devices/hub/errors", 0)).await.unwrap();
        if self.random.bool() {
            hub.publish("/devices/sensor/attach", b"").await.unwrap();
        }
        for _ in 0..self.random.u8(1..4) {
            let payload = self.next_payload();
            let device = self.random.choice(["sensor", "sensor", "unbound", "unknown"]).unwrap();
            hub.send(&hub.version.publish(&format!("/devices/{device}/events"), Some(1), payload.as_bytes()));
            if device == "sensor" {
                self.timeline.note_event(&payload);
            } else {
                assert_eq!(hub.message().await.topic, "/devices/hub/errors");
                self.timeline.note_refused(&payload);
            }
            hub.expect_acknowledgements(0..1).await;
            self.rig.clock.advance(SECOND);
        }
    }

    pub(super) async fn report_state(&mut self) {
        let state = self.next_payload().trim_end().to_owned();
        if self.rig.post_state("pump", state.as_bytes()).await.is_ok() {
            self.timeline.state = Some(state);
        }
        self.check_state().await;
    }

    pub(super) async fn check_state(&self) {
        let Some(state) = &self.timeline.state else { return };
        let device = self.rig.admin.get(&device_name("pump")).await.unwrap();
        assert_eq!(text_of(&device["state"]["binaryData"]), *state, "seed {}", self.seed);
    }

    pub(super) async fn update_config(&mut self) {
        self.timeline.config = self.next_payload().trim_end().to_owned();
        let path = format!("{}:modifyCloudToDeviceConfig", device_name("meter"));
        let config = self.rig.admin.post(&path, json!({ "binaryData": base64(&self.timeline.config) })).await;
        let version: u64 = config.unwrap()["version"].as_str().unwrap().parse().unwrap();
        assert!(version < 1 << 31);
        self.ids.note(self.seed, "config version", version, &self.timeline.config);
        if self.random.bool() {
            self.poll_config().await;
        }
    }

    pub(super) async fn recreate_a_device(&mut self) {
        self.rig.admin.delete(&device_name("meter")).await.unwrap();
        self.timeline.config = self.next_payload().trim_end().to_owned();
        let fields = json!({ "config": { "binaryData": base64(&self.timeline.config) } });
        let device = self.rig.create("meter", fields).await.unwrap();
        self.ids.note(self.seed, "numId", &device["numId"], &self.timeline.config);
        self.poll_config().await;
    }

    /// Firmware that says which version it holds must end up with the current config.
    pub(super) async fn poll_config(&mut self) {
        self.rig.clock.advance(SECOND * 2);
        let path = format!("{}/config?localVersion={}", device_name("meter"), self.ids.held_config.0);
        let reply = self.rig.bridge().get(&path).await.unwrap();
        let version = reply["version"].as_str().unwrap().parse().unwrap();
        if version != self.ids.held_config.0 {
            self.ids.held_config = (version, text_of(&reply["binaryData"]));
        }
        assert_eq!(self.ids.held_config.1, self.timeline.config, "seed {}", self.seed);
    }

    /// Unless `may_hang`, it waits for the next PUBACK.
    async fn is_acknowledged(&self, wire: &mut Wire, may_hang: bool) -> bool {
        let packet = if may_hang { wire.ready() } else { wire.next().await };
        let is_acknowledged = matches!(packet, Some(Packet::PubAck { code: 0, .. }));
        assert!(is_acknowledged || may_hang, "seed {}: {packet:?}", self.seed);
        is_acknowledged
    }
}
