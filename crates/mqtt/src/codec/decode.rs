use bytes::BytesMut;
use rumqttd::protocol::{self as wire, Protocol as _};
use weirgate_gateway::{Qos, Refusal};

use super::{Connect, Packet, PeerLimits, Publish, Version, malformed};

const USER_PROPERTY: &str = "X-RenLayer-User";

/// A packet's fixed header.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    first_byte: u8,
    length: usize,
    /// Of the whole packet.
    pub(crate) packet_length: usize,
}

impl Header {
    /// `None` if more bytes are needed.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Option<Self>, Refusal> {
        let Some((&first_byte, rest)) = bytes.split_first() else { return Ok(None) };
        let mut reader = Reader(rest);
        match reader.length() {
            Ok(remaining) => {
                let length = bytes.len() - reader.0.len();
                Ok(Some(Self { first_byte, length, packet_length: length + remaining }))
            }
            Err(_) if rest.len() < 4 => Ok(None),
            Err(refusal) => Err(refusal),
        }
    }

    pub(crate) fn is_publish(self) -> bool {
        self.first_byte >> 4 == 3
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8], Refusal> {
        self.0.split_off(..count).ok_or_else(|| malformed("it ends in the middle of a field"))
    }

    fn u8(&mut self) -> Result<u8, Refusal> {
        Ok(self.take(1)?[0])
    }

    fn u16(&mut self) -> Result<u16, Refusal> {
        Ok(u16::from_be_bytes([self.u8()?, self.u8()?]))
    }

    fn packet_id(&mut self) -> Result<u16, Refusal> {
        Some(self.u16()?).filter(|&id| id != 0).ok_or_else(|| malformed("its packet id is 0"))
    }

    fn field(&mut self) -> Result<&'a [u8], Refusal> {
        let length = self.u16()?;
        self.take(length.into())
    }

    fn length(&mut self) -> Result<usize, Refusal> {
        let mut length = 0;
        for shift in [0, 7, 14, 21] {
            let byte = self.0.split_off_first().ok_or(Refusal::Malformed(String::new()))?;
            length |= usize::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Ok(length);
            }
        }
        Err(malformed("a length runs past four bytes"))
    }

    fn properties(&mut self, version: Version) -> Result<&'a [u8], Refusal> {
        let length = if version == Version::V5 {
            self.length().map_err(|_| malformed("its properties have no valid length"))?
        } else {
            0
        };
        self.take(length)
    }
}

fn read_whole(mut frame: BytesMut, version: Version) -> Result<wire::Packet, Refusal> {
    let packet = match version {
        Version::V311 => wire::v4::V4.read_mut(&mut frame, usize::MAX),
        Version::V5 => wire::v5::V5.read_mut(&mut frame, usize::MAX),
    };
    packet.map_err(|error| match error {
        wire::Error::InsufficientBytes(_) => malformed("it ends in the middle of a field"),
        other => malformed(other),
    })
}

/// A refusal comes with the version in which to answer it.
pub(crate) fn decode_connect(header: Header, frame: &[u8]) -> Result<Connect, (Version, Refusal)> {
    let mut reader = Reader(&frame[header.length..]);
    let version = match (reader.field(), reader.u8()) {
        (Ok(b"MQTT"), Ok(4)) => Version::V311,
        (Ok(b"MQTT"), Ok(5)) => Version::V5,
        (Ok(b"MQTT" | b"MQIsdp"), Ok(_)) => return Err((Version::V311, Refusal::UnsupportedVersion)),
        _ => return Err((Version::V311, malformed("its CONNECT names no MQTT version"))),
    };
    read_connect(frame, reader, version).map_err(|refusal| (version, refusal))
}

/// The user name and password are taken out here, because rumqttd insists that they are text.
fn read_connect(frame: &[u8], mut reader: Reader<'_>, version: Version) -> Result<Connect, Refusal> {
    const RESERVED: u8 = 0x01;
    const CLEAN: u8 = 0x02;
    const WILL: u8 = 0x04;
    const PASSWORD: u8 = 0x40;
    const USER_NAME: u8 = 0x80;

    let flags_at = frame.len() - reader.0.len();
    let flags = reader.u8()?;
    if flags & RESERVED != 0 {
        return Err(malformed("its CONNECT sets the reserved flag"));
    }
    reader.u16()?;
    reader.properties(version)?;
    reader.field()?;
    if flags & WILL != 0 {
        reader.properties(version)?;
        reader.field()?;
        reader.field()?;
    }
    let mut optional =
        |flag| if flags & flag == 0 { Ok(Vec::new()) } else { reader.field().map(<[u8]>::to_vec) };
    let (user_name, password) = (optional(USER_NAME)?, optional(PASSWORD)?);

    let mut rest = BytesMut::from(frame);
    rest[flags_at] &= CLEAN;
    let wire::Packet::Connect(connect, properties, ..) = read_whole(rest, version)? else {
        return Err(malformed("its first packet is not a CONNECT"));
    };
    let wire::Connect { keep_alive, client_id, clean_session } = connect;
    let (mut peer, mut wants_session_kept) =
        (PeerLimits::default(), version == Version::V311 && !clean_session);
    if let Some(properties) = properties {
        if properties.authentication_method.is_some() {
            return Err(Refusal::Unimplemented("MQTT 5 enhanced authentication".into()));
        }
        if properties.receive_maximum == Some(0) || properties.max_packet_size == Some(0) {
            return Err(malformed("its Receive Maximum or Maximum Packet Size is 0"));
        }
        wants_session_kept = properties.session_expiry_interval.is_some_and(|seconds| seconds > 0);
        peer = PeerLimits {
            in_flight: properties.receive_maximum.unwrap_or(peer.in_flight),
            packet_bytes: properties.max_packet_size.unwrap_or(peer.packet_bytes),
            wants_reasons: properties.request_problem_info != Some(0),
        };
    }
    Ok(Connect {
        version,
        client_id,
        user_name,
        password,
        keep_alive,
        starts_clean: clean_session,
        wants_session_kept,
        peer,
    })
}

/// `frame` is the whole packet, or just the start of a PUBLISH that is too large.
pub(crate) fn decode(header: Header, frame: &[u8], version: Version) -> Result<Packet<'_>, Refusal> {
    let mut reader = Reader(&frame[header.length..]);
    match header.first_byte {
        0x30..=0x3f => read_publish(header, frame, reader, version).map(Packet::Publish),
        0x40 => {
            let id = reader.packet_id()?;
            let failure = reader.0.first().copied().filter(|&code| version == Version::V5 && code >= 0x80);
            Ok(Packet::PubAck { id, failure })
        }
        // A reason in a goodbye changes nothing for us.
        0xe0 if version == Version::V5 || reader.0.is_empty() => Ok(Packet::Disconnect),
        0xc0 if reader.0.is_empty() => Ok(Packet::Ping),
        0x50 => Ok(Packet::Qos2Step("PUBREC")),
        0x62 => Ok(Packet::Qos2Step("PUBREL")),
        0x70 => Ok(Packet::Qos2Step("PUBCOMP")),
        0x82 | 0xa2 => {
            let id = reader.packet_id()?;
            match read_whole(frame.into(), version)? {
                wire::Packet::Subscribe(_, Some(wire::SubscribeProperties { id: Some(_), .. })) => {
                    Err(malformed("it has a subscription identifier, which CONNACK ruled out"))
                }
                wire::Packet::Subscribe(subscribe, _) if !subscribe.filters.is_empty() => {
                    let granted =
                        |qos| if qos == wire::QoS::AtMostOnce { Qos::AtMostOnce } else { Qos::AtLeastOnce };
                    Ok(Packet::Subscribe {
                        id,
                        filters: subscribe.filters.into_iter().map(|it| (it.path, granted(it.qos))).collect(),
                    })
                }
                wire::Packet::Unsubscribe(wire::Unsubscribe { filters, .. }, _) if !filters.is_empty() => {
                    Ok(Packet::Unsubscribe { id, filters })
                }
                _ => Err(malformed("it has no topic filter")),
            }
        }
        0x10 => Err(malformed("it is a second CONNECT")),
        other => Err(malformed(format_args!(
            "a client may not send one that starts with {other:#04x} and has this length"
        ))),
    }
}

/// DUP and RETAIN are ignored.
fn read_publish<'a>(
    header: Header,
    frame: &'a [u8],
    mut reader: Reader<'a>,
    version: Version,
) -> Result<Publish<'a>, Refusal> {
    let topic = str::from_utf8(reader.field()?).map_err(|_| malformed("its topic is not UTF-8"))?;
    let id = match header.first_byte >> 1 & 3 {
        0 => None,
        1 => Some(reader.packet_id()?),
        2 => return Err(Refusal::UnsupportedQos),
        _ => return Err(malformed("its QoS is 3")),
    };
    if frame.len() < header.packet_length {
        return Ok(Publish {
            topic,
            id,
            payload: Err(header.packet_length - frame.len() + reader.0.len()),
            user: None,
        });
    }
    let user = if reader.properties(version)?.is_empty() {
        None
    } else {
        read_user(header, &frame[..frame.len() - reader.0.len()])?
    };
    Ok(Publish { topic, id, payload: Ok(reader.0), user })
}

/// Has rumqttd read the properties of a PUBLISH, from a copy without its payload.
fn read_user(header: Header, head: &[u8]) -> Result<Option<String>, Refusal> {
    let mut copy = BytesMut::with_capacity(head.len());
    super::encode::write_header(&mut copy, header.first_byte, head.len() - header.length);
    copy.extend_from_slice(&head[header.length..]);
    let wire::Packet::Publish(_, Some(properties)) = read_whole(copy, Version::V5)? else { return Ok(None) };
    if properties.topic_alias.is_some() || !properties.subscription_identifiers.is_empty() {
        return Err(malformed("it has a topic alias or a subscription identifier, which CONNACK ruled out"));
    }
    let user =
        properties.user_properties.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(USER_PROPERTY));
    Ok(user.map(|(_, user)| user).filter(|user| !user.is_empty()))
}
