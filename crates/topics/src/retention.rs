//! Deleting what is old or read, and noticing that the disk runs short.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::{Error, Space, Subscription, Topic, Topics, UnixMicros, blocking};

/// A quiet topic's segment is ended after this long, so that it can expire.
const SEGMENT_AGE: Duration = Duration::from_secs(3_600);

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// How long an unread message stays, unless its topic or subscription says otherwise.
    pub unread: Duration,
    /// How many bytes of read messages stay for `Seek`, over all topics.
    pub read_bytes: u64,
    /// Room kept free for consumers and the registry. At most a tenth of the disk.
    pub reserve_bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { unread: Duration::from_secs(7 * 86_400), read_bytes: 1 << 30, reserve_bytes: 512 << 20 }
    }
}

/// What one round of upkeep found.
#[derive(Clone, Debug, Default)]
pub struct Upkeep {
    pub space: Space,
    /// Time to warn.
    pub disk_is_low: bool,
    /// Only the reserve is left: no more messages may be taken.
    pub disk_is_full: bool,
    /// The prefixes whose unread messages reach their cap.
    pub over_cap: Vec<String>,
    /// The subscription, or topic without one, that holds the most bytes back.
    pub largest_backlog: Option<(String, u64)>,
    pub expired: u64,
}

/// A topic and what holds its messages back.
struct Holding {
    topic: Arc<Topic>,
    subscriptions: Vec<Arc<Subscription>>,
}

impl Topics {
    /// One round of upkeep. `caps` limits the bytes stored under each prefix of topic names.
    pub async fn tidy(
        &self,
        retention: Retention,
        caps: Vec<(String, u64)>,
        now: UnixMicros,
    ) -> Result<Upkeep, Error> {
        let _changing = self.changing.lock().await;
        let mut holdings = BTreeMap::new();
        let unheld = |topic: &Arc<Topic>| Holding { topic: topic.clone(), subscriptions: Vec::new() };
        holdings.extend(self.topics("").iter().map(|topic| (topic.log.id, unheld(topic))));
        for subscription in self.subscriptions("") {
            let holding =
                holdings.entry(subscription.topic.log.id).or_insert_with(|| unheld(&subscription.topic));
            holding.subscriptions.push(subscription);
        }

        let disk = self.disk.clone();
        blocking(move || {
            let holdings: Vec<&Holding> = holdings.values().collect();
            let mut upkeep = Upkeep::default();
            for holding in &holdings {
                upkeep.expired += holding.expire(retention.unread, now)?;
            }
            keep_read_within(&holdings, retention.read_bytes)?;

            for (prefix, cap) in caps {
                let capped: Vec<_> = holdings
                    .iter()
                    .copied()
                    .filter(|it| it.topic.settings.name.starts_with(&prefix))
                    .collect();
                let stored = || capped.iter().map(|holding| holding.topic.stored_bytes()).sum::<u64>();
                if stored() >= cap {
                    capped.iter().try_for_each(|holding| holding.delete_all_read(now))?;
                }
                upkeep.over_cap.extend((stored() >= cap).then_some(prefix));
            }

            upkeep.space = disk.space()?;
            let reserve = retention.reserve_bytes.min(upkeep.space.total / 10);
            if upkeep.space.free < 2 * reserve {
                holdings.iter().try_for_each(|holding| holding.delete_all_read(now))?;
                upkeep.space = disk.space()?;
            }
            upkeep.disk_is_full = upkeep.space.free < reserve;
            upkeep.disk_is_low = upkeep.space.free < 4 * reserve;
            if upkeep.disk_is_low {
                upkeep.largest_backlog =
                    holdings.iter().flat_map(|it| it.backlogs()).max_by_key(|(_, bytes)| *bytes);
            }
            Ok(upkeep)
        })
        .await
    }

    /// Frees the indexes that no reader has used since the last call.
    pub fn drop_idle_indexes(&self) {
        self.topics("").iter().for_each(|topic| topic.log.drop_idle_indexes());
    }
}

/// Deletes the oldest read segments, over all topics, until the rest fit in `budget`.
fn keep_read_within(holdings: &[&Holding], budget: u64) -> Result<(), Error> {
    let mut read = Vec::new();
    for holding in holdings {
        let (mut segments, end) = (holding.topic.log.segments(), holding.read_end());
        segments.pop();
        // Within a topic the order must hold even if the clock was set back.
        let mut begun = UnixMicros::MIN;
        for segment in segments.into_iter().take_while(|segment| segment.numbers.end <= end) {
            begun = begun.max(segment.begun);
            read.push((begun, segment.size, &holding.topic));
        }
    }
    read.sort_by_key(|(begun, ..)| *begun);
    let mut total: u64 = read.iter().map(|(_, size, _)| size).sum();
    for (_, size, topic) in read {
        if total > budget || topic.settings.internal {
            topic.log.delete_oldest()?;
            total -= size;
        }
    }
    Ok(())
}

impl Holding {
    /// Every message below this number has been read. With no subscription, none has.
    fn read_end(&self) -> u64 {
        self.subscriptions.iter().map(|subscription| subscription.oldest()).min().unwrap_or(0)
    }

    /// Drops what is too old, and says how many of those were unread.
    fn expire(&self, default: Duration, now: UnixMicros) -> Result<u64, Error> {
        let (log, settings) = (&self.topic.log, &self.topic.settings);
        if settings.internal {
            return Ok(0);
        }
        let ago = |age: Duration| now.saturating_sub(age.as_micros().try_into().unwrap_or(i64::MAX));
        let own = settings.retention.unwrap_or(default);
        let (mut longest, mut expired) = (own, 0);
        if log
            .segments()
            .last()
            .is_some_and(|last| !last.numbers.is_empty() && last.begun < ago(SEGMENT_AGE.min(own)))
        {
            log.roll(now)?;
        }
        let segments = log.segments();
        for subscription in &self.subscriptions {
            let (settings, oldest) = (subscription.settings(), subscription.oldest());
            let retention = settings.retention.unwrap_or(own);
            longest = longest.max(retention);
            let holder = segments.iter().find(|segment| oldest < segment.numbers.end);
            if holder.is_some_and(|segment| segment.begun < ago(retention)) {
                let end = log.number_at(ago(retention))?;
                if end > oldest {
                    expired += report_expired(&settings.name, subscription.expire(end));
                }
            }
        }
        let read_end = if self.subscriptions.is_empty() { u64::MAX } else { self.read_end() };
        for pair in segments
            .windows(2)
            .take_while(|pair| pair[1].begun < ago(longest) && pair[0].numbers.end <= read_end)
        {
            log.delete_oldest()?;
            if self.subscriptions.is_empty() {
                expired += report_expired(&settings.name, pair[0].numbers.end - pair[0].numbers.start);
            }
        }
        Ok(expired)
    }

    fn delete_all_read(&self, now: UnixMicros) -> Result<(), Error> {
        // Deleting first frees the room that a roll needs.
        keep_read_within(&[self], 0)?;
        let log = &self.topic.log;
        if log
            .segments()
            .last()
            .is_some_and(|last| !last.numbers.is_empty() && last.numbers.end <= self.read_end())
        {
            log.roll(now)?;
        }
        keep_read_within(&[self], 0)
    }

    fn backlogs(&self) -> Vec<(String, u64)> {
        if self.subscriptions.is_empty() {
            return vec![(self.topic.settings.name.clone(), self.topic.stored_bytes())];
        }
        self.subscriptions.iter().map(|it| (it.settings().name.clone(), it.backlog().bytes)).collect()
    }
}

fn report_expired(name: &str, count: u64) -> u64 {
    if count > 0 {
        tracing::warn!(name, count, "messages expired unread");
    }
    count
}
