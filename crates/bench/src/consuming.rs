//! Each way of reading a backlog, and how soon a waiting consumer gets a message.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use google_pubsub::google::pubsub::v1::subscriber_client::SubscriberClient;
use google_pubsub::google::pubsub::v1::{StreamingPullRequest, StreamingPullResponse};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use weirgate_client::fleet::{Latencies, Pace, Plan};
use weirgate_client::mqtt::Client;

use crate::api::{authorized, channel, latency_text};
use crate::load::{self, Workers};
use crate::server::{TOPIC, Weirgate, until};
use crate::wide::login;
use crate::{Args, report};

const SUBSCRIPTION: &str = "projects/bench/subscriptions/reader";

pub(crate) async fn run(args: &Args) -> Result<()> {
    for (way, messages) in
        [("streaming-pull", 10_000_000), ("rest-pull", 300_000), ("mqtt", 2_000_000), ("push", 100_000)]
    {
        let row = format!("consuming/{way}");
        if !args.wants(&row) {
            continue;
        }
        let gateway = Weirgate::start(50).await?;
        let stored = fill(&gateway, messages).await?;
        let mut consumer = match way {
            "streaming-pull" => stream(&gateway).await?,
            "rest-pull" => pull(&gateway).await?,
            "mqtt" => load::subscribe(&gateway.server, true).await?,
            _ => push(&gateway).await?,
        };
        let drain = until("the drain", 300, async || consumer.done() >= stored);
        let figures = load::sample(&gateway.server, || consumer.done(), drain).await?;
        consumer.check()?;
        let peak = gateway.server.kilobytes("VmHWM")? / 1024.0;
        report(&row, format_args!("{figures}  {} of {stored}, peak {peak:.0} MB", consumer.done()));
    }
    if args.wants("consuming/wake-up") {
        report("consuming/wake-up", latency_text(&wake_up().await?));
    }
    if args.wants("consuming/never-read") {
        let gateway = Weirgate::start(2_000).await?;
        let _unread = open_stream(&gateway).await?;
        let plan = Plan { pace: Pace::PerSecond(10.0), ..gateway.plan(2_000) };
        let figures = load::publish(&gateway.server, plan, false, args.span() * 6).await?;
        report(
            "consuming/never-read",
            format_args!("{figures}  peak {:.0} MB", gateway.server.kilobytes("VmHWM")? / 1024.0),
        );
    }
    Ok(())
}

/// Stores at least this many 256-byte messages, and says how many.
async fn fill(gateway: &Weirgate, messages: u64) -> Result<u64> {
    let fleet =
        load::connect(&gateway.server, Plan { pace: Pace::FlatOut { in_flight: 64 }, ..gateway.plan(50) })
            .await?;
    fleet.publish();
    until("the fill", 300, async || fleet.stats.totals().acknowledged >= messages).await?;
    Ok(fleet.stop().await.acknowledged)
}

type Requests = mpsc::UnboundedSender<StreamingPullRequest>;

async fn open_stream(gateway: &Weirgate) -> Result<(Requests, tonic::Streaming<StreamingPullResponse>)> {
    gateway.admin.put(SUBSCRIPTION, json!({ "topic": TOPIC })).await?;
    let (requests, mut outgoing) = mpsc::unbounded_channel();
    requests.send(StreamingPullRequest {
        subscription: SUBSCRIPTION.into(),
        stream_ack_deadline_seconds: 600,
        ..Default::default()
    })?;
    let request = authorized(futures_util::stream::poll_fn(move |context| outgoing.poll_recv(context)))?;
    Ok((requests, SubscriberClient::new(channel(gateway).await?).streaming_pull(request).await?.into_inner()))
}

/// It never acknowledges the first message, which must slow nothing.
async fn stream(gateway: &Weirgate) -> Result<Workers> {
    let ((requests, mut replies), mut workers) = (open_stream(gateway).await?, Workers::default());
    workers.spawn(async move |done| {
        while let Some(reply) = replies.message().await? {
            let is_first = done.fetch_add(reply.received_messages.len() as u64, Relaxed) == 0;
            let ack_ids =
                reply.received_messages.into_iter().skip(is_first.into()).map(|it| it.ack_id).collect();
            requests.send(StreamingPullRequest { ack_ids, ..Default::default() })?;
        }
        Ok(())
    });
    Ok(workers)
}

async fn pull(gateway: &Weirgate) -> Result<Workers> {
    gateway.admin.put(SUBSCRIPTION, json!({ "topic": TOPIC })).await?;
    let (admin, mut workers) = (gateway.admin.clone(), Workers::default());
    workers.spawn(async move |done| {
        loop {
            let reply = admin.post(&format!("{SUBSCRIPTION}:pull"), json!({ "maxMessages": 1_000 })).await?;
            let Some(received) = reply["receivedMessages"].as_array() else { continue };
            let ids = Value::from_iter(received.iter().map(|it| it["ackId"].clone()));
            admin.post(&format!("{SUBSCRIPTION}:acknowledge"), json!({ "ackIds": ids })).await?;
            done.fetch_add(received.len() as u64, Relaxed);
        }
    });
    Ok(workers)
}

async fn push(gateway: &Weirgate) -> Result<Workers> {
    let (listener, mut workers) = (tokio::net::TcpListener::bind("127.0.0.1:0").await?, Workers::default());
    let push = json!({ "pushEndpoint": format!("http://{}/", listener.local_addr()?) });
    workers.spawn(async move |done| {
        let service = hyper::service::service_fn(move |_| {
            done.fetch_add(1, Relaxed);
            async { Ok::<_, Infallible>(hyper::Response::new(String::new())) }
        });
        loop {
            let socket = hyper_util::rt::TokioIo::new(listener.accept().await?.0);
            tokio::spawn(
                hyper::server::conn::http1::Builder::new().serve_connection(socket, service.clone()),
            );
        }
    });
    gateway.admin.put(SUBSCRIPTION, json!({ "topic": TOPIC, "pushConfig": push })).await?;
    Ok(workers)
}

/// From a message's PUBACK until a stream has it.
async fn wake_up() -> Result<Latencies> {
    let (gateway, mut latencies) = (Weirgate::start(1).await?, Latencies::default());
    let (_requests, mut replies) = open_stream(&gateway).await?;
    let mut device = Client::sign_in(&gateway.server.connector, &login(&gateway, "device-0")).await?;
    for _ in 0..500 {
        device.send(&device.version.publish("/devices/device-0/events", Some(1), &[0; 256])).await?;
        device.receive().await?;
        let acknowledged = Instant::now();
        replies.message().await?.context("the stream ended")?;
        latencies.add(acknowledged.elapsed());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(latencies)
}
