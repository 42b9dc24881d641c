//! One topic and many, on a disk whose syncs take a millisecond.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use weirgate_client::fleet::{Fleet, Latencies, Pace, Plan};

use crate::load;
use crate::server::Weirgate;
use crate::{Args, report};

const REGISTRIES: usize = 500;

pub(crate) async fn run(args: &Args) -> Result<()> {
    for (row, topics) in [("slow-syncs/1-topic", 1), ("slow-syncs/500-topics", REGISTRIES)] {
        if args.wants(row) {
            let latencies = publish(topics, args.span()).await?;
            let [median, p99] = load::millis(&latencies).unwrap_or_default();
            report(row, format_args!("p50 {median:.2} ms  p99 {p99:.2} ms"));
        }
    }
    Ok(())
}

/// Each registry has four devices, which send ten messages a second.
async fn publish(topics: usize, span: Duration) -> Result<Latencies> {
    let mut gateway = Weirgate::start(1).await?;
    let mut plans = Vec::new();
    for index in 0..REGISTRIES {
        let route = json!({ "pubsubTopicName": format!("projects/bench/topics/topic-{}", index % topics) });
        let registry = json!({ "id": format!("registry-{index}"), "eventNotificationConfigs": [route] });
        let registry = gateway.admin.post("projects/bench/locations/local/registries", registry).await?;
        let name = registry["name"].as_str().unwrap_or_default();
        let plan = Plan { pace: Pace::PerSecond(10.0), ..Plan::new(name, "device", 4, gateway.key.clone()) };
        plan.register(&gateway.admin).await?;
        plans.push(plan);
    }
    gateway.restart_with_slow_syncs().await?;

    let mut fleets = Vec::new();
    for plan in plans {
        fleets.push(load::connect(&gateway.server, plan).await?);
    }
    fleets.iter().for_each(Fleet::publish);
    tokio::time::sleep(Duration::from_secs(2)).await;
    fleets.iter().for_each(|fleet| drop(fleet.stats.take_latencies()));
    tokio::time::sleep(span).await;

    let mut latencies = Latencies::default();
    for fleet in &fleets {
        latencies.merge(&fleet.stats.take_latencies());
        let totals = fleet.stats.totals();
        ensure!(totals.refused + totals.failures == 0, "a device was refused: {}", totals.last_trouble);
    }
    Ok(latencies)
}
