//! A single node's files: holding the registry and the topics against each other, opening and closing them.
//!
//! SQLite has no checksums, and says nothing if the end of its write-ahead log is gone. So two notes are
//! kept with the topics: the registry's revision, and after a clean stop the checksum of its file.

use std::fs::File;
use std::io::{self, BufRead as _, BufReader};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weirgate_registry::{Counter, Store, Summary};
use weirgate_topics::{
    Budget, Depth, Disk, Finding, Inspection, Severity, TopicSummary, Topics, release_spare, reserve_spare,
};

use crate::{Clock, Gateway, Options, Refusal};

const REGISTRY: &str = "registry.sqlite";
const REVISION: &str = "registry_revision";
/// Zero while the registry is open.
const CHECKSUM: &str = "registry_checksum";
const ROOM_TO_START: u64 = 4 << 20;
const REPLACE_REGISTRY: &str = "Put the one from a backup in its place, without any registry.sqlite-wal, \
    or move it away to go on with no devices. A repair then keeps every message";

/// Where a single node keeps its data.
#[derive(Clone)]
pub struct Storage {
    /// The SQLite file.
    pub registry: PathBuf,
    pub topics: Arc<dyn Disk>,
}

/// What the files hold, and what is wrong with them.
pub struct Survey {
    storage: Storage,
    topics: Inspection,
    /// `None` if the file is there and cannot be read.
    pub registry: Option<Summary>,
    registry_finding: Option<Finding>,
}

impl Storage {
    /// Changes no data.
    pub async fn survey(&self, depth: Depth) -> Result<Survey, Refusal> {
        let disk = self.topics.clone();
        let topics = blocking(move || Inspection::of(disk, depth)).await?;
        let mut survey = Survey { storage: self.clone(), topics, registry: None, registry_finding: None };
        survey.registry_finding = survey.check_registry(depth).await?;
        Ok(survey)
    }

    /// Gives up the spare file if the disk is nearly full, since SQLite needs room for its side files.
    pub fn make_room(&self) {
        if self.topics.space().is_ok_and(|space| space.free < ROOM_TO_START) {
            release_spare(&*self.topics);
        }
    }

    /// Has the next start take the registry for one that has gone back in time.
    pub async fn mark_restored(&self) -> Result<(), Refusal> {
        let store = self.open_registry().await?;
        let marked = store.set_counter(Counter::FileCreated, 0).await;
        store.close().await;
        marked.map_err(|error| self.sqlite_error(error))
    }

    async fn open_registry(&self) -> Result<Store, Refusal> {
        if !self.registry.exists() {
            // SQLite gives its side files the mode of this one.
            let created = File::options().mode(0o600).create(true).append(true).open(&self.registry);
            created.map_err(|error| self.registry_error(error))?;
        }
        Store::open_sqlite(&self.registry).await.map_err(|error| self.sqlite_error(error))
    }

    fn side_file(&self, suffix: &str) -> PathBuf {
        let mut path = self.registry.clone().into_os_string();
        path.push(suffix);
        path.into()
    }

    /// Tells this file from any copy of it, where the file system knows when each was created.
    fn registry_identity(&self) -> u64 {
        let created = self.registry.metadata().and_then(|metadata| metadata.created()).ok();
        let since_1970 = created.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
        since_1970.map_or(0, |time| time.as_micros() as u64).max(1)
    }

    async fn registry_checksum(&self) -> Result<u64, Refusal> {
        let path = self.registry.clone();
        blocking(move || checksum(&path).map_err(|error| format!("{REGISTRY}: {error}"))).await
    }

    fn sqlite_error(&self, error: weirgate_registry::Error) -> Refusal {
        if !error.is_unwritable() {
            return self.registry_error(error);
        }
        self.registry_error(format_args!(
            "{error}. The disk takes no writes: free some space or inodes, or copy the data folder to another disk"
        ))
    }

    fn registry_error(&self, error: impl std::fmt::Display) -> Refusal {
        Refusal::at_start(format_args!("{}: {error}", self.registry.display()))
    }
}

impl Survey {
    pub fn findings(&self) -> Vec<Finding> {
        self.registry_finding.iter().chain(self.topics.findings()).cloned().collect()
    }

    pub fn topics(&self) -> Vec<TopicSummary> {
        self.topics.topics()
    }

    /// Gives up whatever is lost, so that a gateway starts on the rest. No gateway may be running.
    pub async fn repair(self) -> Result<(), Refusal> {
        let Self { storage, topics, registry, registry_finding } = self;
        if registry.is_none() {
            return Err(Refusal::Precondition(format!("{REGISTRY} cannot be repaired. {REPLACE_REGISTRY}.")));
        }
        if registry_finding.is_some() {
            storage.mark_restored().await?;
        }
        blocking(move || topics.repair()).await
    }

    async fn check_registry(&mut self, depth: Depth) -> Result<Option<Finding>, Refusal> {
        let loss = |file: &str, problem: String| Ok(Some(Finding::new(file, Severity::Loss, problem)));
        let has_been_used = self.topics.has_topics();
        if !self.storage.registry.exists() {
            self.registry = Some(Summary::default());
            let problem = "is missing. Put the one from a backup in its place, or go on with no devices. \
                A repair then keeps every message";
            return if has_been_used { loss(REGISTRY, problem.into()) } else { Ok(None) };
        }

        let is_unchanged = match self.topics.note(CHECKSUM).filter(|&noted| noted != 0) {
            Some(noted) => Some(noted == self.storage.registry_checksum().await?),
            None => None,
        };
        let is_thorough = depth != Depth::Start || is_unchanged != Some(true);
        let summary = match Store::inspect_sqlite(&self.storage.registry, is_thorough).await {
            Ok(summary) => summary,
            Err(error) if error.is_damage() => {
                return loss(REGISTRY, format!("is short or altered ({error}). {REPLACE_REGISTRY}"));
            }
            Err(error) => return Err(self.storage.sqlite_error(error)),
        };
        let Summary { format, revision, projects, .. } = *self.registry.insert(summary);

        if is_unchanged == Some(false) {
            let problem = "has been changed or replaced since the gateway stopped. Its structure is sound, \
                so a repair takes it as it is";
            loss(REGISTRY, problem.into())
        } else if self.topics.note(REVISION).is_some_and(|noted| revision < noted) {
            let problem = "is missing, short or altered, or registry.sqlite is an older one: the latest changes \
                to devices, configs or states are gone. A repair goes on without them";
            loss("registry.sqlite-wal", problem.into())
        } else if format == 0 && has_been_used {
            loss(REGISTRY, format!("is empty. {REPLACE_REGISTRY}"))
        } else if self.topics.is_new() && projects > 0 {
            let problem = "is missing or unreadable, and so are topics/manifest.1 and every segment. \
                A repair keeps the devices, and goes on with empty topics and no subscription";
            loss("topics/manifest.0", problem.into())
        } else {
            Ok(None)
        }
    }

    /// Logs what recovery will make good, and refuses what it cannot.
    fn report(&self) -> Result<(), Refusal> {
        let findings = self.findings();
        let losses: Vec<_> = findings.iter().filter(|it| it.severity == Severity::Loss).collect();
        if losses.is_empty() {
            for Finding { file, problem, .. } in &findings {
                tracing::warn!(file, problem, "recovering a file of the data folder");
            }
            return Ok(());
        }
        let named: Vec<_> = losses.iter().take(3).map(|loss| format!("{loss}.")).collect();
        Err(Refusal::at_start(format_args!(
            "{} `weirgate check` lists all that is damaged. Put the files back, or run `weirgate check --repair`",
            named.join(" ")
        )))
    }
}

impl Gateway {
    /// Verifies and opens a single node's files, and makes good what the last stop left undone.
    pub async fn open(storage: Storage, clock: Clock, options: Options) -> Result<Arc<Self>, Refusal> {
        storage.make_room();
        if storage.side_file("-journal").exists() {
            // A first start was killed while it made the registry. Only a writer can roll that back.
            storage.open_registry().await?.close().await;
        }
        let survey = storage.survey(Depth::Start).await?;
        survey.report()?;
        if survey.registry.as_ref().is_some_and(|registry| registry.format == 1) {
            // First, so that the version which wrote it refuses the folder before any topic is migrated.
            storage.open_registry().await?.close().await;
        }

        let budget = Budget::new(options.queue_bytes);
        let uptime = clock.clone();
        let topics = Topics::open(survey.topics, budget.clone(), Arc::new(move || uptime.uptime()));
        let topics = topics.await.map_err(Refusal::at_start)?;
        topics.set_note(CHECKSUM, 0);
        topics.save_notes().await.map_err(Refusal::at_start)?;

        let store = storage.open_registry().await?;
        let identity = storage.registry_identity();
        let earlier = store.counter(Counter::FileCreated).await?;
        if earlier != Some(identity) {
            if earlier.is_some() {
                crate::admin::skip_config_versions(&store).await?;
            }
            store.set_counter(Counter::FileCreated, identity).await?;
        }

        let gateway = Self::assemble(store, topics, budget, clock, options, Some(storage), None).await?;
        gateway.resume_state_numbers().await?;
        gateway.note_revision().await;
        gateway.restore_long_usage().await?;
        gateway.end_sessions_lost_in_a_crash(None).await?;
        Ok(gateway)
    }

    /// Says whether the last call, in an earlier run, was given another token.
    pub async fn remember_owner_token(&self, secret: &str) -> bool {
        let [a, b, c, d, ..] = crate::sha256(secret.as_bytes());
        let fingerprint = u64::from(u32::from_le_bytes([a, b, c, d]));
        let earlier = self.store.counter(Counter::OwnerToken).await.unwrap_or_default();
        if earlier != Some(fingerprint) {
            // On a full disk the next start just says so again.
            let _ = self.store.set_counter(Counter::OwnerToken, fingerprint).await;
        }
        earlier.is_some_and(|earlier| earlier != fingerprint)
    }

    /// Call it after a write to the registry that must not go missing unnoticed.
    pub(crate) async fn note_revision(&self) {
        // After a failure the note stays lower, which raises no false alarm.
        if let Ok(Some(revision)) = self.store.revision().await {
            self.topics.set_note(REVISION, revision);
        }
    }

    /// The registry must be closed.
    pub(crate) async fn close_storage(&self, storage: &Storage) -> Result<(), Refusal> {
        // While the log is there, the file has yet to take in what it holds.
        if !storage.side_file("-wal").exists() {
            self.topics.set_note(CHECKSUM, storage.registry_checksum().await?);
        }
        let closed = self.topics.close_files().await;
        // SQLite's side files have just given up the room that the next start needs.
        reserve_spare(&*storage.topics);
        Ok(closed?)
    }
}

/// Of the file's contents and size. It is never zero.
fn checksum(path: &Path) -> io::Result<u64> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut hasher = crc32fast::Hasher::new();
    let mut size = 0;
    loop {
        let bytes = reader.fill_buf()?;
        let length = bytes.len();
        if length == 0 {
            return Ok((size << 33) | (1 << 32) | u64::from(hasher.finalize()));
        }
        hasher.update(bytes);
        reader.consume(length);
        size += length as u64;
    }
}

async fn blocking<T: Send + 'static, E: ToString + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::task::spawn_blocking(work).await.map_err(Refusal::at_start)?.map_err(Refusal::at_start)
}
