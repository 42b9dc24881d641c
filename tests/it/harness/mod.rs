//! A gateway in a temporary folder, and devices for it.

mod admin;
mod device;
mod engines;
mod server;

use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
pub(crate) use serde_json::{Value, json};
pub(crate) use weirgate_client::mqtt::{self, Client, Login, Packet, Version};
pub(crate) use weirgate_client::{AdminError, DeviceKey, HttpDevice, Method, unix_now};

pub(crate) use self::admin::{AdminExt as _, bind, device_name, gateway_fields};
pub(crate) use self::device::{ClientExt as _, Device, expect_message};
pub(crate) use self::engines::{Engines, cluster_section};
pub(crate) use self::server::{RELAXED, Server, folder_with, weirgate};

/// Every gateway starts with this registry.
pub(crate) const REGISTRY: &str = "projects/farm/locations/local/registries/fleet";
/// The bound on any wait. Only a failing test reaches it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) async fn within<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("it did not happen in time")
}

/// Asks until there is an answer.
pub(crate) async fn eventually<T>(mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    within(async {
        loop {
            if let Some(answer) = ask().await {
                return answer;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await
}

pub(crate) fn base64(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}

/// The text in a base64 field, which may be left out.
pub(crate) fn text_of(field: &Value) -> String {
    String::from_utf8(STANDARD.decode(field.as_str().unwrap_or_default()).unwrap()).unwrap()
}

pub(crate) fn payloads(messages: &[Value]) -> Vec<String> {
    messages.iter().map(|message| text_of(&message["data"])).collect()
}

/// A list in a reply, which is left out when it is empty.
pub(crate) fn list(field: &Value) -> Vec<Value> {
    field.as_array().cloned().unwrap_or_default()
}

/// Checks that a call failed with `status`, and with a message that holds `naming`.
#[track_caller]
pub(crate) fn assert_refused(outcome: Result<Value, AdminError>, status: &str, naming: &str) {
    let error = outcome.expect_err("the call was not refused");
    assert_eq!((error.status(), error.to_string().contains(naming)), (status, true), "{error}");
}
