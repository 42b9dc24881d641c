//! Messages on a session: pacing, taking turns, and who is to blame.

use std::task::{Context, Poll};
use std::time::Duration;

use weirgate_quota::{Charge, Exceeded, Instant, Ledgers, Operation, Scope, Verdict};

use super::{Effect, Fault, Member, Session, Step, Turn, find_member};
use crate::activity::{EventType, Note, Outcome};
use crate::ingest::{Setback, lease_wait};
use crate::pulse::STALL;
use crate::{MessageKind, Now, Refusal, Stored, Upload};

/// A held message is tried at least this often, so that a raised limit takes effect.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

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
        let step = self.try_publish(key, upload, arrived, context, now);
        if !matches!(step, Step::Hold(_)) {
            self.turn = None;
        }
        step
    }

    fn try_publish(
        &mut self,
        key: &str,
        upload: &Upload<'_>,
        arrived: Instant,
        context: &mut Context<'_>,
        now: Now,
    ) -> Step<Stored> {
        let num_id = match self.resolve(key) {
            Ok(num_id) => num_id,
            Err(refusal) => return Step::Fault(self.refuse_message(upload.event_type(), refusal, now)),
        };
        let Some(Member { actor, .. }) = find_member(&mut self.own, &mut self.attached, num_id) else {
            return Step::Hold(now.instant);
        };
        let line = &actor.device.registry.project.lines[usize::from(upload.kind == MessageKind::State)];
        let mut must_queue = !line.is_empty() && self.gateway.check_upload(actor, upload).is_ok();
        let (setback, wait) = loop {
            if must_queue || self.turn.is_some() {
                let turn =
                    self.turn.get_or_insert_with(|| Box::new(Turn::Waiting(Box::pin(line.clone().join()))));
                if let Turn::Waiting(waiting) = &mut **turn {
                    let Poll::Ready(place) = waiting.as_mut().poll(context) else {
                        self.backlog.stalled(arrived);
                        return Step::Hold(Instant::NEVER);
                    };
                    **turn = Turn::Head { _place: place };
                }
            }
            let excuse = self.backlog.excuse(arrived, now.instant);
            match self.gateway.ingest(actor, upload, Some(&mut self.ledger), excuse, now) {
                Ok(stored) => return Step::Done(stored),
                Err(Setback::Wait(Exceeded { scope: Scope::Tenant, .. })) if self.turn.is_none() => {
                    must_queue = true
                }
                Err(Setback::Wait(exceeded)) => {
                    break (Refusal::Quota(exceeded), exceeded.retry_after.unwrap_or_default());
                }
                Err(Setback::Busy(refusal, wait)) => break (refusal, wait),
                Err(Setback::Unleased) => match now.instant.since(arrived) {
                    // As short a delay as any network's, which excuses nothing.
                    waited if waited < STALL / 2 => return Step::Hold(now.instant + lease_wait(waited)),
                    // The head of a line has waited for its turn, not for the lease.
                    _ if self.turn.is_some() => break (self.gateway.unleased(), STALL / 20),
                    waited => break (self.gateway.unleased(), lease_wait(waited)),
                },
                Err(Setback::Refuse(refusal)) => {
                    self.gateway.count_refused(actor, upload.user, &refusal, now);
                    if !matches!(refusal, Refusal::Quota(Exceeded { scope: Scope::User, .. }))
                        || upload.user.is_none()
                    {
                        // What a gateway does wrong as a whole is not the fault of the device that came next.
                        let is_agents =
                            matches!(&refusal, Refusal::Quota(it) if !matches!(it.scope, Scope::Device));
                        return Step::Fault(if is_agents {
                            Fault::close(refusal)
                        } else {
                            self.blame(num_id, refusal, now)
                        });
                    }
                    let note = Note {
                        user: upload.user,
                        ..Note::new(upload.event_type(), Outcome::Refused(refusal.clone()))
                    };
                    self.gateway.record(actor, note, now);
                    return Step::Fault(Fault { refusal, effect: Effect::Rejected });
                }
            }
        };

        match &setback {
            Refusal::Quota(exceeded) if exceeded.scope != Scope::Tenant => {
                self.turn = None;
                self.backlog.paced(arrived);
            }
            _ => self.backlog.stalled(arrived),
        }
        if now.instant.since(arrived) + wait > STALL && !std::mem::replace(&mut self.wait_is_recorded, true) {
            self.gateway.record(actor, Note::new(upload.event_type(), Outcome::Delayed(setback)), now);
        }
        Step::Hold(now.instant + wait.min(LONGEST_HOLD))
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
        let ledgers = Ledgers { connection: Some(&mut self.ledger), ..Ledgers::default() };
        match limits.admit(&Charge::new(Operation::MqttOtherPacket, 0), ledgers, now.instant) {
            Verdict::Admit(_) => Ok(()),
            Verdict::Wait(exceeded) | Verdict::Refuse(exceeded) => {
                self.backlog.stalled(arrived);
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
            self.backlog.stalled(since);
        }
    }

    /// The door has read something, which may have piled up while the whole process stood still.
    pub fn received(&mut self, now: Now) {
        self.gateway.pulse.count_read();
        if let Some(began) = self.gateway.pulse.stall(now.instant).filter(|&began| began != self.last_stall) {
            self.last_stall = began;
            self.backlog.stalled(began);
        }
    }

    /// The socket is empty and nothing is held.
    pub fn drained(&mut self, now: Now) {
        self.backlog.drained(now.instant);
        self.wait_is_recorded = false;
    }
}
