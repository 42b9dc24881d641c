//! Every way that something can be turned down or ended.

use weirgate_auth::{Algorithm, TokenError};
use weirgate_quota::Exceeded;

use crate::Bridge;

const UNWRITABLE: Refusal = Refusal::Unavailable("the gateway's disk is full, or cannot be written to");

/// Each message names the cause and, where there is one, the cure. Where Cloud IoT Core's wording
/// is known to be matched by monitoring or by Google's samples, it is kept.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error(
        "{0} is not a device's name. Use projects/PROJECT/locations/LOCATION/registries/REGISTRY/devices/DEVICE. An MQTT application gives projects/PROJECT/topics/TOPIC as its user name instead."
    )]
    NotADeviceName(String),
    /// All that a caller learns of the next five, so that an unknown device looks like a wrong key.
    #[error(
        "The device was not accepted: it is unknown or blocked, or none of its keys signed this JWT. The gateway's activity history says which."
    )]
    NotAccepted,
    #[error("There is no such {0}. Check the name, which is case-sensitive, or create it.")]
    Unknown(&'static str),
    #[error("The device has no unexpired {0} key. Add a credential for the key that it signs with.")]
    NoUsableKey(Algorithm),
    #[error(
        "None of the device's keys signed this JWT. Register the public half of the key that it signs with."
    )]
    WrongKey,
    #[error("The ES256 signature is in DER form. Send the raw 64 bytes, r then s.")]
    DerSignature,
    #[error("The device is blocked. Unblock it to let it in.")]
    Blocked,
    #[error("The device was deleted.")]
    Deleted,
    #[error("The key that signed its JWT was removed or has expired. Sign in again with a current key.")]
    KeyRevoked,
    #[error("{0} is switched off for this registry. Enable it in the registry's settings.")]
    BridgeDisabled(Bridge),
    #[error("{0}")]
    Quota(Exceeded),
    #[error(
        "The project's unread telemetry has reached its cap of {0} bytes. Consume it, or have the owner raise the cap."
    )]
    StorageCap(u64),
    #[error("The topic {topic} is not allowed. {allowed}")]
    ForbiddenTopic { topic: String, allowed: String },
    #[error(transparent)]
    Relay(#[from] RelayFault),

    #[error("Malformed packet: {0}.")]
    Malformed(String),
    #[error("The packet is larger than the {0} bytes allowed for its kind.")]
    PacketTooLarge(usize),
    #[error("Only MQTT 3.1.1 and 5 are served. Set the client's protocol version to one of them.")]
    UnsupportedVersion,
    #[error("QoS 2 is not supported. Publish at QoS 0 or 1.")]
    UnsupportedQos,
    #[error("The TLS handshake failed: {0}")]
    Handshake(String),
    #[error("The client did not finish {0} in time.")]
    TooSlow(&'static str),
    #[error("The connection broke or was closed by the client.")]
    ConnectionLost,
    #[error(
        "There is another active connection with the same device ID or client id, which replaced this one. If this repeats, two clients share an id."
    )]
    Replaced,
    #[error(
        "The keep-alive check failed: no packet came for 1.5 times the keep-alive of {0} s. Send pings, or choose a longer one."
    )]
    KeepAliveMissed(u16),
    #[error("No packet came for {0} s (mqtt_idle_time). Set a keep-alive below that.")]
    Idle(u64),
    #[error(
        "The connection neared the longest that one may last, {0} s (mqtt_connection_time). Connect again."
    )]
    ConnectionTime(u64),
    #[error("Closed because the server is shutting down. Connect again shortly.")]
    ShuttingDown,

    #[error(
        "The operator token is missing, wrong or revoked. Send `authorization: Bearer TOKEN`; `weirgate token` prints the owner's."
    )]
    BadOperatorToken,
    #[error("{0}")]
    Denied(String),
    #[error("{field} {rule}.")]
    Invalid { field: String, rule: String },
    #[error("{0} does not exist.")]
    NotFound(String),
    #[error("{0} already exists.")]
    Exists(String),
    #[error("{0}")]
    Precondition(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    OutOfRange(String),
    #[error("{0}")]
    Exhausted(String),
    #[error(
        "The device did not acknowledge the command within {0} s (command_timeout). It may still have received it."
    )]
    CommandTimeout(u64),
    #[error("{0} is not implemented by Weirgate.")]
    Unimplemented(String),
    #[error("Not now: {0}. Try again shortly.")]
    Unavailable(&'static str),
    /// Says nothing to the caller; the cause is logged where it is made.
    #[error("The gateway failed on its side. Try again; its log has the cause.")]
    Internal(String),
}

/// Why a gateway may not act for a device.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RelayFault {
    #[error("Only a gateway may act for another device. Create it with gatewayConfig.gatewayType GATEWAY.")]
    NotAGateway,
    #[error("The gateway has no gatewayAuthMethod, so no device may use it. Set one.")]
    NoAuthMethod,
    #[error("The device is unknown or is not bound to this gateway. Bind it first.")]
    NotBound,
    #[error("This gateway's auth method needs the device's own JWT.")]
    DeviceTokenNeeded,
    #[error("A gateway cannot stand behind another gateway.")]
    Nested,
    #[error("The device is not attached to this gateway. Publish to its attach topic first.")]
    NotAttached,
}

/// `google.rpc.Code`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    NotFound = 5,
    AlreadyExists = 6,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Aborted = 10,
    OutOfRange = 11,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
    Unauthenticated = 16,
}

/// The few kinds that refusals are counted and shown by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    RateLimitExceeded,
    /// A size or a count.
    QuotaExceeded,
    Policy,
    Unauthenticated,
    Invalid,
    /// The connection ended without anyone having broken a rule.
    Connection,
    Unavailable,
}

impl Reason {
    pub const ALL: [Self; 7] = {
        use Reason::*;
        [RateLimitExceeded, QuotaExceeded, Policy, Unauthenticated, Invalid, Connection, Unavailable]
    };

    pub fn as_str(self) -> &'static str {
        match self {
            Self::RateLimitExceeded => "rate_limit_exceeded",
            Self::QuotaExceeded => "quota_exceeded",
            Self::Policy => "policy",
            Self::Unauthenticated => "unauthenticated",
            Self::Invalid => "invalid",
            Self::Connection => "connection",
            Self::Unavailable => "unavailable",
        }
    }
}

impl Refusal {
    /// `rule` continues the sentence that `field` begins: "must not be empty".
    pub fn invalid(field: impl Into<String>, rule: impl ToString) -> Self {
        Self::Invalid { field: field.into(), rule: rule.to_string() }
    }

    /// Text from outside, made fit to stand in a message: in quotes, on one line, short, and
    /// without any token that was sent in the wrong field.
    pub fn quote(text: &str) -> String {
        let shown = crate::names::excerpt(text, 300);
        format!("\"{}{}\"", shown.escape_debug(), if shown.len() < text.len() { "…" } else { "" })
    }

    pub fn code(&self) -> Code {
        self.classify().0
    }

    pub fn reason(&self) -> Reason {
        self.classify().1
    }

    /// Which limit fired, as the pairs that an error's metadata holds. Empty if none did.
    pub fn details(&self) -> Vec<(&'static str, String)> {
        let Self::Quota(exceeded) = self else { return Vec::new() };
        let Exceeded { id, scope, dimension, window, limit, .. } = exceeded;
        let mut details = vec![
            ("quota", id.to_string()),
            ("scope", scope.to_string()),
            ("dimension", dimension.to_string()),
        ];
        details.extend(window.map(|window| ("window", window.to_string())));
        details.push(("limit", limit.to_string()));
        details.extend(exceeded.retry_after_seconds().map(|seconds| ("retry_after", seconds.to_string())));
        details
    }

    fn classify(&self) -> (Code, Reason) {
        use Refusal::*;
        match self {
            Token(_) | BadOperatorToken => (Code::Unauthenticated, Reason::Unauthenticated),
            NotAccepted | Unknown(_) | NoUsableKey(_) | WrongKey | DerSignature | KeyRevoked => {
                (Code::PermissionDenied, Reason::Unauthenticated)
            }
            Blocked | Deleted | ForbiddenTopic { .. } | Relay(_) | Denied(_) => {
                (Code::PermissionDenied, Reason::Policy)
            }
            BridgeDisabled(_) => (Code::FailedPrecondition, Reason::Policy),
            Quota(Exceeded { window: Some(_), .. }) => (Code::ResourceExhausted, Reason::RateLimitExceeded),
            Quota(_) | StorageCap(_) | PacketTooLarge(_) | Exhausted(_) => {
                (Code::ResourceExhausted, Reason::QuotaExceeded)
            }
            NotADeviceName(_)
            | Malformed(_)
            | UnsupportedVersion
            | UnsupportedQos
            | Handshake(_)
            | Invalid { .. } => (Code::InvalidArgument, Reason::Invalid),
            ConnectionLost => (Code::FailedPrecondition, Reason::Connection),
            Replaced => (Code::AlreadyExists, Reason::Connection),
            TooSlow(_) | KeepAliveMissed(_) | Idle(_) | ConnectionTime(_) | CommandTimeout(_) => {
                (Code::DeadlineExceeded, Reason::Connection)
            }
            ShuttingDown => (Code::Unavailable, Reason::Connection),
            NotFound(_) => (Code::NotFound, Reason::Invalid),
            Exists(_) => (Code::AlreadyExists, Reason::Invalid),
            Precondition(_) => (Code::FailedPrecondition, Reason::Invalid),
            Conflict(_) => (Code::Aborted, Reason::Invalid),
            OutOfRange(_) => (Code::OutOfRange, Reason::Invalid),
            Unimplemented(_) => (Code::Unimplemented, Reason::Invalid),
            Unavailable(_) => (Code::Unavailable, Reason::Unavailable),
            Internal(_) => (Code::Internal, Reason::Unavailable),
        }
    }

    /// Not logged: whoever is starting the gateway reports it.
    pub(crate) fn at_start(cause: impl ToString) -> Self {
        Self::Internal(cause.to_string())
    }

    pub(crate) fn internal(cause: impl ToString) -> Self {
        let cause = cause.to_string();
        tracing::error!(cause, "storage failed");
        Self::Internal(cause)
    }
}

impl From<Exceeded> for Refusal {
    fn from(exceeded: Exceeded) -> Self {
        Self::Quota(exceeded)
    }
}

impl From<weirgate_registry::Error> for Refusal {
    /// A cluster's database may be away for minutes. That is logged once, by whatever watches it.
    fn from(error: weirgate_registry::Error) -> Self {
        if error.is_unreachable() {
            Self::Unavailable("PostgreSQL does not answer")
        } else if error.is_unwritable() {
            tracing::debug!(%error, "the registry takes no writes");
            UNWRITABLE
        } else {
            Self::internal(error)
        }
    }
}

impl From<weirgate_topics::Error> for Refusal {
    fn from(error: weirgate_topics::Error) -> Self {
        match error {
            weirgate_topics::Error::Gone => Self::NotFound("The topic or subscription".into()),
            weirgate_topics::Error::Exists => Self::Exists("The topic or subscription".into()),
            weirgate_topics::Error::Registry(error) => error.into(),
            weirgate_topics::Error::JetStream(cause) => {
                tracing::debug!(cause, "JetStream failed");
                Self::Unavailable("JetStream does not answer")
            }
            weirgate_topics::Error::Unwritable(cause) => {
                tracing::debug!(cause, "the topics' folder takes no writes");
                UNWRITABLE
            }
            other => Self::internal(other),
        }
    }
}
