//! Messages on a session: whose they are, and who is to blame for a refusal.

use std::task::Context;

use weirgate_quota::{Charge, Exceeded, Instant, Ledgers, Operation, Scope, Verdict};
use weirgate_registry::AuthMethod;

use super::pacer::{Admission, Front, LONGEST_HOLD};
use super::{Effect, Fault, Member, Session, Step, find_member};
use crate::activity::{EventType, Note, Outcome};
use crate::pulse::STALL;
use crate::{Now, Refusal, RelayFault, Stored, Upload};

/// Who bears a refused message.
enum Culprit {
    /// The end user that it names. The device and its connection carry on.
    User,
    Device,
    /// What a gateway does wrong as a whole, or we do, is not the fault of the device that came next.
    Connection,
}

impl Culprit {
    fn of(refusal: &Refusal, upload: &Upload<'_>) -> Self {
        match refusal {
            Refusal::Quota(Exceeded { scope: Scope::User, .. }) if upload.user.is_some() => Self::User,
            Refusal::Quota(Exceeded { scope: Scope::Device, .. }) => Self::Device,
            Refusal::Quota(_) | Refusal::ShuttingDown | Refusal::BridgeDisabled(_) => Self::Connection,
            _ => Self::Device,
        }
    }
}

impl Session {
    /// Takes a message for the device that `key` names. The door read it at `arrived`.
    pub fn publish(
        &mut self,
        key: &str,
        upload: &Upload<'_>,
        arrived: Instant,
        context: &mut Context<'_>,
        now: Now,
    ) -> Step<Stored> {
        let step = match self.resolve(key) {
            Ok(num_id) => self.publish_for_member(num_id, upload, arrived, context, now),
            Err(_) => self.publish_unattached(key, upload, arrived, context, now),
        };
        if !matches!(step, Step::Hold(_)) {
            self.pacer.leave_line();
        }
        step
    }

    /// For the device that signed in, or one that is attached.
    fn publish_for_member(
        &mut self,
        num_id: u64,
        upload: &Upload<'_>,
        arrived: Instant,
        context: &mut Context<'_>,
        now: Now,
    ) -> Step<Stored> {
        let Some(Member { actor, .. }) = find_member(&mut self.own, &mut self.attached, num_id) else {
            return Step::Hold(now.instant);
        };
        let front = Front { actor, upload, arrived };
        let refusal = match self.pacer.ingest(&self.gateway, front, context, now) {
            Admission::Admitted(stored) => return Step::Done(stored),
            Admission::Hold(until) => return Step::Hold(until),
            Admission::Refused(refusal) => refusal,
        };
        self.gateway.count_refused(actor, upload.user, &refusal, now);
        Step::Fault(match Culprit::of(&refusal, upload) {
            Culprit::User => {
                self.gateway.record(actor, refusal_note(upload, &refusal), now);
                Fault { refusal, effect: Effect::Rejected }
            }
            Culprit::Device => self.blame(num_id, refusal, now),
            Culprit::Connection => Fault::close(refusal),
        })
    }

    /// Under `ASSOCIATION_ONLY` a binding is enough. The other methods need the token of an attach.
    fn publish_unattached(
        &mut self,
        key: &str,
        upload: &Upload<'_>,
        arrived: Instant,
        context: &mut Context<'_>,
        now: Now,
    ) -> Step<Stored> {
        let event = upload.event_type();
        let method = match self.own.actor.device.auth_method() {
            Ok(method) => method,
            Err(fault) => return Step::Fault(self.refuse_message(event, fault.into(), now)),
        };
        if let Err(until) = self.look_up(key, upload, arrived, context, now) {
            return Step::Hold(until);
        }
        let named = self.lookups.as_ref().and_then(|lookups| lookups.get(key));
        let bound = named.filter(|actor| actor.is_bound());
        if method != AuthMethod::Association {
            let refusal = RelayFault::NotAttached.into();
            if let Some(actor) = bound {
                self.gateway.record(actor, refusal_note(upload, &refusal), now);
            }
            return Step::Fault(self.refuse_message(event, refusal, now));
        }
        // The gateway is not told whether a device exists that it may not act for.
        let Some(actor) = bound else {
            return Step::Fault(self.refuse_message(event, RelayFault::NotBound.into(), now));
        };

        let front = Front { actor, upload, arrived };
        let refusal = match self.pacer.ingest(&self.gateway, front, context, now) {
            Admission::Admitted(stored) => {
                actor.note_gateway_use(now);
                return Step::Done(stored);
            }
            Admission::Hold(until) => return Step::Hold(until),
            Admission::Refused(refusal) => refusal,
        };
        self.gateway.count_refused(actor, upload.user, &refusal, now);
        match Culprit::of(&refusal, upload) {
            Culprit::User => {}
            Culprit::Device => actor.device.state.lock().note_error("mqtt: SERVER: ", &refusal, now),
            Culprit::Connection => return Step::Fault(Fault::close(refusal)),
        }
        self.gateway.record(actor, refusal_note(upload, &refusal), now);
        Step::Fault(Fault { refusal, effect: Effect::Rejected })
    }

    /// Counts a message that names no device or topic of this session. A gateway survives that.
    pub fn refuse_message(&mut self, event: EventType, refusal: Refusal, now: Now) -> Fault {
        self.gateway.count_refused(&self.own.actor, None, &refusal, now);
        if !self.is_gateway() || !matches!(refusal, Refusal::Relay(_) | Refusal::ForbiddenTopic { .. }) {
            return Fault::close(refusal);
        }
        self.record_refusal(event, &refusal, now);
        Fault { refusal, effect: Effect::Rejected }
    }

    /// Charges a packet that is not a message. `Err` holds the time until which it must be held.
    pub fn pace(&mut self, arrived: Instant, now: Now) -> Result<(), Instant> {
        let limits = &self.own.actor.device.registry.project.policy.load().limits;
        let ledgers = Ledgers { connection: Some(&mut self.pacer.ledger), ..Ledgers::default() };
        match limits.admit(&Charge::new(Operation::MqttOtherPacket, 0), ledgers, now.instant) {
            Verdict::Admit(_) => Ok(()),
            Verdict::Wait(exceeded) | Verdict::Refuse(exceeded) => {
                self.pacer.backlog.stalled(arrived);
                Err(now.instant + exceeded.retry_after.unwrap_or(LONGEST_HOLD))
            }
        }
    }

    pub fn heartbeat(&self, now: Now) {
        self.own.actor.device.state.lock().touch(now).last_heartbeat = Some(now.unix);
        self.gateway.record_detail(&self.own.actor, EventType::Pingreq, || "Ping.".into(), now);
    }

    /// The door did not read between `since` and now, for a reason of ours.
    pub fn resumed_reading(&mut self, since: Instant, now: Now) {
        if now.instant.since(since) > STALL {
            self.pacer.backlog.stalled(since);
        }
    }

    /// The door has read something, which may have piled up while the whole process stood still.
    pub fn received(&mut self, now: Now) {
        self.gateway.pulse.count_read();
        if let Some(began) = self.gateway.pulse.stall(now.instant).filter(|&began| began != self.last_stall) {
            self.last_stall = began;
            self.pacer.backlog.stalled(began);
        }
    }

    /// The socket is empty and nothing is held.
    pub fn drained(&mut self, now: Now) {
        self.pacer.drained(now);
    }
}

fn refusal_note<'a>(upload: &Upload<'a>, refusal: &Refusal) -> Note<'a> {
    Note { user: upload.user, ..Note::new(upload.event_type(), Outcome::Refused(refusal.clone())) }
}
