//! Other people's clients against the real binary. `.ci/run` installs them and runs these.

mod consumers;
mod examples;
mod python;
mod quick_start;
mod tools;

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::harness::*;

/// A program that runs in the gateway's folder, and is killed when dropped.
struct Program {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Program {
    /// The words of `command_line` hold no spaces.
    fn start(server: &Server, command_line: &str) -> Self {
        let mut words = command_line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(server.folder.path()).kill_on_drop(true);
        command.env("WEIRGATE_TOKEN", &server.token).env("PUSH_SECRET", "hush").env("no_proxy", "*");
        for name in ["GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "REQUESTS_CA_BUNDLE"] {
            command.env(name, server.path(CA));
        }
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {command_line}: {error}"));
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    /// `script` is relative to the root of the repository.
    fn python(server: &Server, script: &str, arguments: &str) -> Self {
        let link = server.path("repository");
        if !link.exists() {
            std::os::unix::fs::symlink(env!("CARGO_MANIFEST_DIR"), link).unwrap();
        }
        Self::start(server, &format!("python3 -W ignore repository/{script} {arguments}"))
    }

    async fn line(&mut self) -> String {
        within(self.lines.next_line()).await.unwrap().expect("the program ended")
    }

    async fn say(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).await.unwrap();
    }

    /// The rest of its output. It must succeed.
    async fn finish(mut self) -> String {
        let mut output = String::new();
        drop(self.child.stdin.take());
        while let Some(line) =
            tokio::time::timeout(PATIENCE * 3, self.lines.next_line()).await.unwrap().unwrap()
        {
            output += &(line + "\n");
        }
        assert!(within(self.child.wait()).await.unwrap().success(), "{output}");
        output
    }
}

const CA: &str = "data/certs/ca.pem";

/// A device whose private key is in the file `ID.pem`.
async fn device_with_key_file(server: &Server, id: &str, fields: Value) -> Device {
    let device = server.device_with(id, DeviceKey::new_es256().unwrap(), fields).await;
    std::fs::write(server.path(&format!("{id}.pem")), &device.key.private_pem).unwrap();
    device
}
