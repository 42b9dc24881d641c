//! What happened and why: the project's history, and the list that devices and agents show too.

use maud::{Markup, html};
use weirgate_gateway::{ActivityFilter, DeviceName, Entry, EventType, Permission, Reason, Refusal, Status};

use crate::ui::format::{count, relative};
use crate::ui::icons;
use crate::ui::layout::{Page, Section};
use crate::ui::links::{agent_label, limits_of_agent, link};
use crate::ui::widgets::{Tone, badge, card, choices, empty, heading, live, pager};
use crate::visit::{PAGE_SIZE, Visit};

pub(crate) async fn show(visit: &Visit) -> Result<Page, Refusal> {
    let is_strangers = visit.query.is_checked("strangers");
    let history =
        history(visit, if is_strangers { "-" } else { &visit.project }, ActivityFilter::default()).await?;
    let about = match is_strangers {
        true => "Connections and calls that named no known project, such as failed TLS handshakes.",
        false => "Connects, disconnects, refusals and admin changes, newest first.",
    };
    let whose = html! {
        @if visit.caller.is_owner() { (choices(visit, "strangers", &[("", "This project"), ("1", "No project")])) }
    };
    Ok(Page::new(Section::Activity, "Activity", html! { (heading(&[], "Activity", about, whose)) (history) }))
}

/// One page of entries, narrowed by the status in the query.
pub(crate) async fn history(visit: &Visit, project: &str, whose: ActivityFilter) -> Result<Markup, Refusal> {
    let status = Status::ALL.into_iter().find(|status| status.as_str() == visit.query.text("status"));
    let before = visit.query.text("after").parse().ok();
    let filter = ActivityFilter { status, before, page_size: PAGE_SIZE, ..whose };
    let page = visit.gateway.activity(&visit.caller, project, &filter).await?;
    let next = page.items.last().filter(|_| page.has_more).map(|entry| entry.time.to_string());
    let statuses = [
        ("", "All"),
        ("DENIED", "Refused"),
        ("DELAYED", "Delayed"),
        ("OBSERVED", "Observed"),
        ("CLOSED", "Closed"),
    ];
    let names_senders = filter.device.is_none() && filter.agent.is_none();
    let body = html! { (timeline(visit, &page.items, names_senders)) (pager(visit, next.as_deref())) };
    Ok(live("history", card("History", choices(visit, "status", &statuses), body)))
}

pub(crate) fn timeline(visit: &Visit, entries: &[Entry], names_senders: bool) -> Markup {
    if entries.is_empty() {
        return empty(
            icons::ACTIVITY,
            "Nothing recorded",
            "Each connect, disconnect and refusal shows here, with its cause.",
        );
    }
    html! {
        ol.timeline {
            @for entry in entries {
                @let (tone, outcome) = outcome(entry);
                li {
                    (badge(tone, outcome))
                    div {
                        div.what {
                            @if names_senders { (sender(visit, entry)) }
                            strong { (event_label(entry.event_type)) }
                            @if entry.count > 1 { span.muted { "×" (count(entry.count)) } }
                        }
                        p {
                            (entry.message)
                            @if entry.is_refused_notice(&visit.project) { " " (link_to_subscriptions(visit)) }
                        }
                        (details(entry))
                    }
                    (relative(entry.time, visit.now))
                }
            }
        }
    }
}

/// Leads to where the topic `refused` can be subscribed to.
pub(crate) fn link_to_subscriptions(visit: &Visit) -> Markup {
    html! { @if visit.may(Permission::ViewTopics) { a href=(visit.link("/subscriptions")) { "Subscriptions" } } }
}

/// Who, when and why, for a narrow list.
pub(crate) fn brief(visit: &Visit, entry: &Entry) -> Markup {
    html! { li { div { (sender(visit, entry)) (relative(entry.time, visit.now)) } p { (entry.message) } } }
}

/// Refusals by quota, by policy and for other faults each have their own colour and word.
pub(crate) fn kind(reason: Reason) -> (Tone, &'static str) {
    match reason {
        Reason::RateLimitExceeded | Reason::QuotaExceeded => (Tone::Warn, "Quota"),
        Reason::Policy => (Tone::Policy, "Policy"),
        Reason::Unauthenticated => (Tone::Bad, "Sign-in"),
        Reason::Invalid => (Tone::Bad, "Invalid"),
        Reason::Unavailable => (Tone::Bad, "Unavailable"),
        Reason::Connection => (Tone::Plain, "Closed"),
    }
}

fn outcome(entry: &Entry) -> (Tone, &'static str) {
    match entry.status {
        Status::Ok => (Tone::Good, "OK"),
        Status::Denied => entry.reason.map_or((Tone::Bad, "Refused"), kind),
        Status::Closed => (Tone::Plain, "Closed"),
        Status::Delayed => (Tone::Warn, "Delayed"),
        Status::Observed => (Tone::Plain, "Observed"),
    }
}

fn sender(visit: &Visit, entry: &Entry) -> Markup {
    html! {
        @if let Some(device) = &entry.device {
            // A stranger can claim any name, so only one of this project becomes a link.
            @if DeviceName::parse(device).is_some_and(|name| name.project == visit.project) {
                a.name href=(link(device)) { (agent_label(device)) }
            } @else {
                span.name { (device) }
            }
        } @else if let Some(agent) = &entry.agent {
            a.name href=(limits_of_agent(visit, agent)) { (agent_label(agent)) }
        } @else if let Some(token) = &entry.token {
            span.name { (token) }
        }
    }
}

fn details(entry: &Entry) -> Markup {
    let labelled = [
        ("over ", entry.protocol.map(|bridge| bridge.to_string())),
        ("from ", entry.address.map(|address| address.to_string())),
        ("through ", entry.gateway.clone()),
        ("user ", entry.user.clone()),
        ("token ", entry.token.clone()),
        ("", entry.resource.clone().filter(|_| entry.device.is_none())),
    ];
    html! {
        small.details { @for (label, value) in labelled { @if let Some(value) = value { span { (label) bdi { (value) } } } } }
    }
}

fn event_label(event: EventType) -> &'static str {
    match event {
        EventType::Connect => "Connect",
        EventType::Disconnect => "Disconnect",
        EventType::AttachToGateway => "Attach",
        EventType::DetachFromGateway => "Detach",
        EventType::Publish => "Publish",
        EventType::State => "State",
        EventType::Subscribe => "Subscribe",
        EventType::Config => "Config",
        EventType::Command => "Command",
        EventType::Puback => "Acknowledge",
        EventType::Pingreq => "Ping",
        EventType::Request => "Request",
        EventType::CheckLimits => "Limit check",
        EventType::Admin => "Admin call",
    }
}
