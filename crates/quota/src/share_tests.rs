//! Three nodes spend one limit on simulated time, and settle their shares as a cluster does.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::*;

const ID: LimitId = LimitId::Custom(1);

struct Nodes {
    limits: Limits,
    ledgers: [TenantLedger; 3],
    holdings: [Option<Holding>; 3],
    ended: [Option<i64>; 3],
    admitted: Vec<u64>,
    waits: usize,
}

fn moment(millis: u64) -> Moment {
    Moment { instant: Instant::from_millis(millis), wall: millis as i64 * 1_000 }
}

impl Nodes {
    fn new(amount: u64, window: Window) -> Self {
        let (mut limits, dimension) = (Limits::default(), Dimension::Requests);
        limits.stack(
            Limit { id: ID, scope: Scope::Tenant, dimension, window, amount, action: Action::Deny },
            None,
        );
        let (ledgers, holdings, ended, admitted, waits) = Default::default();
        Self { limits, ledgers, holdings, ended, admitted, waits }
    }

    /// With `asks`, the node takes more; without, it gives way. Says whether it is short.
    fn settle(&mut self, node: usize, want: &Want, asks: Option<bool>, now: Moment) -> bool {
        let holdings = self.holdings.clone();
        let other = |at: usize| Some(Other { holding: holdings[at].as_ref()?, ended: self.ended[at] });
        let others: Vec<_> = (0..3).filter(|&at| at != node).filter_map(other).collect();
        let ledger = &mut self.ledgers[node].own;
        ledger.open_share(ID, want.allowance);
        let (_, mut stake) = ledger.stakes(now.instant).next().unwrap();
        let Some(is_first) = asks else {
            stake.give_way(want.urgency, &others, now);
            self.holdings[node] = stake.holding(None, now);
            return false;
        };
        let grant = stake.ask(want, &others, now);
        self.holdings[node] = stake.holding(Some(&grant), now);
        let is_short = grant.is_short && is_first;
        stake.accept(grant, is_short);
        is_short
    }

    fn request(&mut self, node: usize, millis: u64) -> Option<Verdict> {
        let (now, charge) = (moment(millis), Charge::new(Operation::Check, 0));
        for _ in 0..2 {
            let ledgers = Ledgers { tenant: Some(&mut self.ledgers[node]), ..Ledgers::default() };
            let mut wants = Vec::new();
            let verdict = self.limits.admit_shared(&charge, ledgers, now.instant, &mut wants);
            for want in wants {
                if self.settle(node, &want, Some(true), now) {
                    let ended = self.ended;
                    for other in (0..3).filter(|&at| at != node && ended[at].is_none()) {
                        self.settle(other, &want, None, now);
                    }
                    self.settle(node, &want, Some(false), now);
                }
            }
            if verdict.is_some() {
                self.admitted.extend((verdict == Some(Verdict::Admit(None))).then_some(millis));
                return verdict;
            }
            self.waits += 1;
        }
        None
    }

    fn fullest(&self, window: Window) -> u64 {
        let span = (window.length() - window.slack()).as_millis() as u64;
        let in_span =
            |start: usize| self.admitted[start..].partition_point(|&at| at < self.admitted[start] + span);
        (0..self.admitted.len()).map(in_span).max().unwrap_or(0) as u64
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(9), ..Default::default() })]

    #[test]
    fn nodes_together_never_admit_more_than_one_would_even_if_one_dies(
        amount in 1..60u64,
        death in 0..600usize,
        steps in prop::collection::vec((0..3usize, 0..30u64), 600),
    ) {
        let (mut nodes, mut millis) = (Nodes::new(amount, Window::Second), 1);
        for (step, (node, gap)) in steps.into_iter().enumerate() {
            millis += gap;
            if step == death {
                nodes.ended[2] = Some(moment(millis).wall);
            }
            nodes.request(if step < death { node } else { node % 2 }, millis);
        }
        prop_assert!(nodes.fullest(Window::Second) <= amount);
    }

    #[test]
    fn a_client_within_the_limit_is_never_refused_wherever_it_lands(
        amount in 1..50u64,
        landings in prop::collection::vec(0..3usize, 300),
    ) {
        let mut nodes = Nodes::new(amount, Window::Second);
        for (step, node) in landings.into_iter().enumerate() {
            let verdict = nodes.request(node, 1 + step as u64 * 1_000u64.div_ceil(amount));
            prop_assert_eq!(verdict, Some(Verdict::Admit(None)));
        }
    }

    #[test]
    fn most_of_a_limit_is_admitted_however_unevenly_demand_falls(
        weights in [0..20u64, 0..20u64, 1..20u64],
        amount in 20..300u64,
    ) {
        let (mut nodes, total) = (Nodes::new(amount, Window::Second), weights.iter().sum::<u64>());
        for millis in 1..10_000 {
            // Every other second, the demand moves to other nodes.
            let point = millis * 7_919 % total;
            let node = (0..3).find(|&node| point < weights[..=node].iter().sum()).unwrap();
            nodes.request((node + millis as usize / 2_000) % 3, millis);
        }
        prop_assert!(nodes.admitted.len() as u64 >= amount * 9, "{}", nodes.admitted.len());
        prop_assert!(nodes.fullest(Window::Second) <= amount);
    }
}

#[test]
fn under_the_limit_only_a_nodes_first_request_waits() {
    let mut nodes = Nodes::new(60_000, Window::Minute);
    for step in 0..100_000u64 {
        let node = if step % 10 < 8 { 0 } else { step as usize % 2 + 1 };
        assert_eq!(nodes.request(node, 1 + step * 6 / 5), Some(Verdict::Admit(None)));
    }
    assert_eq!(nodes.waits, 3);
}

#[test]
fn the_retry_time_counts_what_other_nodes_spent_and_a_dead_nodes_usage_stays() {
    let mut nodes = Nodes::new(200, Window::Day);
    (0..150).for_each(|step| _ = nodes.request(0, 1 + step));
    nodes.ended[0] = Some(moment(3_600_000).wall);
    (0..60).for_each(|step| _ = nodes.request(1, 3_600_000 + step));
    assert!((196..=200).contains(&nodes.admitted.len()), "{}", nodes.admitted.len());

    let Some(Verdict::Refuse(exceeded)) = nodes.request(2, 7_200_000) else { panic!("it was not refused") };
    let wait = exceeded.retry_after.unwrap();
    assert!(wait < Duration::from_secs(22 * 3_600), "{wait:?}");
    assert_eq!(nodes.request(2, 7_200_000 + wait.as_millis() as u64), Some(Verdict::Admit(None)));
}
