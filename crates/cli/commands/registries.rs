use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::confirm::confirm;
use super::{LOG_LEVELS, enum_name, given, losses, parse_fields, switch};
use crate::output::{cell, items, str_of};
use crate::remote::{Remote, last_id, project_of};
use crate::text::read_text;

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Make a registry. Its telemetry goes to the topic `events` unless you route it
    Create {
        #[arg(value_name = "REGISTRY")]
        id: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// List the registries of a project, or of all projects
    List,
    /// Show a registry's settings
    Describe {
        #[arg(value_name = "REGISTRY")]
        id: Option<String>,
    },
    /// Change the settings that you give
    Update {
        #[arg(value_name = "REGISTRY")]
        id: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Delete a registry that has no devices. Its topics stay
    Delete {
        #[arg(value_name = "REGISTRY")]
        id: String,
    },
}

#[derive(Args)]
pub(crate) struct Settings {
    /// TOPIC, or topic=TOPIC,subfolder=SUBFOLDER. Repeatable; the first match wins
    #[arg(long, value_name = "ROUTE", value_parser = |text: &str| parse_fields(text, ["topic", "subfolder"]))]
    event_notification_config: Vec<[Option<String>; 2]>,
    /// Where states are published. Empty for nowhere
    #[arg(long, value_name = "TOPIC")]
    state_pubsub_topic: Option<String>,
    /// Where connects and disconnects are published. Empty for nowhere
    #[arg(long, value_name = "TOPIC")]
    presence_topic: Option<String>,
    /// Let devices use MQTT, as they may by default
    #[arg(long, conflicts_with = "no_enable_mqtt_config")]
    enable_mqtt_config: bool,
    /// Refuse MQTT
    #[arg(long)]
    no_enable_mqtt_config: bool,
    /// Let devices use HTTP, as they may by default
    #[arg(long, conflicts_with = "no_enable_http_config")]
    enable_http_config: bool,
    /// Refuse HTTP
    #[arg(long)]
    no_enable_http_config: bool,
    /// How much of its devices' activity is recorded
    #[arg(long, value_parser = LOG_LEVELS, ignore_case = true)]
    log_level: Option<String>,
    /// A CA certificate that must have signed each new device's certificate. Repeatable
    #[arg(long, value_name = "FILE")]
    public_key_path: Vec<PathBuf>,
}

impl Verb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        match self {
            Self::Create { id, settings } => {
                let name = remote.new_registry(&id).await?;
                let (location, id) = name.rsplit_once("/registries/").unwrap_or_default();
                let mut fields = settings.fields(&name)?;
                fields["id"] = id.into();
                let registry = remote.post(location, "/registries", fields).await?;
                settings.route_presence(remote, &name).await?;
                Ok(remote.out.done(&registry, format_args!("Created {name}."))?)
            }
            Self::List => {
                let header = "ID\tPROJECT\tREGION\tPROTOCOLS\tTOPICS";
                Ok(remote.out.table(header, &row).print(&remote.registries().await?)?)
            }
            Self::Describe { id } => remote.describe(&remote.existing_registry(id.as_deref()).await?).await,
            Self::Update { id, settings } => {
                let name = remote.existing_registry(id.as_deref()).await?;
                let fields = settings.fields(&name)?;
                let presence_topic = settings.presence_topic.as_ref().map(|topic| topic_name(&name, topic));
                let loss = losses::of_updating_registry(remote, &name, &fields, presence_topic.as_deref());
                confirm(remote, loss).await?;
                let registry = if fields == json!({}) && settings.presence_topic.is_some() {
                    remote.get(&name, "").await?
                } else {
                    remote.update(&name, fields).await?
                };
                settings.route_presence(remote, &name).await?;
                Ok(remote.out.done(&registry, format_args!("Updated {name}."))?)
            }
            Self::Delete { id } => {
                let name = remote.existing_registry(Some(&id)).await?;
                confirm(remote, losses::of_deleting_registry(remote, &name)).await?;
                remote.delete(&name).await
            }
        }
    }
}

impl Settings {
    fn fields(&self, registry: &str) -> Result<Value> {
        let route = |[topic, subfolder]: &[Option<String>; 2]| {
            let topic = topic_name(registry, topic.as_deref().unwrap_or_default());
            json!({ "pubsubTopicName": topic, "subfolderMatches": subfolder })
        };
        let authority = |path: &PathBuf| {
            let certificate = json!({ "format": "X509_CERTIFICATE_PEM", "certificate": read_text(path)? });
            Ok(json!({ "publicKeyCertificate": certificate }))
        };
        let routes: Vec<_> = self.event_notification_config.iter().map(route).collect();
        let authorities = self.public_key_path.iter().map(authority).collect::<Result<Vec<_>>>()?;
        let mqtt = switch(self.enable_mqtt_config, self.no_enable_mqtt_config);
        let http = switch(self.enable_http_config, self.no_enable_http_config);
        Ok(given(json!({
            "eventNotificationConfigs": (!routes.is_empty()).then_some(routes),
            "stateNotificationConfig": self.state_pubsub_topic.as_ref().map(|topic| notification(registry, topic)),
            "mqttConfig": mqtt.map(|on| json!({ "mqttEnabledState": if on { "MQTT_ENABLED" } else { "MQTT_DISABLED" } })),
            "httpConfig": http.map(|on| json!({ "httpEnabledState": if on { "HTTP_ENABLED" } else { "HTTP_DISABLED" } })),
            "logLevel": self.log_level.clone().map(enum_name),
            "credentials": (!authorities.is_empty()).then_some(authorities),
        })))
    }

    async fn route_presence(&self, remote: &Remote, registry: &str) -> Result<()> {
        let Some(topic) = &self.presence_topic else { return Ok(()) };
        remote.patch(registry, "/presenceConfig", notification(registry, topic)).await.map(drop)
    }
}

fn notification(registry: &str, topic: &str) -> Value {
    json!({ "pubsubTopicName": topic_name(registry, topic) })
}

/// A topic's id means the one in the registry's project.
fn topic_name(registry: &str, topic: &str) -> String {
    if topic.is_empty() || topic.contains('/') {
        return topic.to_owned();
    }
    format!("projects/{}/topics/{topic}", project_of(registry))
}

/// Every topic that a registry's telemetry can go to.
pub(super) fn event_topics(registry: &Value) -> Vec<String> {
    let routes = items(&registry["eventNotificationConfigs"]);
    let mut topics: Vec<_> =
        routes.iter().map(|route| str_of(&route["pubsubTopicName"]).to_owned()).collect();
    if routes.iter().all(|route| route["subfolderMatches"].is_string()) {
        topics.push(topic_name(str_of(&registry["name"]), "events"));
    }
    topics
}

fn row(registry: &Value) -> Vec<String> {
    let name = str_of(&registry["name"]);
    let protocols = [("mqtt", "/mqttConfig/mqttEnabledState"), ("http", "/httpConfig/httpEnabledState")];
    let is_on = |pointer| registry.pointer(pointer).is_some_and(|state| str_of(state).ends_with("_ENABLED"));
    let protocols: Vec<_> = protocols.into_iter().filter(|(_, it)| is_on(it)).map(|(name, _)| name).collect();
    vec![
        cell(&registry["id"]),
        project_of(name).into(),
        name.split('/').nth(3).unwrap_or_default().into(),
        if protocols.is_empty() { "-".into() } else { protocols.join(",") },
        event_topics(registry).iter().map(|topic| last_id(topic)).collect::<Vec<_>>().join(","),
    ]
}
