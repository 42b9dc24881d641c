//! Clients for a gateway: the admin API, a device on either bridge, and a simulated fleet.
//!
//! The command line, the demo, the benchmarks and the tests all use these. They share no code with
//! the server, so a test through them checks the wire and not one codec against itself.

mod admin;
mod connector;
pub mod fleet;
mod http;
mod key;
pub mod mqtt;

pub use admin::{Admin, AdminError, encode_path};
pub use connector::{Connector, Stream};
pub use http::{HttpDevice, HttpReply};
pub use key::{DeviceKey, unix_now};
pub use reqwest::Method;
