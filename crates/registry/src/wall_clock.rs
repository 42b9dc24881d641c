//! What the wall clock has shown over the gateway's running time.
//!
//! Rows carry wall-clock times, and the clock can be wrong. A row that is older than everything the clock
//! has shown in the last day of running was really written before that day, whatever the clock did.

use std::time::Duration;

use sqlx::Row as _;

use crate::sql::{Statement, unsigned};
use crate::{Counter, Error, Store, UnixMicros};

/// Of running time, in microseconds. Each has one row.
const PERIOD: u64 = 15 * 60_000_000;
/// Longer than anything is kept.
const PERIODS_KEPT: u64 = 32 * 96;

impl Store {
    /// The gateway has run for this much longer, and the clock has meanwhile shown no time before `earliest`.
    pub async fn add_running_time(&self, ran: Duration, earliest: UnixMicros) -> Result<(), Error> {
        let ran = ran.as_micros() as u64;
        let mut transaction = self.begin().await?;
        let add = "INSERT INTO counters VALUES ($1, $2) ON CONFLICT (name) DO UPDATE
            SET value = counters.value + $2 RETURNING value";
        let add = Statement::new(add).with(Counter::RunningTime.name()).with(ran);
        let running = unsigned(&add.query().fetch_one(&mut *transaction).await?, 0)?;

        let note = "INSERT INTO wall_clock VALUES ($1, $2) ON CONFLICT (period) DO UPDATE
            SET earliest = $2 WHERE wall_clock.earliest > $2";
        Statement::new(note).with(running / PERIOD).with(earliest).run(&mut *transaction).await?;
        let oldest = (running / PERIOD).saturating_sub(PERIODS_KEPT);
        Statement::new("DELETE FROM wall_clock WHERE period < $1")
            .with(oldest)
            .run(&mut *transaction)
            .await?;
        Ok(transaction.commit().await?)
    }

    /// What has an earlier time than this was written more than `age` of running time ago.
    /// `None` if the gateway has not run for that long.
    pub async fn time_before(&self, age: Duration) -> Result<Option<UnixMicros>, Error> {
        let running = self.counter(Counter::RunningTime).await?.unwrap_or(0);
        let Some(since) = running.checked_sub(age.as_micros() as u64) else { return Ok(None) };
        let statement =
            Statement::new("SELECT MIN(earliest) FROM wall_clock WHERE period >= $1").with(since / PERIOD);
        Ok(statement.map(&self.readers, |row| Ok(row.try_get(0)?)).await?.pop().flatten())
    }
}
