//! Each node's shares of the limits of each subject.

use sqlx::Row as _;
use sqlx::any::AnyRow;

use super::nodes::read_id;
use crate::sql::{Statement, Transaction, chunks, for_rows};
use crate::{Error, Lock, NodeId, Store, UnixMicros};

#[derive(Clone, Debug)]
pub struct Lease {
    pub subject: String,
    pub holdings: String,
    /// How long after its node's end it can still count, in microseconds.
    pub lasts: i64,
}

/// All leases, which nobody else can change until this is closed or dropped.
pub struct LeaseBook(Transaction);

impl Store {
    pub async fn open_leases(&self) -> Result<LeaseBook, Error> {
        self.begin_alone(Lock::Leases).await.map(LeaseBook)
    }

    /// The holdings in some of the leases that `node` wrote before `time`, and that last at least so long.
    pub async fn old_leases(
        &self,
        node: NodeId,
        time: UnixMicros,
        lasts: i64,
        count: u64,
    ) -> Result<Vec<String>, Error> {
        let statement = Statement::new(
            "SELECT holdings FROM leases WHERE node = $1 AND written < $2 AND lasts >= $3 LIMIT $4",
        );
        let statement = statement.with(i64::from(node.get())).with(time).with(lasts).with(count);
        statement.map(&self.readers, |row| Ok(row.try_get(0)?)).await
    }
}

impl LeaseBook {
    /// Every node's leases on `subjects`, each with its node and when that ended.
    pub async fn read(
        &mut self,
        subjects: &[String],
    ) -> Result<Vec<(Lease, NodeId, Option<UnixMicros>)>, Error> {
        let text = "SELECT subject, holdings, lasts, node, ended FROM leases JOIN nodes ON nodes.id = node
            WHERE subject IN ({rows})";
        let read = |row: &AnyRow| {
            let lease = Lease { subject: row.try_get(0)?, holdings: row.try_get(1)?, lasts: row.try_get(2)? };
            Ok((lease, read_id(row, 3)?, row.try_get(4)?))
        };
        let (rows, mut found): (Vec<_>, _) = (subjects.iter().map(|it| [it.into()]).collect(), Vec::new());
        for chunk in chunks(&rows) {
            found.extend(Statement::new(text).with_rows(chunk).map(&mut *self.0, read).await?);
        }
        Ok(found)
    }

    /// Stores the leases of `node`. One whose holdings are empty is deleted.
    pub async fn close(mut self, node: NodeId, leases: &[Lease], now: UnixMicros) -> Result<(), Error> {
        let (node, mut rows, mut empty) = (i64::from(node.get()), Vec::new(), Vec::new());
        for Lease { subject, holdings, lasts } in leases {
            if holdings.is_empty() {
                empty.push([subject.into(), node.into()]);
            } else {
                rows.push([subject.into(), node.into(), now.into(), (*lasts).into(), holdings.into()]);
            }
        }
        let upsert = "INSERT INTO leases {rows} ON CONFLICT (subject, node) DO UPDATE
            SET written = excluded.written, lasts = excluded.lasts, holdings = excluded.holdings";
        let delete = "DELETE FROM leases WHERE (subject, node) IN (SELECT * FROM ({rows}) AS given)";
        for_rows(&mut self.0, upsert, &rows).await?;
        for_rows(&mut self.0, delete, &empty).await?;
        Ok(self.0.commit().await?)
    }
}
