//! Who uses how much. The query's `by` chooses what is charted and ranked.

use maud::{Markup, html};
use weirgate_gateway::quota::Dimension;
use weirgate_gateway::registry::Ranking;
use weirgate_gateway::{Usage, UsageSubject};

use crate::ui::chart::Chart;
use crate::ui::format::{bytes, compact};
use crate::ui::icons;
use crate::ui::links::{agent_label, limits_of_agent};
use crate::ui::widgets::{card, choices, empty, table};
use crate::visit::Visit;

fn dimension(visit: &Visit) -> Dimension {
    visit.query.word("by").unwrap_or(Dimension::Requests)
}

pub(super) fn ranking(visit: &Visit) -> Ranking {
    ranking_by(dimension(visit))
}

pub(super) fn ranking_by(dimension: Dimension) -> Ranking {
    match dimension {
        Dimension::Requests => Ranking::Requests,
        Dimension::Bytes => Ranking::Bytes,
        Dimension::Tokens => Ranking::Tokens,
    }
}

pub(super) fn dimension_choices(visit: &Visit) -> Markup {
    choices(visit, "by", &[("", "Requests"), ("bytes", "Bytes"), ("tokens", "Tokens")])
}

pub(super) fn usage_card(visit: &Visit, title: &str, usage: &Usage) -> Markup {
    let chart = Chart { periods: &usage.periods, dimension: dimension(visit), limit: None, now: visit.now };
    card(title, dimension_choices(visit), chart.draw())
}

/// The user's or the agent's name.
pub(super) fn label(subject: &UsageSubject) -> &str {
    match subject {
        UsageSubject::Tenant => "the project",
        UsageSubject::Agent(agent) => agent_label(agent),
        UsageSubject::User(user) | UsageSubject::UserOfAgent { user, .. } => user,
    }
}

pub(super) fn agents(visit: &Visit, agents: &[Usage]) -> Markup {
    let link = |subject: &UsageSubject| match subject {
        UsageSubject::Agent(agent) => limits_of_agent(visit, agent),
        _ => visit.link("/tenant"),
    };
    ranked(
        agents,
        link,
        empty(icons::DEVICE, "No traffic yet", "The heaviest senders of the last 24 hours show here."),
    )
}

/// `link` is given a user's name.
pub(super) fn users(users: &[Usage], link: impl Fn(&str) -> String) -> Markup {
    let how = html! {
        "An agent names its user in the header or MQTT 5 property " code { "X-RenLayer-User" } ", or in "
        code { ":checkLimits" } "."
    };
    ranked(users, |subject| link(label(subject)), empty(icons::AGENT, "No users named", how))
}

fn ranked(all: &[Usage], link: impl Fn(&UsageSubject) -> String, otherwise: Markup) -> Markup {
    let head = html! {
        th { "Name" } th.number { "Requests" } th.number.minor { "Bytes" } th.number { "Tokens" } th.number { "Refused" }
    };
    let rows = html! {
        @for Usage { subject, totals: [requests, size, tokens, refused], .. } in all {
            tr {
                td { a.name href=(link(subject)) { (label(subject)) } }
                td.number { (compact(*requests)) }
                td.number.minor { (bytes(*size)) }
                td.number { (compact(*tokens)) }
                td.number.(if *refused > 0 { "alarming" } else { "muted" }) { (compact(*refused)) }
            }
        }
    };
    table(head, rows, otherwise)
}
