//! Configs and commands to a device, and states from it.

use std::io::Write as _;
use std::path::PathBuf;

use anyhow::Result;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use crate::output::{cell, cells, payload, str_of};
use crate::remote::{DeviceArg, Remote};
use crate::text::read_bytes;

#[derive(Subcommand)]
pub(crate) enum ConfigVerb {
    /// Make the next config version, which the device gets at once or when it connects
    Update {
        #[command(flatten)]
        device: DeviceArg,
        #[command(flatten)]
        data: Data,
        /// Fail unless this is the current version
        #[arg(long, value_name = "N")]
        version_to_update: Option<u64>,
    },
    /// List the recent versions, newest first
    List(DeviceArg),
    /// Show the current version
    Describe(DeviceArg),
    /// Print the bytes of the current version, as they are
    GetValue(DeviceArg),
}

#[derive(Subcommand)]
pub(crate) enum StateVerb {
    /// List the recent states, newest first
    List(DeviceArg),
}

#[derive(Subcommand)]
pub(crate) enum CommandVerb {
    /// Send a command, and wait until the device has it
    Send {
        #[command(flatten)]
        device: DeviceArg,
        #[command(flatten)]
        data: Data,
        /// Added to the device's commands topic
        #[arg(long)]
        subfolder: Option<String>,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Data {
    /// The payload
    #[arg(long, aliases = ["config-data", "command-data"], value_name = "TEXT", allow_hyphen_values = true)]
    data: Option<String>,
    /// A file whose bytes are the payload, or - for standard input
    #[arg(long, aliases = ["config-file", "command-file"])]
    file: Option<PathBuf>,
}

impl Data {
    fn base64(self) -> Result<String> {
        let text = self.data.unwrap_or_default().into_bytes();
        Ok(STANDARD.encode(self.file.map_or(Ok(text), |path| read_bytes(&path))?))
    }
}

impl ConfigVerb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        let (Self::Update { device, .. }
        | Self::List(device)
        | Self::Describe(device)
        | Self::GetValue(device)) = &self;
        let name = remote.device(device.as_str()).await?;
        match self {
            Self::Update { data, version_to_update, .. } => {
                let request = json!({ "binaryData": data.base64()?, "versionToUpdate": version_to_update });
                let config = remote.post(&name, ":modifyCloudToDeviceConfig", request).await?;
                let version = cell(&config["version"]);
                Ok(remote.out.done(&config, format_args!("The config of {name} is at version {version}."))?)
            }
            Self::List(_) => {
                let row =
                    |config: &Value| with_data(config, &["/version", "/cloudUpdateTime", "/deviceAckTime"]);
                let table = remote.out.table("VERSION\tUPDATED\tACKNOWLEDGED\tDATA", &row);
                remote.list((&name, "/configVersions"), "deviceConfigs", None, table).await
            }
            Self::Describe(_) => Ok(remote.out.describe(&remote.get(&name, "?fieldMask=config").await?)?),
            Self::GetValue(_) => {
                let device = remote.get(&name, "?fieldMask=config").await?;
                Ok(std::io::stdout().write_all(&STANDARD.decode(str_of(&device["config"]["binaryData"]))?)?)
            }
        }
    }
}

impl StateVerb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        let Self::List(device) = self;
        let (name, row) =
            (remote.device(device.as_str()).await?, |state: &Value| with_data(state, &["/updateTime"]));
        remote.list((&name, "/states"), "deviceStates", None, remote.out.table("UPDATED\tDATA", &row)).await
    }
}

impl CommandVerb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        let Self::Send { device, data, subfolder } = self;
        let name = remote.device(device.as_str()).await?;
        let request = json!({ "binaryData": data.base64()?, "subfolder": subfolder });
        let reply = remote.post(&name, ":sendCommandToDevice", request).await?;
        Ok(remote.out.done(&reply, format_args!("Sent to {name}."))?)
    }
}

fn with_data(item: &Value, pointers: &[&str]) -> Vec<String> {
    [cells(item, pointers), vec![payload(&item["binaryData"])]].concat()
}
