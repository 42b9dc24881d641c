//! Weirgate alone: every kind of message, and fleets of every size.

use std::io::Write as _;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use futures_util::{SinkExt as _, StreamExt as _, TryStreamExt as _, stream};
use serde_json::json;
use tokio_tungstenite::tungstenite::Message;
use weirgate_client::fleet::{Pace, Plan, Protocol};
use weirgate_client::mqtt::{Client, Login, Packet, Version};
use weirgate_client::{DeviceKey, HttpDevice, unix_now};

use crate::load::{self, Figures, Workers};
use crate::server::{REGISTRY, Weirgate, until};
use crate::{Args, report};

const MQTT: Version = Version::V311;
type Change = fn(Plan) -> Plan;

/// Each changes 2,000 devices that send 256 bytes ten times a second.
const PLANS: [(&str, usize, Change); 17] = [
    ("wide/base", 2_000, |plan| plan),
    ("wide/one-device", 1, |plan| Plan { pace: Pace::PerSecond(50.0), ..plan }),
    ("wide/10-bytes", 2_000, |plan| Plan { payloads: Plan::payloads_of(10), ..plan }),
    ("wide/4-kb", 1_000, |plan| Plan { payloads: Plan::payloads_of(4 * 1024), ..plan }),
    ("wide/256-kb", 20, |plan| Plan { payloads: Plan::payloads_of(256 * 1024), ..plan }),
    ("wide/qos-0", 2_000, |plan| Plan { wants_acknowledgement: false, ..plan }),
    ("wide/mqtt-5", 2_000, |plan| Plan { protocol: Protocol::Mqtt(Version::V5), ..plan }),
    ("wide/mqtt-5-users", 2_000, |plan| {
        let users = (0..1_000).map(|number| format!("user-{number}")).collect();
        Plan { protocol: Protocol::Mqtt(Version::V5), users, ..plan }
    }),
    ("wide/state", 10_000, |plan| Plan { topic: "state".into(), pace: Pace::PerSecond(1.0), ..plan }),
    ("wide/http", 2_000, |plan| Plan { protocol: Protocol::Http, ..plan }),
    ("wide/http-256-kb", 20, |plan| Plan {
        protocol: Protocol::Http,
        payloads: Plan::payloads_of(256 * 1024),
        ..plan
    }),
    ("wide/two-cores", 2_000, |plan| plan),
    ("scale/100-connections", 100, |plan| Plan { pace: Pace::PerSecond(200.0), ..plan }),
    ("scale/1000-connections", 1_000, |plan| Plan { pace: Pace::PerSecond(20.0), ..plan }),
    ("scale/18000-connections", 18_000, |plan| Plan { pace: Pace::PerSecond(20.0 / 18.0), ..plan }),
    ("scale/million-registered", 1_000, |plan| Plan { pace: Pace::PerSecond(20.0), ..plan }),
    ("scale/idle", 10_000, |plan| plan),
];

pub(crate) async fn run(args: &Args) -> Result<()> {
    for (row, devices, change) in PLANS.into_iter().filter(|(row, ..)| args.wants(row)) {
        let registered = if row == "scale/million-registered" { 1_000_000 } else { devices };
        let cores = if row == "wide/two-cores" { "0,1" } else { "0" };
        let gateway = Weirgate::start_with(registered, DeviceKey::new_es256()?, cores).await?;
        let (server, plan) =
            (&gateway.server, change(Plan { pace: Pace::PerSecond(10.0), ..gateway.plan(devices) }));
        if row == "scale/idle" {
            let _fleet = load::connect(server, plan).await?;
            tokio::time::sleep(Duration::from_secs(15)).await;
            let figures =
                load::sample(server, || unix_now() as u64, tokio::time::sleep(args.span() * 4)).await?;
            report(row, format_args!("{:.2}% of a core", figures.cpu_micros / 1e4));
        } else {
            let has_subscriber = plan.topic != "state";
            report(row, load::publish(server, plan, has_subscriber, args.span()).await?);
        }
    }
    if args.wants("wide/rs256-connect") {
        let gateway = Weirgate::start_with(2_000, DeviceKey::new_rs256()?, "0").await?;
        let (cpu, _fleet) =
            (gateway.server.cpu()?, load::connect(&gateway.server, gateway.plan(2_000)).await?);
        report(
            "wide/rs256-connect",
            format_args!("{} µs CPU each", (gateway.server.cpu()? - cpu).as_micros() / 2_000),
        );
    }
    if args.wants("wide/gzip") {
        report("wide/gzip", gzip(args.span()).await?);
    }
    if args.wants("wide/websocket") {
        report("wide/websocket", websocket(args.span()).await?);
    }
    if args.wants("wide/gateway-of-1000") {
        report("wide/gateway-of-1000", relayed(args.span()).await?);
    }
    if args.wants("wide/config-to-10000") {
        report("wide/config-to-10000", format_args!("{:.1?} in all", push_configs(10_000).await?));
    }
    Ok(())
}

pub(crate) fn login(gateway: &Weirgate, id: &str) -> Login {
    Login::device(&format!("{REGISTRY}/devices/{id}"), &gateway.key.jwt("bench", unix_now(), 3_600))
}

/// 500 devices post flat out.
async fn gzip(span: Duration) -> Result<Figures> {
    let (gateway, mut workers) = (Weirgate::start(500).await?, Workers::default());
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(HttpDevice::event_body(&Vec::from_iter(0..=255)).as_bytes())?;
    let body = encoder.finish()?;
    for id in gateway.plan(500).ids {
        let Login { client_id, password, .. } = login(&gateway, &id);
        let mut device = HttpDevice::connect(&gateway.server.connector, &client_id, &password).await?;
        let request = device.request("POST", ":publishEvent", "content-encoding: gzip\r\n", &body);
        workers.spawn(async move |done| {
            while device.exchange(&request).await?.status == 200 {
                done.fetch_add(1, Relaxed);
            }
            anyhow::bail!("a request was refused")
        });
    }
    workers.measure(&gateway.server, span).await
}

/// 500 devices publish flat out, one message in flight each.
async fn websocket(span: Duration) -> Result<Figures> {
    let (gateway, mut workers) = (Weirgate::start(500).await?, Workers::default());
    for id in gateway.plan(500).ids {
        let stream = gateway.server.connector.connect().await?;
        let mut socket = tokio_tungstenite::client_async("ws://localhost/mqtt", stream).await?.0;
        socket.send(Message::binary(login(&gateway, &id).packet())).await?;
        let publish = Message::binary(MQTT.publish(&format!("/devices/{id}/events"), Some(1), &[0; 256]));
        workers.spawn(async move |done| {
            loop {
                socket.try_next().await?.context("a device was disconnected")?;
                done.fetch_add(1, Relaxed);
                socket.send(publish.clone()).await?;
            }
        });
    }
    workers.measure(&gateway.server, span).await
}

/// One connection carries a message from each of 1,000 devices, again and again.
async fn relayed(span: Duration) -> Result<Figures> {
    let (gateway, mut workers) = (Weirgate::start(1_000).await?, Workers::default());
    let relay = json!({ "gatewayType": "GATEWAY", "gatewayAuthMethod": "ASSOCIATION_ONLY" });
    let hub = json!({ "id": "hub", "credentials": [gateway.key.credential()], "gatewayConfig": relay });
    gateway.admin.post(&format!("{REGISTRY}/devices"), hub).await?;
    let (mut burst, mut events) = (Vec::new(), Vec::new());
    for id in gateway.plan(1_000).ids {
        gateway
            .admin
            .post(&format!("{REGISTRY}:bindDeviceToGateway"), json!({ "gatewayId": "hub", "deviceId": id }))
            .await?;
        burst.extend(MQTT.publish(&format!("/devices/{id}/attach"), Some(1), b""));
        events.extend(MQTT.publish(&format!("/devices/{id}/events"), Some(1), &[0; 256]));
    }
    let mut client = Client::sign_in(&gateway.server.connector, &login(&gateway, "hub")).await?;
    workers.spawn(async move |done| {
        loop {
            client.send(&std::mem::replace(&mut burst, events.clone())).await?;
            for _ in 0..1_000 {
                ensure!(matches!(client.receive().await?, Some(Packet::PubAck { .. })), "no PUBACK");
            }
            done.fetch_add(1_000, Relaxed);
        }
    });
    workers.measure(&gateway.server, span).await
}

/// From the first call until every device has its new config.
async fn push_configs(devices: usize) -> Result<Duration> {
    let (gateway, mut workers) = (Weirgate::start(devices).await?, Workers::default());
    let ids = gateway.plan(devices).ids;
    for id in &ids {
        let mut client = Client::sign_in(&gateway.server.connector, &login(&gateway, id)).await?;
        client.send(&MQTT.subscribe(&format!("/devices/{id}/config"), 1)).await?;
        workers.spawn(async move |done| {
            while let Some(packet) = client.receive().await? {
                let Packet::Publish(config) = packet else { continue };
                done.fetch_add(u64::from(!config.payload.is_empty()), Relaxed);
                client.send(&weirgate_client::mqtt::puback(config.id.unwrap_or_default())).await?;
            }
            Ok(())
        });
    }
    let start = Instant::now();
    let modify = async |id: &String| {
        let path = format!("{REGISTRY}/devices/{id}:modifyCloudToDeviceConfig");
        gateway.admin.post(&path, json!({ "binaryData": "A".repeat(1_024) })).await.map(drop)
    };
    stream::iter(&ids).map(modify).buffer_unordered(32).try_collect::<()>().await?;
    until("the delivery of every config", 60, async || workers.done() >= devices as u64).await?;
    Ok(start.elapsed())
}
