//! The latest configs and states of each device.

use std::collections::HashMap;

use sqlx::Row as _;
use sqlx::any::AnyRow;

use crate::sql::{Parameter, Statement, chunks, for_rows, keep_newest, unsigned};
use crate::{Counter, Error, Store, Version};

impl Version {
    pub(crate) fn row(&self, device: u64) -> [Parameter; 4] {
        [device.into(), self.number.into(), self.time.into(), (&self.data).into()]
    }
}

pub(crate) fn read_version(row: &AnyRow, column: usize) -> Result<Option<Version>, Error> {
    let Some(number) = row.try_get::<Option<i64>, _>(column)? else { return Ok(None) };
    let data: Vec<u8> = row.try_get(column + 2)?;
    Ok(Some(Version { number: number as u64, time: row.try_get(column + 1)?, data: data.into() }))
}

impl Store {
    /// Newest first.
    pub async fn configs(&self, device: u64, count: u64) -> Result<Vec<Version>, Error> {
        self.versions("configs", device, count).await
    }

    /// Newest first.
    pub async fn states(&self, device: u64, count: u64) -> Result<Vec<Version>, Error> {
        self.versions("states", device, count).await
    }

    pub async fn add_config(&self, device: u64, config: &Version, keep: u64) -> Result<(), Error> {
        self.add_versions("configs", &[(device, config.clone())], keep).await
    }

    /// The last config version that a deleted device had under each of those `names` that has one.
    pub async fn config_versions_of_deleted(&self, names: &[String]) -> Result<HashMap<String, u64>, Error> {
        let rows: Vec<_> = names.iter().map(|name| [name.into()]).collect();
        let mut found = HashMap::new();
        for chunk in chunks(&rows) {
            let statement =
                Statement::new("SELECT name, config_version FROM deleted_devices WHERE name IN ({rows})");
            let read = |row: &AnyRow| Ok((row.try_get(0)?, unsigned(row, 1)?));
            found.extend(statement.with_rows(chunk).map(&self.readers, read).await?);
        }
        Ok(found)
    }

    /// The highest config version below `limit` of any device, deleted or not.
    pub async fn highest_config_version(&self, limit: u64) -> Result<u64, Error> {
        let text = "SELECT COALESCE(MAX(number), 0) FROM
            (SELECT number FROM configs UNION ALL SELECT config_version FROM deleted_devices) AS versions
            WHERE number < $1";
        let statement = Statement::new(text).with(limit);
        Ok(statement.map(&self.readers, |row| unsigned(row, 0)).await?.pop().unwrap_or_default())
    }

    /// Skips the states that are stored already, and those of devices deleted since.
    pub async fn add_states(&self, states: &[(u64, Version)], keep: u64) -> Result<(), Error> {
        self.add_versions("states", states, keep).await
    }

    async fn versions(&self, table: &str, device: u64, count: u64) -> Result<Vec<Version>, Error> {
        let text =
            format!("SELECT number, time, data FROM {table} WHERE device = $1 ORDER BY number DESC LIMIT $2");
        let versions =
            Statement::new(text).with(device).with(count).map(&self.readers, |row| read_version(row, 0));
        Ok(versions.await?.into_iter().flatten().collect())
    }

    async fn add_versions(&self, table: &str, versions: &[(u64, Version)], keep: u64) -> Result<(), Error> {
        let text = format!(
            "INSERT INTO {table} SELECT given.* FROM ({{rows}}) AS given
             WHERE EXISTS (SELECT 1 FROM devices WHERE num_id = given.column1) ON CONFLICT DO NOTHING"
        );
        let rows: Vec<_> = versions.iter().map(|(device, version)| version.row(*device)).collect();
        let mut transaction = self.begin().await?;
        for_rows(&mut transaction, &text, &rows).await?;
        let devices = versions.iter().map(|(device, _)| *device as i64).collect();
        if !self.is_shared {
            Statement::new("UPDATE revision SET number = number + 1").run(&mut *transaction).await?;
            if table == "states" {
                let last = versions.iter().map(|(_, state)| state.number).max().unwrap_or(0);
                Counter::LastState.raise(last).run(&mut *transaction).await?;
            }
        }
        keep_newest(&mut transaction, (table, "device"), devices, keep).await?;
        Ok(transaction.commit().await?)
    }
}
