//! Topics and subscriptions on an embedded log: append, lease, acknowledge.
//!
//! [`Topic::append`] puts a message in the topic's open batch and gives a [`Receipt`], which is
//! ready once `fdatasync` has returned for that batch. A [`Subscription`] remembers which messages
//! are unacknowledged, and a [`Consumer`] leases them. docs/storage.md describes the files.

mod budget;
mod catalogue;
mod consumer;
mod disk;
mod document;
mod log;
mod message;
mod record;
mod retention;
mod segment;
#[cfg(any(test, feature = "testing"))]
mod simulated_disk;
mod subscription;
mod topic;
mod writer;

#[cfg(test)]
mod tests;

pub use budget::{Budget, Reservation};
pub use catalogue::Topics;
pub use consumer::{Consumer, Delivery, Terms};
pub use disk::{Disk, DiskFile, Folder, Space};
pub use log::Receipt;
pub use message::{Attribute, Attributes, Message};
pub use retention::{Retention, Upkeep};
#[cfg(any(test, feature = "testing"))]
pub use simulated_disk::SimulatedDisk;
pub use subscription::{AckId, Backlog, Push, Subscription, SubscriptionSettings};
pub use topic::{Topic, TopicSettings};

/// Microseconds since 1970.
pub type UnixMicros = i64;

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
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// Runs file work off the threads that serve connections.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?
}

fn random_id() -> Result<u32, Error> {
    let mut bytes = [0; 4];
    aws_lc_rs::rand::fill(&mut bytes).map_err(std::io::Error::other)?;
    Ok(u32::from_le_bytes(bytes))
}
