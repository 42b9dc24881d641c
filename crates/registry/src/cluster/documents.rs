//! Named texts, for what a single node keeps in files: its secrets, and its topics' settings.

use sqlx::Row as _;

use crate::sql::Statement;
use crate::{Error, Store};

impl Store {
    /// The name and text of those whose names start with `prefix`.
    pub async fn documents(&self, prefix: &str) -> Result<Vec<(String, String)>, Error> {
        let statement = Statement::new("SELECT name, text FROM documents WHERE starts_with(name, $1)");
        statement.with(prefix).map(&self.readers, |row| Ok((row.try_get(0)?, row.try_get(1)?))).await
    }

    pub async fn document(&self, name: &str) -> Result<Option<String>, Error> {
        let statement = Statement::new("SELECT text FROM documents WHERE name = $1").with(name);
        Ok(statement.map(&self.readers, |row| Ok(row.try_get(0)?)).await?.pop())
    }

    /// Gives the text that stands, which is another if the name was taken.
    pub async fn add_document(&self, name: &str, text: &str) -> Result<String, Error> {
        let statement = Statement::new("INSERT INTO documents VALUES ($1, $2) ON CONFLICT DO NOTHING");
        statement.with(name).with(text).run(&self.writer).await?;
        Ok(self.document(name).await?.unwrap_or_default())
    }

    /// With `old`, only if it still has that text. One that has been deleted stays so. Says whether it wrote.
    pub async fn update_document(&self, name: &str, old: Option<&str>, text: &str) -> Result<bool, Error> {
        let statement = Statement::new("UPDATE documents SET text = $2 WHERE name = $1 AND $3 IN ('', text)");
        let query = statement.with(name).with(text).with(old.unwrap_or_default()).query();
        Ok(query.execute(&self.writer).await?.rows_affected() > 0)
    }

    pub async fn rename_document(&self, name: &str, new_name: &str) -> Result<(), Error> {
        let statement = Statement::new("UPDATE documents SET name = $2 WHERE name = $1");
        statement.with(name).with(new_name).run(&self.writer).await
    }

    pub async fn delete_document(&self, name: &str) -> Result<(), Error> {
        Statement::new("DELETE FROM documents WHERE name = $1").with(name).run(&self.writer).await
    }
}
