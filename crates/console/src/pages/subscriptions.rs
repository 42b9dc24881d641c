//! Subscriptions and how far behind each is, and the topics that they read.

use std::sync::Arc;

use maud::{Markup, html};
use weirgate_gateway::topics::{Subscription, Topic};
use weirgate_gateway::{NewSubscription, Paging, Permission, Refusal};

use crate::fields::Fields;
use crate::ui::format::{bytes, count, span};
use crate::ui::forms::{Form, field, required_text, select};
use crate::ui::icons;
use crate::ui::layout::{Page, Section};
use crate::ui::links::last_id;
use crate::ui::widgets::{Tone, badge, card, empty, heading, live, pager, table};
use crate::visit::{Done, Visit};

pub(crate) async fn show(visit: &Visit) -> Result<Page, Refusal> {
    let Visit { gateway, caller, .. } = visit;
    let page = gateway.subscriptions(caller, &visit.name(""), &visit.paging())?;
    let topics = gateway.topics(caller, &visit.name(""), &Paging::default())?.items;
    let mut rows = Vec::new();
    for subscription in &page.items {
        rows.push(row(visit, subscription).await?);
    }
    let head = html! {
        th { "Subscription" } th.minor { "Delivery" } th.number { "Backlog" } th.number.minor { "Size" }
        th.number { "Oldest" } th.number.minor { "Leased" } th.number.minor { "Expired" } th.end { span.unseen { "Actions" } }
    };
    let none = empty(
        icons::QUEUE,
        "No subscriptions",
        "A topic keeps its messages meanwhile, and its first subscription starts at the oldest.",
    );
    let next = page.items.last().filter(|_| page.has_more).map(|last| last.settings().name.clone());
    let list =
        html! { (table(head, html! { @for row in rows { (row) } }, none)) (pager(visit, next.as_deref())) };

    let names = topics.iter().map(|topic| (topic.settings.name.as_str(), last_id(&topic.settings.name)));
    let fields = html! {
        (field("Subscription id", "Starts with a letter.", required_text("id", "")))
        (field("Topic", "", select("topic", names, "")))
    };
    let create = html! {
        @if visit.may(Permission::Consume) && !topics.is_empty() {
            (Form::new("create-subscription", "Create subscription").main_dialog("Create a subscription", fields))
        }
    };
    let content = html! {
        (heading(&[], "Subscriptions", "Each holds its messages until a consumer acknowledges them.", create))
        (live("backlogs", html! { (card("Backlogs", "", list)) (card("Topics", "", topic_table(&topics))) }))
    };
    Ok(Page::new(Section::Subscriptions, "Subscriptions", content))
}

pub(crate) async fn submit(visit: &Visit, form: &Fields) -> Result<Done, Refusal> {
    let Visit { gateway, caller, .. } = visit;
    let name = |field| visit.name(&format!("/subscriptions/{}", form.text(field)));
    match form.operation() {
        "create-subscription" => {
            let new =
                NewSubscription { name: name("id"), topic: form.text("topic").into(), ..Default::default() };
            gateway.create_subscription(caller, new).await?;
            Ok(Done::saying("The subscription is created."))
        }
        "delete-subscription" => {
            gateway.delete_subscription(caller, &name("target")).await?;
            Ok(Done::saying("The subscription is deleted."))
        }
        _ => Err(form.unknown_operation()),
    }
}

async fn row(visit: &Visit, subscription: &Subscription) -> Result<Markup, Refusal> {
    let (settings, backlog) = (subscription.settings(), subscription.backlog().await?);
    let (id, age) = (last_id(&settings.name), visit.gateway.backlog_age(subscription).await?);
    let delivery = match (&settings.push, &settings.mqtt_filters) {
        (Some(_), _) => "Push",
        (_, Some(_)) => "MQTT",
        _ => "Pull",
    };
    Ok(html! {
        tr {
            td { strong.name { (id) } small.details { "on " (last_id(visit.gateway.topic_name(subscription))) } }
            td.minor { (badge(Tone::Plain, delivery)) }
            td.number { (count(backlog.messages)) }
            td.number.minor { (bytes(backlog.bytes)) }
            td.number { @if backlog.messages == 0 { span.muted { "None" } } @else { (span(age.as_secs())) } }
            td.number.minor { (count(backlog.leased)) }
            td.number.minor.alarming[backlog.expired > 0] { (count(backlog.expired)) }
            td.end {
                @if visit.caller.may_discard_backlog(subscription) {
                    (Form::new("delete-subscription", "Delete").on(id).confirm(&format!("Delete {id}?"), "Its backlog is given up. This cannot be undone."))
                }
            }
        }
    })
}

fn topic_table(topics: &[Arc<Topic>]) -> Markup {
    let rows = html! {
        @for topic in topics {
            tr {
                td { code { (topic.settings.name) } @if topic.is_failing() { " " (badge(Tone::Bad, "Cannot be written")) } }
                td.number { (bytes(topic.stored_bytes())) }
            }
        }
    };
    let none = empty(icons::QUEUE, "No topics", "Creating a registry creates the topic for its events.");
    table(html! { th { "Topic" } th.number { "On disk" } }, rows, none)
}
