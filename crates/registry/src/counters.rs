//! Single numbers that outlast a restart.

use crate::sql::{Statement, unsigned};
use crate::{Error, Store};

#[derive(Clone, Copy, Debug)]
pub enum Counter {
    /// How long gateways have run on this database, in microseconds.
    RunningTime,
    /// No session has a higher number, but for those of the last few seconds.
    LastSession,
    /// No new config version is lower. Only a restore sets it.
    LeastConfigVersion,
    /// No state on a single node has a higher number.
    LastState,
    /// What is added to a state's number in the state log to give its number here.
    StateOffset,
    /// When the SQLite file was created. A copy has another time.
    FileCreated,
    /// Part of the hash of the owner's token.
    OwnerToken,
}

impl Counter {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::RunningTime => "running_time",
            Self::LastSession => "last_session",
            Self::LeastConfigVersion => "least_config_version",
            Self::LastState => "last_state",
            Self::StateOffset => "state_offset",
            Self::FileCreated => "file_created",
            Self::OwnerToken => "owner_token",
        }
    }

    pub(crate) fn raise(self, value: u64) -> Statement {
        let text = "INSERT INTO counters VALUES ($1, $2) ON CONFLICT (name) DO UPDATE
            SET value = $2 WHERE counters.value < $2";
        Statement::new(text).with(self.name()).with(value)
    }
}

impl Store {
    /// `None` if it has never been set.
    pub async fn counter(&self, counter: Counter) -> Result<Option<u64>, Error> {
        let statement = Statement::new("SELECT value FROM counters WHERE name = $1").with(counter.name());
        Ok(statement.map(&self.readers, |row| unsigned(row, 0)).await?.pop())
    }

    pub async fn set_counter(&self, counter: Counter, value: u64) -> Result<(), Error> {
        let text = "INSERT INTO counters VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2";
        Statement::new(text).with(counter.name()).with(value).run(&self.writer).await
    }

    /// Leaves it as it is if it is higher already.
    pub async fn raise_counter(&self, counter: Counter, value: u64) -> Result<(), Error> {
        counter.raise(value).run(&self.writer).await
    }

    /// Rises with every change that an operator makes and every batch of states, in the same transaction.
    /// `None` in a cluster.
    pub async fn revision(&self) -> Result<Option<u64>, Error> {
        if self.is_shared {
            return Ok(None);
        }
        let statement = Statement::new("SELECT number FROM revision");
        Ok(statement.map(&self.readers, |row| unsigned(row, 0)).await?.pop())
    }
}
