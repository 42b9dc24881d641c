//! A connected device, and the devices attached to it if it is a gateway.
//!
//! A session knows no packet and reads no clock. Its door calls it with `now`, and calls
//! [`Session::poll`] whenever its waker fires or [`Session::deadline`] passes.

mod attach;
mod delivery;
mod lookup;
mod mailbox;
mod pacer;
mod publish;
mod refused;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use tokio::task::JoinHandle;
use weirgate_quota::{Instant, Ledger, Limits, Quota};
use weirgate_topics::Topic;

pub use self::delivery::{Channel, Door, Outgoing, Qos};
use self::delivery::{Feed, Outbox};
use self::lookup::Lookups;
pub(crate) use self::mailbox::{Command, Link, Mail, Mailbox};
use self::pacer::Pacer;
use crate::activity::{EventType, Note, Outcome};
use crate::identity::Actor;
use crate::names::as_num_id;
use crate::{Agent, Gateway, Now, Refusal, RelayFault};

pub struct Session {
    gateway: Arc<Gateway>,
    mailbox: Arc<Mailbox>,
    own: Member,
    attached: Option<Box<Attached>>,
    lookups: Option<Box<Lookups>>,
    /// Set while the message at the front waits for the topic `refused` to be created.
    creating_topic: Option<JoinHandle<Result<Arc<Topic>, Refusal>>>,
    pacer: Pacer,
    last_stall: Instant,
    outbox: Option<Box<Outbox>>,
    /// When its time is up, or the first token in use expires.
    next_check: Instant,
    time_is_up: Instant,
    notices: VecDeque<Notice>,
}

/// One device that the session carries.
struct Member {
    actor: Actor,
    number: u64,
    config: Option<Feed>,
    commands: Option<Feed>,
    /// The newest config version that was put in the outbox.
    config_version: u64,
    /// A new subscription is waiting for the current config, though it may have had it before.
    wants_config: bool,
    /// For `command_subscribes_per_connection`, which each attached device has to itself.
    ledger: Ledger,
}

#[derive(Default)]
struct Attached {
    members: HashMap<u64, Member>,
    num_ids: HashMap<Box<str>, u64>,
    checking: Option<BoxFuture<'static, Result<Actor, Refusal>>>,
}

/// What became of something that a device asked for.
#[derive(Debug)]
pub enum Step<T> {
    Done(T),
    /// Keep it, and all that came after it. Ask again when woken, or at this time.
    Hold(Instant),
    Fault(Fault),
}

/// A refusal, and how far it reaches.
#[derive(Clone, Debug)]
pub struct Fault {
    pub refusal: Refusal,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Only this request failed.
    Rejected,
    /// The device behind the gateway was detached for it. Its neighbours carry on.
    Detached,
    /// The connection must close.
    Close,
}

/// Something that happened without the device having asked.
#[derive(Clone, Debug)]
pub enum Notice {
    Close(Refusal),
    Detached { device: String, cause: Refusal },
}

impl<T> Step<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Step<U> {
        match self {
            Self::Done(done) => Step::Done(change(done)),
            Self::Hold(until) => Step::Hold(until),
            Self::Fault(fault) => Step::Fault(fault),
        }
    }
}

impl Fault {
    pub fn close(refusal: Refusal) -> Self {
        Self { refusal, effect: Effect::Close }
    }
}

impl Member {
    fn new(actor: Actor, number: u64) -> Self {
        Self {
            actor,
            number,
            config: None,
            commands: None,
            config_version: 0,
            wants_config: false,
            ledger: Ledger::default(),
        }
    }

    /// When its token, or the key that signed it, stops being good.
    fn token_expiry(&self, now: Now) -> Instant {
        let Actor { device, proof, .. } = &self.actor;
        proof.as_ref().map_or(Instant::NEVER, |proof| now.instant_of(device.expiry_of(proof)))
    }
}

impl Gateway {
    /// Admits a connection, which takes over from any older one of the same device.
    pub fn open_session(self: &Arc<Self>, agent: Agent, now: Now) -> Result<Session, Refusal> {
        let (actor, mailbox) = (agent.for_itself(), Arc::new(Mailbox::default()));
        let number = self.begin_session(&actor, &mailbox, now).inspect_err(|refusal| {
            actor.device.state.lock().note_error("mqtt: SERVER: ", refusal, now);
            actor.device.registry.project.state.lock().counters.connects_refused
                [refusal.reason() as usize] += 1;
            self.record(&actor, Note::new(EventType::Connect, Outcome::Refused(refusal.clone())), now);
        })?;
        // Spread over the last 1%, so that a fleet that connected together does not leave together.
        let longest = Duration::from_secs(actor.device.registry.project.limit(Quota::MqttConnectionTime));
        let time_is_up = now.instant + (longest - (longest / 100).mul_f64(fastrand::f64()));
        let own = Member::new(actor, number);
        Ok(Session {
            gateway: self.clone(),
            mailbox,
            next_check: own.token_expiry(now).min(time_is_up),
            time_is_up,
            own,
            attached: None,
            lookups: None,
            creating_topic: None,
            pacer: Pacer::default(),
            last_stall: Instant::default(),
            outbox: None,
            notices: VecDeque::new(),
        })
    }
}

impl Session {
    pub fn device_id(&self) -> &str {
        self.own.actor.device.id()
    }

    pub fn is_gateway(&self) -> bool {
        self.own.actor.device.is_gateway
    }

    /// Whether `key` is the id or `numId` of the device that signed in.
    pub fn is_own(&self, key: &str) -> bool {
        self.own.actor.device.is_called(key)
    }

    pub fn with_limits<T>(&self, read: impl FnOnce(&Limits) -> T) -> T {
        read(&self.own.actor.device.registry.project.policy.load().limits)
    }

    /// When [`poll`](Self::poll) must be called at the latest.
    pub fn deadline(&self) -> Instant {
        self.next_check.min(self.outbox.as_ref().map_or(Instant::NEVER, |outbox| outbox.next_due))
    }

    /// Takes in what has happened elsewhere, and what the passing of time brings.
    pub fn poll(&mut self, context: &Context<'_>, now: Now) -> Option<Notice> {
        let mut must_check = now.instant >= self.next_check;
        for mail in self.mailbox.collect(context.waker()) {
            match mail {
                Mail::Recheck => must_check = true,
                Mail::Close(refusal) => self.notices.push_back(Notice::Close(refusal)),
                Mail::Replaced { session, .. } if session == self.own.number => {
                    self.notices.push_back(Notice::Close(Refusal::Replaced));
                }
                Mail::Replaced { device, session } => {
                    if self.member(device).is_some_and(|member| member.number == session) {
                        self.expel(device, Refusal::Replaced, now);
                    }
                }
                Mail::Config { device, config } => self.queue_config(device, config, now),
                Mail::Command(command) => self.queue_command(*command, now),
            }
        }
        if must_check {
            self.check_members(now);
        }
        self.notices.pop_front()
    }

    /// Records something that the door turned down without ending the session.
    pub fn record_refusal(&self, event: EventType, refusal: &Refusal, now: Now) {
        self.gateway.record(&self.own.actor, Note::new(event, Outcome::Refused(refusal.clone())), now);
    }

    /// Ends the session and detaches its devices. `cause` is `None` if the client said goodbye.
    pub fn close(mut self, cause: Option<&Refusal>, now: Now) {
        self.end(cause, now);
    }

    fn end(&mut self, cause: Option<&Refusal>, now: Now) {
        for member in self.attached.take().into_iter().flat_map(|attached| attached.members.into_values()) {
            self.gateway.end_session(&member.actor, member.number, cause, now);
        }
        self.gateway.end_session(&self.own.actor, self.own.number, cause, now);
    }

    fn check_members(&mut self, now: Now) {
        let longest = self.own.actor.device.registry.project.limit(Quota::MqttConnectionTime);
        let is_up =
            if now.instant >= self.time_is_up { Err(Refusal::ConnectionTime(longest)) } else { Ok(()) };
        if let Err(refusal) = self.own.actor.check(now).and(is_up) {
            return self.notices.push_back(Notice::Close(refusal));
        }
        let failed = |(&num_id, member): (&u64, &Member)| Some((num_id, member.actor.check(now).err()?));
        let failed: Vec<_> =
            self.attached.iter().flat_map(|attached| &attached.members).filter_map(failed).collect();
        failed.into_iter().for_each(|(num_id, cause)| self.expel(num_id, cause, now));
        let members = self.attached.iter().flat_map(|attached| attached.members.values()).chain([&self.own]);
        self.next_check = members.map(|member| member.token_expiry(now)).fold(self.time_is_up, Instant::min);
    }

    /// The `numId` of the member that `key` names.
    fn resolve(&self, key: &str) -> Result<u64, Refusal> {
        if self.is_own(key) {
            return Ok(self.own.actor.device.num_id);
        }
        let attached = self.attached.as_ref().ok_or(RelayFault::NotAttached)?;
        let num_id = as_num_id(key).or_else(|| attached.num_ids.get(key).copied());
        Ok(num_id.filter(|num_id| attached.members.contains_key(num_id)).ok_or(RelayFault::NotAttached)?)
    }

    fn member(&mut self, num_id: u64) -> Option<&mut Member> {
        find_member(&mut self.own, &mut self.attached, num_id)
    }

    /// A fault of the signed-in device closes the connection; one of an attached device detaches it.
    fn blame(&mut self, num_id: u64, refusal: Refusal, now: Now) -> Fault {
        if num_id == self.own.actor.device.num_id {
            return Fault::close(refusal);
        }
        self.remove_member(num_id, Some(&refusal), now);
        Fault { refusal, effect: Effect::Detached }
    }
}

/// Takes the two fields, so that the rest of the session can be borrowed beside them.
fn find_member<'a>(
    own: &'a mut Member,
    attached: &'a mut Option<Box<Attached>>,
    num_id: u64,
) -> Option<&'a mut Member> {
    if own.actor.device.num_id == num_id { Some(own) } else { attached.as_mut()?.members.get_mut(&num_id) }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.end(Some(&Refusal::ConnectionLost), self.gateway.clock.now());
    }
}
