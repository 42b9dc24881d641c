//! A device's config versions and states.

use bytes::Bytes;
use weirgate_quota::{Operation, Quota};
use weirgate_registry::{Detail, UnixMicros, Version};

use super::check_field;
use crate::session::Mail;
use crate::states::STATES_KEPT;
use crate::{Caller, Gateway, Permission, Refusal};

impl Gateway {
    /// Makes the next version. Unless `expected` is zero, it must be the current one.
    pub async fn modify_config(
        &self,
        caller: &Caller,
        name: &str,
        expected: u64,
        data: Bytes,
    ) -> Result<Version, Refusal> {
        let modify = async {
            let device = self.device_for(caller, Permission::UpdateConfig, name).await?;
            let project = &device.registry.project;
            check_field(project, Quota::ConfigBytes, "binaryData", data.len())?;
            let current = self.store.configs(device.num_id, 1).await?.pop().map_or(0, |config| config.number);
            if expected != 0 && expected != current {
                return Err(Refusal::Precondition(format!(
                    "versionToUpdate is {expected}, but the current version is {current}."
                )));
            }
            let number = self.next_config_version(&device.name, current).await?;
            self.charge(Operation::UpdateConfig, project, None, Some(&device)).await?;
            let config = Version { number, time: self.clock.now().unix, data };
            self.store
                .add_config(device.num_id, &config, project.limit(Quota::ConfigVersionsPerDevice).max(1))
                .await?;
            for link in &device.state.lock().links {
                link.mailbox.post(Mail::Config { device: device.num_id, config: config.clone() });
            }
            Ok(config)
        };
        self.write(caller, "ModifyCloudToDeviceConfig", name, modify).await
    }

    /// Newest first, each with the time that the device acknowledged it. Zero asks for all.
    pub async fn configs(
        &self,
        caller: &Caller,
        name: &str,
        count: u64,
    ) -> Result<Vec<(Version, Option<UnixMicros>)>, Refusal> {
        let device = self.device(caller, name, Detail { status: true, ..Detail::default() }).await?.device;
        let configs = self.store.configs(device.num_id, if count == 0 { u64::MAX } else { count }).await?;
        let with_ack = |config: Version| {
            let acknowledged = device.status.config_ack_time(config.number);
            (config, acknowledged)
        };
        Ok(configs.into_iter().map(with_ack).collect())
    }

    /// Newest first. Zero asks for all.
    pub async fn states(&self, caller: &Caller, name: &str, count: u64) -> Result<Vec<Version>, Refusal> {
        let device = self.device(caller, name, Detail::default()).await?.device;
        self.copy_states().await?;
        Ok(self.store.states(device.num_id, if count == 0 { STATES_KEPT } else { count }).await?)
    }
}
