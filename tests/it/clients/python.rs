//! Google's libraries and Eclipse Paho. The scripts beside this file make the assertions.

use rustix::process::Signal;

use super::*;

#[tokio::test]
#[ignore = "needs Python with examples/requirements.txt"]
async fn googles_device_manager_client_calls_all_19_methods_over_rest_and_grpc() {
    for transport in ["rest", "grpc"] {
        let server = Server::relaxed().await;
        let mut listener = device_with_key_file(&server, "listener", json!({})).await.mqtt().await;
        listener.subscribe("/devices/listener/commands/#", 0).await;
        listener.publish_acknowledged("/devices/listener/state", b"idle").await;
        let arguments = format!("{transport} localhost:{}", server.admin_port);
        let output =
            Program::python(&server, "tests/it/clients/device_manager.py", &arguments).finish().await;
        assert_eq!(output, "19 methods\n");
        assert_eq!(listener.message().await.topic, "/devices/listener/commands/valve");
    }
}

#[tokio::test]
#[ignore = "needs Python with examples/requirements.txt"]
async fn paho_plays_a_device_and_a_gateway_in_3_1_1_in_5_and_over_websocket() {
    for (version, transport) in [(4, "tcp"), (5, "tcp"), (4, "websockets"), (5, "websockets")] {
        let server = Server::start().await;
        device_with_key_file(&server, "pump", json!({})).await;
        device_with_key_file(&server, "hub", gateway_fields("ASSOCIATION_AND_DEVICE_AUTH_TOKEN")).await;
        device_with_key_file(&server, "valve", json!({})).await;
        bind(&server.admin, "hub", "valve").await.unwrap();
        let port = if transport == "tcp" { server.mqtt.port } else { server.http.port };
        let arguments = format!("{version} {transport} {port} {}", server.admin_port);
        Program::python(&server, "tests/it/clients/paho_devices.py", &arguments).finish().await;
        let sizes = Vec::from_iter(payloads(&server.drain("events").await).iter().map(String::len));
        assert_eq!(sizes, [256 * 1024; 2]);
    }
}

#[tokio::test]
#[ignore = "needs Python with examples/requirements.txt"]
async fn a_paho_gateway_loses_no_reading_that_it_queued_while_its_link_was_down() {
    let server = Server::start().await;
    device_with_key_file(&server, "hub", gateway_fields("ASSOCIATION_ONLY")).await;
    for number in 0..30 {
        let id = format!("pump-{number}");
        server.admin.post(&format!("{REGISTRY}/devices"), json!({ "id": id })).await.unwrap();
        bind(&server.admin, "hub", &id).await.unwrap();
    }
    let port = server.mqtt.port.to_string();
    let output = Program::python(&server, "tests/it/clients/paho_backlog.py", &port).finish().await;
    assert_eq!(output, "60 acknowledged\n");
    let readings = Vec::from_iter((0..60).map(|number| number.to_string()));
    assert_eq!(payloads(&server.drain("events").await), readings);
}

#[tokio::test]
#[ignore = "needs Python with examples/requirements.txt"]
async fn googles_pubsub_client_loses_nothing_through_a_nack_a_lease_extension_and_a_restart() {
    let mut server = Server::start().await;
    let device = server.device("pump").await;
    let publish = async |texts: &[&str]| {
        for text in texts {
            assert_eq!(device.http().await.publish(text.as_bytes()).await.unwrap().status, 200);
        }
    };
    publish(&["pulled-1", "pulled-2"]).await;
    let mut consumer =
        Program::python(&server, "tests/it/clients/subscriber.py", &server.admin_port.to_string());
    assert_eq!(consumer.line().await, "pulled");
    publish(&["nack", "hold"]).await;
    assert_eq!(consumer.line().await, "holding");

    server.stop(Signal::KILL).await;
    let server = server.start_again_in_place().await;
    publish(&["after"]).await;
    assert_eq!(consumer.line().await, "streamed");
    let backlog = "projects/farm/subscriptions/python/backlog";
    eventually(async || (server.admin.get(backlog).await.unwrap()["messages"] == 0).then_some(())).await;
    consumer.finish().await;
}
