//! One topic's messages on disk, as its readers see them.

mod read;
mod recent;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rangemap::RangeSet;

pub(crate) use self::read::Position;
use super::commit::Committer;
use super::manifest::StoredTopic;
use super::running::Ages;
use super::segment::{self, Index, Mark, Segment};
use crate::batches::{Batch, Batches};
use crate::{AckId, Budget, Disk, Error, RunningMicros};

const HOUR: RunningMicros = 3_600_000_000;
/// Below this size a segment lasts a day and not an hour, so that quiet topics do not swell the manifest.
const SMALL_SEGMENT: u64 = 1 << 20;

pub(crate) struct Log {
    pub(crate) id: u32,
    name: String,
    disk: Arc<dyn Disk>,
    pub(crate) batches: Arc<Batches>,
    recent: Mutex<recent::Recent>,
    /// Oldest first.
    segments: Mutex<VecDeque<Segment>>,
    /// By the segment's first number. Built on demand, and dropped when unused.
    indexes: Mutex<BTreeMap<u64, (Index, bool)>>,
    ages: Mutex<Ages>,
    /// A segment that starts below this number takes no more messages.
    ended_below: AtomicU64,
    is_damaged: AtomicBool,
}

/// A segment, with one more batch on disk at its end.
pub(crate) struct Extension {
    pub(crate) segment: Segment,
    /// Where the batch starts.
    pub(crate) offset: u64,
    pub(crate) marks: Vec<Mark>,
}

impl Log {
    pub(crate) fn new(
        id: u32,
        stored: &StoredTopic,
        disk: Arc<dyn Disk>,
        budget: Arc<Budget>,
        committer: Arc<Committer>,
    ) -> Result<Arc<Self>, Error> {
        let mut ages = Ages::default();
        stored.segments.iter().for_each(|segment| ages.note(segment.numbers.end, segment.written));
        let id_offset = crate::random_id_offset()?;
        let name = stored.settings.name.clone();
        Ok(Arc::new_cyclic(|log| {
            let log = log.clone();
            let schedule = Box::new(move |_: &Arc<Batches>| committer.schedule(log.clone()));
            Self {
                id,
                batches: Batches::new(id, &name, budget, stored.next, id_offset, schedule),
                name,
                disk,
                recent: Mutex::default(),
                segments: Mutex::new(stored.segments.clone()),
                indexes: Mutex::default(),
                ages: Mutex::new(ages),
                // Each start has an id offset of its own, and so begins a segment.
                ended_below: stored.next.into(),
                is_damaged: false.into(),
            }
        }))
    }

    /// Every message with a lower number is on disk.
    pub(crate) fn synced(&self) -> u64 {
        self.batches.stored()
    }

    /// Whether the next batch may go into `last`. A segment is at most four journal files long.
    pub(crate) fn may_extend(&self, last: &Segment, now: RunningMicros, journal_bytes: u64) -> bool {
        let most_bytes = if cfg!(test) { 4 * 1024 } else { 4 * journal_bytes };
        let most_time = if last.size < SMALL_SEGMENT { 24 * HOUR } else { HOUR };
        last.numbers.start >= self.ended_below.load(Relaxed)
            && last.size < most_bytes
            && now < last.begun + most_time
    }

    /// If the last segment starts below `number`, has the next batch begin another.
    pub(crate) fn end_segment_below(&self, number: u64) {
        self.ended_below.fetch_max(number.min(self.synced()), Relaxed);
    }

    /// Whether all the messages of its oldest segment have lower numbers.
    pub(crate) fn has_segment_below(&self, number: u64) -> bool {
        self.segments.lock().front().is_some_and(|oldest| oldest.numbers.end <= number)
    }

    /// Shows readers a batch that is on disk, and tells those who wait for it.
    pub(crate) fn finish(&self, batch: Batch, Extension { segment, offset, marks }: Extension) {
        let mut indexes = self.indexes.lock();
        if offset == segment::HEADER {
            indexes.insert(segment.numbers.start, (Index::default(), true));
        }
        if let Some((index, _)) = indexes.get_mut(&segment.numbers.start) {
            marks.into_iter().for_each(|mark| index.note(mark));
        }
        drop(indexes);
        self.ages.lock().note(segment.numbers.end, segment.written);
        segment.put_last(&mut self.segments.lock());
        self.recent.lock().add(batch.numbers.start, &batch.records);
        self.batches.finish(&batch);
    }

    pub(crate) fn segments(&self) -> Vec<Segment> {
        self.segments.lock().iter().cloned().collect()
    }

    pub(crate) fn stored_bytes(&self) -> u64 {
        self.segments.lock().iter().map(|segment| segment.size).sum()
    }

    /// The number of the oldest message that is kept.
    pub(crate) fn first(&self) -> u64 {
        let synced = self.synced();
        self.segments.lock().front().map_or(synced, |segment| segment.numbers.start)
    }

    /// The numbers of the messages that should be on disk.
    pub(crate) fn held(&self) -> RangeSet<u64> {
        self.segments.lock().iter().flat_map(Segment::held).collect()
    }

    /// The number below which every message was stored before `time`.
    pub(crate) fn end_before(&self, time: RunningMicros) -> u64 {
        self.ages.lock().end_before(time)
    }

    /// The numbers of those `ids` that a subscription with this `epoch` gave for a message that is kept.
    pub(crate) fn numbers_of(&self, ids: &[AckId], epoch: u32) -> Vec<u64> {
        let segments = self.segments.lock();
        let is_current = |id: &&AckId| {
            let index = segments.partition_point(|segment| segment.numbers.end <= id.number);
            segments.get(index).is_some_and(|segment| id.epoch == ack_epoch(epoch, segment.id_offset))
        };
        ids.iter().filter(is_current).map(|id| id.number).collect()
    }

    /// Deletes the files whose messages all have lower numbers. The manifest must have let them go. Blocks.
    pub(crate) fn delete_below(&self, number: u64) {
        let mut deleted = Vec::new();
        let mut segments = self.segments.lock();
        while let Some(oldest) = segments.pop_front_if(|oldest| oldest.numbers.end <= number) {
            deleted.push(oldest.numbers);
        }
        drop(segments);
        for numbers in deleted {
            self.ages.lock().forget_below(numbers.end);
            self.indexes.lock().remove(&numbers.start);
            let file = segment::file_name(self.id, numbers.start);
            if let Err(error) = self.disk.remove(&file) {
                tracing::warn!(file, %error, "cannot delete a segment; the next start tries again");
            }
        }
    }

    /// Frees the recent batches, and the indexes that were not used since the last call, but for
    /// the last segment's.
    pub(crate) fn drop_idle_indexes(&self) {
        *self.recent.lock() = Default::default();
        let last = self.segments.lock().back().map_or(0, |segment| segment.numbers.start);
        self.indexes.lock().retain(|&first, (_, used)| std::mem::take(used) || first >= last);
    }

    /// These messages have not been found in their segment.
    pub(crate) fn report_damage(&self, numbers: &Range<u64>) {
        self.is_damaged.store(true, Relaxed);
        let holder = self.segments().into_iter().find(|segment| numbers.start < segment.numbers.end);
        tracing::error!(
            topic = self.name,
            file = holder.map(|segment| segment::file_name(self.id, segment.numbers.start)),
            messages = numbers.end - numbers.start,
            "messages are damaged on disk and stay in the backlog; run `weirgate check`"
        );
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.is_damaged.load(Relaxed)
    }
}

/// After a restore, another message can have the number that an old ack id names. It never has the same
/// id offset, so that is mixed into the ack id.
pub(crate) fn ack_epoch(subscription_epoch: u32, id_offset: u64) -> u32 {
    subscription_epoch ^ id_offset as u32
}
