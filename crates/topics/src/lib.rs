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
pub use jetstream::Engines;
pub use message::{Attribute, Attributes, Message};
#[cfg(any(test, feature = "testing"))]
pub use simulated_disk::SimulatedDisk;
pub use subscription::{AckId, Backlog, Push, Subscription, SubscriptionSettings};
pub use topic::{Topic, TopicSettings};
pub use upkeep::{Retention, Upkeep};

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
    #[error("JetStream: {0}")]
    JetStream(String),
    #[error(transparent)]
    Registry(#[from] weirgate_registry::Error),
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
