//! A subscription as a JetStream consumer. JetStream knows what is unacknowledged.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::leases::{ENGINE_LEASE, Leases};
use super::{Stream, document};
use crate::subscription::MAX_LEASES;
use crate::{Backlog, Error, SubscriptionSettings, UnixMicros, random_id, versioned};

/// JetStream drops a watcher that asks for nothing for this long. It is made again when it does.
const WATCHER_IDLE: Duration = Duration::from_secs(30);

pub(crate) struct Cursor {
    pub(super) stream: Arc<Stream>,
    /// A watcher is stored nowhere, and tells JetStream nothing of what it has read.
    pub(super) is_durable: bool,
    pub(super) state: Mutex<State>,
    pub(super) changed: Notify,
    pub(super) has_verdicts: Arc<Notify>,
    /// Held while telling JetStream, so that whoever gets it next knows that all before was told.
    pub(super) telling: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(super) struct State {
    settings: Arc<SubscriptionSettings>,
    is_unsaved: bool,
    /// Names the consumer. A seek makes a new one.
    pub(super) epoch: u32,
    pub(super) leases: Leases,
    /// A watcher's last message, and JetStream's number for that delivery.
    pub(super) last_read: (u64, u64),
    /// Where its oldest unacknowledged message was when upkeep last looked.
    oldest_seen: Option<u64>,
    expired: u64,
    pub(super) deleted: bool,
}

/// What the registry holds of a subscription.
#[derive(Serialize, Deserialize)]
pub(super) struct CursorDocument {
    pub(super) settings: SubscriptionSettings,
    pub(super) topic: u32,
    pub(super) epoch: u32,
}

#[derive(Deserialize)]
struct ConsumerInfo {
    config: Start,
    delivered: Place,
    ack_floor: Place,
    num_ack_pending: u64,
    num_pending: u64,
}

#[derive(Deserialize)]
struct Place {
    stream_seq: u64,
}

#[derive(Deserialize)]
struct Start {
    #[serde(default)]
    opt_start_seq: u64,
}

impl ConsumerInfo {
    fn oldest(&self) -> u64 {
        let done = if self.num_ack_pending == 0 { &self.delivered } else { &self.ack_floor };
        // Until its first acknowledgement, the floor is zero wherever the consumer started.
        (done.stream_seq + 1).max(self.config.opt_start_seq)
    }
}

pub(super) fn document_name(subscription: &str) -> String {
    format!("{}subscription/{subscription}", document::PREFIX)
}

impl Stream {
    /// What names a consumer in JetStream's subjects.
    pub(super) fn consumer(&self, epoch: u32) -> String {
        format!("{}.{epoch:08x}", self.name)
    }

    /// With no `start`, it begins at the oldest message.
    pub(super) async fn add_consumer(
        &self,
        epoch: u32,
        start: Option<u64>,
        is_durable: bool,
    ) -> Result<(), Error> {
        let mut config = match is_durable {
            true => json!({
                "ack_policy": "explicit",
                "ack_wait": ENGINE_LEASE.as_nanos() as u64,
                "max_ack_pending": MAX_LEASES,
                "max_waiting": 4_096,
            }),
            false => json!({
                "ack_policy": "none",
                "inactive_threshold": WATCHER_IDLE.as_nanos() as u64,
                "num_replicas": 1,
                "mem_storage": true,
            }),
        };
        config["durable_name"] = format!("{epoch:08x}").into();
        config["deliver_policy"] = start.map_or("all", |_| "by_start_sequence").into();
        config["opt_start_seq"] = start.unwrap_or(0).into();
        let request = json!({ "stream_name": self.name, "config": config });
        self.engines.command(format!("CONSUMER.DURABLE.CREATE.{}", self.consumer(epoch)), request).await
    }

    /// Nothing refers to it any more, so a failure does no harm.
    async fn drop_consumer(&self, epoch: u32) {
        let _ = self.engines.command(format!("CONSUMER.DELETE.{}", self.consumer(epoch)), Value::Null).await;
    }
}

impl Cursor {
    pub(super) fn new(stream: Arc<Stream>, settings: Option<SubscriptionSettings>, epoch: u32) -> Arc<Self> {
        let (is_durable, (changed, has_verdicts, telling)) = (settings.is_some(), Default::default());
        let state =
            State { settings: Arc::new(settings.unwrap_or_default()), epoch, ..State::default() }.into();
        let cursor = Arc::new(Self { stream, is_durable, state, changed, has_verdicts, telling });
        if is_durable {
            tokio::spawn(Self::keep_telling(Arc::downgrade(&cursor), cursor.has_verdicts.clone()));
        }
        cursor
    }

    pub(crate) async fn create(
        stream: Arc<Stream>,
        settings: SubscriptionSettings,
        starts_at_oldest: bool,
    ) -> Result<Arc<Self>, Error> {
        let start = if starts_at_oldest { None } else { Some(stream.state().await?.last_seq + 1) };
        let (name, epoch) = (document_name(&settings.name), random_id()?);
        stream.add_consumer(epoch, start, true).await?;
        let text = versioned::write(&CursorDocument { settings: settings.clone(), topic: stream.id, epoch })?;
        if stream.engines.store.add_document(&name, &text).await? != text {
            stream.drop_consumer(epoch).await;
            return Err(Error::Exists);
        }
        Ok(Self::new(stream, Some(settings), epoch))
    }

    pub(crate) async fn watching(stream: Arc<Stream>) -> Result<Arc<Self>, Error> {
        let cursor = Self::new(stream, None, 0);
        let last = cursor.stream.state().await?.last_seq;
        cursor.state.lock().last_read.0 = last;
        cursor.watch_anew().await.map(|()| cursor)
    }

    /// Gives a watcher a new consumer, which goes on after the last message that it read.
    pub(super) async fn watch_anew(&self) -> Result<(), Error> {
        if self.stream.is_removed.load(Relaxed) {
            return Err(Error::Gone);
        }
        let (epoch, (last, _)) = (random_id()?, self.state.lock().last_read);
        self.stream.add_consumer(epoch, Some(last + 1), false).await?;
        let state = &mut *self.state.lock();
        (state.epoch, state.last_read.1) = (epoch, 0);
        Ok(())
    }

    pub(crate) fn settings(&self) -> Arc<SubscriptionSettings> {
        self.state.lock().settings.clone()
    }

    pub(crate) fn change_settings(&self, change: impl FnOnce(&mut SubscriptionSettings)) {
        let state = &mut *self.state.lock();
        change(Arc::make_mut(&mut state.settings));
        state.is_unsaved = self.is_durable;
    }

    /// Takes in what the registry holds, but for settings that are on their way there.
    pub(super) fn adopt(&self, CursorDocument { settings, epoch, .. }: CursorDocument) {
        let mut state = self.state.lock();
        if !state.is_unsaved {
            state.settings = Arc::new(settings);
        }
        if std::mem::replace(&mut state.epoch, epoch) != epoch {
            state.leases.clear();
            state.oldest_seen = None;
        }
        drop(state);
        self.changed.notify_waiters();
    }

    pub(crate) async fn seek(&self, time: UnixMicros) -> Result<(), Error> {
        self.restart_at(Some(self.stream.place_at(time).await?)).await
    }

    /// Replaces its consumer with one that starts at `place`, or at the oldest message.
    pub(super) async fn restart_at(&self, place: Option<u64>) -> Result<(), Error> {
        let epoch = random_id()?;
        let old = self.state.lock().epoch;
        self.stream.add_consumer(epoch, place, true).await?;
        let stored = CursorDocument { settings: (*self.settings()).clone(), topic: self.stream.id, epoch };
        if !self.write(&stored, old).await? {
            self.stream.drop_consumer(epoch).await;
            return Err(Error::JetStream("another node has replaced the subscription's consumer".into()));
        }
        self.adopt(stored);
        self.stream.drop_consumer(old).await;
        Ok(())
    }

    pub(crate) async fn save(&self) -> Result<(), Error> {
        self.tell().await?;
        let (settings, epoch) = {
            let state = self.state.lock();
            if !state.is_unsaved {
                return Ok(());
            }
            (state.settings.clone(), state.epoch)
        };
        self.write(&CursorDocument { settings: (*settings).clone(), topic: self.stream.id, epoch }, epoch)
            .await?;
        let state = &mut *self.state.lock();
        state.is_unsaved = state.settings != settings;
        Ok(())
    }

    pub(crate) async fn backlog(&self) -> Result<Backlog, Error> {
        self.tell().await?;
        let (info, seen) = (self.info().await?, self.stream.last_seen());
        let (leased, expired) = (info.num_ack_pending, self.state.lock().expired);
        let messages = info.num_pending + leased;
        let seen = if seen.messages < messages { self.stream.state().await? } else { seen };
        Ok(Backlog { messages, bytes: messages * (seen.bytes / seen.messages.max(1)), leased, expired })
    }

    pub(crate) async fn oldest_time(&self) -> Result<Option<UnixMicros>, Error> {
        let info = self.info().await?;
        if info.num_pending + info.num_ack_pending == 0 {
            return Ok(None);
        }
        self.stream.time_at(info.oldest().max(self.stream.state().await?.first_seq)).await
    }

    /// Given where the stream now starts: how many messages have expired unread since the last call,
    /// and how many are unread.
    pub(super) async fn survey(&self, first: u64) -> Result<(u64, u64), Error> {
        let info = self.info().await?;
        let state = &mut *self.state.lock();
        let before = state.oldest_seen.replace(info.oldest().max(first));
        let expired = before.map_or(0, |oldest| first.saturating_sub(oldest));
        state.expired += expired;
        Ok((expired, info.num_pending + info.num_ack_pending))
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.state.lock().deleted
    }

    pub(crate) async fn delete(&self) -> Result<(), Error> {
        self.stream.engines.store.delete_document(&document_name(&self.settings().name)).await?;
        let epoch = self.state.lock().epoch;
        self.mark_deleted();
        self.stream.drop_consumer(epoch).await;
        Ok(())
    }

    pub(super) fn mark_deleted(&self) {
        let mut state = self.state.lock();
        state.deleted = true;
        state.leases.clear();
        drop(state);
        self.changed.notify_waiters();
    }

    /// Says whether it wrote. It does not if another node has replaced the consumer `over` since.
    async fn write(&self, stored: &CursorDocument, over: u32) -> Result<bool, Error> {
        let store = &self.stream.engines.store;
        let name = document_name(&stored.settings.name);
        let Some(old) = store.document(&name).await? else { return Ok(false) };
        if versioned::read::<CursorDocument>(&name, old.as_bytes())?.epoch != over {
            return Ok(false);
        }
        Ok(store.update_document(&name, Some(&old), &versioned::write(stored)?).await?)
    }

    async fn info(&self) -> Result<ConsumerInfo, Error> {
        let consumer = self.stream.consumer(self.state.lock().epoch);
        self.stream.engines.call(format!("CONSUMER.INFO.{consumer}"), Value::Null).await
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !self.is_durable) {
            let (stream, epoch) = (self.stream.clone(), self.state.get_mut().epoch);
            runtime.spawn(async move { stream.drop_consumer(epoch).await });
        }
    }
}
