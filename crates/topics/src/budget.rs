use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The bytes that all of the process's queues may hold together.
///
/// Messages on their way in may take only half, so that senders who stall halfway can never keep
/// complete messages from the disk.
#[derive(Debug)]
pub struct Budget {
    limit: usize,
    reserved: AtomicUsize,
    unsynced: AtomicUsize,
}

/// Gives its bytes back when dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, reserved: AtomicUsize::new(0), unsynced: AtomicUsize::new(0) })
    }

    pub fn try_reserve(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        let add = |reserved: usize| reserved.checked_add(bytes).filter(|&total| total <= self.limit / 2);
        self.reserved.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Reservation { budget: self.clone(), bytes })
    }

    /// Whether so much waits for the disk that nothing more should be appended.
    pub fn is_spent(&self) -> bool {
        // A batch's buffer can be twice its contents.
        self.unsynced.load(Relaxed) >= self.limit / 4
    }

    pub(crate) fn appended(&self, bytes: usize) {
        self.unsynced.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn synced(&self, bytes: usize) {
        self.unsynced.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.reserved.fetch_sub(self.bytes, Relaxed);
    }
}
