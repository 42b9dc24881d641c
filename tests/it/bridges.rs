use crate::harness::*;

#[tokio::test]
async fn a_message_from_each_bridge_is_pulled_with_googles_attributes() {
    let server = Server::start().await;
    let device = server.device("pump").await;
    let mut mqtt = device.mqtt().await;
    mqtt.publish_acknowledged("/devices/pump/events/a/b", b"by mqtt").await;
    assert_eq!(device.http().await.publish(b"by http").await.unwrap().body, b"{}");

    let messages = server.drain("events").await;
    assert_eq!(payloads(&messages), ["by mqtt", "by http"]);
    for (message, subfolder) in messages.iter().zip(["a/b", ""]) {
        let expected = json!({
            "deviceId": "pump", "deviceNumId": device.num_id, "deviceRegistryId": "fleet",
            "deviceRegistryLocation": "local", "projectId": "farm", "subFolder": subfolder,
        });
        assert_eq!(message["attributes"], expected);
    }
}

#[tokio::test]
async fn an_event_of_256_kb_passes_on_both_bridges_and_one_byte_more_does_not() {
    let server = Server::with_config("[quotas]\nupstream_bytes_per_device = 9999999").await;
    let device = server.device("pump").await;
    let (largest, too_large) = (vec![b'x'; 256 * 1024], vec![b'x'; 256 * 1024 + 1]);
    let (mut mqtt, mut http) = (device.mqtt().await, device.http().await);
    mqtt.publish_acknowledged("/devices/pump/events", &largest).await;
    assert_eq!(mqtt.exchange(&mqtt.version.publish("/devices/pump/events", Some(1), &too_large)).await, None);
    assert_eq!(http.publish(&largest).await.unwrap().status, 200);
    assert_eq!(http.publish(&too_large).await.unwrap().status, 429);

    let mut send_gzip = async |body: &[u8]| {
        http.call("POST", ":publishEvent", "content-encoding: gzip\r\n", &gzip(body)).await.unwrap()
    };
    assert_eq!(send_gzip(HttpDevice::event_body(&largest).as_bytes()).await.status, 200);
    for body in [HttpDevice::event_body(&[0; 257 * 1024]).into_bytes(), vec![b' '; 20 << 20]] {
        let reply = send_gzip(&body).await;
        let error = &reply.json()["error"];
        assert_eq!((reply.status, reply.header("retry-after")), (429, None));
        assert_eq!(
            [&error["status"], &error["details"][0]["metadata"]["quota"]],
            ["RESOURCE_EXHAUSTED", "event_bytes"]
        );
    }
    assert_eq!(payloads(&server.drain("events").await), vec!["x".repeat(256 * 1024); 3]);
}

#[tokio::test]
async fn a_device_over_its_limit_gets_the_acknowledgements_that_it_earned_and_is_then_closed() {
    let server = Server::with_config("[quotas]\nmqtt_messages_per_connection = 100000").await;
    server.admin.limit("per_agent", "requests", "hour", 100).await;
    let device = server.device("pump").await;
    let mut mqtt = device.mqtt().await;
    // Far more than it will read, since closing over unread input would reset the connection.
    let flood = (1..=3_000).flat_map(|id| mqtt.version.publish("/devices/pump/events", Some(id), &[0; 100]));
    mqtt.send(&flood.collect::<Vec<_>>()).await.unwrap();
    for expected in 1..=100 {
        assert!(matches!(mqtt.next().await, Some(Packet::PubAck { id, .. }) if id == expected));
    }
    assert_eq!(mqtt.next().await, None);
    assert_eq!(server.drain("events").await.len(), 100);

    let reply = device.http().await.publish(b"").await.unwrap();
    let seconds: u64 = reply.header("retry-after").unwrap().parse().unwrap();
    assert!(reply.status == 429 && (3_500..=3_600).contains(&seconds), "{reply:?}");
}

#[tokio::test]
async fn events_go_to_the_first_matching_route_and_states_to_theirs() {
    let server = Server::relaxed().await;
    let routes = json!({
        "eventNotificationConfigs": [{ "subfolderMatches": "alarms", "pubsubTopicName": "projects/farm/topics/alarms" }],
        "stateNotificationConfig": { "pubsubTopicName": "projects/farm/topics/states" },
    });
    let mask = "updateMask=eventNotificationConfigs,state_notification_config";
    let device = server.device("pump").await;
    let mut mqtt = device.mqtt().await;
    server.admin.patch(&format!("{REGISTRY}?{mask}"), routes).await.unwrap();
    for leaf in ["events/alarms", "events/alarms/more", "state"] {
        mqtt.publish_acknowledged(&format!("/devices/{}/{leaf}", device.num_id), leaf.as_bytes()).await;
    }
    assert_eq!(payloads(&server.drain("alarms").await), ["events/alarms"]);
    assert_eq!(payloads(&server.drain("events").await), ["events/alarms/more"]);
    let states = server.drain("states").await;
    assert_eq!((payloads(&states), states[0]["attributes"].get("subFolder")), (vec!["state".into()], None));
}

#[tokio::test]
async fn a_bad_request_is_refused_precisely_and_the_connection_goes_on() {
    let server = Server::start().await;
    let mut http = server.device("pump").await.http().await;
    let nested = format!(r#"{{"gatewayInfo":{}"#, "[".repeat(100_000));
    for (method, suffix, headers, body, status, naming) in [
        ("POST", ":publishEvent", "", r#"{"binaryData":"!!"}"#, 400, "binaryData is not base64"),
        ("POST", ":publishEvent", "", r#"{"data":""}"#, 400, "unknown field `data`"),
        ("POST", ":publishEvent", "", "hello", 400, "JSON object"),
        ("POST", ":publishEvent", "", &nested, 400, "not this call's JSON"),
        ("POST", ":publishEvent", "", r#"{"subFolder":"a/#"}"#, 400, "subfolder"),
        ("POST", ":publishEvent", "content-encoding: gzip\r\n", "{}", 400, "not valid gzip"),
        ("POST", ":publishEvent", "content-encoding: br\r\n", "{}", 400, "content-encoding"),
        ("POST", ":setState", "", "{}", 400, "missing field `state`"),
        ("GET", "/config?localVersion=2", "", "", 400, "ahead of the current version"),
        ("GET", "/config?localVersion=-1", "", "", 400, "whole number"),
        ("GET", ":publishEvent", "", "", 404, "This port serves"),
    ] {
        let reply = http.call(method, suffix, headers, body.as_bytes()).await.unwrap();
        let message = reply.json()["error"]["message"].to_string();
        assert!(reply.status == status && message.contains(naming), "{naming}: {} {message}", reply.status);
    }
    assert_eq!(http.publish(b"good").await.unwrap().status, 200);
    assert_eq!(payloads(&server.drain("events").await), ["good"]);
}

#[tokio::test]
async fn mqtt_5_is_told_its_limits_and_why_it_is_dropped() {
    let server = Server::start().await;
    let device = server.device("pump").await;
    let mut client = Client::over(server.mqtt.connect().await.unwrap(), Version::V5);
    let Some(Packet::ConnAck { code: 0, properties, .. }) =
        client.exchange(&device.login(Version::V5).packet()).await
    else {
        panic!("it was not let in")
    };
    assert_eq!(properties.user("mqtt_messages_per_connection"), Some("100"));
    assert!(properties.numbers.contains(&(0x24, 1)), "the maximum QoS is 1");

    client.send(&Version::V5.publish("/devices/pump/telemetry", None, b"")).await.unwrap();
    let (code, reason) = client.disconnect().await;
    assert_eq!(code, 0x90);
    let entry =
        server.entry(&format!("device={}&status=DENIED", device.name), "/devices/pump/telemetry").await;
    assert!(entry["message"] == reason && reason.contains("may publish to /devices/pump/events"), "{entry}");
    assert_eq!(entry["reason"], "policy");
}

#[tokio::test]
async fn a_takeover_waits_for_no_stuck_socket_and_leaves_the_device_online() {
    let server = Server::with_config(&format!("{RELAXED}downstream_bytes_per_device = 999999999")).await;
    let presence = json!({ "pubsubTopicName": "projects/farm/topics/presence" });
    server.admin.patch(&format!("{REGISTRY}/presenceConfig"), presence).await.unwrap();
    let device = server.device("pump").await;
    let mut stuck = device.mqtt().await;
    stuck.subscribe("/devices/pump/commands/#", 0).await;
    let (command, large) =
        (format!("{}:sendCommandToDevice", device.name), json!({ "binaryData": base64([0; 250_000]) }));
    // A command at QoS 0 returns once it is sent, so one that does not return has met a full socket.
    let send = async || tokio::time::timeout(PATIENCE / 30, server.admin.post(&command, large.clone())).await;
    while send().await.is_ok() {}

    let mut new = device.mqtt().await;
    new.publish_acknowledged("/devices/pump/events", b"").await;
    drop(stuck);
    server.entry(&format!("device={}", device.name), "another active connection").await;
    assert_eq!(server.admin.get(&format!("{}/connection", device.name)).await.unwrap()["online"], true);

    new.send(&mqtt::DISCONNECT).await.unwrap();
    let mut events: Vec<Value> = Vec::new();
    eventually(async || {
        events
            .extend(payloads(&server.drain("presence").await).iter().map(|it| it.parse::<Value>().unwrap()));
        (events.len() == 4).then_some(())
    })
    .await;
    let field =
        |name: &str| Vec::from_iter(events.iter().map(|event| event[name].as_str().unwrap_or_default()));
    assert_eq!(field("presence"), ["ONLINE", "OFFLINE", "ONLINE", "OFFLINE"]);
    assert_eq!(field("reason"), ["", "connection", "", "client"]);
    let sessions = field("session");
    assert!(sessions[0] == sessions[1] && sessions[1] < sessions[2] && sessions[2] == sessions[3]);
}

#[tokio::test]
async fn a_listed_balancer_names_the_devices_address_in_either_proxy_version() {
    let server = Server::with_config(&format!("proxy_protocol_from = '127.0.0.0/8'\n{RELAXED}")).await;
    let device = server.device("pump").await;
    let binary =
        [b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c", &[192, 0, 2, 8, 192, 0, 2, 1, 0, 1, 0, 2][..]].concat();
    for (header, address) in
        [(&b"PROXY TCP4 192.0.2.7 192.0.2.1 1 2\r\n"[..], "192.0.2.7"), (&binary, "192.0.2.8")]
    {
        let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", server.mqtt.port)).await.unwrap();
        tokio::io::AsyncWriteExt::write_all(&mut socket, header).await.unwrap();
        let mut client = Client::over(server.mqtt.secure(socket).await.unwrap(), Version::V311);
        let answer = client.exchange(&device.login(Version::V311).packet()).await;
        assert!(matches!(answer, Some(Packet::ConnAck { code: 0, .. })));
        assert_eq!(server.entry(&format!("device={}", device.name), "Connected").await["address"], address);
    }
    assert!(server.mqtt.connect().await.is_err());
    server.entry("-", "must start with a PROXY header").await;
}
