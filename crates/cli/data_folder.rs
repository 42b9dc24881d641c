//! The data folder: what lies where, its lock, and the owner's token.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write as _};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _, OpenOptionsExt as _};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};

pub(crate) const TOKEN_VARIABLE: &str = "WEIRGATE_ADMIN_TOKEN";

#[derive(Clone)]
pub(crate) struct DataFolder(pub(crate) PathBuf);

impl DataFolder {
    pub(crate) fn registry(&self) -> PathBuf {
        self.0.join("registry.sqlite")
    }

    pub(crate) fn topics(&self) -> PathBuf {
        self.0.join("topics")
    }

    pub(crate) fn certificate(&self, name: &str) -> PathBuf {
        self.0.join("certs").join(name)
    }

    pub(crate) fn token_file(&self) -> PathBuf {
        self.0.join("admin.token")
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
        match file.try_lock() {
            Ok(()) => Ok(file),
            Err(TryLockError::WouldBlock) => {
                bail!("the data folder {} is in use by another weirgate", self.0.display())
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(describe),
        }
    }

    /// From the environment, or else from the folder. `None` if there is none yet.
    pub(crate) fn owner_token(&self) -> Result<Option<String>> {
        let (token, source) = match token_from_environment() {
            Some(token) => (token, TOKEN_VARIABLE.to_owned()),
            None => match read_if_present(&self.token_file())? {
                Some(token) => (token.trim().to_owned(), self.token_file().display().to_string()),
                None => return Ok(None),
            },
        };
        let is_usable = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(is_usable, "{source} must hold one token of printable ASCII, with no space");
        Ok(Some(token))
    }

    pub(crate) fn new_owner_token(&self) -> Result<String> {
        let token = weirgate_gateway::new_secret()?;
        self.write_owner_token(&token).map(|()| token)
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

    /// Lets other commands find the running gateway.
    pub(crate) fn note_admin_address(&self, address: SocketAddr) -> Result<()> {
        replace_file(&self.0.join("admin.address"), format!("{address}\n").as_bytes(), 0o644)
    }

    pub(crate) fn admin_address(&self) -> Result<Option<SocketAddr>> {
        Ok(read_if_present(&self.0.join("admin.address"))?.and_then(|text| text.trim().parse().ok()))
    }
}

pub(crate) fn token_from_environment() -> Option<String> {
    std::env::var(TOKEN_VARIABLE).ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty())
}

pub(crate) fn read_if_present(path: &Path) -> Result<Option<String>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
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
