//! A device's PUBLISH: a message, an attach or a detach.

use weirgate_gateway::{Effect, EventType, Fault, Refusal, RefusedMessage, Step, Upload};

use super::acks::Outcome;
use super::errors::{ErrorType, PacketInfo};
use super::{DeviceLink, Handled, Turn};
use crate::codec::{Publish, Version, malformed};
use crate::topic::{Target, forbidden_topic, parse_topic};

const MAX_ATTACH_BYTES: usize = 16 * 1024;

impl DeviceLink {
    pub(super) fn publish(&mut self, publish: &Publish<'_>, turn: &mut Turn<'_, '_>) -> Handled {
        // It is judged, counted and reported once, however long it then waits.
        if let Some(refusal) = self.refused.take() {
            return self.store_refused(publish, refusal, turn);
        }
        let parsed = parse_topic(publish.topic);
        let is_allowed = |(key, target): &(&str, Target<'_>)| {
            self.session.is_gateway() || self.session.is_own(key) || !matches!(target, Target::Message(_))
        };
        let (key, target) = parsed.filter(is_allowed).unzip();
        let (key, now) = (key.unwrap_or_default(), turn.now);
        if !matches!(target, Some(Target::Message(_)))
            && let Some(until) = self.pace(turn)
        {
            return Ok(Some(until));
        }
        let step = match target {
            Some(Target::Message(kind)) => {
                let upload = Upload { kind, payload: publish.payload, user: publish.user.as_deref() };
                self.session.publish(key, &upload, turn.arrived, turn.context, now).map(Outcome::Stored)
            }
            Some(Target::Attach) => match attach_token(publish.payload) {
                Err(refusal) if self.session.is_gateway() => {
                    self.session.record_refusal(EventType::AttachToGateway, &refusal, now);
                    Step::Fault(Fault { refusal, effect: Effect::Rejected })
                }
                token => self
                    .session
                    .attach(key, &token.unwrap_or_default(), turn.context, now)
                    .map(|()| Outcome::Done),
            },
            Some(Target::Detach) => {
                self.session.detach(key, now).map_or_else(Step::Fault, |()| Step::Done(Outcome::Done))
            }
            None => {
                let refusal = forbidden_topic(publish.topic, self.session.device_id());
                Step::Fault(self.session.refuse_message(EventType::Publish, refusal, now))
            }
        };

        match step {
            Step::Done(outcome) => acknowledge(publish, outcome, turn),
            Step::Hold(until) => Ok(Some(until)),
            Step::Fault(Fault { refusal, effect: Effect::Close }) => Err(refusal.into()),
            Step::Fault(fault) => self.refuse(publish, key, target == Some(Target::Attach), fault, turn),
        }
    }

    /// Answers a PUBLISH whose refusal need not end the connection.
    fn refuse(
        &mut self,
        publish: &Publish<'_>,
        key: &str,
        is_attach: bool,
        fault: Fault,
        turn: &mut Turn<'_, '_>,
    ) -> Handled {
        let kind = if is_attach { ErrorType::Attachment } else { ErrorType::of(&fault) };
        let info = PacketInfo::new("PUBLISH", publish.topic, publish.id);
        let was_told = self.errors.report(turn.output, kind, key, &fault.refusal, Some(info));
        if turn.output.version == Version::V5 {
            return acknowledge(publish, Outcome::Failed(Box::new(fault.refusal)), turn);
        }
        // In 3.1.1 a PUBACK passes for success, unless the error went before it.
        match (was_told, is_attach) {
            (true, true) => acknowledge(publish, Outcome::Done, turn),
            (false, true) => Ok(None),
            (true, false) if publish.id.is_none() => Ok(None),
            (true, false) => self.store_refused(publish, Box::new(fault.refusal), turn),
            (false, false) => Err(fault.refusal.into()),
        }
    }

    /// A client forgets a message at its PUBACK, so even a refused one is stored first.
    fn store_refused(
        &mut self,
        publish: &Publish<'_>,
        refusal: Box<Refusal>,
        turn: &mut Turn<'_, '_>,
    ) -> Handled {
        let kind = match parse_topic(publish.topic) {
            Some((_, Target::Message(kind))) => Some(kind),
            _ => None,
        };
        let key = publish.topic.strip_prefix("/devices/").and_then(|rest| rest.split('/').next());
        let message = RefusedMessage {
            mqtt_topic: publish.topic,
            key: key.unwrap_or_default(),
            kind,
            payload: publish.payload,
            refusal: &refusal,
        };
        match self.session.store_refused(&message, turn.arrived, turn.context, turn.now) {
            Step::Done(stored) => acknowledge(publish, Outcome::Stored(stored), turn),
            Step::Hold(until) => {
                self.refused = Some(refusal);
                Ok(Some(until))
            }
            Step::Fault(fault) => Err(fault.refusal.into()),
        }
    }
}

/// Queues the PUBACK, if the PUBLISH asks for one.
fn acknowledge(publish: &Publish<'_>, outcome: Outcome, turn: &mut Turn<'_, '_>) -> Handled {
    if let Some(id) = publish.id {
        turn.acks.push(id, outcome);
    }
    Ok(None)
}

/// Empty if the payload has none: it may be empty, `{}`, or `{"authorization": ""}`.
fn attach_token(payload: Result<&[u8], usize>) -> Result<String, Refusal> {
    let payload = payload
        .ok()
        .filter(|payload| payload.len() <= MAX_ATTACH_BYTES)
        .ok_or(Refusal::PacketTooLarge(MAX_ATTACH_BYTES))?;
    let payload = payload.strip_suffix(b"\0").unwrap_or(payload).trim_ascii();
    if payload.is_empty() {
        return Ok(String::new());
    }
    let wrong = || malformed(r#"an attach's payload must be empty or {"authorization":"JWT"}"#);
    let object: serde_json::Map<_, _> = serde_json::from_slice(payload).map_err(|_| wrong())?;
    match object.get("authorization") {
        None | Some(serde_json::Value::Null) => Ok(String::new()),
        Some(token) => token.as_str().map(str::to_owned).ok_or_else(wrong),
    }
}
