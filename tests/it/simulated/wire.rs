use std::future::poll_fn;
use std::net::Ipv4Addr;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::BytesMut;
use weirgate_gateway::Clock;
use weirgate_mqtt::Connection;

use super::Rig;
use crate::harness::*;

/// The client's end of an MQTT connection that has no socket.
pub(super) struct Wire {
    pub(super) connection: Connection,
    pub(super) version: Version,
    clock: Clock,
    /// Sent, and not yet read by the gateway.
    in_socket: BytesMut,
    received: BytesMut,
}

impl Wire {
    pub(super) fn open(rig: &Rig, version: Version) -> Self {
        let connection = Connection::new(rig.gateway.clone(), Ipv4Addr::LOCALHOST.into(), rig.clock.now());
        let (in_socket, received) = Default::default();
        Self { connection, version, clock: rig.clock.clone(), in_socket, received }
    }

    /// An error holds the code and, in MQTT 5, the reason.
    pub(super) async fn sign_in(rig: &Rig, login: &Login) -> Result<Self, String> {
        let mut wire = Self::open(rig, login.version);
        wire.ask(&login.packet()).await.map(|()| wire)
    }

    pub(super) fn send(&mut self, bytes: &[u8]) {
        self.in_socket.extend_from_slice(bytes);
        self.run(&mut Context::from_waker(Waker::noop()));
    }

    /// Sends a packet, and says whether the answer to it is a success.
    pub(super) async fn ask(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.send(bytes);
        match self.next().await.ok_or("closed")? {
            Packet::ConnAck { code, properties, .. }
            | Packet::PubAck { code, properties, .. }
            | Packet::Disconnect { code, properties }
                if code != 0 =>
            {
                Err(format!("{code:#04x} {}", properties.reason))
            }
            Packet::SubAck { codes } if codes[0] >= 0x80 => Err(format!("{:#04x}", codes[0])),
            _ => Ok(()),
        }
    }

    pub(super) async fn publish(&mut self, topic: &str, payload: &[u8]) -> Result<(), String> {
        self.ask(&self.version.publish(topic, Some(1), payload)).await
    }

    /// Sends events at QoS 1 in one write. Each has its number as its payload, and the next as its id.
    pub(super) fn send_events(&mut self, device: &str, numbers: std::ops::Range<u16>) {
        let topic = format!("/devices/{device}/events");
        let event =
            |number: u16| self.version.publish(&topic, Some(number + 1), number.to_string().as_bytes());
        self.send(&numbers.flat_map(event).collect::<Vec<_>>());
    }

    /// Waits for the disk or the registry if need be, but not for the clock. `None` once closed.
    pub(super) async fn next(&mut self) -> Option<Packet> {
        within(poll_fn(|context| {
            self.run(context);
            match self.ready() {
                None if !self.connection.is_closed() => Poll::Pending,
                packet => Poll::Ready(packet),
            }
        }))
        .await
    }

    /// A packet that has come already.
    pub(super) fn ready(&mut self) -> Option<Packet> {
        self.version.take_packet(&mut self.received).unwrap()
    }

    pub(super) async fn message(&mut self) -> mqtt::Message {
        expect_message(self.next().await)
    }

    pub(super) async fn expect_acknowledgements(&mut self, numbers: std::ops::Range<u16>) {
        for number in numbers {
            let mut packet = self.next().await;
            while packet == Some(Packet::Pong) {
                packet = self.next().await;
            }
            assert!(
                matches!(packet, Some(Packet::PubAck { id, code: 0, .. }) if id == number + 1),
                "{packet:?}"
            );
        }
    }

    /// Moves the clock. The connection runs only at the deadlines that it sets itself.
    pub(super) fn pass(&mut self, time: Duration) {
        let end = self.clock.now().instant + time;
        while !self.connection.is_closed() && self.connection.deadline() <= end {
            self.clock.advance(self.connection.deadline().since(self.clock.now().instant));
            self.send(&[]);
        }
        self.clock.advance(end.since(self.clock.now().instant));
    }

    /// Checks that the gateway has closed an MQTT 5 connection, with a reason that holds `naming`.
    #[track_caller]
    pub(super) fn assert_closed(&mut self, naming: &str) {
        let last = std::iter::from_fn(|| self.ready()).last();
        let is_explained = matches!(&last, Some(Packet::Disconnect { properties, .. }) if properties.reason.contains(naming));
        assert!(is_explained && self.connection.is_closed(), "{last:?}");
    }

    fn run(&mut self, context: &mut Context<'_>) {
        loop {
            let now = self.clock.now();
            if self.connection.wants_input() && !self.in_socket.is_empty() {
                let read = self.in_socket.split_to(self.in_socket.len().min(16 * 1024));
                self.connection.handle_input(&read, context, now);
            }
            if self.connection.wants_input() && self.in_socket.is_empty() {
                self.connection.handle_drained();
            }
            self.connection.poll(context, now);
            let written = self.connection.output().len();
            self.received.extend_from_slice(self.connection.output());
            self.connection.consume_output(written);
            if written == 0 && (self.in_socket.is_empty() || !self.connection.wants_input()) {
                return;
            }
        }
    }
}
