//! The command line.

use std::io::Write as _;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::error::ErrorKind;
use clap::{Args, CommandFactory as _, FromArgMatches as _, Parser, Subcommand};
use clap_complete::Shell;
use ipnet::IpNet;

use crate::commands::RemoteCommand;
use crate::config::{Address, LogFormat, LogLevel, parse_network};
use crate::exit::{self, Exit};
use crate::remote::{self, RemoteArgs};

/// A self-hosted IoT gateway that takes the place of Google Cloud IoT Core.
#[derive(Parser)]
#[command(name = "weirgate", version, after_help = exit::HELP)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub(crate) folder: FolderArgs,
    #[command(flatten)]
    pub(crate) remote: RemoteArgs,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the gateway
    Serve(ServeArgs),
    #[command(flatten)]
    Remote(RemoteCommand),
    /// Copy the data folder of this machine, while the gateway runs or not. The copy holds secrets
    Backup {
        /// The .tar.gz file to write, or - for standard output
        file: PathBuf,
    },
    /// Fill an empty data folder from a backup
    Restore {
        /// What `backup` wrote, or - for standard input
        file: PathBuf,
    },
    /// Verify the data folder or a backup, and say what can be saved if it is damaged
    Check(crate::check::Check),
    /// Print the CA certificate that devices must trust
    Ca,
    /// Print the owner's token
    Token {
        /// Replace it first. This waits until a running gateway has dropped the old one
        #[arg(long)]
        reset: bool,
    },
    /// Exit with 0 if the gateway answers
    Health,
    /// The settings of `serve`
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print a script that completes commands in your shell
    Completions { shell: Shell },
}

#[derive(Subcommand)]
pub(crate) enum ConfigCommand {
    /// Read the settings and certificates as `serve` would, and show the result
    Check {
        /// The same as --config
        file: Option<PathBuf>,
        #[command(flatten)]
        serve: Box<ServeArgs>,
    },
    /// Print a file that explains every setting
    Example,
}

/// How a command finds the data folder.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Data folder")]
pub(crate) struct FolderArgs {
    /// A TOML file of settings. Flags and the environment override it
    #[arg(long, global = true, env = "WEIRGATE_CONFIG", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Where everything is stored [default: data]
    #[arg(long, global = true, env = "WEIRGATE_DATA_DIR", value_name = "DIR")]
    pub(crate) data_dir: Option<PathBuf>,
}

#[derive(Args, Clone, Default)]
pub(crate) struct ServeArgs {
    #[arg(skip)]
    pub(crate) folder: FolderArgs,
    /// A name or address by which devices reach this gateway, for its certificate. Repeatable
    #[arg(long, env = "WEIRGATE_HOSTNAME", value_name = "NAME", value_delimiter = ',')]
    pub(crate) hostname: Vec<String>,
    /// MQTT over TLS [default: 0.0.0.0:8883]
    #[arg(long, env = "WEIRGATE_MQTT_LISTEN", value_name = "ADDR")]
    pub(crate) mqtt_listen: Option<Address>,
    /// HTTPS for devices, which also takes MQTT and MQTT over WebSocket [default: 0.0.0.0:8443]
    #[arg(long, env = "WEIRGATE_HTTP_LISTEN", value_name = "ADDR")]
    pub(crate) http_listen: Option<Address>,
    /// REST, gRPC, the console and metrics [default: 127.0.0.1:8080]
    #[arg(long, env = "WEIRGATE_ADMIN_LISTEN", value_name = "ADDR")]
    pub(crate) admin_listen: Option<Address>,
    /// Run a throw-away gateway with simulated devices, to look around. The data folder is not touched
    #[arg(long, env = "WEIRGATE_DEMO", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    pub(crate) demo: Option<bool>,
    /// A folder of your own certificates and keys, reloaded when they change [default: certs]
    #[arg(long, env = "WEIRGATE_CERTS_DIR", value_name = "DIR")]
    pub(crate) certs_dir: Option<PathBuf>,
    /// Take clear text on the admin port from beyond loopback too
    #[arg(long, env = "WEIRGATE_ADMIN_CLEARTEXT", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    pub(crate) admin_cleartext: Option<bool>,
    /// Take clear text on the device ports, behind a proxy that does TLS
    #[arg(long, env = "WEIRGATE_DEVICE_CLEARTEXT", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    pub(crate) device_cleartext: Option<bool>,
    /// The address or network of a balancer that sends the PROXY protocol to the device ports. Repeatable
    #[arg(long, env = "WEIRGATE_PROXY_PROTOCOL_FROM", value_name = "CIDR", value_delimiter = ',', value_parser = parse_network)]
    pub(crate) proxy_protocol_from: Vec<IpNet>,
    /// Join a cluster: its database, as postgres://USER:PASSWORD@HOST/NAME
    #[arg(long, env = "WEIRGATE_CLUSTER_POSTGRES", value_name = "URL", hide_env_values = true)]
    pub(crate) cluster_postgres: Option<String>,
    /// The cluster's NATS servers, as nats://USER:PASSWORD@HOST or tls://…, separated by commas
    #[arg(long, env = "WEIRGATE_CLUSTER_NATS", value_name = "URL", hide_env_values = true)]
    pub(crate) cluster_nats: Option<String>,
    /// The CA of the NATS servers' certificates [default: the system's]
    #[arg(long, env = "WEIRGATE_CLUSTER_NATS_CA", value_name = "FILE")]
    pub(crate) cluster_nats_ca: Option<PathBuf>,
    /// [default: text on a terminal, json elsewhere]
    #[arg(long, env = "WEIRGATE_LOG_FORMAT", ignore_case = true)]
    pub(crate) log_format: Option<LogFormat>,
    /// [default: info]
    #[arg(long, env = "WEIRGATE_LOG_LEVEL", ignore_case = true)]
    pub(crate) log_level: Option<LogLevel>,
}

/// The flags that find a gateway go before or after any command, and stay out of the help of those
/// that call none.
fn definition() -> clap::Command {
    let mut definition = Cli::command();
    definition.build();
    let hide =
        |arg: clap::Arg| if arg.get_help_heading() == Some(remote::HEADING) { arg.hide(true) } else { arg };
    for command in definition.get_subcommands_mut().filter(|it| !RemoteCommand::has_subcommand(it.get_name()))
    {
        *command = std::mem::take(command).mut_args(hide);
    }
    definition
}

pub(crate) fn print_completions(shell: Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "weirgate", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

/// Exits with 2, and one line that names the fault, if the command line is wrong.
pub(crate) fn parse() -> Cli {
    definition().try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches)).unwrap_or_else(
        |error| {
            if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
                error.exit();
            }
            let text = error.to_string();
            let lines = text
                .lines()
                .map(str::trim)
                .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
            let message = lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ");
            exit::report(&Exit::Usage.because(message.trim_start_matches("error: ")));
            std::process::exit(Exit::Usage as i32)
        },
    )
}
