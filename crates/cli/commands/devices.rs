use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Map, Value, json};

use super::confirm::confirm;
use super::credentials::NewKeys;
use super::{LOG_LEVELS, OfDevices, enum_name, given, losses, switch};
use crate::output::{cells, items};
use crate::remote::{DeviceArg, Remote, last_id, registry_of};

const GATEWAY_TYPES: [&str; 2] = ["gateway", "non-gateway"];
const AUTH_METHODS: [&str; 3] =
    ["association-only", "device-auth-token-only", "association-and-device-auth-token"];

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Register a device. With --generate-key, print a mosquitto_pub line for it
    Create {
        #[command(flatten)]
        device: DeviceArg,
        #[command(flatten)]
        keys: NewKeys,
        /// A gateway acts for the devices that are bound to it
        #[arg(long, value_parser = GATEWAY_TYPES, ignore_case = true, requires_if("gateway", "auth_method"))]
        device_type: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// List the devices of a registry
    List {
        /// Only those of this type
        #[arg(long, value_parser = GATEWAY_TYPES, ignore_case = true)]
        device_type: Option<String>,
        /// At most this many
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Show all that is known of a device
    Describe(DeviceArg),
    /// Change the settings that you give
    Update {
        #[command(flatten)]
        device: DeviceArg,
        #[command(flatten)]
        settings: Settings,
    },
    /// Delete a device, with its configs, states and history
    Delete(DeviceArg),
    #[command(flatten)]
    Part(OfDevices),
}

#[derive(Args)]
pub(crate) struct Settings {
    /// Refuse it, and drop its connection
    #[arg(long, conflicts_with = "no_blocked")]
    blocked: bool,
    /// Let it in again
    #[arg(long)]
    no_blocked: bool,
    /// Replaces all of its metadata. Repeatable, or separated by commas
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = parse_pair)]
    metadata: Vec<(String, String)>,
    /// How much of its activity is recorded [default: the registry's]
    #[arg(long, value_parser = LOG_LEVELS, ignore_case = true)]
    log_level: Option<String>,
    /// How a gateway proves that it may act for a device
    #[arg(long, value_parser = AUTH_METHODS, ignore_case = true)]
    auth_method: Option<String>,
}

impl Verb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        match self {
            Self::Create { device, keys, device_type, settings } => {
                let name = remote.new_device(device.as_str()).await?;
                let mut fields = settings.fields();
                fields["id"] = last_id(&name).into();
                if let Some(kind) = device_type {
                    fields["gatewayConfig"]["gatewayType"] = enum_name(kind).into();
                }
                let create = async |credentials: Vec<Value>| {
                    fields["credentials"] = credentials.into();
                    remote.post(registry_of(&name), "/devices", fields).await
                };
                keys.register(remote, &name, "Created", create).await
            }
            Self::List { device_type, limit } => {
                let filter =
                    device_type.map(|kind| format!("&gatewayListOptions.gatewayType={}", enum_name(kind)));
                list(remote, &remote.registry().await?, &filter.unwrap_or_default(), limit).await
            }
            Self::Describe(device) => remote.describe(&remote.device(device.as_str()).await?).await,
            Self::Update { device, settings } => {
                let name = remote.device(device.as_str()).await?;
                let fields = settings.fields();
                confirm(remote, losses::of_updating_device(remote, &name, &fields)).await?;
                let device = remote.update(&name, fields).await?;
                Ok(remote.out.done(&device, format_args!("Updated {name}."))?)
            }
            Self::Delete(device) => {
                let name = remote.device(device.as_str()).await?;
                confirm(remote, losses::of_deleting_device(remote, &name)).await?;
                remote.delete(&name).await
            }
            Self::Part(noun) => noun.run(remote).await,
        }
    }
}

impl Settings {
    fn fields(self) -> Value {
        let metadata: Map<_, _> = self.metadata.into_iter().map(|(key, value)| (key, value.into())).collect();
        given(json!({
            "blocked": switch(self.blocked, self.no_blocked),
            "metadata": (!metadata.is_empty()).then_some(metadata),
            "logLevel": self.log_level.map(enum_name),
            "gatewayConfig": self.auth_method.map(|method| json!({ "gatewayAuthMethod": enum_name(method) })),
        }))
    }
}

/// `filter` is more of the query.
pub(super) async fn list(remote: &Remote, registry: &str, filter: &str, limit: Option<usize>) -> Result<()> {
    let row = |device: &Value| {
        let mut row = cells(device, &["/id", "/numId", "/lastEventTime"]);
        let yes_or_no = |is_so| if is_so { "yes" } else { "no" }.to_owned();
        let keys = items(&device["credentials"]).len().to_string();
        let is_gateway = device["gatewayConfig"]["gatewayType"] == "GATEWAY";
        row.splice(2..2, [keys, yes_or_no(device["blocked"] == true), yes_or_no(is_gateway)]);
        row
    };
    let mask = if remote.out.json { "*" } else { "credentials,blocked,gatewayConfig,lastEventTime" };
    let table = remote.out.table("ID\tNUM_ID\tKEYS\tBLOCKED\tGATEWAY\tLAST_EVENT", &row);
    remote.list((registry, &format!("/devices?fieldMask={mask}{filter}")), "devices", limit, table).await
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("must be KEY=VALUE")
}
