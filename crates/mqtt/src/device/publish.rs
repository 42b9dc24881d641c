//! A device's PUBLISH: a message, an attach or a detach.

use weirgate_gateway::{Effect, EventType, Fault, Refusal, Step, Upload};

use super::acks::Outcome;
use super::errors::{ErrorType, PacketInfo};
use super::{DeviceLink, Handled, Turn};
use crate::codec::{Publish, Version, malformed};
use crate::topic::{Target, forbidden_topic, parse_topic};

const MAX_ATTACH_BYTES: usize = 16 * 1024;

impl DeviceLink {
    pub(super) fn publish(&mut self, publish: &Publish<'_>, turn: &mut Turn<'_, '_>) -> Handled {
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

        let outcome = match step {
            Step::Done(outcome) => outcome,
            Step::Hold(until) => return Ok(Some(until)),
            Step::Fault(Fault { refusal, effect: Effect::Close }) => return Err(refusal.into()),
            Step::Fault(fault) => {
                let is_attach = target == Some(Target::Attach);
                let kind = if is_attach { ErrorType::Attachment } else { ErrorType::of(&fault) };
                let info = PacketInfo::new("PUBLISH", publish.topic, publish.id);
                let was_told = self.errors.report(turn.output, kind, key, &fault.refusal, Some(info));
                // In 3.1.1 a PUBACK would pass for success, unless the error went before it.
                match (was_told || turn.output.version == Version::V5, is_attach) {
                    (true, _) => Outcome::Failed(Box::new(fault.refusal)),
                    (false, true) => return Ok(None),
                    (false, false) => return Err(fault.refusal.into()),
                }
            }
        };
        if let Some(id) = publish.id {
            turn.acks.push(id, outcome);
        }
        Ok(None)
    }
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
