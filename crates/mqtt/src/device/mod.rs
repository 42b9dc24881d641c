//! The packets of a device or a gateway that has signed in, as calls on its [`Session`].

mod acks;
mod errors;
mod publish;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use weirgate_gateway::quota::Instant;
use weirgate_gateway::topics::{Budget, Reservation};
use weirgate_gateway::{
    Channel, Door, Effect, EventType, Fault, Notice, Now, Outgoing, Qos, Refusal, Session, Step,
};

pub(crate) use self::acks::{Acks, MAX_UNACKNOWLEDGED};
use self::errors::{ErrorTopic, ErrorType, PacketInfo};
use crate::codec::{Header, Output, Packet, Version, decode};
use crate::connection::End;
use crate::input::Frame;
use crate::topic::{Source, forbidden_filter, parse_filter};

/// Past this much held, or what the process's budget can spare, we stop reading.
const MAX_HELD_BYTES: usize = 1 << 20;
/// What holding a packet costs besides its bytes.
const HELD_OVERHEAD: usize = 128;
/// A held packet is tried again this often if nothing else says when.
const RETRY: Duration = Duration::from_secs(1);

pub(crate) struct DeviceLink {
    pub(crate) session: Session,
    budget: Arc<Budget>,
    errors: ErrorTopic,
    held: Option<Box<Held>>,
    /// Whether the packet at the front has been charged as one that is not a message.
    is_paced: bool,
    /// Why the PUBLISH at the front was refused, while it waits to be stored as such.
    refused: Option<Box<Refusal>>,
    /// The results so far of the SUBSCRIBE at the front.
    granted: Vec<Result<Qos, Refusal>>,
}

/// Packets that wait, in order, behind one that had to. Reading goes on, so pings are answered.
struct Held {
    packets: VecDeque<HeldPacket>,
    bytes: usize,
    until: Instant,
}

struct HeldPacket {
    header: Header,
    bytes: Box<[u8]>,
    arrived: Instant,
    memory: Option<Reservation>,
}

/// What a packet is handled with.
struct Turn<'a, 'b> {
    output: &'a mut Output,
    acks: &'a mut Acks,
    context: &'a mut Context<'b>,
    arrived: Instant,
    now: Now,
}

/// `Some` if the packet must be held: until woken, or until that time.
type Handled = Result<Option<Instant>, End>;

impl DeviceLink {
    pub(crate) fn new(session: Session, budget: Arc<Budget>) -> Self {
        Self {
            session,
            budget,
            errors: ErrorTopic::default(),
            held: None,
            is_paced: false,
            refused: None,
            granted: Vec::new(),
        }
    }

    pub(crate) fn is_holding(&self) -> bool {
        self.held.is_some()
    }

    pub(crate) fn has_room(&self) -> bool {
        let has_memory = |held: &Held| held.packets.back().is_none_or(|last| last.memory.is_some());
        self.held.as_ref().is_none_or(|held| held.bytes < MAX_HELD_BYTES && has_memory(held))
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.session.deadline().min(self.held.as_ref().map_or(Instant::NEVER, |held| held.until))
    }

    pub(crate) fn handle(
        &mut self,
        frame: Frame<'_>,
        output: &mut Output,
        acks: &mut Acks,
        context: &mut Context<'_>,
        now: Now,
    ) -> Result<(), End> {
        let mut turn = Turn { output, acks, context, arrived: now.instant, now };
        let packet = decode(frame.header, frame.bytes, turn.output.version);
        let until = match (&self.held, packet) {
            (_, Ok(Packet::PubAck { id, .. })) if self.session.acknowledge(id, now) => None,
            (None, packet) => self.take(packet?, &mut turn)?,
            (Some(_), Ok(Packet::Ping)) if self.session.pace(now.instant, now).is_ok() => {
                self.pong(turn.output, now);
                None
            }
            (Some(held), _) => Some(held.until),
        };
        if let Some(until) = until {
            let held =
                self.held.get_or_insert_with(|| Box::new(Held { packets: VecDeque::new(), bytes: 0, until }));
            let size = frame.bytes.len() + HELD_OVERHEAD;
            let memory = self.budget.try_reserve(size);
            held.packets.push_back(HeldPacket {
                header: frame.header,
                bytes: frame.bytes.into(),
                arrived: now.instant,
                memory,
            });
            held.bytes += size;
        }
        Ok(())
    }

    pub(crate) fn poll(
        &mut self,
        output: &mut Output,
        acks: &mut Acks,
        context: &mut Context<'_>,
        now: Now,
    ) -> Result<(), End> {
        while let Some(notice) = self.session.poll(context, now) {
            match notice {
                Notice::Close(refusal) => return Err(refusal.into()),
                Notice::Detached { device, cause } => {
                    _ = self.errors.report(output, ErrorType::Detachment, &device, &cause, None)
                }
            }
        }
        if let Some(mut held) = self.held.take() {
            while let Some(packet) = held.packets.front() {
                if acks.len() >= MAX_UNACKNOWLEDGED.into() {
                    held.until = now.instant + RETRY;
                    break;
                }
                let decoded = decode(packet.header, &packet.bytes, output.version)?;
                if let Some(until) =
                    self.take(decoded, &mut Turn { output, acks, context, arrived: packet.arrived, now })?
                {
                    held.until = until;
                    break;
                }
                held.bytes -= packet.bytes.len() + HELD_OVERHEAD;
                held.packets.pop_front();
            }
            self.held = Some(held).filter(|held| !held.packets.is_empty());
        }
        self.session.deliver(output, now);
        Ok(())
    }

    fn take(&mut self, packet: Packet<'_>, turn: &mut Turn<'_, '_>) -> Handled {
        let held = match packet {
            Packet::Publish(publish) => self.publish(&publish, turn),
            Packet::Disconnect => Err(End::Goodbye),
            other => match self.pace(turn) {
                None => self.take_control(other, turn),
                until => Ok(until),
            },
        }?;
        self.is_paced &= held.is_some();
        Ok(held)
    }

    /// Charges the packet at the front once, however often it is tried.
    fn pace(&mut self, turn: &Turn<'_, '_>) -> Option<Instant> {
        let until = if self.is_paced { None } else { self.session.pace(turn.arrived, turn.now).err() };
        self.is_paced = until.is_none();
        until
    }

    fn take_control(&mut self, packet: Packet<'_>, turn: &mut Turn<'_, '_>) -> Handled {
        match packet {
            Packet::Subscribe { id, filters } => return self.subscribe(id, &filters, turn),
            Packet::Unsubscribe { id, filters } => {
                let existed = filters.iter().map(|filter| match parse_filter(filter) {
                    Some((key, Source::Channel(channel))) => self.session.unsubscribe(key, channel),
                    Some((key, Source::Errors)) => self.session.is_own(key) && self.errors.stop_listening(),
                    None => false,
                });
                turn.output.unsuback(id, existed);
            }
            Packet::Ping => self.pong(turn.output, turn.now),
            // A second PUBACK is the usual answer to something that we sent twice.
            Packet::PubAck { id, .. } => {
                let (refusal, info) = (
                    Refusal::invalid("The PUBACK", "answers nothing that awaits one"),
                    PacketInfo::new("PUBACK", "", Some(id)),
                );
                self.errors.report(turn.output, ErrorType::UnexpectedPacketId, "", &refusal, Some(info));
            }
            Packet::Qos2Step(name) => {
                let info = PacketInfo::new(name, "", None);
                if !self.errors.report(
                    turn.output,
                    ErrorType::UnexpectedMessageType,
                    "",
                    &Refusal::UnsupportedQos,
                    Some(info),
                ) {
                    return Err(Refusal::UnsupportedQos.into());
                }
            }
            Packet::Publish(_) | Packet::Disconnect => {}
        }
        Ok(None)
    }

    fn pong(&self, output: &mut Output, now: Now) {
        self.session.heartbeat(now);
        output.pong();
    }

    fn subscribe(&mut self, id: u16, filters: &[(String, Qos)], turn: &mut Turn<'_, '_>) -> Handled {
        for (filter, qos) in &filters[self.granted.len()..] {
            let parsed =
                parse_filter(filter).filter(|(key, _)| self.session.is_gateway() || self.session.is_own(key));
            let (key, step) = match parsed {
                Some((key, Source::Channel(channel))) => {
                    (key, self.session.subscribe(key, channel, *qos, turn.arrived, turn.now))
                }
                Some((key, Source::Errors)) if self.session.is_gateway() && self.session.is_own(key) => {
                    self.errors.listen(filter);
                    self.granted.push(Ok(Qos::AtMostOnce));
                    continue;
                }
                _ => {
                    let refusal = forbidden_filter(filter, self.session.device_id());
                    self.session.record_refusal(EventType::Subscribe, &refusal, turn.now);
                    ("", Step::Fault(Fault { refusal, effect: Effect::Rejected }))
                }
            };
            self.granted.push(match step {
                Step::Done(()) => Ok(*qos),
                Step::Hold(until) => return Ok(Some(until)),
                Step::Fault(Fault { refusal, effect: Effect::Close }) => return Err(refusal.into()),
                Step::Fault(fault) => {
                    let info = PacketInfo::new("SUBSCRIBE", filter, Some(id));
                    self.errors.report(turn.output, ErrorType::of(&fault), key, &fault.refusal, Some(info));
                    Err(fault.refusal)
                }
            });
        }
        turn.output.suback(id, &std::mem::take(&mut self.granted));
        Ok(None)
    }
}

impl Door for Output {
    fn has_room(&self, unacknowledged: usize) -> bool {
        self.has_room(unacknowledged)
    }

    /// [MQTT-4.4.0-1]
    fn may_resend(&self) -> bool {
        self.version == Version::V311
    }

    fn send(&mut self, outgoing: Outgoing<'_>) -> Result<(), Refusal> {
        let Outgoing { key, channel, subfolder, data, id, is_resent } = outgoing;
        let leaf = match channel {
            Channel::Config => "/config",
            Channel::Commands if subfolder.is_empty() => "/commands",
            Channel::Commands => "/commands/",
        };
        self.publish(&["/devices/", key, leaf, subfolder], id, is_resent, std::iter::empty(), data)
    }
}
