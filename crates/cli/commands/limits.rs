use anyhow::Result;
use clap::Subcommand;
use serde_json::{Value, json};

use super::given;
use crate::output::{cell, cells, note};
use crate::remote::{Remote, project_of};

pub(super) const ACTIONS: [&str; 3] = ["deny", "throttle", "observe"];
const WINDOWS: [&str; 4] = ["second", "minute", "hour", "day"];

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Add a limit, on top of the quotas and the other limits
    Create {
        /// Who has an allowance each
        #[arg(long, value_parser = ["per_agent", "per_user", "per_tenant"])]
        scope: String,
        /// What is counted
        #[arg(long, value_parser = ["requests", "bytes", "tokens"], default_value = "requests")]
        dimension: String,
        /// Over how long
        #[arg(long, value_parser = WINDOWS)]
        window: String,
        /// How many are allowed
        #[arg(long, value_name = "N")]
        limit: u64,
        /// What going over does [default: deny]
        #[arg(long, value_parser = ACTIONS)]
        action: Option<String>,
        /// Cover only this device
        #[arg(long, conflicts_with = "agent")]
        device: Option<String>,
        /// Cover only this agent of :checkLimits
        #[arg(long)]
        agent: Option<String>,
    },
    /// List the custom limits of a project
    List,
    /// Show one limit
    Describe { id: String },
    /// Change a limit. Usage so far is kept
    Update {
        id: String,
        /// How many are allowed
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
        /// Over how long
        #[arg(long, value_parser = WINDOWS)]
        window: Option<String>,
        /// What going over does
        #[arg(long, value_parser = ACTIONS)]
        action: Option<String>,
    },
    /// Remove a limit
    Delete { id: String },
}

impl Verb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        match self {
            Self::Create { scope, dimension, window, limit, action, device, agent } => {
                let (project, agent) = match device {
                    Some(device) => {
                        let name = remote.device(&device).await?;
                        (format!("projects/{}", project_of(&name)), Some(name))
                    }
                    None => (remote.project().await?, agent),
                };
                if let Some(id) = agent.as_deref().filter(|agent| !agent.contains('/')) {
                    note(format_args!(
                        "This limits what :checkLimits calls {id}. For a device, give --device instead."
                    ));
                }
                let fields = json!({
                    "scope": scope, "dimension": dimension, "window": window, "limit": limit, "action": action,
                    "agent": agent,
                });
                let created = remote.post(&project, "/limits", fields).await?;
                Ok(remote.out.done(&created, format_args!("Created {}.", cell(&created["name"])))?)
            }
            Self::List => {
                let columns = ["/id", "/scope", "/limit", "/dimension", "/window", "/action", "/agent"];
                let row = |limit: &Value| cells(limit, &columns);
                let table = remote.out.table("ID\tSCOPE\tLIMIT\tDIMENSION\tWINDOW\tACTION\tAGENT", &row);
                remote.list((&remote.project().await?, "/limits"), "limits", None, table).await
            }
            Self::Describe { id } => remote.describe(&remote.in_project("limits", &id).await?).await,
            Self::Update { id, limit, window, action } => {
                let name = remote.in_project("limits", &id).await?;
                let fields = given(json!({ "limit": limit, "window": window, "action": action }));
                Ok(remote.out.done(&remote.update(&name, fields).await?, format_args!("Updated {name}."))?)
            }
            Self::Delete { id } => remote.delete(&remote.in_project("limits", &id).await?).await,
        }
    }
}
