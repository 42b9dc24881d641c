//! One message as it lies in a segment. All integers are little-endian.
//!
//! | Bytes | Holds |
//! |---|---|
//! | 4 | The topic's id. It is random and never shown, so a payload cannot pose as a record. |
//! | 4 | CRC-32 of all that follows |
//! | 4, 4 | Length of the attributes, and of the payload |
//! | 8, 8 | The message's number and time |

use bytes::{Buf as _, Bytes};

use crate::{Attribute, Attributes, Message, UnixMicros};

pub(crate) const HEADER: usize = 32;
/// Far above any quota. A longer length is damage, and must not decide an allocation.
pub(crate) const MAX_BODY: usize = 64 << 20;

pub(crate) struct Header {
    checksum: u32,
    pub(crate) attributes: usize,
    pub(crate) size: usize,
    pub(crate) number: u64,
    pub(crate) time: UnixMicros,
}

/// What a new message consists of.
pub(crate) struct Draft<'a> {
    pub(crate) shared: &'a Attributes,
    pub(crate) own: &'a [(Attribute<'a>, &'a str)],
    pub(crate) payload: &'a [u8],
}

/// Leaves the checksum for [`seal`], which runs outside the topic's lock.
pub(crate) fn encode(topic: u32, number: u64, time: UnixMicros, draft: &Draft<'_>, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER]);
    out.extend_from_slice(&draft.shared.0);
    draft.own.iter().for_each(|(attribute, value)| attribute.encode(value, out));
    let attributes = out.len() - start - HEADER;
    out.extend_from_slice(draft.payload);

    let header = &mut out[start..start + HEADER];
    header[..4].copy_from_slice(&topic.to_le_bytes());
    header[8..12].copy_from_slice(&(attributes as u32).to_le_bytes());
    header[12..16].copy_from_slice(&(draft.payload.len() as u32).to_le_bytes());
    header[16..24].copy_from_slice(&number.to_le_bytes());
    header[24..].copy_from_slice(&time.to_le_bytes());
}

/// Fills in the checksums of a batch, and shows `visit` each record's offset and header.
pub(crate) fn seal(topic: u32, batch: &mut [u8], mut visit: impl FnMut(usize, &Header)) {
    let mut offset = 0;
    while let Some(header) = Header::parse(topic, &batch[offset..]) {
        let checksum = crc32fast::hash(&batch[offset + 8..offset + header.size]);
        batch[offset + 4..offset + 8].copy_from_slice(&checksum.to_le_bytes());
        visit(offset, &header);
        offset += header.size;
    }
}

impl Header {
    pub(crate) fn parse(topic: u32, bytes: &[u8]) -> Option<Self> {
        let mut header = bytes.get(..HEADER)?.strip_prefix(&topic.to_le_bytes())?;
        let checksum = header.get_u32_le();
        let (attributes, payload) = (header.get_u32_le() as usize, header.get_u32_le() as usize);
        let body = attributes.checked_add(payload).filter(|&body| body <= MAX_BODY)?;
        Some(Self {
            checksum,
            attributes,
            size: HEADER + body,
            number: header.get_u64_le(),
            time: header.get_i64_le(),
        })
    }

    /// `record` is the whole of this record.
    pub(crate) fn matches(&self, record: &[u8]) -> bool {
        crc32fast::hash(&record[8..]) == self.checksum
    }

    pub(crate) fn message(&self, mut record: Bytes, id_offset: u64) -> Message {
        record.advance(HEADER);
        let attributes = record.split_to(self.attributes);
        Message {
            id: self.number.wrapping_add(id_offset),
            number: self.number,
            time: self.time,
            attributes,
            payload: record,
        }
    }
}
