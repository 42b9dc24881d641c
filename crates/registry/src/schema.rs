//! The tables. A change is a new entry at the end of `MIGRATIONS`, never an edit to an old one.

use std::path::Path;

use sqlx::{Executor as _, Row as _};

use crate::sql::Statement;
use crate::{Error, Store};

/// In SQLite an `INTEGER PRIMARY KEY` has 64 bits, and is the row itself rather than an index to it.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE projects (id TEXT PRIMARY KEY, settings TEXT NOT NULL);
    CREATE TABLE tokens (
        project TEXT NOT NULL REFERENCES projects, name TEXT NOT NULL, token TEXT NOT NULL,
        PRIMARY KEY (project, name));
    CREATE TABLE registries (
        number INTEGER PRIMARY KEY, project TEXT NOT NULL REFERENCES projects, location TEXT NOT NULL,
        id TEXT NOT NULL, settings TEXT NOT NULL, devices BIGINT NOT NULL,
        UNIQUE (project, location, id));
    CREATE TABLE devices (
        num_id INTEGER PRIMARY KEY, registry BIGINT NOT NULL REFERENCES registries, id TEXT NOT NULL,
        is_gateway BIGINT NOT NULL, settings TEXT NOT NULL, metadata TEXT NOT NULL);
    CREATE UNIQUE INDEX devices_by_id ON devices (registry, id);
    CREATE INDEX devices_by_kind ON devices (registry, is_gateway, id, num_id);
    CREATE TABLE statuses (
        device INTEGER PRIMARY KEY REFERENCES devices ON DELETE CASCADE, online BIGINT NOT NULL,
        status TEXT NOT NULL);
    CREATE INDEX statuses_online ON statuses (device) WHERE online = 1;
    CREATE TABLE bindings (
        gateway BIGINT NOT NULL REFERENCES devices, device_id TEXT NOT NULL,
        device BIGINT NOT NULL REFERENCES devices, PRIMARY KEY (gateway, device_id));
    CREATE INDEX bindings_by_device ON bindings (device, gateway);
    CREATE TABLE configs (
        device BIGINT NOT NULL REFERENCES devices ON DELETE CASCADE, number BIGINT NOT NULL,
        time BIGINT NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (device, number));
    CREATE TABLE states (
        device BIGINT NOT NULL REFERENCES devices ON DELETE CASCADE, number BIGINT NOT NULL,
        time BIGINT NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (device, number));
    CREATE TABLE activity (
        number INTEGER PRIMARY KEY, history BIGINT NOT NULL, project TEXT NOT NULL, agent TEXT NOT NULL,
        status TEXT NOT NULL, entry TEXT NOT NULL);
    CREATE INDEX activity_by_history ON activity (history, number);
    CREATE INDEX activity_by_project ON activity (project, number);
    CREATE INDEX activity_by_status ON activity (project, status, number) WHERE status <> 'OK';
    CREATE TABLE usage (
        project TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, requests BIGINT NOT NULL,
        bytes BIGINT NOT NULL, tokens BIGINT NOT NULL, denied BIGINT NOT NULL, stale_at BIGINT NOT NULL,
        periods TEXT NOT NULL, PRIMARY KEY (project, kind, name));
    CREATE INDEX usage_by_requests ON usage (project, kind, requests);
    CREATE INDEX usage_by_bytes ON usage (project, kind, bytes);
    CREATE INDEX usage_by_tokens ON usage (project, kind, tokens);
    CREATE INDEX usage_by_age ON usage (stale_at);
    CREATE TABLE long_usage (
        project TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, limit_number BIGINT NOT NULL,
        time BIGINT NOT NULL, amounts TEXT NOT NULL, PRIMARY KEY (project, kind, name, limit_number));
    CREATE INDEX long_usage_by_age ON long_usage (time);
"];

impl Store {
    pub(crate) async fn migrate(&self, path: &Path) -> Result<(), Error> {
        self.writer.execute("CREATE TABLE IF NOT EXISTS format (version BIGINT NOT NULL)").await?;
        let rows = Statement::new("SELECT version FROM format").rows(&self.writer).await?;
        let version: i64 = rows.first().map_or(Ok(0), |row| row.try_get(0))?;
        let pending = usize::try_from(version).ok().and_then(|done| MIGRATIONS.get(done..));
        let pending = pending.ok_or(Error::NewerFormat(version))?;
        if pending.is_empty() {
            return Ok(());
        }
        if version > 0 {
            let copy = path.with_extension(format!("version-{version}.sqlite"));
            // A copy from an attempt that was cut short may be incomplete.
            let _ = std::fs::remove_file(&copy);
            self.copy_to(&copy).await?;
        }
        let mut transaction = self.begin().await?;
        for &migration in pending {
            transaction.execute(migration).await?;
        }
        transaction.execute("DELETE FROM format").await?;
        Statement::new("INSERT INTO format VALUES ($1)")
            .with(MIGRATIONS.len() as i64)
            .run(&mut *transaction)
            .await?;
        Ok(transaction.commit().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_newer_format_is_refused_by_name() {
        let folder = tempfile::Builder::new().prefix("odd name?%20#").tempdir().unwrap();
        let path = folder.path().join("registry.sqlite");
        let store = Store::open_sqlite(&path).await.unwrap();
        store.writer.execute("UPDATE format SET version = 99").await.unwrap();
        store.close().await;
        assert!(path.exists());
        let error = Store::open_sqlite(&path).await.err().unwrap();
        assert_eq!(error.to_string(), "the registry has format version 99, which needs a newer Weirgate");
    }
}
