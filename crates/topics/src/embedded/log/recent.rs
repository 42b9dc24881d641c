//! The last few batches, in memory, so that a consumer who keeps up needs no trip to the disk.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::Log;
use crate::Message;
use crate::record::Header;

/// No more than one consumer's batch, and only a topic that has a consumer keeps any.
const MAX_BYTES: usize = 256 * 1024;

#[derive(Default)]
pub(super) struct Recent {
    /// Without gaps, oldest first. Each has the number of its first record.
    batches: VecDeque<(u64, Bytes)>,
    bytes: usize,
    /// What has been synced since a consumer last asked.
    unasked_bytes: Option<usize>,
}

impl Recent {
    /// Takes a copy of a batch that has been synced.
    pub(super) fn add(&mut self, first: u64, batch: &[u8]) {
        self.unasked_bytes =
            self.unasked_bytes.map(|bytes| bytes + batch.len()).filter(|&bytes| bytes <= MAX_BYTES);
        if self.unasked_bytes.is_none() {
            return *self = Self::default();
        }
        self.batches.push_back((first, Bytes::copy_from_slice(batch)));
        self.bytes += batch.len();
        while let Some((_, oldest)) = self.batches.pop_front_if(|_| self.bytes > MAX_BYTES) {
            self.bytes -= oldest.len();
        }
    }
}

impl Log {
    /// Up to `count` messages from the start of `wanted`, stopping once they have `bytes`. Nothing
    /// if the first is not in memory.
    pub(crate) fn read_recent(&self, wanted: Range<u64>, count: usize, bytes: usize) -> Vec<Message> {
        let (mut recent, mut messages, mut taken) = (self.recent.lock(), Vec::new(), 0);
        recent.unasked_bytes = Some(0);
        let Some(start) = recent.batches.partition_point(|(first, _)| *first <= wanted.start).checked_sub(1)
        else {
            return messages;
        };
        for (_, batch) in recent.batches.range(start..) {
            let mut rest = batch.clone();
            while let Some(header) = Header::parse(self.id, &rest) {
                if header.number >= wanted.end || messages.len() >= count || taken >= bytes {
                    return messages;
                }
                let message = header.message(rest.split_to(header.size), self.batches.id_offset);
                if message.number >= wanted.start {
                    taken += message.size();
                    messages.push(message);
                }
            }
        }
        messages
    }
}
