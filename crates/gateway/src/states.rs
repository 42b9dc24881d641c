//! Device states. One is acknowledged once it is in a log of its own, like telemetry; the copy in
//! the registry is caught up from there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use weirgate_registry::{Counter, Lock, Version};
use weirgate_topics::{
    Attribute, Consumer, Delivery, Subscription, SubscriptionSettings, Terms, Topic, TopicSettings, Topics,
};

use crate::{Gateway, Refusal};

/// No name that the API takes can clash with this.
const NAME: &str = "states";
pub(crate) const STATES_KEPT: u64 = 10;

pub(crate) struct StateLog {
    pub(crate) topic: Arc<Topic>,
    /// Held while copying, so that whoever gets it next finds everything before in the registry.
    copier: tokio::sync::Mutex<Arc<Subscription>>,
    /// On a single node, a state's number in the registry is its number in the log plus this.
    offset: AtomicU64,
}

impl StateLog {
    pub(crate) async fn open(topics: &Topics) -> Result<Self, Refusal> {
        let topic = match topics.topic(NAME) {
            Some(topic) => topic,
            None => {
                topics
                    .create_topic(TopicSettings { name: NAME.into(), internal: true, ..Default::default() })
                    .await?
            }
        };
        let subscription = match topics.subscription(NAME) {
            Some(subscription) => subscription,
            None => {
                topics
                    .create_subscription(
                        &topic,
                        SubscriptionSettings { name: NAME.into(), ..Default::default() },
                    )
                    .await?
            }
        };
        Ok(Self { topic, copier: subscription.into(), offset: 0.into() })
    }
}

impl Gateway {
    /// The registry orders states by number. After a restore or a repair the log can be behind it, and
    /// new states must still come last.
    pub(crate) async fn resume_state_numbers(&self) -> Result<(), Refusal> {
        let offset = self.store.counter(Counter::StateOffset).await?.unwrap_or(0);
        self.states.offset.store(offset, Relaxed);
        let last = self.store.counter(Counter::LastState).await?.unwrap_or(0);
        if last >= offset + self.states.topic.next_number() {
            self.copy_states().await?;
            self.topics.save_subscriptions().await?;
            self.store.set_counter(Counter::StateOffset, last).await?;
            self.states.offset.store(last, Relaxed);
        }
        Ok(())
    }

    /// Returns once the registry has every state that was acknowledged before the call.
    pub(crate) async fn copy_states(&self) -> Result<(), Refusal> {
        let subscription = self.states.copier.lock().await;
        let mut left = subscription.backlog().await?.messages;
        if left == 0 {
            return Ok(());
        }
        // What another node has leased is in the registry once that node lets go of this.
        let alone = self.store.lock(Lock::States).await?;
        let consumer = Consumer::new(
            subscription.clone(),
            Terms { max_messages: 4096, max_bytes: usize::MAX, lease: None },
        );
        let offset = self.states.offset.load(Relaxed);
        while left > 0 {
            let deliveries = consumer.take().await?;
            if deliveries.is_empty() {
                break;
            }
            let as_state = |Delivery { message, .. }: &Delivery| {
                // A stream that is made anew counts from the start, and its times go on rising.
                let number =
                    if self.cluster.is_some() { message.time as u64 } else { offset + message.number };
                let state = Version { number, time: message.time, data: message.payload.clone() };
                Some((message.attribute(Attribute::DeviceNumId)?.parse().ok()?, state))
            };
            self.store
                .add_states(&deliveries.iter().filter_map(as_state).collect::<Vec<_>>(), STATES_KEPT)
                .await?;
            subscription.acknowledge(&deliveries.iter().map(|delivery| delivery.ack_id).collect::<Vec<_>>());
            left = left.saturating_sub(deliveries.len() as u64);
        }
        alone.release().await;
        self.note_revision().await;
        Ok(())
    }
}
