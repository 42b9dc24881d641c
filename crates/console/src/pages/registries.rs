//! A project's registries, and the search for a device in all of them.

use maud::{Markup, html};
use weirgate_gateway::{Paging, Permission, Refusal, RegistryPatch, RegistryView};

use super::registry;
use crate::fields::Fields;
use crate::ui::format::count;
use crate::ui::forms::{Form, field, required_text, search};
use crate::ui::icons;
use crate::ui::layout::{Page, Section};
use crate::ui::links::link;
use crate::ui::widgets::{Tone, badge, card, empty, heading, pager, table};
use crate::visit::{Done, PAGE_SIZE, Visit};

pub(crate) async fn show(visit: &Visit) -> Result<Page, Refusal> {
    let fields = html! {
        (field("Registry id", "Starts with a letter.", required_text("id", "")))
        (field("Location", "Any name. It is part of each device's client id.", required_text("location", "local")))
    };
    let wanted = visit.query.text("search");
    let actions = html! {
        (search(&visit.link("/registries"), "search", wanted, "Find a device"))
        @if visit.may(Permission::CreateRegistry) {
            (Form::new("create-registry", "Create registry").main_dialog("Create a registry", fields))
        }
    };
    let body = if wanted.is_empty() { list(visit).await? } else { found_devices(visit, wanted).await? };
    let content = html! { (heading(&[], "Devices", "Devices belong to registries, which route their telemetry.", actions)) (body) };
    Ok(Page::new(Section::Devices, "Devices", content))
}

pub(crate) async fn submit(visit: &Visit, form: &Fields) -> Result<Done, Refusal> {
    let created = create(visit, &visit.project, form.text("location"), form.text("id")).await?;
    Ok(Done::going_to(link(&created.name), "The registry is created."))
}

pub(super) async fn create(
    visit: &Visit,
    project: &str,
    location: &str,
    id: &str,
) -> Result<RegistryView, Refusal> {
    let parent = format!("projects/{project}/locations/{location}");
    visit.gateway.create_registry(&visit.caller, &parent, id, RegistryPatch::default()).await
}

async fn list(visit: &Visit) -> Result<Markup, Refusal> {
    let page = visit.gateway.registries(&visit.caller, &visit.name("/locations/-"), &visit.paging()).await?;
    let head = html! { th { "Registry" } th { "Location" } th.minor { "Protocols" } th.number { "Devices" } };
    let rows = html! {
        @for RegistryView { name, registry, devices } in &page.items {
            tr {
                td { a.name href=(link(name)) { (registry.id) } }
                td { (registry.location) }
                td.minor {
                    @if !registry.settings.mqtt_disabled { (badge(Tone::Plain, "MQTT")) " " }
                    @if !registry.settings.http_disabled { (badge(Tone::Plain, "HTTP")) }
                }
                td.number { (count(*devices)) }
            }
        }
    };
    let none = empty(icons::DEVICE, "No registries yet", "Create one, then add devices to it.");
    let next = page.items.last().filter(|_| page.has_more).map(|view| view.name.as_str());
    Ok(card("Registries", "", html! { (table(head, rows, none)) (pager(visit, next)) }))
}

async fn found_devices(visit: &Visit, wanted: &str) -> Result<Markup, Refusal> {
    let registries =
        visit.gateway.registries(&visit.caller, &visit.name("/locations/-"), &Paging::default()).await?;
    let mut found = Vec::new();
    for view in registries.items.iter().filter(|view| view.devices > 0) {
        let paging = Paging { after: String::new(), size: PAGE_SIZE - found.len() };
        found.extend(registry::find_devices(visit, &view.name, wanted, paging).await?.items);
        if found.len() >= PAGE_SIZE {
            break;
        }
    }
    let is_partial = found.len() >= PAGE_SIZE || registries.has_more;
    let aside =
        if is_partial { "There may be more. Type more of the id, or search within a registry." } else { "" };
    Ok(card("Matching devices", aside, registry::device_table(visit, &found, wanted, true)))
}
