//! Looking into an SQLite file without migrating it.

use std::path::Path;

use sqlx::{AnyConnection, Connection as _, Row as _};

use crate::schema::FORMAT;
use crate::sql::{Statement, from_json, unsigned};
use crate::{Error, Store, Token, sqlite_url};

/// What a registry holds.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// Zero for a file that is empty.
    pub format: i64,
    /// As [`Store::revision`] gives it. Zero before format 2.
    pub revision: u64,
    pub projects: u64,
    pub registries: u64,
    pub devices: u64,
    pub tokens: Vec<Token>,
}

impl Store {
    /// With `is_thorough`, every table and index is read and held against the others.
    pub async fn inspect_sqlite(path: &Path, is_thorough: bool) -> Result<Summary, Error> {
        let mut connection = AnyConnection::connect(&sqlite_url(path, "ro")).await?;
        let summary = summarize(&mut connection, is_thorough).await;
        connection.close().await?;
        summary
    }
}

async fn summarize(connection: &mut AnyConnection, is_thorough: bool) -> Result<Summary, Error> {
    Statement::new("PRAGMA temp_store = MEMORY").run(&mut *connection).await?;
    if is_thorough {
        let row = Statement::new("PRAGMA integrity_check(1)").query().fetch_one(&mut *connection).await?;
        let verdict: String = row.try_get(0)?;
        if verdict != "ok" {
            return Err(Error::Corrupt(verdict.replace('\n', " ")));
        }
    }
    let mut number =
        async |text: &str| unsigned(&Statement::new(text).query().fetch_one(&mut *connection).await?, 0);
    let mut summary = Summary::default();
    if number("SELECT COUNT(*) FROM sqlite_schema WHERE name = 'format'").await? > 0 {
        summary.format = number("SELECT COALESCE(MAX(version), 0) FROM format").await? as i64;
    }
    match summary.format {
        0 => return Ok(summary),
        1 => {}
        2..=FORMAT => summary.revision = number("SELECT number FROM revision").await?,
        newer => return Err(Error::NewerFormat(newer)),
    }
    summary.projects = number("SELECT COUNT(*) FROM projects").await?;
    summary.registries = number("SELECT COUNT(*) FROM registries").await?;
    summary.devices = number("SELECT COALESCE(SUM(devices), 0) FROM registries").await?;
    let tokens = Statement::new("SELECT token FROM tokens ORDER BY project, name");
    summary.tokens = tokens.map(connection, |row| from_json(row, 0)).await?;
    Ok(summary)
}
