//! How long messages stay, and what a round of upkeep finds.

use std::time::Duration;

use crate::Space;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// How long an unread message stays, unless its topic or subscription says otherwise.
    pub unread: Duration,
    /// How many bytes of read messages stay for `Seek`, over all topics.
    pub read_bytes: u64,
    /// Room kept free for consumers and the registry. At most a tenth of the disk.
    pub reserve_bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { unread: Duration::from_secs(7 * 86_400), read_bytes: 1 << 30, reserve_bytes: 512 << 20 }
    }
}

/// What one round of upkeep found.
#[derive(Clone, Debug, Default)]
pub struct Upkeep {
    pub space: Space,
    /// Time to warn.
    pub disk_is_low: bool,
    /// Only the reserve is left: no more messages may be taken.
    pub disk_is_full: bool,
    /// The prefixes whose unread messages reach their cap.
    pub over_cap: Vec<String>,
    /// The subscription, or topic without one, that holds the most bytes back.
    pub largest_backlog: Option<(String, u64)>,
    pub expired: u64,
}

pub(crate) fn report_expired(name: &str, count: u64) -> u64 {
    if count > 0 {
        tracing::warn!(name, count, "messages expired unread");
    }
    count
}
