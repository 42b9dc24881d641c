//! Topics and subscriptions: who may make, see and read them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use weirgate_registry::{Page, UnixMicros};
use weirgate_topics::{Subscription, SubscriptionSettings, Topic, TopicSettings};

use super::{NewPush, Paging};
use crate::{Caller, Gateway, Permission, Refusal, names};

/// Of topics, and of subscriptions, in one project.
const MAX_PER_PROJECT: usize = 1_000;
const DEFAULT_LEASE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub struct NewSubscription {
    pub name: String,
    pub topic: String,
    /// Zero takes the default.
    pub ack_deadline_seconds: i32,
    pub retention: Option<Duration>,
    pub labels: BTreeMap<String, String>,
    pub push: Option<NewPush>,
}

/// A lease of `least` to 600 seconds.
pub fn lease_time(field: &str, seconds: i32, least: i32) -> Result<Duration, Refusal> {
    if !(least..=600).contains(&seconds) {
        return Err(Refusal::invalid(field, format_args!("must be {least} to 600 seconds, not {seconds}")));
    }
    Ok(Duration::from_secs(seconds.unsigned_abs().into()))
}

impl Gateway {
    pub async fn create_topic(
        &self,
        caller: &Caller,
        name: &str,
        labels: BTreeMap<String, String>,
        retention: Option<Duration>,
    ) -> Result<Arc<Topic>, Refusal> {
        let create = async {
            let [project, _] = names::parse("name", name, ["projects", "topics"])?;
            caller.require(Permission::ManageTopics, project, None)?;
            self.check_new_topic("name", name)?;
            check_settings(&labels, retention)?;
            if self.topics.topic(name).is_some() {
                return Err(Refusal::Exists(format!("The topic {name}")));
            }
            self.project_or_new(project).await?;
            Ok(self
                .topics
                .create_topic(TopicSettings { name: name.to_owned(), labels, retention, internal: false })
                .await?)
        };
        self.write(caller, "CreateTopic", name, create).await
    }

    pub fn topic(&self, caller: &Caller, name: &str) -> Result<Arc<Topic>, Refusal> {
        let [project, _] = names::parse("topic", name, ["projects", "topics"])?;
        self.allow(caller, Permission::ViewTopics, project, None)?;
        self.existing_topic(name)
    }

    /// `parent` is `projects/P`.
    pub fn topics(
        &self,
        caller: &Caller,
        parent: &str,
        paging: &Paging,
    ) -> Result<Page<Arc<Topic>>, Refusal> {
        let [project] = names::parse("project", parent, ["projects"])?;
        self.allow(caller, Permission::ViewTopics, project, None)?;
        Ok(self.page(project, self.topics.topics(&format!("{parent}/")), paging, |topic| {
            topic.settings.name.clone()
        }))
    }

    /// Its subscriptions stay, and can still read what they have not acknowledged.
    pub async fn delete_topic(&self, caller: &Caller, name: &str) -> Result<(), Refusal> {
        let delete = async {
            let [project, _] = names::parse("topic", name, ["projects", "topics"])?;
            caller.require(Permission::ManageTopics, project, None)?;
            self.existing_topic(name)?;
            if let Some(user) =
                self.directory.registries_under("").iter().find(|registry| registry.routes.load().uses(name))
            {
                let user = if caller.may(Permission::GetRegistry, &user.project.id) {
                    &user.name
                } else {
                    "of another project"
                };
                return Err(Refusal::Precondition(format!(
                    "The registry {user} sends to this topic. Route it elsewhere first."
                )));
            }
            Ok(self.topics.delete_topic(name).await?)
        };
        self.write(caller, "DeleteTopic", name, delete).await
    }

    /// The name of a subscription's topic, as Pub/Sub shows it.
    pub fn topic_name<'a>(&self, subscription: &'a Subscription) -> &'a str {
        if self.topics.is_deleted(&subscription.topic) {
            "_deleted-topic_"
        } else {
            &subscription.topic.settings.name
        }
    }

    /// A subscription's retention, as Pub/Sub shows it. Its topic's applies instead if that is longer.
    pub fn retention_of(&self, subscription: &Subscription) -> Duration {
        subscription
            .settings()
            .retention
            .or(subscription.topic.settings.retention)
            .unwrap_or(self.options.retention.unread)
    }

    /// The age of a subscription's oldest unacknowledged message, or zero if it has none.
    pub async fn backlog_age(&self, subscription: &Subscription) -> Result<Duration, Refusal> {
        let age =
            subscription.oldest_time().await?.map_or(0, |time| self.clock.now().unix.saturating_sub(time));
        Ok(Duration::from_micros(age.max(0) as u64))
    }

    pub async fn create_subscription(
        &self,
        caller: &Caller,
        new: NewSubscription,
    ) -> Result<Arc<Subscription>, Refusal> {
        let NewSubscription { name, topic, ack_deadline_seconds, retention, labels, push } = new;
        let create = async {
            let [project, id] = names::parse("name", &name, ["projects", "subscriptions"])?;
            caller.require(Permission::Consume, project, None)?;
            let [topic_project, _] = names::parse("topic", &topic, ["projects", "topics"])?;
            caller.require(Permission::Consume, topic_project, None)?;
            names::check_place("project", project)?;
            names::check_id("The subscription's id", id, names::MAX_NAME_BYTES)?;
            check_not_a_sessions_id(id)?;
            check_settings(&labels, retention)?;
            let ack_deadline = match ack_deadline_seconds {
                0 => Duration::ZERO,
                seconds => lease_time("ackDeadlineSeconds", seconds, 10)?,
            };
            let push = push.map(|push| push.check(caller, project)).transpose()?;
            let topic = self.existing_topic(&topic)?;
            if self.topics.subscription(&name).is_some() {
                return Err(Refusal::Exists(format!("The subscription {name}")));
            }
            self.project_or_new(project).await?;
            let settings = SubscriptionSettings {
                name: name.clone(),
                ack_deadline,
                retention,
                labels,
                push,
                mqtt_filters: None,
                creator: caller.fingerprint(),
            };
            self.add_subscription(&topic, settings).await
        };
        self.write(caller, "CreateSubscription", &name, create).await
    }

    pub fn subscription(&self, caller: &Caller, name: &str) -> Result<Arc<Subscription>, Refusal> {
        let [project, _] = names::parse("subscription", name, ["projects", "subscriptions"])?;
        self.allow(caller, Permission::ViewTopics, project, None)?;
        self.existing_subscription(name)
    }

    /// `parent` is `projects/P`.
    pub fn subscriptions(
        &self,
        caller: &Caller,
        parent: &str,
        paging: &Paging,
    ) -> Result<Page<Arc<Subscription>>, Refusal> {
        let [project] = names::parse("project", parent, ["projects"])?;
        self.allow(caller, Permission::ViewTopics, project, None)?;
        Ok(self.page(project, self.topics.subscriptions(&format!("{parent}/")), paging, |it| {
            it.settings().name.clone()
        }))
    }

    /// All of a project's, for their backlog alone.
    pub fn monitored_subscriptions(
        &self,
        caller: &Caller,
        project: &str,
    ) -> Result<Vec<Arc<Subscription>>, Refusal> {
        self.allow(caller, Permission::ViewMetrics, project, None)?;
        Ok(self.topics.subscriptions(&format!("projects/{project}/")))
    }

    /// The names of those subscriptions of a topic that the caller may see.
    pub fn subscriptions_of(
        &self,
        caller: &Caller,
        topic: &str,
        paging: &Paging,
    ) -> Result<Page<String>, Refusal> {
        let names = self
            .topics
            .subscriptions_of(&self.topic(caller, topic)?)
            .into_iter()
            .map(|it| it.settings().name.clone());
        let visible = names.filter(|name| caller.may(Permission::ViewTopics, project_of(name))).collect();
        Ok(self.page(project_of(topic), visible, paging, String::clone))
    }

    pub async fn delete_subscription(&self, caller: &Caller, name: &str) -> Result<(), Refusal> {
        let delete = async {
            let subscription = self.subscription_to_change(caller, name)?;
            if !caller.may_discard_backlog(&subscription) {
                return Err(not_its_own(caller, "delete it"));
            }
            self.topics.delete_subscription(name).await?;
            self.subscriptions_changed.notify_one();
            Ok(())
        };
        self.write(caller, "DeleteSubscription", name, delete).await
    }

    /// `None` makes it a pull subscription.
    pub async fn set_push(&self, caller: &Caller, name: &str, push: Option<NewPush>) -> Result<(), Refusal> {
        let set = async {
            let subscription = self.subscription_to_change(caller, name)?;
            caller.require(Permission::Push, project_of(name), None)?;
            let push = push.map(|push| push.check(caller, project_of(name))).transpose()?;
            subscription.change_settings(|settings| settings.push = push);
            self.subscriptions_changed.notify_one();
            Ok(subscription.save().await?)
        };
        self.write(caller, "ModifyPushConfig", name, set).await
    }

    /// Whoever may consume may go back. Skipping unacknowledged messages takes the right to delete them.
    pub async fn seek(&self, caller: &Caller, name: &str, time: UnixMicros) -> Result<(), Refusal> {
        let seek = async {
            let subscription = self.subscription_to_change(caller, name)?;
            if caller.may_discard_backlog(&subscription) {
                return Ok(subscription.seek(time).await?);
            }
            let now = self.clock.now().unix;
            if subscription.oldest_time().await?.is_some_and(|oldest| oldest < time) {
                return Err(not_its_own(caller, "seek past its unacknowledged messages"));
            }
            // A time in the future would skip what has arrived since that check.
            Ok(subscription.seek(time.min(now)).await?)
        };
        self.write(caller, "Seek", name, seek).await
    }

    /// A subscription that the caller may pull from and acknowledge on.
    pub fn subscription_to_read(&self, caller: &Caller, name: &str) -> Result<Arc<Subscription>, Refusal> {
        let [project, _] = names::parse("subscription", name, ["projects", "subscriptions"])?;
        self.allow(caller, Permission::Consume, project, None)?;
        self.existing_subscription(name)
    }

    /// A topic's messages from now on. Watching is no subscription: it holds nothing back.
    pub async fn watch(&self, caller: &Caller, topic: &str) -> Result<Arc<Subscription>, Refusal> {
        let [project, _] = names::parse("topic", topic, ["projects", "topics"])?;
        self.allow(caller, Permission::Consume, project, None)?;
        Ok(Subscription::watching(self.existing_topic(topic)?).await?)
    }

    pub(crate) fn existing_topic(&self, name: &str) -> Result<Arc<Topic>, Refusal> {
        self.topics
            .topic(name)
            .ok_or_else(|| Refusal::NotFound(format!("The topic {}", Refusal::quote(name))))
    }

    pub(crate) async fn add_subscription(
        &self,
        topic: &Arc<Topic>,
        settings: SubscriptionSettings,
    ) -> Result<Arc<Subscription>, Refusal> {
        if self.topics.subscriptions(&format!("projects/{}/", project_of(&settings.name))).len()
            >= MAX_PER_PROJECT
        {
            return Err(Refusal::Exhausted(format!(
                "The project has {MAX_PER_PROJECT} subscriptions. Delete some first."
            )));
        }
        let settings =
            SubscriptionSettings { ack_deadline: settings.ack_deadline.max(DEFAULT_LEASE), ..settings };
        let subscription = self.topics.create_subscription(topic, settings).await?;
        self.subscriptions_changed.notify_one();
        Ok(subscription)
    }

    /// Checks the name of a topic that is created if it does not exist, and gives its project.
    pub(super) fn check_new_topic<'a>(&self, field: &str, name: &'a str) -> Result<&'a str, Refusal> {
        let [project, id] = names::parse(field, name, ["projects", "topics"])?;
        names::check_place(field, project)?;
        names::check_id(&format!("The topic id in {field}"), id, names::MAX_NAME_BYTES)?;
        if self.topics.topic(name).is_none()
            && self.topics.topics(&format!("projects/{project}/")).len() >= MAX_PER_PROJECT
        {
            return Err(Refusal::Exhausted(format!(
                "The project has {MAX_PER_PROJECT} topics. Delete some first."
            )));
        }
        Ok(project)
    }

    fn existing_subscription(&self, name: &str) -> Result<Arc<Subscription>, Refusal> {
        self.topics
            .subscription(name)
            .ok_or_else(|| Refusal::NotFound(format!("The subscription {}", Refusal::quote(name))))
    }

    /// A write to a subscription needs rights on its topic too.
    fn subscription_to_change(&self, caller: &Caller, name: &str) -> Result<Arc<Subscription>, Refusal> {
        let [project, _] = names::parse("subscription", name, ["projects", "subscriptions"])?;
        caller.require(Permission::Consume, project, None)?;
        let subscription = self.existing_subscription(name)?;
        caller
            .require(Permission::Consume, project_of(&subscription.topic.settings.name), None)
            .map(|()| subscription)
    }
}

impl Caller {
    /// Whether it may delete the subscription, or seek past messages that nobody has acknowledged.
    pub fn may_discard_backlog(&self, subscription: &Subscription) -> bool {
        let settings = subscription.settings();
        let project = project_of(&settings.name);
        let may_consume = self.may(Permission::Consume, project)
            && self.may(Permission::Consume, project_of(&subscription.topic.settings.name));
        may_consume && (self.may(Permission::DiscardAnyBacklog, project) || self.has_made(&settings))
    }

    fn has_made(&self, settings: &SubscriptionSettings) -> bool {
        // An MQTT session goes by its token's name, and any token of that name can end it with a clean start.
        if settings.mqtt_filters.is_some() {
            return settings.labels.get("mqtt_token").is_some_and(|name| name == self.name());
        }
        settings.creator.is_some() && settings.creator == self.fingerprint()
    }
}

fn not_its_own(caller: &Caller, action: &str) -> Refusal {
    Refusal::Denied(format!(
        "The token {} did not make this subscription, so it needs the permission {} to {action}. \
         Use the token that made it, or one with roles/cloudiot.editor.",
        caller.name(),
        Permission::DiscardAnyBacklog.name(),
    ))
}

/// Whoever took a session's id beforehand would count as having made that session.
fn check_not_a_sessions_id(id: &str) -> Result<(), Refusal> {
    let Some(digits) = id.strip_prefix("mqtt-") else { return Ok(()) };
    if digits.len() == 24 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(Refusal::invalid(
            "The subscription's id",
            "must not be mqtt- and 24 hexadecimal digits, which names an MQTT session",
        ));
    }
    Ok(())
}

fn project_of(name: &str) -> &str {
    name.split('/').nth(1).unwrap_or_default()
}

fn check_settings(labels: &BTreeMap<String, String>, retention: Option<Duration>) -> Result<(), Refusal> {
    if labels.len() > 64 || labels.iter().any(|(key, value)| key.len().max(value.len()) > 128) {
        return Err(Refusal::invalid(
            "labels",
            "must be at most 64, with keys and values of at most 128 bytes",
        ));
    }
    if retention.is_some_and(|retention| !(600..=31 * 86_400).contains(&retention.as_secs())) {
        return Err(Refusal::invalid("messageRetentionDuration", "must be 10 minutes to 31 days"));
    }
    Ok(())
}
