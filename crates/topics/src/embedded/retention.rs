//! Deleting what is old or read, and noticing that the disk runs short.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Store;
use super::cursor::Cursor;
use super::log::Log;
use crate::catalogue::Names;
use crate::upkeep::report_expired;
use crate::{Error, Retention, Topic, UnixMicros, Upkeep, blocking};

/// A quiet topic's segment is ended after this long, so that it can expire.
const SEGMENT_AGE: Duration = Duration::from_secs(3_600);

/// A topic and what holds its messages back.
pub(crate) struct Holding {
    pub(crate) topic: Arc<Topic>,
    pub(crate) log: Arc<Log>,
    pub(crate) subscriptions: Vec<Arc<Cursor>>,
}

/// Every topic that has files, deleted or not.
pub(crate) fn holdings(names: &Names) -> Vec<Holding> {
    let (mut holdings, subscriptions) = (BTreeMap::new(), names.subscriptions(""));
    let unread = names.topics("").into_iter().map(|topic| (topic, None));
    for (topic, cursor) in unread.chain(subscriptions.iter().map(|it| (it.topic.clone(), it.embedded()))) {
        let Some(log) = topic.embedded().cloned() else { continue };
        let holding = holdings.entry(log.id).or_insert(Holding { topic, log, subscriptions: Vec::new() });
        holding.subscriptions.extend(cursor.cloned());
    }
    holdings.into_values().collect()
}

impl Store {
    pub(crate) async fn tidy(
        &self,
        holdings: Vec<Holding>,
        retention: Retention,
        caps: Vec<(String, u64)>,
        now: UnixMicros,
    ) -> Result<Upkeep, Error> {
        let disk = self.disk.clone();
        blocking(move || {
            let holdings: Vec<&Holding> = holdings.iter().collect();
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
}

/// Deletes the oldest read segments, over all topics, until the rest fit in `budget`.
fn keep_read_within(holdings: &[&Holding], budget: u64) -> Result<(), Error> {
    let mut read = Vec::new();
    for holding in holdings {
        let (mut segments, end) = (holding.log.segments(), holding.read_end());
        segments.pop();
        // Within a topic the order must hold even if the clock was set back.
        let mut begun = UnixMicros::MIN;
        for segment in segments.into_iter().take_while(|segment| segment.numbers.end <= end) {
            begun = begun.max(segment.begun);
            read.push((begun, segment.size, holding));
        }
    }
    read.sort_by_key(|(begun, ..)| *begun);
    let mut total: u64 = read.iter().map(|(_, size, _)| size).sum();
    for (_, size, holding) in read {
        if total > budget || holding.topic.settings.internal {
            holding.log.delete_oldest()?;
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
        let (log, settings) = (&self.log, &self.topic.settings);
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
        let log = &self.log;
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
