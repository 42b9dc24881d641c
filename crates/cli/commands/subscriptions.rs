use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use weirgate_client::Method;

use super::confirm::confirm;
use super::tail::message_cells;
use super::{losses, seconds};
use crate::output::{cells, items, note, str_of};
use crate::remote::{Remote, project_of};
use crate::text::parse_duration;

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Make a subscription. A topic's first starts at its oldest message, later ones at the present
    Create {
        subscription: String,
        /// The topic to read
        #[arg(long, default_value = "events")]
        topic: String,
        /// How long a consumer has to acknowledge a message [default: 10s]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        ack_deadline: Option<Duration>,
        /// How long unread messages stay [default: the topic's]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        message_retention_duration: Option<Duration>,
        #[command(flatten)]
        push: Push,
    },
    /// List the subscriptions of a project, with their backlogs
    List,
    /// Show a subscription's settings and backlog
    Describe { subscription: String },
    /// Take messages. They come again unless they are acknowledged
    Pull {
        subscription: String,
        /// At most this many
        #[arg(long, value_name = "N", default_value = "10")]
        limit: u32,
        /// Acknowledge them once they are printed
        #[arg(long)]
        auto_ack: bool,
    },
    /// Acknowledge messages that were pulled
    Ack {
        subscription: String,
        /// From `pull`, separated by commas
        #[arg(long, required = true, value_delimiter = ',', value_name = "IDS")]
        ack_ids: Vec<String>,
    },
    /// Go back, or skip ahead, to a time
    Seek {
        subscription: String,
        /// Such as 2030-01-02T03:04:05Z
        #[arg(long)]
        time: String,
    },
    /// Push to another endpoint, or with none go back to pulling
    ModifyPushConfig {
        subscription: String,
        #[command(flatten)]
        push: Push,
    },
    /// Delete a subscription, and with it its place in the topic
    Delete { subscription: String },
}

#[derive(Args)]
pub(crate) struct Push {
    /// Post each message to this URL
    #[arg(long, value_name = "URL")]
    push_endpoint: Option<String>,
    /// Sent with each push, as a bearer token
    #[arg(long, env = "WEIRGATE_PUSH_SECRET", hide_env_values = true, value_name = "SECRET")]
    push_secret: Option<String>,
}

impl Verb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        let name = async |given: &str| remote.in_project("subscriptions", given).await;
        let change = async |given: &str, method: &str, request: Value| {
            let name = name(given).await?;
            Ok(remote
                .out
                .done(&remote.post(&name, method, request).await?, format_args!("Updated {name}."))?)
        };
        match self {
            Self::Create { subscription, mut topic, ack_deadline, message_retention_duration, push } => {
                let name = name(&subscription).await?;
                if !topic.contains('/') {
                    topic = format!("projects/{}/topics/{topic}", project_of(&name));
                }
                let fields = json!({
                    "topic": topic,
                    "ackDeadlineSeconds": ack_deadline.map(|deadline| deadline.as_secs()),
                    "messageRetentionDuration": message_retention_duration.map(seconds),
                    "pushConfig": push.config(),
                });
                let created = remote.call(Method::PUT, &name, "", fields).await?;
                Ok(remote.out.done(&created, format_args!("Created {name}, on {topic}."))?)
            }
            Self::List => list(remote).await,
            Self::Describe { subscription } => {
                let subscription = remote.get(&name(&subscription).await?, "").await?;
                Ok(remote.out.describe(&with_backlog(remote, subscription).await?)?)
            }
            Self::Pull { subscription, limit, auto_ack } => {
                pull(remote, &name(&subscription).await?, limit, auto_ack).await
            }
            Self::Ack { subscription, ack_ids } => {
                change(&subscription, ":acknowledge", json!({ "ackIds": ack_ids })).await
            }
            Self::Seek { subscription, time } => {
                let name = name(&subscription).await?;
                confirm(remote, losses::of_seeking(remote, &name, &time)).await?;
                change(&name, ":seek", json!({ "time": time })).await
            }
            Self::ModifyPushConfig { subscription, push } => {
                change(&subscription, ":modifyPushConfig", json!({ "pushConfig": push.config() })).await
            }
            Self::Delete { subscription } => {
                let name = name(&subscription).await?;
                confirm(remote, losses::of_deleting_subscription(remote, &name)).await?;
                remote.delete(&name).await
            }
        }
    }
}

impl Push {
    fn config(self) -> Value {
        json!({ "pushEndpoint": self.push_endpoint, "attributes": { "bearer-secret": self.push_secret } })
    }
}

async fn with_backlog(remote: &Remote, mut subscription: Value) -> Result<Value> {
    subscription["backlog"] = remote.get(str_of(&subscription["name"]), "/backlog").await?;
    Ok(subscription)
}

async fn list(remote: &Remote) -> Result<()> {
    let mut subscriptions = Vec::new();
    for subscription in remote.all(&remote.project().await?, "/subscriptions", "subscriptions").await? {
        subscriptions.push(with_backlog(remote, subscription).await?);
    }
    let columns =
        ["/name", "/topic", "/backlog/messages", "/backlog/oldestAgeSeconds", "/pushConfig/pushEndpoint"];
    let row = |subscription: &Value| cells(subscription, &columns);
    Ok(remote.out.table("NAME\tTOPIC\tBACKLOG\tOLDEST_SECONDS\tPUSH", &row).print(&subscriptions)?)
}

async fn pull(remote: &Remote, name: &str, limit: u32, auto_ack: bool) -> Result<()> {
    let reply = remote.post(name, ":pull", json!({ "maxMessages": limit })).await?;
    let received = items(&reply["receivedMessages"]);
    let row = |it: &Value| [cells(it, &["/ackId"]), message_cells(&it["message"])].concat();
    remote.out.table("ACK_ID\tTIME\tDEVICE\tSUBFOLDER\tDATA", &row).print(received)?;
    let ids: Vec<_> = received.iter().map(|it| &it["ackId"]).collect();
    match (ids.is_empty(), auto_ack) {
        (true, _) => {}
        (false, true) => drop(remote.post(name, ":acknowledge", json!({ "ackIds": ids })).await?),
        (false, false) => note("These will come again. --auto-ack acknowledges them."),
    }
    Ok(())
}
