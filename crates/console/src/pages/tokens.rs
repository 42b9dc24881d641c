//! The project's operator tokens.

use maud::html;
use weirgate_gateway::registry::Role;
use weirgate_gateway::{ROLES, Refusal, parse_role, role_name};

use crate::fields::Fields;
use crate::ui::format::relative;
use crate::ui::forms::{Form, field, required_text, select};
use crate::ui::icons;
use crate::ui::layout::{Page, Section};
use crate::ui::links::last_id;
use crate::ui::widgets::{Tone, badge, card, empty, heading, snippet, table};
use crate::visit::{Done, Visit};

pub(crate) fn show(visit: &Visit) -> Result<Page, Refusal> {
    let tokens = visit.gateway.tokens(&visit.caller, &visit.project)?;
    let roles = ROLES.map(|(role, name)| (name, format!("{}: {}", last_id(name), purpose(role))));
    let fields = html! {
        (field("Name", "The history names it for each change that it makes.", required_text("name", "")))
        (field("Role", "", select("role", roles.iter().map(|(name, label)| (*name, label.as_str())), "")))
    };
    let head =
        html! { th { "Name" } th { "Role" } th.minor { "Created" } th.end { span.unseen { "Actions" } } };
    let rows = html! {
        @for token in &tokens {
            tr {
                td { strong.name { (token.name) } @if visit.caller.token() == Some(token) { " " (badge(Tone::Good, "You")) } }
                td { code { (last_id(role_name(token.role))) } small.details { (purpose(token.role)) } }
                td.minor { (relative(token.created, visit.now)) }
                td.end {
                    (Form::new("revoke-token", "Revoke").on(&token.name).confirm(&format!("Revoke {}?", token.name), "Its sessions, streams and connections end at once."))
                }
            }
        }
    };
    let none = empty(
        icons::KEY,
        "No tokens yet",
        "Give each person and service its own, with the least role that works.",
    );
    let create = Form::new("create-token", "Create token").main_dialog("Create a token", fields);
    let content = html! {
        (heading(&[], "Tokens", "A token has one role in this project, in the API and in the console alike.", create))
        (card("Tokens of this project", "", table(head, rows, none)))
    };
    Ok(Page::new(Section::Tokens, "Tokens", content))
}

pub(crate) async fn submit(visit: &Visit, form: &Fields) -> Result<Done, Refusal> {
    let Visit { gateway, caller, project, .. } = visit;
    match form.operation() {
        "create-token" => {
            let role = parse_role("The role", form.text("role"))?;
            let (token, secret) = gateway.create_token(caller, project, form.text("name"), role).await?;
            Ok(Done::saying(html! {
                strong { "The token " (token.name) " is created." } " Copy it: it cannot be shown again."
                (snippet(&secret))
            }))
        }
        "revoke-token" => {
            gateway.revoke_token(caller, project, form.text("target")).await?;
            Ok(Done::saying("The token is revoked."))
        }
        _ => Err(form.unknown_operation()),
    }
}

fn purpose(role: Role) -> &'static str {
    match role {
        Role::Viewer => "sees devices, history and usage",
        Role::DeviceController => "also sends configs and commands",
        Role::Provisioner => "also manages devices",
        Role::Editor => "also manages registries, reads telemetry",
        Role::Admin => "also manages limits and tokens",
        Role::Subscriber => "only reads telemetry",
        Role::MetricsReader => "only sees metrics and quotas",
        Role::LimitChecker => "only calls :checkLimits",
    }
}
