//! Which of a topic's messages one reader has yet to acknowledge, and which of those are leased.

use std::collections::BTreeMap;

use std::ops::Range;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::document;
use super::log::{Log, Position};
use crate::consumer::Flow;
use crate::subscription::MAX_LEASES;
use crate::{AckId, Backlog, Disk, Error, SubscriptionSettings, UnixMicros, blocking, random_id};

pub(crate) struct Cursor {
    pub(crate) log: Arc<Log>,
    /// `None` for one that lives in memory and holds nothing back from deletion.
    pub(crate) file: Option<(Arc<dyn Disk>, String)>,
    pub(crate) state: Mutex<State>,
    pub(crate) changed: Notify,
    /// Held while reading, so that consumers get messages in order.
    pub(crate) position: tokio::sync::Mutex<Position>,
    /// The revision on disk. Held while saving, so that callers who wait share the next save.
    saved: Arc<tokio::sync::Mutex<u64>>,
}

pub(crate) struct State {
    settings: Arc<SubscriptionSettings>,
    pub(crate) epoch: u32,
    /// The last range is open-ended: it holds the messages that are yet to come.
    pub(crate) unacknowledged: RangeSet<u64>,
    /// Unacknowledged and not leased.
    pub(crate) ready: RangeSet<u64>,
    pub(crate) leases: BTreeMap<u64, Lease>,
    /// No lease ends before this.
    pub(crate) earliest_deadline: Option<Instant>,
    /// No message from this number on has been leased.
    pub(crate) undelivered: u64,
    expired: u64,
    revision: u64,
    pub(crate) deleted: bool,
}

pub(crate) struct Lease {
    pub(crate) deadline: Option<Instant>,
    pub(crate) size: usize,
    pub(crate) holder: Arc<Flow>,
}

/// What a subscription's file holds.
#[derive(Serialize, Deserialize)]
pub(crate) struct SubscriptionFile {
    pub(crate) settings: SubscriptionSettings,
    pub(crate) epoch: u32,
    /// Unacknowledged messages below `next`, as half-open ranges.
    pub(crate) gaps: Vec<(u64, u64)>,
    /// Nothing from here on has been acknowledged.
    pub(crate) next: u64,
    pub(crate) expired: u64,
}

impl Cursor {
    pub(crate) fn new(
        log: Arc<Log>,
        file: Option<(Arc<dyn Disk>, String)>,
        stored: SubscriptionFile,
    ) -> Arc<Self> {
        let SubscriptionFile { settings, epoch, gaps, next, expired } = stored;
        let ranges = gaps.into_iter().chain([(next, u64::MAX)]).map(|(start, end)| start..end);
        let unacknowledged: RangeSet<u64> = ranges.filter(|range| !range.is_empty()).collect();
        let state = State {
            settings: Arc::new(settings),
            epoch,
            ready: unacknowledged.clone(),
            unacknowledged,
            leases: BTreeMap::new(),
            earliest_deadline: None,
            undelivered: 0,
            expired,
            revision: 0,
            deleted: false,
        };
        let (changed, position, saved) = Default::default();
        Arc::new(Self { log, file, state: Mutex::new(state), changed, position, saved })
    }

    pub(crate) fn watching(log: Arc<Log>, next: u64) -> Arc<Self> {
        Self::new(
            log,
            None,
            SubscriptionFile { settings: Default::default(), epoch: 0, gaps: vec![], next, expired: 0 },
        )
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
            let mut numbers: Vec<u64> = ids
                .iter()
                .filter(|id| id.epoch == state.epoch && id.number < end)
                .map(|id| id.number)
                .collect();
            numbers.sort_unstable();
            for run in numbers.chunk_by(|a, b| b - a <= 1) {
                state.forget(run[0]..run[run.len() - 1] + 1);
            }
        });
    }

    pub(crate) fn extend(&self, ids: &[AckId], lease: Duration) {
        let deadline = Instant::now() + lease;
        let mut state = self.state.lock();
        for id in ids {
            if id.epoch == state.epoch
                && let Some(held) = state.leases.get_mut(&id.number)
            {
                held.deadline = Some(deadline);
                if lease.is_zero() {
                    state.give_back(id.number);
                }
            }
        }
        state.note_deadline(Some(deadline).filter(|_| !lease.is_zero()));
        drop(state);
        self.changed.notify_waiters();
    }

    pub(crate) async fn seek(&self, time: UnixMicros) -> Result<(), Error> {
        let log = self.log.clone();
        let next = blocking(move || Ok(log.number_at(time)?)).await?;
        let epoch = random_id()?;
        self.change(|state| {
            state.forget(0..u64::MAX);
            state.epoch = epoch;
            state.unacknowledged.insert(next..u64::MAX);
            state.ready.insert(next..u64::MAX);
        });
        self.save().await
    }

    pub(crate) async fn save(&self) -> Result<(), Error> {
        let Some((disk, name)) = self.file.clone() else { return Ok(()) };
        let wanted = self.state.lock().revision;
        let mut saved = self.saved.clone().lock_owned().await;
        let (revision, stored) = {
            let state = self.state.lock();
            if *saved >= wanted || state.deleted {
                return Ok(());
            }
            (state.revision, state.stored())
        };
        // The guard moves along, so a caller that gives up cannot let two saves overlap.
        blocking(move || document::save(&*disk, &name, &stored).map(|()| *saved = revision)).await
    }

    pub(crate) fn backlog(&self) -> Backlog {
        let segments = self.log.segments();
        let state = self.state.lock();
        let mut backlog =
            Backlog { leased: state.leases.len() as u64, expired: state.expired, ..Backlog::default() };
        for segment in segments.iter().filter(|segment| !segment.numbers.is_empty()) {
            let unread = state.count(&segment.numbers);
            backlog.messages += unread;
            backlog.bytes += segment.size * unread / (segment.numbers.end - segment.numbers.start);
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
            let count = state.count(&kept);
            state.expired += count;
            state.forget(0..end);
            count
        })
    }

    pub(crate) async fn delete(&self) -> Result<(), Error> {
        let no_save = self.saved.clone().lock_owned().await;
        if let Some((disk, name)) = self.file.clone() {
            blocking(move || Ok(disk.remove(&name).and_then(|()| disk.sync_names())?)).await?;
        }
        self.change(|state| state.deleted = true);
        drop(no_save);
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

    fn count(&self, within: &Range<u64>) -> u64 {
        let overlap =
            |range: &Range<u64>| range.end.min(within.end).saturating_sub(range.start.max(within.start));
        self.unacknowledged.overlapping(within).map(overlap).sum()
    }

    fn stored(&self) -> SubscriptionFile {
        let mut gaps: Vec<_> = self.unacknowledged.iter().map(|range| (range.start, range.end)).collect();
        let next = gaps.pop().map_or(0, |(start, _)| start);
        SubscriptionFile {
            settings: (*self.settings).clone(),
            epoch: self.epoch,
            gaps,
            next,
            expired: self.expired,
        }
    }
}
