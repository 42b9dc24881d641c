//! One file of a topic's log, and reading it.

use std::io;
use std::ops::Range;

use bytes::{Buf as _, Bytes};

use crate::record::{self, Header};
use crate::{DiskFile, Error, Message, UnixMicros};

const MAGIC: &[u8; 8] = b"WEIRLOG\n";
const VERSION: u32 = 1;
/// The magic, the version, when it was begun, and a CRC-32 of those.
pub(crate) const HEADER: u64 = 24;
/// The index has an entry about this often.
const INDEX_STRIDE: u64 = 64 * 1024;

/// What the log knows of one file. Only what has been synced is counted.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub(crate) numbers: Range<u64>,
    pub(crate) size: u64,
    /// Its messages are no older than this, and those of earlier segments no newer.
    pub(crate) begun: UnixMicros,
}

/// Where a record starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    pub(crate) number: u64,
    pub(crate) time: UnixMicros,
    pub(crate) offset: u64,
}

/// A sparse index of one segment, by number and by time.
#[derive(Debug, Default)]
pub(crate) struct Index(Vec<Mark>);

impl Index {
    pub(crate) fn note(&mut self, mark: Mark) {
        if self.0.last().is_none_or(|last| mark.offset >= last.offset + INDEX_STRIDE) {
            self.0.push(mark);
        }
    }

    /// Where to start reading to find the first record that is not `before`.
    pub(crate) fn offset(&self, before: impl Fn(&Mark) -> bool) -> u64 {
        self.0[..self.0.partition_point(before)].last().map_or(HEADER, |mark| mark.offset)
    }
}

pub(crate) fn file_name(topic: u32, first_number: u64) -> String {
    format!("{topic:08x}-{first_number:020}.log")
}

/// The topic and the first number.
pub(crate) fn parse_file_name(name: &str) -> Option<(u32, u64)> {
    let (topic, number) = name.strip_suffix(".log")?.split_once('-')?;
    Some((u32::from_str_radix(topic, 16).ok()?, number.parse().ok()?))
}

pub(crate) fn header(begun: UnixMicros) -> Vec<u8> {
    let mut header = [&MAGIC[..], &VERSION.to_le_bytes(), &begun.to_le_bytes()].concat();
    header.extend_from_slice(&crc32fast::hash(&header).to_le_bytes());
    header
}

/// When the segment was begun, or `None` if the header is torn or damaged.
pub(crate) fn read_header(file: &dyn DiskFile, name: &str) -> Result<Option<UnixMicros>, Error> {
    if file.size()? < HEADER {
        return Ok(None);
    }
    let mut header = [0; HEADER as usize];
    file.read_at(&mut header, 0)?;
    let mut fields = &header[MAGIC.len()..];
    let (found, begun, checksum) = (fields.get_u32_le(), fields.get_i64_le(), fields.get_u32_le());
    if checksum != crc32fast::hash(&header[..20]) {
        return Ok(None);
    }
    if found > VERSION {
        return Err(Error::NewerFormat { file: name.to_owned(), found });
    }
    Ok(Some(begun))
}

/// Yields the intact records in a span of a file, and steps over whatever lies between them.
pub(crate) struct Scanner<'a> {
    file: &'a dyn DiskFile,
    topic: u32,
    /// The file's bytes from `offset` on.
    buffer: Bytes,
    offset: u64,
    end: u64,
    read_size: usize,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(file: &'a dyn DiskFile, topic: u32, span: Range<u64>, read_size: usize) -> Self {
        Self { file, topic, buffer: Bytes::new(), offset: span.start, end: span.end, read_size }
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
                return Ok(Some((span, header.message(self.buffer.split_to(header.size)))));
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
        if left < wanted {
            return Ok(false);
        }
        let mut buffer = vec![0; self.read_size.clamp(wanted, left)];
        self.file.read_at(&mut buffer, self.offset)?;
        self.buffer = buffer.into();
        Ok(true)
    }
}
