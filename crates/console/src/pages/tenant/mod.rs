//! The project's own settings: custom limits, built-in quotas, requests for more, and the rest.

mod quotas;
mod requests;

use maud::{Markup, html};
use weirgate_gateway::quota::Quota;
use weirgate_gateway::registry::ProjectSettings;
use weirgate_gateway::{Permission, ProjectPatch, Refusal};

use super::limits;
use crate::fields::Fields;
use crate::route::no_such_page;
use crate::ui::format::bytes;
use crate::ui::forms::{Form, field, number};
use crate::ui::layout::{Page, Section};
use crate::ui::widgets::{card, heading, tabs};
use crate::visit::{Done, Visit};

pub(crate) async fn show(visit: &Visit, tab: &str) -> Result<Page, Refusal> {
    let settings = visit.gateway.project_settings(&visit.caller, &visit.project)?;
    let body = match tab {
        "" => limits::show(visit, None, &[Quota::EventsPerProject]).await?,
        "quotas" => quotas::show(visit)?,
        "requests" => requests::show(visit, &settings.increase_requests)?,
        "general" => general(visit, &settings)?,
        _ => return Err(no_such_page()),
    };
    let requests = match settings.increase_requests.iter().filter(|request| request.granted.is_none()).count()
    {
        0 => "Increase requests".into(),
        waiting => format!("Increase requests ({waiting})"),
    };
    let all =
        [("", "Limits"), ("quotas", "Built-in quotas"), ("requests", &requests), ("general", "General")];
    let content = html! {
        (heading(&[], "Tenant settings", "What the whole project may use. A change needs no restart, and keeps the usage counted so far.", html! {}))
        (tabs(&visit.link("/tenant"), &all, tab))
        (body)
    };
    Ok(Page::new(Section::Tenant, "Tenant settings", content))
}

pub(crate) async fn submit(visit: &Visit, form: &Fields) -> Result<Done, Refusal> {
    let patch = match form.operation() {
        "edit-quota" => return quotas::edit(visit, form).await,
        "request-increase" => return requests::make(visit, form).await,
        operation @ ("grant" | "decline") => {
            return requests::decide(visit, form, operation == "grant").await;
        }
        "set-token-size" => {
            ProjectPatch { bytes_per_token: Some(form.number("size")?), ..ProjectPatch::default() }
        }
        "set-storage-cap" => {
            ProjectPatch { stored_bytes_limit: Some(form.number("cap")?), ..ProjectPatch::default() }
        }
        _ => return limits::submit(visit, None, form).await,
    };
    visit.gateway.update_project(&visit.caller, &visit.project, patch).await?;
    Ok(Done::saying("The setting is saved."))
}

fn general(visit: &Visit, settings: &ProjectSettings) -> Result<Markup, Refusal> {
    let stored = visit.gateway.report(&visit.caller, &visit.project)?.stored_bytes;
    let size = field(
        "Bytes per token",
        "A device's message costs one token for each this many bytes, rounded up.",
        number("size", settings.bytes_per_token),
    );
    let cap = field(
        "Cap on stored bytes",
        "At the cap, this project's devices wait until telemetry is consumed. Zero lifts it. Only the owner sets it.",
        number("cap", Some(settings.stored_bytes_limit.unwrap_or_default())),
    );
    Ok(html! {
        div.columns {
            (card("Cost of a message", "", html! {
                fieldset disabled[!visit.may(Permission::ManageLimits)] { (Form::new("set-token-size", "Save").inline(size)) }
            }))
            (card("Storage", format!("{} stored", bytes(stored)), html! {
                fieldset disabled[!visit.caller.is_owner()] { (Form::new("set-storage-cap", "Save").inline(cap)) }
            }))
        }
    })
}

/// The row that a form names in `field`.
fn quota_of(form: &Fields, field: &str) -> Result<Quota, Refusal> {
    form.text(field)
        .parse()
        .map_err(|_| Refusal::NotFound(format!("The quota {}", Refusal::quote(form.text(field)))))
}
