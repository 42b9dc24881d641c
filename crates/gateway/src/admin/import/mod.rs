//! Bringing in a fleet, a batch at a time. An import adds what is missing and leaves alone what is
//! there, so it can be run again after an interruption without undoing later changes.

mod batch;

use std::collections::BTreeSet;

use weirgate_quota::Operation;
use weirgate_registry::{DeviceStatus, RegistrySettings, Version};

use self::batch::Batch;
use super::{DevicePatch, RegistryPatch};
use crate::project::Project;
use crate::routes::LiveRegistry;
use crate::{Caller, Gateway, Permission, Refusal, names};

/// Other writes, and first sign-ins, wait for one batch.
const MAX_BATCH: usize = 1_000;

pub struct Import {
    /// The registry's settings. Without them, a missing registry gets the defaults.
    pub registry: Option<RegistryPatch>,
    /// A device that could not be read stays in the list, so that each outcome is at its device's place.
    pub devices: Vec<Result<ImportedDevice, Refusal>>,
    /// Gives a device that exists the keys that are named here.
    pub replace_keys: bool,
    /// Changes nothing. It leaves out the checks that depend on earlier batches having been stored:
    /// `devices_per_project`, and that a gateway exists.
    pub validate_only: bool,
}

pub struct ImportedDevice {
    pub id: String,
    /// Zero for a new one.
    pub num_id: u64,
    pub patch: DevicePatch,
    /// A zero number or time is filled in.
    pub config: Version,
    pub state: Option<Version>,
    pub status: DeviceStatus,
    /// The ids of the gateways to bind it to.
    pub gateways: BTreeSet<String>,
}

pub struct ImportReport {
    pub registry: Imported,
    /// The devices in the registry's project and location before this batch.
    pub neighbours: u64,
    /// It ends early if the caller has run into its rate of creates. The rest can be sent again later.
    pub devices: Vec<DeviceOutcome>,
}

pub type DeviceOutcome = Result<(Imported, Option<Obstacle>), Refusal>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Imported {
    Created,
    /// It was there by name alone, as from a list or an earlier import, or its keys were replaced.
    Updated,
    Unchanged,
}

/// Why a device that is registered cannot connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Blocked,
    NoKey,
    KeysExpired,
}

impl Gateway {
    /// Creates the registry `name` if it is missing. The devices are stored all or none, but for those
    /// that are refused. The owner is held to no rate.
    pub async fn import(&self, caller: &Caller, name: &str, import: Import) -> Result<ImportReport, Refusal> {
        let Import { registry: patch, devices, replace_keys, validate_only } = import;
        let work = async {
            let [project, location, _] = names::parse("name", name, ["projects", "locations", "registries"])?;
            let existing = self.directory.registry(name);
            // It can fill in a device that exists, and bind.
            for permission in [Permission::CreateDevice, Permission::UpdateDevice, Permission::Bind] {
                caller.require(permission, project, existing.as_deref())?;
            }
            if devices.len() > MAX_BATCH {
                return Err(Refusal::invalid("devices", format_args!("must hold at most {MAX_BATCH}")));
            }
            let outcome = match existing {
                Some(registry) => self.fill_in_registry(caller, &registry, patch, validate_only).await?,
                None => {
                    let (parent, id) = name.rsplit_once("/registries/").unwrap_or_default();
                    let (project, new) = self.new_registry(caller, parent, id, patch.unwrap_or_default())?;
                    if !validate_only {
                        self.charge_import(caller, Operation::ApiCreateOrDelete, &project).await?;
                        self.add_registry(project, new).await?;
                    }
                    Imported::Created
                }
            };
            let (project, registry) = (self.project_or_blank(project)?, self.directory.registry(name));
            let neighbours =
                project.state.lock().locations.iter().find(|it| it.id == location).map_or(0, |it| it.devices);
            let batch = Batch {
                gateway: self,
                caller,
                project: &project,
                registry: registry.as_deref(),
                replace_keys,
                validate_only,
                neighbours,
                plan: Default::default(),
            };
            Ok(ImportReport { registry: outcome, neighbours, devices: batch.run(devices).await? })
        };
        self.write(caller, if validate_only { "ValidateImport" } else { "Import" }, name, work).await
    }

    /// Applies `patch` only to a registry that has no settings of its own.
    async fn fill_in_registry(
        &self,
        caller: &Caller,
        registry: &LiveRegistry,
        patch: Option<RegistryPatch>,
        validate_only: bool,
    ) -> Result<Imported, Refusal> {
        let Some(patch) = patch else { return Ok(Imported::Unchanged) };
        let old = registry.routes.load().settings.clone();
        let new = self.patched(caller, &registry.project, &old, patch)?;
        let (presence_topic, policy) = (old.presence_topic.clone(), old.policy.clone());
        if new == old {
            return Ok(Imported::Unchanged);
        }
        if old != (RegistrySettings { presence_topic, policy, ..RegistrySettings::default() }) {
            return Err(Refusal::Conflict(
                "The registry exists with other settings, which stay as they are.".into(),
            ));
        }
        caller.require(Permission::UpdateRegistry, &registry.project.id, Some(registry))?;
        if !validate_only {
            self.charge_import(caller, Operation::ApiUpdate, &registry.project).await?;
            self.replace_settings(registry, new).await?;
            self.recheck_devices(registry);
        }
        Ok(Imported::Updated)
    }

    async fn charge_import(
        &self,
        caller: &Caller,
        operation: Operation,
        project: &Project,
    ) -> Result<(), Refusal> {
        if caller.is_owner() { Ok(()) } else { self.charge(operation, project, None, None).await }
    }
}
