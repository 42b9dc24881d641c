//! Topics and subscriptions in files of our own. docs/storage.md describes them.

pub(crate) mod cursor;
mod document;
pub(crate) mod log;
pub(crate) mod reader;
pub(crate) mod retention;
pub(crate) mod segment;
mod writer;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::cursor::{Cursor, SubscriptionFile};
use self::log::Log;
use crate::catalogue::Names;
use crate::{
    Budget, Disk, Error, Subscription, SubscriptionSettings, Topic, TopicSettings, UnixMicros, blocking,
    random_id,
};

pub(crate) struct Store {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) budget: Arc<Budget>,
}

/// What a topic's file holds.
#[derive(Serialize, Deserialize)]
struct TopicFile {
    settings: TopicSettings,
    /// A deleted topic stays for as long as its subscriptions do.
    deleted: bool,
}

pub(crate) fn topic_file_name(topic: u32) -> String {
    format!("{topic:08x}.topic")
}

impl Store {
    pub(crate) async fn create_topic(&self, settings: TopicSettings) -> Result<Arc<Topic>, Error> {
        let (disk, budget) = (self.disk.clone(), self.budget.clone());
        blocking(move || {
            let id = unused_id(&*disk, topic_file_name)?;
            let stored = TopicFile { settings, deleted: false };
            document::save(&*disk, &topic_file_name(id), &stored)?;
            let log = Log::open(disk, budget, (id, &stored.settings.name), &[], 1, 0)?;
            Ok(Topic::on_log(stored.settings, log))
        })
        .await
    }

    pub(crate) async fn mark_deleted(&self, topic: &Topic) -> Result<(), Error> {
        let (disk, id, settings) = (self.disk.clone(), topic.batches.id, topic.settings.clone());
        blocking(move || document::save(&*disk, &topic_file_name(id), &TopicFile { settings, deleted: true }))
            .await
    }

    pub(crate) async fn remove_topic(&self, topic: &Topic) -> Result<(), Error> {
        let (disk, id) = (self.disk.clone(), topic.batches.id);
        blocking(move || remove_topic_files(&*disk, id)).await
    }

    pub(crate) async fn create_cursor(
        &self,
        log: Arc<Log>,
        settings: SubscriptionSettings,
        starts_at_oldest: bool,
    ) -> Result<Arc<Cursor>, Error> {
        let (disk, next) = (self.disk.clone(), if starts_at_oldest { log.first() } else { log.synced() });
        blocking(move || {
            let file_name = |id: u32| format!("{:08x}-{id:08x}.sub", log.id);
            let file_name = file_name(unused_id(&*disk, file_name)?);
            let stored =
                SubscriptionFile { settings, epoch: random_id()?, gaps: Vec::new(), next, expired: 0 };
            document::save(&*disk, &file_name, &stored)?;
            Ok(Cursor::new(log, Some((disk, file_name)), stored))
        })
        .await
    }

    pub(crate) fn recover(&self, known: &Names, now: UnixMicros) -> Result<(), Error> {
        // A process that was killed may have left names that a power cut would still undo.
        self.disk.sync_names()?;
        let mut names = self.disk.list()?;
        names.sort_unstable();
        for name in names.iter().filter(|name| name.ends_with(document::UNFINISHED)) {
            self.disk.remove(name)?;
        }
        for id in names.iter().filter_map(|name| u32::from_str_radix(name.strip_suffix(".topic")?, 16).ok()) {
            let TopicFile { settings, deleted } = document::load(&*self.disk, &topic_file_name(id))?;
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
            let topic = Topic::on_log(settings, log.clone());
            for (file_name, stored) in subscriptions {
                let cursor = Cursor::new(log.clone(), Some((self.disk.clone(), file_name.clone())), stored);
                known.add_subscription(Subscription::on_log(topic.clone(), cursor));
            }
            if deleted {
                drop(topic.batches.close());
            } else {
                known.add_topic(topic);
            }
        }
        Ok(())
    }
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
    Ok(disk.remove(&topic_file_name(id))?)
}
