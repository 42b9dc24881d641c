//! Projects, registries, devices, tokens and history, in SQL.
//!
//! This crate stores and fetches; the rules about what may be stored are the gateway's. Tables keep
//! to what SQLite and PostgreSQL share: BIGINT, TEXT and binary columns. What is never searched by is
//! kept as JSON.

mod activity;
mod bulk;
mod cluster;
mod counters;
mod devices;
mod history;
mod inspect;
mod model;
mod projects;
mod registries;
mod schema;
mod sql;
mod usage;
mod wall_clock;

use std::path::Path;
use std::time::Duration;

use sqlx::any::AnyPoolOptions;
use sqlx::{AnyConnection, AnyPool, Connection as _};

pub use activity::{ActivityQuery, ActivityRow};
pub use bulk::DeviceWrite;
pub use cluster::{Change, Lease, LeaseBook, Lock, LockGuard, Node, NodeId};
pub use counters::Counter;
pub use devices::{Detail, DeviceFilter, Page};
pub use inspect::Summary;
pub use model::*;
pub use usage::{LongUsage, Ranking, UsageKey, UsageRow};

/// Microseconds since 1970.
pub type UnixMicros = i64;

/// The database. A write has been synced by the time it returns.
#[derive(Clone)]
pub struct Store {
    readers: AnyPool,
    /// In SQLite one connection, so that writers queue here and not on its lock.
    writer: AnyPool,
    /// Other nodes write to it too.
    is_shared: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the registry has format version {0}, which needs a newer Weirgate")]
    NewerFormat(i64),
    #[error("a row of the registry is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("{0}")]
    Corrupt(String),
    /// Without the line of the server's own source that sqlx adds.
    #[error("{}", .0.as_database_error().map_or_else(|| .0.to_string(), |error| error.message().to_owned()))]
    Sql(sqlx::Error),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

impl Error {
    /// Whether SQLite found its disk full, failing or read-only.
    pub fn is_unwritable(&self) -> bool {
        const READ_ONLY: u32 = 8;
        const IO_ERROR: u32 = 10;
        const FULL: u32 = 13;
        const CANNOT_OPEN: u32 = 14;
        matches!(self.sqlite_code(), Some(READ_ONLY | IO_ERROR | FULL | CANNOT_OPEN))
    }

    /// Whether what is stored is at fault, and not the disk or the version.
    pub fn is_damage(&self) -> bool {
        const MISSING_TABLE: u32 = 1;
        const CORRUPT: u32 = 11;
        const NOT_A_DATABASE: u32 = 26;
        matches!(self, Self::Damaged(_) | Self::Corrupt(_) | Self::Sql(sqlx::Error::ColumnDecode { .. }))
            || matches!(self.sqlite_code(), Some(MISSING_TABLE | CORRUPT | NOT_A_DATABASE))
    }

    fn sqlite_code(&self) -> Option<u32> {
        let Self::Sql(sqlx::Error::Database(error)) = self else { return None };
        // PostgreSQL's codes have five characters. The low byte of one of SQLite's is its kind.
        let code: u32 = error.code().filter(|code| code.len() < 5)?.parse().ok()?;
        Some(code & 0xff)
    }

    /// Whether the connection failed, or the server is stopping or starting.
    pub fn is_unreachable(&self) -> bool {
        match self {
            Self::Sql(sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut) => true,
            Self::Sql(sqlx::Error::Database(error)) => {
                error.code().is_some_and(|code| code.starts_with("57P"))
            }
            _ => false,
        }
    }
}

impl Store {
    /// Opens the SQLite file, creating or migrating it as needed.
    pub async fn open_sqlite(path: &Path) -> Result<Self, Error> {
        let url = sqlite_url(path, "rwc");
        let pool = |size, cache_kilobytes: u32| {
            let options = AnyPoolOptions::new().max_connections(size).test_before_acquire(false);
            // There is no connection to lose, only a disk to wait for.
            let options = options.acquire_timeout(Duration::from_secs(86_400));
            options
                .idle_timeout(None)
                .max_lifetime(None)
                .after_connect(move |connection, _| Box::pin(configure_sqlite(connection, cache_kilobytes)))
        };
        // A pool would hide why it cannot connect, and try for ever. While this connection is open, the
        // pool's find the side files there.
        let mut first = AnyConnection::connect(&url).await?;
        configure_sqlite(&mut first, 256).await?;
        sqlx::Executor::execute(&mut first, "SELECT COUNT(*) FROM sqlite_schema").await?;
        // A reader's cache is emptied by every write, so a large one would only cost memory.
        let store = Self {
            writer: pool(1, 2_000).connect(&url).await?,
            // All are opened now, since none can be once the disk takes no writes.
            readers: pool(3, 256).min_connections(3).connect(&url).await?,
            is_shared: false,
        };
        first.close().await?;
        store.migrate(Some(path)).await?;
        Ok(store)
    }

    /// Connects to a cluster's database, creating or migrating its tables as needed.
    pub async fn open_postgres(url: &str) -> Result<Self, Error> {
        sqlx::any::install_default_drivers();
        let pool = |size| {
            let options = AnyPoolOptions::new().max_connections(size).acquire_timeout(Duration::from_secs(3));
            // A node that is cut off must not keep its locks.
            let settings =
                "SET idle_in_transaction_session_timeout = '10s'; SET client_min_messages = warning";
            options.after_connect(move |connection, _| {
                Box::pin(async move { sqlx::Executor::execute(connection, settings).await.map(drop) })
            })
        };
        // A pool would hide why it cannot connect.
        AnyConnection::connect(url).await?.close().await?;
        let store = Self {
            writer: pool(12).connect_lazy(url)?,
            readers: pool(6).connect_lazy(url)?,
            is_shared: true,
        };
        store.migrate(None).await?;
        Ok(store)
    }

    /// Writes a consistent copy of the whole database to a new file, while it is in use.
    pub async fn copy_to(&self, path: &Path) -> Result<(), Error> {
        sql::Statement::vacuum_into(path).run(&self.readers).await
    }

    /// As [`copy_to`](Self::copy_to), for a file that another process may have open. It migrates nothing.
    pub async fn copy_sqlite(path: &Path, copy: &Path) -> Result<(), Error> {
        let mut connection = AnyConnection::connect(&sqlite_url(path, "rw")).await?;
        sql::Statement::vacuum_into(copy).run(&mut connection).await?;
        Ok(connection.close().await?)
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    async fn begin(&self) -> Result<sql::Transaction, Error> {
        Ok(self.writer.begin_with(if self.is_shared { "BEGIN" } else { "BEGIN IMMEDIATE" }).await?)
    }
}

async fn configure_sqlite(connection: &mut AnyConnection, cache_kilobytes: u32) -> Result<(), sqlx::Error> {
    // The container has no folder for temporary files.
    let pragmas = sqlx::AssertSqlSafe(format!(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; \
         PRAGMA temp_store = MEMORY; PRAGMA journal_size_limit = 16777216; PRAGMA cache_size = -{cache_kilobytes}"
    ));
    sqlx::Executor::execute(connection, pragmas).await.map(drop)
}

fn sqlite_url(path: &Path, mode: &str) -> String {
    sqlx::any::install_default_drivers();
    let escaped: String =
        path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
    format!("sqlite:{escaped}?mode={mode}")
}
