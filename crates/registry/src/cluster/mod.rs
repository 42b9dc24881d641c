//! What only the nodes of a cluster need of their database.

mod changes;
mod documents;
mod leases;
mod locks;
mod moving;
mod nodes;

pub use changes::Change;
pub use leases::{Lease, LeaseBook};
pub use locks::{Lock, LockGuard};
pub use nodes::{Node, NodeId};
