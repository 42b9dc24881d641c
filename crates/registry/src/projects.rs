//! Projects and their operator tokens.

use sqlx::Row as _;

use crate::sql::{Statement, from_json, json};
use crate::{Error, ProjectSettings, Store, Token};

impl Store {
    /// Every project, or `only` that one.
    pub async fn projects(&self, only: Option<&str>) -> Result<Vec<(String, ProjectSettings)>, Error> {
        let statement = match only {
            Some(id) => Statement::new("SELECT id, settings FROM projects WHERE id = $1").with(id),
            None => Statement::new("SELECT id, settings FROM projects"),
        };
        statement.map(&self.readers, |row| Ok((row.try_get(0)?, from_json(row, 1)?))).await
    }

    pub async fn put_project(&self, id: &str, settings: &ProjectSettings) -> Result<(), Error> {
        let text = "INSERT INTO projects VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET settings = $2";
        Statement::new(text).with(id).with(json(settings)?).run(&self.writer).await
    }

    pub async fn tokens(&self) -> Result<Vec<Token>, Error> {
        Statement::new("SELECT token FROM tokens").map(&self.readers, |row| from_json(row, 0)).await
    }

    pub async fn add_token(&self, token: &Token) -> Result<(), Error> {
        let statement = Statement::new("INSERT INTO tokens VALUES ($1, $2, $3)");
        statement.with(&token.project).with(&token.name).with(json(token)?).run(&self.writer).await
    }

    pub async fn delete_token(&self, project: &str, name: &str) -> Result<(), Error> {
        let statement = Statement::new("DELETE FROM tokens WHERE project = $1 AND name = $2");
        statement.with(project).with(name).run(&self.writer).await
    }
}
