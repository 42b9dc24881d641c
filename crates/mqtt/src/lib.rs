//! The MQTT 3.1.1 and 5 broker, for devices, gateways and applications.
//!
//! [`Connection`] is the whole protocol as a state machine that owns no socket and reads no clock.
//! [`serve`] is the thin task that drives one over any byte stream.

mod application;
mod codec;
mod connection;
mod device;
mod driver;
mod input;
mod sign_in;
mod topic;

pub use connection::Connection;
pub use driver::serve;

/// The first byte of every MQTT connection, which no HTTP request starts with.
pub const FIRST_BYTE: u8 = 0x10;
