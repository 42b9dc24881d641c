//! What goes to a device, and what it reports of itself: configs, commands and states.

use maud::{Markup, html};
use weirgate_gateway::registry::{UnixMicros, Version};
use weirgate_gateway::{DeviceView, Permission, Refusal};

use super::name_of;
use crate::fields::Fields;
use crate::ui::format::{Payload, bytes, relative};
use crate::ui::forms::{Form, field, optional_text, payload_fields};
use crate::ui::icons;
use crate::ui::widgets::{Tone, badge, callout, card, empty, live};
use crate::visit::{Done, Visit};

const SHOWN_BYTES: usize = 8 * 1024;

pub(super) async fn config_and_state(visit: &Visit, view: &DeviceView) -> Result<Markup, Refusal> {
    let name = name_of(view);
    let configs = visit.gateway.configs(&visit.caller, &name, 0).await?;
    let states = visit.gateway.states(&visit.caller, &name, 0).await?;
    let editor = html! {
        @if let Some((current, _)) = configs.first().filter(|_| visit.may_in(Permission::UpdateConfig, &view.registry)) {
            (Form::new("send-config", "Send config").on(current.number).dialog("New version", "Send a new config", payload_fields("Config", &current.data)))
        }
    };
    let config_list = html! {
        ol.versions {
            @for (index, (config, acknowledged)) in configs.iter().enumerate() {
                @let label = html! {
                    strong { "Version " (config.number) }
                    @if acknowledged.is_some() { (badge(Tone::Good, "Acknowledged")) } @else if index == 0 { (badge(Tone::Plain, "Not acknowledged")) }
                };
                (version(label, config, visit.now))
            }
        }
    };
    let state_list = html! {
        @if states.is_empty() {
            (empty(icons::DEVICE, "No state reported", html! { "A device reports it on " code { "/devices/" (view.device.id) "/state" } "." }))
        }
        ol.versions {
            @for (index, state) in states.iter().enumerate() {
                (version(html! { strong { @if index == 0 { "Current" } @else { "Earlier" } } }, state, visit.now))
            }
        }
    };
    Ok(live(
        "versions",
        html! { div.columns { (card("Config", editor, config_list)) (card("State", "Reported by the device", state_list)) } },
    ))
}

fn version(label: Markup, version: &Version, now: UnixMicros) -> Markup {
    html! {
        li {
            div { (label) small { (bytes(version.data.len() as u64)) " · " (relative(version.time, now)) } }
            (Payload::of(&version.data, SHOWN_BYTES))
        }
    }
}

pub(super) fn commands(visit: &Visit, view: &DeviceView) -> Markup {
    let fields = html! {
        (payload_fields("Command", b""))
        (field("Subfolder", "Optional. It becomes the last part of the MQTT topic.", optional_text("subfolder", "", "")))
    };
    let body = html! {
        @if visit.may_in(Permission::SendCommand, &view.registry) {
            p.muted {
                "A command is never stored. The device must be online and subscribed to "
                code { "/devices/" (view.device.id) "/commands/#" } "."
            }
            (Form::new("send-command", "Send command").inline(fields))
        } @else {
            (empty(icons::KEY, "Not for this token", "Sending a command takes the deviceController role or a higher one."))
        }
    };
    html! { div.narrow { (card("Send a command", "", body)) } }
}

pub(super) async fn send_config(visit: &Visit, name: &str, form: &Fields) -> Result<Done, Refusal> {
    let config =
        visit.gateway.modify_config(&visit.caller, name, form.number("target")?, form.payload()?).await?;
    Ok(Done::saying(format!(
        "Version {} is stored. The device gets it as soon as it listens.",
        config.number
    )))
}

pub(super) async fn send_command(visit: &Visit, name: &str, form: &Fields) -> Result<Done, Refusal> {
    visit.gateway.send_command(&visit.caller, name, form.text("subfolder"), form.payload()?).await?;
    Ok(Done::Answer(callout(Tone::Good, html! { "The command was delivered." })))
}
