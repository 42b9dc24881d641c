//! A cluster's PostgreSQL and NATS servers.

use weirgate_testbed::{Nats, Postgres};

pub(crate) struct Engines {
    pub(crate) postgres: Postgres,
    pub(crate) nats: Vec<Nats>,
}

pub(crate) fn cluster_section(postgres: u16, nats: impl Iterator<Item = u16>) -> String {
    format!("[cluster]\npostgres = '{}'\nnats = '{}'\n", Postgres::url(postgres), Nats::url(nats))
}

impl Engines {
    pub(crate) async fn start(nats_servers: usize) -> Self {
        let (postgres, nats) = tokio::join!(Postgres::start(None), Nats::start(nats_servers, None));
        Self { postgres: postgres.unwrap(), nats: nats.unwrap() }
    }

    /// What makes a gateway a node on these.
    pub(crate) fn section(&self) -> String {
        cluster_section(self.postgres.port, self.nats.iter().map(|server| server.port))
    }
}
