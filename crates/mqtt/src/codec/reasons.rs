//! Each refusal as an MQTT reason code.

use rumqttd::protocol::{ConnectReturnCode, DisconnectReasonCode, PubAckReason, QoS, SubscribeReasonCode};
use weirgate_gateway::auth::TokenError;
use weirgate_gateway::quota::{Dimension, Exceeded};
use weirgate_gateway::{Qos, Refusal};

use super::Version;

/// The one mapping. The codes of the other packets follow from it.
pub(super) fn disconnect(refusal: &Refusal) -> DisconnectReasonCode {
    use DisconnectReasonCode as Code;
    use Refusal::*;
    match refusal {
        Token(TokenError::Expired { .. }) | ConnectionTime(_) => Code::MaximumConnectTime,
        Token(_) | NotADeviceName(_) | NotAccepted | Unknown(_) | NoUsableKey(_) | WrongKey
        | DerSignature | KeyRevoked | Relay(_) | BadOperatorToken | Denied(_) => Code::NotAuthorized,
        Blocked | Deleted | BridgeDisabled(_) | NotFound(_) => Code::AdministrativeAction,
        Quota(Exceeded { window: None, dimension: Dimension::Bytes, .. }) | PacketTooLarge(_) => {
            Code::PacketTooLarge
        }
        Quota(_) | StorageCap(_) | Exhausted(_) => Code::QuotaExceeded,
        ForbiddenTopic { .. } | Invalid { .. } => Code::TopicNameInvalid,
        Malformed(_) => Code::MalformedPacket,
        UnsupportedVersion | Unimplemented(_) => Code::ProtocolError,
        UnsupportedQos => Code::QoSNotSupported,
        Replaced => Code::SessionTakenOver,
        KeepAliveMissed(_) | Idle(_) | TooSlow(_) => Code::KeepAliveTimeout,
        ShuttingDown => Code::ServerShuttingDown,
        Unavailable(_) | Internal(_) => Code::ServerBusy,
        Handshake(_) | ConnectionLost | Exists(_) | Precondition(_) | Conflict(_) | OutOfRange(_)
        | CommandTimeout(_) => Code::UnspecifiedError,
    }
}

/// `None` closes without a CONNACK. Overload is never 4 or 5, which firmware takes for a bad key.
pub(super) fn connect(refusal: &Refusal, version: Version) -> Option<ConnectReturnCode> {
    use {ConnectReturnCode as Code, DisconnectReasonCode as Kind};
    let (v311, v5) = match (refusal, disconnect(refusal)) {
        (Refusal::UnsupportedVersion, _) => {
            (Some(Code::RefusedProtocolVersion), Code::UnsupportedProtocolVersion)
        }
        (Refusal::NotADeviceName(_) | Refusal::Invalid { .. }, _) => {
            (Some(Code::ClientIdentifierNotValid), Code::ClientIdentifierNotValid)
        }
        (Refusal::Token(_) | Refusal::BadOperatorToken, _) => {
            (Some(Code::BadUserNamePassword), Code::BadUserNamePassword)
        }
        (Refusal::Unimplemented(_), _) => (None, Code::BadAuthenticationMethod),
        (Refusal::ConnectionLost | Refusal::TooSlow(_), _) => return None,
        (_, Kind::NotAuthorized | Kind::AdministrativeAction) => {
            (Some(Code::NotAuthorized), Code::NotAuthorized)
        }
        (_, Kind::MalformedPacket) => (None, Code::MalformedPacket),
        (_, Kind::PacketTooLarge) => (None, Code::PacketTooLarge),
        (_, Kind::QuotaExceeded) => (Some(Code::ServiceUnavailable), Code::QuotaExceeded),
        _ => (Some(Code::ServiceUnavailable), Code::ServerUnavailable),
    };
    if version == Version::V5 { Some(v5) } else { v311 }
}

pub(super) fn publish(refusal: &Refusal) -> PubAckReason {
    use DisconnectReasonCode as Kind;
    match disconnect(refusal) {
        Kind::QuotaExceeded | Kind::PacketTooLarge => PubAckReason::QuotaExceeded,
        Kind::NotAuthorized | Kind::AdministrativeAction | Kind::MaximumConnectTime => {
            PubAckReason::NotAuthorized
        }
        Kind::TopicNameInvalid => PubAckReason::TopicNameInvalid,
        Kind::MalformedPacket => PubAckReason::PayloadFormatInvalid,
        _ => PubAckReason::UnspecifiedError,
    }
}

pub(super) fn subscribe(result: &Result<Qos, Refusal>, version: Version) -> SubscribeReasonCode {
    match result.as_ref().map_err(publish) {
        Ok(Qos::AtMostOnce) => SubscribeReasonCode::Success(QoS::AtMostOnce),
        Ok(Qos::AtLeastOnce) => SubscribeReasonCode::Success(QoS::AtLeastOnce),
        Err(_) if version == Version::V311 => SubscribeReasonCode::Failure,
        Err(PubAckReason::QuotaExceeded) => SubscribeReasonCode::QuotaExceeded,
        Err(PubAckReason::NotAuthorized) => SubscribeReasonCode::NotAuthorized,
        Err(PubAckReason::TopicNameInvalid) => SubscribeReasonCode::TopicFilterInvalid,
        Err(_) => SubscribeReasonCode::Unspecified,
    }
}
