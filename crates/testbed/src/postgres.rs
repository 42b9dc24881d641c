use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::{PASSWORD, PASSWORD_IN_URL, free_port, logged, wait_for};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    pub port: u16,
    process: Option<Child>,
    starts: usize,
    folder: TempDir,
}

fn program(name: &str) -> Result<PathBuf> {
    let versions = std::fs::read_dir("/usr/lib/postgresql").context("PostgreSQL is not installed")?;
    Ok(versions.flatten().map(|version| version.path()).max().unwrap_or_default().join("bin").join(name))
}

impl Postgres {
    /// With `tls`, a PEM file of its certificate and key, it takes nothing else.
    pub async fn start(tls: Option<&Path>) -> Result<Self> {
        let mut server = Self { port: free_port(), process: None, starts: 0, folder: tempfile::tempdir()? };
        server.write("password", PASSWORD)?;
        let mut initdb = server.command("initdb")?;
        initdb.args(
            "-D data -U weirgate --pwfile password -A scram-sha-256 --no-sync -E UTF8 --locale C.UTF-8"
                .split(' '),
        );
        // Not the order of bytes, as on most real servers.
        initdb.args(["--locale-provider", "icu", "--icu-locale", "en-US"]);
        ensure!(initdb.status().await?.success(), "initdb failed");
        let mut settings =
            format!("port = {}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\n", server.port);
        if let Some(tls) = tls {
            server.write("data/tls.pem", &std::fs::read_to_string(tls)?)?;
            server.write("data/pg_hba.conf", "hostssl all all all scram-sha-256\n")?;
            settings += "ssl = on\nssl_cert_file = 'tls.pem'\nssl_key_file = 'tls.pem'\n";
        }
        server.write("data/postgresql.auto.conf", &settings)?;
        server.start_again().await.map(|()| server)
    }

    /// Through `port`, which is its own or a [`Cable`](crate::Cable)'s.
    pub fn url(port: u16) -> String {
        format!("postgres://weirgate:{PASSWORD_IN_URL}@127.0.0.1:{port}/postgres")
    }

    /// Without a checkpoint, as in a crash.
    pub async fn stop(&mut self) -> Result<()> {
        self.quit();
        Ok(self.process.take().context("it is not running")?.wait().await.map(drop)?)
    }

    pub async fn start_again(&mut self) -> Result<()> {
        self.process = Some(self.command("postgres")?.args(["-D", "data"]).kill_on_drop(false).spawn()?);
        self.starts += 1;
        wait_for(self.folder.path(), "ready to accept connections", self.starts).await
    }

    fn quit(&self) {
        let pid = self.process.as_ref().and_then(|process| Pid::from_raw(process.id()? as i32));
        pid.inspect(|&pid| _ = kill_process(pid, Signal::QUIT));
    }

    fn command(&self, name: &str) -> Result<Command> {
        let mut command = logged(program(name)?, self.folder.path())?;
        if geteuid().is_root() {
            std::os::unix::fs::chown(&self.folder, Some(NOBODY), Some(NOBODY))?;
            command.uid(NOBODY).gid(NOBODY);
        }
        Ok(command)
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text)?;
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600))?;
        Ok(std::os::unix::fs::chown(&path, geteuid().is_root().then_some(NOBODY), None)?)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.quit();
    }
}
