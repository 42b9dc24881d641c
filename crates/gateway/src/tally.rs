//! Usage as it is counted in memory, until it is merged into the registry.

use foldhash::HashMap;
use weirgate_registry::UsageKey;

use crate::device::{DeviceState, LiveDevice};
use crate::{Now, Period};

/// Between two writes, names past this many in one project are counted for the tenant only.
const MAX_NAMES: usize = 20_000;
/// The kinds whose names are made up by callers.
pub(crate) const UNBOUNDED_KINDS: [&str; 3] = ["agent", "user", "user_of_agent"];

#[derive(Clone, Copy)]
pub(crate) struct Amounts([u64; 4]);

impl Amounts {
    pub(crate) const DENIED: Self = Self([0, 0, 0, 1]);

    pub(crate) fn admitted(bytes: u64, tokens: u64) -> Self {
        Self([1, bytes, tokens, 0])
    }
}

/// Usage on its way to the registry.
pub(crate) type Taken = (UsageKey, Vec<Period>);

/// One subject's usage since it was last written.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) periods: Vec<Period>,
    second: i64,
    in_second: [u64; 3],
    in_minute: [u64; 3],
}

impl Tally {
    pub(crate) fn add(&mut self, Amounts(totals): Amounts, now: Now) {
        let second = now.unix_seconds();
        let earlier = std::mem::replace(&mut self.second, second);
        for (sums, is_new) in
            [(&mut self.in_second, second != earlier), (&mut self.in_minute, second / 60 != earlier / 60)]
        {
            *sums = std::array::from_fn(|index| {
                totals[index].saturating_add(if is_new { 0 } else { sums[index] })
            });
        }
        let period = Period {
            start: second - second % Period::SECONDS,
            totals,
            peak_second: self.in_second,
            peak_minute: self.in_minute,
        };
        match self.periods.last_mut() {
            Some(last) if last.start == period.start => last.absorb(&period),
            _ => {
                self.periods.reserve_exact(1);
                self.periods.push(period);
            }
        }
    }

    fn take(&mut self, key: impl FnOnce() -> UsageKey) -> Option<Taken> {
        (!self.periods.is_empty()).then(|| (key(), std::mem::take(&mut self.periods)))
    }
}

/// The tallies that are not kept with a device.
#[derive(Default)]
pub(crate) struct ProjectTallies {
    tenant: Tally,
    /// In the order of `UNBOUNDED_KINDS`.
    named: [HashMap<Box<str>, Tally>; 3],
    key: String,
}

impl ProjectTallies {
    /// Counts for the tenant and the user.
    pub(crate) fn add(&mut self, agent: &str, user: Option<&str>, amounts: Amounts, now: Now) {
        self.tenant.add(amounts, now);
        if let Some(user) = user {
            self.key.clear();
            self.key.extend([agent, "\n", user]);
            add_named(&mut self.named[1], user, amounts, now);
            add_named(&mut self.named[2], &self.key, amounts, now);
        }
    }

    /// Counts for an agent that is no device.
    pub(crate) fn add_agent(&mut self, agent: &str, amounts: Amounts, now: Now) {
        add_named(&mut self.named[0], agent, amounts, now);
    }

    pub(crate) fn names(&self) -> usize {
        self.named.iter().map(HashMap::len).sum()
    }

    pub(crate) fn take(&mut self, project: &str, with_names: bool, now: Now) -> Vec<Taken> {
        let mut taken = Vec::from_iter(self.tenant.take(|| key(project, "tenant", "")));
        for kind in UNBOUNDED_KINDS.into_iter().filter(|_| with_names) {
            taken.append(&mut self.take_few(&key(project, kind, ""), usize::MAX, now));
        }
        taken
    }

    /// The named tallies of the key's kind, unless there are more than `most`.
    pub(crate) fn take_few(&mut self, among: &UsageKey, most: usize, now: Now) -> Vec<Taken> {
        let Some(tallies) = self.named_of(&among.kind).filter(|tallies| tallies.len() <= most) else {
            return Vec::new();
        };
        // One that has counted in this minute stays, so that its peaks are not cut in two.
        tallies.retain(|_, tally| !tally.periods.is_empty() || tally.second / 60 == now.unix_seconds() / 60);
        tallies
            .iter_mut()
            .filter_map(|(name, tally)| tally.take(|| key(&among.project, &among.kind, name)))
            .collect()
    }

    /// What has not been written yet.
    pub(crate) fn unwritten(&mut self, key: &UsageKey) -> Vec<Period> {
        if key.kind == "tenant" {
            return self.tenant.periods.clone();
        }
        let tally = self.named_of(&key.kind).and_then(|tallies| tallies.get(key.name.as_str()));
        tally.map_or(Vec::new(), |tally| tally.periods.clone())
    }

    fn named_of(&mut self, kind: &str) -> Option<&mut HashMap<Box<str>, Tally>> {
        self.named.get_mut(UNBOUNDED_KINDS.iter().position(|known| *known == kind)?)
    }
}

impl LiveDevice {
    pub(crate) fn take_usage(&self, state: &mut DeviceState) -> Option<Taken> {
        state.tally.take(|| key(&self.registry.project.id, "device", &self.name))
    }
}

fn add_named(tallies: &mut HashMap<Box<str>, Tally>, name: &str, amounts: Amounts, now: Now) {
    if let Some(tally) = tallies.get_mut(name) {
        tally.add(amounts, now);
    } else if tallies.len() < MAX_NAMES {
        tallies.entry(name.into()).or_default().add(amounts, now);
    }
}

pub(crate) fn key(project: &str, kind: &str, name: &str) -> UsageKey {
    UsageKey { project: project.to_owned(), kind: kind.to_owned(), name: name.to_owned() }
}
