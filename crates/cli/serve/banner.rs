//! What `serve` prints once it listens.

use std::io::Write as _;
use std::path::Path;

use super::listener::Listener;
use crate::config::Config;
use crate::data_folder::{DataFolder, TOKEN_VARIABLE, token_from_environment};
use crate::text::quoted;

/// How the operator runs this program, where that is not simply its name. The image sets it.
const COMMAND_VARIABLE: &str = "WEIRGATE_COMMAND";

pub(super) fn print(config: &Config, folder: &DataFolder, [mqtt, http, admin]: [&Listener; 3]) {
    let (command, flag) = match std::env::var(COMMAND_VARIABLE) {
        // Docker names a container's host after the container.
        Ok(command) => (
            command.replace("{container}", &rustix::system::uname().nodename().to_string_lossy()),
            String::new(),
        ),
        Err(_) if folder.0 == Path::new("data") => (own_name(), String::new()),
        Err(_) => (own_name(), format!(" --data-dir {}", quoted(&folder.0.to_string_lossy()))),
    };
    // A file in a container would be out of the operator's reach.
    let key_flag = if std::env::var_os(COMMAND_VARIABLE).is_some() { " --key-file -" } else { "" };
    let token = match token_from_environment() {
        Some(_) => format!("${TOKEN_VARIABLE}"),
        None => format!("$({command} token{flag})"),
    };
    let (local, names) =
        (admin.reachable_address(), super::server_certificate::names(&config.hostnames).join(", "));
    let text = format!(
        "Weirgate {version} is ready.

  mqtt   {mqtt:<21}  MQTT over TLS
  http   {http:<21}  HTTPS for devices; also MQTT, and MQTT over WebSocket at /mqtt
  admin  {admin:<21}  REST, gRPC and the console
  data   {data}
  names  {names} (add yours with --hostname)

Next, in another terminal, make a registry and a device, or bring in a fleet with `import`:

  {command} registries create fleet{flag}
  {command} devices create pump --generate-key{key_flag}{flag}

The console is at http://{local}/. It and the APIs take the owner's token, and devices must trust the CA:

  TOKEN={token}
  {command} ca{flag} > ca.pem

",
        version = env!("CARGO_PKG_VERSION"),
        mqtt = mqtt.address.to_string(),
        http = http.address.to_string(),
        admin = admin.address.to_string(),
        data = folder.0.display(),
    );
    // Nobody may be reading.
    let _ = std::io::stdout().write_all(text.as_bytes());
}

fn own_name() -> String {
    quoted(&std::env::args_os().next().unwrap_or("weirgate".into()).to_string_lossy())
}
