//! Counters and gauges. A project's are counted under the lock that admission holds anyway.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use weirgate_topics::Space;

use crate::cluster::Gauges;
use crate::project::Project;
use crate::{Bridge, Caller, Gateway, Permission, Reason, Refusal};

/// One bridge's messages since the start. Received is accepted plus refused.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub accepted: u64,
    pub accepted_bytes: u64,
    /// Indexed by [`Reason`].
    pub refused: [u64; Reason::ALL.len()],
}

/// One project's counts since the start.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ProjectCounters {
    /// Indexed by [`Bridge`].
    pub traffic: [Traffic; 2],
    /// Calls of `:checkLimits`.
    pub checks: Traffic,
    pub connects: u64,
    /// Of devices that had signed in. Indexed by [`Reason`].
    pub connects_refused: [u64; Reason::ALL.len()],
    /// Activity entries that the two log quotas kept from being written.
    pub entries_over_quota: u64,
    /// Messages that were larger than an MQTT application's Maximum Packet Size.
    #[serde(default)]
    pub skipped_too_large: u64,
    /// Messages that an MQTT application answered with a failing PUBACK.
    #[serde(default)]
    pub skipped_rejected: u64,
}

#[derive(Clone, Debug, Default)]
pub struct ProjectReport {
    pub id: String,
    pub counters: ProjectCounters,
    pub registries: u64,
    pub devices: u64,
    pub mqtt_connections: u64,
    /// Devices that used the HTTP bridge in the last five minutes.
    pub http_devices: u64,
    pub applications: u64,
    pub stored_bytes: u64,
    pub is_over_storage_cap: bool,
}

/// The state of the process as a whole.
#[derive(Clone, Debug, Default)]
pub struct Health {
    /// `None` on a single node.
    pub cluster: Option<ClusterHealth>,
    pub space: Space,
    pub disk_is_low: bool,
    /// Devices are not being acknowledged, for lack of room or because writes fail.
    pub disk_is_full: bool,
    pub disk_is_failing: bool,
    /// A consumer has met messages that are damaged on disk.
    pub disk_is_damaged: bool,
    /// The subscription, or topic without one, that holds the most bytes back. It may be any project's.
    pub largest_backlog: Option<(String, u64)>,
    /// Indexed by [`Bridge`].
    pub failed_sign_ins: [u64; 2],
    pub expired_messages: u64,
    /// Activity entries that found no room in memory.
    pub dropped_entries: u64,
    /// When each kind of served certificate expires, in Unix seconds.
    pub certificates: BTreeMap<&'static str, i64>,
}

#[derive(Clone, Copy, Debug)]
pub struct ClusterHealth {
    /// Why devices and clients should go to another node.
    pub trouble: Option<&'static str>,
    pub has_postgres: bool,
    /// The members that this node hears, itself included.
    pub nodes: u64,
}

#[derive(Default)]
pub(crate) struct ProcessCounters {
    entrance: Mutex<Entrance>,
    pub(crate) failed_sign_ins: [AtomicU64; 2],
    pub(crate) expired_messages: AtomicU64,
    pub(crate) disk_is_full: AtomicBool,
    certificates: Mutex<BTreeMap<&'static str, i64>>,
}

impl Traffic {
    pub fn received(&self) -> u64 {
        self.accepted + self.refused.iter().sum::<u64>()
    }
}

impl ProjectCounters {
    pub(crate) fn add(&mut self, other: &Self) {
        let sum = |own: &mut [u64], theirs: &[u64]| {
            own.iter_mut().zip(theirs).for_each(|(own, theirs)| *own += theirs)
        };
        let theirs = other.traffic.iter().chain([&other.checks]);
        for (own, theirs) in self.traffic.iter_mut().chain([&mut self.checks]).zip(theirs) {
            own.accepted += theirs.accepted;
            own.accepted_bytes += theirs.accepted_bytes;
            sum(&mut own.refused, &theirs.refused);
        }
        sum(&mut self.connects_refused, &other.connects_refused);
        self.connects += other.connects;
        self.entries_over_quota += other.entries_over_quota;
        self.skipped_too_large += other.skipped_too_large;
        self.skipped_rejected += other.skipped_rejected;
    }

    pub(crate) fn count_accepted(&mut self, bridge: Bridge, bytes: u64) {
        self.traffic[bridge as usize].accepted += 1;
        self.traffic[bridge as usize].accepted_bytes += bytes;
    }

    pub(crate) fn count_refused(&mut self, bridge: Bridge, reason: Reason) {
        self.traffic[bridge as usize].refused[reason as usize] += 1;
    }
}

/// What a device needs in order to reach this gateway.
#[derive(Clone, Debug, Default)]
pub struct Entrance {
    pub mqtt_port: u16,
    pub http_port: u16,
    /// The certificate of the gateway's own CA, as PEM.
    pub ca: String,
}

impl Gateway {
    pub fn health(&self) -> Health {
        let upkeep = self.disk.load();
        let topics = self.topics.topics("");
        Health {
            cluster: self.cluster.as_ref().map(|cluster| cluster.health(self.clock.now().instant)),
            space: upkeep.space,
            disk_is_low: upkeep.disk_is_low,
            disk_is_full: upkeep.disk_is_full,
            disk_is_failing: topics.iter().any(|topic| topic.is_failing()),
            disk_is_damaged: topics.iter().any(|topic| topic.is_damaged()),
            largest_backlog: upkeep.largest_backlog.clone(),
            failed_sign_ins: self.counters.failed_sign_ins.each_ref().map(|count| count.load(Relaxed)),
            expired_messages: self.counters.expired_messages.load(Relaxed),
            dropped_entries: self.activity.dropped.load(Relaxed),
            certificates: self.counters.certificates.lock().clone(),
        }
    }

    pub fn note_certificates(&self, expiries: BTreeMap<&'static str, i64>) {
        *self.counters.certificates.lock() = expiries;
    }

    pub fn note_entrance(&self, entrance: Entrance) {
        *self.counters.entrance.lock() = entrance;
    }

    /// Any operator may know this, as any device does.
    pub fn entrance(&self, _: &Caller) -> Entrance {
        self.counters.entrance.lock().clone()
    }

    /// The projects that `caller` belongs to: all for the owner, or the token's own.
    pub fn projects(&self, caller: &Caller) -> Vec<String> {
        match caller.token() {
            Some(token) => vec![token.project.clone()],
            None => self.directory.projects().iter().map(|project| project.id.clone()).collect(),
        }
    }

    /// Of all nodes together.
    pub fn report(&self, caller: &Caller, project: &str) -> Result<ProjectReport, Refusal> {
        self.report_with(caller, project, |project| self.gauges(project))
    }

    /// With the traffic and connections of this node alone, for a scraper that adds up the nodes.
    pub fn node_report(&self, caller: &Caller, project: &str) -> Result<ProjectReport, Refusal> {
        self.report_with(caller, project, |project| Gauges::of(project, self.clock.now().instant))
    }

    fn report_with(
        &self,
        caller: &Caller,
        project: &str,
        gauges: impl Fn(&Project) -> Gauges,
    ) -> Result<ProjectReport, Refusal> {
        self.allow(caller, Permission::ViewMetrics, project, None)?;
        let project = self.project_or_blank(project)?;
        let Gauges { counters, locations, .. } = gauges(&project);
        let topics = self.topics.topics(&format!("projects/{}/", project.id));
        let mut report = ProjectReport {
            id: project.id.clone(),
            applications: self.applications.count(&project.id) as u64,
            stored_bytes: topics.iter().map(|topic| topic.stored_bytes()).sum(),
            is_over_storage_cap: project.is_over_storage_cap.load(Relaxed),
            counters,
            mqtt_connections: locations.iter().map(|(_, [connections, _])| connections).sum(),
            http_devices: locations.iter().map(|(_, [_, http_devices])| http_devices).sum(),
            ..ProjectReport::default()
        };
        for location in &project.state.lock().locations {
            report.registries += location.registries;
            report.devices += location.devices;
        }
        Ok(report)
    }
}
