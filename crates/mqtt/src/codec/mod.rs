//! Packets that know no MQTT version, and their wire forms.
//!
//! rumqttd's codec does the bulk of the work and is used nowhere else. It is lenient, and panics on
//! some input, so only whole frames of the kinds that a client may send are given to it. PUBLISH is
//! read in place and written here: rumqttd would copy it, and keeps its QoS and packet id private.

mod decode;
mod encode;
mod reasons;

use weirgate_gateway::{Qos, Refusal};

pub(crate) use self::decode::{Header, decode, decode_connect};
pub(crate) use self::encode::{Output, Welcome};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Version {
    #[default]
    V311,
    V5,
}

#[derive(Debug)]
pub(crate) struct Connect {
    pub(crate) version: Version,
    pub(crate) client_id: String,
    pub(crate) user_name: Vec<u8>,
    pub(crate) password: Vec<u8>,
    pub(crate) keep_alive: u16,
    pub(crate) starts_clean: bool,
    pub(crate) wants_session_kept: bool,
    pub(crate) peer: PeerLimits,
}

/// What the client can take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PeerLimits {
    pub(crate) in_flight: u16,
    pub(crate) packet_bytes: u32,
    pub(crate) wants_reasons: bool,
}

impl Default for PeerLimits {
    fn default() -> Self {
        Self { in_flight: u16::MAX, packet_bytes: u32::MAX, wants_reasons: true }
    }
}

/// What a client may send after CONNECT.
#[derive(Debug)]
pub(crate) enum Packet<'a> {
    Publish(Publish<'a>),
    PubAck {
        id: u16,
        /// The reason code, if an MQTT 5 client says that it did not take the message.
        failure: Option<u8>,
    },
    Subscribe {
        id: u16,
        filters: Vec<(String, Qos)>,
    },
    Unsubscribe {
        id: u16,
        filters: Vec<String>,
    },
    Ping,
    Disconnect,
    /// PUBREC, PUBREL or PUBCOMP, which only QoS 2 uses.
    Qos2Step(&'static str),
}

#[derive(Debug)]
pub(crate) struct Publish<'a> {
    pub(crate) topic: &'a str,
    /// `None` at QoS 0.
    pub(crate) id: Option<u16>,
    /// `Err` holds the size of a payload that was too large to take in.
    pub(crate) payload: Result<&'a [u8], usize>,
    pub(crate) user: Option<String>,
}

pub(crate) fn malformed(what: impl ToString) -> Refusal {
    Refusal::Malformed(what.to_string())
}
