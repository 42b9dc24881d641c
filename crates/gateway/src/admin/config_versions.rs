//! Choosing config versions, so that no device ever sees one number with two contents.
//!
//! A device on the HTTP bridge says which version it holds, and is told "no change" if that is the current
//! one. It may hold one from before a restore, or from a deleted device of the same name.

use weirgate_registry::{Counter, Store, Version};

use crate::{Gateway, Refusal, random_in};

/// Old firmware keeps the version in a signed 32-bit integer.
pub(super) const VERSION_LIMIT: u64 = 1 << 31;
/// The lower bound is more than a device is given between a backup and its restore. The rest is chance,
/// which keeps two restores of one backup apart, as nothing that the backup holds can.
const SKIPPED: std::ops::Range<u64> = 1 << 20..1 << 23;

/// From here on there is no room to skip that far, so such a device takes steps of its own.
const NEAR_THE_LIMIT: u64 = VERSION_LIMIT - 2 * SKIPPED.end;
/// What is remembered of a deleted device that had nothing but an empty version 1.
const NEVER_CONFIGURED: u64 = 0;

pub(super) fn version_to_remember(last: Option<Version>) -> u64 {
    last.filter(|config| config.number > 1 || !config.data.is_empty())
        .map_or(NEVER_CONFIGURED, |config| config.number)
}

/// The registry has gone back in time, so new versions go on far beyond those that it may have given since.
pub(crate) async fn skip_config_versions(store: &Store) -> Result<(), Refusal> {
    let highest = store.highest_config_version(NEAR_THE_LIMIT).await?;
    let least = highest + random_in(SKIPPED);
    store.set_counter(Counter::LeastConfigVersion, least).await?;
    tracing::info!(least, "the registry was restored or copied, so new config versions skip ahead");
    Ok(())
}

impl Gateway {
    /// Whether a device can rightly hold a version that the registry does not know.
    pub(crate) fn was_restored(&self) -> bool {
        self.least_config_version > 0
    }

    /// The first version of a new device. `of_deleted` is the last one under the same name, if any.
    pub(super) fn first_config_version(&self, of_deleted: Option<u64>, data: &[u8]) -> u64 {
        match of_deleted {
            // A device that is told "no change" about an empty config misses nothing.
            None | Some(NEVER_CONFIGURED) if data.is_empty() => 1,
            None => self.least_config_version.max(1),
            Some(last) => self.least_config_version.max(last.max(1) + 1),
        }
    }

    /// The version that follows `current` for the device with this name.
    pub(super) async fn next_config_version(&self, name: &str, current: u64) -> Result<u64, Refusal> {
        let of_deleted = self.config_version_of_deleted(name).await?.unwrap_or(0);
        let last = current.max(of_deleted);
        let long_step = (VERSION_LIMIT.saturating_sub(last) / 1024).max(1);
        let step = if self.was_restored() && last >= NEAR_THE_LIMIT {
            random_in(long_step..2 * long_step)
        } else {
            1
        };
        let next = self.least_config_version.max(last + step);
        if next == VERSION_LIMIT {
            return Err(Refusal::Precondition(
                "The device has used up its config versions, which stay below 2^31. Create it under another id.".into(),
            ));
        }
        Ok(next)
    }

    pub(super) async fn config_version_of_deleted(&self, name: &str) -> Result<Option<u64>, Refusal> {
        Ok(self.store.config_versions_of_deleted(&[name.to_owned()]).await?.remove(name))
    }
}
