//! Several nodes on real PostgreSQL and NATS servers. With `TEST_ON_CLUSTER` set, the other suites
//! run on those too.

mod across_nodes;
mod applications;
mod failures;
mod quotas;
mod relaying;
mod setting_up;

use futures_util::future::join_all;
use tokio::sync::watch;
use weirgate_testbed::Cable;

use crate::harness::*;

struct Cluster {
    nodes: Vec<Server>,
    /// For each node, what cuts it off from PostgreSQL, and from NATS.
    cuts: Vec<[watch::Sender<bool>; 2]>,
    _cables: Vec<Cable>,
    engines: Engines,
}

impl Cluster {
    /// Three nodes that start together on an empty database, with [`REGISTRY`].
    async fn start(nats_servers: usize, config: &str) -> Self {
        let (engines, mut cuts, mut cables, mut folders) =
            (Engines::start(nats_servers).await, vec![], vec![], vec![]);
        for _ in 0..3 {
            let cut = [(); 2].map(|()| watch::Sender::new(false));
            let mut own = vec![Cable::to(engines.postgres.port, cut[0].subscribe()).await.unwrap()];
            for nats in &engines.nats {
                own.push(Cable::to(nats.port, cut[1].subscribe()).await.unwrap());
            }
            let section = cluster_section(own[0].port, own[1..].iter().map(|cable| cable.port));
            folders.push(folder_with(&format!("{config}\n{section}")));
            cables.append(&mut own);
            cuts.push(cut);
        }
        let nodes = join_all(folders.into_iter().map(Server::on_steady_ports)).await;
        let cluster = Self { nodes, cuts, _cables: cables, engines };
        cluster.until_whole().await;
        cluster.nodes[0]
            .admin
            .post("projects/farm/locations/local/registries", json!({ "id": "fleet" }))
            .await
            .unwrap();
        cluster
    }

    /// Until each node is ready, and hears all.
    async fn until_whole(&self) {
        for node in &self.nodes {
            let wanted = [
                "\nweirgate_cluster_nodes 3",
                "\nweirgate_cluster_ready 1",
                "\nweirgate_cluster_postgres_up 1",
            ];
            eventually(async || {
                let metrics = node.admin.metrics().await;
                wanted.iter().all(|line| metrics.contains(line)).then_some(())
            })
            .await;
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for (number, node) in self.nodes.iter().enumerate().filter(|_| std::thread::panicking()) {
            let log = node.log();
            let lines: Vec<_> = log.lines().filter(|line| !line.contains("DEBUG")).collect();
            eprintln!("node {number}:\n{}", lines[lines.len().saturating_sub(25)..].join("\n"));
        }
    }
}

impl Device {
    fn at(&self, node: &Server) -> Self {
        let (name, num_id, key) = (self.name.clone(), self.num_id.clone(), self.key.clone());
        Self { name, num_id, key, mqtt_port: node.mqtt.clone(), http_port: node.http.clone() }
    }
}

/// The body of `/readyz`, if it says that the node is not ready.
async fn unreadiness(node: &Server) -> Option<String> {
    let reply = node.admin.request(Method::GET, "/readyz").send().await.unwrap();
    if reply.status() == 503 { reply.text().await.ok() } else { None }
}
