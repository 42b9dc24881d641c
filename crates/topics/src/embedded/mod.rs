//! Topics and subscriptions in files of our own. docs/storage.md describes them.

mod commit;
pub(crate) mod cursor;
pub(crate) mod inspect;
pub(crate) mod journal;
pub(crate) mod log;
mod manifest;
pub(crate) mod manifest_file;
pub(crate) mod reader;
pub(crate) mod retention;
mod running;
pub(crate) mod segment;
pub(crate) mod spare;

use std::sync::Arc;

use self::commit::{Committer, Writer};
use self::cursor::Cursor;
use self::inspect::Inspection;
use self::log::Log;
use self::manifest::{Change, Progress, StoredSubscription, StoredTopic};
use self::retention::Trim;
use self::running::RunningTime;
use crate::catalogue::Names;
use crate::{
    Budget, Disk, Error, Subscription, SubscriptionSettings, Topic, TopicSettings, Uptime, blocking,
    random_id,
};

pub(crate) struct Store {
    disk: Arc<dyn Disk>,
    budget: Arc<Budget>,
    committer: Arc<Committer>,
    running: RunningTime,
    names: Arc<Names>,
}

impl Store {
    /// Makes good what the last stop left undone, and adds all that the folder holds to `names`. Blocks.
    pub(crate) fn open(
        inspection: Inspection,
        budget: Arc<Budget>,
        uptime: Uptime,
        names: Arc<Names>,
    ) -> Result<Self, Error> {
        let disk = inspection.disk();
        let manifest = inspection.recover()?;
        let running = RunningTime::resume(manifest.running, uptime);
        let topics = manifest.topics.clone();
        let committer = Committer::start(Writer::new(disk.clone(), manifest, running.clone())?);
        let store = Self { disk, budget, committer, running, names: names.clone() };
        for (id, stored) in topics {
            let log = store.open_log(id, &stored)?;
            let topic = Topic::on_log(stored.settings, log.clone());
            for (id, subscription) in stored.subscriptions {
                let cursor = Cursor::durable(log.clone(), store.committer.clone(), id, subscription);
                names.add_subscription(Subscription::on_log(topic.clone(), cursor));
            }
            if stored.deleted {
                drop(topic.batches.close());
            } else {
                names.add_topic(topic);
            }
        }
        Ok(store)
    }

    pub(crate) async fn create_topic(&self, settings: TopicSettings) -> Result<Arc<Topic>, Error> {
        let id = self.unused_id()?;
        let log = self.open_log(id, &StoredTopic::new(settings.clone()))?;
        self.committer.commit(vec![Change::AddTopic { topic: id, settings: settings.clone() }]).await?;
        Ok(Topic::on_log(settings, log))
    }

    pub(crate) async fn mark_deleted(&self, topic: &Topic) -> Result<(), Error> {
        let change =
            Change::SetTopic { topic: topic.batches.id, settings: topic.settings.clone(), deleted: true };
        self.committer.commit(vec![change]).await
    }

    /// The topic must be marked as deleted, so that a start finishes what is cut short here.
    pub(crate) async fn remove_topic(&self, topic: &Topic) -> Result<(), Error> {
        let Some(log) = topic.embedded().cloned() else { return Ok(()) };
        self.trim(vec![Trim { log: log.clone(), below: log.synced() }]).await?;
        let is_waiting_for_disk = log.batches.is_failing();
        let removal = tokio::spawn(remove_files(self.disk.clone(), self.committer.clone(), log));
        if is_waiting_for_disk {
            // Whoever deletes a topic to make room must not wait for room.
            return Ok(());
        }
        removal.await.map_err(std::io::Error::other)?
    }

    pub(crate) async fn create_cursor(
        &self,
        log: Arc<Log>,
        settings: SubscriptionSettings,
        starts_at_oldest: bool,
    ) -> Result<Arc<Cursor>, Error> {
        let id = self.unused_id()?;
        let next = if starts_at_oldest { log.first() } else { log.synced() };
        let progress = Progress { epoch: random_id()?, next, ..Progress::default() };
        let subscription = StoredSubscription { settings, progress };
        let change = Change::PutSubscription { topic: log.id, id, subscription: subscription.clone() };
        self.committer.commit(vec![change]).await?;
        Ok(Cursor::durable(log, self.committer.clone(), id, subscription))
    }

    pub(crate) fn set_note(&self, name: &str, value: u64) {
        self.committer.set_note(name, value);
    }

    /// Returns once all that was queued before the call is on disk.
    pub(crate) async fn flush(&self) -> Result<(), Error> {
        self.committer.commit(Vec::new()).await
    }

    pub(crate) async fn close(&self) -> Result<(), Error> {
        self.flush().await?;
        self.committer.with_writer(Writer::close).await
    }

    fn open_log(&self, id: u32, stored: &StoredTopic) -> Result<Arc<Log>, Error> {
        Log::new(id, stored, self.disk.clone(), self.budget.clone(), self.committer.clone())
    }

    /// An id for a topic or a subscription that none has.
    fn unused_id(&self) -> Result<u32, Error> {
        let topics = self.names.topics.read();
        let subscriptions = self.names.subscriptions.read();
        loop {
            // An odd id starts with a byte that is not zero, so a scan skips zeros in one step.
            let id = random_id()? | 1;
            let is_a_topics = topics.values().any(|topic| topic.batches.id == id);
            let mut cursors = subscriptions.values().filter_map(|subscription| subscription.embedded());
            if !is_a_topics && !cursors.any(|cursor| cursor.log.id == id || cursor.id() == Some(id)) {
                return Ok(id);
            }
        }
    }
}

/// Waits for the topic's last batch, and then removes every trace of it.
async fn remove_files(disk: Arc<dyn Disk>, committer: Arc<Committer>, log: Arc<Log>) -> Result<(), Error> {
    log.batches.close().await;
    let topic = log.id;
    blocking(move || {
        for name in disk.list()?.iter().filter(|name| name.starts_with(&format!("{topic:08x}-"))) {
            disk.remove(name)?;
        }
        // Otherwise a power cut could bring back a segment that belongs to no topic.
        Ok(disk.sync_names()?)
    })
    .await?;
    committer.commit(vec![Change::RemoveTopic { topic }]).await
}
