//! A session's topic filters.

use std::collections::BTreeMap;

use weirgate_topics::Message;

use super::filter_rules;
use super::topic_name::TopicName;
use crate::{Qos, Refusal};

const MAX_FILTERS: usize = 1_000;

/// Each filter can match some topic.
#[derive(Clone, Default)]
pub(super) struct Filters(BTreeMap<String, Qos>);

impl Filters {
    pub(super) fn to_stored(&self) -> BTreeMap<String, u8> {
        self.0.iter().map(|(filter, &qos)| (filter.clone(), qos as u8)).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Says whether the filter is new.
    pub(super) fn add(&mut self, filter: &str, qos: Qos) -> Result<bool, Refusal> {
        filter_rules::check(filter)?;
        if self.0.len() >= MAX_FILTERS && !self.0.contains_key(filter) {
            return Err(Refusal::Exhausted(format!(
                "A session can have {MAX_FILTERS} filters. Unsubscribe from some, or use a + or # in their place."
            )));
        }
        Ok(self.0.insert(filter.to_owned(), qos).is_none())
    }

    /// Says whether the filter was there.
    pub(super) fn remove(&mut self, filter: &str) -> bool {
        self.0.remove(filter).is_some()
    }

    /// The name under which a message is wanted, and the highest QoS that is asked for it.
    pub(super) fn select<'a>(&self, message: &'a Message) -> Option<(TopicName<'a>, Qos)> {
        let mut selected = None;
        for name in TopicName::both_of(message) {
            let matching = self.0.iter().filter(|(filter, _)| name.matches(filter));
            match matching.map(|(_, &qos)| qos).max() {
                Some(Qos::AtLeastOnce) => return Some((name, Qos::AtLeastOnce)),
                Some(Qos::AtMostOnce) if selected.is_none() => selected = Some((name, Qos::AtMostOnce)),
                _ => {}
            }
        }
        selected
    }
}
