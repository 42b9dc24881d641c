//! The Limits tab of a device, of an agent and of the project: each limit, with usage against it.

mod forms;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use maud::{Markup, html};
use weirgate_gateway::quota::{Action, Kind, LimitId, Quota, Scope};
use weirgate_gateway::registry::CustomLimit;
use weirgate_gateway::{Permission, QuotaView, Refusal, Usage, UsageSubject};

pub(super) use self::forms::{action_field, submit};
use super::consumers;
use crate::ui::chart::Chart;
use crate::ui::format::{amount, count};
use crate::ui::icons;
use crate::ui::links::{agent_label, limits_of_agent};
use crate::ui::widgets::{Tone, badge, card, empty, live, meter, table};
use crate::visit::Visit;

const USERS_SHOWN: u64 = 10;

/// `agent` is `None` for the project. `builtin` are the rates to chart besides the custom limits.
pub(super) async fn show(visit: &Visit, agent: Option<&str>, builtin: &[Quota]) -> Result<Markup, Refusal> {
    let Visit { gateway, caller, project, .. } = visit;
    let all = gateway.project_settings(caller, project)?.limits;
    let users = gateway.top_users(caller, project, agent, consumers::ranking(visit), USERS_SHOWN).await?;
    let subject = agent.map_or(UsageSubject::Tenant, |agent| UsageSubject::Agent(agent.into()));
    let own = gateway.usage(caller, project, subject).await?;

    let is_here = |limit: &&CustomLimit| limit.agent.as_deref() == agent;
    let is_inherited =
        |limit: &&CustomLimit| agent.is_some() && limit.agent.is_none() && limit.scope != Scope::Tenant;
    let (mut cards, mut charted) = (Vec::new(), HashMap::new());
    for limit in all.iter().filter(is_here).chain(all.iter().filter(is_inherited)) {
        let usage = match charted.entry((limit.scope, limit.dimension, limit.agent.is_some())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(usage_to_chart(visit, limit, agent, &own).await?),
        };
        cards.push(custom_card(visit, limit, usage.as_ref(), is_here(&limit)).await?);
    }
    let quotas = gateway.quotas(caller, project)?;
    let users = consumers::users(&users, |user| visit.link_with(&[("user", user)]));
    let body = html! {
        @if cards.is_empty() {
            div.card { (empty(icons::GAUGE, "No custom limits", "A limit caps requests, bytes or tokens, and holds for live connections at once.")) }
        }
        div.columns { @for card in cards { (card) } }
        div.columns {
            (consumers::usage_card(visit, "Usage", &own))
            (card("Users", "Last 24 hours", users))
        }
        div.columns {
            @for view in quotas.iter().filter(|view| builtin.contains(&view.quota)) { (builtin_card(visit, view, &own)) }
        }
        @if agent.is_none() { (limits_of_single_agents(visit, &all)) }
    };
    Ok(html! {
        div.section-title {
            p.muted { "Limits stack: a request must pass all of them, and one that is refused is charged to none." }
            @if visit.may(Permission::ManageLimits) { (forms::add(agent)) }
        }
        (live("limits", body))
    })
}

/// `60 requests per minute`.
pub(super) fn describe(limit: &CustomLimit) -> String {
    format!("{} per {}", amount(limit.limit, limit.dimension), limit.window)
}

/// Nothing for `deny`, which is the usual.
pub(super) fn action_badge(action: Action) -> Markup {
    match action {
        Action::Deny => html! {},
        Action::Throttle => badge(Tone::Policy, "Throttles"),
        Action::Observe => badge(Tone::Plain, "Only observes"),
    }
}

/// A limit that holds for each of many is drawn against the heaviest of them, or the chosen user.
async fn usage_to_chart(
    visit: &Visit,
    limit: &CustomLimit,
    agent: Option<&str>,
    own: &Usage,
) -> Result<Option<Usage>, Refusal> {
    let (Visit { gateway, caller, project, .. }, ranking) = (visit, consumers::ranking_by(limit.dimension));
    let user = match (limit.scope, visit.query.optional("user")) {
        (Scope::User, Some(chosen)) => chosen.to_owned(),
        (Scope::User, None) => match gateway.top_users(caller, project, agent, ranking, 1).await?.first() {
            Some(heaviest) => consumers::label(&heaviest.subject).to_owned(),
            None => return Ok(None),
        },
        (Scope::Agent, _) if agent.is_none() => {
            return Ok(gateway.top_agents(caller, project, ranking, 1).await?.pop());
        }
        _ => return Ok(Some(own.clone())),
    };
    let subject = match limit.agent.clone() {
        Some(agent) => UsageSubject::UserOfAgent { agent, user },
        None => UsageSubject::User(user),
    };
    gateway.usage(caller, project, subject).await.map(Some)
}

async fn custom_card(
    visit: &Visit,
    limit: &CustomLimit,
    usage: Option<&Usage>,
    is_here: bool,
) -> Result<Markup, Refusal> {
    let used = match usage {
        Some(usage) => Some(
            visit.gateway.used_of_limit(&visit.caller, &visit.project, limit.number, &usage.subject).await?,
        ),
        None => None,
    };
    let chart = Chart {
        periods: usage.map_or(&[], |usage| &usage.periods),
        dimension: limit.dimension,
        limit: Some((limit.limit, limit.window)),
        now: visit.now,
    };
    let aside = html! {
        @if !is_here {
            a href=(visit.link("/tenant")) { "Set for the project" }
        } @else if visit.may(Permission::ManageLimits) {
            (forms::edit(limit))
        }
    };
    let body = html! {
        p.about { code { (LimitId::Custom(limit.number)) } span { (coverage(limit)) } (action_badge(limit.action)) }
        div.now {
            @if let Some((usage, used)) = usage.zip(used) {
                span { "Used by " strong.name { (consumers::label(&usage.subject)) } " in the last " (limit.window) }
                span.muted { (count(used)) " / " (count(limit.limit)) }
                (meter(used, limit.limit))
            } @else if limit.scope == Scope::User {
                span.muted { "No user has been named. An agent's unnamed requests share one user's allowance." }
            }
        }
        (chart.draw())
    };
    Ok(card(describe(limit), aside, body))
}

fn builtin_card(visit: &Visit, view: &QuotaView, usage: &Usage) -> Markup {
    let (row, limit) = (view.quota.row(), view.setting.limit);
    let Kind::Rate { dimension, window, .. } = row.kind else { return html! {} };
    let chart = Chart { periods: &usage.periods, dimension, limit: Some((limit, window)), now: visit.now };
    let body = html! {
        p.about { code { (row.id) } span { "Built in" } (action_badge(view.setting.action)) }
        p.hint { "It allows " (count(limit)) " " (row.counts) ". The bars count every accepted request." }
        (chart.draw())
    };
    let quotas = html! { a href={ (visit.link("/tenant/quotas")) "#" (row.id) } { "Quotas" } };
    card(format!("{} per {window}", amount(limit, dimension)), quotas, body)
}

fn coverage(limit: &CustomLimit) -> &'static str {
    match (limit.scope, limit.agent.is_some()) {
        (Scope::Agent, true) => "For this agent",
        (Scope::Agent, false) => "For each device and agent",
        (Scope::User, true) => "For each of its users",
        (Scope::User, false) => "For each user across the project",
        _ => "For the whole project",
    }
}

fn limits_of_single_agents(visit: &Visit, all: &[CustomLimit]) -> Markup {
    let head = html! { th { "Device or agent" } th { "Limit" } th.minor { "Covers" } th.minor { "Id" } };
    let rows = html! {
        @for (limit, agent) in all.iter().filter_map(|limit| Some((limit, limit.agent.as_ref()?))) {
            tr {
                td { a.name href=(limits_of_agent(visit, agent)) { (agent_label(agent)) } }
                td { (describe(limit)) " " (action_badge(limit.action)) }
                td.minor { (coverage(limit)) }
                td.minor { code { (LimitId::Custom(limit.number)) } }
            }
        }
    };
    let none = empty(icons::DEVICE, "None", "Add one on the Limits tab of a device or an agent.");
    card("Limits on single devices and agents", "", table(head, rows, none))
}
