//! Paho and mosquitto_sub as applications with kept sessions.

use super::*;

const TOPIC: &str = "projects/farm/topics/events";

/// The line that the docs show, with `arguments` in place of its filter.
fn mosquitto_sub(server: &Server, arguments: &str) -> Program {
    let address = format!("-h localhost -p {} --cafile {CA}", server.mqtt.port);
    let login = format!("-u {TOPIC} -P {} -c -i reader", server.token);
    Program::start(server, &format!("mosquitto_sub {address} {login} -q 1 -v {arguments}"))
}

/// Each has its subfolder as its payload.
async fn publish(server: &Server, subfolders: &[&str]) {
    let mut pump = server.device("pump").await.mqtt().await;
    for subfolder in subfolders {
        pump.publish_acknowledged(&format!("/devices/pump/events/{subfolder}"), subfolder.as_bytes()).await;
    }
}

#[tokio::test]
#[ignore = "needs mosquitto-clients"]
async fn a_back_end_that_comes_after_mosquitto_sub_starts_at_the_oldest_message() {
    let server = Server::start().await;
    publish(&server, &["a", "b"]).await;
    let output = mosquitto_sub(&server, "-t /devices/+/events/# -C 2").finish().await;
    assert_eq!(output, "/devices/pump/events/a a\n/devices/pump/events/b b\n");
    assert_eq!(payloads(&server.drain("events").await), ["a", "b"]);
}

#[tokio::test]
#[ignore = "needs mosquitto-clients"]
async fn mosquitto_sub_loses_nothing_to_a_mistyped_or_a_narrow_filter() {
    let server = Server::start().await;
    publish(&server, &["b", "a"]).await;
    let mut mistyped = mosquitto_sub(&server, "-t devices/+/events/#");
    server.entry("status=DENIED", "Subscribe to \"/devices/+/events/#\" instead").await;
    within(mistyped.child.wait()).await.unwrap();

    let output = mosquitto_sub(&server, "-t /devices/+/events/a -C 1").finish().await;
    assert_eq!(output, "/devices/pump/events/a a\n");
    // With -C it may leave before its acknowledgement is written, so the first can come again.
    let mut wider = mosquitto_sub(&server, "-t /devices/+/events/b");
    while wider.line().await != "/devices/pump/events/b b" {}
}

#[tokio::test]
#[ignore = "needs Python with examples/requirements.txt"]
async fn paho_subscribes_twice_and_acknowledges_by_hand_across_connections() {
    for level in [4, 5] {
        let server = Server::start().await;
        publish(&server, &[["a", "b"].repeat(20), vec!["held/A", "held/B", "held/C"]].concat()).await;
        let arguments = format!("{level} {}", server.mqtt.port);
        let output = Program::python(&server, "tests/it/clients/paho_consumer.py", &arguments).finish().await;
        assert_eq!(output, "held/C is left\n");
    }
}
