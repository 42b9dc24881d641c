//! Which of a topic's messages one reader has yet to acknowledge, and which of those are leased.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rangemap::RangeSet;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::commit::Committer;
use super::log::{Log, Position};
use super::manifest::{Change, Numbers, Progress, StoredSubscription, count_within};
use crate::consumer::Flow;
use crate::subscription::MAX_LEASES;
use crate::{AckId, Backlog, Error, SubscriptionSettings, UnixMicros, blocking, random_id};

pub(crate) struct Cursor {
    pub(crate) log: Arc<Log>,
    /// `None` for one that lives in memory and holds nothing back from deletion.
    durable: Option<Durable>,
    pub(crate) state: Mutex<State>,
    pub(crate) changed: Notify,
    /// Held while reading, so that consumers get messages in order.
    pub(crate) position: tokio::sync::Mutex<Position>,
}

struct Durable {
    committer: Arc<Committer>,
    id: u32,
    /// Held while saving, so that callers who wait share the next save.
    saved: tokio::sync::Mutex<Saved>,
}

/// What is on disk.
struct Saved {
    revision: u64,
    settings: Arc<SubscriptionSettings>,
    /// The last write may or may not have reached the disk.
    is_in_doubt: bool,
}

pub(crate) struct State {
    settings: Arc<SubscriptionSettings>,
    pub(crate) epoch: u32,
    /// The last range is open-ended: it holds the messages that are yet to come.
    pub(crate) unacknowledged: RangeSet<u64>,
    /// What has left `unacknowledged` since the last write began. `None` if the next must write it all.
    newly_acknowledged: Option<RangeSet<u64>>,
    /// Unacknowledged, not leased, and not known to be damaged.
    pub(crate) ready: RangeSet<u64>,
    pub(crate) leases: BTreeMap<u64, Lease>,
    /// No lease ends before this.
    pub(crate) earliest_deadline: Option<Instant>,
    /// No message from this number on has been leased.
    undelivered: u64,
    /// Rises with each batch that is leased, so that a message never has the same ack id twice.
    pub(crate) delivery: u64,
    expired: u64,
    revision: u64,
    pub(crate) deleted: bool,
}

pub(crate) struct Lease {
    pub(crate) deadline: Option<Instant>,
    pub(crate) size: usize,
    pub(crate) holder: Arc<Flow>,
}

impl Cursor {
    pub(crate) fn durable(
        log: Arc<Log>,
        committer: Arc<Committer>,
        id: u32,
        stored: StoredSubscription,
    ) -> Arc<Self> {
        let settings = Arc::new(stored.settings);
        let saved = Saved { revision: 0, settings: settings.clone(), is_in_doubt: false };
        Self::new(log, Some(Durable { committer, id, saved: saved.into() }), settings, stored.progress)
    }

    pub(crate) fn watching(log: Arc<Log>, next: u64) -> Arc<Self> {
        Self::new(log, None, Arc::default(), Progress { next, ..Progress::default() })
    }

    fn new(
        log: Arc<Log>,
        durable: Option<Durable>,
        settings: Arc<SubscriptionSettings>,
        progress: Progress,
    ) -> Arc<Self> {
        let unacknowledged: RangeSet<u64> = progress.unacknowledged().collect();
        let mut state = State {
            settings,
            epoch: progress.epoch,
            ready: unacknowledged.clone(),
            unacknowledged,
            newly_acknowledged: durable.as_ref().map(|_| RangeSet::new()),
            leases: BTreeMap::new(),
            earliest_deadline: None,
            undelivered: progress.undelivered,
            // The offset is random at each start, so this counts from where no earlier start has been.
            delivery: log.batches.id_offset >> 20,
            expired: progress.expired,
            revision: 0,
            deleted: false,
        };
        let past = 0..log.synced();
        log.held().gaps(&past).for_each(|deleted| state.forget(deleted));
        Arc::new(Self {
            log,
            durable,
            state: Mutex::new(state),
            changed: Notify::new(),
            position: Default::default(),
        })
    }

    /// What the manifest knows it by.
    pub(crate) fn id(&self) -> Option<u32> {
        self.durable.as_ref().map(|durable| durable.id)
    }

    pub(crate) fn settings(&self) -> Arc<SubscriptionSettings> {
        self.state.lock().settings.clone()
    }

    pub(crate) fn change_settings(&self, change: impl FnOnce(&mut SubscriptionSettings)) {
        self.change(|state| change(Arc::make_mut(&mut state.settings)));
    }

    pub(crate) fn acknowledge(&self, ids: &[AckId]) {
        let synced = self.log.synced();
        self.change(|state| {
            // An id from before a restart is good, but made-up ones must not shred the ranges.
            let end = synced.min(state.ready.last().map_or(0, |range| range.start) + MAX_LEASES as u64);
            let mut numbers = self.log.numbers_of(ids, state.epoch);
            numbers.retain(|&number| number < end);
            numbers.sort_unstable();
            for run in numbers.chunk_by(|a, b| b - a <= 1) {
                state.forget(run[0]..run[run.len() - 1] + 1);
            }
        });
    }

    pub(crate) fn extend(&self, ids: &[AckId], lease: Duration) {
        let deadline = Instant::now() + lease;
        let mut state = self.state.lock();
        for number in self.log.numbers_of(ids, state.epoch) {
            if let Some(held) = state.leases.get_mut(&number) {
                held.deadline = Some(deadline);
                if lease.is_zero() {
                    state.give_back(number);
                }
            }
        }
        state.note_deadline(Some(deadline).filter(|_| !lease.is_zero()));
        drop(state);
        self.changed.notify_waiters();
    }

    pub(crate) async fn seek(&self, time: UnixMicros) -> Result<(), Error> {
        let log = self.log.clone();
        let wanted = blocking(move || Ok(log.numbers_since(time)?)).await?;
        let epoch = random_id()?;
        self.change(|state| {
            state.forget(0..u64::MAX);
            state.epoch = epoch;
            state.unacknowledged = wanted.clone();
            state.newly_acknowledged = None;
            state.ready = wanted;
        });
        self.write().await
    }

    /// While the disk takes no writes, acknowledgements hold in memory, so that consumers can still drain.
    pub(crate) async fn save(&self) -> Result<(), Error> {
        let outcome = self.write().await;
        if let (Err(Error::Unwritable(_)), Some(durable)) = (&outcome, &self.durable)
            && durable.saved.lock().await.settings == self.settings()
        {
            return Ok(());
        }
        outcome
    }

    /// Returns once every change made before the call is on disk.
    pub(crate) async fn write(&self) -> Result<(), Error> {
        let Some(Durable { committer, id, saved }) = &self.durable else { return Ok(()) };
        let wanted = self.state.lock().revision;
        let mut saved = saved.lock().await;
        let (written, committed) = {
            let mut state = self.state.lock();
            if saved.revision >= wanted || state.deleted {
                return Ok(());
            }
            let is_in_step = !saved.is_in_doubt && Arc::ptr_eq(&saved.settings, &state.settings);
            let change = state.take_change(self.log.id, *id, is_in_step);
            let written =
                Saved { revision: state.revision, settings: state.settings.clone(), is_in_doubt: false };
            (written, committer.commit(vec![change]))
        };
        saved.is_in_doubt = true;
        committed.await?;
        *saved = written;
        Ok(())
    }

    pub(crate) fn backlog(&self) -> Backlog {
        let segments = self.log.segments();
        let state = self.state.lock();
        let mut backlog =
            Backlog { leased: state.leases.len() as u64, expired: state.expired, ..Backlog::default() };
        for segment in &segments {
            let unread = count_within(&state.unacknowledged, &segment.numbers);
            backlog.messages += unread;
            backlog.bytes += segment.size * unread / segment.count().max(1);
        }
        backlog
    }

    pub(crate) async fn oldest_time(&self) -> Result<Option<UnixMicros>, Error> {
        let log = self.log.clone();
        let wanted = self.oldest().max(log.first())..log.synced();
        if wanted.is_empty() {
            return Ok(None);
        }
        blocking(move || {
            Ok(log.read(wanted, Position::default(), 1, 1)?.messages.first().map(|message| message.time))
        })
        .await
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.state.lock().deleted
    }

    /// The lowest unacknowledged number.
    pub(crate) fn oldest(&self) -> u64 {
        self.state.lock().unacknowledged.first().map_or(u64::MAX, |range| range.start)
    }

    /// Drops what is unacknowledged below `end`, and says how many that were.
    pub(crate) fn expire(&self, end: u64) -> u64 {
        let kept = self.log.first().min(end)..end;
        self.change(|state| {
            let count = count_within(&state.unacknowledged, &kept);
            state.expired += count;
            state.forget(0..end);
            count
        })
    }

    pub(crate) async fn delete(&self) -> Result<(), Error> {
        let Some(Durable { committer, id, saved }) = &self.durable else { return Ok(()) };
        let _no_save = saved.lock().await;
        committer.commit(vec![Change::RemoveSubscription { topic: self.log.id, id: *id }]).await?;
        self.change(|state| state.deleted = true);
        Ok(())
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.revision += 1;
        let result = change(&mut state);
        drop(state);
        self.changed.notify_waiters();
        result
    }
}

impl State {
    /// These are acknowledged, or no longer exist.
    pub(crate) fn forget(&mut self, numbers: Range<u64>) {
        if numbers.is_empty() {
            return;
        }
        self.leases
            .extract_if(numbers.clone(), |_, _| true)
            .for_each(|(_, lease)| lease.holder.release(lease.size));
        self.unacknowledged.remove(numbers.clone());
        if let Some(newly_acknowledged) = &mut self.newly_acknowledged {
            newly_acknowledged.insert(numbers.clone());
        }
        self.ready.remove(numbers);
    }

    /// Makes ready again each leased message whose lease has `ended`.
    pub(crate) fn end_leases(&mut self, ended: impl Fn(&Lease) -> bool) {
        let numbers: Vec<u64> =
            self.leases.iter().filter(|(_, lease)| ended(lease)).map(|(&number, _)| number).collect();
        numbers.into_iter().for_each(|number| self.give_back(number));
        self.earliest_deadline = self.leases.values().filter_map(|lease| lease.deadline).min();
    }

    pub(crate) fn note_deadline(&mut self, deadline: Option<Instant>) {
        self.earliest_deadline = self.earliest_deadline.into_iter().chain(deadline).min();
    }

    fn give_back(&mut self, number: u64) {
        if let Some(lease) = self.leases.remove(&number) {
            lease.holder.release(lease.size);
            self.ready.insert(number..number + 1);
        }
    }

    /// Notes that a message is being leased, and says whether it may have been before.
    pub(crate) fn note_delivery(&mut self, number: u64) -> bool {
        if number < self.undelivered {
            return true;
        }
        self.undelivered = number + 1;
        self.revision += 1;
        false
    }

    /// What brings the disk up to date. Unless that `is_in_step` with the last change, this is everything.
    fn take_change(&mut self, topic: u32, id: u32, is_in_step: bool) -> Change {
        let Self { undelivered, expired, .. } = *self;
        if let Some(numbers) = self.newly_acknowledged.replace(RangeSet::new()).filter(|_| is_in_step) {
            return Change::Acknowledge { topic, id, numbers: Numbers(numbers), undelivered, expired };
        }
        let mut gaps = self.unacknowledged.clone();
        let to_come = gaps.last().cloned().unwrap_or(0..u64::MAX);
        gaps.remove(to_come.clone());
        let progress =
            Progress { epoch: self.epoch, gaps: Numbers(gaps), next: to_come.start, undelivered, expired };
        let subscription = StoredSubscription { settings: (*self.settings).clone(), progress };
        Change::PutSubscription { topic, id, subscription }
    }
}
