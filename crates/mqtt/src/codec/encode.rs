use bytes::{Buf as _, BufMut as _, BytesMut};
use rumqttd::protocol::{self as wire, Protocol as _};
use weirgate_gateway::{Qos, Refusal};

use super::{PeerLimits, Version, reasons};

/// Nothing more is queued for delivery while this much waits to be written.
const DELIVERY_BYTES: usize = 64 * 1024;
const USER_PROPERTY: u8 = 0x26;

/// The bytes on their way to one client, in that client's version.
#[derive(Default)]
pub(crate) struct Output {
    pub(crate) version: Version,
    pub(crate) peer: PeerLimits,
    bytes: BytesMut,
}

/// What CONNACK tells a client that is let in. MQTT 3.1.1 carries only the first.
#[derive(Default)]
pub(crate) struct Welcome {
    pub(crate) session_present: bool,
    pub(crate) session_is_kept: bool,
    pub(crate) in_flight: u16,
    pub(crate) packet_bytes: usize,
    pub(crate) keep_alive: Option<u16>,
    pub(crate) assigned_client_id: Option<String>,
    pub(crate) limits: Vec<(String, String)>,
}

pub(super) fn write_header(bytes: &mut BytesMut, first_byte: u8, remaining: usize) {
    bytes.put_u8(first_byte);
    write_length(bytes, remaining);
}

fn write_length(bytes: &mut BytesMut, mut length: usize) {
    while length >= 0x80 {
        bytes.put_u8(length as u8 | 0x80);
        length >>= 7;
    }
    bytes.put_u8(length as u8);
}

fn length_bytes(length: usize) -> usize {
    length.max(1).ilog2() as usize / 7 + 1
}

impl Output {
    pub(crate) fn pending(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn consume(&mut self, count: usize) {
        self.bytes.advance(count);
        if self.bytes.is_empty() {
            // An idle connection holds no buffer.
            self.bytes = BytesMut::new();
        }
    }

    /// Whether another message may be queued, with this many unacknowledged.
    pub(crate) fn has_room(&self, unacknowledged: usize) -> bool {
        self.bytes.len() < DELIVERY_BYTES && unacknowledged < usize::from(self.peer.in_flight)
    }

    pub(crate) fn welcome(&mut self, welcome: Welcome) {
        let ack = wire::ConnAck {
            session_present: welcome.session_present,
            code: wire::ConnectReturnCode::Success,
        };
        self.write(|with_text| {
            let properties = wire::ConnAckProperties {
                session_expiry_interval: Some(if welcome.session_is_kept { u32::MAX } else { 0 }),
                receive_max: Some(welcome.in_flight),
                max_qos: Some(1),
                retain_available: Some(0),
                max_packet_size: Some(welcome.packet_bytes.try_into().unwrap_or(u32::MAX)),
                subscription_identifiers_available: Some(0),
                shared_subscription_available: Some(0),
                server_keep_alive: welcome.keep_alive,
                assigned_client_identifier: welcome.assigned_client_id.clone(),
                user_properties: if with_text { welcome.limits.clone() } else { Vec::new() },
                ..Default::default()
            };
            wire::Packet::ConnAck(ack.clone(), Some(properties))
        });
    }

    pub(crate) fn refuse_connect(&mut self, refusal: &Refusal) {
        let Some(code) = reasons::connect(refusal, self.version) else { return };
        self.write(|with_text| {
            let (reason_string, user_properties) = explain(Some(refusal).filter(|_| with_text));
            let properties = wire::ConnAckProperties { reason_string, user_properties, ..Default::default() };
            wire::Packet::ConnAck(wire::ConnAck { session_present: false, code }, Some(properties))
        });
    }

    /// MQTT 3.1.1 has no failing PUBACK, so there `failure` is not shown.
    pub(crate) fn puback(&mut self, id: u16, failure: Option<&Refusal>) {
        let Some(refusal) = failure.filter(|_| self.version == Version::V5) else {
            let [high, low] = id.to_be_bytes();
            return self.bytes.extend_from_slice(&[0x40, 2, high, low]);
        };
        let wants_reasons = self.peer.wants_reasons;
        self.write(|with_text| {
            let (reason_string, user_properties) =
                explain(Some(refusal).filter(|_| with_text && wants_reasons));
            let ack = wire::PubAck { pkid: id, reason: reasons::publish(refusal) };
            wire::Packet::PubAck(ack, Some(wire::PubAckProperties { reason_string, user_properties }))
        });
    }

    pub(crate) fn suback(&mut self, id: u16, results: &[Result<Qos, Refusal>]) {
        let (version, wants_reasons) = (self.version, self.peer.wants_reasons);
        let ack = wire::SubAck {
            pkid: id,
            return_codes: results.iter().map(|result| reasons::subscribe(result, version)).collect(),
        };
        let first_failure = results.iter().find_map(|result| result.as_ref().err());
        self.write(|with_text| {
            let (reason_string, user_properties) =
                explain(first_failure.filter(|_| with_text && wants_reasons));
            let properties =
                reason_string.is_some().then_some(wire::SubAckProperties { reason_string, user_properties });
            wire::Packet::SubAck(ack.clone(), properties)
        });
    }

    pub(crate) fn unsuback(&mut self, id: u16, existed: impl Iterator<Item = bool>) {
        let reason = |existed| {
            if existed { wire::UnsubAckReason::Success } else { wire::UnsubAckReason::NoSubscriptionExisted }
        };
        let ack = wire::UnsubAck { pkid: id, reasons: existed.map(reason).collect() };
        self.write(|_| wire::Packet::UnsubAck(ack.clone(), None));
    }

    pub(crate) fn pong(&mut self) {
        self.bytes.extend_from_slice(&[0xd0, 0]);
    }

    /// MQTT 3.1.1 just closes.
    pub(crate) fn disconnect(&mut self, refusal: &Refusal) {
        if self.version == Version::V5 {
            self.write(|with_text| {
                let (reason, user_properties) = explain(Some(refusal).filter(|_| with_text));
                // Without a reason string rumqttd writes this packet wrongly.
                let reason_string = Some(reason.unwrap_or_default());
                let properties = wire::DisconnectProperties {
                    session_expiry_interval: None,
                    reason_string,
                    user_properties,
                    server_reference: None,
                };
                wire::Packet::Disconnect(
                    wire::Disconnect { reason_code: reasons::disconnect(refusal) },
                    Some(properties),
                )
            });
        }
    }

    /// The topic is given in pieces. `properties` reach an MQTT 5 client as user properties.
    pub(crate) fn publish<'a>(
        &mut self,
        topic: &[&str],
        id: Option<u16>,
        is_resent: bool,
        properties: impl Iterator<Item = (&'a str, &'a str)> + Clone,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let topic_length: usize = topic.iter().map(|piece| piece.len()).sum();
        let properties_length = (self.version == Version::V5)
            .then(|| properties.clone().map(|(name, value)| 5 + name.len() + value.len()).sum());
        let remaining = 2
            + topic_length
            + id.map_or(0, |_| 2)
            + properties_length.map_or(0, |length| length_bytes(length) + length)
            + payload.len();
        let (size, most) = (1 + length_bytes(remaining) + remaining, self.peer.packet_bytes as usize);
        if size > most {
            return Err(Refusal::Precondition(format!(
                "The packet would have {size} bytes, and the client takes at most {most}."
            )));
        }

        let bytes = &mut self.bytes;
        bytes.reserve(size);
        write_header(bytes, 0x30 | u8::from(is_resent) << 3 | u8::from(id.is_some()) << 1, remaining);
        bytes.put_u16(topic_length as u16);
        topic.iter().for_each(|piece| bytes.put_slice(piece.as_bytes()));
        id.into_iter().for_each(|id| bytes.put_u16(id));
        if let Some(length) = properties_length {
            write_length(bytes, length);
            for (name, value) in properties {
                bytes.put_u8(USER_PROPERTY);
                for text in [name, value] {
                    bytes.put_u16(text.len() as u16);
                    bytes.put_slice(text.as_bytes());
                }
            }
        }
        bytes.put_slice(payload);
        Ok(())
    }

    /// `build` makes the packet with or without its optional text, which is left out in MQTT 3.1.1
    /// and where it would make the packet too large for the client [MQTT-3.2.2-19].
    fn write(&mut self, build: impl Fn(bool) -> wire::Packet) {
        let start = self.bytes.len();
        // Writing fails only for a packet of over 256 MB.
        if self.version == Version::V311 {
            let _ = wire::v4::V4.write(build(false), &mut self.bytes);
            return;
        }
        let _ = wire::v5::V5.write(build(true), &mut self.bytes);
        if self.bytes.len() - start > self.peer.packet_bytes as usize {
            self.bytes.truncate(start);
            let _ = wire::v5::V5.write(build(false), &mut self.bytes);
        }
    }
}

/// A reason string, and the limit that fired as user properties.
fn explain(refusal: Option<&Refusal>) -> (Option<String>, Vec<(String, String)>) {
    let Some(refusal) = refusal else { return (None, Vec::new()) };
    let mut text = refusal.to_string();
    text.truncate(text.floor_char_boundary(1024));
    (Some(text), refusal.details().into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}
