//! `weirgate check`: verifies a data folder or a backup, says what can be saved, and repairs on request.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use serde_json::{Value, json};
use weirgate_gateway::Survey;
use weirgate_gateway::topics::{Depth, Finding, Severity};

use crate::args::FolderArgs;
use crate::config::Config;
use crate::data_folder::DataFolder;
use crate::exit::Exit;
use crate::local::never_started;
use crate::output::{counted, print_json, printable, say};
use crate::serve::{check_authority, server_certificate_fault, with_cause};
use crate::{backup, owner_token, text};

#[derive(Args)]
pub(crate) struct Check {
    /// A file that `backup` wrote, or - for standard input. Without one, the data folder is checked
    backup: Option<PathBuf>,
    /// Give up what is lost, so that the gateway starts on the rest. The gateway must be stopped
    #[arg(long, conflicts_with = "backup")]
    repair: bool,
}

/// What a check has found.
struct Report {
    survey: Survey,
    /// About the archive, the certificates and the token, which no repair can make good.
    others: Vec<Finding>,
}

impl Check {
    pub(crate) fn run(self, args: &FolderArgs, as_json: bool) -> Result<()> {
        let folder = DataFolder(Config::data_dir(args)?);
        let runtime = tokio::runtime::Runtime::new()?;
        match &self.backup {
            Some(path) if path.is_dir() => {
                runtime.block_on(check_folder(&DataFolder(path.clone()), false, as_json))
            }
            Some(path) => runtime.block_on(check_backup(path, &folder, as_json)),
            None => runtime.block_on(check_folder(&folder, self.repair, as_json)),
        }
    }
}

async fn check_folder(folder: &DataFolder, repairs: bool, as_json: bool) -> Result<()> {
    ensure!(
        !folder.is_cluster_node(),
        "a cluster's data is in PostgreSQL and JetStream, which check their own"
    );
    ensure!(folder.has_been_used(), never_started(folder));
    let _lock = repairs.then(|| folder.lock()).transpose().context("stop the gateway before a repair")?;
    if repairs {
        folder.storage().make_room();
    }
    let is_running = !repairs && folder.is_locked();
    let report = Report::of(folder, if is_running { Depth::Live } else { Depth::Full }).await?;
    report.print(as_json)?;
    if repairs {
        return report.repair(folder, as_json).await;
    }
    match report.worst() {
        None | Some(Severity::Interrupted) => Ok(()),
        Some(Severity::Recoverable) => Err(Exit::Failed.because(
            "there is damage, but nothing that anyone waits for is lost; the next start repairs it",
        )),
        Some(Severity::Loss) => Err(Exit::Failed.because(
            "the gateway will not start on this. Put the files back from a copy, or move the folder away and \
             restore a backup, or stop the gateway and give up what is lost with `weirgate check --repair`",
        )),
    }
}

async fn check_backup(path: &Path, data: &DataFolder, as_json: bool) -> Result<()> {
    let file = text::open(path)?;
    let scratch = data
        .scratch("check-")
        .context("cannot make a folder to unpack the backup in; give a --data-dir with room")?;
    let unpacked = backup::unpack(file, scratch.path(), &|_| Ok(()));
    let folder = DataFolder(scratch.path().to_owned());
    if !folder.certificate("ca.pem").exists() {
        return unpacked
            .with_context(|| format!("{} is not a backup, or nothing of it can be saved", path.display()));
    }

    let mut report = Report::of(&folder, Depth::Full).await?;
    if let Err(error) = unpacked {
        let problem =
            format!("is not a whole backup ({error:#}). What follows is about the part that can be read");
        report.others.insert(0, Finding::new(path.display().to_string(), Severity::Loss, problem));
    }
    report.print(as_json)?;
    match report.worst() {
        None | Some(Severity::Interrupted) => Ok(()),
        Some(_) => Err(Exit::Failed.because(
            "the backup is damaged. To save what is intact, unpack it into an empty folder with `tar xzf`, \
             and run `weirgate check --repair` with that as the --data-dir",
        )),
    }
}

impl Report {
    async fn of(folder: &DataFolder, depth: Depth) -> Result<Self> {
        let survey = folder.storage().survey(depth).await.map_err(with_cause)?;
        let mut others = Vec::new();
        if let Err(error) = check_authority(folder) {
            others.push(Finding::new("certs", Severity::Loss, format!("holds no usable CA: {error:#}")));
        } else if let Some(fault) = server_certificate_fault(folder) {
            let problem = format!("cannot be used ({fault}). The next start issues another");
            others.push(Finding::new("certs/server.pem", Severity::Recoverable, problem));
        }
        match owner_token::from_file(folder) {
            Err(error) => {
                others.push(Finding::new("admin.token", Severity::Loss, format!("cannot be used: {error:#}")))
            }
            // A backup does not say where its gateway took the token from.
            Ok(None) if folder.address_file().exists() && !folder.token_variable_mark().exists() => {
                let problem = "is missing. The next start makes another token for the owner";
                others.push(Finding::new("admin.token", Severity::Recoverable, problem));
            }
            Ok(_) => {}
        }
        Ok(Self { survey, others })
    }

    fn findings(&self) -> Vec<Finding> {
        [self.others.clone(), self.survey.findings()].concat()
    }

    fn worst(&self) -> Option<Severity> {
        self.findings().iter().map(|finding| finding.severity).max()
    }

    async fn repair(self, folder: &DataFolder, as_json: bool) -> Result<()> {
        if !self.survey.findings().is_empty() {
            folder.create_topics()?;
            self.survey.repair().await.map_err(with_cause)?;
            if !as_json {
                say("Repaired. All that is listed as intact has been kept.")?;
            }
        }
        match self.others.iter().find(|finding| finding.severity == Severity::Loss) {
            Some(loss) => Err(Exit::Failed.because(format!("no repair can make this good: {loss}"))),
            None => Ok(()),
        }
    }

    fn print(&self, as_json: bool) -> Result<()> {
        if as_json {
            return Ok(print_json(&self.to_json())?);
        }
        for finding in self.findings() {
            say(format_args!("{}: {}.", label(finding.severity), printable(&finding.to_string())))?;
        }
        say(if self.worst() > Some(Severity::Interrupted) { "\nIntact:" } else { "Everything is intact:" })?;
        if let Some(registry) = &self.survey.registry {
            let counts = [
                counted(registry.projects, "project"),
                counted(registry.registries, "registry"),
                counted(registry.devices, "device"),
                counted(registry.tokens.len() as u64, "token"),
            ];
            say(format_args!("  {}", counts.join(", ")))?;
        }
        for topic in self.survey.topics() {
            let subscriptions = counted(topic.subscriptions as u64, "subscription");
            say(format_args!(
                "  {}: {}, {subscriptions}",
                printable(&topic.name),
                counted(topic.messages, "message")
            ))?;
        }
        Ok(())
    }

    fn to_json(&self) -> Value {
        let finding =
            |it: Finding| json!({ "file": it.file, "severity": label(it.severity), "problem": it.problem });
        let topics = self.survey.topics().into_iter();
        json!({
            "findings": self.findings().into_iter().map(finding).collect::<Value>(),
            "registry": self.survey.registry.as_ref().map(|it| json!({
                "projects": it.projects, "registries": it.registries, "devices": it.devices, "tokens": it.tokens.len(),
            })),
            "topics": topics
                .map(|it| json!({ "name": it.name, "messages": it.messages, "subscriptions": it.subscriptions }))
                .collect::<Value>(),
        })
    }
}

fn label(severity: Severity) -> &'static str {
    match severity {
        Severity::Interrupted => "NOTE",
        Severity::Recoverable => "DAMAGED",
        Severity::Loss => "LOST",
    }
}
