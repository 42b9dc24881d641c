//! Topics and subscriptions, on an embedded log or on JetStream: append, lease, acknowledge.
//!
//! [`Topic::append`] puts a message in the topic's open batch and gives a [`Receipt`], which is
//! ready once `fdatasync` has returned for that batch, or JetStream has acknowledged it. A
//! [`Subscription`] remembers which messages are unacknowledged, and a [`Consumer`] leases them.

mod batches;
mod budget;
mod catalogue;
mod consumer;
mod disk;
mod embedded;
mod jetstream;
mod message;
mod record;
#[cfg(any(test, feature = "testing"))]
mod simulated_disk;
mod subscription;
mod topic;
mod upkeep;
mod versioned;

#[cfg(test)]
mod tests;

pub use batches::Receipt;
pub use budget::{Budget, Reservation};
pub use catalogue::{Names, Topics};
pub use consumer::{Consumer, Delivery, Terms};
pub use disk::{Disk, DiskFile, Folder, Space};
pub use embedded::inspect::{Depth, Finding, Inspection, Severity, TopicSummary, back_up};
pub use embedded::spare::{release_spare, reserve_spare};
pub use jetstream::Engines;
pub use message::{Attribute, Attributes, Message};
#[cfg(any(test, feature = "testing"))]
pub use simulated_disk::SimulatedDisk;
pub use subscription::{AckId, Backlog, Push, Subscription, SubscriptionSettings};
pub use topic::{Topic, TopicSettings};
pub use upkeep::{Retention, Upkeep};

/// Microseconds since 1970.
pub type UnixMicros = i64;
/// Microseconds that gateways have run on one data folder.
type RunningMicros = u64;
/// How long this process has really run. It never goes back, and follows no step of the wall clock.
pub type Uptime = std::sync::Arc<dyn Fn() -> std::time::Duration + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it already exists")]
    Exists,
    #[error("it was deleted")]
    Gone,
    #[error("{file} has format version {found}, which needs a newer Weirgate")]
    NewerFormat { file: String, found: u32 },
    #[error("{file} is damaged: {cause}")]
    Damaged { file: String, cause: String },
    #[error("{0}")]
    Loss(Finding),
    #[error("the disk takes no writes: {0}")]
    Unwritable(String),
    #[error("JetStream: {0}")]
    JetStream(String),
    #[error(transparent)]
    Registry(#[from] weirgate_registry::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Error {
    fn unwritable(cause: &std::io::Error) -> Self {
        Self::Unwritable(cause.to_string())
    }
}

/// Runs file work off the threads that serve connections.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?
}

fn random_u64() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    aws_lc_rs::rand::fill(&mut bytes).map_err(std::io::Error::other)?;
    Ok(u64::from_le_bytes(bytes))
}

fn random_id() -> Result<u32, Error> {
    Ok(random_u64()? as u32)
}

/// Where a topic's message ids start in this process. A restored folder cannot know which ids were given
/// after its backup, and the clock may be wrong, so only chance keeps them apart. All ids fit in 63 bits.
fn random_id_offset() -> Result<u64, Error> {
    Ok((1 << 60) + (random_u64()? >> 2))
}
