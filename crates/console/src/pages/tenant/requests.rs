//! Requests for a higher quota, which the owner grants or declines.

use maud::{Markup, html};
use weirgate_gateway::quota::Quota;
use weirgate_gateway::registry::IncreaseRequest;
use weirgate_gateway::{Permission, Refusal};

use super::quota_of;
use super::quotas::in_unit;
use crate::fields::Fields;
use crate::ui::format::relative;
use crate::ui::forms::{Form, field, number, required_text, select};
use crate::ui::icons;
use crate::ui::widgets::{Tone, badge, card, empty, identifier, table};
use crate::visit::{Done, Visit};

pub(super) fn show(visit: &Visit, requests: &[IncreaseRequest]) -> Result<Markup, Refusal> {
    let quotas = visit.gateway.quotas(&visit.caller, &visit.project)?;
    let adjustable = Quota::ALL.into_iter().map(Quota::row).filter(|row| row.adjustable);
    let fields = html! {
        (field("Quota", "", select("quota", adjustable.map(|row| (row.id, row.id)), "")))
        (field("New limit", "", number("limit", None)))
        (field("Reason", "The owner sees this.", required_text("reason", "")))
    };
    let ask = html! {
        @if visit.may(Permission::ManageLimits) {
            (Form::new("request-increase", "Request increase").main_dialog("Request an increase", fields))
        }
    };
    let head = html! { th { "Request" } th.number.minor { "In force" } th.number { "Asked for" } th.end { "Decision" } };
    let rows = html! {
        @for request in requests.iter().rev() {
            tr {
                td {
                    (identifier(request.quota.row().id))
                    p { (request.reason) }
                    small.details { span { "by " (request.requested_by) } (relative(request.time, visit.now)) }
                }
                td.number.minor { (in_unit(request.quota, quotas[request.quota as usize].setting.limit)) }
                td.number { strong { (in_unit(request.quota, request.limit)) } }
                td.end { (decision(visit, request)) }
            }
        }
    };
    let none = empty(
        icons::GAUGE,
        "No requests",
        "A project's admin asks here for more than the owner has allowed.",
    );
    Ok(card("Increase requests", ask, table(head, rows, none)))
}

fn decision(visit: &Visit, request: &IncreaseRequest) -> Markup {
    match request.granted {
        Some(true) => badge(Tone::Good, "Granted"),
        Some(false) => badge(Tone::Plain, "Declined"),
        None if !visit.caller.is_owner() => badge(Tone::Warn, "Waiting"),
        None => html! {
            div.actions {
                (Form::new("decline", "Decline").on(request.number).plain().inline(html! {}))
                (Form::new("grant", "Grant").on(request.number).inline(html! {}))
            }
        },
    }
}

pub(super) async fn make(visit: &Visit, form: &Fields) -> Result<Done, Refusal> {
    let (quota, limit) = (quota_of(form, "quota")?, form.number("limit")?);
    visit.gateway.request_increase(&visit.caller, &visit.project, quota, limit, form.text("reason")).await?;
    Ok(Done::saying("The request is waiting for the owner."))
}

pub(super) async fn decide(visit: &Visit, form: &Fields, grant: bool) -> Result<Done, Refusal> {
    visit.gateway.decide_increase(&visit.caller, &visit.project, form.number("target")?, grant).await?;
    Ok(Done::saying(if grant {
        "The increase is granted, and in force."
    } else {
        "The request is declined."
    }))
}
