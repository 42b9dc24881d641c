//! Usage over the last day, and what hour and day limits have counted.

use sqlx::Row as _;
use sqlx::any::AnyRow;

use crate::sql::{Parameter, Statement, chunks, for_rows, from_json, json, unsigned};
use crate::{Error, Store, UnixMicros};

const COLUMNS: &str = "project, kind, name, requests, bytes, tokens, denied, stale_at, periods";

/// Whose usage a row holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UsageKey {
    pub project: String,
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug)]
pub struct UsageRow {
    pub key: UsageKey,
    /// Requests, bytes, tokens and refusals, summed over `periods`.
    pub totals: [u64; 4],
    /// When the oldest period leaves the last day.
    pub stale_at: UnixMicros,
    pub periods: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Ranking {
    Requests,
    Bytes,
    Tokens,
}

/// What one subject has been admitted under one hour or day limit, and when.
#[derive(Clone, Debug)]
pub struct LongUsage {
    pub key: UsageKey,
    pub limit_number: u32,
    pub amounts: Vec<(UnixMicros, u64)>,
}

impl UsageKey {
    fn row(&self) -> [Parameter; 3] {
        [(&self.project).into(), (&self.kind).into(), (&self.name).into()]
    }

    fn read(row: &AnyRow) -> Result<Self, Error> {
        Ok(Self { project: row.try_get(0)?, kind: row.try_get(1)?, name: row.try_get(2)? })
    }
}

fn read_usage(row: &AnyRow) -> Result<UsageRow, Error> {
    let totals = [unsigned(row, 3)?, unsigned(row, 4)?, unsigned(row, 5)?, unsigned(row, 6)?];
    Ok(UsageRow { key: UsageKey::read(row)?, totals, stale_at: row.try_get(7)?, periods: row.try_get(8)? })
}

impl Store {
    /// The rows that exist among `keys`.
    pub async fn usage(&self, keys: &[UsageKey]) -> Result<Vec<UsageRow>, Error> {
        let text = format!(
            "SELECT {COLUMNS} FROM ({{rows}}) AS given
             CROSS JOIN usage WHERE project = column1 AND kind = column2 AND name = column3"
        );
        let (rows, mut found): (Vec<_>, _) = (keys.iter().map(UsageKey::row).collect(), Vec::new());
        for chunk in chunks(&rows) {
            found.extend(Statement::new(&text).with_rows(chunk).map(&self.readers, read_usage).await?);
        }
        Ok(found)
    }

    /// The heaviest rows of the key's project and kind, among the names that start with its name.
    pub async fn top_usage(&self, among: &UsageKey, by: Ranking, count: u64) -> Result<Vec<UsageRow>, Error> {
        let column = ["requests", "bytes", "tokens"][by as usize];
        let mut statement = if among.name.is_empty() {
            Statement::new(format!(
                "SELECT {COLUMNS} FROM usage WHERE project = $1 AND kind = $2 ORDER BY {column} DESC LIMIT $3"
            ))
        } else {
            Statement::new(format!(
                "SELECT {COLUMNS} FROM usage WHERE project = $1 AND kind = $2 AND name >= $4 AND name < $5
                 ORDER BY {column} + 0 DESC LIMIT $3"
            ))
        };
        statement = statement.with(&among.project).with(&among.kind).with(count);
        if !among.name.is_empty() {
            statement = statement.with(&among.name).with(&format!("{}{}", among.name, char::MAX));
        }
        statement.map(&self.readers, read_usage).await
    }

    /// Some of the rows whose totals count a period that has left the last day.
    pub async fn stale_usage(&self, now: UnixMicros, count: u64) -> Result<Vec<UsageKey>, Error> {
        let statement = Statement::new("SELECT project, kind, name FROM usage WHERE stale_at <= $1 LIMIT $2");
        statement.with(now).with(count).map(&self.readers, UsageKey::read).await
    }

    /// A row whose totals are all zero is deleted.
    pub async fn put_usage(&self, usage: &[UsageRow]) -> Result<(), Error> {
        let (mut rows, mut empty) = (Vec::new(), Vec::new());
        for UsageRow { key, totals, stale_at, periods } in usage {
            let ([project, kind, name], [requests, bytes, tokens, denied]) =
                (key.row(), totals.map(Parameter::from));
            if *totals == [0; 4] {
                empty.push([project, kind, name]);
            } else {
                rows.push([
                    project,
                    kind,
                    name,
                    requests,
                    bytes,
                    tokens,
                    denied,
                    (*stale_at).into(),
                    periods.into(),
                ]);
            }
        }
        let upsert = "INSERT INTO usage {rows} ON CONFLICT (project, kind, name) DO UPDATE SET
                      requests = excluded.requests, bytes = excluded.bytes, tokens = excluded.tokens,
                      denied = excluded.denied, stale_at = excluded.stale_at, periods = excluded.periods";
        let delete = "DELETE FROM usage WHERE (project, kind, name) IN (SELECT * FROM ({rows}) AS given)";
        let mut transaction = self.begin().await?;
        for_rows(&mut transaction, upsert, &rows).await?;
        for_rows(&mut transaction, delete, &empty).await?;
        Ok(transaction.commit().await?)
    }

    /// Deletes all but about the `keep` rows of one kind with the most requests.
    pub async fn keep_heaviest_usage(&self, project: &str, kind: &str, keep: u64) -> Result<(), Error> {
        let text = "DELETE FROM usage WHERE project = $1 AND kind = $2 AND requests <= (
                    SELECT requests FROM usage WHERE project = $1 AND kind = $2 ORDER BY requests DESC LIMIT 1 OFFSET $3)";
        Statement::new(text).with(project).with(kind).with(keep).run(&self.writer).await
    }

    pub async fn long_usage(&self) -> Result<Vec<LongUsage>, Error> {
        let read = |row: &AnyRow| {
            Ok(LongUsage {
                key: UsageKey::read(row)?,
                limit_number: unsigned(row, 3)? as u32,
                amounts: from_json(row, 4)?,
            })
        };
        Statement::new("SELECT project, kind, name, limit_number, amounts FROM long_usage")
            .map(&self.readers, read)
            .await
    }

    pub async fn put_long_usage(&self, usage: &[LongUsage], now: UnixMicros) -> Result<(), Error> {
        let mut rows = Vec::new();
        for LongUsage { key, limit_number, amounts } in usage {
            let [project, kind, name] = key.row();
            rows.push([project, kind, name, i64::from(*limit_number).into(), now.into(), json(amounts)?]);
        }
        let text = "INSERT INTO long_usage {rows} ON CONFLICT (project, kind, name, limit_number)
                    DO UPDATE SET time = excluded.time, amounts = excluded.amounts";
        let mut transaction = self.begin().await?;
        for_rows(&mut transaction, text, &rows).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn delete_long_usage_before(&self, time: UnixMicros) -> Result<(), Error> {
        Statement::new("DELETE FROM long_usage WHERE time < $1").with(time).run(&self.writer).await
    }
}
