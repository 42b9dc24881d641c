//! Several nodes as one gateway. docs/cluster.md describes what each failure does.
//!
//! PostgreSQL decides everything that must be decided once: the order of changes, each node's shares
//! of the limits, and which nodes have ended. NATS carries what may be lost and said again.

mod bus;
mod changes;
mod commands;
mod gauges;
mod leases;
mod moving;
mod sessions;
mod standing;
mod subjects;

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use weirgate_registry::{Lock, Store};
use weirgate_topics::{Budget, Engines, Topics};

pub(crate) use self::gauges::Gauges;
pub(crate) use self::leases::Payer;
use crate::{Clock, ClusterHealth, Gateway, Options, Refusal};

/// Whatever waits for PostgreSQL while others wait for it gives up after this long.
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) struct Cluster {
    bus: bus::Bus,
    pub(crate) standing: standing::Standing,
    changes: changes::Changes,
    leases: leases::Leases,
    sessions: sessions::Sessions,
}

impl Cluster {
    pub(crate) fn health(&self, now: weirgate_quota::Instant) -> ClusterHealth {
        let mut nodes = u64::from(self.standing.member().is_some());
        self.bus.for_peers(now, |_, peer| nodes += u64::from(peer.member.is_some()));
        ClusterHealth {
            trouble: self.standing.trouble(now),
            has_postgres: self.standing.has_postgres(now),
            nodes,
        }
    }
}

impl Gateway {
    /// Opens one node of a cluster. It serves nothing until [`keep_up`](Self::keep_up) has run for a moment.
    pub async fn join(engines: Engines, clock: Clock, options: Options) -> Result<Arc<Self>, Refusal> {
        let (store, budget): (Store, _) = (engines.store.clone(), Budget::new(options.queue_bytes));
        let bus = bus::Bus::new(&engines);
        let topics =
            Topics::join(engines, budget.clone(), options.retention).await.map_err(Refusal::at_start)?;

        // Nodes that start together must not each make what is missing.
        let alone = store.lock(Lock::Changes).await?;
        let changes = changes::Changes::after(store.last_change().await?);
        topics.reload().await.map_err(Refusal::at_start)?;
        let (standing, leases, sessions) = Default::default();
        let cluster = Cluster { bus, standing, changes, leases, sessions };
        let gateway = Self::assemble(store, topics, budget, clock, options, None, Some(cluster)).await?;
        alone.release().await;
        Ok(gateway)
    }

    /// Runs until `stop`.
    pub(crate) async fn keep_in_touch(self: &Arc<Self>, cluster: &Cluster, stop: &CancellationToken) {
        let millis = Duration::from_millis;
        let endless = async {
            tokio::join!(self.listen(cluster), self.keep_beating(cluster), self.keep_leasing(cluster))
        };
        tokio::join!(
            stop.run_until_cancelled(endless),
            self.repeat(millis(250), stop, || async { self.check_touch(cluster) }),
            self.repeat(millis(500), stop, || self.probe_jetstream(cluster)),
            self.repeat(millis(500), stop, || self.renew_membership(cluster)),
            self.repeat(millis(500), stop, || self.catch_up(cluster)),
            self.repeat(millis(500), stop, || self.write_hurried(cluster)),
            self.repeat(millis(1_000), stop, || self.end_lost_sessions(cluster)),
            self.repeat(millis(10_000), stop, || self.tidy_cluster(cluster)),
        );
    }

    /// Whether this node does what only one should. For a moment after a failure, two or none may.
    pub(crate) fn is_first_node(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.standing.is_first())
    }

    /// In a cluster, `work` fails if it takes too long: a lost connection may never say so.
    pub(crate) async fn patiently<T>(
        &self,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let patience = if self.cluster.is_some() { PATIENCE } else { Duration::MAX };
        tokio::time::timeout(patience, work)
            .await
            .map_err(|_| Refusal::Unavailable("PostgreSQL does not answer"))?
    }

    async fn tidy_cluster(&self, cluster: &Cluster) -> Result<(), Refusal> {
        if cluster.standing.is_first() {
            self.store.delete_old_changes().await?;
            if let Some(time) = self.time_before(Duration::from_secs(60)).await? {
                self.store.delete_old_nodes(time).await?;
            }
        }
        self.report_old_leases(cluster).await
    }
}
