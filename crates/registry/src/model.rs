//! What is stored. The field names of the types that serialize are part of the stored format.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirgate_auth::{CertificateDetails, KeyFormat, PublicKey};
use weirgate_quota::{Action, Dimension, Quota, Scope, Window};

use crate::UnixMicros;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProjectSettings {
    pub quotas: BTreeMap<Quota, QuotaOverride>,
    pub limits: Vec<CustomLimit>,
    pub increase_requests: Vec<IncreaseRequest>,
    /// The last number given to a custom limit or a request.
    pub last_number: u32,
    pub bytes_per_token: Option<u64>,
    pub stored_bytes_limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QuotaOverride {
    /// What the owner allows.
    pub ceiling: Option<u64>,
    /// What the project's admin chose below that.
    pub lowered: Option<u64>,
    pub action: Option<Action>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CustomLimit {
    pub number: u32,
    pub scope: Scope,
    pub agent: Option<String>,
    pub dimension: Dimension,
    pub window: Window,
    pub limit: u64,
    pub action: Action,
    pub made_by_owner: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IncreaseRequest {
    pub number: u32,
    pub quota: Quota,
    pub limit: u64,
    pub reason: String,
    pub requested_by: String,
    pub time: UnixMicros,
    /// `None` until the owner has decided.
    pub granted: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    Viewer,
    DeviceController,
    Provisioner,
    Editor,
    Admin,
    Subscriber,
    MetricsReader,
    LimitChecker,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub project: String,
    pub name: String,
    pub role: Role,
    /// Of the secret, which is never stored.
    pub sha256: [u8; 32],
    pub created: UnixMicros,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Registry {
    pub number: u64,
    pub project: String,
    pub location: String,
    pub id: String,
    pub settings: RegistrySettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RegistrySettings {
    pub event_routes: Vec<EventRoute>,
    pub state_topic: Option<String>,
    pub presence_topic: Option<String>,
    pub mqtt_disabled: bool,
    pub http_disabled: bool,
    pub log_level: Option<LogLevel>,
    pub authorities: Vec<Authority>,
    pub policy: Policy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventRoute {
    /// Empty matches every event.
    pub subfolder: String,
    pub topic: String,
}

/// A CA that must have signed each new device certificate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Authority {
    pub pem: String,
    pub details: CertificateDetails,
}

/// A registry's IAM policy: the members that hold each role on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub members: BTreeMap<Role, BTreeSet<String>>,
    pub revision: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LogLevel {
    None,
    Error,
    Info,
    Debug,
}

/// Which parts are filled in depends on the [`Detail`](crate::Detail) that was asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub num_id: u64,
    pub id: String,
    pub settings: DeviceSettings,
    pub metadata: BTreeMap<String, String>,
    pub status: DeviceStatus,
    pub config: Option<Version>,
    pub state: Option<Version>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceSettings {
    pub credentials: Vec<Credential>,
    pub blocked: bool,
    pub log_level: Option<LogLevel>,
    /// `None` if it was left unspecified, which means no.
    pub is_gateway: Option<bool>,
    pub auth_method: Option<AuthMethod>,
}

/// How a gateway proves that it may act for a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AuthMethod {
    Association,
    DeviceToken,
    AssociationAndDeviceToken,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    pub format: KeyFormat,
    pub pem: String,
    pub key: PublicKey,
    pub expires: Option<UnixMicros>,
}

/// What the gateway has seen of a device. It is written behind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceStatus {
    pub last_heartbeat: Option<UnixMicros>,
    pub last_event: Option<UnixMicros>,
    pub last_state: Option<UnixMicros>,
    pub last_config_send: Option<UnixMicros>,
    /// Recent config versions and when each was acknowledged, latest last.
    pub config_acks: Vec<(u64, UnixMicros)>,
    pub last_error: Option<Box<LastError>>,
    /// The gateway's id, and when.
    pub last_gateway: Option<Box<(String, UnixMicros)>>,
    /// The newest MQTT session: its number, and when it began.
    pub session: Option<(u64, UnixMicros)>,
    /// When and why that session ended. `None` while it lasts.
    pub left: Option<Box<(UnixMicros, String)>>,
    /// The node of a cluster that holds that session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<std::num::NonZeroU32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastError {
    pub time: UnixMicros,
    /// A `google.rpc.Code`.
    pub code: i32,
    pub message: String,
}

impl DeviceStatus {
    pub const CONFIG_ACKS_KEPT: usize = 10;

    /// Takes whatever is newer in what another node has seen.
    pub fn absorb(&mut self, other: Self) {
        self.last_heartbeat = self.last_heartbeat.max(other.last_heartbeat);
        self.last_event = self.last_event.max(other.last_event);
        self.last_state = self.last_state.max(other.last_state);
        self.last_config_send = self.last_config_send.max(other.last_config_send);
        self.last_error = self.last_error.take().into_iter().chain(other.last_error).max_by_key(|it| it.time);
        self.last_gateway =
            self.last_gateway.take().into_iter().chain(other.last_gateway).max_by_key(|it| it.1);
        if (other.session, other.left.is_some()) > (self.session, self.left.is_some()) {
            (self.session, self.left, self.node) = (other.session, other.left, other.node);
        }
        let acks = &mut self.config_acks;
        acks.extend(other.config_acks);
        acks.sort_unstable_by_key(|&(version, time)| (version, std::cmp::Reverse(time)));
        acks.dedup_by_key(|(version, _)| *version);
        acks.drain(..acks.len().saturating_sub(Self::CONFIG_ACKS_KEPT));
    }
    pub fn is_online(&self) -> bool {
        self.session.is_some() && self.left.is_none()
    }

    pub fn config_ack_time(&self, version: u64) -> Option<UnixMicros> {
        self.config_acks.iter().find(|(acknowledged, _)| *acknowledged == version).map(|(_, time)| *time)
    }
}

/// One config or state of a device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Version {
    pub number: u64,
    pub time: UnixMicros,
    pub data: Bytes,
}
