//! Making a generation of the journal needless: its segments are synced, and then the manifest is written.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::disk::read_if_present;
use crate::embedded::journal::{self, End, Generation};
use crate::embedded::manifest::Manifest;
use crate::embedded::spare::release_spare;
use crate::embedded::{manifest_file, segment};
use crate::{Disk, DiskFile};

/// By topic and first number.
pub(super) type OpenSegments = HashMap<(u32, u64), Box<dyn DiskFile>>;

pub(super) struct Checkpoint {
    pub(super) disk: Arc<dyn Disk>,
    pub(super) manifest: Manifest,
    pub(super) ended_generation: Option<u64>,
    /// Those that are yet to be synced.
    pub(super) segments: OpenSegments,
    /// After a failed sync the kernel may call pages clean that it never wrote, so they are written again.
    pub(super) must_replay: bool,
    pub(super) first_copy: usize,
    pub(super) stamps: Vec<Stamp>,
}

/// When a segment of this size was last changed.
pub(super) struct Stamp {
    topic: u32,
    first: u64,
    size: u64,
    stamp: i64,
}

/// Runs one checkpoint at a time, on a thread of its own, so that no acknowledgement waits for it.
#[derive(Default)]
pub(super) struct Checkpoints {
    unfinished: Option<Arc<Mutex<Checkpoint>>>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Checkpoints {
    /// The one before it must have finished.
    pub(super) fn begin(&mut self, checkpoint: Checkpoint) {
        let checkpoint = Arc::new(Mutex::new(checkpoint));
        self.unfinished = Some(checkpoint.clone());
        // Without a thread, `finish` runs it.
        self.thread =
            std::thread::Builder::new().name("checkpoint".into()).spawn(move || checkpoint.lock().run()).ok();
    }

    pub(super) fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Waits for the last one, or tries it again if it failed. `manifest` gets the stamps that it took.
    pub(super) fn finish(&mut self, manifest: &mut Manifest) -> io::Result<()> {
        let Some(unfinished) = self.unfinished.clone() else { return Ok(()) };
        let has_succeeded = self.thread.take().is_some_and(|thread| matches!(thread.join(), Ok(Ok(()))));
        let mut checkpoint = unfinished.lock();
        if !has_succeeded {
            checkpoint.run()?;
        }
        checkpoint.stamps.iter().for_each(|stamp| stamp.note_in(manifest));
        self.unfinished = None;
        Ok(())
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            // The journal still holds whatever it failed to write.
            let _ = thread.join();
        }
    }
}

impl Checkpoint {
    fn run(&mut self) -> io::Result<()> {
        let outcome = self.sync_segments().and_then(|()| self.write_manifest());
        if outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::StorageFull) {
            release_spare(&*self.disk);
        }
        outcome
    }

    fn sync_segments(&mut self) -> io::Result<()> {
        if self.must_replay {
            self.replay()?;
        }
        self.must_replay = true;
        for (&(topic, first), file) in &self.segments {
            file.sync()?;
            self.stamps.push(Stamp { topic, first, size: file.size()?, stamp: file.stamp()? });
        }
        self.segments.clear();
        self.must_replay = false;
        self.disk.sync_names()
    }

    fn replay(&mut self) -> io::Result<()> {
        self.stamps.clear();
        let Some(ended) = self.ended_generation else { return Ok(()) };
        let bytes = read_if_present(&*self.disk, journal::file_name(ended))?.unwrap_or_default();
        let generation = Generation::read(&bytes.into(), journal::tag(&self.manifest, ended));
        if generation.end == End::Damaged {
            return Err(io::Error::other(format!("{} is damaged", journal::file_name(ended))));
        }
        for (append, data) in generation.appends {
            let Some(file) = self.segments.get(&(append.topic, append.first)) else { continue };
            if append.offset == segment::HEADER
                && let Some(segment) = self.manifest.segment_mut(append.topic, append.first)
            {
                file.write_at(&segment::header(segment.id_offset), 0)?;
            }
            file.write_at(&data, append.offset)?;
        }
        Ok(())
    }

    fn write_manifest(&mut self) -> io::Result<()> {
        self.stamps.iter().for_each(|stamp| stamp.note_in(&mut self.manifest));
        manifest_file::write_both(&*self.disk, &self.manifest, &mut self.first_copy)
    }
}

impl Stamp {
    fn note_in(&self, manifest: &mut Manifest) {
        if let Some(segment) = manifest.segment_mut(self.topic, self.first).filter(|it| it.size == self.size)
        {
            segment.stamp = Some(self.stamp);
        }
    }
}
