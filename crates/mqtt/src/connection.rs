//! One client, from its first byte to its last.

use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use weirgate_gateway::quota::Instant;
use weirgate_gateway::{Bridge, Gateway, Now, Origin, Refusal};

use crate::application::ApplicationLink;
use crate::codec::{Output, Welcome, decode_connect, malformed};
use crate::device::{Acks, DeviceLink, MAX_UNACKNOWLEDGED};
use crate::input::{Frame, Input};
use crate::sign_in::{Identity, Patience, identify, welcome_device};

const CONNECT_DEADLINE: Duration = Duration::from_secs(20);
const MAX_CONNECT_BYTES: usize = 16 * 1024;
/// What a PUBLISH may hold besides its payload.
const PUBLISH_OVERHEAD: usize = 8 * 1024;
/// A client that does not read what we send is not read from past this.
const MAX_OUTPUT_BYTES: usize = 512 * 1024;
/// How long a closing connection waits for the disk and the peer to take its last acknowledgements.
const CLOSING_DEADLINE: Duration = Duration::from_secs(30);

/// The MQTT protocol for one client.
///
/// Feed it with the `handle_*` methods, then call [`poll`](Self::poll) and write its
/// [`output`](Self::output). Call `poll` again when the waker fires, after writing, and at the
/// [`deadline`](Self::deadline). Read only while it [`wants_input`](Self::wants_input).
pub struct Connection {
    gateway: Arc<Gateway>,
    origin: Origin,
    phase: Phase,
    input: Input,
    output: Output,
    acks: Acks,
    /// Of one packet.
    largest: usize,
    patience: Patience,
    last_heard: Instant,
    /// Since when we have not been reading, for a reason of our own.
    paused_since: Option<Instant>,
    socket: Socket,
}

enum Phase {
    ExpectConnect,
    SigningIn {
        identity: BoxFuture<'static, Result<Identity, Refusal>>,
        keep_alive: u16,
    },
    Device(Box<DeviceLink>),
    Application(Box<ApplicationLink>),
    /// The last acknowledgements are on their way. The cause is told after them.
    Closing {
        cause: Option<Box<Refusal>>,
        /// An application's messages are still being given back.
        giving_back: Option<BoxFuture<'static, ()>>,
        deadline: Instant,
    },
    Closed,
}

#[derive(Clone, Copy, PartialEq)]
enum Socket {
    MayHaveMore,
    Empty,
    Ended,
}

/// Why a connection ends.
pub(crate) enum End {
    Goodbye,
    Refused(Refusal),
}

impl From<Refusal> for End {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl Connection {
    pub fn new(gateway: Arc<Gateway>, address: IpAddr, now: Now) -> Self {
        Self {
            gateway,
            origin: Origin { bridge: Bridge::Mqtt, address },
            phase: Phase::ExpectConnect,
            input: Input::default(),
            output: Output::default(),
            acks: Acks::default(),
            largest: MAX_CONNECT_BYTES,
            patience: Patience::Endless,
            last_heard: now.instant,
            paused_since: None,
            socket: Socket::Empty,
        }
    }

    pub fn handle_input(&mut self, bytes: &[u8], context: &mut Context<'_>, now: Now) {
        self.socket = Socket::MayHaveMore;
        if let Phase::Device(device) = &mut self.phase {
            device.session.received(now);
        }
        if self.has_signed_in() {
            self.last_heard = now.instant;
        }
        if self.input.bytes.is_empty() {
            self.input.bytes = self.take_frames(bytes, context, now).to_vec();
        } else {
            self.input.bytes.extend_from_slice(bytes);
            self.take_buffered(context, now);
        }
        self.reserve_input(now);
    }

    /// A read found nothing more.
    pub fn handle_drained(&mut self) {
        self.socket = Socket::Empty;
    }

    /// The peer has closed its side. What it sent before is still handled.
    pub fn handle_end_of_input(&mut self) {
        self.socket = Socket::Ended;
    }

    /// Stops taking packets, and closes once those already admitted are acknowledged.
    pub fn handle_shutdown(&mut self, now: Now) {
        self.end(Refusal::ShuttingDown.into(), now);
    }

    /// Nothing more can be written.
    pub fn handle_broken(&mut self, now: Now) {
        self.end(Refusal::ConnectionLost.into(), now);
        self.phase = Phase::Closed;
    }

    pub fn poll(&mut self, context: &mut Context<'_>, now: Now) {
        if let Err(end) = self.advance(context, now) {
            self.end(end, now);
        }
        self.acks.poll(&mut self.output, context);
        if let Phase::Closing { cause, giving_back, deadline } = &mut self.phase {
            if giving_back.as_mut().is_some_and(|future| future.as_mut().poll(context).is_ready()) {
                *giving_back = None;
            }
            if self.acks.is_empty() {
                cause.take().inspect(|cause| self.output.disconnect(cause));
            }
            let is_done = self.acks.is_empty() && self.output.pending().is_empty() && giving_back.is_none();
            if is_done || now.instant >= *deadline {
                self.phase = Phase::Closed;
            }
        }
    }

    pub fn wants_input(&self) -> bool {
        self.socket != Socket::Ended && !self.is_paused() && self.output.pending().len() < MAX_OUTPUT_BYTES
    }

    pub fn output(&self) -> &[u8] {
        self.output.pending()
    }

    pub fn consume_output(&mut self, count: usize) {
        self.output.consume(count);
    }

    pub fn deadline(&self) -> Instant {
        let own = match &self.phase {
            Phase::Device(device) => device.deadline(),
            Phase::Application(application) => application.deadline(),
            Phase::Closing { deadline, .. } => return *deadline,
            _ => Instant::NEVER,
        };
        own.min(self.silence_limit().0).min(self.input.starved_until().unwrap_or(Instant::NEVER))
    }

    pub fn has_signed_in(&self) -> bool {
        matches!(self.phase, Phase::Device(_) | Phase::Application(_))
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed)
    }

    fn advance(&mut self, context: &mut Context<'_>, now: Now) -> Result<(), End> {
        loop {
            match &mut self.phase {
                Phase::SigningIn { identity, keep_alive } => {
                    if let Poll::Ready(identity) = identity.as_mut().poll(context) {
                        let keep_alive = *keep_alive;
                        self.let_in(identity?, keep_alive, now)?;
                        // What came with the CONNECT goes first: a SUBACK precedes any delivery.
                        self.take_buffered(context, now);
                        continue;
                    }
                }
                Phase::Device(device) => {
                    self.acks.poll(&mut self.output, context);
                    device.poll(&mut self.output, &mut self.acks, context, now)?;
                }
                Phase::Application(application) => application.poll(&mut self.output, context, now)?,
                Phase::ExpectConnect | Phase::Closing { .. } | Phase::Closed => {}
            }
            // What was read before a pause is part of the backlog that the pause excuses.
            self.note_pause(now);
            if !self.take_buffered(context, now) {
                break;
            }
        }
        self.reserve_input(now);
        self.note_pause(now);

        let is_busy = match &mut self.phase {
            Phase::Device(device) if device.is_holding() => true,
            Phase::Device(device) if self.paused_since.is_none() && self.socket == Socket::Empty => {
                device.session.drained(now);
                false
            }
            _ => self.paused_since.is_some(),
        };
        if self.socket == Socket::Ended && !is_busy {
            return Err(Refusal::ConnectionLost.into());
        }
        let (limit, refusal) = self.silence_limit();
        if now.instant >= limit {
            if !self.gateway.has_stalled(now) {
                return Err(refusal.into());
            }
            self.last_heard = now.instant;
        }
        Ok(())
    }

    /// Strangers have bounds of their own, and take nothing from the budget of those who signed in.
    fn reserve_input(&mut self, now: Now) {
        if self.has_signed_in() {
            self.input.reserve(&self.gateway.budget, self.largest, now.instant);
        }
    }

    /// Time during which we do not read counts against no keep-alive.
    fn note_pause(&mut self, now: Now) {
        if self.is_paused() {
            self.paused_since.get_or_insert(now.instant);
        } else if let Some(since) = self.paused_since.take() {
            self.last_heard = self.last_heard.max(now.instant);
            self.socket = if self.socket == Socket::Ended { Socket::Ended } else { Socket::MayHaveMore };
            if let Phase::Device(device) = &mut self.phase {
                device.session.resumed_reading(since, now);
            }
        }
    }

    fn is_paused(&self) -> bool {
        !self.takes_packets() || self.input.starved_until().is_some()
    }

    fn takes_packets(&self) -> bool {
        match &self.phase {
            Phase::ExpectConnect => true,
            Phase::Device(device) => device.has_room() && self.acks.len() < MAX_UNACKNOWLEDGED.into(),
            Phase::Application(application) => application.takes_packets(),
            Phase::SigningIn { .. } | Phase::Closing { .. } | Phase::Closed => false,
        }
    }

    /// When the peer has been silent for too long, and what to say then.
    fn silence_limit(&self) -> (Instant, Refusal) {
        match self.phase {
            Phase::ExpectConnect => (self.last_heard + CONNECT_DEADLINE, Refusal::TooSlow("its CONNECT")),
            _ if self.paused_since.is_some() || !self.has_signed_in() => {
                (Instant::NEVER, Refusal::ConnectionLost)
            }
            _ => {
                let (patience, refusal) = self.patience.limit();
                // Exactly the limit is allowed.
                let limit = self.last_heard + patience + Duration::from_nanos(1);
                match self.input.overdue_at(self.last_heard).filter(|&overdue| overdue < limit) {
                    Some(overdue) => (overdue, Refusal::TooSlow("a large packet")),
                    None => (limit, refusal),
                }
            }
        }
    }

    /// Says whether it took any.
    fn take_buffered(&mut self, context: &mut Context<'_>, now: Now) -> bool {
        if self.input.bytes.is_empty() {
            return false;
        }
        let buffered = std::mem::take(&mut self.input.bytes);
        let rest = self.take_frames(&buffered, context, now);
        let took_any = rest.len() < buffered.len();
        // Copied, so that a few bytes never pin the buffer of a large packet.
        self.input.bytes = if took_any { rest.to_vec() } else { buffered };
        took_any
    }

    /// Handles whole packets for as long as it may, and gives what is left.
    fn take_frames<'a>(&mut self, mut bytes: &'a [u8], context: &mut Context<'_>, now: Now) -> &'a [u8] {
        while self.takes_packets() {
            let handled = match self.next_frame(&mut bytes) {
                Ok(Some(frame)) => self.handle_frame(frame, context, now),
                Ok(None) => break,
                Err(refusal) => Err(refusal.into()),
            };
            if let Err(end) = handled {
                self.end(end, now);
            }
        }
        if matches!(self.phase, Phase::Closing { .. } | Phase::Closed) { &[] } else { bytes }
    }

    fn next_frame<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<Frame<'a>>, Refusal> {
        if matches!(self.phase, Phase::ExpectConnect)
            && bytes.first().is_some_and(|&first| first != crate::FIRST_BYTE)
        {
            return Err(malformed("the first packet must be a CONNECT; this port speaks MQTT"));
        }
        self.input.next(bytes, self.largest)
    }

    fn handle_frame(&mut self, frame: Frame<'_>, context: &mut Context<'_>, now: Now) -> Result<(), End> {
        match &mut self.phase {
            Phase::Device(device) => device.handle(frame, &mut self.output, &mut self.acks, context, now),
            Phase::Application(application) => application.handle(frame, &mut self.output, now),
            _ => {
                let connect = decode_connect(frame.header, frame.bytes).map_err(|(version, refusal)| {
                    self.output.version = version;
                    refusal
                })?;
                (self.output.version, self.output.peer) = (connect.version, connect.peer);
                let keep_alive = connect.keep_alive;
                self.phase = Phase::SigningIn {
                    identity: Box::pin(identify(self.gateway.clone(), connect, self.origin, now)),
                    keep_alive,
                };
                Ok(())
            }
        }
    }

    fn let_in(&mut self, identity: Identity, keep_alive: u16, now: Now) -> Result<(), Refusal> {
        self.largest = self.gateway.largest_payload() + PUBLISH_OVERHEAD;
        let mut welcome =
            Welcome { in_flight: MAX_UNACKNOWLEDGED, packet_bytes: self.largest, ..Welcome::default() };
        self.phase = match identity {
            Identity::Device(agent) => {
                let session = self.gateway.open_session(agent, now)?;
                self.patience = welcome_device(&session, self.output.version, keep_alive, &mut welcome);
                Phase::Device(Box::new(DeviceLink::new(session, self.gateway.budget.clone())))
            }
            Identity::Application(application, assigned_client_id) => {
                self.patience = Patience::of_application(keep_alive);
                welcome.session_present = application.is_resumed();
                welcome.session_is_kept = application.is_durable();
                welcome.assigned_client_id = assigned_client_id;
                Phase::Application(Box::new(ApplicationLink::new(*application)))
            }
        };
        self.last_heard = now.instant;
        self.output.welcome(welcome);
        Ok(())
    }

    fn end(&mut self, end: End, now: Now) {
        let mut cause = match end {
            End::Goodbye => None,
            End::Refused(refusal) => Some(refusal),
        };
        let mut giving_back = None;
        match std::mem::replace(&mut self.phase, Phase::Closed) {
            ended @ (Phase::Closing { .. } | Phase::Closed) => return self.phase = ended,
            Phase::Device(device) => device.session.close(cause.as_ref(), now),
            Phase::Application(application) => giving_back = Some(application.close()),
            not_let_in => {
                let Some(refusal) = cause.take() else { return };
                // Signing in records its own refusals, and a peer that just goes did nothing wrong.
                if matches!(not_let_in, Phase::ExpectConnect)
                    && !matches!(refusal, Refusal::ConnectionLost | Refusal::ShuttingDown)
                {
                    self.gateway.turn_away(self.origin, &refusal, now);
                }
                if !matches!((not_let_in, &refusal), (Phase::ExpectConnect, Refusal::ShuttingDown)) {
                    self.output.refuse_connect(&refusal);
                }
            }
        }
        self.input = Input::default();
        let cause = cause.filter(|cause| *cause != Refusal::ConnectionLost).map(Box::new);
        self.phase = Phase::Closing { cause, giving_back, deadline: now.instant + CLOSING_DEADLINE };
    }
}
