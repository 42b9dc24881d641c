//! Commands, which are never stored: one is delivered while its caller waits, or not at all.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;
use weirgate_quota::{Instant, Operation, Quota};

use super::no_such_device;
use crate::device::LiveDevice;
use crate::session::{Command, Link, Mail};
use crate::{Caller, DeviceName, Gateway, Permission, Refusal, names};

const MAX_COMMAND_BYTES: usize = 256 * 1024;
/// How often to look for a device that left with a command unacknowledged.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(crate) enum Listening {
    Offline,
    Connected,
    Subscribed,
}

impl LiveDevice {
    /// At this node.
    pub(crate) fn listening(&self) -> Listening {
        let of = |link: &Link| if link.takes_commands { Listening::Subscribed } else { Listening::Connected };
        self.state.lock().links.iter().map(of).max().unwrap_or(Listening::Offline)
    }
}

impl Gateway {
    /// Returns once the device has acknowledged it or, at QoS 0, once it is sent. Giving up on the
    /// call stops the resending.
    pub async fn send_command(
        &self,
        caller: &Caller,
        name: &str,
        subfolder: &str,
        data: Bytes,
    ) -> Result<(), Refusal> {
        let send = async {
            let parsed = DeviceName::of_field("name", name)?;
            let registry = self.registry_for(caller, Permission::SendCommand, "name", parsed.registry)?;
            names::check_subfolder("subfolder", subfolder)?;
            if data.len() > MAX_COMMAND_BYTES {
                return Err(Refusal::invalid(
                    "binaryData",
                    format_args!("must have at most {MAX_COMMAND_BYTES} bytes, not {}", data.len()),
                ));
            }
            let device =
                self.find_device(parsed).await?.ok_or_else(|| no_such_device(&registry, parsed.device))?;
            self.check_listening(&device).await?;
            self.charge(Operation::SendCommand, &registry.project, Some(&registry), None).await?;

            let [timeout, retry_time] =
                [Quota::CommandTimeout, Quota::CommandRetryTime].map(|quota| registry.project.limit(quota));
            let after = |seconds| self.clock.now().instant + Duration::from_secs(seconds);
            tokio::select! {
                biased;
                outcome = self.deliver_command(&device, subfolder, data, after(retry_time)) => outcome,
                () = self.clock.sleep_until(after(timeout)) => Err(Refusal::CommandTimeout(timeout)),
            }
        };
        self.audit(caller, "SendCommandToDevice", name, send.await)
    }

    /// Hands the command to the device's session, and to its next one if that leaves too early.
    async fn deliver_command(
        &self,
        device: &LiveDevice,
        subfolder: &str,
        data: Bytes,
        retry_until: Instant,
    ) -> Result<(), Refusal> {
        loop {
            if let Some(outcome) = self.offer_command(device, subfolder, data.clone(), retry_until).await {
                return outcome;
            }
            if let Some(outcome) = self.relay_command(device.num_id, subfolder, &data, retry_until).await {
                return outcome;
            }
            let again = self.clock.now().instant + LOOK_AGAIN;
            self.clock.sleep_until(if again < retry_until { again } else { Instant::NEVER }).await;
        }
    }
    /// `None` if the device has no session here that takes commands, or leaves before it answers.
    pub(crate) async fn offer_command(
        &self,
        device: &LiveDevice,
        subfolder: &str,
        data: Bytes,
        retry_until: Instant,
    ) -> Option<Result<(), Refusal>> {
        let mailbox = device.state.lock().links.iter().rfind(|link| link.takes_commands)?.mailbox.clone();
        let Some(_memory) = self.budget.try_reserve(data.len() + 512) else {
            return Some(Err(Refusal::Unavailable("the gateway's queues are full")));
        };
        let ((outcome, answer), subfolder) = (oneshot::channel(), subfolder.to_owned());
        let command = Command { device: device.num_id, subfolder, data, retry_until, outcome, _memory };
        mailbox.post(Mail::Command(Box::new(command)));
        // A session that has just ended leaves the command in its mailbox, which must go with it.
        drop(mailbox);
        answer.await.ok()
    }

    /// Google's sample tests match on both phrases.
    async fn check_listening(&self, device: &LiveDevice) -> Result<(), Refusal> {
        let (mut listening, id) = (device.listening(), device.id());
        if listening != Listening::Subscribed {
            listening =
                self.listening_elsewhere(device.num_id).await.map_or(listening, |(_, it)| it.max(listening));
        }
        let how = match listening {
            Listening::Subscribed => return Ok(()),
            Listening::Connected => "is connected, but",
            Listening::Offline => "is not connected, so it",
        };
        Err(Refusal::Precondition(format!(
            "Device {id} {how} is not subscribed to the commands topic, /devices/{id}/commands/#."
        )))
    }
}
