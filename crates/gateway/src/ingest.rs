//! The way of one message, for both bridges: admit, route, append.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use weirgate_quota::{Charge, Exceeded, Excuse, Ledger, Ledgers, Operation, Quota, Verdict};
use weirgate_registry::LogLevel;
use weirgate_topics::{Attribute, Receipt, Topic};

use crate::activity::{EventType, Note, Outcome};
use crate::cluster::Payer;
use crate::identity::Actor;
use crate::names::{check_subfolder, check_user};
use crate::project::Project;
use crate::tally::Amounts;
use crate::{Bridge, Gateway, Now, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageKind<'a> {
    /// The subfolder is empty if there is none.
    Event {
        subfolder: &'a str,
    },
    State,
}

/// A message from a device.
#[derive(Clone, Copy, Debug)]
pub struct Upload<'a> {
    pub kind: MessageKind<'a>,
    /// `Err` holds the size of a payload that the door would not take in whole.
    pub payload: Result<&'a [u8], usize>,
    /// The end user that the agent names.
    pub user: Option<&'a str>,
}

/// Ready once the message is on disk. Only then may it be acknowledged.
#[must_use]
pub struct Stored {
    first: Receipt,
    /// A state goes both to the gateway's own log and to the registry's state topic.
    second: Option<Box<Receipt>>,
}

impl From<Receipt> for Stored {
    fn from(first: Receipt) -> Self {
        Self { first, second: None }
    }
}

impl Future for Stored {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        ready!(Pin::new(&mut self.first).poll(context));
        self.second.as_mut().map_or(Poll::Ready(()), |second| Pin::new(second).poll(context))
    }
}

/// Why a message was not taken. Nothing was charged.
pub(crate) enum Setback {
    /// A limit that paces.
    Wait(Exceeded),
    /// Storage cannot take it now. Ask again after this long.
    Busy(Refusal, Duration),
    /// This node has asked for a share of a limit. Ask again after [`lease_wait`].
    Unleased,
    Refuse(Refusal),
}

impl<T: Into<Refusal>> From<T> for Setback {
    fn from(refusal: T) -> Self {
        Self::Refuse(refusal.into())
    }
}

/// A lease mostly takes a few milliseconds. The longer it has taken, the less often it is looked for.
pub(crate) fn lease_wait(waited: Duration) -> Duration {
    (waited / 2).clamp(Duration::from_millis(2), Duration::from_millis(500))
}

impl Upload<'_> {
    pub(crate) fn event_type(&self) -> EventType {
        if self.kind == MessageKind::State { EventType::State } else { EventType::Publish }
    }
}

impl Gateway {
    /// The most that a payload can be in any project. A door need not take in more.
    pub fn largest_payload(&self) -> usize {
        let limits = &self.options.quotas;
        limits.get(Quota::EventBytes).max(limits.get(Quota::StateBytes)) as usize
    }

    /// The payload, if the message could ever be admitted.
    pub(crate) fn check_upload<'a>(&self, actor: &Actor, upload: &Upload<'a>) -> Result<&'a [u8], Refusal> {
        let quota = match upload.kind {
            MessageKind::Event { subfolder } => {
                check_subfolder("The subfolder", subfolder).map(|()| Quota::EventBytes)?
            }
            MessageKind::State => Quota::StateBytes,
        };
        upload.user.map_or(Ok(()), |user| check_user("X-RenLayer-User", user))?;
        let limit = actor.device.registry.project.limit(quota);
        upload
            .payload
            .ok()
            .filter(|payload| payload.len() as u64 <= limit)
            .ok_or(Exceeded::size(quota, limit).into())
    }

    /// Admits a message and appends it to its topic's open batch.
    pub(crate) fn ingest(
        &self,
        actor: &Actor,
        upload: &Upload<'_>,
        connection: Option<&mut Ledger>,
        excuse: Option<Excuse>,
        now: Now,
    ) -> Result<Stored, Setback> {
        let payload = self.check_upload(actor, upload)?;
        let device = &*actor.device;
        let routes = device.registry.routes.load();
        let (topic, copy, subfolder) = match upload.kind {
            MessageKind::Event { subfolder } => {
                (routes.event_topic(subfolder), None, Some((Attribute::SubFolder, subfolder)))
            }
            MessageKind::State => (&*self.states.topic, routes.state.as_deref(), None),
        };
        self.check_room(&device.registry.project, topic, copy)?;
        self.charge_upload(actor, upload, payload.len() as u64, connection, excuse, now)?;

        let relayed_by = actor.gateway.as_ref().map(|gateway| (Attribute::GatewayId, gateway.id()));
        let both;
        let own = match (&subfolder, &relayed_by) {
            (Some(subfolder), Some(relayed_by)) => {
                both = [*subfolder, *relayed_by];
                &both
            }
            (Some(one), None) | (None, Some(one)) => std::slice::from_ref(one),
            (None, None) => &[][..],
        };
        let append = |topic: &Topic| {
            topic.append(&device.attributes, own, payload, now.unix).ok_or(Refusal::ShuttingDown)
        };
        Ok(Stored { first: append(topic)?, second: copy.map(append).transpose()?.map(Box::new) })
    }

    /// Charges a message of `bytes` to every limit, and counts it as accepted.
    pub(crate) fn charge_upload(
        &self,
        actor: &Actor,
        upload: &Upload<'_>,
        bytes: u64,
        connection: Option<&mut Ledger>,
        excuse: Option<Excuse>,
        now: Now,
    ) -> Result<(), Setback> {
        let device = &*actor.device;
        let registry = &*device.registry;
        let agent = actor.agent();
        let bridge = actor.origin.bridge;
        let policy = registry.project.policy.load();
        let operation = match (bridge, upload.kind) {
            (Bridge::Mqtt, MessageKind::Event { .. }) => Operation::MqttEvent,
            (Bridge::Mqtt, MessageKind::State) => Operation::MqttState,
            (Bridge::Http, MessageKind::Event { .. }) => Operation::HttpEvent,
            (Bridge::Http, MessageKind::State) => Operation::HttpState,
        };
        let tokens = bytes.div_ceil(policy.bytes_per_token());
        let charge = Charge {
            operation,
            bytes,
            tokens,
            agent: &agent.name,
            agent_is_registered: true,
            user: upload.user,
            excuse,
        };
        let amounts = Amounts::admitted(bytes, tokens);

        let (observed, is_logged) = {
            let state = &mut *device.state.lock();
            let project = &mut *registry.project.state.lock();
            let http_devices = &mut project.locations[registry.place].http_devices;
            let ledgers = Ledgers {
                connection,
                device: Some(&mut state.ledger),
                registry: None,
                tenant: Some(&mut project.ledger),
                http_devices: (bridge == Bridge::Http).then_some((http_devices, &mut state.last_counted)),
            };
            let verdict = self.admit(Payer::device(device), &policy.limits, &charge, ledgers, now.instant);
            let observed = match verdict.ok_or(Setback::Unleased)? {
                Verdict::Admit(observed) => observed,
                Verdict::Wait(exceeded) => return Err(Setback::Wait(exceeded)),
                Verdict::Refuse(exceeded) => return Err(exceeded.into()),
            };
            project.counters.count_accepted(bridge, bytes);
            project.tallies.add(&agent.name, upload.user, amounts, now);
            if std::ptr::eq(device, &**agent) {
                state.tally.add(amounts, now);
            }
            let status = state.touch(now);
            match upload.kind {
                MessageKind::Event { .. } => status.last_event = Some(now.unix),
                MessageKind::State => status.last_state = Some(now.unix),
            }
            (observed, device.log_level(state) == LogLevel::Debug)
        };
        actor.tally_for_gateway(amounts, now);
        self.pulse.count_message();

        if observed.is_some() || is_logged {
            let outcome = observed
                .map_or_else(|| Outcome::Done(format!("Accepted {bytes} bytes.").into()), Outcome::Observed);
            self.record(actor, Note { user: upload.user, ..Note::new(upload.event_type(), outcome) }, now);
        }
        Ok(())
    }

    /// Counts and records a message that was received and will not be stored.
    pub(crate) fn count_refused(&self, actor: &Actor, user: Option<&str>, refusal: &Refusal, now: Now) {
        let (agent, user) = (actor.agent(), user.filter(|user| check_user("", user).is_ok()));
        agent.state.lock().count(Amounts::DENIED, now);
        let project = &mut *agent.registry.project.state.lock();
        project.counters.count_refused(actor.origin.bridge, refusal.reason());
        project.tallies.add(&agent.name, user, Amounts::DENIED, now);
    }

    /// Whether both storage and the project's cap on it allow another message.
    pub(crate) fn check_room(
        &self,
        project: &Project,
        topic: &Topic,
        copy: Option<&Topic>,
    ) -> Result<(), Setback> {
        self.check_storage(topic, copy)?;
        if project.is_over_storage_cap.load(Relaxed)
            && let Some(cap) = project.policy.load().settings.stored_bytes_limit
        {
            return Err(Setback::Busy(Refusal::StorageCap(cap), Duration::from_millis(500)));
        }
        Ok(())
    }

    pub(crate) fn check_storage(&self, topic: &Topic, copy: Option<&Topic>) -> Result<(), Setback> {
        let busy = |why, millis| Err(Setback::Busy(Refusal::Unavailable(why), Duration::from_millis(millis)));
        if self.counters.disk_is_full.load(Relaxed) {
            busy("the gateway's disk is full", 500)
        } else if topic.is_failing() || copy.is_some_and(Topic::is_failing) {
            busy(
                if self.cluster.is_some() {
                    "JetStream stores nothing"
                } else {
                    "the gateway cannot write to its disk"
                },
                500,
            )
        } else if self.budget.is_spent() {
            busy("the gateway's disk is behind", 5)
        } else {
            Ok(())
        }
    }
}

impl Actor {
    /// A gateway is the agent for all that it relays.
    fn tally_for_gateway(&self, amounts: Amounts, now: Now) {
        let agent = self.agent();
        if agent.num_id != self.device.num_id {
            agent.state.lock().count(amounts, now);
        }
    }

    pub(crate) fn note_gateway_use(&self, now: Now) {
        let Some(gateway) = &self.gateway else { return };
        let mut state = self.device.state.lock();
        match &mut state.touch(now).last_gateway {
            // This runs for each relayed message, so the usual case allocates nothing.
            Some(last) if last.0 == gateway.id() => last.1 = now.unix,
            last => *last = Some(Box::new((gateway.id().to_owned(), now.unix))),
        }
    }
}
