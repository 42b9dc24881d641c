//! Keeping what is in memory true to what other nodes have written.
//!
//! A writer tells the others to catch up, and waits for them, so a client reads its own writes on any
//! node. Each node also looks twice a second, so a notice that was lost only delays.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use weirgate_registry::{Change, Lock};

use super::Cluster;
use super::bus::Question;
use crate::device::LiveDevice;
use crate::session::Mail;
use crate::{Gateway, Refusal};

pub(super) struct Changes {
    /// The number of the last change that has been taken in. It is set under `changing`.
    seen: AtomicU64,
    /// So that this node's writers queue here, and hold no connection while they wait.
    writing: tokio::sync::Mutex<()>,
}

impl Changes {
    pub(super) fn after(seen: u64) -> Self {
        Self { seen: seen.into(), writing: Default::default() }
    }
}

impl Gateway {
    /// Runs `work` while no node changes anything else, on top of all that any has changed.
    pub(crate) async fn exclusively<T>(
        &self,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let Some(cluster @ Cluster { changes, bus, .. }) = &self.cluster else {
            let alone = self.changing.write().await;
            let outcome = work.await?;
            drop(alone);
            self.note_revision().await;
            return Ok(outcome);
        };
        let outcome = Box::pin(self.patiently(async {
            let _turn = changes.writing.lock().await;
            let lock = self.store.lock(Lock::Changes).await?;
            let alone = self.changing.write().await;
            while self.take_in_changes(cluster).await? {}
            let outcome = work.await;
            drop(alone);
            lock.release().await;
            outcome
        }))
        .await?;
        bus.ask_all::<bool>(&Question::CatchUp, self.clock.now().instant).await;
        Ok(outcome)
    }

    pub(super) async fn catch_up(&self, cluster: &Cluster) -> Result<(), Refusal> {
        self.patiently(async {
            while self.store.last_change().await? > cluster.changes.seen.load(Relaxed) {
                let _alone = self.changing.write().await;
                self.take_in_changes(cluster).await?;
            }
            Ok(())
        })
        .await
    }

    /// Takes in one page, and says whether there was any. Each change is read afresh, so taking one in
    /// twice does no harm.
    async fn take_in_changes(&self, Cluster { changes, .. }: &Cluster) -> Result<bool, Refusal> {
        let (mut changed, last) = self.store.changes_after(changes.seen.load(Relaxed)).await?;
        if changed.contains(&Change::Everything) {
            changed = self.everything().await?;
        }
        let mut registries = Vec::new();
        for change in &changed {
            match change {
                Change::Documents => {
                    self.topics.reload().await?;
                    self.subscriptions_changed.notify_one();
                }
                Change::Tokens => self.operators.replace(self.store.tokens().await?),
                Change::Project(id) => self.load_projects(Some(id)).await?,
                Change::Registry(number) => registries.push(*number),
                Change::Everything | Change::Device(_) | Change::Config(_) => {}
            }
        }
        self.reload_registries(&registries).await?;
        for change in &changed {
            let (Change::Device(num_id) | Change::Config(num_id)) = *change else { continue };
            match self.directory.loaded_by_number(num_id) {
                Some(device) if *change == Change::Device(num_id) => self.reload_device(&device).await?,
                Some(device) => self.resend_config(&device).await?,
                None => {}
            }
        }
        Ok(changes.seen.swap(last, Relaxed) != last)
    }

    async fn everything(&self) -> Result<BTreeSet<Change>, Refusal> {
        let mut changes = BTreeSet::from([Change::Documents, Change::Tokens]);
        changes.extend(self.store.projects(None).await?.into_iter().map(|(id, _)| Change::Project(id)));
        changes.extend(self.store.registries(None).await?.iter().map(|(it, _)| Change::Registry(it.number)));
        changes.extend(self.directory.registries_under("").iter().map(|it| Change::Registry(it.number)));
        // There may be too many devices to read in time, so each is loaded when it comes back.
        for device in self.directory.loaded_devices() {
            self.directory.forget_device(&device);
            device.close_sessions("this node has fallen behind its cluster");
        }
        Ok(changes)
    }

    async fn reload_registries(&self, numbers: &[u64]) -> Result<(), Refusal> {
        let mut stored = Vec::new();
        for &number in numbers {
            stored.extend(self.store.registries(Some(number)).await?);
        }
        // A name or a number may have passed to another registry, so those that are gone go first.
        let known: Vec<_> = (self.directory.registries.iter().filter(|live| numbers.contains(&live.number)))
            .map(|live| Arc::clone(&live))
            .collect();
        for live in &known {
            if !stored.iter().any(|(registry, _)| live.is(registry)) {
                self.directory.remove_registry(live);
            }
        }
        for (registry, devices) in stored {
            let Some(live) = known.iter().find(|live| live.is(&registry)) else {
                self.load_registry(registry, devices).await?;
                continue;
            };
            live.count_devices(devices as i64 - live.devices.load(Relaxed) as i64);
            if live.routes.load().settings != registry.settings {
                live.routes.store(self.resolve_routes(&registry.project, registry.settings).await?.into());
                self.recheck_devices(live);
            }
        }
        Ok(())
    }

    async fn reload_device(&self, live: &LiveDevice) -> Result<(), Refusal> {
        let stored = self.store.device_with_gateways(live.registry.number, &live.num_id.to_string()).await?;
        let is_same = |it: &weirgate_registry::Device| {
            it.id == live.id() && (it.settings.is_gateway == Some(true)) == live.is_gateway
        };
        match stored.filter(|(device, _)| is_same(device)) {
            Some((device, gateways)) => {
                live.change(|state| (state.profile, state.gateways) = ((&device.settings).into(), gateways));
            }
            None => {
                self.directory.forget_device(live);
                live.change(|state| state.deleted = true);
            }
        }
        Ok(())
    }

    async fn resend_config(&self, live: &LiveDevice) -> Result<(), Refusal> {
        if live.state.lock().links.is_empty() {
            return Ok(());
        }
        for config in self.store.configs(live.num_id, 1).await? {
            for link in &live.state.lock().links {
                link.mailbox.post(Mail::Config { device: live.num_id, config: config.clone() });
            }
        }
        Ok(())
    }
}
