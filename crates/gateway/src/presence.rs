//! Who is online: a device's sessions begin and end here, and each change is announced.

use std::sync::Arc;

use weirgate_quota::{
    Allowance, Charge, Exceeded, Fit, Instant, Ledgers, LimitId, Operation, Pool, Quota, Urgency, Verdict,
    Want,
};
use weirgate_registry::NodeId;
use weirgate_topics::Attribute;

use crate::activity::{EventType, Note, Outcome};
use crate::admin::Listening;
use crate::cluster::Payer;
use crate::device::{DeviceState, LiveDevice};
use crate::identity::Actor;
use crate::project::Location;
use crate::session::{Link, Mail, Mailbox};
use crate::{Gateway, Now, Refusal};

impl Gateway {
    /// Admits a session, makes it the device's own in place of any older one, and gives its number.
    pub(crate) fn begin_session(
        &self,
        actor: &Actor,
        mailbox: &Arc<Mailbox>,
        now: Now,
    ) -> Result<u64, Refusal> {
        let (device, is_direct) = (&*actor.device, actor.gateway.is_none());
        let (project, place) = (&device.registry.project, device.registry.place);
        let limits = &project.policy.load().limits;
        let mut state = device.state.lock();
        // Under the lock that a block takes too, so that one cannot slip in unseen.
        device.check_standing(&state, actor.proof.as_ref(), actor.origin.bridge, now)?;
        limits.check(Quota::MqttConnectionsPerDevice, 1)?;
        let surplus =
            (state.links.len() + 1).saturating_sub(limits.get(Quota::MqttConnectionsPerDevice) as usize);
        let places_freed = state.links[..surplus].iter().filter(|link| link.is_direct).count() as u64;

        let mut observed = None;
        {
            let shared = &mut *project.state.lock();
            if is_direct {
                let limit = limits.get(Quota::MqttConnectionsPerProject);
                if places_freed == 0
                    && !self
                        .has_place(device, &mut shared.locations[place], now.instant)
                        .ok_or_else(|| self.unleased())?
                {
                    return Err(Exceeded::size(Quota::MqttConnectionsPerProject, limit).into());
                }
                let ledgers = Ledgers {
                    device: Some(&mut state.ledger),
                    tenant: Some(&mut shared.ledger),
                    ..Ledgers::default()
                };
                let charge = Charge::new(Operation::MqttConnect, 0);
                observed = match self
                    .admit(Payer::device(device), limits, &charge, ledgers, now.instant)
                    .ok_or_else(|| self.unleased())?
                {
                    Verdict::Admit(observed) => observed,
                    Verdict::Wait(exceeded) | Verdict::Refuse(exceeded) => return Err(exceeded.into()),
                };
                shared.counters.connects += 1;
            }
            shared.locations[place].connections += u64::from(is_direct);
            shared.locations[place].connections -= places_freed;
        }

        let replaced: Vec<_> = state.links.drain(..surplus).collect();
        for old in &replaced {
            old.mailbox.post(Mail::Replaced { device: device.num_id, session: old.number });
            self.went_offline(device, &mut state, old.number, old.is_direct, Some(&Refusal::Replaced), now);
        }
        let number = self.next_session_number(&state, now);
        state.links.reserve_exact(1);
        state.links.push(Link { mailbox: mailbox.clone(), number, is_direct, takes_commands: false });
        let status = state.touch_urgently(now);
        (status.session, status.left) = (Some((number, now.unix)), None);
        if let Some(cluster) = &self.cluster {
            status.node = cluster.standing.member();
            cluster.announce_session(device.num_id, number);
            self.hurry_status(device.num_id);
        }
        self.announce(device, number, actor.gateway.as_deref(), None, now);
        drop(state);

        let (ended, began) = actor.session_events();
        for _ in replaced {
            self.record(actor, Note::new(ended, Outcome::Ended(Refusal::Replaced)), now);
        }
        let outcome = observed.map_or(
            Outcome::Done(if is_direct { "Connected." } else { "Attached." }.into()),
            Outcome::Observed,
        );
        self.record(actor, Note::new(began, outcome), now);
        Ok(number)
    }

    /// Whether the location has room for one more connection. `None` if this node must lease it first.
    fn has_place(&self, device: &LiveDevice, location: &mut Location, now: Instant) -> Option<bool> {
        let (id, open) = (Quota::MqttConnectionsPerProject, location.connections);
        let allowance = Allowance { amount: device.registry.project.limit(id), window: None };
        let Some(cluster) = self.cluster.as_ref().filter(|_| open < allowance.amount) else {
            return Some(open < allowance.amount);
        };
        let (has_place, urgency) = match location.connection_share.fit(allowance, open, 1, now) {
            Fit::Yes => (Some(true), location.connection_share.runs_low(open).then_some(Urgency::Soon)),
            Fit::Full(_) => (Some(false), None),
            Fit::Ask => (None, Some(Urgency::Now)),
            Fit::Undecided => (None, None),
        };
        let want =
            |urgency| Want { pool: Pool::Location, id: LimitId::Builtin(id), allowance, cost: 1, urgency };
        cluster.want(Payer::device(device), urgency.map(want));
        has_place
    }

    /// In a cluster, leases what a session needs before it begins, so that its messages need not wait.
    pub(crate) async fn lease_for_session(
        &self,
        device: &LiveDevice,
        is_direct: bool,
    ) -> Result<(), Refusal> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        let (project, mut has_asked) = (&device.registry.project, false);
        let mut attempt = || {
            let (state, now) = (&mut *device.state.lock(), self.clock.now().instant);
            let (shared, limits) = (&mut *project.state.lock(), &project.policy.load().limits);
            let (device_ledger, tenant) = (&mut state.ledger, &mut shared.ledger.own);
            let (mut wants, is_settled) = limits.wants_of_session(device_ledger, tenant, is_direct, now);
            // What only spares a later wait is asked for once.
            let is_again = std::mem::replace(&mut has_asked, true);
            wants.retain(|want| !is_again || want.urgency == Urgency::Now);
            cluster.want(Payer::device(device), wants);
            let has_place = match is_direct && state.links.is_empty() {
                true => self.has_place(device, &mut shared.locations[device.registry.place], now),
                false => Some(true),
            };
            has_place.filter(|_| is_settled)
        };
        if self.when_leased(&mut attempt).await? {
            return Ok(());
        }
        // In a full project, a device may still have the place of its own session at another node.
        if self.listening_elsewhere(device.num_id).await.is_some_and(|(_, it)| it != Listening::Offline) {
            let number = self.next_session_number(&device.state.lock(), self.clock.now());
            cluster.announce_session(device.num_id, number);
            let _ = self.when_leased(|| attempt().filter(|&has_place| has_place)).await;
        }
        Ok(())
    }

    /// Ends the device's sessions that one at another node has replaced.
    pub(crate) fn end_sessions_before(&self, device: &LiveDevice, number: u64) {
        for old in device.state.lock().links.iter().filter(|link| link.number < number) {
            old.mailbox.post(Mail::Replaced { device: device.num_id, session: old.number });
        }
    }

    /// `cause` is `None` if the client said goodbye. A session that was replaced here has ended already.
    pub(crate) fn end_session(&self, actor: &Actor, number: u64, cause: Option<&Refusal>, now: Now) {
        let device = &*actor.device;
        let mut state = device.state.lock();
        let Some(position) = state.links.iter().position(|link| link.number == number) else { return };
        let link = state.links.remove(position);
        device.registry.project.state.lock().locations[device.registry.place].connections -=
            u64::from(link.is_direct);
        self.went_offline(device, &mut state, number, link.is_direct, cause, now);
        drop(state);

        let goodbye = if link.is_direct { "The client disconnected." } else { "Detached." };
        let outcome = cause.map_or(Outcome::Done(goodbye.into()), |cause| Outcome::Ended(cause.clone()));
        self.record(actor, Note::new(actor.session_events().0, outcome), now);
    }

    /// Announces the end of the sessions that were open when the process last died, or `node` did.
    pub(crate) async fn end_sessions_lost_in_a_crash(&self, node: Option<NodeId>) -> Result<(), Refusal> {
        let cause = Refusal::Unavailable(
            node.map_or("the gateway restarted", |_| "its node of the cluster was lost"),
        );
        let (registries, now) = (self.directory.registries_under(""), self.clock.now());
        loop {
            let mut statuses = Vec::new();
            for (registry, stored) in self.store.devices_stored_as_online(node, 5_000).await? {
                let Some(registry) = registries.iter().find(|live| live.number == registry) else { continue };
                let device = LiveDevice::new(registry.clone(), stored, Vec::new());
                let state = &mut *device.state.lock();
                let number = state.status.session.map_or(0, |(number, _)| number);
                self.went_offline(&device, state, number, true, Some(&cause), now);
                statuses.push((device.num_id, std::mem::take(&mut state.status)));
            }
            if statuses.is_empty() {
                return Ok(());
            }
            match self.store.put_statuses(&statuses).await {
                Err(error) if error.is_unwritable() => return self.end_lost_sessions_in_memory(&cause).await,
                written => written?,
            }
        }
    }

    /// For a start on a full disk. The devices stay loaded, and their statuses are written when there is room.
    async fn end_lost_sessions_in_memory(&self, cause: &Refusal) -> Result<(), Refusal> {
        let registries = self.directory.registries_under("");
        for (registry, stored) in self.store.devices_stored_as_online(None, u64::MAX).await? {
            let Some(registry) = registries.iter().find(|live| live.number == registry) else { continue };
            let Some(device) = self.load_device(registry, &stored.id).await? else { continue };
            let state = &mut *device.state.lock();
            let number = state.status.session.map_or(0, |(number, _)| number);
            self.went_offline(&device, state, number, true, Some(cause), self.clock.now());
        }
        Ok(())
    }

    fn went_offline(
        &self,
        device: &LiveDevice,
        state: &mut DeviceState,
        number: u64,
        is_direct: bool,
        cause: Option<&Refusal>,
        now: Now,
    ) {
        if let Some(cause) = cause {
            state.note_error(
                if *cause == Refusal::ConnectionLost { "mqtt: " } else { "mqtt: SERVER: " },
                cause,
                now,
            );
        }
        let goodbye = if is_direct { "The client disconnected." } else { "The gateway detached it." };
        let message = cause.map_or_else(|| goodbye.to_owned(), Refusal::to_string);
        self.announce(
            device,
            number,
            None,
            Some((cause.map_or("client", |cause| cause.reason().as_str()), &message)),
            now,
        );
        if state.links.is_empty() {
            state.touch_urgently(now).left = Some(Box::new((now.unix, message)));
            self.hurry_status(device.num_id);
        }
    }

    fn next_session_number(&self, state: &DeviceState, now: Now) -> u64 {
        self.session_numbers.next(state.status.session.map(|(last, _)| last), now)
    }

    /// Called under the device's lock, so that its events are stored in the order they happened.
    fn announce(
        &self,
        device: &LiveDevice,
        session: u64,
        gateway: Option<&LiveDevice>,
        end: Option<(&str, &str)>,
        now: Now,
    ) {
        let routes = device.registry.routes.load();
        // Nobody can be made to wait for these, so they are dropped when storage cannot take them.
        let Some(topic) = routes.presence.as_ref().filter(|topic| self.check_storage(topic, None).is_ok())
        else {
            return;
        };
        let presence = if end.is_none() { "ONLINE" } else { "OFFLINE" };
        let mut event = serde_json::json!({ "presence": presence, "session": session.to_string() });
        if let Some((reason, message)) = end {
            (event["reason"], event["message"]) = (reason.into(), message.into());
        }
        let mut own = vec![(Attribute::Presence, presence)];
        own.extend(gateway.map(|gateway| (Attribute::GatewayId, gateway.id())));
        drop(topic.append(&device.attributes, &own, event.to_string().as_bytes(), now.unix));
    }
}

impl Actor {
    /// What the end and the beginning of its session are called.
    fn session_events(&self) -> (EventType, EventType) {
        match self.gateway {
            None => (EventType::Disconnect, EventType::Connect),
            Some(_) => (EventType::DetachFromGateway, EventType::AttachToGateway),
        }
    }
}
