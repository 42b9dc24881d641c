use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};

use futures_util::future::OptionFuture;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt as _, BufReader};
use tokio::process::{Child, Command};
use weirgate_client::{Admin, Connector};

use super::*;

/// The start of a `[quotas]` section, which a test may add to.
pub(crate) const RELAXED: &str = "[quotas]
mqtt_connects_per_device = 1000
state_updates_per_device = 1000
config_updates_per_device = 1000
updates_per_device = 1000
updates_per_registry = 1000
command_subscribes_per_connection = 1000
";

/// The binary, run in `folder`, with none of the caller's settings.
pub(crate) fn weirgate(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirgate"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("WEIRGATE_")) {
        command.env_remove(name);
    }
    command.current_dir(folder).stdin(Stdio::null()).kill_on_drop(true);
    command
}

pub(crate) fn folder_with(config: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("weirgate.toml"), config).unwrap();
    folder
}

pub(crate) struct Server {
    process: Child,
    /// Its working folder, which holds `data`, `weirgate.toml` and `log`.
    pub(crate) folder: TempDir,
    /// As the owner.
    pub(crate) admin: Admin,
    pub(crate) token: String,
    pub(crate) admin_port: u16,
    pub(crate) mqtt: Connector,
    pub(crate) http: Connector,
    /// Its own, if the suite runs on the cluster's back ends.
    engines: Option<Engines>,
}

impl Server {
    pub(crate) async fn start() -> Self {
        Self::with_config("").await
    }

    /// With the once-a-second quotas lifted, for a test that is about something else.
    pub(crate) async fn relaxed() -> Self {
        Self::with_config(RELAXED).await
    }

    pub(crate) async fn with_config(config: &str) -> Self {
        let engines =
            OptionFuture::from(std::env::var_os("TEST_ON_CLUSTER").map(|_| Engines::start(1))).await;
        let section = engines.as_ref().map(Engines::section).unwrap_or_default();
        let server = Self { engines, ..Self::in_folder(folder_with(&format!("{config}\n{section}"))).await };
        server
            .admin
            .post("projects/farm/locations/local/registries", json!({ "id": "fleet" }))
            .await
            .unwrap();
        server
    }

    /// Starts on whatever `folder` holds, which includes `weirgate.toml`. It makes no registry.
    pub(crate) async fn in_folder(folder: TempDir) -> Self {
        Self::on_ports(folder, [0; 3]).await
    }

    /// On ports that nothing else takes while it is stopped.
    pub(crate) async fn on_steady_ports(folder: TempDir) -> Self {
        Self::on_ports(folder, [(); 3].map(|()| weirgate_testbed::free_port())).await
    }

    async fn on_ports(folder: TempDir, ports: [u16; 3]) -> Self {
        let log = std::fs::File::options().create(true).append(true).open(folder.path().join("log")).unwrap();
        let mut command = weirgate(folder.path());
        command
            .args(["serve", "--config", "weirgate.toml", "--log-level", "debug"])
            .stdout(Stdio::piped())
            .stderr(log);
        for (listener, port) in ["mqtt", "http", "admin"].into_iter().zip(ports) {
            command.arg(format!("--{listener}-listen=127.0.0.1:{port}"));
        }
        let mut process = command.spawn().unwrap();
        let (mut lines, mut ports) = (BufReader::new(process.stdout.take().unwrap()).lines(), Vec::new());
        let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).unwrap();
        while ports.len() < 3 {
            let line = within(lines.next_line())
                .await
                .unwrap()
                .unwrap_or_else(|| panic!("it did not start: {}", read("log")));
            ports.extend(
                line.split_whitespace()
                    .nth(1)
                    .and_then(|word| word.strip_prefix("127.0.0.1:")?.parse::<u16>().ok()),
            );
        }
        let (token, ca) = (read("data/admin.token").trim().to_owned(), read("data/certs/ca.pem"));
        let admin = Admin::new(&format!("http://127.0.0.1:{}", ports[2]), &token, None).unwrap();
        let [mqtt, http] = [ports[0], ports[1]].map(|port| Connector::new("127.0.0.1", port, &ca).unwrap());
        Self { process, folder, admin, token, admin_port: ports[2], mqtt, http, engines: None }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap()
    }

    pub(crate) fn pid(&self) -> u32 {
        self.process.id().unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub(crate) async fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        within(self.process.wait()).await.unwrap()
    }

    /// Starts a stopped gateway again, on other ports.
    pub(crate) async fn start_again(self) -> Self {
        Self { engines: self.engines, ..Self::in_folder(self.folder).await }
    }

    /// Starts a stopped gateway again where its clients expect it.
    pub(crate) async fn start_again_in_place(self) -> Self {
        let ports = [self.mqtt.port, self.http.port, self.admin_port];
        // Another test's outgoing connection can hold one of the ports for a moment.
        let is_free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
        eventually(async || ports.iter().all(is_free).then_some(())).await;
        Self { engines: self.engines, ..Self::on_ports(self.folder, ports).await }
    }

    /// A device in [`REGISTRY`], with a new ES256 key.
    pub(crate) async fn device(&self, id: &str) -> Device {
        self.device_with(id, DeviceKey::new_es256().unwrap(), json!({})).await
    }

    pub(crate) async fn device_with(&self, id: &str, key: DeviceKey, mut fields: Value) -> Device {
        (fields["id"], fields["credentials"]) = (json!(id), json!([key.credential()]));
        let created = self.admin.post(&format!("{REGISTRY}/devices"), fields).await.unwrap();
        let (name, num_id) =
            (format!("{REGISTRY}/devices/{id}"), created["numId"].as_str().unwrap().to_owned());
        Device { name, num_id, key, mqtt_port: self.mqtt.clone(), http_port: self.http.clone() }
    }

    /// A new token of the project `farm`.
    pub(crate) async fn token_for(&self, name: &str, role: &str) -> String {
        let created =
            self.admin.post("projects/farm/tokens", json!({ "name": name, "role": role })).await.unwrap();
        created["token"].as_str().unwrap().to_owned()
    }

    pub(crate) async fn subscription(&self, topic: &str) -> String {
        self.admin.subscription(topic).await
    }

    pub(crate) async fn drain(&self, topic: &str) -> Vec<Value> {
        self.admin.drain(topic).await
    }

    pub(crate) async fn entry(&self, query: &str, naming: &str) -> Value {
        self.admin.entry(query, naming).await
    }
}
