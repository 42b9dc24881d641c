use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use serde_json::{Value, json};
use weirgate_client::Method;

use super::confirm::confirm;
use super::{losses, seconds};
use crate::output::cells;
use crate::remote::Remote;
use crate::text::parse_duration;

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Make a topic. Naming one in a registry does so too
    Create {
        topic: String,
        /// How long unread messages stay [default: 7d]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        message_retention_duration: Option<Duration>,
    },
    /// List the topics of a project
    List,
    /// Delete a topic that no registry uses
    Delete { topic: String },
}

impl Verb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        match self {
            Self::Create { topic, message_retention_duration } => {
                let name = remote.in_project("topics", &topic).await?;
                let fields = json!({ "messageRetentionDuration": message_retention_duration.map(seconds) });
                let topic = remote.call(Method::PUT, &name, "", fields).await?;
                Ok(remote.out.done(&topic, format_args!("Created {name}."))?)
            }
            Self::List => {
                let row = |topic: &Value| cells(topic, &["/name", "/messageRetentionDuration"]);
                let table = remote.out.table("NAME\tRETENTION", &row);
                remote.list((&remote.project().await?, "/topics"), "topics", None, table).await
            }
            Self::Delete { topic } => {
                let name = remote.in_project("topics", &topic).await?;
                confirm(remote, losses::of_deleting_topic(remote, &name)).await?;
                remote.delete(&name).await
            }
        }
    }
}
