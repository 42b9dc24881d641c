//! `weirgate serve`: open the data, listen, and stop cleanly.

mod admin;
mod authority;
mod banner;
mod batching;
mod certificates;
mod cluster;
mod deferred_writes;
mod demo;
mod devices;
mod listener;
mod server_certificate;
mod tls;
mod token_watch;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use weirgate_api::Api;
use weirgate_console::{Console, Site};
use weirgate_gateway::quota::Quota;
use weirgate_gateway::{Bridge, Clock, Entrance, Gateway, Lobby, Refusal};

use self::admin::AdminDoor;
pub(crate) use self::authority::check_authority;
use self::certificates::Certificates;
pub(crate) use self::certificates::check_operators_certificates;
use self::deferred_writes::DeferredWrites;
use self::demo::Demo;
use self::devices::DeviceDoors;
use self::listener::Listener;
pub(crate) use self::server_certificate::server_certificate_fault;
use self::token_watch::TokenWatch;
use crate::args::ServeArgs;
use crate::config::{Config, LogFormat, LogLevel};
use crate::data_folder::DataFolder;

/// Connections that have not signed in yet, on the device ports together and on the admin port.
const DEVICE_LOBBY: usize = 4_096;
const ADMIN_LOBBY: usize = 256;
/// A large fleet's connections are closed over this long, so that it does not come back all at once.
const CLOSE_SPREAD: Duration = Duration::from_secs(4);
/// The doors and then the disk get this long each. Together that is under the 30 s that the
/// Compose file and the systemd unit allow.
const STOP_DEADLINE: Duration = Duration::from_secs(12);
const WATCH_FILES_EVERY: Duration = Duration::from_millis(500);

pub(crate) fn run(args: ServeArgs) -> Result<()> {
    let mut config = Config::load(args)?;
    let _demo_folder = config.demo.then(|| demo::isolate(&mut config)).transpose()?;
    start_logging(&config);
    let (mut builder, opened) = (tokio::runtime::Builder::new_multi_thread(), Arc::new(OnceLock::new()));
    batching::install(&mut builder, opened.clone());
    let runtime = builder.max_blocking_threads(64).enable_all().build()?;
    let outcome = runtime.block_on(serve(config, &opened));
    // A write that hangs on a dead disk must not keep the process alive.
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}

async fn serve(config: Config, opened: &OnceLock<Arc<Gateway>>) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let folder = DataFolder(config.data_dir.clone());
    let _lock = folder.lock()?;
    let mqtt = Listener::bind("mqtt-listen", config.mqtt_listen)?;
    let http = Listener::bind("http-listen", config.http_listen)?;
    let admin = Listener::bind("admin-listen", config.admin_listen)?;
    let connections = config.gateway.quotas.get(Quota::MqttConnectionsPerProject);
    if let Some(open_files) = raise_file_limit(connections) {
        tracing::warn!(
            open_files,
            connections,
            "the open-file limit is below mqtt_connections_per_project; raise it (ulimit -n, LimitNOFILE)"
        );
    }

    let writes = Arc::new(DeferredWrites::default());
    token_watch::note_source(&folder, &writes)?;
    let engines = match &config.cluster {
        Some(cluster) => Some(cluster::prepare(cluster, &folder, &config).await?),
        // Otherwise a lost setting would start an empty gateway that devices trust.
        None if folder.is_cluster_node() => bail!(
            "{} belongs to a node of a cluster; set [cluster], or give another --data-dir",
            folder.0.display()
        ),
        None => None,
    };
    let certificates = Certificates::open(&folder, &config, &writes)?;
    let token = token_watch::load_or_create(&folder, &writes)?;
    let gateway = match &engines {
        Some(engines) => cluster::join(engines, &config).await?,
        None => {
            // Whatever an unfinished move has copied is out of date from here on.
            let _ = std::fs::remove_file(folder.move_mark());
            open_gateway(&folder, &config).await?
        }
    };
    opened.get_or_init(|| gateway.clone());
    gateway.set_owner_token(&token);
    if engines.is_none() {
        token_watch::report_a_change(&folder, &gateway, &token).await;
    }
    gateway.note_certificates(certificates.expiries());
    let ca = crate::text::read_text(&folder.certificate("ca.pem"))?;
    gateway.note_entrance(Entrance { mqtt_port: mqtt.address.port(), http_port: http.address.port(), ca });
    writes.write(folder.address_file(), format!("{}\n", admin.reachable_address()), 0o644);

    let (stopping, stopped) = (CancellationToken::new(), CancellationToken::new());
    let upkeep = tokio::spawn({
        let (gateway, stopped) = (gateway.clone(), stopped.clone());
        async move { gateway.keep_up(&stopped).await }
    });
    cluster::become_ready(&gateway).await?;
    let (device_lobby, admin_lobby) = (Lobby::new(DEVICE_LOBBY), Lobby::new(ADMIN_LOBBY));
    let devices =
        Arc::new(DeviceDoors::new(gateway.clone(), device_lobby.clone(), certificates.clone(), &config)?);
    let site = describe_site(&config, &admin);
    let mut doors = tokio::task::JoinSet::new();
    if config.demo {
        let addresses @ [mqtt, http, _] = [&mqtt, &http, &admin].map(Listener::reachable_address);
        doors.spawn(Demo::prepare(gateway.clone(), &token, [mqtt, http]).await?.run());
        demo::print_banner(&token, addresses);
    } else {
        banner::print(&config, &folder, [&mqtt, &http, &admin]);
    }
    let (api, console) =
        (Api::new(gateway.clone(), stopping.clone()), Console::new(gateway.clone(), site, stopping.clone()));
    let admin_door = Arc::new(AdminDoor::new(api, console, certificates.clone(), &config)?);

    for (listener, bridge) in [(mqtt, Bridge::Mqtt), (http, Bridge::Http)] {
        let devices = devices.clone();
        doors.spawn(listener.accept_forever(device_lobby.clone(), move |socket, visitor| {
            devices.clone().serve(socket, visitor, bridge)
        }));
    }
    doors.spawn(admin.accept_forever(admin_lobby.clone(), move |socket, visitor| {
        admin_door.clone().serve(socket, visitor)
    }));
    doors.spawn(weirgate_api::push_forever(gateway.clone()));
    if let Some(engines) = engines {
        doors.spawn(cluster::share_owner_token(engines.store, folder.clone()));
    }
    doors.spawn(watch_files(gateway.clone(), folder, certificates, writes));

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!(connections = device_lobby.connections(), "stopping");
    stopping.cancel();
    doors.shutdown().await;
    let closed = async { tokio::join!(device_lobby.close(CLOSE_SPREAD), admin_lobby.close(Duration::ZERO)) };
    if tokio::time::timeout(STOP_DEADLINE, closed).await.is_err() {
        tracing::warn!(
            connections = device_lobby.connections() + admin_lobby.connections(),
            "not waiting any longer for these to close"
        );
    }
    stopped.cancel();
    let written = async {
        let _ = upkeep.await;
        gateway.close().await.map_err(with_cause)
    };
    tokio::time::timeout(STOP_DEADLINE, written)
        .await
        .context("the disk did not take the last writes; nothing acknowledged is affected")?
}

async fn open_gateway(folder: &DataFolder, config: &Config) -> Result<Arc<Gateway>> {
    if !folder.has_data() && folder.address_file().exists() {
        tracing::warn!(
            folder = %folder.0.display(),
            "registry.sqlite and topics/ are missing from a folder that has served before, so it starts empty"
        );
    }
    folder.create_topics()?;
    let gateway = Gateway::open(folder.storage(), Clock::system(), config.gateway.clone()).await;
    gateway.map_err(with_cause).with_context(|| format!("cannot open {}", folder.0.display()))
}

fn describe_site(config: &Config, admin: &Listener) -> Site {
    let hostname = config.hostnames.iter().find(|name| !name.starts_with('*'));
    Site {
        hostname: hostname.map_or("localhost", String::as_str).to_owned(),
        admin_port: admin.address.port(),
        is_demo: config.demo,
    }
}

/// The operator may see what a client may not.
pub(crate) fn with_cause(refusal: Refusal) -> anyhow::Error {
    match refusal {
        Refusal::Internal(cause) => anyhow!(cause),
        Refusal::Unavailable(cause) => anyhow!(cause),
        other => other.into(),
    }
}

/// Picks up a reset token and renewed certificates, and writes what the start could not.
async fn watch_files(
    gateway: Arc<Gateway>,
    folder: DataFolder,
    certificates: Arc<Certificates>,
    writes: Arc<DeferredWrites>,
) {
    let token_watch = Arc::new(TokenWatch::default());
    loop {
        tokio::time::sleep(WATCH_FILES_EVERY).await;
        let (gateway, folder, certificates) = (gateway.clone(), folder.clone(), certificates.clone());
        let token_watch = token_watch.clone();
        let writes = writes.clone();
        let look = move || {
            writes.retry();
            token_watch.refresh(&folder, &gateway);
            if certificates.refresh() {
                gateway.note_certificates(certificates.expiries());
            }
        };
        let _ = tokio::task::spawn_blocking(look).await;
    }
}

/// Gives the open-file limit if it is still too low for that many connections.
pub(crate) fn raise_file_limit(connections: u64) -> Option<u64> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.filter(|&limit| limit < connections.saturating_add(256))
}

fn start_logging(config: &Config) {
    let level = match config.log_level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Only our own events: a library's may quote a header, and with it a token.
    let ours = tracing_subscriber::registry().with(Targets::new().with_target("weirgate", level));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match config.log_format {
        LogFormat::Json => ours.with(lines.json().flatten_event(true)).init(),
        LogFormat::Text => {
            ours.with(lines.with_ansi(std::io::IsTerminal::is_terminal(&std::io::stderr()))).init()
        }
    }
}
