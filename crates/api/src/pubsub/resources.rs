//! Creating, finding and deleting topics and subscriptions.

use std::time::Duration;

use google_pubsub::google::pubsub::v1 as pubsub;
use weirgate_gateway::topics::{Subscription, Topic};
use weirgate_gateway::{NewPush, NewSubscription, Refusal};

use crate::Call;
use crate::paging::{next_token, paging};

const BEARER_ATTRIBUTE: &str = "bearer-secret";

pub(crate) async fn create_topic(call: Call, topic: pubsub::Topic) -> Result<pubsub::Topic, Refusal> {
    refuse_lacking([
        ("messageStoragePolicy", is_set(&topic.message_storage_policy)),
        ("kmsKeyName", !topic.kms_key_name.is_empty()),
        ("schemaSettings", is_set(&topic.schema_settings)),
        ("ingestionDataSourceSettings", is_set(&topic.ingestion_data_source_settings)),
        ("messageTransforms", !topic.message_transforms.is_empty()),
        ("tags", !topic.tags.is_empty()),
    ])?;
    let retention = read_retention(topic.message_retention_duration);
    Ok(write_topic(&*call.gateway.create_topic(&call.caller, &topic.name, topic.labels, retention).await?))
}

pub(crate) async fn get_topic(
    call: Call,
    request: pubsub::GetTopicRequest,
) -> Result<pubsub::Topic, Refusal> {
    Ok(write_topic(&*call.gateway.topic(&call.caller, &request.topic)?))
}

pub(crate) async fn list_topics(
    call: Call,
    request: pubsub::ListTopicsRequest,
) -> Result<pubsub::ListTopicsResponse, Refusal> {
    let page = call.gateway.topics(
        &call.caller,
        &request.project,
        &paging(request.page_size, &request.page_token)?,
    )?;
    let next_page_token = next_token(&page, |topic| topic.settings.name.clone());
    Ok(pubsub::ListTopicsResponse {
        topics: page.items.iter().map(|topic| write_topic(topic)).collect(),
        next_page_token,
    })
}

pub(crate) async fn list_topic_subscriptions(
    call: Call,
    request: pubsub::ListTopicSubscriptionsRequest,
) -> Result<pubsub::ListTopicSubscriptionsResponse, Refusal> {
    let page = call.gateway.subscriptions_of(
        &call.caller,
        &request.topic,
        &paging(request.page_size, &request.page_token)?,
    )?;
    Ok(pubsub::ListTopicSubscriptionsResponse {
        next_page_token: next_token(&page, String::clone),
        subscriptions: page.items,
    })
}

pub(crate) async fn delete_topic(call: Call, request: pubsub::DeleteTopicRequest) -> Result<(), Refusal> {
    call.gateway.delete_topic(&call.caller, &request.topic).await
}

/// `retainAckedMessages` needs no switch: read messages always stay for `Seek`, within their budget.
pub(crate) async fn create_subscription(
    call: Call,
    given: pubsub::Subscription,
) -> Result<pubsub::Subscription, Refusal> {
    refuse_lacking([
        ("bigqueryConfig", is_set(&given.bigquery_config)),
        ("cloudStorageConfig", is_set(&given.cloud_storage_config)),
        ("bigtableConfig", is_set(&given.bigtable_config)),
        ("enableMessageOrdering", given.enable_message_ordering),
        ("expirationPolicy.ttl", is_set(&given.expiration_policy)),
        ("filter", !given.filter.is_empty()),
        ("deadLetterPolicy", is_set(&given.dead_letter_policy)),
        ("retryPolicy", is_set(&given.retry_policy)),
        ("detached", given.detached),
        ("enableExactlyOnceDelivery", given.enable_exactly_once_delivery),
        ("messageTransforms", !given.message_transforms.is_empty()),
        ("tags", !given.tags.is_empty()),
    ])?;
    let new = NewSubscription {
        name: given.name,
        topic: given.topic,
        ack_deadline_seconds: given.ack_deadline_seconds,
        retention: read_retention(given.message_retention_duration),
        labels: given.labels,
        push: read_push(given.push_config)?,
    };
    Ok(write_subscription(&call, &*call.gateway.create_subscription(&call.caller, new).await?))
}

pub(crate) async fn get_subscription(
    call: Call,
    request: pubsub::GetSubscriptionRequest,
) -> Result<pubsub::Subscription, Refusal> {
    Ok(write_subscription(&call, &*call.gateway.subscription(&call.caller, &request.subscription)?))
}

pub(crate) async fn list_subscriptions(
    call: Call,
    request: pubsub::ListSubscriptionsRequest,
) -> Result<pubsub::ListSubscriptionsResponse, Refusal> {
    let page = call.gateway.subscriptions(
        &call.caller,
        &request.project,
        &paging(request.page_size, &request.page_token)?,
    )?;
    let next_page_token = next_token(&page, |subscription| subscription.settings().name.clone());
    Ok(pubsub::ListSubscriptionsResponse {
        subscriptions: page.items.iter().map(|it| write_subscription(&call, it)).collect(),
        next_page_token,
    })
}

pub(crate) async fn delete_subscription(
    call: Call,
    request: pubsub::DeleteSubscriptionRequest,
) -> Result<(), Refusal> {
    call.gateway.delete_subscription(&call.caller, &request.subscription).await
}

pub(crate) async fn modify_push_config(
    call: Call,
    request: pubsub::ModifyPushConfigRequest,
) -> Result<(), Refusal> {
    call.gateway.set_push(&call.caller, &request.subscription, read_push(request.push_config)?).await
}

fn is_set<T: Default + PartialEq>(field: &Option<T>) -> bool {
    field.as_ref().is_some_and(|value| *value != T::default())
}

fn refuse_lacking<const N: usize>(fields: [(&str, bool); N]) -> Result<(), Refusal> {
    fields
        .iter()
        .find(|(_, is_set)| *is_set)
        .map_or(Ok(()), |(name, _)| Err(Refusal::Unimplemented(format!("The field {name}"))))
}

/// A negative one becomes zero, which is then refused as too short.
fn read_retention(given: Option<prost_types::Duration>) -> Option<Duration> {
    given.map(|given| Duration::from_secs(given.seconds.try_into().unwrap_or(0)))
}

fn write_retention(retention: Option<Duration>) -> Option<prost_types::Duration> {
    retention?.try_into().ok()
}

fn read_push(config: Option<pubsub::PushConfig>) -> Result<Option<NewPush>, Refusal> {
    let pubsub::PushConfig { push_endpoint, mut attributes, authentication_method, wrapper } =
        config.unwrap_or_default();
    let bearer_secret = attributes.remove(BEARER_ATTRIBUTE);
    attributes.retain(|name, value| name != "x-goog-version" || !matches!(value.as_str(), "v1" | "v1beta2"));
    let other_attribute =
        attributes.keys().next().map(|name| format!("pushConfig.attributes[{}]", Refusal::quote(name)));
    refuse_lacking([
        ("pushConfig.oidcToken (use the attribute bearer-secret)", authentication_method.is_some()),
        ("pushConfig.noWrapper", matches!(wrapper, Some(pubsub::push_config::Wrapper::NoWrapper(_)))),
        (other_attribute.as_deref().unwrap_or_default(), other_attribute.is_some()),
    ])?;
    Ok((!push_endpoint.is_empty()).then_some(NewPush { endpoint: push_endpoint, bearer_secret }))
}

fn write_topic(topic: &Topic) -> pubsub::Topic {
    let settings = topic.settings.clone();
    let message_retention_duration = write_retention(settings.retention);
    pubsub::Topic {
        name: settings.name,
        labels: settings.labels,
        message_retention_duration,
        ..Default::default()
    }
}

fn write_subscription(call: &Call, subscription: &Subscription) -> pubsub::Subscription {
    let settings = subscription.settings();
    let push_endpoint = settings.push.as_ref().map(|push| push.endpoint.clone()).unwrap_or_default();
    pubsub::Subscription {
        name: settings.name.clone(),
        topic: call.gateway.topic_name(subscription).to_owned(),
        push_config: Some(pubsub::PushConfig { push_endpoint, ..Default::default() }),
        ack_deadline_seconds: settings.ack_deadline.as_secs() as i32,
        message_retention_duration: write_retention(Some(call.gateway.retention_of(subscription))),
        topic_message_retention_duration: write_retention(subscription.topic.settings.retention),
        labels: settings.labels.clone(),
        state: pubsub::subscription::State::Active.into(),
        ..Default::default()
    }
}
