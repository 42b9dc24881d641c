//! A server under measurement, and Weirgate as one.

use std::fmt::Write as _;

use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use weirgate_client::fleet::Plan;
use weirgate_client::{Admin, Connector, DeviceKey};
use weirgate_quota::{Kind, Quota};
use weirgate_testbed::free_port;

pub(crate) const REGISTRY: &str = "projects/bench/locations/local/registries/fleet";
pub(crate) const TOPIC: &str = "projects/bench/topics/events";
pub(crate) const TOKEN: &str = "the-benchmarks-token";

pub(crate) struct Server {
    process: Child,
    /// To the port that takes MQTT, HTTP or both.
    pub(crate) connector: Connector,
    pub(crate) folder: TempDir,
    /// What it does for a connect after this long would otherwise be counted for messages.
    pub(crate) writes_connects_within: Duration,
}

pub(crate) struct Weirgate {
    pub(crate) server: Server,
    pub(crate) admin: Admin,
    pub(crate) endpoint: String,
    /// All of its devices have this one.
    pub(crate) key: DeviceKey,
    cores: &'static str,
}

/// On the disk that holds the build: a temporary folder may be in memory, where a sync costs nothing.
pub(crate) fn new_folder() -> Result<TempDir> {
    Ok(tempfile::tempdir_in(beside_us("")?)?)
}

fn beside_us(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

pub(crate) fn pinned(cores: &str, program: impl Into<PathBuf>, folder: &TempDir) -> Command {
    let mut command = Command::new("taskset");
    command
        .args(["-c", cores])
        .arg(program.into())
        .current_dir(folder)
        .stdout(Stdio::null())
        .kill_on_drop(true);
    command
}

/// Asks until the answer is yes.
pub(crate) async fn until(what: &str, seconds: u64, mut is_done: impl AsyncFnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while !is_done().await {
        ensure!(start.elapsed().as_secs() < seconds, "{what} did not happen within {seconds} s");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

impl Server {
    pub(crate) fn new(process: Child, connector: Connector, folder: TempDir) -> Self {
        Self { process, connector, folder, writes_connects_within: Duration::ZERO }
    }

    pub(crate) fn proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.process.id().unwrap_or_default()).into()
    }

    /// User plus system time.
    pub(crate) fn cpu(&self) -> Result<Duration> {
        let stat = std::fs::read_to_string(self.proc("stat"))?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks = fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
        Ok(Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32)
    }

    /// `VmRSS` for the present size, or `VmHWM` for the peak.
    pub(crate) fn kilobytes(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(self.proc("status"))?;
        let line = status.lines().find(|line| line.starts_with(field)).context("the server has died")?;
        Ok(line.split_whitespace().nth(1).unwrap_or_default().parse()?)
    }
}

impl Weirgate {
    /// With the devices `device-0` and so on.
    pub(crate) async fn start(devices: usize) -> Result<Self> {
        Self::start_with(devices, DeviceKey::new_es256()?, "0").await
    }

    pub(crate) async fn start_with(devices: usize, key: DeviceKey, cores: &'static str) -> Result<Self> {
        let mut gateway = Self::start_configured(devices, key, cores, "").await?;
        // So that what the import left in memory is not counted.
        gateway.restart().await.map(|_| gateway)
    }

    pub(crate) async fn start_configured(
        devices: usize,
        key: DeviceKey,
        cores: &'static str,
        section: &str,
    ) -> Result<Self> {
        let (folder, port, admin_port) = (new_folder()?, free_port(), free_port());
        let mut config = format!(
            "mqtt_listen = '127.0.0.1:0'\nhttp_listen = '127.0.0.1:{port}'\nadmin_listen = {admin_port}\n\
             log_level = 'error'\n[quotas]\n"
        );
        // Every quota is counted, and none refuses. The log quotas keep their defaults.
        let is_raised = |quota: &Quota| match quota.row().kind {
            Kind::Rate { .. } => !quota.row().id.starts_with("log_"),
            _ => quota.row().adjustable,
        };
        for quota in Quota::ALL.into_iter().filter(is_raised) {
            writeln!(config, "{quota} = 1000000000000")?;
        }
        std::fs::write(folder.path().join("weirgate.toml"), config + section)?;
        let endpoint = format!("http://127.0.0.1:{admin_port}");
        let admin = Admin::new(&endpoint, TOKEN, None)?;
        let process = serve(pinned(cores, beside_us("weirgate")?, &folder), &admin).await?;
        let connector = Connector::new(
            "127.0.0.1",
            port,
            &std::fs::read_to_string(folder.path().join("data/certs/ca.pem"))?,
        )?;
        let writes_connects_within = Duration::from_secs(5 * devices.clamp(1, 20_000).div_ceil(5_000) as u64);
        let server = Server { writes_connects_within, ..Server::new(process, connector, folder) };
        let gateway = Self { server, admin, endpoint, key, cores };
        gateway.import(devices).await.map(|()| gateway)
    }

    pub(crate) fn plan(&self, devices: usize) -> Plan {
        Plan::new(REGISTRY, "device", devices, self.key.clone())
    }

    /// Kills it, and says how long it then took to answer again.
    pub(crate) async fn restart(&mut self) -> Result<Duration> {
        self.server.process.kill().await?;
        let start = Instant::now();
        let command = pinned(self.cores, beside_us("weirgate")?, &self.server.folder);
        self.server.process = serve(command, &self.admin).await?;
        Ok(start.elapsed())
    }

    /// Starts it again, with each sync a millisecond longer. That needs a dynamically linked binary.
    pub(crate) async fn restart_with_slow_syncs(&mut self) -> Result<()> {
        let folder = &self.server.folder;
        std::fs::write(folder.path().join("slow.c"), include_str!("../slow_syncs.c"))?;
        let compiled =
            pinned("1", "cc", folder).args(["-shared", "-fPIC", "-o", "slow.so", "slow.c"]).status();
        ensure!(compiled.await?.success(), "cannot compile slow_syncs.c");

        self.server.process.kill().await?;
        let mut command = pinned(self.cores, beside_us("weirgate")?, folder);
        command.env("LD_PRELOAD", folder.path().join("slow.so"));
        self.server.process = serve(command, &self.admin).await?;
        let libraries = std::fs::read_to_string(self.server.proc("maps"))?;
        ensure!(libraries.contains("slow.so"), "a static binary cannot be given slow syncs");
        Ok(())
    }

    async fn import(&self, devices: usize) -> Result<()> {
        let rows = (0..devices).map(|index| format!("device-{index},\"{}\"\n", self.key.public_pem));
        let file = self.server.folder.path().join("fleet.csv");
        std::fs::write(&file, String::from_iter(["id,public_key\n".to_owned()].into_iter().chain(rows)))?;
        let mut command = pinned("1", beside_us("weirgate")?, &self.server.folder);
        command.args([
            "import",
            "fleet.csv",
            "--registry",
            REGISTRY,
            "--endpoint",
            &self.endpoint,
            "--token",
            TOKEN,
        ]);
        let output = command.output().await?;
        ensure!(output.status.success(), "the import failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(std::fs::remove_file(file)?)
    }
}

async fn serve(mut command: Command, admin: &Admin) -> Result<Child> {
    let process =
        command.args(["serve", "--config", "weirgate.toml"]).env("WEIRGATE_ADMIN_TOKEN", TOKEN).spawn()?;
    until("Weirgate's start", 60, async || admin.get("projects").await.is_ok()).await?;
    Ok(process)
}
