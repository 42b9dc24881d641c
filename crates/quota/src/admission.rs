//! The one decision: admit, wait or refuse.

use std::time::Duration;

use crate::ledger::{Needs, TenantParts};
use crate::{
    Action, Census, Dimension, Exceeded, Excuse, Instant, LastCounted, Ledger, Limit, Limits, Operation,
    Quota, Scope, TenantLedger,
};

/// What one request costs, and who is asking.
#[derive(Clone, Copy, Debug)]
pub struct Charge<'a> {
    pub operation: Operation,
    pub bytes: u64,
    pub tokens: u64,
    pub agent: &'a str,
    /// A registered device. Their number is bounded already, so they are never lumped together.
    pub agent_is_registered: bool,
    pub user: Option<&'a str>,
    pub excuse: Option<Excuse>,
}

impl Charge<'_> {
    pub fn new(operation: Operation, bytes: usize) -> Self {
        Self {
            operation,
            bytes: bytes as u64,
            tokens: 0,
            agent: "",
            agent_is_registered: false,
            user: None,
            excuse: None,
        }
    }

    fn cost(&self, dimension: Dimension) -> u64 {
        match dimension {
            Dimension::Requests => 1,
            Dimension::Bytes => self.bytes,
            Dimension::Tokens => self.tokens,
        }
    }
}

/// The usage that a request is judged against. Holding all of it exclusively is what makes
/// admission all or nothing. A limit whose scope has no ledger here does not apply.
#[derive(Debug, Default)]
pub struct Ledgers<'a> {
    pub connection: Option<&'a mut Ledger>,
    pub device: Option<&'a mut Ledger>,
    pub registry: Option<&'a mut Ledger>,
    pub tenant: Option<&'a mut TenantLedger>,
    /// For `http_devices_per_project`.
    pub http_devices: Option<(&'a mut Census, &'a mut LastCounted)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Charged to every limit. Holds the limit that would have refused, had it not been observing.
    Admit(Option<Exceeded>),
    /// Charged to none. Hold the request and ask again after the retry time.
    Wait(Exceeded),
    /// Charged to none.
    Refuse(Exceeded),
}

impl Limits {
    pub fn admit(&self, charge: &Charge<'_>, ledgers: Ledgers<'_>, now: Instant) -> Verdict {
        let general = self.for_everyone(charge.operation);
        let personal = self.for_agent(charge.operation, charge.agent);
        let limits =
            || general.iter().map(|limit| (limit, false)).chain(personal.iter().map(|limit| (limit, true)));

        let mut needs = Needs::default();
        for (limit, is_personal) in limits() {
            needs.agent |= limit.scope == Scope::Agent;
            needs.user |= limit.scope == Scope::User && !is_personal;
            needs.user_of_agent |= limit.scope == Scope::User && is_personal;
        }
        let Ledgers { connection, device, registry, tenant, mut http_devices } = ledgers;
        let tenant =
            tenant.map(|tenant| tenant.parts(needs, charge.agent, charge.agent_is_registered, charge.user));
        let mut books = Books { connection, device, registry, tenant };

        let mut findings = Findings::default();
        for (limit, is_personal) in limits() {
            let Some(meter) = books.ledger(limit.scope, is_personal).map(|ledger| ledger.meter(limit)) else {
                continue;
            };
            let cost = charge.cost(limit.dimension);
            let Err(retry_after) = meter.fits(limit.amount, cost, now) else { continue };
            let exceeded = Exceeded::rate(limit, retry_after);
            let is_excused = |wait| {
                charge
                    .excuse
                    .is_some_and(|excuse| wait <= excuse.longest_wait && meter.excuses(limit, cost, &excuse))
            };
            if limit.action == Action::Observe {
                findings.observed = Some(exceeded);
            } else {
                let waits =
                    retry_after.is_some_and(|wait| is_paced(limit, charge.operation) || is_excused(wait));
                findings.add(exceeded, waits);
            }
        }
        if let Some((census, device)) = &mut http_devices {
            let limit = self.get(Quota::HttpDevicesPerProject);
            if let Err(retry_after) = census.fits(**device, limit, now) {
                findings.add(
                    Exceeded { retry_after, ..Exceeded::size(Quota::HttpDevicesPerProject, limit) },
                    false,
                );
            }
        }

        let verdict = findings.verdict();
        if let Verdict::Admit(_) = verdict {
            for (limit, is_personal) in limits() {
                if let Some(ledger) = books.ledger(limit.scope, is_personal) {
                    ledger.meter(limit).charge(charge.cost(limit.dimension), charge.excuse.as_ref(), now);
                }
            }
            if let Some((census, device)) = http_devices {
                census.count(device, now);
            }
        }
        verdict
    }
}

/// A project over its limit blocks its devices rather than punishing whichever came next.
fn is_paced(limit: &Limit, operation: Operation) -> bool {
    operation.is_always_paced()
        || (operation.can_wait() && (limit.scope == Scope::Tenant || limit.action == Action::Throttle))
}

struct Books<'a> {
    connection: Option<&'a mut Ledger>,
    device: Option<&'a mut Ledger>,
    registry: Option<&'a mut Ledger>,
    tenant: Option<TenantParts<'a>>,
}

impl Books<'_> {
    fn ledger(&mut self, scope: Scope, is_personal: bool) -> Option<&mut Ledger> {
        match scope {
            Scope::Connection => self.connection.as_deref_mut(),
            Scope::Device => self.device.as_deref_mut(),
            Scope::Registry => self.registry.as_deref_mut(),
            Scope::Tenant => Some(self.tenant.as_mut()?.own),
            Scope::Agent => self.tenant.as_mut()?.agent.as_deref_mut(),
            Scope::User => {
                let TenantParts { user, user_of_agent, unnamed_user, .. } = self.tenant.as_mut()?;
                let named = if is_personal { user_of_agent } else { user };
                named.as_deref_mut().or(unnamed_user.as_deref_mut())
            }
        }
    }
}

#[derive(Default)]
struct Findings {
    observed: Option<Exceeded>,
    /// The limit to name, and whether it only asks for a wait.
    worst: Option<(Exceeded, bool)>,
    longest_wait: Duration,
}

impl Findings {
    fn add(&mut self, exceeded: Exceeded, waits: bool) {
        let severity =
            |(exceeded, waits): (Exceeded, bool)| (!waits, exceeded.retry_after.unwrap_or(Duration::MAX));
        if self.worst.is_none_or(|worst| severity(worst) < severity((exceeded, waits))) {
            self.worst = Some((exceeded, waits));
        }
        self.longest_wait = self.longest_wait.max(exceeded.retry_after.unwrap_or_default());
    }

    fn verdict(self) -> Verdict {
        let Some((worst, waits)) = self.worst else { return Verdict::Admit(self.observed) };
        let exceeded = Exceeded { retry_after: worst.retry_after.map(|_| self.longest_wait), ..worst };
        if waits { Verdict::Wait(exceeded) } else { Verdict::Refuse(exceeded) }
    }
}
