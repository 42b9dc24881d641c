//! Finding and reading synced messages. Everything here blocks.

use std::io;
use std::ops::Range;

use rangemap::RangeSet;

use super::Log;
use crate::embedded::segment::{self, Index, Mark, Scanner, Segment};
use crate::{DiskFile, Message, UnixMicros};

/// Where the last read ended, so that the next one needs no index.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    segment: u64,
    number: u64,
    offset: u64,
}

/// Every message that can be read from the number asked for up to `end`.
pub(crate) struct Stretch {
    pub(crate) messages: Vec<Message>,
    pub(crate) end: u64,
    pub(crate) position: Position,
}

impl Log {
    /// Reads some of `wanted`, which starts below [`synced`](Self::synced): at least one message
    /// or gap, and no more once `count` messages or `bytes` are reached.
    pub(crate) fn read(
        &self,
        wanted: Range<u64>,
        hint: Position,
        count: usize,
        bytes: usize,
    ) -> io::Result<Stretch> {
        let gap_until = |end: u64| Stretch {
            messages: Vec::new(),
            end: end.min(wanted.end),
            position: Position::default(),
        };
        let Some(segment) = self.segment_from(wanted.start) else { return Ok(gap_until(wanted.end)) };
        if wanted.start < segment.numbers.start {
            return Ok(gap_until(segment.numbers.start));
        }
        let Some(file) = self.open(&segment)? else { return Ok(gap_until(segment.numbers.end)) };
        let mut offset = if (hint.segment, hint.number) == (segment.numbers.start, wanted.start) {
            hint.offset
        } else {
            self.find(&segment, &*file, wanted.start)?
        };
        let end = wanted.end.min(segment.numbers.end);
        let count = count.min((end - wanted.start) as usize);
        let read_size = count.saturating_mul(512).min(bytes).clamp(16 * 1024, 1 << 20);
        let mut scanner = Scanner::new(&*file, self.id, &segment, offset, read_size)?;
        let mut stretch = gap_until(wanted.start);
        let mut taken = 0;
        while stretch.end < end && stretch.messages.len() < count && taken < bytes {
            let Some((span, message)) = scanner.next()?.filter(|(_, message)| message.number < end) else {
                return Ok(Stretch { end, ..stretch });
            };
            offset = span.end;
            if message.number >= stretch.end {
                stretch.end = message.number + 1;
                taken += message.size();
                stretch.messages.push(message);
            }
        }
        stretch.position = Position { segment: segment.numbers.start, number: stretch.end, offset };
        Ok(stretch)
    }

    /// The numbers of the messages whose time is at or after `time`, and of all that are yet to come.
    pub(crate) fn numbers_since(&self, time: UnixMicros) -> io::Result<RangeSet<u64>> {
        let synced = self.synced();
        let segments = self.segments();
        let mut numbers = RangeSet::new();
        numbers.insert(segments.last().map_or(0, |last| last.numbers.end).max(synced)..u64::MAX);
        for segment in segments.iter().filter(|segment| segment.latest >= time) {
            numbers.extend(segment.held());
            if segment.earliest >= time {
                continue;
            }
            let Some(file) = self.open(segment)? else { continue };
            let mut scanner = Scanner::new(&*file, self.id, segment, segment::HEADER, 1 << 20)?;
            let mut earlier: Vec<Range<u64>> = Vec::new();
            while let Some((_, message)) = scanner.next()? {
                match earlier.last_mut() {
                    _ if message.time >= time => {}
                    Some(run) if run.end == message.number => run.end += 1,
                    _ => earlier.push(message.number..message.number + 1),
                }
            }
            earlier.into_iter().for_each(|run| numbers.remove(run));
        }
        Ok(numbers)
    }

    /// The segment that holds this number, or else the first one after it.
    fn segment_from(&self, number: u64) -> Option<Segment> {
        let segments = self.segments.lock();
        segments.get(segments.partition_point(|segment| segment.numbers.end <= number)).cloned()
    }

    /// `None` if the file is gone.
    fn open(&self, segment: &Segment) -> io::Result<Option<Box<dyn DiskFile>>> {
        crate::disk::open_if_present(&*self.disk, &segment::file_name(self.id, segment.numbers.start))
    }

    fn find(&self, segment: &Segment, file: &dyn DiskFile, number: u64) -> io::Result<u64> {
        if let Some((index, used)) = self.indexes.lock().get_mut(&segment.numbers.start) {
            *used = true;
            return Ok(index.offset(number));
        }
        let mut index = Index::default();
        let mut scanner = Scanner::new(file, self.id, segment, segment::HEADER, 1 << 20)?;
        while let Some((span, message)) = scanner.next()? {
            index.note(Mark { number: message.number, offset: span.start });
        }
        let offset = index.offset(number);
        self.indexes.lock().entry(segment.numbers.start).or_insert((index, true));
        Ok(offset)
    }
}
