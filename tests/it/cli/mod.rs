//! The command line.

mod backup;
mod certificates;
mod commands;
mod confirming;
mod damage;
mod finding;
mod generated_certificates;
mod import;
mod migration;
mod owner_token;
mod refused;
mod restored_ids;
mod serving;
mod settings;
mod simulate;
mod wrong_clock;

use std::path::Path;
use std::process::Stdio;

use tokio::io::AsyncWriteExt as _;
use tokio::process::Command;

use crate::harness::*;

#[derive(Debug)]
struct Ran {
    code: i32,
    bytes: Vec<u8>,
    out: String,
    err: String,
}

/// Runs `weirgate WORDS` in `folder`.
async fn run(folder: &Path, words: &str) -> Ran {
    feed(folder, words, b"").await
}

async fn feed(folder: &Path, words: &str, input: &[u8]) -> Ran {
    finish(weirgate(folder).args(shlex::split(words).unwrap()), input).await
}

/// Runs a shell script in `folder`, with the binary under test on its path.
async fn shell(folder: &Path, script: &str) -> Ran {
    let binaries = Path::new(env!("CARGO_BIN_EXE_weirgate")).parent().unwrap().display();
    let mut command = Command::new("sh");
    command.env_clear().env("PATH", format!("{binaries}:{}", std::env::var("PATH").unwrap()));
    finish(command.current_dir(folder).kill_on_drop(true).args(["-ec", script]), b"").await
}

async fn finish(command: &mut Command, input: &[u8]) -> Ran {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    // A command that refuses its input may stop reading it.
    let write = async move { stdin.write_all(input).await.ok() };
    let output = within(async { tokio::join!(write, child.wait_with_output()).1 }).await.unwrap();
    let [out, err] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    Ran { code: output.status.code().unwrap(), bytes: output.stdout, out, err }
}

impl Ran {
    /// Checks the exit code, and that each of `phrases` was printed.
    #[track_caller]
    fn gives(self, code: i32, phrases: &[&str]) -> Self {
        let all = format!("{}{}", self.out, self.err);
        assert_eq!(self.code, code, "{all}");
        phrases.iter().for_each(|phrase| assert!(all.contains(phrase), "{phrase:?} is not in:\n{all}"));
        self
    }

    #[track_caller]
    fn ok(self) -> String {
        self.gives(0, &[]).out
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }
}

impl Server {
    /// Runs `weirgate WORDS` beside this gateway, which makes it the local one.
    async fn run(&self, words: &str) -> Ran {
        run(self.folder.path(), words).await
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// A device that the gateway is expected to know by this key.
    fn known_device(&self, name: &str, key: &DeviceKey) -> Device {
        let (mqtt_port, http_port) = (self.mqtt.clone(), self.http.clone());
        Device { name: name.to_owned(), num_id: String::new(), key: key.clone(), mqtt_port, http_port }
    }
}

fn folder_with_config(config: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("weirgate.toml"), config).unwrap();
    folder
}

/// A gateway with no project.
async fn empty_server(config: &str) -> Server {
    Server::in_folder(folder_with_config(config)).await
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").replace('\n', "\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect()
}
