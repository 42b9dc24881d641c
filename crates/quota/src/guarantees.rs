//! The seven guarantees of docs/quotas.md, each against a model that keeps every timestamp.

use std::sync::Mutex;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::ledger::MAX_NAMES;
use crate::*;

fn custom(id: u32, scope: Scope, dimension: Dimension, window: Window, amount: u64) -> Limit {
    Limit { id: LimitId::Custom(id), scope, dimension, window, amount, action: Action::Deny }
}

fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000) as u64
}

struct Project {
    limits: Limits,
    ledger: TenantLedger,
}

impl Project {
    fn with(stacked: &[Limit]) -> Self {
        let mut limits = Limits::default();
        stacked.iter().for_each(|&limit| limits.stack(limit, None));
        Self { limits, ledger: TenantLedger::default() }
    }

    fn admit(&mut self, charge: Charge<'_>, at: u64) -> Verdict {
        let ledgers = Ledgers { tenant: Some(&mut self.ledger), ..Ledgers::default() };
        self.limits.admit(&charge, ledgers, Instant::from_millis(at))
    }

    fn admits(&mut self, charge: Charge<'_>, at: u64) -> bool {
        matches!(self.admit(charge, at), Verdict::Admit(_))
    }
}

fn call(agent: &str, tokens: u64) -> Charge<'_> {
    Charge { agent, tokens, ..Charge::new(Operation::Check, 0) }
}

/// The model: the cost of everything in `log` during the `span` milliseconds up to `at`.
fn within(log: &[(u64, u64)], at: u64, span: u64) -> u64 {
    log.iter().filter(|(time, _)| *time <= at && at - time < span).map(|(_, cost)| cost).sum()
}

/// Turns gaps, in thousandths of a window, into times.
fn schedule(steps: &[(u64, u64)], window: Window) -> Vec<(u64, u64)> {
    let mut at = 0;
    let advance = |&(gap, cost): &(u64, u64)| {
        at += gap * window.length().as_secs();
        (at, cost)
    };
    steps.iter().map(advance).collect()
}

/// Delays each request just enough that no window holds more than `amount`.
fn keeping_to(amount: u64, window: Window, wanted: &[(u64, u64)]) -> Vec<(u64, u64)> {
    let length = millis(window.length());
    let mut sent: Vec<(u64, u64)> = Vec::new();
    for &(wish, cost) in wanted {
        let earliest = wish.max(sent.last().map_or(0, |last| last.0));
        let candidates = [earliest].into_iter().chain(sent.iter().map(|(time, _)| time + length));
        let at =
            candidates.filter(|&at| at >= earliest).find(|&at| within(&sent, at, length) + cost <= amount);
        sent.push((at.unwrap(), cost));
    }
    sent
}

/// Reads `sent` as a connection does, but not during `stalls`. Gives how many were admitted before
/// the first refusal.
fn read_with_stalls(amount: u64, sent: &[u64], stalls: &[(u64, u64)]) -> usize {
    let mut project = Project::with(&[custom(1, Scope::Agent, Dimension::Requests, Window::Second, amount)]);
    let (mut backlog, mut now) = (Backlog::default(), 0);
    for (index, &sent_at) in sent.iter().enumerate() {
        if sent_at > now {
            backlog.drained(Instant::from_millis(now));
            now = sent_at;
        }
        let arrived = stalls
            .iter()
            .fold(sent_at, |at, &(from, until)| if (from..until).contains(&at) { until } else { at });
        loop {
            for &(from, until) in stalls {
                if (from..until).contains(&now) {
                    backlog.stalled(Instant::from_millis(from));
                    now = until;
                }
            }
            let excuse = backlog.excuse(Instant::from_millis(arrived), Instant::from_millis(now));
            match project.admit(Charge { excuse, ..call("a", 0) }, now) {
                Verdict::Admit(_) => break,
                Verdict::Refuse(_) => return index,
                Verdict::Wait(exceeded) => {
                    backlog.paced(Instant::from_millis(now));
                    now += millis(exceeded.retry_after.unwrap());
                }
            }
        }
    }
    sent.len()
}

fn windows() -> impl Strategy<Value = Window> {
    proptest::sample::select(Window::ALL)
}

fn steps() -> impl Strategy<Value = Vec<(u64, u64)>> {
    vec((prop_oneof![3 => Just(0u64), 3 => 0..60u64, 1 => 0..1200u64], 1..=5u64), 1..120)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn windows_slide(window in windows(), amount in 5..40u64, steps in steps()) {
        let mut project = Project::with(&[custom(1, Scope::Agent, Dimension::Tokens, window, amount)]);
        let (length, slack) = (millis(window.length()), millis(window.slack()));
        let mut admitted = Vec::new();
        for (at, cost) in schedule(&steps, window) {
            if project.admits(call("a", cost), at) {
                admitted.push((at, cost));
                prop_assert!(within(&admitted, at, length - slack + 1) <= amount);
            } else {
                prop_assert!(within(&admitted, at, length) + cost > amount, "refused within the limit");
            }
        }
    }

    #[test]
    fn a_good_client_is_never_refused(
        window in windows(),
        amount in 5..40u64,
        steps in steps(),
        delays in vec(prop_oneof![Just(0u64), Just(50), 0..=50u64], 120),
    ) {
        let mut project = Project::with(&[custom(1, Scope::Agent, Dimension::Tokens, window, amount)]);
        let sent = keeping_to(amount, window, &schedule(&steps, window));
        let mut arrivals: Vec<_> = sent.iter().zip(delays).map(|(&(at, cost), delay)| (at + delay, cost)).collect();
        arrivals.sort_unstable();
        for (at, cost) in arrivals {
            prop_assert!(project.admits(call("a", cost), at));
        }
    }

    #[test]
    fn our_slowness_is_not_their_fault(
        amount in 1..20u64,
        steps in steps(),
        stalls in vec((0..20_000u64, 101..8_000u64), 1..4),
    ) {
        let wanted: Vec<_> = schedule(&steps, Window::Second).into_iter().map(|(at, _)| (at, 1)).collect();
        let sent: Vec<_> = keeping_to(amount, Window::Second, &wanted).into_iter().map(|(at, _)| at).collect();
        let mut stalls: Vec<_> = stalls.into_iter().map(|(from, length)| (from, from + length)).collect();
        stalls.sort_unstable();
        prop_assert_eq!(read_with_stalls(amount, &sent, &stalls), sent.len());
    }

    #[test]
    fn a_stall_earns_its_own_length_but_does_not_excuse_a_flood(amount in 10..50u64, stall in 101..3_000u64) {
        let earned = (amount + amount * stall / 1000) as usize;
        let admitted = read_with_stalls(amount, &vec![1; 100 * earned], &[(0, stall)]);
        prop_assert!((earned..=earned + amount as usize + 3).contains(&admitted), "{admitted} against {earned}");
    }

    #[test]
    fn a_request_is_charged_to_all_limits_or_none(requests in vec((0..3usize, 1..=5u64), 1..100)) {
        let mut project = Project::with(&[
            custom(1, Scope::Tenant, Dimension::Tokens, Window::Minute, 60),
            custom(2, Scope::Agent, Dimension::Requests, Window::Minute, 8),
        ]);
        let (mut tokens, mut calls) = (0, [0; 3]);
        for (agent, cost) in requests {
            let fits = tokens + cost <= 60 && calls[agent] < 8;
            prop_assert_eq!(project.admits(call(["a", "b", "c"][agent], cost), 0), fits);
            if fits {
                (tokens, calls[agent]) = (tokens + cost, calls[agent] + 1);
            }
            prop_assert_eq!(project.ledger.own.used(LimitId::Custom(1), Instant::default()), tokens);
        }
    }

    #[test]
    fn the_retry_time_is_honest(steps in steps()) {
        let mut project = Project::with(&[
            custom(1, Scope::Agent, Dimension::Tokens, Window::Second, 4),
            custom(2, Scope::Tenant, Dimension::Requests, Window::Minute, 9),
        ]);
        let mut now = 0;
        for (gap, cost) in steps {
            now += gap;
            let Verdict::Refuse(exceeded) = project.admit(call("a", cost), now) else { continue };
            prop_assert_eq!(exceeded.retry_after.is_none(), cost > 4);
            if let Some(wait) = exceeded.retry_after {
                now += millis(wait);
                prop_assert!(!project.admits(call("a", cost), now - 1));
                prop_assert!(project.admits(call("a", cost), now));
            }
        }
    }

    #[test]
    fn neither_swapping_the_limits_nor_a_restart_resets_usage(steps in steps(), cut in 0..120usize) {
        let limit = custom(1, Scope::Agent, Dimension::Tokens, Window::Hour, 30);
        let (mut steady, mut restarted) = (Project::with(&[limit]), Project::with(&[limit]));
        for (index, (at, cost)) in schedule(&steps, Window::Hour).into_iter().enumerate() {
            if index == cut {
                let before = std::mem::replace(&mut restarted, Project::with(&[limit]));
                before.ledger.long_usage(Instant::default(), |subject, _, history| {
                    restarted.ledger.restore(subject, &limit, &history);
                });
            }
            restarted.limits = Project::with(&[limit]).limits;
            prop_assert_eq!(restarted.admit(call("a", cost), at), steady.admit(call("a", cost), at));
        }
    }

    #[test]
    fn memory_follows_the_active_subjects(names in vec(0..50u32, 1..100)) {
        let mut project = Project::with(&[custom(1, Scope::User, Dimension::Requests, Window::Second, 5)]);
        let times = (0..).step_by(40);
        let log: Vec<(u64, String)> = times.zip(names.iter().map(u32::to_string)).collect();
        for (index, (at, name)) in log.iter().enumerate() {
            project.admit(Charge { user: Some(name), ..call("a", 0) }, *at);
            project.ledger.prune(Instant::from_millis(*at));
            let recent = log[..=index].iter().filter(|(time, _)| at - time < 1000).count();
            prop_assert!(project.ledger.subjects() <= recent);
        }
    }

    #[test]
    fn the_census_counts_each_active_device_once(visits in vec((0..40u64, 0..8usize), 1..200)) {
        let limits = Limits::new(|quota| {
            let limit = if quota == Quota::HttpDevicesPerProject { 5 } else { quota.row().default };
            Setting { limit, action: Action::Deny }
        });
        let (mut census, mut marks) = (Census::default(), [LastCounted::default(); 8]);
        let (mut seen, mut now) = ([None; 8], 0);
        for (gap, device) in visits {
            now += gap * 1000;
            let is_active = |seen: &Option<u64>| seen.is_some_and(|at| now - at < 300_000);
            let fits = is_active(&seen[device]) || seen.iter().filter(|seen| is_active(seen)).count() < 5;
            let ledgers = Ledgers { http_devices: Some((&mut census, &mut marks[device])), ..Ledgers::default() };
            let verdict = limits.admit(&Charge::new(Operation::HttpEvent, 1), ledgers, Instant::from_millis(now));
            prop_assert_eq!(verdict == Verdict::Admit(None), fits);
            if fits {
                seen[device] = Some(now);
            }
        }
    }
}

#[test]
fn concurrent_callers_never_overspend_or_lose_a_charge() {
    let project = Mutex::new(Project::with(&[
        custom(1, Scope::Tenant, Dimension::Requests, Window::Second, 100),
        custom(2, Scope::Agent, Dimension::Requests, Window::Second, 10),
    ]));
    std::thread::scope(|scope| {
        for agent in ["a", "b", "c", "d"] {
            let project = &project;
            scope.spawn(move || {
                assert_eq!(
                    (0..200).filter(|_| project.lock().unwrap().admits(call(agent, 0), 0)).count(),
                    10
                );
            });
        }
    });
    assert_eq!(project.lock().unwrap().ledger.own.used(LimitId::Custom(1), Instant::default()), 40);
}

#[test]
fn made_up_names_share_one_allowance_past_the_cap() {
    let mut project = Project::with(&[custom(1, Scope::User, Dimension::Requests, Window::Hour, 3)]);
    let names = (0..MAX_NAMES + 1000).map(|number| number.to_string());
    let admitted =
        names.filter(|name| project.admits(Charge { user: Some(name), ..call("a", 0) }, 0)).count();
    assert_eq!(admitted, MAX_NAMES + 3);
    assert_eq!(project.ledger.subjects(), MAX_NAMES + 1);
}

#[test]
fn an_unused_stall_is_forfeited_once_the_socket_is_drained() {
    let sent: Vec<u64> = [1].into_iter().chain([5_001; 300]).collect();
    assert!(read_with_stalls(10, &sent, &[(0, 5_000)]) <= 21);
}

#[test]
fn observe_admits_and_names_the_limit() {
    let limit =
        Limit { action: Action::Observe, ..custom(1, Scope::Agent, Dimension::Requests, Window::Day, 1) };
    let mut project = Project::with(&[limit]);
    assert_eq!(project.admit(call("a", 0), 0), Verdict::Admit(None));
    assert!(
        matches!(project.admit(call("a", 0), 1), Verdict::Admit(Some(exceeded)) if exceeded.id == limit.id)
    );
}
