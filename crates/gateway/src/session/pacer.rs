//! When a connection's next message may go: its own usage, its backlog and its turn in the project's line.

use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use weirgate_quota::{Backlog, Exceeded, Excuse, Instant, Ledger, Scope};

use crate::activity::{Note, Outcome};
use crate::identity::Actor;
use crate::ingest::{Setback, lease_wait};
use crate::project::Place;
use crate::pulse::STALL;
use crate::{Gateway, MessageKind, Now, Refusal, Stored, Upload};

/// A held message is tried at least this often, so that a raised limit takes effect.
pub(super) const LONGEST_HOLD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Pacer {
    pub(super) ledger: Ledger,
    pub(super) backlog: Backlog,
    turn: Option<Box<Turn>>,
    /// When the message at the front first had to wait for a lease.
    unleased_since: Option<Instant>,
    /// Whether the history has been told of the present wait.
    wait_is_recorded: bool,
}

/// A session's standing in its project's line.
enum Turn {
    Waiting(BoxFuture<'static, Place>),
    Head { _place: Place },
}

/// The message at the front of a connection.
#[derive(Clone, Copy)]
pub(super) struct Front<'a> {
    /// Whose quotas it meets.
    pub(super) actor: &'a Actor,
    pub(super) upload: &'a Upload<'a>,
    /// When the door read it.
    pub(super) arrived: Instant,
}

pub(super) enum Admission {
    Admitted(Stored),
    /// Ask again when woken, or at this time.
    Hold(Instant),
    Refused(Refusal),
}

impl Pacer {
    /// Admits an event or a state, and appends it to its topic.
    pub(super) fn ingest(
        &mut self,
        gateway: &Gateway,
        front: Front<'_>,
        context: &mut Context<'_>,
        now: Now,
    ) -> Admission {
        // The news of a block or an unbind reaches only attached devices, and a message can overtake it.
        if front.actor.gateway.is_some()
            && let Err(refusal) = front.actor.check(now)
        {
            return Admission::Refused(refusal);
        }
        self.admit(gateway, front, context, now, |connection, excuse| {
            gateway.ingest(front.actor, front.upload, Some(connection), excuse, now)
        })
    }

    /// Calls `ingest` when it is the message's turn, and turns each wait into a time to ask again.
    pub(super) fn admit(
        &mut self,
        gateway: &Gateway,
        front: Front<'_>,
        context: &mut Context<'_>,
        now: Now,
        ingest: impl Fn(&mut Ledger, Option<Excuse>) -> Result<Stored, Setback>,
    ) -> Admission {
        let Front { actor, upload, arrived } = front;
        let line = &actor.device.registry.project.lines[usize::from(upload.kind == MessageKind::State)];
        let mut must_queue = !line.is_empty() && gateway.check_upload(actor, upload).is_ok();
        let (cause, wait) = loop {
            if must_queue || self.turn.is_some() {
                let turn =
                    self.turn.get_or_insert_with(|| Box::new(Turn::Waiting(Box::pin(line.clone().join()))));
                if let Turn::Waiting(waiting) = &mut **turn {
                    let Poll::Ready(place) = waiting.as_mut().poll(context) else {
                        self.backlog.stalled(arrived);
                        return Admission::Hold(Instant::NEVER);
                    };
                    **turn = Turn::Head { _place: place };
                }
            }
            let excuse = self.backlog.excuse(arrived, now.instant);
            match ingest(&mut self.ledger, excuse) {
                Ok(stored) => return Admission::Admitted(stored),
                Err(Setback::Refuse(refusal)) => return Admission::Refused(refusal),
                Err(Setback::Wait(Exceeded { scope: Scope::Tenant, .. })) if self.turn.is_none() => {
                    must_queue = true
                }
                Err(Setback::Wait(exceeded)) => {
                    break (Refusal::Quota(exceeded), exceeded.retry_after.unwrap_or_default());
                }
                Err(Setback::Busy(refusal, wait)) => break (refusal, wait),
                Err(Setback::Unleased) => {
                    // Not counted from its arrival, or each device in a gateway's backlog would wait longer.
                    let since = *self.unleased_since.get_or_insert(now.instant);
                    let wait = lease_wait(now.instant.since(since));
                    if !is_late(arrived, now) {
                        return Admission::Hold(now.instant + wait);
                    }
                    // A whole line waits behind its head, so the head looks often.
                    break (gateway.unleased(), if self.turn.is_some() { STALL / 20 } else { wait });
                }
            }
        };
        Admission::Hold(self.hold(gateway, front, cause, wait, now))
    }

    /// Notes why the message waits, and gives the time to ask again.
    pub(super) fn hold(
        &mut self,
        gateway: &Gateway,
        front: Front<'_>,
        cause: Refusal,
        wait: Duration,
        now: Now,
    ) -> Instant {
        let Front { actor, upload, arrived } = front;
        match &cause {
            Refusal::Quota(exceeded) if exceeded.scope != Scope::Tenant => {
                self.turn = None;
                self.backlog.paced(arrived);
            }
            _ => self.backlog.stalled(arrived),
        }
        if now.instant.since(arrived) + wait > STALL && !self.wait_is_recorded {
            self.wait_is_recorded = true;
            gateway.record(actor, Note::new(upload.event_type(), Outcome::Delayed(cause)), now);
        }
        now.instant + wait.min(LONGEST_HOLD)
    }

    /// The message at the front has waited for work of ours, which must not count against its sender.
    pub(super) fn excuse_wait(&mut self, arrived: Instant, now: Now) {
        if is_late(arrived, now) {
            self.backlog.stalled(arrived);
        }
    }

    /// The message at the front no longer waits for admission.
    pub(super) fn leave_line(&mut self) {
        self.turn = None;
        self.unleased_since = None;
    }

    pub(super) fn drained(&mut self, now: Now) {
        self.backlog.drained(now.instant);
        self.wait_is_recorded = false;
    }
}

/// A shorter delay is like any network's, and excuses nothing.
fn is_late(arrived: Instant, now: Now) -> bool {
    now.instant.since(arrived) >= STALL / 2
}
