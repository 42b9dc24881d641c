//! Topics and subscriptions on NATS JetStream: a stream for each topic, and a consumer for each
//! subscription. Their settings are in the registry's database.

mod cursor;
mod document;
mod engines;
mod leases;
mod moving;
mod reader;
mod stream;
mod upkeep;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt as _;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::cursor::Cursor;
use self::cursor::CursorDocument;
use self::document::TopicDocument;
pub use self::engines::Engines;
use self::engines::unreachable;
use self::leases::Verdict;
pub(crate) use self::reader::Reader;
use self::stream::Publisher;
pub(crate) use self::stream::Stream;
use crate::batches::Batches;
use crate::catalogue::Names;
use crate::topic::Home;
use crate::{
    Budget, Error, Retention, Subscription, Topic, TopicSettings, random_id, random_id_offset, versioned,
};

/// The id of the stream that takes nothing but probes. A topic's id is odd.
const PROBES: u32 = 0;
const PROBES_KEPT: Duration = Duration::from_secs(120);

pub(crate) struct Store {
    engines: Engines,
    budget: Arc<Budget>,
    retention: Retention,
    names: Arc<Names>,
    probes: Arc<Stream>,
    survey: tokio::sync::Mutex<upkeep::Survey>,
    _hearing: AbortOnDropHandle<()>,
}

impl Store {
    pub(crate) async fn open(
        engines: Engines,
        budget: Arc<Budget>,
        retention: Retention,
        names: Arc<Names>,
    ) -> Result<Self, Error> {
        let probes = Stream::new(&engines, PROBES, 0);
        if probes.state().await.is_err() {
            probes.create(Some(PROBES_KEPT)).await?;
        }
        let notices =
            engines.nats.subscribe(format!("{}.verdicts", engines.name)).await.map_err(unreachable)?;
        let _hearing = AbortOnDropHandle::new(tokio::spawn(hear_verdicts(notices, names.clone())));
        Ok(Self { engines, budget, retention, names, probes, survey: Default::default(), _hearing })
    }

    pub(crate) async fn probe(&self) -> Result<(), Error> {
        let outcome = Publisher::new(self.probes.clone()).publish(vec!["probe".into()]).await;
        if outcome.is_err() && matches!(self.probes.state().await, Err(Error::Gone)) {
            self.probes.create(Some(PROBES_KEPT)).await?;
        }
        outcome
    }

    pub(crate) async fn create_topic(&self, settings: TopicSettings) -> Result<Arc<Topic>, Error> {
        let stored = TopicDocument { settings, id: random_id()? | 1, base: 0 };
        let (stream, text) = (Stream::new(&self.engines, stored.id, 0), versioned::write(&stored)?);
        stream.create(age(&stored.settings, self.retention, [])).await?;
        if self.engines.store.add_document(&document::topic_name(&stored.settings.name), &text).await? != text
        {
            stream.delete().await?;
            return Err(Error::Exists);
        }
        self.open_topic(stored)
    }

    pub(crate) async fn mark_deleted(&self, topic: &Topic) -> Result<(), Error> {
        let (name, new_name) =
            (document::topic_name(&topic.settings.name), document::deleted_name(topic.batches.id));
        Ok(self.engines.store.rename_document(&name, &new_name).await?)
    }

    pub(crate) async fn remove_topic(&self, topic: &Topic) -> Result<(), Error> {
        self.engines.store.delete_document(&document::deleted_name(topic.batches.id)).await?;
        Stream::new(&self.engines, topic.batches.id, 0).delete().await
    }

    /// Has the stream keep messages for as long as the topic, any subscription of it, or `also` asks.
    pub(crate) async fn fit_retention(
        &self,
        topic: &Arc<Topic>,
        also: Option<Duration>,
    ) -> Result<(), Error> {
        match topic.jetstream().zip(self.age_of(topic, also)) {
            Some((stream, age)) => stream.set_age(age).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn reload(&self) -> Result<(), Error> {
        let (old_topics, old_subscriptions) = (self.names.topics(""), self.names.subscriptions(""));
        let all_old = old_topics.iter().chain(old_subscriptions.iter().map(|it| &it.topic));
        let mut gone: HashMap<_, _> = all_old.map(|topic| (topic.batches.id, topic.clone())).collect();

        let (mut by_id, mut topics, mut cursors) = (HashMap::new(), BTreeMap::new(), Vec::new());
        for (name, text) in self.engines.store.documents(document::PREFIX).await? {
            if name.starts_with(&cursor::document_name("")) {
                cursors.push(versioned::read::<CursorDocument>(&name, text.as_bytes())?);
                continue;
            }
            let stored: TopicDocument = versioned::read(&name, text.as_bytes())?;
            let (id, is_deleted) = (stored.id, name == document::deleted_name(stored.id));
            let topic = gone.remove(&id).map_or_else(|| self.open_topic(stored), Ok)?;
            if is_deleted {
                drop(topic.batches.close());
            } else {
                topics.insert(topic.settings.name.clone(), topic.clone());
            }
            by_id.insert(id, topic);
        }

        let mut subscriptions = BTreeMap::new();
        for stored in cursors {
            let (name, Some(topic)) = (stored.settings.name.clone(), by_id.get(&stored.topic)) else {
                continue;
            };
            let old = self.names.subscription(&name).filter(|old| Arc::ptr_eq(&old.topic, topic));
            let subscription = match (old, topic.jetstream()) {
                (Some(old), _) => {
                    old.jetstream()
                        .into_iter()
                        .zip([stored])
                        .for_each(|(cursor, stored)| cursor.adopt(stored));
                    old
                }
                (None, Some(stream)) => {
                    let cursor = Cursor::new(stream.clone(), Some(stored.settings), stored.epoch);
                    Subscription::on_stream(topic.clone(), cursor)
                }
                (None, None) => continue,
            };
            subscriptions.insert(name, subscription);
        }

        let is_gone = |old: &&Arc<Subscription>| {
            subscriptions.get(&old.settings().name).is_none_or(|new| !Arc::ptr_eq(new, old))
        };
        old_subscriptions
            .iter()
            .filter(is_gone)
            .filter_map(|it| it.jetstream())
            .for_each(|it| it.mark_deleted());
        for topic in gone.values() {
            topic.jetstream().inspect(|stream| stream.is_removed.store(true, Relaxed));
            drop(topic.batches.close());
        }
        *self.names.topics.write() = topics;
        *self.names.subscriptions.write() = subscriptions;
        Ok(())
    }

    fn open_topic(&self, TopicDocument { settings, id, base }: TopicDocument) -> Result<Arc<Topic>, Error> {
        let stream = Stream::new(&self.engines, id, base);
        // A topic has one batch scheduled at a time, so the channel holds at most one.
        let (sender, scheduled) = tokio::sync::mpsc::unbounded_channel();
        let schedule = Box::new(move |batches: &Arc<Batches>| drop(sender.send(batches.clone())));
        let batches = Batches::new(id, &settings.name, self.budget.clone(), 1, random_id_offset()?, schedule);
        tokio::spawn(Publisher::new(stream.clone()).store_batches(scheduled));
        Ok(Arc::new(Topic { settings, batches, home: Home::Stream(stream) }))
    }

    fn age_of(&self, topic: &Arc<Topic>, also: Option<Duration>) -> Option<Duration> {
        let asked = self.names.subscriptions_of(topic).into_iter().map(|it| it.settings().retention);
        age(&topic.settings, self.retention, asked.chain([also]))
    }
}

/// The longest that anyone asks for. `None` for a topic whose messages go once they are read.
fn age(
    topic: &TopicSettings,
    default: Retention,
    asked: impl IntoIterator<Item = Option<Duration>>,
) -> Option<Duration> {
    let own = topic.retention.unwrap_or(default.unread);
    (!topic.internal).then(|| asked.into_iter().flatten().fold(own, Duration::max))
}

/// A consumer here may be acknowledged through another node, and then has room for more.
async fn hear_verdicts(mut notices: async_nats::Subscriber, names: Arc<Names>) {
    while let Some(notice) = notices.next().await {
        let verdicts: Vec<Verdict> = serde_json::from_slice(&notice.payload).unwrap_or_default();
        let is_meant = |cursor: &&Arc<Cursor>| {
            verdicts.first().is_some_and(|(id, _)| id.epoch == cursor.state.lock().epoch)
        };
        for cursor in names.subscriptions.read().values().filter_map(|it| it.jetstream()).filter(is_meant) {
            cursor.judge(verdicts.iter().copied(), true);
        }
    }
}
