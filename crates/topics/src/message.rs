//! A stored message and its attributes.

use bytes::Bytes;

use crate::UnixMicros;

/// A stored message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// What consumers know it by. No other message has it, or ever will.
    pub id: u64,
    /// Its place in its topic. A place can be used again after a restore.
    pub number: u64,
    pub time: UnixMicros,
    pub(crate) attributes: Bytes,
    pub payload: Bytes,
}

/// The name of an attribute. The gateway's own are stored in one byte each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attribute<'a> {
    DeviceId,
    DeviceNumId,
    DeviceRegistryId,
    DeviceRegistryLocation,
    ProjectId,
    SubFolder,
    GatewayId,
    /// `ONLINE` or `OFFLINE`, on a presence event.
    Presence,
    /// Any other name.
    Named(&'a str),
}

/// Encoded attributes. A device's are built once and copied into each of its messages.
#[derive(Clone, Debug, Default)]
pub struct Attributes(pub(crate) Box<[u8]>);

/// An attribute's code is its place here. The codes are stored, so the order never changes.
const CODED: [Attribute<'static>; 8] = [
    Attribute::DeviceId,
    Attribute::DeviceNumId,
    Attribute::DeviceRegistryId,
    Attribute::DeviceRegistryLocation,
    Attribute::ProjectId,
    Attribute::SubFolder,
    Attribute::GatewayId,
    Attribute::Presence,
];
/// The code of an attribute whose name is stored before its value.
const NAMED: u8 = u8::MAX;

impl<'a> Attribute<'a> {
    pub fn name(self) -> &'a str {
        match self {
            Self::DeviceId => "deviceId",
            Self::DeviceNumId => "deviceNumId",
            Self::DeviceRegistryId => "deviceRegistryId",
            Self::DeviceRegistryLocation => "deviceRegistryLocation",
            Self::ProjectId => "projectId",
            Self::SubFolder => "subFolder",
            Self::GatewayId => "gatewayId",
            Self::Presence => "presence",
            Self::Named(name) => name,
        }
    }

    pub(crate) fn encode(self, value: &str, out: &mut Vec<u8>) {
        match CODED.iter().position(|coded| *coded == self) {
            Some(code) => out.push(code as u8),
            None => {
                out.push(NAMED);
                put_text(self.name(), out);
            }
        }
        put_text(value, out);
    }
}

impl Attributes {
    pub fn new(attributes: &[(Attribute<'_>, &str)]) -> Self {
        let mut encoded = Vec::new();
        attributes.iter().for_each(|(attribute, value)| attribute.encode(value, &mut encoded));
        Self(encoded.into())
    }
}

impl Message {
    pub fn attributes(&self) -> impl Iterator<Item = (Attribute<'_>, &str)> + Clone {
        let mut rest = &self.attributes[..];
        std::iter::from_fn(move || {
            let attribute = match *rest.split_off_first()? {
                NAMED => Attribute::Named(take_text(&mut rest)?),
                code => *CODED.get(usize::from(code))?,
            };
            Some((attribute, take_text(&mut rest)?))
        })
    }

    pub fn attribute(&self, wanted: Attribute<'_>) -> Option<&str> {
        self.attributes().find(|(attribute, _)| *attribute == wanted).map(|(_, value)| value)
    }

    /// What it counts for in a consumer's flow control.
    pub fn size(&self) -> usize {
        self.attributes.len() + self.payload.len()
    }
}

/// A length of two bytes, and then the text.
fn put_text(text: &str, out: &mut Vec<u8>) {
    let text = &text[..text.floor_char_boundary(usize::from(u16::MAX))];
    out.extend_from_slice(&(text.len() as u16).to_le_bytes());
    out.extend_from_slice(text.as_bytes());
}

fn take_text<'a>(bytes: &mut &'a [u8]) -> Option<&'a str> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (text, rest) = rest.split_at_checked(usize::from(u16::from_le_bytes(*length)))?;
    *bytes = rest;
    str::from_utf8(text).ok()
}
