//! Activity entries. Each belongs to one history, which keeps only its own newest.

use std::collections::BTreeMap;

use sqlx::Row as _;

use crate::sql::{Statement, for_rows, keep_newest};
use crate::{Error, Lock, Store, UnixMicros};

#[derive(Clone, Debug)]
pub struct ActivityRow {
    /// Its time, made unique.
    pub number: UnixMicros,
    /// An earlier entry that this one is folded over.
    pub replaces: Option<UnixMicros>,
    pub history: i64,
    /// How many entries that history keeps.
    pub keep: u64,
    pub project: String,
    pub agent: String,
    pub status: &'static str,
    pub entry: String,
}

#[derive(Clone, Debug, Default)]
pub struct ActivityQuery<'a> {
    pub project: &'a str,
    /// Empty means all of the project's.
    pub histories: Vec<i64>,
    pub agent: Option<&'a str>,
    pub status: Option<&'a str>,
    pub before: Option<UnixMicros>,
    pub limit: u64,
}

impl Store {
    pub async fn add_activity(&self, entries: &[ActivityRow]) -> Result<(), Error> {
        let (mut rows, mut replaced, mut touched) =
            (Vec::new(), Vec::new(), BTreeMap::<u64, Vec<i64>>::new());
        for ActivityRow { number, replaces, history, keep, project, agent, status, entry } in entries {
            rows.push([
                (*number).into(),
                (*history).into(),
                project.into(),
                agent.into(),
                (*status).into(),
                entry.into(),
            ]);
            replaced.extend(replaces.map(|number| [(*history).into(), number.into()]));
            touched.entry(*keep).or_default().push(*history);
        }
        let mut transaction = self.begin_alone(Lock::Activity).await?;
        let delete = "DELETE FROM activity WHERE (history, number) IN (SELECT * FROM ({rows}) AS given)";
        for_rows(&mut transaction, delete, &replaced).await?;
        for_rows(&mut transaction, "INSERT INTO activity {rows} ON CONFLICT DO NOTHING", &rows).await?;
        for (keep, histories) in touched {
            keep_newest(&mut transaction, ("activity", "history"), histories, keep).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Each entry's number and text, newest first.
    pub async fn activity(&self, query: &ActivityQuery<'_>) -> Result<Vec<(UnixMicros, String)>, Error> {
        let histories: Vec<_> = query.histories.iter().map(|&history| [history.into()]).collect();
        // With histories named, the concatenation keeps the planner off the project's indexes.
        let mut text =
            String::from("SELECT number, entry FROM activity WHERE number < $1 AND $3 IN ('', agent) AND ");
        text += match (histories.is_empty(), query.status) {
            (false, _) => "history IN ({rows}) AND project || '' = $2 AND $4 IN ('', status)",
            (true, None | Some("OK")) => "project = $2 AND $4 IN ('', status)",
            (true, Some(_)) => "project = $2 AND status = $4 AND status <> 'OK'",
        };
        let statement = Statement::new(text + " ORDER BY number DESC LIMIT $5")
            .with(query.before.unwrap_or(i64::MAX))
            .with(query.project)
            .with(query.agent.unwrap_or_default())
            .with(query.status.unwrap_or_default())
            .with(query.limit);
        statement.with_rows(&histories).map(&self.readers, |row| Ok((row.try_get(0)?, row.try_get(1)?))).await
    }

    pub async fn delete_activity_before(&self, time: UnixMicros) -> Result<(), Error> {
        Statement::new("DELETE FROM activity WHERE number < $1").with(time).run(&self.writer).await
    }
}
