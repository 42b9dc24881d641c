//! Configs and commands on their way to a device: subscriptions, pacing and resending.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashSet;
use weirgate_quota::{Charge, Instant, Ledgers, Operation, Verdict};
use weirgate_registry::{DeviceStatus, Version};

use super::{Command, Effect, Fault, Mail, Member, Session, Step, find_member};
use crate::activity::EventType;
use crate::cluster::Payer;
use crate::{Gateway, Now, Refusal};

const RESEND_AFTER: Duration = Duration::from_secs(10);
/// Commands past this many on one connection are refused. Configs are at most one per device.
const MAX_PARCELS: usize = 4_096;
const LEASE_RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Qos {
    AtMostOnce,
    AtLeastOnce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Config,
    Commands,
}

/// One subscription of one device.
pub(super) struct Feed {
    qos: Qos,
    /// The id or `numId`, as the subscription spelled it.
    key: Box<str>,
}

/// Something to send now.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    /// The device, as its subscription named it.
    pub key: &'a str,
    pub channel: Channel,
    pub subfolder: &'a str,
    pub data: &'a [u8],
    /// What to give [`Session::acknowledge`], if an acknowledgement is awaited.
    pub id: Option<u16>,
    pub is_resent: bool,
}

/// What a session sends through.
pub trait Door {
    /// Whether it can take one more, with this many unacknowledged.
    fn has_room(&self, unacknowledged: usize) -> bool;
    /// False for a protocol that forbids resending on a live connection.
    fn may_resend(&self) -> bool;
    /// Fails if the peer could never take this.
    fn send(&mut self, outgoing: Outgoing<'_>) -> Result<(), Refusal>;
}

#[derive(Default)]
pub(super) struct Outbox {
    parcels: VecDeque<Parcel>,
    last_id: u16,
    pub(super) next_due: Instant,
    /// The door could take no more when it was last offered something.
    is_waiting_for_door: bool,
}

struct Parcel {
    device: u64,
    contents: Contents,
    /// Set once it has been sent.
    id: Option<u16>,
    due: Instant,
}

enum Contents {
    Config(Version),
    Command(Command),
}

impl Contents {
    fn channel(&self) -> Channel {
        if matches!(self, Self::Config(_)) { Channel::Config } else { Channel::Commands }
    }

    fn data(&self) -> &[u8] {
        match self {
            Self::Config(config) => &config.data,
            Self::Command(command) => &command.data,
        }
    }

    /// Answers whoever waits for it.
    fn settle(self, outcome: Result<(), Refusal>) {
        if let Self::Command(command) = self {
            drop(command.outcome.send(outcome));
        }
    }
}

impl Parcel {
    /// Sends it and sets when it is due again. `None` if the device's byte rate makes it wait.
    fn send(
        &mut self,
        gateway: &Gateway,
        (member, feed): (&Member, &Feed),
        door: &mut impl Door,
        next_id: impl FnOnce() -> Option<u16>,
        now: Now,
    ) -> Option<Result<(), Refusal>> {
        let (device, channel, data) = (&member.actor.device, self.contents.channel(), self.contents.data());
        let mut state = device.state.lock();
        let ledgers = Ledgers { device: Some(&mut state.ledger), ..Ledgers::default() };
        let charge = Charge::new(Operation::MqttDelivery, data.len());
        let limits = &device.registry.project.policy.load().limits;
        let wait = match gateway.admit(Payer::device(device), limits, &charge, ledgers, now.instant) {
            Some(Verdict::Admit(_)) => None,
            Some(Verdict::Refuse(exceeded)) => return Some(Err(exceeded.into())),
            Some(Verdict::Wait(exceeded)) => Some(exceeded.retry_after.unwrap_or_default()),
            None => Some(LEASE_RETRY),
        };
        if let Some(wait) = wait {
            self.due = now.instant + wait;
            return None;
        }
        let (subfolder, retry_until) = match &self.contents {
            Contents::Command(command) => (command.subfolder.as_str(), command.retry_until),
            Contents::Config(_) => {
                state.touch(now).last_config_send = Some(now.unix);
                ("", Instant::NEVER)
            }
        };
        drop(state);
        let (is_resent, again) = (self.id.is_some(), now.instant + RESEND_AFTER);
        if feed.qos == Qos::AtLeastOnce && !is_resent {
            self.id = next_id();
        }
        self.due = if door.may_resend() && again < retry_until { again } else { Instant::NEVER };
        Some(door.send(Outgoing { key: &feed.key, channel, subfolder, data, id: self.id, is_resent }))
    }
}

impl Session {
    /// A subscription to config is followed by the current version, each time.
    pub fn subscribe(
        &mut self,
        key: &str,
        channel: Channel,
        qos: Qos,
        arrived: Instant,
        now: Now,
    ) -> Step<()> {
        let Some(member) =
            self.resolve(key).ok().and_then(|num_id| find_member(&mut self.own, &mut self.attached, num_id))
        else {
            let refusal = crate::RelayFault::NotAttached.into();
            self.record_refusal(EventType::Subscribe, &refusal, now);
            return Step::Fault(Fault { refusal, effect: Effect::Rejected });
        };
        let num_id = member.actor.device.num_id;
        let feed = Some(Feed { qos, key: key.into() });
        match channel {
            Channel::Commands => {
                let charge = Charge {
                    excuse: self.pacer.backlog.excuse(arrived, now.instant),
                    ..Charge::new(Operation::MqttCommandSubscribe, 0)
                };
                let ledgers = Ledgers { connection: Some(&mut member.ledger), ..Ledgers::default() };
                let verdict = member.actor.device.registry.project.policy.load().limits.admit(
                    &charge,
                    ledgers,
                    now.instant,
                );
                match verdict {
                    Verdict::Admit(_) => {}
                    Verdict::Wait(exceeded) => {
                        return Step::Hold(now.instant + exceeded.retry_after.unwrap_or_default());
                    }
                    Verdict::Refuse(exceeded) => {
                        return Step::Fault(self.blame(num_id, exceeded.into(), now));
                    }
                }
                member.commands = feed;
                member.set_takes_commands(true);
            }
            Channel::Config => {
                member.config = feed;
                if !std::mem::replace(&mut member.wants_config, true) {
                    let (store, mailbox) = (self.gateway.store.clone(), self.mailbox.clone());
                    tokio::spawn(async move {
                        match store.configs(num_id, 1).await.map(|mut newest| newest.pop()) {
                            Ok(newest) => newest
                                .into_iter()
                                .for_each(|config| mailbox.post(Mail::Config { device: num_id, config })),
                            Err(error) => mailbox.post(Mail::Close(error.into())),
                        }
                    });
                }
            }
        }
        self.gateway.record_detail(
            &member.actor,
            EventType::Subscribe,
            || format!("Subscribed to {channel:?}."),
            now,
        );
        Step::Done(())
    }

    /// Says whether there was such a subscription.
    pub fn unsubscribe(&mut self, key: &str, channel: Channel) -> bool {
        let Ok(num_id) = self.resolve(key) else { return false };
        self.withdraw(num_id, Some(channel));
        self.member(num_id).is_some_and(|member| match channel {
            Channel::Config => member.config.take().is_some(),
            Channel::Commands => {
                member.set_takes_commands(false);
                member.commands.take().is_some()
            }
        })
    }

    /// Says whether this acknowledgement was awaited.
    pub fn acknowledge(&mut self, id: u16, now: Now) -> bool {
        let Some(outbox) = &mut self.outbox else { return false };
        let position = outbox.parcels.iter().position(|parcel| parcel.id == Some(id));
        let Some(parcel) = position.and_then(|position| outbox.parcels.remove(position)) else {
            return false;
        };
        if outbox.parcels.is_empty() {
            (outbox.parcels, outbox.next_due) = (VecDeque::new(), Instant::NEVER);
        }
        let Some(member) = find_member(&mut self.own, &mut self.attached, parcel.device) else { return true };
        let what = parcel.contents.channel();
        match parcel.contents {
            Contents::Command(command) => drop(command.outcome.send(Ok(()))),
            Contents::Config(config) => {
                let mut state = member.actor.device.state.lock();
                let acks = &mut state.touch_urgently(now).config_acks;
                acks.retain(|(version, _)| *version != config.number);
                acks.push((config.number, now.unix));
                acks.drain(..acks.len().saturating_sub(DeviceStatus::CONFIG_ACKS_KEPT));
                self.gateway.hurry_status(parcel.device);
            }
        }
        self.gateway.record_detail(
            &member.actor,
            EventType::Puback,
            || format!("Acknowledged {what:?}."),
            now,
        );
        true
    }

    /// Hands the door whatever is due, for as long as it has room.
    pub fn deliver(&mut self, door: &mut impl Door, now: Now) {
        let Some(outbox) =
            self.outbox.as_mut().filter(|it| it.is_waiting_for_door || it.next_due <= now.instant)
        else {
            return;
        };
        (outbox.next_due, outbox.is_waiting_for_door) = (Instant::NEVER, false);
        let mut ids: HashSet<u16> = outbox.parcels.iter().filter_map(|parcel| parcel.id).collect();
        // A device whose parcel is paced keeps its later ones waiting too, so that they stay in order.
        let mut paced = HashSet::default();
        for _ in 0..outbox.parcels.len() {
            let Some(mut parcel) = outbox.parcels.pop_front() else { break };
            let Some(member) = find_member(&mut self.own, &mut self.attached, parcel.device) else {
                continue;
            };
            let Some(feed) = member.feed(&parcel.contents) else { continue };
            let is_due = parcel.due <= now.instant && !paced.contains(&parcel.device);
            if is_due && !door.has_room(ids.len() - usize::from(parcel.id.is_some())) {
                outbox.is_waiting_for_door = true;
            } else if is_due {
                let next_id = || {
                    let id =
                        (outbox.last_id..=u16::MAX).skip(1).chain(1..=u16::MAX).find(|&id| ids.insert(id))?;
                    outbox.last_id = id;
                    Some(id)
                };
                if let Some(sent) = parcel.send(&self.gateway, (member, feed), door, next_id, now) {
                    self.gateway.record_delivery(
                        &member.actor,
                        parcel.contents.channel(),
                        parcel.contents.data().len(),
                        &sent,
                        now,
                    );
                    if sent.is_err() || parcel.id.is_none() {
                        parcel.contents.settle(sent);
                        continue;
                    }
                }
            }
            if parcel.due > now.instant {
                outbox.next_due = outbox.next_due.min(parcel.due);
                paced.extend(parcel.id.is_none().then_some(parcel.device));
            }
            outbox.parcels.push_back(parcel);
        }
        if outbox.parcels.is_empty() {
            outbox.parcels = VecDeque::new();
        }
    }

    pub(super) fn queue_config(&mut self, device: u64, config: Version, now: Now) {
        let Some(member) = self.member(device) else { return };
        let is_wanted = config.number > member.config_version
            || (config.number == member.config_version && member.wants_config);
        if is_wanted {
            (member.config_version, member.wants_config) = (config.number, false);
            // A newer version replaces an unacknowledged one, which is never sent again.
            self.withdraw(device, Some(Channel::Config));
            self.queue(device, Contents::Config(config), now);
        }
    }

    pub(super) fn queue_command(&mut self, command: Command, now: Now) {
        if let Some(outbox) = self.outbox.as_mut().filter(|outbox| outbox.parcels.len() >= MAX_PARCELS) {
            outbox.next_due = now.instant;
            let refusal = Refusal::Exhausted(format!(
                "{MAX_PARCELS} commands are waiting for this connection to acknowledge them."
            ));
            return drop(command.outcome.send(Err(refusal)));
        }
        self.queue(command.device, Contents::Command(command), now);
    }

    fn queue(&mut self, device: u64, contents: Contents, now: Now) {
        let outbox = self.outbox.get_or_insert_default();
        outbox.parcels.reserve_exact(usize::from(outbox.parcels.is_empty()));
        outbox.parcels.push_back(Parcel { device, contents, id: None, due: now.instant });
        outbox.next_due = now.instant;
    }

    /// Drops what waits for `device` on one channel, or on both.
    pub(super) fn withdraw(&mut self, device: u64, channel: Option<Channel>) {
        if let Some(outbox) = &mut self.outbox {
            outbox.parcels.retain(|parcel| {
                parcel.device != device || channel.is_some_and(|it| it != parcel.contents.channel())
            });
        }
    }
}

impl Member {
    /// `None` if nobody wants `contents` any more.
    fn feed(&self, contents: &Contents) -> Option<&Feed> {
        match contents {
            Contents::Config(_) => self.config.as_ref(),
            Contents::Command(command) => self.commands.as_ref().filter(|_| !command.outcome.is_closed()),
        }
    }

    fn set_takes_commands(&self, takes_commands: bool) {
        let mut state = self.actor.device.state.lock();
        state
            .links
            .iter_mut()
            .filter(|link| link.number == self.number)
            .for_each(|link| link.takes_commands = takes_commands);
    }
}
