//! The tables. A change is a new entry at the end of `MIGRATIONS`, never an edit to an old one.

use std::path::Path;

use sqlx::{Executor as _, Row as _};

use crate::sql::Statement;
use crate::{Error, Lock, Store};

/// Statements for both databases, and then those for one alone.
struct Migration {
    both: &'static str,
    sqlite: &'static str,
    postgres: &'static str,
}

/// In SQLite an `INTEGER PRIMARY KEY` has 64 bits, and is the row itself rather than an index to it.
const MIGRATIONS: &[Migration] = &[
    Migration {
        both: "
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
",
        sqlite: "",
        postgres: "
    ALTER TABLE activity DROP CONSTRAINT activity_pkey, ADD PRIMARY KEY (history, number);
    DROP INDEX activity_by_history, statuses_online;
    CREATE INDEX activity_by_age ON activity (number);
    CREATE INDEX statuses_online ON statuses (online) WHERE online <> 0;
    CREATE TABLE documents (name TEXT COLLATE \"C\" PRIMARY KEY, text TEXT NOT NULL);
    CREATE TABLE nodes (id BIGSERIAL PRIMARY KEY, beats BIGINT NOT NULL, ended BIGINT);
    CREATE TABLE leases (
        subject TEXT COLLATE \"C\" NOT NULL, node BIGINT NOT NULL, written BIGINT NOT NULL,
        lasts BIGINT NOT NULL, holdings TEXT NOT NULL, PRIMARY KEY (subject, node));
    CREATE INDEX leases_by_age ON leases (node, written);
    CREATE TABLE changes (number BIGSERIAL PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL);

    -- A change is noted in its own transaction, so no node can miss one. The lock makes changes
    -- visible in the order of their numbers.
    CREATE FUNCTION note_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_advisory_xact_lock(22343, 0);
        INSERT INTO changes (kind, name)
            VALUES (TG_ARGV[0], COALESCE(to_jsonb(NEW), to_jsonb(OLD)) ->> TG_ARGV[1]);
        RETURN NULL;
    END $$;
    CREATE TRIGGER noted AFTER INSERT OR UPDATE OR DELETE ON documents
        FOR EACH ROW EXECUTE FUNCTION note_change('documents', 'name');
    CREATE TRIGGER noted AFTER INSERT OR UPDATE ON projects
        FOR EACH ROW EXECUTE FUNCTION note_change('project', 'id');
    CREATE TRIGGER noted AFTER INSERT OR UPDATE OR DELETE ON registries
        FOR EACH ROW EXECUTE FUNCTION note_change('registry', 'number');
    CREATE TRIGGER noted AFTER INSERT OR DELETE ON tokens
        FOR EACH ROW EXECUTE FUNCTION note_change('tokens', 'project');
    CREATE TRIGGER noted AFTER UPDATE OR DELETE ON devices
        FOR EACH ROW EXECUTE FUNCTION note_change('device', 'num_id');
    CREATE TRIGGER noted AFTER INSERT OR DELETE ON bindings
        FOR EACH ROW EXECUTE FUNCTION note_change('device', 'device');
    CREATE TRIGGER noted AFTER INSERT ON configs
        FOR EACH ROW WHEN (NEW.number > 1) EXECUTE FUNCTION note_change('config', 'device');
",
    },
    Migration {
        both: "
    CREATE TABLE counters (name TEXT PRIMARY KEY, value BIGINT NOT NULL);
    CREATE TABLE wall_clock (period INTEGER PRIMARY KEY, earliest BIGINT NOT NULL);
    CREATE TABLE deleted_devices (name TEXT PRIMARY KEY, config_version BIGINT NOT NULL);
",
        // Adding or deleting a device updates its registry's count. Configs and states raise the revision
        // themselves, once for a whole batch.
        sqlite: "
    CREATE TABLE revision (number BIGINT NOT NULL);
    INSERT INTO revision VALUES (1);
    INSERT INTO counters SELECT 'last_state', COALESCE(MAX(number), 0) FROM states;
    CREATE TRIGGER projects_insert AFTER INSERT ON projects
        BEGIN UPDATE revision SET number = number + 1; END;
    CREATE TRIGGER projects_update AFTER UPDATE ON projects
        BEGIN UPDATE revision SET number = number + 1; END;
    CREATE TRIGGER tokens_insert AFTER INSERT ON tokens
        BEGIN UPDATE revision SET number = number + 1; END;
    CREATE TRIGGER tokens_delete AFTER DELETE ON tokens
        BEGIN UPDATE revision SET number = number + 1; END;
    CREATE TRIGGER registries_insert AFTER INSERT ON registries
        BEGIN UPDATE revision SET number = number + 1; END;
    CREATE TRIGGER registries_update AFTER UPDATE ON registries
        BEGIN UPDATE revision SET number = number + 1; END;
    CREATE TRIGGER registries_delete AFTER DELETE ON registries
        BEGIN UPDATE revision SET number = number + 1; END;
    CREATE TRIGGER devices_update AFTER UPDATE ON devices
        BEGIN UPDATE revision SET number = number + 1; END;
    CREATE TRIGGER bindings_insert AFTER INSERT ON bindings
        BEGIN UPDATE revision SET number = number + 1; END;
    CREATE TRIGGER bindings_delete AFTER DELETE ON bindings
        BEGIN UPDATE revision SET number = number + 1; END;
",
        postgres: "",
    },
];

pub(crate) const FORMAT: i64 = MIGRATIONS.len() as i64;

impl Store {
    /// `path` is that of the SQLite file, which is copied first.
    pub(crate) async fn migrate(&self, path: Option<&Path>) -> Result<(), Error> {
        let alone = self.lock(Lock::Changes).await?;
        self.apply_migrations(path).await?;
        alone.release().await;
        Ok(())
    }

    async fn apply_migrations(&self, path: Option<&Path>) -> Result<(), Error> {
        self.writer.execute("CREATE TABLE IF NOT EXISTS format (version BIGINT NOT NULL)").await?;
        let rows = Statement::new("SELECT version FROM format").rows(&self.writer).await?;
        let version: i64 = rows.first().map_or(Ok(0), |row| row.try_get(0))?;
        let pending = usize::try_from(version).ok().and_then(|done| MIGRATIONS.get(done..));
        let pending = pending.ok_or(Error::NewerFormat(version))?;
        if pending.is_empty() {
            return Ok(());
        }
        if let Some(path) = path.filter(|_| version > 0) {
            let copy = path.with_extension(format!("version-{version}.sqlite"));
            // A copy from an attempt that was cut short may be incomplete.
            let _ = std::fs::remove_file(&copy);
            self.copy_to(&copy).await?;
        }
        let mut transaction = self.begin().await?;
        for &Migration { both, sqlite, postgres } in pending {
            if self.is_shared {
                // Keys of 64 bits, and text that sorts by its bytes, as in SQLite.
                let text = both.replace("INTEGER", "BIGINT").replace(" TEXT", " TEXT COLLATE \"C\"");
                transaction.execute(sqlx::AssertSqlSafe(text + postgres)).await?;
            } else {
                transaction.execute(sqlx::AssertSqlSafe(format!("{both}{sqlite}"))).await?;
            }
        }
        transaction.execute("DELETE FROM format").await?;
        Statement::new("INSERT INTO format VALUES ($1)").with(FORMAT).run(&mut *transaction).await?;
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
