//! Making the folder what an inspection says that it can be. Everything here blocks.
//!
//! Until both copies of the new manifest are on disk, the old one and the journal still hold, so this
//! can be cut short anywhere. It overwrites in place, and so needs no free space after a crash.

use std::io;

use super::{Inspection, Unsettled};
use crate::embedded::manifest::Manifest;
use crate::embedded::{journal, manifest_file, segment};
use crate::{Error, random_u64};

impl Inspection {
    /// Gives up whatever was found to be lost, so that a gateway starts on the rest. It forgets all notes.
    pub fn repair(mut self) -> Result<(), Error> {
        self.state.manifest.notes.clear();
        self.write().map(drop)
    }

    /// Gives the manifest that a gateway goes on from.
    pub(crate) fn recover(self) -> Result<Manifest, Error> {
        self.refuse_a_loss()?;
        self.write()
    }

    fn write(mut self) -> Result<Manifest, Error> {
        for segment in std::mem::take(&mut self.unsettled) {
            self.settle(segment)?;
        }
        let Self { disk, state, leftovers, .. } = self;
        let mut manifest = state.manifest;
        if manifest.journal_bytes == 0 {
            manifest.journal_bytes = journal::size_for(disk.space()?.total);
        }
        journal::allocate(&*disk, manifest.journal_bytes)?;

        // A killed process may have left this copy unsynced, and the other is about to be overwritten.
        if let Some(whole) = state.whole_copy {
            disk.open(manifest_file::NAMES[whole])?.sync()?;
        }
        // The segments of a topic that the new manifest drops must not outlast it.
        let (of_dropped_topics, others): (Vec<_>, Vec<_>) = leftovers.into_iter().partition(|name| {
            segment::parse_file_name(name).is_some_and(|(topic, _)| !manifest.topics.contains_key(&topic))
        });
        remove_all(&*disk, &of_dropped_topics)?;

        let has_crashed = !manifest.is_closed;
        if has_crashed {
            // Any message may have gone to a consumer after that was last noted.
            for topic in manifest.topics.values_mut() {
                topic.subscriptions.values_mut().for_each(|it| it.progress.undelivered = topic.next);
            }
        }
        manifest.generation += 2;
        manifest.salt = random_u64()?;
        manifest.is_closed = false;
        let mut first_copy = state.whole_copy.map_or(0, |whole| 1 - whole);
        manifest_file::write_both(&*disk, &manifest, &mut first_copy)?;
        disk.sync_names()?;
        remove_all(&*disk, &others)?;
        if has_crashed {
            // It may hold messages of a deleted topic. A disk that refuses this must not stop a start.
            let _ = journal::erase(&*disk, manifest.journal_bytes);
        }
        Ok(manifest)
    }

    /// Puts a segment on disk as the manifest describes it.
    fn settle(&mut self, Unsettled { topic, first, tail }: Unsettled) -> Result<(), Error> {
        let Some(segment) = self.state.manifest.segment_mut(topic, first) else { return Ok(()) };
        let name = segment::file_name(topic, first);
        let file = self.disk.open_or_create(&name)?;
        if segment.stamp == Some(file.stamp()?) && segment.size == file.size()? {
            return Ok(());
        }
        let mut appends = self.state.appends.remove(&(topic, first)).unwrap_or_default();
        if !tail.is_empty() {
            let mut bytes = vec![0; (tail.end - tail.start) as usize];
            file.read_at(&mut bytes, tail.start)?;
            appends.push((tail.start, bytes.into()));
        }
        let mut header = [0; segment::HEADER as usize];
        let has_header = file.read_at(&mut header, 0).is_ok()
            && segment::read_header(&header, &name)? == Some(segment.id_offset);
        // These are written even where the file seems to hold them. After a failed sync, the kernel shows
        // bytes that it will never write.
        if !has_header || !appends.is_empty() {
            file.write_at(&segment::header(segment.id_offset), 0)?;
        }
        for (offset, data) in appends {
            file.write_at(&data, offset)?;
        }
        if file.size()? != segment.size {
            file.truncate(segment.size)?;
        }
        // A killed process may have written messages that were never synced, and are about to be delivered.
        file.sync()?;
        segment.stamp = Some(file.stamp()?);
        Ok(())
    }
}

/// Also syncs every other name that has changed.
fn remove_all(disk: &dyn crate::Disk, names: &[String]) -> io::Result<()> {
    for name in names {
        match disk.remove(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            removed => removed?,
        }
    }
    disk.sync_names()
}
