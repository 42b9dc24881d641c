mod delivery;
mod durability;
mod power_cuts;
mod retention;

use std::sync::Arc;
use std::time::Duration;

use crate::*;

const SECOND: UnixMicros = 1_000_000;
const LEASE: Duration = Duration::from_secs(10);

/// A store with one topic, `t`.
struct Fixture {
    disk: SimulatedDisk,
    topics: Topics,
    topic: Arc<Topic>,
}

impl Fixture {
    async fn new() -> Self {
        Self::open(SimulatedDisk::default()).await.unwrap()
    }

    async fn open(disk: SimulatedDisk) -> Result<Self, Error> {
        let topics = Topics::open(Arc::new(disk.clone()), Budget::new(1 << 20), 0).await?;
        let topic = match topics.topic("t") {
            Some(topic) => topic,
            None => topics.create_topic(TopicSettings { name: "t".into(), ..Default::default() }).await?,
        };
        Ok(Self { disk, topics, topic })
    }

    async fn after_power_cut(&self) -> Self {
        Self::open(self.disk.after_power_cut(1)).await.unwrap()
    }

    fn append(&self, value: u64, time: UnixMicros) -> Receipt {
        let shared = Attributes::new(&[(Attribute::DeviceId, "pump")]);
        let payload = format!("{value:0200}");
        self.topic.append(&shared, &[(Attribute::SubFolder, "a/b")], payload.as_bytes(), time).unwrap()
    }

    /// Stores each value at that many seconds.
    async fn store(&self, values: std::ops::Range<u64>) {
        for value in values {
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
