//! `why`, for messages that went to the topic `refused`.

use crate::harness::*;

#[tokio::test]
async fn why_leads_from_a_gateway_or_its_device_to_the_refused_message() {
    let server = Server::start().await;
    let key = DeviceKey::new_es256().unwrap();
    let mut hub = server.device_with("hub", key, gateway_fields("ASSOCIATION_ONLY")).await.mqtt().await;
    server.device("pump").await;
    bind(&server.admin, "hub", "pump").await.unwrap();
    hub.subscribe("/devices/hub/errors", 0).await;
    hub.publish_acknowledged("/devices/pump/events", b"").await;
    assert!(!server.run("why pump").await.gives(0, &["last gateway was hub"]).out.contains("refused"));

    hub.send(&hub.version.publish("/devices/pump/events/a+b", Some(1), b"kept-reading")).await.unwrap();
    hub.message().await;
    assert!(matches!(hub.next().await, Some(Packet::PubAck { .. })));
    server.run("why pump").await.gives(0, &["The subfolder must", "projects/farm/topics/refused"]);
    let advice = server.run("why hub").await.gives(0, &["projects/farm/topics/refused"]).out;
    let commands = Vec::from_iter(advice.lines().filter_map(|line| line.strip_prefix("  weirgate ")));
    server.run(commands[0]).await.ok();
    server.run(commands[1]).await.gives(0, &["kept-reading"]);
}
