//! `weirgate import`: files are read on one thread, and sent to the gateway in batches on another.

mod advice;
mod report;
mod settings;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use weirgate_exports::Item;

use self::report::Report;
pub(crate) use self::settings::{DEFAULT_SETTINGS, LIMIT_IDENTITY};
use crate::exit::{Exit, status_of};
use crate::output::{items, str_of};
use crate::remote::Remote;
use crate::text::{is_dash, open};

/// The most that the gateway takes at once.
const BATCH_ROWS: usize = 1_000;
/// With one more row of the largest size, a request stays under the API's 4 MB.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Args)]
#[command(
    after_help = "--registry is for rows that name no registry, as in CSV. Missing registries are created."
)]
pub(crate) struct Import {
    /// JSON, YAML or CSV, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Report what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Give a device that exists the keys in the file, in place of its own
    #[arg(long)]
    replace_keys: bool,
}

struct Importer<'a> {
    remote: &'a Remote,
    options: &'a Import,
    report: Report,
    /// For rows that name no registry, once one has come up.
    usual_registry: Option<String>,
}

/// By registry: each device and its line.
type Waiting = BTreeMap<String, Vec<(u64, Value)>>;

impl Import {
    pub(crate) async fn run(self, remote: &Remote) -> Result<()> {
        // A mistyped name or token stops the import before it has changed anything.
        for path in self.files.iter().filter(|path| !is_dash(path)) {
            path.metadata()
                .map_err(|error| Exit::Usage.because(format!("cannot read {}: {error}", path.display())))?;
        }
        remote.get("projects", "").await?;

        let report = Report::new(remote.out, self.dry_run);
        let mut importer = Importer { remote, options: &self, report, usual_registry: None };
        let mut outcome = Ok(());
        for path in &self.files {
            outcome = importer.import_file(path).await;
            if outcome.is_err() {
                break;
            }
        }
        importer.report.finish(remote, outcome).await
    }
}

impl Importer<'_> {
    async fn import_file(&mut self, path: &Path) -> Result<()> {
        self.report.file = if is_dash(path) { "standard input".into() } else { path.display().to_string() };
        let mut batches = read_in_batches(open(path)?);
        while let Some(batch) = batches.recv().await {
            let mut waiting = Waiting::new();
            for (line, item) in batch {
                match item {
                    Item::Device { registry, fields } => {
                        let registry = match registry {
                            Some(registry) => registry,
                            None => self.usual_registry().await?,
                        };
                        waiting.entry(registry).or_default().push((line, fields));
                    }
                    Item::Registry { name, fields } => self.import_registry(line, &name, fields).await?,
                    Item::Setting { name, fields } => {
                        // A limit may name a device that stands before it.
                        self.import_devices(std::mem::take(&mut waiting)).await?;
                        let applied =
                            settings::apply(self.remote, &name, &fields, self.options.dry_run).await;
                        if let Some(is_new) = self.unless_refused(line, &name, 1, applied)? {
                            self.report.setting(&name, &fields, is_new);
                        }
                    }
                    Item::Fault(fault) => self.report.refused(line, "", 1, &fault),
                    Item::Remark(remark) => self.report.remark(line, &remark),
                }
            }
            self.import_devices(waiting).await?;
            self.report.flush()?;
        }
        Ok(())
    }

    async fn usual_registry(&mut self) -> Result<String> {
        if let Some(name) = &self.usual_registry {
            return Ok(name.clone());
        }
        let given = self.remote.args.registry.as_deref().ok_or_else(|| {
            let form = "--registry projects/P/locations/L/registries/R, as in the devices' client ids";
            Exit::Usage.because(format!("{} names no registry; give {form}", self.report.file))
        })?;
        let name = match self.remote.find_registry(Some(given)).await? {
            Some(name) => name,
            None => self.remote.new_registry(given).await?,
        };
        Ok(self.usual_registry.insert(name).clone())
    }

    async fn import_registry(&mut self, line: u64, name: &str, fields: Value) -> Result<()> {
        let reply = self.send(name, json!({ "registry": fields })).await;
        if let Some(reply) = self.unless_refused(line, name, 1, reply)? {
            self.report.registry(name, &reply, true);
        }
        Ok(())
    }

    async fn import_devices(&mut self, waiting: Waiting) -> Result<()> {
        for (registry, rows) in waiting {
            let mut rows = &rows[..];
            while let [(line, _), ..] = rows {
                let devices: Value = rows.iter().map(|(_, fields)| fields.clone()).collect();
                let reply = self.send(&registry, Value::from_iter([("devices", devices)])).await;
                let Some(reply) = self.unless_refused(*line, &registry, rows.len() as u64, reply)? else {
                    break;
                };
                self.report.registry(&registry, &reply, false);
                for (outcome, (line, fields)) in items(&reply["devices"]).iter().zip(rows) {
                    self.report.device(*line, &registry, fields, outcome);
                }
                // Anyone but the owner is held to the project's rate of creates.
                rows = rows.get(items(&reply["devices"]).len()..).unwrap_or_default();
                if !rows.is_empty() {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
        Ok(())
    }

    async fn send(&mut self, registry: &str, mut request: Value) -> Result<Value> {
        (request["validateOnly"], request["replaceKeys"]) =
            (self.options.dry_run.into(), self.options.replace_keys.into());
        let reply = self.remote.post(registry, ":import?prettyPrint=false", request).await;
        if reply.as_ref().is_err_and(|error| status_of(error) == "RESOURCE_EXHAUSTED") {
            self.report.registry(registry, &json!({ "registry": "REFUSED" }), false);
        }
        reply
    }

    /// Reports a refusal that concerns only these `rows`. Any other failure ends the import.
    fn unless_refused<T>(
        &mut self,
        line: u64,
        name: &str,
        rows: u64,
        outcome: Result<T>,
    ) -> Result<Option<T>> {
        match outcome {
            Err(error) if !Exit::is_about_the_gateway(&error) => {
                self.report.refused(line, name, rows, &error.to_string());
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

/// At most one batch waits while another is filled and a third is sent.
fn read_in_batches(file: Box<dyn Read + Send>) -> mpsc::Receiver<Vec<(u64, Item)>> {
    let (sender, receiver) = mpsc::channel(1);
    tokio::task::spawn_blocking(move || {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        weirgate_exports::read(file, &mut |line, item| {
            if let Item::Device { fields, .. }
            | Item::Registry { fields, .. }
            | Item::Setting { fields, .. } = &item
            {
                bytes += fields.to_string().len();
            }
            batch.push((line, item));
            if batch.len() < BATCH_ROWS && bytes < BATCH_BYTES {
                return true;
            }
            bytes = 0;
            sender.blocking_send(std::mem::take(&mut batch)).is_ok()
        });
        // The receiver is gone only if the import has failed already.
        let _ = sender.blocking_send(batch);
    });
    receiver
}

/// `projects/P/locations/L`.
fn location_of(registry: &str) -> &str {
    registry.rsplit_once("/registries/").unwrap_or_default().0
}

fn is_gateway(device: &Value) -> bool {
    str_of(&device["gatewayConfig"]["gatewayType"]) == "GATEWAY"
}
