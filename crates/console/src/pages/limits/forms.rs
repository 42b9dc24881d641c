//! Adding, changing and deleting a custom limit.

use maud::{Markup, html};
use weirgate_gateway::quota::{Action, Dimension, LimitId, Scope, Window};
use weirgate_gateway::registry::CustomLimit;
use weirgate_gateway::{LimitPatch, NewLimit, Refusal};

use super::describe;
use crate::fields::Fields;
use crate::ui::forms::{Form, field, number, select};
use crate::visit::{Done, Visit};

pub(super) fn add(agent: Option<&str>) -> Markup {
    let scopes: &[_] = match agent {
        Some(_) => &[(Scope::Agent, "All that it sends"), (Scope::User, "Each of its users")],
        None => &[
            (Scope::Tenant, "The whole project"),
            (Scope::Agent, "Each device and agent"),
            (Scope::User, "Each user"),
        ],
    };
    let dimensions = Dimension::ALL.iter().map(|dimension| (dimension.as_str(), dimension.as_str()));
    let fields = html! {
        (field("Covers", "", select("scope", scopes.iter().map(|(scope, label)| (scope.as_str(), *label)), "")))
        div.row {
            (field("At most", "", number("limit", None)))
            (field("Of", "", select("dimension", dimensions, "")))
            (window_field(Window::Minute))
        }
        (action_field(Action::Deny))
    };
    Form::new("add-limit", "Add limit").main_dialog("Add a limit", fields)
}

pub(super) fn edit(limit: &CustomLimit) -> Markup {
    let id = LimitId::Custom(limit.number);
    let fields = html! {
        div.row {
            (field("At most", limit.dimension.as_str(), number("limit", Some(limit.limit))))
            (window_field(limit.window))
        }
        (action_field(limit.action))
    };
    let consequence = format!("{} will no longer hold.", describe(limit));
    html! {
        (Form::new("edit-limit", "Save").on(limit.number).dialog("Edit", &format!("Edit {id}"), fields))
        (Form::new("delete-limit", "Delete").on(limit.number).confirm(&format!("Delete {id}?"), &consequence))
    }
}

pub(crate) fn action_field(chosen: Action) -> Markup {
    let actions = [
        (Action::Deny, "Deny: refuse the request"),
        (Action::Throttle, "Throttle: slow MQTT to the limit"),
        (Action::Observe, "Observe: record it and let it through"),
    ];
    field(
        "When over",
        "",
        select("action", actions.map(|(action, label)| (action.as_str(), label)), chosen.as_str()),
    )
}

fn window_field(chosen: Window) -> Markup {
    let windows = Window::ALL.iter().map(|window| (window.as_str(), window.as_str()));
    field("Per", "", select("window", windows, chosen.as_str()))
}

pub(crate) async fn submit(visit: &Visit, agent: Option<&str>, form: &Fields) -> Result<Done, Refusal> {
    let Visit { gateway, caller, project, .. } = visit;
    let limit = match form.operation() {
        "add-limit" => {
            let new = NewLimit {
                scope: form.word("scope")?,
                agent: agent.map(str::to_owned),
                dimension: form.word("dimension")?,
                window: form.word("window")?,
                limit: form.number("limit")?,
                action: form.word("action")?,
            };
            gateway.create_limit(caller, project, new).await?
        }
        "edit-limit" => {
            let patch = LimitPatch {
                limit: Some(form.number("limit")?),
                window: Some(form.word("window")?),
                action: Some(form.word("action")?),
            };
            gateway.update_limit(caller, project, form.number("target")?, patch).await?
        }
        "delete-limit" => {
            gateway.delete_limit(caller, project, form.number("target")?).await?;
            return Ok(Done::saying("The limit is deleted."));
        }
        _ => return Err(form.unknown_operation()),
    };
    Ok(Done::saying(format!("{} is in force: {}.", LimitId::Custom(limit.number), describe(&limit))))
}
