//! The list of what has changed, by which each node keeps its memory true. Triggers write it.

use std::collections::BTreeSet;

use sqlx::Row as _;

use crate::sql::{Statement, unsigned};
use crate::{Error, Store};

/// A node that is further behind reads everything again.
const KEPT: u64 = 100_000;
const PAGE: usize = 1_000;

/// What to read again. Later kinds may depend on earlier ones.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Everything,
    Documents,
    Tokens,
    Project(String),
    Registry(u64),
    Device(u64),
    Config(u64),
}

impl Store {
    pub async fn last_change(&self) -> Result<u64, Error> {
        let statement = Statement::new("SELECT COALESCE(MAX(number), 0) FROM changes");
        Ok(statement.map(&self.writer, |row| unsigned(row, 0)).await?.pop().unwrap_or_default())
    }

    /// Some of what came after the change with the number `seen`, and the number of the last of it.
    pub async fn changes_after(&self, seen: u64) -> Result<(BTreeSet<Change>, u64), Error> {
        let text = "SELECT number, kind, name, (SELECT MAX(number) FROM changes) FROM changes
            WHERE number > $1 ORDER BY number LIMIT $2";
        let rows = Statement::new(text).with(seen).with(PAGE as u64).rows(&self.writer).await?;
        let Some(row) = rows.last() else { return Ok((BTreeSet::new(), seen)) };
        let (last, newest) = (unsigned(row, 0)?, unsigned(row, 3)?);
        if newest - seen >= KEPT {
            return Ok(([Change::Everything].into(), newest));
        }
        // A registry is read as it is now, and may name a topic from a later page.
        let mut changes = BTreeSet::from_iter((last < newest).then_some(Change::Documents));
        for row in rows {
            let (kind, name): (&str, String) = (row.try_get(1)?, row.try_get(2)?);
            changes.insert(match (kind, name.parse()) {
                ("documents", _) => Change::Documents,
                ("tokens", _) => Change::Tokens,
                ("project", _) => Change::Project(name),
                ("registry", Ok(number)) => Change::Registry(number),
                ("device", Ok(num_id)) => Change::Device(num_id),
                ("config", Ok(num_id)) => Change::Config(num_id),
                _ => Change::Everything,
            });
        }
        Ok((changes, last))
    }

    pub async fn delete_old_changes(&self) -> Result<(), Error> {
        let text = "DELETE FROM changes WHERE number < (SELECT MAX(number) FROM changes) - $1";
        Statement::new(text).with(KEPT).run(&self.writer).await
    }
}
