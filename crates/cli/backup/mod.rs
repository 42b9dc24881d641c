//! `weirgate backup` and `restore`: the data folder as a `.tar.gz` file.

mod restore;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal as _, Read as _, Write};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use weirgate_gateway::registry::Store;

pub(crate) use self::restore::restore;
use crate::args::FolderArgs;
use crate::config::Config;
use crate::data_folder::DataFolder;
use crate::exit::Exit;
use crate::local::never_started;
use crate::output::{note, write_whole};
use crate::serve::raise_file_limit;
use crate::text::is_dash;

/// The last entry. A backup that failed halfway can still be a well-formed archive, but lacks this.
const SEAL: (&str, &str) = ("backup.complete", "weirgate backup 1\n");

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
    ensure!(folder.registry().exists(), never_started(&folder));
    // One file of each topic is held open.
    raise_file_limit(0);
    let write = async |file: &mut dyn Write| {
        let mut archive = Archive {
            folder: &folder,
            tar: tar::Builder::new(GzEncoder::new(file, Compression::fast())),
            bytes: 0,
        };
        archive.fill().await?;
        archive.append(SEAL.0, SEAL.1.len() as u64, SEAL.1.as_bytes())?;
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
    /// The gateway goes on writing, so the order matters. Nothing is copied before what it points into.
    async fn fill(&mut self) -> Result<()> {
        for name in ["certs/ca.pem", "certs/ca.key"] {
            ensure!(self.copy(name)?, "{name} is missing from {}", self.folder.0.display());
        }
        self.copy("certs/server.pem")?;
        self.copy("admin.token")?;
        // A position that is older than its log repeats messages; one that is newer would skip some.
        for name in self.topic_files(".sub")? {
            self.copy(&name)?;
        }
        let mut seen = self.topic_files(".topic")?;
        for name in &seen {
            self.copy(name)?;
        }

        // States move from their log into the registry, and then leave the log. So each topic's segments
        // are secured before the registry is copied, and its newest is read after, which keeps the log's
        // numbering ahead of the registry's.
        let (segments, mut newest) = (self.topic_files(".log")?, BTreeMap::new());
        // Newest first, because retention deletes from the other end, and must leave no hole.
        for name in segments.iter().rev() {
            let Some(file) = self.open(name)? else { continue };
            match newest.entry(name.split('-').next()) {
                Entry::Occupied(_) => self.append_file(name, &file)?,
                Entry::Vacant(topic) => _ = topic.insert((name, file)),
            }
        }
        self.copy_registry().await?;
        seen.extend(segments.iter().cloned());
        // Listed before the newest are read: a segment with a successor here is complete by then.
        let later = &(&self.topic_files(".topic")? | &self.topic_files(".log")?) - &seen;
        for (name, file) in newest.into_values() {
            self.append_file(name, &file)?;
        }
        later.iter().try_for_each(|name| self.copy(name).map(drop))
    }

    /// The data folder is the one place that is sure to be writable.
    async fn copy_registry(&mut self) -> Result<()> {
        let scratch = tempfile::Builder::new().prefix("backup-").tempdir_in(&self.folder.0)?;
        let copy = scratch.path().join("registry.sqlite");
        Store::copy_sqlite(&self.folder.registry(), &copy).await.context("cannot copy the registry")?;
        let file = File::open(&copy)?;
        scratch.close()?;
        self.append_file("registry.sqlite", &file)
    }

    fn topic_files(&self, extension: &str) -> Result<BTreeSet<String>> {
        // A listing may miss a file that is replaced while it runs, as a subscription's often is.
        let mut names = BTreeSet::new();
        for _ in 0..2 {
            for entry in fs::read_dir(self.folder.topics())? {
                let name = format!("topics/{}", entry?.file_name().to_string_lossy());
                names.extend(name.ends_with(extension).then_some(name));
            }
        }
        Ok(names)
    }

    /// `None` if it has been deleted.
    fn open(&self, name: &str) -> Result<Option<File>> {
        let path = self.folder.0.join(name);
        match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// Says whether the file was there.
    fn copy(&mut self, name: &str) -> Result<bool> {
        self.open(name)?.map_or(Ok(false), |file| self.append_file(name, &file).map(|()| true))
    }

    fn append_file(&mut self, name: &str, file: &File) -> Result<()> {
        // A segment shrinks when it gives back the zeros at its end.
        let size = file.metadata()?.len();
        self.append(name, size, file.chain(io::repeat(0)).take(size))
    }

    fn append(&mut self, name: &str, size: u64, contents: impl io::Read) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(if name == "certs/ca.pem" { 0o644 } else { 0o600 });
        header.set_mtime(weirgate_client::unix_now().unsigned_abs());
        self.bytes += size;
        self.tar.append_data(&mut header, name, contents).with_context(|| format!("cannot copy {name}"))
    }
}
