//! One reader's place in a topic, on either back end.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::topic::Home;
use crate::{Error, Topic, UnixMicros, embedded, jetstream};

/// At most this many messages are leased at once, which bounds a subscription's memory and file.
pub(crate) const MAX_LEASES: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SubscriptionSettings {
    pub name: String,
    pub ack_deadline: Duration,
    /// How long unread messages stay, if not the topic's.
    pub retention: Option<Duration>,
    pub labels: BTreeMap<String, String>,
    pub push: Option<Push>,
    /// The filters and their QoS, if this is the session of an MQTT application.
    pub mqtt_filters: Option<BTreeMap<String, u8>>,
    /// Stands for the operator token that made it. `None` if that was the owner's, or is not known.
    #[serde(default)]
    pub creator: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Push {
    pub endpoint: String,
    pub bearer_secret: Option<String>,
    /// Set when the owner chose the endpoint.
    pub may_be_private: bool,
}

/// Names one delivered message. A seek, or another subscription, makes it void.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AckId {
    pub(crate) epoch: u32,
    pub(crate) number: u64,
    /// Tells this delivery of the message from others.
    pub(crate) delivery: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    pub messages: u64,
    /// Estimated from the size of the topic's messages.
    pub bytes: u64,
    pub leased: u64,
    /// How many were dropped for their age before anyone read them.
    pub expired: u64,
}

pub struct Subscription {
    pub topic: Arc<Topic>,
    pub(crate) cursor: Cursor,
}

pub(crate) enum Cursor {
    Embedded(Arc<embedded::cursor::Cursor>),
    JetStream(Arc<jetstream::Cursor>),
}

/// Both kinds of cursor have the same methods.
macro_rules! either {
    ($self:ident, $cursor:ident => $call:expr) => {
        match &$self.cursor {
            Cursor::Embedded($cursor) => $call,
            Cursor::JetStream($cursor) => $call,
        }
    };
}

impl Subscription {
    pub(crate) fn on_log(topic: Arc<Topic>, cursor: Arc<embedded::cursor::Cursor>) -> Arc<Self> {
        Arc::new(Self { topic, cursor: Cursor::Embedded(cursor) })
    }

    pub(crate) fn on_stream(topic: Arc<Topic>, cursor: Arc<jetstream::Cursor>) -> Arc<Self> {
        Arc::new(Self { topic, cursor: Cursor::JetStream(cursor) })
    }

    /// One that starts at the present, is never stored, and holds nothing back from deletion.
    pub async fn watching(topic: Arc<Topic>) -> Result<Arc<Self>, Error> {
        Ok(match &topic.home {
            Home::Log(log) => {
                Self::on_log(topic.clone(), embedded::cursor::Cursor::watching(log.clone(), log.synced()))
            }
            Home::Stream(stream) => {
                Self::on_stream(topic.clone(), jetstream::Cursor::watching(stream.clone()).await?)
            }
        })
    }

    pub fn settings(&self) -> Arc<SubscriptionSettings> {
        either!(self, cursor => cursor.settings())
    }

    /// Takes effect at once; [`save`](Self::save) makes it last.
    pub fn change_settings(&self, change: impl FnOnce(&mut SubscriptionSettings)) {
        either!(self, cursor => cursor.change_settings(change));
    }

    /// Takes effect at once; [`save`](Self::save) makes it last. Void ids are ignored.
    pub fn acknowledge(&self, ids: &[AckId]) {
        either!(self, cursor => cursor.acknowledge(ids));
    }

    /// Moves the end of each lease to `lease` from now. Zero gives the messages back.
    pub fn extend(&self, ids: &[AckId], lease: Duration) {
        either!(self, cursor => cursor.extend(ids, lease));
    }

    /// Marks everything before `time` as acknowledged, and everything kept since as not.
    pub async fn seek(&self, time: UnixMicros) -> Result<(), Error> {
        either!(self, cursor => cursor.seek(time).await)
    }

    /// Returns once every change made before the call is stored. While the disk takes no writes, that
    /// is an error only if the settings have changed: a lost acknowledgement just repeats a message.
    pub async fn save(&self) -> Result<(), Error> {
        either!(self, cursor => cursor.save().await)
    }

    pub async fn backlog(&self) -> Result<Backlog, Error> {
        match &self.cursor {
            Cursor::Embedded(cursor) => Ok(cursor.backlog()),
            Cursor::JetStream(cursor) => cursor.backlog().await,
        }
    }

    /// When the oldest unacknowledged message was stored.
    pub async fn oldest_time(&self) -> Result<Option<UnixMicros>, Error> {
        either!(self, cursor => cursor.oldest_time().await)
    }

    pub fn is_deleted(&self) -> bool {
        either!(self, cursor => cursor.is_deleted())
    }

    pub(crate) async fn delete(&self) -> Result<(), Error> {
        either!(self, cursor => cursor.delete().await)
    }

    pub(crate) fn embedded(&self) -> Option<&Arc<embedded::cursor::Cursor>> {
        if let Cursor::Embedded(cursor) = &self.cursor { Some(cursor) } else { None }
    }

    pub(crate) fn jetstream(&self) -> Option<&Arc<jetstream::Cursor>> {
        if let Cursor::JetStream(cursor) = &self.cursor { Some(cursor) } else { None }
    }
}

impl fmt::Display for AckId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.epoch, self.number, self.delivery)
    }
}

impl FromStr for AckId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (epoch, rest) = text.split_once('-').unwrap_or((text, ""));
        let (number, delivery) = rest.split_once('-').unwrap_or((rest, "0"));
        Ok(Self { epoch: epoch.parse()?, number: number.parse()?, delivery: delivery.parse()? })
    }
}
