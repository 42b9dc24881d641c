//! Puts each round on disk. Everything here blocks.
//!
//! A batch is written to its segment without a sync, and again to the journal, which is synced once for
//! the whole round. A large batch that has the round to itself is synced in its segment instead, which
//! is one sync too and half the writing.

use std::collections::hash_map::Entry as Slot;
use std::io;
use std::sync::Arc;

use super::checkpoint::{Checkpoint, Checkpoints, OpenSegments};
use crate::batches::Batch;
use crate::disk::read_whole;
use crate::embedded::journal::{self, Append, Entry, Journal};
use crate::embedded::log::{Extension, Log};
use crate::embedded::manifest::{Change, Manifest};
use crate::embedded::running::RunningTime;
use crate::embedded::segment::{self, Mark, Segment};
use crate::embedded::spare::release_spare;
use crate::{Disk, DiskFile, RunningMicros, record};

const LARGE_BATCH: usize = if cfg!(test) { 1024 } else { 64 * 1024 };
/// More than one batch takes up in a frame's JSON.
const JSON_PER_BATCH: usize = 512;
/// An idle gateway stores its running time this often. A crash forgets the rest, which only delays expiry.
const STORE_RUNNING_EVERY: RunningMicros = 10_000_000;
/// Erasing holds up all writes for a moment, so many deletions share one.
const ERASE_EVERY: RunningMicros = 60_000_000;
/// A generation ends once it holds this many more segments open than there are topics.
const MOST_ENDED_SEGMENTS: usize = 32;

pub(crate) struct Writer {
    disk: Arc<dyn Disk>,
    running: RunningTime,
    /// What is on disk: the last checkpoint with all changes since.
    manifest: Manifest,
    /// `None` once it is closed.
    journal: Option<Journal>,
    checkpoints: Checkpoints,
    /// The segments that have been written in this generation.
    open_segments: OpenSegments,
    has_unsynced_names: bool,
    /// A sync of one of them has failed, so the kernel may have dropped what the journal also holds.
    must_replay: bool,
    /// A frame has failed, and may be on disk all the same. Nothing else is written until it is overwritten.
    has_failed_frame: bool,
    /// The segments that were synced by themselves since the last frame.
    unjournaled: Vec<Change>,
    /// When to erase what the journal still holds of a removed topic.
    erase_at: Option<RunningMicros>,
}

/// What became of a round.
pub(super) struct Written {
    /// In the order of its batches.
    pub(super) batches: Vec<io::Result<Extension>>,
    pub(super) changes: io::Result<()>,
}

impl Writer {
    /// Both copies of `manifest` must be on disk.
    pub(crate) fn new(disk: Arc<dyn Disk>, manifest: Manifest, running: RunningTime) -> io::Result<Self> {
        Ok(Self {
            journal: Some(Journal::begin(&*disk, &manifest, manifest.generation)?),
            checkpoints: Checkpoints::default(),
            open_segments: OpenSegments::default(),
            has_unsynced_names: false,
            must_replay: false,
            has_failed_frame: false,
            unjournaled: Vec::new(),
            erase_at: None,
            disk,
            running,
            manifest,
        })
    }

    pub(super) fn journal_bytes(&self) -> usize {
        self.manifest.journal_bytes as usize
    }

    /// A batch that fails holds up neither the others nor the changes.
    pub(super) fn write(&mut self, batches: &mut [(Arc<Log>, Batch)], changes: Vec<Change>) -> Written {
        let is_alone = batches.len() == 1 && changes.is_empty();
        let most_journaled =
            if is_alone { LARGE_BATCH.min(self.journal_bytes() / 4) } else { self.journal_bytes() / 4 };
        let is_journaled = |batch: &Batch| batch.records.len() <= most_journaled;
        let frame_bytes =
            |batch: &Batch| JSON_PER_BATCH + if is_journaled(batch) { batch.records.len() } else { 0 };
        let bytes = batches.iter().map(|(_, batch)| frame_bytes(batch)).sum();
        if let Err(error) = self.make_room(bytes, &changes) {
            return Written {
                batches: batches.iter().map(|_| Err(copy(&error))).collect(),
                changes: Err(error),
            };
        }

        let mut outcomes = Vec::new();
        let mut entry = Entry::default();
        let mut data: Vec<&[u8]> = Vec::new();
        let mut journaled = Vec::new();
        for (log, batch) in batches.iter_mut() {
            let mut outcome = self.write_to_segment(log, batch);
            if let Ok(Extension { segment, offset, .. }) = &outcome {
                if is_journaled(batch) {
                    let first = segment.numbers.start;
                    entry.appends.push(Append {
                        topic: log.id,
                        first,
                        offset: *offset,
                        length: batch.records.len(),
                    });
                    entry.changes.push(Change::PutSegment { topic: log.id, segment: segment.clone() });
                    data.push(&batch.records);
                    journaled.push(outcomes.len());
                } else if let Err(error) = self.sync_segment(log.id, segment) {
                    outcome = Err(error);
                }
            }
            outcomes.push(outcome);
        }

        // Behind the batches, so that a segment which has just grown is not removed as read.
        entry.changes.extend(changes);
        let committed = if entry.changes.is_empty() { Ok(()) } else { self.append(entry, &data) };
        match &committed {
            Ok(()) => self.append_provisionally(),
            Err(error) => journaled.into_iter().for_each(|index| outcomes[index] = Err(copy(error))),
        }
        Written { batches: outcomes, changes: committed }
    }

    /// Does what time has made due. Call it about once a second.
    pub(crate) fn keep_up(&mut self) -> io::Result<()> {
        let now = self.running.now();
        if self.erase_at.is_some_and(|due| due <= now) {
            self.erase_journal()?;
        }
        if !self.unjournaled.is_empty() || now >= self.manifest.running + STORE_RUNNING_EVERY {
            self.make_room(0, &[])?;
            self.append(Entry::default(), &[])?;
            self.append_provisionally();
        }
        Ok(())
    }

    /// Moves everything into the segments and the manifest, and takes no more writes.
    pub(crate) fn close(&mut self) -> io::Result<()> {
        self.erase_journal()?;
        self.journal = None;
        self.manifest.generation += 1;
        self.manifest.is_closed = true;
        self.begin_checkpoint(None);
        self.checkpoints.finish(&mut self.manifest)
    }

    fn write_to_segment(&mut self, log: &Log, batch: &mut Batch) -> io::Result<Extension> {
        let now = self.running.now();
        let last = self.manifest.topics.get(&log.id).and_then(|topic| topic.segments.back());
        let mut last = last.filter(|last| log.may_extend(last, now, self.manifest.journal_bytes)).cloned();
        if let Some(segment) = &last
            && !self.is_whole(log.id, segment)?
        {
            log.report_damage(&segment.numbers);
            log.end_segment_below(segment.numbers.end);
            last = None;
        }
        let is_new = last.is_none();
        let mut segment =
            last.unwrap_or_else(|| Segment::new(batch.numbers.start, log.batches.id_offset, now));

        let offset = segment.size;
        let mut marks: Vec<Mark> = Vec::new();
        record::seal(log.id, &mut batch.records, |within, header| {
            let mark = Mark { number: header.number, offset: offset + within as u64 };
            if marks.last().is_none_or(|last| mark.offset >= last.offset + 4096) {
                marks.push(mark);
            }
            segment.note_time(header.time);
        });
        segment.numbers.end = batch.numbers.end;
        segment.size += batch.records.len() as u64;
        segment.written = now;
        segment.stamp = None;

        let file = self.open_segment(log.id, &segment, is_new)?;
        file.write_at(&batch.records, offset)?;
        Ok(Extension { segment, offset, marks })
    }

    /// False if another program has removed its file or cut it short.
    fn is_whole(&mut self, topic: u32, segment: &Segment) -> io::Result<bool> {
        match self.open_segment(topic, segment, false) {
            Ok(file) => Ok(file.size_in_folder()? >= Some(segment.size)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn open_segment(&mut self, topic: u32, segment: &Segment, is_new: bool) -> io::Result<&dyn DiskFile> {
        let key = (topic, segment.numbers.start);
        let name = || segment::file_name(topic, segment.numbers.start);
        if is_new {
            self.has_unsynced_names = true;
            let file = self.disk.create(&name())?;
            file.write_at(&segment::header(segment.id_offset), 0)?;
            self.open_segments.insert(key, file);
        }
        let file = match self.open_segments.entry(key) {
            Slot::Occupied(slot) => slot.into_mut(),
            Slot::Vacant(slot) => slot.insert(self.disk.open(&name())?),
        };
        Ok(&**file)
    }

    /// Makes a batch durable without the journal. After a crash it is found at the end of its topic.
    fn sync_segment(&mut self, topic: u32, segment: &Segment) -> io::Result<()> {
        if let Err(error) = self.open_segment(topic, segment, false)?.sync() {
            self.must_replay = true;
            return Err(error);
        }
        if self.has_unsynced_names {
            self.disk.sync_names()?;
            self.has_unsynced_names = false;
        }
        let change = Change::PutSegment { topic, segment: segment.clone() };
        self.manifest.apply(change.clone());
        self.unjournaled.pop_if(|earlier| {
            matches!(earlier, Change::PutSegment { topic: other, segment: shorter }
                if *other == topic && shorter.numbers.start == segment.numbers.start)
        });
        self.unjournaled.push(change);
        Ok(())
    }

    fn append(&mut self, mut entry: Entry, data: &[&[u8]]) -> io::Result<()> {
        let applied = self.unjournaled.len();
        entry.changes.splice(..0, self.unjournaled.iter().cloned());
        entry.running = self.running.now();
        if let Err(error) = self.journal.as_mut().ok_or_else(closed)?.append(&entry, data) {
            self.has_failed_frame = true;
            // A file system that never overwrites in place needs room even for the journal.
            if error.kind() == io::ErrorKind::StorageFull {
                release_spare(&*self.disk);
            }
            return Err(error);
        }
        self.has_failed_frame = false;
        self.unjournaled.clear();
        self.manifest.running = entry.running;
        for change in entry.changes.into_iter().skip(applied) {
            self.apply(change);
        }
        Ok(())
    }

    fn apply(&mut self, change: Change) {
        let removed_from = match change {
            Change::RemoveTopic { topic } => {
                self.erase_at.get_or_insert(self.manifest.running + ERASE_EVERY);
                Some(topic)
            }
            Change::RemoveSegments { topic, .. } => Some(topic),
            _ => None,
        };
        self.manifest.apply(change);
        if let Some(removed_from) = removed_from {
            // A file that is still open keeps its room on the disk.
            let stored = self.manifest.topics.get(&removed_from);
            let oldest =
                stored.and_then(|topic| topic.segments.front()).map_or(u64::MAX, |it| it.numbers.start);
            self.open_segments.retain(|&(topic, first), _| topic != removed_from || first >= oldest);
        }
    }

    fn append_provisionally(&mut self) {
        let entry =
            Entry { running: self.manifest.running, changes: self.unjournaled.clone(), appends: Vec::new() };
        if let Some(journal) = &mut self.journal {
            journal.append_provisionally(&entry);
        }
    }

    /// Begins the next generation unless this one has room for `bytes` and `changes`.
    fn make_room(&mut self, bytes: usize, changes: &[Change]) -> io::Result<()> {
        if self.has_failed_frame {
            self.append(Entry::default(), &[])?;
        }
        let json = serde_json::to_vec(changes)?.len() + self.unjournaled.len() * JSON_PER_BATCH;
        let journal = self.journal.as_mut().ok_or_else(closed)?;
        // A checkpoint of many topics takes many syncs, and no acknowledgement should wait for them.
        let has_room = journal.has_room_for(bytes + json)
            || (self.checkpoints.is_running() && journal.grow_for(bytes + json, &*self.disk));
        if has_room && self.open_segments.len() < self.manifest.topics.len() + MOST_ENDED_SEGMENTS {
            return Ok(());
        }
        self.next_generation()
    }

    fn next_generation(&mut self) -> io::Result<()> {
        // The file that comes next holds the generation that the last checkpoint makes needless.
        self.checkpoints.finish(&mut self.manifest)?;
        self.mend_segments()?;
        let ended = self.manifest.generation;
        self.journal = Some(Journal::begin(&*self.disk, &self.manifest, ended + 1)?);
        self.manifest.generation = ended + 1;
        self.unjournaled.clear();
        self.begin_checkpoint(Some(ended));
        Ok(())
    }

    /// Another program may have removed or cut a segment, and the journal's copy is about to go.
    fn mend_segments(&mut self) -> io::Result<()> {
        for (&(topic, first), file) in &mut self.open_segments {
            let is_deleted = self.manifest.topics.get(&topic).is_none_or(|topic| topic.is_gone());
            let Some(segment) = self.manifest.segment_mut(topic, first).filter(|_| !is_deleted) else {
                continue;
            };
            let size = file.size_in_folder()?;
            if size >= Some(segment.size) {
                continue;
            }
            let name = segment::file_name(topic, first);
            tracing::warn!(file = name, "a segment is missing or short, and is written again");
            self.must_replay = true;
            if size.is_none() {
                let bytes = read_whole(&**file)?;
                let copy = self.disk.create(&name)?;
                copy.write_at(&bytes, 0)?;
                *file = copy;
            }
        }
        Ok(())
    }

    fn begin_checkpoint(&mut self, ended_generation: Option<u64>) {
        self.manifest.running = self.running.now();
        self.checkpoints.begin(Checkpoint {
            disk: self.disk.clone(),
            manifest: self.manifest.clone(),
            ended_generation,
            segments: std::mem::take(&mut self.open_segments),
            must_replay: std::mem::take(&mut self.must_replay),
            first_copy: 0,
            stamps: Vec::new(),
        });
    }

    fn erase_journal(&mut self) -> io::Result<()> {
        self.make_room(0, &[])?;
        self.next_generation()?;
        self.checkpoints.finish(&mut self.manifest)?;
        journal::erase(&*self.disk, self.manifest.journal_bytes)?;
        self.erase_at = None;
        Ok(())
    }
}

fn closed() -> io::Error {
    io::Error::other("the gateway is stopping")
}

fn copy(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}
