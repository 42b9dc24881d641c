//! A cluster's two engines, and calls on JetStream's API.

use std::time::Duration;

use async_nats::{Client, Request};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use weirgate_registry::Store;

use crate::Error;

/// A server that is there answers far sooner. One that is electing a leader does not answer at all.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
/// Creating something replicated includes its first election.
const CREATION_PATIENCE: Duration = Duration::from_secs(10);
const NO_SUCH_CONSUMER: u32 = 10_014;
const NO_SUCH_MESSAGE: u32 = 10_037;
const NO_SUCH_STREAM: u32 = 10_059;

#[derive(Clone)]
pub struct Engines {
    pub nats: Client,
    pub store: Store,
    /// Part of every subject and stream's name, so that clusters can share NATS servers.
    pub name: String,
}

#[derive(Deserialize)]
pub(super) struct Outcome {
    error: Option<Fault>,
}

#[derive(Deserialize)]
struct Fault {
    #[serde(default)]
    err_code: u32,
    description: String,
}

pub(super) fn unreachable(error: impl ToString) -> Error {
    Error::JetStream(error.to_string())
}

impl Outcome {
    /// What is missing is [`Error::Gone`].
    pub(super) fn check(reply: &[u8]) -> Result<(), Error> {
        match serde_json::from_slice::<Self>(reply).map_err(unreachable)?.error {
            None => Ok(()),
            Some(Fault { err_code: NO_SUCH_CONSUMER | NO_SUCH_MESSAGE | NO_SUCH_STREAM, .. }) => {
                Err(Error::Gone)
            }
            Some(fault) => Err(Error::JetStream(fault.description)),
        }
    }
}

impl Engines {
    pub async fn new(nats: Client, store: Store) -> Result<Self, Error> {
        let name = store.add_document("name", &format!("weirgate-{:08x}", crate::random_id()?)).await?;
        Ok(Self { nats, store, name })
    }

    /// Three copies on a cluster of servers, and one on a lone server.
    pub(super) fn replicas(&self) -> u8 {
        if self.nats.server_info().cluster.is_some() { 3 } else { 1 }
    }

    /// `method` is what follows `$JS.API.`.
    pub(super) async fn call<T: DeserializeOwned>(&self, method: String, body: Value) -> Result<T, Error> {
        let patience = if method.contains(".CREATE.") { CREATION_PATIENCE } else { PATIENCE };
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = Request::new().payload(body.into()).timeout(Some(patience));
        let reply =
            self.nats.send_request(format!("$JS.API.{method}"), request).await.map_err(unreachable)?;
        Outcome::check(&reply.payload)?;
        serde_json::from_slice(&reply.payload).map_err(unreachable)
    }

    pub(super) async fn command(&self, method: String, body: Value) -> Result<(), Error> {
        self.call::<Outcome>(method, body).await.map(drop)
    }
}
