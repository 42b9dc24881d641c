//! Storms, abuse and a soak, for docs/reliability.md. They measure; the tests assert.

use std::io::Write as _;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use tokio::time::sleep;
use weirgate_client::fleet::{Fleet, Pace, Plan, Protocol};
use weirgate_client::mqtt::{Client, Login, Packet, Version};
use weirgate_client::{DeviceKey, HttpDevice};

use crate::api::latency_text;
use crate::load::{self, Workers};
use crate::server::{REGISTRY, Weirgate, until};
use crate::wide::login;
use crate::{Args, report};

pub(crate) async fn run(args: &Args) -> Result<()> {
    if args.wants("trials/restart") {
        restart().await?;
    }
    for trouble in
        ["handshakes", "bad-sign-ins", "stalled-messages", "never-reading", "gzip-bombs", "made-up-users"]
    {
        let row = format!("trials/{trouble}");
        if args.wants(&row) {
            report(&row, endure(trouble, args.span() * 2).await?);
        }
    }
    if args.wants("trials/soak") {
        soak().await?;
    }
    Ok(())
}

async fn restart() -> Result<()> {
    let mut gateway = Weirgate::start(10_000).await?;
    let fleet =
        load::connect(&gateway.server, Plan { handshakes_at_once: 10_000, ..gateway.plan(10_000) }).await?;
    let start = Instant::now();
    gateway.restart().await?;
    let is_back =
        async || fleet.stats.totals().failures >= 10_000 && fleet.stats.totals().connected == 10_000;
    until("the fleet's return", 120, is_back).await?;
    report("trials/restart", format_args!("10,000 devices were back {:.1?} after the kill", start.elapsed()));
    Ok(())
}

/// What 200 well-behaved devices see while others make trouble.
async fn endure(trouble: &str, span: Duration) -> Result<String> {
    let (gateway, mut workers) = (Weirgate::start(5_200).await?, Workers::default());
    let fleet =
        load::connect(&gateway.server, Plan { pace: Pace::PerSecond(5.0), ..gateway.plan(200) }).await?;
    fleet.publish();
    let (connector, others) = (&gateway.server.connector, gateway.plan(5_200).ids.split_off(200));
    match trouble {
        "handshakes" | "bad-sign-ins" => {
            let wrong = DeviceKey::new_es256()?.jwt("bench", weirgate_client::unix_now(), 3_600);
            for id in &others[..64] {
                let (connector, mut login) = (connector.clone(), login(&gateway, id));
                if trouble == "bad-sign-ins" {
                    login.password.clone_from(&wrong);
                }
                workers.spawn(async move |done| {
                    loop {
                        let _ = Client::sign_in(&connector, &login).await;
                        done.fetch_add(1, Relaxed);
                    }
                });
            }
        }
        "stalled-messages" | "never-reading" => {
            for id in &others[..if trouble == "never-reading" { 500 } else { 5_000 }] {
                let mut client = Client::sign_in(connector, &login(&gateway, id)).await?;
                let bytes = match trouble {
                    "never-reading" => client.version.subscribe(&"x".repeat(200), 0).repeat(10_000),
                    _ => client.version.publish(&format!("/devices/{id}/events"), Some(1), &[0; 256 * 1024])
                        [..128 * 1024]
                        .to_vec(),
                };
                workers.spawn(async move |done| {
                    done.fetch_add(1, Relaxed);
                    client.send(&bytes).await?;
                    std::future::pending().await
                });
            }
        }
        "gzip-bombs" => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
            encoder.write_all(&vec![b' '; 16 << 20])?;
            // 16 KB that opens to 16 MB, as many times as a body may hold.
            let body = encoder.finish()?.repeat(40);
            for id in &others[..20] {
                let Login { client_id, password, .. } = login(&gateway, id);
                let mut device = HttpDevice::connect(connector, &client_id, &password).await?;
                let request = device.request("POST", ":publishEvent", "content-encoding: gzip\r\n", &body);
                workers.spawn(async move |done| {
                    while device.exchange(&request).await?.status == 429 {
                        done.fetch_add(1, Relaxed);
                    }
                    anyhow::bail!("a bomb did not get 429")
                });
            }
        }
        _ => {
            let limit = json!({ "scope": "per_user", "dimension": "requests", "window": "day", "limit": 1_000_000_000 });
            gateway.admin.post("projects/bench/limits", limit).await?;
            let login = Login { version: Version::V5, ..login(&gateway, &others[0]) };
            let (mut client, topic) =
                (Client::sign_in(connector, &login).await?, format!("/devices/{}/events", others[0]));
            workers.spawn(async move |done| {
                for batch in 0..10_000 {
                    let publish = |number| {
                        Version::V5.publish_as(
                            Some(&format!("{:0>250}", batch * 100 + number)),
                            &topic,
                            Some(1),
                            b"",
                        )
                    };
                    client.send(&(0..100).flat_map(publish).collect::<Vec<_>>()).await?;
                    for _ in 0..100 {
                        anyhow::ensure!(
                            matches!(client.receive().await?, Some(Packet::PubAck { .. })),
                            "no PUBACK"
                        );
                    }
                    done.fetch_add(100, Relaxed);
                }
                Ok(())
            });
            fleet.stats.take_latencies();
            until("a million names", 300, async || workers.done() == 1_000_000).await?;
        }
    }
    if trouble != "made-up-users" {
        fleet.stats.take_latencies();
    }
    sleep(span).await;
    workers.check()?;
    let (latency, peak) =
        (latency_text(&fleet.stats.take_latencies()), gateway.server.kilobytes("VmHWM")? / 1024.0);
    Ok(format!(
        "{} of them; others saw {latency}, {} drops; peak {peak:.0} MB",
        workers.done(),
        fleet.stats.totals().failures
    ))
}

/// Twenty minutes of traffic on both bridges, while a fleet comes and goes and a consumer reads.
async fn soak() -> Result<()> {
    let gateway = Weirgate::start(1_000).await?;
    let (server, mut consumer) = (&gateway.server, load::subscribe(&gateway.server, true).await?);
    let part = |range: std::ops::Range<usize>| {
        let plan = gateway.plan(1_000);
        Plan { ids: plan.ids[range].to_vec(), payloads: Plan::payloads_of(2_048), ..plan }
    };
    let start = |plan| {
        let fleet = Fleet::connect(plan, server.connector.clone());
        fleet.publish();
        fleet
    };
    let _steady = [start(part(0..400)), start(Plan { protocol: Protocol::Http, ..part(400..800) })];
    for minute in 1..=20 {
        for round in 0..12 {
            let _churning = start(Plan { topic: "state".into(), ..part(800..1_000) });
            let id = format!("passing-{minute}-{round}");
            gateway.admin.post(&format!("{REGISTRY}/devices"), json!({ "id": id })).await?;
            sleep(Duration::from_secs(5)).await;
            gateway.admin.delete(&format!("{REGISTRY}/devices/{id}")).await?;
        }
        consumer.check()?;
        let (memory, descriptors) =
            (server.kilobytes("VmRSS")? / 1024.0, std::fs::read_dir(server.proc("fd"))?.count());
        let size = |folder: &str| -> Result<u64> {
            let files = std::fs::read_dir(server.folder.path().join(folder))?
                .filter_map(|file| file.ok()?.metadata().ok());
            Ok(files.map(|file| file.len()).sum::<u64>() >> 20)
        };
        let (topics, registry) = (size("data/topics")?, size("data")?);
        report(
            &format!("trials/soak, minute {minute}"),
            format_args!(
                "{memory:.0} MB, {descriptors} descriptors, topics {topics} MB, registry {registry} MB"
            ),
        );
    }
    Ok(())
}
