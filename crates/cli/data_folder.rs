//! The data folder: what lies where, and its lock.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write as _};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _, OpenOptionsExt as _};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use weirgate_gateway::Storage;
use weirgate_gateway::topics::Folder;

pub(crate) const TOKEN_VARIABLE: &str = "WEIRGATE_ADMIN_TOKEN";
/// Longer than [`DataFolder::is_locked`] holds the lock.
const LOCK_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct DataFolder(pub(crate) PathBuf);

impl DataFolder {
    /// Inside this folder if that can be written, since the container has none for temporary files.
    pub(crate) fn scratch(&self, prefix: &str) -> std::io::Result<tempfile::TempDir> {
        tempfile::Builder::new().prefix(prefix).tempdir_in(&self.0).or_else(|_| tempfile::tempdir())
    }

    pub(crate) fn registry(&self) -> PathBuf {
        self.0.join("registry.sqlite")
    }

    pub(crate) fn topics(&self) -> PathBuf {
        self.0.join("topics")
    }

    pub(crate) fn storage(&self) -> Storage {
        Storage { registry: self.registry(), topics: Arc::new(Folder::at(self.topics())) }
    }

    pub(crate) fn create_topics(&self) -> Result<()> {
        let created = Folder::create(self.topics());
        created.map(drop).with_context(|| format!("cannot create {}", self.topics().display()))
    }

    pub(crate) fn certificate(&self, name: &str) -> PathBuf {
        self.0.join("certs").join(name)
    }

    pub(crate) fn token_file(&self) -> PathBuf {
        self.0.join("admin.token")
    }

    /// There if the gateway was last started with its token in the environment.
    pub(crate) fn token_variable_mark(&self) -> PathBuf {
        self.0.join("admin.token.unused")
    }

    /// On a node of a cluster, the token that it last knew the whole cluster to have.
    pub(crate) fn agreed_token_file(&self) -> PathBuf {
        self.0.join("admin.token.agreed")
    }

    /// Lets other commands find the running gateway.
    pub(crate) fn address_file(&self) -> PathBuf {
        self.0.join("admin.address")
    }

    /// Whether a gateway has come far enough here to serve anyone.
    pub(crate) fn has_data(&self) -> bool {
        let has_served_as_a_node = self.is_cluster_node() && self.address_file().exists();
        self.registry().exists() || self.topics().exists() || has_served_as_a_node
    }

    /// Whether a start has at least made its CA here.
    pub(crate) fn has_been_used(&self) -> bool {
        self.has_data() || self.certificate("ca.pem").exists() || self.certificate("server.pem").exists()
    }

    /// Creates the folder if need be, and keeps any other gateway out until the file is dropped.
    pub(crate) fn lock(&self) -> Result<File> {
        let describe = || format!("cannot use the data folder {}", self.0.display());
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(self.0.join("certs"))
            .with_context(describe)?;
        File::open(self.0.join("..")).and_then(|parent| parent.sync_all()).ok();
        let file = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(self.0.join("lock"))
            .with_context(describe)?;
        let mut locked = file.try_lock();
        if locked.is_err() {
            std::thread::sleep(LOCK_PATIENCE);
            locked = file.try_lock();
        }
        match locked {
            Ok(()) => Ok(file),
            Err(TryLockError::WouldBlock) => {
                bail!("the data folder {} is in use by another weirgate", self.0.display())
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(describe),
        }
    }

    /// Whether a gateway runs on this folder.
    pub(crate) fn is_locked(&self) -> bool {
        let Ok(file) = File::open(self.0.join("lock")) else { return false };
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
    }

    pub(crate) fn write_owner_token(&self, token: &str) -> Result<()> {
        replace_file(&self.token_file(), format!("{token}\n").as_bytes(), 0o600)
    }

    /// Whether a node of a cluster has run here. The folder then holds only copies of its secrets.
    pub(crate) fn is_cluster_node(&self) -> bool {
        self.cluster_mark().exists()
    }

    /// There from the start of a move into a cluster until its end.
    pub(crate) fn move_mark(&self) -> PathBuf {
        self.0.join("moving")
    }

    pub(crate) fn cluster_mark(&self) -> PathBuf {
        self.0.join("cluster")
    }

    pub(crate) fn admin_address(&self) -> Result<Option<SocketAddr>> {
        Ok(read_if_present(&self.address_file())?.and_then(|text| text.trim().parse().ok()))
    }
}

pub(crate) fn token_from_environment() -> Option<String> {
    let token = std::env::var_os(TOKEN_VARIABLE)?.to_string_lossy().trim().to_owned();
    // Compose passes a variable that is not set as an empty one.
    if token.is_empty() { None } else { Some(token) }
}

pub(crate) fn read_if_present(path: &Path) -> Result<Option<String>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Leaves a file alone that has these contents already, which needs no room on the disk.
pub(crate) fn update_file(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == contents) {
        return Ok(());
    }
    replace_file(path, contents, mode)
}

/// After a power cut the file holds either the old contents or the new.
pub(crate) fn replace_file(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let write = || {
        let (unfinished, folder) =
            (path.with_added_extension("tmp"), File::open(path.parent().unwrap_or(path))?);
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(mode).open(&unfinished)?;
        // When root writes for a gateway that runs as another user, that user must be able to read it.
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::fchown(&file, Some(folder.metadata()?.uid()), Some(folder.metadata()?.gid()))
                .ok();
        }
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&unfinished, path)?;
        folder.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
