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
