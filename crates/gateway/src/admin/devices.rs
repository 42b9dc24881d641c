use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use weirgate_quota::{Operation, Quota};
use weirgate_registry::{AuthMethod, Detail, Device, DeviceFilter, DeviceWrite, LogLevel, Page, Version};

use super::config_versions::version_to_remember;
use super::{NewCredential, Paging, check_field, credentials, no_such_device};
use crate::activity::device_histories;
use crate::project::Project;
use crate::routes::LiveRegistry;
use crate::{Caller, DeviceName, Gateway, Permission, Refusal, names};

const MAX_FILTER_IDS: usize = 10_000;
/// Sixteen digits, and exact in a JavaScript number, as Google's were.
const NUM_IDS: std::ops::Range<u64> = 2_000_000_000_000_000..1 << 53;

/// The fields to change. A new device starts from the defaults.
#[derive(Clone, Debug, Default)]
pub struct DevicePatch {
    pub credentials: Option<Vec<NewCredential>>,
    pub blocked: Option<bool>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub log_level: Option<Option<LogLevel>>,
    /// Fixed once the device exists.
    pub is_gateway: Option<bool>,
    pub auth_method: Option<Option<AuthMethod>>,
}

#[derive(Clone, Debug)]
pub struct DeviceView {
    /// The registry's name.
    pub registry: String,
    pub device: Device,
}

#[derive(Clone, Debug, Default)]
pub struct DeviceQuery {
    pub ids: Vec<String>,
    pub num_ids: Vec<u64>,
    pub id_prefix: String,
    pub gateways: Option<GatewayFilter>,
    pub detail: Detail,
    pub paging: Paging,
}

/// Gateways and devices are named by id or `numId`.
#[derive(Clone, Debug)]
pub enum GatewayFilter {
    IsGateway(bool),
    BoundTo(String),
    GatewaysOf(String),
}

impl Gateway {
    /// `config` is the data of its first config version.
    pub async fn create_device(
        &self,
        caller: &Caller,
        parent: &str,
        id: &str,
        patch: DevicePatch,
        config: Bytes,
    ) -> Result<DeviceView, Refusal> {
        let create = async {
            let (registry, now) =
                (self.registry_for(caller, Permission::CreateDevice, "parent", parent)?, self.clock.now());
            let project = &registry.project;
            let of_deleted =
                self.config_version_of_deleted(&format!("{}/devices/{id}", registry.name)).await?;
            let number = self.first_config_version(of_deleted, &config);
            let mut device =
                new_device(project, id, patch, Version { number, time: now.unix, data: config })?;
            credentials::check_added(&registry, &device.settings.credentials, &[], now)?;
            if self.store.device(registry.number, id, Detail::default()).await?.is_some() {
                return Err(Refusal::Exists(format!("The device {parent}/devices/{id}")));
            }
            let neighbours = project.state.lock().locations[registry.place].devices;
            project.policy.load().limits.check(Quota::DevicesPerProject, neighbours as usize + 1)?;
            self.charge(Operation::ApiCreateOrDelete, project, None, None).await?;

            while device.num_id == 0 || !self.store.owners_of(&[device.num_id]).await?.is_empty() {
                device.num_id = new_num_id();
            }
            let write = DeviceWrite { device: device.clone(), gateways: Vec::new(), is_new: true };
            self.store.put_devices(registry.number, &[write]).await?;
            registry.count_devices(1);
            // Loaded, so that its history begins with its creation.
            self.load_device(&registry, id).await?;
            Ok(DeviceView { registry: registry.name.clone(), device })
        };
        self.write(caller, "CreateDevice", &format!("{parent}/devices/{id}"), create).await
    }

    pub async fn device(&self, caller: &Caller, name: &str, detail: Detail) -> Result<DeviceView, Refusal> {
        let name = DeviceName::of_field("name", name)?;
        self.view_device(
            &*self.registry_to_read(caller, Permission::GetDevice, "name", name.registry).await?,
            name.device,
            detail,
        )
        .await
    }

    /// In order of id, which is also what a page goes by.
    pub async fn devices(
        &self,
        caller: &Caller,
        parent: &str,
        query: DeviceQuery,
    ) -> Result<Page<DeviceView>, Refusal> {
        let DeviceQuery { ids, num_ids, id_prefix, gateways, detail, paging } = query;
        let registry = self.registry_to_read(caller, Permission::ListDevices, "parent", parent).await?;
        for (field, count) in [("deviceIds", ids.len()), ("deviceNumIds", num_ids.len())] {
            if count > MAX_FILTER_IDS {
                return Err(Refusal::invalid(
                    field,
                    format_args!("must hold at most {MAX_FILTER_IDS} values, not {count}"),
                ));
            }
        }
        let mut filter = DeviceFilter { ids, num_ids, id_prefix, ..DeviceFilter::default() };
        filter.num_ids.extend(filter.ids.iter().filter_map(|id| names::as_num_id(id)));
        let num_id = async |key: &str| {
            self.view_device(&registry, key, Detail::default()).await.map(|view| view.device.num_id)
        };
        match &gateways {
            Some(GatewayFilter::IsGateway(is_gateway)) => filter.is_gateway = Some(*is_gateway),
            Some(GatewayFilter::BoundTo(gateway)) => filter.bound_to_gateway = Some(num_id(gateway).await?),
            Some(GatewayFilter::GatewaysOf(device)) => {
                filter.gateways_of_device = Some(num_id(device).await?)
            }
            None => {}
        }
        if detail.state {
            self.copy_states().await?;
        }
        let size = self.page_size(&registry.project.id, paging.size);
        let page = self.store.devices(registry.number, &filter, detail, &paging.after, size).await?;
        let items =
            page.items.into_iter().map(|device| self.with_live_status(&registry, device, detail)).collect();
        Ok(Page { items, has_more: page.has_more })
    }

    pub async fn update_device(
        &self,
        caller: &Caller,
        name: &str,
        patch: DevicePatch,
    ) -> Result<DeviceView, Refusal> {
        let update = async {
            let live = self.device_for(caller, Permission::UpdateDevice, name).await?;
            let registry = &live.registry;
            let mut view = self.view_device(registry, live.id(), Detail::ALL).await?;
            if patch.is_gateway.is_some_and(|is_gateway| is_gateway != live.is_gateway) {
                return Err(Refusal::invalid(
                    "gatewayConfig.gatewayType",
                    "cannot be changed once the device exists",
                ));
            }
            let old = view.device.settings.credentials.clone();
            apply(&registry.project, &mut view.device, patch)?;
            credentials::check_added(registry, &view.device.settings.credentials, &old, self.clock.now())?;
            self.charge(Operation::UpdateDevice, &registry.project, None, Some(&live)).await?;
            self.store.update_device(&view.device).await?;
            live.change(|state| state.profile = (&view.device.settings).into());
            Ok(view)
        };
        self.write(caller, "UpdateDevice", name, update).await
    }

    pub async fn delete_device(&self, caller: &Caller, name: &str) -> Result<(), Refusal> {
        let delete = async {
            let device = self.device_for(caller, Permission::DeleteDevice, name).await?;
            let gateways = device.state.lock().gateways.len();
            let bindings = gateways as u64 + self.store.count_bound_devices(device.num_id).await?;
            if bindings > 0 {
                return Err(Refusal::Precondition(format!(
                    "The device has {bindings} gateway bindings. Unbind them first."
                )));
            }
            self.charge(Operation::ApiCreateOrDelete, &device.registry.project, None, None).await?;
            let config = self.store.configs(device.num_id, 1).await?.pop();
            let remembered = (&*device.name, version_to_remember(config));
            self.store
                .delete_device(
                    device.registry.number,
                    device.num_id,
                    &device_histories(device.num_id),
                    remembered,
                )
                .await?;
            device.registry.count_devices(-1);
            self.directory.forget_device(&device);
            device.change(|state| state.deleted = true);
            Ok(())
        };
        self.write(caller, "DeleteDevice", name, delete).await
    }

    pub(super) async fn view_device(
        &self,
        registry: &LiveRegistry,
        key: &str,
        detail: Detail,
    ) -> Result<DeviceView, Refusal> {
        if detail.state {
            self.copy_states().await?;
        }
        let device = self
            .store
            .device(registry.number, key, detail)
            .await?
            .ok_or_else(|| no_such_device(registry, key))?;
        Ok(self.with_live_status(registry, device, detail))
    }

    /// The stored status is written behind; one in memory is newer, but for what other nodes have seen.
    pub(super) fn with_live_status(
        &self,
        registry: &LiveRegistry,
        mut device: Device,
        detail: Detail,
    ) -> DeviceView {
        if let Some(live) = detail.status.then(|| self.directory.loaded_by_number(device.num_id)).flatten() {
            let stored = std::mem::replace(&mut device.status, live.state.lock().status.clone());
            if self.cluster.is_some() {
                device.status.absorb(stored);
            }
        }
        DeviceView { registry: registry.name.clone(), device }
    }
}

impl LiveRegistry {
    pub(crate) fn count_devices(&self, change: i64) {
        self.devices.store(self.devices.load(Relaxed).saturating_add_signed(change), Relaxed);
        let in_location = &mut self.project.state.lock().locations[self.place].devices;
        *in_location = in_location.saturating_add_signed(change);
    }
}

pub(super) fn new_num_id() -> u64 {
    crate::random_in(NUM_IDS)
}

/// A valid device that has no `numId` yet.
pub(super) fn new_device(
    project: &Project,
    id: &str,
    patch: DevicePatch,
    config: Version,
) -> Result<Device, Refusal> {
    super::check_new_id(project, Quota::DeviceIdBytes, "device.id", id)?;
    check_field(project, Quota::ConfigBytes, "config.binaryData", config.data.len())?;
    let mut device = Device { id: id.to_owned(), config: Some(config), ..Device::default() };
    device.settings.is_gateway = patch.is_gateway;
    apply(project, &mut device, patch).map(|()| device)
}

fn apply(project: &Project, device: &mut Device, patch: DevicePatch) -> Result<(), Refusal> {
    if let Some(given) = patch.credentials {
        device.settings.credentials = credentials::read(project, given)?;
    }
    if let Some(metadata) = patch.metadata {
        check_metadata(project, &metadata)?;
        device.metadata = metadata;
    }
    let settings = &mut device.settings;
    settings.blocked = patch.blocked.unwrap_or(settings.blocked);
    settings.log_level = patch.log_level.unwrap_or(settings.log_level);
    settings.auth_method = patch.auth_method.unwrap_or(settings.auth_method);
    Ok(())
}

fn check_metadata(project: &Project, metadata: &BTreeMap<String, String>) -> Result<(), Refusal> {
    check_field(project, Quota::MetadataPairs, "metadata", metadata.len())?;
    for (key, value) in metadata {
        names::check_alphabet("The metadata key", key)?;
        check_field(project, Quota::MetadataKeyChars, "A metadata key", key.len())?;
        check_field(project, Quota::MetadataValueBytes, &format!("metadata.{key}"), value.len())?;
    }
    check_field(
        project,
        Quota::MetadataTotalBytes,
        "metadata",
        metadata.iter().map(|(key, value)| key.len() + value.len()).sum(),
    )
}
