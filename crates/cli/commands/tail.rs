use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use serde_json::Value;
use weirgate_client::encode_path;

use super::registries::event_topics;
use crate::exit::{Exit, status_of};
use crate::output::{cells, json_line, note, payload, say, str_of};
use crate::remote::{Remote, last_id};
use crate::text::parse_duration;

#[derive(Args)]
pub(crate) struct Tail {
    /// [default: every topic that the registries send telemetry to]
    #[arg(value_name = "TOPIC")]
    topics: Vec<String>,
    /// Only this device's messages, by id or numId
    #[arg(long)]
    device: Option<String>,
    /// Stop after this many messages
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<usize>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
}

impl Tail {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        if let Some(device) = &self.device {
            // A token that only consumes may not look, and an id may be in several registries.
            let found = async { remote.get(&remote.device(device).await?, "?fieldMask=id").await }.await;
            found.err().filter(|error| status_of(error) == "NOT_FOUND").map_or(Ok(()), Err)?;
        }
        let (topics, mut watches) = (self.topics(remote).await?, Vec::new());
        for topic in &topics {
            let watch = remote.admin.lines(&format!("{}:watch", encode_path(topic))).await;
            let ended = Exit::Unreachable.because("the gateway has stopped, or the token was revoked");
            let messages =
                watch.map_err(|error| remote.explain(error))?.map_err(|error| remote.explain(error));
            watches.push(Box::pin(messages.chain(stream::iter([Err(ended)]))));
        }
        note(format_args!("Watching {}.", Vec::from_iter(topics).join(", ")));

        let registry = remote.args.registry.as_deref().map(last_id);
        let is_wanted = |message: &Value| {
            let is = |attribute: &str, id: &str| message["attributes"][attribute] == id;
            registry.is_none_or(|id| is("deviceRegistryId", id))
                && self
                    .device
                    .as_deref()
                    .map(last_id)
                    .is_none_or(|id| is("deviceId", id) || is("deviceNumId", id))
        };
        let print = async |message: Value| {
            Ok(say(if remote.out.json { json_line(&message) } else { message_cells(&message).join("  ") })?)
        };
        let messages =
            stream::select_all(watches).try_filter(|message| std::future::ready(is_wanted(message)));
        let watch = messages.take(self.limit.unwrap_or(usize::MAX)).try_for_each(print);
        tokio::time::timeout(self.duration.unwrap_or(Duration::MAX), watch).await.unwrap_or(Ok(()))
    }

    async fn topics(&self, remote: &Remote) -> Result<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for topic in &self.topics {
            topics.insert(remote.in_project("topics", topic).await?);
        }
        if topics.is_empty() {
            let is_wanted = |registry: &&Value| {
                let names = [str_of(&registry["id"]), str_of(&registry["name"])];
                remote.args.registry.as_deref().is_none_or(|given| names.contains(&given))
            };
            topics.extend(remote.registries().await?.iter().filter(is_wanted).flat_map(event_topics));
        }
        if topics.is_empty() {
            return Err(Exit::NotFound
                .because("there is no such registry to watch; `weirgate registries list` shows them"));
        }
        Ok(topics)
    }
}

/// Time, device, subfolder and data.
pub(super) fn message_cells(message: &Value) -> Vec<String> {
    let mut row = cells(message, &["/publishTime", "/attributes/deviceId", "/attributes/subFolder"]);
    row.iter_mut().filter(|cell| cell.is_empty()).for_each(|cell| cell.push('-'));
    row.push(payload(&message["data"]));
    row
}
