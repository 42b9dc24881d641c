//! Puts batches on disk.

use std::io;

use crate::embedded::segment::{self, Segment};
use crate::{Disk, DiskFile, UnixMicros};

/// A sync that must also record a new file size takes about twice as long, so small batches are
/// written over zeros that went before them. Large ones gain less than the zeros cost.
const SMALL_BATCH: usize = 64 * 1024;
const MOST_ZEROS: usize = 1 << 20;

/// The segment that is being appended to.
pub(crate) struct Writer {
    file: Box<dyn DiskFile>,
    pub(crate) size: u64,
    allocated: u64,
}

impl Writer {
    pub(crate) fn begin(
        disk: &dyn Disk,
        topic: u32,
        first_number: u64,
        now: UnixMicros,
    ) -> io::Result<(Self, Segment)> {
        let file = disk.create(&segment::file_name(topic, first_number))?;
        file.write_at(&segment::header(now), 0)?;
        file.sync()?;
        disk.sync_names()?;
        let size = segment::HEADER;
        Ok((
            Self { file, size, allocated: size },
            Segment { numbers: first_number..first_number, size, begun: now },
        ))
    }

    /// After an error the kernel may have dropped the bytes while calling them clean, so this
    /// writer must not be used again.
    pub(crate) fn write_and_sync(&mut self, batch: &[u8]) -> io::Result<()> {
        let end = self.size + batch.len() as u64;
        self.file.write_at(batch, self.size)?;
        if end > self.allocated && batch.len() < SMALL_BATCH {
            // A quiet topic stays small.
            let zeros = &vec![0; (end as usize).clamp(SMALL_BATCH, MOST_ZEROS)];
            self.file.write_at(zeros, end)?;
            self.allocated = end + zeros.len() as u64;
        }
        self.file.sync()?;
        self.size = end;
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // Only gives space back: readers step over zeros.
        let _ = self.file.truncate(self.size);
    }
}
