//! Everything that is done behind the way of a message.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio_util::sync::CancellationToken;
use weirgate_quota::{Instant, LimitId, Subject};
use weirgate_registry::{LongUsage, UsageKey};

use crate::device::LiveDevice;
use crate::project::as_limit;
use crate::tally::key;
use crate::usage::UnwrittenUsage;
use crate::{Gateway, Refusal, pulse};

/// How long a device's `last…Time` fields and usage may wait before they are written.
pub(crate) const WRITE_BEHIND: Duration = Duration::from_secs(60);
/// One sweep writes at most this many devices, so a larger fleet's writes wait longer, not pile up.
const DEVICES_PER_SWEEP: usize = 5_000;
/// A reader waits for this many tallies to be written. With more, it sees them a minute late.
const TALLIES_PER_READ: usize = 100;

#[derive(Default)]
pub(crate) struct Writers {
    /// Held while statuses and usage are merged into the registry. It holds when names last were.
    pub(crate) usage: Mutex<Instant>,
    pub(crate) unwritten_usage: UnwrittenUsage,
    /// Whether that merge is too large for a reader to wait for.
    is_merging_many: watch::Sender<bool>,
    /// Held while hour and day usage is saved. It holds when that last was.
    long_usage: Mutex<Instant>,
}

impl Writers {
    /// While this is held, no usage is on its way from memory to the registry. `None` if that
    /// would mean waiting for a large merge.
    pub(crate) async fn settled(&self) -> Option<MutexGuard<'_, Instant>> {
        let mut is_merging_many = self.is_merging_many.subscribe();
        tokio::select! {
            biased;
            settled = self.usage.lock() => Some(settled),
            _ = is_merging_many.wait_for(|&many| many) => None,
        }
    }

    pub(crate) fn note_merge_of(&self, tallies: usize) {
        self.is_merging_many.send_replace(tallies > TALLIES_PER_READ);
    }
}

impl Gateway {
    /// Runs until `stop`. Each job has its own pace, so that a slow one delays no other.
    pub async fn keep_up(self: &Arc<Self>, stop: &CancellationToken) {
        let seconds = Duration::from_secs;
        tokio::join!(
            OptionFuture::from(
                self.cluster.as_ref().map(|cluster| Box::pin(self.keep_in_touch(cluster, stop)))
            ),
            self.repeat(pulse::BEAT, stop, || async { self.pulse.beat(self.clock.now().instant) }),
            self.repeat(seconds(1), stop, || async { self.pruning.note_wall_clock(self.clock.now().unix) }),
            self.repeat(seconds(1), stop, || self.tidy_topics()),
            self.repeat(seconds(1), stop, || self.copy_states()),
            self.repeat(seconds(1), stop, || async {
                self.topics.save_subscriptions().await.map_err(Refusal::from)
            }),
            self.repeat(seconds(1), stop, || self.write_activity()),
            self.repeat(seconds(2), stop, || self.write_long_usage()),
            self.repeat(seconds(5), stop, || self.sweep()),
            self.repeat(seconds(60), stop, || self.prune()),
        );
    }

    /// Writes all that is still in memory and closes the files. Call it after the doors have closed.
    pub async fn close(&self) -> Result<(), Refusal> {
        let topics = self.topics.close().await;
        let outcomes = [
            topics.map_err(Refusal::from),
            self.copy_states().await,
            self.write_long_usage().await,
            self.write_behind(self.directory.loaded_devices(), true).await,
            self.write_activity().await,
            self.save_running_time().await,
            self.topics.save_subscriptions().await.map_err(Refusal::from),
            OptionFuture::from(self.cluster.as_ref().map(|cluster| self.leave(cluster)))
                .await
                .unwrap_or(Ok(())),
        ];
        self.store.close().await;
        if let Some(storage) = &self.storage {
            self.close_storage(storage).await?;
        }
        outcomes.into_iter().collect()
    }

    pub(crate) async fn repeat<Job: Future>(
        &self,
        every: Duration,
        stop: &CancellationToken,
        job: impl Fn() -> Job,
    ) {
        // A connection to a database that has lost power may never say so.
        let patience = if self.cluster.is_some() { Duration::from_secs(60) } else { Duration::MAX };
        loop {
            // A failure was logged where it happened, and the next round tries again.
            let _ = tokio::time::timeout(patience, job()).await;
            if stop
                .run_until_cancelled(self.clock.sleep_until(self.clock.now().instant + every))
                .await
                .is_none()
            {
                return;
            }
        }
    }

    /// Applies retention, and finds out whether devices must be held back for lack of room.
    pub async fn tidy_topics(&self) -> Result<(), Refusal> {
        let projects = self.directory.projects();
        let prefix = |id: &str| format!("projects/{id}/");
        let caps = projects
            .iter()
            .filter_map(|it| Some((prefix(&it.id), it.policy.load().settings.stored_bytes_limit?)));
        let upkeep = self.topics.tidy(self.options.retention, caps.collect()).await?;
        for project in &projects {
            let is_over = upkeep.over_cap.contains(&prefix(&project.id));
            if !project.is_over_storage_cap.swap(is_over, Relaxed) && is_over {
                tracing::warn!(
                    project = project.id,
                    "the project has reached its cap on stored bytes; its devices wait"
                );
            }
        }
        self.counters.expired_messages.fetch_add(upkeep.expired, Relaxed);
        self.counters.disk_is_full.store(upkeep.disk_is_full, Relaxed);
        let before = self.disk.swap(Arc::new(upkeep.clone()));
        let (largest_backlog, backlog_bytes) = upkeep.largest_backlog.unwrap_or_default();
        let free_bytes = upkeep.space.free;
        match (upkeep.disk_is_full, upkeep.disk_is_low) {
            same if same == (before.disk_is_full, before.disk_is_low) => {}
            (true, _) => tracing::error!(
                free_bytes,
                largest_backlog,
                backlog_bytes,
                "the disk is full; devices are not acknowledged"
            ),
            (_, true) => {
                tracing::warn!(free_bytes, largest_backlog, backlog_bytes, "the disk is running short")
            }
            _ => tracing::info!(free_bytes, "the disk has room again"),
        }
        Ok(())
    }

    /// Writes what is due, and frees the devices and usage that nothing needs any more.
    pub async fn sweep(&self) -> Result<(), Refusal> {
        let (now, mut due) = (self.clock.now().instant, Vec::new());
        self.directory.devices.retain(|_, device| {
            let mut state = device.state.lock();
            let has_usage = state.ledger.prune(now) || state.last_counted.is_active(now);
            due.extend(state.write_at.filter(|&at| at <= now).map(|at| (at, device.clone())));
            // Under the map's lock nobody can take a new reference, so a count of one is final.
            let stays = has_usage || state.write_at.is_some() || Arc::strong_count(device) > 1;
            if !stays {
                self.directory.device_names.remove(&device.num_id);
            }
            stays
        });
        for project in self.directory.projects() {
            project.state.lock().ledger.prune(now);
        }
        due.sort_unstable_by_key(|(at, _)| *at);
        let with_names = now >= *self.writers.usage.lock().await + WRITE_BEHIND;
        self.write_behind(
            due.into_iter().take(DEVICES_PER_SWEEP).map(|(_, device)| device).collect(),
            with_names,
        )
        .await
    }

    /// Brings the stored usage that `among` would rank up to date, if that is quick.
    pub(crate) async fn catch_up_ranking(&self, among: &UsageKey) {
        let (Some(project), Some(_merging)) =
            (self.directory.project(&among.project), self.writers.settled().await)
        else {
            return;
        };
        // While the registry takes no writes, what it holds is ranked, and the rest stays in memory.
        if self.write_usage().await.is_err() {
            return;
        }
        let mut fresh = project.state.lock().tallies.take_few(among, TALLIES_PER_READ, self.clock.now());
        if among.kind == "device" && self.directory.devices.len() <= TALLIES_PER_READ {
            let devices = self.directory.loaded_devices();
            fresh.extend(devices.iter().filter_map(|device| device.take_usage(&mut device.state.lock())));
        }
        let _ = self.merge_usage(fresh).await;
    }

    /// Writes the status and usage of `devices`, and the usage of every project.
    async fn write_behind(&self, devices: Vec<Arc<LiveDevice>>, with_names: bool) -> Result<(), Refusal> {
        let (mut names_written, now) = (self.writers.usage.lock().await, self.clock.now());
        // Nothing more is taken while an earlier write is still owed, which bounds what can be owed.
        self.write_usage().await?;
        self.session_numbers.save(&self.store).await?;
        let (mut statuses, mut usage) = (Vec::new(), Vec::new());
        for device in &devices {
            let mut state = device.state.lock();
            if state.write_at.take().is_some() {
                statuses.push((device.num_id, state.status.clone()));
                usage.extend(device.take_usage(&mut state));
            }
        }
        for project in self.directory.projects() {
            usage.append(&mut project.state.lock().tallies.take(&project.id, with_names, now));
        }
        if with_names {
            *names_written = now.instant;
        }
        self.writers.note_merge_of(statuses.len().max(usage.len()));
        self.writers.unwritten_usage.add(usage);
        for chunk in statuses.chunks(1_000) {
            if let Err(error) = self.store.put_statuses(chunk).await {
                devices.iter().for_each(|device| _ = device.state.lock().touch(now));
                return Err(error.into());
            }
        }
        self.write_usage().await
    }

    /// Saves what hour and day limits have counted since the last call. In a cluster, leases hold that.
    pub async fn write_long_usage(&self) -> Result<(), Refusal> {
        if self.cluster.is_some() {
            return Ok(());
        }
        let (mut written, now) = (self.writers.long_usage.lock().await, self.clock.now());
        let mut rows = Vec::new();
        for project in self
            .directory
            .projects()
            .iter()
            .filter(|project| !project.policy.load().settings.limits.is_empty())
        {
            // A request reads the clock a moment before it is charged.
            let since = *written - Duration::from_secs(1);
            project.state.lock().ledger.long_usage(since, |subject, id, amounts| {
                let LimitId::Custom(limit_number) = id else { return };
                let (kind, name) = match &subject {
                    Subject::Tenant => ("tenant", ""),
                    Subject::Agent(name) => ("agent", &**name),
                    Subject::UnnamedUserOf(name) => ("unnamed_user", &**name),
                    Subject::User(name) => ("user", &**name),
                    Subject::UserOfAgent(name) => ("user_of_agent", &**name),
                };
                let amounts = amounts.into_iter().map(|(time, amount)| (now.unix_of(time), amount)).collect();
                rows.push(LongUsage { key: key(&project.id, kind, name), limit_number, amounts });
            });
        }
        if !rows.is_empty() {
            self.store.put_long_usage(&rows, now.unix).await?;
        }
        *written = now.instant;
        Ok(())
    }

    pub(crate) async fn restore_long_usage(&self) -> Result<(), Refusal> {
        let now = self.clock.now();
        for LongUsage { key, limit_number, amounts } in self.store.long_usage().await? {
            let Some(project) = self.directory.project(&key.project) else { continue };
            let policy = project.policy.load();
            let Some(limit) = policy.settings.limits.iter().find(|limit| limit.number == limit_number) else {
                continue;
            };
            let subject = match key.kind.as_str() {
                "agent" => Subject::Agent(key.name.into()),
                "unnamed_user" => Subject::UnnamedUserOf(key.name.into()),
                "user" => Subject::User(key.name.into()),
                "user_of_agent" => Subject::UserOfAgent(key.name.into()),
                _ => Subject::Tenant,
            };
            let history: Vec<_> = amounts
                .into_iter()
                .map(|(time, amount)| (now.instant_of(time.min(now.unix)), amount))
                .collect();
            project.state.lock().ledger.restore(subject, &as_limit(limit), &history);
        }
        Ok(())
    }
}
