//! From the ids that people type to resource names. What is left out is filled in where only one
//! thing can be meant, and a whole name is always taken as it is.

use std::collections::BTreeSet;

use anyhow::Result;
use clap::Args;
use serde_json::Value;

use super::Remote;
use crate::exit::{Exit, status_of};
use crate::output::{note, str_of};

const REGISTRY: [&str; 3] = ["projects", "locations", "registries"];
const FIRST_PROJECT: &str = "default";
/// Where `simulate` runs. It is meant only where it is named, so that a run makes no command ambiguous.
pub(crate) const SIMULATION_PROJECT: &str = "simulation";
const DEFAULT_REGION: &str = "local";
/// A search for a device takes one call for each registry.
const MAX_SEARCHED: usize = 200;

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(crate) struct DeviceArg {
    /// An id, a numId, or projects/P/locations/L/registries/R/devices/D
    #[arg(value_name = "DEVICE")]
    id: Option<String>,
    /// As gcloud has it.
    #[arg(long, hide = true)]
    device: Option<String>,
}

impl DeviceArg {
    pub(crate) fn as_str(&self) -> &str {
        self.id.as_deref().or(self.device.as_deref()).unwrap_or_default()
    }
}

pub(crate) fn last_id(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or_default()
}

pub(crate) fn project_of(name: &str) -> &str {
    name.split('/').nth(1).unwrap_or_default()
}

pub(crate) fn registry_of(device: &str) -> &str {
    device.rsplit_once("/devices/").map_or(device, |(registry, _)| registry)
}

/// Whether `given` is a whole name. Anything else with a slash in it would address another resource.
fn is_whole(given: &str, collections: &[&str]) -> Result<bool> {
    let parts: Vec<_> = given.split('/').collect();
    if parts.len() == 1 || (parts.len() == collections.len() * 2 && parts.iter().step_by(2).eq(collections)) {
        return Ok(parts.len() > 1);
    }
    Err(Exit::Usage.because(format!("{given} must be an id, or have the form {}/*", collections.join("/*/"))))
}

fn ambiguous(candidates: &[String], noun: &str) -> anyhow::Error {
    let more = if candidates.len() > 5 { ", …" } else { "" };
    let some = candidates[..candidates.len().min(5)].join(", ");
    Exit::Usage.because(format!("say which {noun} with --{noun}: {some}{more}"))
}

impl Remote {
    /// The one that was given, or all that the token can see. Each is `projects/P`.
    pub(crate) async fn projects(&self) -> Result<Vec<String>> {
        let named_by_registry =
            self.args.registry.as_deref().filter(|name| name.contains('/')).map(project_of);
        if let Some(given) = self.args.project.as_deref().or(named_by_registry) {
            is_whole(given, &["projects"])?;
            return Ok(vec![format!("projects/{}", last_id(given))]);
        }
        let projects = self.all("projects", "", "projects").await?;
        let is_meant = |project: &&Value| project["id"] != SIMULATION_PROJECT;
        Ok(projects.iter().filter(is_meant).map(|project| str_of(&project["name"]).to_owned()).collect())
    }

    /// `projects/P`.
    pub(crate) async fn project(&self) -> Result<String> {
        let projects = self.projects().await?;
        match &projects[..] {
            [] => Ok(format!("projects/{FIRST_PROJECT}")),
            [only] => Ok(only.clone()),
            _ if self.args.registry.is_some() => {
                Ok(format!("projects/{}", project_of(&self.registry().await?)))
            }
            _ => Err(ambiguous(&projects.iter().map(|it| last_id(it).into()).collect::<Vec<_>>(), "project")),
        }
    }

    /// `projects/P/COLLECTION/ID`.
    pub(crate) async fn in_project(&self, collection: &str, given: &str) -> Result<String> {
        if is_whole(given, &["projects", collection])? {
            return Ok(given.to_owned());
        }
        Ok(format!("{}/{collection}/{given}", self.project().await?))
    }

    /// A mistyped project is made by whatever is set in it, so that is pointed out.
    pub(crate) async fn note_if_unused(&self, name: &str) -> Result<()> {
        let (project, place) = (project_of(name), format!("projects/{}/locations/-", project_of(name)));
        if self.all(&place, "/registries", "deviceRegistries").await?.is_empty() {
            let all = self.all("projects", "", "projects").await?;
            let all: Vec<_> = all.iter().map(|it| str_of(&it["id"])).collect();
            note(format_args!(
                "The project {project} has no registry yet. The projects are: {}.",
                all.join(", ")
            ));
        }
        Ok(())
    }

    /// Those in the given project and region, or in all.
    pub(crate) async fn registries(&self) -> Result<Vec<Value>> {
        let (mut registries, region) = (Vec::new(), self.args.region.as_deref().unwrap_or("-"));
        for project in self.projects().await? {
            let location = format!("{project}/locations/{region}");
            registries.extend(self.all(&location, "/registries", "deviceRegistries").await?);
        }
        Ok(registries)
    }

    /// The one that `--registry` means.
    pub(crate) async fn registry(&self) -> Result<String> {
        self.existing_registry(self.args.registry.as_deref()).await
    }

    pub(crate) async fn existing_registry(&self, given: Option<&str>) -> Result<String> {
        let given = given.or(self.args.registry.as_deref());
        self.find_registry(given).await?.ok_or_else(|| {
            let (which, id) = given.map_or((String::new(), "ID"), |id| (format!(" called {id}"), id));
            let places = [("project", &self.args.project), ("region", &self.args.region)];
            let within: String =
                places.iter().filter_map(|(noun, id)| Some(format!(" in {noun} {}", id.as_ref()?))).collect();
            Exit::NotFound.because(format!(
                "there is no registry{which}{within}; `weirgate registries create {id}` makes it"
            ))
        })
    }

    pub(crate) async fn find_registry(&self, given: Option<&str>) -> Result<Option<String>> {
        if let Some(given) = given {
            if is_whole(given, &REGISTRY)? {
                return Ok(Some(given.to_owned()));
            }
            // A token with rights on one registry alone may not list them.
            if let Some((project, region)) = self.args.project.as_deref().zip(self.args.region.as_ref()) {
                return Ok(Some(format!(
                    "projects/{}/locations/{region}/registries/{given}",
                    last_id(project)
                )));
            }
        }
        let registries = self.registries().await?;
        let fitting = registries.iter().filter(|registry| given.is_none_or(|id| registry["id"] == id));
        let mut names: Vec<_> = fitting.map(|registry| str_of(&registry["name"]).to_owned()).collect();
        if names.len() > 1 { Err(ambiguous(&names, "registry")) } else { Ok(names.pop()) }
    }

    /// The name of a registry that need not exist. With no `--region`, it goes where the project's others are.
    pub(crate) async fn new_registry(&self, given: &str) -> Result<String> {
        if is_whole(given, &REGISTRY)? {
            return Ok(given.to_owned());
        }
        let (project, mut regions) = (self.project().await?, BTreeSet::from_iter(self.args.region.clone()));
        if regions.is_empty() {
            let others =
                self.all(&format!("{project}/locations/-"), "/registries", "deviceRegistries").await?;
            regions.extend(
                others.iter().filter_map(|it| Some(str_of(&it["name"]).split('/').nth(3)?.to_owned())),
            );
        }
        match &Vec::from_iter(regions)[..] {
            [] => Ok(format!("{project}/locations/{DEFAULT_REGION}/registries/{given}")),
            [region] => Ok(format!("{project}/locations/{region}/registries/{given}")),
            several => Err(ambiguous(several, "region")),
        }
    }

    /// With no `--registry`, an id that only one registry has means that device.
    pub(crate) async fn device(&self, given: &str) -> Result<String> {
        let may_search = self.args.registry.is_none() && !given.contains('/');
        let registries = if may_search { self.registries().await? } else { Vec::new() };
        let mut found = Vec::new();
        for registry in registries.iter().filter(|_| (2..=MAX_SEARCHED).contains(&registries.len())) {
            let name = format!("{}/devices/{given}", str_of(&registry["name"]));
            match self.get(&name, "?fieldMask=id").await {
                Ok(_) => found.push(name),
                Err(error) if status_of(&error) == "NOT_FOUND" => {}
                Err(error) => return Err(error),
            }
        }
        match <[String; 1]>::try_from(found) {
            Ok([only]) => Ok(only),
            Err(_) => self.new_device(given).await,
        }
    }

    /// The name of a device that need not exist.
    pub(crate) async fn new_device(&self, given: &str) -> Result<String> {
        if is_whole(given, &["projects", "locations", "registries", "devices"])? {
            return Ok(given.to_owned());
        }
        Ok(format!("{}/devices/{given}", self.registry().await?))
    }
}
