//! The settings of `serve`: a flag wins over the environment, and that over the file.

mod check;
mod cluster;
mod file;

use std::io::IsTerminal as _;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs as _};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context as _, Result};
use ipnet::IpNet;
use weirgate_gateway::Options;

pub(crate) use self::check::check;
pub(crate) use self::cluster::{ClusterConfig, without_secrets};
use crate::args::{FolderArgs, ServeArgs};

pub(crate) const EXAMPLE: &str = include_str!("example.toml");

pub(crate) struct Config {
    pub(crate) data_dir: PathBuf,
    pub(crate) demo: bool,
    pub(crate) certs_dir: PathBuf,
    pub(crate) hostnames: Vec<String>,
    pub(crate) mqtt_listen: SocketAddr,
    pub(crate) http_listen: SocketAddr,
    pub(crate) admin_listen: SocketAddr,
    pub(crate) admin_cleartext: bool,
    pub(crate) device_cleartext: bool,
    pub(crate) proxy_protocol_from: Vec<IpNet>,
    pub(crate) log_format: LogFormat,
    pub(crate) log_level: LogLevel,
    pub(crate) gateway: Options,
    pub(crate) cluster: Option<ClusterConfig>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

/// Where to listen. With only a port, the listener keeps its usual interface.
#[derive(Clone, Copy)]
pub(crate) struct Address(Option<IpAddr>, u16);

impl Config {
    pub(crate) fn load(flags: ServeArgs) -> Result<Self> {
        let (file, gateway) = match &flags.folder.config {
            Some(path) => file::read(path).with_context(|| path.display().to_string())?,
            None => Default::default(),
        };
        let listen = |flag: Option<Address>, file, usual: Ipv4Addr, port| {
            let Address(interface, port) = flag.or(file).unwrap_or(Address(None, port));
            SocketAddr::new(interface.unwrap_or(usual.into()), port)
        };
        let hostnames = either_list(flags.hostname, file.hostname);
        let usual_format = if std::io::stderr().is_terminal() { LogFormat::Text } else { LogFormat::Json };
        Ok(Self {
            data_dir: flags.folder.data_dir.or(file.folder.data_dir).unwrap_or("data".into()),
            demo: flags.demo.or(file.demo).unwrap_or(false),
            certs_dir: flags.certs_dir.or(file.certs_dir).unwrap_or("certs".into()),
            hostnames: hostnames
                .iter()
                .filter(|name| !name.trim().is_empty())
                .map(|name| check_hostname(name))
                .collect::<Result<_>>()?,
            mqtt_listen: listen(flags.mqtt_listen, file.mqtt_listen, Ipv4Addr::UNSPECIFIED, 8883),
            http_listen: listen(flags.http_listen, file.http_listen, Ipv4Addr::UNSPECIFIED, 8443),
            admin_listen: listen(flags.admin_listen, file.admin_listen, Ipv4Addr::LOCALHOST, 8080),
            admin_cleartext: flags.admin_cleartext.or(file.admin_cleartext).unwrap_or(false),
            device_cleartext: flags.device_cleartext.or(file.device_cleartext).unwrap_or(false),
            proxy_protocol_from: either_list(flags.proxy_protocol_from, file.proxy_protocol_from),
            log_format: flags.log_format.or(file.log_format).unwrap_or(usual_format),
            log_level: flags.log_level.or(file.log_level).unwrap_or(LogLevel::Info),
            gateway,
            cluster: ClusterConfig::read(
                flags.cluster_postgres.or(file.cluster_postgres),
                flags.cluster_nats.or(file.cluster_nats),
                flags.cluster_nats_ca.or(file.cluster_nats_ca),
            )?,
        })
    }

    /// The data folder that `serve` would use.
    pub(crate) fn data_dir(folder: &FolderArgs) -> Result<PathBuf> {
        Ok(Self::load(ServeArgs { folder: folder.clone(), ..ServeArgs::default() })?.data_dir)
    }
}

fn either_list<T>(flags: Vec<T>, file: Vec<T>) -> Vec<T> {
    if flags.is_empty() { file } else { flags }
}

fn check_hostname(name: &str) -> Result<String> {
    let name = name.trim().trim_end_matches('.').to_ascii_lowercase();
    let valid = rustls::pki_types::ServerName::try_from(name.strip_prefix("*.").unwrap_or(&name));
    valid.ok().with_context(|| {
        format!("hostname {name:?} must be a DNS name or an IP address, with no scheme or port")
    })?;
    Ok(name)
}

pub(crate) fn parse_network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    text.parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .map_err(|_| "must be an address, or a network such as 10.0.0.0/8".into())
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(port) = text.trim().trim_start_matches(':').parse() {
            return Ok(Self(None, port));
        }
        let address =
            text.trim().to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        address
            .map(|address| Self(Some(address.ip()), address.port()))
            .ok_or("must be a port up to 65535, or HOST:PORT such as 0.0.0.0:8883".into())
    }
}
