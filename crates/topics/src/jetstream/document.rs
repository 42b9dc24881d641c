//! The settings of topics and subscriptions, as the registry's documents hold them.

use serde::{Deserialize, Serialize};

use crate::TopicSettings;

pub(super) const PREFIX: &str = "topics/";

#[derive(Serialize, Deserialize)]
pub(super) struct TopicDocument {
    pub(super) settings: TopicSettings,
    pub(super) id: u32,
    pub(super) base: u64,
}

pub(super) fn topic_name(topic: &str) -> String {
    format!("{PREFIX}topic/{topic}")
}

/// A deleted topic stays for as long as its subscriptions do.
pub(super) fn deleted_name(id: u32) -> String {
    format!("{PREFIX}deleted/{id:08x}")
}
