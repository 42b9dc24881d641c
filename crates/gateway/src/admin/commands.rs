//! Commands, which are never stored: one is delivered while its caller waits, or not at all.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;
use weirgate_quota::{Instant, Operation, Quota};

use super::no_such_device;
use crate::device::LiveDevice;
use crate::session::{Command, Mail};
use crate::{Caller, DeviceName, Gateway, Permission, Refusal, names};

const MAX_COMMAND_BYTES: usize = 256 * 1024;
/// How often to look for a device that left with a command unacknowledged.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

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
            check_listening(&device)?;
            self.charge(Operation::SendCommand, &registry.project, Some(&registry), None)?;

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
            let memory = self
                .budget
                .try_reserve(data.len() + 512)
                .ok_or(Refusal::Unavailable("the gateway's queues are full"))?;
            let (outcome, answer) = oneshot::channel();
            let command = Command {
                device: device.num_id,
                subfolder: subfolder.to_owned(),
                data: data.clone(),
                retry_until,
                outcome,
                _memory: memory,
            };
            let mailbox = device
                .state
                .lock()
                .links
                .iter()
                .rfind(|link| link.takes_commands)
                .map(|link| link.mailbox.clone());
            match mailbox {
                Some(mailbox) => mailbox.post(Mail::Command(Box::new(command))),
                None => drop(command),
            }
            if let Ok(outcome) = answer.await {
                return outcome;
            }
            let again = self.clock.now().instant + LOOK_AGAIN;
            self.clock.sleep_until(if again < retry_until { again } else { Instant::NEVER }).await;
        }
    }
}

/// Google's sample tests match on both phrases.
fn check_listening(device: &LiveDevice) -> Result<(), Refusal> {
    let (state, id) = (device.state.lock(), device.id());
    if state.links.iter().any(|link| link.takes_commands) {
        return Ok(());
    }
    let how = if state.links.is_empty() { "is not connected, so it" } else { "is connected, but" };
    Err(Refusal::Precondition(format!(
        "Device {id} {how} is not subscribed to the commands topic, /devices/{id}/commands/#."
    )))
}
