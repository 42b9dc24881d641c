//! What each agent, user and tenant used in the last 24 hours.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use weirgate_registry::{Lock, Ranking, UnixMicros, UsageKey, UsageRow};

use crate::device::LiveDevice;
use crate::tally::{Taken, key};
use crate::{Caller, DeviceName, Gateway, Permission, Refusal};

const PERIOD_SECONDS: i64 = 900;
const PERIODS: i64 = 96;

/// Whose usage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UsageSubject {
    Tenant,
    /// A device's name, or an agent of `:checkLimits`.
    Agent(String),
    /// Across the project.
    User(String),
    UserOfAgent {
        agent: String,
        user: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    pub subject: UsageSubject,
    /// Requests, bytes and tokens admitted, and requests refused.
    pub totals: [u64; 4],
    /// Those with any usage, oldest first.
    pub periods: Vec<Period>,
}

/// A quarter of an hour. The arrays are indexed by [`Dimension`](weirgate_quota::Dimension).
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredPeriod", into = "StoredPeriod")]
pub struct Period {
    /// Unix seconds.
    pub start: i64,
    /// The fourth is the number of refusals.
    pub totals: [u64; 4],
    /// The most in any one second, and minute, of the clock.
    pub peak_second: [u64; 3],
    pub peak_minute: [u64; 3],
}

type StoredPeriod = (i64, [u64; 4], [u64; 3], [u64; 3]);

impl From<StoredPeriod> for Period {
    fn from((start, totals, peak_second, peak_minute): StoredPeriod) -> Self {
        Self { start, totals, peak_second, peak_minute }
    }
}

impl From<Period> for StoredPeriod {
    fn from(period: Period) -> Self {
        (period.start, period.totals, period.peak_second, period.peak_minute)
    }
}

impl Period {
    pub const SECONDS: i64 = PERIOD_SECONDS;

    pub(crate) fn absorb(&mut self, other: &Self) {
        self.totals = std::array::from_fn(|index| self.totals[index].saturating_add(other.totals[index]));
        self.peak_second = std::array::from_fn(|index| self.peak_second[index].max(other.peak_second[index]));
        self.peak_minute = std::array::from_fn(|index| self.peak_minute[index].max(other.peak_minute[index]));
    }
}

/// Usage that has been taken from the tallies. It stays here until the registry has it.
#[derive(Default)]
pub(crate) struct UnwrittenUsage(Mutex<BTreeMap<UsageKey, Vec<Period>>>);

impl UnwrittenUsage {
    pub(crate) fn add(&self, fresh: Vec<Taken>) {
        let mut unwritten = self.0.lock();
        for (key, periods) in fresh {
            unwritten.entry(key).or_default().extend(periods);
        }
    }

    fn of(&self, key: &UsageKey) -> Vec<Period> {
        self.0.lock().get(key).cloned().unwrap_or_default()
    }

    fn first(&self, count: usize) -> Vec<Taken> {
        self.0.lock().iter().take(count).map(|(key, periods)| (key.clone(), periods.clone())).collect()
    }

    fn remove(&self, written: &[Taken]) {
        let mut unwritten = self.0.lock();
        for (key, _) in written {
            unwritten.remove(key);
        }
    }
}

impl Gateway {
    pub async fn usage(
        &self,
        caller: &Caller,
        project: &str,
        subject: UsageSubject,
    ) -> Result<Usage, Refusal> {
        self.allow(caller, Permission::ViewQuotas, project, None)?;
        let (key, device) = self.usage_key(project, &subject).await?;
        // The stored part is read first, so that a merge that overtakes us counts nothing twice.
        let settled = self.writers.settled().await;
        let row = self.store.usage(std::slice::from_ref(&key)).await?.pop();
        let mut unwritten = match (device, self.directory.project(project)) {
            (Some(device), _) => device.state.lock().tally.periods.clone(),
            (None, Some(project)) => project.state.lock().tallies.unwritten(&key),
            (None, None) => Vec::new(),
        };
        if settled.is_some() {
            unwritten.extend(self.writers.unwritten_usage.of(&key));
        }
        Ok(self.read_usage(subject, row.as_ref(), unwritten))
    }

    /// Adds usage that happened elsewhere to the record. It counts against no limit.
    pub async fn add_usage(
        &self,
        caller: &Caller,
        project: &str,
        subject: &UsageSubject,
        periods: Vec<Period>,
    ) -> Result<(), Refusal> {
        caller.require_owner("add to the record of usage")?;
        let (key, _) = self.usage_key(project, subject).await?;
        let _merging = self.writers.usage.lock().await;
        self.merge_usage(vec![(key, periods)]).await
    }

    /// Where a subject's usage is stored, and its device if it is one.
    async fn usage_key(
        &self,
        project: &str,
        subject: &UsageSubject,
    ) -> Result<(UsageKey, Option<Arc<LiveDevice>>), Refusal> {
        Ok(match subject {
            UsageSubject::Tenant => (key(project, "tenant", ""), None),
            UsageSubject::User(user) => (key(project, "user", user), None),
            UsageSubject::Agent(agent) => match self.resolve_agent(project, agent).await? {
                (name, None) => (key(project, "agent", &name), None),
                (name, device) => (key(project, "device", &name), device),
            },
            UsageSubject::UserOfAgent { agent, user } => (
                key(
                    project,
                    "user_of_agent",
                    &format!("{}\n{user}", self.resolve_agent(project, agent).await?.0),
                ),
                None,
            ),
        })
    }

    /// The heaviest agents of a project.
    pub async fn top_agents(
        &self,
        caller: &Caller,
        project: &str,
        by: Ranking,
        count: u64,
    ) -> Result<Vec<Usage>, Refusal> {
        let kinds = [key(project, "device", ""), key(project, "agent", "")];
        self.top(caller, &kinds, by, count, |name| UsageSubject::Agent(name.to_owned())).await
    }

    /// The heaviest of those agents that are no devices, but are named in `:checkLimits`.
    pub async fn top_checked_agents(
        &self,
        caller: &Caller,
        project: &str,
        by: Ranking,
        count: u64,
    ) -> Result<Vec<Usage>, Refusal> {
        self.top(caller, &[key(project, "agent", "")], by, count, |name| UsageSubject::Agent(name.to_owned()))
            .await
    }

    /// The heaviest users of a project, or of one of its agents.
    pub async fn top_users(
        &self,
        caller: &Caller,
        project: &str,
        agent: Option<&str>,
        by: Ranking,
        count: u64,
    ) -> Result<Vec<Usage>, Refusal> {
        let Some(agent) = agent else {
            return self
                .top(caller, &[key(project, "user", "")], by, count, |name| {
                    UsageSubject::User(name.to_owned())
                })
                .await;
        };
        self.allow(caller, Permission::ViewQuotas, project, None)?;
        let agent = self.resolve_agent(project, agent).await?.0;
        let subject = |name: &str| UsageSubject::UserOfAgent {
            agent: agent.clone(),
            user: name[agent.len() + 1..].to_owned(),
        };
        self.top(caller, &[key(project, "user_of_agent", &format!("{agent}\n"))], by, count, subject).await
    }

    async fn top(
        &self,
        caller: &Caller,
        among: &[UsageKey],
        by: Ranking,
        count: u64,
        subject: impl Fn(&str) -> UsageSubject,
    ) -> Result<Vec<Usage>, Refusal> {
        let (project, count) = (&among[0].project, count.min(100));
        self.allow(caller, Permission::ViewQuotas, project, None)?;
        let mut top = Vec::new();
        for key in among {
            self.catch_up_ranking(key).await;
            let rows = self.store.top_usage(key, by, count).await?;
            top.extend(rows.iter().map(|row| self.read_usage(subject(&row.key.name), Some(row), Vec::new())));
        }
        top.retain(|usage| !usage.periods.is_empty());
        top.sort_by_key(|usage| std::cmp::Reverse(usage.totals[by as usize]));
        top.truncate(count as usize);
        Ok(top)
    }

    /// The one spelling of an agent's name that limits and usage go by, and its device if it is one.
    pub(crate) async fn resolve_agent(
        &self,
        project: &str,
        agent: &str,
    ) -> Result<(String, Option<Arc<LiveDevice>>), Refusal> {
        crate::names::check_label("agent", agent)?;
        let device = match DeviceName::parse(agent).filter(|name| name.project == project) {
            Some(name) => self.find_device(name).await?,
            None => None,
        };
        Ok((device.as_ref().map_or(agent, |device| &device.name).to_owned(), device))
    }

    fn read_usage(&self, subject: UsageSubject, row: Option<&UsageRow>, unwritten: Vec<Period>) -> Usage {
        let now = self.clock.now().unix_seconds();
        let mut periods = merged(row, unwritten, now - PERIODS * PERIOD_SECONDS);
        // What was counted while the clock was ahead belongs to no hour of this day.
        periods.retain(|period| period.start <= now + PERIOD_SECONDS);
        Usage { subject, totals: totals(&periods), periods }
    }

    /// Adds `fresh` to what is stored. The caller holds `writers.usage`.
    pub(crate) async fn merge_usage(&self, fresh: Vec<Taken>) -> Result<(), Refusal> {
        self.writers.unwritten_usage.add(fresh);
        self.write_usage().await
    }

    /// Adds all [`UnwrittenUsage`] to what is stored. The caller holds `writers.usage`.
    pub(crate) async fn write_usage(&self) -> Result<(), Refusal> {
        let cutoff = self.pruning.usage_cutoff().div_euclid(1_000_000);
        loop {
            let chunk = self.writers.unwritten_usage.first(1_000);
            if chunk.is_empty() {
                return Ok(());
            }
            let alone = self.store.lock(Lock::Usage).await?;
            let stored =
                self.store.usage(&chunk.iter().map(|(key, _)| key.clone()).collect::<Vec<_>>()).await?;
            let stored: HashMap<_, _> = stored.iter().map(|row| (&row.key, row)).collect();
            let as_row = |(key, periods): &Taken| {
                let periods = merged(stored.get(key).copied(), periods.clone(), cutoff);
                let stale_at: UnixMicros =
                    periods.first().map_or(0, |first| first.start + PERIODS * PERIOD_SECONDS) * 1_000_000;
                let text = serde_json::to_string(&periods).unwrap_or_default();
                UsageRow { key: key.clone(), totals: totals(&periods), stale_at, periods: text }
            };
            self.store.put_usage(&chunk.iter().map(as_row).collect::<Vec<_>>()).await?;
            self.writers.unwritten_usage.remove(&chunk);
            alone.release().await;
        }
    }
}

/// The stored and the fresh periods that start after `cutoff`, in Unix seconds.
fn merged(stored: Option<&UsageRow>, fresh: Vec<Period>, cutoff: i64) -> Vec<Period> {
    let stored: Vec<Period> =
        stored.and_then(|row| serde_json::from_str(&row.periods).ok()).unwrap_or_default();
    let mut by_start = BTreeMap::new();
    for period in stored.into_iter().chain(fresh) {
        if period.start > cutoff {
            by_start
                .entry(period.start)
                .or_insert(Period { start: period.start, ..Period::default() })
                .absorb(&period);
        }
    }
    by_start.into_values().collect()
}

fn totals(periods: &[Period]) -> [u64; 4] {
    let mut sum = Period::default();
    periods.iter().for_each(|period| sum.absorb(period));
    sum.totals
}
