use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use weirgate_client::encode_path;

use super::devices::list;
use crate::exit::Exit;
use crate::remote::{DeviceArg, Remote, last_id, registry_of};

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// List the gateways of a registry
    List,
    /// Let a gateway act for a device
    Bind(Pair),
    /// End that, and detach the device
    Unbind(Pair),
    /// List the devices that are bound to a gateway
    ListBoundDevices {
        /// The gateway's id, numId or name
        #[arg(long)]
        gateway: String,
    },
}

#[derive(Args)]
pub(crate) struct Pair {
    #[command(flatten)]
    device: DeviceArg,
    /// The id or numId of a gateway in the same registry
    #[arg(long)]
    gateway: String,
}

impl Verb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        match self {
            Self::List => {
                list(remote, &remote.registry().await?, "&gatewayListOptions.gatewayType=GATEWAY", None).await
            }
            Self::Bind(pair) => pair.change(remote, ":bindDeviceToGateway", "is bound").await,
            Self::Unbind(pair) => pair.change(remote, ":unbindDeviceFromGateway", "is not bound").await,
            Self::ListBoundDevices { gateway } => {
                let name = remote.device(&gateway).await?;
                let filter =
                    format!("&gatewayListOptions.associationsGatewayId={}", encode_path(last_id(&name)));
                list(remote, registry_of(&name), &filter, None).await
            }
        }
    }
}

impl Pair {
    async fn change(self, remote: &Remote, method: &str, outcome: &str) -> Result<()> {
        let name = remote.device(self.device.as_str()).await?;
        let (registry, device, gateway) = (registry_of(&name), last_id(&name), last_id(&self.gateway));
        if self.gateway.contains('/') && registry_of(&self.gateway) != registry {
            return Err(Exit::Usage.because("a gateway and its devices must be in one registry"));
        }
        let reply =
            remote.post(registry, method, json!({ "gatewayId": gateway, "deviceId": device })).await?;
        Ok(remote.out.done(&reply, format_args!("{device} {outcome} to {gateway}."))?)
    }
}
