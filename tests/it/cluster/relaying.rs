//! A gateway at one node, while its devices and the topic `refused` are changed at the others.

use super::*;

/// Publishes an event that is refused and then acknowledged, and gives the reason.
async fn refusal_of(hub: &mut Client, payload: &str) -> String {
    hub.send(&hub.version.publish("/devices/pump/events", Some(1), payload.as_bytes())).await.unwrap();
    let error: Value = serde_json::from_slice(&hub.message().await.payload).unwrap();
    assert!(matches!(hub.next().await, Some(Packet::PubAck { id: 1, .. })));
    error["description"].as_str().unwrap().to_owned()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn relaying_without_an_attach_follows_what_other_nodes_change() {
    let cluster = Cluster::start(1, "").await;
    let other = &cluster.nodes[1];
    let key = DeviceKey::new_es256().unwrap();
    let mut hub =
        cluster.nodes[0].device_with("hub", key, gateway_fields("ASSOCIATION_ONLY")).await.mqtt().await;
    hub.subscribe("/devices/hub/errors", 0).await;
    assert!(refusal_of(&mut hub, "unknown").await.contains("not bound"));
    other.device("pump").await;
    bind(&other.admin, "hub", "pump").await.unwrap();
    hub.publish_acknowledged("/devices/pump/events", b"bound").await;
    assert_eq!(payloads(&other.drain("refused").await), ["unknown"]);

    other.admin.delete("projects/farm/subscriptions/refused-sub").await.unwrap();
    other.admin.delete("projects/farm/topics/refused").await.unwrap();
    let pair = json!({ "gatewayId": "hub", "deviceId": "pump" });
    other.admin.post(&format!("{REGISTRY}:unbindDeviceFromGateway"), pair).await.unwrap();
    assert!(refusal_of(&mut hub, "unbound").await.contains("not bound"));
    assert_eq!(payloads(&cluster.nodes[2].drain("refused").await), ["unbound"]);
    assert_eq!(payloads(&other.drain("events").await), ["bound"]);
}
