//! Finding projects, registries and devices by name.
//!
//! All projects and registries are in memory. A device is loaded on first use and kept while it has
//! a session, usage in a window, or something left to write.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use foldhash::fast::RandomState;
use weirgate_registry::{ProjectSettings, Registry};

use crate::device::LiveDevice;
use crate::names::{as_num_id, check_place};
use crate::project::{Policy, Project};
use crate::routes::{LiveRegistry, Routes};
use crate::{DeviceName, Gateway, Refusal};

#[derive(Default)]
pub(crate) struct Directory {
    projects: DashMap<String, Arc<Project>, RandomState>,
    pub(crate) registries: DashMap<String, Arc<LiveRegistry>, RandomState>,
    pub(crate) devices: DashMap<Arc<str>, Arc<LiveDevice>, RandomState>,
    pub(crate) device_names: DashMap<u64, Arc<str>, RandomState>,
}

impl Directory {
    pub(crate) fn project(&self, id: &str) -> Option<Arc<Project>> {
        self.projects.get(id).map(|project| project.clone())
    }

    /// In order of id.
    pub(crate) fn projects(&self) -> Vec<Arc<Project>> {
        let mut projects: Vec<_> = self.projects.iter().map(|project| project.clone()).collect();
        projects.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        projects
    }

    pub(crate) fn registry(&self, name: &str) -> Option<Arc<LiveRegistry>> {
        self.registries.get(name).map(|registry| registry.clone())
    }

    /// Those whose names start with `prefix`, in order.
    pub(crate) fn registries_under(&self, prefix: &str) -> Vec<Arc<LiveRegistry>> {
        let under = self.registries.iter().filter(|registry| registry.name.starts_with(prefix));
        let mut registries: Vec<_> = under.map(|registry| registry.clone()).collect();
        registries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        registries
    }

    pub(crate) fn loaded_device(&self, name: DeviceName<'_>) -> Option<Arc<LiveDevice>> {
        match as_num_id(name.device) {
            Some(num_id) => {
                self.loaded_by_number(num_id).filter(|device| device.registry.name == name.registry)
            }
            None => self.devices.get(name.whole).map(|device| device.clone()),
        }
    }

    pub(crate) fn loaded_by_number(&self, num_id: u64) -> Option<Arc<LiveDevice>> {
        let name = self.device_names.get(&num_id)?.clone();
        self.devices.get(&name).map(|device| device.clone()).filter(|device| device.num_id == num_id)
    }

    pub(crate) fn loaded_devices(&self) -> Vec<Arc<LiveDevice>> {
        self.devices.iter().map(|device| device.clone()).collect()
    }

    pub(crate) fn forget_device(&self, device: &LiveDevice) {
        self.devices.remove(&device.name);
        self.device_names.remove(&device.num_id);
    }

    pub(crate) fn remove_registry(&self, registry: &LiveRegistry) {
        if self.registries.remove_if(&registry.name, |_, known| known.number == registry.number).is_some() {
            registry.count_devices(-(registry.devices.load(Relaxed) as i64));
            registry.project.state.lock().locations[registry.place].registries -= 1;
        }
    }

    pub(crate) fn add_registry(
        &self,
        project: Arc<Project>,
        stored: Registry,
        routes: Routes,
        devices: u64,
    ) -> Arc<LiveRegistry> {
        let Registry { number, location, id, .. } = stored;
        let mut state = project.state.lock();
        let place = state.place_of(&location);
        state.locations[place].registries += 1;
        state.locations[place].devices += devices;
        drop(state);
        let name = format!("projects/{}/locations/{location}/registries/{id}", project.id);
        let (routes, devices, ledger) =
            (ArcSwap::from_pointee(routes), AtomicU64::new(devices), Default::default());
        let registry =
            Arc::new(LiveRegistry { number, name, location, id, project, place, routes, devices, ledger });
        self.registries.insert(registry.name.clone(), registry.clone());
        registry
    }
}

impl Gateway {
    pub(crate) async fn load_directory(&self) -> Result<(), Refusal> {
        self.load_projects(None).await?;
        for (stored, devices) in self.store.registries(None).await? {
            self.load_registry(stored, devices).await?;
        }
        Ok(())
    }

    /// All of them, or `only` that one. One that is known already keeps its usage.
    pub(crate) async fn load_projects(&self, only: Option<&str>) -> Result<(), Refusal> {
        for (id, settings) in self.store.projects(only).await? {
            match self.directory.project(&id) {
                Some(known) => known.policy.store(Arc::new(Policy::new(settings, &self.options.quotas))),
                None => {
                    let project = Project::new(id.clone(), settings, &self.options.quotas);
                    self.directory.projects.insert(id, Arc::new(project));
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn load_registry(&self, stored: Registry, devices: u64) -> Result<(), Refusal> {
        // Another node may have made both since the projects were read.
        if self.directory.project(&stored.project).is_none() {
            self.load_projects(Some(&stored.project)).await?;
        }
        let project = self.project_or_new(&stored.project).await?;
        let routes = self.resolve_routes(&stored.project, stored.settings.clone()).await?;
        self.directory.add_registry(project, stored, routes, devices);
        Ok(())
    }

    /// The project, or a blank that stands for it until something is created in it.
    pub(crate) fn project_or_blank(&self, id: &str) -> Result<Arc<Project>, Refusal> {
        check_place("project", id)?;
        let blank =
            || Arc::new(Project::new(id.to_owned(), ProjectSettings::default(), &self.options.quotas));
        Ok(self.directory.project(id).unwrap_or_else(blank))
    }

    /// The caller holds `changing` for writing.
    pub(crate) async fn project_or_new(&self, id: &str) -> Result<Arc<Project>, Refusal> {
        let project = self.project_or_blank(id)?;
        self.establish(&project).await.map(|()| project)
    }

    /// Makes a blank project real. The caller holds `changing` for writing.
    pub(crate) async fn establish(&self, project: &Arc<Project>) -> Result<(), Refusal> {
        if self.directory.project(&project.id).is_none() {
            self.store.put_project(&project.id, &ProjectSettings::default()).await?;
            self.directory.projects.insert(project.id.clone(), project.clone());
        }
        Ok(())
    }

    pub(crate) async fn find_device(&self, name: DeviceName<'_>) -> Result<Option<Arc<LiveDevice>>, Refusal> {
        if let Some(device) = self.directory.loaded_device(name) {
            return Ok(Some(device));
        }
        // Boxed, so that the usual way does not carry the database's large futures.
        Box::pin(self.patiently(async {
            let _unchanged = self.changing.read().await;
            let Some(registry) = self.directory.registry(name.registry) else { return Ok(None) };
            self.load_device(&registry, name.device).await
        }))
        .await
    }

    pub(crate) async fn find_neighbour(
        &self,
        of: &LiveDevice,
        key: &str,
    ) -> Result<Option<Arc<LiveDevice>>, Refusal> {
        let name = format!("{}/devices/{key}", of.registry.name);
        let Some(name) = DeviceName::parse(&name) else { return Ok(None) };
        self.find_device(name).await
    }

    /// The caller holds `changing`.
    pub(crate) async fn load_device(
        &self,
        registry: &Arc<LiveRegistry>,
        key: &str,
    ) -> Result<Option<Arc<LiveDevice>>, Refusal> {
        let Some((stored, gateways)) = self.store.device_with_gateways(registry.number, key).await? else {
            return Ok(None);
        };
        let loaded = Arc::new(LiveDevice::new(registry.clone(), stored, gateways));
        let device = self.directory.devices.entry(loaded.name.clone()).or_insert(loaded).clone();
        self.directory.device_names.insert(device.num_id, device.name.clone());
        Ok(Some(device))
    }
}
