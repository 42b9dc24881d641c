//! What is still missing after an import: routing, bindings, and room under the quotas.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::Value;

use super::location_of;
use crate::exit::status_of;
use crate::output::{counted, str_of};
use crate::remote::{Remote, project_of};
use crate::text::quoted;

/// Far more than the quotas allow. A file that names more gets no advice on the rest.
const MAX_TRACKED: usize = 100_000;
/// A fleet is too large for these if its devices cannot all be in at once, or each send once a minute.
const QUOTAS_ON_DEVICES: [&str; 5] = [
    "devices_per_project",
    "mqtt_connections_per_project",
    "http_devices_per_project",
    "events_per_project",
    "connects_and_requests_per_project",
];

/// What the import has touched, by name.
#[derive(Default)]
pub(super) struct Footprint {
    registries: BTreeMap<String, Registry>,
    locations: BTreeMap<String, Location>,
    /// The quotas that the files set, which a dry run does not find on the gateway.
    quotas: BTreeMap<String, u64>,
}

#[derive(Default)]
struct Registry {
    is_new: bool,
    is_described: bool,
    gateways: u64,
    has_bindings: bool,
}

#[derive(Default)]
struct Location {
    devices_before: Option<u64>,
    created: u64,
    over_quota: u64,
}

#[derive(Default)]
pub(super) struct Advice {
    pub(super) notes: Vec<String>,
    /// They raise the quotas that the last of the notes name.
    pub(super) commands: Vec<String>,
    /// Devices that a dry run called new, and that `devices_per_project` would keep out.
    pub(super) would_not_fit: u64,
}

impl Footprint {
    pub(super) fn note_registry(&mut self, name: &str, reply: &Value, is_described: bool) {
        if self.registries.len() < MAX_TRACKED {
            let registry = self.registries.entry(name.to_owned()).or_default();
            registry.is_new |= reply["registry"] == "CREATED";
            registry.is_described |= is_described;
            let location = self.locations.entry(location_of(name).to_owned()).or_default();
            location.devices_before = location.devices_before.or(reply["devicesInLocation"].as_u64());
        }
    }

    pub(super) fn note_device(&mut self, registry: &str, fits: bool) {
        if let Some(location) = self.locations.get_mut(location_of(registry)) {
            *(if fits { &mut location.created } else { &mut location.over_quota }) += 1;
        }
    }

    pub(super) fn note_role(&mut self, registry: &str, is_new_gateway: bool, is_bound: bool) {
        if let Some(registry) = self.registries.get_mut(registry) {
            registry.gateways += u64::from(is_new_gateway);
            registry.has_bindings |= is_bound;
        }
    }

    pub(super) fn note_setting(&mut self, name: &str, fields: &Value) {
        let limit = fields["limit"].as_u64().filter(|_| self.quotas.len() < MAX_TRACKED);
        self.quotas.extend(limit.map(|limit| (name.to_owned(), limit)));
    }

    pub(super) fn new_registries(&self) -> u64 {
        self.registries.values().filter(|registry| registry.is_new).count() as u64
    }

    pub(super) async fn advise(&self, remote: &Remote, dry_run: bool) -> Result<Advice> {
        let mut advice = Advice::default();
        for (name, registry) in &self.registries {
            if registry.is_new && !registry.is_described {
                advice.notes.push(format!(
                    "{name} has no routing in these files: its telemetry goes to the topic `events`, and its states to none. \
                     Import what `gcloud iot registries describe` printed, or use `weirgate registries update`."
                ));
            }
            if registry.gateways > 0 && !registry.has_bindings {
                let gateways = counted(registry.gateways, "gateway");
                advice.notes.push(format!("{name} has {gateways} and no bindings in these files. `weirgate gateways bind` adds them."));
            }
        }
        // By project and quota: the most that any of its locations needs.
        let mut needs = BTreeMap::<_, u64>::new();
        for (name, location) in &self.locations {
            let (project, before) = (project_of(name), location.devices_before.unwrap_or_default());
            let (quotas, registries) = match self.standing(remote, name).await {
                // Rights on one registry do not reach to the project's quotas.
                Err(error) if status_of(&error) == "PERMISSION_DENIED" => continue,
                standing => standing?,
            };
            let devices = before + location.created + location.over_quota;
            let wanted = QUOTAS_ON_DEVICES.map(|quota| (quota, devices)).into_iter();
            for (quota, needed) in wanted.chain([("registries_per_project", registries)]) {
                let held = quotas.iter().find(|it| it["id"] == quota).and_then(|it| it["limit"].as_u64());
                let planned =
                    self.quotas.get(&format!("projects/{project}/quotas/{quota}")).filter(|_| dry_run);
                let Some(limit) = planned.copied().or(held).filter(|&limit| needed > limit) else { continue };
                needs.entry((project, quota)).and_modify(|most| *most = needed.max(*most)).or_insert(needed);
                if dry_run && quota == "devices_per_project" {
                    advice.would_not_fit += needed - limit.max(before);
                }
            }
        }
        if !needs.is_empty() {
            advice.notes.push(
                "The fleet is larger than these quotas. Raise them, and import again if rows were left out:"
                    .into(),
            );
        }
        let command = |((project, quota), needed): ((&str, &str), u64)| {
            format!("weirgate quotas set {quota} {needed} --project {}{}", quoted(project), remote.flags)
        };
        Ok(Advice { commands: needs.into_iter().map(command).collect(), ..advice })
    }

    /// The project's quotas, and how many registries the location has with those of the import.
    async fn standing(&self, remote: &Remote, location: &str) -> Result<(Vec<Value>, u64)> {
        let quotas = remote.all(&format!("projects/{}", project_of(location)), "/quotas", "quotas").await?;
        let held = remote.all(location, "/registries", "deviceRegistries").await?;
        let imported =
            self.registries.keys().map(String::as_str).filter(|name| location_of(name) == location);
        let names: BTreeSet<_> =
            held.iter().map(|registry| str_of(&registry["name"])).chain(imported).collect();
        Ok((quotas, names.len() as u64))
    }
}
