//! A small MQTT 3.1.1 and 5 client that leaves every step to its caller.

use std::io;

use bytes::{Buf as _, Bytes, BytesMut};
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};

use crate::{Connector, Stream};

pub const PING: [u8; 2] = [0xc0, 0];
pub const DISCONNECT: [u8; 2] = [0xe0, 0];

/// Writes and reads packets in one version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V311 = 4,
    V5 = 5,
}

#[derive(Clone, Debug)]
pub struct Login {
    pub version: Version,
    pub client_id: String,
    pub user_name: String,
    pub password: String,
    pub keep_alive: u16,
    pub keeps_session: bool,
}

/// What a server sends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Packet {
    ConnAck { session_present: bool, code: u8, properties: Properties },
    Publish(Message),
    PubAck { id: u16, code: u8, properties: Properties },
    SubAck { codes: Vec<u8> },
    UnsubAck,
    Pong,
    Disconnect { code: u8, properties: Properties },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub topic: String,
    /// `None` at QoS 0.
    pub id: Option<u16>,
    pub is_duplicate: bool,
    pub properties: Properties,
    pub payload: Bytes,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Properties {
    pub reason: String,
    pub user: Vec<(String, String)>,
    /// The numeric ones, by their identifier.
    pub numbers: Vec<(u8, u32)>,
}

pub struct Client {
    pub stream: Stream,
    pub version: Version,
    received: BytesMut,
}

/// A string or binary field, with its length before it.
pub fn field(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&(bytes.as_ref().len() as u16).to_be_bytes(), bytes.as_ref()].concat()
}

/// `body`, with its variable-length size before it.
pub fn sized(body: &[u8]) -> Vec<u8> {
    let (mut bytes, mut length) = (Vec::with_capacity(body.len() + 5), body.len());
    while length >= 0x80 {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    bytes.push(length as u8);
    bytes.extend_from_slice(body);
    bytes
}

pub fn packet(first_byte: u8, parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = sized(&parts.concat());
    bytes.insert(0, first_byte);
    bytes
}

pub fn puback(id: u16) -> [u8; 4] {
    [0x40, 2, (id >> 8) as u8, id as u8]
}

impl Login {
    pub fn device(name: &str, jwt: &str) -> Self {
        Self {
            version: Version::V311,
            client_id: name.into(),
            user_name: "unused".into(),
            password: jwt.into(),
            keep_alive: 600,
            keeps_session: false,
        }
    }

    pub fn application(topic: &str, token: &str, client_id: &str) -> Self {
        Self { user_name: topic.into(), ..Self::device(client_id, token) }
    }

    pub fn packet(&self) -> Vec<u8> {
        let flags = [self.version as u8, if self.keeps_session { 0xc0 } else { 0xc2 }];
        let properties =
            self.version.properties(if self.keeps_session { &[0x11, 0xff, 0xff, 0xff, 0xff] } else { &[] });
        let [id, user_name, password] = [&self.client_id, &self.user_name, &self.password].map(field);
        packet(
            0x10,
            &[
                &field("MQTT"),
                &flags,
                &self.keep_alive.to_be_bytes(),
                &properties,
                &id,
                &user_name,
                &password,
            ],
        )
    }
}

impl Version {
    /// Without an id it goes at QoS 0.
    pub fn publish(self, topic: &str, id: Option<u16>, payload: &[u8]) -> Vec<u8> {
        self.publish_as(None, topic, id, payload)
    }

    /// Only MQTT 5 can name a user.
    pub fn publish_as(self, user: Option<&str>, topic: &str, id: Option<u16>, payload: &[u8]) -> Vec<u8> {
        let properties = self.properties(
            &user.map_or(Vec::new(), |user| [vec![0x26], field("X-RenLayer-User"), field(user)].concat()),
        );
        match id {
            Some(id) => packet(0x32, &[&field(topic), &id.to_be_bytes(), &properties, payload]),
            None => packet(0x30, &[&field(topic), &properties, payload]),
        }
    }

    pub fn subscribe(self, filter: &str, qos: u8) -> Vec<u8> {
        packet(0x82, &[&[0xff, 0xff], &self.properties(&[]), &field(filter), &[qos]])
    }

    pub fn unsubscribe(self, filter: &str) -> Vec<u8> {
        packet(0xa2, &[&[0xff, 0xff], &self.properties(&[]), &field(filter)])
    }

    /// Takes one packet off the front of `bytes`, if a whole one is there.
    pub fn take_packet(self, bytes: &mut BytesMut) -> io::Result<Option<Packet>> {
        let mut rest = bytes.get(1..).unwrap_or_default();
        let Some(length) = read_length(&mut rest).filter(|&length| length <= rest.len()) else {
            return Ok(None);
        };
        let (first_byte, header) = (bytes[0], bytes.len() - rest.len());
        let body = bytes.split_to(header + length).freeze().slice(header..);
        self.parse(first_byte, body)
            .map(Some)
            .ok_or_else(|| io::Error::other("the server sent a malformed packet"))
    }

    fn properties(self, encoded: &[u8]) -> Vec<u8> {
        if self == Self::V5 { sized(encoded) } else { Vec::new() }
    }

    fn parse(self, first_byte: u8, mut body: Bytes) -> Option<Packet> {
        let body = &mut body;
        let packet = match first_byte {
            0x20 => Packet::ConnAck {
                session_present: body.try_get_u8().ok()? == 1,
                code: body.try_get_u8().ok()?,
                properties: self.read_properties(body)?,
            },
            0x30..=0x3b => Packet::Publish(Message {
                topic: read_text(body)?,
                id: if first_byte & 0x06 == 0 { None } else { Some(body.try_get_u16().ok()?) },
                is_duplicate: first_byte & 0x08 != 0,
                properties: self.read_properties(body)?,
                payload: std::mem::take(body),
            }),
            0x40 => Packet::PubAck {
                id: body.try_get_u16().ok()?,
                code: body.try_get_u8().unwrap_or(0),
                properties: self.read_properties(body)?,
            },
            0x90 | 0xb0 => {
                body.try_get_u16().ok().and(self.read_properties(body))?;
                let codes = std::mem::take(body).to_vec();
                if first_byte == 0x90 { Packet::SubAck { codes } } else { Packet::UnsubAck }
            }
            0xd0 => Packet::Pong,
            0xe0 => Packet::Disconnect {
                code: body.try_get_u8().unwrap_or(0),
                properties: self.read_properties(body)?,
            },
            _ => return None,
        };
        body.is_empty().then_some(packet)
    }

    fn read_properties(self, body: &mut Bytes) -> Option<Properties> {
        let mut properties = Properties::default();
        if self == Self::V311 || body.is_empty() {
            return Some(properties);
        }
        let length = read_length(body).filter(|&length| length <= body.len())?;
        let encoded = &mut body.split_to(length);
        while let Ok(identifier) = encoded.try_get_u8() {
            match identifier {
                0x1f => properties.reason = read_text(encoded)?,
                0x26 => properties.user.push((read_text(encoded)?, read_text(encoded)?)),
                0x12 => drop(read_text(encoded)?),
                0x02 | 0x11 | 0x27 => properties.numbers.push((identifier, encoded.try_get_u32().ok()?)),
                0x13 | 0x21 | 0x22 => {
                    properties.numbers.push((identifier, encoded.try_get_u16().ok()?.into()))
                }
                _ => properties.numbers.push((identifier, encoded.try_get_u8().ok()?.into())),
            }
        }
        Some(properties)
    }
}

fn read_length(bytes: &mut impl bytes::Buf) -> Option<usize> {
    let mut length = 0;
    for shift in [0, 7, 14, 21] {
        let byte = bytes.try_get_u8().ok()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    Some(length)
}

fn read_text(bytes: &mut Bytes) -> Option<String> {
    let length = bytes.try_get_u16().ok().map(usize::from).filter(|&length| length <= bytes.len())?;
    String::from_utf8(bytes.split_to(length).into()).ok()
}

impl Properties {
    pub fn user(&self, name: &str) -> Option<&str> {
        self.user.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

impl Client {
    pub fn over(stream: Stream, version: Version) -> Self {
        Self { stream, version, received: BytesMut::new() }
    }

    /// Fails unless the server lets it in.
    pub async fn sign_in(connector: &Connector, login: &Login) -> io::Result<Self> {
        let mut client = Self::over(connector.connect().await?, login.version);
        client.send(&login.packet()).await?;
        match client.receive().await? {
            Some(Packet::ConnAck { code: 0, .. }) => Ok(client),
            Some(Packet::ConnAck { code, properties, .. }) => {
                Err(io::Error::other(format!("CONNACK {code} {}", properties.reason).trim_end()))
            }
            _ => Err(io::Error::other("no CONNACK")),
        }
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    /// `None` once the server has closed. Dropping the future loses nothing.
    pub async fn receive(&mut self) -> io::Result<Option<Packet>> {
        loop {
            if let Some(packet) = self.take_received()? {
                return Ok(Some(packet));
            }
            self.received.reserve(512);
            if self.stream.read_buf(&mut self.received).await? == 0 {
                return Ok(None);
            }
        }
    }

    /// A packet that has come already.
    pub fn take_received(&mut self) -> io::Result<Option<Packet>> {
        self.version.take_packet(&mut self.received)
    }
}
