//! Projects, registries, devices, tokens and history, in SQL.
//!
//! This crate stores and fetches; the rules about what may be stored are the gateway's. Tables keep
//! to what SQLite and PostgreSQL share: BIGINT, TEXT and binary columns. What is never searched by is
//! kept as JSON.

mod activity;
mod bulk;
mod devices;
mod history;
mod model;
mod projects;
mod registries;
mod schema;
mod sql;
mod usage;

use std::path::Path;

use sqlx::any::AnyPoolOptions;
use sqlx::{AnyConnection, AnyPool, Connection as _};

pub use activity::{ActivityQuery, ActivityRow};
pub use bulk::DeviceWrite;
pub use devices::{Detail, DeviceFilter, Page};
pub use model::*;
pub use usage::{LongUsage, Ranking, UsageKey, UsageRow};

/// Microseconds since 1970.
pub type UnixMicros = i64;

/// The database. A write has been synced by the time it returns.
#[derive(Clone)]
pub struct Store {
    readers: AnyPool,
    /// One connection, so that writers queue here and not on SQLite's lock.
    writer: AnyPool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the registry has format version {0}, which needs a newer Weirgate")]
    NewerFormat(i64),
    #[error("a row of the registry is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error(transparent)]
    Sql(#[from] sqlx::Error),
}

impl Store {
    /// Opens the SQLite file, creating or migrating it as needed.
    pub async fn open_sqlite(path: &Path) -> Result<Self, Error> {
        let url = sqlite_url(path, "rwc");
        let pool = |size, cache_kilobytes: u32| {
            let options = AnyPoolOptions::new().max_connections(size).test_before_acquire(false);
            options.idle_timeout(None).max_lifetime(None).after_connect(move |connection, _| {
                let pragmas = sqlx::AssertSqlSafe(format!(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; \
                     PRAGMA journal_size_limit = 16777216; PRAGMA cache_size = -{cache_kilobytes}"
                ));
                Box::pin(async move { sqlx::Executor::execute(connection, pragmas).await.map(drop) })
            })
        };
        // A reader's cache is emptied by every write, so a large one would only cost memory.
        let store =
            Self { writer: pool(1, 2_000).connect(&url).await?, readers: pool(3, 256).connect_lazy(&url)? };
        store.migrate(path).await?;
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
        Ok(self.writer.begin_with("BEGIN IMMEDIATE").await?)
    }
}

fn sqlite_url(path: &Path, mode: &str) -> String {
    sqlx::any::install_default_drivers();
    let escaped: String =
        path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
    format!("sqlite:{escaped}?mode={mode}")
}
