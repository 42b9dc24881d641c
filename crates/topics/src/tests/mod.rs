mod damage;
mod delivery;
mod durability;
mod ids;
mod power_cuts;
mod retention;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use crate::*;

const SECOND: UnixMicros = 1_000_000;
const LEASE: Duration = Duration::from_secs(10);

/// A store with one topic, `t`.
struct Fixture {
    disk: SimulatedDisk,
    topics: Topics,
    topic: Arc<Topic>,
    /// In microseconds. It stands still until a test moves it.
    uptime: Arc<AtomicI64>,
}

impl Fixture {
    async fn new() -> Self {
        Self::open(SimulatedDisk::default()).await.unwrap()
    }

    async fn open(disk: SimulatedDisk) -> Result<Self, Error> {
        let uptime = Arc::new(AtomicI64::new(0));
        let read = uptime.clone();
        let read: Uptime = Arc::new(move || Duration::from_micros(read.load(Relaxed) as u64));
        let inspection = Inspection::of(Arc::new(disk.clone()), Depth::Start)?;
        let topics = Topics::open(inspection, Budget::new(1 << 20), read).await?;
        let topic = topic_or_new(&topics, "t").await?;
        Ok(Self { disk, topics, topic, uptime })
    }

    /// Stops cleanly, and gives the disk.
    async fn close(self) -> SimulatedDisk {
        self.topics.close().await.unwrap();
        self.topics.close_files().await.unwrap();
        self.disk
    }

    /// A new disk with a backup of this one on it.
    fn backup(&self) -> SimulatedDisk {
        let copy = SimulatedDisk::default();
        back_up(Arc::new(self.disk.clone()), |name, bytes| copy.create(name)?.write_at(bytes, 0)).unwrap();
        copy
    }

    /// A round of upkeep after it has run for this long in all.
    async fn tidy_at(&self, uptime: UnixMicros, retention: Retention) -> Upkeep {
        self.uptime.fetch_max(uptime, Relaxed);
        self.topics.tidy(retention, vec![]).await.unwrap()
    }

    async fn after_power_cut(&self) -> Self {
        Self::open(self.disk.after_power_cut(1)).await.unwrap()
    }

    fn append(&self, value: u64, time: UnixMicros) -> Receipt {
        append_to(&self.topic, value, time)
    }

    /// Stores each value at that many seconds, by both clocks.
    async fn store(&self, values: std::ops::Range<u64>) {
        for value in values {
            self.uptime.fetch_max(value as i64 * SECOND, Relaxed);
            self.append(value, value as i64 * SECOND).await;
        }
    }

    async fn subscription(&self, name: &str) -> Result<Arc<Subscription>, Error> {
        let settings = SubscriptionSettings { name: name.into(), ..Default::default() };
        match self.topics.subscription(name) {
            Some(subscription) => Ok(subscription),
            None => self.topics.create_subscription(&self.topic, settings).await,
        }
    }

    async fn consumer(&self, name: &str, max_messages: usize) -> Consumer {
        let terms = Terms { max_messages, max_bytes: usize::MAX, lease: Some(LEASE) };
        Consumer::new(self.subscription(name).await.unwrap(), terms)
    }

    /// Reads and acknowledges all that is ready.
    async fn drain(&self, name: &str) -> Vec<u64> {
        let consumer = self.consumer(name, usize::MAX).await;
        let deliveries = consumer.take().await.unwrap();
        consumer.subscription.acknowledge(&ids(&deliveries));
        values(&deliveries)
    }
}

async fn topic_or_new(topics: &Topics, name: &str) -> Result<Arc<Topic>, Error> {
    match topics.topic(name) {
        Some(topic) => Ok(topic),
        None => topics.create_topic(TopicSettings { name: name.into(), ..Default::default() }).await,
    }
}

fn append_to(topic: &Topic, value: u64, time: UnixMicros) -> Receipt {
    let shared = Attributes::new(&[(Attribute::DeviceId, "pump")]);
    let payload = format!("{value:0200}");
    topic.append(&shared, &[(Attribute::SubFolder, "a/b")], payload.as_bytes(), time).unwrap()
}

fn segment_files(disk: &SimulatedDisk) -> Vec<String> {
    disk.list().unwrap().into_iter().filter(|name| name.ends_with(".log")).collect()
}

fn contents(disk: &SimulatedDisk, name: &str) -> Vec<u8> {
    crate::disk::read_if_present(disk, name).unwrap().unwrap()
}

fn values(deliveries: &[Delivery]) -> Vec<u64> {
    deliveries
        .iter()
        .map(|delivery| str::from_utf8(&delivery.message.payload).unwrap().parse().unwrap())
        .collect()
}

fn ids(deliveries: &[Delivery]) -> Vec<AckId> {
    deliveries.iter().map(|delivery| delivery.ack_id).collect()
}

fn list(values: std::ops::Range<u64>) -> Vec<u64> {
    values.collect()
}
