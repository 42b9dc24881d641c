//! A node's cost beside a single gateway's, and how much of a shared limit three nodes admit.
//!
//! The nodes share core 0, and PostgreSQL, three NATS servers and the load share core 1.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use serde_json::json;
use weirgate_client::DeviceKey;
use weirgate_client::fleet::{Fleet, Pace, Plan};
use weirgate_testbed::{Nats, Postgres};

use crate::server::{Weirgate, until};
use crate::{Args, load, report};

const DEVICES_PER_NODE: usize = 200;

struct Cluster {
    nodes: Vec<Weirgate>,
    _engines: Option<(Postgres, Vec<Nats>)>,
}

impl Cluster {
    /// With no nodes, a single gateway.
    async fn start(count: usize) -> Result<Self> {
        if count == 0 {
            return Ok(Self { nodes: vec![Weirgate::start(DEVICES_PER_NODE).await?], _engines: None });
        }
        let (postgres, nats) = (Postgres::start(None).await?, Nats::start(3, None).await?);
        let (database, servers) = (Postgres::url(postgres.port), Nats::url(nats.iter().map(|it| it.port)));
        let (section, key) =
            (format!("[cluster]\npostgres = '{database}'\nnats = '{servers}'"), DeviceKey::new_es256()?);
        let mut nodes = Vec::new();
        for _ in 0..count {
            nodes.push(
                Weirgate::start_configured(count * DEVICES_PER_NODE, key.clone(), "0", &section).await?,
            );
        }
        Ok(Self { nodes, _engines: Some((postgres, nats)) })
    }

    /// Each node gets its own devices, which send so many messages a second together.
    async fn load(&self, rates: &[f64]) -> Result<Vec<Fleet>> {
        let connect = async |(number, (node, rate)): (usize, (&Weirgate, &f64))| {
            let mut plan = node.plan((number + 1) * DEVICES_PER_NODE);
            let (ids, pace) = (
                plan.ids.split_off(number * DEVICES_PER_NODE),
                Pace::PerSecond(rate / DEVICES_PER_NODE as f64),
            );
            load::connect(&node.server, Plan { ids, pace, ..plan }).await
        };
        let fleets = try_join_all(self.nodes.iter().zip(rates).enumerate().map(connect)).await?;
        fleets.iter().for_each(Fleet::publish);
        tokio::time::sleep(Duration::from_secs(3)).await;
        Ok(fleets)
    }

    fn cpu(&self) -> Result<Duration> {
        self.nodes.iter().map(|node| node.server.cpu()).sum()
    }
}

fn acknowledged(fleets: &[Fleet]) -> u64 {
    fleets.iter().map(|fleet| fleet.stats.totals().acknowledged).sum()
}

pub(crate) async fn run(args: &Args) -> Result<()> {
    for (row, count, rate) in [
        ("cluster/single-gateway", 0, 1_000.0),
        ("cluster/one-node", 1, 1_000.0),
        ("cluster/three-nodes", 3, 1_000.0),
        ("cluster/single-gateway-busy", 0, 5_000.0),
        ("cluster/one-node-busy", 1, 5_000.0),
    ] {
        if args.wants(row) {
            report(row, cost(count, rate, args.span() * 2).await?);
        }
    }
    for (row, rates) in [
        ("cluster/limit-even", [500.0, 500.0, 500.0]),
        ("cluster/limit-uneven", [1_400.0, 80.0, 20.0]),
        ("cluster/limit-barely-over", [700.0, 300.0, 100.0]),
    ] {
        if args.wants(row) {
            report(row, shared_limit(rates, args.span() * 4).await?);
        }
    }
    Ok(())
}

async fn cost(count: usize, rate: f64, span: Duration) -> Result<String> {
    let cluster = Cluster::start(count).await?;
    let (subscriber, fleets) =
        (load::subscribe(&cluster.nodes[0].server, false).await?, cluster.load(&[rate; 3]).await?);
    let (cpu, before, _) = (cluster.cpu()?, acknowledged(&fleets), fleets[0].stats.take_latencies());
    tokio::time::sleep(span).await;
    let (cpu, total) = (cluster.cpu()? - cpu, acknowledged(&fleets));
    let latency = load::millis(&fleets[0].stats.take_latencies());
    until("the delivery of all that was acknowledged", 60, async || subscriber.done() >= total).await?;
    let done = (total - before) as f64;
    let (per_second, cpu_micros) = (done / span.as_secs_f64(), cpu.as_secs_f64() * 1e6 / done);
    Ok(load::Figures { per_second, cpu_micros, latency }.to_string())
}

/// A project's limit is 1,000 messages a second.
async fn shared_limit(rates: [f64; 3], span: Duration) -> Result<String> {
    let admitted = async |count, rates: &[f64]| {
        let gateway = Cluster::start(count).await?;
        let limit =
            json!({ "scope": "per_tenant", "dimension": "requests", "window": "second", "limit": 1_000 });
        gateway.nodes[0].admin.post("projects/bench/limits", limit).await?;
        let fleets = gateway.load(rates).await?;
        let before = acknowledged(&fleets);
        tokio::time::sleep(span).await;
        ensure!(fleets.iter().all(|fleet| fleet.stats.totals().failures == 0), "a device was disconnected");
        Ok((acknowledged(&fleets) - before) as f64 / span.as_secs_f64())
    };
    let (three, one) = (admitted(3, &rates).await?, admitted(0, &[rates.iter().sum()]).await?);
    Ok(format!(
        "{three:.0}/s, which is {:.1}% of the {one:.0}/s that a single gateway admits",
        100.0 * three / one
    ))
}
