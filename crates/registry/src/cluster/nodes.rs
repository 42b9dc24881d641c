//! The nodes that may spend leases. One that has ended never comes back under the same id.

use std::num::NonZeroU32;

use sqlx::Row as _;
use sqlx::any::AnyRow;

use crate::sql::Statement;
use crate::{Error, Store, UnixMicros};

pub type NodeId = NonZeroU32;

/// Longer than any window, so that nothing is left of what the node spent.
const REMEMBERED: UnixMicros = 25 * 3_600 * 1_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Node {
    pub id: NodeId,
    /// Rises for as long as it reaches the database.
    pub beats: i64,
    pub ended: Option<UnixMicros>,
}

pub(super) fn read_id(row: &AnyRow, column: usize) -> Result<NodeId, Error> {
    let id = u32::try_from(row.try_get::<i64, _>(column)?).and_then(NodeId::try_from);
    Ok(id.map_err(|error| sqlx::Error::Decode(error.into()))?)
}

impl Store {
    pub async fn add_node(&self) -> Result<NodeId, Error> {
        let statement = Statement::new("INSERT INTO nodes (beats) VALUES (0) RETURNING id");
        read_id(&statement.query().fetch_one(&self.writer).await?, 0)
    }

    /// Notes that `node` is alive, unless it has ended, and gives every node.
    pub async fn beat(&self, node: NodeId) -> Result<Vec<Node>, Error> {
        let statement = Statement::new("UPDATE nodes SET beats = beats + 1 WHERE id = $1 AND ended IS NULL");
        statement.with(i64::from(node.get())).run(&self.writer).await?;
        let read =
            |row: &AnyRow| Ok(Node { id: read_id(row, 0)?, beats: row.try_get(1)?, ended: row.try_get(2)? });
        Statement::new("SELECT id, beats, ended FROM nodes").map(&self.writer, read).await
    }

    /// With `beats`, only if it has not beaten since.
    pub async fn end_node(&self, node: NodeId, beats: Option<i64>, now: UnixMicros) -> Result<(), Error> {
        let statement =
            Statement::new("UPDATE nodes SET ended = $2 WHERE id = $1 AND ended IS NULL AND beats <= $3");
        statement
            .with(i64::from(node.get()))
            .with(now)
            .with(beats.unwrap_or(i64::MAX))
            .run(&self.writer)
            .await
    }

    /// Deletes the leases, and then the nodes, that count for nothing any more.
    pub async fn delete_old_nodes(&self, now: UnixMicros) -> Result<(), Error> {
        let text = "DELETE FROM leases USING nodes WHERE nodes.id = node AND ended + lasts < $1";
        Statement::new(text).with(now).run(&self.writer).await?;
        Statement::new("DELETE FROM nodes WHERE ended < $1").with(now - REMEMBERED).run(&self.writer).await
    }
}
