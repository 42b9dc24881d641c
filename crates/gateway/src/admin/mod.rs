//! What operators can do. Each call checks rights, then its arguments, then its quota, and only then
//! writes, so a refused call changes nothing. A call that writes must be run to its end.

mod bindings;
mod commands;
mod config_versions;
mod configs;
mod credentials;
mod devices;
mod diagnosis;
mod import;
mod limits;
mod policies;
mod push;
mod quotas;
mod registries;
mod subscriptions;
mod tokens;

use std::sync::Arc;

use weirgate_quota::{Charge, Ledgers, Operation, Quota, Verdict};
use weirgate_registry::Page;

pub(crate) use self::commands::Listening;
pub(crate) use self::config_versions::skip_config_versions;
pub use self::credentials::NewCredential;
pub use self::devices::{DevicePatch, DeviceQuery, DeviceView, GatewayFilter};
pub use self::diagnosis::{TokenCheck, TokenReport};
pub use self::import::{DeviceOutcome, Import, ImportReport, Imported, ImportedDevice, Obstacle};
pub use self::limits::{LimitCheck, LimitPatch, NewLimit};
pub use self::push::{NewPush, is_public_address};
pub use self::quotas::{ProjectPatch, QuotaPatch, QuotaView};
pub use self::registries::{RegistryPatch, RegistryView};
pub use self::subscriptions::{NewSubscription, lease_time};
use crate::activity::Outcome;
use crate::cluster::Payer;
use crate::device::LiveDevice;
use crate::project::Project;
use crate::routes::LiveRegistry;
use crate::{Caller, DeviceName, Gateway, Permission, Refusal, names};

/// Which page of a list: up to `size` entries after the one called `after`. Zero asks for the most.
#[derive(Clone, Debug, Default)]
pub struct Paging {
    pub after: String,
    pub size: usize,
}

impl Gateway {
    /// Checks the rights for a read, and records a refusal.
    pub(crate) fn allow(
        &self,
        caller: &Caller,
        permission: Permission,
        project: &str,
        registry: Option<&LiveRegistry>,
    ) -> Result<(), Refusal> {
        let resource =
            || registry.map_or_else(|| format!("projects/{project}"), |registry| registry.name.clone());
        let allowed = caller.require(permission, project, registry);
        allowed
            .inspect_err(|refusal| self.record_refused_call(caller, permission.name(), &resource(), refusal))
    }

    pub(crate) fn record_refused_call(
        &self,
        caller: &Caller,
        method: &'static str,
        resource: &str,
        refusal: &Refusal,
    ) {
        self.record_call(caller, method, resource, Outcome::Refused(refusal.clone()));
    }

    /// Runs a write with no other under way, and records who made it and how it went.
    async fn write<T>(
        &self,
        caller: &Caller,
        method: &'static str,
        resource: &str,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        self.audit(caller, method, resource, self.exclusively(work).await)
    }

    fn audit<T>(
        &self,
        caller: &Caller,
        method: &'static str,
        resource: &str,
        outcome: Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        match &outcome {
            Ok(_) => self.record_call(
                caller,
                method,
                resource,
                Outcome::Done(format!("{method} by {}.", caller.name()).into()),
            ),
            Err(refusal) => self.record_refused_call(caller, method, resource, refusal),
        }
        outcome
    }

    /// The registry that `name` names. Who may not use it does not learn whether it exists.
    fn registry_for(
        &self,
        caller: &Caller,
        permission: Permission,
        field: &str,
        name: &str,
    ) -> Result<Arc<LiveRegistry>, Refusal> {
        let [project, ..] = names::parse(field, name, ["projects", "locations", "registries"])?;
        let registry = self.directory.registry(name);
        caller.require(permission, project, registry.as_deref())?;
        registry.ok_or_else(|| Refusal::NotFound(format!("The registry {}", Refusal::quote(name))))
    }

    /// As [`registry_for`](Self::registry_for), for a read: it is charged, and a refusal is recorded.
    async fn registry_to_read(
        &self,
        caller: &Caller,
        permission: Permission,
        field: &str,
        name: &str,
    ) -> Result<Arc<LiveRegistry>, Refusal> {
        let charged = async {
            let registry = self.registry_for(caller, permission, field, name)?;
            self.charge(Operation::ApiRead, &registry.project, None, None).await.map(|()| registry)
        };
        charged.await.inspect_err(|refusal| {
            if !matches!(refusal, Refusal::NotFound(_) | Refusal::Invalid { .. }) {
                self.record_refused_call(caller, permission.name(), name, refusal);
            }
        })
    }

    /// The device that `name` names. The caller holds `changing`.
    async fn device_for(
        &self,
        caller: &Caller,
        permission: Permission,
        name: &str,
    ) -> Result<Arc<LiveDevice>, Refusal> {
        let name = DeviceName::of_field("name", name)?;
        self.existing_device(&self.registry_for(caller, permission, "name", name.registry)?, name.device)
            .await
    }

    /// The caller holds `changing`.
    async fn existing_device(
        &self,
        registry: &Arc<LiveRegistry>,
        key: &str,
    ) -> Result<Arc<LiveDevice>, Refusal> {
        self.load_device(registry, key).await?.ok_or_else(|| no_such_device(registry, key))
    }

    async fn charge(
        &self,
        operation: Operation,
        project: &Project,
        registry: Option<&LiveRegistry>,
        device: Option<&LiveDevice>,
    ) -> Result<(), Refusal> {
        // A project that does not exist yet keeps no usage, and so has none to share.
        if self.directory.project(&project.id).is_none() {
            return Ok(());
        }
        let payer = Payer { project, registry, device };
        let attempt = || {
            let mut device = device.map(|device| device.state.lock());
            let mut registry = registry.map(|registry| registry.ledger.lock());
            let mut shared = project.state.lock();
            let ledgers = Ledgers {
                device: device.as_mut().map(|state| &mut state.ledger),
                registry: registry.as_deref_mut(),
                tenant: Some(&mut shared.ledger),
                ..Ledgers::default()
            };
            let (limits, now) = (&project.policy.load().limits, self.clock.now().instant);
            self.admit(payer, limits, &Charge::new(operation, 0), ledgers, now)
        };
        match self.when_leased(attempt).await? {
            Verdict::Admit(_) => Ok(()),
            Verdict::Wait(exceeded) | Verdict::Refuse(exceeded) => Err(exceeded.into()),
        }
    }

    pub(crate) fn page_size(&self, project: &str, wanted: usize) -> usize {
        let default = || self.options.quotas.get(Quota::ListPageSize);
        let most = self
            .directory
            .project(project)
            .map_or_else(default, |project| project.limit(Quota::ListPageSize))
            .max(1) as usize;
        if wanted == 0 { most } else { wanted.min(most) }
    }

    /// One page of `sorted`.
    fn page<T>(
        &self,
        project: &str,
        sorted: Vec<T>,
        paging: &Paging,
        name: impl Fn(&T) -> String,
    ) -> Page<T> {
        let size = self.page_size(project, paging.size);
        let mut items: Vec<_> =
            sorted.into_iter().skip_while(|item| name(item) <= paging.after).take(size + 1).collect();
        let has_more = items.len() > size;
        items.truncate(size);
        Page { items, has_more }
    }
}

fn no_such_device(registry: &LiveRegistry, key: &str) -> Refusal {
    Refusal::NotFound(format!("The device {} in {}", Refusal::quote(key), registry.name))
}

/// The id of a new registry or device, whose length `quota` limits.
fn check_new_id(project: &Project, quota: Quota, field: &str, id: &str) -> Result<(), Refusal> {
    check_field(project, quota, field, id.len())?;
    names::check_id(field, id, project.limit(quota) as usize)
}

/// An oversized field of an admin call is a bad argument, not an exhausted resource.
fn check_field(project: &Project, quota: Quota, field: &str, amount: usize) -> Result<(), Refusal> {
    let limit = project.limit(quota);
    if amount as u64 <= limit {
        return Ok(());
    }
    Err(Refusal::invalid(
        field,
        format_args!("is over {quota}: at most {limit} {}, not {amount}", quota.row().counts),
    ))
}
