//! One file of a topic's log, and reading it.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use bytes::{Buf as _, Bytes};
use serde::{Deserialize, Serialize};

use crate::record::{self, Header};
use crate::{DiskFile, Error, Message, RunningMicros, UnixMicros};

const MAGIC: &[u8; 8] = b"WEIRLOG\n";
const VERSION: u32 = 2;
/// The magic, the version, the id offset, and a CRC-32 of those.
pub(crate) const HEADER: u64 = 24;
/// The index has an entry about this often.
const INDEX_STRIDE: u64 = 64 * 1024;

/// What the manifest knows of one file. Only what has been synced is counted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub(crate) numbers: Range<u64>,
    pub(crate) size: u64,
    /// A message's id is its number plus this.
    pub(crate) id_offset: u64,
    /// The bounds of its messages' times. Those need not rise, since the wall clock can be set back.
    pub(crate) earliest: UnixMicros,
    pub(crate) latest: UnixMicros,
    /// When it got its first and its last message.
    pub(crate) begun: RunningMicros,
    pub(crate) written: RunningMicros,
    /// The numbers of the messages that were damaged and have been given up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) lost: Vec<Range<u64>>,
    /// The file's [`stamp`](DiskFile::stamp) when it was last known to be whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stamp: Option<i64>,
}

/// Where a record starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    pub(crate) number: u64,
    pub(crate) offset: u64,
}

/// A sparse index of one segment.
#[derive(Debug, Default)]
pub(crate) struct Index(Vec<Mark>);

impl Segment {
    /// One that has no message yet.
    pub(crate) fn new(first: u64, id_offset: u64, now: RunningMicros) -> Self {
        Self {
            numbers: first..first,
            size: HEADER,
            id_offset,
            earliest: UnixMicros::MAX,
            latest: UnixMicros::MIN,
            begun: now,
            written: now,
            lost: Vec::new(),
            stamp: None,
        }
    }

    pub(crate) fn note_time(&mut self, time: UnixMicros) {
        self.earliest = self.earliest.min(time);
        self.latest = self.latest.max(time);
    }

    /// Puts it at the end of `segments`, in place of what they knew of the same file.
    pub(crate) fn put_last(self, segments: &mut VecDeque<Self>) {
        segments.pop_back_if(|last| last.numbers.start == self.numbers.start);
        segments.push_back(self);
    }

    /// The numbers of the messages that it holds.
    pub(crate) fn held(&self) -> impl Iterator<Item = Range<u64>> {
        let starts = std::iter::once(self.numbers.start).chain(self.lost.iter().map(|lost| lost.end));
        let ends = self.lost.iter().map(|lost| lost.start).chain([self.numbers.end]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty())
    }

    pub(crate) fn count(&self) -> u64 {
        self.held().map(|range| range.end - range.start).sum()
    }
}

impl Index {
    pub(crate) fn note(&mut self, mark: Mark) {
        if self.0.last().is_none_or(|last| mark.offset >= last.offset + INDEX_STRIDE) {
            self.0.push(mark);
        }
    }

    /// Where to start reading to find the record with this number.
    pub(crate) fn offset(&self, number: u64) -> u64 {
        let before = self.0.partition_point(|mark| mark.number <= number);
        self.0[..before].last().map_or(HEADER, |mark| mark.offset)
    }
}

pub(crate) fn file_name(topic: u32, first_number: u64) -> String {
    format!("{topic:08x}-{first_number:020}.log")
}

/// The topic and the first number, if `name` is one that [`file_name`] gives.
pub(crate) fn parse_file_name(name: &str) -> Option<(u32, u64)> {
    let (topic, first) = name.strip_suffix(".log")?.split_once('-')?;
    let topic = u32::from_str_radix(topic, 16).ok()?;
    let first = first.parse().ok()?;
    (file_name(topic, first) == name).then_some((topic, first))
}

pub(crate) fn header(id_offset: u64) -> Vec<u8> {
    let mut header = [&MAGIC[..], &VERSION.to_le_bytes(), &id_offset.to_le_bytes()].concat();
    header.extend_from_slice(&crc32fast::hash(&header).to_le_bytes());
    header
}

/// The id offset of the segment that starts with `bytes`, or `None` if its header is torn or damaged.
pub(crate) fn read_header(bytes: &[u8], name: &str) -> Result<Option<u64>, Error> {
    let Some(mut fields) = bytes.get(MAGIC.len()..HEADER as usize) else { return Ok(None) };
    let version = fields.get_u32_le();
    let id_offset = fields.get_u64_le();
    if fields.get_u32_le() != crc32fast::hash(&bytes[..20]) {
        return Ok(None);
    }
    match version {
        // There a message's id is its number, and the field holds a time.
        1 => Ok(Some(0)),
        VERSION => Ok(Some(id_offset)),
        found => Err(Error::NewerFormat { file: name.to_owned(), found }),
    }
}

/// Yields the intact records in a span of a file, and steps over whatever lies between them.
pub(crate) struct Scanner<'a> {
    /// `None` if the buffer holds the whole span.
    file: Option<&'a dyn DiskFile>,
    topic: u32,
    id_offset: u64,
    /// The file's bytes from `offset` on.
    buffer: Bytes,
    offset: u64,
    end: u64,
    read_size: usize,
}

impl<'a> Scanner<'a> {
    /// From `offset` to the end of the segment, or of the file if that has been cut short.
    pub(crate) fn new(
        file: &'a dyn DiskFile,
        topic: u32,
        segment: &Segment,
        offset: u64,
        read_size: usize,
    ) -> io::Result<Self> {
        let end = segment.size.min(file.size()?);
        Ok(Self {
            file: Some(file),
            topic,
            id_offset: segment.id_offset,
            buffer: Bytes::new(),
            offset,
            end,
            read_size,
        })
    }

    /// Over a whole file that is in memory.
    pub(crate) fn in_memory(file: &Bytes, topic: u32, id_offset: u64) -> Self {
        let buffer = file.slice(file.len().min(HEADER as usize)..);
        Self { file: None, topic, id_offset, buffer, offset: HEADER, end: file.len() as u64, read_size: 0 }
    }

    /// The next record, and the span that it takes up.
    pub(crate) fn next(&mut self) -> io::Result<Option<(Range<u64>, Message)>> {
        while self.fill(record::HEADER)? {
            if let Some(header) = Header::parse(self.topic, &self.buffer)
                && self.fill(header.size)?
                && header.matches(&self.buffer[..header.size])
            {
                let span = self.offset..self.offset + header.size as u64;
                self.offset = span.end;
                return Ok(Some((span, header.message(self.buffer.split_to(header.size), self.id_offset))));
            }
            let first_byte = self.topic.to_le_bytes()[0];
            let skip = 1 + self.buffer[1..].iter().take_while(|&&byte| byte != first_byte).count();
            self.buffer.advance(skip);
            self.offset += skip as u64;
        }
        Ok(None)
    }

    /// False if the span ends sooner.
    fn fill(&mut self, wanted: usize) -> io::Result<bool> {
        if self.buffer.len() >= wanted {
            return Ok(true);
        }
        let left = usize::try_from(self.end.saturating_sub(self.offset)).unwrap_or(usize::MAX);
        let Some(file) = self.file.filter(|_| left >= wanted) else { return Ok(false) };
        let mut buffer = vec![0; self.read_size.clamp(wanted, left)];
        file.read_at(&mut buffer, self.offset)?;
        self.buffer = buffer.into();
        Ok(true)
    }
}
