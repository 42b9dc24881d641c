//! What the HTTP bridge and the admin API share: bodies in, and Google's JSON errors out.

mod body;
mod reply;

pub use body::{Body, read_body};
pub use reply::{ErrorDetails, Reply, bearer, error_reply, http_status, json_reply};
