//! A gateway that is started with an environment or a clock of the test's choice.

use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt as _, BufReader};
use tokio::process::Child;
use weirgate_client::Admin;

use super::*;

const SERVE: [&str; 4] =
    ["serve", "--mqtt-listen=127.0.0.1:0", "--http-listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"];

pub(super) struct Serving {
    /// It leads a process group, since faketime runs the gateway as its child.
    process: Child,
    folder: PathBuf,
    pub(super) mqtt_port: u16,
    pub(super) admin_port: u16,
}

impl Serving {
    /// `command` is the binary, with no arguments yet.
    pub(super) async fn start(folder: &Path, command: &mut Command) -> Self {
        let log = std::fs::File::create(folder.join("log")).unwrap();
        command.args(SERVE).current_dir(folder).process_group(0).stdout(Stdio::piped()).stderr(log);
        let mut process = command.spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut serving = Self { process, folder: folder.to_owned(), mqtt_port: 0, admin_port: 0 };
        while serving.admin_port == 0 {
            let Some(line) = within(lines.next_line()).await.unwrap() else {
                panic!("it did not start: {}", serving.log())
            };
            let port = |address: &str| address.trim_start_matches("127.0.0.1:").parse().unwrap();
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["mqtt", address, ..] => serving.mqtt_port = port(address),
                ["admin", address, ..] => serving.admin_port = port(address),
                _ => {}
            }
        }
        serving
    }

    pub(super) fn admin(&self, token: &str) -> Admin {
        Admin::new(&format!("http://127.0.0.1:{}", self.admin_port), token.trim(), None).unwrap()
    }

    pub(super) async fn takes(&self, token: &str) -> bool {
        self.admin(token).get("gateway").await.is_ok()
    }

    pub(super) fn log(&self) -> String {
        std::fs::read_to_string(self.folder.join("log")).unwrap()
    }

    pub(super) fn signal(&self, signal: Signal) {
        if let Some(id) = self.process.id() {
            kill_process_group(Pid::from_raw(id as i32).unwrap(), signal).ok();
        }
    }

    pub(super) async fn stop(mut self) {
        self.signal(Signal::TERM);
        within(self.process.wait()).await.unwrap();
        let lock = std::fs::File::open(self.folder.join("data/lock")).unwrap();
        eventually(async || lock.try_lock().ok()).await;
        lock.unlock().unwrap();
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

pub(super) async fn start_in_year(folder: &Path, year: u32) -> Serving {
    let mut command = Command::new("faketime");
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("TZ", "UTC");
    command.args(["--exclude-monotonic", &format!("{year}-01-01 00:00:01"), env!("CARGO_BIN_EXE_weirgate")]);
    Serving::start(folder, &mut command).await
}

/// Runs a `serve` that is expected to end by itself.
pub(super) async fn refused_start(command: &mut Command) -> Ran {
    finish(command.args(SERVE), b"").await
}

pub(super) fn read(folder: &Path, name: &str) -> String {
    std::fs::read_to_string(folder.join(name)).unwrap()
}
