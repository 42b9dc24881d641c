//! What a command would throw away, in a sentence. `None` if it would lose nothing.

use anyhow::Result;
use indicatif::DecimalBytes;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::output::{counted, items, str_of};
use crate::remote::{Remote, last_id};

pub(super) async fn of_deleting_subscription(remote: &Remote, name: &str) -> Result<Option<String>> {
    let backlog = remote.get(name, "/backlog").await?;
    let Some(amount) = describe_backlog(&backlog) else { return Ok(None) };
    Ok(Some(format!("Deleting {name} throws away {amount}.")))
}

pub(super) async fn of_seeking(remote: &Remote, name: &str, time: &str) -> Result<Option<String>> {
    let backlog = remote.get(name, "/backlog").await?;
    let Some(amount) = describe_backlog(&backlog) else { return Ok(None) };
    let oldest = str_of(&backlog["oldestPublishTime"]);
    if let Ok(oldest) = OffsetDateTime::parse(oldest, &Rfc3339)
        && let Ok(target) = OffsetDateTime::parse(time, &Rfc3339)
        && target <= oldest
    {
        return Ok(None);
    }
    Ok(Some(format!(
        "{name} has {amount}, the oldest from {oldest}. This seek throws away all that are from before {time}."
    )))
}

pub(super) async fn of_deleting_topic(remote: &Remote, name: &str) -> Result<Option<String>> {
    let size = DecimalBytes(remote.get(name, "/storage").await?["bytes"].as_u64().unwrap_or_default());
    let subscriptions = remote.all(name, "/subscriptions", "subscriptions").await?;
    if subscriptions.is_empty() {
        return Ok(Some(format!("Deleting {name} throws away the {size} that it holds.")));
    }
    Ok(Some(format!(
        "{name} holds {size}. Deleting it leaves that to its {} alone, and no new message arrives there.",
        count(&subscriptions, "subscription")
    )))
}

pub(super) async fn of_deleting_registry(remote: &Remote, name: &str) -> Result<Option<String>> {
    let registry = remote.get(name, "").await?;
    let mut routes = routes(&registry);
    routes.extend(presence_route(remote, name).await?);
    Ok(Some(format!(
        "Deleting {name} throws away its settings, with {} and {}. Its topics stay.",
        describe_routes(&routes),
        count(items(&registry["credentials"]), "CA certificate")
    )))
}

/// Each of `fields` replaces the registry's own. So does `presence_topic`, a whole name or empty.
pub(super) async fn of_updating_registry(
    remote: &Remote,
    name: &str,
    fields: &Value,
    presence_topic: Option<&str>,
) -> Result<Option<String>> {
    let old = remote.get(name, "").await?;
    let mut new = old.clone();
    for (field, value) in fields.as_object().into_iter().flatten() {
        new[field] = value.clone();
    }
    let mut lost_routes = without(routes(&old), &routes(&new));
    if let Some(topic) = presence_topic
        && let Some(route) = presence_route(remote, name).await?
        && route.topic != topic
    {
        lost_routes.push(route);
    }
    let lost_authorities = without(authorities(&old), &authorities(&new));

    let mut lost = Vec::new();
    if !lost_routes.is_empty() {
        lost.push(describe_routes(&lost_routes));
    }
    if !lost_authorities.is_empty() {
        lost.push(count(&lost_authorities, "CA certificate"));
    }
    if lost.is_empty() {
        return Ok(None);
    }
    Ok(Some(format!("This removes {} from {name}.", lost.join(" and "))))
}

pub(super) async fn of_deleting_device(remote: &Remote, name: &str) -> Result<Option<String>> {
    let device = remote.get(name, "?fieldMask=credentials").await?;
    let configs = remote.get(name, "/configVersions").await?;
    let states = remote.get(name, "/states").await?;
    Ok(Some(format!(
        "Deleting {name} throws away its {}, {}, {} and its history.",
        count(items(&device["credentials"]), "key"),
        count(items(&configs["deviceConfigs"]), "config"),
        count(items(&states["deviceStates"]), "state")
    )))
}

/// The `metadata` in `fields` replaces all of the device's.
pub(super) async fn of_updating_device(
    remote: &Remote,
    name: &str,
    fields: &Value,
) -> Result<Option<String>> {
    if fields["metadata"].is_null() {
        return Ok(None);
    }
    let device = remote.get(name, "?fieldMask=metadata").await?;
    let lost = without(keys(&device["metadata"]), &keys(&fields["metadata"]));
    if lost.is_empty() {
        return Ok(None);
    }
    Ok(Some(format!("This removes {} ({}) from {name}.", count(&lost, "metadata entry"), lost.join(", "))))
}

/// `left` is how many keys the device would still have.
pub(super) fn of_deleting_key(name: &str, index: usize, left: usize) -> Option<String> {
    Some(format!("This removes key {index} from {name}, and leaves it {}.", counted(left as u64, "key")))
}

#[derive(PartialEq)]
struct Route {
    messages: String,
    topic: String,
}

fn routes(registry: &Value) -> Vec<Route> {
    let mut routes = Vec::new();
    for config in items(&registry["eventNotificationConfigs"]) {
        let messages = match str_of(&config["subfolderMatches"]) {
            "" => "events".to_owned(),
            subfolder => format!("events/{subfolder}"),
        };
        routes.extend(route(messages, config));
    }
    routes.extend(route("states".to_owned(), &registry["stateNotificationConfig"]));
    routes
}

async fn presence_route(remote: &Remote, registry: &str) -> Result<Option<Route>> {
    Ok(route("presence".to_owned(), &remote.get(registry, "/presenceConfig").await?))
}

fn route(messages: String, config: &Value) -> Option<Route> {
    match str_of(&config["pubsubTopicName"]) {
        "" => None,
        topic => Some(Route { messages, topic: topic.to_owned() }),
    }
}

fn describe_routes(routes: &[Route]) -> String {
    if routes.is_empty() {
        return "no routes".to_owned();
    }
    let each: Vec<_> = routes.iter().map(|it| format!("{} to {}", it.messages, last_id(&it.topic))).collect();
    format!("{} ({})", count(routes, "route"), each.join(", "))
}

/// The PEM of each, without the white space that a file may differ in.
fn authorities(registry: &Value) -> Vec<String> {
    let pem = |it: &Value| str_of(&it["publicKeyCertificate"]["certificate"]).split_whitespace().collect();
    items(&registry["credentials"]).iter().map(pem).collect()
}

fn describe_backlog(backlog: &Value) -> Option<String> {
    let messages = backlog["messages"].as_u64().filter(|&messages| messages > 0)?;
    let size = DecimalBytes(backlog["bytes"].as_u64().unwrap_or_default());
    Some(format!("{} (about {size})", counted(messages, "unacknowledged message")))
}

fn keys(object: &Value) -> Vec<String> {
    object.as_object().map(|fields| fields.keys().cloned().collect()).unwrap_or_default()
}

fn without<T: PartialEq>(mut all: Vec<T>, kept: &[T]) -> Vec<T> {
    all.retain(|item| !kept.contains(item));
    all
}

fn count<T>(list: &[T], noun: &str) -> String {
    counted(list.len() as u64, noun)
}
