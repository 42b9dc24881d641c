//! Everything in `examples/`.

use super::*;

#[tokio::test]
#[ignore = "needs Python with examples/requirements.txt"]
async fn both_example_devices_get_their_config_and_deliver_their_readings() {
    let server = Server::start().await;
    for (id, script, address) in [
        ("pump", "examples/mqtt_device.py", format!("--port {}", server.mqtt.port)),
        ("tank", "examples/http_device.py", format!("--url https://localhost:{}", server.http.port)),
    ] {
        let device =
            device_with_key_file(&server, id, json!({ "config": { "binaryData": base64("eco") } })).await;
        let arguments =
            format!("{} --key {id}.pem --ca {CA} {address} --count 2 --interval 0.5", device.name);
        let output = Program::python(&server, script, &arguments).finish().await;
        assert!(output.contains("b'eco'"), "{output}");
        assert_eq!(payloads(&server.drain("events").await), [r#"{"reading": 0}"#, r#"{"reading": 1}"#]);
        let state = server.admin.get(&device.name).await.unwrap()["state"]["binaryData"].take();
        assert_eq!(text_of(&state), r#"{"firmware": "1.0"}"#);
    }
}

async fn listening_url(program: &mut Program) -> String {
    program.line().await.strip_prefix("listening on ").unwrap().to_owned()
}

#[tokio::test]
#[ignore = "needs Python with examples/requirements.txt"]
async fn each_example_consumer_prints_a_message() {
    let (server, topic) = (Server::start().await, "projects/farm/topics/events");
    let arguments =
        format!("{} --endpoint localhost:{}", server.subscription("events").await, server.admin_port);
    let streaming = Program::python(&server, "examples/pubsub_consumer.py", &arguments);
    let arguments = format!("{topic} --ca {CA} --port {}", server.mqtt.port);
    let over_mqtt = Program::python(&server, "examples/mqtt_consumer.py", &arguments);
    let mut pushed = Program::python(&server, "examples/push_endpoint.py", "--port 0");
    let push = json!({ "pushEndpoint": listening_url(&mut pushed).await, "attributes": { "bearer-secret": "hush" } });
    server
        .admin
        .put("projects/farm/subscriptions/hook", json!({ "topic": topic, "pushConfig": push }))
        .await
        .unwrap();
    let count =
        async || list(&server.admin.get("projects/farm/subscriptions").await.unwrap()["subscriptions"]).len();
    eventually(async || (count().await == 3).then_some(())).await;

    server.device("pump").await.http().await.publish(b"21.5").await.unwrap();
    for mut consumer in [streaming, over_mqtt, pushed] {
        assert_eq!(consumer.line().await, "pump: b'21.5'");
    }
}

#[tokio::test]
#[ignore = "needs Python with examples/requirements.txt"]
async fn the_example_proxy_passes_on_only_what_the_limits_admit() {
    let server = Server::start().await;
    server.admin.limit("per_user", "tokens", "hour", 5).await;
    let endpoint = format!("http://127.0.0.1:{}", server.admin_port);
    let arguments = format!("farm {endpoint}/healthz --endpoint {endpoint} --port 0");
    let mut proxy = Program::python(&server, "examples/limited_proxy.py", &arguments);
    let client = weirgate_client::Admin::new(&listening_url(&mut proxy).await, "", None).unwrap();
    for (user, status) in [("u1", 200), ("u1", 429), ("u2", 200)] {
        let request =
            client.request(Method::POST, "/").header("x-renlayer-user", user).body("three small words");
        let reply = request.send().await.unwrap();
        assert_eq!(
            (reply.status().as_u16(), reply.headers().contains_key("retry-after")),
            (status, status == 429)
        );
    }
}
