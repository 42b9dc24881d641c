//! The catalogue of built-in quotas, as it stands for the project.

use maud::{Markup, html};
use weirgate_gateway::quota::{Kind, Quota, Unit};
use weirgate_gateway::{Permission, QuotaPatch, QuotaView, Refusal};

use super::quota_of;
use crate::fields::Fields;
use crate::pages::limits::{action_badge, action_field};
use crate::ui::format::{bytes, count};
use crate::ui::forms::{Form, field, number};
use crate::ui::widgets::{card, identifier, live, meter, table};
use crate::visit::{Done, Visit};

pub(super) fn show(visit: &Visit) -> Result<Markup, Refusal> {
    let quotas = visit.gateway.quotas(&visit.caller, &visit.project)?;
    let group = |title: &str, is_in: fn(Kind) -> bool| {
        let head = html! { th { "Quota" } th.usage.minor { "In use" } th.number.limit { "Limit" } th.end { span.unseen { "Actions" } } };
        let rows = html! { @for view in quotas.iter().filter(|view| is_in(view.quota.row().kind)) { (row(visit, view)) } };
        card(title, "", table(head, rows, html! {}))
    };
    let groups = html! {
        (group("Rates", |kind| matches!(kind, Kind::Rate { .. })))
        (group("Sizes and counts", |kind| matches!(kind, Kind::Size { .. })))
        (group("Times", |kind| matches!(kind, Kind::Time)))
    };
    Ok(live("quotas", groups))
}

pub(super) async fn edit(visit: &Visit, form: &Fields) -> Result<Done, Refusal> {
    let Visit { gateway, caller, project, .. } = visit;
    let quota = quota_of(form, "target")?;
    // Only what differs is sent, since the limit and the action each take rights of their own.
    let old = gateway.quotas(caller, project)?[quota as usize].setting;
    let action = form.optional("action").map(|_| form.word("action")).transpose()?;
    let patch = QuotaPatch {
        limit: Some(form.number("limit")?).filter(|&limit| limit != old.limit),
        action: action.filter(|&action| action != old.action),
    };
    let changed = gateway.update_quota(caller, project, quota, patch).await?;
    Ok(Done::saying(format!("{quota} is {}.", in_unit(quota, changed.setting.limit))))
}

pub(super) fn in_unit(quota: Quota, amount: u64) -> String {
    match quota.row().unit() {
        Unit::Count => count(amount),
        Unit::Bytes => bytes(amount),
        Unit::Seconds => format!("{} s", count(amount)),
    }
}

fn row(visit: &Visit, &QuotaView { quota, setting, default, usage }: &QuotaView) -> Markup {
    let row = quota.row();
    let rule =
        if row.adjustable { "The owner can raise it." } else { "Only the configuration file can raise it." };
    let fields = html! {
        (field("Limit", format!("The default is {} {}. {rule}", count(default), row.counts), number("limit", Some(setting.limit))))
        @if row.is_rate() { (action_field(setting.action)) }
    };
    html! {
        tr id=(row.id) {
            td { (identifier(row.id)) " " (action_badge(setting.action)) small.details { (row.counts) } }
            td.minor { @if let Some(used) = usage { small { (in_unit(quota, used)) } (meter(used, setting.limit)) } }
            td.number {
                (in_unit(quota, setting.limit))
                @if setting.limit != default { small.details { "default " (in_unit(quota, default)) } }
            }
            td.end {
                @if visit.may(Permission::ManageLimits) { (Form::new("edit-quota", "Save").on(quota).dialog("Edit", row.id, fields)) }
            }
        }
    }
}
