//! What tests and benchmarks share: seeded damage to input, and a cluster's engines on free loopback
//! ports. Those are Debian's `postgresql` and `nats-server`, and stop when they are dropped.

mod cable;
mod mutation;
mod nats;
mod postgres;

use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::process::Command;

pub use crate::cable::Cable;
pub use crate::mutation::{mutate, seeds};
pub use crate::nats::Nats;
pub use crate::postgres::Postgres;

/// Both engines ask for it. It needs escaping in a URL.
const PASSWORD: &str = "p@ss/word";
const PASSWORD_IN_URL: &str = "p%40ss%2Fword";

/// Below the range that outgoing connections use, so that it stays free while a server restarts.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let _ = NEXT.compare_exchange(0, fastrand::u16(10_000..25_000), Relaxed, Relaxed);
    loop {
        let port = NEXT.fetch_add(1, Relaxed);
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// Its output is added to the file `log` in `folder`.
pub fn logged(program: impl AsRef<Path>, folder: &Path) -> Result<Command> {
    let (log, mut command) = (
        std::fs::File::options().create(true).append(true).open(folder.join("log"))?,
        Command::new(program.as_ref()),
    );
    command.current_dir(folder).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
    Ok(command)
}

/// Waits until the log in `folder` holds `line` for the `nth` time.
async fn wait_for(folder: &Path, line: &str, nth: usize) -> Result<()> {
    let start = Instant::now();
    loop {
        let log = std::fs::read_to_string(folder.join("log"))?;
        if log.matches(line).count() >= nth {
            return Ok(());
        }
        ensure!(start.elapsed() < Duration::from_secs(60), "it did not start: {log}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
