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
    /// These four are as gcloud has them.
    #[arg(long, hide = true)]
    device_registry: Option<String>,
    #[arg(long, hide = true)]
    device_region: Option<String>,
    #[arg(long, hide = true)]
    gateway_registry: Option<String>,
    #[arg(long, hide = true)]
    gateway_region: Option<String>,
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
        let apart = || Exit::Usage.because("a gateway and its devices must be in one registry");
        let agreed = |one: Option<String>, other: Option<String>| match (one, other) {
            (Some(one), Some(other)) if one != other => Err(apart()),
            (one, other) => Ok(one.or(other)),
        };
        let region = agreed(self.device_region, self.gateway_region)?;
        let name = match (agreed(self.device_registry, self.gateway_registry)?, region) {
            (Some(registry), Some(region)) => {
                let project = remote.project().await?;
                format!(
                    "{project}/locations/{region}/registries/{registry}/devices/{}",
                    last_id(self.device.as_str())
                )
            }
            (Some(registry), None) => {
                format!(
                    "{}/devices/{}",
                    remote.existing_registry(Some(&registry)).await?,
                    last_id(self.device.as_str())
                )
            }
            (None, _) => remote.device(self.device.as_str()).await?,
        };
        let (registry, device, gateway) = (registry_of(&name), last_id(&name), last_id(&self.gateway));
        if self.gateway.contains('/') && registry_of(&self.gateway) != registry {
            return Err(apart());
        }
        let reply =
            remote.post(registry, method, json!({ "gatewayId": gateway, "deviceId": device })).await?;
        Ok(remote.out.done(&reply, format_args!("{device} {outcome} to {gateway}."))?)
    }
}
