//! Devices behind a gateway.

use crate::harness::*;

async fn gateway(server: &Server, id: &str, auth_method: &str) -> Device {
    server.device_with(id, DeviceKey::new_es256().unwrap(), gateway_fields(auth_method)).await
}

async fn next_error(client: &mut Client) -> Value {
    let message = client.message().await;
    assert_eq!((&*message.topic, message.id), ("/devices/hub/errors", None));
    serde_json::from_slice(&message.payload).unwrap()
}

#[tokio::test]
async fn each_auth_method_asks_for_what_it_says() {
    let server = Server::start().await;
    let (bound, unbound) = (server.device("bound").await, server.device("unbound").await);
    // Bound with its own token, with none and with another's; then unbound with its own and with none.
    for (method, expected) in [
        ("ASSOCIATION_ONLY", [true, true, true, false, false]),
        ("DEVICE_AUTH_TOKEN_ONLY", [true, false, false, true, false]),
        ("ASSOCIATION_AND_DEVICE_AUTH_TOKEN", [true, false, false, false, false]),
        ("GATEWAY_AUTH_METHOD_UNSPECIFIED", [false; 5]),
    ] {
        let mut client = gateway(&server, method, method).await.mqtt5().await;
        bind(&server.admin, method, "bound").await.unwrap();
        let attempts = [
            ("bound", Some(&bound)),
            ("bound", None),
            ("bound", Some(&unbound)),
            ("unbound", Some(&unbound)),
            ("unbound", None),
        ];
        for ((id, signer), is_let_in) in attempts.into_iter().zip(expected) {
            let payload = json!({ "authorization": signer.map(Device::jwt).unwrap_or_default() }).to_string();
            for (leaf, payload) in [("attach", &*payload), ("events", "")] {
                let packet =
                    Version::V5.publish(&format!("/devices/{id}/{leaf}"), Some(1), payload.as_bytes());
                let Some(Packet::PubAck { code, .. }) = client.exchange(&packet).await else {
                    panic!("no PUBACK")
                };
                assert_eq!(code, if is_let_in { 0 } else { 0x87 }, "{method} {id} {leaf}");
            }
            client.publish_acknowledged(&format!("/devices/{id}/detach"), b"{}").await;
        }
    }
    assert_eq!(server.drain("events").await.len(), 6);
}

#[tokio::test]
async fn ten_devices_attach_and_subscribe_at_once_and_each_gets_its_own() {
    let server = Server::start().await;
    let (mut client, mut burst) =
        (gateway(&server, "hub", "ASSOCIATION_ONLY").await.mqtt().await, Vec::new());
    for number in 0..10 {
        let id = format!("pump-{number}");
        server.admin.post(&format!("{REGISTRY}/devices"), json!({ "id": id })).await.unwrap();
        bind(&server.admin, "hub", &id).await.unwrap();
        burst.extend(client.version.publish(
            &format!("/devices/{id}/attach"),
            Some(1),
            br#"{"authorization" : ""}"#,
        ));
        burst.extend(client.version.subscribe(&format!("/devices/{id}/commands/#"), 0));
    }
    client.send(&burst).await.unwrap();
    for _ in 0..20 {
        let answer = client.next().await;
        assert!(
            matches!(answer, Some(Packet::PubAck { .. }))
                || answer == Some(Packet::SubAck { codes: vec![0] })
        );
    }
    server.admin.post(&format!("{}:sendCommandToDevice", device_name("pump-7")), json!({})).await.unwrap();
    assert_eq!(client.message().await.topic, "/devices/pump-7/commands");
    client.subscribe("/devices/pump-3/config", 0).await;
    assert_eq!(client.message().await.topic, "/devices/pump-3/config");

    client.publish_acknowledged("/devices/pump-3/events", b"").await;
    let attributes = server.drain("events").await[0]["attributes"].take();
    assert_eq!([&attributes["deviceId"], &attributes["gatewayId"]], ["pump-3", "hub"]);
    let seen = server.admin.get(&device_name("pump-3")).await.unwrap();
    assert_eq!(seen["gatewayConfig"]["lastAccessedGatewayId"], "hub");
}

#[tokio::test]
async fn a_faulty_or_unbound_device_is_detached_and_its_neighbours_carry_on() {
    let server = Server::start().await;
    let mut client = gateway(&server, "hub", "ASSOCIATION_ONLY").await.mqtt().await;
    assert_eq!(client.subscribe("/devices/hub/errors", 0).await, 0);
    for id in ["faulty", "unbound", "good"] {
        server.device(id).await;
        bind(&server.admin, "hub", id).await.unwrap();
        client.publish_acknowledged(&format!("/devices/{id}/attach"), b"").await;
    }
    for (topic, bytes, error_type) in [
        ("/devices/faulty/state", 64 * 1024 + 1, "GATEWAY_DETACHMENT_DEVICE_ERROR"),
        ("/devices/nobody/events", 1, "GATEWAY_DEVICE_NOT_FOUND"),
        ("/devices/nobody/attach", 0, "GATEWAY_ATTACHMENT_ERROR"),
        ("/nonsense", 0, "GATEWAY_INVALID_MQTT_TOPIC"),
    ] {
        client.send(&client.version.publish(topic, Some(42), &vec![0; bytes])).await.unwrap();
        let error = next_error(&mut client).await;
        assert_eq!(error["error_type"], error_type);
        assert_eq!(
            error["mqtt_message_info"],
            json!({ "message_type": "PUBLISH", "topic": topic, "packet_id": 42 })
        );
        assert!(matches!(client.next().await, Some(Packet::PubAck { id: 42, .. })));
    }

    let pair = json!({ "gatewayId": "hub", "deviceId": "unbound" });
    server.admin.post(&format!("{REGISTRY}:unbindDeviceFromGateway"), pair).await.unwrap();
    let error = next_error(&mut client).await;
    assert_eq!([&error["error_type"], &error["device_id"]], ["GATEWAY_DETACHMENT_DEVICE_ERROR", "unbound"]);
    client.publish_acknowledged("/devices/good/events", b"still here").await;

    // With nobody listening for errors, a PUBACK would pass for "stored".
    assert_eq!(
        client.exchange(&client.version.unsubscribe("/devices/hub/errors")).await,
        Some(Packet::UnsubAck)
    );
    client.publish_acknowledged("/devices/faulty/events", b"still bound").await;
    assert_eq!(client.exchange(&client.version.publish("/devices/unbound/events", Some(1), b"")).await, None);
    assert_eq!(payloads(&server.drain("events").await), ["still here", "still bound"]);
    let refused = server.drain("refused").await;
    let topics = Vec::from_iter(refused.iter().map(|it| &it["attributes"]["mqttTopic"]));
    assert_eq!(topics, ["/devices/faulty/state", "/devices/nobody/events", "/nonsense"]);
}

#[tokio::test]
async fn a_backlog_for_devices_that_never_attached_is_stored_in_order_and_within_their_quotas() {
    let server = Server::start().await;
    let mut client = gateway(&server, "hub", "ASSOCIATION_ONLY").await.mqtt().await;
    client.subscribe("/devices/hub/errors", 0).await;
    for number in 0..30 {
        let id = format!("pump-{number}");
        server.admin.post(&format!("{REGISTRY}/devices"), json!({ "id": id })).await.unwrap();
        bind(&server.admin, "hub", &id).await.unwrap();
    }
    let readings = Vec::from_iter((0..60).map(|number| number.to_string()));
    let mut burst = Vec::new();
    for (number, reading) in readings.iter().enumerate() {
        let topic = format!("/devices/pump-{}/events", number % 30);
        burst.extend(client.version.publish(&topic, Some(number as u16 + 1), reading.as_bytes()));
    }
    client.send(&burst).await.unwrap();
    for number in 1..=60 {
        let answer = client.next().await;
        assert!(matches!(answer, Some(Packet::PubAck { id, .. }) if id == number), "{answer:?}");
    }
    assert_eq!(payloads(&server.drain("events").await), readings);

    let too_large = client.version.publish("/devices/pump-0/state", Some(1), &[b'x'; 64 * 1024 + 1]);
    client.send(&too_large).await.unwrap();
    assert!(next_error(&mut client).await["description"].as_str().unwrap().contains("state_bytes"));
    assert!(matches!(client.next().await, Some(Packet::PubAck { id: 1, .. })));
    assert_eq!(server.drain("refused").await[0]["attributes"]["deviceId"], "pump-0");
}

#[tokio::test]
async fn the_topic_for_refused_messages_is_made_when_needed_and_again_once_deleted() {
    const TOPIC: &str = "projects/farm/topics/refused";
    let server = Server::start().await;
    let mut client = gateway(&server, "hub", "ASSOCIATION_ONLY").await.mqtt().await;
    client.subscribe("/devices/hub/errors", 0).await;
    for payload in ["first", "second"] {
        assert_refused(server.admin.get(TOPIC).await, "NOT_FOUND", "refused");
        client
            .send(&client.version.publish("/devices/late/events", Some(1), payload.as_bytes()))
            .await
            .unwrap();
        assert_eq!(next_error(&mut client).await["error_type"], "GATEWAY_DEVICE_NOT_FOUND");
        assert!(matches!(client.next().await, Some(Packet::PubAck { id: 1, .. })));
        assert_eq!(payloads(&server.drain("refused").await), [payload]);
        server.admin.delete("projects/farm/subscriptions/refused-sub").await.unwrap();
        server.admin.delete(TOPIC).await.unwrap();
    }

    server.device("late").await;
    bind(&server.admin, "hub", "late").await.unwrap();
    client.publish_acknowledged("/devices/late/events", b"third").await;
    assert_eq!(payloads(&server.drain("events").await), ["third"]);
}

#[tokio::test]
async fn over_http_a_gateway_acts_only_for_bound_devices() {
    let server = Server::start().await;
    let mut hub = gateway(&server, "hub", "ASSOCIATION_ONLY").await.http().await;
    let mut pump = server.device("pump").await.http().await;
    for status in [403, 200] {
        let for_pump = br#"{"gateway_info":{"delegated_device_id":"pump"}}"#;
        assert_eq!(hub.call("POST", ":publishEvent", "", for_pump).await.unwrap().status, status);
        let config = hub.call("GET", "/config?gatewayInfo.delegatedDeviceId=pump", "", b"").await;
        assert_eq!(config.unwrap().status, status);
        let through_hub = br#"{"gatewayInfo":{"gatewayId":"hub"}}"#;
        assert_eq!(pump.call("POST", ":publishEvent", "", through_hub).await.unwrap().status, status);
        bind(&server.admin, "hub", "pump").await.unwrap();
    }
    let for_hub = br#"{"gatewayInfo":{"delegatedDeviceId":"hub"}}"#;
    assert_eq!(pump.call("POST", ":publishEvent", "", for_hub).await.unwrap().status, 403);
    let messages = server.drain("events").await;
    let senders = messages.iter().map(|it| [&it["attributes"]["deviceId"], &it["attributes"]["gatewayId"]]);
    assert_eq!(Vec::from_iter(senders), [["pump", "hub"]; 2]);
}
