//! One registry: its devices and its settings.

use bytes::Bytes;
use maud::{Markup, html};
use weirgate_gateway::registry::{self, AuthMethod, Detail, LogLevel};
use weirgate_gateway::{
    DevicePatch, DeviceQuery, DeviceView, NewCredential, Paging, Permission, Refusal, RegistryPatch,
    RegistryView,
};

use super::device;
use crate::fields::Fields;
use crate::route::no_such_page;
use crate::ui::format::{counted, relative_or_never};
use crate::ui::forms::{
    Form, checkbox, field, optional_text, public_key_field, required_text, search, select,
};
use crate::ui::icons;
use crate::ui::layout::{Page, Section};
use crate::ui::links::{last_id, link};
use crate::ui::widgets::{card, empty, facts, heading, live, pager, table, tabs};
use crate::visit::{Done, Visit};

const LOG_LEVELS: [(Option<LogLevel>, &str); 5] = [
    (None, "Default: connects and disconnects"),
    (Some(LogLevel::None), "None: refusals only"),
    (Some(LogLevel::Error), "Error: also broken connections"),
    (Some(LogLevel::Info), "Info: also connects and disconnects"),
    (Some(LogLevel::Debug), "Debug: every message"),
];

pub(crate) async fn show(visit: &Visit, name: &str, tab: &str) -> Result<Page, Refusal> {
    let view = visit.gateway.registry(&visit.caller, name).await?;
    let body = match tab {
        "" => devices(visit, name).await?,
        "settings" => settings(visit, &view),
        _ => return Err(no_such_page()),
    };
    let fields = html! {
        (field("Device id", "Starts with a letter.", required_text("id", "")))
        (public_key_field("RSA or P-256, in PEM. A device behind a gateway may have none."))
        (checkbox("gateway", "A gateway, which acts for the devices bound to it", false))
    };
    let actions = html! {
        @if visit.may_in(Permission::CreateDevice, name) {
            (Form::new("create-device", "Create device").main_dialog("Create a device", fields))
        }
    };
    let about = format!("{} in {}", counted(view.devices, "device"), view.registry.location);
    let content = html! {
        (heading(&[("Devices", visit.link("/registries"))], &view.registry.id, about, actions))
        (tabs(&link(name), &[("", "Devices"), ("settings", "Settings")], tab))
        (body)
    };
    Ok(Page::new(Section::Devices, &view.registry.id, content))
}

pub(crate) async fn submit(visit: &Visit, name: &str, form: &Fields) -> Result<Done, Refusal> {
    let Visit { gateway, caller, .. } = visit;
    match form.operation() {
        "create-device" => create_device(visit, name, form).await,
        "save-registry" => {
            let topic = |field| Some(form.optional(field).map(str::to_owned));
            let patch = RegistryPatch {
                mqtt_disabled: Some(!form.is_checked("mqtt")),
                http_disabled: Some(!form.is_checked("http")),
                log_level: LOG_LEVELS
                    .iter()
                    .find(|(_, label)| *label == form.text("log"))
                    .map(|(level, _)| *level),
                state_topic: topic("states"),
                presence_topic: topic("presence"),
                ..RegistryPatch::default()
            };
            gateway.update_registry(caller, name, patch).await?;
            Ok(Done::saying("The settings are saved."))
        }
        "delete-registry" => {
            gateway.delete_registry(caller, name).await?;
            Ok(Done::going_to(visit.link("/registries"), "The registry is deleted."))
        }
        _ => Err(form.unknown_operation()),
    }
}

pub(super) async fn create_device(visit: &Visit, registry: &str, form: &Fields) -> Result<Done, Refusal> {
    let key = form.optional("key").map(|pem| NewCredential {
        format: None,
        pem: pem.replace('\r', ""),
        expires: None,
    });
    let is_gateway = form.is_checked("gateway");
    let patch = DevicePatch {
        credentials: Some(Vec::from_iter(key)),
        is_gateway: Some(is_gateway),
        auth_method: Some(is_gateway.then_some(AuthMethod::Association)),
        ..DevicePatch::default()
    };
    let created =
        visit.gateway.create_device(&visit.caller, registry, form.text("id"), patch, Bytes::new()).await?;
    Ok(Done::going_to(link(&device::name_of(&created)), "The device is created."))
}

/// Those whose id starts with `wanted`, or whose `numId` it is.
pub(super) async fn find_devices(
    visit: &Visit,
    registry: &str,
    wanted: &str,
    paging: Paging,
) -> Result<registry::Page<DeviceView>, Refusal> {
    let detail = Detail { settings: true, status: true, ..Detail::default() };
    let mut query = DeviceQuery { detail, paging, ..DeviceQuery::default() };
    match wanted.parse() {
        Ok(num_id) => query.num_ids.push(num_id),
        // A pasted client id ends in the device's id.
        Err(_) => query.id_prefix = last_id(wanted).to_owned(),
    }
    visit.gateway.devices(&visit.caller, registry, query).await
}

pub(super) fn device_table(
    visit: &Visit,
    devices: &[DeviceView],
    wanted: &str,
    names_registries: bool,
) -> Markup {
    let head = html! {
        th { "Device" } @if names_registries { th { "Registry" } } th { "Status" } th.minor { "Last event" }
        th.minor { "Why it last left" }
    };
    let rows = html! {
        @for view in devices {
            @let status = &view.device.status;
            tr {
                td { a.name href=(link(&device::name_of(view))) { (view.device.id) } }
                @if names_registries { td { a href=(link(&view.registry)) { (last_id(&view.registry)) } } }
                td.tight { (device::badges(&view.device, visit.now)) }
                td.minor.tight { (relative_or_never(status.last_event, visit.now)) }
                td.minor.muted { @if let Some(left) = &status.left { span.clipped title=(left.1) { (left.1) } } }
            }
        }
    };
    let none = match wanted {
        "" => empty(
            icons::DEVICE,
            "No devices yet",
            html! { "Create one, or load a fleet with " code { "weirgate import" } "." },
        ),
        _ => empty(
            icons::SEARCH,
            "No device matches",
            "Type the start of an id, which is case-sensitive, or a whole numId.",
        ),
    };
    table(head, rows, none)
}

async fn devices(visit: &Visit, name: &str) -> Result<Markup, Refusal> {
    let wanted = visit.query.text("search");
    let page = find_devices(visit, name, wanted, visit.paging()).await?;
    let next = page.items.last().filter(|_| page.has_more).map(|view| view.device.id.as_str());
    let list = html! { (device_table(visit, &page.items, wanted, false)) (pager(visit, next)) };
    Ok(card("Devices", search(&link(name), "search", wanted, "Search by id"), live("devices", list)))
}

fn settings(visit: &Visit, view: &RegistryView) -> Markup {
    let settings = &view.registry.settings;
    let level =
        LOG_LEVELS.iter().find(|(level, _)| *level == settings.log_level).map_or("", |(_, label)| label);
    let topic = |name, topic: &Option<String>| {
        optional_text(name, topic.as_deref().unwrap_or_default(), &visit.name(&format!("/topics/{name}")))
    };
    let fields = html! {
        (checkbox("mqtt", "Devices may use MQTT", !settings.mqtt_disabled))
        (checkbox("http", "Devices may use HTTP", !settings.http_disabled))
        (field("History keeps", "Refusals are always kept.", select("log", LOG_LEVELS.map(|(_, label)| (label, label)), level)))
        (field("Topic for states", "Optional. It is created if need be.", topic("states", &settings.state_topic)))
        (field("Topic for presence", "Optional. It gets an event when a device comes or goes.", topic("presence", &settings.presence_topic)))
    };
    let (matched, catch_all): (Vec<_>, Vec<_>) =
        settings.event_routes.iter().partition(|route| !route.subfolder.is_empty());
    let rest = catch_all.first().map_or(visit.name("/topics/events"), |route| route.topic.clone());
    let routes = matched.iter().map(|route| (route.subfolder.as_str(), &route.topic));
    let routes = routes.chain([(if matched.is_empty() { "All events" } else { "All others" }, &rest)]);
    html! {
        div.columns {
            (card("Settings", "", html! {
                fieldset disabled[!visit.may_in(Permission::UpdateRegistry, &view.name)] {
                    (Form::new("save-registry", "Save").inline(fields))
                }
            }))
            div.stack {
                (card("Where events go", "By subfolder", facts(routes.map(|(subfolder, topic)| (subfolder, html! { code { (topic) } })))))
                @if visit.may_in(Permission::DeleteRegistry, &view.name) {
                    @let delete = Form::new("delete-registry", "Delete registry").confirm("Delete this registry?", "This cannot be undone.");
                    (card("Delete", delete, html! { p.muted { "Only an empty registry can be deleted. Its topics stay." } }))
                }
            }
        }
    }
}
