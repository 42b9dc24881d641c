use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use weirgate_client::encode_path;
use weirgate_gateway::{refused_notice, refused_topic};

use crate::exit::{Exit, status_of};
use crate::output::{cell, cells, items, print_json, printable, say, str_of};
use crate::remote::{Remote, project_of};

#[derive(Args)]
pub(crate) struct Why {
    /// Without one, the refusals of the whole project, and of clients that named no known project
    #[arg(value_name = "DEVICE")]
    device: Option<String>,
    /// At most this many entries
    #[arg(long, short = 'n', value_name = "N", default_value = "20")]
    limit: usize,
}

impl Why {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        let Some(device) = &self.device else { return self.refusals(remote).await };
        let name = remote.device(device).await?;
        let project = format!("projects/{}", project_of(&name));
        let entries = self.history(remote, &project, &format!("device={}", encode_path(&name))).await?;
        // Firmware that goes by an id which nobody registered has a history too.
        let (device, connection) = match remote.get(&name, "").await {
            Ok(device) => (device, remote.get(&name, "/connection").await?),
            Err(error) if status_of(&error) == "NOT_FOUND" && !entries.is_empty() => Default::default(),
            Err(error) => return Err(error),
        };
        if remote.out.json {
            print_json(&json!({ "device": device, "connection": connection, "entries": entries }))?;
        } else {
            let mut lines = standing(&device, &connection);
            lines.extend(how_to_read_refused(project_of(&name), &entries));
            say(format_args!("{} {}\n", printable(&name), lines.join("\n")))?;
            print_history(remote, &entries, "/gateway", "GATEWAY")?;
        }
        if device.is_null() {
            return Err(
                Exit::NotFound.because("the device is not registered; `weirgate devices create` does that")
            );
        }
        Ok(())
    }

    async fn refusals(&self, remote: &Remote) -> Result<()> {
        let mut entries = Vec::new();
        for project in remote.projects().await? {
            entries.extend(self.history(remote, &project, "status=DENIED").await?);
        }
        match self.history(remote, "projects/-", "status=DENIED").await {
            Ok(strangers) => entries.extend(strangers),
            // Only the owner sees these.
            Err(error) if status_of(&error) == "PERMISSION_DENIED" => {}
            Err(error) => return Err(error),
        }
        entries.sort_by_key(|entry| std::cmp::Reverse(cell(&entry["time"])));
        entries.truncate(self.limit);
        print_history(remote, &entries, "/device", "DEVICE")
    }

    async fn history(&self, remote: &Remote, project: &str, filter: &str) -> Result<Vec<Value>> {
        let page = remote.get(project, &format!("/activity?{filter}&pageSize={}", self.limit)).await?;
        Ok(items(&page["entries"]).to_vec())
    }
}

fn standing(device: &Value, connection: &Value) -> Vec<String> {
    let field = |name: &str| cell(&connection[name]);
    let last_gateway = printable(str_of(&device["gatewayConfig"]["lastAccessedGatewayId"]));
    let mut lines = vec![match () {
        () if device.is_null() => return vec!["is not registered.".into()],
        () if connection["online"] == true => format!("is online since {}.", field("connectTime")),
        () if connection["disconnectTime"].is_string() => {
            format!("is offline since {}: {}", field("disconnectTime"), field("disconnectReason"))
        }
        () if !last_gateway.is_empty() => {
            format!("has no connection of its own. Its last gateway was {last_gateway}.")
        }
        () => "has not connected over MQTT.".into(),
    }];
    lines.extend((device["blocked"] == true).then(|| "It is blocked.".into()));
    lines.extend(items(&device["credentials"]).is_empty().then(|| "It has no key.".into()));
    for (label, pointer) in [
        ("Last event", "/lastEventTime"),
        ("Last state", "/lastStateTime"),
        ("Last config acknowledged", "/lastConfigAckTime"),
        ("Last error", "/lastErrorStatus/message"),
    ] {
        lines.extend(device.pointer(pointer).map(|value| format!("{label}: {}", cell(value))));
    }
    lines
}

/// Advice, if the history says that messages went to the topic `refused`.
fn how_to_read_refused(project: &str, entries: &[Value]) -> Option<String> {
    let notice = refused_notice(project);
    if !entries.iter().any(|entry| entry["message"] == notice) {
        return None;
    }
    let topic = refused_topic(project);
    let subscription = format!("projects/{project}/subscriptions/refused");
    Some(format!(
        "Refused messages are kept in {topic}. To read them:\n  \
         weirgate subscriptions create {subscription} --topic {topic}\n  \
         weirgate subscriptions pull {subscription}"
    ))
}

/// Newest first, with one more column of the caller's choice.
fn print_history(remote: &Remote, entries: &[Value], pointer: &str, heading: &str) -> Result<()> {
    let row = |entry: &Value| {
        cells(entry, &["/time", "/eventType", "/status", "/count", "/address", pointer, "/message"])
    };
    Ok(remote
        .out
        .table(&format!("TIME\tEVENT\tSTATUS\tTIMES\tFROM\t{heading}\tMESSAGE"), &row)
        .print(entries)?)
}
