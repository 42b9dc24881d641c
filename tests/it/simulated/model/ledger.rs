//! What the outside world has been told.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

/// The subscriptions of the topic `events`, by how each is read.
pub(super) const READERS: [&str; 4] = ["pull", "stream", "push", "mqtt"];

/// What holds since the last restore. A restore takes it back to the backup.
#[derive(Clone, Default)]
pub(super) struct Timeline {
    /// By subscription: the payloads that were acknowledged to their sender.
    owed: BTreeMap<&'static str, BTreeSet<u64>>,
    /// By subscription: the payloads that its consumer has acknowledged.
    released: BTreeMap<&'static str, BTreeSet<u64>>,
    pub(super) state: Option<String>,
    pub(super) config: String,
}

/// Every id that was ever given, restores or not.
#[derive(Default)]
pub(super) struct Ids {
    /// What each stood for, by kind and id.
    meanings: HashMap<(&'static str, String), String>,
    ack_ids: HashSet<String>,
    /// The subscription, ack id and payload of every delivery that was not acknowledged at once.
    pub(super) unacknowledged: Vec<(&'static str, String, u64)>,
    /// The config version and data that the device on the HTTP bridge holds.
    pub(super) held_config: (u64, String),
}

impl Timeline {
    pub(super) fn note_event(&mut self, payload: &str) {
        for reader in READERS {
            self.owed.entry(reader).or_default().insert(number_of(payload));
        }
    }

    pub(super) fn note_refused(&mut self, payload: &str) {
        self.owed.entry("refused").or_default().insert(number_of(payload));
    }

    pub(super) fn release(&mut self, subscription: &'static str, payload: u64) {
        self.released.entry(subscription).or_default().insert(payload);
    }

    pub(super) fn acknowledged(&self) -> usize {
        self.owed.get("pull").map_or(0, BTreeSet::len)
    }

    pub(super) fn assert_all_delivered(&mut self, seed: u64) {
        for (subscription, owed) in &self.owed {
            let lost: Vec<_> = owed.difference(self.released.entry(subscription).or_default()).collect();
            assert!(lost.is_empty(), "seed {seed}: {subscription} never got {lost:?}");
        }
    }
}

impl Ids {
    /// An id may be seen again, but only ever for the same thing.
    pub(super) fn note(&mut self, seed: u64, kind: &'static str, id: impl ToString, meaning: impl ToString) {
        let id = id.to_string();
        let earlier = self.meanings.insert((kind, id.clone()), meaning.to_string());
        assert!(
            earlier.is_none_or(|it| it == meaning.to_string()),
            "seed {seed}: the {kind} {id} was given twice"
        );
    }

    pub(super) fn note_ack_id(&mut self, seed: u64, ack_id: &str) {
        assert!(self.ack_ids.insert(ack_id.to_owned()), "seed {seed}: the ack id {ack_id} was given twice");
    }
}

pub(super) fn number_of(payload: &str) -> u64 {
    payload.trim_end().parse().unwrap()
}
