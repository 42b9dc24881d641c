//! Leasing shares of limits. The arithmetic is the quota engine's; this stores it and asks around.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use weirgate_quota::{
    Charge, Grant, Holding, Instant, Ledgers, LimitId, Limits, Moment, Other, Pool, Urgency, Verdict, Want,
};
use weirgate_registry::{Lease, UnixMicros};

use super::Cluster;
use super::bus::Question;
use super::subjects::Key;
use crate::device::LiveDevice;
use crate::project::Project;
use crate::routes::LiveRegistry;
use crate::{Gateway, Refusal};

/// Subjects that wait for a round. One that finds no room asks again.
const MAX_WANTED: usize = 100_000;
const PER_ROUND: usize = 500;
const ROUND_TIME: Duration = Duration::from_secs(4);
const AFTER_FAILURE: Duration = Duration::from_millis(250);
/// How long a call waits for a share.
const CALL_PATIENCE: Duration = Duration::from_secs(2);
/// A lease is written again after this long, which deletes it if its subject has been forgotten.
const REPORT_AFTER: UnixMicros = HOUR;
/// One on an hour or day limit is written sooner, since a crash would keep all of it spent for that long.
const REPORT_LONG_AFTER: UnixMicros = HOUR / 12;
const HOUR: UnixMicros = 3_600_000_000;

#[derive(Default)]
pub(super) struct Leases {
    wanted: Mutex<HashMap<Key, Vec<Want>>>,
    has_wants: Notify,
    round_ended: Notify,
    /// Held from reading the leases until the new shares are in force.
    settling: tokio::sync::Mutex<()>,
}

/// Whose ledgers a request is charged to.
#[derive(Clone, Copy)]
pub(crate) struct Payer<'a> {
    pub(crate) project: &'a Project,
    pub(crate) registry: Option<&'a LiveRegistry>,
    pub(crate) device: Option<&'a LiveDevice>,
}

/// What one node's lease on a subject holds.
#[derive(Serialize, Deserialize)]
pub(super) struct Holdings(pub(super) Key, pub(super) Vec<(LimitId, Holding)>);

/// What to do about one subject. With neither, its lease is only brought up to date.
#[derive(Default)]
struct Moves {
    wants: Vec<Want>,
    /// `None` stands for all of its limits.
    give_way: Vec<(Option<LimitId>, Urgency)>,
}

impl Holdings {
    pub(super) fn into_lease(self) -> Lease {
        let windows = self.1.iter().filter_map(|(_, holding)| holding.window);
        // A device counts as active on HTTP for five minutes.
        let lasts = windows.map(|window| window.length()).max().unwrap_or(Duration::from_secs(300));
        let holdings = if self.1.is_empty() { None } else { serde_json::to_string(&self).ok() };
        Lease {
            subject: self.0.digest(),
            holdings: holdings.unwrap_or_default(),
            lasts: lasts.as_micros() as i64,
        }
    }
}

impl<'a> Payer<'a> {
    pub(crate) fn device(device: &'a LiveDevice) -> Self {
        Self { project: &device.registry.project, registry: Some(&device.registry), device: Some(device) }
    }

    fn key(self, pool: &Pool) -> Option<Key> {
        Some(match pool {
            Pool::Device => Key::Device(self.device?.num_id),
            Pool::Registry => Key::Registry(self.registry?.name.clone()),
            Pool::Location => Key::Location(self.project.id.clone(), self.registry?.location.clone()),
            Pool::Project(subject) => Key::Project(self.project.id.clone(), subject.clone()),
        })
    }
}

impl Cluster {
    /// Has the next round lease these.
    pub(crate) fn want(&self, payer: Payer<'_>, wants: impl IntoIterator<Item = Want>) {
        for (key, want) in wants.into_iter().filter_map(|want| Some((payer.key(&want.pool)?, want))) {
            let mut wanted = self.leases.wanted.lock();
            if wanted.len() < MAX_WANTED {
                let wants = wanted.entry(key).or_default();
                let earlier =
                    wants.extract_if(.., |other| other.id == want.id).next().unwrap_or(want.clone());
                wants.push(Want {
                    cost: want.cost.max(earlier.cost),
                    urgency: want.urgency.max(earlier.urgency),
                    ..want
                });
                self.leases.has_wants.notify_one();
            }
        }
    }
}

impl Gateway {
    /// What to say when a share has not come. An engine that is away is the likeliest cause.
    pub(crate) fn unleased(&self) -> Refusal {
        let cause =
            self.cluster.as_ref().and_then(|cluster| cluster.standing.suspicion(self.clock.now().instant));
        Refusal::Unavailable(
            cause.unwrap_or("this node is waiting for its share of a quota from the rest of the cluster"),
        )
    }

    /// `None`, with nothing charged, if this node must lease a share first. It has then asked for it.
    pub(crate) fn admit(
        &self,
        payer: Payer<'_>,
        limits: &Limits,
        charge: &Charge<'_>,
        ledgers: Ledgers<'_>,
        now: Instant,
    ) -> Option<Verdict> {
        let Some(cluster) = &self.cluster else { return Some(limits.admit(charge, ledgers, now)) };
        let mut wants = Vec::new();
        let verdict =
            cluster.standing.may_spend(now).then(|| limits.admit_shared(charge, ledgers, now, &mut wants));
        cluster.want(payer, wants);
        verdict?
    }

    /// Repeats `attempt` while it gives `None` for lack of a share.
    pub(crate) async fn when_leased<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> Result<T, Refusal> {
        let Some(Cluster { leases, standing, .. }) = &self.cluster else {
            return attempt().ok_or_else(|| self.unleased());
        };
        let start = self.clock.now().instant;
        loop {
            let round_ended = pin!(leases.round_ended.notified());
            if let Some(outcome) = attempt() {
                return Ok(outcome);
            }
            let now = self.clock.now().instant;
            if now > start + CALL_PATIENCE || standing.member().is_none() {
                return Err(self.unleased());
            }
            let _ = Box::pin(tokio::time::timeout(AFTER_FAILURE / 2, round_ended)).await;
        }
    }

    pub(super) async fn keep_leasing(&self, cluster @ Cluster { leases, .. }: &Cluster) {
        loop {
            // A project's own limits hold up many devices, so they go first.
            let mut round: Vec<_> = {
                let wanted = &mut *leases.wanted.lock();
                let is_common = |key: &Key| !matches!(key, Key::Device(_));
                let mut round: Vec<_> =
                    wanted.extract_if(|key, _| is_common(key)).take(PER_ROUND / 2).collect();
                round.extend(wanted.extract_if(|_, _| true).take(PER_ROUND - round.len()));
                round
            };
            if round.is_empty() {
                leases.has_wants.notified().await;
                continue;
            }
            let mut outcome = Ok(());
            for is_first in [true, false] {
                let moves = round.into_iter().map(|(key, wants)| (key, Moves { wants, ..Moves::default() }));
                round = match self.settle(cluster, moves.collect(), is_first).await {
                    Ok(short) if !short.is_empty() => short,
                    done => {
                        outcome = done.map(drop);
                        break;
                    }
                };
                let asked = |(key, wants): &(Key, Vec<Want>)| {
                    (key.clone(), wants.iter().map(|want| (want.id, want.urgency)).collect())
                };
                let question = Question::GiveWay(round.iter().map(asked).collect());
                cluster.bus.ask_all::<bool>(&question, self.clock.now().instant).await;
            }
            leases.round_ended.notify_waiters();
            if outcome.is_err() {
                tokio::time::sleep(AFTER_FAILURE).await;
            }
        }
    }

    pub(super) async fn give_way(
        &self,
        cluster: &Cluster,
        asked: Vec<(Key, Vec<(LimitId, Urgency)>)>,
    ) -> Result<(), Refusal> {
        let moves = |(key, limits): (Key, Vec<(LimitId, Urgency)>)| {
            let give_way = limits.into_iter().map(|(id, urgency)| (Some(id), urgency)).collect();
            (key, Moves { give_way, ..Moves::default() })
        };
        self.settle(cluster, asked.into_iter().map(moves).collect(), false).await.map(drop)
    }

    /// Projects' own, and those of hour and day limits. What else is unspent is soon out of its window.
    pub(super) async fn give_back_shares(&self, cluster: &Cluster) -> Result<(), Refusal> {
        let key = |project: &std::sync::Arc<Project>| {
            Key::Project(project.id.clone(), weirgate_quota::Subject::Tenant)
        };
        let all = || Moves { give_way: vec![(None, Urgency::Now)], ..Moves::default() };
        let start = self.clock.now().unix;
        self.settle(cluster, self.directory.projects().iter().map(|it| (key(it), all())).collect(), false)
            .await?;
        self.rewrite_leases(cluster, start, HOUR, all).await
    }

    pub(super) async fn report_old_leases(&self, cluster: &Cluster) -> Result<(), Refusal> {
        let now = self.clock.now().unix;
        self.rewrite_leases(cluster, now - REPORT_LONG_AFTER, HOUR, Moves::default).await?;
        self.rewrite_leases(cluster, now - REPORT_AFTER, 0, Moves::default).await
    }

    /// Makes `moves` on each lease that was written before `time`, and `lasts` at least so long.
    async fn rewrite_leases(
        &self,
        cluster: &Cluster,
        time: UnixMicros,
        lasts: i64,
        moves: impl Fn() -> Moves,
    ) -> Result<(), Refusal> {
        let Some(member) = cluster.standing.member() else { return Ok(()) };
        loop {
            let old = self.store.old_leases(member, time, lasts, PER_ROUND as u64).await?;
            let keys = old.iter().filter_map(|text| serde_json::from_str(text).ok());
            let moves: Vec<_> = keys.map(|Holdings(key, _)| (key, moves())).collect();
            if moves.is_empty() || cluster.standing.member() != Some(member) {
                return Ok(());
            }
            self.settle(cluster, moves, false).await?;
        }
    }

    /// What this node has spent stays counted under the id that it had.
    pub(super) async fn forget_shares(&self, cluster: &Cluster) {
        let _alone = cluster.leases.settling.lock().await;
        for device in self.directory.loaded_devices() {
            let state = &mut *device.state.lock();
            (state.ledger, state.last_counted) = Default::default();
        }
        self.directory.registries_under("").iter().for_each(|it| *it.ledger.lock() = Default::default());
        for project in self.directory.projects() {
            let state = &mut *project.state.lock();
            state.ledger = Default::default();
            state
                .locations
                .iter_mut()
                .for_each(|it| (it.connection_share, it.http_devices) = Default::default());
        }
    }

    /// Makes the moves in one transaction. With `may_ask_again`, it gives the wants for which the
    /// other nodes should give way.
    async fn settle(
        &self,
        cluster: &Cluster,
        moves: Vec<(Key, Moves)>,
        may_ask_again: bool,
    ) -> Result<Vec<(Key, Vec<Want>)>, Refusal> {
        let _alone = cluster.leases.settling.lock().await;
        let member = cluster.standing.member().ok_or_else(|| self.unleased())?;
        let store = async {
            let (mut book, mut stored) = (self.store.open_leases().await?, HashMap::<_, Vec<_>>::new());
            let subjects: Vec<_> = moves.iter().map(|(key, _)| key.digest()).collect();
            for (lease, _, ended) in
                book.read(&subjects).await?.into_iter().filter(|(_, node, _)| *node != member)
            {
                let Holdings(key, holdings) =
                    serde_json::from_str(&lease.holdings).map_err(Refusal::internal)?;
                stored.entry(key).or_default().extend(holdings.into_iter().map(|(id, it)| (id, it, ended)));
            }
            let now = self.clock.now();
            let moment = Moment { instant: now.instant, wall: now.unix };
            let work_out = |(key, moves): &(Key, Moves)| {
                self.work_out(key, moves, stored.get(key).map_or(&[], Vec::as_slice), moment)
            };
            let (leases, grants): (Vec<_>, Vec<_>) = moves.iter().map(work_out).unzip();
            book.close(member, &leases, now.unix).await?;
            Ok::<_, Refusal>(grants)
        };
        let grants = tokio::time::timeout(ROUND_TIME, store).await.map_err(|_| self.unleased())??;

        let mut short = Vec::new();
        for ((key, Moves { mut wants, .. }), mut grants) in moves.into_iter().zip(grants) {
            wants.retain(|want| may_ask_again && grants.get(&want.id).is_some_and(|grant| grant.is_short));
            self.with_stakes(&key, &[], self.clock.now().instant, |stakes| {
                for (id, mut stake) in stakes {
                    let asks_again = wants.iter().any(|want| want.id == id);
                    grants.remove(&id).into_iter().for_each(|grant| stake.accept(grant, asks_again));
                }
            });
            short.extend((!wants.is_empty()).then_some((key, wants)));
        }
        Ok(short)
    }

    fn work_out(
        &self,
        key: &Key,
        moves: &Moves,
        stored: &[(LimitId, Holding, Option<UnixMicros>)],
        now: Moment,
    ) -> (Lease, HashMap<LimitId, Grant>) {
        let (mut holdings, mut grants) = (Vec::new(), HashMap::new());
        self.with_stakes(key, &moves.wants, now.instant, |stakes| {
            for (id, mut stake) in stakes {
                let theirs = stored.iter().filter(|(other, ..)| *other == id);
                let others: Vec<_> =
                    theirs.map(|(_, holding, ended)| Other { holding, ended: *ended }).collect();
                stake.trim();
                for (_, urgency) in moves.give_way.iter().filter(|(asked, _)| asked.is_none_or(|it| it == id))
                {
                    stake.give_way(*urgency, &others, now);
                }
                let grant =
                    moves.wants.iter().find(|want| want.id == id).map(|want| stake.ask(want, &others, now));
                holdings.extend(stake.holding(grant.as_ref(), now).map(|holding| (id, holding)));
                grants.extend(grant.map(|grant| (id, grant)));
            }
        });
        (Holdings(key.clone(), holdings).into_lease(), grants)
    }
}
