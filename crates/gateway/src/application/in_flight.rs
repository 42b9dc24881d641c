//! The messages that an application has been sent and has not acknowledged.

use std::time::Duration;

use foldhash::HashMap;
use weirgate_topics::{AckId, Delivery, Message};

/// What one application may hold unacknowledged.
const MAX_MESSAGES: usize = 8_192;
const MAX_BYTES: usize = 16 << 20;
/// A message that waits this long for its packet id is reported.
pub(super) const PACKET_ID_PATIENCE: Duration = Duration::from_secs(60);

/// Both maps are by packet id.
#[derive(Default)]
pub(super) struct InFlight {
    sent: HashMap<u16, Sent>,
    bytes: usize,
    /// Sent on an earlier connection, and not yet on this one.
    earlier: HashMap<u16, Earlier>,
    /// Every message from this number on that is in flight is in one of the maps.
    known_from: Option<u64>,
}

struct Sent {
    message_id: u64,
    ack_id: AckId,
    size: usize,
}

struct Earlier {
    message_id: u64,
    is_acknowledged: bool,
}

/// Where a message that has just been leased stands with the application.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Unsent,
    /// It was leased before this node's records begin.
    MaybeSent,
    /// It must be sent again, whatever the filters are now [MQTT-4.4.0-1].
    SentEarlier,
    /// It was sent on an earlier connection, and its PUBACK came on this one.
    Acknowledged,
    /// It was sent on this connection, and a seek or a lost lease has brought it back.
    Sent,
}

/// It follows from the message alone, so it is the same on every connection and node, and after a restart.
pub(super) fn packet_id(message: &Message) -> u16 {
    (message.id % u64::from(u16::MAX)) as u16 + 1
}

impl InFlight {
    pub(super) fn count(&self) -> usize {
        self.sent.len()
    }

    pub(super) fn has_room(&self) -> bool {
        self.sent.len() < MAX_MESSAGES && self.bytes < MAX_BYTES
    }

    pub(super) fn has_earlier(&self) -> bool {
        !self.earlier.is_empty()
    }

    /// The id of the message that was sent with this packet id.
    pub(super) fn holder(&self, packet_id: u16) -> Option<u64> {
        self.sent.get(&packet_id).map(|sent| sent.message_id)
    }

    pub(super) fn note_leased(&mut self, deliveries: &[Delivery]) {
        if self.known_from.is_none() {
            let first_deliveries = deliveries.iter().filter(|delivery| !delivery.is_redelivery);
            self.known_from = first_deliveries.map(|delivery| delivery.message.number).min();
        }
    }

    pub(super) fn progress(&self, delivery: &Delivery) -> Progress {
        let message = &delivery.message;
        let packet_id = packet_id(message);
        if self.holder(packet_id) == Some(message.id) {
            return Progress::Sent;
        }
        let is_known = self.known_from.is_some_and(|first| first <= message.number);
        match self.earlier.get(&packet_id).filter(|earlier| earlier.message_id == message.id) {
            Some(earlier) if earlier.is_acknowledged => Progress::Acknowledged,
            Some(_) => Progress::SentEarlier,
            None if delivery.is_redelivery && !is_known => Progress::MaybeSent,
            None => Progress::Unsent,
        }
    }

    /// Its packet id must be free, or held by the same message.
    pub(super) fn add(&mut self, Delivery { ack_id, message, .. }: &Delivery) {
        let packet_id = packet_id(message);
        let sent = Sent { message_id: message.id, ack_id: *ack_id, size: message.size() };
        self.earlier.remove(&packet_id);
        if self.sent.insert(packet_id, sent).is_none() {
            self.bytes += message.size();
        }
    }

    /// The message is done with, and was not sent on this connection.
    pub(super) fn forget(&mut self, message: &Message) {
        let packet_id = packet_id(message);
        if self.earlier.get(&packet_id).is_some_and(|earlier| earlier.message_id == message.id) {
            self.earlier.remove(&packet_id);
        }
    }

    /// Gives the id of the message that a PUBACK is for, and its lease if this connection has that yet.
    /// A packet id alone could mean any of many messages, so one that is not on record means none.
    pub(super) fn acknowledge(&mut self, packet_id: u16) -> Option<(u64, Option<AckId>)> {
        if let Some(sent) = self.sent.remove(&packet_id) {
            self.bytes -= sent.size;
            return Some((sent.message_id, Some(sent.ack_id)));
        }
        let earlier = self.earlier.get_mut(&packet_id).filter(|earlier| !earlier.is_acknowledged)?;
        earlier.is_acknowledged = true;
        Some((earlier.message_id, None))
    }

    /// What the session's next connection starts with. In a cluster, other nodes may send in between.
    pub(super) fn into_next(self, is_only_node: bool) -> Self {
        let mut earlier = self.earlier;
        for (packet_id, Sent { message_id, .. }) in self.sent {
            earlier.insert(packet_id, Earlier { message_id, is_acknowledged: false });
        }
        earlier.shrink_to_fit();
        let known_from = if is_only_node { self.known_from } else { None };
        Self { earlier, known_from, ..Self::default() }
    }
}
