//! What becomes of each device of one batch.

use std::collections::{BTreeSet, HashMap, HashSet};

use weirgate_quota::{Operation, Quota};
use weirgate_registry::{
    Credential, Detail, Device, DeviceFilter, DeviceSettings, DeviceStatus, DeviceWrite,
};

use super::{DeviceOutcome, Imported, ImportedDevice, MAX_BATCH, Obstacle};
use crate::admin::bindings::check_pair;
use crate::admin::config_versions::VERSION_LIMIT;
use crate::admin::devices::{new_device, new_num_id};
use crate::admin::{check_field, credentials};
use crate::device::Profile;
use crate::project::Project;
use crate::routes::LiveRegistry;
use crate::{Caller, Gateway, Refusal};

/// A `numId` also numbers the device's histories, with two bits to spare.
const MAX_NUM_ID: u64 = (1 << 61) - 1;
const COMPARED: Detail = Detail { state: false, ..Detail::ALL };

pub(super) struct Batch<'a> {
    pub(super) gateway: &'a Gateway,
    pub(super) caller: &'a Caller,
    pub(super) project: &'a Project,
    /// `None` only if the import validates, and the registry would be created.
    pub(super) registry: Option<&'a LiveRegistry>,
    pub(super) replace_keys: bool,
    pub(super) validate_only: bool,
    pub(super) neighbours: u64,
    pub(super) plan: Plan,
}

/// What has been looked up and accepted so far. Each map goes by a device's id.
#[derive(Default)]
pub(super) struct Plan {
    /// The stored devices that the batch names, and those that it has accepted.
    known: HashMap<String, Device>,
    /// How many devices a gateway has.
    bound: HashMap<String, usize>,
    writes: HashMap<String, DeviceWrite>,
    /// The last config version of a deleted device, by its whole name.
    deleted: HashMap<String, u64>,
    taken_num_ids: HashSet<u64>,
    free_num_ids: Vec<u64>,
}

impl Batch<'_> {
    pub(super) async fn run(
        mut self,
        devices: Vec<Result<ImportedDevice, Refusal>>,
    ) -> Result<Vec<DeviceOutcome>, Refusal> {
        let devices: Vec<_> =
            devices.into_iter().map(|given| given.and_then(|it| self.validate(it))).collect();
        self.look_up(devices.iter().flatten()).await?;
        let mut outcomes = Vec::new();
        for given in devices {
            match async { self.accept(given?).await }.await {
                Err(Refusal::Quota(exceeded)) if exceeded.retry_after.is_some() => break,
                Err(failure @ (Refusal::Internal(_) | Refusal::Unavailable(_))) => return Err(failure),
                outcome => outcomes.push(outcome),
            }
        }
        if let Some(registry) = self.registry.filter(|_| !self.validate_only && !self.plan.writes.is_empty())
        {
            let writes: Vec<_> = self.plan.writes.into_values().collect();
            self.gateway.store.put_devices(registry.number, &writes).await?;
            registry.count_devices(writes.iter().filter(|write| write.is_new).count() as i64);
            writes.iter().filter(|write| !write.is_new).for_each(|write| self.gateway.refresh_loaded(write));
        }
        Ok(outcomes)
    }

    fn validate(&self, given: ImportedDevice) -> Result<(Device, BTreeSet<String>), Refusal> {
        let ImportedDevice { id, num_id, patch, mut config, state, status, gateways } = given;
        if num_id > MAX_NUM_ID {
            return Err(Refusal::invalid("numId", "must be below 2^61"));
        }
        if config.number >= VERSION_LIMIT {
            return Err(Refusal::invalid("config.version", "must be below 2^31"));
        }
        check_field(self.project, Quota::GatewaysPerDevice, "gateways", gateways.len())?;
        check_field(
            self.project,
            Quota::StateBytes,
            "state.binaryData",
            state.as_ref().map_or(0, |it| it.data.len()),
        )?;
        if config.time == 0 {
            config.time = self.gateway.clock.now().unix;
        }
        Ok((Device { num_id, state, status, ..new_device(self.project, &id, patch, config)? }, gateways))
    }

    async fn look_up(
        &mut self,
        devices: impl Iterator<Item = &(Device, BTreeSet<String>)>,
    ) -> Result<(), Refusal> {
        let (store, mut filter, mut num_ids) = (&self.gateway.store, DeviceFilter::default(), Vec::new());
        for (device, gateways) in devices {
            filter.ids.extend(gateways.iter().chain([&device.id]).cloned());
            num_ids.extend(Some(device.num_id).filter(|&num_id| num_id != 0));
        }
        self.plan
            .taken_num_ids
            .extend(store.owners_of(&num_ids).await?.into_iter().map(|(num_id, ..)| num_id));
        let Some(registry) = self.registry else { return Ok(()) };
        let names: Vec<_> = filter.ids.iter().map(|id| format!("{}/devices/{id}", registry.name)).collect();
        self.plan.deleted = store.config_versions_of_deleted(&names).await?;
        let (mut after, mut has_more) = (String::new(), !filter.ids.is_empty());
        while has_more {
            let page = store.devices(registry.number, &filter, COMPARED, &after, MAX_BATCH).await?;
            has_more = page.has_more;
            for device in page.items {
                let device = self.gateway.with_live_status(registry, device, COMPARED).device;
                after.clone_from(&device.id);
                self.plan.known.insert(device.id.clone(), device);
            }
        }
        Ok(())
    }

    async fn accept(&mut self, (mut device, gateways): (Device, BTreeSet<String>)) -> DeviceOutcome {
        let old = self.plan.known.get(&device.id).cloned();
        let Some(old) = old else {
            if self.plan.taken_num_ids.contains(&device.num_id) {
                return Err(Refusal::Conflict(format!(
                    "Its numId, {}, belongs to another device.",
                    device.num_id
                )));
            }
            if !self.validate_only {
                self.project
                    .policy
                    .load()
                    .limits
                    .check(Quota::DevicesPerProject, self.neighbours as usize + 1)?;
            }
            self.check_keys(&device, &[])?;
            if device.num_id == 0 {
                device.num_id = self.free_num_id().await?;
            }
            return self.plan_write(device, &gateways, Imported::Created).await;
        };
        if device.num_id != 0 && device.num_id != old.num_id {
            return Err(Refusal::Conflict(format!(
                "It exists with another numId, {}, and stays as it is.",
                old.num_id
            )));
        }
        let (given, held) = (&device.settings.credentials, &old.settings.credentials);
        if is_blank(&old) && !is_blank(&device) {
            self.check_keys(&device, &[])?;
            return self
                .plan_write(Device { num_id: old.num_id, ..device }, &gateways, Imported::Updated)
                .await;
        }
        if self.replace_keys && !given.is_empty() && given != held {
            self.check_keys(&device, held)?;
            let settings = DeviceSettings { credentials: device.settings.credentials, ..old.settings };
            return self.plan_write(Device { settings, ..old }, &BTreeSet::new(), Imported::Updated).await;
        }
        if !given.iter().all(|given| held.iter().any(|held| held.key == given.key)) {
            return Err(Refusal::Exists(format!("A device {} with other keys", old.id)));
        }
        Ok((Imported::Unchanged, self.obstacle(&old, false).await?))
    }

    /// A fleet that had numIds was let in once, so the owner brings it as it is. Anything else must
    /// satisfy the registry's CAs. Without those, a certificate only carries a key, and may have expired.
    fn check_keys(&self, device: &Device, old: &[Credential]) -> Result<(), Refusal> {
        let is_exempt = self.caller.is_owner() && device.num_id != 0;
        match self.registry.filter(|it| !is_exempt && !it.routes.load().settings.authorities.is_empty()) {
            Some(registry) => credentials::check_added(
                registry,
                &device.settings.credentials,
                old,
                self.gateway.clock.now(),
            ),
            None => Ok(()),
        }
    }

    /// They come in runs, since rows side by side are much cheaper to write than rows all over the table.
    async fn free_num_id(&mut self) -> Result<u64, Refusal> {
        loop {
            match self.plan.free_num_ids.pop() {
                Some(num_id) if !self.plan.taken_num_ids.contains(&num_id) => return Ok(num_id),
                Some(_) => {}
                None => {
                    let last = new_num_id();
                    self.plan.free_num_ids = (0..MAX_BATCH as u64).map(|back| last - back).collect();
                    let taken = self.gateway.store.owners_of(&self.plan.free_num_ids).await?;
                    self.plan.taken_num_ids.extend(taken.into_iter().map(|(num_id, ..)| num_id));
                }
            }
        }
    }

    async fn plan_write(
        &mut self,
        mut device: Device,
        gateway_ids: &BTreeSet<String>,
        outcome: Imported,
    ) -> DeviceOutcome {
        let name = self.registry.map(|registry| format!("{}/devices/{}", registry.name, device.id));
        let of_deleted = name.and_then(|name| self.plan.deleted.get(&name).copied());
        // The file gives no version, or one that a deleted device of this name has reached.
        let needs_version =
            |number| number == 0 || (outcome == Imported::Created && Some(number) <= of_deleted);
        if let Some(config) = device.config.as_mut().filter(|config| needs_version(config.number)) {
            config.number = self.gateway.first_config_version(of_deleted, &config.data);
        }
        let mut gateways = Vec::new();
        for id in gateway_ids {
            gateways.extend(self.check_binding(id, &device).await?);
        }
        let is_new = outcome == Imported::Created;
        if !self.validate_only {
            let operation = if is_new { Operation::ApiCreateOrDelete } else { Operation::ApiUpdate };
            self.gateway.charge_import(self.caller, operation, self.project).await?;
        }
        self.plan
            .bound
            .iter_mut()
            .filter(|(id, _)| gateway_ids.contains(*id))
            .for_each(|(_, bound)| *bound += 1);
        self.neighbours += u64::from(is_new);
        self.plan.taken_num_ids.insert(device.num_id);
        let obstacle = self.obstacle(&device, !gateway_ids.is_empty()).await?;
        self.plan.known.insert(device.id.clone(), device.clone());
        // A batch may name a device twice.
        let earlier = self.plan.writes.remove(&device.id);
        let is_new = is_new || earlier.as_ref().is_some_and(|earlier| earlier.is_new);
        gateways.extend(earlier.into_iter().flat_map(|earlier| earlier.gateways));
        self.plan.writes.insert(device.id.clone(), DeviceWrite { device, gateways, is_new });
        Ok((outcome, obstacle))
    }

    /// Gives the gateway's `numId`.
    async fn check_binding(&mut self, id: &str, device: &Device) -> Result<Option<u64>, Refusal> {
        let gateway = match self.plan.known.get(id) {
            Some(gateway) => gateway,
            None if self.validate_only => return Ok(None),
            None => return Err(Refusal::NotFound(format!("Its gateway {}", Refusal::quote(id)))),
        };
        let [gateway_side, device_side] =
            [gateway, device].map(|it| (&*it.id, it.settings.is_gateway == Some(true)));
        check_pair(gateway_side, device_side)?;
        if !self.plan.bound.contains_key(id) {
            self.plan.bound.insert(
                id.to_owned(),
                self.gateway.store.count_bound_devices(gateway.num_id).await? as usize,
            );
        }
        self.project.policy.load().limits.check(Quota::BoundDevicesPerGateway, self.plan.bound[id] + 1)?;
        Ok(Some(gateway.num_id))
    }

    async fn obstacle(&self, device: &Device, is_being_bound: bool) -> Result<Option<Obstacle>, Refusal> {
        if device.settings.blocked {
            return Ok(Some(Obstacle::Blocked));
        }
        if is_being_bound
            || Profile::from(&device.settings).unexpired_keys(self.gateway.clock.now()).next().is_some()
        {
            return Ok(None);
        }
        // A gateway may vouch for a device that has no key of its own.
        if let Some(registry) = self.registry.filter(|_| self.plan.known.contains_key(&device.id))
            && let Some((_, gateways)) =
                self.gateway.store.device_with_gateways(registry.number, &device.id).await?
            && !gateways.is_empty()
        {
            return Ok(None);
        }
        Ok(Some(if device.settings.credentials.is_empty() { Obstacle::NoKey } else { Obstacle::KeysExpired }))
    }
}

impl Gateway {
    fn refresh_loaded(&self, DeviceWrite { device, .. }: &DeviceWrite) {
        let Some(live) = self.directory.loaded_by_number(device.num_id) else { return };
        if has_never_been_in(&live.state.lock().status) {
            // Nothing is lost by loading it afresh, with its type and bindings.
            self.directory.forget_device(&live);
            live.change(|state| state.deleted = true);
        } else {
            live.change(|state| state.profile = (&device.settings).into());
        }
    }
}

/// Whether it is no more than its ids, and has never been in.
fn is_blank(device: &Device) -> bool {
    let has_config =
        device.config.as_ref().is_some_and(|config| config.number > 1 || !config.data.is_empty());
    device.settings == DeviceSettings::default()
        && device.metadata.is_empty()
        && !has_config
        && has_never_been_in(&device.status)
}

fn has_never_been_in(status: &DeviceStatus) -> bool {
    DeviceStatus { last_error: None, ..status.clone() } == DeviceStatus::default()
}
