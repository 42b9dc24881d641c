//! `weirgate backup` and `restore`: the data folder as a `.tar.gz` file.

mod restore;

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal as _, Write};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use weirgate_gateway::registry::Store;
use weirgate_gateway::topics;

pub(crate) use self::restore::{restore, unpack};
use crate::args::FolderArgs;
use crate::config::Config;
use crate::data_folder::DataFolder;
use crate::exit::Exit;
use crate::local::never_started;
use crate::output::{note, write_whole};
use crate::serve::check_authority;
use crate::text::is_dash;

/// The last entry. A backup that failed halfway can still be a well-formed archive, but lacks this.
const SEAL: &str = "backup.complete";
/// What that entry holds in each format, the present one last.
const FORMATS: [&str; 2] = ["weirgate backup 1\n", "weirgate backup 2\n"];

struct Archive<'a> {
    folder: &'a DataFolder,
    tar: tar::Builder<GzEncoder<&'a mut dyn Write>>,
    bytes: u64,
}

pub(crate) fn back_up(args: &FolderArgs, path: &Path) -> Result<()> {
    if is_dash(path) && io::stdout().is_terminal() {
        return Err(Exit::Usage
            .because("a terminal would garble the backup; redirect it, and give `docker compose exec` -T"));
    }
    let folder = DataFolder(Config::data_dir(args)?);
    ensure!(
        !folder.is_cluster_node(),
        "a cluster's data is in PostgreSQL and JetStream; back those up, as docs/cluster.md says"
    );
    ensure!(folder.has_data(), never_started(&folder));
    check_authority(&folder)?;
    let write = async |file: &mut dyn Write| {
        let mut archive = Archive {
            folder: &folder,
            tar: tar::Builder::new(GzEncoder::new(file, Compression::fast())),
            bytes: 0,
        };
        archive.fill().await?;
        archive.tar.into_inner()?.finish()?;
        Ok(archive.bytes)
    };
    let bytes = tokio::runtime::Runtime::new()?.block_on(write_whole(path, write))?;
    note(format_args!(
        "Backed up {:.1} MB from {}. Keep it secret: it holds the CA's key.",
        bytes as f64 / 1e6,
        folder.0.display()
    ));
    Ok(())
}

impl Archive<'_> {
    async fn fill(&mut self) -> Result<()> {
        for name in ["certs/ca.pem", "certs/ca.key", "certs/server.pem", "admin.token"] {
            self.copy_if_present(name)?;
        }
        // States move from their log into the registry, and then leave the log, so the log goes first.
        let topics = self.folder.storage().topics;
        topics::back_up(topics, |name, bytes| {
            self.append(&format!("topics/{name}"), bytes.len() as u64, bytes)
        })
        .context("cannot copy the messages; `weirgate check` says what is damaged")?;
        self.copy_registry().await?;
        let format = FORMATS[FORMATS.len() - 1];
        Ok(self.append(SEAL, format.len() as u64, format.as_bytes())?)
    }

    async fn copy_registry(&mut self) -> Result<()> {
        let scratch =
            self.folder.scratch("backup-").context("cannot make a folder for a copy of the registry")?;
        let copy = scratch.path().join("registry.sqlite");
        Store::copy_sqlite(&self.folder.registry(), &copy).await.context("cannot copy registry.sqlite")?;
        let file = File::open(&copy)?;
        scratch.close()?;
        Ok(self.append("registry.sqlite", file.metadata()?.len(), file)?)
    }

    fn copy_if_present(&mut self, name: &str) -> Result<()> {
        let path = self.folder.0.join(name);
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        Ok(self.append(name, bytes.len() as u64, &bytes[..])?)
    }

    fn append(&mut self, name: &str, size: u64, contents: impl io::Read) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(if name == "certs/ca.pem" { 0o644 } else { 0o600 });
        header.set_mtime(weirgate_client::unix_now().unsigned_abs());
        self.bytes += size;
        self.tar.append_data(&mut header, name, contents)
    }
}
