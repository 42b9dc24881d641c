//! Where usage is kept.

use std::borrow::Cow;

use hashbrown::HashMap;

use crate::meter::Meter;
use crate::{Allowance, Instant, Limit, LimitId, Stake, Window};

/// Past this many users, or agents that are not registered devices, new names share an allowance.
pub(crate) const MAX_NAMES: usize = 100_000;

/// One subject's usage under each limit that it has met.
#[derive(Debug, Default)]
pub struct Ledger {
    meters: Vec<(LimitId, Meter)>,
}

impl Ledger {
    pub fn used(&mut self, id: LimitId, now: Instant) -> u64 {
        self.meters.iter_mut().find(|(known, _)| *known == id).map_or(0, |(_, meter)| meter.used(now))
    }

    /// Frees what has slid out of every window, and says whether anything is left.
    pub fn prune(&mut self, now: Instant) -> bool {
        self.meters.retain_mut(|(_, meter)| meter.used(now) > 0 || meter.share.is_some());
        self.meters.shrink_to_fit();
        self.meters.iter_mut().any(|(_, meter)| meter.used(now) > 0)
    }

    /// Makes sure that [`stakes`](Self::stakes) has this limit.
    pub fn open_share(&mut self, id: LimitId, allowance: Allowance) {
        if let Some(window) = allowance.window {
            self.meter_of(id, window).share.get_or_insert_default();
        }
    }

    /// The limits of which this node has a share.
    pub fn stakes(&mut self, now: Instant) -> impl Iterator<Item = (LimitId, Stake<'_>)> {
        self.meters.iter_mut().filter_map(move |(id, meter)| Some((*id, meter.stake(now)?)))
    }

    #[inline]
    pub(crate) fn meter(&mut self, limit: &Limit) -> &mut Meter {
        self.meter_of(limit.id, limit.window)
    }

    #[inline]
    fn meter_of(&mut self, id: LimitId, window: Window) -> &mut Meter {
        let index = self.meters.iter().position(|(known, _)| *known == id);
        let index = index.unwrap_or_else(|| self.add(id, window));
        let meter = &mut self.meters[index].1;
        meter.set_window(window);
        meter
    }

    #[cold]
    fn add(&mut self, id: LimitId, window: Window) -> usize {
        self.meters.reserve_exact(1);
        self.meters.push((id, Meter::new(window)));
        self.meters.len() - 1
    }
}

/// A project's own usage, and that of its agents and users under custom limits.
#[derive(Debug, Default)]
pub struct TenantLedger {
    pub own: Ledger,
    agents: HashMap<String, AgentLedger>,
    users: HashMap<String, Ledger>,
    /// Keyed by agent, a line break, and user.
    users_of_agents: HashMap<String, Ledger>,
    /// Reused, so that looking up a user of an agent allocates nothing.
    key: String,
}

#[derive(Debug, Default)]
struct AgentLedger {
    own: Ledger,
    /// Shared by its requests that name no user, or one past the cap.
    unnamed_user: Ledger,
}

/// Names one ledger inside a [`TenantLedger`], for saving and restoring it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Subject<'a> {
    Tenant,
    Agent(Cow<'a, str>),
    UnnamedUserOf(Cow<'a, str>),
    User(Cow<'a, str>),
    /// The agent, a line break, and the user.
    UserOfAgent(Cow<'a, str>),
}

impl Subject<'_> {
    pub fn into_owned(self) -> Subject<'static> {
        let own = |name: Cow<'_, str>| Cow::Owned(name.into_owned());
        match self {
            Self::Tenant => Subject::Tenant,
            Self::Agent(name) => Subject::Agent(own(name)),
            Self::UnnamedUserOf(name) => Subject::UnnamedUserOf(own(name)),
            Self::User(name) => Subject::User(own(name)),
            Self::UserOfAgent(key) => Subject::UserOfAgent(own(key)),
        }
    }
}

/// The ledgers inside a [`TenantLedger`] that one request touches.
pub(crate) struct TenantParts<'a> {
    pub(crate) own: &'a mut Ledger,
    pub(crate) agent: Option<&'a mut Ledger>,
    pub(crate) unnamed_user: Option<&'a mut Ledger>,
    pub(crate) user: Option<&'a mut Ledger>,
    pub(crate) user_of_agent: Option<&'a mut Ledger>,
    /// The agent is past the cap, and shares the ledgers of the empty name.
    pub(crate) is_lumped: bool,
}

/// Which of the maps a request needs, so that it pays for no other lookup.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    pub(crate) agent: bool,
    pub(crate) user: bool,
    pub(crate) user_of_agent: bool,
}

impl TenantLedger {
    /// Forgets every subject whose usage has slid out of its windows.
    pub fn prune(&mut self, now: Instant) {
        self.own.prune(now);
        self.agents.retain(|_, agent| agent.own.prune(now) | agent.unnamed_user.prune(now));
        self.agents.shrink_to(self.agents.len() * 2);
        for users in [&mut self.users, &mut self.users_of_agents] {
            users.retain(|_, ledger| ledger.prune(now));
            users.shrink_to(users.len() * 2);
        }
    }

    /// What one subject has used of a limit. Asking makes no entry for it.
    pub fn used(&mut self, subject: &Subject<'_>, id: LimitId, now: Instant) -> u64 {
        self.find(subject).map_or(0, |ledger| ledger.used(id, now))
    }

    pub fn find(&mut self, subject: &Subject<'_>) -> Option<&mut Ledger> {
        match subject {
            Subject::Tenant => Some(&mut self.own),
            Subject::Agent(name) => self.agents.get_mut(&**name).map(|agent| &mut agent.own),
            Subject::UnnamedUserOf(name) => self.agents.get_mut(&**name).map(|agent| &mut agent.unnamed_user),
            Subject::User(name) => self.users.get_mut(&**name),
            Subject::UserOfAgent(key) => self.users_of_agents.get_mut(&**key),
        }
    }

    /// How many agents and users have usage.
    pub fn subjects(&self) -> usize {
        self.agents.len() + self.users.len() + self.users_of_agents.len()
    }

    /// Visits the hour and day usage that may have changed since `since`: for each subject and
    /// limit, when each amount was admitted.
    pub fn long_usage(
        &self,
        since: Instant,
        mut visit: impl FnMut(Subject<'_>, LimitId, Vec<(Instant, u64)>),
    ) {
        let mut visit_ledger = |subject: Subject<'_>, ledger: &Ledger| {
            for (id, meter) in &ledger.meters {
                if matches!(meter.window(), Window::Hour | Window::Day) && meter.last_charged() >= since {
                    visit(subject.clone(), *id, meter.history().collect());
                }
            }
        };
        visit_ledger(Subject::Tenant, &self.own);
        for (name, agent) in &self.agents {
            visit_ledger(Subject::Agent(Cow::Borrowed(name)), &agent.own);
            visit_ledger(Subject::UnnamedUserOf(Cow::Borrowed(name)), &agent.unnamed_user);
        }
        self.users.iter().for_each(|(name, ledger)| visit_ledger(Subject::User(Cow::Borrowed(name)), ledger));
        for (key, ledger) in &self.users_of_agents {
            visit_ledger(Subject::UserOfAgent(Cow::Borrowed(key)), ledger);
        }
    }

    /// Puts back what [`long_usage`](Self::long_usage) gave.
    pub fn restore(&mut self, subject: Subject<'_>, limit: &Limit, history: &[(Instant, u64)]) {
        let ledger = match subject {
            Subject::Tenant => &mut self.own,
            Subject::Agent(name) => &mut self.agents.entry(name.into()).or_default().own,
            Subject::UnnamedUserOf(name) => &mut self.agents.entry(name.into()).or_default().unnamed_user,
            Subject::User(name) => self.users.entry(name.into()).or_default(),
            Subject::UserOfAgent(key) => self.users_of_agents.entry(key.into()).or_default(),
        };
        let meter = ledger.meter(limit);
        history.iter().for_each(|&(time, amount)| meter.charge(amount, None, time));
    }

    pub(crate) fn parts(
        &mut self,
        needs: Needs,
        agent: &str,
        registered: bool,
        user: Option<&str>,
    ) -> TenantParts<'_> {
        let Self { own, agents, users, users_of_agents, key } = self;
        let user_of_agent = user.filter(|_| needs.user_of_agent).and_then(|user| {
            key.clear();
            key.extend([agent, "\n", user]);
            find_or_add(users_of_agents, key, false)
        });
        let user = user.filter(|_| needs.user).and_then(|user| find_or_add(users, user, false));
        let unnamed = (needs.user && user.is_none()) || (needs.user_of_agent && user_of_agent.is_none());
        let mut parts =
            TenantParts { own, agent: None, unnamed_user: None, user, user_of_agent, is_lumped: false };
        if needs.agent || unnamed {
            let has_room = registered || agents.len() < MAX_NAMES || agents.contains_key(agent);
            parts.is_lumped = !has_room;
            if let Some(agent) = find_or_add(agents, if has_room { agent } else { "" }, true) {
                (parts.agent, parts.unnamed_user) = (Some(&mut agent.own), Some(&mut agent.unnamed_user));
            }
        }
        parts
    }
}

fn find_or_add<'a, T: Default>(
    map: &'a mut HashMap<String, T>,
    name: &str,
    past_cap: bool,
) -> Option<&'a mut T> {
    if past_cap || map.len() < MAX_NAMES { Some(map.entry_ref(name).or_default()) } else { map.get_mut(name) }
}
