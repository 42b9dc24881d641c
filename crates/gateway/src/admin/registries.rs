use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weirgate_auth::Certificate;
use weirgate_quota::{Operation, Quota};
use weirgate_registry::{Authority, EventRoute, LogLevel, Page, Registry, RegistrySettings};

use super::{Paging, check_field};
use crate::project::Project;
use crate::routes::{LiveRegistry, named_topics};
use crate::{Caller, Gateway, Permission, Refusal, names};

const MAX_AUTHORITIES: usize = 10;

/// The settings to change. A new registry starts from the defaults.
#[derive(Clone, Debug, Default)]
pub struct RegistryPatch {
    pub event_routes: Option<Vec<EventRoute>>,
    pub state_topic: Option<Option<String>>,
    pub presence_topic: Option<Option<String>>,
    pub mqtt_disabled: Option<bool>,
    pub http_disabled: Option<bool>,
    pub log_level: Option<Option<LogLevel>>,
    /// CA certificates, as PEM.
    pub authorities: Option<Vec<String>>,
}

#[derive(Clone, Debug)]
pub struct RegistryView {
    pub name: String,
    pub registry: Registry,
    pub devices: u64,
}

impl LiveRegistry {
    fn view(&self) -> RegistryView {
        RegistryView { name: self.name.clone(), registry: self.record(), devices: self.devices.load(Relaxed) }
    }
}

impl Gateway {
    /// `parent` is `projects/P/locations/L`.
    pub async fn create_registry(
        &self,
        caller: &Caller,
        parent: &str,
        id: &str,
        patch: RegistryPatch,
    ) -> Result<RegistryView, Refusal> {
        let create = async {
            let (project, new) = self.new_registry(caller, parent, id, patch)?;
            self.establish(&project).await?;
            self.charge(Operation::ApiCreateOrDelete, &project, None, None).await?;
            self.add_registry(project, new).await
        };
        self.write(caller, "CreateDeviceRegistry", &format!("{parent}/registries/{id}"), create).await
    }

    /// A registry that `caller` may add.
    pub(super) fn new_registry(
        &self,
        caller: &Caller,
        parent: &str,
        id: &str,
        patch: RegistryPatch,
    ) -> Result<(Arc<Project>, Registry), Refusal> {
        let [project, location] = names::parse("parent", parent, ["projects", "locations"])?;
        caller.require(Permission::CreateRegistry, project, None)?;
        let project = self.project_or_blank(project)?;
        names::check_place("location", location)?;
        super::check_new_id(&project, Quota::RegistryIdBytes, "deviceRegistry.id", id)?;
        let settings = self.patched(caller, &project, &RegistrySettings::default(), patch)?;
        let name = format!("{parent}/registries/{id}");
        if self.directory.registry(&name).is_some() {
            return Err(Refusal::Exists(format!("The registry {name}")));
        }
        let neighbours = self.directory.registries_under(&format!("{parent}/")).len();
        project.policy.load().limits.check(Quota::RegistriesPerProject, neighbours + 1)?;
        let number = self.directory.registries.iter().map(|registry| registry.number).max().unwrap_or(0) + 1;
        let new = Registry {
            number,
            project: project.id.clone(),
            location: location.into(),
            id: id.into(),
            settings,
        };
        Ok((project, new))
    }

    pub(super) async fn add_registry(
        &self,
        project: Arc<Project>,
        new: Registry,
    ) -> Result<RegistryView, Refusal> {
        self.establish(&project).await?;
        let routes = self.resolve_routes(&project.id, new.settings.clone()).await?;
        self.store.add_registry(&new).await?;
        Ok(self.directory.add_registry(project, new, routes, 0).view())
    }

    pub async fn registry(&self, caller: &Caller, name: &str) -> Result<RegistryView, Refusal> {
        Ok(self.registry_to_read(caller, Permission::GetRegistry, "name", name).await?.view())
    }

    /// The location `-` stands for all of them. A page goes by the registries' whole names.
    pub async fn registries(
        &self,
        caller: &Caller,
        parent: &str,
        paging: &Paging,
    ) -> Result<Page<RegistryView>, Refusal> {
        let [project, location] = names::parse("parent", parent, ["projects", "locations"])?;
        self.allow(caller, Permission::ListRegistries, project, None)?;
        self.charge(Operation::ApiRead, &*self.project_or_blank(project)?, None, None).await?;
        let prefix = if location == "-" { format!("projects/{project}/") } else { format!("{parent}/") };
        let page = self.page(project, self.directory.registries_under(&prefix), paging, |registry| {
            registry.name.clone()
        });
        Ok(Page {
            items: page.items.iter().map(|registry| registry.view()).collect(),
            has_more: page.has_more,
        })
    }

    pub async fn update_registry(
        &self,
        caller: &Caller,
        name: &str,
        patch: RegistryPatch,
    ) -> Result<RegistryView, Refusal> {
        let update = async {
            let registry =
                self.registry_for(caller, Permission::UpdateRegistry, "deviceRegistry.name", name)?;
            let settings =
                self.patched(caller, &registry.project, &registry.routes.load_full().settings, patch)?;
            self.charge(Operation::UpdateRegistry, &registry.project, Some(&registry), None).await?;
            self.replace_settings(&registry, settings).await?;
            self.recheck_devices(&registry);
            Ok(registry.view())
        };
        self.write(caller, "UpdateDeviceRegistry", name, update).await
    }

    /// Its topics stay.
    pub async fn delete_registry(&self, caller: &Caller, name: &str) -> Result<(), Refusal> {
        let delete = async {
            let registry = self.registry_for(caller, Permission::DeleteRegistry, "name", name)?;
            let devices = registry.devices.load(Relaxed);
            if devices > 0 {
                return Err(Refusal::Precondition(format!(
                    "The registry still has {devices} devices. Delete them first."
                )));
            }
            self.charge(Operation::ApiCreateOrDelete, &registry.project, None, None).await?;
            self.store.delete_registry(registry.number).await?;
            self.directory.remove_registry(&registry);
            Ok(())
        };
        self.write(caller, "DeleteDeviceRegistry", name, delete).await
    }

    pub(super) async fn replace_settings(
        &self,
        registry: &LiveRegistry,
        settings: RegistrySettings,
    ) -> Result<(), Refusal> {
        let routes = self.resolve_routes(&registry.project.id, settings).await?;
        self.store.update_registry(registry.number, &routes.settings).await?;
        registry.routes.store(routes.into());
        Ok(())
    }

    /// Has its connected devices look at its settings again.
    pub(crate) fn recheck_devices(&self, registry: &LiveRegistry) {
        let devices = self.directory.loaded_devices();
        devices
            .iter()
            .filter(|device| device.registry.number == registry.number)
            .for_each(|device| device.change(|_| ()));
    }

    pub(super) fn patched(
        &self,
        caller: &Caller,
        project: &Project,
        old: &RegistrySettings,
        patch: RegistryPatch,
    ) -> Result<RegistrySettings, Refusal> {
        let authorities = patch.authorities.map(read_authorities).transpose()?;
        let new = RegistrySettings {
            event_routes: patch.event_routes.unwrap_or_else(|| old.event_routes.clone()),
            state_topic: patch.state_topic.unwrap_or_else(|| old.state_topic.clone()),
            presence_topic: patch.presence_topic.unwrap_or_else(|| old.presence_topic.clone()),
            mqtt_disabled: patch.mqtt_disabled.unwrap_or(old.mqtt_disabled),
            http_disabled: patch.http_disabled.unwrap_or(old.http_disabled),
            log_level: patch.log_level.unwrap_or(old.log_level),
            authorities: authorities.unwrap_or_else(|| old.authorities.clone()),
            policy: old.policy.clone(),
        };
        check_routes(project, &new.event_routes)?;
        for topic in named_topics(&new) {
            let topic_project = self.check_new_topic("pubsubTopicName", topic)?;
            // Rights on the registry reach the topics of its own project that it names already.
            if topic_project != project.id || !named_topics(old).any(|named| named == topic) {
                caller.require(Permission::RouteToTopic, topic_project, None)?;
            }
        }
        Ok(new)
    }
}

fn check_routes(project: &Project, routes: &[EventRoute]) -> Result<(), Refusal> {
    check_field(project, Quota::NotificationConfigsPerRegistry, "eventNotificationConfigs", routes.len())?;
    let mut seen = HashSet::new();
    for (index, route) in routes.iter().enumerate() {
        let field = format!("eventNotificationConfigs[{index}].subfolderMatches");
        names::check_subfolder(&field, &route.subfolder)?;
        if route.subfolder.is_empty() && index + 1 < routes.len() {
            return Err(Refusal::invalid(field, "is empty, so it matches every event and must come last"));
        }
        if !seen.insert(&route.subfolder) {
            return Err(Refusal::invalid(field, "repeats an earlier one, so it could never match"));
        }
    }
    Ok(())
}

fn read_authorities(pems: Vec<String>) -> Result<Vec<Authority>, Refusal> {
    if pems.len() > MAX_AUTHORITIES {
        return Err(Refusal::invalid(
            "credentials",
            format_args!("must hold at most {MAX_AUTHORITIES} certificates"),
        ));
    }
    let read = |(index, pem): (usize, String)| {
        let field = format!("credentials[{index}].publicKeyCertificate.certificate");
        super::credentials::check_pem_size(&field, &pem)?;
        let details = Certificate::from_pem(&pem).map_err(|error| Refusal::invalid(field, error))?.details;
        Ok(Authority { pem, details })
    };
    pems.into_iter().enumerate().map(read).collect()
}
