//! Every topic and subscription, by name.

use std::collections::BTreeMap;
use std::ops::{Bound, Deref};
use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::RwLock;

use crate::topic::Home;
use crate::{
    Budget, Engines, Error, Inspection, Retention, Subscription, SubscriptionSettings, Topic, TopicSettings,
    Upkeep, Uptime, blocking, embedded, jetstream,
};

/// A call that creates or deletes must be run to its end. In a cluster, only one node at a time
/// may make one, and must have called [`reload`](Self::reload) first.
pub struct Topics {
    names: Arc<Names>,
    backend: Backend,
    /// Held while creating or deleting anything, segments included.
    changing: tokio::sync::Mutex<()>,
}

enum Backend {
    Embedded(embedded::Store),
    JetStream(Box<jetstream::Store>),
}

#[derive(Default)]
pub struct Names {
    pub(crate) topics: RwLock<BTreeMap<String, Arc<Topic>>>,
    pub(crate) subscriptions: RwLock<BTreeMap<String, Arc<Subscription>>>,
}

impl Names {
    pub fn topic(&self, name: &str) -> Option<Arc<Topic>> {
        self.topics.read().get(name).cloned()
    }

    pub fn subscription(&self, name: &str) -> Option<Arc<Subscription>> {
        self.subscriptions.read().get(name).cloned()
    }

    /// Those whose names start with `prefix`, in order.
    pub fn topics(&self, prefix: &str) -> Vec<Arc<Topic>> {
        starting_with(&self.topics.read(), prefix)
    }

    pub fn subscriptions(&self, prefix: &str) -> Vec<Arc<Subscription>> {
        starting_with(&self.subscriptions.read(), prefix)
    }

    pub fn subscriptions_of(&self, topic: &Arc<Topic>) -> Vec<Arc<Subscription>> {
        self.subscriptions.read().values().filter(|other| Arc::ptr_eq(&other.topic, topic)).cloned().collect()
    }

    /// A deleted topic lives on under its subscriptions, without its name.
    pub fn is_deleted(&self, topic: &Arc<Topic>) -> bool {
        self.topic(&topic.settings.name).is_none_or(|named| !Arc::ptr_eq(&named, topic))
    }

    pub(crate) fn add_topic(&self, topic: Arc<Topic>) {
        self.topics.write().insert(topic.settings.name.clone(), topic);
    }

    pub(crate) fn add_subscription(&self, subscription: Arc<Subscription>) {
        self.subscriptions.write().insert(subscription.settings().name.clone(), subscription);
    }
}

impl Deref for Topics {
    type Target = Names;

    fn deref(&self) -> &Names {
        &self.names
    }
}

impl Topics {
    /// On the embedded log. It refuses a folder in which the inspection found a loss.
    pub async fn open(inspection: Inspection, budget: Arc<Budget>, uptime: Uptime) -> Result<Self, Error> {
        blocking(move || {
            let names = Arc::<Names>::default();
            let store = embedded::Store::open(inspection, budget, uptime, names.clone())?;
            Ok(Self { names, backend: Backend::Embedded(store), changing: Default::default() })
        })
        .await
    }

    /// On JetStream. It knows of nothing until [`reload`](Self::reload).
    pub async fn join(engines: Engines, budget: Arc<Budget>, retention: Retention) -> Result<Self, Error> {
        let names = Arc::<Names>::default();
        let store = jetstream::Store::open(engines, budget, retention, names.clone()).await?;
        Ok(Self { names, backend: Backend::JetStream(Box::new(store)), changing: Default::default() })
    }

    /// Takes in what other nodes have created, changed and deleted.
    pub async fn reload(&self) -> Result<(), Error> {
        let Backend::JetStream(store) = &self.backend else { return Ok(()) };
        let _changing = self.changing.lock().await;
        store.reload().await
    }

    /// Returns once JetStream has shown that it can store a message.
    pub async fn probe(&self) -> Result<(), Error> {
        if let Backend::JetStream(store) = &self.backend { store.probe().await } else { Ok(()) }
    }

    pub async fn create_topic(&self, settings: TopicSettings) -> Result<Arc<Topic>, Error> {
        let _changing = self.changing.lock().await;
        if self.topic(&settings.name).is_some() {
            return Err(Error::Exists);
        }
        let topic = match &self.backend {
            Backend::Embedded(store) => store.create_topic(settings).await?,
            Backend::JetStream(store) => store.create_topic(settings).await?,
        };
        self.add_topic(topic.clone());
        Ok(topic)
    }

    /// Its subscriptions stay, and can still read what they have not acknowledged.
    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        let topic = self.topic(name).ok_or(Error::Gone)?;
        match &self.backend {
            Backend::Embedded(store) => store.mark_deleted(&topic).await?,
            Backend::JetStream(store) => store.mark_deleted(&topic).await?,
        }
        self.topics.write().remove(name);
        topic.batches.close_and_flush().await;
        self.remove_if_unused(&topic).await
    }

    /// A topic's first subscription starts at its oldest message, and further ones at the present.
    /// MQTT sessions do not count against a subscription that is none.
    pub async fn create_subscription(
        &self,
        topic: &Arc<Topic>,
        settings: SubscriptionSettings,
    ) -> Result<Arc<Subscription>, Error> {
        let _changing = self.changing.lock().await;
        if self.subscription(&settings.name).is_some() {
            return Err(Error::Exists);
        }
        let is_session = settings.mqtt_filters.is_some();
        let comes_before = |other: &Arc<Subscription>| is_session || other.settings().mqtt_filters.is_none();
        let is_first = !self.subscriptions_of(topic).iter().any(comes_before);
        let subscription = match (&self.backend, &topic.home) {
            (Backend::Embedded(store), Home::Log(log)) if !self.is_deleted(topic) => Subscription::on_log(
                topic.clone(),
                store.create_cursor(log.clone(), settings, is_first).await?,
            ),
            (Backend::JetStream(store), Home::Stream(stream)) if !self.is_deleted(topic) => {
                store.fit_retention(topic, settings.retention).await?;
                let cursor = jetstream::Cursor::create(stream.clone(), settings, is_first).await?;
                Subscription::on_stream(topic.clone(), cursor)
            }
            _ => return Err(Error::Gone),
        };
        self.add_subscription(subscription.clone());
        Ok(subscription)
    }

    pub async fn delete_subscription(&self, name: &str) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        let subscription = self.subscription(name).ok_or(Error::Gone)?;
        subscription.delete().await?;
        self.subscriptions.write().remove(name);
        if let Backend::JetStream(store) = &self.backend {
            store.fit_retention(&subscription.topic, None).await?;
        }
        self.remove_if_unused(&subscription.topic).await
    }

    /// Writes down the acknowledgements that nobody waited for.
    pub async fn save_subscriptions(&self) -> Result<(), Error> {
        let subscriptions = self.subscriptions("");
        let outcomes = join_all(subscriptions.iter().map(|subscription| subscription.save())).await;
        outcomes.into_iter().collect()
    }

    /// One round of upkeep. `caps` limits the bytes stored under each prefix of topic names.
    pub async fn tidy(&self, retention: Retention, caps: Vec<(String, u64)>) -> Result<Upkeep, Error> {
        match &self.backend {
            Backend::Embedded(store) => {
                let _changing = self.changing.lock().await;
                store.tidy(embedded::retention::holdings(self), retention, caps).await
            }
            Backend::JetStream(store) => Ok(store.tidy(caps).await),
        }
    }

    /// Keeps a number beside the embedded log, where [`Inspection::note`] finds it at the next start.
    /// It is written with the next sync.
    pub fn set_note(&self, name: &str, value: u64) {
        if let Backend::Embedded(store) = &self.backend {
            store.set_note(name, value);
        }
    }

    /// Returns once the notes that were set before the call are on disk.
    pub async fn save_notes(&self) -> Result<(), Error> {
        if let Backend::Embedded(store) = &self.backend { store.flush().await } else { Ok(()) }
    }

    /// Frees the indexes that no reader has used since the last call.
    pub fn drop_idle_indexes(&self) {
        self.topics("").iter().filter_map(|topic| topic.embedded()).for_each(|log| log.drop_idle_indexes());
    }

    /// Refuses further messages, and returns once each topic has stored those that it has, or fails to.
    pub async fn close(&self) -> Result<(), Error> {
        for topic in self.topics("") {
            topic.batches.close_and_flush().await;
        }
        self.save_subscriptions().await
    }

    /// Marks the embedded log as stopped cleanly. Nothing can be stored after this.
    pub async fn close_files(&self) -> Result<(), Error> {
        if let Backend::Embedded(store) = &self.backend { store.close().await } else { Ok(()) }
    }

    async fn remove_if_unused(&self, topic: &Arc<Topic>) -> Result<(), Error> {
        match &self.backend {
            _ if !self.is_deleted(topic) || !self.subscriptions_of(topic).is_empty() => Ok(()),
            Backend::Embedded(store) => store.remove_topic(topic).await,
            Backend::JetStream(store) => store.remove_topic(topic).await,
        }
    }
}

fn starting_with<T: Clone>(map: &BTreeMap<String, T>, prefix: &str) -> Vec<T> {
    let from_prefix = map.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    from_prefix.take_while(|(name, _)| name.starts_with(prefix)).map(|(_, value)| value.clone()).collect()
}
