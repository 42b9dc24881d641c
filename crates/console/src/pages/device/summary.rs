//! A device's first tab: whether it is online, why not, and what it is sending.

use maud::{Markup, html};
use weirgate_gateway::{
    ActivityFilter, DeviceView, Entry, EventType, Permission, Refusal, Status, refused_topic,
};

use super::name_of;
use crate::pages::activity;
use crate::ui::format::{relative, relative_or_never};
use crate::ui::icons;
use crate::ui::links::link;
use crate::ui::widgets::{Tone, callout, card, empty, facts, identifier, live, snippet};
use crate::visit::Visit;

const ENTRIES_SHOWN: usize = 5;

pub(super) async fn show(visit: &Visit, view: &DeviceView) -> Result<Markup, Refusal> {
    let (name, device) = (name_of(view), &view.device);
    let mut entries = None;
    if visit.may(Permission::ViewActivity) {
        let filter =
            ActivityFilter { device: Some(name.clone()), page_size: ENTRIES_SHOWN, ..Default::default() };
        entries = Some(visit.gateway.activity(&visit.caller, &visit.project, &filter).await?.items);
    }
    let is_new = device.status.session.is_none() && device.status.last_event.is_none();
    let history = |entries: &Vec<Entry>| {
        let all = html! { a href={ (link(&name)) "/history" } { "All history" } };
        live("history", card("Recent history", all, activity::timeline(visit, entries, false)))
    };
    Ok(html! {
        (live("standing", standing(visit, view, entries.as_deref().unwrap_or_default())))
        div.columns.wide-first {
            div.stack {
                @if is_new { (how_to_connect(visit, view)) }
                (telemetry(visit, &name))
                @if let Some(entries) = &entries { (history(entries)) }
            }
            div.stack {
                (live("details", details(visit, view)))
                @if !device.metadata.is_empty() {
                    (card("Metadata", "", facts(device.metadata.iter().map(|(key, value)| (key.as_str(), html! { (value) })))))
                }
            }
        }
    })
}

/// The answer to "why is it not connected?", before anything else.
fn standing(visit: &Visit, view: &DeviceView, entries: &[Entry]) -> Markup {
    let (status, when) = (&view.device.status, |time| relative(time, visit.now));
    let is_notice = |entry: &&Entry| entry.is_refused_notice(&visit.project);
    let latest = entries.iter().find(|entry| entry.event_type != EventType::Admin && !is_notice(entry));
    let refusal = latest.filter(|entry| entry.status == Status::Denied);
    let tone = refusal.and_then(|entry| entry.reason).map_or(Tone::Plain, |reason| activity::kind(reason).0);
    // One that ended the session is told as the reason for leaving.
    let ended_session = |entry: &&Entry| status.left.as_ref().is_some_and(|left| left.1 == entry.message);
    html! {
        @if let Some((time, why)) = status.left.as_deref() {
            @let tone = if refusal.as_ref().is_some_and(ended_session) { tone } else { Tone::Plain };
            (callout(tone, html! { strong { "Disconnected " (when(*time)) "." } " " (why) }))
        } @else if let Some((_, since)) = status.session {
            (callout(Tone::Good, html! {
                strong { "Online." } " It connected " (when(since)) "."
                @if let Some(error) = &status.last_error { " Its last error was " (when(error.time)) ": " (error.message) }
            }))
        }
        @if let Some(entry) = refusal.filter(|entry| !ended_session(entry)) {
            (callout(tone, html! { strong { "Refused " (when(entry.time)) "." } " " (entry.message) }))
        }
        @if let Some(notice) = entries.iter().find(is_notice) {
            (callout(Tone::Warn, html! {
                strong { "Refused messages are kept." } " The last went to "
                code { (refused_topic(&visit.project)) } " " (when(notice.time)) ". "
                (activity::link_to_subscriptions(visit))
            }))
        }
    }
}

fn details(visit: &Visit, view: &DeviceView) -> Markup {
    let (device, when) = (&view.device, |time| relative_or_never(time, visit.now));
    let mut rows = vec![
        ("Last event", when(device.status.last_event)),
        ("Last state", when(device.status.last_state)),
        ("Last ping", when(device.status.last_heartbeat)),
        ("Config sent", when(device.status.last_config_send)),
        ("Numeric id", html! { code { (device.num_id) } }),
        ("Client id", identifier(&name_of(view))),
    ];
    if let Some((gateway, _)) = device.status.last_gateway.as_deref() {
        rows.push((
            "Last gateway",
            html! { a href=(link(&format!("{}/devices/{gateway}", view.registry))) { (gateway) } },
        ));
    }
    card("Details", "", facts(rows))
}

/// The script fills it from the device's event stream.
fn telemetry(visit: &Visit, name: &str) -> Markup {
    if !visit.may(Permission::Consume) {
        let why = "Reading telemetry takes the editor or the subscriber role.";
        return card("Live telemetry", "", empty(icons::KEY, "Not for this token", why));
    }
    let controls = html! { span #feed-status role="status" {} button #feed-pause type="button" { "Pause" } };
    let feed = html! {
        ol #feed.feed data-source={ (link(name)) "/telemetry" } tabindex="0" aria-label="Events, newest first" {}
        (empty(icons::ACTIVITY, "Waiting for an event", "Events show here as they are stored. Watching consumes nothing."))
    };
    card("Live telemetry", controls, feed)
}

fn how_to_connect(visit: &Visit, view: &DeviceView) -> Markup {
    let (site, project, id) = (&visit.site, &visit.project, &view.device.id);
    let entrance = visit.gateway.entrance(&visit.caller);
    let commands = format!(
        "DEVICE={name}\n\
         mosquitto_pub -h {host} -p {port} --cafile ca.pem -i \"$DEVICE\" \\\n  \
         -u unused -P \"$(weirgate jwt \"$DEVICE\" --key-file device.key)\" \\\n  \
         -q 1 -t /devices/{id}/events -m hello",
        host = site.hostname,
        port = entrance.mqtt_port,
        name = name_of(view),
    );
    let settings = [
        ("MQTT over TLS", html! { code { (site.hostname) ":" (entrance.mqtt_port) } }),
        ("HTTPS", html! { code { (site.hostname) ":" (entrance.http_port) } }),
        (
            "Password",
            html! { "A JWT with the audience " code { (project) } ", signed with the device's key" },
        ),
    ];
    let body = html! {
        (facts(settings))
        p { "To send a first event from a shell, with its private key in " code { "device.key" } ":" }
        (snippet(&commands))
    };
    card("Connect this device", html! { a.button href="/ca.pem" { "Download ca.pem" } }, body)
}
