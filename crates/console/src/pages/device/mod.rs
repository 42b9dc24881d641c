//! One device, in tabs.

mod data;
mod keys;
mod summary;

use maud::{Markup, html};
use weirgate_gateway::quota::Quota;
use weirgate_gateway::registry::{Detail, Device, UnixMicros};
use weirgate_gateway::{ActivityFilter, DevicePatch, DeviceView, Permission, Refusal};

use super::{activity, limits};
use crate::fields::Fields;
use crate::route::no_such_page;
use crate::ui::forms::Form;
use crate::ui::layout::{Page, Section};
use crate::ui::links::{last_id, link};
use crate::ui::widgets::{Tone, badge, heading, tabs};
use crate::visit::{Done, Visit};

/// A device with no MQTT session counts as active this long after its last message.
const ACTIVE_FOR: UnixMicros = 300_000_000;

/// Each with what it takes in the project, beyond the right to see the device.
const TABS: [(&str, &str, Option<Permission>); 6] = [
    ("", "Overview", None),
    ("history", "History", Some(Permission::ViewActivity)),
    ("config", "Config and state", None),
    ("commands", "Commands", None),
    ("keys", "Keys", None),
    ("limits", "Limits", Some(Permission::ViewQuotas)),
];

pub(crate) async fn show(visit: &Visit, name: &str, tab: &str) -> Result<Page, Refusal> {
    let detail = Detail { settings: true, status: true, metadata: tab.is_empty(), ..Detail::default() };
    let view = visit.gateway.device(&visit.caller, name, detail).await?;
    let (name, device) = (name_of(&view), &view.device);
    let body = match tab {
        "" => summary::show(visit, &view).await?,
        "history" => {
            let whose = ActivityFilter { device: Some(name.clone()), ..Default::default() };
            activity::history(visit, &visit.project, whose).await?
        }
        "config" => data::config_and_state(visit, &view).await?,
        "commands" => data::commands(visit, &view),
        "keys" => keys::show(visit, &view),
        "limits" => {
            let is_http = device.status.session.is_none() && device.status.last_event.is_some();
            let messages =
                if is_http { Quota::HttpEventsPerDevice } else { Quota::MqttMessagesPerConnection };
            limits::show(visit, Some(&name), &[messages, Quota::UpstreamBytesPerDevice]).await?
        }
        _ => return Err(no_such_page()),
    };
    let visible = TABS.iter().filter(|(.., needs)| needs.is_none_or(|permission| visit.may(permission)));
    let trail = [("Devices", visit.link("/registries")), (last_id(&view.registry), link(&view.registry))];
    let about = html! { span #status data-live { (badges(device, visit.now)) } };
    let content = html! {
        (heading(&trail, &device.id, about, actions(visit, &view)))
        (tabs(&link(&name), &visible.map(|&(path, label, _)| (path, label)).collect::<Vec<_>>(), tab))
        (body)
    };
    Ok(Page::new(Section::Devices, &device.id, content))
}

pub(crate) async fn submit(visit: &Visit, name: &str, form: &Fields) -> Result<Done, Refusal> {
    let Visit { gateway, caller, .. } = visit;
    match form.operation() {
        operation @ ("block" | "unblock") => {
            let patch = DevicePatch { blocked: Some(operation == "block"), ..DevicePatch::default() };
            gateway.update_device(caller, name, patch).await?;
            Ok(Done::saying(format!("The device is {operation}ed.")))
        }
        "delete-device" => {
            gateway.delete_device(caller, name).await?;
            let registry = name.rsplitn(3, '/').last().unwrap_or_default();
            Ok(Done::going_to(link(registry), "The device is deleted."))
        }
        "send-config" => data::send_config(visit, name, form).await,
        "send-command" => data::send_command(visit, name, form).await,
        "add-key" => keys::add(visit, name, form).await,
        "remove-key" => keys::remove(visit, name, form).await,
        "explain-jwt" => keys::explain(visit, name, form).await,
        _ => limits::submit(visit, Some(name), form).await,
    }
}

/// By its id, even if it was asked for by its `numId`.
pub(super) fn name_of(view: &DeviceView) -> String {
    format!("{}/devices/{}", view.registry, view.device.id)
}

pub(super) fn badges(device: &Device, now: UnixMicros) -> Markup {
    let (tone, presence) = presence(device, now);
    html! {
        (badge(tone, presence))
        @if device.settings.blocked { " " (badge(Tone::Policy, "Blocked")) }
        @if device.settings.is_gateway == Some(true) { " " (badge(Tone::Plain, "Gateway")) }
    }
}

fn presence(device: &Device, now: UnixMicros) -> (Tone, &'static str) {
    let status = &device.status;
    let left = status.left.as_ref().map(|left| left.0);
    let relayed = status.last_gateway.as_ref().map(|gateway| gateway.1);
    // A message after the last session ended came through a gateway with no attach, or over HTTP.
    match status.last_event.max(status.last_state) {
        _ if status.is_online() => (Tone::Good, "Online"),
        Some(last) if Some(last) > left && now - last < ACTIVE_FOR => {
            (Tone::Good, if relayed >= Some(last) { "Active through a gateway" } else { "Active on HTTP" })
        }
        None if left.is_none() => (Tone::Plain, "Never connected"),
        _ => (Tone::Plain, "Offline"),
    }
}

fn actions(visit: &Visit, view: &DeviceView) -> Markup {
    let id = &view.device.id;
    html! {
        @if visit.may_in(Permission::UpdateDevice, &view.registry) {
            @if view.device.settings.blocked {
                (Form::new("unblock", "Unblock").inline(html! {}))
            } @else {
                (Form::new("block", "Block").confirm(&format!("Block {id}?"), "It is disconnected at once, and refused until you unblock it."))
            }
        }
        @if visit.may_in(Permission::DeleteDevice, &view.registry) {
            (Form::new("delete-device", "Delete").confirm(&format!("Delete {id}?"), "Its keys, configs, states and history go with it. This cannot be undone."))
        }
    }
}
