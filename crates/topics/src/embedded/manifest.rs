//! What the folder holds: every topic, segment and subscription. The field names are stored.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use super::segment::Segment;
use crate::{RunningMicros, SubscriptionSettings, TopicSettings};

/// A checkpoint writes this whole, and the journal holds each [`Change`] made since.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// The journal's generation that begins with this state.
    pub(crate) generation: u64,
    /// Chosen anew at each start and never shown, so neither old bytes nor a payload can pass for a frame.
    pub(crate) salt: u64,
    /// The least size of each journal file. Zero in a backup, which has none.
    pub(crate) journal_bytes: u64,
    /// The gateway stopped cleanly, and left only zeros in the journal.
    pub(crate) is_closed: bool,
    pub(crate) running: RunningMicros,
    /// Numbers that the gateway keeps here in order to check its other files.
    pub(crate) notes: BTreeMap<String, u64>,
    pub(crate) topics: BTreeMap<u32, StoredTopic>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoredTopic {
    pub(crate) settings: TopicSettings,
    /// A deleted topic stays for as long as its subscriptions do.
    pub(crate) deleted: bool,
    /// The number of its next message.
    pub(crate) next: u64,
    /// A file that starts below this number has been deleted, whether it is still there or not.
    pub(crate) removed_below: u64,
    /// Oldest first.
    pub(crate) segments: VecDeque<Segment>,
    pub(crate) subscriptions: BTreeMap<u32, StoredSubscription>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoredSubscription {
    pub(crate) settings: SubscriptionSettings,
    pub(crate) progress: Progress,
}

/// How far a subscription has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Part of each ack id. A seek replaces it.
    pub(crate) epoch: u32,
    /// The unacknowledged messages below `next`.
    pub(crate) gaps: Numbers,
    /// Nothing from here on has been acknowledged.
    pub(crate) next: u64,
    /// Nothing from here on has been given to a consumer.
    #[serde(default)]
    pub(crate) undelivered: u64,
    pub(crate) expired: u64,
}

/// Numbers of messages, stored as half-open ranges.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub(crate) struct Numbers(pub(crate) RangeSet<u64>);

/// One step from a manifest to the next. A step on something that is gone does nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    AddTopic {
        topic: u32,
        settings: TopicSettings,
    },
    SetTopic {
        topic: u32,
        settings: TopicSettings,
        deleted: bool,
    },
    RemoveTopic {
        topic: u32,
    },
    /// Adds a segment at the end, or replaces the last one if that has the same first number.
    PutSegment {
        topic: u32,
        segment: Segment,
    },
    /// Removes the segments whose messages all have lower numbers.
    RemoveSegments {
        topic: u32,
        below: u64,
    },
    PutSubscription {
        topic: u32,
        id: u32,
        subscription: StoredSubscription,
    },
    /// Holds only what is new, so that its size does not depend on how many gaps there are.
    Acknowledge {
        topic: u32,
        id: u32,
        numbers: Numbers,
        undelivered: u64,
        expired: u64,
    },
    RemoveSubscription {
        topic: u32,
        id: u32,
    },
    SetNote {
        name: String,
        value: u64,
    },
}

impl Manifest {
    pub(crate) fn apply(&mut self, change: Change) {
        match change {
            Change::AddTopic { topic, settings } => {
                self.topics.insert(topic, StoredTopic::new(settings));
            }
            Change::SetTopic { topic, settings, deleted } => self.change_topic(topic, |stored| {
                stored.settings = settings;
                stored.deleted = deleted;
            }),
            Change::RemoveTopic { topic } => {
                self.topics.remove(&topic);
            }
            Change::PutSegment { topic, segment } => self.change_topic(topic, |stored| {
                stored.next = segment.numbers.end;
                segment.put_last(&mut stored.segments);
            }),
            Change::RemoveSegments { topic, below } => self.change_topic(topic, |stored| {
                while let Some(removed) = stored.segments.pop_front_if(|oldest| oldest.numbers.end <= below) {
                    stored.removed_below = removed.numbers.end;
                }
            }),
            Change::PutSubscription { topic, id, subscription } => self.change_topic(topic, |stored| {
                stored.subscriptions.insert(id, subscription);
            }),
            Change::Acknowledge { topic, id, numbers, undelivered, expired } => {
                self.change_progress(topic, id, |progress| {
                    numbers.0.into_iter().for_each(|range| progress.acknowledge(range));
                    progress.undelivered = undelivered;
                    progress.expired = expired;
                });
            }
            Change::RemoveSubscription { topic, id } => self.change_topic(topic, |stored| {
                stored.subscriptions.remove(&id);
            }),
            Change::SetNote { name, value } => {
                self.notes.insert(name, value);
            }
        }
    }

    pub(crate) fn segment_mut(&mut self, topic: u32, first: u64) -> Option<&mut Segment> {
        let segments = &mut self.topics.get_mut(&topic)?.segments;
        let index = segments.binary_search_by_key(&first, |segment| segment.numbers.start).ok()?;
        segments.get_mut(index)
    }

    fn change_progress(&mut self, topic: u32, id: u32, change: impl FnOnce(&mut Progress)) {
        self.change_topic(topic, |stored| {
            if let Some(subscription) = stored.subscriptions.get_mut(&id) {
                change(&mut subscription.progress);
            }
        });
    }

    fn change_topic(&mut self, topic: u32, change: impl FnOnce(&mut StoredTopic)) {
        if let Some(stored) = self.topics.get_mut(&topic) {
            change(stored);
        }
    }
}

impl StoredTopic {
    pub(crate) fn new(settings: TopicSettings) -> Self {
        Self {
            settings,
            deleted: false,
            next: 1,
            removed_below: 0,
            segments: VecDeque::new(),
            subscriptions: BTreeMap::new(),
        }
    }

    /// Nobody can read it any more, so its files are being removed.
    pub(crate) fn is_gone(&self) -> bool {
        self.deleted && self.subscriptions.is_empty()
    }

    /// The numbers that someone has yet to acknowledge. With no subscription, that is all of them.
    pub(crate) fn unread(&self) -> RangeSet<u64> {
        if self.subscriptions.is_empty() {
            return RangeSet::from_iter(std::iter::once(0..u64::MAX));
        }
        self.subscriptions.values().flat_map(|it| it.progress.unacknowledged()).collect()
    }
}

impl Progress {
    /// The last range is open-ended: it holds the messages that are yet to come.
    pub(crate) fn unacknowledged(&self) -> impl Iterator<Item = Range<u64>> {
        let to_come = std::iter::once(self.next..u64::MAX).filter(|range| !range.is_empty());
        self.gaps.0.iter().cloned().chain(to_come)
    }

    fn acknowledge(&mut self, numbers: Range<u64>) {
        if numbers.start > self.next {
            self.gaps.0.insert(self.next..numbers.start);
        }
        self.next = self.next.max(numbers.end);
        self.gaps.0.remove(numbers);
    }
}

impl From<Vec<(u64, u64)>> for Numbers {
    fn from(ranges: Vec<(u64, u64)>) -> Self {
        Self(ranges.into_iter().map(|(start, end)| start..end).filter(|range| !range.is_empty()).collect())
    }
}

impl From<Numbers> for Vec<(u64, u64)> {
    fn from(numbers: Numbers) -> Self {
        numbers.0.into_iter().map(|range| (range.start, range.end)).collect()
    }
}

/// How many of the numbers in `within` are in `set`.
pub(crate) fn count_within(set: &RangeSet<u64>, within: &Range<u64>) -> u64 {
    let overlap =
        |range: &Range<u64>| range.end.min(within.end).saturating_sub(range.start.max(within.start));
    set.overlapping(within).map(overlap).sum()
}
