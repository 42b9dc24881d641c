//! One topic's messages on disk: the list of segments, and writing to the last.

mod read;
mod recent;
mod recover;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use self::read::Position;
use crate::batches::{Batches, CLOCK_WOBBLE, Sink};
use crate::embedded::segment::{self, Index, Mark, Segment};
use crate::embedded::writer::Writer;
use crate::record;
use crate::{Disk, Error, UnixMicros, blocking};

const SEGMENT_BYTES: u64 = if cfg!(test) { 4 * 1024 } else { 32 << 20 };

pub(crate) struct Log {
    pub(crate) id: u32,
    name: String,
    disk: Arc<dyn Disk>,
    pub(crate) batches: Arc<Batches>,
    writer: Mutex<Option<Writer>>,
    recent: Mutex<recent::Recent>,
    /// Oldest first, and never empty once a message has been synced.
    segments: Mutex<VecDeque<Segment>>,
    /// By the segment's first number. Built on demand, and dropped when unused.
    indexes: Mutex<BTreeMap<u64, (Index, bool)>>,
}

impl Sink for Arc<Log> {
    async fn store(&mut self, batch: &mut Vec<u8>, end: u64) -> Result<(), Error> {
        let (log, mut records) = (self.clone(), std::mem::take(batch));
        let written = blocking(move || Ok((log.write(&mut records, end), records))).await;
        // The runtime is stopping, and has taken the batch with it.
        let Ok((outcome, records)) = written else { return std::future::pending().await };
        *batch = records;
        outcome?;
        self.recent.lock().add(self.synced(), batch);
        Ok(())
    }
}

impl Log {
    /// Every message with a lower number is on disk.
    pub(crate) fn synced(&self) -> u64 {
        self.batches.stored()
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
        let begun = now.max(self.batches.last_time().min(now + CLOCK_WOBBLE));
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
