//! Work that one node does at a time. With SQLite there is only one, and these cost nothing.

use crate::sql::{Statement, Transaction};
use crate::{Error, Store};

#[derive(Clone, Copy, Debug)]
pub enum Lock {
    /// An admin write, or a migration. Zero is the lock of the table `changes`.
    Changes = 1,
    Leases,
    Statuses,
    Activity,
    Usage,
    States,
    LostSessions,
}

/// Dropping it releases the lock too, a moment later.
pub struct LockGuard(Option<Transaction>);

impl Lock {
    /// How long a node that has gone silent keeps it.
    fn patience(self) -> &'static str {
        match self {
            Self::Leases => "2s",
            Self::Changes | Self::LostSessions => "30s",
            Self::Statuses | Self::Activity | Self::Usage | Self::States => "10s",
        }
    }
}

impl LockGuard {
    pub async fn release(self) {
        if let Some(transaction) = self.0 {
            // A connection that has failed holds no lock.
            let _ = transaction.rollback().await;
        }
    }
}

impl Store {
    pub async fn lock(&self, lock: Lock) -> Result<LockGuard, Error> {
        Ok(LockGuard(if self.is_shared { Some(self.begin_alone(lock).await?) } else { None }))
    }

    pub(crate) async fn begin_alone(&self, lock: Lock) -> Result<Transaction, Error> {
        let mut transaction = self.begin().await?;
        if self.is_shared {
            let text = format!(
                "SELECT set_config('idle_in_transaction_session_timeout', $1, true)
                FROM pg_advisory_xact_lock(22343, {})",
                lock as u8
            );
            Statement::new(text).with(lock.patience()).run(&mut *transaction).await?;
        }
        Ok(transaction)
    }
}
