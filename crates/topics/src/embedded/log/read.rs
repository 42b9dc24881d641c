//! Finding and reading synced messages. Everything here blocks.

use std::io;
use std::ops::Range;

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

/// Every message that still exists from the number asked for up to `end`.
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
        let mut stretch = Stretch { messages: Vec::new(), end: wanted.start, position: Position::default() };
        let Some((segment, file)) = self.open_segment(|segment| segment.numbers.end <= wanted.start)? else {
            return Ok(Stretch { end: self.first().clamp(wanted.start + 1, wanted.end), ..stretch });
        };
        if wanted.start < segment.numbers.start {
            return Ok(Stretch { end: segment.numbers.start.min(wanted.end), ..stretch });
        }
        let mut offset = if (hint.segment, hint.number) == (segment.numbers.start, wanted.start) {
            hint.offset
        } else {
            self.find(&segment, &*file, |mark| mark.number <= wanted.start)?
        };
        let end = wanted.end.min(segment.numbers.end);
        let count = count.min((end - wanted.start) as usize);
        let read_size = count.saturating_mul(512).min(bytes).clamp(16 * 1024, 1 << 20);
        let mut scanner = Scanner::new(&*file, self.id, offset..segment.size, read_size);
        let mut taken = 0;
        while stretch.end < end && stretch.messages.len() < count && taken < bytes {
            let found = scanner.next()?.filter(|(_, message)| message.number < segment.numbers.end);
            let (start, number) = found
                .as_ref()
                .map_or((segment.size, segment.numbers.end), |(span, message)| (span.start, message.number));
            if number > stretch.end {
                self.set_aside(&segment, &*file, offset..start, number - stretch.end);
                stretch.end = number.min(end);
            }
            let Some((span, message)) = found.filter(|_| number < end) else { return Ok(stretch) };
            offset = span.end;
            if number == stretch.end {
                stretch.end += 1;
                taken += message.size();
                stretch.messages.push(message);
            }
        }
        stretch.position = Position { segment: segment.numbers.start, number: stretch.end, offset };
        Ok(stretch)
    }

    /// The number of the first message at or after `time`.
    pub(crate) fn number_at(&self, time: UnixMicros) -> io::Result<u64> {
        let segments = self.segments();
        let earlier = segments.partition_point(|segment| segment.begun < time);
        // A segment can be begun while a batch from just before is still on its way into it.
        for candidate in segments.iter().skip(earlier.saturating_sub(1)) {
            let Some((segment, file)) =
                self.open_segment(|other| other.numbers.end <= candidate.numbers.start)?
            else {
                break;
            };
            let offset = self.find(&segment, &*file, |mark| mark.time < time)?;
            let mut scanner = Scanner::new(&*file, self.id, offset..segment.size, 128 * 1024);
            while let Some((_, message)) = scanner.next()? {
                if message.time >= time {
                    return Ok(message.number.min(segment.numbers.end));
                }
            }
        }
        Ok(segments.last().map_or(self.first(), |last| last.numbers.end))
    }

    /// The first segment that is not `before`.
    fn open_segment(
        &self,
        before: impl Fn(&Segment) -> bool,
    ) -> io::Result<Option<(Segment, Box<dyn DiskFile>)>> {
        // Opened under the lock, so that retention cannot delete it in between.
        let segments = self.segments.lock();
        let Some(segment) = segments.get(segments.partition_point(before)) else { return Ok(None) };
        Ok(Some((segment.clone(), self.disk.open(&segment::file_name(self.id, segment.numbers.start))?)))
    }

    fn find(
        &self,
        segment: &Segment,
        file: &dyn DiskFile,
        before: impl Fn(&Mark) -> bool,
    ) -> io::Result<u64> {
        if let Some((index, used)) = self.indexes.lock().get_mut(&segment.numbers.start) {
            *used = true;
            return Ok(index.offset(before));
        }
        let mut index = Index::default();
        let mut scanner = Scanner::new(file, self.id, segment::HEADER..segment.size, 1 << 20);
        while let Some((span, message)) = scanner.next()? {
            index.note(Mark { number: message.number, time: message.time, offset: span.start });
        }
        let offset = index.offset(before);
        self.indexes.lock().entry(segment.numbers.start).or_insert((index, true));
        Ok(offset)
    }

    /// Copies bytes that hold no intact record to a file of their own, which nothing deletes.
    fn set_aside(&self, segment: &Segment, file: &dyn DiskFile, span: Range<u64>, lost: u64) {
        let name = format!("{}.{}.damaged", segment::file_name(self.id, segment.numbers.start), span.start);
        let mut bytes = vec![0; span.end.saturating_sub(span.start) as usize];
        let kept =
            file.read_at(&mut bytes, span.start).and_then(|()| self.disk.create(&name)?.write_at(&bytes, 0));
        tracing::error!(
            topic = self.name,
            lost,
            kept_in = if kept.is_ok() { &name } else { "" },
            "skipped messages that are damaged on disk, or that a power cut tore before they were acknowledged"
        );
    }
}
