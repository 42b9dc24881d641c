//! `serve --demo`: a gateway in a temporary folder, with a project that has something on every page.

mod devices;
mod history;
mod project;

use std::io::Write as _;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use tempfile::TempDir;
use tokio::task::JoinSet;
use weirgate_client::{Connector, DeviceKey};
use weirgate_gateway::topics::{Consumer, Retention, Terms};
use weirgate_gateway::{Caller, Gateway, LimitCheck, Options};

use crate::config::Config;
use crate::data_folder::{TOKEN_VARIABLE, token_from_environment};

const PROJECT: &str = "demo";
/// An agent of `:checkLimits`, and its users with the tokens that each call of theirs costs.
const ASSISTANT: &str = "support-assistant";
const ASSISTANT_USERS: [(&str, u64); 3] =
    [("batch-summaries", 1_400), ("help-desk", 350), ("field-app", 150)];

#[derive(Clone)]
pub(super) struct Demo {
    gateway: Arc<Gateway>,
    owner: Caller,
    /// All of the devices are registered with it.
    key: DeviceKey,
    mqtt: Connector,
    http: Connector,
}

/// Points `config` away from everything real. The folder is deleted when it is dropped.
pub(super) fn isolate(config: &mut Config) -> Result<TempDir> {
    let folder = TempDir::with_prefix("weirgate-demo-").context("cannot make a folder for the demo")?;
    (config.data_dir, config.certs_dir) = (folder.path().join("data"), folder.path().join("certs"));
    // A demo that is left running must not fill the disk.
    let retention =
        Retention { unread: Duration::from_secs(3_600), read_bytes: 16 << 20, ..Retention::default() };
    config.gateway = Options { retention, ..Options::default() };
    config.proxy_protocol_from.clear();
    config.cluster = None;
    // The devices connect to these addresses, and check the certificate for them.
    let addresses = [config.mqtt_listen.ip(), config.http_listen.ip()].into_iter();
    config.hostnames.extend(addresses.filter(|address| !address.is_unspecified()).map(|it| it.to_string()));
    Ok(folder)
}

pub(super) fn print_banner(token: &str, [mqtt, http, admin]: [SocketAddr; 3]) {
    // A token from the environment may be that of a real gateway too.
    let (fragment, token) = match token_from_environment() {
        Some(_) => (String::new(), format!("${TOKEN_VARIABLE}")),
        None => (format!("#token={token}"), token.to_owned()),
    };
    let text = format!(
        "Weirgate's demo is ready. Its devices and its history are made up, and all is deleted when it stops.

  mqtt   {mqtt}
  http   {http}
  admin  {admin}
  token  {token}

Open the console and sign in with that token:

  http://{admin}/sign-in{fragment}

"
    );
    // Nobody may be reading.
    let _ = std::io::stdout().write_all(text.as_bytes());
}

impl Demo {
    /// Makes the project. The addresses are those of the two device ports.
    pub(super) async fn prepare(
        gateway: Arc<Gateway>,
        token: &str,

        addresses: [SocketAddr; 2],
    ) -> Result<Self> {
        let owner = gateway.operator(token)?;
        let ca = &gateway.entrance(&owner).ca;
        let [mqtt, http] =
            addresses.map(|address| Connector::new(&address.ip().to_string(), address.port(), ca));
        let demo = Self { owner, gateway, key: DeviceKey::new_es256()?, mqtt: mqtt?, http: http? };
        demo.create_project().await?;
        demo.make_up_history().await?;
        Ok(demo)
    }

    /// Keeps the devices, the agent and a consumer going until it is dropped.
    pub(super) async fn run(self) {
        let (_fleets, mut tasks) = (self.start_fleets(), JoinSet::new());
        for index in 0..devices::PUMPS {
            tasks.spawn(self.clone().run_pump(index));
        }
        tasks.spawn(self.clone().call_the_assistant());
        if let Err(error) = self.consume().await {
            tracing::info!(%error, "the demo's consumer has stopped");
        }
        tasks.join_all().await;
    }

    /// What a proxy in front of a language model would do. The first user soon runs out of tokens.
    async fn call_the_assistant(self) {
        for (user, tokens) in ASSISTANT_USERS.into_iter().cycle() {
            let check = LimitCheck { agent: ASSISTANT, user: Some(user), bytes: tokens * 4, tokens };
            // A refusal is what there is to see.
            let _ = self.gateway.check_limits(&self.owner, PROJECT, check).await;
            tokio::time::sleep(Duration::from_millis(700)).await;
        }
    }

    /// Keeps up with one subscription, while the other falls behind.
    async fn consume(&self) -> Result<()> {
        let subscription = self.gateway.subscription_to_read(&self.owner, project::LIVE_SUBSCRIPTION)?;
        let consumer =
            Consumer::new(subscription, Terms { max_messages: 1_000, max_bytes: usize::MAX, lease: None });
        loop {
            let ids: Vec<_> = consumer.next().await?.iter().map(|delivery| delivery.ack_id).collect();
            consumer.subscription.acknowledge(&ids);
        }
    }
}
