//! The frame around every page: navigation, and the warnings that matter everywhere.

use maud::{DOCTYPE, Markup, html};
use weirgate_gateway::{Permission, Refusal, role_name};

use super::forms::search;
use super::icons::{self, Icon};
use super::links::{last_id, link};
use super::storage;
use super::widgets::{Tone, badge, callout};
use crate::reply::ASSET_FOLDER;
use crate::visit::Visit;

pub(crate) struct Page {
    pub(crate) title: String,
    pub(crate) section: Option<Section>,
    pub(crate) content: Markup,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Section {
    Overview,
    Devices,
    Agents,
    Activity,
    Subscriptions,
    Tenant,
    Tokens,
}

/// Each with its label, its path under the project, and what it takes to see it.
const SECTIONS: [(Section, &str, &str, Icon, Permission); 7] = [
    (Section::Overview, "Overview", "", icons::OVERVIEW, Permission::ViewMetrics),
    (Section::Devices, "Devices", "/registries", icons::DEVICE, Permission::ListRegistries),
    (Section::Agents, "Agents", "/agents", icons::AGENT, Permission::ViewQuotas),
    (Section::Activity, "Activity", "/activity", icons::ACTIVITY, Permission::ViewActivity),
    (Section::Subscriptions, "Subscriptions", "/subscriptions", icons::QUEUE, Permission::ViewTopics),
    (Section::Tenant, "Tenant settings", "/tenant", icons::GAUGE, Permission::ViewQuotas),
    (Section::Tokens, "Tokens", "/tokens", icons::KEY, Permission::ManageTokens),
];

impl Page {
    pub(crate) fn new(section: Section, title: &str, content: Markup) -> Self {
        Self { title: title.to_owned(), section: Some(section), content }
    }

    /// One that only has something to say.
    pub(crate) fn message(title: &str, body: Markup) -> Self {
        let content =
            html! { div.message { h1 { (title) } (body) a.button href="/" { "Back to the console" } } };
        Self { title: title.to_owned(), section: None, content }
    }
}

/// The first page that the caller may see.
pub(crate) fn landing(visit: &Visit) -> Result<String, Refusal> {
    if visit.project.is_empty() {
        return Ok("/welcome".into());
    }
    let first = SECTIONS.iter().find(|(.., permission)| visit.may(*permission));
    let nothing =
        || Refusal::Denied("This token's role is for the API alone. Sign in with another token.".into());
    first.map(|(_, _, path, ..)| visit.link(path)).ok_or_else(nothing)
}

/// For those who are not signed in.
pub(crate) fn bare(page: Page) -> Markup {
    document(&page.title, html! { main.bare { (brand()) div.card { (page.content) } } })
}

pub(crate) fn framed(visit: &Visit, page: Page, notice: Option<Markup>) -> Markup {
    let body = html! {
        a.skip href="#main" { "Skip to the content" }
        div.frame {
            (sidebar(visit, page.section))
            main #main.stack {
                div #stale hidden {
                    (callout(Tone::Bad, html! { strong { "This page is out of date." } " " span #stale-cause {} }))
                }
                div #warnings.stack data-live { (storage::warnings(visit)) }
                @if let Some(notice) = notice { div.notice { (notice) } }
                (page.content)
            }
        }
    };
    document(&page.title, body)
}

fn document(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Weirgate" }
                link rel="icon" href={ (*ASSET_FOLDER) "icon.svg" };
                link rel="stylesheet" href={ (*ASSET_FOLDER) "console.css" };
                script src={ (*ASSET_FOLDER) "console.js" } {}
            }
            body { (body) }
        }
    }
}

fn brand() -> Markup {
    html! { a.brand href="/" { img src={ (*ASSET_FOLDER) "icon.svg" } alt="" width="26" height="26"; "Weirgate" } }
}

fn sidebar(visit: &Visit, current: Option<Section>) -> Markup {
    let Visit { caller, site, .. } = visit;
    // A token that strays into another project is shown the way back to its own.
    let project = caller.token().map_or(&visit.project, |token| &token.project);
    let may = |permission| !project.is_empty() && caller.may(permission, project);
    let page = |path: &str| link(&format!("projects/{project}{path}"));
    html! {
        aside.sidebar {
            div.top { (brand()) @if site.is_demo { (badge(Tone::Warn, "Demo")) } }
            @if !project.is_empty() { (project_menu(visit, project)) }
            @if may(Permission::ListDevices) { (search(&page("/registries"), "search", "", "Find a device")) }
            nav.sections aria-label="Sections" {
                @for (section, label, path, icon, permission) in SECTIONS {
                    @if may(permission) {
                        a href=(page(path)) aria-current=[(current == Some(section)).then_some("page")] { (icon) (label) }
                    }
                }
            }
            div.account {
                div {
                    strong { (caller.name()) }
                    small { (caller.token().map_or("All projects", |token| last_id(role_name(token.role)))) }
                }
                button.quiet type="button" data-theme-switch aria-label="Switch between light and dark"
                    title="Light or dark" { (icons::THEME) }
                form method="post" action="/sign-out" {
                    button.quiet type="submit" aria-label="Sign out" title="Sign out" { (icons::LEAVE) }
                }
            }
        }
    }
}

fn project_menu(visit: &Visit, current: &str) -> Markup {
    let label = html! { span { small { "Project" } strong { (current) } } };
    if !visit.caller.is_owner() {
        return html! { div.project { div { (label) } } };
    }
    html! {
        details.project {
            summary { (label) (icons::CHOOSE) }
            nav aria-label="Projects" {
                @for project in visit.gateway.projects(&visit.caller) {
                    a href=(link(&format!("projects/{project}"))) { (project) }
                }
                a.new href="/welcome" { "New project" }
            }
        }
    }
}
