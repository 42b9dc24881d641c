//! Running a fleet against a server, with a subscriber that receives everything.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::task::JoinSet;
use weirgate_client::fleet::{Fleet, Latencies, Plan};
use weirgate_client::mqtt::{self, Client, Login, Packet};

use crate::server::{Server, TOKEN, TOPIC, until};

const WARM_UP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub(crate) struct Figures {
    pub(crate) per_second: f64,
    pub(crate) cpu_micros: f64,
    /// The median and the 99th percentile of the time to an acknowledgement, in milliseconds.
    pub(crate) latency: Option<[f64; 2]>,
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:>8.0}/s {:>8.2} µs CPU each", self.per_second, self.cpu_micros)?;
        self.latency.map_or(Ok(()), |[median, p99]| write!(f, "  p50 {median:.2} ms  p99 {p99:.2} ms"))
    }
}

pub(crate) fn millis(latencies: &Latencies) -> Option<[f64; 2]> {
    let at = |fraction| Some(latencies.percentile(fraction)?.as_secs_f64() * 1e3);
    Some([at(0.5)?, at(0.99)?])
}

/// Tasks that count what they get done. They stop when this is dropped.
#[derive(Default)]
pub(crate) struct Workers {
    done: Arc<AtomicU64>,
    tasks: JoinSet<Result<()>>,
}

impl Workers {
    pub(crate) fn spawn<Work>(&mut self, work: impl FnOnce(Arc<AtomicU64>) -> Work)
    where
        Work: Future<Output = Result<()>> + Send + 'static,
    {
        self.tasks.spawn(work(self.done.clone()));
    }

    pub(crate) fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    /// Fails if any of them has.
    pub(crate) fn check(&mut self) -> Result<()> {
        std::iter::from_fn(|| self.tasks.try_join_next()).try_for_each(|outcome| outcome?)
    }

    pub(crate) async fn measure(mut self, server: &Server, span: Duration) -> Result<Figures> {
        tokio::time::sleep(WARM_UP).await;
        let figures = sample(server, || self.done(), tokio::time::sleep(span)).await?;
        self.check().map(|()| figures)
    }
}

/// What `count` and the server's CPU time gain while `work` runs.
pub(crate) async fn sample<T>(
    server: &Server,
    count: impl Fn() -> u64,
    work: impl Future<Output = T>,
) -> Result<Figures> {
    let (start, cpu, before) = (Instant::now(), server.cpu()?, count());
    work.await;
    let (done, cpu) = ((count() - before) as f64, server.cpu()? - cpu);
    Ok(Figures {
        per_second: done / start.elapsed().as_secs_f64(),
        cpu_micros: cpu.as_secs_f64() * 1e6 / done,
        latency: None,
    })
}

/// An MQTT application that acknowledges every message at QoS 1.
pub(crate) async fn subscribe(server: &Server, keeps_session: bool) -> Result<Workers> {
    let login = Login { keeps_session, ..Login::application(TOPIC, TOKEN, "subscriber") };
    let mut client = Client::sign_in(&server.connector, &login).await?;
    client.send(&login.version.subscribe("/devices/#", 1)).await?;
    ensure!(matches!(client.receive().await?, Some(Packet::SubAck { .. })), "no SUBACK");
    let mut workers = Workers::default();
    workers.spawn(async move |received| {
        while let Some(first) = client.receive().await? {
            let (mut packet, mut acknowledgements) = (Some(first), Vec::new());
            while let Some(Packet::Publish(message)) = packet {
                received.fetch_add(1, Relaxed);
                acknowledgements.extend(message.id.into_iter().flat_map(mqtt::puback));
                packet = client.take_received()?;
            }
            client.send(&acknowledgements).await?;
        }
        anyhow::bail!("the subscriber was disconnected")
    });
    Ok(workers)
}

pub(crate) async fn connect(server: &Server, plan: Plan) -> Result<Fleet> {
    let fleet = Fleet::connect(plan, server.connector.clone());
    ensure!(
        fleet.all_connected(Duration::from_secs(120)).await,
        "cannot connect: {}",
        fleet.stats.totals().last_trouble
    );
    Ok(fleet)
}

/// What counts is what is acknowledged, all of which must then reach the subscriber. At QoS 0, what
/// counts is what reaches it.
pub(crate) async fn publish(
    server: &Server,
    plan: Plan,
    has_subscriber: bool,
    span: Duration,
) -> Result<Figures> {
    let subscriber = if has_subscriber { Some(subscribe(server, false).await?) } else { None };
    let unacknowledged = subscriber.as_ref().filter(|_| !plan.wants_acknowledgement);
    let fleet = connect(server, plan).await?;
    tokio::time::sleep(server.writes_connects_within).await;
    fleet.publish();
    tokio::time::sleep(WARM_UP).await;
    fleet.stats.take_latencies();
    let count = || unacknowledged.map_or_else(|| fleet.stats.totals().acknowledged, Workers::done);
    let figures = sample(server, count, tokio::time::sleep(span)).await?;
    let latency = millis(&fleet.stats.take_latencies());
    let totals = fleet.stop().await;
    ensure!(totals.refused + totals.failures == 0, "a device was refused: {}", totals.last_trouble);
    if let Some(mut subscriber) = subscriber {
        let delivered = until("the delivery of all that was acknowledged", 90, async || {
            subscriber.done() >= totals.acknowledged
        })
        .await;
        subscriber.check().and(delivered)?;
    }
    Ok(Figures { latency, ..figures })
}
