//! Every topic and subscription, by name.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::log::Log;
use crate::subscription::SubscriptionFile;
use crate::topic::{self, TopicFile};
use crate::{
    Budget, Disk, Error, Subscription, SubscriptionSettings, Topic, TopicSettings, UnixMicros, blocking,
    document, random_id, segment,
};

/// The embedded store. A call that creates or deletes must be run to its end.
pub struct Topics {
    pub(crate) disk: Arc<dyn Disk>,
    budget: Arc<Budget>,
    topics: RwLock<BTreeMap<String, Arc<Topic>>>,
    subscriptions: RwLock<BTreeMap<String, Arc<Subscription>>>,
    /// Held while creating or deleting anything, segments included.
    pub(crate) changing: tokio::sync::Mutex<()>,
}

impl Topics {
    pub async fn open(disk: Arc<dyn Disk>, budget: Arc<Budget>, now: UnixMicros) -> Result<Self, Error> {
        let (topics, subscriptions, changing) = Default::default();
        let store = Self { disk, budget, topics, subscriptions, changing };
        blocking(move || store.recover(now).map(|()| store)).await
    }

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

    pub async fn create_topic(&self, settings: TopicSettings) -> Result<Arc<Topic>, Error> {
        let _changing = self.changing.lock().await;
        if self.topic(&settings.name).is_some() {
            return Err(Error::Exists);
        }
        let (disk, budget) = (self.disk.clone(), self.budget.clone());
        let topic = blocking(move || {
            let id = unused_id(&*disk, topic::file_name)?;
            let stored = TopicFile { settings, deleted: false };
            document::save(&*disk, &topic::file_name(id), &stored)?;
            let log = Log::open(disk, budget, (id, &stored.settings.name), &[], 1, 0)?;
            Ok(Arc::new(Topic { settings: stored.settings, log }))
        });
        let topic = topic.await?;
        self.topics.write().insert(topic.settings.name.clone(), topic.clone());
        Ok(topic)
    }

    /// Its subscriptions stay, and can still read what they have not acknowledged.
    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        let topic = self.topic(name).ok_or(Error::Gone)?;
        let (disk, id, settings) = (self.disk.clone(), topic.log.id, topic.settings.clone());
        blocking(move || {
            document::save(&*disk, &topic::file_name(id), &TopicFile { settings, deleted: true })
        })
        .await?;
        self.topics.write().remove(name);
        topic.log.close().await;
        self.remove_if_unused(topic).await
    }

    /// A topic's only subscription starts at its oldest message; further ones start at the present.
    pub async fn create_subscription(
        &self,
        topic: &Arc<Topic>,
        settings: SubscriptionSettings,
    ) -> Result<Arc<Subscription>, Error> {
        let _changing = self.changing.lock().await;
        if self.subscription(&settings.name).is_some() {
            return Err(Error::Exists);
        }
        if self.is_deleted(topic) {
            return Err(Error::Gone);
        }
        let next =
            if self.subscriptions_of(topic).is_empty() { topic.log.first() } else { topic.log.synced() };
        let (name, disk, topic) = (settings.name.clone(), self.disk.clone(), topic.clone());
        let subscription = blocking(move || {
            let file_name = |id: u32| format!("{:08x}-{id:08x}.sub", topic.log.id);
            let file_name = file_name(unused_id(&*disk, file_name)?);
            let stored =
                SubscriptionFile { settings, epoch: random_id()?, gaps: Vec::new(), next, expired: 0 };
            document::save(&*disk, &file_name, &stored)?;
            Ok(Subscription::new(topic, Some((disk, file_name)), stored))
        });
        let subscription = subscription.await?;
        self.subscriptions.write().insert(name, subscription.clone());
        Ok(subscription)
    }

    pub async fn delete_subscription(&self, name: &str) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        let subscription = self.subscription(name).ok_or(Error::Gone)?;
        subscription.delete().await?;
        self.subscriptions.write().remove(name);
        self.remove_if_unused(subscription.topic.clone()).await
    }

    /// Writes down the acknowledgements that nobody waited for.
    pub async fn save_subscriptions(&self) -> Result<(), Error> {
        let mut outcome = Ok(());
        for subscription in self.subscriptions("") {
            outcome = outcome.and(subscription.save().await);
        }
        outcome
    }

    /// Refuses further messages, and returns once everything is on disk.
    pub async fn close(&self) -> Result<(), Error> {
        for topic in self.topics("") {
            topic.log.close().await;
        }
        self.save_subscriptions().await
    }

    async fn remove_if_unused(&self, topic: Arc<Topic>) -> Result<(), Error> {
        if !self.is_deleted(&topic) || !self.subscriptions_of(&topic).is_empty() {
            return Ok(());
        }
        let disk = self.disk.clone();
        blocking(move || remove_topic_files(&*disk, topic.log.id)).await
    }

    fn recover(&self, now: UnixMicros) -> Result<(), Error> {
        // A process that was killed may have left names that a power cut would still undo.
        self.disk.sync_names()?;
        let mut names = self.disk.list()?;
        names.sort_unstable();
        for name in names.iter().filter(|name| name.ends_with(document::UNFINISHED)) {
            self.disk.remove(name)?;
        }
        for id in names.iter().filter_map(|name| u32::from_str_radix(name.strip_suffix(".topic")?, 16).ok()) {
            let TopicFile { settings, deleted } = document::load(&*self.disk, &topic::file_name(id))?;
            let prefix = format!("{id:08x}-");
            let own = &names[names.partition_point(|name| *name < prefix)..];
            let own = &own[..own.partition_point(|name| name.starts_with(&prefix))];
            let mut subscriptions = Vec::new();
            for name in own.iter().filter(|name| name.ends_with(".sub")) {
                subscriptions.push((name, document::load::<SubscriptionFile>(&*self.disk, name)?));
            }
            if deleted && subscriptions.is_empty() {
                remove_topic_files(&*self.disk, id)?;
                continue;
            }
            let segments: Vec<u64> =
                own.iter().filter_map(|name| Some(segment::parse_file_name(name)?.1)).collect();
            let least_next = subscriptions.iter().map(|(_, stored)| stored.next).max().unwrap_or(1);
            let log = Log::open(
                self.disk.clone(),
                self.budget.clone(),
                (id, &settings.name),
                &segments,
                least_next,
                now,
            )?;
            let topic = Arc::new(Topic { settings, log });
            for (file_name, stored) in subscriptions {
                let (name, file) =
                    (stored.settings.name.clone(), Some((self.disk.clone(), file_name.clone())));
                self.subscriptions.write().insert(name, Subscription::new(topic.clone(), file, stored));
            }
            if deleted {
                drop(topic.log.close());
            } else {
                self.topics.write().insert(topic.settings.name.clone(), topic);
            }
        }
        Ok(())
    }
}

fn starting_with<T: Clone>(map: &BTreeMap<String, T>, prefix: &str) -> Vec<T> {
    let from_prefix = map.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    from_prefix.take_while(|(name, _)| name.starts_with(prefix)).map(|(_, value)| value.clone()).collect()
}

fn unused_id(disk: &dyn Disk, file_name: impl Fn(u32) -> String) -> Result<u32, Error> {
    loop {
        // An odd id starts with a byte that is not zero, so a scan skips zeros in one step.
        let id = random_id()? | 1;
        if disk.open(&file_name(id)).is_err() {
            return Ok(id);
        }
    }
}

/// The topic's own file goes last, so that an interrupted removal is finished at the next start.
fn remove_topic_files(disk: &dyn Disk, id: u32) -> Result<(), Error> {
    for name in disk.list()? {
        if segment::parse_file_name(&name).is_some_and(|(topic, _)| topic == id) {
            disk.remove(&name)?;
        }
    }
    disk.sync_names()?;
    Ok(disk.remove(&topic::file_name(id))?)
}
