//! Which devices may stand behind which gateways.

use std::sync::Arc;

use weirgate_quota::{Operation, Quota};

use crate::device::LiveDevice;
use crate::{Caller, Gateway, Permission, Refusal};

impl Gateway {
    /// Both are named by id or `numId`. Binding twice succeeds.
    pub async fn bind(
        &self,
        caller: &Caller,
        parent: &str,
        gateway: &str,
        device: &str,
    ) -> Result<(), Refusal> {
        let bind = async {
            let (gateway, device) = self.pair(caller, Permission::Bind, parent, gateway, device).await?;
            self.check_binding(&gateway, &device).await?;
            self.charge(Operation::ApiUpdate, &gateway.registry.project, None, None).await?;
            self.add_binding(&gateway, &device).await
        };
        self.write(caller, "BindDeviceToGateway", &format!("{parent}/devices/{device}"), bind).await
    }

    /// Unbinding what is not bound succeeds.
    pub async fn unbind(
        &self,
        caller: &Caller,
        parent: &str,
        gateway: &str,
        device: &str,
    ) -> Result<(), Refusal> {
        let unbind = async {
            let (gateway, device) = self.pair(caller, Permission::Unbind, parent, gateway, device).await?;
            self.charge(Operation::ApiUpdate, &gateway.registry.project, None, None).await?;
            self.store.unbind(gateway.num_id, device.num_id).await?;
            device.change(|state| state.gateways.retain(|&bound| bound != gateway.num_id));
            Ok(())
        };
        self.write(caller, "UnbindDeviceFromGateway", &format!("{parent}/devices/{device}"), unbind).await
    }

    async fn check_binding(&self, gateway: &LiveDevice, device: &LiveDevice) -> Result<(), Refusal> {
        check_pair((gateway.id(), gateway.is_gateway), (device.id(), device.is_gateway))?;
        let gateways = device.state.lock().gateways.clone();
        if !gateways.contains(&gateway.num_id) {
            let bound = self.store.count_bound_devices(gateway.num_id).await?;
            let limits = &gateway.registry.project.policy.load().limits;
            limits.check(Quota::GatewaysPerDevice, gateways.len() + 1)?;
            limits.check(Quota::BoundDevicesPerGateway, bound as usize + 1)?;
        }
        Ok(())
    }

    async fn add_binding(&self, gateway: &LiveDevice, device: &LiveDevice) -> Result<(), Refusal> {
        self.store.bind(gateway.num_id, device.num_id, device.id()).await?;
        let gateways = &mut device.state.lock().gateways;
        gateways.extend((!gateways.contains(&gateway.num_id)).then_some(gateway.num_id));
        Ok(())
    }

    async fn pair(
        &self,
        caller: &Caller,
        permission: Permission,
        parent: &str,
        gateway: &str,
        device: &str,
    ) -> Result<(Arc<LiveDevice>, Arc<LiveDevice>), Refusal> {
        let registry = self.registry_for(caller, permission, "parent", parent)?;
        if gateway.is_empty() || device.is_empty() {
            return Err(Refusal::invalid(
                if gateway.is_empty() { "gatewayId" } else { "deviceId" },
                "is required",
            ));
        }
        Ok((self.existing_device(&registry, gateway).await?, self.existing_device(&registry, device).await?))
    }
}

/// Each is an id, and whether it is a gateway.
pub(super) fn check_pair(gateway: (&str, bool), device: (&str, bool)) -> Result<(), Refusal> {
    let fault = match (gateway, device) {
        ((id, false), _) => format!("{id} is not a gateway. Its gatewayType must be GATEWAY."),
        (_, (id, true)) => format!("{id} is a gateway, and cannot be bound to another."),
        _ => return Ok(()),
    };
    Err(Refusal::Precondition(fault))
}
