//! One topic's messages: the open batch, group commit, and the list of segments.

mod read;
mod recent;
mod recover;

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) use self::read::Position;
use crate::record::{self, Draft};
use crate::segment::{self, Index, Mark, Segment};
use crate::writer::Writer;
use crate::{Budget, Disk, Error, UnixMicros, blocking};

const SEGMENT_BYTES: u64 = if cfg!(test) { 4 * 1024 } else { 32 << 20 };
const RETRY_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// Times are kept rising across a smaller step back of the clock, so that they can be searched.
const CLOCK_WOBBLE: UnixMicros = 60_000_000;

pub(crate) struct Log {
    pub(crate) id: u32,
    name: String,
    disk: Arc<dyn Disk>,
    budget: Arc<Budget>,
    open: Mutex<OpenBatch>,
    has_work: Notify,
    /// Every message with a lower number is on disk.
    synced: AtomicU64,
    pub(crate) grew: Notify,
    failing: AtomicBool,
    writer: Mutex<Option<Writer>>,
    recent: Mutex<recent::Recent>,
    /// Oldest first, and never empty once a message has been synced.
    segments: Mutex<VecDeque<Segment>>,
    /// By the segment's first number. Built on demand, and dropped when unused.
    indexes: Mutex<BTreeMap<u64, (Index, bool)>>,
}

#[derive(Default)]
struct OpenBatch {
    records: Vec<u8>,
    next_number: u64,
    last_time: UnixMicros,
    waiters: Vec<(u64, Waker)>,
    closed: bool,
}

/// Ready once its message is on disk. While the disk fails, the write is retried and this waits.
#[must_use = "nothing may be acknowledged before the receipt is ready"]
pub struct Receipt {
    log: Arc<Log>,
    number: u64,
    registered: Option<Waker>,
}

impl Future for Receipt {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.number < self.log.synced() {
            return Poll::Ready(());
        }
        if self.registered.as_ref().is_none_or(|waker| !waker.will_wake(context.waker())) {
            self.registered = Some(context.waker().clone());
            let mut open = self.log.open.lock();
            if self.number < self.log.synced() {
                return Poll::Ready(());
            }
            open.waiters.push((self.number, context.waker().clone()));
        }
        Poll::Pending
    }
}

impl Log {
    /// `None` once the log is closed.
    pub(crate) fn append(self: &Arc<Self>, draft: &Draft<'_>, now: UnixMicros) -> Option<Receipt> {
        let mut open = self.open.lock();
        if open.closed {
            return None;
        }
        let (number, before) = (open.next_number, open.records.len());
        open.next_number += 1;
        if !(now..now + CLOCK_WOBBLE).contains(&open.last_time) {
            open.last_time = now;
        }
        record::encode(self.id, number, open.last_time, draft, &mut open.records);
        self.budget.appended(open.records.len() - before);
        drop(open);
        if before == 0 {
            self.has_work.notify_one();
        }
        Some(Receipt { log: self.clone(), number, registered: None })
    }

    pub(crate) fn synced(&self) -> u64 {
        self.synced.load(Ordering::Acquire)
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.failing.load(Ordering::Relaxed)
    }

    /// Refuses further appends. The receipt is that of the last message.
    pub(crate) fn close(self: &Arc<Self>) -> Receipt {
        let mut open = self.open.lock();
        open.closed = true;
        self.has_work.notify_one();
        Receipt { log: self.clone(), number: open.next_number - 1, registered: None }
    }

    /// Syncs one batch after another until the log is closed. Messages that come during a sync
    /// share the next one.
    async fn commit_batches(self: Arc<Self>) {
        let mut batch = Vec::new();
        loop {
            // Whatever else is ready to run may add to this batch, and save a sync of its own.
            tokio::task::yield_now().await;
            let (end, closed) = {
                let mut open = self.open.lock();
                std::mem::swap(&mut batch, &mut open.records);
                (open.next_number, open.closed)
            };
            if batch.is_empty() {
                if closed {
                    return;
                }
                batch = Vec::new();
                self.has_work.notified().await;
                continue;
            }
            let Ok(written) = self.commit(batch, end).await else { return };
            batch = written;
            self.budget.synced(batch.len());
            self.recent.lock().add(self.synced(), &batch);
            batch.clear();
            batch.shrink_to(1 << 20);

            let done: Vec<_> = {
                let mut open = self.open.lock();
                self.synced.store(end, Ordering::Release);
                open.waiters.extract_if(.., |(number, _)| *number < end).collect()
            };
            done.into_iter().for_each(|(_, waker)| waker.wake());
            self.grew.notify_waiters();
        }
    }

    /// Fails only when the runtime is stopping.
    async fn commit(self: &Arc<Self>, mut batch: Vec<u8>, end: u64) -> Result<Vec<u8>, Error> {
        loop {
            let log = self.clone();
            let result;
            (result, batch) = blocking(move || Ok((log.write(&mut batch, end), batch))).await?;
            let was_failing = self.failing.swap(result.is_err(), Ordering::Relaxed);
            match result {
                Ok(()) if was_failing => tracing::info!(topic = self.name, "the disk takes writes again"),
                Err(ref error) if !was_failing => {
                    tracing::error!(topic = self.name, %error, "cannot write; nothing is acknowledged until this passes");
                }
                _ => {}
            }
            if result.is_ok() {
                return Ok(batch);
            }
            tokio::time::sleep(RETRY_AFTER_FAILURE).await;
        }
    }

    fn write(&self, batch: &mut [u8], end: u64) -> std::io::Result<()> {
        let (mut marks, mut first_time) = (Vec::new(), None);
        record::seal(self.id, batch, |offset, header| {
            first_time.get_or_insert(header.time);
            if marks.last().is_none_or(|last: &Mark| offset as u64 >= last.offset + 4096) {
                marks.push(Mark { number: header.number, time: header.time, offset: offset as u64 });
            }
        });

        let mut slot = self.writer.lock();
        let mut writer = match slot.take().filter(|writer| writer.size < SEGMENT_BYTES) {
            Some(writer) => writer,
            None => self.begin_segment(first_time.unwrap_or_default())?,
        };
        let start = writer.size;
        writer.write_and_sync(batch)?;

        if let Some(active) = self.segments.lock().back_mut() {
            (active.numbers.end, active.size) = (end, writer.size);
            if let Some((index, _)) = self.indexes.lock().get_mut(&active.numbers.start) {
                marks.into_iter().for_each(|mark| index.note(Mark { offset: start + mark.offset, ..mark }));
            }
        }
        *slot = Some(writer);
        Ok(())
    }

    fn begin_segment(&self, now: UnixMicros) -> std::io::Result<Writer> {
        let first = self.segments.lock().back().map_or(0, |last| last.numbers.end).max(self.synced());
        let (writer, segment) = Writer::begin(&*self.disk, self.id, first, now)?;
        let mut segments = self.segments.lock();
        // An empty segment has the same name, so its file was just replaced.
        segments.pop_back_if(|last| last.numbers.start == first);
        segments.push_back(segment);
        self.indexes.lock().insert(first, (Index::default(), true));
        Ok(writer)
    }

    pub(crate) fn segments(&self) -> Vec<Segment> {
        self.segments.lock().iter().cloned().collect()
    }

    /// The number of the oldest message that is kept.
    pub(crate) fn first(&self) -> u64 {
        self.segments.lock().front().map_or(self.synced(), |segment| segment.numbers.start)
    }

    /// Ends the active segment, so that it can be deleted. Blocks.
    pub(crate) fn roll(&self, now: UnixMicros) -> std::io::Result<()> {
        let mut slot = self.writer.lock();
        *slot = None;
        let begun = now.max(self.open.lock().last_time.min(now + CLOCK_WOBBLE));
        *slot = Some(self.begin_segment(begun)?);
        Ok(())
    }

    /// Deletes the oldest segment unless it is the last, whose name carries the next number. Blocks.
    pub(crate) fn delete_oldest(&self) -> std::io::Result<()> {
        let mut segments = self.segments.lock();
        let has_more = segments.len() > 1;
        let Some(oldest) = segments.pop_front_if(|_| has_more) else { return Ok(()) };
        drop(segments);
        self.indexes.lock().remove(&oldest.numbers.start);
        self.disk.remove(&segment::file_name(self.id, oldest.numbers.start))?;
        // Otherwise a power cut could bring back this segment and not the next, leaving a hole.
        self.disk.sync_names()
    }

    /// Frees the recent batches, and the indexes that were not used since the last call, but for
    /// the active segment's.
    pub(crate) fn drop_idle_indexes(&self) {
        *self.recent.lock() = Default::default();
        let active = self.segments.lock().back().map_or(0, |segment| segment.numbers.start);
        self.indexes.lock().retain(|&first, (_, used)| std::mem::take(used) || first >= active);
    }
}
