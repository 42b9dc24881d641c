use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::log::Log;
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

pub struct Topic {
    pub settings: TopicSettings,
    pub(crate) log: Arc<Log>,
}

impl Topic {
    /// Adds a message to the open batch. It has the attributes in `shared` and those in `own`.
    /// `None` if the topic has been deleted or the gateway is stopping.
    pub fn append(
        &self,
        shared: &Attributes,
        own: &[(Attribute, &str)],
        payload: &[u8],
        now: UnixMicros,
    ) -> Option<Receipt> {
        self.log.append(&Draft { shared, own, payload }, now)
    }

    /// Whether the last write failed and is being retried.
    pub fn is_failing(&self) -> bool {
        self.log.is_failing()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.log.segments().iter().map(|segment| segment.size).sum()
    }
}

/// What a topic's file holds.
#[derive(Serialize, Deserialize)]
pub(crate) struct TopicFile {
    pub(crate) settings: TopicSettings,
    /// A deleted topic stays for as long as its subscriptions do.
    pub(crate) deleted: bool,
}

pub(crate) fn file_name(topic: u32) -> String {
    format!("{topic:08x}.topic")
}
