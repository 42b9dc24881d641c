//! `weirgate export`: one JSON array, an entry a line, each after those that it depends on.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use indicatif::ProgressBar;
use serde_json::{Value, json};
use weirgate_client::encode_path;

use super::given;
use crate::exit::status_of;
use crate::import::{DEFAULT_SETTINGS, LIMIT_IDENTITY};
use crate::output::{counted, json_line, note, progress, str_of, write_whole};
use crate::remote::{Remote, project_of};

#[derive(Args)]
#[command(
    after_help = "It takes every project that the token can see, unless --project or --registry narrows it."
)]
pub(crate) struct Export {
    /// The JSON file to write, or - for standard output
    #[arg(default_value = "-")]
    file: PathBuf,
}

struct Exporter<'a> {
    remote: &'a Remote,
    file: &'a mut dyn Write,
    progress: ProgressBar,
    entries: u64,
    devices: u64,
}

impl Export {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        let mut registries = remote.registries().await?;
        let mut projects = remote.projects().await?;
        if remote.args.registry.is_some() {
            let name = remote.registry().await?;
            (registries, projects) = (vec![remote.get(&name, "").await?], Vec::new());
        }
        let write = async |file: &mut dyn Write| {
            let progress = if self.file.as_os_str() == "-" { ProgressBar::hidden() } else { progress() };
            let mut exporter = Exporter { remote, file, progress, entries: 0, devices: 0 };
            exporter.all(&projects, &registries).await.map(|()| exporter.devices)
        };
        let devices = write_whole(&self.file, write).await?;
        note(format_args!(
            "Exported {} and {}.",
            counted(devices, "device"),
            counted(registries.len() as u64, "registry")
        ));
        Ok(())
    }
}

impl Exporter<'_> {
    async fn all(&mut self, projects: &[String], registries: &[Value]) -> Result<()> {
        write!(self.file, "[")?;
        for project in projects {
            self.quotas(project).await?;
        }
        for registry in registries {
            self.registry(registry).await?;
            self.devices(str_of(&registry["name"])).await?;
        }
        for project in projects {
            self.limits(project).await?;
        }
        self.progress.finish_and_clear();
        Ok(writeln!(self.file, "\n]")?)
    }

    fn add(&mut self, entry: &Value) -> Result<()> {
        self.entries += 1;
        Ok(write!(self.file, "{}\n  {}", if self.entries > 1 { "," } else { "" }, json_line(entry))?)
    }

    /// Only what differs from the defaults.
    async fn quotas(&mut self, project: &str) -> Result<()> {
        for quota in self.remote.all(project, "/quotas", "quotas").await? {
            let limit = Some(&quota["limit"]).filter(|&limit| *limit != quota["default"]);
            let action = quota["action"].as_str().filter(|&action| action != "deny");
            if limit.is_some() || action.is_some() {
                let name = format!("{project}/quotas/{}", str_of(&quota["id"]));
                self.add(&given(json!({ "name": name, "limit": limit, "action": action })))?;
            }
        }
        let mut settings = self.remote.get(project, "/settings").await?;
        if DEFAULT_SETTINGS.iter().any(|(field, default)| settings[field] != *default) {
            settings["name"] = format!("{project}/settings").into();
            self.add(&settings)?;
        }
        Ok(())
    }

    async fn limits(&mut self, project: &str) -> Result<()> {
        let mut alike = HashMap::<_, u64>::new();
        for mut limit in self.remote.all(project, "/limits", "limits").await? {
            let earlier = alike.entry(LIMIT_IDENTITY.map(|field| limit[field].to_string())).or_default();
            limit["alike"] = std::mem::replace(earlier, *earlier + 1).into();
            self.add(&limit)?;
        }
        Ok(())
    }

    async fn registry(&mut self, registry: &Value) -> Result<()> {
        let name = str_of(&registry["name"]);
        self.add(registry)?;
        if let Some(topic) = self.remote.get(name, "/presenceConfig").await?["pubsubTopicName"].as_str() {
            self.add(&json!({ "name": format!("{name}/presenceConfig"), "pubsubTopicName": topic }))?;
        }
        match self.remote.post(name, ":getIamPolicy", json!({})).await {
            Ok(policy) if policy["bindings"].is_null() => {}
            Ok(policy) => {
                self.add(&json!({ "name": format!("{name}/iamPolicy"), "bindings": policy["bindings"] }))?
            }
            Err(error) if status_of(&error) == "PERMISSION_DENIED" => {
                note(format_args!(
                    "The IAM policy of {name} is left out: only an admin of {} may read it.",
                    project_of(name)
                ));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Gateways first, so that each other device can name those that it is bound to.
    async fn devices(&mut self, registry: &str) -> Result<()> {
        let (remote, mut bindings) = (self.remote, HashMap::<String, Vec<Value>>::new());
        for kind in ["GATEWAY", "NON_GATEWAY"] {
            let write_page = async |page: &[Value]| {
                for mut device in page.iter().cloned() {
                    let id = str_of(&device["id"]).to_owned();
                    if kind == "GATEWAY" {
                        let query =
                            format!("/devices?gatewayListOptions.associationsGatewayId={}", encode_path(&id));
                        for bound in remote.all(registry, &query, "devices").await? {
                            bindings.entry(str_of(&bound["id"]).into()).or_default().push(json!(id));
                        }
                    } else if let Some(gateways) = bindings.remove(&id) {
                        device["gateways"] = gateways.into();
                    }
                    self.add(&device)?;
                }
                self.devices += page.len() as u64;
                self.progress.set_message(counted(self.devices, "device"));
                Ok(true)
            };
            let query = format!("/devices?fieldMask=*&gatewayListOptions.gatewayType={kind}");
            remote.pages((registry, &query), "devices", write_page).await?;
        }
        Ok(())
    }
}
