//! Commands for a device that is connected to another node.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirgate_quota::{Instant, Quota};

use super::bus::Question;
use crate::admin::Listening;
use crate::{Gateway, Refusal};

#[derive(Serialize, Deserialize)]
pub(super) enum Relayed {
    Delivered,
    /// The device is not there any more.
    Missed,
    /// For a limit, in these words.
    Refused(String),
}

impl Gateway {
    /// The other node at which the device listens best, and how well.
    pub(crate) async fn listening_elsewhere(&self, device: u64) -> Option<(u64, Listening)> {
        let (bus, now) = (&self.cluster.as_ref()?.bus, self.clock.now().instant);
        bus.ask_all(&Question::Listening { device }, now)
            .await
            .into_iter()
            .max_by_key(|(_, listening)| *listening)
    }

    /// `None` if no other node had the device until it answered.
    pub(crate) async fn relay_command(
        &self,
        device: u64,
        subfolder: &str,
        data: &[u8],
        retry_until: Instant,
    ) -> Option<Result<(), Refusal>> {
        let (node, _) =
            self.listening_elsewhere(device).await.filter(|(_, it)| *it == Listening::Subscribed)?;
        let retry_for = retry_until.since(self.clock.now().instant);
        let question = Question::Command { device, subfolder: subfolder.to_owned(), retry_for };
        match self.ask_node(&self.cluster.as_ref()?.bus, node, &question, data).await? {
            Relayed::Delivered => Some(Ok(())),
            Relayed::Missed => None,
            Relayed::Refused(why) => Some(Err(Refusal::Exhausted(why))),
        }
    }

    pub(super) fn listening_here(&self, device: u64) -> Listening {
        self.directory.loaded_by_number(device).map_or(Listening::Offline, |device| device.listening())
    }

    pub(super) async fn take_relayed_command(
        &self,
        device: u64,
        subfolder: &str,
        data: Bytes,
        retry_for: Duration,
    ) -> Relayed {
        let Some(device) = self.directory.loaded_by_number(device) else { return Relayed::Missed };
        let timeout = Duration::from_secs(device.registry.project.limit(Quota::CommandTimeout));
        let offer = self.offer_command(&device, subfolder, data, self.clock.now().instant + retry_for);
        match tokio::time::timeout(timeout, offer).await.ok().flatten() {
            Some(Ok(())) => Relayed::Delivered,
            None | Some(Err(Refusal::Unavailable(_))) => Relayed::Missed,
            Some(Err(refusal)) => Relayed::Refused(refusal.to_string()),
        }
    }
}
