//! The words that describe one rate limit.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::Quota;

/// Declares an enum whose variants have a fixed spelling in the API and the configuration.
macro_rules! spelled {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name { $($(#[$variant_doc])* #[serde(rename = $text)] $variant,)+ }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub const fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let found = Self::ALL.iter().find(|value| value.as_str().eq_ignore_ascii_case(text));
                found.copied().ok_or_else(|| format!("must be one of {}", [$($text,)+].join(", ")))
            }
        }
    };
}

spelled! {
    /// Whose usage a limit counts.
    Scope {
        Connection = "per_connection",
        Device = "per_device",
        Registry = "per_registry",
        /// Whoever holds the credential: a device, or a gateway with all that it relays.
        Agent = "per_agent",
        /// The end user that an agent names.
        User = "per_user",
        /// The project.
        Tenant = "per_tenant",
    }
}

spelled! {
    /// What a limit counts.
    Dimension {
        Requests = "requests",
        Bytes = "bytes",
        Tokens = "tokens",
    }
}

spelled! {
    /// The span that a limit slides over.
    Window {
        Second = "second",
        Minute = "minute",
        Hour = "hour",
        Day = "day",
    }
}

spelled! {
    /// What going over a rate does.
    Action {
        Deny = "deny",
        /// Slow MQTT reads to the limit. A caller that cannot wait is still refused.
        Throttle = "throttle",
        /// Record what would be refused, and let it through.
        Observe = "observe",
    }
}

impl Window {
    pub const fn length(self) -> Duration {
        Duration::from_secs(match self {
            Self::Second => 1,
            Self::Minute => 60,
            Self::Hour => 3_600,
            Self::Day => 86_400,
        })
    }

    /// A request may be forgotten this much before the window has passed.
    pub const fn slack(self) -> Duration {
        match self {
            Self::Second => Duration::from_millis(100),
            _ => Duration::from_millis(self.length().as_secs() * 20),
        }
    }
}

/// Something that rates count. Each row of the catalogue lists the ones that it applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    MqttConnect,
    MqttEvent,
    MqttState,
    /// An attach, a subscribe, a ping: any packet that is not a message.
    MqttOtherPacket,
    MqttCommandSubscribe,
    MqttDelivery,
    HttpEvent,
    HttpState,
    HttpConfigRead,
    ApiRead,
    ApiCreateOrDelete,
    ApiUpdate,
    UpdateDevice,
    UpdateRegistry,
    UpdateConfig,
    SendCommand,
    LogEntry,
    /// A call that some other proxy carries.
    Check,
}

impl Operation {
    pub(crate) const COUNT: usize = Self::Check as usize + 1;

    /// What custom limits count.
    pub const CUSTOM: &[Self] =
        &[Self::MqttEvent, Self::MqttState, Self::HttpEvent, Self::HttpState, Self::Check];

    /// Whether the caller can hold this back and ask again, rather than answer at once.
    pub(crate) fn can_wait(self) -> bool {
        self.is_always_paced()
            || matches!(self, Self::MqttEvent | Self::MqttState | Self::MqttCommandSubscribe)
    }

    pub(crate) fn is_always_paced(self) -> bool {
        matches!(self, Self::MqttOtherPacket | Self::MqttDelivery)
    }
}

/// Usage is kept under this id, so it outlives a change to the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum LimitId {
    Builtin(Quota),
    /// The twin of `mqtt_messages_per_connection` that paces other packets. It counts apart, so
    /// that a ping never costs a device a message.
    OtherPackets,
    Custom(u32),
}

impl fmt::Display for LimitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(quota) => quota.fmt(f),
            Self::OtherPackets => Quota::MqttMessagesPerConnection.fmt(f),
            Self::Custom(number) => write!(f, "limit-{number}"),
        }
    }
}

/// One rate: at most `amount` of `dimension` in any `window`, for each subject of `scope`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub id: LimitId,
    pub scope: Scope,
    pub dimension: Dimension,
    pub window: Window,
    pub amount: u64,
    pub action: Action,
}

impl Limit {
    /// Whether the nodes of a cluster must share it out. One that only observes refuses nothing.
    pub(crate) fn is_shared(&self) -> bool {
        self.scope != Scope::Connection && self.action != Action::Observe
    }

    pub(crate) fn allowance(&self) -> crate::Allowance {
        crate::Allowance { amount: self.amount, window: Some(self.window) }
    }
}

/// The value in force for one row of the catalogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting {
    pub limit: u64,
    pub action: Action,
}
