//! Whether this node may serve, and noticing that another has died.
//!
//! A node spends its leases only while PostgreSQL or JetStream has answered it in the last
//! `LEASE_LASTS`. It is ended only once both have gone without a sign of it for longer than that. So
//! what it held is never spent twice.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use weirgate_quota::Instant;
use weirgate_registry::{Lock, Node, NodeId};

use super::Cluster;

use crate::{Gateway, Refusal};

const LEASE_LASTS: Duration = Duration::from_secs(4);
const DEAD_AFTER: Duration = Duration::from_secs(5);
/// Electing a stream's new leader takes up to 9 s.
const NOT_READY_WITHOUT_JETSTREAM: Duration = Duration::from_secs(10);
const GIVE_UP_WITHOUT_JETSTREAM: Duration = Duration::from_secs(20);
/// A node cannot tell whether it is missing a block, so it does not go on for ever.
const GIVE_UP_WITHOUT_POSTGRES: Duration = Duration::from_secs(300);
/// It gives up sooner if other nodes can make changes. When PostgreSQL comes back, all find it within this.
const GIVE_UP_ALONE: Duration = Duration::from_secs(6);
const NO_NATS: &str = "this node cannot reach NATS";
const NO_JETSTREAM: &str = "JetStream stores nothing";
const NO_POSTGRES: &str = "this node cannot reach PostgreSQL";

/// Each time is when something last worked, in nanoseconds.
#[derive(Default)]
pub(crate) struct Standing {
    /// Zero while it is not a member.
    member: AtomicU32,
    echo: AtomicU64,
    jetstream: AtomicU64,
    postgres: AtomicU64,
    is_first: AtomicBool,
    lacked_postgres: AtomicBool,
    roll: Mutex<Roll>,
}

#[derive(Default)]
struct Roll {
    /// The id that this node has given up, until PostgreSQL knows.
    resigned: Option<NodeId>,
    /// Since when other nodes have had PostgreSQL and this one has not.
    alone_since: Option<Instant>,
    /// Each other member's beats, and when there was last a sign of it.
    signs: HashMap<NodeId, (i64, Instant)>,
    /// Nodes that have ended, and whether their sessions have been.
    ended: HashMap<NodeId, bool>,
}

fn since(time: &AtomicU64, now: Instant) -> Duration {
    now.since(Instant::from_nanos(time.load(SeqCst)))
}

impl Standing {
    pub(crate) fn member(&self) -> Option<NodeId> {
        NodeId::new(self.member.load(SeqCst))
    }

    pub(super) fn is_first(&self) -> bool {
        self.is_first.load(SeqCst)
    }

    pub(super) fn may_spend(&self, now: Instant) -> bool {
        self.member().is_some() && since(&self.postgres, now).min(since(&self.jetstream, now)) < LEASE_LASTS
    }

    /// Why devices and clients should go to another node.
    pub(crate) fn trouble(&self, now: Instant) -> Option<&'static str> {
        let is_joining = self.member().is_none();
        self.out_of_touch(now)
            .or((since(&self.jetstream, now) > NOT_READY_WITHOUT_JETSTREAM).then_some(NO_JETSTREAM))
            .or(is_joining.then_some(if self.has_postgres(now) {
                "this node is joining its cluster"
            } else {
                NO_POSTGRES
            }))
    }

    /// What may be about to become [`trouble`](Self::trouble).
    pub(super) fn suspicion(&self, now: Instant) -> Option<&'static str> {
        let is_late = |time| since(time, now) > LEASE_LASTS / 3;
        self.trouble(now)
            .or(is_late(&self.postgres).then_some(NO_POSTGRES))
            .or(is_late(&self.echo).then_some(NO_NATS))
    }

    pub(crate) fn has_postgres(&self, now: Instant) -> bool {
        since(&self.postgres, now) < LEASE_LASTS
    }

    pub(super) fn note_echo(&self, now: Instant) {
        self.echo.store(now.as_nanos(), SeqCst);
    }

    fn out_of_touch(&self, now: Instant) -> Option<&'static str> {
        if since(&self.echo, now) > LEASE_LASTS {
            Some(NO_NATS)
        } else {
            (since(&self.jetstream, now) > GIVE_UP_WITHOUT_JETSTREAM).then_some(NO_JETSTREAM)
        }
    }
}

impl Gateway {
    pub(super) async fn probe_jetstream(&self, Cluster { standing, .. }: &Cluster) {
        let asked = self.clock.now().instant;
        if self.topics.probe().await.is_ok() {
            standing.jetstream.store(asked.as_nanos(), SeqCst);
        }
    }

    pub(super) fn check_touch(&self, cluster @ Cluster { standing, bus, .. }: &Cluster) {
        let now = self.clock.now().instant;
        let mut is_alone = false;
        bus.for_peers(now, |_, peer| is_alone |= peer.has_postgres && !standing.has_postgres(now));
        let alone_for = {
            let alone_since = &mut standing.roll.lock().alone_since;
            *alone_since = is_alone.then(|| alone_since.unwrap_or(now));
            now.since(alone_since.unwrap_or(now))
        };
        let lacks_postgres =
            alone_for > GIVE_UP_ALONE || since(&standing.postgres, now) > GIVE_UP_WITHOUT_POSTGRES;
        // It may be missing a revocation too, and NATS may be all that a consumer needs.
        if lacks_postgres {
            self.operators.suspend();
        }
        if let Some(why) = standing.out_of_touch(now).or(lacks_postgres.then_some(NO_POSTGRES)) {
            self.resign(cluster, why);
        }
        let (member, mut is_first) = (standing.member(), true);
        bus.for_peers(now, |_, peer| is_first &= peer.member.is_none() || peer.member > member);
        let is_first = is_first && member.is_some();
        if standing.is_first.swap(is_first, SeqCst) != is_first {
            self.subscriptions_changed.notify_one();
        }
    }

    /// Sends its devices to other nodes.
    fn resign(&self, Cluster { standing, .. }: &Cluster, why: &'static str) {
        let Some(member) = NodeId::new(standing.member.swap(0, SeqCst)) else { return };
        standing.roll.lock().resigned = Some(member);
        tracing::error!(node = member, why, "this node has left its cluster until that passes");
        self.directory.loaded_devices().iter().for_each(|device| device.close_sessions(why));
    }

    pub(super) async fn renew_membership(&self, cluster @ Cluster { standing, .. }: &Cluster) {
        let asked = self.clock.now().instant;
        let renewed = async {
            let Some(member) = standing.member() else { return self.become_member(cluster, asked).await };
            let nodes = self.store.beat(member).await?;
            if !nodes.iter().any(|node| node.id == member && node.ended.is_none()) {
                self.resign(cluster, "the other nodes took this one for dead");
                return Ok(());
            }
            standing.postgres.store(asked.as_nanos(), SeqCst);
            for Node { id, beats, .. } in self.find_the_dead(cluster, member, &nodes) {
                tracing::warn!(node = id, "a node has gone silent; its devices may connect elsewhere");
                self.store.end_node(id, Some(beats), self.clock.now().unix).await?;
            }
            Ok(())
        };
        let works = matches!(tokio::time::timeout(LEASE_LASTS, renewed).await, Ok(Ok(())));
        match (works, standing.lacked_postgres.swap(!works, SeqCst)) {
            (false, false) => {
                tracing::error!("PostgreSQL does not answer; connected devices go on for five minutes")
            }
            (true, true) => tracing::info!("PostgreSQL answers again"),
            _ => {}
        }
    }

    async fn become_member(
        &self,
        cluster @ Cluster { standing, .. }: &Cluster,
        asked: Instant,
    ) -> Result<(), Refusal> {
        let resigned = standing.roll.lock().resigned;
        if let Some(resigned) = resigned {
            self.store.end_node(resigned, None, self.clock.now().unix).await?;
            standing.roll.lock().resigned = None;
        }
        self.store.last_change().await?;
        standing.postgres.store(asked.as_nanos(), SeqCst);
        if standing.out_of_touch(asked).is_none() && since(&standing.jetstream, asked) < LEASE_LASTS {
            self.catch_up(cluster).await?;
            self.reload_tokens().await?;
            self.forget_shares(cluster).await;
            let member = self.store.add_node().await?;
            standing.member.store(member.get(), SeqCst);
            tracing::info!(node = member, "this node has joined its cluster");
        }
        Ok(())
    }

    async fn reload_tokens(&self) -> Result<(), Refusal> {
        let _alone = self.changing.write().await;
        self.operators.replace(self.store.tokens().await?);
        Ok(())
    }

    fn find_the_dead(
        &self,
        Cluster { standing, bus, .. }: &Cluster,
        own: NodeId,
        nodes: &[Node],
    ) -> Vec<Node> {
        let (now, mut heard) = (self.clock.now().instant, HashMap::new());
        // Silence proves nothing to a node that may itself be on the wrong side of a split.
        let can_judge = since(&standing.echo, now).max(since(&standing.jetstream, now)) < LEASE_LASTS / 2;
        let Roll { signs, ended, .. } = &mut *standing.roll.lock();
        bus.for_peers(now, |_, peer| {
            heard.extend(peer.member.map(|member| (member, peer.heard)));
        });
        *ended = (nodes.iter().filter(|node| node.ended.is_some()))
            .map(|node| (node.id, ended.get(&node.id).copied().unwrap_or(false)))
            .collect();
        signs.retain(|id, _| !ended.contains_key(id));
        let is_dead = |node: &Node| {
            let (beats, last_sign) = signs.entry(node.id).or_insert((node.beats, now));
            *last_sign = heard.get(&node.id).map_or(*last_sign, |&heard| heard.max(*last_sign));
            if std::mem::replace(beats, node.beats) != node.beats || !can_judge {
                *last_sign = now;
            }
            now.since(*last_sign) > DEAD_AFTER
        };
        nodes.iter().filter(|node| node.id != own && node.ended.is_none()).copied().filter(is_dead).collect()
    }

    /// Marks the devices of ended nodes as offline.
    pub(super) async fn end_lost_sessions(&self, Cluster { standing, .. }: &Cluster) -> Result<(), Refusal> {
        let untended =
            standing.roll.lock().ended.iter().find(|(_, is_done)| !**is_done).map(|(&node, _)| node);
        let Some(node) = untended.filter(|_| standing.is_first()) else { return Ok(()) };
        let alone = self.store.lock(Lock::LostSessions).await?;
        self.end_sessions_lost_in_a_crash(Some(node)).await?;
        alone.release().await;
        standing.roll.lock().ended.insert(node, true);
        Ok(())
    }

    /// Gives back its unspent shares, so that the other nodes need not wait for them.
    pub(crate) async fn leave(&self, cluster @ Cluster { standing, .. }: &Cluster) -> Result<(), Refusal> {
        let Some(member) = standing.member() else { return Ok(()) };
        let _ = tokio::time::timeout(DEAD_AFTER, self.give_back_shares(cluster)).await;
        standing.member.store(0, SeqCst);
        Ok(self.store.end_node(member, None, self.clock.now().unix).await?)
    }
}
