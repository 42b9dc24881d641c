use sqlx::Row as _;

use crate::sql::{Statement, from_json, json, unsigned};
use crate::{Error, Registry, RegistrySettings, Store};

impl Store {
    /// Every registry, or `only` the one with that number, and how many devices it has.
    pub async fn registries(&self, only: Option<u64>) -> Result<Vec<(Registry, u64)>, Error> {
        let text = "SELECT number, project, location, id, settings, devices FROM registries
            WHERE number BETWEEN $1 AND $2";
        let statement = Statement::new(text).with(only.unwrap_or(0)).with(only.unwrap_or(u64::MAX));
        let read = |row: &sqlx::any::AnyRow| {
            let (project, location, id) = (row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
            let registry =
                Registry { number: unsigned(row, 0)?, project, location, id, settings: from_json(row, 4)? };
            Ok((registry, unsigned(row, 5)?))
        };
        statement.map(&self.readers, read).await
    }

    pub async fn add_registry(&self, registry: &Registry) -> Result<(), Error> {
        let Registry { number, project, location, id, settings } = registry;
        let statement = Statement::new("INSERT INTO registries VALUES ($1, $2, $3, $4, $5, 0)");
        statement
            .with(*number)
            .with(project)
            .with(location)
            .with(id)
            .with(json(settings)?)
            .run(&self.writer)
            .await
    }

    pub async fn update_registry(&self, number: u64, settings: &RegistrySettings) -> Result<(), Error> {
        let statement = Statement::new("UPDATE registries SET settings = $2 WHERE number = $1");
        statement.with(number).with(json(settings)?).run(&self.writer).await
    }

    pub async fn delete_registry(&self, number: u64) -> Result<(), Error> {
        Statement::new("DELETE FROM registries WHERE number = $1").with(number).run(&self.writer).await
    }
}
