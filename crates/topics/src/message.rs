use bytes::Bytes;

use crate::UnixMicros;

/// A stored message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Rises within its topic.
    pub number: u64,
    pub time: UnixMicros,
    pub(crate) attributes: Bytes,
    pub payload: Bytes,
}

/// The attributes that a message can have. The numbers are stored: never reuse one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attribute {
    DeviceId = 0,
    DeviceNumId = 1,
    DeviceRegistryId = 2,
    DeviceRegistryLocation = 3,
    ProjectId = 4,
    SubFolder = 5,
    GatewayId = 6,
    /// `ONLINE` or `OFFLINE`, on a presence event.
    Presence = 7,
}

/// Encoded attributes. A device's are built once and copied into each of its messages.
#[derive(Clone, Debug, Default)]
pub struct Attributes(pub(crate) Box<[u8]>);

const NAMES: [(Attribute, &str); 8] = [
    (Attribute::DeviceId, "deviceId"),
    (Attribute::DeviceNumId, "deviceNumId"),
    (Attribute::DeviceRegistryId, "deviceRegistryId"),
    (Attribute::DeviceRegistryLocation, "deviceRegistryLocation"),
    (Attribute::ProjectId, "projectId"),
    (Attribute::SubFolder, "subFolder"),
    (Attribute::GatewayId, "gatewayId"),
    (Attribute::Presence, "presence"),
];

impl Attribute {
    pub fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    pub(crate) fn encode(self, value: &str, out: &mut Vec<u8>) {
        let value = &value[..value.floor_char_boundary(usize::from(u16::MAX))];
        out.push(self as u8);
        out.extend_from_slice(&(value.len() as u16).to_le_bytes());
        out.extend_from_slice(value.as_bytes());
    }
}

impl Attributes {
    pub fn new(attributes: &[(Attribute, &str)]) -> Self {
        let mut encoded = Vec::new();
        attributes.iter().for_each(|(attribute, value)| attribute.encode(value, &mut encoded));
        Self(encoded.into())
    }
}

impl Message {
    pub fn attributes(&self) -> impl Iterator<Item = (Attribute, &str)> + Clone {
        let mut rest = &self.attributes[..];
        std::iter::from_fn(move || {
            let (&[code, low, high], tail) = rest.split_first_chunk()?;
            let (value, tail) = tail.split_at_checked(usize::from(u16::from_le_bytes([low, high])))?;
            rest = tail;
            Some((NAMES.get(usize::from(code))?.0, str::from_utf8(value).ok()?))
        })
    }

    pub fn attribute(&self, wanted: Attribute) -> Option<&str> {
        self.attributes().find(|(attribute, _)| *attribute == wanted).map(|(_, value)| value)
    }

    /// What it counts for in a consumer's flow control.
    pub fn size(&self) -> usize {
        self.attributes.len() + self.payload.len()
    }
}
