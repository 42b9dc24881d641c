//! The one decision: admit, wait or refuse.

use std::time::Duration;

use crate::ledger::{Needs, TenantParts};
use crate::{
    Action, Allowance, Census, Dimension, Exceeded, Excuse, Fit, Instant, LastCounted, Ledger, Limit,
    LimitId, Limits, Operation, Pool, Quota, Scope, Subject, TenantLedger, Urgency, Want,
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
        self.judge(charge, ledgers, now, None).verdict()
    }

    /// As [`admit`](Self::admit), within this node's shares. It adds to `wants` the shares to lease.
    /// `None`, with nothing charged, if the verdict depends on those.
    pub fn admit_shared(
        &self,
        charge: &Charge<'_>,
        ledgers: Ledgers<'_>,
        now: Instant,
        wants: &mut Vec<Want>,
    ) -> Option<Verdict> {
        let findings = self.judge(charge, ledgers, now, Some(wants));
        (findings.worst.is_some() || !findings.lacks_share).then(|| findings.verdict())
    }

    /// The shares to lease before a device's session begins, so that none of its messages waits for
    /// one, and whether its connect can be judged without them.
    pub fn wants_of_session(
        &self,
        device: &mut Ledger,
        tenant: &mut Ledger,
        connects: bool,
        now: Instant,
    ) -> (Vec<Want>, bool) {
        use Operation::{MqttConnect, MqttDelivery, MqttEvent, MqttState};
        let (mut wants, mut is_settled) = (Vec::new(), true);
        for operation in
            [MqttConnect, MqttEvent, MqttState, MqttDelivery].into_iter().skip(usize::from(!connects))
        {
            for limit in self.for_everyone(operation).iter().filter(|limit| limit.is_shared()) {
                let (ledger, pool) = match limit.scope {
                    Scope::Device => (&mut *device, Pool::Device),
                    Scope::Tenant => (&mut *tenant, Pool::Project(Subject::Tenant)),
                    _ => continue,
                };
                let (meter, allowance) = (ledger.meter(limit), limit.allowance());
                let (used, share) = (meter.used(now), meter.share.get_or_insert_default());
                let urgency = match (share.fit(allowance, used, 1, now), operation == MqttConnect) {
                    _ if share.is_whole(allowance) || allowance.amount == 0 => continue,
                    (fit @ (Fit::Ask | Fit::Undecided), true) => {
                        is_settled = false;
                        (fit == Fit::Ask).then_some(Urgency::Now)
                    }
                    (_, false) if pool == Pool::Device => Some(Urgency::Whole),
                    (fit, _) => (fit == Fit::Ask).then_some(Urgency::Soon),
                };
                wants.extend(urgency.map(|urgency| Want { pool, id: limit.id, allowance, cost: 1, urgency }));
            }
        }
        (wants, is_settled)
    }

    /// Charges the request unless it finds something against it.
    #[inline]
    fn judge(
        &self,
        charge: &Charge<'_>,
        ledgers: Ledgers<'_>,
        now: Instant,
        mut wants: Option<&mut Vec<Want>>,
    ) -> Findings {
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
            let mut fits = meter.fits(limit.amount, cost, now);
            if let Some(wants) = wants.as_mut().filter(|_| limit.is_shared() && fits != Err(None)) {
                let (used, allowance) = (meter.used(now), limit.allowance());
                let share = meter.share.get_or_insert_default();
                match share.fit(allowance, used, cost, now) {
                    _ if share.is_whole(allowance) => {}
                    Fit::Yes => {}
                    Fit::Full(wait) => fits = Err(Some(wait)),
                    fit => {
                        let (pool, urgency) = (books.pool(limit.scope, is_personal, charge), Urgency::Now);
                        wants.extend((fit == Fit::Ask).then_some(Want {
                            pool,
                            id: limit.id,
                            allowance,
                            cost,
                            urgency,
                        }));
                        findings.lacks_share = true;
                        continue;
                    }
                }
            }
            let Err(retry_after) = fits else { continue };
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
        let limit = self.get(Quota::HttpDevicesPerProject);
        let places = Allowance { amount: limit, window: None };
        let want_place = |urgency| {
            let id = LimitId::Builtin(Quota::HttpDevicesPerProject);
            Want { pool: Pool::Location, id, allowance: places, cost: 1, urgency }
        };
        if let Some((census, device)) = &mut http_devices {
            let mut fits = census.fits(**device, limit, now);
            if let Some(wants) = wants.as_mut().filter(|_| fits.is_ok() && !device.is_active(now)) {
                let used = census.active(now);
                match census.share.fit(places, used, 1, now) {
                    Fit::Yes => wants.extend(census.share.runs_low(used).then(|| want_place(Urgency::Soon))),
                    Fit::Full(wait) => fits = Err(Some(wait)),
                    fit => {
                        wants.extend((fit == Fit::Ask).then(|| want_place(Urgency::Now)));
                        findings.lacks_share = true;
                    }
                }
            }
            if let Err(retry_after) = fits {
                findings.add(
                    Exceeded { retry_after, ..Exceeded::size(Quota::HttpDevicesPerProject, limit) },
                    false,
                );
            }
        }

        if findings.worst.is_none() && !findings.lacks_share {
            for (limit, is_personal) in limits() {
                let Some(ledger) = books.ledger(limit.scope, is_personal) else { continue };
                let (meter, cost) = (ledger.meter(limit), charge.cost(limit.dimension));
                meter.charge(cost, charge.excuse.as_ref(), now);
                if let Some(wants) = &mut wants {
                    let used = meter.used(now);
                    if meter.share.as_mut().is_some_and(|share| share.runs_low(used)) {
                        let (pool, allowance) =
                            (books.pool(limit.scope, is_personal, charge), limit.allowance());
                        wants.push(Want { pool, id: limit.id, allowance, cost, urgency: Urgency::Soon });
                    }
                }
            }
            if let Some((census, device)) = http_devices {
                census.count(device, now);
            }
        }
        findings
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
    /// Names the ledger that [`ledger`](Self::ledger) gives.
    fn pool(&self, scope: Scope, is_personal: bool, charge: &Charge<'_>) -> Pool {
        let (agent, user) = (charge.agent, charge.user.unwrap_or_default());
        let parts = self.tenant.as_ref();
        let counted_as = if parts.is_some_and(|it| it.is_lumped) { "" } else { agent }.into();
        let subject = match scope {
            Scope::Connection | Scope::Device => return Pool::Device,
            Scope::Registry => return Pool::Registry,
            Scope::Tenant => Subject::Tenant,
            Scope::Agent => Subject::Agent(counted_as),
            Scope::User if is_personal && parts.is_some_and(|it| it.user_of_agent.is_some()) => {
                Subject::UserOfAgent(format!("{agent}\n{user}").into())
            }
            Scope::User if !is_personal && parts.is_some_and(|it| it.user.is_some()) => {
                Subject::User(user.into())
            }
            Scope::User => Subject::UnnamedUserOf(counted_as),
        };
        Pool::Project(subject.into_owned())
    }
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
    lacks_share: bool,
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
