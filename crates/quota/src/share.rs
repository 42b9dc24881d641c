//! One limit, spent on several nodes.
//!
//! Each node holds a share, and keeps its own sliding window within that share. The shares never add
//! up to more than the limit, so neither does any window of all nodes together. A node changes its
//! share only while it has every other node's [`Holding`] before it, and nobody else can write one.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Instant, LimitId, Subject, Window};

/// How soon to ask again for a share that another node holds unspent and has not given up.
const UNDECIDED: Duration = Duration::from_millis(100);
/// A node that still waits renews its claim sooner than this.
const CLAIM_LASTS: Duration = Duration::from_millis(1_200);
/// Under a smaller part of a limit than this, nodes do not take turns: the first to ask is served.
const SMALLEST_CLAIM: u64 = 10;

/// What is shared out: a rate or, with no window, a count of things that are open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    pub amount: u64,
    pub window: Option<Window>,
}

/// Whose limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pool {
    Device,
    Registry,
    Location,
    Project(Subject<'static>),
}

/// A share that this node needs, or needs more of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    pub pool: Pool,
    pub id: LimitId,
    pub allowance: Allowance,
    pub cost: u64,
    pub urgency: Urgency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Urgency {
    /// The share runs low. Nothing waits yet.
    Soon,
    Now,
    /// The device has connected here, so no other node is likely to need any.
    Whole,
}

/// This node's part of one limit.
#[derive(Debug, Default)]
pub struct Share {
    /// It is void under any other.
    allowance: Option<Allowance>,
    amount: u64,
    /// More is asked for once less than this is left.
    low_water: u64,
    /// What this node is waiting for, and until when others must leave that free.
    claim: (u64, Instant),
    shortage: Option<Shortage>,
}

/// Why there was no more to be had, which is not asked again for a moment.
#[derive(Clone, Copy, Debug)]
struct Shortage {
    cost: u64,
    until: Instant,
    /// When the limit has room. `None` if it has, but another node holds that room.
    retry_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    Yes,
    /// The nodes together have spent the limit. It has room after this long.
    Full(Duration),
    /// This node must lease more before it knows.
    Ask,
    Undecided,
}

/// One reading of this node's clock, and of the wall clock in microseconds, which all nodes share.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub instant: Instant,
    pub wall: i64,
}

/// A share as other nodes see it. It is stored in this shape.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub share: u64,
    pub used: u64,
    pub window: Option<Window>,
    /// When each part of `used` leaves the window.
    pub expiries: Vec<(i64, u64)>,
    pub claim: (u64, i64),
}

/// Another node's holding, and when that node ended if it has.
#[derive(Clone, Copy, Debug)]
pub struct Other<'a> {
    pub holding: &'a Holding,
    pub ended: Option<i64>,
}

/// A share, and what has been spent of it.
#[derive(Debug)]
pub struct Stake<'a> {
    pub(crate) share: &'a mut Share,
    pub(crate) used: u64,
    pub(crate) expiries: Vec<(Instant, u64)>,
}

/// A new share. It may be spent only once the other nodes can see it.
#[derive(Debug)]
pub struct Grant {
    share: Share,
    /// Whether it would pay to have the other nodes give way.
    pub is_short: bool,
}

impl Moment {
    fn wall_of(self, time: Instant) -> i64 {
        self.wall.saturating_add(time.since(self.instant).as_micros() as i64)
    }

    fn instant_of(self, time: i64) -> Instant {
        self.instant + Duration::from_micros(time.saturating_sub(self.wall).max(0) as u64)
    }
}

impl Allowance {
    /// What a node holds unspent counts as spent if it dies, so a long window allows little.
    fn largest_spare(self) -> u64 {
        match self.window {
            Some(Window::Second) => self.amount,
            Some(Window::Minute) | None => self.amount / 8,
            Some(Window::Hour | Window::Day) => self.amount / 100,
        }
    }

    /// How long a node takes "full" for an answer. The others' usage can only be estimated.
    fn recheck(self) -> Duration {
        Duration::from_millis(if self.window == Some(Window::Second) { 100 } else { 500 })
    }
}

impl Share {
    pub fn fit(&self, allowance: Allowance, used: u64, cost: u64, now: Instant) -> Fit {
        if self.allowance != Some(allowance) {
            return Fit::Ask;
        }
        if used.saturating_add(cost) <= self.amount {
            return Fit::Yes;
        }
        match self.shortage.filter(|shortage| now < shortage.until && cost <= shortage.cost) {
            Some(Shortage { retry_at: Some(at), until, .. }) => Fit::Full(at.max(until).since(now)),
            Some(_) => Fit::Undecided,
            None => Fit::Ask,
        }
    }

    /// Says so once.
    pub fn runs_low(&mut self, used: u64) -> bool {
        let is_low = self.amount.saturating_sub(used) < self.low_water;
        self.low_water *= u64::from(!is_low);
        is_low
    }

    pub(crate) fn is_whole(&self, allowance: Allowance) -> bool {
        self.allowance == Some(allowance) && self.amount == allowance.amount
    }

    /// As the share of a count, of which `used` are open.
    pub fn stake(&mut self, used: u64) -> Stake<'_> {
        Stake { share: self, used, expiries: Vec::new() }
    }
}

impl Other<'_> {
    /// The most that it can have in its window.
    pub fn held(&self, wall: i64) -> u64 {
        match self.ended {
            None => self.holding.share.max(self.holding.used),
            Some(_) => sum(self.expiries().filter(|(at, _)| *at > wall).map(|(_, amount)| amount)),
        }
    }

    fn claimed(&self, wall: i64) -> u64 {
        let (claim, until) = self.holding.claim;
        self.held(wall).max(if self.ended.is_none() && wall < until { claim } else { 0 })
    }

    /// What a node did not account for, it may have spent in its last moment.
    fn expiries(&self) -> impl Iterator<Item = (i64, u64)> {
        let Holding { share, window, expiries, .. } = self.holding;
        let last = self.ended.zip(*window).map(|(ended, window)| {
            let known = sum(expiries.iter().filter(|(at, _)| *at > ended).map(|(_, amount)| *amount));
            (ended.saturating_add(window.length().as_micros() as i64), share.saturating_sub(known))
        });
        expiries.iter().copied().chain(last)
    }
}

fn sum(amounts: impl Iterator<Item = u64>) -> u64 {
    amounts.fold(0, u64::saturating_add)
}

/// The most that one node may hold beside `others`, and an even part of the limit.
fn room(limit: u64, others: &[Other<'_>], wall: i64) -> (u64, u64) {
    let even = limit / (1 + others.iter().filter(|other| other.ended.is_none()).count() as u64);
    let free = limit.saturating_sub(sum(others.iter().map(|other| other.held(wall))));
    let unclaimed = limit.saturating_sub(sum(others.iter().map(|other| other.claimed(wall))));
    (free.min(unclaimed.max(even)), even)
}

impl Stake<'_> {
    /// Works out a share that meets `want`. If that is a smaller one, it holds at once.
    pub fn ask(&mut self, want: &Want, others: &[Other<'_>], now: Moment) -> Grant {
        let (allowance, need) = (want.allowance, self.used.saturating_add(want.cost));
        let (room, even) = room(allowance.amount, others, now.wall);
        let beyond = room.saturating_sub(need);
        let spare = if want.urgency == Urgency::Whole { beyond } else { beyond / 2 };
        let spare = spare.min(allowance.largest_spare());
        let (amount, low_water) = (need.saturating_add(spare).min(room), spare / 2);
        let mut share = Share { allowance: Some(allowance), amount, low_water, ..Share::default() };
        if amount < need && want.urgency == Urgency::Now {
            share.shortage = Some(self.shortage(want, others, now));
            if even >= SMALLEST_CLAIM {
                share.claim = (need.saturating_mul(2).min(even), now.instant + CLAIM_LASTS);
            }
        }
        if amount == allowance.amount {
            share.low_water = 0;
        }
        self.share.amount = self.share.amount.min(amount);

        let live = others.iter().filter(|other| other.ended.is_none()).map(|other| other.holding);
        let is_short = match want.urgency {
            Urgency::Soon => {
                live.clone().any(|it| it.share.saturating_sub(it.used) > spare.saturating_mul(2))
            }
            Urgency::Now => amount < need,
            Urgency::Whole => true,
        };
        Grant { share, is_short: is_short && live.clone().any(|it| it.share.max(it.used) > 0) }
    }

    /// Lets go of all or half of what is unspent, and of what others have a claim to.
    pub fn give_way(&mut self, urgency: Urgency, others: &[Other<'_>], now: Moment) {
        let Some(allowance) = self.share.allowance else { return };
        let kept = if urgency == Urgency::Soon { self.share.amount.saturating_sub(self.used) / 2 } else { 0 };
        let (room, _) = room(allowance.amount, others, now.wall);
        self.share.amount = self.share.amount.min(self.used.saturating_add(kept)).min(room);
        self.share.low_water = kept / 2;
    }

    /// Lets go of what has slid out of the window, but for the spare that a node may hold.
    pub fn trim(&mut self) {
        let spare = self.share.allowance.map_or(0, Allowance::largest_spare);
        self.share.amount = self.share.amount.min(self.used.saturating_add(spare));
    }

    /// What to tell the other nodes. `None` if this one holds nothing.
    pub fn holding(&self, grant: Option<&Grant>, now: Moment) -> Option<Holding> {
        let share = grant.map_or(&*self.share, |grant| &grant.share);
        let (claim, until) = share.claim;
        let holding = Holding {
            share: share.amount,
            used: self.used,
            window: share.allowance?.window,
            expiries: self.expiries.iter().map(|&(at, amount)| (now.wall_of(at), amount)).collect(),
            claim: if now.instant < until { (claim, now.wall_of(until)) } else { (0, 0) },
        };
        (holding.share > 0 || holding.used > 0 || holding.claim.0 > 0).then_some(holding)
    }

    /// With `asks_again`, the other nodes have yet to give way, so a shortage proves nothing.
    pub fn accept(&mut self, grant: Grant, asks_again: bool) {
        *self.share = grant.share;
        self.share.shortage.take_if(|_| asks_again);
    }

    fn shortage(&self, want: &Want, others: &[Other<'_>], now: Moment) -> Shortage {
        let (allowance, cost) = (want.allowance, want.cost);
        let over = |amounts: u64| {
            amounts.saturating_add(self.used).saturating_add(cost).saturating_sub(allowance.amount)
        };
        let spent = |it: &Other<'_>| if it.ended.is_some() { it.held(now.wall) } else { it.holding.used };
        let is_held_idle = over(sum(others.iter().map(|other| other.held(now.wall)))) > 0;
        if over(sum(others.iter().map(spent))) == 0 && is_held_idle {
            return Shortage { cost, until: now.instant + UNDECIDED, retry_at: None };
        }

        let theirs = others.iter().flat_map(Other::expiries).filter(|(at, _)| *at > now.wall);
        let theirs = theirs.map(|(at, amount)| (now.instant_of(at), amount));
        let mut expiries: Vec<_> = theirs.chain(self.expiries.iter().copied()).collect();
        expiries.sort_unstable();
        let mut left = sum(expiries.iter().map(|(_, amount)| *amount));
        let mut retry_at = now.instant;
        for (at, amount) in expiries {
            if left.saturating_add(cost) > allowance.amount {
                (retry_at, left) = (at, left.saturating_sub(amount));
            }
        }
        let recheck = allowance.recheck();
        let until = retry_at.clamp(now.instant + recheck / 5, now.instant + recheck);
        Shortage { cost, until, retry_at: Some(retry_at) }
    }
}
