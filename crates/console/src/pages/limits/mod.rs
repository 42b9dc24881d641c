//! The Limits tab of a device, of an agent and of the project: each limit, with usage against it.

mod forms;

use maud::{Markup, html};
use weirgate_gateway::quota::{Action, Kind, LimitId, Quota, Scope};
use weirgate_gateway::registry::CustomLimit;
use weirgate_gateway::{DeviceName, Permission, QuotaView, Refusal, Usage, UsageSubject};

pub(super) use self::forms::{action_field, submit};
use super::consumers;
use crate::ui::chart::Chart;
use crate::ui::format::{amount, count};
use crate::ui::icons;
use crate::ui::links::{agent_label, limits_of_agent, link};
use crate::ui::widgets::{Tone, badge, card, empty, live, meter, table};
use crate::visit::Visit;

const USERS_SHOWN: u64 = 10;

/// The usage that each kind of limit on the page is drawn against.
struct Subjects {
    /// The agent's, or the project's.
    own: Usage,
    /// On the project's page, that of the busiest agent.
    busiest_agent: Option<Usage>,
    /// The chosen or busiest user's, across the project and within the agent.
    user: Option<Usage>,
    user_of_agent: Option<Usage>,
}

/// `agent` is `None` for the project. `builtin` are the rates to chart besides the custom limits.
pub(super) async fn show(visit: &Visit, agent: Option<&str>, builtin: &[Quota]) -> Result<Markup, Refusal> {
    let Visit { gateway, caller, project, .. } = visit;
    let all = gateway.project_settings(caller, project)?.limits;
    let users = gateway.top_users(caller, project, agent, consumers::ranking(visit), USERS_SHOWN).await?;
    let user = visit.query.optional("user").or(users.first().map(|top| consumers::label(&top.subject)));
    let subjects = Subjects::load(visit, agent, user).await?;

    let is_here = |limit: &&CustomLimit| limit.agent.as_deref() == agent;
    let is_inherited =
        |limit: &&CustomLimit| agent.is_some() && limit.agent.is_none() && limit.scope != Scope::Tenant;
    let mut cards = Vec::new();
    for limit in all.iter().filter(is_here).chain(all.iter().filter(is_inherited)) {
        cards.push(custom_card(visit, limit, &subjects, is_here(&limit))?);
    }
    let quotas = gateway.quotas(caller, project)?;
    let users = match agent {
        Some(agent) if DeviceName::parse(agent).is_some_and(|name| name.project == project) => {
            consumers::users(visit, &users, &link(&format!("{agent}/limits")), "")
        }
        Some(agent) => consumers::users(visit, &users, &visit.link("/agents"), agent),
        None => consumers::users(visit, &users, &visit.link("/tenant"), ""),
    };
    let body = html! {
        @if cards.is_empty() {
            div.card { (empty(icons::GAUGE, "No custom limits", "A limit caps requests, bytes or tokens, and holds for live connections at once.")) }
        }
        div.columns {
            @for card in cards { (card) }
            @for view in quotas.iter().filter(|view| builtin.contains(&view.quota)) { (builtin_card(visit, view, &subjects.own)) }
        }
        div.columns {
            (consumers::usage_card(visit, "Usage", &subjects.own))
            (card("Users", "Last 24 hours", users))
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

/// `60 requests a minute`.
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

impl Subjects {
    async fn load(visit: &Visit, agent: Option<&str>, user: Option<&str>) -> Result<Self, Refusal> {
        let Visit { gateway, caller, project, .. } = visit;
        let usage = async |subject: Option<UsageSubject>| match subject {
            Some(subject) => gateway.usage(caller, project, subject).await.map(Some),
            None => Ok(None),
        };
        let own = agent.map_or(UsageSubject::Tenant, |agent| UsageSubject::Agent(agent.into()));
        let of_agent = |(agent, user): (&str, &str)| UsageSubject::UserOfAgent {
            agent: agent.into(),
            user: user.into(),
        };
        Ok(Self {
            own: gateway.usage(caller, project, own).await?,
            busiest_agent: match agent {
                Some(_) => None,
                None => gateway.top_agents(caller, project, consumers::ranking(visit), 1).await?.pop(),
            },
            user: usage(user.map(|user| UsageSubject::User(user.into()))).await?,
            user_of_agent: usage(agent.zip(user).map(of_agent)).await?,
        })
    }

    fn counted_by(&self, limit: &CustomLimit) -> Option<&Usage> {
        match limit.scope {
            Scope::User if limit.agent.is_some() => self.user_of_agent.as_ref(),
            Scope::User => self.user.as_ref(),
            Scope::Agent if self.own.subject == UsageSubject::Tenant => self.busiest_agent.as_ref(),
            _ => Some(&self.own),
        }
    }
}

fn custom_card(
    visit: &Visit,
    limit: &CustomLimit,
    subjects: &Subjects,
    is_here: bool,
) -> Result<Markup, Refusal> {
    let usage = subjects.counted_by(limit);
    let used = |usage: &Usage| {
        visit.gateway.used_of_limit(&visit.caller, &visit.project, limit.number, &usage.subject)
    };
    let used = usage.map(used).transpose()?;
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
        div.now { span.muted { "It counts " (row.counts) ". The bars hold all accepted traffic." } }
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
                td { a.name href=(limits_of_agent(&visit.project, agent)) { (agent_label(agent)) } }
                td { (describe(limit)) " " (action_badge(limit.action)) }
                td.minor { (coverage(limit)) }
                td.minor { code { (LimitId::Custom(limit.number)) } }
            }
        }
    };
    let none = empty(icons::DEVICE, "None", "Add one on the Limits tab of a device or an agent.");
    card("Limits on single devices and agents", "", table(head, rows, none))
}
