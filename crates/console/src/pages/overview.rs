//! A project at a glance.

use maud::{Markup, html};
use weirgate_gateway::quota::{Quota, Scope};
use weirgate_gateway::{
    ActivityFilter, Entry, Permission, ProjectReport, QuotaView, Refusal, Status, Usage, UsageSubject,
};

use super::{activity, consumers, limits, welcome};
use crate::ui::format::{bytes, compact, count, counted};
use crate::ui::icons;
use crate::ui::layout::{Page, Section};
use crate::ui::links::with_query;
use crate::ui::widgets::{Tone, badge, card, empty, heading, live, meter, percent, stat};
use crate::visit::Visit;

const ROWS: usize = 5;
/// How far back the lists of refusals look.
const REFUSALS_READ: usize = 200;

pub(crate) async fn show(visit: &Visit) -> Result<Page, Refusal> {
    let Visit { gateway, caller, project, .. } = visit;
    let report = gateway.report(caller, project)?;
    let usage = gateway.usage(caller, project, UsageSubject::Tenant).await?;
    if report.devices == 0 && usage.periods.is_empty() {
        return Ok(welcome::show(visit, Some(project)));
    }
    let quotas = gateway.quotas(caller, project)?;
    let ranking = consumers::ranking(visit);
    let agents = gateway.top_agents(caller, project, ranking, ROWS as u64).await?;
    let users = gateway.top_users(caller, project, None, ranking, ROWS as u64).await?;
    let refusals = if visit.may(Permission::ViewActivity) {
        recent_refusals(visit).await?
    } else {
        html! {}
    };
    let all_quotas = html! { a href=(visit.link("/tenant/quotas")) { "All quotas" } };
    let body = html! {
        (totals(&report, &usage, &quotas))
        div.columns.wide-first {
            (consumers::usage_card(visit, "Traffic", &usage))
            (card("Nearest their limit", all_quotas, nearest_limits(visit, &quotas).await?))
        }
        (refusals)
        div.columns {
            (card("Top devices and agents", "Last 24 hours", consumers::agents(visit, &agents)))
            (card("Top users", "Last 24 hours", consumers::users(&users, |user| with_query(&visit.link("/tenant"), &[("user", user)]))))
        }
    };
    let content = html! { (heading(&[], "Overview", "", html! {})) (live("overview", body)) };
    Ok(Page::new(Section::Overview, "Overview", content))
}

fn totals(report: &ProjectReport, usage: &Usage, quotas: &[QuotaView]) -> Markup {
    let [requests, size, _, refused] = usage.totals;
    let events = quotas.iter().find(|view| view.quota == Quota::EventsPerProject).and_then(|view| view.usage);
    let online = format!("of {}; {} more on HTTP", count(report.devices), count(report.http_devices));
    let share = match percent(refused, requests.saturating_add(refused).max(1)) {
        ..0.1 if refused > 0 => "under 0.1% of requests".into(),
        share => format!("{share:.1}% of requests"),
    };
    html! {
        div.stats {
            (stat("Devices online", &count(report.mqtt_connections), online))
            (stat("Events, last minute", &count(events.unwrap_or_default()), format!("{} stored", bytes(report.stored_bytes))))
            (stat("Accepted, 24 hours", &compact(requests), format!("{} of payload", bytes(size))))
            (stat("Refused, 24 hours", &compact(refused), share))
        }
    }
}

/// Built-in quotas and custom limits that the whole project shares, fullest first.
async fn nearest_limits(visit: &Visit, quotas: &[QuotaView]) -> Result<Markup, Refusal> {
    let Visit { gateway, caller, project, .. } = visit;
    let builtin = |view: &QuotaView| {
        let label = html! { a href={ (visit.link("/tenant/quotas")) "#" (view.quota) } { (view.quota) } };
        Some((label, view.usage?, view.setting.limit))
    };
    let mut rows: Vec<_> = quotas.iter().filter_map(builtin).collect();
    for limit in
        gateway.project_settings(caller, project)?.limits.iter().filter(|it| it.scope == Scope::Tenant)
    {
        let label = html! { a href=(visit.link("/tenant")) { (limits::describe(limit)) } };
        rows.push((
            label,
            gateway.used_of_limit(caller, project, limit.number, &UsageSubject::Tenant).await?,
            limit.limit,
        ));
    }
    rows.sort_by(|a, b| percent(b.1, b.2).total_cmp(&percent(a.1, a.2)));
    Ok(html! {
        ul.gauges {
            @for (label, used, limit) in rows.into_iter().take(ROWS) {
                li { (label) span.muted { (compact(used)) " / " (compact(limit)) } (meter(used, limit)) }
            }
        }
    })
}

async fn recent_refusals(visit: &Visit) -> Result<Markup, Refusal> {
    let filter =
        ActivityFilter { status: Some(Status::Denied), page_size: REFUSALS_READ, ..Default::default() };
    let page = visit.gateway.activity(&visit.caller, &visit.project, &filter).await?;
    let none =
        if page.has_more { format!("None among the last {}", page.items.len()) } else { "None".into() };
    let list = |title: &str, tone: Tone, when_empty: &str| {
        let is_ours = |entry: &&Entry| entry.reason.is_some_and(|reason| activity::kind(reason).0 == tone);
        // One line for each sender, so that a noisy one hides no other.
        let mut latest: Vec<&Entry> = Vec::new();
        for entry in page.items.iter().filter(is_ours) {
            if latest.iter().all(|seen| {
                (&seen.device, &seen.agent, &seen.token) != (&entry.device, &entry.agent, &entry.token)
            }) {
                latest.push(entry);
            }
        }
        let body = html! {
            @if latest.is_empty() { (empty(icons::CHECK, &none, when_empty)) }
            ul.refusals { @for entry in latest.iter().take(3) { (activity::brief(visit, entry)) } }
        };
        card(
            title,
            html! { @if !latest.is_empty() { (badge(tone, &counted(latest.len() as u64, "sender"))) } },
            body,
        )
    };
    Ok(html! {
        div.section-title {
            h2 { "Recent refusals" }
            a href={ (visit.link("/activity")) "?status=DENIED" } { "All refusals" }
        }
        div.columns.three {
            (list("Over a quota", Tone::Warn, "Whoever goes over a rate, a size or a count shows here."))
            (list("Against policy", Tone::Policy, "Blocked devices and forbidden topics show here."))
            (list("Sign-in and protocol", Tone::Bad, "Wrong keys, wrong clocks and bad packets show here."))
        }
    })
}
