//! What a gateway relays is stored before its PUBACK: in its own topic or, if refused, in `refused`.

use weirgate_gateway::quota::Quota;

use super::{MILLISECOND, Rig, SECOND, Wire};
use crate::harness::*;

/// A gateway that listens for errors, with `pump` bound to it and `tank` not.
async fn hub_with(rig: &Rig, auth_method: &str, version: Version) -> Wire {
    rig.create("hub", gateway_fields(auth_method)).await.unwrap();
    rig.device("pump").await;
    rig.device("tank").await;
    bind(&rig.admin, "hub", "pump").await.unwrap();
    connect(rig, version).await
}

async fn hub(rig: &Rig) -> Wire {
    hub_with(rig, "ASSOCIATION_ONLY", Version::V311).await
}

async fn connect(rig: &Rig, version: Version) -> Wire {
    rig.clock.advance(SECOND);
    let mut hub = rig.connect("hub", version).await;
    hub.ask(&version.subscribe("/devices/hub/errors", 0)).await.unwrap();
    hub
}

/// Publishes something that gets its PUBACK with no error before it.
async fn relay(hub: &mut Wire, topic: &str, payload: &[u8]) {
    hub.send(&hub.version.publish(topic, Some(1), payload));
    hub.expect_acknowledgements(0..1).await;
}

/// Publishes something that gets an error, and gives its description.
async fn error_for(hub: &mut Wire, topic: &str, payload: &[u8]) -> String {
    hub.send(&hub.version.publish(topic, Some(1), payload));
    let error: Value = serde_json::from_slice(&hub.message().await.payload).unwrap();
    error["description"].as_str().unwrap().to_owned()
}

/// Publishes something that gets an error and then a PUBACK, and gives what `refused` holds of it.
async fn kept(rig: &Rig, hub: &mut Wire, topic: &str, payload: &[u8]) -> Value {
    let description = error_for(hub, topic, payload).await;
    hub.expect_acknowledgements(0..1).await;
    let mut messages = rig.admin.drain("refused").await;
    assert_eq!(messages.len(), 1, "{topic}");
    assert_eq!(messages[0]["attributes"]["refusal"], description);
    messages.remove(0)
}

async fn assert_closed_without_puback(hub: &mut Wire, topic: &str, payload: &[u8]) {
    error_for(hub, topic, payload).await;
    assert_eq!(hub.next().await, None);
}

async fn set_blocked(rig: &Rig, id: &str, blocked: bool) {
    rig.clock.advance(SECOND);
    let path = format!("{}?updateMask=blocked", device_name(id));
    rig.admin.patch(&path, json!({ "blocked": blocked })).await.unwrap();
}

async fn unbind(rig: &Rig, id: &str) {
    let pair = json!({ "gatewayId": "hub", "deviceId": id });
    rig.admin.post(&format!("{REGISTRY}:unbindDeviceFromGateway"), pair).await.unwrap();
}

#[tokio::test]
async fn a_second_state_within_a_second_is_kept_as_refused_and_the_next_events_are_stored() {
    for attaches in [true, false] {
        let rig = Rig::start().await;
        let mut hub = hub(&rig).await;
        if attaches {
            relay(&mut hub, "/devices/pump/attach", b"").await;
        }
        relay(&mut hub, "/devices/pump/state", b"first").await;
        hub.pass(MILLISECOND * 500);
        let message = kept(&rig, &mut hub, "/devices/pump/state", b"second").await;
        hub.send_events("pump", 0..20);
        hub.expect_acknowledgements(0..20).await;

        let pump = rig.admin.get(&device_name("pump")).await.unwrap();
        assert_eq!(text_of(&pump["state"]["binaryData"]), "first");
        assert_eq!(text_of(&message["data"]), "second");
        let refusal = message["attributes"]["refusal"].as_str().unwrap();
        assert!(refusal.contains("state_updates_per_device"), "{refusal}");
        let attributes = json!({
            "deviceId": "pump", "deviceNumId": pump["numId"], "deviceRegistryId": "fleet",
            "deviceRegistryLocation": "local", "projectId": "farm", "gatewayId": "hub",
            "mqttTopic": "/devices/pump/state", "refusal": refusal,
        });
        assert_eq!(message["attributes"], attributes);
        drop(hub);
        let events = rig.after_power_cut().await.admin.drain("events").await;
        assert_eq!(payloads(&events), Vec::from_iter((0..20).map(|number| number.to_string())));
    }
}

/// Sends an event for each of 30 devices twice, ahead of their attaches.
async fn overtake_attaches(rig: &Rig, auth_method: &str) -> Vec<String> {
    let mut hub = hub_with(rig, auth_method, Version::V311).await;
    let ids = Vec::from_iter((0..30).map(|number| format!("pump-{number}")));
    for id in &ids {
        rig.device(id).await;
        bind(&rig.admin, "hub", id).await.unwrap();
    }
    for number in 0..60 {
        hub.send_events(&ids[usize::from(number) % 30], number..number + 1);
    }
    let token = json!({ "authorization": rig.jwt() }).to_string();
    for (id, packet_id) in ids.iter().zip(61..) {
        hub.send(&hub.version.publish(&format!("/devices/{id}/attach"), Some(packet_id), token.as_bytes()));
    }
    let mut acknowledged = Vec::new();
    while acknowledged.len() < 90 {
        if let Packet::PubAck { id, .. } = hub.next().await.unwrap() {
            acknowledged.push(id);
        }
    }
    assert_eq!(acknowledged, Vec::from_iter(1..=90));
    Vec::from_iter((0..60).map(|number| number.to_string()))
}

#[tokio::test]
async fn readings_that_overtake_their_attaches_are_relayed_where_a_binding_is_enough() {
    let rig = Rig::start().await;
    let sent = overtake_attaches(&rig, "ASSOCIATION_ONLY").await;
    assert_eq!(payloads(&rig.admin.drain("events").await), sent);
    assert_refused(rig.admin.get("projects/farm/topics/refused").await, "NOT_FOUND", "refused");
}

#[tokio::test]
async fn readings_that_overtake_their_attaches_are_kept_where_a_token_is_needed() {
    for auth_method in ["ASSOCIATION_AND_DEVICE_AUTH_TOKEN", "DEVICE_AUTH_TOKEN_ONLY"] {
        let rig = Rig::start().await;
        let sent = overtake_attaches(&rig, auth_method).await;
        let refused = rig.admin.drain("refused").await;
        assert_eq!(payloads(&refused), sent);
        assert_eq!(refused[59]["attributes"]["deviceId"], "pump-29");
        assert_eq!(rig.admin.drain("events").await.len(), 0);
    }
}

#[tokio::test]
async fn each_kind_of_refusal_is_kept_and_only_under_the_name_of_a_bound_device() {
    let rig = Rig::start().await;
    let mut hub = hub(&rig).await;
    let long = format!("/devices/{}/events", "a".repeat(300));
    for (topic, bytes, device, subfolder, naming) in [
        ("/devices/pump/state", 64 * 1024 + 1, "pump", None, "state_bytes"),
        ("/devices/pump/events/a/#", 1, "pump", Some(""), "The subfolder"),
        ("/devices/pump/event", 2, "pump", Some(""), "is not allowed"),
        ("/devices/tank/events/a/b", 3, "hub", Some("a/b"), "not bound"),
        ("/devices/tank/state", 4, "hub", None, "not bound"),
        ("/devices/nobody/events", 5, "hub", Some(""), "not bound"),
        ("/devices/99999999999999999999999/events", 6, "hub", Some(""), "not bound"),
        ("/devices/18446744073709551615/events", 6, "hub", Some(""), "not bound"),
        (&long, 7, "hub", Some(""), "not bound"),
        ("/devices/hub/config", 8, "hub", Some(""), "is not allowed"),
        ("devices/pump/events", 0, "hub", Some(""), "is not allowed"),
    ] {
        let message = kept(&rig, &mut hub, topic, &vec![b'x'; bytes]).await;
        let attribute = |name: &str| message["attributes"][name].as_str();
        assert_eq!(text_of(&message["data"]).len(), bytes);
        assert_eq!(attribute("mqttTopic"), Some(topic));
        assert_eq!(attribute("deviceId"), Some(device), "{topic}");
        assert_eq!(attribute("subFolder"), subfolder, "{topic}");
        assert!(attribute("refusal").unwrap().contains(naming), "{message}");
    }
    let message = kept(&rig, &mut hub, "/devices/a\0b/events", b"").await;
    assert_eq!(message["attributes"]["mqttTopic"], "/devices/a?b/events");
    assert_eq!(rig.admin.drain("events").await.len(), 0);
}

#[tokio::test]
async fn a_block_an_unbind_and_a_new_device_of_the_same_id_apply_to_the_very_next_message() {
    let rig = Rig::start().await;
    let mut hub = hub(&rig).await;
    let topic = "/devices/pump/events";
    relay(&mut hub, topic, b"bound").await;
    set_blocked(&rig, "pump", true).await;
    let message = kept(&rig, &mut hub, topic, b"blocked").await;
    assert_eq!(message["attributes"]["refusal"], "The device is blocked. Unblock it to let it in.");
    set_blocked(&rig, "pump", false).await;
    relay(&mut hub, topic, b"unblocked").await;

    // The session has had no turn to learn of this unbind when the message comes.
    relay(&mut hub, "/devices/pump/attach", b"").await;
    unbind(&rig, "pump").await;
    assert_eq!(kept(&rig, &mut hub, topic, b"unbound").await["attributes"]["deviceId"], "hub");
    rig.admin.delete(&device_name("pump")).await.unwrap();
    kept(&rig, &mut hub, topic, b"deleted").await;
    let num_id = rig.create("pump", json!({})).await.unwrap()["numId"].take();
    bind(&rig.admin, "hub", "pump").await.unwrap();
    relay(&mut hub, topic, b"new").await;
    relay(&mut hub, &format!("/devices/{}/events", num_id.as_str().unwrap()), b"by number").await;

    let events = rig.admin.drain("events").await;
    assert_eq!(payloads(&events), ["bound", "unblocked", "new", "by number"]);
    assert_eq!(events[2]["attributes"]["deviceNumId"], num_id);
    assert_eq!(events[3]["attributes"]["deviceId"], "pump");
}

#[tokio::test]
async fn relaying_leaves_the_devices_own_connection_and_shares_its_quotas() {
    let rig = Rig::start().await;
    let mut hub = hub(&rig).await;
    let mut pump = rig.connect("pump", Version::V311).await;
    pump.publish("/devices/pump/state", b"direct").await.unwrap();
    kept(&rig, &mut hub, "/devices/pump/state", b"too soon").await;
    relay(&mut hub, "/devices/pump/events", b"relayed").await;
    pump.publish("/devices/pump/events", b"direct").await.unwrap();
    // Receiving still takes an attach.
    hub.send(&hub.version.subscribe("/devices/pump/config", 0));
    hub.message().await;
    assert_eq!(hub.next().await, Some(Packet::SubAck { codes: vec![0x80] }));
}

#[tokio::test]
async fn no_token_reaches_the_topic() {
    let rig = Rig::start().await;
    let mut hub = hub(&rig).await;
    let jwt = rig.jwt();
    let attach = json!({ "authorization": jwt }).to_string();
    error_for(&mut hub, "/devices/tank/attach", attach.as_bytes()).await;
    hub.expect_acknowledgements(0..1).await;

    let mistyped = kept(&rig, &mut hub, "/devices/pump/atach", attach.as_bytes()).await;
    assert_eq!(text_of(&mistyped["data"]), r#"{"authorization":"eyJ"}"#);
    let signature = jwt.rsplit('.').next().unwrap();
    for topic in [format!("/{jwt}"), format!("/devices/{jwt}/state"), format!("/devices/tank/events/{jwt}")] {
        let message = kept(&rig, &mut hub, &topic, b"").await;
        assert!(!message.to_string().contains(signature), "{message}");
    }
}

#[tokio::test]
async fn a_refused_message_spends_the_gateways_quota_once_and_past_it_the_connection_closes() {
    let rig = Rig::start().await;
    let mut hub = hub(&rig).await;
    rig.admin.limit("per_agent", "requests", "minute", 3).await;
    relay(&mut hub, "/devices/pump/state", b"").await;
    kept(&rig, &mut hub, "/devices/pump/state", b"").await;
    kept(&rig, &mut hub, "/nonsense", b"").await;
    assert_closed_without_puback(&mut hub, "/devices/tank/events", b"").await;
    assert_eq!(rig.admitted(), 3);
    assert_eq!(rig.admin.drain("refused").await.len(), 0);
}

#[tokio::test]
async fn a_refused_message_waits_for_the_projects_quota_and_is_reported_once() {
    let rig = Rig::with_quotas(&[(Quota::EventsPerProject, 2)]).await;
    let mut hub = hub(&rig).await;
    relay(&mut hub, "/devices/pump/events", b"").await;
    relay(&mut hub, "/devices/pump/state", b"first").await;
    kept(&rig, &mut hub, "/devices/pump/state", b"second").await;
    error_for(&mut hub, "/devices/pump/state", b"third").await;
    hub.send_events("pump", 1..2);
    hub.pass(SECOND * 58);
    assert_eq!(hub.ready(), None);
    assert_eq!(rig.admitted(), 3);

    hub.pass(SECOND * 2);
    hub.expect_acknowledgements(0..2).await;
    assert_eq!(rig.admitted(), 5);
    assert_eq!(payloads(&rig.admin.drain("refused").await), ["third"]);
    assert_eq!(text_of(&rig.admin.get(&device_name("pump")).await.unwrap()["state"]["binaryData"]), "first");
}

#[tokio::test]
async fn what_is_too_large_for_an_event_closes_the_connection_after_the_earlier_pubacks() {
    let rig = Rig::start().await;
    drop(hub(&rig).await);
    // The last is more than the door takes in.
    for (topic, bytes) in [
        ("/devices/pump/events", 256 * 1024 + 1),
        ("/nonsense", 256 * 1024 + 1),
        ("/devices/pump/state", 1 << 20),
    ] {
        let mut hub = connect(&rig, Version::V311).await;
        hub.send_events("pump", 0..1);
        hub.send(&hub.version.publish(topic, Some(2), &vec![0; bytes]));
        hub.send_events("pump", 2..3);
        let mut acknowledged = Vec::new();
        while let Some(packet) = hub.next().await {
            if let Packet::PubAck { id, .. } = packet {
                acknowledged.push(id);
            }
        }
        assert_eq!(acknowledged, [1], "{topic}");
    }
    assert_eq!(payloads(&rig.admin.drain("events").await), ["0"; 3]);
}

#[tokio::test]
async fn a_storage_cap_or_a_failing_disk_closes_the_connection() {
    let rig = Rig::start().await;
    let mut hub = hub(&rig).await;
    rig.disk.fail_after(Some(0));
    assert_closed_without_puback(&mut hub, "/nonsense", b"").await;
    rig.disk.fail_after(None);

    let mut hub = connect(&rig, Version::V311).await;
    rig.admin.patch("projects/farm/settings", json!({ "storedBytesLimit": 50_000 })).await.unwrap();
    error_for(&mut hub, "/nonsense", &[0; 60_000]).await;
    hub.expect_acknowledgements(0..1).await;
    rig.gateway.tidy_topics().await.unwrap();
    assert_closed_without_puback(&mut hub, "/nonsense", b"").await;
    assert_eq!(rig.admin.drain("refused").await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_closing_connection_acknowledges_a_refused_message_only_after_its_sync() {
    let rig = Rig::start().await;
    let mut hub = hub(&rig).await;
    error_for(&mut hub, "/nonsense", b"first").await;
    hub.expect_acknowledgements(0..1).await;
    rig.disk.stall_syncs(true);
    error_for(&mut hub, "/nonsense", b"second").await;
    hub.connection.handle_shutdown(rig.clock.now());
    hub.send(&[]);
    let early = hub.ready();
    rig.disk.stall_syncs(false);
    assert_eq!(early, None);
    hub.expect_acknowledgements(0..1).await;
    assert_eq!(hub.next().await, None);
    assert_eq!(payloads(&rig.after_power_cut().await.admin.drain("refused").await), ["first", "second"]);
}

#[tokio::test]
async fn a_message_that_meets_closed_topics_gets_no_puback() {
    let rig = Rig::start().await;
    let mut hub = hub(&rig).await;
    relay(&mut hub, "/devices/pump/attach", b"").await;
    rig.gateway.close().await.unwrap();
    hub.send_events("pump", 0..1);
    assert_eq!(hub.next().await, None);
}

#[tokio::test]
async fn the_topic_is_made_in_a_project_that_may_have_no_more() {
    let rig = Rig::start().await;
    let mut hub = hub(&rig).await;
    for number in 1..1_000 {
        rig.admin.put(&format!("projects/farm/topics/spare-{number}"), json!({})).await.unwrap();
    }
    assert_refused(rig.admin.put("projects/farm/topics/more", json!({})).await, "RESOURCE_EXHAUSTED", "1000");
    assert_eq!(text_of(&kept(&rig, &mut hub, "/nonsense", b"kept").await["data"]), "kept");
}

#[tokio::test]
async fn mqtt_5_and_qos_0_are_relayed_and_their_refusals_are_not_kept() {
    let rig = Rig::start().await;
    let mut hub = hub_with(&rig, "ASSOCIATION_ONLY", Version::V5).await;
    relay(&mut hub, "/devices/pump/state", b"").await;
    error_for(&mut hub, "/devices/pump/state", b"").await;
    assert!(matches!(hub.next().await, Some(Packet::PubAck { code: 0x97, .. })));

    let mut hub = connect(&rig, Version::V311).await;
    hub.send(&hub.version.publish("/devices/tank/events", None, b"unbound"));
    hub.message().await;
    hub.send(&hub.version.publish("/devices/pump/events", None, b"at 0"));
    relay(&mut hub, "/devices/pump/events", b"at 1").await;
    assert_eq!(payloads(&rig.admin.drain("events").await), ["at 0", "at 1"]);
    assert_refused(rig.admin.get("projects/farm/topics/refused").await, "NOT_FOUND", "refused");
}
