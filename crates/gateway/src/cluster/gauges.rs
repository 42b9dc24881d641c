//! Each node's part of a project's present usage, so that any node can show the whole.

use serde::{Deserialize, Serialize};
use weirgate_quota::{Instant, LimitId, Quota, Scope, Subject};

use super::bus::Question;
use crate::project::Project;
use crate::{Gateway, ProjectCounters};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Gauges {
    pub(crate) counters: ProjectCounters,
    /// Each location, with its MQTT connections and its devices active on HTTP.
    pub(crate) locations: Vec<(String, [u64; 2])>,
    /// What has been used of each rate that counts for the whole project.
    pub(crate) rates: Vec<(Quota, u64)>,
}

impl Gauges {
    pub(crate) fn of(project: &Project, now: Instant) -> Self {
        let state = &mut *project.state.lock();
        let rates = Quota::ALL
            .into_iter()
            .filter(|quota| quota.row().is_rate() && quota.row().scope() == Scope::Tenant);
        Self {
            counters: state.counters,
            locations: (state.locations.iter_mut())
                .map(|it| (it.id.clone(), [it.connections, it.http_devices.active(now)]))
                .collect(),
            rates: rates.map(|quota| (quota, state.ledger.own.used(LimitId::Builtin(quota), now))).collect(),
        }
    }

    fn add(&mut self, other: &Self) {
        self.counters.add(&other.counters);
        for (id, counts) in &mut self.locations {
            for (_, theirs) in other.locations.iter().filter(|(other, _)| other == id) {
                *counts = [counts[0] + theirs[0], counts[1] + theirs[1]];
            }
        }
        for ((_, used), (_, theirs)) in self.rates.iter_mut().zip(&other.rates) {
            *used = used.saturating_add(*theirs);
        }
    }
}

impl Gateway {
    /// Of all nodes. Other nodes' parts are about a second old.
    pub(crate) fn gauges(&self, project: &Project) -> Gauges {
        let now = self.clock.now().instant;
        let mut gauges = Gauges::of(project, now);
        if let Some(cluster) = &self.cluster {
            cluster.bus.for_peers(now, |_, peer| {
                peer.gauges.get(&project.id).into_iter().for_each(|it| gauges.add(it))
            });
        }
        gauges
    }

    /// What a subject has used of a custom limit, on all nodes.
    pub(crate) async fn used_everywhere(&self, project: &str, subject: Subject<'static>, limit: u32) -> u64 {
        let here = self.used_here(project, &subject, limit);
        let Some(cluster) = &self.cluster else { return here };
        let question = Question::Used { project: project.to_owned(), subject, limit };
        let answers = cluster.bus.ask_all::<u64>(&question, self.clock.now().instant).await;
        answers.into_iter().fold(here, |sum, (_, used)| sum.saturating_add(used))
    }

    pub(super) fn used_here(&self, project: &str, subject: &Subject<'_>, limit: u32) -> u64 {
        let now = self.clock.now().instant;
        self.directory
            .project(project)
            .map_or(0, |it| it.state.lock().ledger.used(subject, LimitId::Custom(limit), now))
    }
}
