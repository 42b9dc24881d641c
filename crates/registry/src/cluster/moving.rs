//! Copying a single node's registry into a cluster's.

use futures_util::TryStreamExt as _;
use sqlx::Row as _;
use sqlx::any::AnyRow;

use crate::sql::{Parameter, Statement, Transaction, for_rows};
use crate::{Error, Store};

impl Store {
    /// Adds all of `source`, and `documents`, or nothing. It fails if any of them exists.
    pub async fn copy_from(&self, source: &Self, documents: &[(String, String)]) -> Result<(), Error> {
        let mut transaction = self.begin().await?;
        let documents: Vec<_> = documents.iter().map(|(name, text)| [name.into(), text.into()]).collect();
        for_rows(&mut transaction, "INSERT INTO documents {rows}", &documents).await?;
        source.copy_table::<2>("projects", &mut transaction).await?;
        source.copy_table::<3>("tokens", &mut transaction).await?;
        source.copy_table::<6>("registries", &mut transaction).await?;
        source.copy_table::<6>("devices", &mut transaction).await?;
        source.copy_table::<3>("statuses", &mut transaction).await?;
        source.copy_table::<3>("bindings", &mut transaction).await?;
        source.copy_table::<4>("configs", &mut transaction).await?;
        source.copy_table::<4>("states", &mut transaction).await?;
        source.copy_table::<6>("activity", &mut transaction).await?;
        source.copy_table::<9>("usage", &mut transaction).await?;
        source.copy_table::<2>("counters", &mut transaction).await?;
        source.copy_table::<2>("wall_clock", &mut transaction).await?;
        source.copy_table::<2>("deleted_devices", &mut transaction).await?;
        Ok(transaction.commit().await?)
    }

    async fn copy_table<const COLUMNS: usize>(
        &self,
        table: &str,
        into: &mut Transaction,
    ) -> Result<(), Error> {
        let mut pages =
            Statement::new(format!("SELECT * FROM {table}")).query().fetch(&self.readers).try_chunks(256);
        while let Some(page) = pages.try_next().await.map_err(|error| error.1)? {
            let rows: Vec<[Parameter; COLUMNS]> = page.iter().map(read_row).collect::<Result<_, _>>()?;
            for_rows(into, &format!("INSERT INTO {table} {{rows}}"), &rows).await?;
        }
        Ok(())
    }
}

fn read_row<const COLUMNS: usize>(row: &AnyRow) -> Result<[Parameter; COLUMNS], Error> {
    let mut values = std::array::from_fn(|_| Parameter::Integer(0));
    for (column, value) in values.iter_mut().enumerate() {
        *value = (row.try_get(column).map(Parameter::Integer))
            .or_else(|_| row.try_get(column).map(Parameter::Text))
            .or_else(|_| row.try_get(column).map(|bytes: Vec<u8>| Parameter::Binary(bytes.into())))?;
    }
    Ok(values)
}
