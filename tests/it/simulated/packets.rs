//! Seeded mutations of good input. None may panic, hang, or get a message stored under another name.

use weirgate_testbed::{mutate, seeds};

use super::{Rig, SECOND, Wire};
use crate::harness::*;

async fn assert_only_from(rig: &Rig, ids: &[&str]) {
    for message in rig.admin.drain("events").await {
        assert!(ids.contains(&message["attributes"]["deviceId"].as_str().unwrap()), "{message}");
    }
}

/// Sends `bytes`, hangs up, and reads whatever comes back, which must all be well-formed.
async fn run_to_the_end(mut wire: Wire, bytes: &[u8]) {
    wire.send(bytes);
    wire.connection.handle_end_of_input();
    while wire.next().await.is_some() {}
}

#[tokio::test]
async fn mutated_packets_from_a_device_or_a_gateway_harm_nothing() {
    let rig = Rig::start().await;
    rig.create("hub", gateway_fields("ASSOCIATION_ONLY")).await.unwrap();
    for id in ["pump", "pumq"] {
        rig.device(id).await;
    }
    bind(&rig.admin, "hub", "pump").await.unwrap();
    for seed in seeds() {
        let mut random = fastrand::Rng::with_seed(seed);
        let version = random.choice([Version::V311, Version::V5]).unwrap();
        let id = random.choice(["hub", "pump"]).unwrap();
        let mut packets = vec![
            version.publish_as(Some("user"), "/devices/pump/events/a/é", Some(2), b"payload"),
            version.subscribe("/devices/hub/errors", 0),
            version.subscribe("/devices/pump/commands/#", 2),
            version.subscribe("/devices/pump/config", 1),
            version.unsubscribe("/devices/pump/config"),
            version.publish("/devices/pump/state", None, b"state"),
            mqtt::puback(1).into(),
            mqtt::PING.into(),
        ];
        random.shuffle(&mut packets);
        if id == "hub" {
            packets.insert(0, version.publish("/devices/pump/attach", Some(1), br#"{"authorization":""}"#));
        }
        rig.clock.advance(SECOND * 2);
        let login = Login { version, ..Login::device(&device_name(id), &rig.jwt()) };
        run_to_the_end(Wire::sign_in(&rig, &login).await.unwrap(), &mutate(packets.concat(), &mut random))
            .await;
        if seed % 1_000 == 999 {
            assert_only_from(&rig, &["hub", "pump"]).await;
        }
    }
}

#[tokio::test]
async fn mutated_connects_client_ids_and_tokens_let_no_one_in_as_another() {
    let rig = Rig::start().await;
    let name = rig.device("pump").await;
    let other_key = DeviceKey::new_es256().unwrap().credential();
    rig.create("pumq", json!({ "credentials": [other_key] })).await.unwrap();
    for seed in seeds() {
        let mut random = fastrand::Rng::with_seed(seed);
        rig.clock.advance(SECOND);
        let version = random.choice([Version::V311, Version::V5]).unwrap();
        let login = Login { version, keeps_session: true, ..Login::device(&name, &rig.jwt()) };
        let connect = mutate(login.packet(), &mut random);
        // The answer comes in the version that the mutated packet names.
        let level = connect.windows(5).find(|window| window.starts_with(b"MQTT")).map(|window| window[4]);
        let wire = Wire::open(&rig, if level == Some(5) { Version::V5 } else { Version::V311 });
        let publish = version.publish("/devices/pumq/events", Some(1), b"");
        run_to_the_end(wire, &[connect, publish].concat()).await;
    }
    assert_eq!(rig.admitted(), 0);
    assert!(rig.counters().connects > 0, "some mutations are harmless");
}

#[tokio::test]
async fn mutated_bodies_get_a_clients_error_or_are_stored() {
    let rig = Rig::start().await;
    let name = rig.device("pump").await;
    let event =
        json!({ "binaryData": base64("payload?>"), "sub_folder": "a/é", "gatewayInfo": { "gatewayId": "" } });
    for seed in seeds() {
        let mut random = fastrand::Rng::with_seed(seed);
        rig.clock.advance(SECOND);
        let (call, body) = match random.bool() {
            true => ("publishEvent", event.to_string().into_bytes()),
            false => ("setState", br#"{"state":{"binary_data":"_-8="}}"#.to_vec()),
        };
        let (encoding, body) = match random.u8(..3) {
            0 => ("gzip", mutate(gzip(&body), &mut random)),
            1 => ("gzip", gzip(&mutate(body, &mut random))),
            _ => ("identity", mutate(body, &mut random)),
        };
        let request = rig.bridge().request(Method::POST, &format!("{name}:{call}"));
        let status = request.header("content-encoding", encoding).body(body).send().await.unwrap().status();
        assert!([200, 400, 403].contains(&status.as_u16()), "seed {seed}: {status}");
    }
    assert_only_from(&rig, &["pump"]).await;
}

#[tokio::test]
async fn malformed_packets_are_refused_by_name() {
    let rig = Rig::start().await;
    let topic = mqtt::field("/devices/pump/events");
    for (packet, naming) in [
        (vec![0x20, 3, 0, 0, 0], "may not send"),
        (vec![0xb0, 3, 0, 1, 0], "may not send"),
        (vec![0xc0, 1, 0], "may not send"),
        (vec![0xf0, 0], "may not send"),
        (vec![0x30, 0xff, 0xff, 0xff, 0xff, 1], "four bytes"),
        (vec![0x82, 0xff, 0xff, 0x7f], "larger than"),
        (mqtt::packet(0x32, &[&topic, &[0, 0, 0]]), "packet id is 0"),
        (mqtt::packet(0x36, &[&topic, &[0, 1, 0]]), "QoS is 3"),
        (mqtt::packet(0x34, &[&topic, &[0, 1, 0]]), "QoS 2 is not supported"),
        (mqtt::packet(0x30, &[&mqtt::field(b"\xff"), &[0]]), "not UTF-8"),
        (mqtt::packet(0x30, &[&topic, &[3, 0x23, 0, 1]]), "topic alias"),
        (mqtt::packet(0x30, &[&mqtt::field("/devices/pump/events/#"), &[0]]), "subfolder"),
        (mqtt::packet(0x82, &[&[0, 1, 0]]), "Malformed"),
        (rig.login("pump", Version::V5).await.packet(), "second CONNECT"),
    ] {
        rig.clock.advance(SECOND);
        let refusal = rig.connect("pump", Version::V5).await.ask(&packet).await.unwrap_err();
        assert!(refusal.contains(naming), "{packet:x?}: {refusal}");
    }
}
