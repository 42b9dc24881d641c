//! Deleting what is old or read, and noticing that the disk runs short.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Store;
use super::cursor::Cursor;
use super::log::Log;
use super::manifest::Change;
use super::spare::reserve_spare;
use crate::catalogue::Names;
use crate::upkeep::report_expired;
use crate::{Error, Retention, RunningMicros, Space, Topic, Upkeep, blocking};

/// A topic and what holds its messages back.
pub(crate) struct Holding {
    pub(crate) topic: Arc<Topic>,
    pub(crate) log: Arc<Log>,
    pub(crate) subscriptions: Vec<Arc<Cursor>>,
}

/// The segments of a log whose messages all have numbers below `below`.
pub(super) struct Trim {
    pub(super) log: Arc<Log>,
    pub(super) below: u64,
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
    /// A disk that takes no writes is reported by whoever needs it. Here the next round tries again.
    pub(crate) async fn tidy(
        &self,
        holdings: Vec<Holding>,
        retention: Retention,
        caps: Vec<(String, u64)>,
    ) -> Result<Upkeep, Error> {
        let _ = self.committer.with_writer(|writer| writer.keep_up()).await;
        let mut upkeep = Upkeep::default();
        let now = self.running.now();
        for holding in &holdings {
            upkeep.expired += holding.expire_unread(retention.unread, now);
        }
        upkeep.expired += self.delete_old(&holdings, retention.unread, now).await;
        let _ = self.trim(read_beyond(&holdings, retention.read_bytes)).await;

        for (prefix, cap) in caps {
            let capped = || holdings.iter().filter(|it| it.topic.settings.name.starts_with(&prefix));
            let is_over = || capped().map(|holding| holding.topic.stored_bytes()).sum::<u64>() >= cap;
            if is_over() {
                let _ = self.trim(capped().map(Holding::all_read).collect()).await;
            }
            if is_over() {
                upkeep.over_cap.push(prefix);
            }
        }

        upkeep.space = self.space().await?;
        let reserve = retention.reserve_bytes.min(upkeep.space.total / 10);
        if upkeep.space.free < 2 * reserve {
            let _ = self.trim(holdings.iter().map(Holding::all_read).collect()).await;
            upkeep.space = self.space().await?;
        }
        upkeep.disk_is_full = upkeep.space.free < reserve;
        upkeep.disk_is_low = upkeep.space.free < 4 * reserve;
        if upkeep.disk_is_low {
            let backlogs =
                holdings.iter().filter(|it| !it.topic.settings.internal).flat_map(Holding::backlogs);
            upkeep.largest_backlog = backlogs.filter(|(_, bytes)| *bytes > 0).max_by_key(|(_, bytes)| *bytes);
        }
        if !upkeep.disk_is_full {
            let disk = self.disk.clone();
            blocking(move || {
                reserve_spare(&*disk);
                Ok(())
            })
            .await?;
        }
        Ok(upkeep)
    }

    /// The manifest lets the segments go first, so that no start finds one missing.
    pub(super) async fn trim(&self, mut trims: Vec<Trim>) -> Result<(), Error> {
        trims.retain(|trim| trim.log.has_segment_below(trim.below));
        if trims.is_empty() {
            return Ok(());
        }
        let change = |trim: &Trim| Change::RemoveSegments { topic: trim.log.id, below: trim.below };
        self.committer.commit(trims.iter().map(change).collect()).await?;
        blocking(move || {
            trims.iter().for_each(|trim| trim.log.delete_below(trim.below));
            Ok(())
        })
        .await
    }

    /// Deletes the segments that are past every retention, and says how many unread messages they held.
    async fn delete_old(&self, holdings: &[Holding], default: Duration, now: RunningMicros) -> u64 {
        let mut trims = Vec::new();
        let mut unread = Vec::new();
        for holding in holdings.iter().filter(|holding| !holding.topic.settings.internal) {
            let trim = holding.too_old(default, now);
            if holding.subscriptions.is_empty() && holding.log.has_segment_below(trim.below) {
                let segments = holding.log.segments();
                let old = segments.iter().filter(|segment| segment.numbers.end <= trim.below);
                unread.push((&holding.topic.settings.name, old.map(|segment| segment.count()).sum()));
            }
            trims.push(trim);
        }
        match self.trim(trims).await {
            Ok(()) => unread.into_iter().map(|(name, count)| report_expired(name, count)).sum(),
            Err(_) => 0,
        }
    }

    async fn space(&self) -> Result<Space, Error> {
        let disk = self.disk.clone();
        blocking(move || Ok(disk.space()?)).await
    }
}

/// The oldest read segments, over all topics, that do not fit in `budget`. Each topic keeps its last.
fn read_beyond(holdings: &[Holding], budget: u64) -> Vec<Trim> {
    let mut read = Vec::new();
    for holding in holdings {
        let read_end = holding.read_end();
        let mut segments = holding.log.segments();
        segments.pop();
        segments.retain(|segment| segment.numbers.end <= read_end);
        read.extend(segments.into_iter().map(|segment| (segment, holding)));
    }
    let mut total: u64 = read.iter().map(|(segment, _)| segment.size).sum();
    if total > budget {
        read.sort_by_key(|(segment, _)| segment.begun);
    }
    let mut trims = Vec::new();
    for (segment, holding) in read {
        if total > budget || holding.topic.settings.internal {
            trims.push(Trim { log: holding.log.clone(), below: segment.numbers.end });
            total -= segment.size;
        }
    }
    trims
}

impl Holding {
    /// Every message below this number has been read. With no subscription, none has.
    fn read_end(&self) -> u64 {
        self.subscriptions.iter().map(|subscription| subscription.oldest()).min().unwrap_or(0)
    }

    /// Drops from each subscription what is past its retention, and says how many messages that were.
    fn expire_unread(&self, default: Duration, now: RunningMicros) -> u64 {
        if self.topic.settings.internal {
            return 0;
        }
        let mut expired = 0;
        for subscription in &self.subscriptions {
            let settings = subscription.settings();
            let retention = self.topic.settings.retention_for(settings.retention, default);
            let end = self.log.end_before(ago(now, retention));
            if end > subscription.oldest() {
                expired += report_expired(&settings.name, subscription.expire(end));
            }
        }
        expired
    }

    fn too_old(&self, default: Duration, now: RunningMicros) -> Trim {
        let own = self.topic.settings.retention.unwrap_or(default);
        let asked = self.subscriptions.iter().filter_map(|subscription| subscription.settings().retention);
        let mut below = self.log.end_before(ago(now, asked.fold(own, Duration::max)));
        if !self.subscriptions.is_empty() {
            below = below.min(self.read_end());
        }
        self.trim_below(below)
    }

    fn all_read(&self) -> Trim {
        self.trim_below(self.read_end())
    }

    /// A segment that is partly below `below` is ended, so that it can go once the rest of it is.
    fn trim_below(&self, below: u64) -> Trim {
        self.log.end_segment_below(below);
        Trim { log: self.log.clone(), below }
    }

    fn backlogs(&self) -> Vec<(String, u64)> {
        if self.subscriptions.is_empty() {
            return vec![(self.topic.settings.name.clone(), self.topic.stored_bytes())];
        }
        self.subscriptions.iter().map(|it| (it.settings().name.clone(), it.backlog().bytes)).collect()
    }
}

fn ago(now: RunningMicros, age: Duration) -> RunningMicros {
    now.saturating_sub(age.as_micros().try_into().unwrap_or(u64::MAX))
}
