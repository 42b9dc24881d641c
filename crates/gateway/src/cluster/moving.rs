//! Moving a single node's data into a cluster.

use std::collections::HashMap;

use weirgate_quota::{Holding, LimitId, Subject};
use weirgate_topics::Engines;

use super::leases::Holdings;
use super::subjects::Key;
use crate::{Gateway, Refusal};

impl Gateway {
    /// Copies all that this gateway holds, and closes it. The copy counts, together with `documents`,
    /// only if none of those exists. The gateway must not be serving.
    pub async fn move_to(
        &self,
        engines: &Engines,
        mut documents: Vec<(String, String)>,
    ) -> Result<(), Refusal> {
        self.copy_states().await?;
        self.topics.close().await?;
        documents
            .extend(self.topics.copy_to(engines, self.options.retention).await.map_err(Refusal::at_start)?);
        self.move_long_usage(engines).await?;
        engines.store.copy_from(&self.store, &documents).await.map_err(Refusal::at_start)?;
        self.store.close().await;
        Ok(self.topics.close_files().await?)
    }

    /// As the leases of a node that has ended.
    async fn move_long_usage(&self, Engines { store, .. }: &Engines) -> Result<(), Refusal> {
        let (now, mut subjects) = (self.clock.now(), HashMap::<Key, Vec<(LimitId, Holding)>>::new());
        for project in self.directory.projects() {
            let policy = project.policy.load();
            project.state.lock().ledger.long_usage(
                Default::default(),
                |subject: Subject<'_>, id, amounts| {
                    let Some(limit) =
                        policy.settings.limits.iter().find(|it| id == LimitId::Custom(it.number))
                    else {
                        return;
                    };
                    let length = limit.window.length().as_micros() as i64;
                    let expiries = amounts
                        .into_iter()
                        .map(|(time, amount)| (now.unix_of(time) + length, amount))
                        .collect();
                    let holding = Holding { window: Some(limit.window), expiries, ..Holding::default() };
                    subjects
                        .entry(Key::Project(project.id.clone(), subject.into_owned()))
                        .or_default()
                        .push((id, holding));
                },
            );
        }
        let leases: Vec<_> =
            subjects.into_iter().map(|(key, holdings)| Holdings(key, holdings).into_lease()).collect();
        let node = store.add_node().await?;
        store.open_leases().await?.close(node, &leases, now.unix).await?;
        Ok(store.end_node(node, None, now.unix).await?)
    }
}
