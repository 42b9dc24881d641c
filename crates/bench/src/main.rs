//! The benchmarks of docs/performance.md. Each server runs alone on core 0, and this load on core 1.

mod admission;
mod api;
mod cluster;
mod consuming;
mod load;
mod peers;
mod server;
mod syncs;
mod trials;
mod versus;
mod wide;

use std::time::Duration;

use clap::Parser;
use rustix::thread::{CpuSet, sched_setaffinity};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Args {
    /// Run only the rows whose `section/name` holds one of these. The sections are versus, wide,
    /// scale, slow-syncs, consuming, import, api, admission, cluster and trials; trials are slow, and run
    /// only when named
    only: Vec<String>,
    /// How many times to run each side of a comparison. The median is shown
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// How long each measurement lasts
    #[arg(long, default_value_t = 5)]
    seconds: u64,
    /// Compare with only these peers
    #[arg(long, value_delimiter = ',')]
    peers: Option<Vec<String>>,
}

impl Args {
    fn wants(&self, row: &str) -> bool {
        self.only.iter().any(|part| row.contains(part))
            || (self.only.is_empty() && !row.starts_with("trials/"))
    }

    fn span(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let (args, mut cores) = (Args::parse(), CpuSet::new());
    cores.set(1);
    sched_setaffinity(None, &cores)?;
    versus::run(&args).await?;
    wide::run(&args).await?;
    syncs::run(&args).await?;
    consuming::run(&args).await?;
    api::run(&args).await?;
    admission::run(&args);
    cluster::run(&args).await?;
    trials::run(&args).await
}

fn report(row: &str, figures: impl std::fmt::Display) {
    println!("{row:<44} {figures}");
}
