//! Opening a log after a stop of any kind.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Log;
use crate::batches::Batches;
use crate::embedded::segment::{self, Scanner, Segment};
use crate::{Budget, Disk, Error, UnixMicros};

impl Log {
    /// Finds the end of the log and starts its commit task. Blocks.
    ///
    /// `first_numbers` names the segment files, in order. No new message gets a number below
    /// `least_next`, so that a subscription cannot take it for one that it has acknowledged.
    pub(crate) fn open(
        disk: Arc<dyn Disk>,
        budget: Arc<Budget>,
        (id, name): (u32, &str),
        first_numbers: &[u64],
        least_next: u64,
        now: UnixMicros,
    ) -> Result<Arc<Self>, Error> {
        let mut segments = VecDeque::<Segment>::new();
        let mut last_time = 0;
        for &first in first_numbers.iter().rev() {
            let file_name = segment::file_name(id, first);
            let file = disk.open(&file_name)?;
            let later = segments.front().map(|later| (later.numbers.start, later.begun));
            let begun =
                segment::read_header(&*file, &file_name)?.unwrap_or(later.map_or(now, |later| later.1));
            let mut segment =
                Segment { numbers: first..later.map_or(first, |later| later.0), size: file.size()?, begun };
            if later.is_none() {
                let mut scanner = Scanner::new(&*file, id, segment::HEADER..segment.size, 1 << 20);
                segment.size = segment.size.min(segment::HEADER);
                while let Some((span, message)) = scanner.next()? {
                    (segment.size, segment.numbers.end, last_time) =
                        (span.end, message.number + 1, message.time);
                }
                // Cuts a torn tail. What stays may have been written and never synced, and is about
                // to be delivered.
                file.truncate(segment.size)?;
                file.sync()?;
            }
            segments.push_front(segment);
        }
        let next_number = segments.back().map_or(1, |last| last.numbers.end).max(least_next);
        if let Some(last) = segments.back_mut() {
            last.numbers.end = next_number;
        }

        let log = Arc::new(Self {
            id,
            name: name.to_owned(),
            disk,
            batches: Batches::new(id, name, budget, next_number, last_time),
            writer: None.into(),
            recent: Default::default(),
            segments: segments.into(),
            indexes: Default::default(),
        });
        tokio::spawn(log.batches.clone().commit_to(log.clone()));
        Ok(log)
    }
}
