//! The quota engine alone.

use std::hint::black_box;

use weirgate_quota::{
    Action, Charge, Dimension, Instant, Ledgers, Limit, LimitId, Limits, Operation, Scope, TenantLedger,
    Verdict, Window,
};

use crate::{Args, report};

const CALLS: u32 = 5_000_000;

pub(crate) fn run(args: &Args) {
    if !args.wants("admission/five-stacked") {
        return;
    }
    let (mut limits, mut tenant) = (Limits::default(), TenantLedger::default());
    for (number, scope, dimension, window) in [
        (1, Scope::Tenant, Dimension::Requests, Window::Second),
        (2, Scope::Tenant, Dimension::Tokens, Window::Day),
        (3, Scope::Agent, Dimension::Bytes, Window::Minute),
        (4, Scope::Agent, Dimension::Requests, Window::Hour),
        (5, Scope::User, Dimension::Tokens, Window::Hour),
    ] {
        let (id, amount, action) = (LimitId::Custom(number), 1 << 50, Action::Deny);
        limits.stack(Limit { id, scope, dimension, window, amount, action }, None);
    }
    let names: Vec<_> = (0..1_000).map(|number| format!("projects/bench/agents/{number}")).collect();
    let start = std::time::Instant::now();
    for call in 0..CALLS as usize {
        let (agent, user) = (&*names[call % 1_000], Some(&*names[call % 997]));
        let charge = Charge { tokens: 64, agent, user, ..Charge::new(Operation::Check, 256) };
        let ledgers = Ledgers { tenant: Some(&mut tenant), ..Ledgers::default() };
        let verdict = limits.admit(black_box(&charge), ledgers, Instant::from_nanos(call as u64 * 1_000));
        assert_eq!(verdict, Verdict::Admit(None));
    }
    report("admission/five-stacked", format_args!("{:.0?} each", start.elapsed() / CALLS));
}
