//! Three nodes under load behind HAProxy, while one thing after another breaks.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::task::JoinSet;
use weirgate_client::{Admin, Connector};
use weirgate_testbed::{free_port, logged};

use super::*;

const DEVICES: usize = 24;

#[derive(Default)]
struct Record {
    acknowledged: Vec<String>,
    delivered: HashSet<String>,
    /// For each device.
    last_acknowledged: Vec<Option<Instant>>,
    longest_gap: Duration,
}

struct Load {
    record: Arc<Mutex<Record>>,
    tasks: JoinSet<()>,
    _haproxy: (tokio::process::Child, tempfile::TempDir),
}

impl Load {
    async fn start(cluster: &Cluster) -> Self {
        let ([mqtt, http, admin], folder) = ([(); 3].map(|()| free_port()), tempfile::tempdir().unwrap());
        let mut config =
            include_str!("../../../packaging/cluster/haproxy.cfg").replace(" resolvers system init", " init");
        for (place, (usual, own)) in [(8883, mqtt), (8443, http), (8080, admin)].into_iter().enumerate() {
            config = config.replace(&format!("bind :{usual}"), &format!("bind 127.0.0.1:{own}"));
            for (number, node) in cluster.nodes.iter().enumerate() {
                let port = [node.mqtt.port, node.http.port, node.admin_port][place];
                config = config.replace(&format!("node{}:{usual}", number + 1), &format!("127.0.0.1:{port}"));
            }
        }
        std::fs::write(folder.path().join("haproxy.cfg"), config).unwrap();
        let haproxy = logged("/usr/sbin/haproxy", folder.path())
            .unwrap()
            .args(["-db", "-f", "haproxy.cfg"])
            .spawn()
            .unwrap();

        let (first, mut tasks) = (&cluster.nodes[0], JoinSet::new());
        let record =
            Arc::new(Mutex::new(Record { last_acknowledged: vec![None; DEVICES], ..Record::default() }));
        let ca = std::fs::read_to_string(first.path("data/certs/ca.pem")).unwrap();
        for number in 0..DEVICES {
            let device = first.device(&format!("pump-{number}")).await;
            let connector = Connector::new("127.0.0.1", mqtt, &ca).unwrap();
            tasks.spawn(publish_forever(number, device.login(Version::V311), connector, record.clone()));
        }
        let admin = Admin::new(&format!("http://127.0.0.1:{admin}"), &first.token, None).unwrap();
        tasks.spawn(consume_forever(first.subscription("events").await, admin, record.clone()));
        let load = Self { record, tasks, _haproxy: (haproxy, folder) };
        load.goes_on("the start").await;
        load
    }

    /// Waits until every device is acknowledged again, and prints the longest that one was not.
    async fn goes_on(&self, after: &str) {
        for _ in 0..20 {
            let since = Some(Instant::now());
            eventually(async || {
                self.record.lock().last_acknowledged.iter().all(|last| *last > since).then_some(())
            })
            .await;
        }
        println!(
            "{after}: a device waited at most {:.1?}",
            std::mem::take(&mut self.record.lock().longest_gap)
        );
    }

    async fn finish(mut self) {
        let acknowledged = self.record.lock().acknowledged.clone();
        let missing =
            || acknowledged.iter().filter(|text| !self.record.lock().delivered.contains(*text)).count();
        eventually(async || (missing() == 0).then_some(())).await;
        println!("all {} acknowledged messages were delivered", acknowledged.len());
        assert!(self.tasks.try_join_next().is_none());
    }
}

/// As firmware does: it gives up on an answer after a while, and tries again a second later.
async fn publish_forever(number: usize, login: Login, connector: Connector, record: Arc<Mutex<Record>>) {
    let (topic, mut count) = (format!("/devices/pump-{number}/events"), 0);
    loop {
        let mut client =
            tokio::time::timeout(Duration::from_secs(5), Client::sign_in(&connector, &login)).await;
        while let Ok(Ok(client)) = &mut client {
            count += 1;
            let text = format!("{number}-{count}");
            let _ = client.send(&login.version.publish(&topic, Some(1), text.as_bytes())).await;
            let answer = tokio::time::timeout(Duration::from_secs(15), client.receive()).await;
            let Ok(Ok(Some(Packet::PubAck { .. }))) = answer else { break };
            {
                let record = &mut *record.lock();
                let last = record.last_acknowledged[number].replace(Instant::now());
                record.longest_gap =
                    record.longest_gap.max(last.map_or(Duration::ZERO, |last| last.elapsed()));
                record.acknowledged.push(text);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        drop(client);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn consume_forever(subscription: String, admin: Admin, record: Arc<Mutex<Record>>) {
    loop {
        let round = async {
            let reply = admin.post(&format!("{subscription}:pull"), json!({ "maxMessages": 1_000 })).await?;
            let received = list(&reply["receivedMessages"]);
            record.lock().delivered.extend(received.iter().map(|it| text_of(&it["message"]["data"])));
            let ids: Vec<_> = received.iter().map(|it| &it["ackId"]).collect();
            admin.post(&format!("{subscription}:acknowledge"), json!({ "ackIds": ids })).await
        };
        let _ = tokio::time::timeout(Duration::from_secs(8), round).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn loaded_cluster() -> (Cluster, Load) {
    let cluster = Cluster::start(3, "proxy_protocol_from = '127.0.0.1'").await;
    let load = Load::start(&cluster).await;
    (cluster, load)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL, nats-server and HAProxy"]
async fn nodes_that_die_restart_or_are_cut_off_lose_nothing() {
    let (mut cluster, load) = loaded_cluster().await;
    for (signal, what) in [(Signal::KILL, "a node killed"), (Signal::TERM, "a node stopped")] {
        for _ in 0..if signal == Signal::KILL { 1 } else { 3 } {
            let mut node = cluster.nodes.remove(0);
            assert_eq!(node.stop(signal).await.success(), signal == Signal::TERM, "{}", node.log());
            load.goes_on(what).await;
            cluster.nodes.push(node.start_again_in_place().await);
            cluster.cuts.rotate_left(1);
            cluster.until_whole().await;
        }
    }

    cluster.cuts[0].iter().for_each(|cut| _ = cut.send_replace(true));
    assert!(eventually(async || unreadiness(&cluster.nodes[0]).await).await.contains("cannot reach NATS"));
    load.goes_on("a node cut off").await;
    cluster.cuts[0].iter().for_each(|cut| _ = cut.send_replace(false));
    cluster.until_whole().await;
    load.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL, nats-server and HAProxy"]
async fn engines_that_die_lose_nothing_and_are_taken_up_again() {
    let (mut cluster, load) = loaded_cluster().await;
    cluster.engines.postgres.stop().await.unwrap();
    let metrics = async || cluster.nodes[0].admin.metrics().await;
    eventually(async || metrics().await.contains("\nweirgate_cluster_postgres_up 0").then_some(())).await;
    load.goes_on("PostgreSQL down").await;
    assert_refused(cluster.nodes[0].admin.get(&device_name("pump-0")).await, "UNAVAILABLE", "PostgreSQL");
    cluster.engines.postgres.start_again().await.unwrap();
    cluster.until_whole().await;
    cluster.nodes[1].device("newcomer").await;
    load.goes_on("PostgreSQL back").await;

    for server in 0..3 {
        cluster.engines.nats[server].kill().await.unwrap();
        load.goes_on("a NATS server killed").await;
        cluster.engines.nats[server].start_again().await.unwrap();
        cluster.until_whole().await;
        load.goes_on("a NATS server back").await;
    }

    for server in &mut cluster.engines.nats {
        server.kill().await.unwrap();
    }
    for node in &cluster.nodes {
        eventually(async || unreadiness(node).await).await;
    }
    let while_down = Some(Instant::now() - Duration::from_secs(2));
    assert!(load.record.lock().last_acknowledged.iter().all(|last| *last < while_down));
    for server in &mut cluster.engines.nats {
        server.start_again().await.unwrap();
    }
    cluster.until_whole().await;
    load.goes_on("all NATS servers killed and started").await;
    load.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn the_devices_of_a_dead_node_are_marked_offline_and_lost_streams_are_made_anew() {
    let mut cluster = Cluster::start(1, RELAXED).await;
    let (pump, subscription) =
        (cluster.nodes[0].device("pump").await, cluster.nodes[0].subscription("events").await);
    let _client = pump.mqtt().await;
    let presence = async |node: &Server| node.admin.get(&format!("{}/connection", pump.name)).await.unwrap();
    eventually(async || (presence(&cluster.nodes[1]).await["online"] == true).then_some(())).await;
    cluster.nodes[0].stop(Signal::KILL).await;
    let node = &cluster.nodes[1];
    eventually(async || {
        presence(node).await.to_string().contains("node of the cluster was lost").then_some(())
    })
    .await;

    cluster.engines.nats[0].kill().await.unwrap();
    cluster.engines.nats[0].lose_its_data().unwrap();
    cluster.engines.nats[0].start_again().await.unwrap();
    eventually(async || {
        (pump.at(node).http().await.publish(b"after").await.ok()?.status == 200).then_some(())
    })
    .await;
    let pull =
        async || node.admin.post(&format!("{subscription}:pull"), json!({ "maxMessages": 1 })).await.ok();
    let received = eventually(async || list(&pull().await?["receivedMessages"]).pop()).await;
    assert_eq!(text_of(&received["message"]["data"]), "after");
    assert!(
        cluster.nodes[1..].iter().any(|node| node.log().contains("JetStream has lost this topic's stream"))
    );
}
