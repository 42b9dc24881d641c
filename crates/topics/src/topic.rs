use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::batches::Batches;
use crate::embedded::log::Log;
use crate::jetstream::Stream;
use crate::record::Draft;
use crate::{Attribute, Attributes, Receipt, UnixMicros};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicSettings {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// How long unread messages stay, if not the default.
    pub retention: Option<Duration>,
    /// Part of the gateway's own workings: messages stay until they are read, and no longer.
    pub internal: bool,
}

impl TopicSettings {
    /// How long unread messages stay in a subscription that has `asked` for this. As in Pub/Sub, the
    /// longer applies if both have a retention.
    pub(crate) fn retention_for(&self, asked: Option<Duration>, default: Duration) -> Duration {
        self.retention.max(asked).unwrap_or(default)
    }
}

pub struct Topic {
    pub settings: TopicSettings,
    pub(crate) batches: Arc<Batches>,
    pub(crate) home: Home,
}

pub(crate) enum Home {
    Log(Arc<Log>),
    Stream(Arc<Stream>),
}

impl Topic {
    pub(crate) fn on_log(settings: TopicSettings, log: Arc<Log>) -> Arc<Self> {
        Arc::new(Self { settings, batches: log.batches.clone(), home: Home::Log(log) })
    }

    /// Adds a message to the open batch. It has the attributes in `shared` and those in `own`.
    /// `None` if the topic has been deleted or the gateway is stopping.
    pub fn append(
        &self,
        shared: &Attributes,
        own: &[(Attribute<'_>, &str)],
        payload: &[u8],
        now: UnixMicros,
    ) -> Option<Receipt> {
        self.batches.append(&Draft { shared, own, payload }, now)
    }

    /// Whether the last write failed and is being retried.
    pub fn is_failing(&self) -> bool {
        self.batches.is_failing()
    }

    /// Whether a reader has met messages that are damaged on disk.
    pub fn is_damaged(&self) -> bool {
        self.embedded().is_some_and(|log| log.is_damaged())
    }

    /// Every message that is stored has a lower number.
    pub fn next_number(&self) -> u64 {
        self.batches.stored()
    }

    pub fn stored_bytes(&self) -> u64 {
        match &self.home {
            Home::Log(log) => log.stored_bytes(),
            Home::Stream(stream) => stream.last_seen().bytes,
        }
    }

    pub(crate) fn embedded(&self) -> Option<&Arc<Log>> {
        if let Home::Log(log) = &self.home { Some(log) } else { None }
    }

    pub(crate) fn jetstream(&self) -> Option<&Arc<Stream>> {
        if let Home::Stream(stream) = &self.home { Some(stream) } else { None }
    }
}
