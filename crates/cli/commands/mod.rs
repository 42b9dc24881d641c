//! The commands that work through the admin API. They translate, and decide nothing.

mod confirm;
mod credentials;
mod devices;
mod export;
mod gateways;
mod jwt;
mod limits;
mod losses;
mod messages;
mod quotas;
mod registries;
mod simulate;
mod subscriptions;
mod tail;
mod tokens;
mod topics;
mod why;

use anyhow::Result;
use clap::Subcommand;
use serde_json::Value;

use crate::args::FolderArgs;
use crate::import::Import;
use crate::output::{json_line, say, str_of};
use crate::remote::{Remote, RemoteArgs};

#[derive(Subcommand)]
pub(crate) enum RemoteCommand {
    /// Groups of devices, and the topics that their messages go to
    #[command(subcommand)]
    Registries(registries::Verb),
    /// Devices and their keys
    #[command(subcommand)]
    Devices(devices::Verb),
    #[command(flatten)]
    OfDevices(OfDevices),
    /// Where telemetry is kept
    #[command(subcommand)]
    Topics(topics::Verb),
    /// Durable readers of a topic
    #[command(subcommand)]
    Subscriptions(subscriptions::Verb),
    /// The built-in limits of a project
    #[command(subcommand)]
    Quotas(quotas::Verb),
    /// Custom limits on agents, users and the project
    #[command(subcommand)]
    Limits(limits::Verb),
    /// Operator tokens for back ends and colleagues
    #[command(subcommand)]
    Tokens(tokens::Verb),
    /// Print a JWT with which a device can sign in
    Jwt(jwt::Jwt),
    /// Watch telemetry as it arrives, without consuming it
    Tail(tail::Tail),
    /// Show whether a device is online, and why it was refused or dropped
    Why(why::Why),
    /// Bring in a fleet from gcloud, EMQX, CSV or `export`. Safe to run again
    Import(Import),
    /// Write out registries, devices, bindings and limits, for `import` to read
    Export(export::Export),
    /// Run a fleet of simulated devices against the gateway, and report the latency
    Simulate(simulate::Simulate),
    /// These two stand in for the local commands when an endpoint is given.
    #[command(skip)]
    Ca,
    #[command(skip)]
    Health,
}

/// These stand at the top, and also under `devices` as in gcloud.
#[derive(Subcommand)]
pub(crate) enum OfDevices {
    /// A device's public keys
    #[command(subcommand)]
    Credentials(credentials::Verb),
    /// What a device should be doing
    #[command(subcommand)]
    Configs(messages::ConfigVerb),
    /// What a device has said of itself
    #[command(subcommand)]
    States(messages::StateVerb),
    /// One-off messages to a connected device
    #[command(subcommand)]
    Commands(messages::CommandVerb),
    /// Which devices stand behind which gateway devices
    #[command(subcommand)]
    Gateways(gateways::Verb),
}

impl RemoteCommand {
    pub(crate) fn run(self, args: RemoteArgs, folder: &FolderArgs) -> Result<()> {
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime.block_on(self.call(args, folder));
        // A read of standard input may never return.
        runtime.shutdown_background();
        outcome
    }

    async fn call(self, args: RemoteArgs, folder: &FolderArgs) -> Result<()> {
        let remote = |args| Remote::find(args, folder);
        match self {
            Self::Registries(verb) => verb.run(&remote(args)?).await,
            Self::Devices(verb) => verb.run(&remote(args)?).await,
            Self::OfDevices(noun) => noun.run(&remote(args)?).await,
            Self::Topics(verb) => verb.run(&remote(args)?).await,
            Self::Subscriptions(verb) => verb.run(&remote(args)?).await,
            Self::Quotas(verb) => verb.run(&remote(args)?).await,
            Self::Limits(verb) => verb.run(&remote(args)?).await,
            Self::Tokens(verb) => verb.run(&remote(args)?).await,
            Self::Jwt(jwt) => jwt.run(args, folder).await,
            Self::Tail(tail) => tail.run(&remote(args)?).await,
            Self::Why(why) => why.run(&remote(args)?).await,
            Self::Ca => Ok(say(str_of(&remote(args)?.get("gateway", "").await?["ca"]).trim_end())?),
            Self::Health => {
                let remote = remote(args)?;
                Ok(say(json_line(
                    &remote.admin.get("/healthz").await.map_err(|error| remote.explain(error))?,
                ))?)
            }
            Self::Import(import) => import.run(&remote(args)?.for_bulk_work()).await,
            Self::Export(export) => export.run(&remote(args)?.for_bulk_work()).await,
            Self::Simulate(simulate) => simulate.run(&remote(args)?.for_bulk_work()).await,
        }
    }
}

impl OfDevices {
    async fn run(self, remote: &Remote) -> Result<()> {
        match self {
            Self::Credentials(verb) => verb.run(remote).await,
            Self::Configs(verb) => verb.run(remote).await,
            Self::States(verb) => verb.run(remote).await,
            Self::Commands(verb) => verb.run(remote).await,
            Self::Gateways(verb) => verb.run(remote).await,
        }
    }
}

/// Leaves out the fields whose flags were not given.
fn given(mut fields: Value) -> Value {
    fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    fields
}

/// `association-only` as `ASSOCIATION_ONLY`.
fn enum_name(word: String) -> String {
    word.to_ascii_uppercase().replace('-', "_")
}

/// `--flag` and `--no-flag`.
fn switch(on: bool, off: bool) -> Option<bool> {
    (on || off).then_some(on)
}

fn seconds(duration: std::time::Duration) -> String {
    format!("{}s", duration.as_secs())
}

const LOG_LEVELS: [&str; 4] = ["none", "error", "info", "debug"];

/// gcloud's `key=value,key=value`, for a flag that knows these keys. A plain value is the first key's.
fn parse_fields<const N: usize>(text: &str, keys: [&str; N]) -> Result<[Option<String>; N], String> {
    let mut values = [const { None }; N];
    if !text.split_once('=').is_some_and(|(key, _)| keys.contains(&key)) {
        values[0] = Some(text.to_owned());
        return Ok(values);
    }
    for pair in text.split(',') {
        let (key, value) = pair.split_once('=').unwrap_or_default();
        let index = keys.iter().position(|known| *known == key);
        values[index.ok_or_else(|| format!("takes {}=…", keys.join("=…,")))?] = Some(value.to_owned());
    }
    values[0].as_ref().ok_or_else(|| format!("needs {}=…", keys[0]))?;
    Ok(values)
}
