//! One line of the activity history. It is stored, and shown by the API, in this shape.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use weirgate_quota::{Dimension, Exceeded, Scope, Window};
use weirgate_registry::UnixMicros;

use super::{Note, Outcome};
use crate::{Bridge, Origin, Reason, Refusal};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// Of the latest repeat. No two entries have the same.
    #[serde(skip)]
    pub time: UnixMicros,
    pub event_type: EventType,
    pub status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    pub message: String,
    /// How many times in a row this happened.
    pub count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// The id of the gateway that acted for the device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Bridge>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(flatten)]
    pub limit: Option<LimitDetails>,
    /// The name of the operator token that made the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
}

/// Which limit fired.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LimitDetails {
    pub quota: String,
    pub scope: Scope,
    pub dimension: Dimension,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<Window>,
    pub limit: u64,
    /// In seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum EventType {
    Connect,
    Disconnect,
    AttachToGateway,
    DetachFromGateway,
    /// A telemetry event.
    Publish,
    State,
    Subscribe,
    Config,
    Command,
    Puback,
    Pingreq,
    /// Signing in on the HTTP bridge.
    Request,
    CheckLimits,
    Admin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    Ok,
    Denied,
    /// A connection ended with no goodbye and no rule broken.
    Closed,
    Delayed,
    Observed,
}

impl Status {
    pub const ALL: [Self; 5] = [Self::Ok, Self::Denied, Self::Closed, Self::Delayed, Self::Observed];

    pub fn as_str(self) -> &'static str {
        ["OK", "DENIED", "CLOSED", "DELAYED", "OBSERVED"][self as usize]
    }
}

impl From<&Exceeded> for LimitDetails {
    fn from(exceeded: &Exceeded) -> Self {
        let Exceeded { id, scope, dimension, window, limit, .. } = *exceeded;
        Self {
            quota: id.to_string(),
            scope,
            dimension,
            window,
            limit,
            retry_after: exceeded.retry_after_seconds(),
        }
    }
}

impl Entry {
    pub(super) fn new(note: &Note<'_>) -> Self {
        let mut entry = Self {
            time: 0,
            event_type: note.event,
            status: note.outcome.status(),
            reason: None,
            message: String::new(),
            count: 1,
            device: None,
            gateway: None,
            agent: None,
            user: note.user.filter(|user| crate::names::check_user("", user).is_ok()).map(str::to_owned),
            protocol: None,
            address: None,
            limit: None,
            token: None,
            method: None,
            resource: None,
        };
        let mut explain = |prefix: &str, refusal: &Refusal| {
            (entry.reason, entry.message) = (Some(refusal.reason()), format!("{prefix}{refusal}"));
            entry.limit = if let Refusal::Quota(exceeded) = refusal { Some(exceeded.into()) } else { None };
        };
        match &note.outcome {
            Outcome::Refused(refusal) | Outcome::Ended(refusal) => explain("", refusal),
            Outcome::Delayed(refusal) => explain("Messages are waiting, unacknowledged. ", refusal),
            Outcome::Observed(exceeded) => {
                explain("Let through, as the limit only observes. ", &Refusal::Quota(*exceeded))
            }
            Outcome::Done(message) => entry.message = message.to_string(),
        }
        entry
    }

    pub(super) fn set_origin(&mut self, origin: Origin) {
        (self.protocol, self.address) = (Some(origin.bridge), Some(origin.address));
    }

    /// About its length as JSON, which `log_bytes_per_project` counts.
    pub(super) fn size(&self) -> usize {
        let texts = [&self.device, &self.gateway, &self.agent, &self.user];
        150 + self.message.len() + texts.into_iter().flatten().map(String::len).sum::<usize>()
    }
}
