//! A gateway's errors topic.

use serde_json::json;
use weirgate_gateway::{Effect, Fault, Refusal, RelayFault};

use crate::codec::Output;

/// The filter that the gateway subscribed with, if it has.
#[derive(Default)]
pub(super) struct ErrorTopic(Option<Box<str>>);

#[derive(Clone, Copy)]
pub(super) enum ErrorType {
    Attachment,
    DeviceNotFound,
    Detachment,
    InvalidTopic,
    UnexpectedPacketId,
    UnexpectedMessageType,
    Unknown,
}

/// The packet that caused an error.
pub(super) struct PacketInfo<'a> {
    kind: &'static str,
    topic: &'a str,
    id: Option<u16>,
}

impl<'a> PacketInfo<'a> {
    pub(super) fn new(kind: &'static str, topic: &'a str, id: Option<u16>) -> Self {
        Self { kind, topic: &topic[..topic.floor_char_boundary(1024)], id }
    }
}

impl ErrorType {
    pub(super) fn of(fault: &Fault) -> Self {
        match (&fault.refusal, fault.effect) {
            (_, Effect::Detached) => Self::Detachment,
            (
                Refusal::Relay(RelayFault::NotAttached | RelayFault::NotBound | RelayFault::NoAuthMethod),
                _,
            ) => Self::DeviceNotFound,
            (Refusal::ForbiddenTopic { .. }, _) => Self::InvalidTopic,
            _ => Self::Unknown,
        }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Attachment => "GATEWAY_ATTACHMENT_ERROR",
            Self::DeviceNotFound => "GATEWAY_DEVICE_NOT_FOUND",
            Self::Detachment => "GATEWAY_DETACHMENT_DEVICE_ERROR",
            Self::InvalidTopic => "GATEWAY_INVALID_MQTT_TOPIC",
            Self::UnexpectedPacketId => "GATEWAY_UNEXPECTED_PACKET_ID",
            Self::UnexpectedMessageType => "GATEWAY_UNEXPECTED_MESSAGE_TYPE",
            Self::Unknown => "UNKNOWN",
        }
    }
}

impl ErrorTopic {
    pub(super) fn listen(&mut self, filter: &str) {
        self.0 = Some(filter.into());
    }

    pub(super) fn stop_listening(&mut self) -> bool {
        self.0.take().is_some()
    }

    /// Says whether the gateway was told.
    pub(super) fn report(
        &self,
        output: &mut Output,
        kind: ErrorType,
        device: &str,
        refusal: &Refusal,
        packet: Option<PacketInfo<'_>>,
    ) -> bool {
        let Some(topic) = &self.0 else { return false };
        let device = &device[..device.floor_char_boundary(512)];
        let mut error =
            json!({ "error_type": kind.as_str(), "description": refusal.to_string(), "device_id": device });
        if let Some(PacketInfo { kind, topic, id }) = packet {
            error["mqtt_message_info"] =
                json!({ "message_type": kind, "topic": topic, "packet_id": id.unwrap_or_default() });
        }
        output.publish(&[topic], None, false, std::iter::empty(), error.to_string().as_bytes()).is_ok()
    }
}
