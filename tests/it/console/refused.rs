//! The way from a gateway or its device to the topic `refused`.

use super::operator::Operator;
use super::{FLEET, PROJECT, PUMP};
use crate::harness::*;

#[tokio::test]
async fn the_pages_of_a_gateway_and_its_device_point_to_the_topic_for_refused_messages() {
    let server = Server::start().await;
    let key = DeviceKey::new_es256().unwrap();
    let mut hub = server.device_with("hub", key, gateway_fields("ASSOCIATION_ONLY")).await.mqtt().await;
    server.device("pump").await;
    bind(&server.admin, "hub", "pump").await.unwrap();
    hub.subscribe("/devices/hub/errors", 0).await;
    hub.publish_acknowledged("/devices/pump/events", b"").await;
    hub.send(&hub.version.publish("/devices/pump/events/a+b", Some(1), b"")).await.unwrap();
    hub.message().await;
    assert!(matches!(hub.next().await, Some(Packet::PubAck { .. })));

    let owner = Operator::owner(&server).await;
    let topic = "projects/farm/topics/refused";
    let pointer = "Refused messages are kept.";
    owner.sees(PUMP, &[pointer, topic, "The subfolder must", "Active through a gateway"]).await;
    owner.sees(&format!("{FLEET}/devices/hub"), &[pointer, topic]).await;
    owner.sees(&format!("{PROJECT}/activity"), &[topic]).await;
}
