//! What is done through one node holds at the others.

use super::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn a_device_has_one_session_and_gets_configs_and_commands_from_any_node() {
    let cluster = Cluster::start(1, RELAXED).await;
    let [a, b, c] = &cluster.nodes[..] else { unreachable!() };
    let pump = a.device("pump").await;
    let mut old = pump.at(b).mqtt5().await;
    let mut client = pump.at(c).mqtt5().await;
    assert!(old.disconnect().await.1.contains("another active connection"));

    let command = format!("{}:sendCommandToDevice", pump.name);
    assert_refused(a.admin.post(&command, json!({})).await, "FAILED_PRECONDITION", "is connected, but");
    client.subscribe("/devices/pump/commands/#", 1).await;
    let data = "x".repeat(256 * 1024);
    let (sent, ()) = tokio::join!(a.admin.post(&command, json!({ "binaryData": base64(&data) })), async {
        let message = client.message().await;
        assert_eq!(message.payload, data.as_bytes());
        client.send(&mqtt::puback(message.id.unwrap())).await.unwrap();
    });
    sent.unwrap();

    client.subscribe("/devices/pump/config", 1).await;
    client.message().await;
    let modify = format!("{}:modifyCloudToDeviceConfig", pump.name);
    b.admin.post(&modify, json!({ "binaryData": base64("fast") })).await.unwrap();
    let config = client.message().await;
    assert_eq!(config.payload, &b"fast"[..]);
    client.send(&mqtt::puback(config.id.unwrap())).await.unwrap();
    client.publish_acknowledged("/devices/pump/state", b"running").await;
    assert_eq!(text_of(&a.admin.get(&pump.name).await.unwrap()["state"]["binaryData"]), "running");
    for node in [a, b] {
        eventually(async || node.admin.get(&pump.name).await.unwrap().get("lastConfigAckTime").cloned())
            .await;
        assert_eq!(node.admin.get(&format!("{}/connection", pump.name)).await.unwrap()["online"], true);
    }

    a.admin.patch(&format!("{}?updateMask=blocked", pump.name), json!({ "blocked": true })).await.unwrap();
    assert!(client.disconnect().await.1.contains("blocked"));
    assert!(Client::sign_in(&b.mqtt, &pump.login(Version::V5)).await.is_err());
    a.entry(&format!("device={}", pump.name), "is blocked").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn a_node_that_missed_the_news_catches_up() {
    let cluster = Cluster::start(1, RELAXED).await;
    let [a, b, _] = &cluster.nodes[..] else { unreachable!() };
    let (pump, token) = (a.device("pump").await, a.token_for("reader", "viewer").await);
    let reader =
        weirgate_client::Admin::new(&format!("http://127.0.0.1:{}", b.admin_port), &token, None).unwrap();
    reader.get(&pump.name).await.unwrap();
    let mut client = pump.at(b).mqtt5().await;

    cluster.cuts[1][0].send_replace(true);
    a.admin.patch(&format!("{}?updateMask=credentials", pump.name), json!({})).await.unwrap();
    a.admin.delete("projects/farm/tokens/reader").await.unwrap();
    client.publish_acknowledged("/devices/pump/events", b"unaware").await;
    cluster.cuts[1][0].send_replace(false);
    client.disconnect().await;
    cluster.until_whole().await;
    assert_refused(reader.get(&pump.name).await, "UNAUTHENTICATED", "revoked");
    assert!(Client::sign_in(&b.mqtt, &pump.login(Version::V5)).await.is_err());
    b.entry(&format!("device={}", pump.name), "no unexpired ES256 key").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn a_node_that_alone_has_lost_postgresql_sends_devices_and_consumers_elsewhere() {
    let cluster = Cluster::start(1, "").await;
    let [a, b, _] = &cluster.nodes[..] else { unreachable!() };
    let (pump, subscription) = (a.device("pump").await, a.subscription("events").await);
    let reader = b.admin.with_token(&a.token_for("reader", "subscriber").await);
    let mut client = pump.at(b).mqtt5().await;

    cluster.cuts[1][0].send_replace(true);
    assert!(client.disconnect().await.1.contains("cannot reach PostgreSQL"));
    assert!(unreadiness(b).await.unwrap().contains("cannot reach PostgreSQL"));
    assert_refused(reader.get(&subscription).await, "UNAVAILABLE", "cannot check tokens");
    let login = pump.login(Version::V5);
    eventually(async || Client::sign_in(&a.mqtt, &login).await.ok()).await;

    cluster.cuts[1][0].send_replace(false);
    cluster.until_whole().await;
    reader.get(&subscription).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn large_messages_that_are_given_back_come_again_once_and_in_order() {
    let cluster = Cluster::start(1, &format!("{RELAXED}upstream_bytes_per_device = 100000000")).await;
    let (node, mut sent) = (&cluster.nodes[0], Vec::new());
    let mut client = node.device("pump").await.mqtt().await;
    for (number, size) in [10, 256, 256, 1, 100, 256, 1, 200].into_iter().enumerate() {
        sent.push(number.to_string().repeat(size * 1024));
        client.publish_acknowledged("/devices/pump/events", sent[number].as_bytes()).await;
    }
    let subscription = node.subscription("events").await;
    let ids: Value = node.admin.pull(&subscription).await.iter().map(|it| it["ackId"].clone()).collect();
    let given_back = json!({ "ackIds": ids, "ackDeadlineSeconds": 0 });
    node.admin.post(&format!("{subscription}:modifyAckDeadline"), given_back).await.unwrap();
    assert!(payloads(&node.drain("events").await) == sent);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn a_subscription_is_read_acknowledged_and_moved_through_any_node() {
    let cluster = Cluster::start(3, RELAXED).await;
    let [a, b, c] = &cluster.nodes[..] else { unreachable!() };
    let (pump, subscription) = (a.device("pump").await, b.subscription("events").await);
    let mut application =
        Client::sign_in(&a.mqtt, &Login::application("projects/farm/topics/events", &a.token, "app"))
            .await
            .unwrap();
    application.subscribe("/devices/#", 0).await;
    let mut client = pump.at(c).mqtt().await;
    for text in ["one", "two", "three"] {
        client.publish_acknowledged("/devices/pump/events", text.as_bytes()).await;
        assert_eq!(application.message().await.payload, text.as_bytes());
    }

    let pull = async |node: &Server, count: usize| {
        let mut received = Vec::new();
        while received.len() < count {
            received.extend(list(
                &within(node.admin.post(&format!("{subscription}:pull"), json!({ "maxMessages": 9 })))
                    .await
                    .unwrap()["receivedMessages"],
            ));
        }
        received
    };
    let texts =
        |received: &[Value]| Vec::from_iter(received.iter().map(|it| text_of(&it["message"]["data"])));
    let first = within(pull(a, 3)).await;
    assert_eq!(texts(&first), ["one", "two", "three"]);
    let acknowledged = json!({ "ackIds": [first[0]["ackId"], first[2]["ackId"]] });
    b.admin.post(&format!("{subscription}:acknowledge"), acknowledged).await.unwrap();
    let given_back = json!({ "ackIds": [first[1]["ackId"]], "ackDeadlineSeconds": 0 });
    c.admin.post(&format!("{subscription}:modifyAckDeadline"), given_back).await.unwrap();
    assert_eq!(texts(&within(pull(b, 1)).await), ["two"]);

    c.admin
        .post(&format!("{subscription}:seek"), json!({ "time": first[1]["message"]["publishTime"] }))
        .await
        .unwrap();
    assert_eq!(texts(&within(pull(a, 2)).await), ["two", "three"]);
    b.admin.delete(&subscription).await.unwrap();
    assert_refused(c.admin.get(&subscription).await, "NOT_FOUND", "events-sub");

    let _successor =
        Client::sign_in(&b.mqtt, &Login::application("projects/farm/topics/events", &a.token, "app"))
            .await
            .unwrap();
    assert_eq!(application.next().await, None);
}
