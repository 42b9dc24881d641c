//! How the process as a whole is doing: whether it is busy, and whether it stood still, which
//! devices must not be blamed for.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use weirgate_quota::Instant;

pub(crate) const BEAT: Duration = Duration::from_millis(20);
/// A longer silence is a stall. Shorter ones are within the slack of the windows.
pub(crate) const STALL: Duration = Duration::from_millis(100);
/// What piled up during a stall has been read, or has stalled us anew, this long after it.
const CATCHING_UP: Duration = Duration::from_secs(1);

/// Of messages in one beat: 3,000 a second.
const BUSY: u64 = 60;
/// With this many messages in each read, the senders have batched them already.
const BATCHED: u64 = 8;

/// Times in nanoseconds; zero until there is one.
#[derive(Default)]
pub(crate) struct Pulse {
    last_beat: AtomicU64,
    stall_began: AtomicU64,
    stall_ended: AtomicU64,
    messages: AtomicU64,
    reads: AtomicU64,
    is_busy: AtomicBool,
}

impl Pulse {
    pub(crate) fn beat(&self, now: Instant) {
        if let Some(began) = self.silent_since(now) {
            self.stall_began.store(began.as_nanos(), Relaxed);
            self.stall_ended.store(now.as_nanos(), Relaxed);
        }
        self.last_beat.store(now.as_nanos(), Relaxed);
        let (messages, reads) = (self.messages.swap(0, Relaxed), self.reads.swap(0, Relaxed));
        self.is_busy.store((BUSY..reads * BATCHED).contains(&messages), Relaxed);
    }

    pub(crate) fn count_read(&self) {
        self.reads.fetch_add(1, Relaxed);
    }

    pub(crate) fn count_message(&self) {
        self.messages.fetch_add(1, Relaxed);
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    /// When the present or just-ended stall began.
    pub(crate) fn stall(&self, now: Instant) -> Option<Instant> {
        // A connection can run before the task that beats does.
        self.silent_since(now).or_else(|| {
            let ended = self.stall_ended.load(Relaxed);
            let is_recent = ended != 0 && now < Instant::from_nanos(ended) + CATCHING_UP;
            is_recent.then(|| Instant::from_nanos(self.stall_began.load(Relaxed)))
        })
    }

    fn silent_since(&self, now: Instant) -> Option<Instant> {
        let last = Instant::from_nanos(self.last_beat.load(Relaxed));
        if last.as_nanos() == 0 || now.since(last) <= STALL {
            return None;
        }
        // Stalls that follow one another closely are one.
        let follows_another = last < Instant::from_nanos(self.stall_ended.load(Relaxed)) + BEAT;
        Some(if follows_another { Instant::from_nanos(self.stall_began.load(Relaxed)) } else { last })
    }
}
