//! The journal, where all topics and subscriptions share one sync.
//!
//! It is two files that were filled with zeros beforehand, so writing needs no free space. They take
//! turns: while one generation is written, a checkpoint makes the one before it needless.
//!
//! | Bytes | A frame holds |
//! |---|---|
//! | 8 | The manifest's salt plus the generation |
//! | 4 | CRC-32 of all that follows |
//! | 4, 4 | The lengths of the JSON and of the data |
//! | | An [`Entry`] as JSON, and then the data of its appends |

use std::io;

use bytes::{Buf as _, Bytes};
use serde::{Deserialize, Serialize};

use super::manifest::{Change, Manifest};
use crate::disk::{fill_with_zeros, is_zero};
use crate::{Disk, DiskFile, RunningMicros};

pub(crate) const NAMES: [&str; 2] = ["journal.0", "journal.1"];
const HEADER: usize = 20;
/// Each frame starts a sector of its own, so a torn write cannot harm the frame before it.
const ALIGNMENT: usize = 512;
const LEAST_BYTES: u64 = if cfg!(test) { 8 * 1024 } else { 64 * 1024 };
const MOST_BYTES: u64 = if cfg!(test) { 8 * 1024 } else { 8 << 20 };
/// A file may grow to this many times its size while the checkpoint before it is still running.
const MOST_GROWTH: u64 = 8;

/// What one sync made durable.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) running: RunningMicros,
    pub(crate) changes: Vec<Change>,
    pub(crate) appends: Vec<Append>,
}

/// Bytes that were written to a segment, which was not synced.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Append {
    pub(crate) topic: u32,
    /// The segment's first number.
    pub(crate) first: u64,
    pub(crate) offset: u64,
    pub(crate) length: usize,
}

/// One generation, open for writing.
pub(crate) struct Journal {
    file: Box<dyn DiskFile>,
    tag: u64,
    /// The size that each file has at least.
    least_bytes: u64,
    capacity: u64,
    position: u64,
    frame: Vec<u8>,
}

/// One generation, as it was read.
#[derive(Default)]
pub(crate) struct Generation {
    pub(crate) running: RunningMicros,
    pub(crate) changes: Vec<Change>,
    pub(crate) appends: Vec<(Append, Bytes)>,
    pub(crate) end: End,
    /// The file ends among the frames. It never does so by itself, since it grows ahead of them.
    pub(crate) is_cut_short: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum End {
    #[default]
    Whole,
    /// The last frame was never synced, so nothing in it was acknowledged.
    Torn,
    /// A frame that was synced no longer passes its checksum.
    Damaged,
}

pub(crate) fn file_name(generation: u64) -> &'static str {
    NAMES[(generation % 2) as usize]
}

pub(crate) fn tag(manifest: &Manifest, generation: u64) -> u64 {
    manifest.salt.wrapping_add(generation)
}

/// The size of each file on a disk of this size.
pub(crate) fn size_for(disk_bytes: u64) -> u64 {
    (disk_bytes / 128).next_multiple_of(4096).clamp(LEAST_BYTES, MOST_BYTES)
}

/// Makes sure of both files and their size, and keeps what they hold.
pub(crate) fn allocate(disk: &dyn Disk, bytes: u64) -> io::Result<()> {
    for name in NAMES {
        let file = disk.open_or_create(name)?;
        fill_with_zeros(&*file, file.size()?..bytes)?;
        file.sync()?;
    }
    Ok(())
}

/// Overwrites all that both files hold, and cuts them back to `bytes`. A checkpoint must have made it needless.
pub(crate) fn erase(disk: &dyn Disk, bytes: u64) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    for name in NAMES {
        let file = disk.open(name)?;
        if file.size()? > bytes {
            file.truncate(bytes)?;
        }
        let size = file.size()?;
        for start in (0..size).step_by(buffer.len()) {
            let length = buffer.len().min((size - start) as usize);
            file.read_at(&mut buffer[..length], start)?;
            if !is_zero(&buffer[..length]) {
                fill_with_zeros(&*file, start..start + length as u64)?;
            }
        }
        file.sync()?;
    }
    Ok(())
}

impl Journal {
    pub(crate) fn begin(disk: &dyn Disk, manifest: &Manifest, generation: u64) -> io::Result<Self> {
        let file = disk.open(file_name(generation))?;
        let tag = tag(manifest, generation);
        let least_bytes = manifest.journal_bytes;
        Ok(Self { file, tag, least_bytes, capacity: least_bytes, position: 0, frame: Vec::new() })
    }

    /// An empty journal takes a frame of any size, and its file grows if need be.
    pub(crate) fn has_room_for(&self, bytes: usize) -> bool {
        self.position == 0 || self.end_after(bytes) <= self.capacity
    }

    /// Makes room for a frame, and says whether the limit and the disk allowed that.
    pub(crate) fn grow_for(&mut self, bytes: usize, disk: &dyn Disk) -> bool {
        let most_bytes = MOST_GROWTH * self.least_bytes;
        // It keeps the room until the gateway stops, so it takes none from a disk that is short of it.
        let has_plenty = disk.space().is_ok_and(|space| space.free >= 8 * most_bytes);
        let wanted = self.end_after(bytes).next_multiple_of(self.least_bytes / 8);
        has_plenty && wanted <= most_bytes && self.grow_to(wanted).is_ok()
    }

    fn grow_to(&mut self, capacity: u64) -> io::Result<()> {
        fill_with_zeros(&*self.file, self.file.size()?..capacity)?;
        self.file.sync()?;
        self.capacity = capacity;
        Ok(())
    }

    fn end_after(&self, bytes: usize) -> u64 {
        // One sector is for the rounding, one for the provisional frame, and one always stays behind that.
        self.position + (HEADER + bytes + 3 * ALIGNMENT) as u64
    }

    /// Returns once the frame is on disk. After an error, the next frame takes its place.
    pub(crate) fn append(&mut self, entry: &Entry, data: &[&[u8]]) -> io::Result<()> {
        self.encode(entry, data)?;
        let end = self.end_after(self.frame.len() - HEADER);
        if end > self.capacity {
            self.grow_to(end)?;
        }
        self.file.write_at(&self.frame, self.position)?;
        self.file.sync()?;
        self.position += self.frame.len().next_multiple_of(ALIGNMENT) as u64;
        Ok(())
    }

    /// Writes a frame without a sync, where the next will overwrite it. It shows a reader that the frame
    /// before it was synced, which tells damage there from a torn write.
    pub(crate) fn append_provisionally(&mut self, entry: &Entry) {
        // Nothing that was acknowledged depends on it.
        let _ = self.encode(entry, &[]).and_then(|()| self.file.write_at(&self.frame, self.position));
    }

    fn encode(&mut self, entry: &Entry, data: &[&[u8]]) -> io::Result<()> {
        let frame = &mut self.frame;
        frame.clear();
        frame.shrink_to(1 << 20);
        frame.resize(HEADER, 0);
        serde_json::to_writer(&mut *frame, entry)?;
        let json_length = frame.len() - HEADER;
        data.iter().for_each(|bytes| frame.extend_from_slice(bytes));
        let data_length = frame.len() - HEADER - json_length;

        frame[..8].copy_from_slice(&self.tag.to_le_bytes());
        frame[12..16].copy_from_slice(&(json_length as u32).to_le_bytes());
        frame[16..20].copy_from_slice(&(data_length as u32).to_le_bytes());
        let checksum = crc32fast::hash(&frame[12..]);
        frame[8..12].copy_from_slice(&checksum.to_le_bytes());
        Ok(())
    }
}

impl Generation {
    /// Takes in every whole frame of a file that has this tag, those behind damage too.
    pub(crate) fn read(file: &Bytes, tag: u64) -> Self {
        let mut generation = Self::default();
        let mut expected = 0;
        let mut offset = 0;
        while offset < file.len() {
            let Some((entry, mut data, length)) = read_frame(file, offset, tag) else {
                offset += ALIGNMENT;
                continue;
            };
            if offset != expected {
                generation.end = End::Damaged;
            }
            for append in entry.appends {
                generation.appends.push((append, data.split_to(append.length.min(data.len()))));
            }
            generation.changes.extend(entry.changes);
            generation.running = entry.running;
            offset += length.next_multiple_of(ALIGNMENT);
            expected = offset;
        }
        let torn_frame_end = read_header(file, expected, tag).map(|header| header.end);
        if torn_frame_end.is_some() && generation.end == End::Whole {
            generation.end = End::Torn;
        }
        generation.is_cut_short = torn_frame_end.unwrap_or(expected + HEADER) > file.len();
        generation
    }
}

struct Header {
    checksum: u32,
    /// Offsets in the file.
    json_end: usize,
    end: usize,
}

fn read_header(file: &[u8], offset: usize, tag: u64) -> Option<Header> {
    let mut header = file.get(offset..offset + HEADER)?.strip_prefix(&tag.to_le_bytes())?;
    let checksum = header.get_u32_le();
    let json_end = offset + HEADER + header.get_u32_le() as usize;
    Some(Header { checksum, json_end, end: json_end + header.get_u32_le() as usize })
}

/// The entry, its data, and the length of the frame.
fn read_frame(file: &Bytes, offset: usize, tag: u64) -> Option<(Entry, Bytes, usize)> {
    let Header { checksum, json_end, end } = read_header(file, offset, tag)?;
    if crc32fast::hash(file.get(offset + 12..end)?) != checksum {
        return None;
    }
    let entry = serde_json::from_slice(&file[offset + HEADER..json_end]).ok()?;
    Some((entry, file.slice(json_end..end), end - offset))
}
