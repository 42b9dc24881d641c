//! Mosquitto's clients, curl, openssl and promtool.

use super::*;

fn mosquitto(server: &Server, program: &str, arguments: &str) -> Program {
    Program::start(
        server,
        &format!("{program} -h localhost -p {} --cafile {CA} -q 1 {arguments}", server.mqtt.port),
    )
}

fn signing_in(device: &Device) -> String {
    format!("-i {} -u unused -P {}", device.name, device.jwt())
}

#[tokio::test]
#[ignore = "needs openssl, mosquitto-clients and curl"]
async fn keys_from_openssl_publish_with_mosquitto_pub_and_curl() {
    let server = Server::start().await;
    for (id, generate) in
        [("pump", "ecparam -genkey -name prime256v1 -out key.pem"), ("tank", "genrsa -out key.pem 2048")]
    {
        Program::start(&server, &format!("openssl {generate}")).finish().await;
        let mut key = DeviceKey::from_pem(&std::fs::read_to_string(server.path("key.pem")).unwrap()).unwrap();
        key.public_pem = Program::start(&server, "openssl pkey -in key.pem -pubout").finish().await;
        let device = server.device_with(id, key, json!({})).await;
        let arguments = format!("{} -t /devices/{id}/events -m mosquitto", signing_in(&device));
        mosquitto(&server, "mosquitto_pub", &arguments).finish().await;

        std::fs::write(server.path("plain"), HttpDevice::event_body(b"plain")).unwrap();
        std::fs::write(server.path("packed"), gzip(HttpDevice::event_body(b"packed").as_bytes())).unwrap();
        let url = format!("https://localhost:{}/v1/{}:publishEvent", server.http.port, device.name);
        for body in ["@plain", "@packed -H content-encoding:gzip"] {
            let curl = format!(
                "curl -sSf --cacert {CA} --oauth2-bearer {} --data-binary {body} {url}",
                device.jwt()
            );
            assert_eq!(Program::start(&server, &curl).finish().await, "{}\n");
        }
        assert_eq!(payloads(&server.drain("events").await), ["mosquitto", "plain", "packed"]);
    }
}

#[tokio::test]
#[ignore = "needs mosquitto-clients"]
async fn mosquitto_sub_gets_configs_and_commands_as_a_device_and_errors_as_a_gateway() {
    let server = Server::relaxed().await;
    let mut fields = gateway_fields("ASSOCIATION_ONLY");
    fields["config"] = json!({ "binaryData": base64("first") });
    let hub = server.device_with("hub", DeviceKey::new_es256().unwrap(), fields.clone()).await;
    fields["gatewayConfig"] = Value::Null;
    let pump = server.device_with("pump", DeviceKey::new_es256().unwrap(), fields).await;
    for (device, id, version) in [(&pump, "pump", 311), (&pump, "pump", 5), (&hub, "hub", 311)] {
        let filters = format!("-t /devices/{id}/config -t /devices/{id}/commands/# -C 2");
        let mut client =
            mosquitto(&server, "mosquitto_sub", &format!("{} -V {version} -v {filters}", signing_in(device)));
        assert_eq!(client.line().await, format!("/devices/{id}/config first"));
        let command = json!({ "binaryData": base64("open"), "subfolder": "valve" });
        server.admin.post(&format!("{}:sendCommandToDevice", device.name), command).await.unwrap();
        assert_eq!(client.finish().await, format!("/devices/{id}/commands/valve open\n"));
    }
    let arguments = format!("{} -t /devices/hub/errors -t /devices/pump/config -C 1", signing_in(&hub));
    let error: Value = mosquitto(&server, "mosquitto_sub", &arguments).finish().await.parse().unwrap();
    assert_eq!([&error["error_type"], &error["device_id"]], ["GATEWAY_DEVICE_NOT_FOUND", "pump"]);
}

#[tokio::test]
#[ignore = "needs mosquitto-clients"]
async fn mosquitto_sub_with_a_kept_session_loses_nothing_across_a_restart() {
    let mut server = Server::start().await;
    let login =
        format!("-c -i reader -u projects/farm/topics/events -P {} -t /devices/+/events/#", server.token);
    mosquitto(&server, "mosquitto_sub", &format!("{login} -E")).finish().await;
    let device = server.device("pump").await;
    device.http().await.publish(b"while away").await.unwrap();
    let mut reader = mosquitto(&server, "mosquitto_sub", &login);
    assert_eq!(reader.line().await, "while away");
    drop(reader);
    device.http().await.publish(b"before the kill").await.unwrap();
    server.stop(rustix::process::Signal::KILL).await;

    let server = server.start_again().await;
    let mut reader = mosquitto(&server, "mosquitto_sub", &login);
    // Its acknowledgement of the first may not have reached the disk.
    let mut line = reader.line().await;
    if line == "while away" {
        line = reader.line().await;
    }
    assert_eq!(line, "before the kill");
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_finds_no_fault_in_the_metrics() {
    let server = Server::start().await;
    server.subscription("events").await;
    let metrics = server.admin.metrics().await;
    assert!(metrics.contains("weirgate_subscription_backlog_messages{"));
    let mut promtool = Program::start(&server, "promtool check metrics");
    promtool.say(&metrics).await;
    assert_eq!(promtool.finish().await, "");
}
