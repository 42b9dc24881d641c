//! Limits hold for the cluster as a whole.

use super::*;

/// How many of `count` calls through one node are admitted.
async fn check(node: &Server, count: usize, call: Value) -> usize {
    let mut admitted = 0;
    for _ in 0..count {
        match node.admin.post("projects/farm:checkLimits", call.clone()).await {
            Ok(_) => admitted += 1,
            Err(error) => assert_eq!(error.status(), "RESOURCE_EXHAUSTED", "{error}"),
        }
    }
    admitted
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn a_limit_is_spent_once_however_demand_falls_and_outlasts_its_nodes() {
    let mut cluster = Cluster::start(1, "").await;
    cluster.nodes[0].admin.limit("per_tenant", "requests", "day", 1_000).await;
    cluster.nodes[1].admin.limit("per_user", "tokens", "hour", 7).await;
    let nodes = cluster.nodes.iter();
    let of_one_user =
        nodes.clone().map(|node| check(node, 10, json!({ "agent": "bot", "user": "u", "tokens": 1 })));
    assert_eq!(join_all(of_one_user).await.iter().sum::<usize>(), 7);
    let uneven = nodes.zip([1_100, 60, 3]).map(|(node, count)| check(node, count, json!({ "agent": "bot" })));
    assert_eq!(join_all(uneven).await.iter().sum::<usize>(), 993);

    let mut node = cluster.nodes.remove(0);
    node.stop(rustix::process::Signal::KILL).await;
    let node = node.start_again().await;
    for node in cluster.nodes.iter().chain([&node]) {
        assert_refused(
            node.admin.post("projects/farm:checkLimits", json!({ "agent": "bot" })).await,
            "RESOURCE_EXHAUSTED",
            "1000 requests per day",
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn a_devices_limits_and_a_projects_connections_follow_it_from_node_to_node() {
    let config = format!("{RELAXED}http_events_per_device = 5\nmqtt_connections_per_project = 4\n");
    let cluster = Cluster::start(1, &config).await;
    let (pump, mut statuses) = (cluster.nodes[0].device("pump").await, Vec::new());
    for node in cluster.nodes.iter().cycle().take(7) {
        statuses.push(pump.at(node).http().await.publish(b"").await.unwrap().status);
    }
    assert_eq!(statuses, [200, 200, 200, 200, 200, 429, 429]);

    let (mut clients, mut logins) = (Vec::new(), Vec::new());
    for (number, node) in cluster.nodes.iter().cycle().take(6).enumerate() {
        let device = node.device(&format!("valve-{number}")).await;
        logins.push(device.login(Version::V5));
        clients.push(Client::sign_in(&node.mqtt, &logins[number]).await.ok());
    }
    assert_eq!(Vec::from_iter(clients.iter().map(Option::is_some)), [true, true, true, true, false, false]);
    let usage = async || {
        cluster.nodes[2].admin.get("projects/farm/quotas/mqtt_connections_per_project").await.unwrap()
    };
    eventually(async || (usage().await["usage"] == 4).then_some(())).await;
    let _moved = Client::sign_in(&cluster.nodes[2].mqtt, &logins[1]).await.expect("it takes its own place");
    clients.remove(0);
    let login = pump.login(Version::V5);
    eventually(async || Client::sign_in(&cluster.nodes[1].mqtt, &login).await.ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn without_postgresql_a_node_spends_what_it_had_leased_and_no_more() {
    let cluster = Cluster::start(1, "[quotas]\nevents_per_project = 240\n").await;
    let [a, b, _] = &cluster.nodes[..] else { unreachable!() };
    let mut client = a.device("pump").await.mqtt().await;
    b.subscription("events").await;
    cluster.cuts.iter().for_each(|cut| _ = cut[0].send_replace(true));
    client.publish_acknowledged("/devices/pump/state", b"no round trip").await;
    for _ in 0..31 {
        client.publish_acknowledged("/devices/pump/events", b"no round trip").await;
    }
    client.send(&client.version.publish("/devices/pump/events", Some(8), b"waits")).await.unwrap();
    assert_eq!(client.exchange(&mqtt::PING).await, Some(Packet::Pong));
    assert_eq!(b.admin.pull("projects/farm/subscriptions/events-sub").await.len(), 31);

    cluster.cuts.iter().for_each(|cut| _ = cut[0].send_replace(false));
    assert!(matches!(client.next().await, Some(Packet::PubAck { id: 8, .. })));
}
