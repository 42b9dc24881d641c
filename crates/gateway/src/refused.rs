//! The topic `refused`: what a gateway relayed, was refused, and yet gets an acknowledgement.

use std::borrow::Cow;

use weirgate_quota::{Excuse, Ledger};
use weirgate_topics::{Attribute, Topic};

use crate::activity::{Note, Outcome};
use crate::identity::Actor;
use crate::ingest::Setback;
use crate::names::{check_subfolder, excerpt, is_barred_in_mqtt};
use crate::pulse::STALL;
use crate::{Entry, EventType, Gateway, MessageKind, Now, Refusal, Stored, Upload};

/// Pub/Sub's limit on an attribute's value.
const MAX_ATTRIBUTE_BYTES: usize = 1024;
/// How the JSON of a JWT's header begins, in base64.
const JWT_START: &[u8] = b"eyJ";

/// A gateway's PUBLISH that was refused.
#[derive(Clone, Copy, Debug)]
pub struct RefusedMessage<'a> {
    pub mqtt_topic: &'a str,
    /// The id or `numId` in the topic. Empty if it has none.
    pub key: &'a str,
    /// `None` if the topic is neither an event's nor a state's.
    pub kind: Option<MessageKind<'a>>,
    /// `Err` holds the size of a payload that the door would not take in whole.
    pub payload: Result<&'a [u8], usize>,
    pub refusal: &'a Refusal,
}

/// The name of a project's topic for refused messages.
pub fn refused_topic(project: &str) -> String {
    format!("projects/{project}/topics/refused")
}

/// What the history says when a message goes to that topic. The cause has an entry of its own.
pub fn refused_notice(project: &str) -> String {
    format!("The refused message is kept in {}. Subscribe to that topic to read it.", refused_topic(project))
}

impl Entry {
    /// Whether this is the [`refused_notice`] of `project`.
    pub fn is_refused_notice(&self, project: &str) -> bool {
        self.message == refused_notice(project)
    }
}

impl<'a> RefusedMessage<'a> {
    /// The event of the gateway's own that it is charged as.
    pub(crate) fn as_event(&self) -> Upload<'a> {
        Upload { kind: MessageKind::Event { subfolder: "" }, payload: self.payload, user: None }
    }

    /// A state has none. A bad one is left empty, since consumers over MQTT get it in their topic.
    fn subfolder(&self) -> Option<&'a str> {
        match self.kind {
            Some(MessageKind::State) => None,
            Some(MessageKind::Event { subfolder }) if check_subfolder("", subfolder).is_ok() => {
                Some(excerpt(subfolder, MAX_ATTRIBUTE_BYTES))
            }
            Some(MessageKind::Event { .. }) | None => Some(""),
        }
    }
}

impl Gateway {
    /// Admits `message` as an event of `gateway` that goes to `topic`.
    pub(crate) fn charge_refused(
        &self,
        gateway: &Actor,
        message: &RefusedMessage<'_>,
        topic: &Topic,
        connection: &mut Ledger,
        excuse: Option<Excuse>,
        now: Now,
    ) -> Result<(), Setback> {
        let upload = message.as_event();
        let payload = self.check_upload(gateway, &upload)?;
        match self.check_room(&gateway.device.registry.project, topic, None) {
            // Storage that is only behind is waited for. Storage that is full or failing is not.
            Err(Setback::Busy(refusal, wait)) if wait > STALL => return Err(refusal.into()),
            room => room?,
        }
        self.charge_upload(gateway, &upload, payload.len() as u64, Some(connection), excuse, now)
    }

    /// Appends a message that has been charged. `bound` is the device that it names, if that is bound
    /// to `gateway`. No other device's name is put on it.
    pub(crate) fn append_refused(
        &self,
        gateway: &Actor,
        bound: Option<&Actor>,
        message: &RefusedMessage<'_>,
        topic: &Topic,
        now: Now,
    ) -> Result<Stored, Refusal> {
        let payload = self.check_upload(gateway, &message.as_event())?;
        // A topic that was not understood may be a mistyped attach.
        let payload =
            if message.kind.is_none() { Cow::Owned(without_jwts(payload)) } else { Cow::Borrowed(payload) };
        let refusal = as_attribute(&message.refusal.to_string());
        let mqtt_topic = as_attribute(message.mqtt_topic);
        let mut own = vec![
            (Attribute::GatewayId, gateway.device.id()),
            (Attribute::Named("refusal"), refusal.as_str()),
            (Attribute::Named("mqttTopic"), mqtt_topic.as_str()),
        ];
        if let Some(subfolder) = message.subfolder() {
            own.push((Attribute::SubFolder, subfolder));
        }
        let sender = &bound.unwrap_or(gateway).device;
        let receipt = topic
            .append(&sender.attributes, &own, &payload, now.unix)
            .ok_or(Refusal::Unavailable("the topic for refused messages has just been closed"))?;

        let is_state = message.kind == Some(MessageKind::State);
        let event = if is_state { EventType::State } else { EventType::Publish };
        let notice = Refusal::Denied(refused_notice(&sender.registry.project.id));
        self.record(gateway, Note::new(event, Outcome::Refused(notice.clone())), now);
        if let Some(device) = bound {
            self.record(device, Note::new(event, Outcome::Refused(notice)), now);
        }
        Ok(receipt.into())
    }
}

/// Text from outside, without a secret, and fit for a consumer over MQTT.
fn as_attribute(text: &str) -> String {
    excerpt(text, MAX_ATTRIBUTE_BYTES).replace(is_barred_in_mqtt, "?")
}

/// `payload`, with each JWT cut after its first three characters.
fn without_jwts(payload: &[u8]) -> Vec<u8> {
    // Old firmware pads its segments and uses + and /, which JSON may write as \/.
    let is_in_jwt = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.=+/\\".contains(byte);
    let mut kept = Vec::with_capacity(payload.len());
    for word in payload.chunk_by(|a, b| is_in_jwt(a) == is_in_jwt(b)) {
        let start = word.windows(JWT_START.len()).position(|window| window == JWT_START);
        let has_three_segments = |start: usize| word[start..].split(|&byte| byte == b'.').count() >= 3;
        match start {
            Some(start) if has_three_segments(start) => {
                kept.extend_from_slice(&word[..start + JWT_START.len()]);
            }
            _ => kept.extend_from_slice(word),
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_jwts_are_cut_from_a_payload() {
        for (payload, kept) in [
            (
                &br#"{"authorization":"eyJhbGc.eyJhdWQ.c2ln","n":1}"#[..],
                &br#"{"authorization":"eyJ","n":1}"#[..],
            ),
            (br"a=eyJh+b==.eyJ\/c.d \xff eyJa.b.c", br"a=eyJ \xff eyJ"),
            (
                br#"{"base64":"eyJ0ZW1wIjoyMS41fQ==","v":"1.2.3"}"#,
                br#"{"base64":"eyJ0ZW1wIjoyMS41fQ==","v":"1.2.3"}"#,
            ),
            (b"\xff\0ey", b"\xff\0ey"),
            (b"", b""),
        ] {
            assert_eq!(without_jwts(payload), kept);
        }
    }
}
