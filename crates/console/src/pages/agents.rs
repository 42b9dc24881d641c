//! Agents that are no devices: the callers that some other proxy names in `:checkLimits`.

use maud::html;
use weirgate_gateway::{ActivityFilter, Permission, Refusal, Usage, UsageSubject};

use super::{activity, consumers, limits};
use crate::fields::Fields;
use crate::ui::forms::search;
use crate::ui::icons;
use crate::ui::layout::{Page, Section};
use crate::ui::links::with_query;
use crate::ui::widgets::{card, empty, heading, live, snippet, switch};
use crate::visit::{Done, PAGE_SIZE, Visit};

pub(crate) async fn show(visit: &Visit) -> Result<Page, Refusal> {
    match visit.query.optional("agent") {
        Some(agent) => show_one(visit, agent).await,
        None => show_all(visit).await,
    }
}

pub(crate) async fn submit(visit: &Visit, form: &Fields) -> Result<Done, Refusal> {
    limits::submit(visit, Some(visit.query.text("agent")), form).await
}

async fn show_all(visit: &Visit) -> Result<Page, Refusal> {
    let Visit { gateway, caller, project, site, .. } = visit;
    let mut agents =
        gateway.top_checked_agents(caller, project, consumers::ranking(visit), PAGE_SIZE as u64).await?;
    // One that has a limit and no traffic yet must be found too.
    let limited =
        gateway.project_settings(caller, project)?.limits.into_iter().filter_map(|limit| limit.agent);
    for subject in limited.filter(|agent| !agent.starts_with("projects/")).map(UsageSubject::Agent) {
        if agents.len() < PAGE_SIZE && agents.iter().all(|known| known.subject != subject) {
            agents.push(Usage { subject, totals: [0; 4], periods: Vec::new() });
        }
    }
    let list = match agents.is_empty() {
        true => empty(
            icons::AGENT,
            "No agents yet",
            "An agent shows here after its first check. Open one by name to limit it beforehand.",
        ),
        false => consumers::agents(visit, &agents),
    };
    let call = format!(
        "curl -H \"authorization: Bearer $TOKEN\" \\\n  -d '{{\"agent\":\"chat-proxy\",\"user\":\"user-17\",\"tokens\":1200}}' \\\n  \
         http://127.0.0.1:{}/v1/projects/{project}:checkLimits",
        site.admin_port
    );
    let about = "Callers of any other proxy, such as one in front of a language model, held to the same limits as devices.";
    let content = html! {
        (heading(&[], "Agents", about, search(&visit.link("/agents"), "agent", "", "Open an agent by name")))
        (live("agents", card("Heaviest in the last 24 hours", consumers::dimension_choices(visit), list)))
        (card("Check a call", "", html! {
            p { "The proxy asks before each call, with a " code { "limitChecker" } " token. The answer is 200, or 429 with the limit that fired." }
            (snippet(&call))
        }))
    };
    Ok(Page::new(Section::Agents, "Agents", content))
}

async fn show_one(visit: &Visit, agent: &str) -> Result<Page, Refusal> {
    let (list, tab) = (visit.link("/agents"), visit.query.text("tab"));
    let body = if tab == "history" {
        let whose = ActivityFilter { agent: Some(agent.to_owned()), ..Default::default() };
        activity::history(visit, &visit.project, whose).await?
    } else {
        limits::show(visit, Some(agent), &[]).await?
    };
    let mut tabs = vec![("", "Limits")];
    tabs.extend(visit.may(Permission::ViewActivity).then_some(("history", "History")));
    let content = html! {
        (heading(&[("Agents", list.clone())], agent, html! { span { "An agent of " code { ":checkLimits" } } }, html! {}))
        (switch("tabs", &tabs, tab, |tab| with_query(&list, &[("agent", agent), ("tab", tab)])))
        (body)
    };
    Ok(Page::new(Section::Agents, agent, content))
}
