//! Statements with their parameters, and statements over many rows at once.

use std::fmt::Write as _;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe, Executor, Row as _};

use crate::Error;

pub(crate) type Transaction = sqlx::Transaction<'static, Any>;

/// Each round trip to the database costs more than a row does.
const ROWS_PER_STATEMENT: usize = 64;

#[derive(Clone)]
pub(crate) enum Parameter {
    Integer(i64),
    Text(String),
    Binary(Bytes),
}

impl From<i64> for Parameter {
    fn from(value: i64) -> Self {
        Self::Integer(value)
    }
}

impl From<u64> for Parameter {
    fn from(value: u64) -> Self {
        Self::Integer(value.try_into().unwrap_or(i64::MAX))
    }
}

impl From<bool> for Parameter {
    fn from(value: bool) -> Self {
        Self::Integer(value.into())
    }
}

impl From<&str> for Parameter {
    /// PostgreSQL takes no NUL in text. Nothing that is stored has one, so a search finds nothing.
    fn from(value: &str) -> Self {
        Self::Text(value.replace('\0', "\u{fffd}"))
    }
}

impl From<&String> for Parameter {
    fn from(value: &String) -> Self {
        value.as_str().into()
    }
}

impl From<&Bytes> for Parameter {
    fn from(value: &Bytes) -> Self {
        Self::Binary(value.clone())
    }
}

pub(crate) fn json(value: &impl Serialize) -> Result<Parameter, Error> {
    Ok(Parameter::Text(serde_json::to_string(value)?))
}

pub(crate) fn from_json<T: DeserializeOwned>(row: &AnyRow, column: usize) -> Result<T, Error> {
    Ok(serde_json::from_str(row.try_get(column)?)?)
}

pub(crate) fn unsigned(row: &AnyRow, column: usize) -> Result<u64, Error> {
    Ok(row.try_get::<i64, _>(column)?.max(0) as u64)
}

/// The text is always the crate's own; whatever came from outside is a parameter.
pub(crate) struct Statement {
    text: String,
    parameters: Vec<Parameter>,
}

impl Statement {
    pub(crate) fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), parameters: Vec::new() }
    }

    pub(crate) fn vacuum_into(path: &std::path::Path) -> Self {
        Self::new("VACUUM INTO $1").with(path.to_string_lossy().as_ref())
    }

    pub(crate) fn with(mut self, parameter: impl Into<Parameter>) -> Self {
        self.parameters.push(parameter.into());
        self
    }

    /// Puts `VALUES (…), (…)` in the place of `{rows}`. The columns are `column1`, `column2` and so on.
    pub(crate) fn with_rows<const N: usize>(self, rows: &[[Parameter; N]]) -> Self {
        self.with_values(rows, true)
    }

    fn with_values<const N: usize>(mut self, rows: &[[Parameter; N]], is_numbered: bool) -> Self {
        let mut values = String::from("VALUES ");
        for (index, row) in rows.iter().enumerate() {
            values += if index == 0 { "(" } else { ", (" };
            for (column, parameter) in row.iter().enumerate() {
                self.parameters.push(parameter.clone());
                values += if column == 0 { "" } else { ", " };
                let _ = if is_numbered {
                    write!(values, "${}", self.parameters.len())
                } else {
                    write!(values, "?")
                };
            }
            values += ")";
        }
        self.text = self.text.replace("{rows}", &values);
        self
    }

    pub(crate) fn query(self) -> Query<'static, Any, AnyArguments> {
        self.parameters.into_iter().fold(sqlx::query(AssertSqlSafe(self.text)), |query, parameter| {
            match parameter {
                Parameter::Integer(value) => query.bind(value),
                Parameter::Text(value) => query.bind(value),
                Parameter::Binary(value) => query.bind(Vec::from(value)),
            }
        })
    }

    pub(crate) async fn run(self, executor: impl Executor<'_, Database = Any>) -> Result<(), Error> {
        Ok(self.query().execute(executor).await.map(drop)?)
    }

    pub(crate) async fn rows(
        self,
        executor: impl Executor<'_, Database = Any>,
    ) -> Result<Vec<AnyRow>, Error> {
        Ok(self.query().fetch_all(executor).await?)
    }

    pub(crate) async fn map<T>(
        self,
        executor: impl Executor<'_, Database = Any>,
        read: impl Fn(&AnyRow) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        self.rows(executor).await?.iter().map(read).collect()
    }
}

/// Splits `rows` into chunks whose sizes are powers of two, so that few statements are prepared.
pub(crate) fn chunks<T>(mut rows: &[T]) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || rows.split_off(..1 << rows.len().min(ROWS_PER_STATEMENT).checked_ilog2()?))
}

/// Runs `text`, which holds `{rows}`, until it has been given every row.
pub(crate) async fn for_rows<const N: usize>(
    transaction: &mut Transaction,
    text: &str,
    rows: &[[Parameter; N]],
) -> Result<(), Error> {
    // SQLite finds each numbered parameter by a search through all of them.
    let is_numbered = transaction.backend_name() != "SQLite";
    for chunk in chunks(rows) {
        Statement::new(text).with_values(chunk, is_numbered).run(&mut **transaction).await?;
    }
    Ok(())
}

/// For each of `owners`, deletes all but the `keep` rows of `table` with the highest `number`.
pub(crate) async fn keep_newest(
    transaction: &mut Transaction,
    (table, owner): (&str, &str),
    mut owners: Vec<i64>,
    keep: u64,
) -> Result<(), Error> {
    owners.sort_unstable();
    owners.dedup();
    let text = format!(
        "DELETE FROM {table} WHERE ({owner}, number) IN (
            SELECT old.{owner}, old.number FROM ({{rows}}) AS given CROSS JOIN {table} AS old
            WHERE old.{owner} = given.column1 AND old.number <= (
                SELECT number FROM {table} WHERE {owner} = given.column1
                ORDER BY number DESC LIMIT 1 OFFSET {keep}))"
    );
    for_rows(transaction, &text, &owners.into_iter().map(|owner| [owner.into()]).collect::<Vec<_>>()).await
}
