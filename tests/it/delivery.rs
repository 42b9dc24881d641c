//! Configs, states and commands.

use crate::harness::*;

#[tokio::test]
async fn a_config_reaches_the_device_and_its_acknowledgement_is_kept() {
    let server = Server::relaxed().await;
    let device = server.device("pump").await;
    let modify = async |version: u64, text: &str| {
        let request = json!({ "versionToUpdate": version.to_string(), "binaryData": base64(text) });
        server.admin.post(&format!("{}:modifyCloudToDeviceConfig", device.name), request).await
    };
    assert_eq!(modify(1, "missed").await.unwrap()["version"], "2");
    assert_refused(modify(1, "stale").await, "FAILED_PRECONDITION", "current version is 2");
    modify(0, "latest").await.unwrap();

    let mut client = device.mqtt().await;
    assert_eq!(client.subscribe("/devices/pump/config", 1).await, 1);
    assert_eq!(client.message().await.payload, "latest");
    modify(3, "pushed").await.unwrap();
    let pushed = client.message().await;
    assert_eq!((&*pushed.topic, &pushed.payload[..]), ("/devices/pump/config", &b"pushed"[..]));
    let ping = [&mqtt::puback(pushed.id.unwrap())[..], &mqtt::PING].concat();
    assert_eq!(client.exchange(&ping).await, Some(Packet::Pong));

    let versions = server.admin.get(&format!("{}/configVersions?numVersions=2", device.name)).await.unwrap();
    let acknowledged = list(&versions["deviceConfigs"]).into_iter().map(|it| it["deviceAckTime"].is_string());
    assert_eq!(Vec::from_iter(acknowledged), [true, false]);
    let seen = server.admin.get(&device.name).await.unwrap();
    for field in ["lastConfigSendTime", "lastConfigAckTime", "lastHeartbeatTime"] {
        assert!(seen[field].is_string(), "{field}");
    }

    let mut http = device.http().await;
    let mut read =
        async |version| http.call("GET", &format!("/config?localVersion={version}"), "", b"").await;
    assert_eq!(read(3).await.unwrap().json(), json!({ "binaryData": base64("pushed"), "version": "4" }));
    assert_eq!(read(4).await.unwrap().json(), json!({ "version": "4" }));
}

#[tokio::test]
async fn the_latest_ten_states_of_both_bridges_are_kept_newest_first() {
    let server = Server::relaxed().await;
    let device = server.device("pump").await;
    assert_eq!(server.admin.get(&device.name).await.unwrap().get("state"), None);
    let (mut mqtt, mut http) = (device.mqtt().await, device.http().await);
    for number in 0..6 {
        mqtt.publish_acknowledged("/devices/pump/state", format!("m{number}").as_bytes()).await;
        assert_eq!(http.set_state(format!("h{number}").as_bytes()).await.unwrap().status, 200);
    }
    let states = list(&server.admin.get(&format!("{}/states", device.name)).await.unwrap()["deviceStates"]);
    let texts: Vec<_> = states.iter().map(|state| text_of(&state["binaryData"])).collect();
    assert_eq!(texts.join(" "), "h5 m5 h4 m4 h3 m3 h2 m2 h1 m1");
    assert_eq!(server.admin.get(&device.name).await.unwrap()["state"], states[0]);
}

#[tokio::test]
async fn a_command_needs_a_listener_and_follows_it_across_a_reconnect() {
    let server = Server::relaxed().await;
    let device = server.device("pump").await;
    let send = |subfolder: &str| {
        let (admin, path) = (server.admin.clone(), format!("{}:sendCommandToDevice", device.name));
        let request = json!({ "binaryData": base64("open"), "subfolder": subfolder });
        tokio::spawn(async move { admin.post(&path, request).await })
    };
    assert_refused(send("").await.unwrap(), "FAILED_PRECONDITION", "is not connected");
    let mut client = device.mqtt().await;
    assert_eq!(client.subscribe("/devices/pump/commands/valve", 1).await, 0x80);
    assert_refused(send("").await.unwrap(), "FAILED_PRECONDITION", "is not subscribed to the commands topic");

    client.subscribe("/devices/pump/commands/#", 0).await;
    assert_refused(send("a/#").await.unwrap(), "INVALID_ARGUMENT", "subfolder");
    assert_eq!(send("").await.unwrap().unwrap(), json!({}));
    assert_eq!(client.message().await.topic, "/devices/pump/commands");

    client.subscribe("/devices/pump/commands/#", 1).await;
    let call = send("valve/2");
    client.message().await;
    let mut client = device.mqtt().await;
    client.subscribe("/devices/pump/commands/#", 1).await;
    let again = client.message().await;
    assert_eq!((&*again.topic, call.is_finished()), ("/devices/pump/commands/valve/2", false));
    client.send(&mqtt::puback(again.id.unwrap())).await.unwrap();
    call.await.unwrap().unwrap();
}
