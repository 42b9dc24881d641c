//! What a device can do with one request and no session: the HTTP bridge's calls.

use std::time::Duration;

use weirgate_quota::{Charge, Excuse, Ledgers, Operation, Verdict};
use weirgate_registry::Version;

use crate::activity::{EventType, Note, Outcome};
use crate::cluster::Payer;
use crate::identity::Actor;
use crate::ingest::{Setback, lease_wait};
use crate::pulse::STALL;
use crate::{Agent, Gateway, Now, Refusal, RelayFault, Upload};

/// A request that storage cannot take for this long is answered, and the device tries again.
const PATIENCE: Duration = Duration::from_secs(10);

/// The two ways to go through a gateway.
#[derive(Clone, Copy, Debug)]
pub enum Relay<'a> {
    /// The agent is a gateway, and acts for this device.
    ForDevice(&'a str),
    /// The agent is a device, and names the gateway that carried its request.
    ThroughGateway(&'a str),
}

/// One request of a device that has signed in.
pub struct Request<'a> {
    gateway: &'a Gateway,
    actor: Actor,
}

impl Gateway {
    pub fn request(&self, agent: Agent) -> Request<'_> {
        self.pulse.count_read();
        Request { gateway: self, actor: agent.for_itself() }
    }
}

impl Request<'_> {
    /// Returns once the message is on disk.
    pub async fn publish(&mut self, relay: Option<Relay<'_>>, upload: Upload<'_>) -> Result<(), Refusal> {
        let stored = self.store(relay, &upload).await;
        stored.map_err(|refusal| self.refuse_message(upload.event_type(), upload.user, refusal))
    }

    /// The current config. It has no data if the device has that version already.
    pub async fn config(&mut self, relay: Option<Relay<'_>>, local_version: u64) -> Result<Version, Refusal> {
        let config = self.read_config(relay, local_version).await;
        config.inspect_err(|refusal| self.record_refusal(EventType::Config, None, refusal))
    }

    /// Counts and records a message that the door could not read.
    pub fn refuse_message(&self, event: EventType, user: Option<&str>, refusal: Refusal) -> Refusal {
        self.gateway.count_refused(&self.actor, user, &refusal, self.gateway.clock.now());
        self.record_refusal(event, user, &refusal);
        refusal
    }

    fn record_refusal(&self, event: EventType, user: Option<&str>, refusal: &Refusal) {
        let now = self.gateway.clock.now();
        self.actor.device.state.lock().note_error("http: ", refusal, now);
        self.gateway.record(
            &self.actor,
            Note { user, ..Note::new(event, Outcome::Refused(refusal.clone())) },
            now,
        );
    }

    async fn store(&mut self, relay: Option<Relay<'_>>, upload: &Upload<'_>) -> Result<(), Refusal> {
        if let Some(relay) = relay {
            Box::pin(self.go_through(relay)).await?;
        }
        let (gateway, mut now) = (self.gateway, self.gateway.clock.now());
        let (arrived, mut was_held) = (now, false);
        let stored = loop {
            // The body, or our own wait, can have taken long enough for a block to come between.
            self.actor.check(now)?;
            let wait =
                match gateway.ingest(&self.actor, upload, None, self.excuse(arrived, was_held, now), now) {
                    Ok(stored) => break stored,
                    Err(Setback::Refuse(refusal)) => return Err(refusal),
                    // Only our own slowness makes an HTTP request wait.
                    Err(Setback::Wait(exceeded)) => exceeded.retry_after.unwrap_or_default(),
                    Err(Setback::Busy(refusal, wait))
                        if wait > PATIENCE / 100 || now.instant > arrived.instant + PATIENCE =>
                    {
                        return Err(refusal);
                    }
                    Err(Setback::Busy(_, wait)) => wait,
                    Err(Setback::Unleased) if now.instant > arrived.instant + PATIENCE / 5 => {
                        return Err(self.gateway.unleased());
                    }
                    Err(Setback::Unleased) => {
                        Box::pin(
                            gateway
                                .clock
                                .sleep_until(now.instant + lease_wait(now.instant.since(arrived.instant))),
                        )
                        .await;
                        now = gateway.clock.now();
                        if now.instant.since(arrived.instant) > STALL / 2 {
                            self.actor
                                .device
                                .state
                                .lock()
                                .http
                                .get_or_insert_default()
                                .backlog
                                .stalled(arrived.instant);
                        }
                        continue;
                    }
                };
            Box::pin(gateway.clock.sleep_until(now.instant + wait)).await;
            (now, was_held) = (gateway.clock.now(), true);
        };
        tokio::time::timeout(PATIENCE, stored)
            .await
            .map_err(|_| Refusal::Unavailable("the gateway's disk does not answer"))
    }

    fn excuse(&self, arrived: Now, was_held: bool, now: Now) -> Option<Excuse> {
        let mut state = self.actor.device.state.lock();
        let http = state.http.get_or_insert_default();
        if let Some(began) = self.gateway.pulse.stall(now.instant).filter(|&began| began != http.last_stall) {
            http.last_stall = began;
            http.backlog.stalled(began);
        }
        if was_held {
            http.backlog.paced(arrived.instant);
        }
        // Each request is read whole, so nothing is left behind it but other requests of the stall.
        if self.gateway.pulse.stall(now.instant).is_none() {
            http.backlog.drained(now.instant);
        }
        http.backlog.excuse(arrived.instant, now.instant)
    }

    async fn read_config(
        &mut self,
        relay: Option<Relay<'_>>,
        local_version: u64,
    ) -> Result<Version, Refusal> {
        if let Some(relay) = relay {
            self.go_through(relay).await?;
        }
        let (device, now) = (&*self.actor.device, self.gateway.clock.now());
        let mut config = self.gateway.store.configs(device.num_id, 1).await?.pop().ok_or(Refusal::Deleted)?;
        if local_version > config.number && !self.gateway.was_restored() {
            let current = config.number;
            return Err(Refusal::OutOfRange(format!(
                "localVersion {local_version} is ahead of the current version, {current}."
            )));
        }
        let is_new = local_version != config.number;
        if !is_new {
            config.data.clear();
        }
        let attempt = || {
            let (state, project, now) =
                (&mut *device.state.lock(), &device.registry.project, self.gateway.clock.now());
            let shared = &mut *project.state.lock();
            let ledgers = Ledgers {
                device: Some(&mut state.ledger),
                tenant: Some(&mut shared.ledger),
                http_devices: Some((
                    &mut shared.locations[device.registry.place].http_devices,
                    &mut state.last_counted,
                )),
                ..Ledgers::default()
            };
            let charge = Charge::new(Operation::HttpConfigRead, config.data.len());
            self.gateway.admit(
                Payer::device(device),
                &project.policy.load().limits,
                &charge,
                ledgers,
                now.instant,
            )
        };
        if let Verdict::Wait(exceeded) | Verdict::Refuse(exceeded) = self.gateway.when_leased(attempt).await?
        {
            return Err(exceeded.into());
        }
        if is_new {
            device.state.lock().touch(now).last_config_send = Some(now.unix);
        }
        self.gateway.record_detail(
            &self.actor,
            EventType::Config,
            || format!("Read config version {}.", config.number),
            now,
        );
        Ok(config)
    }

    async fn go_through(&mut self, relay: Relay<'_>) -> Result<(), Refusal> {
        let (own, now) = (self.actor.clone(), self.gateway.clock.now());
        let relayed = match relay {
            Relay::ForDevice(key) => {
                own.device.auth_method()?;
                let device =
                    self.gateway.find_neighbour(&own.device, key).await?.ok_or(RelayFault::NotBound)?;
                own.relaying(device)
            }
            Relay::ThroughGateway(key) => {
                let is_bound = |gateway: &_| own.device.state.lock().gateways.contains(gateway);
                let gateway = self.gateway.find_neighbour(&own.device, key).await?;
                let gateway =
                    gateway.filter(|gateway| is_bound(&gateway.num_id)).ok_or(RelayFault::NotBound)?;
                gateway.check_standing(&gateway.state.lock(), None, own.origin.bridge, now)?;
                Actor { gateway: Some(gateway), ..own }
            }
        };
        relayed.check(now)?;
        relayed.note_gateway_use(now);
        self.actor = relayed;
        Ok(())
    }
}
