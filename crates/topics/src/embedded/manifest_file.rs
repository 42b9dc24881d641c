//! The two copies of the manifest. Each is overwritten in place, one after the other, so that one is
//! always whole and a full disk needs no room for them.

use std::io;

use bytes::Buf as _;

use super::manifest::Manifest;
use crate::disk::read_if_present;
use crate::{Disk, Error};

pub(crate) const NAMES: [&str; 2] = ["manifest.0", "manifest.1"];
const MAGIC: &[u8; 8] = b"WEIRMAN\n";
const VERSION: u32 = 2;
/// A CRC-32 of the rest of the file, the magic and the version. JSON follows, and then spaces.
const HEADER: usize = 16;
const LEAST_BYTES: usize = if cfg!(test) { 256 } else { 32 * 1024 };

/// What one of the two files holds.
pub(crate) enum Contents {
    Missing,
    Damaged,
    Whole(Manifest),
}

pub(crate) fn read(disk: &dyn Disk, name: &str) -> Result<Contents, Error> {
    let Some(bytes) = read_if_present(disk, name)? else { return Ok(Contents::Missing) };
    let Some((mut header, json)) = bytes.split_at_checked(HEADER) else { return Ok(Contents::Damaged) };
    if header.get_u32_le() != crc32fast::hash(&bytes[4..]) || !header.starts_with(MAGIC) {
        return Ok(Contents::Damaged);
    }
    header.advance(MAGIC.len());
    match header.get_u32_le() {
        VERSION => Ok(serde_json::from_slice(json).map_or(Contents::Damaged, Contents::Whole)),
        found => Err(Error::NewerFormat { file: name.to_owned(), found }),
    }
}

/// Writes and syncs both copies. The other one must be whole on disk while `first` is written.
pub(crate) fn write_both(disk: &dyn Disk, manifest: &Manifest, first: &mut usize) -> io::Result<()> {
    let json = serde_json::to_vec(manifest)?;
    for _ in NAMES {
        let file = disk.open_or_create(NAMES[*first])?;
        let size = file.size()?;
        let bytes = encode(&json, size as usize);
        file.write_at(&bytes, 0)?;
        if size > bytes.len() as u64 {
            file.truncate(bytes.len() as u64)?;
        }
        file.sync()?;
        *first = 1 - *first;
    }
    Ok(())
}

/// A file's contents. It keeps its `present_size` if that suits, and otherwise leaves room to grow.
pub(crate) fn encode(json: &[u8], present_size: usize) -> Vec<u8> {
    let mut bytes = [&[0; 4], &MAGIC[..], &VERSION.to_le_bytes(), json].concat();
    let roomy = (bytes.len() + bytes.len() / 8).next_multiple_of(LEAST_BYTES);
    let suits = (bytes.len().max(LEAST_BYTES)..=2 * roomy).contains(&present_size);
    bytes.resize(if suits { present_size } else { roomy }, b' ');
    let checksum = crc32fast::hash(&bytes[4..]);
    bytes[..4].copy_from_slice(&checksum.to_le_bytes());
    bytes
}
