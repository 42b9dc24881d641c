//! Joining, secrets, TLS, and moving a single node's data in.

use rustix::process::Signal;
use weirgate_testbed::{Nats, Postgres};

use super::*;

/// The one line with which `serve` refuses to start.
async fn refusal_to_start(folder: &std::path::Path) -> String {
    let listen = ["--mqtt-listen=127.0.0.1:0", "--http-listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"];
    let output = within(weirgate(folder).args(["serve", "--config", "weirgate.toml"]).args(listen).output())
        .await
        .unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && !said.contains("p%40ss") && !said.contains("p@ss"), "{said}");
    said
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn nodes_that_start_together_share_one_ca_and_one_owner_token() {
    let mut cluster = Cluster::start(1, "").await;
    let read =
        |name: &str| Vec::from_iter(cluster.nodes.iter().map(|node| std::fs::read(node.path(name)).unwrap()));
    for name in ["data/certs/ca.pem", "data/admin.token"] {
        assert!(read(name).windows(2).all(|pair| pair[0] == pair[1]), "{name}");
    }
    let mut stopped = cluster.nodes.remove(2);
    stopped.stop(Signal::TERM).await;
    let reset = weirgate(stopped.folder.path()).args(["token", "--reset"]).output().await.unwrap();
    let _started = stopped.start_again().await;
    let token = String::from_utf8(reset.stdout).unwrap();
    for node in &cluster.nodes {
        let admin =
            weirgate_client::Admin::new(&format!("http://127.0.0.1:{}", node.admin_port), token.trim(), None)
                .unwrap();
        eventually(async || admin.get(REGISTRY).await.ok()).await;
        assert_refused(node.admin.get(REGISTRY).await, "UNAUTHENTICATED", "revoked");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn both_engines_are_reached_over_verified_tls_with_passwords() {
    let (issuer, stranger) = tokio::join!(Server::start(), Server::start());
    let pem = issuer.path("data/certs/server.pem");
    let (postgres, nats) =
        (Postgres::start(Some(&pem)).await.unwrap(), Nats::start(1, Some(&pem)).await.unwrap());
    let config = |postgres_ca: &Server, nats_ca: &Server| {
        let [postgres_ca, nats_ca] =
            [postgres_ca, nats_ca].map(|it| it.path("data/certs/ca.pem").display().to_string());
        let (database, servers) = (Postgres::url(postgres.port), Nats::url([nats[0].port].into_iter()));
        format!(
            "[cluster]\npostgres = '{database}?sslmode=verify-full&sslrootcert={postgres_ca}'\nnats = '{servers}'\nnats_ca = '{nats_ca}'"
        )
    };
    for (config, engine, cause) in [
        (config(&stranger, &issuer), "PostgreSQL", "certificate"),
        (config(&issuer, &stranger), "NATS", "certificate"),
        (
            config(&issuer, &issuer).replace("postgres://weirgate:", "postgres://weirgate:x"),
            "PostgreSQL",
            "password",
        ),
        (config(&issuer, &issuer).replace("nats://weirgate:", "nats://weirgate:x"), "NATS", "authorization"),
    ] {
        let said = refusal_to_start(folder_with(&config).path()).await;
        assert!(said.contains(&format!("cannot use {engine}")) && said.contains(cause), "{said}");
    }
    let node = Server::in_folder(folder_with(&config(&issuer, &issuer))).await;
    node.admin.post("projects/farm/locations/local/registries", json!({ "id": "fleet" })).await.unwrap();
    node.device("pump").await.mqtt().await.publish_acknowledged("/devices/pump/events", b"sealed").await;
    assert_eq!(payloads(&node.drain("events").await), ["sealed"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn a_single_nodes_data_moves_into_an_empty_cluster_whole() {
    let (mut single, engines) = tokio::join!(Server::relaxed(), Engines::start(3));
    let pump = single.device("pump").await;
    single.device_with("hub", DeviceKey::new_es256().unwrap(), gateway_fields("ASSOCIATION_ONLY")).await;
    bind(&single.admin, "hub", "pump").await.unwrap();
    single.admin.limit("per_tenant", "requests", "day", 5).await;
    single
        .admin
        .post(&format!("{}:modifyCloudToDeviceConfig", pump.name), json!({ "binaryData": "AP8=" }))
        .await
        .unwrap();
    single.token_for("reader", "viewer").await;
    let mut client = pump.mqtt().await;
    client.publish_acknowledged("/devices/pump/events", b"read").await;
    let read = single.drain("events").await;
    client.publish_acknowledged("/devices/pump/events", b"unread").await;
    client.publish_acknowledged("/devices/pump/state", b"old").await;
    single.stop(Signal::TERM).await;
    let mut single = single.start_again().await;
    let paths = [
        format!("{REGISTRY}/devices?fieldMask=*"),
        format!("{REGISTRY}/devices?gatewayListOptions.associationsGatewayId=hub"),
        format!("{}/configVersions", pump.name),
        format!("projects/farm/activity?device={}", pump.name),
        "projects/farm/limits".into(),
        "projects/farm/tokens".into(),
        "projects/farm/subscriptions".into(),
    ];
    let before = join_all(paths.iter().map(async |path| single.admin.get(path).await.unwrap())).await;
    single.stop(Signal::TERM).await;

    std::fs::write(single.path("weirgate.toml"), engines.section()).unwrap();
    let (token, mut first) = (single.token.clone(), single.start_again().await);
    let second = Server::in_folder(folder_with(&engines.section())).await;
    assert_eq!(second.token, token);
    assert_eq!(join_all(paths.iter().map(async |path| second.admin.get(path).await.unwrap())).await, before);

    // The device still trusts the CA that it was given before the move.
    let mut unchanged = pump.mqtt_port.clone();
    unchanged.port = second.mqtt.port;
    let mut client = Client::sign_in(&unchanged, &pump.login(Version::V311)).await.unwrap();
    client.publish_acknowledged("/devices/pump/events", b"new").await;
    client.publish_acknowledged("/devices/pump/state", b"new").await;
    assert_eq!(text_of(&first.admin.get(&pump.name).await.unwrap()["state"]["binaryData"]), "new");
    assert_eq!(pump.at(&first).http().await.publish(b"sixth").await.unwrap().status, 429);
    assert_eq!(payloads(&first.drain("events").await), ["unread", "new"]);
    first
        .admin
        .post("projects/farm/subscriptions/events-sub:seek", json!({ "time": read[0]["publishTime"] }))
        .await
        .unwrap();
    assert_eq!(second.drain("events").await[0], read[0]);

    first.stop(Signal::TERM).await;
    std::fs::write(first.path("weirgate.toml"), "").unwrap();
    assert!(refusal_to_start(first.folder.path()).await.contains("belongs to a node of a cluster"));
    let others = Engines::start(1).await;
    std::fs::write(first.path("weirgate.toml"), others.section()).unwrap();
    assert!(refusal_to_start(first.folder.path()).await.contains("belongs to another cluster"));

    // Going back works, and a second move would drop what has happened since.
    for name in ["topics", "registry.sqlite"] {
        std::fs::rename(first.path("data/before-cluster").join(name), first.path("data").join(name)).unwrap();
    }
    std::fs::remove_file(first.path("data/cluster")).unwrap();
    std::fs::write(first.path("weirgate.toml"), "").unwrap();
    let mut single = first.start_again().await;
    assert_eq!(payloads(&single.drain("events").await), ["unread"]);
    single.stop(Signal::TERM).await;
    std::fs::write(single.path("weirgate.toml"), engines.section()).unwrap();
    assert!(refusal_to_start(single.folder.path()).await.contains("only into a new, empty database"));
}
