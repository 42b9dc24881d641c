//! Cutting a byte stream into packets, with a bound on what an unfinished one may cost.

use std::sync::Arc;
use std::time::Duration;

use weirgate_gateway::Refusal;
use weirgate_gateway::quota::Instant;
use weirgate_gateway::topics::{Budget, Reservation};

use crate::codec::Header;

/// Of a packet that is not a PUBLISH.
const MAX_CONTROL_BYTES: usize = 64 * 1024;
/// Of a PUBLISH that is too large, this much is read to learn its topic and id. The rest is skipped.
const HEAD_BYTES: usize = 1024;
/// An unfinished packet larger than this takes its whole size from the process's budget, and must
/// then keep coming.
const SMALL_PACKET: usize = 4 * 1024;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PACKET: Duration = Duration::from_secs(300);
const BUDGET_RETRY: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct Input {
    /// What has been read and not yet handled. Unallocated when empty.
    pub(crate) bytes: Vec<u8>,
    /// What is still to come of a packet that is being skipped.
    to_skip: usize,
    large: Option<Box<LargePacket>>,
}

struct LargePacket {
    memory: Option<Reservation>,
    /// Of the reservation, or of the last attempt at one.
    time: Instant,
}

/// A whole packet, or the head of a PUBLISH that is too large.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub(crate) header: Header,
    pub(crate) bytes: &'a [u8],
}

impl Input {
    /// Takes the next frame off the front of `bytes`. Its length is judged before its body is awaited.
    pub(crate) fn next<'a>(
        &mut self,
        bytes: &mut &'a [u8],
        largest: usize,
    ) -> Result<Option<Frame<'a>>, Refusal> {
        let skipped = self.to_skip.min(bytes.len());
        (*bytes, self.to_skip) = (&bytes[skipped..], self.to_skip - skipped);
        let Some(header) = Header::parse(bytes)? else { return Ok(None) };
        let wanted = match header.packet_length {
            length if header.is_publish() && length > largest => HEAD_BYTES,
            length if !header.is_publish() && length > largest.min(MAX_CONTROL_BYTES) => {
                return Err(Refusal::PacketTooLarge(largest.min(MAX_CONTROL_BYTES)));
            }
            length => length,
        };
        let Some(frame) = bytes.split_off(..wanted) else { return Ok(None) };
        (self.to_skip, self.large) = (header.packet_length - wanted, None);
        Ok(Some(Frame { header, bytes: frame }))
    }

    /// Finds memory for the unfinished packet that `bytes` starts with, if it is a large one.
    pub(crate) fn reserve(&mut self, budget: &Arc<Budget>, largest: usize, now: Instant) {
        let Ok(Some(Header { packet_length, .. })) = Header::parse(&self.bytes) else { return };
        let is_reserved = self.large.as_ref().is_some_and(|large| large.memory.is_some());
        if (SMALL_PACKET..=largest).contains(&packet_length)
            && packet_length > self.bytes.len()
            && !is_reserved
        {
            let memory = budget.try_reserve(packet_length);
            if memory.is_some() {
                self.bytes.reserve_exact(packet_length - self.bytes.len());
            }
            self.large = Some(Box::new(LargePacket { memory, time: now }));
        }
    }

    /// When to ask the budget again, if reading must wait for it.
    pub(crate) fn starved_until(&self) -> Option<Instant> {
        self.large.as_ref().filter(|large| large.memory.is_none()).map(|large| large.time + BUDGET_RETRY)
    }

    /// When the large packet that is on its way has taken too long.
    pub(crate) fn overdue_at(&self, last_heard: Instant) -> Option<Instant> {
        let large = self.large.as_ref().filter(|large| large.memory.is_some())?;
        Some((last_heard + LONGEST_PAUSE).min(large.time + LONGEST_PACKET))
    }
}
